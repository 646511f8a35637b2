"""`array[mask]` and `np.nonzero(mask)` in a graph, where the number of entries that they pick is not known.

All entries are kept beside the mask. Arithmetic acts on all of them, and a sum or a masked assignment
then leaves out the others. Any other use needs the values, and so makes the mask a guard.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from mlpot.tracer.array import Frozen, TracedArray, traced_in
from mlpot.tracer.context import Context


class Count(TracedArray):
    """A number of picked items, which is at most `limit`. If they are a selection's, it has their `mask`."""

    limit: int
    mask: Frozen | None

    @classmethod
    def of(cls, number: Any, limit: int, mask: Frozen | None = None) -> Any:
        if not isinstance(number, TracedArray):
            return int(number)
        count: Any = number.copy()
        count.__class__, count.limit, count.mask = cls, limit, mask
        return count

    def __add__(self, other: Any) -> Any:
        total = super().__add__(other)
        return Count.of(total, self.limit + other) if type(other) is int else total

    def __sub__(self, other: Any) -> Any:
        return self + -other if type(other) is int else super().__sub__(other)


class Selection(TracedArray):
    """`rows[mask.ravel()]`. Two selections have the same length if they have the very same mask."""

    is_plain = False

    def __init__(self, rows: TracedArray, mask: Frozen) -> None:
        super().__init__(rows.tracer, rows)
        self.rows, self.mask = rows, mask

    @classmethod
    def of(cls, tracer: Context, rows: Any, mask: Frozen) -> "Selection":
        """From any new array that has a row for each entry of the mask."""
        return cls(rows if type(rows) is TracedArray else TracedArray(tracer, tracer.contents(rows)), mask)

    @property
    def tensor(self) -> Tensor:
        return self.settled().tensor

    def settled(self) -> TracedArray:
        """The picked rows alone, for which the mask is read."""
        return TracedArray(self.tracer, self.tracer.contents(self.rows[self._known_mask()]))

    def _known_mask(self) -> np.ndarray:
        return np.asarray(self.picked)

    def as_laid_out(self) -> Tensor:
        return self.tensor

    def assign(self, values: Tensor) -> None:
        self.rows[self._known_mask()] = TracedArray(self.tracer, values)

    def copy(self, order: str = "C") -> "Selection":
        return Selection(self.rows.copy(), self.mask)

    @property
    def ndim(self) -> int:
        return self.rows.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.rows.dtype

    @property
    def size(self) -> Any:
        return self.count if self.ndim == 1 else self.count * int(np.prod(self.rows.shape[1:]))

    @cached_property
    def picked(self) -> TracedArray:
        """(rows,) flags."""
        return _as_rows(self.tracer, TracedArray(self.tracer, self.mask), len(self.mask.shape))

    @property
    def flags(self) -> list[TracedArray]:
        """The same as single flags, which are the same objects for all selections with this mask."""
        return self.tracer.mask_of((self.mask,), lambda: list(self.picked))

    @cached_property
    def count(self) -> Any:
        return Count.of(np.sum(self.picked), self.rows.shape[0], self.mask)

    @cached_property
    def _ranks(self) -> Any:
        """(rows,) the place of each that is picked."""
        return np.cumsum(self.picked) - 1

    def elsewhere(self, fill: Any = False) -> Any:
        """All the rows, with `fill` in those that were not picked."""
        return np.where(self.picked.reshape(-1, *[1] * (self.ndim - 1)), self.rows, fill)

    def harmless_rows(self) -> Any:
        """All the rows. In those that were not picked, nothing can be infinite or out of range."""
        return self.tracer.wrap(self.rows.tensor) if self.rows.has_values else self.elsewhere()

    def _narrowed(self, flags: Any) -> "Selection":
        tracer = self.tracer
        other = TracedArray(tracer, tracer.contents(flags))
        both = tracer.mask_of((self.mask, other.frozen()), lambda: _frozen(tracer, self.picked & other))
        return Selection(self.rows.copy(), both)

    def _get(self, key: Any) -> Any:
        first, *rest = (key if isinstance(key, tuple) else (key,)) or (...,)
        if not all(map(_is_basic, rest)):
            return super()._get(key)
        if _keeps_rows(first, rest, self.ndim):
            return Selection(self.rows[key], self.mask)
        if self._is_own_mask(first):
            result = self._narrowed(first.rows)
        elif _is_short(self) and (bounds := bounds_of(first, self.count, len(self.rows))) is not None:
            result = self._narrowed((self._ranks >= bounds[0]) & (self._ranks < bounds[1]))
        elif _is_short(self) and _is_number(first) and self.ndim == 1 and not rest:
            # A single number is a copy, where a row would be a view.
            place = from_start(first, self.count)
            self.tracer.flow.require((place >= 0) & (place < self.count), IndexError("index out of bounds"))
            return np.sum(np.where(self.picked & (self._ranks == place), self.rows, False)).astype(self.dtype)
        else:
            return super()._get(key)
        return result[(slice(None), *rest)] if rest else result

    def _set(self, key: Any, value: Any) -> None:
        first, *rest = (key if isinstance(key, tuple) else (key,)) or (...,)
        whole = (slice(None), *rest) if self._is_own_mask(first) else key
        if all(map(_is_basic, rest)) and (whole is not key or _keeps_rows(first, rest, self.ndim)):
            old = self.rows[whole]
            mask = self.mask if whole is key else self._narrowed(first.rows).mask
            if (new := _spread(self.tracer, value, mask, old)) is not None:
                self.rows[whole] = new
                return
        super()._set(key, value)

    def _is_own_mask(self, part: Any) -> bool:
        return isinstance(part, Selection) and part.mask is self.mask and (part.dtype, part.ndim) == (bool, 1)


