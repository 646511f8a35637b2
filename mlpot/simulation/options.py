"""An option is a parameter of a function or a dataclass. Its annotation serves the command's parser too."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from mlpot.errors import InputError, MLPotError, require_known_options


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_keywords(message: str) -> str:
    """In place of the flags that it names."""
    return re.sub(
        r"(?<!\S)--(?!trust-code)([a-z-]+)", lambda found: f"`{found[1].replace('-', '_')}`", message
    )


@contextmanager
def python_errors() -> Iterator[None]:
    """Messages name keywords in place of flags, and a failure of the disk is an `MLPotError` too."""
    try:
        yield
    except MLPotError as error:
        error.args = (with_keywords(str(error)),)
        raise
    except OSError as error:
        raise MLPotError(str(error)) from error


def with_flags(workflow: Callable[..., Any]) -> Callable[..., Any]:
    """A function under `python_errors` as its command calls it, with messages that name flags."""
    return inspect.unwrap(workflow)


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
