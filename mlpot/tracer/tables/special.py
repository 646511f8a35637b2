"""SciPy's special functions.

Where torch has no differentiable form of one, SciPy gives its values and a formula gives its derivative.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.special
import torch
from torch import Tensor

from mlpot.compiler.values import applied, has_values, is_recording, saved_primals, values_of
from mlpot.errors import TraceError
from mlpot.tracer.tables.elementwise import ARITHMETIC, Operation, guarded

_TAKE_INTEGER_ORDERS = ("eval_", "spherical_", "expn")
_HIGHEST_DEGREE = 50
# a and b in P[n + 1] = a x P[n] - b P[n - 1].
_POLYNOMIALS: dict[str, Operation] = {
    "eval_legendre": lambda n: ((2 * n + 1) / (n + 1), n / (n + 1)),
    "eval_chebyt": lambda n: (2 if n else 1, 1),
    "eval_gegenbauer": lambda a, n: (2 * (n + a) / (n + 1), (n + 2 * a - 1) / (n + 1)),
}


@torch.library.custom_op("mlpot::scipy_special", mutates_args=())
def _scipy_values(name: str, operands: Sequence[Tensor]) -> Tensor:
    arrays = [operand.numpy(force=True).astype(float) for operand in operands]
    if name.startswith(_TAKE_INTEGER_ORDERS) and (arrays[0] == np.rint(arrays[0])).all():
        arrays[0] = arrays[0].astype(int)
    return operands[-1].new_tensor(np.array(getattr(scipy.special, name)(*arrays), order="C"))


@_scipy_values.register_fake
def _(name: str, operands: Sequence[Tensor]) -> Tensor:
    return operands[-1].new_empty(operands[-1].shape)


class _FromScipy(torch.autograd.Function):
    """Differentiable in its last operand. The others are orders and the like."""

    @staticmethod
    def forward(name: str, *operands: Tensor) -> Tensor:
        return _scipy_values(name, operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.name = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if any(ctx.needs_input_grad[:-1]):
            raise TraceError(f"scipy.special.{ctx.name} has a known derivative by its last argument only")
        return *[None] * len(ctx.saved_tensors), gradient * _DERIVATIVES[ctx.name](*ctx.saved_tensors)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Tensor:
        unknown = sum(torch.where(tangent != 0, torch.nan, 0) for tangent in tangents[:-1])
        with saved_primals(ctx) as operands:
            return tangents[-1] * _DERIVATIVES[ctx.name](*operands) + unknown

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], name: str, *operands: Tensor) -> tuple[Tensor, int]:
        rows = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(operands, axes[1:], strict=True)]
        return _FromScipy.apply(name, *torch.broadcast_tensors(*rows)), 0


def _f(name: str, *operands: Any) -> Tensor:
    x = operands[-1]
    if x.is_complex():
        raise TraceError(f"scipy.special.{name} of a complex number is not supported")
    tensors = [item.to(x.dtype) if isinstance(item, Tensor) else x.new_full((), item) for item in operands]
    if name in _POLYNOMIALS and is_recording() and all(not k.ndim and has_values(k) for k in tensors[:-1]):
        degree, *others = (values_of(each).item() for each in tensors[:-1])
        if degree.is_integer() and 0 <= degree <= _HIGHEST_DEGREE:
            return _by_recurrence(partial(_POLYNOMIALS[name], *others), int(degree), x)
    return applied(_FromScipy, name, *torch.broadcast_tensors(*tensors))


def _by_recurrence(factors: Operation, degree: int, x: Tensor) -> Tensor:
    """A kernel cannot call SciPy."""
    before, value = torch.zeros_like(x), torch.ones_like(x)
    for n in range(degree):
        of_value, of_before = factors(n)
        before, value = value, of_value * x * value - of_before * before
    return value


def _neighbors(name: str, lower: float, upper: float) -> Operation:
    return lambda order, x: lower * _f(name, order - 1, x) + upper * _f(name, order + 1, x)


def _spherical(name: str, lower: float, upper: float) -> Operation:
    return lambda n, x: (
        (lower * n * _f(name, (n - 1).clamp(min=0), x) + upper * (n + 1) * _f(name, n + 1, x)) / (2 * n + 1)
    )


# From the recurrences in the NIST Digital Library of Mathematical Functions, chapters 6 to 19.
_DERIVATIVES: dict[str, Operation] = {
    "jv": _neighbors("jv", 0.5, -0.5),
    "yv": _neighbors("yv", 0.5, -0.5),
    "iv": _neighbors("iv", 0.5, 0.5),
    "kv": _neighbors("kv", -0.5, -0.5),
    "ive": lambda order, x: _neighbors("ive", 0.5, 0.5)(order, x) - x.sign() * _f("ive", order, x),
    "kve": lambda order, x: _neighbors("kve", -0.5, -0.5)(order, x) + _f("kve", order, x),
    "spherical_jn": _spherical("spherical_jn", 1, -1),
    "spherical_yn": _spherical("spherical_yn", 1, -1),
    "spherical_in": _spherical("spherical_in", 1, 1),
    "spherical_kn": _spherical("spherical_kn", -1, -1),
    "expi": lambda x: x.exp() / x,
    "exp1": lambda x: -(-x).exp() / x,
    "expn": lambda n, x: -_f("expn", n - 1, x),
    "dawsn": lambda x: 1 - 2 * x * _f("dawsn", x),
    "erfi": lambda x: 2 / math.sqrt(math.pi) * (x * x).exp(),
    "spence": lambda x: x.log() / (1 - x),
    "gamma": lambda x: _f("gamma", x) * x.digamma(),
    "gammainc": lambda a, x: x ** (a - 1) * (-x - a.lgamma()).exp(),
    "gammaincc": lambda a, x: -(x ** (a - 1)) * (-x - a.lgamma()).exp(),
    "hyp1f1": lambda a, b, x: a / b * _f("hyp1f1", a + 1, b + 1, x),
    "hyp2f1": lambda a, b, c, x: a * b / c * _f("hyp2f1", a + 1, b + 1, c + 1, x),
    "ellipk": lambda m: math.pi / 8 * _f("hyp2f1", 1.5, 1.5, 2, m),
    "ellipe": lambda m: -math.pi / 8 * _f("hyp2f1", 0.5, 1.5, 2, m),
    "eval_gegenbauer": lambda n, a, x: 2 * a * _f("eval_gegenbauer", n - 1, a + 1, x),
    "eval_legendre": lambda n, x: _f("eval_gegenbauer", n - 1, 1.5, x),
    "eval_chebyt": lambda n, x: n * _f("eval_gegenbauer", n - 1, 1, x),
    "eval_chebyu": lambda n, x: 2 * _f("eval_gegenbauer", n - 1, 2, x),
    "eval_hermite": lambda n, x: 2 * n * _f("eval_hermite", (n - 1).clamp(min=0), x),
    "eval_hermitenorm": lambda n, x: n * _f("eval_hermitenorm", (n - 1).clamp(min=0), x),
    "eval_laguerre": lambda n, x: -_f("eval_genlaguerre", n - 1, 1, x),
    "eval_genlaguerre": lambda n, a, x: -_f("eval_genlaguerre", n - 1, a + 1, x),
}


def _legendre_factor(m: Tensor, n: Tensor, x: Tensor) -> Tensor:
    """The associated Legendre function over the sine to the power |m|."""
    order = m.abs()
    odd_factorial = torch.exp((2 * order + 1).lgamma() - (order + 1).lgamma()) / 2**order
    reflection = torch.exp(((n - order).clamp(min=0) + 1).lgamma() - (n + order + 1).lgamma())
    factor = torch.where(m < 0, reflection, 1 - 2 * (order % 2))
    return factor * odd_factorial * _f("eval_gegenbauer", n - order, order + 0.5, x)


def _spherical_harmonic(a: Tensor, b: Tensor, x: Tensor, y: Tensor) -> Tensor:
    n, m = a.to(x.dtype), b.to(x.dtype)
    ratio = torch.exp(((n - m).clamp(min=0) + 1).lgamma() - ((n + m).clamp(min=0) + 1).lgamma())
    legendre = _legendre_factor(m, n, x.cos()) * x.sin().abs() ** m.abs()
    return ((2 * n + 1) / (4 * math.pi) * ratio).sqrt() * legendre * torch.exp(1j * m * y)


def _only_last(name: str) -> Operation:
    # Only the last operand may be changed by the guard, since the orders have no gradient to mask.
    return lambda *operands: guarded(partial(_f, name, *operands[:-1]))(operands[-1])


UFUNCS: dict[str, Operation] = {
    "erf": torch.erf,
    "erfc": torch.erfc,
    "erfcx": torch.special.erfcx,
    "erfinv": guarded(torch.erfinv),
    "erfcinv": guarded(lambda x: -torch.special.ndtri(x / 2) / math.sqrt(2)),
    "ndtri": guarded(torch.special.ndtri),
    "log_ndtr": torch.special.log_ndtr,
    "exp10": guarded(lambda x: 10**x),
    "sindg": lambda x: x.deg2rad().sin(),
    "cosdg": lambda x: x.deg2rad().cos(),
    **{f"k{order}e": partial(_only_last("kve"), order) for order in (0, 1)},
    "huber": lambda delta, x: torch.where(x.abs() <= delta, x * x / 2, delta * (x.abs() - delta / 2)),
    "ndtr": torch.special.ndtr,
    "expit": torch.sigmoid,
    "log_expit": lambda x: -torch.logaddexp(torch.zeros_like(x), -x),
    "logit": guarded(torch.logit),
    "gammaln": guarded(torch.lgamma),
    "psi": guarded(torch.digamma),
    "xlogy": guarded(torch.xlogy, lambda x, y: y == 0),
    "entr": guarded(torch.special.entr, lambda x: x == 0),
    "exprel": lambda x: _only_last("hyp1f1")(1, 2, x),
    "i0": torch.i0,
    "i1": torch.special.i1,
    "i0e": torch.special.i0e,
    "i1e": torch.special.i1e,
    "lpmv": lambda m, n, x: _legendre_factor(m, n, x) * ARITHMETIC["power"](1 - x * x, m.abs() / 2),
    **{f"{kind}{order}": partial(_only_last(f"{kind}v"), order) for kind in "jyk" for order in (0, 1)},
    **{f"{kind}n": _only_last(f"{kind}v") for kind in "yk"},
    **{name: _only_last(name) for name in _DERIVATIVES if not name.startswith("spherical")},
}

FUNCTIONS: dict[Any, Operation] = {
    scipy.special.sph_harm_y: _spherical_harmonic,
    **{
        getattr(scipy.special, name): lambda a, z, derivative=False, *, name=name: (
            _DERIVATIVES[name](a.to(z.dtype), z) if derivative else _only_last(name)(a, z)
        )
        for name in _DERIVATIVES
        if name.startswith("spherical")
    },
}
