"""Running a wrapped function of all the positions as a scalar graph, which needs no compiler of its own."""

import ctypes
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.modes import with_autograd
from mlpot.compiler.policy import INTERPRETER_SECONDS, PLAN_SECONDS, CompilePolicy, Cost
from mlpot.compiler.scalar.graph import ScalarGraph, record_graph
from mlpot.compiler.scalar.library import Status, load_interpreter
from mlpot.compiler.scalar.plan import Plan
from mlpot.compiler.weights import call_with, weights_of
from mlpot.core.batch import Batch
from mlpot.core.derivatives import UNIT_STRAINS
from mlpot.core.results import Results
from mlpot.core.snapshot import Snapshot
from mlpot.errors import CompileError, NotOneGraphError
from mlpot.wrapping.structure import WrappedStructure

_COMPOSITIONS_KEPT, _PLANS_KEPT = 32, 4
# It gives up once failed guards have cost this many more plans than all its calls have paid for.
_MOST_IN_VAIN, _MOST_SAVING = 8, 0.25
# In Å. A comparison takes the largest that the guards allow: a wrong graph might give a crystal's zeros.
_SHAKES = (2e-2, 1e-4, 1e-7)
# From minus the derivative by a deformation, (9,), to the strain gradient.
_TO_VOIGT = -UNIT_STRAINS.reshape(6, 9).T
# With fewer nodes than this, a plan is always quicker than eager calls.
_SMALL_GRAPH = 500_000
_UNKNOWN = np.broadcast_to(np.nan, (1, 6))


@dataclass
class Plans:
    """For one composition. Each holds while its guards do, and the last one used comes first."""

    cost: Cost  # to which the caller adds its eager calls
    builds: list[Plan] = field(default_factory=list)


class _Step(NamedTuple):
    """All that a step needs if only the positions have changed."""

    conditions: tuple[object, ...]
    plan: Plan
    forces: np.ndarray
    # (3, atoms + 3) and (atoms + 3, 3): the positions and the cell's vectors, and the forces on them.
    vectors: np.ndarray
    descent: np.ndarray
    to_strain: np.ndarray | None
    weights: list[tuple[np.ndarray, Tensor]]


