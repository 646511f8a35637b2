"""Lists whose items were added under masks, so that their length is not known."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partialmethod, reduce
from typing import Any, NamedTuple

import numpy as np

from mlpot.tracer.array import TracedArray
from mlpot.tracer.constants import as_operand
from mlpot.tracer.context import Context
from mlpot.tracer.control.flow import Flow, OfUnknownLength
from mlpot.tracer.control.mask import Mask, is_within
from mlpot.tracer.control.merging import is_numeric, merged, tie
from mlpot.tracer.selection import Count, Selection, bounds_of, from_start


class Maybe(NamedTuple):
    """An item that is there if the flag is true, or is None."""

    flag: Any
    value: Any


class Picked(OfUnknownLength):
    """Stands for a list. What it cannot do with all items in place, it does after asking for their flags."""

    # With `__array__`, this makes the tracer take it for the array that it holds.
    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, flow: Flow, items: Iterable[Maybe] = ()) -> None:
        self._flow, self._items, self._home = flow, list(items), flow.tracer.mask
        # The masks under which `append` added items, by the ids of their flags.
        self._masks: dict[int, Mask] = {}
        # The real list, once it has been needed.
        self._list: list[Any] | None = None
        self._ranks: list[Any] = [0]
        self._packed: list[Any] | None = None
        # The length, and how many items there were when it was taken.
        self._length: tuple[Any, int] = 0, 0

    @classmethod
    def of(cls, flow: Flow, items: "Picked | Selection") -> "Picked":
        if isinstance(items, Picked):
            return items
        return cls(flow, map(Maybe, items.flags, items.tracer.wrap(items.rows.tensor)))

    @property
    def items(self) -> list[Maybe]:
        return self._items if self._list is None else [Maybe(None, value) for value in self._list]

    def append(self, value: Any) -> None:
        if self._list is not None:
            return self._changed("append", value)
        mask = self._flow.tracer.mask
        if mask is None or mask is self._home:
            return self._items.append(Maybe(None, value))
        self._masks[id(mask.flag)] = mask
        self._items.append(Maybe(mask.flag, value))

    def become(self, other: "Picked | list[Any]") -> None:
        if self._flow.tracer.mask is not self._home:
            self._flow.settle()
        items = other.items if isinstance(other, Picked) else [Maybe(None, value) for value in other]
        if self._list is None:
            self._items, self._ranks, self._packed, self._length = items, [0], None, (0, 0)
        else:
            self._list[:] = other

    def simplest(self) -> "Picked | list[Any]":
        """A real list, if the code that is running has all the items."""
        mask, masks = self._flow.tracer.mask, self._masks
        for flag, _ in self.items:
            if flag is not None and not (id(flag) in masks and is_within(mask, masks[id(flag)])):
                return self
        return [value for _, value in self.items]

    def as_list(self) -> list[Any]:
        if self._list is None:
            self._list = [value for flag, value in self._items if flag is None or flag]
        return self._list

    def ranks(self) -> list[Any]:
        """How many items there are before each, and then in all."""
        if self._list is not None:
            return list(range(len(self._list) + 1))
        for flag, _ in self._items[len(self._ranks) - 1 :]:
            self._ranks.append(self._ranks[-1] + (1 if flag is None else flag.astype(int)))
        return self._ranks

    def length(self) -> Any:
        if all(flag is None for flag, _ in self.items):
            return len(self.items)
        if self._length[1] != len(self._items):
            self._length = Count.of(np.sum(self._flags()), len(self._items)), len(self._items)
        return self._length[0]

    def __getitem__(self, key: Any) -> Any:
        if self._list is not None or len(self._items) > self._flow.most_indexed:
            return self.as_list()[key]
        if isinstance(key, slice):
            ranked = list(zip(self._items, self.ranks(), strict=False))
            if (ends := bounds_of(key, self.length(), len(ranked))) is None:
                return self.as_list()[key]
            kept = ((all_of(flag, rank >= ends[0], rank < ends[1]), value) for (flag, value), rank in ranked)
            return subset(self._flow, kept)
        place = from_start(key if isinstance(key, TracedArray) else operator.index(key), self.length())
        self._flow.require((place >= 0) & (place < self.length()), IndexError("list index out of range"))
        if type(place) is int and (packed := self._packed_items()) is not None:
            return packed[place]
        ranked = list(zip(self._items, self.ranks(), strict=False))
        return _at(ranked[place:] if type(place) is int else ranked, place)

    def _flags(self) -> Any:
        flags = [True if flag is None else flag for flag, _ in self._items]
        return self._flow.tracer.call(np.array, (flags, int), {})

    def _packed_items(self) -> list[Any] | None:
        """With those that are there first, if all are numbers."""
        if len(self._packed or ()) != len(self._items):
            # It is kept, and may serve under other masks than the one of this moment.
            with self._flow.unmasked():
                order = np.argsort(1 - self._flags(), kind="stable")
                self._packed = taken(self._flow.tracer, [value for _, value in self._items], order)
        return self._packed

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        tracer, values = self._flow.tracer, [value for _, value in self.items]
        if self._list is not None or not values or not all(map(_is_array_like, values)):
            return self.as_list()
        if len({np.shape(as_operand(value)) for value in values}) > 1:
            return self.as_list()
        flags = [True if flag is None else flag for flag, _ in self._items]
        return Selection.of(tracer, values, tracer.mask_of(tuple(flags), lambda: tracer.contents(flags)))

    def __bool__(self) -> bool:
        return bool(self.length() > 0)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.as_list())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(list, name):
            raise AttributeError(name)
        return getattr(self.as_list(), name)

    def __radd__(self, other: Any) -> Any:
        return other + self.as_list()

    def _read(self, name: str, *args: Any) -> Any:
        return getattr(operator, name)(
            self.as_list(), *(x.as_list() if isinstance(x, Picked) else x for x in args)
        )

    def _changed(self, name: str, *args: Any) -> Any:
        self._flow.settle()
        return getattr(self.as_list(), name)(*args)

    def __len__(self) -> int:
        return len(self.as_list())

    def __repr__(self) -> str:
        return repr(self.as_list())


for _name in ("add", "mul", "contains", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Picked, f"__{_name}__", partialmethod(Picked._read, _name))
for _name in ("__setitem__", "__delitem__", "__iadd__", "__imul__"):
    setattr(Picked, _name, partialmethod(Picked._changed, _name))


def taken(tracer: Context, values: list[Any], order: Any) -> list[Any] | None:
    """`[values[k] for k in order]` for traced indices, if all are like numbers, arrays or tuples of those."""
    if all(type(value) is tuple and len(value) == len(values[0]) for value in values):
        columns = [taken(tracer, list(column), order) for column in zip(*values, strict=True)]
        return None if any(each is None for each in columns) else list(zip(*columns, strict=True))
    if not all(map(is_numeric, values)) or len({np.shape(value) for value in values}) > 1:
        return None
    rows = tracer.wrap(tracer.tensor(values))[order]
    for value in values if rows.ndim > 1 else ():
        tie(rows, value)
    return list(rows)


def _at(ranked: list[tuple[Maybe, Any]], place: Any) -> Any:
    result = ranked[-1][0].value
    for (flag, value), rank in reversed(ranked[:-1]):
        if (is_it := all_of(flag, rank == place)) is not False:
            result = value if is_it is None else merged(is_it, value, result)
    return result


def _is_array_like(value: Any) -> bool:
    return all(map(is_numeric, value)) if type(value) in (list, tuple) else is_numeric(value)


def all_of(*flags: Any) -> Any:
    """A traced flag, or else None if all hold and False if one does not. None holds."""
    unknown = [flag for flag in flags if isinstance(flag, TracedArray)]
    if not all(flag is None or flag for flag in flags if not isinstance(flag, TracedArray)):
        return False
    return reduce(operator.and_, unknown) if unknown else None


def subset(flow: Flow, items: Iterable[tuple[Any, Any]]) -> "Picked | list[Any]":
    """From what `all_of` gave for each value."""
    return Picked(flow, (Maybe(flag, value) for flag, value in items if flag is not False)).simplest()


def joined(flow: Flow, function: Callable[..., Any], *args: Any, **kwargs: Any) -> "Picked | list[Any]":
    """A function of `itertools` that makes tuples, applied to lists of `Maybe`."""
    rows = function(*args, **kwargs)
    return subset(flow, ((all_of(*(x.flag for x in row)), tuple(x.value for x in row)) for row in rows))
