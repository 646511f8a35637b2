"""The nodes of which rewritten code is made."""

import ast
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from mlpot.tracer.control import queries

# The global that holds the `Hooks`. With underscores at both ends, so that no class mangles it.
HOOKS = "__mlpot__"
Block = list[ast.stmt]
FRAME = "_mlpot_frame"


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def call_of(owner: str, method: str, *args: Any) -> ast.Call:
    given = [each if isinstance(each, ast.AST) else ast.Constant(each) for each in args]
    return ast.Call(ast.Attribute(load(owner), method, ast.Load()), given, [])  # type: ignore[arg-type]


def hook(name: str, *args: Any) -> ast.Call:
    return call_of(HOOKS, name, *args)


def arguments(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr, *names: str) -> ast.Lambda:
    return ast.Lambda(arguments(*names), body)


def assign(names: Sequence[str], value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store()) for name in names], value)


def unbound() -> ast.expr:
    return ast.Attribute(load(HOOKS), "unbound", ast.Load())


def region(name: str, body: Block, **options: Any) -> ast.With:
    opening = call_of(FRAME, "region")
    opening.keywords = [ast.keyword(key, ast.Constant(value)) for key, value in options.items()]
    return ast.With([ast.withitem(opening, ast.Name(name, ast.Store()))], body)


def arrive(region: str) -> ast.stmt:
    return ast.Expr(call_of(region, "arrive"))


def if_alive(body: Block) -> Block:
    return [ast.If(ast.Attribute(load(FRAME), "alive", ast.Load()), body, [])] if body else []


def as_loaded(target: ast.expr) -> ast.expr:
    copy: Any = deepcopy(target)
    copy.ctx = ast.Load()
    return copy


def in_one_step(loop: ast.While) -> ast.stmt | None:
    """For `while x > limit: x -= step` and its mirror image, by which code wraps a coordinate into a box."""
    test, body = loop.test, loop.body[0]
    if isinstance(body, ast.Assign) and isinstance(value := body.value, ast.BinOp) and len(body.targets) == 1:
        is_update = ast.unparse(body.targets[0]) == ast.unparse(value.left)
        body = ast.AugAssign(body.targets[0], value.op, value.right) if is_update else body  # type: ignore[arg-type]
    if (
        len(loop.body) > 1
        or loop.orelse
        or not isinstance(body, ast.AugAssign)
        or queries.has(ast.Call, test, body)
    ):
        return None
    if (
        not isinstance(test, ast.Compare)
        or len(test.ops) > 1
        or ast.unparse(test.left) != ast.unparse(body.target)
    ):
        return None
    x, limit, step, kinds = (
        as_loaded(body.target),
        test.comparators[0],
        body.value,
        (type(test.ops[0]), type(body.op)),
    )
    holder = ast.unparse(x.value if isinstance(x, ast.Subscript) else x)
    if any(
        isinstance(node, ast.expr) and ast.unparse(node) == holder for node in queries.own_nodes(limit, step)
    ):
        return None
    if kinds not in [(ast.Gt, ast.Sub), (ast.GtE, ast.Sub), (ast.Lt, ast.Add), (ast.LtE, ast.Add)]:
        return None
    excess = ast.BinOp(x, ast.Sub(), limit) if kinds[1] is ast.Sub else ast.BinOp(limit, ast.Sub(), x)
    whole = ast.BinOp(
        hook("repeats", test, excess, step, kinds[0] in (ast.Gt, ast.Lt)), ast.Mult(), deepcopy(step)
    )
    is_in_place = isinstance(loop.body[0], ast.AugAssign)
    new: ast.stmt = (
        ast.AugAssign(body.target, body.op, whole)
        if is_in_place
        else ast.Assign([body.target], ast.BinOp(as_loaded(body.target), body.op, whole))
    )
    # Parsed again, so that no node is in it twice.
    new = ast.parse(ast.unparse(ast.fix_missing_locations(new))).body[0]
    for node in ast.walk(new):
        ast.copy_location(node, loop)
    return new
