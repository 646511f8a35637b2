"""Running a user's function with `np`, `math` and `float` rebound, in a private copy of its namespace.

NumPy's protocols reach only calls that have a traced array as an argument. `np.zeros(n)`, `np.asarray(x)`,
`math.exp(r)` and `float(e)` need the names themselves replaced. No module is changed.
"""

import builtins
import math
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import scipy.special

from mlpot.legacy.array import TracedArray, holds_traced
from mlpot.legacy.dispatch import CREATIONS, NumpyTracer

_LIBRARIES = ("numpy", "scipy")
_UFUNC_OF_MATH = {
    "acos": "arccos",
    "asin": "arcsin",
    "atan": "arctan",
    "atan2": "arctan2",
    "pow": "float_power",
}


class _Table(np.ndarray):
    """A constant array that can be indexed by a traced one, as in `sigma[numbers_i, numbers_j]`."""

    def __getitem__(self, key: Any) -> Any:
        traced = [
            part for part in (key if isinstance(key, tuple) else (key,)) if isinstance(part, TracedArray)
        ]
        if not traced or self.dtype.kind not in "biufc":
            return super().__getitem__(key)
        tracer = traced[0].tracer
        return tracer.wrap(tracer.tensor(self))[key]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # A subclass would otherwise get mutable 0-d arrays where NumPy gives numbers.
        return array[()] if return_scalar else array.view(_Table)


class _FloatType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, float) or (isinstance(instance, TracedArray) and instance.ndim == 0)

    def __call__(cls, value: Any = 0.0) -> Any:
        return value.item().astype(float) if isinstance(value, TracedArray) else float(value)


class _Float(float, metaclass=_FloatType):
    dtype = np.dtype(float)


class _Module:
    def __init__(self, module: ModuleType, rebind: Callable[[Any], Any]) -> None:
        self.__module, self.__rebind = module, rebind

    def __getattr__(self, name: str) -> Any:
        return self.__rebind(getattr(self.__module, name))


class Rebinder:
    """Maps each object that a function can name to its stand-in, for one call."""

    def __init__(self, tracer: NumpyTracer) -> None:
        self._tracer = tracer
        self._functions: dict[FunctionType, FunctionType] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return value.view(_Table)
        if isinstance(value, ModuleType):
            return (
                _Module(value, self)
                if value is math or _package(value.__name__) not in sys.stdlib_module_names
                else value
            )
        if isinstance(value, partial):
            return partial(
                self(value.func), *map(self, value.args), **{k: self(v) for k, v in value.keywords.items()}
            )
        if isinstance(value, MethodType):
            return MethodType(self(value.__func__), value.__self__)
        if isinstance(value, type | np.ufunc) or not callable(value):
            return value
        package = _package(getattr(value, "__module__", None))
        if isinstance(value, BuiltinFunctionType) and package == "math":
            return partial(_call_math, value)
        if package in _LIBRARIES and hasattr(value, "__name__"):
            return partial(self._call_library, value)
        if isinstance(value, FunctionType) and package not in sys.stdlib_module_names:
            return self._functions.get(value) or self._copy(value)
        return value

    def _call_library(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function in CREATIONS or holds_traced([args, list(kwargs.values())]):
            result = self._tracer.attempt(self._tracer.call, function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        return result.view(_Table) if type(result) is np.ndarray else result

    def _copy(self, function: FunctionType) -> FunctionType:
        namespace = dict(function.__globals__)
        namespace["__builtins__"] = vars(builtins) | {
            "float": _Float,
            "len": _length,
            "__import__": self._import,
        }
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy = FunctionType(function.__code__, namespace, function.__name__, None, cells)
        # Entered before its names are followed, since a function may name itself.
        self._functions[function] = copy
        vars(copy).update(vars(function))
        for name in _names(function.__code__) & namespace.keys():
            namespace[name] = self(namespace[name])
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self(original.cell_contents)
        copy.__defaults__ = tuple(map(self, function.__defaults__ or ()))
        copy.__kwdefaults__ = {name: self(value) for name, value in (function.__kwdefaults__ or {}).items()}
        return copy

    def _import(self, name: str, *args: Any, **kwargs: Any) -> Any:
        module = __import__(name, *args, **kwargs)
        # NumPy's own C code imports through the calling frame, with a list where a statement has a tuple.
        from_statement = len(args) < 3 or not isinstance(args[2], list)
        return self(module) if from_statement else module


def _length(value: Any) -> int:
    """`len` would turn a symbolic size into a constant."""
    return value.shape[0] if isinstance(value, TracedArray) and value.ndim else len(value)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _call_math(function: BuiltinFunctionType, *args: Any, **kwargs: Any) -> Any:
    name = _UFUNC_OF_MATH.get(function.__name__, function.__name__)
    ufunc = getattr(np, name, None) or getattr(scipy.special, name, None)
    # math.remainder rounds to the nearest multiple, where NumPy's floors.
    same_meaning = isinstance(ufunc, np.ufunc) and ufunc.nin == len(args) and name != "remainder"
    return ufunc(*args) if ufunc and same_meaning and holds_traced(args) else function(*args, **kwargs)


@cache
def _names(code: CodeType) -> frozenset[str]:
    def walk(inner: CodeType) -> Iterator[str]:
        yield from inner.co_names
        for constant in inner.co_consts:
            if isinstance(constant, CodeType):
                yield from walk(constant)

    return frozenset(walk(code))
