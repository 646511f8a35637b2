"""The text of a module that defines a notebook's function or class again, with all that it reads.

Cells run in any order and are edited, so they are not replayed. Each definition comes from its own cell, and
each constant, default and enclosed variable is written with the value that it has now.
"""

import ast
import inspect
import math
import sys
import sysconfig
from abc import ABC
from collections.abc import Collection
from functools import partial
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from mlpot.core.references import cells
from mlpot.errors import InputError
from mlpot.tracer.context import CALCULATORS, package_of

_BY_TEXT = ("eval", "exec", "globals")
_MOST_NUMBERS = 1_000_000


class Script:
    """Raises with the cause if `code` reads something that text cannot hold.

    Attributes:
        name: The variable that holds `code`.
        values: By variable, what the text must give.
        modules: Those that it imports.
    """

    def __init__(self, code: Any) -> None:
        self.values: dict[str, Any] = {}
        self.modules: set[str] = set()
        self._imports: set[str] = set()
        self._statements: list[str] = []
        self._variables: dict[int, str] = {}
        self._has_lazy_annotations = False
        try:
            self.name = self._expression(code)
        except RecursionError as error:
            raise InputError("it reads something that contains itself") from error
        if not self.name.isidentifier():
            expression, self.name = self.name, self._new_variable("function", code)
            self._statements.append(f"{self.name} = {expression}")

    @property
    def text(self) -> str:
        future = ["from __future__ import annotations"] * self._has_lazy_annotations
        return "\n\n".join(["\n".join(future + sorted(self._imports)), *self._statements]).lstrip() + "\n"

    def _bind_globals(self, codes: Collection[CodeType], namespace: dict[str, Any]) -> None:
        for code in codes:
            self._has_lazy_annotations |= bool(code.co_flags & cells.LAZY_ANNOTATIONS)
            for name in cells.globals_read(code):
                if name in namespace and name != "__name__":
                    try:
                        self._bind(name, namespace[name], code.co_names)
                    except InputError as error:
                        raise InputError(f"{code.co_name} reads `{name}`: {error}") from error
                elif name in _BY_TEXT:
                    raise InputError(f"{code.co_name} calls {name}(), so what it reads cannot be told")

    def _bind(self, name: str, value: Any, attributes: Collection[str]) -> None:
        if isinstance(value, ModuleType):
            self._import_parts(value, attributes)
        if name in self.values:
            if self.values[name] is not value:
                raise InputError("two notebooks give this name different values")
            return
        self.values[name] = value
        if (expression := self._expression(value, name)) != name:
            self._statements.append(f"{name} = {expression}")

    def _expression(self, value: Any, name: str | None = None) -> str:
        """What it takes for the expression to work is added first. `name` is one to import it under."""
        kind = type(value)
        if id(value) in self._variables:
            return self._variables[id(value)]
        if kind is float and not math.isfinite(value):
            return f"{'-' * (value < 0)}{self._imported(math)}.{abs(value)}"
        if value is None or value is ... or kind in (bool, int, float, complex, str, bytes, range):
            return repr(value)
        if kind in (list, tuple):
            items = ", ".join(map(self._expression, value))
            return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
        if kind in (set, frozenset):
            return f"{self._imported(kind)}([{', '.join(sorted(map(self._expression, value)))}])"
        if kind is dict:
            pairs = (f"{self._expression(key)}: {self._expression(item)}" for key, item in value.items())
            return "{" + ", ".join(pairs) + "}"
        if kind in (np.ndarray, torch.Tensor) or isinstance(value, np.generic):
            return self._array(value)
        if kind is partial:
            arguments, keywords = (
                self._expression((value.func, *value.args)),
                self._expression(value.keywords),
            )
            return f"{self._imported(partial)}(*{arguments}, **{keywords})"
        if kind is np.vectorize:
            options = {key: getattr(value, key) for key in ("pyfunc", "otypes", "excluded", "signature")}
            return f"{self._imported(np)}.vectorize(**{self._expression(options)})"
        if inspect.ismethod(value):
            return f"{self._expression(value.__self__)}.{value.__name__}"
        if isinstance(value, type) and cells.is_typed(value):
            return self._class(value)
        if _is_plain_object(value):
            return self._instance(value)
        function = cells.typed_function(value)
        return self._function(function, value) if function else self._imported(value, name)

    def _array(self, value: Any) -> str:
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
        if array.dtype.kind not in "biufcU" or array.dtype.char in "gG" or array.size > _MOST_NUMBERS:
            raise InputError(f"an array of {array.size:,} entries of type {array.dtype} cannot be stored")
        entries = self._expression(array.ravel().tolist())
        text = f"{self._imported(np)}.array({entries}, {array.dtype.str!r})"
        text += f".reshape({array.shape})" * (array.ndim != 1) + "[()]" * isinstance(value, np.generic)
        return f"{self._imported(torch)}.from_numpy({text})" if isinstance(value, torch.Tensor) else text

    def _function(self, function: FunctionType, value: Any) -> str:
        """`value` is the function, or what a library's decorators have made of it."""
        node, code = cells.definition_of(function), function.__code__
        # Any decorators further out are the notebook's own, and are stored as the closures that they made.
        written, layer = list(getattr(node, "decorator_list", ())), value
        decorators: list[ast.expr] = []
        while layer is not function:
            if not written:
                raise InputError(f"the {type(layer).__name__} around {code.co_name} is not written with an @")
            decorators, layer = [written.pop(), *decorators], cells.wrapped_by(layer)
        self._fix_signature(node, function)
        for decorator in decorators:
            self._bind_globals([compile(ast.unparse(decorator), "", "eval")], function.__globals__)
        enclosed = [self._expression(cell.cell_contents) for cell in function.__closure__ or ()]
        if id(value) in self._variables:
            return self._variables[id(value)]

        name = self._variable_for(value, code.co_name.strip("<>"), function.__globals__)
        if isinstance(node, ast.FunctionDef):
            node.name, node.decorator_list = name, decorators
        text = ast.unparse(node) if isinstance(node, ast.FunctionDef) else f"{name} = {ast.unparse(node)}"
        if enclosed:
            outer = ast.parse(f"def {name}({', '.join(code.co_freevars)}): return {name}").body[0]
            outer.body[:0] = ast.parse(text).body  # type: ignore[attr-defined]
            text = f"{ast.unparse(outer)}\n{name} = {name}({', '.join(enclosed)})"
        self._statements.append(text)
        attributes = {} if function.__name__ == name else {"__name__": function.__name__}
        for key, item in (attributes | (vars(function) if value is function else {})).items():
            self._statements.append(f"{name}.{key} = {self._expression(item)}")
        self._bind_globals(list(cells.codes_in(code)), function.__globals__)
        return name

    def _fix_signature(self, node: ast.FunctionDef | ast.Lambda, function: FunctionType) -> None:
        """Defaults and annotations were evaluated once, from variables that may since have changed."""
        arguments, keywords = node.args, function.__kwdefaults__ or {}
        arguments.defaults = [self._tree(value) for value in function.__defaults__ or ()]
        arguments.kw_defaults = [
            self._tree(keywords[each.arg]) if each.arg in keywords else None for each in arguments.kwonlyargs
        ]
        for each in ast.walk(arguments):
            if isinstance(each, ast.arg) and each.annotation is not None:
                annotation = function.__annotations__.get(each.arg)
                each.annotation = ast.Constant(getattr(annotation, "__name__", str(annotation)))
        if isinstance(node, ast.FunctionDef):
            node.returns = None

    def _class(self, kind: type) -> str:
        node, methods = cells.definition_of_class(kind), cells.typed_methods(kind)
        by_line, namespace = {each.__code__.co_firstlineno: each for each in methods}, methods[0].__globals__
        node.bases = [self._tree(base) for base in vars(kind).get("__orig_bases__", kind.__bases__)]
        constants = {name: value for name, value in vars(kind).items() if not hasattr(value, "__get__")}
        for part in node.body:
            if isinstance(part, ast.FunctionDef) and (line := cells.first_line(part)) in by_line:
                self._fix_signature(part, by_line[line])
            elif isinstance(part, ast.Assign) and (target := ast.unparse(part.targets[0])) in constants:
                part.value = self._tree(constants[target])
        # What the class statement itself reads must come before it, and what methods read may need the class.
        codes = list(cells.codes_in(compile(ast.unparse(node), "", "exec", dont_inherit=True)))
        self._bind_globals([code for code in codes if not code.co_flags & inspect.CO_NEWLOCALS], namespace)
        if id(kind) not in self._variables:
            node.name = self._variable_for(kind, kind.__name__, namespace)
            self._statements.append(ast.unparse(node))
            self._bind_globals([*codes, *(method.__code__ for method in methods)], namespace)
        return self._variables[id(kind)]

    def _instance(self, value: Any) -> str:
        kind = self._expression(type(value))
        if id(value) not in self._variables:
            name = self._new_variable("object", value)
            self._statements.append(f"{name} = {kind}.__new__({kind})")
            self._statements.append(f"{name}.__dict__.update({self._expression(vars(value))})")
        return self._variables[id(value)]

    def _tree(self, value: Any) -> ast.expr:
        return ast.parse(self._expression(value), mode="eval").body

    def _variable_for(self, value: Any, name: str, namespace: dict[str, Any]) -> str:
        """Its own name, unless a later cell has given that to something else."""
        if namespace.get(name) is not value or self.values.setdefault(name, value) is not value:
            return self._new_variable(name, value)
        return self._variables.setdefault(id(value), name)

    def _new_variable(self, hint: str, value: Any) -> str:
        name = self._variables[id(value)] = f"_{len(self._variables)}_{hint}"
        self.values[name] = value
        return name

    def _imported(self, value: Any, name: str | None = None) -> str:
        if isinstance(value, ModuleType) and _is_importable(value):
            module, own, statement = value.__name__, value.__name__, f"import {value.__name__}"
        else:
            module, own = _home_of(value), value.__name__
            statement = f"from {module} import {own}"
        name = name or f"_{statement.replace('.', ' ').replace(' ', '_')}"
        self._imports.add(statement if name == own else f"{statement} as {name}")
        self.modules.add(module)
        return name

    def _import_parts(self, package: ModuleType, attributes: Collection[str]) -> None:
        """Such as `scipy.special`, which the name `scipy` alone may not bring."""
        for attribute in attributes:
            part = vars(package).get(attribute)
            if isinstance(part, ModuleType) and part.__name__ == f"{package.__name__}.{attribute}":
                self._imported(part)
                self._import_parts(part, attributes)


