"""All that a function can read beside its arguments: globals, closures, attributes and what they hold.

A graph has such values built in, so each set of them needs its own. Tensors among them become its inputs.
They are found from the names in the bytecode, which errs on the side of too many.
"""

import dis
import logging
import random
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mlpot.compiler.places import CONTAINERS, Places
from mlpot.errors import NotOneGraphError
from mlpot.func.calls import SOURCE
from mlpot.func.trees import is_plain, plain_key
from mlpot.tracer.context import package_of

_MOST_VALUES = 100_000
# Their globals and classes are taken to be constant. Their objects are watched like any other.
_LIBRARIES = {"mlpot", "numpy", "scipy", "torch", "pytorch_lightning", "lightning", *sys.stdlib_module_names}
# What torch reads of a module or an `autograd.Function`, though the user's code need not name it.
_IMPLIED = {"forward", "backward", "setup_context"}
_BACKWARD_HOOKS = {"_backward_hooks", "_backward_pre_hooks"}
TORCH_CONTAINERS = {
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
    *_BACKWARD_HOOKS,
}
# Special methods that are no part of a computation.
_HOUSEKEEPING = {
    f"__{name}__"
    for name in "init post_init new del repr str dir getstate setstate reduce reduce_ex copy deepcopy".split()  # noqa: SIM905
}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# Stands among the names if the code makes up names as it runs.
_ANY = "*"


class _Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    attributes: frozenset[str]  # with "self.name" too, for those that are taken from `self`


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    variables, imports, attributes, previous = [], [], set(), None
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation.endswith(("_GLOBAL", "LOAD_NAME")):
            variables.append(name)
        elif operation == "IMPORT_NAME":
            imports.append(name)
        elif instruction.opcode in dis.hasname:
            attributes.update([name, f"self.{name}"] if previous == "self" else [name])
        if operation != "EXTENDED_ARG":
            previous = name[-1] if isinstance(name, tuple) and name else name
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _names_in(constant)
            variables += inner.globals
            imports += inner.imports
            attributes |= inner.attributes
        elif isinstance(constant, str) and constant.isidentifier():
            attributes.add(constant)
    return _Names(tuple(dict.fromkeys(variables)), tuple(imports), frozenset(attributes))


def is_library(module_name: Any) -> bool:
    return module_name != "__main__" and package_of(module_name) in _LIBRARIES


