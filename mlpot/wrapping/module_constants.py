"""Parameters that code keeps at the top of its module. They are set in a copy, never in the module."""

import dis
import inspect
from abc import ABCMeta
from collections.abc import Callable, Iterator, Mapping, Set
from functools import cached_property
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np


class ModuleConstants:
    """The numbers and tables of its own module that a function or a class reads, also through helpers there.

    Attributes:
        names: Those of `wanted` that are such constants.
    """

    def __init__(self, code: Any, wanted: Set[str]) -> None:
        self._code, self._reader = code, next(_functions_of(code), None)
        self._module = self._reader.__globals__ if self._reader else {}
        self.names = wanted and wanted & self.all_names()

    def all_names(self) -> set[str]:
        kinds = int | float | np.number | np.ndarray | list | tuple | dict
        return {name for name in self._reached if isinstance(self._module.get(name), kinds)}

    @cached_property
    def _reached(self) -> set[str]:
        found: set[str] = set()
        unread = [self._code]
        while unread:
            for function in filter(self._is_own, _functions_of(unread.pop())):
                new = set(_global_names(function.__code__)) & self._module.keys() - found
                found |= new
                unread += [self._module[name] for name in new]
        return found

    def value(self, name: str) -> Any:
        return self._module[name]

    def others(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name not in self.names}

    def set_traced(self, arguments: Mapping[str, Any], stand_in: Callable[[Any], Any]) -> None:
        """In the tracer's own copy of the module."""
        for name in self.names:
            stand_in(self._reader).__globals__[name] = stand_in(arguments[name])

    def code_with(self, arguments: Mapping[str, Any]) -> Any:
        """The function or class, in a copy of its module that has the constants among `arguments`."""
        if not self.names:
            return self._code
        module, copies = dict(self._module), {}

        def copied(value: Any, cell: CellType | None = None) -> Any:
            if isinstance(value, staticmethod | classmethod):
                return type(value)(copied(value.__func__, cell))
            if isinstance(value, property):
                return property(*(copied(each, cell) for each in (value.fget, value.fset, value.fdel)))
            if isinstance(value, FunctionType) and self._is_own(value):
                return _function_in(module, value, cell)
            if not (isinstance(value, type) and any(map(self._is_own, _functions_of(value)))):
                return value
            if value not in copies:
                cell, skipped = CellType(), ("__dict__", "__weakref__", "_abc_impl")
                members = {name: copied(x, cell) for name, x in vars(value).items() if name not in skipped}
                bases = tuple(map(copied, value.__bases__))
                copies[value] = cell.cell_contents = type(value)(value.__name__, bases, members)
            return copies[value]

        module.update({name: copied(module[name]) for name in self._reached & module.keys()})
        module.update({name: arguments[name] for name in self.names})
        return copied(self._code)

    def _is_own(self, function: FunctionType) -> bool:
        return function.__globals__ is self._module


def _functions_of(code: Any) -> Iterator[FunctionType]:
    """Itself, or a class's methods, unless it is a record or has a metaclass, and is left as it is."""
    if inspect.isfunction(code):
        yield code
    elif type(code) in (type, ABCMeta) and not (issubclass(code, tuple) or "__slots__" in vars(code)):
        for member in (each for base in code.__mro__ for each in vars(base).values()):
            inner = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            yield from [inner] if inspect.isfunction(inner) else ()


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, CodeType) else ()


def _function_in(module: dict[str, Any], function: FunctionType, owner: CellType | None) -> FunctionType:
    """`owner` holds the class that its `super()` starts from."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(owner if name == "__class__" and owner is not None else cell for name, cell in cells)
    copy = FunctionType(function.__code__, module, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy
