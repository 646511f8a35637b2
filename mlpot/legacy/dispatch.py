"""Sending each NumPy call on traced arrays to its torch form."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.errors import WrapError
from mlpot.legacy.array import TracedArray, Tracer, holds_traced
from mlpot.legacy.elementwise import ARITHMETIC, EXACT, INEXACT
from mlpot.legacy.functions import FUNCTIONS, OPERANDS, SEQUENCES, VIEWS, common

_signature = cache(inspect.signature)
_FILLS = {np.zeros: 0.0, np.ones: 1.0, np.empty: 0.0}
_FILLS_LIKE = {np.zeros_like: 0, np.ones_like: 1, np.empty_like: 0}
_CONVERSIONS = (np.asarray, np.asanyarray, np.ascontiguousarray)
# What these make may be written to later, so it is traced even when no argument is.
CREATIONS = (*_FILLS, *_FILLS_LIKE, np.full, np.full_like)


class NumpyTracer(Tracer):
    """Runs one call of a user's function in torch."""

    def call_ufunc(
        self, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        name = ufunc.__name__
        if (name, method) in (("add", "at"), ("subtract", "at")):
            target, key, values = inputs
            added = self.tensor(values) if name == "add" else -self.tensor(values)
            return _writable(target).put(target.selector(key)[0], added, accumulate=True)
        if method not in ("__call__", "outer") or set(kwargs) - {"out"}:
            detail = f".{method}" if method != "__call__" else f" with {', '.join(set(kwargs) - {'out'})}="
            raise WrapError(f"numpy.{name}{detail} is not supported yet")
        if method == "outer":
            left, right = map(self.tensor, inputs)
            inputs = self.wrap((left.reshape(*left.shape, *[1] * right.ndim), right))
        result = self._elementwise(name, inputs)
        # `total += x` on a single number rebinds the name, and must not reach other names for that number.
        if "out" not in kwargs or np.ndim(kwargs["out"][0]) == 0:
            return self.wrap(result)
        _writable(kwargs["out"][0]).assign(result)
        return kwargs["out"][0]

    def _elementwise(self, name: str, inputs: tuple[Any, ...]) -> Tensor:
        if name in ARITHMETIC:
            operands = [x.item() if isinstance(x, np.generic) else x for x in inputs]
            operands = [x if isinstance(x, int | float | torch.SymInt) else self.tensor(x) for x in operands]
            # torch would promote integers to its default float32, and refuses to subtract a flag.
            if name in ("divide", "float_power") or any(_is_float(x) for x in operands):
                operands = [self._inexact(x) if isinstance(x, Tensor) else x for x in operands]
            elif name == "subtract":
                operands = [x.long() if isinstance(x, Tensor) else x for x in operands]
            return ARITHMETIC[name](*operands)
        tensors = [self.tensor(value) for value in inputs]
        if name == "matmul":
            return torch.matmul(*common(*tensors))
        if name in EXACT:
            return EXACT[name](*tensors)
        if name in INEXACT:
            return INEXACT[name](*map(self._inexact, tensors))
        raise WrapError(f"the ufunc {name} is not supported yet")

    def _inexact(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.to(self.dtype)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in VIEWS:
            base = args[0] if isinstance(args[0], TracedArray) else self.wrap(self.tensor(args[0]))
            return base.view_through(lambda tensor: VIEWS[function](tensor, *args[1:], **kwargs))
        if function in FUNCTIONS:
            return self.wrap(self._from_table(function, args, kwargs))
        if function in CREATIONS:
            return self._create(function, *args, **kwargs)
        if function is np.array or function in _CONVERSIONS:
            return self._convert(function, *args, **kwargs)
        if function is np.fill_diagonal:
            return _writable(args[0]).put(torch.diagonal, self.tensor(*args[1:], **kwargs))
        raise WrapError(f"{function.__module__}.{function.__name__} is not supported yet")

    def _from_table(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operation = FUNCTIONS[function]
        try:
            bound = _signature(operation).bind(*args, **kwargs)
        except TypeError as error:
            raise WrapError(f"this form of {function.__name__} is not supported yet ({error})") from error
        if function is np.bincount and not holds_traced(bound.arguments["x"]):
            bound.arguments["length"] = len(
                np.bincount(bound.arguments["x"], minlength=bound.arguments.get("minlength", 0))
            )
        for name, value in bound.arguments.items():
            if name in SEQUENCES or name == "operands":
                bound.arguments[name] = [self.tensor(item) for item in value]
            elif value is not None and (name in OPERANDS or isinstance(value, TracedArray)):
                bound.arguments[name] = self.tensor(value)
        return operation(*bound.args, **bound.kwargs)

    def _convert(self, function: Any, value: Any, dtype: Any = None, *, copy: bool = True) -> TracedArray:
        tensor = self.tensor(value)
        wanted = tensor.dtype if dtype is None else self.torch_dtype(dtype)
        aliases = function is not np.array or not copy
        return (
            value
            if aliases and isinstance(value, TracedArray) and wanted == tensor.dtype
            else self.wrap(tensor.to(wanted))
        )

    def _create(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bind = _full_arguments if function in (np.full, np.full_like) else _empty_arguments
        first, fill, dtype = bind(*args, **kwargs)
        fill = self.tensor((_FILLS | _FILLS_LIKE).get(function, fill))
        like = function in _FILLS_LIKE or function is np.full_like
        template = self.tensor(first) if like else fill
        shape = template.shape if like else tuple(first) if isinstance(first, tuple | list) else (first,)
        inexact = np.dtype(dtype).kind in "fc" if dtype is not None else _is_float(template)
        if (
            not inexact
            and not holds_traced(args)
            and not any(isinstance(size, torch.SymInt) for size in shape)
        ):
            # Index arrays and masks stay real, so that they can steer Python code and still compile.
            return function(*args, **kwargs)
        wanted = template.dtype if dtype is None else self.torch_dtype(dtype)
        return self.wrap(
            fill.to(wanted).broadcast_to([s if isinstance(s, torch.SymInt) else int(s) for s in shape])
        )


def _empty_arguments(shape: Any, dtype: Any = None) -> tuple[Any, Any, Any]:
    return shape, None, dtype


def _full_arguments(shape: Any, fill_value: Any, dtype: Any = None) -> tuple[Any, Any, Any]:
    return shape, fill_value, dtype


def _is_float(value: Any) -> bool:
    return isinstance(value, float) or (
        isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    )


def _writable(target: Any) -> TracedArray:
    if not isinstance(target, TracedArray):
        raise WrapError(
            "a value that depends on the positions is written into a plain array, where its gradient would "
            "be lost. Make that array with np.zeros inside the function"
        )
    return target
