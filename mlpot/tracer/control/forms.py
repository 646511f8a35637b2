"""The builtins that would ask for values: `any`, `sorted`, `len` of a list that was filled under masks.

Each form gives NotImplemented, before it has used up anything, where the builtin itself serves.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mlpot.tracer.array import TracedArray, holds_traced, traced_in
from mlpot.tracer.control.flow import Flow, Frame
from mlpot.tracer.control.merging import as_flag, is_numeric, read
from mlpot.tracer.control.picked import Maybe, Picked, all_of, joined, subset, taken
from mlpot.tracer.selection import Count, Selection

# Sorting without values compares each item with all others.
_MOST_SORTED = 64


def is_picked(value: Any) -> bool:
    return isinstance(value, Picked | Selection)


class Forms:
    """`by_id` has them by the id of what they stand for. `builtins` are those that the user's code sees."""

    def __init__(self, flow: Flow, builtins: Mapping[str, Any], callee: Callable[[Any], Any]) -> None:
        self._flow, self._tracer, self._callee = flow, flow.tracer, callee
        named = {
            **{"bool": self.truth, "int": self._integer, "any": self._any, "all": self._all},
            **{"len": self._length, "range": self._range, "sum": self._sum, "list": self._list},
            **{"zip": self._zip, "enumerate": self._enumerate, "sorted": self.sorted},
            **{"min": partial(self._extreme, min), "max": partial(self._extreme, max)},
        }
        others = {
            itertools.product: self._product,
            itertools.combinations: partial(self._tuples, itertools.combinations),
            itertools.permutations: partial(self._tuples, itertools.permutations),
            heapq.nsmallest: partial(self._first_few, False),
            heapq.nlargest: partial(self._first_few, True),
        }
        self.by_id: dict[int, Any] = {id(builtins[name]): form for name, form in named.items()}
        self.by_id |= {id(function): form for function, form in others.items()}

    def items(self, values: Iterable[Any]) -> list[Maybe]:
        if isinstance(values, Picked | Selection):
            return Picked.of(self._flow, values).items
        return [Maybe(None, value) for value in self._callee(list)(values)]

    def truth(self, value: Any = False) -> Any:
        sides = self._flow.sides(value)
        return sides if isinstance(sides, bool) else as_flag(sides[0])

    def negation(self, value: Any) -> Any:
        sides = self._flow.sides(value)
        return not sides if isinstance(sides, bool) else as_flag(sides[1])

    def _integer(self, value: Any = None, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not isinstance(value, TracedArray) or value.ndim:
            return NotImplemented
        value = value.astype(int)
        return value if isinstance(value, TracedArray) else int(value)

    def _any(self, items: Any) -> Any:
        is_array = isinstance(items, TracedArray) and items.ndim == 1
        return self.truth(np.any(items)) if is_array else self._finds(items, self.truth)

    def _all(self, items: Any) -> Any:
        is_array = isinstance(items, TracedArray) and items.ndim == 1
        return self.truth(np.all(items)) if is_array else self.negation(self._finds(items, self.negation))

    def _finds(self, items: Any, test: Callable[[Any], Any]) -> Any:
        """The items after one that may end the search are computed under a mask."""
        found = [False]
        frame = Frame.of_list(self._flow, found)
        rounds = (
            self.items(items) if is_picked(items) else (Maybe(None, x) for x in self._callee(iter)(items))
        )
        with frame.region() as end:
            for flag, item in rounds:
                with frame.region() as otherwise:
                    if (flag is None or otherwise.enters(flag)) and otherwise.enters(test(item)):
                        found[0] = True
                        end.arrive()
                if end.stops():
                    break
        return read(found[0])

    def _length(self, items: Any) -> Any:
        if isinstance(items, Selection):
            return items.count
        return items.length() if isinstance(items, Picked) else NotImplemented

    def _range(self, *bounds: Any) -> Any:
        *start, stop = bounds or (None,)
        if (
            not isinstance(stop, Count)
            or stop.limit > self._flow.most_indexed
            or len(start) > 1
            or holds_traced(start)
        ):
            return NotImplemented
        return subset(
            self._flow, ((all_of(stop > k), k) for k in range(start[0] if start else 0, stop.limit))
        )

    def _sum(self, items: Any, start: Any = 0) -> Any:
        if isinstance(items, Selection):
            return start + np.sum(items, axis=0)
        if not isinstance(items, Picked) or not all(is_numeric(value) for _, value in items.items):
            return NotImplemented
        for flag, value in items.items:
            start = start + (value if flag is None else np.where(flag, value, False))
        return start

    def _list(self, items: Any = ()) -> Any:
        return subset(self._flow, self.items(items)) if is_picked(items) else NotImplemented

    def _zip(self, *columns: Any, strict: bool = False) -> Any:
        if not columns or not all(map(is_picked, columns)):
            return NotImplemented
        first, *others = lists = [self.items(column) for column in columns]
        if any(
            len(each) != len(first) or any(a.flag is not b.flag for a, b in zip(first, each, strict=True))
            for each in others
        ):
            return NotImplemented
        return subset(
            self._flow, ((row[0].flag, tuple(x.value for x in row)) for row in zip(*lists, strict=True))
        )

    def _enumerate(self, iterable: Any, start: Any = 0) -> Any:
        if not is_picked(iterable):
            return NotImplemented
        picked = Picked.of(self._flow, iterable)
        ranked = zip(picked.items, picked.ranks(), strict=False)
        return subset(self._flow, ((flag, (rank + start, value)) for (flag, value), rank in ranked))

    def _tuples(self, function: Any, iterable: Any, r: Any = None) -> Any:
        if (
            not is_picked(iterable)
            or r is None
            or len(found := self.items(iterable)) > self._flow.most_indexed
        ):
            return NotImplemented
        return joined(self._flow, function, found, r)

    def _product(self, *columns: Any, repeat: int = 1) -> Any:
        if not any(map(is_picked, columns)):
            return NotImplemented
        return joined(self._flow, itertools.product, *map(self.items, columns), repeat=repeat)

    def _extreme(self, function: Any, *args: Any, key: Any = None, **options: Any) -> Any:
        """Plain numbers are left to the tracer's own `min` and `max`."""
        items = args[0] if len(args) == 1 else args
        has_tuples = type(items) in (list, tuple) and items and type(items[0]) is tuple
        if options or not (key is not None or has_tuples or is_picked(items)):
            return NotImplemented
        if key is None and is_picked(items):
            array = self._tracer.array_inside(items)
            if isinstance(array, Selection) and (array.ndim, array.dtype) == (1, float):
                return np.max(array) if function is max else np.min(array)
        ordered = self._arranged(items, key, function is max, partial(_first, function))
        self._flow.require(self.truth(ordered), ValueError(f"{function.__name__}() arg is an empty sequence"))
        return ordered[0]

    def _first_few(self, reverse: bool, n: Any, iterable: Any, key: Any = None) -> Any:
        return self.sorted(iterable, key=key, reverse=reverse)[: max(n, 0)]

    def sorted(self, values: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
        return self._arranged(values, key, reverse, partial(sorted, reverse=reverse))

    def _arranged(self, values: Any, key: Any, reverse: bool, builtin: Callable[..., list[int]]) -> Any:
        """Sorted by traced indices if it is a short list of numbers, and otherwise by `builtin`."""
        items = self.items(values)
        key = None if key is None else self._callee(key)
        keys = [
            value if key is None else self._flow.only_if(flag, partial(key, value)) for flag, value in items
        ]
        order = self._order(items, keys, reverse)
        if (
            order is not None
            and (ordered := taken(self._tracer, [value for _, value in items], order)) is not None
        ):
            count = Picked(self._flow, items).length()
            return subset(self._flow, ((all_of(count > k), value) for k, value in enumerate(ordered)))
        present = [k for k, (flag, _) in enumerate(items) if flag is None or flag]
        return [items[k].value for k in builtin(present, key=keys.__getitem__)]

    def _order(self, items: list[Maybe], keys: list[Any], reverse: bool) -> Any:
        """Traced indices, with the absent items last; or None."""
        numbers = (x for x in traced_in([keys, [item.flag for item in items]]) if not x.ndim)
        if len(keys) > _MOST_SORTED or all(isinstance(self._flow.sides(x), bool) for x in numbers):
            return None
        are_tuples = all(type(key) is tuple and len(key) == len(keys[0]) for key in keys)
        # An array can follow in a tuple only if no two are equal before it.
        columns = list(itertools.takewhile(_are_real, zip(*keys, strict=True) if are_tuples else [keys]))
        rest = [key[len(columns) :][:1] for key in keys] if are_tuples else []
        if not columns or not all(is_numeric(x) and np.ndim(x) for each in rest for x in each):
            return None
        arrays = [self._array(column) * (-1 if reverse else 1) for column in reversed(columns)]
        if any(item.flag is not None for item in items):
            arrays.append(1 - self._array([True if flag is None else flag for flag, _ in items]))
        order = np.argsort(arrays[0], kind="stable")
        for array in arrays[1:]:
            order = order[np.argsort(array[order], kind="stable")]
        return order

    def entry(self, table: Sequence[Any], place: TracedArray) -> Any:
        """Of a list of numbers, or of tuples of them, at a traced index. Otherwise None."""
        kinds = set(map(type, table))
        if kinds == {tuple} and len(set(map(len, table))) == 1:
            row = tuple(self.entry(column, place) for column in zip(*table, strict=True))
            return None if any(each is None for each in row) else row
        if not table or not (kinds <= {int, float, np.float64} or bool not in kinds and _are_real(table)):
            return None
        self._flow.has_merged = True
        return TracedArray(self._tracer, self._tracer.tensor(list(table)))[place]

    def _array(self, values: Any) -> Any:
        return self._tracer.wrap(self._tracer.tensor(list(values)))


def _are_real(values: Iterable[Any]) -> bool:
    return all(is_numeric(x) and not np.ndim(x) and not np.iscomplexobj(x) for x in values)


def _first(extreme: Any, places: list[int], key: Any) -> list[int]:
    return [extreme(places, key=key)] if places else []
