"""An array that NumPy code can compute with, while torch records the arithmetic."""

from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from mlpot.errors import WrapError

# Each costs tens of microseconds and keeps memory until the gradient is taken.
MAXIMUM_OPERATIONS = 200_000


class Tracer:
    """What the arrays of one call share. `mlpot.legacy.dispatch` adds NumPy's functions to it."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.operations = 0
        # Kept, because the user's own try/except could otherwise hide one and take a path NumPy never would.
        self.failure: Exception | None = None

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def call_ufunc(
        self, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        raise NotImplementedError

    def attempt(self, step: Callable[..., Any], *args: Any) -> Any:
        try:
            self.operations += 1
            if self.operations > MAXIMUM_OPERATIONS:
                raise WrapError(
                    f"it takes more than the limit of {MAXIMUM_OPERATIONS:,} array operations. "
                    "Replace Python loops by array expressions, or give a pair energy to wrap_pair"
                )
            return step(*args)
        except Exception as error:
            self.failure = self.failure or error
            raise

    def tensor(self, value: Any) -> Tensor:
        """Anything that NumPy would take as an array."""
        if isinstance(value, TracedArray):
            return value.tensor
        if isinstance(value, list | tuple) and holds_traced(value):
            return torch.stack([self.tensor(item) for item in value])
        array = np.asarray(value)
        dtypes = {
            "b": torch.bool,
            "i": torch.int64,
            "u": torch.int64,
            "f": self.dtype,
            "c": self.dtype.to_complex(),
        }
        if array.dtype.kind not in dtypes:
            raise WrapError(
                f"values of type {array.dtype} cannot be mixed with ones that depend on the positions"
            )
        if array.ndim == 0:
            return torch.full((), array.item(), dtype=dtypes[array.dtype.kind], device=self.device)
        return torch.tensor(np.ascontiguousarray(array), dtype=dtypes[array.dtype.kind], device=self.device)

    def wrap(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(self.wrap(item) for item in result)
        return TracedArray(self, result) if isinstance(result, Tensor) else result

    def torch_dtype(self, dtype: Any) -> torch.dtype:
        wanted = np.dtype(dtype)
        if wanted.kind in "bi":
            return torch.bool if wanted.kind == "b" else torch.int64
        if wanted not in (np.float64, np.complex128):
            raise WrapError(f"arrays of type {wanted} are not supported: use float64")
        return self.dtype if wanted.kind == "f" else self.dtype.to_complex()


def holds_traced(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(holds_traced(item) for item in value)
    return isinstance(value, TracedArray)


class TracedArray(NDArrayOperatorsMixin):
    """A tensor with NumPy's interface.

    No tensor is ever changed in place, since autograd may have saved it: a write swaps in a new one. A
    view holds no tensor, only its base and the function that selects from it, so aliases stay in step.
    """

    def __init__(
        self, tracer: Tracer, source: "Tensor | TracedArray", view: Callable[[Tensor], Tensor] | None = None
    ):
        self.tracer, self._source, self._view = tracer, source, view

    @property
    def tensor(self) -> Tensor:
        if isinstance(self._source, Tensor):
            return self._source
        assert self._view is not None
        return self._view(self._source.tensor)

    def view_through(self, select: Callable[[Tensor], Tensor]) -> "TracedArray":
        selected = select(self.tensor)
        # NumPy hands out single elements as copies.
        return (
            TracedArray(self.tracer, selected)
            if selected.ndim == 0
            else TracedArray(self.tracer, self, select)
        )

    def assign(self, values: Tensor) -> None:
        """`self[...] = values`"""
        current = self.tensor
        while values.ndim > current.ndim:
            values = values.squeeze(0) if values.shape[0] == 1 else values.reshape(current.shape)
        values = values.to(current.dtype).broadcast_to(current.shape)
        if isinstance(self._source, Tensor):
            self._source = values
        else:
            assert self._view is not None
            self._source.put(self._view, values)

    def put(self, select: Callable[[Tensor], Tensor], values: Tensor, accumulate: bool = False) -> None:
        """Write `values` to the entries that `select` picks out."""
        current = self.tensor
        places = select(torch.arange(current.numel(), device=current.device).reshape(current.shape))
        values = values.to(current.dtype).broadcast_to(places.shape).flatten()
        # Inductor would add in place even to a broadcast tensor, whose entries share one address.
        flat, places = current.contiguous().flatten(), places.flatten()
        if accumulate:
            flat = flat.index_add(0, places, values)
        elif places.shape[0] > 0:
            # Of several writes to one entry the last wins, and only that one may get a gradient.
            order = torch.arange(places.shape[0], device=flat.device)
            last = torch.full(flat.shape, -1, device=flat.device).scatter_reduce(0, places, order, "amax")
            flat = torch.where(last >= 0, values[last.clamp(min=0)], flat)
        self.assign(flat.reshape(current.shape))

    def selector(self, key: Any) -> tuple[Callable[[Tensor], Tensor], bool]:
        """`key` as a function on tensors, and whether NumPy would return a view for it."""
        parts = [_plain_index(part) for part in (key if isinstance(key, tuple) else (key,))]
        arrays = [isinstance(part, TracedArray | np.ndarray | list | tuple | range) for part in parts]
        backward = any(isinstance(part, slice) and (part.step or 1) < 0 for part in parts)
        if backward or (any(arrays) and len(parts) > 2 and any(isinstance(part, int) for part in parts)):
            # torch has no negative steps, and orders the axes of such mixed keys differently.
            concrete = tuple(
                np.asarray(part) if array else part for part, array in zip(parts, arrays, strict=True)
            )
            places = self.tracer.tensor(np.arange(self.size).reshape(self.shape)[concrete])
            return lambda tensor: tensor.flatten()[places], not any(arrays)
        index = tuple(
            self._index_tensor(part) if array else part for part, array in zip(parts, arrays, strict=True)
        )
        return lambda tensor: tensor[index], not any(arrays)

    def _index_tensor(self, part: Any) -> Any:
        if isinstance(part, np.ndarray) and part.dtype == bool and part.ndim == 1:
            # A constant mask selects a constant number of entries, which a graph can hold.
            part = np.flatnonzero(part)
        tensor = self.tracer.tensor(part)
        return tensor.long() if tensor.is_floating_point() and tensor.numel() == 0 else tensor

    def _constant_key(self, key: Any) -> Any:
        return np.nonzero(key) if isinstance(key, np.ndarray) and key.dtype == bool and key.ndim > 1 else key

    def __getitem__(self, key: Any) -> "TracedArray":
        return self.tracer.attempt(self._get, self._constant_key(key))

    def _get(self, key: Any) -> "TracedArray":
        select, is_view = self.selector(key)
        return self.view_through(select) if is_view else TracedArray(self.tracer, select(self.tensor))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.attempt(self._set, self._constant_key(key), value)

    def _set(self, key: Any, value: Any) -> None:
        values = self.tracer.tensor(value)
        if isinstance(key, TracedArray) and key.dtype == bool and key.ndim == self.ndim and values.ndim == 0:
            self.assign(torch.where(key.tensor, values, self.tensor))
        else:
            self.put(self.selector(key)[0], values)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self.tracer.attempt(self.tracer.call_ufunc, ufunc, method, inputs, kwargs)

    def __array_function__(
        self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return self.tracer.attempt(self.tracer.call, function, args, kwargs)

    def _method(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(function, (), (self, *args), kwargs)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype = self.tensor.dtype
        return np.dtype(
            complex
            if dtype.is_complex
            else float
            if dtype.is_floating_point
            else bool
            if dtype == torch.bool
            else int
        )

    T = property(np.transpose)
    real = property(np.real)
    imag = property(np.imag)

    def reshape(self, *shape: Any) -> "TracedArray":
        return self._method(
            np.reshape, shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        )

    def transpose(self, *axes: Any) -> "TracedArray":
        return self._method(np.transpose, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> "TracedArray":
        return TracedArray(self.tracer, self.tensor.flatten())

    def astype(self, dtype: Any) -> "TracedArray":
        return TracedArray(self.tracer, self.tensor.to(self.tracer.attempt(self.tracer.torch_dtype, dtype)))

    def conj(self) -> Any:
        return np.conjugate(self)

    def item(self) -> "TracedArray":
        return TracedArray(self.tracer, self.tensor.reshape(()))

    def tolist(self) -> Any:
        return self.item() if self.ndim == 0 else [row.copy().tolist() for row in self]

    def copy(self) -> "TracedArray":
        return TracedArray(self.tracer, self.tensor)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "TracedArray":
        return self.copy()

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator["TracedArray"]:
        return (self[index] for index in range(len(self)))

    # Branches and indices have no gradient to lose. They read values, so such code runs eagerly.
    def __bool__(self) -> bool:
        return self.tracer.attempt(bool, self.tensor)

    def __int__(self) -> int:
        return self.tracer.attempt(int, self.tensor.detach())

    def __index__(self) -> int:
        if self.ndim or self.dtype != int:
            raise TypeError("only a single integer can be used as an index")
        return int(self)

    def __round__(self, digits: int = 0) -> "TracedArray":
        return self._method(np.round, digits)

    def __format__(self, specification: str) -> str:
        return (
            format(self.tracer.attempt(self.tensor.detach().item), specification)
            if specification
            else repr(self)
        )

    def __repr__(self) -> str:
        return f"<traced array of shape {self.shape}>"

    def __float__(self) -> float:
        return self.tracer.attempt(_refuse_escape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = self.tracer.attempt(self.tensor.tolist if self.dtype.kind in "bi" else _refuse_escape)
        return np.array(values, dtype=dtype or self.dtype).reshape(self.shape)


for _name in [
    "sum",
    "mean",
    "max",
    "min",
    "any",
    "all",
    "prod",
    "cumsum",
    "argmin",
    "argmax",
    "argsort",
    "nonzero",
    "clip",
    "round",
    "dot",
    "trace",
    "repeat",
    "ravel",
    "squeeze",
    "swapaxes",
]:
    setattr(TracedArray, _name, partialmethod(TracedArray._method, getattr(np, _name)))


def _plain_index(part: Any) -> Any:
    if isinstance(part, slice):
        bounds = (part.start, part.stop, part.step)
        return slice(
            *(int(bound) if isinstance(bound, np.integer | TracedArray) else bound for bound in bounds)
        )
    return int(part) if isinstance(part, np.integer) else part


def _refuse_escape() -> Any:
    raise WrapError(
        "a value that depends on the positions is handed to code that mlpot cannot follow, or stored in a "
        "plain array, where its gradient would be lost"
    )
