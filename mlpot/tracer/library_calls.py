"""Calls from the user's code to code that is not followed as it stands: libraries and compiled code."""

from collections.abc import Callable, Iterator, ValuesView
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from mlpot.tracer import tables
from mlpot.tracer.array import TracedArray, holds_traced, refuse_escape
from mlpot.tracer.builtins import original
from mlpot.tracer.constants import Constant, as_constant
from mlpot.tracer.dispatch import Tracer
from mlpot.tracer.fallbacks import call_on_values, mapped
from mlpot.tracer.library_objects import (
    CONSTRUCTORS,
    CURVES,
    LibraryObject,
    from_python_function,
    method_form,
    needs_stand_in,
)
from mlpot.tracer.masked import MASKED_ARRAYS, Masked
from mlpot.tracer.matrices import DENSE_MATRICES, SPARSE_MATRICES, Matrix, SparseArray
from mlpot.tracer.records import Records, has_float_fields, makes_records, on_records
from mlpot.tracer.rotations import ROTATIONS
from mlpot.tracer.selection import Selection, on_all_rows
from mlpot.tracer.solvers import SOLVERS

_READING_TEXT = (np.loadtxt, np.genfromtxt, np.fromstring, np.fromfile)
# A solver's traced values are inside the function that it is given.
_EVEN_WITHOUT_TRACED_ARGUMENTS = SOLVERS | DENSE_MATRICES | {np.frompyfunc: from_python_function}
_OWN_FORMS = CONSTRUCTORS | ROTATIONS | SPARSE_MATRICES | MASKED_ARRAYS | _EVEN_WITHOUT_TRACED_ARGUMENTS


class Callee:
    """Stands for a ufunc or for compiled code, with its methods."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self.stands_for, self._call = original, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.stands_for, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.stands_for, name)
        return partial(self._call, value) if callable(value) else value


class LibraryCalls:
    def __init__(self, tracer: Tracer, rebind: Callable[[Any], Any]) -> None:
        self._tracer, self._rebind = tracer, rebind

    def stand_in(self, value: Any) -> LibraryObject:
        return LibraryObject(value, self.library, self._rebind)

    def library(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function in tables.COMPOSITES and args and isinstance(args[0], Iterator | ValuesView):
            args = list(args[0]), *args[1:]
        if function not in SOLVERS:
            args, kwargs = tuple(map(self._argument, args)), {k: self._argument(v) for k, v in kwargs.items()}
        if makes_records(function, args, kwargs):
            return self._tracer.attempt(on_records, self._tracer, function, args, kwargs)
        if _is_traced([args, list(kwargs.values())]) or function in _EVEN_WITHOUT_TRACED_ARGUMENTS:
            result = self._tracer.attempt(self._traced, function, args, kwargs)
        elif self._tracer.wrote_text and function in _READING_TEXT:
            return self._tracer.attempt(refuse_escape)
        else:
            result = function(*args, **kwargs)
        return self._result(result, args)

    def extreme(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`min` and `max` as ufuncs, where the builtins would branch on each comparison."""
        args = (list(args[0]),) if len(args) == 1 else args
        values = args[0] if len(args) == 1 else args
        numbers = all(isinstance(x, int | float | np.number | TracedArray) and not np.ndim(x) for x in values)
        if kwargs or not numbers or not holds_traced(values):
            return function(*args, **kwargs)
        return self._tracer.attempt(self._tracer.call, function, args, {})

    def compiled(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = mapped(self._tracer.array_inside, (args, kwargs))
        args, kwargs = mapped(lambda x: x.frozen() if isinstance(x, Records) else x, (args, kwargs))
        if not holds_traced([args, list(kwargs.values())]):
            plain = mapped(lambda x: np.asarray(x) if type(x) is Constant else original(x), (args, kwargs))
            return self._result(function(*plain[0], **plain[1]), args)
        result = self._tracer.attempt(call_on_values, self._tracer, function, args, kwargs)
        # A status code: the real results are fetched later, by a call that looks constant.
        return self._tracer.attempt(refuse_escape) if isinstance(result, int | np.integer) else result

    def _argument(self, value: Any) -> Any:
        if type(value) is TracedArray:
            return value
        if isinstance(value, Callee) and isinstance(value.stands_for, np.ufunc):
            return value.stands_for
        return self._tracer.array_inside(original(value))

    def _traced(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer, owner = self._tracer, getattr(function, "__self__", None)
        if (operation := _OWN_FORMS.get(function) or method_form(function)) is not None:
            with suppress(NotImplementedError):
                if isinstance(owner, CURVES) and args and isinstance(args[0], Selection):
                    return on_all_rows(lambda x: self._traced(function, (x, *args[1:]), kwargs), args[:1])
                if isinstance(owner, CURVES):
                    return tracer.batched(partial(operation, tracer), function, args, kwargs, entrywise=True)
                return operation(tracer, *args, **kwargs)
        special = next((x for x in args if isinstance(x, Matrix | SparseArray | Masked)), None)
        if isinstance(function, np.ufunc):
            return (
                function(*args, **kwargs)
                if special is not None
                else tracer.call_ufunc(function, "__call__", args, kwargs)
            )
        if isinstance(owner, np.ufunc):
            return tracer.call_ufunc(owner, function.__name__, args, kwargs)
        if isinstance(special, Masked):
            return function(*args, **kwargs)
        if special is not None:
            return special.__array_function__(function, (), args, kwargs)
        return tracer.call(function, args, kwargs)

    def _result(self, value: Any, sources: tuple[Any, ...]) -> Any:
        if type(value) in (np.ndarray, np.recarray, Constant) and has_float_fields(value.dtype):
            return Records.of(self._tracer, value)
        if type(value) is np.ndarray:
            return as_constant(value, sources)
        if type(value) is tuple:
            return tuple(self._result(item, sources) for item in value)
        return self.stand_in(value) if needs_stand_in(type(value)) else value


def is_followed_class(kind: type) -> bool:
    return kind in _OWN_FORMS or kind is np.recarray or needs_stand_in(kind)


def _is_traced(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_traced, value))
    return isinstance(value, TracedArray | Masked | torch.SymInt)
