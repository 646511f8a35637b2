"""Running one term again and again: eagerly at first, and compiled once that pays."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.cache import NotCachedError
from mlpot.compiler.policy import GRAPH_SECONDS, KERNEL_SECONDS, CompilePolicy, Cost
from mlpot.core.batch import Batch
from mlpot.core.derivatives import differentiate_term
from mlpot.core.geometry import refuse_coincident_atoms
from mlpot.core.graphs import TermGraphs
from mlpot.core.local import LocalPotential, has_kernels, is_local
from mlpot.core.potential import Potential, device_of, results_of
from mlpot.core.results import Results
from mlpot.core.snapshot import Snapshot
from mlpot.core.staged import StagedPotential
from mlpot.core.verifier import Route, Verifiers, potentials_in
from mlpot.errors import CompileError, InputError, NotOneGraphError, TraceError
from mlpot.kernels.force_loop import ForceLoop
from mlpot.kernels.staged import kernels_of
from mlpot.serving.lifted import LiftedChoice
from mlpot.serving.scalar_loop import ScalarLoop
from mlpot.serving.speed_trial import SpeedTrial
from mlpot.wrapping.structure import WrappedStructure

# From this size, one eager call could cost as much as building kernels.
_ATOMS_TO_COMPILE_AT_ONCE = 2000
# Tracing a calculator takes about as long as this many of its own calls, however dear those are.
_CALLS_TO_TRACE = 100


def is_short_ranged(term: Potential) -> bool:
    """Whether all of it runs over a neighbor list, on any route."""
    return all(
        math.isfinite(part.reach) or isinstance(part, WrappedStructure) and part.is_only_lifted
        for part in potentials_in(term)
    )


class TermRunner:
    """Evaluates one term, with gradients off, on one structure at a time. The caller refreshes its verifiers.

    Attributes:
        local: What runs its kernels, once it has some.
    """

    def __init__(self, term: Potential, policy: CompilePolicy, skin: float | None) -> None:
        self.term, self.policy, self._skin, self._device = term, policy, skin, device_of(term)
        self._verifiers, self._why_eager = Verifiers(term), term.why_eager
        self._graphs = TermGraphs(term, GRAPH_SECONDS, 1e-9 if term.dtype == torch.float64 else 5e-4)
        self.local: ForceLoop | None = None
        # What the kernels are recorded from, or None if there will be none.
        self._local_term: LocalPotential | None = None
        if policy.may_compile and has_kernels(term) and self._device.type == "cpu":
            self._local_term = term
        self._scalar: ScalarLoop | None = None
        is_fast = policy.may_compile and self._device.type == "cpu"
        if is_fast and isinstance(term, WrappedStructure) and not term.is_only_lifted:
            self._scalar = ScalarLoop(term, policy)
        passes = 2 * term.sizes[0] - 1 if isinstance(term, StagedPotential) else 1
        self._kernel_cost, self._has_tried_cache = Cost(passes * KERNEL_SECONDS), False
        may_lift = policy.may_compile and term.verifier.may_be_lifted and self._device.type == "cpu"
        self._choice = LiftedChoice(term.verifier) if may_lift else None
        # What stands for the term now, and whether finding that has been found to pay.
        self._lifted: LocalPotential | None = None
        self._lifts = term.why_eager is not None or is_local(term)
        # Against the code's own forces: of the graph for each number of atoms, and at None of eager calls.
        self._trials: dict[int | None, SpeedTrial] = defaultdict(SpeedTrial)
        # How many times as fast its own forces are, if they served the last call.
        self._own_gain: float | None = None
        # Two threads in one C++ loop would corrupt its memory.
        self._lock = threading.Lock()

    @property
    def compilations(self) -> int:
        """How many distinct graphs or kernels it has used."""
        plans = self._scalar.count if self._scalar else 0
        return plans + self._graphs.count + (len(self.local.kernels.codes) if self.local else 0)

    @property
    def _builder(self) -> ScalarLoop | TermGraphs:
        """Inductor takes over where a scalar graph will not do."""
        return self._scalar if self._scalar and self._scalar.obstacle is None else self._graphs

    def builds(self) -> tuple[object, ...]:
        kernels = self.local.kernels.by_count.values() if self.local else ()
        return (self.compilations, *kernels) if self.compilations else ()

    def route(self) -> Route:
        """That of the calls so far."""
        return self._route()._replace(linear=self.local is not None or is_short_ranged(self.term))

    def _route(self) -> Route:
        if self._lifted is not None and self.local is not None:
            parts = "pairs" if self.local.kernels.is_pair else "sites"
            return Route("compiled", f"it is lifted to a sum over {parts} within {self._lifted.cutoff:.4g} Å")
        if (route := self._verifiers.opaque_route()) is not None:
            return route
        if self._own_gain is not None:
            gain = f"they are {self._own_gain:.0f} times as fast as those of its trace"
            obstacle = self.policy.obstacle
            return Route("own-forces", f"{gain}, which is not compiled: {obstacle}" if obstacle else gain)
        if (self._builder.count or self.local and self.local.kernels.codes) and self.policy.obstacle is None:
            return self.term.verifier.explain(Route("compiled", "it traces to one graph"))
        reason = self.policy.obstacle or (None if self._local_term else self._why_eager)
        reason = reason or (self._scalar.obstacle if self._scalar else None)
        untried = (
            "a single atom is never compiled" if self.policy.may_compile else "compiling was not asked for"
        )
        return self.term.verifier.explain(Route("eager", reason or untried))

    def __call__(self, snapshot: Snapshot) -> Results[np.ndarray]:
        if self._choice is not None and (self._lifts or self._lifting_pays(snapshot)):
            lifted = self._choice(snapshot)
            if lifted is not self._lifted:
                self._lifted = self._local_term = lifted
                self.local, self._has_tried_cache = None, False
        if self._local_term is not None:
            results = self._locally(self._local_term, snapshot)
        else:
            results = None if self._scalar is None else self._scalar.step(snapshot)
        return self._in_torch(snapshot) if results is None else results

    def _lifting_pays(self, snapshot: Snapshot) -> bool:
        lacks_stress = snapshot.wants_stress and not self.term.has_stress
        self._lifts = self._kernels_pay(snapshot) or lacks_stress or self.compilations > 0
        return self._lifts

    def _kernels_pay(self, snapshot: Snapshot) -> bool:
        ahead = self._kernel_cost.build_seconds * len(snapshot.numbers) / _ATOMS_TO_COMPILE_AT_ONCE
        return self.policy.should_build(self._kernel_cost, ahead)

    def _locally(self, term: LocalPotential, snapshot: Snapshot) -> Results[np.ndarray] | None:
        local = self.local
        try:
            if local is None:
                pays = self._kernels_pay(snapshot)
                if not pays and self._has_tried_cache:
                    return None
                # What an earlier process has built is used from the first call.
                self._has_tried_cache = True
                local = ForceLoop(kernels_of(term, may_build=pays), self._skin)
            with self._lock:
                results = local(snapshot)
            self.local, local.kernels.may_build = local, True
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
            may_trace = self.term.verifier.is_untried and self._lifted is None
            cost = self._trace_if_it_pays(batch) if may_trace else None
            self._verifiers.check(batch)
            results = results_of(self.term, batch, self._fastest).map(lambda x: x.contiguous().cpu().numpy())
        trial = self._trials.get(len(batch.numbers))
        if self._scalar is not None and (trial is None or not trial.is_open and trial.gain is None):
            self._scalar.settle(snapshot, batch)
        if cost is not None:
            cost.add(min(time.perf_counter() - start, cost.build_seconds / _CALLS_TO_TRACE))
        self._kernel_cost.add(time.perf_counter() - start)
        if not results.is_finite:
            refuse_coincident_atoms(snapshot.structure)
            broken = np.flatnonzero(~np.isfinite(results.energies + results.forces.sum(axis=1)))[:10].tolist()
            raise InputError(f"{self.term.name} gives a NaN or infinite energy or force on atoms {broken}")
        return results

    def _trace_if_it_pays(self, batch: Batch) -> Cost | None:
        """If it does not yet, what this call counts toward."""
        if not self.policy.may_compile or len(batch.numbers) == 1:
            return None
        if not self.policy.should_build(cost := self._builder.graph_for(batch).cost):
            return cost
        if self._lifts or self._choice is None:
            self.term.verifier.try_tracing(batch)
        # Lifting goes first, at the next call.
        self._lifts = True
        return None

    def _fastest(self, batch: Batch) -> Results[Tensor]:
        """Traced code that has forces of its own is timed against them, and they serve if clearly faster."""
        verifier, self._own_gain = self.term.verifier, None
        if not verifier.has_own_results(batch):
            return self._evaluate(batch)
        graph, before = self._builder.graph_for(batch), (self._builder.count, self.policy.obstacle)
        is_compiled = self.policy.may_compile and (graph.builds or self.policy.should_build(graph.cost))
        trial, start = self._trials[len(batch.numbers) if is_compiled else None], time.perf_counter()
        if trial.gain is not None:
            results, self._own_gain = verifier.own_results(batch), trial.gain
            graph.cost.add(time.perf_counter() - start)
            return results
        results = self._evaluate(batch)
        if trial.is_open and before == (self._builder.count, self.policy.obstacle):
            seconds = time.perf_counter() - start
            # Moved, since the code may keep its last result.
            shift = batch.positions.new_tensor(trial.random.normal(0, 1e-7, batch.positions.shape))
            moved, start = replace(batch, positions=batch.positions + shift), time.perf_counter()
            verifier.own_results(moved)
            trial.add(seconds, time.perf_counter() - start)
        return results

    def _evaluate(self, batch: Batch) -> Results[Tensor]:
        if self._local_term is not None or not self.policy.may_compile:
            return self._received(self._outputs(self.term, batch))
        if self._scalar is not None and (results := self._scalar(batch)) is not None:
            return results
        outputs = self._graphs(self._outputs, self.policy, batch) if self._builder is self._graphs else None
        if outputs is None:
            start, outputs = time.perf_counter(), self._outputs(self.term, batch)
            self._builder.graph_for(batch).cost.add(time.perf_counter() - start)
        return self._received(outputs)

    def _outputs(self, energy: Callable[[Batch], Tensor], batch: Batch) -> Sequence[Tensor]:
        """What is compiled. A subclass may add to it, and take its part back in `_received`."""
        return list(differentiate_term(energy, batch))

    def _received(self, outputs: Sequence[Tensor]) -> Results[Tensor]:
        return Results(*outputs)
