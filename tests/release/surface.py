"""The public surface as plain data, and what a later one may not do to it."""

import argparse
import dataclasses
import inspect
import io
import pkgutil
import re
from contextlib import redirect_stdout
from functools import cached_property
from importlib import import_module
from unittest import mock

import yaml

from tests.release.usage import command

MODULES = ["mlpot"] + [
    f"mlpot.{name}" for name in ("func", "terms", "testing", "training", "uncertainty", "adapters.dgl")
]
# In no `__all__`, but named by the manual or by stored files.
_OTHER_PATHS = ["mlpot.adapters.lammps:_from_pickle"]
_BASES = {"Module", "LightningModule", "LightningDataModule", "BaseCalculator", "Exception"}
_OWN_BASES = {"Potential", "MLPotError"}
# Other methods that torch or Lightning define are hooks, and follow those libraries.
_DOCUMENTED_OVERRIDES = {"forward", "load_from_checkpoint"}
# Users are handed these, so their constructors are private.
_MADE_BY_MLPOT = {"Batch", "LeastSquaresFit"}
# Leaves out the trainer's flags, which are Lightning's, and those that jsonargparse adds by itself.
_FIT_FLAG = re.compile(r"(?!--trainer|.*\.help$|.*shtab|.*completion)-[-\w.]+\+?")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
_REQUIRED, _OPAQUE = "<required>", "<object>"
# By an argument's `nargs`, those that take all the same command lines.
_WIDER_COUNTS = {None: ["?", "+", "*"], 1: [None, "?", "+", "*"], "+": ["*"], "?": ["*"], 0: ["?"]}


def record():
    """Of the mlpot and the calculators that are imported."""
    paths = [f"{module}:{name}" for module in MODULES for name in import_module(module).__all__]
    paths += _OTHER_PATHS
    for found in pkgutil.iter_modules(import_module("calculators").__path__, "calculators."):
        for name, value in vars(import_module(found.name)).items():
            if not name.startswith("_") and getattr(value, "__module__", None) == found.name:
                paths.append(f"{found.name}:{name}")
    (commands,) = (action.choices for action in _parser_of()._actions if action.choices)
    return {
        "all": {module: sorted(import_module(module).__all__) for module in MODULES},
        "code": {path: describe(pkgutil.resolve_name(path)) for path in paths},
        "commands": {name: arguments_of(name) for name in ["", *commands]},
        "config": fit_config(),
    }


def describe(code, members=()):
    """A class's `members` count even where it only inherits them from another library."""
    if not inspect.isclass(code):
        return {"parameters": _parameters(code)}
    own = [base for base in code.__mro__ if base.__module__.split(".")[0] in ("mlpot", "calculators")]
    hooks = {
        name
        for base in code.__mro__
        if base.__module__.split(".")[0] in ("torch", "pytorch_lightning")
        for name in vars(base)
    }
    names = {name for base in own for name in vars(base)} - (hooks - _DOCUMENTED_OVERRIDES)
    names |= {name for name in members if hasattr(code, name)}
    if dataclasses.is_dataclass(code):
        names |= {field.name for field in dataclasses.fields(code)}
    has_constructor = code.__name__ not in _MADE_BY_MLPOT and any("__init__" in vars(base) for base in own)
    return {
        "parameters": _parameters(code.__init__)[1:] if has_constructor else [],
        "bases": sorted({base.__name__ for base in code.__mro__[1:]} & (_BASES | _OWN_BASES)),
        "members": {name: _member(code, name) for name in sorted(names) if not name.startswith("_")},
    }


def _member(owner, name):
    """A method's parameters, or None for an attribute."""
    value = inspect.getattr_static(owner, name, None)
    if isinstance(value, property | cached_property) or not callable(getattr(owner, name, None)):
        return None
    return _parameters(getattr(owner, name))[inspect.isfunction(value) :]


