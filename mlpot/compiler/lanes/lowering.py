"""Each of torch's operations as statements. A lowering gets the real result, then the real arguments."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.lanes.memory import Memory, converted, kind_of, places
from mlpot.compiler.lanes.preparation import tensors_in
from mlpot.compiler.lanes.program import (
    ARITHMETIC,
    COMPARISONS,
    FLOAT_FUNCTIONS,
    OPERATIONS,
    ROUNDINGS,
    Access,
    Literal,
    Operation,
    Value,
)
from mlpot.errors import NotOneGraphError

# These read no values, or are views that torch does not mark as such.
SHAPE_ONLY = frozenset(
    [f"{name}_like" for name in ("zeros", "ones", "empty", "full")]
    + [f"new_{name}" for name in ("zeros", "ones", "empty", "full", "empty_strided")]
    + ["_unsafe_view", "squeeze_", "unsqueeze_", "transpose_", "t_", "is_same_size", "_efficientzerotensor"]
)

# torch's other names for an operation.
_ALIASES = {
    **{f"{kind}_{name}": name for kind in ("bitwise", "logical") for name in ("and", "or", "xor", "not")},
    **{"clamp_min": "maximum", "clamp_max": "minimum", "clone": "copy", "_to_copy": "copy"},
}
# What arithmetic comes to for flags and integers.
_BY_KIND = {
    "f": {},
    "i": dict.fromkeys(ROUNDINGS, "copy"),
    "b": {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "sign": "copy", "sgn": "copy"},
}
_HARMLESS_OPTIONS = ("dtype", "layout", "device", "memory_format", "pin_memory", "non_blocking")


def _map(memory: Memory, result: Tensor, value: Value) -> None:
    memory.program.add(tuple(result.shape), memory.new(result), value)


def _applied(memory: Memory, result: Tensor, name: str, kind: str, *args: Any) -> Value:
    """The operation on `args`, each converted to `kind`."""
    operands = tuple(memory.read(arg, result.shape, kind) for arg in args)
    if (name := _BY_KIND[kind].get(name, name)) == "copy":
        return operands[0]
    if kind not in OPERATIONS[name]:
        raise NotOneGraphError(f"{name} of flags has no vectorized form")
    return Operation(name, kind, operands)


def _arithmetic(name: str, memory: Memory, func: Any, result: Tensor, *args: Any, **options: Any) -> None:
    if mode := options.pop("rounding_mode", None):
        name = f"{mode}_divide"
    changes = {key: value for key, value in options.items() if key not in _HARMLESS_OPTIONS}
    if changes not in ({}, {"alpha": 1}, {"decimals": 0}) or len(args) > 2:
        raise NotOneGraphError(f"{name} with {options} has no vectorized form")
    _map(memory, result, _applied(memory, result, _ALIASES.get(name, name), kind_of(result), *args))


def _compare(name: str, memory: Memory, func: Any, result: Tensor, left: Any, right: Any) -> None:
    kind = "f" if "f" in (kind_of(left), kind_of(right)) else "i"
    _map(memory, result, _applied(memory, result, name, kind, left, right))


def _where(memory: Memory, func: Any, result: Tensor, flag: Tensor, *sides: Any) -> None:
    kind, shape = kind_of(result), result.shape
    operands = memory.read(flag, shape, "b"), *(memory.read(side, shape, kind) for side in sides)
    _map(memory, result, Operation("where", kind, operands))


def _power(memory: Memory, func: Any, result: Tensor, base: Any, exponent: Any) -> None:
    known = memory.read(exponent, result.shape)
    if (kind := kind_of(result)) != "f":
        value = converted(_applied(memory, result, "pow", "i", base, exponent), "i", kind)
    elif isinstance(known, Literal) and abs(known.value) <= 64 and (2 * known.value) % 1 == 0:
        times, root = (known.value, "copy") if known.value % 1 == 0 else (2 * known.value, "sqrt")
        operands = _applied(memory, result, root, "f", base), Literal(int(times), "fixed")
        value = Operation("fixed_pow", "f", operands)
    else:
        value = _applied(memory, result, "pow", "f", base, exponent)
    _map(memory, result, value)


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
    kind, target = kind_of(result), memory.new(result)
    value, spread = memory.read(source, source.shape, kind), memory.access(result.view(kept), source.shape)
    if source.numel() != result.numel():
        memory.program.add(tuple(result.shape), target, Literal(start > 0 if kind == "b" else start, kind))
        value = Operation(f"reduce_{_BY_KIND[kind].get(name, name)}", kind, (value,))
    memory.program.add(tuple(source.shape), spread, value)


def _product(memory: Memory, func: Any, result: Tensor, left: Tensor, right: Tensor) -> None:
    if kind_of(result) != "f" or not (memory.varies(left) or memory.varies(right)):
        raise NotOneGraphError("a product of integer matrices has no vectorized form")
    memory.new(result)
    # Constants go on the right, by (A B)ᵀ = Bᵀ Aᵀ.
    matrices = (result, left, right) if memory.varies(left) else (result.mT, right.mT, left.mT)
    target, rows, tables = matrices
    may_change = memory.preparation.follows(tables) and not memory.preparation.are_random
    if result.ndim == 2 or rows.shape[1] > 1 or memory.varies(tables) or may_change:
        return _multiply(memory, *matrices)
    # Single rows that share a table make one product, which reads that table once.
    starts = [k for k in range(len(tables)) if not k or not torch.equal(tables[k], tables[k - 1])]
    memory.access(target, target.shape).buffer.is_joined = True
    for start, end in pairwise([*starts, len(tables)]):
        _multiply(memory, target[start:end, 0], rows[start:end, 0], tables[start])


def _multiply(memory: Memory, result: Tensor, left: Tensor, right: Tensor) -> None:
    operands, count = [], result.shape[0] if result.ndim == 3 else 1
    for matrix in (result, left, right):
        access = memory.access(matrix, matrix.shape, "address")
        operands.append(access._replace(strides=(access.strides[0] if result.ndim == 3 else 0,)))
        operands += [Literal(stride, "size") for stride in access.strides[-2:]]  # type: ignore[misc]
    sizes = [Literal(size, "size") for size in (*result.shape[-2:], left.shape[-1])]
    name = "matmul" if memory.varies(right) else "matmul_by_table"
    memory.program.add((count,), operands[0], Operation(name, "f", (*operands[1:], *sizes)))


def _join(memory: Memory, func: Any, result: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    """For `cat` and `stack`. Each part can be put in place by the loop that computes it."""
    memory.new(result).buffer.is_joined = True
    parts = [part for part in parts if part.numel()]
    is_stack = parts[0].ndim < result.ndim
    views = result.unbind(dim) if is_stack else result.split([part.shape[dim] for part in parts], dim)
    for view, part in zip(views, parts, strict=True):
        value = memory.read(part, part.shape, kind_of(result))
        memory.program.add(tuple(view.shape), memory.access(view, view.shape), value)


def _among_zeros(
    view: Any, memory: Memory, func: Any, result: Tensor, part: Tensor, _: Any, *where: int
) -> None:
    """The gradient of a `view`."""
    target, own = memory.new(result), view(result, *where)
    if own.numel() < result.numel():
        memory.program.add(tuple(result.shape), target, Literal(0, kind_of(result)))
    if own.numel():
        memory.program.add(tuple(own.shape), memory.access(own, own.shape), memory.read(part, own.shape))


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
    name, kind = "gather" if memory.varies(source) else "gather_from_table", kind_of(result)
    entry = Operation(
        name, kind_of(source), (origin._replace(strides=(0,)), places(_positions(origin, source.shape)[of]))
    )
    operands = places(_positions(target, result.shape)[to]), converted(entry, kind_of(source), kind)
    store = Operation("scatter_add" if adds else "scatter", kind, operands)
    memory.program.add((len(to),), target._replace(strides=(0,)), store)


def _require_constant(memory: Memory, name: str, arguments: Any) -> None:
    tensors = tensors_in(arguments)
    if any(map(memory.varies, tensors)):
        raise NotOneGraphError(f"{name} by indices that depend on the values has no vectorized form")
    memory.preparation.bake(tensors)


def _move(
    data: tuple[int, ...], memory: Memory, func: Any, result: Tensor, *args: Any, **options: Any
) -> None:
    """For an operation that only moves entries, or leaves zeros: run it on their numbers to see where."""
    _require_constant(memory, func.__name__, [x for k, x in enumerate(args) if k not in data])
    sources: list[tuple[Tensor, int]] = []

    def numbered(value: Any) -> Any:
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
        memory.program.add(tuple(result.shape), target, Literal(0, kind_of(result)))
    for source, start in sources:
        (to,) = np.nonzero((moved >= start) & (moved < start + source.numel()))
        _copy_entries(memory, result, to, source, moved[to] - start, adds=False)


def _add_at(memory: Memory, result: Tensor, base: Tensor, to: Tensor, values: Tensor) -> None:
    _map(memory, result, memory.read(base, result.shape, kind_of(result)))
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
    if any(kind_of(key[axis]) != "i" for axis in axes):
        raise NotOneGraphError("it picks among values by a mask that depends on the values")
    # torch puts the indexed axes where they were if they are together, and otherwise first.
    picked = np.broadcast_shapes(*(key[axis].shape for axis in axes))
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    after = result.ndim - before - len(picked)
    whole = memory.access(table, table.shape, "address")
    free = [stride for axis, stride in enumerate(whole.strides) if axis not in axes]
    start = whole._replace(strides=(*free[:before], *[0] * len(picked), *free[before:]))
    offsets = []
    for axis in axes:
        picks = memory.read(key[axis][(..., *[None] * after)], result.shape)
        sizes = Literal(table.shape[axis], "size"), Literal(whole.strides[axis], "i")
        offsets.append(Operation("offset", "i", (picks, *sizes)))
    offset = reduce(lambda *two: Operation("add_offsets", "i", two), offsets)
    if after and result.shape[-1] == 4 and free[-1] == 1 and kind_of(result) == "f":
        target = memory.new(result)._replace(form="address")
        store = Operation("lookup_four", "f", (start, offset, Literal(target.strides[-1], "size")))
        memory.program.add((*result.shape[:-1], 1), target, store)
    else:
        _map(memory, result, Operation("lookup", kind_of(result), (start, offset)))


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
    whole = memory.access(table, table.shape, "address")._replace(strides=(0,) * result.ndim)
    whole.buffer.kind = "f"  # as `x` is, also where it holds integers
    operands = whole, Literal(table.numel(), "size"), memory.read(x, result.shape)
    _map(
        memory,
        result,
        Operation("search_right" if right or side == "right" else "search_left", "f", operands),
    )


_MOVING_THE_FIRST = ("flip", "roll", "repeat", "triu", "tril", "diag_embed", "index_select", "gather")

LOWERINGS: dict[str, Callable[..., None]] = {
    **{name: partial(_arithmetic, name) for name in (*FLOAT_FUNCTIONS, *ROUNDINGS, *ARITHMETIC, *_ALIASES)},
    **{name: partial(_compare, name) for name in COMPARISONS},
    **dict.fromkeys(_MOVING_THE_FIRST, partial(_move, (0,))),
    **{
        f"{x}_backward": partial(_among_zeros, getattr(torch.ops.aten, x))
        for x in ("select", "slice", "diagonal")
    },
    **dict.fromkeys(["index_put", "_index_put_impl"], _index_put),
    **dict.fromkeys(["mm", "bmm"], _product),
    **dict.fromkeys(["cat", "stack"], _join),
    "scatter": _scatter,
    "index_add": _index_add,
    "index": _index,
    "searchsorted": _search,
    "where": _where,
    "pow": _power,
    "sum": partial(_reduce, "add", 0),
    "amax": partial(_reduce, "maximum", -math.inf),
    "amin": partial(_reduce, "minimum", math.inf),
    "any": partial(_reduce, "or", 0),
    "all": partial(_reduce, "and", 1),
}


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    total = x.sum(dim, keepdim)
    return total / (x.numel() / total.numel())


def _cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


def _norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    if not 0 < ord < math.inf:
        raise NotOneGraphError(f"a norm of order {ord} has no vectorized form")
    return (x * x if ord == 2 else x.abs() ** ord).sum(dim, keepdim) ** (1 / ord)


def _reads_values(*_: Any) -> None:
    raise NotOneGraphError("its path or an array's size depends on the values")


# In terms of other operations.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "clamp": _clamp,
    "mean": _mean,
    "linalg_cross": _cross,
    "linalg_vector_norm": _norm,
    "addmm": lambda x, a, b, beta=1, alpha=1: beta * x + alpha * (a @ b),
    "embedding": lambda table, indices, *_: table[indices[None]][0],
    "relu": lambda x: x.clamp_min(0),
    "threshold_backward": lambda gradient, x, threshold: torch.where(x <= threshold, 0, gradient),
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
