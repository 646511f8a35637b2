"""NumPy's ufuncs on tensors, by name. Operands are tensors or Python numbers."""

import cmath
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlpot.compiler.values import has_values, is_recording, wants_guards
from mlpot.tracer.array import is_inexact

Operation = Callable[..., Any]


def guarded(operation: Operation, singular: Operation | None = None) -> Operation:
    """The same values, but with a zero gradient wherever the true one is infinite or undefined.

    NumPy code often computes 1/0 or sqrt(0) on a diagonal and then masks it away. Autograd would multiply
    that infinite derivative by the mask's zero, and the NaN would spread to every force.
    """

    def apply(*operands: Any) -> Tensor:
        value = operation(*operands)
        if not wants_guards():
            return value
        # Most calls have no such entry, which is quicker to see than to provide for.
        # A kernel would keep the answer, even if it depends on weights that are bound later.
        is_known = has_values(value) and not is_recording()
        finite = is_known and cmath.isfinite((value.sum() if value.ndim else value).item())
        if finite and (singular is None or not singular(*operands).any()):
            return value
        value = value.detach()
        regular = value.abs() < math.inf
        if singular is not None:
            regular = regular & ~singular(*(x.detach() if isinstance(x, Tensor) else x for x in operands))
        harmless = [torch.where(regular, x, 0.5) if is_inexact(x) else x for x in operands]
        return torch.where(regular, operation(*harmless), value)

    return apply


_guarded_product, _guarded_quotient = guarded(operator.mul), guarded(operator.truediv)
_guarded_power = guarded(operator.pow)
_fractional_power = guarded(operator.pow, lambda x, y: x == 0)
_variable_power = guarded(operator.pow, lambda x, y: ((x == 0) & (y.real < 1)) | (abs(x) == math.inf))


def _multiply(left: Any, right: Any) -> Tensor:
    return _guarded_product(left, right) if is_inexact(left) and is_inexact(right) else left * right


def _divide(left: Any, right: Any) -> Tensor:
    if not isinstance(right, Tensor):
        return left / right
    # torch would multiply a plain number by the reciprocal, and 49 * (1 / 49) is not 1.
    return _guarded_quotient(right.new_full((), left) if isinstance(left, int | float) else left, right)


def _power(base: Any, exponent: Any) -> Tensor:
    if is_inexact(exponent):
        return _variable_power(base, exponent)
    if isinstance(exponent, Tensor) or not is_inexact(base):
        return base**exponent
    return (_fractional_power if 0 < exponent < 1 else _guarded_power)(base, exponent)


sqrt, _reciprocal = guarded(torch.sqrt, lambda x: x == 0), guarded(torch.reciprocal)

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

# These sum over an axis, and take operands of one dtype.
PRODUCTS: dict[str, Operation] = {
    "matmul": torch.matmul,
    "matvec": lambda x, y: (x * y[..., None, :]).sum(-1).to(x.dtype),
    "vecdot": lambda x, y: (x.conj() * y).sum(-1).to(x.dtype),
}

# These keep integers as integers.
EXACT: dict[str, Operation] = {
    "negative": torch.neg,
    "positive": torch.clone,
    "absolute": lambda x: x.clone() if x.dtype == torch.bool else x.abs(),
    "sign": lambda x: torch.where(x.isnan(), x.detach(), x.sign()) if is_inexact(x) else x.sign(),
    "reciprocal": lambda x: _reciprocal(x) if is_inexact(x) else x * (x.abs() == 1),
    "floor": lambda x: x.floor() if is_inexact(x) else x.clone(),
    "ceil": lambda x: x.ceil() if is_inexact(x) else x.clone(),
    "trunc": lambda x: x.trunc() if is_inexact(x) else x.clone(),
    "square": lambda x: _power(x, 2),
    "conjugate": torch.conj_physical,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "fmax": torch.fmax,
    "fmin": torch.fmin,
    "divmod": lambda x, y: (torch.floor_divide(x.detach(), y.detach()), torch.remainder(x, y)),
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
    "signbit": torch.signbit,
}

# These turn integers into floats first.
INEXACT: dict[str, Operation] = {
    "sqrt": sqrt,
    "cbrt": lambda x: x.sign() * _power(x.abs(), 1 / 3),
    "fabs": torch.abs,
    "exp": guarded(torch.exp),
    "exp2": guarded(torch.exp2),
    "expm1": guarded(torch.expm1),
    "log": guarded(torch.log),
    "log2": guarded(torch.log2),
    "log10": guarded(torch.log10),
    "log1p": guarded(torch.log1p),
    "logaddexp": torch.logaddexp,
    "logaddexp2": torch.logaddexp2,
    "copysign": torch.copysign,
    "modf": lambda x: (torch.frac(x), torch.trunc(x)),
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
    "arccosh": guarded(torch.acosh, lambda x: x == 1),
    "arctanh": guarded(torch.atanh),
    **dict.fromkeys(["degrees", "rad2deg"], lambda x: x * (180 / math.pi)),
    **dict.fromkeys(["radians", "deg2rad"], lambda x: x * (math.pi / 180)),
    "rint": torch.round,
    "heaviside": lambda x, at_zero: torch.where(x == 0, at_zero, (EXACT["sign"](x) + 1) / 2),
}