class Columns(TracedArray):
    """The transpose of a selection with two axes."""

    is_plain = False

    def __init__(self, selection: Selection) -> None:
        super().__init__(selection.tracer, selection, Tensor.t)
        self.selection = selection

    @property
    def ndim(self) -> int:
        return 2

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.selection.dtype

    def __len__(self) -> int:
        return self.selection.rows.shape[1]

    def _get(self, key: Any) -> Any:
        return self.selection[:, key] if _is_number(key) else super()._get(key)


def _frozen(tracer: Context, value: Any) -> Frozen:
    return TracedArray(tracer, tracer.contents(value)).frozen()


def _as_rows(tracer: Context, value: Any, axes: int) -> TracedArray:
    """A copy in which so many first axes are one."""
    array = TracedArray(tracer, tracer.contents(value))
    return array if axes == 1 else array.reshape(math.prod(array.shape[:axes]), *array.shape[axes:]).copy()


def _is_short(selection: Selection) -> bool:
    """Whether rows may be found by their places."""
    return type(rows := selection.rows.shape[0]) is int and rows <= selection.tracer.flow.most_indexed


def from_start(place: Any, count: Any) -> Any:
    """An index or a bound, which if negative counts from the end."""
    if isinstance(place, TracedArray):
        return np.where(place < 0, place + count, place)
    return place + count if place < 0 else place


def bounds_of(part: Any, count: Any, limit: int) -> tuple[Any, Any] | None:
    """Those of a slice without a step, of `count` items that are at most `limit`."""
    if not isinstance(part, slice) or part.step is not None:
        return None
    ends = 0 if part.start is None else part.start, limit if part.stop is None else part.stop
    return (from_start(ends[0], count), from_start(ends[1], count)) if all(map(_is_number, ends)) else None


def _is_number(part: Any) -> bool:
    is_traced = isinstance(part, TracedArray) and not part.ndim and part.dtype == int
    return is_traced or type(part) is int or isinstance(part, np.integer)


def _is_basic(part: Any) -> bool:
    return part is None or part is ... or isinstance(part, slice) or _is_number(part)


def _keeps_rows(first: Any, rest: list[Any], dimensions: int) -> bool:
    if first is ...:
        return sum(part is not None for part in rest) < dimensions
    return isinstance(first, slice) and first.start is None and first.stop is None and first.step is None


