"""The pass that turns conditions, jumps, writes and calls into calls of `hooks`.

if r > cutoff:              with frame.region() as end:
    continue                    if end.enters(read(r) > cutoff):
total += 1 / r                      this_round.arrive()
                            if frame.alive:
                                total = updated("add", read(total), 1 / read(r))
"""

import ast
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import count, takewhile
from typing import Any

from mlpot.tracer.control.flow import OPEN_ENDED_ROUNDS
from mlpot.tracer.rewriting import Function

# The global that holds the `Hooks`. With underscores at both ends, so that no class mangles it.
HOOKS = "__mlpot__"
_NAMES = {ast.Mult: "mul", ast.Div: "truediv", ast.MatMult: "matmul"}
_NAMES |= {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}
_NAMES |= {
    kind: kind.__name__.lower()
    for kind in (ast.Add, ast.Sub, ast.Mod, ast.Pow, ast.FloorDiv, ast.LShift, ast.RShift)
}
OPERATORS = tuple(_NAMES.values())

_FRAME, _RESULT = "_mlpot_frame", "_mlpot_result"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_JUMPS = (ast.Return, ast.Break, ast.Continue)
_SUSPENSIONS = (ast.Yield, ast.YieldFrom, ast.Await)
# They look at the frame that calls them.
_INTROSPECTION = ("super", "locals", "globals", "vars", "eval", "exec", "dir")
# They use up a generator at once, so a list serves as well.
_TAKING_ALL = ("sum", "fsum", "prod", "min", "max", "sorted", "list")
Block = list[ast.stmt]


def with_masks(function: Function) -> None:
    _Rewriter(function, frozenset()).run()


def _depth(node: ast.AST) -> int:
    """At least as many blocks as its statements may lie within, once they are rewritten."""
    own = {ast.For: 2, ast.While: 2, ast.With: 1, ast.Try: 3}.get(type(node), 0)
    if isinstance(node, ast.For | ast.While):
        own += bool(_jumps(*node.body) - {ast.Continue})
    inner = [
        _depth(child) for child in ast.iter_child_nodes(node) if not isinstance(child, (*_SCOPES, ast.expr))
    ]
    if isinstance(node, ast.If):
        if len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If):
            inner[-1] -= 2
        own = 2 if node.orelse else 1
    return own + max(inner, default=0)


def _own(*nodes: ast.AST, apart: tuple[type, ...] = _SCOPES) -> Iterator[ast.AST]:
    """The nodes and all within them, but nothing within those of the kinds that are apart."""
    for node in nodes:
        yield node
        if not isinstance(node, apart):
            yield from _own(*ast.iter_child_nodes(node), apart=apart)


def _has(kinds: Any, *nodes: ast.AST) -> bool:
    return any(isinstance(node, kinds) for node in _own(*nodes))


def _jumps(*nodes: ast.AST) -> set[type]:
    """The kinds of jump that leave these statements."""
    found: set[type] = set()
    for node in _own(*nodes, apart=(*_SCOPES, ast.For, ast.While, ast.expr)):
        if isinstance(node, ast.For | ast.While):
            found |= _jumps(*node.body) & {ast.Return} | _jumps(*node.orelse)
        elif isinstance(node, _JUMPS):
            found.add(type(node))
    return found


def _introspects(node: ast.AST) -> bool:
    is_named = isinstance(node, ast.Call) and getattr(node.func, "id", None) in _INTROSPECTION
    return is_named and (not node.args or node.func.id in ("eval", "exec"))  # type: ignore[attr-defined]


def _bound(*nodes: ast.AST) -> set[str]:
    """The names that they assign in their own scope."""
    names = set()
    in_comprehensions = {
        id(part)
        for node in _own(*nodes)
        if isinstance(node, ast.comprehension)
        for part in ast.walk(node.target)
    }
    for node in _own(*nodes):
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


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _call(owner: str, method: str, *args: Any) -> ast.Call:
    given = [each if isinstance(each, ast.AST) else ast.Constant(each) for each in args]
    return ast.Call(ast.Attribute(_load(owner), method, ast.Load()), given, [])  # type: ignore[arg-type]


def _hook(name: str, *args: Any) -> ast.Call:
    return _call(HOOKS, name, *args)


