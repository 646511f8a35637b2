"""Looking through `torch.func`'s wrappers at the numbers in a tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.autograd import forward_ad

from mlpot.errors import ValuesNeededError


def _innermost(tensor: Tensor) -> Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def is_symbolic(tensor: Tensor) -> bool:
    """Whether it only stands for a tensor, while a graph is recorded."""
    return type(_innermost(tensor)) not in (Tensor, nn.Parameter)


def has_values(tensor: Tensor) -> bool:
    """False while a graph is recorded, and under `vmap`, where it stands for many tensors."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return type(tensor) in (Tensor, nn.Parameter)


def values_of(tensor: Tensor) -> np.ndarray:
    """A copy of its numbers, with no gradient."""
    if not has_values(tensor):
        raise ValuesNeededError("its path or an array's size depends on the values")
    return first_sample(tensor)


@contextmanager
def saved_primals(ctx: Any) -> Iterator[list[Tensor]]:
    """For the body of a custom `jvp`: the saved tensors, in a state in which it can itself be differentiated.

    torch turns forward mode off there, which makes `jacfwd(jacfwd(f))` silently wrong.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(x).primal if x.is_floating_point() else x for x in ctx.saved_tensors]


def first_sample(tensor: Tensor) -> np.ndarray:
    """`values_of`, for the first of the tensors that it stands for under `vmap`."""
    axes = []
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            axes.append(_functorch.maybe_get_bdim(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C._DisableFuncTorch():
        values = tensor.numpy(force=True)
    for axis in reversed(axes):
        values = values.take(0, axis)
    return np.array(values, order="C")
