"""Two ordinary operations, in forms from which Inductor builds fast loops."""

import math
from typing import Any

import torch
from torch import Tensor


def from_neighbors(values: Tensor, indices: Tensor, mirrors: Tensor) -> Tensor:
    """`values[indices]`, whose gradient needs no scatter.

    Args:
        values: (atoms, ...).
        indices: (atoms, slots): the neighbor.
        mirrors: (atoms, slots): where the same pair is among the flattened slots, seen from its other atom.
    """
    return _Gather.apply(values, indices, mirrors, False)


def stored(values: Tensor) -> Tensor:
    """`values`, kept in memory. Inductor would compute them anew for each feature that they multiply."""
    return _Store.apply(values)


def _plainly(values: Tensor, indices: Tensor, transposed: bool) -> Tensor:
    if not transposed:
        return values[indices]
    return torch.zeros_like(values[:, 0]).index_add(0, indices.flatten(), values.flatten(0, 1))


class _Gather(torch.autograd.Function):
    """Linear, so its derivatives are itself and its transpose."""

    @staticmethod
    def forward(values: Tensor, indices: Tensor, mirrors: Tensor, transposed: bool) -> Tensor:
        if not transposed:
            return values[indices]
        atoms, slots, *features = values.shape
        # Written as a gather and a sum, this is fused with all before it, and vectorized along the slots.
        starts = slots * torch.arange(atoms, device=values.device)
        table = values.reshape(atoms * slots, math.prod(features))
        return torch.embedding_bag(table, mirrors.flatten(), starts)[0].reshape(atoms, *features).clone()

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        context.save_for_backward(*inputs[1:3])
        context.save_for_forward(*inputs[1:3])
        context.transposed = inputs[3]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Gather.apply(gradient, *context.saved_tensors, not context.transposed), None, None, None

    @staticmethod
    def jvp(context: Any, tangent: Tensor, *_: None) -> Tensor:
        return _Gather.apply(tangent, *context.saved_tensors, context.transposed)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], values: Tensor, indices: Tensor, mirrors: Tensor, transposed: bool
    ) -> tuple[Tensor, int]:
        return torch.vmap(_plainly, (*axes[:2], None))(values, indices, transposed), 0


class _Store(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor) -> Tensor:
        # Only what lies in memory has strides.
        return values.contiguous().view(-1).as_strided((values.numel(),), (1,)).view(values.shape).clone()

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient

    @staticmethod
    def jvp(context: Any, tangent: Tensor) -> Tensor:
        return tangent.clone()

    @staticmethod
    def vmap(info: Any, axes: tuple[int], values: Tensor) -> tuple[Tensor, int]:
        return values.clone(), axes[0]
