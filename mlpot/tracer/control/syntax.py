"""The pass that turns conditions, jumps, writes and calls into calls of `hooks`.

if r > cutoff:              with frame.region() as end:
    continue                    if end.enters(read(r) > cutoff):
total += 1 / r                      this_round.arrive()
                            if frame.alive:
                                total = updated("add", read(total), 1 / read(r))
"""

import ast
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from itertools import count, takewhile
from typing import Any

from mlpot.tracer.control import build, queries
from mlpot.tracer.control.build import HOOKS, Block
from mlpot.tracer.control.flow import OPEN_ENDED_ROUNDS
from mlpot.tracer.rewriting import Function

_NAMES = {ast.Mult: "mul", ast.Div: "truediv", ast.MatMult: "matmul"}
_NAMES |= {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}
_NAMES |= {
    kind: kind.__name__.lower()
    for kind in (ast.Add, ast.Sub, ast.Mod, ast.Pow, ast.FloorDiv, ast.LShift, ast.RShift)
}
OPERATORS = tuple(_NAMES.values())

_RESULT = "_mlpot_result"
# They use up a generator at once, so a list serves as well.
_TAKING_ALL = ("sum", "fsum", "prod", "min", "max", "sorted", "list")


def with_masks(function: Function) -> None:
    _Rewriter(function, frozenset()).run()


