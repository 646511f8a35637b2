"""Whether stored source has made the same thing again. Nothing is called, so no inputs need be known."""

import inspect
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from mlpot.core.references import cells


def are_alike(first: Any, second: Any) -> bool:
    """The variables that a function reads are not followed, and must be compared by themselves."""
    return _facts(first, ()) == _facts(second, ())


def _facts(value: Any, within: tuple[int, ...]) -> Any:
    if id(value) in within:
        return within.index(id(value))
    inner, kind = partial(_facts, within=(*within, id(value))), type(value)
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
        return kind, array.dtype, array.shape, repr(array.tolist())
    if isinstance(value, list | tuple | dict):
        return kind, [inner(item) for item in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, set | frozenset):
        return kind, sorted(repr(inner(item)) for item in value)
    if value is None or isinstance(value, int | float | complex | str | bytes | range):
        return repr(value)
    if isinstance(value, CodeType):
        # `cells` has shown that the text compiles to the bytecode, which also depends on the text's layout.
        constants = {repr(inner(each)) for each in value.co_consts if not isinstance(each, str)}
        return sorted(value.co_names), value.co_varnames, value.co_freevars, sorted(constants)
    if kind is partial or inspect.ismethod(value):
        return inner((value.func, value.args, value.keywords) if kind is partial else value.__reduce__()[1])
    if isinstance(value, property | staticmethod | classmethod):
        return kind, inner(cells.functions_in(value))
    if isinstance(value, ModuleType) or (callable(value) and hasattr(value, "__name__")):
        return _definition_facts(value, inner) if cells.is_typed(value) else id(value)
    return inner(kind), inner(getattr(value, "__dict__", None))


def _definition_facts(value: Any, inner: Any) -> Any:
    if isinstance(value, FunctionType):
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        return inner([value.__code__, value.__defaults__, value.__kwdefaults__, enclosed, vars(value)])
    if not isinstance(value, type):
        return inner([type(value), cells.wrapped_by(value)])
    members = {name: member for name, member in vars(value).items() if not name.startswith(("__", "_abc_"))}
    return inner([value.__bases__, members, cells.typed_methods(value)])
