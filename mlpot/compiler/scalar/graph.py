"""A function, as it ran once, as a graph of operations on single numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.scalar.calls import Call
from mlpot.compiler.scalar.expansion import expand
from mlpot.compiler.scalar.guarding import GuardingRecorder
from mlpot.compiler.scalar.nodes import KINDS, NAMES, NO_OPERAND, TABLE_READERS
from mlpot.errors import MLPotError, NotOneGraphError

MAXIMUM_NODES = 8_000_000


class Node(NamedTuple):
    """`name` is in `NAMES`. The details are these, and otherwise None:

    - "input": its place among the entries of all inputs.
    - "result": its place among the entries of all results of calls.
    - "constant": its value.
    - "fixed_pow": the whole exponent.
    - "offset": the length of an axis. The node is its operand as Python means an index, which must exist.
    - "lookup": the flat table, of which the node is the entry at its operand.
    - "search_left", "search_right": the sorted table.
    """

    name: str
    operands: tuple[int, ...]
    detail: Any


@dataclass(frozen=True, eq=False)
class ScalarGraph:
    """Nodes are numbered so that operands come first. The inputs are the first, and all others are needed.

    Attributes:
        codes: (nodes,) places in `NAMES`.
        kinds: (nodes,) places in `KINDS`, of the nodes' own values.
        operands: (nodes, 3), filled up with `NO_OPERAND`.
        details: (nodes,) as in `Node`, with a table as its place in `tables`, and 1 for a reduction's add.
        tables: No two are the same.
        inputs: Nodes, in the shape of each tensor.
        outputs: Likewise.
        guarded: (guards,) the nodes that Python read. The graph holds only where they have `guarded_values`.
        calls: In order. Their results are nodes with no operands.
    """

    codes: np.ndarray
    kinds: np.ndarray
    operands: np.ndarray
    details: np.ndarray
    tables: list[np.ndarray]
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    guarded: np.ndarray
    guarded_values: np.ndarray
    calls: list[Call]

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def guards(self) -> list[tuple[int, float]]:
        """Each node that Python read, with the value that it had."""
        pairs = zip(self.guarded.tolist(), self.guarded_values.tolist(), strict=True)
        return [(node, _TYPES[self.kind(node)](value)) for node, value in pairs]

    @property
    def reads_floats(self) -> bool:
        """Whether a guard is of a float, and so holds only while all that it depends on stays as it is."""
        return bool((self.kinds[self.guarded] == KINDS.index("f")).any())

    def kind(self, node: int) -> str:
        return KINDS[self.kinds[node]]

    def node(self, node: int) -> Node:
        name, number = NAMES[self.codes[node]], self.details[node]
        detail: Any = None
        if name == "constant":
            detail = _TYPES[self.kind(node)](number)
        elif name in TABLE_READERS:
            detail = self.tables[int(number)]
        elif name in ("input", "result", "fixed_pow", "offset"):
            detail = int(number)
        return Node(name, tuple(k for k in self.operands[node].tolist() if k != NO_OPERAND), detail)


_TYPES = {"f": float, "i": int, "b": bool}


def record_graph(
    function: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Sequence[Tensor],
    maximum_nodes: int = MAXIMUM_NODES,
    may_call: bool = False,
) -> ScalarGraph:
    """Run `function(*inputs)` once. The first input is of floats, and the result is one tensor or several.

    Raises:
        NotOneGraphError: It is too large, or needs an operation with no scalar form but may not call it.
    """
    with torch.inference_mode(False), torch.no_grad():
        leaves = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in inputs]
        try:
            with GuardingRecorder(leaves, may_call) as recorder:
                result = function(*leaves)
                outputs = [result] if isinstance(result, Tensor) else list(result)
        except NotOneGraphError:
            raise
        except (MLPotError, RuntimeError, IndexError) as error:
            raise NotOneGraphError(str(error).partition("\n")[0]) from error
        program = recorder.finish(outputs)
    nodes, arguments, read, calls = expand(
        program, len(inputs), recorder.reads, recorder.calls, maximum_nodes
    )
    if calls and not may_call:
        raise NotOneGraphError(f"the operation {calls[0].name} has no scalar form")
    values = np.concatenate([np.zeros(0), *(each.values.ravel() for each in recorder.reads)])
    varies = ~nodes.is_constant(read)
    guarded, first = np.unique(read[varies], return_index=True)
    passed = [each.ravel() for call in calls for each in (*call.arguments, *call.results)]
    kept = nodes.needed_for(np.concatenate([*arguments, guarded, *passed]))
    renumbered = np.full(len(kept) + 1, NO_OPERAND, np.int32)
    renumbered[:-1][kept] = np.arange(kept.sum())
    shaped = [renumbered[ids].reshape(x.shape) for ids, x in zip(arguments, (*inputs, *outputs), strict=True)]
    codes, kinds, operands, details = (column[kept] for column in nodes.columns())
    return ScalarGraph(
        *(codes, kinds, renumbered[operands], details, nodes.tables),
        *(shaped[: len(inputs)], shaped[len(inputs) :], renumbered[guarded], values[varies][first]),
        [call.renumbered(renumbered.take) for call in calls],
    )