class _Rewriter(ast.NodeTransformer):
    """For one function. `lazy` are the variables of those around it that may hold an `Undecided`."""

    def __init__(self, function: Function, lazy: frozenset[str]) -> None:
        self._function, self._numbers = function, count()
        body = function.body if isinstance(function.body, list) else [function.body]
        nodes = list(queries.own_nodes(*body))
        self._shared = {
            name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names
        }
        self._variables = sorted(queries.bound(*body) - self._shared)
        inner = (part for node in nodes if isinstance(node, queries.SCOPES) for part in ast.walk(node))
        self._in_closures = {node.id for node in inner if isinstance(node, ast.Name)}
        self._has_frame = isinstance(function, ast.FunctionDef) and self._can_branch(nodes)
        self._lazy = lazy | frozenset(self._variables if self._has_frame else ())
        # For a region in each round of each loop. Python allows only twenty blocks within each other.
        self._has_room = queries.depth(function) < 19
        self._catches = any(isinstance(node, ast.Try) for node in nodes)
        # The empty lists that `_with_lists` has found.
        self._filled: set[ast.AST] = set()
        # The region at whose end each kind of jump arrives.
        self._targets: dict[type, str] = {}

    def _can_branch(self, nodes: list[ast.AST]) -> bool:
        """Otherwise its statements stay as they are, and ask for the values of their conditions."""
        for node in nodes:
            # Such an exit would run once, for one of the threads that pass it.
            has_exit = (
                isinstance(node, ast.With)
                and not queries.only_silences(node)
                or getattr(node, "finalbody", None)
            )
            if isinstance(node, (*queries.SUSPENSIONS, ast.TryStar)) or has_exit and queries.jumps(node):
                return False
            if queries.introspects(node) and node.func.id not in ("super", "globals"):  # type: ignore[attr-defined]
                return False
            if isinstance(node, ast.ExceptHandler) and node.name in self._variables:
                return False
        return any(isinstance(node, ast.If | ast.While | ast.For | ast.Assert | ast.Try) for node in nodes)

    def run(self) -> None:
        function = self._function
        # Each names the hooks, which shows that it has been rewritten.
        if isinstance(function, ast.Lambda):
            function.body = ast.BoolOp(ast.And(), [build.load(HOOKS), self.visit(function.body)])
            return
        opening: Block = [ast.Expr(build.load(HOOKS))]
        if function.name == "__init__" and function.args.args:
            opening.append(ast.Expr(build.hook("begun", build.load(function.args.args[0].arg))))
        if not self._has_frame:
            function.body = opening + self._block(function.body)
            return
        # Declarations go first, since the code that follows names the variables.
        opening[:0] = [
            node for node in queries.own_nodes(*function.body) if isinstance(node, ast.Global | ast.Nonlocal)
        ]
        given = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        if unbound := [name for name in self._variables if name not in given]:
            opening.append(build.assign(unbound, build.unbound()))
        names = [*self._variables, _RESULT]
        stores = ast.Tuple([ast.Name(name, ast.Store()) for name in names], ast.Store())
        putting = [ast.Nonlocal(names), ast.Assign([stores], build.load("_mlpot_values"))]
        get = build.thunk(ast.Tuple([build.load(name) for name in names], ast.Load()))
        self._targets[ast.Return] = end = self._new_name()
        function.body = [
            *opening,
            build.assign([_RESULT], ast.Constant(None)),
            ast.FunctionDef("_mlpot_put", build.arguments("_mlpot_values"), putting, []),
            build.assign([build.FRAME], build.hook("frame", get, build.load("_mlpot_put"))),
            build.region(end, self._block(function.body), catches=self._catches),
            ast.Return(build.hook("result", build.load(_RESULT))),
        ]

    def _new_name(self) -> str:
        return f"_mlpot_{next(self._numbers)}"

    def _block(self, statements: Sequence[ast.stmt]) -> Block:
        """What follows a statement that may jump runs only if a thread is left."""
        parts: list[Block] = [[]]
        for statement in self._with_lists(statements) if self._has_frame else statements:
            jumps = self._has_frame and queries.jumps(statement)
            is_plain = isinstance(statement, ast.Assign | ast.AugAssign | ast.Global | ast.Nonlocal)
            header = statement.target if isinstance(statement, ast.For) else statement
            if (
                not is_plain
                and self._shared
                and self._shared & queries.bound(header)
                and not hasattr(header, "test")
            ):
                parts[-1].append(ast.Expr(build.hook("settle")))
            new = self.visit(statement)
            parts[-1] += [
                ast.copy_location(each, statement) for each in (new if type(new) is list else [new])
            ]
            parts += [[]] if jumps else []
        return parts[0] + [each for part in parts[1:] for each in build.if_alive(part)]

    def _with_lists(self, statements: Sequence[ast.stmt]) -> Block:
        """A list that is only appended to while it is filled can have items that may be absent."""
        block = list(statements)
        for start, opening in reversed(list(enumerate(statements))):
            for name, empty in queries.empty_lists(opening):
                filling = list(takewhile(partial(queries.only_appends, name), block[start + 1 :]))
                while filling and not queries.uses(name, filling[-1]):
                    filling.pop()
                if (
                    queries.has((ast.If, ast.For, ast.While), *filling)
                    and name not in self._shared | self._in_closures
                ):
                    self._filled.add(empty)
                    closing = build.assign([name], build.hook("finished", build.load(name)))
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
            node.orelse = build.if_alive(node.orelse)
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
        for part in list(queries.own_nodes(*ast.iter_child_nodes(node))):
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
            return build.region(
                end, [ast.If(build.call_of(end, "enters", self._test(node.test)), self._block(node.body), [])]
            )
        # In a row, since Python allows only twenty blocks within each other.
        while len(rest) == 1 and isinstance(clause := rest[0], ast.If):
            other, rest = self._new_name(), clause.orelse  # type: ignore[assignment]
            test = build.call_of(other, "enters", self._test(clause.test))
            side = build.region(other, [ast.If(test, [*self._block(clause.body), build.arrive(end)], [])])
            body += build.if_alive([ast.copy_location(side, clause)])
        return build.region(end, body + build.if_alive(self._block(rest)))

    def visit_Assert(self, node: ast.Assert) -> Any:
        failing = ast.copy_location(ast.Assert(ast.Constant(False), node.msg), node)
        if isinstance(node.test, ast.Constant):
            return [ast.Expr(build.hook("refuse")), self.generic_visit(node)] if not node.test.value else node
        return self.visit_If(ast.If(ast.UnaryOp(ast.Not(), node.test), [failing], []))

    def visit_Raise(self, node: ast.Raise) -> Block:
        return [ast.Expr(build.hook("refuse")), self.generic_visit(node)]

    def visit_Return(self, node: ast.Return) -> Any:
        if not self._has_frame:
            return self.generic_visit(node)
        value = self.visit(node.value) if node.value else ast.Constant(None)
        value = build.hook("returned", value) if isinstance(node.value, ast.List | ast.Dict) else value
        return [build.assign([_RESULT], value), build.arrive(self._targets[ast.Return])]

    def visit_Break(self, node: ast.stmt) -> ast.stmt:
        return build.arrive(self._targets[type(node)]) if self._has_frame else node

    visit_Continue = visit_Break

    def visit_For(self, node: ast.For) -> Any:
        is_named, end = isinstance(node.iter, ast.Name | ast.Attribute), self._new_name()
        leaves = queries.jumps(*node.body) - {ast.Continue} if self._has_frame else set()
        items = self.visit(node.iter)
        items = build.call_of(end, "over", items) if is_named and ast.Break in leaves else items
        if self._has_frame and self._has_room and queries.may_be_picked(node.iter):
            flag, item = self._new_name(), self._new_name()
            taking = ast.copy_location(ast.Assign([node.target], build.load(item)), node)
            node.target = ast.Tuple([ast.Name(name, ast.Store()) for name in (flag, item)], ast.Store())
            node.iter, node.body = build.hook("rounds", items), [taking, *node.body]
            self._loop(node, end, bool(leaves), build.load(flag))
        else:
            node.target, node.iter = self.visit(node.target), build.hook("loop", items)
            self._loop(node, end, bool(leaves))
        return build.region(end, [node]) if leaves else node

    def visit_While(self, node: ast.While) -> Any:
        if not self._has_frame:
            return self.generic_visit(node)
        in_one_step, end = build.in_one_step(node), self._new_name()
        # A thread that leaves by the test under a mask would miss the `else`.
        options = {"rounds": OPEN_ENDED_ROUNDS} if isinstance(node.test, ast.Constant) else {}
        options = {"rounds": 0} if node.orelse else options
        first_test, node.test = deepcopy(node.test), build.call_of(end, "repeats", self._test(node.test))
        self._loop(node, end, True)
        loop = build.region(end, [node], **options)
        if in_one_step is None:
            return loop
        return ast.If(build.hook("is_unknown", self.visit(first_test)), self._block([in_one_step]), [loop])

    def _loop(self, node: ast.For | ast.While, end: str, may_stop: bool, flag: Any = None) -> None:
        """Each round runs only where `flag` holds."""
        outer, this_round = self._targets, self._new_name()
        continues = self._has_frame and ast.Continue in queries.jumps(*node.body)
        self._targets = outer | {ast.Break: end, ast.Continue: this_round}
        body = self._block(node.body)
        self._targets = outer
        body = body if flag is None else [ast.If(build.call_of(this_round, "enters", flag), body, [])]
        node.body = [build.region(this_round, body)] if continues or flag is not None else body
        node.body += [ast.If(build.call_of(end, "stops"), [ast.Break()], [])] if may_stop else []
        node.orelse = self._block(node.orelse)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        """As functions within each other. Each binds its target by a comprehension of one item."""
        parts = [node.elt, *node.generators]
        is_plain = not any(each.ifs or queries.may_be_picked(each.iter) for each in node.generators)
        # A function made in it would no longer share one variable with those of the other rounds.
        if is_plain or not queries.can_wait(*parts) or queries.has(ast.Lambda, node.elt):
            return self.visit_List(node)
        result, item = self._new_name(), self._new_name()
        step: ast.expr = build.call_of(result, "append", self.visit(node.elt))
        for each in reversed(node.generators):
            for test in reversed(each.ifs):
                step = build.hook("only_if", build.hook("truth", self._test(test)), build.thunk(step))
            binding = ast.comprehension(
                self.visit(each.target), ast.Tuple([build.load(item)], ast.Load()), [], 0
            )
            step = build.hook(
                "for_each", self.visit(each.iter), build.thunk(ast.ListComp(step, [binding]), item)
            )
        return build.hook("gathered", build.thunk(step, result))

    # Expressions with conditions

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth counts, so that `and` and `or` give flags."""
        if isinstance(node, ast.BoolOp) and queries.can_wait(*node.values[1:]):
            return self._lazily(node.op, [build.hook("truth", self._test(each)) for each in node.values])
        return self.visit(node)

    def _lazily(self, operator: ast.boolop, values: list[Any]) -> ast.expr:
        first, *rest = values
        name = "both" if isinstance(operator, ast.And) else "one"
        return build.hook(name, first, build.thunk(self._lazily(operator, rest))) if rest else first

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not queries.can_wait(*node.values[1:]):
            return self.generic_visit(node)
        return self._lazily(node.op, [self.visit(each) for each in node.values])

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not queries.can_wait(node.body, node.orelse):
            return self.generic_visit(node)
        return build.hook(
            "choose", self._test(node.test), *(build.thunk(self.visit(x)) for x in (node.body, node.orelse))
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        is_not = isinstance(node.op, ast.Not)
        return build.hook("negation", self._test(node.operand)) if is_not else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1 and queries.can_wait(*node.comparators[1:]):
            names = self._new_name(), self._new_name()
            first = ast.Compare(build.load(names[0]), node.ops[:1], [build.load(names[1])])
            rest = ast.copy_location(
                ast.Compare(build.load(names[1]), node.ops[1:], node.comparators[1:]), node
            )
            chain = build.thunk(build.hook("both", first, build.thunk(self.visit(rest))), *names)
            return ast.Call(chain, [self.visit(node.left), self.visit(node.comparators[0])], [])
        self.generic_visit(node)
        if (
            isinstance(node.ops[0], ast.Is | ast.IsNot)
            and type(getattr(node.comparators[0], "value", 0)) is bool
        ):
            node.left = build.hook("identity", node.left)
        return node

    # Effects

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_left = queries.introspects(node) or getattr(getattr(node.func, "value", None), "id", None) == HOOKS
        if getattr(node.func, "attr", None) == "sort" and not node.args:
            node.func, node.args = build.hook("sort").func, [node.func.value]  # type: ignore[attr-defined]
            return self.generic_visit(node)
        is_math = getattr(getattr(node.func, "value", None), "id", None) == "math"
        name = getattr(node.func, "attr" if is_math else "id", None)
        if name in _TAKING_ALL and node.args and isinstance(first := node.args[0], ast.GeneratorExp):
            node.args[0] = ast.copy_location(ast.ListComp(first.elt, first.generators), first)
        if name in ("any", "all") and node.args and isinstance(first := node.args[0], ast.GeneratorExp):
            node.args[0] = self._searched(first)
        self.generic_visit(node)
        node.func = node.func if is_left else ast.copy_location(build.hook("callee", node.func), node.func)
        return node

    def _searched(self, node: ast.GeneratorExp) -> ast.expr:
        """It stays a generator, of which a search may use only a part, unless its items may be absent."""
        outermost = node.generators[0]
        if not isinstance(outermost.iter, ast.Name) or not queries.can_wait(node):
            return node
        whole = deepcopy(ast.ListComp(node.elt, node.generators))
        return ast.copy_location(
            ast.IfExp(build.hook("is_picked", deepcopy(outermost.iter)), whole, node), node
        )

    def visit_List(self, node: ast.expr) -> ast.AST:
        if node in self._filled:
            return build.hook("new_list")
        is_new = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        return build.hook("made", self.generic_visit(node)) if is_new else self.generic_visit(node)

    visit_Dict = visit_Set = visit_DictComp = visit_SetComp = visit_GeneratorExp = visit_List

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = build.hook(
                "target" if isinstance(node.ctx, ast.Store) else "about_to_change", node.value
            )
        elif isinstance(node, ast.Subscript) and not isinstance(
            node.slice, ast.Constant | ast.Slice | ast.Tuple
        ):
            return build.hook("item", node.value, node.slice)
        return node

    visit_Attribute = visit_Subscript

    def visit_Assign(self, node: ast.Assign) -> Any:
        if not self._shared & queries.bound(node):
            return self.generic_visit(node)
        if len(node.targets) > 1 or not isinstance(target := node.targets[0], ast.Name):
            return [ast.Expr(build.hook("settle")), self.generic_visit(node)]
        return self._set(target.id, self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        name = node.target.id
        return self._set(
            name,
            build.hook(
                "updated", _NAMES[type(node.op)], self.visit(build.load(name)), self.visit(node.value)
            ),
        )

    def _set(self, name: str, value: ast.expr) -> ast.Assign:
        is_shared = name in self._shared
        return build.assign(
            [name],
            build.hook("stored", value, build.thunk(self.visit(build.load(name)))) if is_shared else value,
        )

    def visit_Delete(self, node: ast.Delete) -> Block:
        """A variable keeps a value, since a thread is saved by reading them all."""
        statements: Block = []
        for target in node.targets:
            if isinstance(target, ast.Tuple | ast.List):
                statements += self.visit_Delete(ast.Delete(target.elts))
            elif isinstance(target, ast.Name) and target.id in self._lazy:
                statements.append(build.assign([target.id], build.unbound()))
            else:
                statements.append(ast.Delete([self.visit(target)]))
        return statements


class _Reads(ast.NodeTransformer):
    def __init__(self, lazy: frozenset[str]) -> None:
        self._lazy = lazy

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return build.hook("read", node) if node.id in self._lazy and isinstance(node.ctx, ast.Load) else node

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_Lambda = visit_FunctionDef
