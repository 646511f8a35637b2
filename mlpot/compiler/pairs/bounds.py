"""Between which numbers an operation's result lies, if it is rounded as a kernel's exact statements are.

Rounding keeps the order of numbers, so the same operation on the ends of its operands' bounds gives bounds
that hold to the last digit.
"""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from mlpot.compiler.lanes.program import COMPARISONS


class Bounds(NamedTuple):
    """Finite, or a constant's value twice, or UNKNOWN. A flag is 0 or 1."""

    low: float
    high: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low)

    @property
    def is_point(self) -> bool:
        return self.low == self.high

    @property
    def sizes(self) -> "Bounds":
        """Those of its absolute value."""
        ends = sorted(map(abs, self))
        return Bounds(0.0 if self.low < 0 < self.high else ends[0], ends[1])


# It may be anything, NaN too. No comparison with these ends holds, so they decide nothing.
UNKNOWN = Bounds(math.nan, math.nan)
_ANY = {"f": UNKNOWN, "i": Bounds(-(2.0**63), 2.0**63), "b": Bounds(0.0, 1.0)}

# Each is monotonic in each operand, given what `bounds_of` requires of them.
_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(np, name) for name in ("sqrt", "reciprocal", "maximum", "minimum", "floor", "ceil")},
    **{
        "div": np.divide,
        "round": np.rint,
        "trunc": np.trunc,
        "to_i": np.trunc,
        "floor_divide": np.floor_divide,
    },
    **{"to_f": float, "abs": abs, "square": np.square},
}
_OF_FLAGS: dict[str, Callable[..., Any]] = {"and": min, "or": max, "xor": operator.ne, "not": operator.not_}
# The last digits of these are the library's own choice.
_ROUGH: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{"tanh": np.tanh, "sinh": np.sinh, "cosh": np.cosh, "atan": np.arctan, "pow": np.power},
    **{"erf": math.erf, "erfc": math.erfc},
}
_EVEN = ("abs", "square", "cosh")
_DIVIDING = ("div", "reciprocal", "floor_divide")
_ROUNDINGS_OF_ROUGH = 2000
# A kernel's sine is NaN somewhere beyond this.
_LARGEST_ANGLE = 1e4


def any_of(kind: str) -> Bounds:
    return _ANY[kind]


def constant_of(name: str, kind: str, values: Sequence[float], real: type[np.floating]) -> float | None:
    """The result for these operands, also if it is not finite. None where that is left to the kernel."""
    if name in COMPARISONS:
        return float(getattr(operator, name)(*values))
    if kind == "b":
        return float(_OF_FLAGS[name](*values)) if name in _OF_FLAGS else None
    if kind == "f":
        function = _EXACT.get(name) or _ROUGH.get(name)
        return float(real(function(*map(real, values)))) if function else None
    if name not in _EXACT or name in _DIVIDING:
        return None
    whole = float(_EXACT[name](*values))
    # One that may outgrow its type must be seen to do so.
    return whole + 0.0 if abs(whole) < 2**30 else None


def bounds_of(name: str, kind: str, given: Sequence[Bounds], real: type[np.floating]) -> Bounds:
    """`kind` is the result's, and "square" is a product of a value with itself."""
    if name in COMPARISONS:
        return _compared(name, *given)
    if name == "where":
        flag, *sides = given
        return sides[not flag.low] if flag.is_point else around([end for side in sides for end in side], kind)
    if any(math.isnan(each.low) for each in given):
        return _ANY[kind]
    if name in ("sin", "cos", "sigmoid") and given[0].sizes.high < _LARGEST_ANGLE:
        return Bounds(-1.01 * (name != "sigmoid"), 1.01)
    if name in _DIVIDING and not given[-1].sizes.low > 0 or name == "pow" and not given[0].low > 0:
        return _ANY[kind]
    corners = product(*(each.sizes if name in _EVEN else each for each in given))
    found = around([constant_of(name, kind, corner, real) for corner in corners], kind)
    if name not in _ROUGH or kind != "f":
        return found
    precision = np.finfo(real)
    margin, tiny = _ROUNDINGS_OF_ROUGH * float(precision.eps), _ROUNDINGS_OF_ROUGH * float(precision.tiny)
    low, high = found.low - abs(found.low) * margin - tiny, found.high + abs(found.high) * margin + tiny
    return around([float(real(max(low, 0) if found.low >= 0 else low)), float(real(high))], kind)


def around(values: Sequence[Any], kind: str) -> Bounds:
    if None in values or not all(map(math.isfinite, values)):
        return _ANY[kind]
    return Bounds(float(min(values)), float(max(values)))


def _compared(name: str, a: Bounds, b: Bounds) -> Bounds:
    if name in ("eq", "ne"):
        always, never = a.is_point and a == b, a.high < b.low or b.high < a.low
        always, never = (always, never) if name == "eq" else (never, always)
    else:
        a, b = (a, b) if name in ("lt", "le") else (b, a)
        is_strict = name in ("lt", "gt")
        always, never = (a.high < b.low, a.low >= b.high) if is_strict else (a.high <= b.low, a.low > b.high)
    return Bounds(float(always), float(not never))
