"""A user's function, called in real NumPy or traced, with errors that name its source line."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from inspect import Parameter
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlpot.core.references import CodeReference, find_code, reference_to
from mlpot.errors import WrapError
from mlpot.tracer.branches import Paths, on_rows
from mlpot.tracer.call import tracing
from mlpot.tracer.constants import as_constant
from mlpot.tracer.dispatch import Tracer
from mlpot.tracer.namespace import Rebinder
from mlpot.tracer.source_lines import place_of
from mlpot.tracer.watch import Reads, Watch
from mlpot.wrapping.ase_calculators import CalculatorFunction, is_calculator

FunctionSource = Callable[..., Any] | str | CodeReference | Any
_ONE_ARGUMENT = inspect.Signature([Parameter("x", Parameter.POSITIONAL_ONLY)])


class Deferred:
    """An argument that is not a tensor but holds some."""

    def real(self) -> Any:
        raise NotImplementedError

    def traced(self, tracer: Tracer, rebind: Rebinder) -> Any:
        raise NotImplementedError


class Rows(NamedTuple):
    """The arguments of many calls."""

    columns: list[Tensor]
    of: Callable[..., Mapping[str, Any]]  # from one row of each column
    paths: Paths | None  # as `on_rows` takes them


def code_and_reference(source: FunctionSource) -> tuple[Any, CodeReference | None]:
    """The reference is None if no other process could import the code."""
    if isinstance(source, CodeReference):
        return source.resolve(), source
    return find_code(source) if isinstance(source, str) else (source, reference_to(source))


class UserFunction:
    """Takes a callable, an ASE calculator, a "file.py:name", or a reference from a model file."""

    def __init__(self, source: FunctionSource) -> None:
        function, self.reference = code_and_reference(source)
        self._source, self.calls = function, 0
        if is_calculator(function):
            function = CalculatorFunction(function)
        if not callable(function) or isinstance(function, type):
            raise WrapError(
                f"only a function, a method or an ASE calculator can be wrapped, not {function!r}"
            )
        self.name = getattr(function, "__name__", None) or getattr(
            getattr(function, "func", None), "__name__", type(function).__name__
        )
        # What a `partial` has filled in already.
        self.preset = tuple(function.keywords) if isinstance(function, partial) else ()
        self.calculator = function if isinstance(function, CalculatorFunction) else None
        is_object = inspect.isfunction(type(function).__call__) and not isinstance(function, np.vectorize)
        self.function = function.__call__ if is_object else function
        try:
            self.signature = inspect.signature(getattr(function, "pyfunc", self.function))
        except (TypeError, ValueError):
            self.signature = _ONE_ARGUMENT
        if all(
            each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            for each in self.signature.parameters.values()
        ):
            self.signature = _with_first_argument(self.signature)

    def __deepcopy__(self, memo: dict[int, Any]) -> "UserFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # By reference where there is one, since pickle cannot find a file that was loaded by its path.
        return UserFunction, (self.reference or self._source,)

    @property
    def owner(self) -> Any:
        """The object that a method belongs to, or None."""
        return (
            self.function.__self__ if isinstance(self.function, MethodType) and not self.calculator else None
        )

    def is_attribute(self, name: str) -> bool:
        return name not in self.signature.parameters and self.owner is not None and hasattr(self.owner, name)

    def watch_on_settings(self) -> Watch:
        """For an ASE calculator, while it is not traced."""
        watch, reads, calculator = Watch(), Reads(), self.calculator
        assert calculator is not None
        reads.add(calculator, "", lambda places: places.value(calculator.options, "its settings"))
        watch.include(reads)
        return watch

    def run(self, arguments: Mapping[str, Any], invalid: str = "ignore") -> Any:
        """Call it in real NumPy, on copies of the arrays. `invalid` is as for `np.errstate`."""
        values = {name: _private(value) for name, value in arguments.items()}
        function = self.function
        if any(map(self.is_attribute, values)):
            # On a copy, so that parameters never stay on the user's object.
            function = MethodType(function.__func__, _copy_of(self.owner))
        try:
            self.calls += 1
            # With gradients on, since opaque code may itself take its forces from torch.
            with np.errstate(all="ignore", invalid=invalid), torch.inference_mode(False), torch.enable_grad():  # type: ignore[arg-type]
                return self._call(function, values)
        except (Exception, SystemExit) as error:
            shapes = (
                f"{name} of shape {value.shape}"
                for name, value in values.items()
                if isinstance(value, np.ndarray)
            )
            given = f", given {text}" if (text := ", ".join(shapes)) else ""
            raise WrapError(
                f"{self.name} itself fails{given}{place_of(error)}: {type(error).__name__}: {error}"
            ) from error

    def trace(
        self, arguments: Mapping[str, Any] | Rows, like: Tensor, pick: Callable[[Any], Any], watch: Watch
    ) -> Tensor:
        """Call it with each tensor as a traced array, so that the result can be differentiated.

        Args:
            arguments: By name; or for many calls, whose results are stacked.
            like: Has the dtype and device to work in.
            pick: Takes the energy out of what the function returns.
            watch: Is told all else that the function reads, also if tracing it fails.
        """
        session = tracing(self.function, like.dtype, like.device, isolated=self.calculator is not None)
        with session as (tracer, rebind), ExitStack() as stack:
            stack.callback(watch.include, rebind.reads)
            function: Any = rebind(self.function) if self.calculator is None else None

            def call(given: Mapping[str, Any]) -> Any:
                if self.calculator is not None:
                    return self.calculator.traced(given, partial(_traced, tracer=tracer, rebind=rebind))
                target = function
                if any(map(self.is_attribute, given)) and function.__self__ is self.owner:
                    target = MethodType(function.__func__, copy.copy(self.owner))
                return pick(self._call(target, {k: _traced(v, tracer, rebind) for k, v in given.items()}))

            if isinstance(arguments, Rows):
                result = on_rows(
                    tracer, lambda *row: call(arguments.of(*row)), arguments.columns, arguments.paths
                )
            else:
                result = tracer.tensor(call(arguments))
            return result.to(like.dtype)

    def _call(self, function: Any, arguments: Mapping[str, Any]) -> Any:
        keywords = dict(arguments)
        for name in filter(self.is_attribute, arguments):
            object.__setattr__(function.__self__, name, keywords.pop(name))
        # By position as far as possible, since compiled code and decorators often take nothing else.
        positional = []
        for name, argument in self.signature.parameters.items():
            skipped = name not in keywords and argument.kind is not Parameter.POSITIONAL_ONLY
            if skipped or argument.kind > Parameter.POSITIONAL_OR_KEYWORD:
                break
            positional.append(keywords.pop(name, argument.default))
        return function(*positional, **keywords)


def _with_first_argument(signature: inspect.Signature) -> inspect.Signature:
    if not any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values()):
        return signature
    return signature.replace(parameters=[*_ONE_ARGUMENT.parameters.values(), *signature.parameters.values()])


def _private(value: Any) -> Any:
    if isinstance(value, Deferred):
        return value.real()
    if isinstance(value, np.ndarray):
        return value.copy()
    return copy.deepcopy(value) if isinstance(value, list | dict) else value


def _copy_of(owner: Any) -> Any:
    """Deep where that is possible, since its parts may refer back to it."""
    try:
        return copy.deepcopy(owner)
    except (TypeError, ValueError, RecursionError):
        return copy.copy(owner)


def _traced(value: Any, tracer: Tracer, rebind: Rebinder) -> Any:
    if isinstance(value, Deferred):
        return value.traced(tracer, rebind)
    if type(value) is np.ndarray and value.dtype != object:
        # The wrapper's own copy, which needs no watching.
        return as_constant(value)
    return tracer.wrap(value) if isinstance(value, torch.Tensor) else rebind(value)
