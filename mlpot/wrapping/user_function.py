"""A user's function, called in real NumPy or traced, with errors that name its source line."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from inspect import Parameter
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import can_guard
from mlpot.core.encoding import OBJECTS_VERSION
from mlpot.core.references import CodeReference, TypedCode, find_code, reference_to
from mlpot.core.store import Recipe
from mlpot.errors import NotOneGraphError, TraceError, WrapError
from mlpot.tracer.branches import Paths, on_rows
from mlpot.tracer.call import tracing
from mlpot.tracer.constants import as_constant
from mlpot.tracer.control.flow import Flow
from mlpot.tracer.dispatch import Tracer
from mlpot.tracer.namespace import Rebinder
from mlpot.tracer.source_lines import place_of
from mlpot.tracer.watch import Reads, Watch
from mlpot.wrapping.ase_calculators import CalculatorFunction, arguments_of, is_calculator
from mlpot.wrapping.construction import Construction, class_of, require_one_class
from mlpot.wrapping.module_constants import ModuleConstants
from mlpot.wrapping.parameters import MISSING
from mlpot.wrapping.places import Place, root_of

FunctionSource = Callable[..., Any] | str | CodeReference | Any
_ONE_ARGUMENT = inspect.Signature([Parameter("x", Parameter.POSITIONAL_ONLY)])


class Deferred:
    """An argument that is not a tensor but holds some."""

    def real(self) -> Any:
        raise NotImplementedError

    def traced(self, tracer: Tracer, rebind: Rebinder) -> Any:
        raise NotImplementedError


class Patched(Deferred):
    """An argument with trainable values at some places within it."""

    def __init__(self, whole: Any, values: Sequence[tuple[Place, Any]]) -> None:
        self._whole, self._values = whole, values

    def real(self) -> Any:
        return self._with(copy.deepcopy(self._whole), _private)

    def traced(self, tracer: Tracer, rebind: Rebinder) -> Any:
        convert = partial(_traced, tracer=tracer, rebind=rebind)
        return self._with(convert(self._whole), convert)

    def _with(self, whole: Any, convert: Callable[[Any], Any]) -> Any:
        for place, value in self._values:
            whole = place._replace(path=place.path[1:]).put(whole, convert(value))
        return whole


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
    """Takes a callable, an ASE calculator, a "file.py:name", or a reference from a model file.

    `params` and `trainable` matter only where they make an object, or name constants of its module.

    Attributes:
        implied: The arguments of a calculator that has given way to its class, so that they can be changed.
    """

    def __init__(
        self, source: FunctionSource, params: Mapping[str, Any] | None = None, trainable: Sequence[str] = ()
    ) -> None:
        function, self.reference = code_and_reference(source)
        params, varied = dict(params or {}), set(map(root_of, trainable))
        given = varied | set(map(root_of, params))
        self.implied: dict[str, Any] = {}
        if is_calculator(function) and not isinstance(function, type) and given:
            self.implied = copy.deepcopy(_require_arguments_of(function))
            function, self.reference = code_and_reference(type(function))
        self._source, self._settings, self.calls = function, (params, trainable), 0
        self._construction = None
        if is_calculator(function):
            function = CalculatorFunction(function, given, varied)
        elif (kind := class_of(function, self.reference)) is not None:
            if source is function:
                require_one_class(function, kind)
            if isinstance(self.reference, TypedCode):
                self.reference = replace(self.reference, owner=kind)
            self._construction = Construction(kind, params, varied)
            function = MethodType(function, self._construction.first)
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
        unknown = {name for name in given if not self._is_argument(name)}
        self._constants = self.calculator.constants if self.calculator else ModuleConstants(function, unknown)

    def __deepcopy__(self, memo: dict[int, Any]) -> "UserFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # By reference where there is one, since pickle cannot find a file that was loaded by its path.
        return UserFunction, (self.reference or self._source, *self._settings)

    def apart(self) -> "UserFunction":
        """For calls on made-up structures, which a calculator might take for the ones that it is to serve."""
        if self.calculator is None:
            return self
        try:
            return UserFunction(copy.deepcopy(self._source), *self._settings)
        except Exception as error:
            raise WrapError(f"{self.name} cannot be copied: {error}") from error

    @property
    def owner(self) -> Any:
        """The object that a method belongs to, or None."""
        return (
            self.function.__self__ if isinstance(self.function, MethodType) and not self.calculator else None
        )

    def is_attribute(self, name: str) -> bool:
        return not self._is_argument(name) and self.owner is not None and hasattr(self.owner, name)

    def _is_argument(self, name: str) -> bool:
        """Of the function, or of the constructor of its object."""
        made_from = self._construction.arguments if self._construction else ()
        return name in self.signature.parameters or name in made_from

    def takes(self, name: str) -> bool:
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self.signature.parameters.values())
        return (
            takes_any or self._is_argument(name) or self.is_attribute(name) or name in self._constants.names
        )

    def choices(self, name: str) -> str:
        """What `name` might have been, for a message."""
        arguments = self.calculator.defaults() if self.calculator else self.signature.parameters
        places = {
            "it takes": [*arguments, *(self._construction.arguments if self._construction else ())],
            "its object has": [each for each in getattr(self.owner, "__dict__", ()) if each[0] != "_"],
            "its module has": sorted(self._constants.all_names()),
        }
        listed = [f"{words} {', '.join(names)}" for words, names in places.items() if names]
        if self.owner is not None and name in inspect.signature(type(self.owner).__init__).parameters:
            method = f"{type(self.owner).__name__}.{self.function.__name__}"
            listed.append(f"for an argument of the constructor, wrap {method} and give that in params")
        return "; ".join(listed) or "it takes no parameters"

    def default(self, name: str) -> Any:
        """The value of an argument or attribute that is not given, or `MISSING`."""
        if name in self._constants.names:
            return self._constants.value(name)
        if self.calculator is not None:
            return self.calculator.defaults().get(name, MISSING)
        if self.is_attribute(name):
            return getattr(self.owner, name)
        if self._construction is not None and name in self._construction.arguments:
            return self._construction.default(name)
        argument = self.signature.parameters.get(name)
        return MISSING if argument is None or argument.default is Parameter.empty else argument.default

    def recipe(self) -> Recipe:
        """For a model file, with only those keywords that follow from the function."""
        if self._construction is not None or self._constants.names:
            return Recipe(self.reference, {}, OBJECTS_VERSION)
        if self.reference is not None:
            return Recipe(self.reference, {})
        if self.calculator is not None and not self.calculator.is_class:
            if (arguments := arguments_of(self._source, must_compare=False)) is not None:
                return Recipe(reference_to(type(self._source)), {"params": arguments})
        elif self.owner is not None and getattr(self.owner, self.function.__name__, None) == self.function:
            return Recipe(reference_to(type(self.owner)), {}, method=self.function)
        return Recipe(None, {})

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
        if self._constants.names and self.calculator is None:
            function, values = self._constants.code_with(values), self._constants.others(values)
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
        flows: list[Flow] = []
        try:
            return self._trace(arguments, like, pick, watch, flows)
        except (NotOneGraphError, TraceError):
            # Guards serve in some places where a value merged from two sides does not.
            if not (flows and flows[0].has_merged and can_guard(like)):
                raise
        return self._trace(arguments, like, pick, watch, flows)

    def _trace(
        self,
        arguments: Mapping[str, Any] | Rows,
        like: Tensor,
        pick: Callable[[Any], Any],
        watch: Watch,
        flows: list[Flow],
    ) -> Tensor:
        """`flows` are those of the tries so far, to which it adds its own. Only the first merges."""
        session = tracing(self.function, like.dtype, like.device, isolated=self.calculator is not None)
        with session as (tracer, rebind), ExitStack() as stack:
            tracer.flow.merges = not flows
            flows.append(tracer.flow)
            stack.callback(watch.include, rebind.reads)
            function: Any = rebind(self.function) if self.calculator is None else None
            stand_in = partial(_traced, tracer=tracer, rebind=rebind)

            def call(given: Mapping[str, Any]) -> Any:
                if self.calculator is not None:
                    return self.calculator.traced(given, stand_in)
                self._constants.set_traced(given, stand_in)
                target, given = function, self._constants.others(given)
                if any(map(self.is_attribute, given)) and function.__self__ is self.owner:
                    target = MethodType(function.__func__, copy.copy(self.owner))
                return pick(self._call(target, {k: stand_in(v) for k, v in given.items()}))

            if isinstance(arguments, Rows):
                result = on_rows(
                    tracer, lambda *row: call(arguments.of(*row)), arguments.columns, arguments.paths
                )
            else:
                result = tracer.tensor(call(arguments))
            return result.to(like.dtype)

    def _call(self, function: Any, arguments: Mapping[str, Any]) -> Any:
        keywords = dict(arguments)
        if self._construction is not None:
            function = MethodType(function.__func__, self._construction.owner(function.__self__, arguments))
            for name in self._construction.arguments.keys() - self.signature.parameters.keys():
                keywords.pop(name, None)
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


def _require_arguments_of(calculator: Any) -> dict[str, Any]:
    if (arguments := arguments_of(calculator, must_compare=True)) is None:
        name = type(calculator).__name__
        raise WrapError(
            f"cannot tell what this {name} was made from, to make it again with other values: wrap its "
            f"class, as in wrap({name}, params={{...}}), with the constructor's arguments as params"
        )
    return arguments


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
