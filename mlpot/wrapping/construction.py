"""A method that is taken from its class, whose object is made from the parameters."""

import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mlpot.core.references import CodeReference
from mlpot.errors import WrapError
from mlpot.tracer.source_lines import place_of
from mlpot.wrapping.parameters import MISSING, assembled
from mlpot.wrapping.places import root_of


def class_of(function: Any, reference: CodeReference | None) -> type | None:
    """The class that `function` is a method of, if it still needs an object."""
    if not inspect.isfunction(function) or list(inspect.signature(function).parameters)[:1] != ["self"]:
        return None
    home = function.__qualname__.rpartition(".")[0]
    named = reference.name.rpartition(".")[0] if reference else ""
    if reference is not None and named:
        kind = replace(reference, name=named, sha256=None).resolve()
    else:
        kind = sys.modules.get(function.__module__)
        for name in home.split("."):
            kind = getattr(kind, name, None)
    return kind if isinstance(kind, type) else None


def require_one_class(function: Any, kind: type) -> None:
    """Python gives the same function for `Base.energy` and for a subclass that inherits it."""
    for heir in _subclasses(kind):
        if getattr(heir, function.__name__) is function:
            raise WrapError(
                f"{function.__qualname__} belongs to several classes: name the one that you mean as text, "
                f'such as "{heir.__module__}:{heir.__qualname__}.{function.__name__}"'
            )


def _subclasses(kind: type) -> Iterator[type]:
    child: type
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


class Construction:
    """Makes objects of `kind` from those parameters that its constructor names, of which `varied` are fitted.

    Attributes:
        arguments: The constructor's, by name.
        first: The object with the starting values.
    """

    def __init__(self, kind: type, params: Mapping[str, Any], varied: Collection[str]) -> None:
        self.arguments = {
            name: argument
            for name, argument in inspect.signature(kind).parameters.items()
            if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        }
        self._is_varied = not self.arguments.keys().isdisjoint(varied)
        given = {name: value for name, value in params.items() if root_of(name) in self.arguments}
        given = assembled(given, self.default, kind.__name__)
        try:
            self.first = kind(**given)
        except Exception as error:
            raise WrapError(
                f"cannot make a {kind.__name__} from params{place_of(error)}: {type(error).__name__}: {error}"
            ) from error

    def default(self, name: str) -> Any:
        argument = self.arguments[name]
        return MISSING if argument.default is argument.empty else argument.default

    def owner(self, first: Any, params: Mapping[str, Any]) -> Any:
        """For one call. `first` is that object or its stand-in, whose constructor is then traced."""
        if not self._is_varied:
            return first
        return type(first)(**{name: value for name, value in params.items() if name in self.arguments})
