"""A pair's program as a graph of single numbers, and the simplest form of that as a program again."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from mlpot.compiler.lanes.program import (
    COMPARISONS,
    DIVISIONS,
    FLOAT_FUNCTIONS,
    Access,
    Buffer,
    Literal,
    Operation,
    Program,
    Statement,
    Value,
)
from mlpot.compiler.pairs.bounds import Bounds
from mlpot.compiler.pairs.folding import Graph, Node, needed_for
from mlpot.compiler.pairs.powers import with_merged_powers
from mlpot.compiler.scalar.expansion import expand
from mlpot.compiler.scalar.nodes import KINDS, NAMES, NO_OPERAND, TABLE_READERS
from mlpot.errors import NotOneGraphError

# As recorded, while it is folded, and after that. A larger program, as a network's, does better in loops.
_MOST_NODES, _MOST_DISTINCT, _MOST_OPERATIONS = 100_000, 6000, 500
_MOST_THRESHOLDS = 3
_DEAR = frozenset([*FLOAT_FUNCTIONS, *DIVISIONS, *TABLE_READERS, "pow"])
_COST_OF_DEAR = 8
# These take any operand, so a step beyond its bounds is a small step in their result.
_TOTAL = frozenset(["add", "sub", "mul", "neg", "exp", "where", "and", "or", "xor", "not", *COMPARISONS])


@np.errstate(all="ignore")
def simplified(
    program: Program, input_count: int, span: tuple[float, float], real: type[np.floating]
) -> Program:
    """One that gives the same while its first input, r², is within `span`. Or else `program` itself.

    The last few roundings before the end of `span` count as just inside it, so that the code's own test of
    the cutoff is decided however it is rounded.
    """
    inside = Bounds(float(real(span[0])), float(real(span[1] * (1 - float(np.finfo(real).eps) ** 0.8))))
    try:
        reader = _Reader(program, input_count, real)
        graph, outputs = reader.within(inside)
        forms = [with_merged_powers(graph, outputs), outputs]
        if 0 < len(starts := _thresholds(graph, outputs)) <= _MOST_THRESHOLDS:
            forms.append(_in_pieces(reader, graph, starts))
    except NotOneGraphError:
        return program
    return _written(graph, min(forms, key=_cost), program.arguments)


class _Reader:
    """Raises `NotOneGraphError` for a program that is better left as it is."""

    def __init__(self, program: Program, input_count: int, real: type[np.floating]) -> None:
        if any(buffer.size != 1 for buffer in program.arguments) or any(
            map(_needs_its_table, program.statements)
        ):
            raise NotOneGraphError("it has arrays that cannot be taken apart")
        read = dict.fromkeys(access.buffer for each in program.statements for access in each.reads)
        inputs = program.arguments[:input_count] + [buffer for buffer in read if buffer.from_weights]
        whole = Program(inputs + program.arguments[input_count:], program.statements)
        self._nodes, arguments, *_ = expand(whole, len(inputs), [], [], _MOST_NODES)
        self._entries = [Access(buffer, k, ()) for buffer in inputs for k in range(buffer.size)]
        self._roots, self._real = np.concatenate(arguments[len(inputs) :]), real
        self._tables = [buffer for buffer in read if buffer.values is not None]

    def within(self, span: Bounds) -> tuple[Graph, list[Node]]:
        """A graph for these r², and the outputs in it."""
        graph, (places,) = (
            Graph(self._entries[0], span, self._real),
            self._nodes.needed_for(self._roots).nonzero(),
        )
        rows = zip(
            places.tolist(), *(column[places].tolist() for column in self._nodes.columns()), strict=True
        )
        nodes: dict[int, Node] = {}
        for place, code, kind, links, detail in rows:
            operands = [nodes[each] for each in links if each != NO_OPERAND]
            nodes[place] = self._node(graph, NAMES[code], KINDS[kind], operands, detail)
            if nodes[place].place > _MOST_DISTINCT:
                break
        else:
            outputs = [nodes[root] for root in self._roots.tolist()]
            if sum(bool(node.operands) for node in needed_for(outputs)) <= _MOST_OPERATIONS:
                return graph, outputs
        raise NotOneGraphError("it is too large")

    def _node(self, graph: Graph, name: str, kind: str, operands: list[Node], detail: float) -> Node:
        if name == "constant":
            return graph.constant(detail, kind)
        if name == "input":
            return graph.unfolded("entry", kind, detail=self._entries[int(detail)])
        if name == "fixed_pow":
            return graph.power(operands[0], int(detail))
        if name in TABLE_READERS:
            return graph.apply(name, kind, *operands, detail=self._table(int(detail)))
        return graph.apply(name, kind, *operands, detail=int(detail) if name == "offset" else None)

    def _table(self, place: int) -> Access:
        """Within the table that was recorded, so that the entries of a row stay together in the cache."""
        tail = self._nodes.tables[place]
        owner = next((each for each in self._tables if np.may_share_memory(each.values, tail)), None)
        if owner is None:
            # Sorted knots come as a copy.
            self._tables.append(owner := Buffer(len(tail), "f", tail))
        return Access(owner, owner.size - len(tail), (), "address")


def _needs_its_table(statement: Statement) -> bool:
    """Nodes cannot fetch a row at once, nor look up weights that are yet to be bound."""
    match statement.value:
        case Operation(name, _, [Access(buffer=table), *_]):
            return name == "lookup_four" or name in TABLE_READERS and table.from_weights
    return False


def _thresholds(graph: Graph, outputs: Sequence[Node]) -> list[float]:
    """The r² at which its tests change. None if it has an index or a pole, which may need the whole range."""
    exact = graph.rounded_as_recorded(needed_for(outputs))
    found = [graph.threshold_of(node) for node in exact if node.varies and node is not graph.square]
    return [] if None in found else sorted(filter(None, found))


def _in_pieces(reader: _Reader, graph: Graph, starts: Sequence[float]) -> list[Node]:
    """Each stretch by itself, as `max(r, 0.01)` needs. Nothing more may be folded in `graph`."""
    low, high = graph.square.bounds
    ends = [float(np.nextafter(graph.real(start), graph.real(0))) for start in starts]
    outputs: list[Node] = []
    for start, end in zip([low, *starts], [*ends, high], strict=True):
        piece = with_merged_powers(*reader.within(Bounds(start, end)))
        copies: dict[Node, Node] = {}
        for node in needed_for(piece):
            operands = (copies[each] for each in node.operands)
            copies[node] = graph.unfolded(
                node.name, node.kind, *operands, detail=node.detail, bounds=node.bounds
            )
        is_in = graph.unfolded("ge", "b", graph.square, graph.constant(start))
        outputs = [
            copies[new]
            if old in (None, copies[new])
            else graph.unfolded("where", "f", is_in, copies[new], old)
            for new, old in zip_longest(piece, outputs)
        ]
    return outputs


def _cost(outputs: Sequence[Node]) -> int:
    return sum(_COST_OF_DEAR if node.name in _DEAR else bool(node.operands) for node in needed_for(outputs))


def _written(graph: Graph, outputs: Sequence[Node], arguments: list[Buffer]) -> Program:
    program, steps = Program(arguments), needed_for(outputs)

    def stored(operation: Operation, kind: str, is_exact: bool = False) -> Access:
        program.add((), target := Access(Buffer(1, kind), 0, ()), operation)
        program.statements[-1] = program.statements[-1]._replace(exact=is_exact)
        return target

    square: Access = graph.square.detail
    if any(x.varies and x.name not in _TOTAL and x.operands not in ((), (graph.square,)) for x in steps):
        # A test of the cutoff that was folded may have kept a root, a pole or an index from its very end.
        end = Literal(graph.square.bounds.high, "f")
        is_beyond = stored(Operation("gt", "f", (square, end)), "b")
        square = stored(Operation("where", "f", (is_beyond, end, square)), "f")
    values: dict[Node, Value] = {}
    exact = graph.rounded_as_recorded(steps)
    for node in steps:
        if node.value is not None:
            values[node] = Literal(node.value, node.kind)
        elif node.name == "entry":
            values[node] = square if node is graph.square else node.detail
        else:
            operation = _operation(node, [values[each] for each in node.operands])
            values[node] = stored(operation, node.kind, node in exact)
    for buffer, output in zip(arguments[-len(outputs) :], outputs, strict=True):
        program.add((), Access(buffer, 0, ()), values[output])
    return program


def _operation(node: Node, operands: list[Value]) -> Operation:
    if node.name == "offset":
        operands += [Literal(node.detail, "size"), Literal(1, "i")]
    elif node.name in TABLE_READERS:
        length = [] if node.name == "lookup" else [Literal(node.detail.buffer.size, "size")]
        operands = [node.detail, *length, *operands]
    kind = node.kind if node.name in ("where", "lookup") else node.operands[0].kind
    return Operation(node.name, kind, tuple(operands))
