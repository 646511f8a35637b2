"""Running a program of loop nests on the numbers of nodes, which gives a node for each step."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlpot.compiler.lanes.program import COMPARISONS, Access, Buffer, Literal, Program, Statement, Value
from mlpot.compiler.scalar.calls import Call
from mlpot.compiler.scalar.guarding import NotedCall, Read
from mlpot.compiler.scalar.nodes import Nodes

_IDENTITIES = {"add": 0, "or": 0, "and": 1, "maximum": -math.inf, "minimum": math.inf}
_RESULT_KINDS = {**dict.fromkeys(COMPARISONS, "b"), "to_f": "f", "to_i": "i", "to_b": "b"}
_SYNONYMS = {"sgn": "sign", "add_offsets": "add"}


class Expanded(NamedTuple):
    nodes: Nodes
    arguments: list[np.ndarray]  # of the program
    read: np.ndarray  # all entries, flat
    calls: list[Call]  # those that are needed


def expand(
    program: Program, input_count: int, reads: Sequence[Read], calls: Sequence[NotedCall], limit: int
) -> Expanded:
    expansion, count = _Expansion(limit), 0
    for buffer in program.arguments[:input_count]:
        places = np.arange(count, count := count + buffer.size)
        expansion.contents(buffer)[:] = expansion.nodes.add("input", buffer.kind, detail=places)
    steps: list[Statement | NotedCall] = [*program.statements]
    for call in reversed(calls):
        steps.insert(call.place, call)
    needed, kept = {*program.arguments, *(read.access.buffer for read in reads)}, []
    for step in reversed(steps):
        if isinstance(step, Statement):
            targets, sources = [step.target], [*step.reads]
        else:
            targets, sources = ([held.access for held in each] for each in (step.results, step.arguments))
        if any(x.buffer in needed for x in targets) or isinstance(step, NotedCall) and step.decides_shapes:
            kept.append((step, last_used := {source.buffer for source in sources} - needed))
            needed |= last_used
    for step, last_used in reversed(kept):
        expansion.run(step) if isinstance(step, Statement) else expansion.call(step)
        expansion.forget(last_used)
    read = [np.zeros(0, np.int32), *(expansion.value(x.access, x.values.shape).ravel() for x in reads)]
    arguments = [expansion.contents(buffer) for buffer in program.arguments]
    return Expanded(expansion.nodes, arguments, np.concatenate(read), expansion.calls)


def _view(flat: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    size = flat.itemsize
    return np.ndarray(shape, flat.dtype, flat, offset * size, [stride * size for stride in strides])


def _places(access: Access, shape: Sequence[int]) -> np.ndarray:
    grids = zip(np.indices(shape, sparse=True), access.strides, strict=True)
    return sum((grid * stride for grid, stride in grids), np.full(shape, access.offset))


class _Expansion:
    def __init__(self, limit: int) -> None:
        self.nodes, self._result_count = Nodes(limit), 0
        self.calls: list[Call] = []
        self._contents: dict[Buffer, np.ndarray] = {}

    def contents(self, buffer: Buffer) -> np.ndarray:
        if buffer not in self._contents:
            self._contents[buffer] = (
                np.zeros(buffer.size, np.int32)
                if buffer.values is None
                else self.nodes.constants(buffer.values, buffer.kind)
            )
        return self._contents[buffer]

    def forget(self, buffers: set[Buffer]) -> None:
        for buffer in buffers:
            self._contents.pop(buffer, None)

    def call(self, noted: NotedCall) -> None:
        results = []
        for access, shape, _ in noted.results:
            numbers = np.arange(math.prod(shape)) + self._result_count
            self._result_count += len(numbers)
            self._contents[access.buffer] = self.nodes.add("result", access.buffer.kind, detail=numbers)
            results.append(self._contents[access.buffer].reshape(shape))
        arguments = [self.value(access, shape).copy() for access, shape, _ in noted.arguments]
        self.calls.append(
            Call(noted.name, noted.function, [x.dtype for x in noted.arguments], arguments, results)
        )

    def run(self, statement: Statement) -> None:
        shape, target = statement.shape, statement.target
        contents = self.contents(target.buffer)
        if statement.is_plain:
            _view(contents, target.offset, shape, target.strides)[...] = self.value(statement.value, shape)
            return
        operands: Any
        name, kind, operands = statement.value  # type: ignore[misc]
        if name.startswith("matmul"):
            self._multiply(statement, *operands)
        elif name == "lookup_four":
            table, offset, stride = operands
            for k in range(4):
                entries = self._looked_up(table._replace(offset=table.offset + k), offset, shape)
                _view(contents, target.offset + k * stride.value, shape, target.strides)[...] = entries
        elif name == "scatter":
            contents[_places(target, shape) + self.value(operands[0], shape)] = self.value(operands[1], shape)
        else:
            places = _places(target, shape) + (self.value(operands[0], shape) if name == "scatter_add" else 0)
            name = name.partition("_")[2]
            name = "or" if (name, kind) == ("add", "b") else name
            entries = np.broadcast_to(self.value(operands[-1], shape), shape)
            self._accumulate(name, kind, contents, places.ravel(), entries.ravel())

    def value(self, value: Value, shape: Sequence[int]) -> np.ndarray:
        """Nodes that broadcast to `shape`, or for the form "number", the numbers themselves."""
        if isinstance(value, Literal):
            return self.nodes.literal(value.value, value.kind)
        if isinstance(value, Access):
            flat = value.buffer.values if value.form == "number" else self.contents(value.buffer)
            return _view(np.ascontiguousarray(flat), value.offset, shape, value.strides)
        operands: Any
        (name, kind, operands), add = value, self.nodes.add
        if name.startswith("gather"):
            source, places = operands
            return self.contents(source.buffer)[_places(source, shape) + self.value(places, shape)]
        if name == "lookup":
            return self._looked_up(operands[0], operands[1], shape)
        if name.startswith("search"):
            table = self.nodes.table(operands[0].buffer.values.astype(float), np.array(0))
            return add(name, "i", self.value(operands[2], shape), detail=table)
        if name == "fixed_pow":
            return add(name, kind, self.value(operands[0], shape), detail=operands[1].value)
        if name == "offset":
            index = add(name, kind, self.value(operands[0], shape), detail=operands[1].value)
            return (
                index if operands[2].value == 1 else add("mul", kind, index, self.value(operands[2], shape))
            )
        if name == "to_f" and isinstance(operands[0], Literal):
            return self.nodes.literal(operands[0].value, "f")
        if name == "rsub":
            name, operands = "sub", operands[::-1]
        nodes = [self.value(operand, shape) for operand in operands]
        return add(_SYNONYMS.get(name, name), _RESULT_KINDS.get(name, kind), *nodes)

    def _looked_up(self, table: Access, offset: Value, shape: Sequence[int]) -> np.ndarray:
        assert table.buffer.values is not None
        tables = self.nodes.table(table.buffer.values, _places(table, shape))
        return self.nodes.add("lookup", table.buffer.kind, self.value(offset, shape), detail=tables)

    def _multiply(self, statement: Statement, *operands: Any) -> None:
        plain: list[Any] = [x.value if isinstance(x, Literal) else x for x in operands]
        row, column, left, left_row, left_column, right, right_row, right_column, rows, columns, depth = plain

        def spread(access: Access, *strides: int) -> Access:
            return Access(access.buffer, access.offset, (*access.strides, *strides))

        shape = (*statement.shape, rows, columns, depth)
        factors = spread(left, left_row, 0, left_column), spread(right, 0, right_column, right_row)
        first, second = (self.value(factor, shape).ravel() for factor in factors)
        places = _places(spread(statement.target, row, column, 0), shape).ravel()
        contents = self.contents(statement.target.buffer)
        contents[places] = self.nodes.literal(0, "f")
        self._accumulate("add", "f", contents, places, self.nodes.add("mul", "f", first, second))

    def _accumulate(
        self, name: str, kind: str, contents: np.ndarray, places: np.ndarray, entries: np.ndarray
    ) -> None:
        """Each entry joins what its place holds. Joining neighbors first keeps the graph shallow."""
        distinct = np.unique(places)
        places, entries = np.concatenate([distinct, places]), np.concatenate([contents[distinct], entries])
        (counted,) = np.nonzero(~self.nodes.is_constant(entries, _IDENTITIES[name]))
        order = counted[np.argsort(places[counted], kind="stable")]
        places, entries = places[order], entries[order]
        ranks = np.arange(len(places)) - np.searchsorted(places, places)
        while ranks.any():
            (seconds,) = np.nonzero(odd := ranks % 2 == 1)
            entries[seconds - 1] = self.nodes.add(
                name, kind, entries[seconds - 1], entries[seconds], detail=name == "add"
            )
            places, entries, ranks = places[~odd], entries[~odd], ranks[~odd] // 2
        contents[places] = entries
