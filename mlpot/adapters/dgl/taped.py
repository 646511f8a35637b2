"""Code that only ordinary autograd can differentiate, as a function that `torch.func` can transform.

DGL's kernels are `autograd.Function`s of the old kind, which `torch.func` refuses. The body of a new-style
one runs beneath all transforms, so the code runs there. Its pullback is the same construction again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlpot.compiler.modes import for_autograd, with_autograd
from mlpot.compiler.values import saved_primals
from mlpot.errors import WrapError


class _Tape(NamedTuple):
    leaves: list[Tensor]
    outputs: Sequence[Tensor]
    is_differentiable: bool


class Taped:
    """For one call of `function(*tensors) -> tensor`. It keeps the autograd graph, to spare a second run.

    Args:
        function: Pure.
        constants: How many of the first tensors get no gradient.
        flaw: Why second derivatives must be refused, if they must.
    """

    def __init__(self, function: Callable[..., Tensor], constants: int, flaw: str | None) -> None:
        self._function, self.constants, self.flaw = function, constants, flaw
        self._latest: _Tape | None = None

    def __call__(self, *tensors: Tensor) -> Tensor:
        return _Apply.apply(self, *tensors)[0]

    def tape(self, tensors: Sequence[Tensor], for_child: bool = False) -> _Tape:
        kept = self._latest
        if kept is None or (for_child and not kept.is_differentiable) or not _same(kept.leaves, tensors):
            with with_autograd():
                kept = self._latest = self._record(tensors, for_child)
        return kept

    def _record(self, tensors: Sequence[Tensor], for_child: bool) -> _Tape:
        leaves = [*map(for_autograd, tensors[: self.constants]), *map(_leaf, tensors[self.constants :])]
        return _Tape(leaves, [self._function(*leaves)], True)


class _Pullback(Taped):
    """From the `count` inputs of `parent`, then a cotangent for each output, to the `wanted` gradients."""

    def __init__(self, parent: Taped, count: int, wanted: Sequence[int]) -> None:
        if isinstance(parent, _Pullback) and parent.flaw is not None:
            raise WrapError(parent.flaw)
        self._parent, self._count, self._wanted, self.constants = parent, count, wanted, parent.constants
        self._will_be_differentiated, self.flaw, self._latest = torch.is_grad_enabled(), parent.flaw, None

    def _record(self, tensors: Sequence[Tensor], for_child: bool) -> _Tape:
        leaves, outputs, _ = self._parent.tape(tensors[: self._count], for_child=True)
        cotangents = [_leaf(tensor) for tensor in tensors[self._count :]]
        live = [index for index, output in enumerate(outputs) if output.requires_grad]
        variables, differentiable = (
            [leaves[k] for k in self._wanted],
            for_child or self._will_be_differentiated,
        )
        gradients: Sequence[Tensor] = [torch.zeros_like(variable) for variable in variables]
        if live:
            gradients = torch.autograd.grad(
                [outputs[index] for index in live],
                variables,
                [cotangents[index] for index in live],
                retain_graph=True,
                create_graph=differentiable,
                materialize_grads=True,
            )
        return _Tape([*leaves, *cotangents], gradients, differentiable)


def _leaf(tensor: Tensor) -> Tensor:
    return for_autograd(tensor).requires_grad_(tensor.is_floating_point())


def _same(leaves: Sequence[Tensor], tensors: Sequence[Tensor]) -> bool:
    """The leaves keep their memory alive, so no other tensor can have come to lie there."""
    return all(
        (leaf.data_ptr(), leaf.shape, leaf.stride()) == (tensor.data_ptr(), tensor.shape, tensor.stride())
        for leaf, tensor in zip(leaves, tensors, strict=True)
    )


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(taped: Taped, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.detach().clone() for output in taped.tape(tensors).outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.taped, ctx.results = inputs[0], [(each.shape, each.dtype, each.device) for each in output]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        gradients = _Apply.apply(_Pullback(ctx.taped, len(inputs), wanted), *inputs, *cotangents)
        return None, *map(dict(zip(wanted, gradients, strict=True)).get, range(len(inputs)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        # A pullback is linear in its cotangents, so pulling it back by those gives the pushforward.
        with saved_primals(ctx) as inputs:
            count, constants = len(inputs), ctx.taped.constants
            moved = [
                k
                for k in range(constants, count)
                if tangents[k] is not None and inputs[k].is_floating_point()
            ]
            zeros = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.results]
            pullback = _Pullback(ctx.taped, count, moved)
            pushforward = _Pullback(pullback, count + len(zeros), range(count, count + len(zeros)))
            return _Apply.apply(pushforward, *inputs, *zeros, *(tangents[index] for index in moved))

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], taped: Taped, *tensors: Tensor) -> tuple[Any, Any]:
        samples = (
            [x if axis is None else x.select(axis, k) for x, axis in zip(tensors, axes[1:], strict=True)]
            for k in range(info.batch_size)
        )
        columns = list(zip(*(_Apply.apply(taped, *sample) for sample in samples), strict=True))
        return tuple(map(torch.stack, columns)), (0,) * len(columns)
