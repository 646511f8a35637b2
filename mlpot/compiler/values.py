"""Looking through `torch.func`'s wrappers at the numbers in a tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad

from mlpot.errors import ValuesNeededError


def unwrapped(tensor: Tensor) -> Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


@contextmanager
def outside_transforms() -> Iterator[bool]:
    """Within it, `unwrapped` tensors behave as they do outside `torch.func`. Gives whether it was active."""
    with temporarily_clear_interpreter_stack() as cleared:
        yield bool(cleared)


def is_symbolic(tensor: Tensor) -> bool:
    """Whether it only stands for a tensor, while a graph is recorded."""
    tensor, recorder = unwrapped(tensor), _recorder()
    return type(tensor) not in (Tensor, nn.Parameter) or (recorder is not None and recorder.varies(tensor))


def _recorder() -> Any:
    """The `mlpot.compiler.lanes` recorder that is at work in this thread, if any."""
    mode = torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_stack_at(0)
    return mode if hasattr(mode, "wants_guards") else None


def is_recording() -> bool:
    return _recorder() is not None


def wants_guards() -> bool:
    """False while a kernel is recorded whose caller will try again, with them, if a result is not finite."""
    return (recorder := _recorder()) is None or recorder.wants_guards


def true_somewhere(flags: Tensor) -> bool:
    """For any entry, in any of the tensors that it stands for under `vmap`."""
    with torch._C._DisableFuncTorch():
        return bool(unwrapped(flags).any())


def has_values(tensor: Tensor) -> bool:
    """False while a graph is recorded, and under `vmap`, where it stands for many tensors."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return not is_symbolic(tensor)


def can_guard(tensor: Tensor) -> bool:
    """Whether `values_of` gives its numbers in this recording, which then holds only for those."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return hasattr(_recorder(), "read")


def applied(function: Any, *args: Any) -> Tensor:
    """`apply` of an `autograd.Function`. A recorder that sees no gradients keeps it whole, with its own."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    if not hasattr(recorder := _recorder(), "call") or not any(map(is_symbolic, tensors)):
        return function.apply(*args)
    if any(map(_functorch.is_functorch_wrapped_tensor, tensors)):
        raise ValuesNeededError("it has a custom gradient within a transform")
    return recorder.call(function.__name__, function.apply, *args)


def values_of(tensor: Tensor) -> np.ndarray:
    """A copy of its numbers, with no gradient. A recorder that has guards makes them one."""
    if not has_values(tensor):
        if not can_guard(tensor):
            raise ValuesNeededError("its path or an array's size depends on the values")
        _recorder().read(unwrapped(tensor))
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
