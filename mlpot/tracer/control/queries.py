"""Questions about a function's syntax tree."""

import ast
from collections.abc import Iterator
from typing import Any

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_JUMPS = (ast.Return, ast.Break, ast.Continue)
SUSPENSIONS = (ast.Yield, ast.YieldFrom, ast.Await)
# They look at the frame that calls them.
_INTROSPECTION = ("super", "locals", "globals", "vars", "eval", "exec", "dir")


def depth(node: ast.AST) -> int:
    """At least as many blocks as its statements may lie within, once they are rewritten."""
    own = {ast.For: 2, ast.While: 2, ast.With: 1, ast.Try: 3}.get(type(node), 0)
    if isinstance(node, ast.For | ast.While):
        own += bool(jumps(*node.body) - {ast.Continue})
    inner = [
        depth(child) for child in ast.iter_child_nodes(node) if not isinstance(child, (*SCOPES, ast.expr))
    ]
    if isinstance(node, ast.If):
        if len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If):
            inner[-1] -= 2
        own = 2 if node.orelse else 1
    return own + max(inner, default=0)


def own_nodes(*nodes: ast.AST, apart: tuple[type, ...] = SCOPES) -> Iterator[ast.AST]:
    """The nodes and all within them, but nothing within those of the kinds that are apart."""
    for node in nodes:
        yield node
        if not isinstance(node, apart):
            yield from own_nodes(*ast.iter_child_nodes(node), apart=apart)


def has(kinds: Any, *nodes: ast.AST) -> bool:
    return any(isinstance(node, kinds) for node in own_nodes(*nodes))


def jumps(*nodes: ast.AST) -> set[type]:
    """The kinds of jump that leave these statements."""
    found: set[type] = set()
    for node in own_nodes(*nodes, apart=(*SCOPES, ast.For, ast.While, ast.expr)):
        if isinstance(node, ast.For | ast.While):
            found |= jumps(*node.body) & {ast.Return} | jumps(*node.orelse)
        elif isinstance(node, _JUMPS):
            found.add(type(node))
    return found


def introspects(node: ast.AST) -> bool:
    is_named = isinstance(node, ast.Call) and getattr(node.func, "id", None) in _INTROSPECTION
    return is_named and (not node.args or node.func.id in ("eval", "exec"))  # type: ignore[attr-defined]


def bound(*nodes: ast.AST) -> set[str]:
    """The names that they assign in their own scope."""
    names = set()
    in_comprehensions = {
        id(part)
        for node in own_nodes(*nodes)
        if isinstance(node, ast.comprehension)
        for part in ast.walk(node.target)
    }
    for node in own_nodes(*nodes):
        if (
            isinstance(node, ast.Name)
            and not isinstance(node.ctx, ast.Load)
            and id(node) not in in_comprehensions
        ):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.MatchMapping) and node.rest:
            names.add(node.rest)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.MatchAs | ast.MatchStar) and node.name:
            names.add(node.name)
    return names


def empty_lists(statement: ast.stmt) -> list[tuple[str, ast.AST]]:
    """Those that it gives a name, and no other."""
    pairs: list[tuple[ast.AST, ast.AST | None]] = []
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if not has(ast.Starred, statement):
            pairs += zip(targets, values, strict=False)
        case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
            pairs.append((target, value))
    return [(a.id, b) for a, b in pairs if isinstance(a, ast.Name) and isinstance(b, ast.List) and not b.elts]


def uses(name: str, statement: ast.stmt) -> int:
    return sum(isinstance(node, ast.Name) and node.id == name for node in ast.walk(statement))


def only_appends(name: str, statement: ast.stmt) -> bool:
    calls = [
        node.value
        for node in own_nodes(statement)
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    ]
    return sum(ast.unparse(call.func) == f"{name}.append" for call in calls) == uses(name, statement)


def only_silences(node: ast.With) -> bool:
    """Whether it only sets what to do about warnings, which is the same for all threads."""
    names = [ast.unparse(item.context_expr).partition("(")[0].rpartition(".")[2] for item in node.items]
    return all(name in ("errstate", "catch_warnings") for name in names)


def may_be_picked(items: ast.expr) -> bool:
    """Whether it can have items that may be absent."""
    if isinstance(items, ast.Call) and getattr(items.func, "id", None) == "range":
        return not all(isinstance(node, ast.Constant | ast.UnaryOp) for node in items.args)
    return not isinstance(items, ast.Tuple | ast.List | ast.Constant)


def can_wait(*nodes: ast.AST) -> bool:
    """Whether they mean the same within a `lambda`."""
    return not has((ast.NamedExpr, *SUSPENSIONS), *nodes) and not any(map(introspects, own_nodes(*nodes)))
