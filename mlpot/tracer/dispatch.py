"""Sending each library call on traced arrays to its torch form."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import has_values, values_of, wants_guards
from mlpot.errors import TraceError
from mlpot.tracer import fallbacks, tables
from mlpot.tracer.array import TracedArray, common, holds_traced, is_inexact
from mlpot.tracer.batched_calls import BatchedCalls
from mlpot.tracer.constants import Constant, as_constant, writable
from mlpot.tracer.context import Context
from mlpot.tracer.control.flow import Flow
from mlpot.tracer.deferral import Deferral
from mlpot.tracer.kept_state import compares_with_earlier_positions
from mlpot.tracer.masked import Masked
from mlpot.tracer.selection import Selection, assign_selected, select
from mlpot.tracer.tables import selections
from mlpot.tracer.tables.elementwise import ARITHMETIC, EXACT, PRODUCTS
from mlpot.tracer.tape import Entries

_signature = cache(inspect.signature)
_CONVERSIONS = (np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray, np.asarray_chkfinite)
_FILLS = {np.zeros: 0.0, np.ones: 1.0, np.empty: 0.0, np.zeros_like: 0, np.ones_like: 1, np.empty_like: 0}
_LIKE = (np.zeros_like, np.ones_like, np.empty_like, np.full_like)
_REDUCTIONS: dict[str, dict[Any, Any]] = {
    "reduce": {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
    | {np.logical_and: np.all, np.logical_or: np.any},
    "accumulate": {np.add: np.cumsum, np.multiply: np.cumprod},
}
_LOGICAL = ("invert", "logical_not", "logical_and", "logical_or")
_SCATTERS = {"multiply": "prod", "maximum": "amax", "minimum": "amin"}


class Tracer(Context):
    """Runs one call of a user's function in torch."""

    # Gives a library's Python function with its own names rebound, or None. The namespace sets it.
    follow: Callable[[Any], Callable[..., Any] | None]

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self.flow = Flow(self)
        self._deferral = Deferral(self, self._elementwise)
        self._batched_calls = BatchedCalls(self, self._deferral)
        # By their operands, so that `r < 2`, written twice, is known to be one mask.
        self._masks: dict[tuple[Any, ...], tuple[Tensor, list[Any]]] = {}

    def tensor(self, value: Any) -> Tensor:
        value = self.array_inside(value)
        if isinstance(value, TracedArray):
            return value.tensor
        if isinstance(value, list | tuple) and holds_traced(value):
            if self.defers:
                with suppress(NotImplementedError):
                    return self.tape.tensor(self.entries(value))
            return torch.stack(common(*map(self.tensor, value)))
        if isinstance(value, torch.SymInt):
            return torch.full((), value, device=self.device)  # type: ignore[call-overload]
        if isinstance(value, np.ma.MaskedArray | np.matrix):
            raise TraceError(f"a {type(value).__name__} is not supported")
        array = np.asarray(value)
        if array.dtype.kind not in "biufc":
            raise TraceError(f"values of type {array.dtype} cannot be mixed with traced ones")
        dtype = self.dtypes[array.dtype.kind.replace("u", "i")]
        if array.ndim == 0:
            return torch.full((), array.item(), dtype=dtype, device=self.device)
        return torch.tensor(array.copy(), dtype=dtype, device=self.device)

    def entries(self, value: Any, kind: str | None = None) -> Entries:
        return self._deferral.entries(value, kind)

    def wrap(self, result: Any) -> Any:
        if isinstance(result, tuple | list):
            return fallbacks.mapped(self.wrap, result)
        if not isinstance(result, Tensor):
            return result
        # In a loop too, what ran at once counts in full.
        self.operations += self.defers
        if is_inexact(result) or not has_values(result):
            return TracedArray(self, result)
        # Integers and flags have no gradient, so real ones serve, and any code can take them.
        return values_of(result).view(Constant) if result.ndim else values_of(result)[()]

    select, assign_selected = staticmethod(select), staticmethod(assign_selected)

    def call_ufunc(
        self, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        is_comparison = ufunc in (np.equal, np.not_equal) and method == "__call__" and not kwargs
        if is_comparison and compares_with_earlier_positions(self, *inputs[:2]):
            return np.full(inputs[0].shape, ufunc is np.not_equal).view(Constant)
        if self.defers and method == "__call__" and len(inputs) == ufunc.nin and kwargs.keys() <= {"out"}:
            try:
                result = self._deferral.ufunc(ufunc, inputs)
            except NotImplementedError:
                pass
            else:
                if (out := kwargs.get("out")) is None:
                    return result
                return self._store(result, out[0] if type(out) is tuple else out)
        if any(isinstance(operand, Masked) for operand in inputs):
            return NotImplemented
        options = self._without_harmless(kwargs)
        (out,) = options.pop("out") if type(options.get("out")) is tuple else (options.pop("out", None),)
        if method == "__call__" and len(inputs) > ufunc.nin:
            inputs, out = inputs[:-1], inputs[-1]
        if method == "at":
            if ufunc in (np.add, np.subtract):
                inputs = inputs[0], *selections.for_adding_at(*inputs[1:])
            return self._at(ufunc, *inputs)
        if method in ("reduce", "accumulate", "reduceat"):
            return self._store(getattr(self, f"_{method}")(ufunc, *inputs, **options), out)
        if method == "outer":
            left, right = map(self.tensor, inputs)
            inputs = self.wrap((left.reshape((*left.shape, *[1] * right.ndim)), right))
        where = options.pop("where", None)
        if options or not tables.has_ufunc(ufunc.__name__):
            return self._store(fallbacks.call_on_values(self, ufunc, inputs, options), out)
        result = self._of_ufunc(ufunc, inputs)
        if where is not None:
            result = self.call(np.where, (where, result, 0 if out is None else out), {})
        return self._store(result, out)

    def _of_ufunc(self, ufunc: np.ufunc, inputs: tuple[Any, ...]) -> Any:
        if selections.holds_selection(inputs):
            with suppress(NotImplementedError):
                return selections.call_ufunc(self, ufunc, inputs)

        def run(*operands: Any) -> Any:
            return self.wrap(self._elementwise(ufunc.__name__, operands))

        return self.batched(run, ufunc, inputs, {}) if ufunc.signature else run(*inputs)

    def _store(self, result: Any, out: Any) -> Any:
        # `total += x` on a single number rebinds the name, and must not reach other names for that number.
        if out is None or not (out.ndim if isinstance(out, TracedArray) else np.ndim(out)):
            return result
        if isinstance(out, Selection) and isinstance(result, Selection) and out.mask is result.mask:
            out.rows[...] = result.rows
        elif holds_traced(result) and self.defers and result.is_plain and self.is_small(result.size):
            writable(out, self)[...] = result
        elif holds_traced(result):
            writable(out, self).assign(result.tensor)
        else:
            out[...] = result
        return out

    def _elementwise(self, name: str, inputs: tuple[Any, ...]) -> Any:
        if name in ARITHMETIC:
            operands = [x.item() if isinstance(x, np.generic) else x for x in inputs]
            operands = [x if isinstance(x, int | float | torch.SymInt) else self.tensor(x) for x in operands]
            key = (name, *((id(x),) if isinstance(x, Tensor) else str(x) for x in operands))
            if key in self._masks:
                return self._masks[key][0]
            result = ARITHMETIC[name](*self._promoted(name, operands))
            if result.dtype == torch.bool and not has_values(result):
                self._masks[key] = result, operands
            return result
        tensors = [self.tensor(value) for value in inputs]
        if name in PRODUCTS:
            return PRODUCTS[name](*common(*map(self._gated, inputs)))
        if name in _LOGICAL and all(tensor.dtype == torch.bool for tensor in tensors):
            return self.mask_of((EXACT[name], *tensors), lambda: EXACT[name](*tensors))
        if name in EXACT:
            return EXACT[name](*tensors)
        return tables.INEXACT_UFUNCS[name](*map(self._inexact, tensors))

    def _gated(self, value: Any) -> Tensor:
        """With no gradient from a side that is not taken, where another operand may be NaN."""
        tensor = self.tensor(value)
        if self.mask is None or not is_inexact(tensor) or not wants_guards():
            return tensor
        return torch.where(self.mask.flag.tensor, tensor, tensor.detach())

    def _promoted(self, name: str, operands: list[Any]) -> list[Any]:
        # torch would promote integers to its default float32, and refuses to subtract a flag.
        if name in ("divide", "float_power") or any(is_inexact(x) or isinstance(x, float) for x in operands):
            return [self._inexact(x) if isinstance(x, Tensor) else x + 0 for x in operands]
        if name == "subtract":
            return [x.long() if isinstance(x, Tensor) else x + 0 for x in operands]
        return operands

    def _inexact(self, tensor: Tensor) -> Tensor:
        return tensor if is_inexact(tensor) else tensor.to(self.dtype)

    def _at(self, ufunc: np.ufunc, target: Any, key: Any, values: Any) -> None:
        name, target = ufunc.__name__, writable(target, self)
        if self.defers and self.mask is None and target.is_plain and not holds_traced(key):
            with suppress(NotImplementedError):
                return self._deferral.at(ufunc, target, key, values)
        current, places = target.tensor, target.places(target.selector(key)[0])
        values = self.tensor(values)
        if torch.promote_types(values.dtype, current.dtype) != current.dtype:
            raise TraceError(f"{name}.at rounds after each entry into this type, which is not supported")
        values = values.to(current.dtype).broadcast_to(places.shape).flatten()
        # Inductor would add in place even to a broadcast tensor, whose entries share one address.
        flat = current.contiguous().flatten()
        if name in ("add", "subtract"):
            flat = flat.index_add(0, places.flatten(), values if name == "add" else -values)
        elif name in _SCATTERS:
            flat = flat.scatter_reduce(0, places.flatten(), values, _SCATTERS[name])
        else:
            raise TraceError(f"{name}.at is not supported")
        target.assign(flat.reshape(current.shape))

    def _reduce(self, ufunc: np.ufunc, array: Any, axis: Any = 0, **options: Any) -> Any:
        if ufunc in _REDUCTIONS["reduce"]:
            return self.call(_REDUCTIONS["reduce"][ufunc], (array, axis), options)
        return np.take(self._accumulate(ufunc, array, axis, **options), -1, axis)

    def _accumulate(self, ufunc: np.ufunc, array: Any, axis: int = 0) -> Any:
        if ufunc in _REDUCTIONS["accumulate"]:
            return self.call(_REDUCTIONS["accumulate"][ufunc], (array, axis), {})
        first, *rest = self.wrap(self.tensor(array).unbind(axis))
        totals = reduce(lambda done, row: [*done, ufunc(done[-1], row)], rest, [first])
        return self.call(np.stack, (totals, axis), {})

    def _reduceat(self, ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0) -> Any:
        tensor, starts = self.tensor(array), np.asarray(indices).tolist()
        ends = [*starts[1:], tensor.shape[axis]]
        parts = [tensor.narrow(axis, a, max(b - a, 1)) for a, b in zip(starts, ends, strict=True)]
        return self.call(np.stack, ([self._reduce(ufunc, self.wrap(part), axis) for part in parts], axis), {})

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (form := selections.form_of(function, args)) and _accepts(form, (self, *args), kwargs):
            with suppress(NotImplementedError):
                return form(self, *args, **kwargs)
        if function is np.array or function in _CONVERSIONS:
            defaults: dict[str, Any] = {} if function is np.array else {"copy": None}
            return self._convert(*args, **defaults | kwargs)
        if function in _FILLS or function in (np.full, np.full_like):
            return self._create(function, *args, **kwargs)
        options = self._without_harmless(kwargs) if kwargs else {}
        out = options.pop("out", None)
        return self._store(self._compute(function, args, options), out)

    def _compute(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """By the first way that takes these arguments."""
        if function is np.any and (known := self._known_any(*args, **kwargs)) is not None:
            return known
        if self.defers:
            with suppress(NotImplementedError):
                return self._deferral.function(function, args, kwargs)
        if function in tables.VIEWS and _accepts(tables.VIEWS[function], args, kwargs):
            return self._view(function, *args, **kwargs)
        if function in tables.COMPOSITES and _accepts(tables.COMPOSITES[function], (self, *args), kwargs):
            with suppress(NotImplementedError):
                return tables.COMPOSITES[function](self, *args, **kwargs)
        if function in tables.FUNCTIONS and _accepts(tables.FUNCTIONS[function], args, kwargs):
            with suppress(NotImplementedError):
                return self.batched(
                    partial(self._from_table, tables.FUNCTIONS[function]), function, args, kwargs
                )
        if function in tables.REARRANGEMENTS:
            with self.trial():
                return fallbacks.rearrange(self, function, tables.REARRANGEMENTS[function], args, kwargs)
        if function in tables.LINEAR:
            with self.trial():
                return fallbacks.apply_linear(self, function, args, kwargs)
        if function not in tables.INDICES and (followed := self.follow(function)) is not None:
            with self.trial():
                result = followed(*args, **kwargs)
                if self.failure is None:
                    return result
                raise self.failure
        return fallbacks.call_on_values(self, function, args, kwargs)

    def batched(self, run: Any, real: Any, args: Any, kwargs: Any, entrywise: bool = False) -> Any:
        """`run(*args, **kwargs)`, which in a loop is deferred as `BatchedCalls.call` says."""
        if self.defers and (self.mask is None or not wants_guards()):
            with suppress(NotImplementedError):
                return self._batched_calls.call(run, real, args, kwargs, entrywise)
        return run(*args, **kwargs)

    def _known_any(self, a: Any, axis: Any = None, *others: Any, **options: Any) -> Any:
        """ASE often asks which vectors a cell has, and that is known without its values."""
        if self.cell is None or others or options or axis not in (None, 1, -1):
            return None
        if not isinstance(a, TracedArray) or isinstance(a, Selection) or a.shape != (3, 3):
            return None
        if a.tensor is not self.cell[0]:
            return None
        return self.cell[1].any() if axis is None else as_constant(self.cell[1])

    def _without_harmless(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Less the options that change nothing here."""
        return {
            name: value
            for name, value in kwargs.items()
            if not (
                value is np._NoValue  # type: ignore[attr-defined]
                or name in ("casting", "subok", "check_finite", "overwrite_a", "overwrite_b")
                or (name == "dtype" and (value is None or np.dtype(value) == np.float64))
                or (name == "where" and value is True)
                or (name == "order" and isinstance(value, str) and value == "C")
            )
        }

    def _view(self, function: Any, a: Any, *args: Any, **kwargs: Any) -> TracedArray:
        base = a if isinstance(a, TracedArray) else TracedArray(self, self.tensor(a))
        args, kwargs = _plain_sizes((args, kwargs))
        view = base.view_through(
            lambda tensor: tables.VIEWS[function](tensor, *args, **kwargs),
            lambda ids: function(ids, *args, **kwargs),
        )
        # NumPy copies where it has to merge axes that are not next to each other in memory.
        merges = function is np.ravel or (function is np.reshape and view.ndim < base.ndim)
        return view.copy() if merges and not base.as_laid_out().is_contiguous() else view

    def _from_table(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = _signature(operation).bind(*args, **kwargs)
        # `where` merges the sides, for code outside the mask.
        operand = self.tensor if operation is tables.FUNCTIONS[np.where] else self._gated
        for name, value in bound.arguments.items():
            if name in tables.SEQUENCES:
                bound.arguments[name] = [operand(item) for item in value]
            elif value is not None and (name in tables.OPERANDS or holds_traced(value)):
                bound.arguments[name] = operand(value)
            else:
                bound.arguments[name] = _plain_sizes(value)
        return self.wrap(operation(*bound.args, **bound.kwargs))

    def _convert(
        self, object: Any, dtype: Any = None, order: Any = None, *, copy: Any = True, ndmin: int = 0, **_: Any
    ) -> Any:
        value = self.array_inside(object)
        if isinstance(value, Selection) and value.ndim >= ndmin:
            rows = self._convert(value.rows, dtype, copy=copy)
            return value if rows is value.rows else Selection.of(self, rows, value.mask)
        if self.defers and not ndmin and holds_traced(value):
            kind = (
                None
                if dtype is None
                else next(k for k, each in self.dtypes.items() if each == self.torch_dtype(dtype))
            )
            if not copy and isinstance(value, TracedArray) and kind in (None, value.dtype.kind):
                return value
            with suppress(NotImplementedError):
                return self._deferral.converted(value, kind)
        tensor = self.tensor(value)
        wanted = tensor.dtype if dtype is None else self.torch_dtype(dtype)
        if not copy and isinstance(value, TracedArray) and wanted == tensor.dtype and tensor.ndim >= ndmin:
            return value
        tensor = tensor if wanted == tensor.dtype else tensor.to(wanted)
        return self.wrap(tensor[(None,) * (ndmin - tensor.ndim)] if ndmin > tensor.ndim else tensor)

    def _create(self, function: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        fill, dtype, shape = _fill_arguments(
            *([_FILLS[function]] if function in _FILLS else []), *args, **kwargs
        )
        if function in _LIKE:
            is_traced = isinstance(first, TracedArray)
            template = first if is_traced else TracedArray(self, self.tensor(first))
            shape = template.shape if shape is None else shape
            dtype = template.dtype if dtype is None else dtype
        else:
            shape = first
        sizes = _plain_sizes(tuple(shape) if isinstance(shape, tuple | list | np.ndarray) else (shape,))
        if not holds_traced(fill) and not any(isinstance(size, torch.SymInt) for size in sizes):
            return np.full(sizes, fill, dtype).view(Constant)
        values = self.tensor(fill)
        return self.wrap(
            (values if dtype is None else values.to(self.torch_dtype(dtype))).broadcast_to(sizes)
        )


def _fill_arguments(fill_value: Any, dtype: Any = None, order: Any = None, *, shape: Any = None) -> Any:
    return fill_value, dtype, shape


def _accepts(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return _takes(operation, len(args), tuple(kwargs))


@cache
def _takes(operation: Any, count: int, names: tuple[str, ...]) -> bool:
    try:
        _signature(operation).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _plain_sizes(value: Any) -> Any:
    """NumPy's numbers as Python's, which are all that torch takes for sizes and axes."""
    if isinstance(value, torch.Size):
        return value
    return fallbacks.mapped(lambda item: item.item() if isinstance(item, np.generic) else item, value)
