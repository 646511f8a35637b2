"""Places in which Python keeps a value, to be read again later, or given their old value for a while."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import eq, is_
from types import CellType
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

MISSING = object()
CONTAINERS = (dict, list, set, deque)
_SMALL_BYTES = 8000


def _unwritable(value: Any) -> None:
    """For a place that follows from others, or is never restored."""


class _Place(NamedTuple):
    label: str
    read: Callable[[], Any]
    write: Callable[[Any], None]
    same: Callable[[Any, Any], bool]
    value: Any


class Places:
    """Each method that adds a place returns what is in it now.

    Attributes:
        bytes_compared: By each call of `are_unchanged`, in arrays.
    """

    def __init__(self) -> None:
        self._all: list[_Place] = []
        self.bytes_compared = 0
        # The same again, laid out so that `are_unchanged` runs few lines of Python: it is part of each call.
        self._checks: list[tuple[Callable[[], Any], Any]] = []
        self._views: list[Any] = []
        self._items: list[Any] = []
        self._empty: list[Any] = []

    def entry(self, namespace: dict[Any, Any], name: Any) -> Any:
        read = partial(namespace.get, name, MISSING)
        return self._add(str(name), read, partial(_set_entry, namespace, name))

    def attribute(self, owner: Any, name: str) -> Any:
        """One that no dictionary holds, or a class's own."""
        if isinstance(owner, type):
            read = partial(vars(owner).get, name, MISSING)
        else:
            read = partial(getattr, owner, name, MISSING)
        return self._add(name, read, partial(_set_attribute, owner, name))

    def cell(self, cell: CellType, name: str) -> Any:
        return self._add(name, partial(_cell_contents, cell), partial(_set_attribute, cell, "cell_contents"))

    def value(self, read: Callable[[], Any], label: str) -> Any:
        """Whatever `read` gives, which is compared by `==`."""
        return self._add(label, read, _unwritable, eq)

    def items(self, read: Callable[[], tuple[Any, ...]], label: str) -> tuple[Any, ...]:
        return self._add(label, read, _unwritable, _identical)

    def result(self, read: Callable[[], Any], label: str) -> Any:
        """Of a call that gives the same object for as long as it is valid."""
        return self._add(label, read, _unwritable)

    def size(self, container: Any, label: str) -> None:
        if not container:
            # A torch module has a dozen of these, and `any` looks at them all in one call.
            self._empty.append(container)
            return self._all.append(_Place(label, partial(len, container), _unwritable, eq, 0))
        # Python keeps one object for each small integer, and identity is the quickest comparison.
        self._add(label, partial(len, container), _unwritable, is_ if len(container) <= 256 else eq)

    def contents(self, container: Any, label: str) -> tuple[Any, ...]:
        """Of a dictionary, the keys and then the values."""
        views = [container.keys(), container.values()] if isinstance(container, dict) else [container]
        items = _joined(views)
        self._all.append(
            _Place(label, partial(_joined, views), partial(_refill, container), _identical, items)
        )
        self._views += views if items else []
        self._items += items
        self.size(container, label)
        return items

    def array(self, array: np.ndarray, label: str) -> bytes:
        """A large one that is read-only costs nothing, since it need only be seen to stay so."""
        if array.nbytes > _SMALL_BYTES and _is_frozen(array):
            self.value(partial(_is_frozen, array), label)
            return id(array).to_bytes(8)
        data = np.ndarray.tobytes(array)
        self._all.append(
            _Place(label, partial(np.ndarray.tobytes, array), partial(_refill_array, array), eq, data)
        )
        # `startswith` compares with an array's memory without copying it, if that is in one piece.
        in_one_piece = array.flags.c_contiguous and array.dtype.kind in "biufc"
        holds = (
            partial(data.startswith, cast(bytes, array)) if in_one_piece else partial(_holds, self._all[-1])
        )
        self._checks.append((holds, True))
        self.bytes_compared += len(data)
        return data

    def tensor(self, tensor: Tensor, label: str) -> Any:
        # Code may keep one from a call that was traced, and such a tensor has no memory.
        if type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor):
            return self.value(partial(_memory_of, tensor), label)
        return None

    def _add(
        self,
        label: str,
        read: Callable[[], Any],
        write: Callable[[Any], None],
        same: Callable[[Any, Any], bool] = is_,
    ) -> Any:
        self._all.append(place := _Place(label, read, write, same, read()))
        self._checks.append((read, place.value) if same is is_ else (partial(_holds, place), True))
        return place.value

    def are_unchanged(self) -> bool:
        for read, value in self._checks:
            if read() is not value:
                return False
        if any(self._empty):
            return False
        return not self._views or all(map(is_, chain.from_iterable(self._views), self._items))

    def changes(self) -> Iterator[tuple[str, Any, Any]]:
        """Each label, with what is there now and what was."""
        for place in self._all:
            if not place.same(now := place.read(), place.value):
                yield place.label, now, place.value

    def first_change(self) -> str:
        return next((repr(label) for label, _, _ in self.changes()), "an attribute")

    @contextmanager
    def restored(self, replacements: Mapping[int, Any]) -> Iterator[None]:
        """As they were when added, but with `replacements` for the objects that have those ids."""
        present = [place.read() for place in self._all]
        try:
            self._write([_replaced(place.value, replacements) for place in self._all])
            yield
        finally:
            self._write(present)

    def _write(self, values: list[Any]) -> None:
        for place, value in zip(self._all, values, strict=True):
            if not place.same(place.read(), value):
                place.write(value)


def _replaced(value: Any, replacements: Mapping[int, Any]) -> Any:
    """Tuples and partial functions cannot be written to, so they are made anew."""
    if isinstance(value, tuple):
        items = [_replaced(item, replacements) for item in value]
        return value if _identical(items, value) else getattr(type(value), "_make", type(value))(items)
    if type(value) is partial and (args := _replaced(value.args, replacements)) is not value.args:
        keywords = {name: _replaced(item, replacements) for name, item in value.keywords.items()}
        return partial(value.func, *args, **keywords)
    return replacements.get(id(value), value)


def _holds(place: _Place) -> bool:
    return bool(place.same(place.read(), place.value))


def _memory_of(tensor: Tensor) -> Any:
    """On a CPU its bytes, since a write through `.data` or `.numpy()` leaves the version as it was."""
    storage = tensor.untyped_storage()
    if storage.device.type == "cpu":
        return ctypes.string_at(storage.data_ptr(), storage.nbytes())
    return storage.data_ptr(), tensor.is_inference() or tensor._version


def _is_frozen(array: Any) -> bool:
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return array is None or type(array) is bytes


def _identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _joined(views: list[Any]) -> tuple[Any, ...]:
    return tuple(chain.from_iterable(views))


def _cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _set_entry(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        del namespace[name]
    else:
        namespace[name] = value


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    # Past the owner's own method, which a frozen dataclass has refuse.
    base: Any = type if isinstance(owner, type) else object
    if value is MISSING:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


def _refill(container: Any, items: tuple[Any, ...]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _refill_array(array: np.ndarray, data: bytes) -> None:
    # A view that is read-only changes with its base, which is put back if the code can reach it.
    if array.flags.writeable:
        array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)