def _parameters(function):
    return [
        [each.name, each.kind.name, _REQUIRED if each.default is each.empty else _default(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def _default(value):
    text = repr(value)
    return _OPAQUE if text.startswith("<") else text


def _parser_of(*words):
    """The parser that would print the command's help."""
    with (
        mock.patch.object(argparse._HelpAction, "__call__", side_effect=SystemExit(0)) as asked,
        redirect_stdout(io.StringIO()),
    ):
        command(*words, "--help")
    return asked.call_args.args[0]


def arguments_of(name):
    """A command's positional arguments in order, and its flags."""
    positional, flags = [], {}
    for action in _parser_of(*name.split())._actions:
        if name == "fit":
            # Its parser keeps types and defaults elsewhere: see `fit_config`.
            flags |= {flag: {} for flag in action.option_strings if _FIT_FLAG.fullmatch(flag)}
            continue
        facts = {
            "nargs": action.nargs,
            "choices": action.choices and sorted(action.choices),
            "default": _default(action.default),
            "required": action.required,
        }
        flags |= dict.fromkeys(action.option_strings, facts)
        positional += [facts] * (not action.option_strings)
    return {"positional": positional, "flags": flags}


def printed_config(*words):
    with redirect_stdout(io.StringIO()) as text:
        command("fit", "--data.train", "train.xyz", *words, "--print_config")
    return yaml.safe_load(text.getvalue())


def fit_config():
    """Each key of `mlpot fit` with its default, a term's included. The trainer's are Lightning's."""
    config = printed_config("--model.terms", '[{"function": "file.py:name", "kind": "pair"}]')
    del config["trainer"]
    (term,) = config["model"].pop("terms")
    sections = {
        "model.": config.pop("model"),
        "data.": config.pop("data"),
        "model.terms[].": term,
        "": config,
    }
    return {prefix + key: value for prefix, section in sections.items() for key, value in section.items()}


def code_breaks(old, new):
    """In words, each way in which a program written for the `old` description could fail on the `new`."""
    yield from _parameter_breaks(old["parameters"], new["parameters"])
    for base in set(old.get("bases", ())) - set(new.get("bases", ())):
        yield f"it is no longer a {base}"
    for name, parameters in old.get("members", {}).items():
        if name not in new.get("members", ()):
            yield f"{name} is gone"
        elif (parameters is None) != (new["members"][name] is None):
            yield f"{name} has changed between a method and an attribute"
        elif parameters is not None:
            yield from (f"{name}: {text}" for text in _parameter_breaks(parameters, new["members"][name]))


def _parameter_breaks(old, new):
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    places = {kind: place for place, (_, kind, _) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind in _VARIADIC:
            if kind not in places or (kind == "VAR_POSITIONAL" and places[kind] != place):
                yield f"*{name} is gone or has moved"
            continue
        if name not in by_name:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = by_name[name]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind in _POSITIONAL and new_place != place):
            yield f"{name} has moved"
        if default not in (_REQUIRED, new_default):
            yield f"the default of {name} was {default}, and is {new_default}"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and kind not in _VARIADIC and default == _REQUIRED:
            yield f"{name} is new and required"


def command_breaks(old, new):
    """The same for a command line."""
    old, new = (dict(enumerate(each["positional"], 1)) | each["flags"] for each in (old, new))
    for name, before in old.items():
        if (now := new.get(name)) is None:
            yield f"argument {name} is gone"
        elif before:
            if now["nargs"] not in (before["nargs"], *_WIDER_COUNTS.get(before["nargs"], ())):
                yield f"argument {name} takes another number of values"
            if now["choices"] and not (before["choices"] and set(before["choices"]) <= set(now["choices"])):
                yield f"argument {name} has lost choices"
            if not before["required"] and (now["required"] or now["default"] != before["default"]):
                yield f"argument {name} has lost its default of {before['default']}"
    for name in new.keys() - old.keys():
        if new[name].get("required") and new[name]["nargs"] != "*":
            yield f"argument {name} is new and required"