class ScalarLoop:
    """Gives None for a structure that the caller must do in another way.

    Attributes:
        count: How many plans it has made.
        obstacle: Why it has given up, if it has.
    """

    def __init__(self, term: WrappedStructure, policy: CompilePolicy) -> None:
        self._term, self._policy = term, policy
        # Inputs of a graph rather than constants in it, so that a changed weight is never missed.
        self._weights = {name: weight for name, weight in weights_of(term).items() if weight.numel()}
        # In plans: what those after a failed guard have cost less what calls have saved, and what one saves.
        self.count, self._debt, self._saving = 0, 0.0, 0.0
        self.obstacle: str | None = None
        self._plans: dict[Hashable, Plans] = {}
        self._library: ctypes.CDLL | None = None
        with suppress(CompileError):
            self._library = load_interpreter(may_build=False)
        # The plan that gave the last results for a batch, and for which version of the term.
        self._served: tuple[Plan, int] | None = None
        self._step: _Step | None = None
        self._lock = threading.Lock()

    def graph_for(self, batch: Batch) -> Plans:
        key = self._term.graph_key(batch), self._term.verifier.version
        new = Plans(Cost(INTERPRETER_SECONDS if self._library is None else PLAN_SECONDS))
        self._plans[key] = self._plans.pop(key, new)
        if len(self._plans) > _COMPOSITIONS_KEPT:
            del self._plans[next(iter(self._plans))]
        return self._plans[key]

    def step(self, snapshot: Snapshot) -> Results[np.ndarray] | None:
        """The quick way, from `settle` until anything but the positions changes or a comparison is due."""
        start, state, verifier = time.perf_counter(), snapshot.state, self._term.verifier
        now = state.numbers, state.cell, state.others, snapshot.wants_stress, verifier.version
        with self._lock:
            if (step := self._step) is not None and step.conditions == now:
                _, plan, forces, vectors, descent, to_strain, weights = step
                for place, weight in weights:
                    place[...] = weight.detach().numpy()
                if not (plan.run(state.positions) or verifier.is_due_after(time.perf_counter() - start)):
                    self._debt -= self._saving
                    strain = (
                        _UNKNOWN if to_strain is None else vectors.dot(descent).reshape(1, 9).dot(to_strain)
                    )
                    return Results(plan.results.copy(), forces.copy(), strain)
            self._step = self._served = None
        return None

    def settle(self, snapshot: Snapshot, batch: Batch) -> None:
        """Let `step` go on from these atoms, if a plan has served them and they have passed all checks."""
        with self._lock:
            if self._served is None or self._served[0] not in self.graph_for(batch).builds:
                return
            (plan, version), term, state, count = self._served, self._term, snapshot.state, len(batch.numbers)
            plan.inputs[:] = np.concatenate([x.numpy().ravel() for x in self._inputs(batch)])
            to_strain = None
            if term.has_stress or batch.wants_stress:
                # What the term leaves of a strain gradient is linear in it.
                each = Results(batch.charges, batch.positions, torch.eye(6, dtype=torch.float64))
                to_strain = _TO_VOIGT @ term.verifier.limit_stress(batch, each).strain_gradients.numpy()
            vectors, descent = (x[: 3 * count + 9].reshape(-1, 3) for x in (plan.inputs, plan.descent))
            ends = np.cumsum([vectors.size, *(weight.numel() for weight in self._weights.values())])
            places = zip(np.split(plan.inputs, ends)[1:], self._weights.values(), strict=False)
            weights = [(place.reshape(weight.shape), weight) for place, weight in places]
            conditions = state.numbers, state.cell, state.others, snapshot.wants_stress, version
            self._step = _Step(conditions, plan, descent[:count], vectors.T, descent, to_strain, weights)
            term.verifier.eager_watch = None

    def __call__(self, batch: Batch) -> Results[Tensor] | None:
        """For one structure that has passed the term's checks."""
        with self._lock:
            self._step = self._served = None
            if self.obstacle is not None or not self._policy.may_compile or len(batch.numbers) == 1:
                return None
            try:
                return self._by_some_plan(batch)
            except NotOneGraphError as error:
                self.obstacle = str(error)
            except CompileError as error:
                self._policy.failed(error)
            self._plans.clear()
            return None

    def _by_some_plan(self, batch: Batch) -> Results[Tensor] | None:
        plans = self.graph_for(batch)
        for plan in plans.builds:
            if (status := self._run(plan, batch)) != Status.GUARD_FAILED:
                break
        else:
            if not (plans.builds or self._policy.should_build(plans.cost)):
                return None
            self._charge(bool(plans.builds), "its path changes at nearly every step")
            plan = self._planned(batch)
            self.count += 1
            status = self._run(plan, batch)
        plans.builds[:] = [plan, *(other for other in plans.builds if other is not plan)][:_PLANS_KEPT]
        if status != Status.DONE:
            self._charge(_MOST_SAVING, "its graph seldom gives a finite result")
            return None
        self._debt -= self._saving
        self._served = plan, self._term.verifier.version
        return _results(plan)

    def _charge(self, plans: float, cause: str) -> None:
        self._debt += plans
        if self._debt > _MOST_IN_VAIN:
            raise NotOneGraphError(cause)

    def _inputs(self, batch: Batch) -> list[Tensor]:
        return [x.detach() for x in (batch.positions, batch.cells, *self._weights.values())]

    def _run(self, plan: Plan, batch: Batch) -> int:
        arrays = [x.numpy().ravel() for x in self._inputs(batch)]
        plan.inputs[:] = np.concatenate(arrays)
        return plan.run(arrays[0].tobytes())

    def _planned(self, batch: Batch) -> Plan:
        def energies(positions: Tensor, cells: Tensor, *values: Tensor) -> Tensor:
            weights = dict(zip(self._weights, values, strict=True))
            return call_with(self._term, weights, replace(batch, positions=positions, cells=cells))

        start, inputs = time.perf_counter(), self._inputs(batch)
        graph = record_graph(energies, inputs, may_call=True)
        self._library = self._library or load_interpreter()
        plan = Plan(self._library, graph, [x.numpy() for x in inputs])
        self._saving = min(self._compare(graph, plan, batch) / (time.perf_counter() - start), _MOST_SAVING)
        return plan

    def _compare(self, graph: ScalarGraph, plan: Plan, batch: Batch) -> float:
        """With eager, whose time in seconds it gives."""
        noise = torch.from_numpy(np.random.default_rng(0).normal(size=batch.positions.shape))
        for shake in (*_SHAKES, 0):
            shaken, start = replace(batch, positions=batch.positions + shake * noise), time.perf_counter()
            if shake == 0 and graph.reads_floats:
                raise NotOneGraphError("it reads the values of numbers that change with the positions")
            if self._run(plan, shaken) == Status.DONE:
                break
        else:
            raise NotOneGraphError("its graph gives no result where it was recorded")
        middle, wanted = time.perf_counter(), self._eagerly(shaken)
        seconds, size = (middle - start, time.perf_counter() - middle), wanted[1].size
        found = plan.results, plan.descent[:size], plan.descent[size : size + 9]
        # The derivative by the cell may be what is left of large terms, and has no meaning with no cell.
        known = np.isfinite(found[2]) & np.isfinite(wanted[2])
        floors = 1e-3, 1e-3, 1e-3 + np.abs(wanted[1]).max()
        for own, other, floor, part in zip(found, wanted, floors, (..., ..., known), strict=True):
            gap = np.abs(own[part] - other[part]).max(initial=0)
            if not gap <= 1e-9 * (np.abs(other[part]).max(initial=0) + floor):
                raise NotOneGraphError(f"its graph differs from eager by {gap:.3g}")
        if len(graph) > _SMALL_GRAPH and seconds[0] > seconds[1]:
            raise NotOneGraphError("its arrays are so large that they are quicker done whole")
        return seconds[1]

    def _eagerly(self, batch: Batch) -> list[np.ndarray]:
        """The energies, and minus their gradients by positions and cell. `torch.func` is slow to import."""
        with with_autograd():
            positions, cells = leaves = [x.clone().requires_grad_() for x in (batch.positions, batch.cells)]
            energies = self._term.traced_energies(replace(batch, positions=positions, cells=cells))
            total = -energies.sum() + 0 * positions.sum()
            gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
        self._term.verifier.remember()
        return [x.numpy(force=True).ravel() for x in (energies, *gradients)]


def _results(plan: Plan) -> Results[Tensor]:
    count = len(plan.results)
    vectors, descent = (x[: 3 * count + 9].reshape(-1, 3) for x in (plan.inputs, plan.descent))
    strain = (vectors.T @ descent).reshape(1, 9) @ _TO_VOIGT
    return Results(*map(torch.from_numpy, (plan.results.copy(), descent[:count].copy(), strain)))
