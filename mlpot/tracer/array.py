"""An array that NumPy code can compute with, while torch records the arithmetic."""

import dis
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partialmethod, reduce
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from mlpot.compiler.values import can_guard, first_sample, has_values, values_of
from mlpot.errors import TraceError, ValuesNeededError
from mlpot.tracer.context import Context
from mlpot.tracer.tape import DTYPES, Entries, kind_of

Select = Callable[[Tensor], Tensor]
# It may be the source of an array that is never written to.
Frozen = Tensor | Entries
_SEQUENCES = list, tuple


def all_of(array: Any) -> Any:
    """The view that is another name for its base."""
    return array


def holds_traced(value: Any) -> bool:
    if isinstance(value, _SEQUENCES):
        return any(map(holds_traced, value))
    return isinstance(value, TracedArray)


def traced_in(value: Any) -> Iterator["TracedArray"]:
    if isinstance(value, TracedArray):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from traced_in(item)


def is_inexact(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and (tensor.is_floating_point() or tensor.is_complex())


def floating(tensor: Tensor) -> Tensor:
    """For where torch would turn integers and flags into float32, and NumPy into float64."""
    return tensor if is_inexact(tensor) else tensor.double()


def common(*tensors: Tensor) -> list[Tensor]:
    """Products in torch want one dtype, where NumPy promotes."""
    dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    return [tensor.to(dtype) for tensor in tensors]


class TracedArray(NDArrayOperatorsMixin):
    """A tensor with NumPy's interface.

    No tensor is ever changed in place, since autograd may have saved it: a write swaps in a new one. A
    view holds only its base and the function that selects from it, so aliases stay in step.

    In a loop it holds entries of the tape instead, and has a tensor only once that is asked for. Its views
    are then NumPy's own views of the ids. `view_of_ids` is `view` in NumPy, for one that is older than that.
    """

    # Weak references to the arrays that it is, or is not, by the outcome of an `if`. Views have none.
    twins: tuple[Any, ...] = ()
    # For a view that is on the tape.
    _whole: "TracedArray | None" = None
    # False in a subclass that gives indices or operators another meaning.
    is_plain = True

    def __init__(
        self,
        tracer: Context,
        source: "Tensor | TracedArray | Entries",
        view: Select | None = None,
        view_of_ids: Callable[[np.ndarray], np.ndarray] | None = None,
    ):
        self.tracer, self._source, self._view, self._view_of_ids = tracer, source, view, view_of_ids
        self._selected: tuple[Tensor, Tensor] | None = None

    @property
    def tensor(self) -> Tensor:
        if isinstance(self._source, Entries):
            return self.tracer.tape.tensor(self._source)
        if isinstance(self._source, Tensor):
            return self._source
        assert self._view is not None
        whole = self._source.tensor
        if self._selected is None or self._selected[0] is not whole:
            self._selected = whole, self._view(whole)
        return self._selected[1]

    def entries(self) -> Entries:
        """Its present contents, on the tape. Raises `NotImplementedError` if it had better stay a tensor."""
        if type(self._source) is Entries:
            return self._source
        if not (self.is_plain and self.tracer.is_small(self.size)):
            raise NotImplementedError
        return self._own_entries() or self.tracer.tape.of_tensor(self.tensor)

    def frozen(self) -> Frozen:
        """Its present contents, as one object for all arrays that are known to hold the same."""
        return self.tracer.tape.frozen(own) if (own := self._deferred()) else self.tensor

    @property
    def has_values(self) -> bool:
        """Found without running what is deferred, which in a graph is taken to have none."""
        tape, own = self.tracer.tape, self._deferred()
        return tape.has_values if own and tape.is_computed(own) else has_values(self.tensor)

    def _deferred(self) -> Entries | None:
        """Its own entries, if it or its base is on the tape already."""
        if isinstance(source := self._source, Entries):
            return source
        return self._own_entries() if isinstance(source, TracedArray) and source._deferred() else None

    def _own_entries(self) -> Entries | None:
        """Move to the tape for good, if all aliases can stay in step. A write to the ids is then its own."""
        if not self.is_plain:
            return None
        if isinstance(source := self._source, Entries):
            return source
        if isinstance(source, Tensor):
            if type(source.numel()) is not int:
                return None
            self._source = self.tracer.tape.of_tensor(source)
            return self._source
        if self._view_of_ids is None or (whole := source._own_entries()) is None or not whole.shape:
            return None
        ids = self._view_of_ids(whole.ids)
        if not (ids.ndim and np.may_share_memory(ids, whole.ids)):
            return None
        self._source, self._whole = Entries(ids, whole.kind), source.whole()
        return self._source

    def _ids_for(self, key: Any) -> Entries | None:
        """Its own entries, if NumPy can apply this key to their ids."""
        if not self.tracer.defers or type(key) is not int and holds_traced(key):
            return None
        if (own := self._deferred()) is None and self.is_plain and type(self.size) is int and self.ndim:
            # A large share of a large array is taken more cheaply from the tensor.
            size = np.broadcast_to(0, self.shape)[key].size
            own = self._own_entries() if self.tracer.is_small(size) or 16 * size < self.size else None
        return None if own is None or type(own.ids) is int else own

    def as_laid_out(self) -> Tensor:
        """A tensor with the strides that NumPy's array would have."""
        if isinstance(self._source, Entries):
            ids = np.asarray(self._source.ids)
            return torch.empty_strided(ids.shape, [abs(stride) // ids.itemsize for stride in ids.strides])
        if isinstance(self._source, Tensor):
            return self._source.contiguous()
        assert self._view is not None
        return self._view(self._source.as_laid_out())

    def view_through(self, select: Select, of_ids: Any = None) -> "TracedArray":
        """`of_ids` is `select` in NumPy."""
        if of_ids is not None and (own := self._deferred()) and own.shape:
            return self._part(of_ids(own.ids), own)
        view = TracedArray(self.tracer, self, select, of_ids)
        # NumPy hands out single elements as copies.
        return view if view.ndim else TracedArray(self.tracer, view.tensor)

    def _part(self, ids: Any, own: Entries) -> "TracedArray":
        """With these of its own ids, which are a view of them or a copy."""
        if not ids.ndim:
            return TracedArray(self.tracer, Entries(int(ids), own.kind))
        part = TracedArray(self.tracer, Entries(ids, own.kind))
        if np.may_share_memory(ids, own.ids):
            part._whole = self.whole()
        return part

    def whole(self) -> "TracedArray":
        """The array that it is a view of, or else itself."""
        if isinstance(self._source, TracedArray):
            return self._source.whole()
        return self if self._whole is None else self._whole

    def assign(self, values: Tensor) -> None:
        """`self[...] = values`"""
        if isinstance(own := self._source, Entries):
            if not own.shape:
                self._source = self.tensor
                return self.assign(values)
            require_no_twin(self.whole())
            values = _fitted(values, torch.Size(own.shape), self.tracer.dtypes[own.kind])
            if (mask := self.tracer.mask) is not None:
                values = torch.where(mask.flag.tensor, values, self.tensor)
            own.ids[...] = self.tracer.tape.of_tensor(values).ids
            return
        current = self.tensor
        values = _fitted(values, current.shape, current.dtype)
        if isinstance(own, Tensor):
            require_no_twin(self)
            mask = self.tracer.mask
            self._source = values if mask is None else torch.where(mask.flag.tensor, values, current)
        elif self._view is all_of:
            own.assign(values)
        else:
            assert self._view is not None
            own.put(self._view, values, distinct=True)

    def places(self, select: Select) -> Tensor:
        """The flat indices of the entries that `select` picks out."""
        current = self.tensor
        return select(torch.arange(current.numel(), device=current.device).reshape(current.shape))

    def put(self, select: Select, values: Tensor, distinct: bool) -> None:
        """Write `values` to the entries that `select` picks out, which may repeat unless `distinct`."""
        current, places = self.tensor, self.places(select)
        values, places = _fitted(values, places.shape, current.dtype).flatten(), places.flatten()
        # Inductor would write in place even to a broadcast tensor, whose entries share one address.
        flat = current.contiguous().flatten()
        if distinct:
            flat = flat.scatter(0, places, values)
        elif places.shape[0] > 0:
            # Of several writes to one entry the last wins, and only that one may get a gradient.
            order = torch.arange(places.shape[0], device=flat.device)
            last = torch.full(flat.shape, -1, device=flat.device).scatter_reduce(0, places, order, "amax")
            flat = torch.where(last >= 0, values[last.clamp(min=0)], flat)
        self.assign(flat.reshape(current.shape))

    def selector(self, key: Any) -> tuple[Select, bool]:
        """`key` as a function on tensors, and whether NumPy would return a view for it."""
        parts = _plain_key(key)
        arrays = [isinstance(part, TracedArray | np.ndarray | list) for part in parts]
        backward = any(isinstance(part, slice) and (part.step or 1) < 0 for part in parts)
        numbers = [isinstance(part, TracedArray) and part.ndim == 0 for part in parts]
        if any(numbers) and numbers == arrays:
            return self._at_numbers(parts), True
        mixed = any(arrays) and len(parts) > 2 and any(type(part) is int for part in parts)
        if not backward and (any(numbers) or (mixed and holds_traced(parts))):
            # Beside arrays, a number acts as one. Indexing by the number itself would read its value.
            listed = [
                [part] if is_one or type(part) is int else part
                for part, is_one in zip(parts, numbers, strict=True)
            ]
            return self.selector(tuple(listed))
        if backward or mixed:
            # torch has no negative steps, and orders the axes of such mixed keys differently.
            concrete = tuple(np.asarray(part) if isinstance(part, TracedArray) else part for part in parts)
            places = self.tracer.tensor(np.arange(self.tensor.numel()).reshape(self.shape)[concrete])
            return lambda tensor: tensor.flatten()[places[None]][0], not any(arrays)
        index = [self._index(part) if array else part for part, array in zip(parts, arrays, strict=True)]
        return lambda tensor: tensor[tuple(index)], not any(arrays)

    def _at_numbers(self, parts: Sequence[Any]) -> Select:
        """For a key whose traced parts are single numbers, and which has no arrays."""
        others, _ = self.selector(tuple(slice(None) if isinstance(x, TracedArray) else x for x in parts))
        skipped = self.ndim - sum(part is not None and part is not ... for part in parts)
        ends = accumulate(skipped if part is ... else type(part) is not int for part in parts)
        found = {
            end - 1: part for end, part in zip(ends, parts, strict=True) if isinstance(part, TracedArray)
        }
        # With a new axis, because indexing by a single number would read its value.
        axes, index = tuple(found), tuple(self._index(part)[None] for part in found.values())
        return lambda tensor: others(tensor).movedim(axes, tuple(range(len(axes))))[index][0]

    def _index(self, part: Any) -> Tensor:
        tensor = self.tracer.tensor(part)
        if self.tracer.mask is not None and tensor.dtype == torch.int64 and not has_values(tensor):
            # On a side that is not taken, an index may be out of range.
            tensor = torch.where(self.tracer.mask.flag.tensor, tensor, 0)
        return tensor.long() if tensor.is_floating_point() and tensor.numel() == 0 else tensor

    def __getitem__(self, key: Any) -> Any:
        self.tracer.look_for_loop()
        return self.tracer.attempt(self._get, key)

    def _get(self, key: Any) -> Any:
        if (own := self._ids_for(key)) and (own.kind in "fc" or not self.tracer.tape.has_values):
            return self._part(own.ids[key], own)
        if holds_traced(key) and (selection := self.tracer.select(self, key)) is not None:
            return selection
        select, is_view = self.selector(key)
        if not is_view:
            return self.tracer.wrap(select(self.tensor))
        return self.view_through(select, None if holds_traced(key) else itemgetter(_plain_key(key)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.attempt(self._set, key, value)

    def _set(self, key: Any, value: Any) -> None:
        if (own := self._ids_for(key)) is not None:
            require_no_twin(self.whole())
            if self.tracer.mask is not None:
                value = np.where(self.tracer.mask.flag, value, self[key])
            try:
                entries = self.tracer.entries(value, own.kind)
            except NotImplementedError:
                values = self.tracer.tensor(value)
                entries = self.tracer.tape.of_tensor(
                    _fitted(values, values.shape, self.tracer.dtypes[own.kind])
                )
            own.ids[key] = entries.ids
            return
        if holds_traced(key) and self.tracer.assign_selected(self, key, value):
            return
        if key is ... or (isinstance(key, slice) and _is_whole(key) and self.ndim):
            self.assign(self.tracer.tensor(value))
        else:
            select, is_view = self.selector(key)
            self.put(select, self.tracer.tensor(value), distinct=is_view)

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
        return own.shape if (own := self._deferred()) else tuple(self.tensor.shape)

    @shape.setter
    def shape(self, shape: Any) -> None:
        base = TracedArray(self.tracer, self._source, self._view, self._view_of_ids)
        base._whole = self._whole
        TracedArray.__init__(self, self.tracer, base, *[lambda array: array.reshape(shape)] * 2)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[own.kind if (own := self._deferred()) else kind_of(self.tensor)]

    @property
    def flat(self) -> "TracedArray":
        return self.view_through(lambda tensor: tensor.reshape(-1))

    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    flags = property(lambda self: np.empty(self.shape, bool).flags)
    T = property(np.transpose)
    mT = property(np.matrix_transpose)
    real = property(np.real)
    imag = property(np.imag)

    def reshape(self, *shape: Any, **options: Any) -> "TracedArray":
        return self._method(np.reshape, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> "TracedArray":
        return self._method(np.transpose, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> "TracedArray":
        return self._method(np.ravel, **({} if order == "C" else {"order": order})).copy()

    def astype(self, dtype: Any, order: str = "K", casting: str = "unsafe", copy: bool = True) -> Any:
        return self._method(np.array, dtype, copy=copy or None)

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Any:
        return self._method(np.clip, min, max, **options)

    def compress(self, condition: Any, axis: int | None = None) -> Any:
        return np.compress(condition, self, axis)

    def conjugate(self) -> Any:
        return np.conjugate(self)

    conj = conjugate

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = self._method(np.sort, *args, **kwargs)

    def view(self, dtype: Any = None) -> "TracedArray":
        if dtype is None or np.dtype(dtype) == self.dtype:
            return self[...]
        # Copies, since a write to one would have to change half of a number in the other.
        if (self.dtype, np.dtype(dtype)) == (float, complex):
            return self[..., 0::2] + 1j * self[..., 1::2]
        if (self.dtype, np.dtype(dtype)) == (complex, float):
            return TracedArray(self.tracer, torch.view_as_real(self.tensor).flatten(-2))
        return self.tracer.attempt(refuse_escape)

    def item(self, *index: Any) -> "TracedArray":
        chosen = self if not index else self.flat[index[0]] if len(index) == 1 else self[index]
        return (chosen.reshape(()) if chosen.ndim else chosen).copy()

    def tolist(self) -> Any:
        return self.item() if self.ndim == 0 else [row.tolist() for row in self]

    def copy(self, order: str = "C") -> "TracedArray":
        return TracedArray(self.tracer, own.copy() if (own := self._deferred()) else self.tensor)

    def __copy__(self) -> "TracedArray":
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TracedArray":
        return self.copy()

    def __len__(self) -> int:
        return self.shape[0] if self.ndim else len(self.tensor)

    def __iter__(self) -> Iterator["TracedArray"]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __mul__(self, other: Any) -> Any:
        repeats = type(other) in (list, tuple) and not self.ndim and self.dtype == int
        return other * int(self) if repeats else super().__mul__(other)

    def __rmul__(self, other: Any) -> Any:
        return self * other if type(other) in (list, tuple) else super().__rmul__(other)

    def __round__(self, digits: int | None = None) -> Any:
        return self._method(np.round).astype(int) if digits is None else self._method(np.round, digits)

    # Branches, indices and text have no gradient to lose. They read values, so such code runs eagerly.
    def __bool__(self) -> bool:
        if self._deferred() and self.dtype == float:
            return bool(self != 0)
        if self._is_readable() and (self.tracer.choose_branch is None or self.tracer.tape.has_values):
            return bool(self._values())
        return self.tracer.attempt(self.tracer.decide, self.tensor)

    def __int__(self) -> int:
        # A graph is then tied to the whole part alone.
        if self._deferred() and self.dtype == float:
            return int(self.astype(int))
        is_whole = self._is_readable() or has_values(self.tensor)
        return int((self if is_whole else TracedArray(self.tracer, self.tensor.long()))._values().item())

    def __index__(self) -> int:
        if self.ndim or self.dtype != int:
            raise TypeError("only a single integer can be used as an index")
        return int(self)

    def __hash__(self) -> int:
        return hash(self._values().item() if self.dtype.kind in "bi" else self.tracer.attempt(refuse_escape))

    def __format__(self, specification: str) -> str:
        return format(self._for_text()[()], specification)

    def _for_text(self) -> np.ndarray:
        self.tracer.wrote_text = True
        return (
            first_sample(self.tensor) if self.tracer.shows_text and can_guard(self.tensor) else self._values()
        )

    def __str__(self) -> str:
        return format(self, "")

    def __repr__(self) -> str:
        return f"<traced array of shape {self.shape}>"

    def __float__(self) -> float:
        caller = sys._getframe(1)
        step = next((s for s in dis.get_instructions(caller.f_code) if s.offset == caller.f_lasti), None)
        # The one harmless use: no arithmetic with `%` converts its operands, but "%.3f" % energy does.
        if step is None or step.argrepr != "%":
            return self.tracer.attempt(refuse_escape)
        return self._for_text().item()

    def __complex__(self) -> complex:
        return self.tracer.attempt(refuse_escape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(
            self._values() if self.dtype.kind in "bi" else self.tracer.attempt(refuse_escape), dtype
        )

    def _is_readable(self) -> bool:
        """Whether the tape can give its values, and leave it deferred."""
        return (
            isinstance(self._source, Entries) and self._source.kind in "bi" and self.tracer.tape.is_readable
        )

    def _values(self) -> np.ndarray:
        if self._is_readable():
            return self.tracer.attempt(self.tracer.tape.values, self._source)
        self.tracer.before_reading(self)
        return self.tracer.attempt(values_of, self.tensor)


_FUNCTIONS_AS_METHODS = (
    *("sum", "mean", "max", "min", "any", "all", "prod", "std", "var", "cumsum", "cumprod", "round", "dot"),
    *("argmin", "argmax", "argsort", "argpartition", "nonzero", "searchsorted", "trace", "diagonal"),
    *("repeat", "take", "ravel", "squeeze", "swapaxes"),
)
for _name in _FUNCTIONS_AS_METHODS:
    setattr(TracedArray, _name, partialmethod(TracedArray._method, getattr(np, _name)))


def _fitted(values: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    while values.ndim > len(shape):
        values = values.squeeze(0) if values.shape[0] == 1 else values.reshape(shape)
    # The same tensor if possible, by which a copy is known to be unchanged.
    values = values if values.dtype == dtype else values.to(dtype)
    return values if values.shape == shape else values.broadcast_to(shape)


def _is_whole(key: slice) -> bool:
    return key.start is None and key.stop is None and key.step is None


def _plain_key(key: Any) -> tuple[Any, ...]:
    return tuple(part for entry in (key if isinstance(key, tuple) else (key,)) for part in _plain(entry))


def _plain(part: Any) -> tuple[Any, ...]:
    """One entry of a key, as the entries that mean the same to torch."""
    if isinstance(part, slice):
        bounds = (part.start, part.stop, part.step)
        return (slice(*(int(b) if isinstance(b, np.integer | TracedArray) else b for b in bounds)),)
    if isinstance(part, TracedArray):
        return _plain(np.asarray(part)) if part.dtype == bool else (part,)
    if isinstance(part, list | tuple | range):
        return (list(part),) if holds_traced(part) else _plain(np.array(part, None if len(part) else int))
    if isinstance(part, np.ndarray) and part.dtype == bool and part.ndim:
        # A known mask selects a known number of entries, which a graph can hold.
        return np.nonzero(part)
    return (int(part) if isinstance(part, np.integer) else part,)


def require_no_twin(array: Any) -> None:
    if any(twin() is not None for twin in array.twins):
        raise ValuesNeededError("it writes to an array that is one of two, by the outcome of an `if`")


def refuse_escape() -> Any:
    raise TraceError("a value is handed to code that mlpot cannot follow, where its gradient would be lost")