class Reads:
    """What can be reached from `roots`, as it is now.

    Args:
        roots: A function, and those of its arguments that are neither tensors nor plain values.
        names: Those of an earlier walk from the same function, which saves passes.
        is_library: From a module's name, whether its globals and classes are taken to be constant.

    Attributes:
        key: Equal where all but the tensors is. It holds ids, so it is valid while this object lives.
        tensors: Each one once.
        obstacle: Why no graph could stand for the function, if that is plain already.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        names: Collection[str] = (),
        is_library: Callable[[Any], bool] = is_library,
    ) -> None:
        self._is_library = is_library
        self.roots, self.names = roots, {*names, *_IMPLIED, *TORCH_CONTAINERS}
        known = 0
        # Code that is reached late may name an attribute of an object that was passed early.
        while len(self.names) > known:
            known = len(self.names)
            self.places, self.obstacle = Places(), ""
            self.tensors: list[Tensor] = []
            self._tokens: list[Any] = []
            self._seen: dict[int, tuple[int, Any]] = {}
            try:
                self._visit(roots, "an argument")
            except RecursionError as error:
                raise NotOneGraphError("it can reach objects that are nested too deeply to watch") from error
        self.key = tuple(self._tokens)

    def _visit(self, value: Any, label: str) -> None:
        if len(self._tokens) > _MOST_VALUES:
            raise NotOneGraphError(
                f"it can reach over {_MOST_VALUES:,} values, too many to watch, in {label!r}"
            )
        if is_plain(value):
            self._tokens.append(plain_key(value))
        elif type(value) in (tuple, slice):
            self._visit_each(value if type(value) is tuple else (value.start, value.stop, value.step), label)
            self._tokens.append(type(value))
        elif id(value) in self._seen:
            self._tokens.append(("again", self._seen[id(value)][0]))
        else:
            self._seen[id(value)] = len(self._seen), value
            self._visit_new(value, label)

    def _visit_each(self, values: tuple[Any, ...], label: str) -> None:
        self._tokens.append(len(values))
        for value in values:
            self._visit(value, label)

    def _visit_new(self, value: Any, label: str) -> None:
        if isinstance(value, Tensor):
            self._tokens.append(Tensor)
            self.tensors.append(value)
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            self.obstacle = f"it reads {label!r}, an array of objects"
        elif isinstance(value, np.ndarray):
            self._tokens.append((value.dtype, value.shape, self.places.array(value, label)))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._visit_method(value.__func__, label)
            self._visit(value.__self__, label)
        elif isinstance(value, BuiltinMethodType):
            self._visit_each((value.__qualname__, value.__self__), label)
        elif isinstance(value, partial):
            self._visit_each((value.func, value.args, value.keywords), label)
        elif isinstance(value, type):
            self._visit_class(value, with_library=False)
        elif isinstance(value, _GENERATORS):
            self.obstacle = "it draws random numbers"
        elif isinstance(value, Iterator):
            self.obstacle = f"it reads {label!r}, an iterator or a file"
        elif isinstance(value, logging.Logger) or (
            isinstance(value, ModuleType) and self._is_library(value.__name__)
        ):
            self._tokens.append(id(value))
        else:
            self._visit_object(value, label)

    def _visit_function(self, function: FunctionType) -> None:
        code, home = function.__code__, function.__globals__.get("__name__")
        self._tokens += [id(code), id(function.__globals__)]
        if str(home).startswith("mlpot.func."):
            # These wrappers keep notes that change from call to call, and no result depends on.
            return self._visit(vars(function).get(SOURCE), function.__name__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._visit(self.places.cell(cell, name), name)
        if self._is_library(home):
            return None
        names = _names_in(code)
        self.names |= names.attributes
        if {"getattr", "vars", "attrgetter"}.intersection(names.globals) or "__dict__" in names.attributes:
            self.names.add(_ANY)
        if {"register_hook", "retain_grad"} & names.attributes:
            self.obstacle = "it hooks into the backward pass"
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._visit(self.places.attribute(function, name), function.__name__)
        for name in names.globals:
            self._visit(self.places.entry(function.__globals__, name), name)
        for name in names.imports:
            self._visit_each((sys.modules.get(name), sys.modules.get(name.partition(".")[0])), name)
        return self._visit_namespace(vars(function))

    def _visit_method(self, member: Any, label: str) -> None:
        """A library's methods count too, for the attributes that they name."""
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        elif isinstance(member, property | cached_property):
            member = member.fget if isinstance(member, property) else member.func
        self._visit(member, label)
        while isinstance(member, FunctionType):
            if not str(member.__globals__.get("__name__")).startswith("mlpot.func."):
                self.names |= _names_in(member.__code__).attributes
            member = vars(member).get("__wrapped__")

    def _visit_class(self, kind: type, with_library: bool) -> None:
        self._tokens.append(id(kind))
        for base in kind.__mro__:
            in_library = self._is_library(base.__module__)
            if base is nn.Module or base.__module__ == "builtins" or (in_library and not with_library):
                continue
            for name, member in list(vars(base).items()):
                is_special = name.startswith("__") and isinstance(member, FunctionType)
                # `x.log()` is no reason to follow a Lightning module's `log` into its trainer.
                is_namesake = in_library and hasattr(Tensor, name) and f"self.{name}" not in self.names
                if (
                    name not in _HOUSEKEEPING
                    if is_special
                    else self._is_named(name, in_library) and not is_namesake
                ):
                    self._visit_method(member if in_library else self.places.attribute(base, name), name)

    def _is_named(self, name: str, in_library: bool = False) -> bool:
        if name.startswith("__"):
            return False
        return name in self.names or (_ANY in self.names and not in_library and not name.startswith("_"))

    def _places_for(self, container: Any) -> Places:
        return self.places

    def _visit_namespace(self, namespace: dict[str, Any]) -> None:
        places = self._places_for(namespace)
        places.size(namespace, "an attribute")
        for name in [name for name in namespace if isinstance(name, str) and self._is_named(name)]:
            self._tokens.append(name)
            self._visit(places.entry(namespace, name), name)

    def _visit_object(self, value: Any, label: str) -> None:
        kind, namespace = type(value), getattr(value, "__dict__", None)
        namespace = namespace if isinstance(namespace, dict) else None
        if namespace and SOURCE in namespace:
            return self._visit(namespace[SOURCE], label)
        # What holds tensors is often made anew for each call, and is known by its contents alone.
        holds_tensors = any(isinstance(item, Tensor) for item in (namespace or {}).values())
        if not (holds_tensors or isinstance(value, (nn.Module, tuple, *CONTAINERS))):
            self._tokens.append(id(value))
        if isinstance(value, CONTAINERS):
            self._visit_each(self._places_for(value).contents(value, label), label)
        elif isinstance(value, tuple):
            self._visit_each(tuple(value), label)
        if isinstance(value, nn.Module) and any(vars(value).get(name) for name in _BACKWARD_HOOKS):
            self.obstacle = "it hooks into the backward pass"
        self._tokens.append(id(kind))
        if -id(kind) not in self._seen:
            self._seen[-id(kind)] = len(self._seen), kind
            self._visit_class(kind, with_library=True)
        if namespace is not None:
            self._visit_namespace(namespace)
        for base in kind.__mro__:
            for name, member in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(member, MemberDescriptorType) and self._is_named(name):
                    self._visit(self.places.attribute(value, name), name)
        return None
