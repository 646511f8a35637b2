"""Code that was typed into a notebook, and the text that it came from, which IPython keeps in linecache."""

import __future__

import ast
import dis
import inspect
import linecache
import os
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from mlpot.errors import InputError

LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


def is_typed(code: Any) -> bool:
    """Whether no file defines this function, method or class, or the class of this object."""
    if isinstance(code, partial):
        return is_typed(code.func)
    if inspect.ismethod(code):
        return is_typed(code.__self__) or is_typed(code.__func__)
    if isinstance(code, type):
        return bool(typed_methods(code))
    return typed_function(code) is not None or is_typed(type(code))


def typed_function(value: Any) -> FunctionType | None:
    """`value` itself, or else the first such function beneath its decorators."""
    if isinstance(value, FunctionType):
        space, source = value.__globals__, value.__code__.co_filename
        if not (file := space.get("__file__")):
            if space.get("__name__") == "__main__" or space.get("__spec__") is None:
                return value
        # An editor that runs a script cell by cell may still name the script.
        elif space.get("__name__") == "__main__" and source != file and linecache.getlines(source):
            return None if os.path.abspath(source) == os.path.abspath(file) else value
    return typed_function(inner) if (inner := wrapped_by(value)) else None


def wrapped_by(value: Any) -> FunctionType | None:
    """The function inside what a library's decorator gives, such as numba's or `functools.cache`."""
    inner = getattr(value, "__dict__", {}).get("pyfunc" if isinstance(value, np.vectorize) else "__wrapped__")
    return inner if isinstance(inner, FunctionType) else None


def functions_in(member: Any) -> list[FunctionType]:
    """Of an entry in a class's dictionary, without any decorators."""
    parts = [member]
    if isinstance(member, property):
        parts = [member.fget, member.fset, member.fdel]
    elif isinstance(member, staticmethod | classmethod):
        parts = [member.__func__]
    inner = (inspect.unwrap(part) if wrapped_by(part) else part for part in parts)
    return [function for function in inner if isinstance(function, FunctionType)]


def typed_methods(kind: type) -> list[FunctionType]:
    """Not those that it inherits, nor those that a library makes from text, as for a dataclass."""
    functions = (function for member in vars(kind).values() for function in functions_in(member))
    own = [
        function
        for function in functions
        if function.__code__.co_filename != "<string>"
        and function.__globals__.get("__name__") == kind.__module__
    ]
    return own if all(map(typed_function, own)) else []


def definition_of(function: FunctionType) -> ast.FunctionDef | ast.Lambda:
    code = function.__code__
    found = [
        node
        for node in ast.walk(_statement_with([code]))
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and first_line(node) == code.co_firstlineno
    ]
    if len(found) != 1:
        raise InputError(f"{code.co_name} cannot be told from the other functions on its line")
    return found[0]


def definition_of_class(kind: type) -> ast.ClassDef:
    node = _statement_with([method.__code__ for method in typed_methods(kind)])
    if not isinstance(node, ast.ClassDef) or node.name != kind.__name__:
        raise InputError(f"the class {kind.__name__} is not defined at the top level of a cell")
    return node


def first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    return min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])


def _statement_with(codes: list[CodeType]) -> ast.stmt:
    """A fresh tree of the statement that compiles to just these, which proves that it is their source."""
    first = codes[0]
    try:
        cell = ast.parse("".join(linecache.getlines(first.co_filename))).body
    except SyntaxError:
        cell = []
    flags = first.co_flags & LAZY_ANNOTATIONS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    ends = (each for each in cell if (each.end_lineno or 0) >= first.co_firstlineno)
    if (statement := next(ends, None)) is None:
        raise InputError(f"Python has not kept the source of {first.co_qualname}")
    # IPython compiles a statement at a time. Within its whole cell, a statement may get other bytecode.
    for body in ([statement], cell):
        compiled = compile(ast.Module(body, []), first.co_filename, "exec", flags, dont_inherit=True)
        lacking = [code for code in codes if code not in list(codes_in(compiled))]
        if not lacking:
            return statement
    raise InputError(f"{lacking[0].co_qualname} is not what the text of its cell gives")


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Itself, and all that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def globals_read(code: CodeType) -> list[str]:
    """By this code itself, and not by what it defines."""
    steps = list(dis.get_instructions(code))
    own = {step.argval for step in steps if step.opname == "STORE_NAME"}
    return [s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME") and s.argval not in own]
