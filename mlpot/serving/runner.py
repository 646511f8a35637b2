"""Running one term again and again: eagerly at first, and compiled once that pays."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.cache import NotCachedError
from mlpot.compiler.inductor import InductorGraph, Tolerance, require_compiler
from mlpot.compiler.policy import GRAPH_SECONDS, KERNEL_SECONDS, CompilePolicy, Cost
from mlpot.compiler.weights import call_with, weights_of
from mlpot.core.batch import Batch
from mlpot.core.derivatives import differentiate_term
from mlpot.core.geometry import refuse_coincident_atoms
from mlpot.core.local import LocalPotential, is_local
from mlpot.core.potential import Potential, device_of, results_of
from mlpot.core.results import Results
from mlpot.core.snapshot import Snapshot
from mlpot.core.verifier import Route, Verifiers
from mlpot.errors import CompileError, InputError, NotOneGraphError, TraceError
from mlpot.kernels.runner import LocalRunner

# From this size, one eager call could cost as much as building kernels.
_ATOMS_TO_COMPILE_AT_ONCE = 2000
# Graphs kept for a term that needs one per composition.
_GRAPHS_KEPT = 32
_BUILDS_PER_GRAPH = 4


@dataclass
class _Graph:
    cost: Cost
    # More than one only where Inductor picked its loops by a size, as it does for long sums.
    builds: list[InductorGraph] = field(default_factory=list)


class TermRunner:
    """Evaluates one term, with gradients off, on one structure at a time. The caller refreshes its verifiers.

    Attributes:
        local: What runs its kernels, once it has some.
    """

    def __init__(self, term: Potential, policy: CompilePolicy, skin: float | None) -> None:
        self.term, self.policy, self._skin, self._device = term, policy, skin, device_of(term)
        self._verifiers, self._why_eager = Verifiers(term), term.why_eager
        # Inputs of the graph rather than constants in it, so that a changed weight is never missed.
        self._weights = weights_of(term)
        self._graphs: dict[Hashable, _Graph] = {}
        self._graph_count = 0
        self.local: LocalRunner | None = None
        # What the kernels are recorded from, or None if there will be none.
        self._local_term: LocalPotential | None = None
        if policy.may_compile and is_local(term) and self._device.type == "cpu":
            self._local_term = term
        self._kernel_cost, self._has_tried_cache = Cost(KERNEL_SECONDS), False
        # Two threads in one C++ loop would corrupt its memory.
        self._lock = threading.Lock()

    @property
    def compilations(self) -> int:
        """How many distinct graphs or kernels it has used."""
        return self._graph_count + (len(self.local.codes) if self.local else 0)

    def builds(self) -> tuple[object, ...]:
        kernels = self.local.force_loop.kernels.values() if self.local else ()
        return (self.compilations, *kernels) if self.compilations else ()

    def route(self) -> Route:
        """That of the calls so far."""
        if (route := self._verifiers.opaque_route()) is not None:
            return route
        if self.compilations and self.policy.obstacle is None:
            return self.term.verifier.explain(Route("compiled", "it traces to one graph"))
        reason = self.policy.obstacle or (None if self._local_term else self._why_eager)
        untried = (
            "a single atom is never compiled" if self.policy.may_compile else "compiling was not asked for"
        )
        return self.term.verifier.explain(Route("eager", reason or untried))

    def __call__(self, snapshot: Snapshot) -> Results[np.ndarray]:
        results = None if self._local_term is None else self._locally(self._local_term, snapshot)
        return self._in_torch(snapshot) if results is None else results

    def _locally(self, term: LocalPotential, snapshot: Snapshot) -> Results[np.ndarray] | None:
        local = self.local
        try:
            if local is None:
                ahead = KERNEL_SECONDS * len(snapshot.numbers) / _ATOMS_TO_COMPILE_AT_ONCE
                pays = self.policy.should_build(self._kernel_cost, ahead)
                if not pays and self._has_tried_cache:
                    return None
                # What an earlier process has built is used from the first call.
                self._has_tried_cache = True
                local = LocalRunner(term, self._skin, may_build=pays)
            with self._lock:
                results = local(snapshot)
            self.local, local.may_build = local, True
            return results
        except NotCachedError:
            pass
        except (NotOneGraphError, TraceError) as error:
            self.local = self._local_term = None
            # Otherwise Inductor may still do what the kernels cannot.
            if self._why_eager is not None:
                self.policy.failed(NotOneGraphError(str(error)))
        except CompileError as error:
            self.local = self._local_term = None
            self.policy.failed(error)
        return None

    def _in_torch(self, snapshot: Snapshot) -> Results[np.ndarray]:
        start = time.perf_counter()
        with torch.inference_mode(False), torch.no_grad():
            batch = snapshot.batch(self.term.cutoff, self._device)
            self._verifiers.check(batch)
            results = results_of(self.term, batch, self._evaluate).map(lambda x: x.contiguous().cpu().numpy())
        self._kernel_cost.add(time.perf_counter() - start)
        if not results.is_finite:
            refuse_coincident_atoms(snapshot.structure)
            broken = np.flatnonzero(~np.isfinite(results.energies + results.forces.sum(axis=1)))[:10].tolist()
            raise InputError(f"{self.term.name} gives a NaN or infinite energy or force on atoms {broken}")
        return results

    def _evaluate(self, batch: Batch) -> Results[Tensor]:
        has_graphs = self.policy.may_compile and self._local_term is None and self._why_eager is None
        if not has_graphs or batch.numbers.shape[0] == 1:
            return self._received(self._outputs(self.term, batch))
        graph, inputs = self._graph_for(batch), self._inputs(batch)
        try:
            build = next((each for each in graph.builds if each.accepts(inputs)), None)
            if (
                build is None
                and len(graph.builds) < _BUILDS_PER_GRAPH
                and self.policy.should_build(graph.cost)
            ):
                build, graph.cost = self._compile(batch), Cost(GRAPH_SECONDS)
                graph.builds.append(build)
            if build is not None:
                return self._received(build(inputs))
        except CompileError as error:
            self.policy.failed(error)
        start = time.perf_counter()
        results = self._received(self._outputs(self.term, batch))
        graph.cost.add(time.perf_counter() - start)
        return results

    def _outputs(self, energy: Callable[[Batch], Tensor], batch: Batch) -> Sequence[Tensor]:
        """What is compiled. A subclass may add to it, and take its part back in `_received`."""
        return list(differentiate_term(energy, batch))

    def _received(self, outputs: Sequence[Tensor]) -> Results[Tensor]:
        return Results(*outputs)

    def _graph_for(self, batch: Batch) -> _Graph:
        # Inductor builds the thread count into its loops.
        key = self._verifiers.graph_key(batch), self._verifiers.version(), torch.get_num_threads()
        self._graphs[key] = self._graphs.pop(key, _Graph(Cost(GRAPH_SECONDS)))
        if len(self._graphs) > _GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        return self._graphs[key]

    def _inputs(self, batch: Batch) -> list[Tensor]:
        return [*self._weights.values(), *batch.tensors()]

    def _compile(self, batch: Batch) -> InductorGraph:
        require_compiler(batch.positions.device)
        term, names = self.term, list(self._weights)
        fixed_size = self._verifiers.graph_key(batch) is not None
        batch_axes = [() if fixed_size else axes for axes in batch.axis_names()]

        def evaluate(*tensors: Tensor) -> Sequence[Tensor]:
            energy = partial(call_with, term, dict(zip(names, tensors, strict=False)))
            return self._outputs(energy, batch.with_tensors(tensors[len(names) :]))

        # The forces in a perfect crystal are zero, which a wrong graph might get right.
        noise = torch.randn(
            batch.positions.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64
        )
        shaken = replace(batch, positions=batch.positions + 0.02 * noise.to(batch.positions.device))
        tolerance = Tolerance(1e-9 if term.dtype == torch.float64 else 5e-4)
        build = InductorGraph(evaluate, self._inputs(shaken), [()] * len(names) + batch_axes, tolerance)
        self._graph_count += 1
        return build
