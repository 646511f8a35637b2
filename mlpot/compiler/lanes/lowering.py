"""Each of torch's operations as statements. A lowering gets the real result, then the real arguments."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.lanes.memory import Memory, converted, kind_of, places
from mlpot.compiler.lanes.program import Access, Literal
from mlpot.errors import NotOneGraphError

# These read no values, or are views that torch does not mark as such.
SHAPE_ONLY = frozenset(
    [f"{name}_like" for name in ("zeros", "ones", "empty", "full")]
    + [f"new_{name}" for name in ("zeros", "ones", "empty", "full", "empty_strided")]
    + ["_unsafe_view", "squeeze_", "unsqueeze_", "transpose_", "t_", "is_same_size", "_efficientzerotensor"]
)

_OWN_NAMES = (
    *("abs", "sign", "sqrt", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh"),
    *("atanh", "erf", "erfc", "log1p", "expm1", "log2", "log10", "exp2", "sigmoid", "floor", "ceil", "trunc"),
)
# With operands of the result's type. `lanes.h` says what EXACT is for.
_ARITHMETIC = {
    **{name: f"v_{name}({{0}})" for name in _OWN_NAMES},
    **{name: f"v_{name}<EXACT>({{0}})" for name in ("exp", "log", "sin", "cos")},
    **{
        name: f"v_{name}({{0}}, {{1}})" for name in ("atan2", "copysign", "fmod", "remainder", "floor_divide")
    },
    **{name: f"v_{name}<EXACT>({{0}}, {{1}})" for name in ("mul", "div")},
    **dict.fromkeys(["clone", "_to_copy"], "{0}"),
    **dict.fromkeys(["bitwise_and", "logical_and"], "({0} & {1})"),
    **dict.fromkeys(["bitwise_or", "logical_or"], "({0} | {1})"),
    **dict.fromkeys(["bitwise_xor", "logical_xor"], "({0} ^ {1})"),
    **dict.fromkeys(["bitwise_not", "logical_not"], "(~{0})"),
    **dict.fromkeys(["maximum", "clamp_min"], "v_max({0}, {1})"),
    **dict.fromkeys(["minimum", "clamp_max"], "v_min({0}, {1})"),
    "add": "({0} + {1})",
    "sub": "({0} - {1})",
    "rsub": "({1} - {0})",
    "trunc_divide": "v_trunc_divide({0}, {1})",
    "neg": "(-{0})",
    "sgn": "v_sign({0})",
    "round": "v_round({0})",
    "reciprocal": "(1 / {0})",
    "rsqrt": "(1 / v_sqrt({0}))",
    "silu": "({0} * v_sigmoid({0}))",
    "silu_backward": "({0} * v_sigmoid({1}) * (1 + {1} * (1 - v_sigmoid({1}))))",
    "sigmoid_backward": "({0} * {1} * (1 - {1}))",
    "tanh_backward": "({0} * (1 - {1} * {1}))",
}
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
# Where integers and flags differ from floats. A true flag is -1, so its arithmetic is that of bits.
_BY_KIND = {
    "f": _ARITHMETIC,
    "i": _ARITHMETIC
    | dict.fromkeys(_ROUNDINGS, "{0}")
    | {name: f"whole_{name}({{0}}, {{1}}, faults)" for name in ("add", "mul")}
    | {"sub": "whole_add({0}, -{1}, faults)", "rsub": "whole_add({1}, -{0}, faults)"},
    "b": {name: text for name, text in _ARITHMETIC.items() if name.startswith(("bitwise", "logical"))}
    | dict.fromkeys(["clone", "_to_copy", "sign", "sgn"], "{0}")
    | dict.fromkeys(["add", "maximum", "clamp_min"], "({0} | {1})")
    | dict.fromkeys(["mul", "minimum", "clamp_max"], "({0} & {1})"),
}
_JUMPING = (*_ROUNDINGS, "sign", "copysign", "atan2", "fmod", "remainder", "floor_divide", "trunc_divide")
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_HARMLESS_OPTIONS = ("dtype", "layout", "device", "memory_format", "pin_memory", "non_blocking")


def _map(
    memory: Memory, result: Tensor, text: str, operands: tuple[Any, ...], kinds: str, jumps: bool = False
) -> None:
    """`kinds` has the type to which each operand is converted."""
    parts = [converted(f"{{{k}}}", kind_of(x), kinds[k]) for k, x in enumerate(operands)]
    reads = [memory.read(operand, result.shape) for operand in operands]
    memory.program.add(tuple(result.shape), memory.new(result), text.format(*parts), *reads, jumps=jumps)


def _text(name: str, kind: str) -> str:
    if name not in _BY_KIND[kind]:
        raise NotOneGraphError(f"{name} of flags has no vectorized form")
    return _BY_KIND[kind][name]


def _arithmetic(name: str, memory: Memory, func: Any, result: Tensor, *args: Any, **options: Any) -> None:
    if mode := options.pop("rounding_mode", None):
        name = f"{mode}_divide"
    changes = {key: value for key, value in options.items() if key not in _HARMLESS_OPTIONS}
    if changes not in ({}, {"alpha": 1}, {"decimals": 0}) or len(args) > 2:
        raise NotOneGraphError(f"{name} with {options} has no vectorized form")
    kind = kind_of(result)
    _map(memory, result, _text(name, kind), args, kind * 2, jumps=name in _JUMPING)


def _compare(symbol: str, memory: Memory, func: Any, result: Tensor, left: Any, right: Any) -> None:
    kind = "f" if "f" in (kind_of(left), kind_of(right)) else "i"
    _map(memory, result, f"({{0}} {symbol} {{1}})", (left, right), kind * 2)


def _where(memory: Memory, func: Any, result: Tensor, *args: Any) -> None:
    _map(memory, result, "({0} ? {1} : {2})", args, "b" + kind_of(result) * 2)


def _power(memory: Memory, func: Any, result: Tensor, base: Any, exponent: Any) -> None:
    known = memory.read(exponent, result.shape)
    if (kind := kind_of(result)) != "f":
        text = converted("whole_pow({0}, {1}, faults)", "i", kind)
        _map(memory, result, text, (base, exponent), "ii")
    elif isinstance(known, Literal) and abs(known.value) <= 64 and (2 * known.value) % 1 == 0:
        times, root = (known.value, "{0}") if known.value % 1 == 0 else (2 * known.value, "v_sqrt({0})")
        _map(memory, result, f"v_power<{int(times)}, EXACT>({root})", (base,), "f")
    else:
        _map(memory, result, "v_pow<EXACT>({0}, {1})", (base, exponent), "ff")


def _reduce(
    name: str,
    start: float,
    memory: Memory,
    func: Any,
    result: Tensor,
    source: Tensor,
    dim: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    axes = [dim] if isinstance(dim, int) else dim or range(source.ndim)
    reduced = {axis % max(source.ndim, 1) for axis in axes}
    kept = [1 if axis in reduced else length for axis, length in enumerate(source.shape)]
    kind, operand, target = kind_of(result), memory.read(source, source.shape), memory.new(result)
    value = converted("{0}", kind_of(source), kind)
    spread = memory.access(result.view(kept), source.shape)
    if source.numel() == result.numel():
        memory.program.add(tuple(source.shape), spread, value, operand)
        return
    memory.program.add(tuple(result.shape), target, "{0}", Literal(start > 0 if kind == "b" else start, kind))
    memory.program.add(tuple(source.shape), spread, _text(name, kind).format("{out}", value), operand)


def _product(memory: Memory, func: Any, result: Tensor, left: Tensor, right: Tensor) -> None:
    if kind_of(result) != "f" or not (memory.varies(left) or memory.varies(right)):
        raise NotOneGraphError("a product of integer matrices has no vectorized form")
    memory.new(result)
    # Constants go on the right, by (A B)ᵀ = Bᵀ Aᵀ.
    matrices = (result, left, right) if memory.varies(left) else (result.mT, right.mT, left.mT)
    operands, count = [], result.shape[0] if result.ndim == 3 else 1
    for matrix in matrices:
        access = memory.access(matrix, matrix.shape, "address")
        operands.append(access._replace(strides=(access.strides[0] if result.ndim == 3 else 0,)))
        operands += [Literal(stride, "size") for stride in access.strides[-2:]]  # type: ignore[misc]
    sizes = [Literal(size, "size") for size in (*matrices[0].shape[-2:], left.shape[-1])]
    entry = "V" if memory.varies(matrices[2]) else "R"
    text = f"product<{entry}>" + "({{{out}, {0}, {1}}}, {{{2}, {3}, {4}}}, {{{5}, {6}, {7}}}, {8}, {9}, {10})"
    memory.program.add((count,), operands[0], text, *operands[1:], *sizes)


def _numbered(tensor: Tensor, start: int = 0) -> Tensor:
    return torch.arange(start, start + tensor.numel(), dtype=torch.float64).reshape(tensor.shape)


def _positions(access: Access, shape: torch.Size) -> np.ndarray:
    """In its buffer, of each entry in order."""
    grids = np.indices(shape, sparse=True)
    return np.ravel(
        sum((grid * stride for grid, stride in zip(grids, access.strides, strict=True)), np.zeros(shape, int))
    )


def _copy_entries(
    memory: Memory, result: Tensor, to: np.ndarray, source: Tensor, of: np.ndarray, adds: bool
) -> None:
    """Entries `of` the source go `to` those of the result, both counted in order."""
    target, origin = (memory.access(x, x.shape, "address") for x in (result, source))
    entry = (
        "{1}[{2}]"
        if origin.buffer.constants is None
        else "real({1}[{2}])"
        if kind_of(source) == "f"
        else "whole({1}[{2}])"
    )
    place, value = "{out}[{0}]", converted(entry, kind_of(source), kind_of(result))
    text = f"{place} = {_text('add', kind_of(result)).format(place, value) if adds else value}"
    operands = (
        places(_positions(target, result.shape)[to]),
        origin._replace(strides=(0,)),
        places(_positions(origin, source.shape)[of]),
    )
    memory.program.add((len(to),), target._replace(strides=(0,)), text, *operands)


def _require_constant(memory: Memory, name: str, arguments: Any) -> None:
    for argument in arguments:
        if any(
            isinstance(x, Tensor) and memory.varies(x)
            for x in (argument if isinstance(argument, list | tuple) else [argument])
        ):
            raise NotOneGraphError(f"{name} by indices that depend on the values has no vectorized form")


def _move(
    data: tuple[int, ...], memory: Memory, func: Any, result: Tensor, *args: Any, **options: Any
) -> None:
    """For an operation that only moves entries, or leaves zeros: run it on their numbers to see where."""
    _require_constant(memory, func.__name__, [x for k, x in enumerate(args) if k not in data])
    sources: list[tuple[Tensor, int]] = []

    def numbered(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [numbered(item) for item in value]
        if not isinstance(value, Tensor):
            raise NotOneGraphError(f"this form of {func.__name__} has no vectorized form")
        sources.append((value, 1 + sum(tensor.numel() for tensor, _ in sources)))
        return _numbered(*sources[-1])

    moved = (
        func(*(numbered(x) if k in data else x for k, x in enumerate(args)), **options)
        .numpy()
        .ravel()
        .astype(int)
    )
    target = memory.new(result)
    if not moved.all():
        memory.program.add(tuple(result.shape), target, "{0}", Literal(0, kind_of(result)))
    for source, start in sources:
        (to,) = np.nonzero((moved >= start) & (moved < start + source.numel()))
        _copy_entries(memory, result, to, source, moved[to] - start, adds=False)


def _add_at(memory: Memory, result: Tensor, base: Tensor, to: Tensor, values: Tensor) -> None:
    _map(memory, result, "{0}", (base,), kind_of(result))
    of = _numbered(values).expand(to.shape)
    _copy_entries(memory, result, to.long().numpy().ravel(), values, of.long().numpy().ravel(), adds=True)


def _index_put(
    memory: Memory,
    func: Any,
    result: Tensor,
    base: Tensor,
    key: Any,
    values: Tensor,
    accumulate: bool = False,
    *_: Any,
) -> None:
    if not accumulate:
        return _move((0, 2), memory, func, result, base, key, values)
    _require_constant(memory, "adding", key)
    _add_at(memory, result, base, torch.ops.aten.index(_numbered(base), key), values)


def _scatter(
    memory: Memory, func: Any, result: Tensor, base: Tensor, dim: int, index: Tensor, values: Any
) -> None:
    values = values if isinstance(values, Tensor) else torch.full(index.shape, values, dtype=base.dtype)
    _move((0, 3), memory, torch.scatter, result, base, dim, index, values)


def _index_add(
    memory: Memory, func: Any, result: Tensor, base: Tensor, dim: int, index: Tensor, values: Tensor
) -> None:
    _require_constant(memory, "adding", [index])
    _add_at(memory, result, base, _numbered(base).index_select(dim, index), values)


def _index(memory: Memory, func: Any, result: Tensor, table: Tensor, key: Any) -> None:
    axes = [axis for axis, part in enumerate(key) if part is not None]
    if not any(memory.varies(key[axis]) for axis in axes):
        return _move((0,), memory, func, result, table, key)
    if memory.varies(table) or any(kind_of(key[axis]) != "i" for axis in axes):
        raise NotOneGraphError("it picks among values by indices or a mask that depend on the values")
    # torch puts the indexed axes where they were if they are together, and otherwise first.
    picked = torch.broadcast_shapes(*(key[axis].shape for axis in axes))
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    after = result.ndim - before - len(picked)
    whole = memory.access(table, table.shape, "address")
    free = [stride for axis, stride in enumerate(whole.strides) if axis not in axes]
    operands: list[Any] = [whole._replace(strides=(*free[:before], *[0] * len(picked), *free[before:]))]
    terms = []
    for axis in axes:
        terms.append("checked({%d}, {%d}, faults) * {%d}" % tuple(range(len(operands), len(operands) + 3)))  # noqa: UP031
        picks = memory.read(key[axis][(..., *[None] * after)], result.shape)
        operands += [picks, Literal(table.shape[axis], "size"), Literal(whole.strides[axis], "i")]
    target, index = memory.new(result), " + ".join(terms)
    if after and result.shape[-1] == 4 and free[-1] == 1 and kind_of(result) == "f":
        text = f"take_four({{out}}, {{{len(operands)}}}, {{0}}, {index})"
        step = Literal(target.strides[-1], "size")
        memory.program.add((*result.shape[:-1], 1), target._replace(form="address"), text, *operands, step)
    else:
        memory.program.add(tuple(result.shape), target, f"take({{0}}, {index})", *operands)


def _search(
    memory: Memory,
    func: Any,
    result: Tensor,
    table: Tensor,
    x: Tensor,
    *,
    right: bool = False,
    side: Any = None,
    **_: Any,
) -> None:
    if memory.varies(table) or table[0].numel() > 1 and table.numel() != table.shape[-1] or kind_of(x) != "f":
        raise NotOneGraphError("this form of searchsorted has no vectorized form")
    whole = memory.access(table.flatten().double(), (table.numel(),), "address")._replace(
        strides=(0,) * result.ndim
    )
    text = f"v_search({{0}}, {{1}}, {{2}}, {str(right or side == 'right').lower()})"
    operands = whole, Literal(table.numel(), "size"), memory.read(x, result.shape)
    memory.program.add(tuple(result.shape), memory.new(result), text, *operands)


_MOVING_THE_FIRST = (
    *("cat", "stack", "flip", "roll", "repeat", "triu", "tril", "diag_embed", "index_select", "gather"),
    *("select_backward", "slice_backward", "diagonal_backward"),
)

LOWERINGS: dict[str, Callable[..., None]] = {
    **{name: partial(_arithmetic, name) for name in _ARITHMETIC},
    **{name: partial(_compare, symbol) for name, symbol in _COMPARISONS.items()},
    **dict.fromkeys(_MOVING_THE_FIRST, partial(_move, (0,))),
    **dict.fromkeys(["index_put", "_index_put_impl"], _index_put),
    **dict.fromkeys(["mm", "bmm"], _product),
    "scatter": _scatter,
    "index_add": _index_add,
    "index": _index,
    "searchsorted": _search,
    "where": _where,
    "pow": _power,
    "sum": partial(_reduce, "add", 0),
    "amax": partial(_reduce, "maximum", -math.inf),
    "amin": partial(_reduce, "minimum", math.inf),
    "any": partial(_reduce, "logical_or", 0),
    "all": partial(_reduce, "logical_and", 1),
}


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    total = x.sum(dim, keepdim)
    return total / (x.numel() / total.numel())


def _cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


def _reads_values(*_: Any) -> None:
    raise NotOneGraphError("its path or an array's size depends on the values")


# In terms of other operations.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "clamp": _clamp,
    "mean": _mean,
    "linalg_cross": _cross,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "dot": lambda a, b: (a * b).sum().to(a.dtype),
    "mv": lambda a, b: (a * b).sum(1).to(a.dtype),
    "logaddexp": lambda x, y: torch.maximum(x, y) + torch.log1p(torch.exp(-(x - y).abs())),
    "sinc": lambda x: torch.where(x == 0, 1, torch.sin(math.pi * x) / (math.pi * x)),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "signbit": lambda x: torch.ones_like(x).copysign(x) < 0 if x.is_floating_point() else x < 0,
    "frac": lambda x: x - x.trunc(),
    "fmax": lambda x, y: torch.where((x >= y) | (y != y), x, y),
    "fmin": lambda x, y: torch.where((x <= y) | (y != y), x, y),
    **dict.fromkeys(["_local_scalar_dense", "nonzero", "equal", "is_nonzero"], _reads_values),
}
