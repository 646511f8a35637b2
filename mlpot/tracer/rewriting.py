"""Compiling a function again from its source, after changes to its syntax tree.

Python gives an object no say in an `if` or a `for`, so the tracer can reach them only through the source.
"""

import __future__

import ast
import linecache
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import lru_cache
from types import CodeType

Function = ast.FunctionDef | ast.Lambda
# It changes the function in place, with those that are nested in it. New nodes need no line numbers.
Pass = Callable[[Function], None]


def rewritten(code: CodeType, passes: tuple[Pass, ...]) -> CodeType:
    """With the same file, lines, name and free variables. `code` itself if its source cannot be found."""
    # Code objects from different files can be equal.
    return _rewritten(code, code.co_filename, passes) if passes else code


@lru_cache(maxsize=4096)
def _rewritten(code: CodeType, file: str, passes: tuple[Pass, ...]) -> CodeType:
    flags = code.co_flags & __future__.annotations.compiler_flag
    try:
        found = _source("".join(linecache.getlines(file)), file, flags).find(code)
        if found is None:
            return code
        function = deepcopy(found[0])
        for change in passes:
            change(function)
        new = _compiled(function, found[1], code, flags)
    except (SyntaxError, RecursionError):
        return code
    return new if new.co_freevars == code.co_freevars else code


class _Source:
    def __init__(self, text: str, file: str, flags: int) -> None:
        self._file, self._flags, self._tree = file, flags, ast.parse(text)
        self._codes = self._codes_of(self._tree.body)
        self._functions: dict[tuple[int, str], list[tuple[Function, str | None, ast.stmt]]] = {}
        for statement in self._tree.body:
            for function, owner in _functions_in(statement, None):
                first = min(node.lineno for node in [function, *getattr(function, "decorator_list", ())])
                name = getattr(function, "name", "<lambda>")
                self._functions.setdefault((first, name), []).append((function, owner, statement))

    def find(self, code: CodeType) -> tuple[Function, str | None] | None:
        """Its definition and the name of the class around it, unless the file has been edited since."""
        candidates = self._functions.get((code.co_firstlineno, code.co_name), [])
        if len(candidates) > 1:
            spans = set(code.co_positions())
            candidates = [found for found in candidates if _span(found[0].body) in spans]
        if len(candidates) != 1:
            return None
        function, owner, statement = candidates[0]
        # A notebook compiles each statement alone, which gives other instructions.
        return (function, owner) if code in self._codes or code in self._codes_of([statement]) else None

    def _codes_of(self, statements: list[ast.stmt]) -> set[CodeType]:
        module = compile(ast.Module(statements, []), self._file, "exec", self._flags, dont_inherit=True)
        return set(_codes_in(module))


_source = lru_cache(maxsize=16)(_Source)


def _span(node: object) -> tuple[int | None, ...]:
    return tuple(getattr(node, name, -1) for name in ("lineno", "end_lineno", "col_offset", "end_col_offset"))


def _functions_in(node: ast.AST, owner: str | None) -> Iterator[tuple[Function, str | None]]:
    if isinstance(node, Function):
        yield node, owner
    for child in ast.iter_child_nodes(node):
        yield from _functions_in(child, node.name if isinstance(node, ast.ClassDef) else owner)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    """Each before those that are nested in it."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_in(constant)


def _compiled(function: Function, owner: str | None, code: CodeType, flags: int) -> CodeType:
    """Within a function that has its free variables, and a class that mangles private names alike."""
    # Defaults, decorators and annotations were evaluated when it was defined.
    arguments = function.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    if isinstance(function, ast.FunctionDef):
        # Under their own names, the function and the class would hide the globals that it refers to.
        function.name, function.decorator_list, function.returns = "_mlpot_function", [], None
    inner = f"class {'_' * 8}{owner}: pass" if owner else "pass"
    module = ast.parse(f"def outer({', '.join(code.co_freevars)}):\n {inner}")
    holder = module.body[0].body[0] if owner else module.body[0]  # type: ignore[attr-defined]
    holder.body = [function if isinstance(function, ast.FunctionDef) else ast.Expr(function)]  # type: ignore[union-attr]
    whole = compile(ast.fix_missing_locations(module), code.co_filename, "exec", flags, dont_inherit=True)
    new = list(_codes_in(whole))[2 if owner else 1]
    return new.replace(co_name=code.co_name, co_qualname=code.co_qualname)