def _arguments(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _thunk(body: ast.expr, *names: str) -> ast.Lambda:
    return ast.Lambda(_arguments(*names), body)


def _assign(names: Sequence[str], value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store()) for name in names], value)


def _unbound() -> ast.expr:
    return ast.Attribute(_load(HOOKS), "unbound", ast.Load())


def _region(name: str, body: Block, **options: Any) -> ast.With:
    opening = _call(_FRAME, "region")
    opening.keywords = [ast.keyword(key, ast.Constant(value)) for key, value in options.items()]
    return ast.With([ast.withitem(opening, ast.Name(name, ast.Store()))], body)


def _arrive(region: str) -> ast.stmt:
    return ast.Expr(_call(region, "arrive"))


def _if_alive(body: Block) -> Block:
    return [ast.If(ast.Attribute(_load(_FRAME), "alive", ast.Load()), body, [])] if body else []


def _loaded(target: ast.expr) -> ast.expr:
    copy: Any = deepcopy(target)
    copy.ctx = ast.Load()
    return copy


class _Rewriter(ast.NodeTransformer):
    """For one function. `lazy` are the variables of those around it that may hold an `Undecided`."""

    def __init__(self, function: Function, lazy: frozenset[str]) -> None:
        self._function, self._numbers = function, count()
        body = function.body if isinstance(function.body, list) else [function.body]
        nodes = list(_own(*body))
        self._shared = {
            name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names
        }
        self._variables = sorted(_bound(*body) - self._shared)
        inner = (part for node in nodes if isinstance(node, _SCOPES) for part in ast.walk(node))
        self._in_closures = {node.id for node in inner if isinstance(node, ast.Name)}
        self._has_frame = isinstance(function, ast.FunctionDef) and self._can_branch(nodes)
        self._lazy = lazy | frozenset(self._variables if self._has_frame else ())
        # For a region in each round of each loop. Python allows only twenty blocks within each other.
        self._has_room = _depth(function) < 19
        self._catches = any(isinstance(node, ast.Try) for node in nodes)
        # The empty lists that `_with_lists` has found.
        self._filled: set[ast.AST] = set()
        # The region at whose end each kind of jump arrives.
        self._targets: dict[type, str] = {}

    def _can_branch(self, nodes: list[ast.AST]) -> bool:
        """Otherwise its statements stay as they are, and ask for the values of their conditions."""
        for node in nodes:
            # Such an exit would run once, for one of the threads that pass it.
            has_exit = isinstance(node, ast.With) or getattr(node, "finalbody", None)
            if isinstance(node, (*_SUSPENSIONS, ast.TryStar)) or has_exit and _jumps(node):
                return False
            if _introspects(node) and node.func.id not in ("super", "globals"):  # type: ignore[attr-defined]
                return False
            if isinstance(node, ast.ExceptHandler) and node.name in self._variables:
                return False
        return any(isinstance(node, ast.If | ast.While | ast.For | ast.Assert | ast.Try) for node in nodes)

    def run(self) -> None:
        function = self._function
        # Each names the hooks, which shows that it has been rewritten.
        if isinstance(function, ast.Lambda):
            function.body = ast.BoolOp(ast.And(), [_load(HOOKS), self.visit(function.body)])
            return
        opening: Block = [ast.Expr(_load(HOOKS))]
        if function.name == "__init__" and function.args.args:
            opening.append(ast.Expr(_hook("begun", _load(function.args.args[0].arg))))
        if not self._has_frame:
            function.body = opening + self._block(function.body)
            return
        # Declarations go first, since the code that follows names the variables.
        opening[:0] = [node for node in _own(*function.body) if isinstance(node, ast.Global | ast.Nonlocal)]
        given = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        if unbound := [name for name in self._variables if name not in given]:
            opening.append(_assign(unbound, _unbound()))
        names = [*self._variables, _RESULT]
        stores = ast.Tuple([ast.Name(name, ast.Store()) for name in names], ast.Store())
        putting = [ast.Nonlocal(names), ast.Assign([stores], _load("_mlpot_values"))]
        get = _thunk(ast.Tuple([_load(name) for name in names], ast.Load()))
        self._targets[ast.Return] = end = self._new_name()
        function.body = [
            *opening,
            _assign([_RESULT], ast.Constant(None)),
            ast.FunctionDef("_mlpot_put", _arguments("_mlpot_values"), putting, []),
            _assign([_FRAME], _hook("frame", get, _load("_mlpot_put"))),
            _region(end, self._block(function.body), catches=self._catches),
            ast.Return(_hook("read", _load(_RESULT))),
        ]

    def _new_name(self) -> str:
        return f"_mlpot_{next(self._numbers)}"

    def _block(self, statements: Sequence[ast.stmt]) -> Block:
        """What follows a statement that may jump runs only if a thread is left."""
        parts: list[Block] = [[]]
        for statement in self._with_lists(statements) if self._has_frame else statements:
            jumps = self._has_frame and _jumps(statement)
            is_plain = isinstance(statement, ast.Assign | ast.AugAssign | ast.Global | ast.Nonlocal)
            header = statement.target if isinstance(statement, ast.For) else statement
            if (
                not is_plain
                and self._shared
                and self._shared & _bound(header)
                and not hasattr(header, "test")
            ):
                parts[-1].append(ast.Expr(_hook("settle")))
            new = self.visit(statement)
            parts[-1] += [
                ast.copy_location(each, statement) for each in (new if type(new) is list else [new])
            ]
            parts += [[]] if jumps else []
        return parts[0] + [each for part in parts[1:] for each in _if_alive(part)]

    def _with_lists(self, statements: Sequence[ast.stmt]) -> Block:
        """A list that is only appended to while it is filled can have items that may be absent."""
        block = list(statements)
        for start, opening in reversed(list(enumerate(statements))):
            for name, empty in _empty_lists(opening):
                filling = list(takewhile(partial(_only_appends, name), block[start + 1 :]))
                while filling and not _uses(name, filling[-1]):
                    filling.pop()
                if (
                    _has((ast.If, ast.For, ast.While), *filling)
                    and name not in self._shared | self._in_closures
                ):
                    self._filled.add(empty)
                    closing = _assign([name], _hook("finished", _load(name)))
                    block.insert(start + 1 + len(filling), ast.copy_location(closing, opening))
        return block

    def generic_visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case):
            return super().generic_visit(node)
        blocks = {
            name: getattr(node, name) for name in ("body", "orelse", "finalbody") if hasattr(node, name)
        }
        for name in blocks:
            setattr(node, name, [])
        super().generic_visit(node)
        for name, block in blocks.items():
            setattr(node, name, self._block(block))
        if isinstance(node, ast.Try) and self._has_frame:
            node.orelse = _if_alive(node.orelse)
        return node

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.pattern):
            return node
        new = super().visit(node)
        return ast.copy_location(new, node) if isinstance(new, ast.expr) else new

    # Scopes

    def visit_FunctionDef(self, node: Function) -> ast.AST:
        self.generic_visit(node.args)
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = [self.visit(each) for each in node.decorator_list]
        _Rewriter(node, self._lazy).run()
        return node

    visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: Any) -> ast.AST:
        """Its body is no function, so only its methods are rewritten, and the variables that it reads."""
        for part in list(_own(*ast.iter_child_nodes(node))):
            if isinstance(part, Function):
                self.visit(part)
        return _Reads(self._lazy).generic_visit(node)

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        return ast.Pass() if self._has_frame else node

    visit_Nonlocal = visit_Global

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return _Reads(self._lazy).visit_Name(node)

    # Conditions and jumps

    def visit_If(self, node: ast.If) -> Any:
        if not self._has_frame:
            return self.generic_visit(node)
        end, body, rest = self._new_name(), [], [node]
        if not node.orelse:
            return _region(
                end, [ast.If(_call(end, "enters", self._test(node.test)), self._block(node.body), [])]
            )
        # In a row, since Python allows only twenty blocks within each other.
        while len(rest) == 1 and isinstance(clause := rest[0], ast.If):
            other, rest = self._new_name(), clause.orelse  # type: ignore[assignment]
            test = _call(other, "enters", self._test(clause.test))
            side = _region(other, [ast.If(test, [*self._block(clause.body), _arrive(end)], [])])
            body += _if_alive([ast.copy_location(side, clause)])
        return _region(end, body + _if_alive(self._block(rest)))

    def visit_Assert(self, node: ast.Assert) -> Any:
        failing = ast.copy_location(ast.Assert(ast.Constant(False), node.msg), node)
        if isinstance(node.test, ast.Constant):
            return [ast.Expr(_hook("refuse")), self.generic_visit(node)] if not node.test.value else node
        return self.visit_If(ast.If(ast.UnaryOp(ast.Not(), node.test), [failing], []))

    def visit_Raise(self, node: ast.Raise) -> Block:
        return [ast.Expr(_hook("refuse")), self.generic_visit(node)]

    def visit_Return(self, node: ast.Return) -> Any:
        if not self._has_frame:
            return self.generic_visit(node)
        value = self.visit(node.value) if node.value else ast.Constant(None)
        return [_assign([_RESULT], value), _arrive(self._targets[ast.Return])]

    def visit_Break(self, node: ast.stmt) -> ast.stmt:
        return _arrive(self._targets[type(node)]) if self._has_frame else node

    visit_Continue = visit_Break

    def visit_For(self, node: ast.For) -> Any:
        is_named, end = isinstance(node.iter, ast.Name | ast.Attribute), self._new_name()
        leaves = _jumps(*node.body) - {ast.Continue} if self._has_frame else set()
        items = self.visit(node.iter)
        items = _call(end, "over", items) if is_named and ast.Break in leaves else items
        if self._has_frame and self._has_room and _may_be_picked(node.iter):
            flag, item = self._new_name(), self._new_name()
            taking = ast.copy_location(ast.Assign([node.target], _load(item)), node)
            node.target = ast.Tuple([ast.Name(name, ast.Store()) for name in (flag, item)], ast.Store())
            node.iter, node.body = _hook("rounds", items), [taking, *node.body]
            self._loop(node, end, bool(leaves), _load(flag))
        else:
            node.target, node.iter = self.visit(node.target), _hook("loop", items)
            self._loop(node, end, bool(leaves))
        return _region(end, [node]) if leaves else node

    def visit_While(self, node: ast.While) -> Any:
        if not self._has_frame:
            return self.generic_visit(node)
        in_one_step, end = _in_one_step(node), self._new_name()
        # A thread that leaves by the test under a mask would miss the `else`.
        options = {"rounds": OPEN_ENDED_ROUNDS} if isinstance(node.test, ast.Constant) else {}
        options = {"rounds": 0} if node.orelse else options
        first_test, node.test = deepcopy(node.test), _call(end, "repeats", self._test(node.test))
        self._loop(node, end, True)
        loop = _region(end, [node], **options)
        if in_one_step is None:
            return loop
        return ast.If(_hook("is_unknown", self.visit(first_test)), self._block([in_one_step]), [loop])

    def _loop(self, node: ast.For | ast.While, end: str, may_stop: bool, flag: Any = None) -> None:
        """Each round runs only where `flag` holds."""
        outer, this_round = self._targets, self._new_name()
        continues = self._has_frame and ast.Continue in _jumps(*node.body)
        self._targets = outer | {ast.Break: end, ast.Continue: this_round}
        body = self._block(node.body)
        self._targets = outer
        body = body if flag is None else [ast.If(_call(this_round, "enters", flag), body, [])]
        node.body = [_region(this_round, body)] if continues or flag is not None else body
        node.body += [ast.If(_call(end, "stops"), [ast.Break()], [])] if may_stop else []
        node.orelse = self._block(node.orelse)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        """As functions within each other. Each binds its target by a comprehension of one item."""
        parts = [node.elt, *node.generators]
        is_plain = not any(each.ifs or _may_be_picked(each.iter) for each in node.generators)
        # A function made in it would no longer share one variable with those of the other rounds.
        if is_plain or not _can_wait(*parts) or _has(ast.Lambda, node.elt):
            return self.visit_List(node)
        result, item = self._new_name(), self._new_name()
        step: ast.expr = _call(result, "append", self.visit(node.elt))
        for each in reversed(node.generators):
            for test in reversed(each.ifs):
                step = _hook("only_if", _hook("truth", self._test(test)), _thunk(step))
            binding = ast.comprehension(self.visit(each.target), ast.Tuple([_load(item)], ast.Load()), [], 0)
            step = _hook("for_each", self.visit(each.iter), _thunk(ast.ListComp(step, [binding]), item))
        return _hook("gathered", _thunk(step, result))

    # Expressions with conditions

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth counts, so that `and` and `or` give flags."""
        if isinstance(node, ast.BoolOp) and _can_wait(*node.values[1:]):
            return self._lazily(node.op, [_hook("truth", self._test(each)) for each in node.values])
        return self.visit(node)

    def _lazily(self, operator: ast.boolop, values: list[Any]) -> ast.expr:
        first, *rest = values
        name = "both" if isinstance(operator, ast.And) else "one"
        return _hook(name, first, _thunk(self._lazily(operator, rest))) if rest else first

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not _can_wait(*node.values[1:]):
            return self.generic_visit(node)
        return self._lazily(node.op, [self.visit(each) for each in node.values])

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _can_wait(node.body, node.orelse):
            return self.generic_visit(node)
        return _hook(
            "choose", self._test(node.test), *(_thunk(self.visit(x)) for x in (node.body, node.orelse))
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        is_not = isinstance(node.op, ast.Not)
        return _hook("negation", self._test(node.operand)) if is_not else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1 and _can_wait(*node.comparators[1:]):
            names = self._new_name(), self._new_name()
            first = ast.Compare(_load(names[0]), node.ops[:1], [_load(names[1])])
            rest = ast.copy_location(ast.Compare(_load(names[1]), node.ops[1:], node.comparators[1:]), node)
            chain = _thunk(_hook("both", first, _thunk(self.visit(rest))), *names)
            return ast.Call(chain, [self.visit(node.left), self.visit(node.comparators[0])], [])
        self.generic_visit(node)
        if (
            isinstance(node.ops[0], ast.Is | ast.IsNot)
            and type(getattr(node.comparators[0], "value", 0)) is bool
        ):
            node.left = _hook("identity", node.left)
        return node

    # Effects

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_left = _introspects(node) or getattr(getattr(node.func, "value", None), "id", None) == HOOKS
        if getattr(node.func, "attr", None) == "sort" and not node.args:
            node.func, node.args = _hook("sort").func, [node.func.value]  # type: ignore[attr-defined]
            return self.generic_visit(node)
        is_math = getattr(getattr(node.func, "value", None), "id", None) == "math"
        name = getattr(node.func, "attr" if is_math else "id", None)
        if name in _TAKING_ALL and node.args and isinstance(first := node.args[0], ast.GeneratorExp):
            node.args[0] = ast.copy_location(ast.ListComp(first.elt, first.generators), first)
        if name in ("any", "all") and node.args and isinstance(first := node.args[0], ast.GeneratorExp):
            node.args[0] = self._searched(first)
        self.generic_visit(node)
        node.func = node.func if is_left else ast.copy_location(_hook("callee", node.func), node.func)
        return node

    def _searched(self, node: ast.GeneratorExp) -> ast.expr:
        """It stays a generator, of which a search may use only a part, unless its items may be absent."""
        outermost = node.generators[0]
        if not isinstance(outermost.iter, ast.Name) or not _can_wait(node):
            return node
        whole = deepcopy(ast.ListComp(node.elt, node.generators))
        return ast.copy_location(ast.IfExp(_hook("is_picked", deepcopy(outermost.iter)), whole, node), node)

    def visit_List(self, node: ast.expr) -> ast.AST:
        if node in self._filled:
            return _hook("new_list")
        is_new = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        return _hook("made", self.generic_visit(node)) if is_new else self.generic_visit(node)

    visit_Dict = visit_Set = visit_DictComp = visit_SetComp = visit_GeneratorExp = visit_List

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _hook("target" if isinstance(node.ctx, ast.Store) else "about_to_change", node.value)
        return node

    visit_Attribute = visit_Subscript

    def visit_Assign(self, node: ast.Assign) -> Any:
        if not self._shared & _bound(node):
            return self.generic_visit(node)
        if len(node.targets) > 1 or not isinstance(target := node.targets[0], ast.Name):
            return [ast.Expr(_hook("settle")), self.generic_visit(node)]
        return self._set(target.id, self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        name = node.target.id
        return self._set(
            name, _hook("updated", _NAMES[type(node.op)], self.visit(_load(name)), self.visit(node.value))
        )

    def _set(self, name: str, value: ast.expr) -> ast.Assign:
        is_shared = name in self._shared
        return _assign(
            [name], _hook("stored", value, _thunk(self.visit(_load(name)))) if is_shared else value
        )

    def visit_Delete(self, node: ast.Delete) -> Block:
        """A variable keeps a value, since a thread is saved by reading them all."""
        statements: Block = []
        for target in node.targets:
            if isinstance(target, ast.Tuple | ast.List):
                statements += self.visit_Delete(ast.Delete(target.elts))
            elif isinstance(target, ast.Name) and target.id in self._lazy:
                statements.append(_assign([target.id], _unbound()))
            else:
                statements.append(ast.Delete([self.visit(target)]))
        return statements


class _Reads(ast.NodeTransformer):
    def __init__(self, lazy: frozenset[str]) -> None:
        self._lazy = lazy

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return _hook("read", node) if node.id in self._lazy and isinstance(node.ctx, ast.Load) else node

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_Lambda = visit_FunctionDef


def _empty_lists(statement: ast.stmt) -> list[tuple[str, ast.AST]]:
    """Those that it gives a name, and no other."""
    pairs: list[tuple[ast.AST, ast.AST | None]] = []
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if not _has(ast.Starred, statement):
            pairs += zip(targets, values, strict=False)
        case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
            pairs.append((target, value))
    return [(a.id, b) for a, b in pairs if isinstance(a, ast.Name) and isinstance(b, ast.List) and not b.elts]


def _uses(name: str, statement: ast.stmt) -> int:
    return sum(isinstance(node, ast.Name) and node.id == name for node in ast.walk(statement))


def _only_appends(name: str, statement: ast.stmt) -> bool:
    calls = [
        node.value
        for node in _own(statement)
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    ]
    return sum(ast.unparse(call.func) == f"{name}.append" for call in calls) == _uses(name, statement)


def _may_be_picked(items: ast.expr) -> bool:
    """Whether it can have items that may be absent."""
    if isinstance(items, ast.Call) and getattr(items.func, "id", None) == "range":
        return not all(isinstance(node, ast.Constant | ast.UnaryOp) for node in items.args)
    return not isinstance(items, ast.Tuple | ast.List | ast.Constant)


def _can_wait(*nodes: ast.AST) -> bool:
    """Whether they mean the same within a `lambda`."""
    return not _has((ast.NamedExpr, *_SUSPENSIONS), *nodes) and not any(map(_introspects, _own(*nodes)))


def _in_one_step(loop: ast.While) -> ast.stmt | None:
    """For `while x > limit: x -= step` and its mirror image, by which code wraps a coordinate into a box."""
    test, body = loop.test, loop.body[0]
    if isinstance(body, ast.Assign) and isinstance(value := body.value, ast.BinOp) and len(body.targets) == 1:
        is_update = ast.unparse(body.targets[0]) == ast.unparse(value.left)
        body = ast.AugAssign(body.targets[0], value.op, value.right) if is_update else body  # type: ignore[arg-type]
    if len(loop.body) > 1 or loop.orelse or not isinstance(body, ast.AugAssign) or _has(ast.Call, test, body):
        return None
    if (
        not isinstance(test, ast.Compare)
        or len(test.ops) > 1
        or ast.unparse(test.left) != ast.unparse(body.target)
    ):
        return None
    x, limit, step, kinds = (
        _loaded(body.target),
        test.comparators[0],
        body.value,
        (type(test.ops[0]), type(body.op)),
    )
    holder = ast.unparse(x.value if isinstance(x, ast.Subscript) else x)
    if any(isinstance(node, ast.expr) and ast.unparse(node) == holder for node in _own(limit, step)):
        return None
    if kinds not in [(ast.Gt, ast.Sub), (ast.GtE, ast.Sub), (ast.Lt, ast.Add), (ast.LtE, ast.Add)]:
        return None
    excess = ast.BinOp(x, ast.Sub(), limit) if kinds[1] is ast.Sub else ast.BinOp(limit, ast.Sub(), x)
    whole = ast.BinOp(
        _hook("repeats", test, excess, step, kinds[0] in (ast.Gt, ast.Lt)), ast.Mult(), deepcopy(step)
    )
    is_in_place = isinstance(loop.body[0], ast.AugAssign)
    new = (
        ast.AugAssign(body.target, body.op, whole)
        if is_in_place
        else ast.Assign([body.target], ast.BinOp(_loaded(body.target), body.op, whole))
    )
    # Parsed again, so that no node is in it twice.
    new = ast.parse(ast.unparse(ast.fix_missing_locations(new))).body[0]
    for node in ast.walk(new):
        ast.copy_location(node, loop)
    return new
