"""Places in which Python keeps a value, to be read again later, or given their old value for a while."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import call, eq, is_
from types import CellType
from typing import Any, NamedTuple

import numpy as np

MISSING = object()
CONTAINERS = (dict, list, set, deque)


class _Place(NamedTuple):
    label: str
    read: Callable[[], Any]
    write: Callable[[Any], None]
    same: Callable[[Any, Any], bool]
    value: Any


class Places:
    """Each method that adds a place returns what is in it now."""

    def __init__(self) -> None:
        self._all: list[_Place] = []
        # The same again, laid out so that `are_unchanged` runs few lines of Python: it is part of each call.
        self._readers: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._views: list[Any] = []
        self._items: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._arrays: list[_Place] = []

    def __len__(self) -> int:
        return len(self._values) + len(self._items)

    def entry(self, namespace: dict[str, Any], name: str) -> Any:
        return self._single(name, partial(namespace.get, name, MISSING), partial(_set_entry, namespace, name))

    def attribute(self, owner: Any, name: str) -> Any:
        """One that no dictionary holds, or a class's own."""
        read = partial(vars(owner).get if isinstance(owner, type) else partial(getattr, owner), name, MISSING)
        return self._single(name, read, partial(_set_attribute, owner, name))

    def cell(self, cell: CellType, name: str) -> Any:
        return self._single(
            name, partial(_cell_contents, cell), partial(_set_attribute, cell, "cell_contents")
        )

    def contents(self, container: Any, label: str) -> tuple[Any, ...]:
        """Of a dictionary, the keys and then the values."""
        views = [container.keys(), container.values()] if isinstance(container, dict) else [container]
        items = _joined(views)
        self._all.append(
            _Place(label, partial(_joined, views), partial(_refill, container), _identical, items)
        )
        self._views += views
        self._items += items
        self.size(container)
        return items

    def size(self, container: Any) -> None:
        self._sized.append(container)
        self._sizes.append(len(container))

    def array(self, array: np.ndarray, label: str) -> bytes:
        self._arrays.append(_Place(label, array.tobytes, partial(_refill_array, array), eq, array.tobytes()))
        self._all.append(self._arrays[-1])
        return self._arrays[-1].value

    def _single(self, label: str, read: Callable[[], Any], write: Callable[[Any], None]) -> Any:
        self._all.append(_Place(label, read, write, is_, value := read()))
        self._readers.append(read)
        self._values.append(value)
        return value

    def are_unchanged(self) -> bool:
        return (
            list(map(len, self._sized)) == self._sizes
            and all(map(is_, map(call, self._readers), self._values))
            and all(map(is_, chain.from_iterable(self._views), self._items))
            and all(place.read() == place.value for place in self._arrays)
        )

    def first_change(self) -> str:
        changed = (repr(place.label) for place in self._all if not place.same(place.read(), place.value))
        return next(changed, "an attribute")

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
