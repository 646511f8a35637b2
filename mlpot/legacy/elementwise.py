"""NumPy's ufuncs on tensors, by name. Operands are tensors or Python numbers."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

Operation = Callable[..., Any]


def guarded(operation: Operation, singular: Operation | None = None) -> Operation:
    """The same values, but with a zero gradient wherever the true one is infinite or undefined.

    NumPy code often computes 1/0 or sqrt(0) on a diagonal and then masks it away. Autograd would multiply
    that infinite slope by the mask's zero, and the NaN would spread to every force.
    """

    def apply(*operands: Any) -> Tensor:
        plain = [x.detach() if isinstance(x, Tensor) else x for x in operands]
        value = operation(*plain)
        regular = reduce(operator.and_, [x.isfinite() for x in (value, *plain) if isinstance(x, Tensor)])
        if singular is not None:
            regular = regular & ~singular(*plain)
        harmless = [torch.where(regular, x, 0.5) if _is_inexact(x) else x for x in operands]
        return torch.where(regular, operation(*harmless), value)

    return apply


def _is_inexact(operand: Any) -> bool:
    return isinstance(operand, Tensor) and (operand.is_floating_point() or operand.is_complex())


def _multiply(left: Any, right: Any) -> Tensor:
    return guarded(operator.mul)(left, right) if _is_inexact(left) and _is_inexact(right) else left * right


def _divide(left: Any, right: Any) -> Tensor:
    return guarded(operator.truediv)(left, right) if isinstance(right, Tensor) else left / right


def _power(base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and exponent >= 0 and exponent == int(exponent):
        return base**exponent
    return guarded(operator.pow, lambda x, y: (x == 0) & (torch.ones_like(x * y) * y < 1))(base, exponent)


sqrt = guarded(torch.sqrt, lambda x: x == 0)

# These take Python numbers as they are, so that the compiler sees constants.
ARITHMETIC: dict[str, Operation] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": _multiply,
    "divide": _divide,
    "power": _power,
    "float_power": _power,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}

# These keep integers as integers.
EXACT: dict[str, Operation] = {
    "negative": torch.neg,
    "positive": torch.clone,
    "absolute": torch.abs,
    "sign": torch.sign,
    "square": torch.square,
    "conjugate": torch.conj_physical,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "remainder": torch.remainder,
    "fmod": torch.fmod,
    "floor_divide": lambda x, y: torch.floor_divide(x.detach(), y.detach()),
    "invert": torch.bitwise_not,
    "logical_and": torch.logical_and,
    "logical_or": torch.logical_or,
    "logical_xor": torch.logical_xor,
    "logical_not": torch.logical_not,
    "isfinite": torch.isfinite,
    "isinf": torch.isinf,
    "isnan": torch.isnan,
}

# These turn integers into floats first.
INEXACT: dict[str, Operation] = {
    "sqrt": sqrt,
    "cbrt": lambda x: x.sign() * _power(x.abs(), 1 / 3),
    "reciprocal": guarded(torch.reciprocal),
    "fabs": torch.abs,
    "exp": guarded(torch.exp),
    "exp2": guarded(torch.exp2),
    "expm1": guarded(torch.expm1),
    "log": guarded(torch.log),
    "log2": guarded(torch.log2),
    "log10": guarded(torch.log10),
    "log1p": guarded(torch.log1p),
    "logaddexp": torch.logaddexp,
    "sin": torch.sin,
    "cos": torch.cos,
    "tan": torch.tan,
    "arcsin": guarded(torch.asin, lambda x: x.abs() == 1),
    "arccos": guarded(torch.acos, lambda x: x.abs() == 1),
    "arctan": torch.atan,
    "arctan2": guarded(torch.atan2, lambda y, x: (x == 0) & (y == 0)),
    "hypot": lambda x, y: sqrt(x * x + y * y),
    "sinh": guarded(torch.sinh),
    "cosh": guarded(torch.cosh),
    "tanh": torch.tanh,
    "arcsinh": torch.asinh,
    "arctanh": guarded(torch.atanh),
    "degrees": lambda x: x * (180 / math.pi),
    "rad2deg": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "deg2rad": lambda x: x * (math.pi / 180),
    "floor": torch.floor,
    "ceil": torch.ceil,
    "rint": torch.round,
    "trunc": torch.trunc,
    "heaviside": lambda x, at_zero: torch.where(x == 0, at_zero, (x > 0).to(x.dtype)),
    "erf": torch.erf,
    "erfc": torch.erfc,
    "expit": torch.sigmoid,
}
