"""The instructions for one kind of term: its value, and its slope by each float that it reads."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mlpot.compiler.lanes.program import DIVISIONS, ROUNDINGS
from mlpot.compiler.scalar.library import INSTRUCTIONS
from mlpot.compiler.scalar.nodes import KINDS, NAMES
from mlpot.errors import NotOneGraphError

_CODES = {name: code for code, name in enumerate(INSTRUCTIONS)}


class Routine(NamedTuple):
    """An operand is a place among: the value, the slopes, the constants, the numbers, and the registers.

    Attributes:
        instructions: (count, 6), as `Instruction` in C++.
        reads: The members that it reads. It has slopes by the first `slope_count`.
        constants: The members that are constant, but may differ between terms.
        numbers: Those that the slopes need.
    """

    instructions: np.ndarray
    reads: list[int]
    slope_count: int
    constants: list[int]
    numbers: list[float]
    register_count: int


class _Value:
    """A step of a routine, or what it is given. Arithmetic on it adds steps, none of them twice."""

    def __init__(self, steps: "_Steps", name: str, operands: tuple["_Value", ...], detail: float) -> None:
        self.steps, self.name, self.operands, self.detail = steps, name, operands, detail

    def then(self, name: str, *others: Any, detail: float = 0) -> "_Value":
        return self.steps.add(name, self, *others, detail=detail)

    def __add__(self, other: Any) -> "_Value":
        return self.then("add", other)

    def __sub__(self, other: Any) -> "_Value":
        return self.then("sub", other)

    def __rsub__(self, other: Any) -> "_Value":
        return self.steps.add("sub", other, self)

    def __mul__(self, other: Any) -> "_Value":
        return self.then("mul", other)

    def __rtruediv__(self, other: Any) -> "_Value":
        return self.steps.add("div", other, self)

    def __truediv__(self, other: Any) -> "_Value":
        return self.then("div", other)

    def __neg__(self) -> "_Value":
        return self.operands[0] if self.name == "neg" else self.then("neg")

    def __pow__(self, exponent: float) -> "_Value":
        return self if exponent == 1 else self.then("fixed_pow", detail=exponent)


class _Steps:
    def __init__(self) -> None:
        self.all: dict[tuple[Any, ...], _Value] = {}

    def add(self, name: str, *operands: Any, detail: float = 0) -> _Value:
        values = tuple(x if isinstance(x, _Value) else self.add("number", detail=x) for x in operands)
        return self.all.setdefault((name, values, detail), _Value(self, name, values, detail))


def _regular(slope: _Value) -> _Value:
    """Zero at a singular point, as the tracer has it for the root of zero."""
    return slope.then("finite_or_zero")


def _of_power(y: _Value, x: _Value) -> Any:
    if y.detail < 0:
        return y * (1 / x) * y.detail
    return x ** (y.detail - 1) * y.detail if y.detail else 0


def _of_erf(x: _Value, sign: int) -> _Value:
    return (-(x * x)).then("exp") * (sign * 2 / math.sqrt(math.pi))


# From an operation's result and operands, its slope by each operand. Each is made only if it is needed.
_SLOPES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "add": (lambda *_: 1, lambda *_: 1),
    "sub": (lambda *_: 1, lambda *_: -1),
    "neg": (lambda *_: -1,),
    "mul": (lambda y, a, b: b, lambda y, a, b: a),
    "div": (lambda y, a, b: 1 / b, lambda y, a, b: -(y * (1 / b))),
    "reciprocal": (lambda y, x: -(y * y),),
    "fixed_pow": (_of_power,),
    "pow": (
        lambda y, a, b: _regular(b * a.then(y.name, b - 1)),
        lambda y, a, b: a.then("eq", 0).then("where", 0, y * a.then("log")),
    ),
    "abs": (lambda y, x: x.then("sign"),),
    "copysign": (lambda y, a, b: a.then("sign") * y.then("sign"), None),
    "maximum": (lambda y, a, b: a.then("share", b), lambda y, a, b: b.then("share", a)),
    "minimum": (lambda y, a, b: b.then("share", a), lambda y, a, b: a.then("share", b)),
    "where": (None, lambda y, flag, a, b: flag, lambda y, flag, a, b: 1 - flag),
    "fmod": (lambda *_: 1, lambda y, a, b: -a.then("trunc_divide", b)),
    "remainder": (lambda *_: 1, lambda y, a, b: -a.then("floor_divide", b)),
    "sqrt": (lambda y, x: _regular(1 / y) * 0.5,),
    "rsqrt": (lambda y, x: y**3 * -0.5,),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: y * math.log(2),),
    "expm1": (lambda y, x: y + 1,),
    "log": (lambda y, x: 1 / x,),
    "log2": (lambda y, x: 1 / math.log(2) / x,),
    "log10": (lambda y, x: 1 / math.log(10) / x,),
    "log1p": (lambda y, x: 1 / (x + 1),),
    "sin": (lambda y, x: x.then("cos"),),
    "cos": (lambda y, x: -x.then("sin"),),
    "tan": (lambda y, x: y * y + 1,),
    "asin": (lambda y, x: _regular((1 - x * x).then("rsqrt")),),
    "acos": (lambda y, x: -_regular((1 - x * x).then("rsqrt")),),
    "atan": (lambda y, x: 1 / (x * x + 1),),
    "atan2": (lambda y, a, b: _regular(b / (a * a + b * b)), lambda y, a, b: -_regular(a / (a * a + b * b))),
    "sinh": (lambda y, x: x.then("cosh"),),
    "cosh": (lambda y, x: x.then("sinh"),),
    "tanh": (lambda y, x: 1 - y * y,),
    "asinh": (lambda y, x: (x * x + 1).then("rsqrt"),),
    "acosh": (lambda y, x: _regular((x * x - 1).then("rsqrt")),),
    "atanh": (lambda y, x: 1 / (1 - x * x),),
    "erf": (lambda y, x: _of_erf(x, 1),),
    "erfc": (lambda y, x: _of_erf(x, -1),),
    "sigmoid": (lambda y, x: y * (1 - y),),
    **dict.fromkeys([*ROUNDINGS, "sign", "floor_divide", "trunc_divide", "lookup"], ()),
}


def routine_for(members: np.ndarray, nodes: np.ndarray) -> Routine:
    """`members` are those of one term, and `nodes` are theirs."""
    steps, values = _Steps(), []
    # Of each member that has a gradient: its rules, and the members that they are for.
    rules: dict[int, list[tuple[Callable[..., Any], int]]] = {}
    columns = nodes["code"], nodes["kind"], nodes["detail"], members["operands"], members["steers"]
    for place, (code, kind, detail, links, steers) in enumerate(
        zip(*(x.tolist() for x in columns), strict=True)
    ):
        name, is_float, operands = NAMES[code], KINDS[kind] == "f", [k for k in links if k >= 0]
        if not operands:
            values.append(steps.add("constant" if name == "constant" else "input", detail=place))
            if is_float and name != "constant":
                rules[place] = []
            continue
        if is_float and name not in _SLOPES:
            raise NotOneGraphError(f"the operation {name} has no scalar form")
        is_quick = is_float and not steers and name in ("log", "pow")
        value = steps.add(
            f"quick_{name}" if is_quick else name, *(values[k] for k in operands), detail=detail
        )
        values.append(value.then("whole") if not is_float and name in ("mul", "pow", *DIVISIONS) else value)
        paired = zip(_SLOPES[name] if is_float else (), operands, strict=False)
        if found := [(rule, k) for rule, k in paired if rule is not None and k in rules]:
            rules[place] = found
    one = steps.add("number", detail=1)
    adjoints = {len(values) - 1: one}
    for place in reversed(rules):
        for rule, operand in rules[place] if place in adjoints else ():
            adjoint, slope = adjoints[place], rule(values[place], *values[place].operands)
            if isinstance(slope, int):
                part = adjoint if slope == 1 else -adjoint if slope else steps.add("number", detail=0)
            else:
                part = slope if adjoint is one else adjoint.then("chain", slope)
            adjoints[operand] = adjoints[operand] + part if operand in adjoints else part
    sloped = [place for place in adjoints if values[place].name == "input"]
    return _assembled(steps, [values[-1], *(adjoints[place] for place in sloped)], sloped)


def _assembled(steps: _Steps, results: list[_Value], sloped: list[int]) -> Routine:
    given = {
        name: [x for x in steps.all.values() if x.name == name] for name in ("input", "constant", "number")
    }
    reads = list(dict.fromkeys([*sloped, *(int(x.detail) for x in given["input"])]))
    places = {x: k for k, x in enumerate([*given["constant"], *given["number"]], len(results))}
    order, first_register = [x for x in steps.all.values() if x not in places], len(results) + len(places)
    for place, result in enumerate(results):
        if result in places:
            order.append(result := _Value(steps, "copy", (result,), 0))
        places[result] = place
    last_uses = {operand: step for step in order for operand in step.operands}
    rows, free, count = [], list[int](), 0
    for step in order:
        operands = [places[x] for x in step.operands]
        free += {places[x] for x in step.operands if last_uses[x] is step and places[x] >= first_register}
        if step not in places:
            places[step] = free.pop() if free else first_register + (count := count + 1) - 1
        detail = reads.index(int(step.detail)) if step.name == "input" else step.detail
        rows.append([_CODES[step.name], places[step], *(operands + [places[step]] * 3)[:3], detail])
    constants, numbers = [int(x.detail) for x in given["constant"]], [x.detail for x in given["number"]]
    return Routine(np.array(rows, np.int32), reads, len(sloped), constants, numbers, count)
