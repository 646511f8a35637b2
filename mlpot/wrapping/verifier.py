"""Keeping a wrapped function on the best route that agrees with it."""

import math
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.core.derivatives import differentiate_term
from mlpot.core.results import Results
from mlpot.core.verifier import RECHECK_RATIO, Engine, Route, Verifier
from mlpot.errors import GradientError, NotOneGraphError, TooManyOperationsError, TraceError
from mlpot.tracer.watch import Watch
from mlpot.wrapping.user_function import UserFunction
from mlpot.wrapping.verification import Probe, repeatable_outcome, verify_own_gradient, verify_trace

if TYPE_CHECKING:
    from mlpot.wrapping.base import WrappedFunction

# After this many graphs have been outdated by a changed global or attribute, no more are built.
_MAXIMUM_REBUILDS = 3


class CodeVerifier(Verifier):
    """The code runs traced while that is known to be right, and opaque from the first time it is not.

    Attributes:
        opaque_reason: Why it is not traced, if it is not.
        graph_watch: What the graphs have built in.
        eager_watch: What the last result without a graph was made from.
        changes: How often either has been found changed.
    """

    wraps_code = True
    _potential: "WrappedFunction"

    def __init__(self, potential: "WrappedFunction", function: UserFunction, has_own_forces: bool) -> None:
        super().__init__(potential)
        self._function, self.has_own_forces = function, has_own_forces
        self.opaque_reason: str | None = None
        self.graph_watch = Watch()
        self.eager_watch: Watch | None = None
        self.changes = 0
        self._outdated_by: list[str] = []

    @property
    def opaque_route(self) -> Route | None:
        return None if self.opaque_reason is None else Route(self._opaque_backend, self.opaque_reason)

    @property
    def _opaque_backend(self) -> str:
        return "own-forces" if self.has_own_forces else "finite-difference"

    def refresh(self) -> bool:
        eager = self.eager_watch
        if self.graph_watch.places.are_unchanged() and (eager is None or eager.places.are_unchanged()):
            return False
        if (name := self.graph_watch.changed()) is not None:
            self.outdate(name)
        elif eager is None or eager.changed() is None:
            return False
        self.changes += 1
        self.remember()
        return True

    def outdate(self, cause: str = "something outside its arguments") -> None:
        super().outdate()
        self.graph_watch = Watch()
        self._outdated_by.append(cause)

    def remember(self) -> None:
        for watch in filter(None, (self.graph_watch, self.eager_watch)):
            watch.remember()

    def compared(self, agrees: bool) -> bool:
        if not agrees:
            self.report_staleness()
        self.remember()
        return True

    def graph_key(self, batch: Batch) -> Hashable | None:
        return self._potential.graph_key(batch)

    def limit_stress(self, batch: Batch, results: Results[Tensor]) -> Results[Tensor]:
        return self._potential.limit_stress(batch, results, self.opaque_reason is not None)

    def require_compilable(self) -> None:
        if self.opaque_reason is not None:
            raise NotOneGraphError(self.opaque_reason)
        if len(self._outdated_by) >= _MAXIMUM_REBUILDS:
            raise NotOneGraphError(f"it reads {self._outdated_by[-1]}, which keeps changing")

    def stop_tracing(self, error: TraceError, atoms: int = 0) -> None:
        """`atoms` is the size of the structure that was traced, if one was."""
        if isinstance(error, TooManyOperationsError):
            self._potential.refuse_if_too_slow(error, atoms)
        self.opaque_reason = str(error)
        self.version += 1

    def verify(self, probe: Probe, other_probe: Callable[[], Probe] | None = None) -> None:
        """Settle the route for this sample. Before tracing is given up, `other_probe` gets a second try."""
        outcome = repeatable_outcome(probe)
        if outcome.gradient is not None:
            verify_own_gradient(probe, outcome.gradient)
            # Again, so that code which keeps its last result hands it to the tracer, and is found out.
            if self.opaque_reason is None:
                probe.real(probe.start)
        try:
            if self.opaque_reason is None:
                verify_trace(probe, outcome)
        except TooManyOperationsError:
            raise
        except TraceError as error:
            if other_probe is not None and isinstance(error, GradientError):
                return self.verify(other_probe())
            self.stop_tracing(error)
        if self.opaque_reason is not None:
            self._work_until_recheck = 5 * RECHECK_RATIO
        self.remember()

    def differentiate(self, batch: Batch, engine: Engine) -> Results[Tensor]:
        """By the present route, which is compared with the function itself now and then."""
        start, traced, calls = self._work(), self.opaque_reason is None, self._function.calls
        results = self._by_present_route(batch, engine)
        if traced == (self.opaque_reason is None):
            self._work_until_recheck -= self._work() - start
        if self._work_until_recheck < 0 and (self.opaque_reason is None or self.has_own_forces):
            start = self._work()
            agrees = self._potential.agrees(batch, results)
            self._work_until_recheck = RECHECK_RATIO * (self._work() - start)
            if not agrees:
                self.remember()
                results = self._after_disagreement(batch, engine, results)
        if self._function.calls != calls:
            self.remember()
        return self.limit_stress(batch, results)

    def recheck(self, batch: Batch) -> None:
        if self.opaque_reason is None or self.has_own_forces:
            self._work_until_recheck = -1.0
            self.differentiate(batch, partial(differentiate_term, self._potential))

    def _work(self) -> float:
        """A clock: in seconds, or in calls where those are all the cost."""
        return time.perf_counter() if self.opaque_reason is None else self._function.calls

    def _by_present_route(self, batch: Batch, engine: Engine) -> Results[Tensor]:
        term = self._potential
        if self.opaque_reason is None:
            try:
                results = engine(batch)
            except TraceError as error:
                self.stop_tracing(error, batch.largest_size)
            else:
                if results.is_finite or not math.isfinite(self._real_total(batch)):
                    return results
                self.warn(
                    "has no finite exact derivative at some geometries, as where eigenvalues are equal. "
                    f"There it takes the {self._opaque_backend} route"
                )
        return term.limit_stress(batch, differentiate_term(term.opaque_energies, batch), True)

    def _after_disagreement(self, batch: Batch, engine: Engine, earlier: Results[Tensor]) -> Results[Tensor]:
        """A kink or a cutoff fails the quick comparison too, so the full one decides."""
        self.verified.clear()
        self._potential.check_inputs(batch)
        # All this costs about ten quick comparisons, and a run along a kink would repeat it.
        self._work_until_recheck *= 10
        fresh = self._by_present_route(batch, partial(differentiate_term, self._potential))
        if abs(fresh.energy - self._real_total(batch)) > self.tolerance(fresh) and self.opaque_reason is None:
            self.stop_tracing(TraceError("traced, it gives another energy than it does itself"))
            fresh = self._by_present_route(batch, engine)
        if (fresh.forces - earlier.forces).abs().max() + abs(fresh.energy - earlier.energy) > self.tolerance(
            fresh
        ):
            self.report_staleness()
        return fresh

    def _real_total(self, batch: Batch) -> float:
        return sum(map(self._potential.real_energy, batch.structures))
