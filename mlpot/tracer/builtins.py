"""Stand-ins for the builtins and number types that would drop a gradient or fix a size."""

import logging
import sys
import warnings
from collections.abc import Callable
from functools import cache
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from mlpot.tracer.array import TracedArray, holds_traced, refuse_escape
from mlpot.tracer.constants import Constant
from mlpot.tracer.context import Context
from mlpot.tracer.control.picked import Picked
from mlpot.tracer.library_objects import LibraryObject
from mlpot.tracer.records import Records

NUMBER_TYPES = (float, complex, np.float64, np.float32, np.longdouble, np.complex128, np.int32, np.int64)
_LOG_LEVELS = ("debug", "info", "warning", "error", "log")


class NumberType:
    """`float` and its relatives. NumPy takes one as a dtype, through the attribute of that name."""

    def __init__(self, original: type, tracer: Context) -> None:
        self.stands_for, self._tracer, self.dtype = original, tracer, _dtype(original)

    def __call__(self, *parts: Any) -> Any:
        from_text = self._tracer.wrote_text and parts and isinstance(parts[0], str | bytes)
        if from_text and np.isfinite(self.stands_for(*parts)):
            self._tracer.attempt(refuse_escape)
        if not holds_traced(parts):
            return self.stands_for(*parts)
        value = parts[0] if len(parts) == 1 else parts[0] + 1j * parts[1]
        converted = self._tracer.attempt(self._tracer.call, np.array, (value, self.stands_for), {})
        return converted.item() if self.stands_for in (float, complex) else converted

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stands_for, name)

    def __eq__(self, other: object) -> bool:
        return original(other) is self.stands_for

    def __hash__(self) -> int:
        return hash(self.stands_for)

    def __or__(self, other: Any) -> Any:
        return self.stands_for | original(other)

    def __ror__(self, other: Any) -> Any:
        return original(other) | self.stands_for


_dtype = cache(np.dtype)


def original(value: Any) -> Any:
    """What a stand-in for a type or a library's object stands for."""
    return value.stands_for if isinstance(value, NumberType | LibraryObject) else value


def is_instance(value: Any, kinds: Any) -> bool:
    if isinstance(kinds, tuple):
        return any(is_instance(value, kind) for kind in kinds)
    if isinstance(value, Picked):
        value = []
    if isinstance(value, TracedArray):
        # Without its value, what `int` or `bool` gave is traced too.
        if not value.ndim and value.dtype.kind in "bi" and is_instance(value.dtype.type().item(), kinds):
            return True
        value = np.empty(0) if value.ndim else value.dtype.type()
    if isinstance(value, Records):
        value = np.empty(value.shape, value.dtype)[()]
    return isinstance(original(value), original(kinds))


def type_of(rebind: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
    """`type(value)` as the real run finds it, in the form that the code has for that name."""
    if len(args) != 1:
        return type(*args, **kwargs)
    value, kind = args[0], type(args[0])
    if kind is Picked:
        return list
    if kind is Constant or isinstance(value, TracedArray):
        kind = np.ndarray if kind is Constant or value.ndim else value.dtype.type
    return rebind(kind) if kind in NUMBER_TYPES else kind


def has_attribute(value: Any, name: str) -> bool:
    """Code asks for a length to tell a number from an array."""
    is_number = isinstance(value, TracedArray) and not value.ndim
    return hasattr(value.dtype.type() if is_number else value, name)


def shows_text(function: Any) -> bool:
    if function is print or function is warnings.warn:
        return True
    if type(function) is BuiltinMethodType:
        return function.__self__ is sys.stdout or function.__self__ is sys.stderr
    return (
        type(function) in (FunctionType, MethodType)
        and function.__module__ == logging.__name__
        and function.__name__ in _LOG_LEVELS
    )


def is_subclass(kind: Any, kinds: Any) -> bool:
    return issubclass(
        original(kind), tuple(map(original, kinds)) if type(kinds) is tuple else original(kinds)
    )


def length(value: Any) -> int:
    """`len` would turn a symbolic size into a constant."""
    return value.shape[0] if isinstance(value, TracedArray) and value.ndim else len(original(value))
