"""What torch keeps beside the numbers: its modes, and the marks that a call leaves on tensors."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode


def is_transformed() -> bool:
    """Whether `torch.func`, forward mode, checkpointing or a tracer must see each operation."""
    return (
        torch.compiler.is_dynamo_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    )


def is_autocast() -> bool:
    return torch._C._is_any_autocast_enabled()


def is_batched_gradient(tensor: Tensor) -> bool:
    """As `is_grads_batched=True` and `jacobian(vectorize=True)` send through a backward pass."""
    return _functorch.is_legacy_batchedtensor(tensor)


@contextmanager
def with_autograd() -> Iterator[None]:
    """Gradients can be taken inside, whatever the caller has turned off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def for_autograd(tensor: Tensor) -> Tensor:
    """A leaf with the same values that may be made to require a gradient. Call it in `with_autograd`."""
    return tensor.detach().clone() if tensor.is_inference() else tensor.detach()


@contextmanager
def allowing_requires_grad() -> Iterator[None]:
    """Inside `torch.func.grad`, ordinary autograd works once `requires_grad_()` is let through."""
    before = _functorch.get_inplace_requires_grad_allowed()
    _functorch.set_inplace_requires_grad_allowed(True)
    try:
        yield
    finally:
        _functorch.set_inplace_requires_grad_allowed(before)


def write_counts(tensors: Sequence[Tensor]) -> list[tuple[int, int] | None]:
    """Changes when one of them, or its `.grad`, is written to."""
    gradients = [tensor.grad if tensor.is_leaf else None for tensor in tensors]
    return [
        None if x is None or x.is_inference() else (x._version, x.data_ptr() if is_ordinary(x) else 0)
        for x in (*tensors, *gradients)
    ]


def is_ordinary(tensor: Tensor) -> bool:
    """Dense, real, and of no subclass."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense and not tensor.is_complex()


class IndexingByTensors(TorchFunctionMode):
    """torch reads the value of an index that has no axes, which neither `vmap` nor a recording can give.

    Within this mode, leading indices of that kind get an axis. `table[a][b]` becomes `table[a, b]`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._rows: list[tuple[Tensor, Tensor, tuple[Tensor, ...]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        table, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
        leading = tuple(takewhile(lambda x: isinstance(x, Tensor) and x.dtype == torch.int64, indices))
        rest = indices[len(leading) :]
        if not leading or any(isinstance(index, Tensor | list | np.ndarray) for index in rest):
            return func(*args)
        for row, whole, earlier in self._rows:
            if row is table and not row._version:
                table, leading = whole, (*earlier, *leading)
        picked = table[(*(index if index.ndim else index[None] for index in leading), *rest)]
        if any(index.ndim for index in leading):
            return picked
        row = picked[0]
        self._rows += [] if rest else [(row, table, leading)]
        return row


class RandomState(NamedTuple):
    """Of the global generators. It changes when a number is drawn."""

    of_torch: list[bytes]
    of_numpy_and_python: list[Any]

    @classmethod
    def now(cls) -> "RandomState":
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        of_numpy = [np.asarray(part).tobytes() for part in np.random.get_state()]  # noqa: NPY002
        return cls(
            [x.numpy().tobytes() for x in (torch.get_rng_state(), *on_gpus)], [of_numpy, random.getstate()]
        )
