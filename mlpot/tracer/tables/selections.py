"""Functions that take or give a `Selection`. Each raises `NotImplementedError` where it needs the values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

from mlpot.tracer.array import TracedArray, holds_traced, traced_in
from mlpot.tracer.context import Context
from mlpot.tracer.selection import Columns, Count, Selection, on_all_rows, shared_mask


def _require(condition: Any) -> None:
    if not condition:
        raise NotImplementedError


def _is_selection(value: Any) -> bool:
    return isinstance(value, Selection)


def holds_selection(values: Any) -> bool:
    return any(isinstance(value, Selection | Columns) for value in traced_in(values))


def _is_along_rows(axis: Any, dimensions: int) -> bool:
    axes = axis if isinstance(axis, tuple) else (axis,)
    return all(isinstance(each, int | np.integer) and each % dimensions != 0 for each in axes)


def _nonzero(tracer: Context, a: Any) -> tuple[Selection, ...]:
    _require(isinstance(a, TracedArray) and a.is_plain and a.ndim and not a.has_values)
    _require(type(a.size) is int)
    mask = (a if a.dtype == bool else a != 0).frozen()
    return tuple(Selection.of(tracer, index.ravel(), mask) for index in np.indices(a.shape))


def _flat_nonzero(tracer: Context, a: Any) -> Selection:
    return Selection.of(tracer, np.arange(len((first := _nonzero(tracer, a)[0]).rows)), first.mask)


def _entrywise(function: Any, tracer: Context, *args: Any, **kwargs: Any) -> Any:
    _require(any(map(_is_selection, args)) and not holds_traced(list(kwargs.values())))
    return on_all_rows(lambda *rows: tracer.call(function, rows, kwargs), args)


def _of_first(function: Any, tracer: Context, a: Any, *args: Any, **kwargs: Any) -> Any:
    """It treats each row of its first argument by itself."""
    _require(_is_selection(a) and not holds_selection([args, list(kwargs.values())]))
    return Selection.of(tracer, tracer.call(function, (a.rows.copy(), *args), kwargs), a.mask)


def _polynomial(tracer: Context, p: Any, x: Any) -> Any:
    _require(_is_selection(x) and not holds_selection(p))
    return Selection.of(tracer, tracer.call(np.polyval, (p, x.rows), {}), x.mask)


def _filled(function: Any, tracer: Context, shape: Any, *args: Any, **kwargs: Any) -> Any:
    """For a shape that begins with a selection's length."""
    count, *others = shape if isinstance(shape, tuple) else (shape,)
    _require(not holds_selection([args, list(kwargs.values())]))
    return Selection.of(tracer, tracer.call(function, ((count.limit, *others), *args), kwargs), count.mask)


def _like(function: Any, tracer: Context, a: Any, *args: Any, dtype: Any = None) -> Any:
    _require(len(args) < 3 and not any(np.ndim(each) for each in args))
    return _of_first(function, tracer, a, *args, **({} if dtype is None else {"dtype": dtype}))


