"""A function of a term as Inductor graphs, each built once eager calls have cost as much."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from mlpot.compiler.inductor import InductorGraph, Tolerance, UnbuiltGraph, require_compiler
from mlpot.compiler.policy import CompilePolicy, Cost
from mlpot.compiler.tracing import MAXIMUM_OPERATIONS
from mlpot.compiler.weights import call_with, weights_of
from mlpot.core.batch import Batch
from mlpot.core.potential import Potential
from mlpot.core.verifier import Verifiers
from mlpot.errors import CompileError

# Graphs kept for a term that needs one per composition.
_GRAPHS_KEPT = 32
_BUILDS_PER_GRAPH = 4

# Of the term as a function of a batch, a batch, and any further tensors with a row for each atom.
Function = Callable[..., Sequence[Tensor]]


@dataclass
class Graph:
    cost: Cost  # to which the caller adds its eager calls
    # More than one only where Inductor picked its loops by a size, as it does for long sums.
    builds: list[InductorGraph] = field(default_factory=list)


class TermGraphs:
    """`count` is how many it has built. `seconds` is about what one takes."""

    def __init__(
        self, term: Potential, seconds: float, tolerance: float, most_operations: int = MAXIMUM_OPERATIONS
    ) -> None:
        self._term, self._verifiers, self._seconds = term, Verifiers(term), seconds
        self._limits = Tolerance(tolerance), most_operations
        # Inputs of a graph rather than constants in it, so that a changed weight is never missed.
        self._weights = weights_of(term)
        self._graphs: dict[Hashable, Graph] = {}
        self.count, self._is_possible = 0, term.why_eager is None

    def graph_for(self, batch: Batch) -> Graph:
        # Inductor builds the thread count into its loops.
        key = self._verifiers.graph_key(batch), self._verifiers.version(), torch.get_num_threads()
        self._graphs[key] = self._graphs.pop(key, Graph(Cost(self._seconds)))
        if len(self._graphs) > _GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        return self._graphs[key]

    def __call__(
        self, function: Function, policy: CompilePolicy, batch: Batch, *per_atom: Tensor
    ) -> Sequence[Tensor] | None:
        """What `function`, which must always be the same, gives. None where it must be run eagerly."""
        if not (self._is_possible and policy.may_compile) or batch.numbers.shape[0] == 1:
            return None
        graph, inputs = self.graph_for(batch), [*self._weights.values(), *batch.tensors(), *per_atom]
        try:
            build = next((each for each in graph.builds if each.accepts(inputs)), None)
            if build is None and len(graph.builds) < _BUILDS_PER_GRAPH and policy.should_build(graph.cost):
                kind = InductorGraph if policy.waits_for_inductor else UnbuiltGraph
                build, graph.cost = self._compile(kind, function, batch, per_atom), Cost(self._seconds)
                policy.has_skipped_inductor = kind is UnbuiltGraph
                graph.builds.append(build)
                self.count += 1
            return None if build is None else build(inputs)
        except CompileError as error:
            policy.failed(error)
            self._is_possible = False
            return None

    def _compile(
        self, kind: type[InductorGraph], function: Function, batch: Batch, per_atom: Sequence[Tensor]
    ) -> InductorGraph:
        require_compiler(batch.positions.device)
        term, names, end = self._term, list(self._weights), len(self._weights) + len(batch.tensors())
        fixed_size = self._verifiers.graph_key(batch) is not None
        axes = [() if fixed_size else each for each in [*batch.axis_names(), *[("atoms",)] * len(per_atom)]]

        def evaluate(*tensors: Tensor) -> Sequence[Tensor]:
            energy = partial(call_with, term, dict(zip(names, tensors, strict=False)))
            return function(energy, batch.with_tensors(tensors[len(names) : end]), *tensors[end:])

        # The forces in a perfect crystal are zero, which a wrong graph might get right.
        random = torch.Generator().manual_seed(0)
        noise, *others = (
            torch.randn(x.shape, generator=random, dtype=x.dtype).to(x) for x in (batch.positions, *per_atom)
        )
        shaken = replace(batch, positions=batch.positions + 0.02 * noise)
        example = [*(weight.detach() for weight in self._weights.values()), *shaken.tensors(), *others]
        return kind(evaluate, example, [()] * len(names) + axes, *self._limits)
