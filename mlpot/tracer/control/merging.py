"""One value from those that two sides of an `if` left."""

import weakref
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlpot.tracer.array import TracedArray
from mlpot.tracer.constants import Constant
from mlpot.tracer.selection import Count

_NUMBERS = (int, float, complex, np.number, np.bool_)


class Flag(TracedArray):
    """Stands for Python's `bool`, which counts in arithmetic where NumPy's does not."""

    def __add__(self, other: Any) -> Any:
        return self.astype(int) + other

    def __neg__(self) -> Any:
        return -self.astype(int)

    def __invert__(self) -> Any:
        return ~self.astype(int)

    __radd__ = __iadd__ = __add__


def as_flag(condition: TracedArray) -> Flag:
    flag = condition.copy()
    flag.__class__ = Flag
    return flag  # type: ignore[return-value]


class Undecided:
    """What a variable holds after an `if`. Most are never read again, so the sides are merged on demand."""

    __slots__ = ("flag", "sides", "value")

    def __init__(self, flag: Any, first: Any, second: Any) -> None:
        self.flag, self.sides = flag, [first, second]
        self.value: Any = None


# A variable with no value. A side that leaves it so cannot be followed by a read, and is ignored.
UNBOUND = Undecided(None, None, None)
UNBOUND.sides, UNBOUND.value = [], UNBOUND


class Returned(NamedTuple):
    """A list or a dictionary that a `return` has just made. It has no alias, so it merges as a tuple does."""

    keys: tuple[Any, ...] | None
    values: tuple[Any, ...]

    @classmethod
    def of(cls, made: Any) -> "Returned":
        return cls(None, tuple(made)) if type(made) is list else cls(tuple(made), tuple(made.values()))

    def made(self) -> Any:
        return list(self.values) if self.keys is None else dict(zip(self.keys, self.values, strict=True))


def either(flag: Any, first: Any, second: Any) -> Any:
    if first is second or second is UNBOUND:
        return first
    return second if first is UNBOUND else Undecided(flag, first, second)


def read(value: Any) -> Any:
    """A variable's value, as the user's code gets it."""
    if type(value) is not Undecided:
        return value
    if value is UNBOUND:
        raise UnboundLocalError("a local variable is read before it has a value")
    # Without recursion, since a loop makes a chain as long as itself.
    waiting = [value]
    while waiting:
        last = waiting[-1]
        if inner := [side for side in last.sides if type(side) is Undecided and side.sides]:
            waiting += inner
            continue
        if last.sides:
            sides = [side.value if type(side) is Undecided else side for side in last.sides]
            last.value, last.sides = merged(last.flag, *sides), []
        waiting.pop()
    return value.value


def merged(flag: Any, first: Any, second: Any) -> Any:
    """`first if flag else second`. The flag's value is asked for only if no one value can stand for both."""
    if first is second:
        return first
    kind = type(first)
    if kind is type(second) and isinstance(first, (*_NUMBERS, str, range)) and first == second:
        return first
    if kind is type(second) is Returned:
        is_alike = len(first.values) == len(second.values) and first.keys == second.keys
        return (
            first._replace(values=merged(flag, first.values, second.values))
            if is_alike
            else first
            if flag
            else second
        )
    if kind is type(second) and isinstance(first, tuple) and len(first) == len(second):
        return tuple.__new__(kind, [merged(flag, *two) for two in zip(first, second, strict=True)])
    if not (is_numeric(first) and is_numeric(second) and _shape(first) == _shape(second)):
        return first if flag else second
    if _shape(first) and first.dtype != second.dtype:
        return first if flag else second
    result = np.where(flag, first, second)
    if _shape(first):
        tie(result, first)
        tie(result, second)
    elif isinstance(first, bool | Flag) and isinstance(second, bool | Flag):
        return as_flag(result)
    return result


def is_numeric(value: Any) -> bool:
    """A number, or an array of them that the tracer holds in the ordinary way."""
    if isinstance(value, TracedArray):
        return type(value) in (TracedArray, Flag, Count) or isinstance(value, Constant)
    if isinstance(value, int):
        return type(value) in (int, bool) and abs(value) < 2**53
    return value.dtype.kind in "biufc" if isinstance(value, Constant) else isinstance(value, _NUMBERS)


def _shape(value: Any) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def tie(result: TracedArray, source: Any) -> None:
    """The result is a copy where Python has one array, so neither may be written while both are in use."""
    if isinstance(source, TracedArray):
        base = source.whole()
        arrays = [base, *(twin for reference in base.twins if (twin := reference()) is not None)]
    else:
        arrays = [source] if source.aliases is None else list(source.aliases.values())
    for array in arrays:
        result.twins += (weakref.ref(array),)
        others = [twin for twin in array.twins if twin() is not None]
        if not isinstance(array, TracedArray) and (others or array.flags.writeable):
            # NumPy itself then stops a write.
            array.flags.writeable = False
            others.append(weakref.ref(result, partial(_release, weakref.ref(array))))
        elif isinstance(array, TracedArray):
            others.append(weakref.ref(result))
        array.twins = tuple(others)


def _release(reference: "weakref.ref[Constant]", _: Any) -> None:
    if (constant := reference()) is not None and all(twin() is None for twin in constant.twins):
        with suppress(ValueError):  # a view of one that is still held
            constant.flags.writeable = True
