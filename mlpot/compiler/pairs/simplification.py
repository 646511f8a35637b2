"""A pair's program as a graph of single numbers, and the simplest form of that as a program again."""

import math
from collections.abc import Sequence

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
    Value,
)
from mlpot.compiler.pairs.bounds import Bounds
from mlpot.compiler.pairs.folding import Graph, Node, needed_for
from mlpot.compiler.pairs.powers import with_merged_powers
from mlpot.compiler.scalar.expansion import Expanded, expand
from mlpot.compiler.scalar.nodes import KINDS, NAMES, NO_OPERAND, TABLE_READERS
from mlpot.errors import NotOneGraphError

# Before and after. A larger program, such as a network's, is better off in its loops.
_MOST_NODES, _MOST_OPERATIONS = 3000, 500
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
    inputs = program.arguments[:input_count]
    weights = [
        *dict.fromkeys(x.buffer for each in program.statements for x in each.reads if x.buffer.from_weights)
    ]
    if any(buffer.size != 1 for buffer in program.arguments) or _needs_its_tables(program):
        return program
    try:
        whole = Program([*inputs, *weights, *program.arguments[input_count:]], program.statements)
        expanded = expand(whole, input_count + len(weights), [], [], _MOST_NODES)
    except NotOneGraphError:
        return program
    entries = [Access(buffer, k, ()) for buffer in inputs + weights for k in range(buffer.size)]
    roots = np.concatenate(expanded.arguments[input_count + len(weights) :])
    inside = Bounds(float(real(span[0])), float(real(span[1] * (1 - float(np.finfo(real).eps) ** 0.8))))
    graph = Graph(entries[0], inside, real)
    outputs = _read(graph, expanded, entries, roots)
    if (core := _core(graph, outputs[0])) is not None:
        # Within it the result is refused, so all else may take r² to be outside.
        graph = Graph(entries[0], Bounds(core, inside.high), real)
        outputs = _read(graph, expanded, entries, roots)
    if sum(bool(node.operands) for node in needed_for(outputs)) > _MOST_OPERATIONS:
        return program
    outputs = min(with_merged_powers(graph, outputs), outputs, key=_cost)
    if core is not None:
        is_outside = graph.unfolded("ge", "b", graph.square, graph.constant(core))
        outputs[0] = graph.unfolded("where", "f", is_outside, outputs[0], graph.constant(math.nan))
    return _written(graph, outputs, program.arguments)


def _needs_its_tables(program: Program) -> bool:
    """Nodes cannot fetch a row at once, nor look up weights that are yet to be bound."""
    for statement in program.statements:
        if isinstance(value := statement.value, Operation) and value.name in (*TABLE_READERS, "lookup_four"):
            table = value.operands[0]
            if value.name == "lookup_four" or isinstance(table, Access) and table.buffer.from_weights:
                return True
    return False


def _read(graph: Graph, expanded: Expanded, entries: Sequence[Access], roots: np.ndarray) -> list[Node]:
    codes, kinds, links, details = (column.tolist() for column in expanded.nodes.columns())
    nodes: dict[int, Node] = {}
    tables: dict[tuple[int, str], Buffer] = {}
    for place in np.flatnonzero(expanded.nodes.needed_for(roots)).tolist():
        name, kind, detail = NAMES[codes[place]], KINDS[kinds[place]], details[place]
        operands = [nodes[each] for each in links[place] if each != NO_OPERAND]
        if name == "constant":
            nodes[place] = graph.constant(detail, kind)
        elif name == "input":
            nodes[place] = graph.unfolded("entry", kind, detail=entries[int(detail)])
        elif name == "fixed_pow":
            nodes[place] = graph.power(operands[0], int(detail))
        elif name in TABLE_READERS:
            values, holds = expanded.nodes.tables[int(detail)], kind if name == "lookup" else "f"
            table = tables.setdefault((detail, holds), Buffer(len(values), holds, values))
            nodes[place] = graph.apply(name, kind, *operands, detail=table)
        else:
            nodes[place] = graph.apply(
                name, kind, *operands, detail=int(detail) if name == "offset" else None
            )
    return [nodes[root] for root in roots.tolist()]


def _core(graph: Graph, energy: Node) -> float | None:
    """The r² below which it is NaN, if it has that form."""
    match energy.name, energy.operands:
        case "where", [Node(name="ge", operands=[graph.square, start]), _, Node(value=float(within))]:
            return start.value if math.isnan(within) else None
    return None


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
        length = [] if node.name == "lookup" else [Literal(node.detail.size, "size")]
        operands = [Access(node.detail, 0, (), "address"), *length, *operands]
    kind = node.kind if node.name in ("where", "lookup") else node.operands[0].kind
    return Operation(node.name, kind, tuple(operands))
