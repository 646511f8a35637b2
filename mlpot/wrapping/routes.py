"""Keeping a wrapped function on the best route that agrees with it."""

import math
import time
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from mlpot.compiler.values import is_recording, is_symbolic
from mlpot.core.batch import Batch
from mlpot.core.derivatives import Derivatives, differentiate_term
from mlpot.core.geometry import Structure
from mlpot.errors import NotOneGraphError, SlopeError, TooManyOperationsError, TraceError
from mlpot.tracer.watch import Watch
from mlpot.wrapping.base import WrappedFunction
from mlpot.wrapping.user_function import Rows
from mlpot.wrapping.verification import Probe, repeatable_outcome, verify_own_gradient, verify_trace

# The work between two comparisons with the real function, over the work that the last one took.
RECHECK_RATIO = 70.0
# After this many graphs have been outdated by a changed global or attribute, no more are built.
_MAXIMUM_REBUILDS = 3
# Comparing this much takes about a millisecond.
_BYTES_TO_MENTION = 8_000_000


class RoutedFunction(WrappedFunction):
    """Runs traced while that is known to be right, and as opaque code from the first time it is not."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._has_own_forces = bool(self._returns.sign)
        self._verified: set[Hashable] = set()
        # What the graphs have built in, and what the last result without one was made from.
        self._graph_watch = Watch()
        self._eager_watch: Watch | None = None
        self._outdated_by: list[str] = []
        self._changes = 0
        self._warned: set[str] = set()
        self._work_until_recheck = 0.0

    def _examine(self, batch: Batch) -> None:
        """Verify the function for whatever is new in `batch`."""
        raise NotImplementedError

    def _traced_energies(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def _opaque_energies(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def _agrees(self, batch: Batch, derivatives: Derivatives) -> bool:
        """Whether these are the real function's energies and forces, as far as a few calls can tell."""
        raise NotImplementedError

    def _real_energy(self, structure: Structure) -> float:
        """In eV, from the function itself."""
        raise NotImplementedError

    def _real_total(self, batch: Batch) -> float:
        return sum(map(self._real_energy, batch._structures))

    def _opaque_derivatives(self, batch: Batch) -> Derivatives:
        return differentiate_term(self._opaque_energies, batch)

    def forward(self, batch: Batch) -> Tensor:
        if is_symbolic(batch.positions):
            self._require_compilable()
            return self._traced_energies(batch)
        self._admit(batch)
        if self._opaque_reason is not None:
            return self._opaque_energies(batch)
        self._eager_watch = None
        return self._traced_energies(batch)

    def _admit(self, batch: Batch) -> None:
        self._is_outdated()
        calls = self._function.calls
        self._examine(batch)
        if self._function.calls != calls:
            self._remember()

    def _remember(self) -> None:
        """After real calls, which may move a counter or fill a cache, and outdate nothing by that."""
        for watch in filter(None, (self._graph_watch, self._eager_watch)):
            watch.remember()

    def _differentiate(self, batch: Batch, engine: Callable[[Batch], Derivatives]) -> Derivatives:
        if self._is_outdated():
            self._admit(batch)
        start, traced, calls = self._work(), self._opaque_reason is None, self._function.calls
        derivatives = self._by_present_route(batch, engine)
        if traced == (self._opaque_reason is None):
            self._work_until_recheck -= self._work() - start
        if self._work_until_recheck < 0 and (self._opaque_reason is None or self._has_own_forces):
            start = self._work()
            agrees = self._agrees(batch, derivatives)
            self._work_until_recheck = RECHECK_RATIO * (self._work() - start)
            if not agrees:
                self._remember()
                derivatives = self._after_disagreement(batch, engine, derivatives)
        if self._function.calls != calls:
            self._remember()
        return derivatives

    def _work(self) -> float:
        """A clock: in seconds, or in calls where those are all the cost."""
        return time.perf_counter() if self._opaque_reason is None else self._function.calls

    def _by_present_route(self, batch: Batch, engine: Callable[[Batch], Derivatives]) -> Derivatives:
        if self._opaque_reason is None:
            try:
                derivatives = engine(batch)
            except TraceError as error:
                self._stop_tracing(error, batch)
            else:
                if _is_finite(derivatives) or not math.isfinite(self._real_total(batch)):
                    return derivatives
                self._warn(
                    "has no finite exact derivative at some geometries, as where eigenvalues are equal. "
                    f"There it takes the {self._opaque_route} route"
                )
        return self._opaque_derivatives(batch)

    def _after_disagreement(
        self, batch: Batch, engine: Callable[[Batch], Derivatives], earlier: Derivatives
    ) -> Derivatives:
        """A kink or a cutoff fails the quick comparison too, so the full one decides."""
        self._verified.clear()
        self._admit(batch)
        # All this costs about ten quick comparisons, and a run along a kink would repeat it.
        self._work_until_recheck *= 10
        fresh = self._by_present_route(batch, lambda batch: differentiate_term(self, batch))
        energy, real = fresh.energies.sum().item(), self._real_total(batch)
        if self._opaque_reason is None and abs(energy - real) > self._tolerance(fresh):
            self._stop_tracing(TraceError("traced, it gives another energy than it does itself"), batch)
            fresh = self._by_present_route(batch, engine)
        if (fresh.forces - earlier.forces).abs().max() + abs(
            fresh.energies.sum() - earlier.energies.sum()
        ) > self._tolerance(fresh):
            self._report_staleness()
        return fresh

    def _tolerance(self, derivatives: Derivatives) -> float:
        """In eV, on the total energy."""
        relative = 1e-9 if self.dtype == torch.float64 else 1e-4
        return relative * derivatives.energies.detach().abs().sum().item() + 1e-11

    def _verify(self, probe: Probe, other_probe: Callable[[], Probe] | None = None) -> None:
        """Settle the route for this sample. Before tracing is given up, `other_probe` gets a second try."""
        outcome = repeatable_outcome(probe)
        if outcome.gradient is not None:
            verify_own_gradient(probe, outcome.gradient)
            # Again, so that code which keeps its last result hands it to the tracer, and is found out.
            if self._opaque_reason is None:
                probe.real(probe.start)
        try:
            if self._opaque_reason is None:
                verify_trace(probe, outcome)
        except TooManyOperationsError:
            raise
        except TraceError as error:
            if other_probe is not None and isinstance(error, SlopeError):
                return self._verify(other_probe())
            self._opaque_reason = str(error)
        if self._opaque_reason is not None:
            self._work_until_recheck = 5 * RECHECK_RATIO
        self._remember()

    def _stop_tracing(self, error: TraceError, batch: Batch) -> None:
        self._opaque_reason = str(error)

    @property
    def _opaque_route(self) -> str:
        return "own-forces" if self._has_own_forces else "finite-difference"

    def _traced(
        self, arguments: Mapping[str, Any] | Rows, like: Tensor, pick: Callable[[Any], Any]
    ) -> Tensor:
        """In eV."""
        for_graph = is_symbolic(like) or is_recording()
        self._eager_watch = None if for_graph else self._eager_watch or Watch()
        energies = self._function.trace(arguments, like, pick, self._eager_watch or self._graph_watch)
        if for_graph and (size := self._graph_watch.places.bytes_compared) > _BYTES_TO_MENTION:
            self._warn(
                f"reads arrays that are compared at every call, in case they change: {size / 1e6:.0f} MB. "
                "To spare that time, make them read-only with array.setflags(write=False)"
            )
        return energies if self._units.energy == 1 else energies * self._units.energy

    def _require_compilable(self) -> None:
        if self._opaque_reason is not None:
            raise NotOneGraphError(self._opaque_reason)
        if len(self._outdated_by) >= _MAXIMUM_REBUILDS:
            raise NotOneGraphError(f"it reads {self._outdated_by[-1]}, which keeps changing")

    def _is_outdated(self) -> bool:
        eager = self._eager_watch
        if self._graph_watch.places.are_unchanged() and (eager is None or eager.places.are_unchanged()):
            return False
        if (name := self._graph_watch.changed()) is not None:
            self._outdate_graphs(name)
            self._verified.clear()
        elif eager is None or eager.changed() is None:
            return False
        self._changes += 1
        self._remember()
        return True

    def _after_comparison(self, agrees: bool) -> bool:
        if not agrees:
            self._verified.clear()
            self._report_staleness()
        self._remember()
        return True

    def _report_staleness(self) -> None:
        self._outdate_graphs("something outside its arguments")
        self._warn("has stopped agreeing with the code made from it, so some earlier results may be stale")

    def _outdate_graphs(self, cause: str) -> None:
        self._graph_watch = Watch()
        self._outdated_by.append(cause)
        self._graph_version += 1

    def _warn(self, message: str) -> None:
        if message[:30] not in self._warned:
            self._warned.add(message[:30])
            warnings.warn(f"{self._label} {message}", stacklevel=2)


def _is_finite(derivatives: Derivatives) -> bool:
    return bool((derivatives.energies.detach().sum() + derivatives.forces.detach().sum()).isfinite())
