"""Operations on complex tensors, as operations on their real and imaginary parts.

A complex tensor and its real view share their storage, so a recorder need only ever see real ones.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

# For operations that are linear in some arguments together, the places of those.
_LINEAR = {
    **dict.fromkeys(
        ["neg", "clone", "sum", "mean", "cat", "stack", "flip", "roll", "repeat", "triu", "tril"], (0,)
    ),
    **dict.fromkeys(["index", "index_select", "gather", "diag_embed", "cumsum"], (0,)),
    **dict.fromkeys(["add", "sub", "rsub"], (0, 1)),
    **dict.fromkeys(["index_add", "scatter", "scatter_add"], (0, 3)),
    **dict.fromkeys(["index_put", "masked_fill"], (0, 2)),
    "where": (1, 2),
}
_BILINEAR = ("mul", "mm", "bmm", "mv", "dot", "linalg_cross")


def as_reals(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _parts(z: Any) -> Any:
    """The real and the imaginary one, or lists of those."""
    if isinstance(z, list | tuple):
        return list(map(list, zip(*map(_parts, z), strict=True)))
    if not isinstance(z, Tensor):
        return float(z.real), float(z.imag)
    return (
        as_reals(z).unbind(-1) if z.is_complex() else (z.double(), torch.zeros(z.shape, dtype=torch.float64))
    )


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    # torch's own broadcasting would import SymPy here.
    shape = np.broadcast_shapes(real.shape, imaginary.shape)
    return torch.view_as_complex(torch.stack([real.expand(shape), imaginary.expand(shape)], -1))


def _squared_size(z: Tensor) -> Tensor:
    real, imaginary = _parts(z)
    return real * real + imaginary * imaginary


def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return _joined(size * angle.cos(), size * angle.sin())


def _quotient(top: Any, bottom: Any) -> Tensor:
    if not isinstance(bottom, Tensor):
        return top * (1 / bottom)
    real, imaginary = _parts(top * bottom.conj() if bottom.is_complex() else top)
    size = _squared_size(bottom) if bottom.is_complex() else bottom
    return _joined(real / size, imaginary / size)


def _power(z: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor | complex) or exponent % 1 or not 1 <= abs(exponent) <= 64:
        return NotImplemented
    if exponent < 0:
        return _quotient(1.0, _power(z, -exponent))
    if exponent == 1:
        return z.clone()
    half = _power(z, exponent // 2)
    return half * half * z if exponent % 2 else half * half


_OTHERS: dict[str, Callable[..., Any]] = {
    # A copy, as in NumPy, where torch would give a view with a mark on it.
    **dict.fromkeys(["_conj", "_conj_physical"], lambda z: _joined(_parts(z)[0], -_parts(z)[1])),
    "complex": _joined,
    "polar": _polar,
    "exp": lambda z: _polar(_parts(z)[0].exp(), _parts(z)[1]),
    "abs": lambda z: _squared_size(z).sqrt(),
    "angle": lambda z: torch.atan2(*_parts(z)[::-1]),
    "div": _quotient,
    "reciprocal": lambda z: _quotient(1.0, z),
    "pow": _power,
}


def is_on_complex_numbers(name: str, args: Any, options: dict[str, Any], tensors: list[Tensor]) -> bool:
    """Whether the operation takes or gives any. `tensors` are those in `args`."""
    gives = name in ("complex", "polar") or options.get("dtype") == torch.complex128
    return gives or complex in map(type, args) or any(x.dtype == torch.complex128 for x in tensors)


def in_real_operations(name: str, func: Any, args: Any, options: dict[str, Any]) -> Any:
    """The result of such an operation, or NotImplemented."""
    wanted = options.get("dtype")
    if name == "_to_copy" and wanted in (None, torch.complex128, torch.float64):
        return _parts(args[0])[0].clone() if wanted == torch.float64 else _joined(*_parts(args[0]))
    if name == "copy_" and args[0].is_complex():
        as_reals(args[0]).copy_(as_reals(_joined(*_parts(args[1]))))
        return args[0]
    if name.endswith("_") and name[:-1] in (*_LINEAR, *_BILINEAR, *_OTHERS):
        return args[0].copy_(getattr(torch.ops.aten, name[:-1])(*args, **options))
    if any(
        value not in (None, torch.complex128, torch.preserve_format, torch.contiguous_format)
        for value in options.values()
    ):
        return NotImplemented
    if name in _LINEAR:
        split = [_parts(x) if k in _LINEAR[name] else (x, x) for k, x in enumerate(args)]
        return _joined(*(func(*(each[side] for each in split)) for side in range(2)))
    if name in _BILINEAR:
        (a, b), (c, d), rest = _parts(args[0]), _parts(args[1]), args[2:]
        return _joined(func(a, c, *rest) - func(b, d, *rest), func(a, d, *rest) + func(b, c, *rest))
    return _OTHERS[name](*args) if name in _OTHERS else NotImplemented
