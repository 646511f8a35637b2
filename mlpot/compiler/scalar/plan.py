"""A scalar graph, laid out for the interpreter.

The graph is cut at its long sums and its shared values. The terms between them come in few kinds, such as
pairs, bonds and angles. All of a kind run together, one in each vector lane, and give their slopes too.
"""

import ctypes
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from mlpot.compiler.scalar.calls import Run
from mlpot.compiler.scalar.graph import ScalarGraph
from mlpot.compiler.scalar.library import BLOCK, MEMBER, NODE, NOTE, PART, WIDEST, Status, call
from mlpot.compiler.scalar.nodes import CODES, KINDS
from mlpot.compiler.scalar.slopes import Routine, routine_for
from mlpot.errors import NotOneGraphError

# Of the terms that stand for their stages. Each takes some microseconds of Python.
_MOST_MEMBERS = 300_000
# The results of each call are this much deeper than those of the last, which orders the stages between them.
_DEPTH_PER_CALL, _MOST_CALLS = 1_000_000, 2000


class Plan:
    """For one thread at a time. `run` takes the first input as bytes of float64, and gives a `Status`.

    Args:
        library: From `load_interpreter`.
        graph: With one output.
        inputs: Those that it was recorded on.

    Attributes:
        inputs: The entries of all of them, to be overwritten.
        results: After a run, the entries of the output.
        descent: After a run, minus the gradient of their sum by `inputs`.
    """

    def __init__(self, library: ctypes.CDLL, graph: ScalarGraph, inputs: Sequence[np.ndarray]) -> None:
        (output,), entries = graph.outputs, np.concatenate([x.ravel() for x in inputs])
        if len(graph.calls) > _MOST_CALLS:
            raise NotOneGraphError(f"it has more than {_MOST_CALLS:,} operations like {graph.calls[0].name}")
        passed = [nodes for each in graph.calls for nodes in (*each.arguments, *each.results)]
        given = _joined([output, graph.guarded, *passed], np.int32)
        nodes, renumbered = _simplified(library, graph, roots := given.copy()), np.zeros(len(graph), np.int32)
        renumbered[given], notes = roots, np.zeros(len(nodes), NOTE)
        for number, each in enumerate(graph.calls, 1):
            notes["depth"][renumbered[_joined(each.results, np.int32)]] = number * _DEPTH_PER_CALL
        layout = _Layout(nodes, *_cut(library, nodes, roots, notes), len(entries), roots)
        places = layout.places[renumbered]
        self._calls = [each.renumbered(places.take) for each in graph.calls]
        # Of the stages before, between and after the calls.
        ends = np.searchsorted(layout.depths, np.arange(len(graph.calls) + 2) * _DEPTH_PER_CALL)
        self._spans = list(pairwise(map(ctypes.c_long, ends.tolist())))
        memory, adjoints, self.results = layout.memory(), np.zeros(layout.value_count), np.zeros(output.size)
        self.inputs, self.descent = memory[: len(entries)], adjoints[: len(entries)]
        outputs, guards = places[output.ravel()], places[graph.guarded]
        tables, expected = [table.astype(float) for table in graph.tables], graph.guarded_values.copy()
        arrays = (
            *(memory, adjoints, np.array(layout.stages, np.int32)),
            *(
                _joined(x, np.int32)
                for x in (layout.instructions, layout.links, layout.bounds, layout.summands)
            ),
            _joined(layout.weights, float),
            np.array([(table.ctypes.data, len(table)) for table in tables], np.uintp),
            *(guards, expected, outputs, self.results),
        )
        counts = len(layout.stages), len(guards), output.size, layout.value_count, inputs[0].size
        fields = np.array([*(array.ctypes.data for array in arrays), *counts], np.uintp)
        # C++ holds only their addresses.
        self._kept = arrays, tables, fields
        self._library, self._memory, self._adjoints = library, memory, adjoints
        self._run, self._address = library.run, ctypes.c_void_p(fields.ctypes.data)
        self.inputs[:] = entries
        if self.run(inputs[0].astype(float).tobytes()) == Status.GUARD_FAILED:
            # A float that Python read may have been rounded in another order.
            is_float, found = graph.kinds[graph.guarded] == KINDS.index("f"), memory[guards]
            np.copyto(expected, found, where=is_float & np.isclose(found, expected, 1e-14, 0))

    def run(self, first_input: bytes) -> int:
        return self._run_with_calls(first_input) if self._calls else self._run(self._address, first_input)

    def _run_with_calls(self, first_input: bytes) -> int:
        library, address, (*spans, last), runs, fault = self._library, self._address, self._spans, [], 0
        self.inputs[: len(first_input) // 8] = np.frombuffer(first_input)
        for span, each in zip(spans, self._calls, strict=True):
            fault |= library.forward(address, *span)
            runs.append(Run(each, self._memory))
            if not runs[-1].has_same_shapes:
                return Status.GUARD_FAILED
        fault |= library.forward(address, *last)
        if (status := library.turn(address) or fault) or any(run.has_failed for run in runs):
            return status or Status.NOT_FINITE
        status = library.backward(address, *last)
        for span, run in zip(reversed(spans), reversed(runs), strict=True):
            run.pass_back(self._adjoints)
            status = library.backward(address, *span)
        return Status.NOT_FINITE if any(run.has_failed for run in runs) else status


def _joined(parts: list[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *(part.ravel() for part in parts)], dtype=dtype)


def _simplified(library: ctypes.CDLL, graph: ScalarGraph, roots: np.ndarray) -> np.ndarray:
    """The nodes that are left. `roots` are renumbered in place."""
    count = len(graph)
    given, simple = np.empty(count, NODE), np.empty(2 * count + 4, NODE)
    given["code"], given["kind"] = graph.codes, graph.kinds
    given["operands"], given["detail"] = graph.operands, graph.details
    table = np.zeros(1 << (3 * count + 4).bit_length(), np.int32)
    scratch = table, len(table) - 1, np.empty(len(simple), bool), np.empty(count, np.int32)
    return simple[: call(library.simplify, given, count, simple, *scratch, roots, len(roots))]


def _cut(
    library: ctypes.CDLL, nodes: np.ndarray, roots: np.ndarray, notes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The members and the parts."""
    members, parts = np.empty(4 * len(nodes), MEMBER), np.empty(len(nodes), PART)
    return members, parts[: call(library.cut, nodes, len(nodes), roots, len(roots), notes, members, parts)]


def _padded(count: int) -> int:
    return -(-count // WIDEST) * WIDEST


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())


class _Layout:
    """Memory begins with the values that stages read: inputs, some constants, calls' results, and their own.

    Attributes:
        places: Of each node that has one, in memory.
        depths: Of each stage.
    """

    def __init__(
        self, nodes: np.ndarray, members: np.ndarray, parts: np.ndarray, input_count: int, roots: np.ndarray
    ) -> None:
        self._nodes, self._members = nodes, members
        self.stages: list[tuple[int, ...]] = []
        self.instructions: list[np.ndarray] = []
        self.links: list[np.ndarray] = []
        self.bounds: list[np.ndarray] = []
        self.summands: list[np.ndarray] = []
        self.weights: list[np.ndarray] = []
        self._routines: dict[int, Routine] = {}
        self._contents: list[tuple[int, np.ndarray]] = []
        self._size = self._instruction_count = self._link_count = self._bound_count = self._summand_count = 0

        parts = parts[np.lexsort((parts["signature"], parts["depth"]))]
        (ends,) = np.nonzero(np.diff(parts["signature"]) | (np.diff(parts["depth"]) != 0))
        stages, sums = np.split(parts, ends + 1) if len(parts) else [], parts[parts["signature"] == 0]
        if sum(stage["size"][0] if stage["signature"][0] else 1 for stage in stages) > _MOST_MEMBERS:
            raise NotOneGraphError("too few of its operations are alike")
        read = np.concatenate([roots, members["node"][_ranges(sums["start"], sums["size"])]])
        constants = np.unique(read[nodes["code"][read] == CODES["constant"]])
        self.places = np.zeros(len(nodes), np.int32)
        self.places[:input_count] = self._reserved(input_count) + np.arange(input_count)
        self.places[constants] = self._filled(nodes["detail"][constants]) + np.arange(len(constants))
        (results,) = np.nonzero(nodes["code"] == CODES["result"])
        self.places[results] = self._reserved(len(results)) + np.arange(len(results))
        self.depths = [stage["depth"][0] for stage in stages]
        for stage in stages:
            self.places[stage["node"]] = self._reserved(len(stage)) + np.arange(len(stage))
        self.value_count, self._registers = self._size, np.zeros(0, int)
        for stage in stages:
            (self._add_terms if stage["signature"][0] else self._add_sums)(stage)

    def memory(self) -> np.ndarray:
        raw = np.zeros(self._size + WIDEST)
        memory = raw[-raw.ctypes.data // raw.itemsize % WIDEST :]
        for start, values in self._contents:
            memory[start : start + len(values)] = values
        return memory

    def _reserved(self, count: int) -> int:
        start, self._size = self._size, self._size + _padded(count)
        return start

    def _filled(self, values: np.ndarray) -> int:
        self._contents.append((start := self._reserved(len(values)), values))
        return start

    def _add_sums(self, sums: np.ndarray) -> None:
        members = self._members[_ranges(sums["start"], sums["size"])]
        places, owners = self.places[members["node"]], np.repeat(np.arange(len(sums)), sums["size"])
        # In the order of memory, and with a term that comes twice taken once.
        keys, inverse = np.unique(owners * self.value_count + places, return_inverse=True)
        self.summands.append(keys % self.value_count)
        self.weights.append(np.bincount(inverse, members["weight"]))
        self.bounds.append(
            self._summand_count + keys.searchsorted(np.arange(len(sums) + 1) * self.value_count)
        )
        self.stages.append((len(sums), 0, self.places[sums["node"][0]], self._bound_count, 0, 0, 0, 0))
        self._bound_count += len(sums) + 1
        self._summand_count += len(keys)

    def _add_terms(self, terms: np.ndarray) -> None:
        node, start, size, _, signature = terms[0].tolist()
        if signature not in self._routines:
            members = self._members[start : start + size]
            self._routines[signature] = routine_for(members, self._nodes[members["node"]])
        routine, width = self._routines[signature], _padded(len(terms))
        # The lanes that are left over repeat the last term.
        starts, nodes_of = terms["start"][np.minimum(np.arange(width), len(terms) - 1)], self._members["node"]
        links = self.places[nodes_of[np.array(routine.reads, int)[:, None] + starts]]
        constants = self._nodes["detail"][nodes_of[np.array(routine.constants, int)[:, None] + starts]]
        numbers, slopes = np.array(routine.numbers)[:, None], self._reserved(routine.slope_count * width)
        while len(self._registers) < routine.register_count:
            self._registers = np.append(self._registers, self._reserved(BLOCK))
        # A place is odd if it moves on with the block.
        places = [
            self.places[node] + 1,
            *range(slopes + 1, slopes + routine.slope_count * width, width),
            *(
                self._filled(x[:BLOCK]) if width <= BLOCK or (x == x[0]).all() else self._filled(x) + 1
                for x in constants
            ),
            *map(self._filled, numbers.repeat(min(width, BLOCK), axis=1)),
            *self._registers[: routine.register_count],
        ]
        instructions = routine.instructions.copy()
        instructions[:, 1:5] = np.array(places)[instructions[:, 1:5]]
        span = self._instruction_count, self._instruction_count + len(instructions)
        self.stages.append(
            (len(terms), width, self.places[node], self._link_count, slopes, routine.slope_count, *span)
        )
        self.instructions.append(instructions)
        self.links.append(links)
        self._instruction_count, self._link_count = span[1], self._link_count + links.size
