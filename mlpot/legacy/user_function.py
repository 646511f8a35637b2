"""A user's function, called in real NumPy or traced, with errors that name its source line."""

import copy
import inspect
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from mlpot.errors import WrapError
from mlpot.legacy.array import TracedArray, holds_traced
from mlpot.legacy.dispatch import NumpyTracer
from mlpot.legacy.namespace import Rebinder
from mlpot.references import CodeReference, find_code, reference_to

_NOT_THE_USERS = tuple(
    Path(file).parent for file in (np.__file__, scipy.__file__, torch.__file__, Path(__file__).parent)
)


class UserFunction:
    """Takes a callable, a "file.py:name", or a reference from a model file."""

    def __init__(self, source: Callable[..., Any] | str | CodeReference) -> None:
        function: Any
        self.reference: CodeReference | None
        if isinstance(source, CodeReference):
            function, self.reference = source.resolve(), source
        elif isinstance(source, str):
            function, self.reference = find_code(source)
        else:
            function, self.reference = source, reference_to(source)
        if not callable(function) or isinstance(function, type):
            raise WrapError(f"only a Python function or method can be wrapped yet, not {function!r}")
        self.name = getattr(function, "__name__", None) or getattr(
            getattr(function, "func", None), "__name__", type(function).__name__
        )
        self.function = function.__call__ if inspect.isfunction(type(function).__call__) else function
        try:
            self.signature = inspect.signature(self.function)
        except (TypeError, ValueError) as error:
            raise WrapError(
                f"cannot wrap {self.name}: only functions written in Python can be wrapped yet"
            ) from error

    def __deepcopy__(self, memo: dict[int, Any]) -> "UserFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # By reference where there is one, since pickle cannot find a file that was loaded by its path.
        return UserFunction, (self.reference or self.function,)

    @property
    def owner(self) -> Any:
        """The object that a method belongs to, or None."""
        return self.function.__self__ if isinstance(self.function, MethodType) else None

    def is_attribute(self, name: str) -> bool:
        return name not in self.signature.parameters and self.owner is not None and hasattr(self.owner, name)

    def run(self, first: np.ndarray, arguments: Mapping[str, Any]) -> Any:
        """Call it in real NumPy, on copies of the arrays."""
        try:
            with np.errstate(all="ignore"):
                return self._call(
                    lambda value: value, first.copy(), {k: copy.copy(v) for k, v in arguments.items()}
                )
        except Exception as error:
            raise WrapError(
                f"{self.name} itself fails in plain NumPy, given an array of shape {first.shape}"
                f"{_place(error)}: {type(error).__name__}: {error}"
            ) from error

    def trace(self, first: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        """Call it with each tensor as a traced array, so that the result can be differentiated."""
        tracer = NumpyTracer(first.dtype, first.device)
        rebind = Rebinder(tracer)
        values = {
            k: tracer.wrap(v) if isinstance(v, Tensor) else rebind(copy.copy(v)) for k, v in arguments.items()
        }
        try:
            with np.errstate(all="ignore"):
                result = self._call(rebind, tracer.wrap(first), values)
            if tracer.failure is not None:
                raise tracer.failure
            return tracer.tensor(result if holds_traced(result) else np.asarray(result, float)).to(
                first.dtype
            )
        except Exception as error:
            cause = tracer.failure or error
            if isinstance(cause, AttributeError) and isinstance(cause.obj, TracedArray):
                cause = WrapError(f"the array attribute .{cause.name} is not supported yet")
            place = _place(error) or _place(cause)
            cause.add_note(place.strip())
            reason = (
                str(cause).partition("\n")[0]
                if isinstance(cause, WrapError)
                else f"{type(cause).__name__}: {cause}"
            )
            raise WrapError(f"cannot wrap {self.name}{place}: {reason}") from cause

    def _call(self, rebind: Callable[[Any], Any], first: Any, arguments: Mapping[str, Any]) -> Any:
        function = self.function
        if self.owner is not None and not isinstance(self.owner, type):
            # On a copy, so that parameters and traced results never stay on the user's object.
            owner = copy.copy(self.owner)
            for name, value in getattr(owner, "__dict__", {}).items():
                vars(owner)[name] = rebind(value)
            for name in filter(self.is_attribute, arguments):
                object.__setattr__(owner, name, arguments[name])
            function = MethodType(function.__func__, owner)
        return rebind(function)(first, **{k: v for k, v in arguments.items() if not self.is_attribute(k)})


def _place(error: BaseException) -> str:
    """The deepest line of the user's own code in a traceback."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(folder) for folder in _NOT_THE_USERS):
            return f" at {frame.filename}:{frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")
    return ""
