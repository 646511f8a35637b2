"""Keeping a wrapped function on the best route that agrees with it."""

import math
import time
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.core.derivatives import differentiate_term
from mlpot.core.geometry import Structure
from mlpot.core.local import LocalPotential
from mlpot.core.results import Results
from mlpot.core.verifier import RECHECK_RATIO, Engine, Route, Verifier
from mlpot.errors import GradientError, NotOneGraphError, TooManyOperationsError, TraceError
from mlpot.lifting.lifter import Lifter
from mlpot.tracer.watch import Watch
from mlpot.wrapping.verification import Probe, repeatable_outcome, verify_own_gradient, verify_trace

if TYPE_CHECKING:
    from mlpot.wrapping.base import WrappedFunction

# After this many graphs have been outdated by a changed global or attribute, no more are built.
_MAXIMUM_REBUILDS = 3


class CodeVerifier(Verifier):
    """The code runs traced while that is known to be right, and opaque from the first time it is not.

    Attributes:
        opaque_reason: Why it is not traced, if it is not.
        table_reason: The same, while a table stands in for its trace. It does not count as opaque then.
        graph_watch: What the graphs have built in.
        eager_watch: What the last result without a graph was made from.
        changes: How often either has been found changed.
    """

    wraps_code = True
    _potential: "WrappedFunction"
    # Whether its own forces have been the trace's in every comparison, so that either may serve.
    _are_own_forces_exact = True
    table_reason: str | None = None
    may_tabulate = True

    def __init__(self, potential: "WrappedFunction", has_own_forces: bool) -> None:
        super().__init__(potential)
        self.has_own_forces = has_own_forces
        self.opaque_reason: str | None = None
        self.graph_watch = Watch()
        self.eager_watch: Watch | None = None
        self.changes = 0
        self._outdated_by: list[str] = []

    @property
    def opaque_route(self) -> Route | None:
        return None if self.opaque_reason is None else Route(self._opaque_backend, self.opaque_reason)

    @property
    def is_rough(self) -> bool:
        """Whether its forces may be the energy's gradient only as nearly as opaque code's must."""
        return self.opaque_reason is not None or self._may_use_own_forces and not self._are_own_forces_exact

    @property
    def _may_use_own_forces(self) -> bool:
        # A calculator has started on them, so its user loses nothing by them.
        return self.has_own_forces and (
            self._are_own_forces_exact or self._potential.function.calculator is not None
        )

    @cached_property
    def lifter(self) -> Lifter:
        return Lifter(self._potential.name, self._potential.cutoff)

    @property
    def may_be_lifted(self) -> bool:
        return self._potential.may_be_lifted

    def lifted(self, structure: Structure) -> LocalPotential | None:
        # Code that has a route of its own is left on it, rather than lifted again and again.
        is_restless = len(self._outdated_by) >= _MAXIMUM_REBUILDS and not self._potential.is_only_lifted
        return None if is_restless else self._potential.lifted(structure)

    @property
    def shares_otherwise(self) -> bool:
        return False in self.lifter.same_shares and not self._potential.is_only_lifted

    def recheck_lifted(self, structure: Structure) -> None:
        if not self._potential.lifted_still_holds(structure):
            self.report_staleness()

    def defer_tracing(self, reason: str) -> None:
        """Run it opaque until `try_tracing` is called."""
        self.opaque_reason, self.is_untried = reason, True

    def try_tracing(self, batch: Batch) -> None:
        if not self.is_untried:
            return
        watch, self.eager_watch = self.eager_watch, None
        try:
            # Before any comparison, whose real calls may be dear and are in vain if it does not trace.
            with torch.inference_mode(False), torch.no_grad():
                self._potential.traced_energies(batch.narrowed(self._potential.cutoff))
        except TraceError as error:
            self.eager_watch = watch
            self.stop_tracing(error, batch.largest_size)
        else:
            self.opaque_reason, self.is_untried, self._work_until_recheck = None, False, 0.0
            self.verified.clear()
        self.remember()
        self._potential.check_inputs(batch)

    def use_table(self, is_used: bool) -> None:
        """For opaque code: from now on `traced_energies` come from a table of its values, or no longer do."""
        if is_used != (self.table_reason is not None):
            self.table_reason, self.opaque_reason = self.opaque_reason, self.table_reason
            self.version, self._work_until_recheck = self.version + 1, 0.0

    def explain(self, route: Route) -> Route:
        if self.table_reason is None:
            return route
        how = "it runs as" if route.backend == "compiled" else f"{route.reason}. It runs as"
        return route._replace(reason=f"{how} a checked spline table, being opaque: {self.table_reason}")

    def has_own_results(self, batch: Batch) -> bool:
        return self._may_use_own_forces and self._potential.has_own_results(batch)

    def own_results(self, batch: Batch) -> Results[Tensor]:
        return self._potential.limit_stress(batch, self._potential.own_results(batch), True)

    @property
    def _opaque_backend(self) -> str:
        return "own-forces" if self.has_own_forces else "finite-difference"

    def refresh(self) -> bool:
        if self.table_reason is not None:
            if is_stale := self._potential.is_table_stale():
                self.outdate()
            return is_stale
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
        self.lifter.forget()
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
        self.opaque_reason, self.is_untried = str(error), False
        if self.table_reason is not None:
            self.opaque_reason = f"{self.table_reason}. No table can stand in for it: {error}"
            self.table_reason, self.may_tabulate = None, False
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
            if self.opaque_reason is None and self.table_reason is None:
                exact = verify_trace(probe, outcome)
                if outcome.gradient is not None:
                    gap = np.abs(outcome.gradient - exact).max()
                    self._are_own_forces_exact &= bool(gap <= 1e-9 * np.abs(exact).max() + 1e-11)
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
        start, traced, calls = self._work(), self.opaque_reason is None, self._potential.function.calls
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
        if self._potential.function.calls != calls:
            self.remember()
        return self.limit_stress(batch, results)

    def is_due_after(self, seconds: float) -> bool:
        """Count a compiled step that went past `differentiate`. True if it is time for that to compare."""
        self._work_until_recheck -= seconds
        return self._work_until_recheck < 0

    def recheck(self, batch: Batch) -> None:
        if self.opaque_reason is None or self.has_own_forces:
            self._work_until_recheck = -1.0
            self.differentiate(batch, partial(differentiate_term, self._potential))

    def _work(self) -> float:
        """A clock: in seconds, or in calls where those are all the cost."""
        return time.perf_counter() if self.opaque_reason is None else self._potential.function.calls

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
        # With gradients on, the results must lead back to the parameters.
        if not torch.is_grad_enabled() and term.has_own_results(batch):
            return self.own_results(batch)
        return term.limit_stress(batch, differentiate_term(term.opaque_energies, batch), True)

    def _after_disagreement(self, batch: Batch, engine: Engine, earlier: Results[Tensor]) -> Results[Tensor]:
        """A kink or a cutoff fails the quick comparison too, so the full one decides."""
        self.verified.clear()
        self._potential.check_inputs(batch)
        # All this costs about ten quick comparisons, and a run along a kink would repeat it.
        self._work_until_recheck *= 10
        fresh = self._by_present_route(batch, partial(differentiate_term, self._potential))
        if abs(fresh.energy - self._real_total(batch)) > self.tolerance(fresh) and self.opaque_reason is None:
            form = "traced" if self.table_reason is None else "tabulated"
            self.stop_tracing(TraceError(f"{form}, it gives another energy than it does itself"))
            fresh = self._by_present_route(batch, engine)
        if (fresh.forces - earlier.forces).abs().max() + abs(fresh.energy - earlier.energy) > self.tolerance(
            fresh
        ):
            self.report_staleness()
        return fresh

    def _real_total(self, batch: Batch) -> float:
        return sum(map(self._potential.real_energy, batch.structures))