def _is_unknown_mask(part: Any) -> bool:
    is_mask = isinstance(part, TracedArray) and not isinstance(part, Selection) and part.dtype == bool
    return is_mask and part.ndim > 0 and not part.has_values


def _for_all_rows(array: TracedArray, key: Any) -> tuple[tuple[Any, ...], Frozen, bool] | None:
    """The key for every row that `key` may pick, with their mask, and whether it gives a view."""
    parts = key if isinstance(key, tuple) else (key,)
    picks = [part for part in parts if not _is_basic(part)]
    if not picks or isinstance(array, Selection):
        return None
    start = next(place for place, part in enumerate(parts) if not _is_number(part))
    if parts[start] is not picks[0]:
        return None
    if len(picks) == 1 and _is_unknown_mask(mask := picks[0]):
        fits = array.shape[start : start + mask.ndim] == mask.shape
        return (
            ((*parts[:start], *[slice(None)] * mask.ndim, *parts[start + 1 :]), mask.frozen(), True)
            if fits
            else None
        )
    if not all(isinstance(x, Selection) and x.mask is picks[0].mask and x.dtype == int for x in picks):
        return None
    if len({pick.ndim for pick in picks}) > 1:
        return None
    return tuple(x.harmless_rows() if isinstance(x, Selection) else x for x in parts), picks[0].mask, False


def select(array: TracedArray, key: Any) -> Selection | None:
    """`array[key]`, if the key has a mask without values or indices that are selections."""
    tracer = array.tracer
    if (found := _for_all_rows(array, key)) is not None:
        # A known index in a row that is not picked may be out of range.
        with tracer.trial():
            every, mask, is_view = found
            return Selection(_as_rows(tracer, array[every], len(mask.shape) if is_view else 1), mask)
    return None


def assign_selected(array: TracedArray, key: Any, value: Any) -> bool:
    """`array[key] = value`, for such a key. False if that needs the values."""
    tracer = array.tracer
    if (found := _for_all_rows(array, key)) is None:
        return False
    every, mask, is_view = found
    if not is_view and not _is_distinct(array, every):
        return False
    old = array[every]
    new = _spread(tracer, value, mask, _as_rows(tracer, old, len(mask.shape) if is_view else 1))
    if new is not None:
        array[every] = new.reshape(old.shape)
    return new is not None


def _is_distinct(array: TracedArray, key: tuple[Any, ...]) -> bool:
    if next(traced_in(key), None) is None:
        with array.tracer.trial():
            places = np.arange(array.size).reshape(array.shape)[key]
            return np.unique(places).size == places.size
    return False


def _spread(tracer: Context, value: Any, mask: Frozen, old: TracedArray) -> Any:
    """The rows after `value` has been written to those that the mask picks, or None."""
    if isinstance(value, Selection):
        if value.mask is not mask or value.ndim != old.ndim:
            return None
        value = value.rows
    elif (value := TracedArray(tracer, tracer.contents(value))).ndim >= old.ndim:
        return None
    picked = TracedArray(tracer, mask).reshape(-1, *[1] * (old.ndim - 1))
    return np.where(picked, value.astype(old.dtype), old)


def shared_mask(operands: Any) -> Selection | None:
    """The first selection among them, if all have its mask."""
    first, *others = (operand for operand in traced_in(operands) if isinstance(operand, Selection))
    return first if all(other.mask is first.mask for other in others) else None


def on_all_rows(step: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """`step(*operands)`, for a step that treats each row by itself."""

    def fits(operand: Any, dimensions: int) -> bool:
        if isinstance(operand, Selection):
            return operand.ndim == dimensions
        return np.ndim(operand) < dimensions or np.ndim(operand) == dimensions and np.shape(operand)[0] == 1

    first = shared_mask(operands)
    if first is None or not all(fits(operand, first.ndim) for operand in operands):
        return step(*(x.settled() if isinstance(x, Selection) else x for x in operands))
    rows = step(*(x.rows if isinstance(x, Selection) else x for x in operands))
    return (
        Selection.of(first.tracer, rows, first.mask)
        if not isinstance(rows, tuple)
        else tuple(Selection.of(first.tracer, each, first.mask) for each in rows)
    )