def is_installed(module: ModuleType) -> bool:
    """False for a file of the user's own."""
    file = getattr(module, "__file__", None) or sysconfig.get_path("stdlib")
    return "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))


def _is_importable(module: Any) -> bool:
    return getattr(module, "__dict__", {}).get("__spec__") is not None and module.__name__ != "__main__"


def _is_plain_object(value: Any) -> bool:
    """Whether its dictionary is all its state, and is not a library's, which may lay it out anew."""
    kinds = [kind for kind in type(value).__mro__ if kind not in (object, ABC, SimpleNamespace)]
    return hasattr(value, "__dict__") and all(
        "__slots__" not in vars(kind) and (cells.is_typed(kind) or _is_users(kind.__module__))
        for kind in kinds
    )


def _is_users(name: str) -> bool:
    module: Any = sys.modules.get(name)
    return _is_importable(module) and (package_of(name) == CALCULATORS or not is_installed(module))


def _home_of(value: Any) -> str:
    """The module to import it from: a public one of its own package, which is the likeliest to last."""
    name = getattr(value, "__name__", None)
    package = str(getattr(value, "__module__", None) or "scipy").partition(".")[0]
    homes = [
        key
        for key, module in list(sys.modules.items())
        if isinstance(name, str) and _is_importable(module) and vars(module).get(name) is value
    ]
    if not homes:
        if isinstance(value, type | FunctionType | ModuleType):
            raise InputError(f"{name} can neither be imported nor be found in a cell")
        raise InputError(f"a {type(value).__name__} cannot be written as source")
    return min(
        homes,
        key=lambda key: (key.partition(".")[0] != package.lstrip("_"), "._" in f".{key}", len(key), key),
    )