def _reduced(function: Any, tracer: Context, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if isinstance(a, Columns) and (axis is None or axis in (0, 1, -1)) and not keepdims:
        return _reduced(function, tracer, a.selection, None if axis is None else 1 - axis % 2)
    _require(_is_selection(a))
    options = {"axis": axis} | ({"keepdims": True} if keepdims else {})
    if _is_along_rows(axis, a.ndim):
        return _of_first(function, tracer, a, **options)
    if function is np.mean:
        sums = tracer.call(np.sum, (a,), options)
        return sums / (a.count * (a.rows.size // len(a.rows) // sums.size))
    fill: Any = function in (np.prod, np.all)
    if function in _EXTREMES:
        _require(a.dtype == float)
        tracer.flow.require(a.picked.any(), ValueError("an array with no entries has no least or largest"))
        fill = _EXTREMES[function]
    return tracer.call(function, (a.elsewhere(fill),), options)


def _norm(tracer: Context, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    _require(_is_selection(x))
    if _is_along_rows(axis, x.ndim):
        return _of_first(np.linalg.norm, tracer, x, ord, axis, keepdims)
    _require(ord is None)
    return tracer.call(np.linalg.norm, (x.elsewhere(), ord, axis, keepdims), {})


def call_ufunc(tracer: Context, ufunc: np.ufunc, inputs: tuple[Any, ...]) -> Any:
    if ufunc is np.matmul:
        return _product(tracer, *inputs)
    _require(ufunc.signature is None)
    if not any(isinstance(operand, Columns) for operand in inputs):
        _require(any(map(_is_selection, inputs)))
        return on_all_rows(lambda *rows: tracer.call_ufunc(ufunc, "__call__", rows, {}), inputs)
    _require(all(isinstance(x, Columns) or np.ndim(x) == _is_selection(x) for x in inputs))
    turned = [x.selection if isinstance(x, Columns) else x[:, None] if np.ndim(x) else x for x in inputs]
    return np.transpose(ufunc(*turned))


def _transpose(tracer: Context, a: Any) -> Any:
    _require(isinstance(a, Columns | Selection) and a.ndim < 3)
    return a.selection if isinstance(a, Columns) else Columns(a) if a.ndim == 2 else a


def _array(tracer: Context, rows: Any) -> Any:
    """Of a list of selections."""
    _require(isinstance(rows, list | tuple) and all(_is_selection(row) and row.ndim == 1 for row in rows))
    return Columns(_side_by_side(np.column_stack, tracer, rows))


def _product(tracer: Context, a: Any, b: Any) -> Any:
    if isinstance(a, Columns):
        _require(_is_selection(b) and b.ndim < 3 and a.selection.mask is b.mask)
        return a.selection.elsewhere().T @ b.elsewhere()
    _require(_is_selection(a) and 0 < np.ndim(b) <= 2)
    if _is_selection(b):
        _require(a.ndim == 1 and a.mask is b.mask)
        return a.elsewhere() @ b.elsewhere()
    _require(a.ndim > 1)
    return Selection.of(tracer, a.harmless_rows() @ TracedArray(tracer, tracer.contents(b)), a.mask)


def _einsum(tracer: Context, subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    _require(isinstance(subscripts, str) and "->" in subscripts and "." not in subscripts)
    given, _, kept = subscripts.replace(" ", "").partition("->")
    named = list(zip(given.split(","), operands, strict=True))
    _require(any(map(_is_selection, operands)) and (first := shared_mask(operands)) is not None)
    letter = next(letters[0] for letters, operand in named if _is_selection(operand))
    _require(all(letters.rfind(letter) == (0 if _is_selection(x) else -1) for letters, x in named))
    _require(letter not in kept[1:])
    rows = [x.elsewhere() if _is_selection(x) else x for x in operands]
    result = tracer.call(np.einsum, (subscripts, *rows), {})
    return Selection.of(tracer, result, first.mask) if letter in kept else result  # type: ignore[union-attr]


def _side_by_side(function: Any, tracer: Context, arrays: Any, axis: Any = None) -> Any:
    _require(isinstance(arrays, list | tuple) and all(map(_is_selection, arrays)))
    _require(shared_mask(arrays) is not None)
    if function in (np.stack, np.concatenate):
        _require(_is_along_rows(axis, arrays[0].ndim + (function is np.stack)))
    rows = tracer.call(function, ([each.rows for each in arrays],), {} if axis is None else {"axis": axis})
    return Selection.of(tracer, rows, arrays[0].mask)


def _cross(tracer: Context, a: Any, b: Any) -> Any:
    _require(all(x.ndim > 1 for x in (a, b) if _is_selection(x)))
    a, b = (Selection(x.elsewhere(), x.mask) if _is_selection(x) else x for x in (a, b))
    return _entrywise(np.cross, tracer, a, b)


def _reshape(tracer: Context, a: Any, shape: Any) -> Any:
    _require(_is_selection(a) and isinstance(shape, tuple) and all(type(size) is int for size in shape))
    _require(shape[0] == -1 and np.prod(shape[1:]) == np.prod(a.rows.shape[1:]))
    return Selection(a.rows.reshape(shape), a.mask)


def _sort(tracer: Context, a: Any, axis: Any = -1, kind: Any = None) -> Any:
    _require(_is_selection(a) and (a.ndim, a.dtype) == (1, float))
    return Selection.of(tracer, np.sort(a.elsewhere(np.inf)), (np.arange(len(a.rows)) < a.count).frozen())


def _bincount(tracer: Context, x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """Only if no index that may be picked makes the result longer."""
    _require(_is_selection(x) and x.rows.has_values and type(minlength) is int)
    places = x.harmless_rows()
    _require(places.min(initial=0) >= 0 and places.max(initial=0) < minlength)
    _require(weights is None or _is_selection(weights) and weights.mask is x.mask)
    sums = tracer.call(np.zeros, (minlength, int if weights is None else float), {})
    np.add.at(sums, places, x.picked.astype(int) if weights is None else weights.elsewhere(0.0))
    return sums


def for_adding_at(key: Any, values: Any) -> tuple[Any, Any]:
    """The last arguments of `np.add.at`, with zeros in place of a mask if that is possible."""
    parts = key if isinstance(key, tuple) else (key,)
    picks = [part for part in parts if np.ndim(part) or isinstance(part, slice)]
    if not holds_selection(parts) or not all(
        _is_selection(x) and x.dtype == int and x.ndim == 1 for x in picks
    ):
        return key, values
    if (first := shared_mask([parts, values])) is None or not _is_selection(values) and np.ndim(values):
        return key, values
    rows = tuple(x.harmless_rows() if _is_selection(x) else x for x in parts)
    return rows, values.elsewhere() if _is_selection(values) else np.where(first.picked, values, False)


_EXTREMES = {np.max: -np.inf, np.amax: -np.inf, np.min: np.inf, np.amin: np.inf}
_REDUCTIONS = (np.sum, np.prod, np.mean, np.any, np.all, np.count_nonzero, *_EXTREMES)

# Those that make a selection.
_SELECTING: dict[Any, Callable[..., Any]] = {
    np.where: _nonzero,
    np.nonzero: _nonzero,
    np.flatnonzero: _flat_nonzero,
    np.argwhere: lambda tracer, a: _side_by_side(np.column_stack, tracer, _nonzero(tracer, a)),
}
_OF_SELECTIONS: dict[Any, Callable[..., Any]] = {
    **{each: partial(_entrywise, each) for each in (np.where, np.clip)},
    **{each: partial(_of_first, each) for each in (np.interp, np.round, np.around, np.copy, np.sinc)},
    **{each: partial(_of_first, each) for each in (np.nan_to_num, np.fix)},
    **{each: partial(_like, each) for each in (np.zeros_like, np.ones_like, np.empty_like, np.full_like)},
    **{each: partial(_reduced, each) for each in _REDUCTIONS},
    **{each: partial(_side_by_side, each) for each in (np.stack, np.concatenate, np.column_stack)},
    **dict.fromkeys([np.linalg.norm, scipy.linalg.norm], _norm),
    np.polyval: _polynomial,
    np.dot: _product,
    np.transpose: _transpose,
    np.array: _array,
    np.einsum: _einsum,
    np.cross: _cross,
    np.reshape: _reshape,
    np.sort: _sort,
    np.bincount: _bincount,
}


def form_of(function: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
    """It takes the tracer, and then the function's arguments."""
    if function in _OF_SELECTIONS and holds_selection(args):
        return _OF_SELECTIONS[function]
    if function in (np.zeros, np.ones, np.empty, np.full) and args:
        first = args[0][0] if isinstance(args[0], tuple) and args[0] else args[0]
        return partial(_filled, function) if isinstance(first, Count) and first.mask is not None else None
    return _SELECTING.get(function)
