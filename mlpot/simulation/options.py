"""An option is a parameter of a function or a dataclass. Its annotation serves the command's parser too."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from mlpot.errors import InputError, require_known_options


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def type_and_choices(annotation: Any) -> tuple[Any, tuple[str, ...] | None]:
    """Of a union, the first member counts."""
    if get_origin(annotation) in (Union, UnionType):
        annotation = get_args(annotation)[0]
    return (str.lower, get_args(annotation)) if get_origin(annotation) is Literal else (annotation, None)


def given_to(owner: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the `options` that `owner` takes, and that are not None."""
    names = inspect.signature(owner).parameters
    return {name: value for name, value in options.items() if name in names and value is not None}


def checked(options: Mapping[str, Any], *owners: Callable[..., Any]) -> dict[str, Any]:
    """Keywords as a parser would give them, if one of the `owners` takes each. None means the default."""
    known = {name: each for owner in owners for name, each in inspect.signature(owner).parameters.items()}
    require_known_options(options, known)
    converted = {}
    for name, value in options.items():
        if value is None and known[name].default is not inspect.Parameter.empty:
            continue
        kind, choices = type_and_choices(known[name].annotation)
        # A word that may stand in place of a number.
        if isinstance(value, str) and Literal[value] in get_args(known[name].annotation) and not choices:
            kind = str
        if choices and str(value).lower() not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if kind in (int, float) and (not isinstance(value, Real) or (kind is int and value % 1 != 0)):
            raise InputError(f"{name} must be a {'whole ' * (kind is int)}number, not {value!r}")
        converted[name] = kind(value) if choices or kind in (int, float, bool) else value
    return converted
