"""Running one term again and again: eagerly at first, and compiled once that pays."""

import threading
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.cache import NotCachedError
from mlpot.compiler.inductor import InductorGraph, Tolerance, require_compiler
from mlpot.compiler.policy import GRAPH_SECONDS, KERNEL_SECONDS, CompileMode
from mlpot.compiler.weights import call_with, weights_of
from mlpot.core.batch import Batch
from mlpot.core.derivatives import Derivatives, differentiate_term
from mlpot.core.geometry import refuse_coincident_atoms
from mlpot.core.potential import Potential, device_of
from mlpot.core.snapshot import Results, Snapshot
from mlpot.errors import CompileError, InputError, NotOneGraphError, TraceError
from mlpot.kernels.runner import LocalRunner

# From this size, one eager call could cost as much as building kernels.
_ATOMS_TO_COMPILE_AT_ONCE = 2000
# Graphs kept for a term that needs one per composition.
_GRAPHS_KEPT = 32
_KERNELS_PER_GRAPH = 4


@dataclass
class _Graph:
    eager_seconds: float = 0.0
    # More than one only where Inductor picked its loops by a size, as it does for long sums.
    kernels: list[InductorGraph] = field(default_factory=list)


class TermRunner:
    """Evaluates one term of a potential, with gradients off, on one structure at a time."""

    def __init__(self, term: Potential, mode: CompileMode, skin: float | None, reported: set[str]) -> None:
        self.term, self.mode, self._skin, self._device = term, mode, skin, device_of(term)
        # Shared by the terms of one potential, so that a missing compiler is mentioned once.
        self._reported = reported
        self._graph_count = 0
        # Why it has given up compiling, if it has.
        self.obstacle: str | None = None
        # Inputs of the graph rather than constants in it, so that a changed weight is never missed.
        self._weights = weights_of(term)
        self._graphs: dict[Hashable, _Graph] = {}
        self.local: LocalRunner | None = None
        # What the local kernels are recorded from.
        self._local_term = term
        # Two threads in one C++ force_loop would corrupt its memory.
        self._lock = threading.Lock()
        self._is_local = mode is not False and term._local_form is not None and self._device.type == "cpu"
        # Until there is a `local` runner, the time spent without one; None before the first try.
        self._seconds_waited: float | None = None

    @property
    def compilations(self) -> int:
        """How many distinct graphs or kernels it has used."""
        return self._graph_count + (len(self.local.codes) if self.local else 0)

    def __call__(self, snapshot: Snapshot) -> Results:
        results = self._locally(snapshot) if self._is_local else None
        return self._in_torch(snapshot) if results is None else results

    def _in_torch(self, snapshot: Snapshot) -> Results:
        start = time.perf_counter()
        with torch.inference_mode(False), torch.no_grad():
            batch = snapshot.batch(self.term.cutoff, self._device)
            self.term._is_outdated()
            self.term._admit(batch)
            energies, forces, strain = (
                x.cpu().numpy() for x in self.term._differentiate(batch, self._evaluate)
            )
        # No single call decides, since the first also pays for imports.
        self._seconds_waited = (self._seconds_waited or 0) + min(
            time.perf_counter() - start, KERNEL_SECONDS / 4
        )
        strain = strain if np.isfinite(strain).all() else np.full_like(strain, np.nan)
        if not np.isfinite(energies.sum() + forces.sum()):
            refuse_coincident_atoms(snapshot.structure)
            broken = np.flatnonzero(~np.isfinite(energies + forces.sum(axis=1)))[:10].tolist()
            raise InputError(f"{self.term._label} gives a NaN or infinite energy or force on atoms {broken}")
        return float(energies.sum()), energies, np.ascontiguousarray(forces), strain[0]

    def _locally(self, snapshot: Snapshot) -> Results | None:
        local = self.local
        try:
            if local is None:
                large = len(snapshot.state.positions) >= 24 * _ATOMS_TO_COMPILE_AT_ONCE
                pays = self.mode is True or large or (self._seconds_waited or 0) >= KERNEL_SECONDS
                if not pays and self._seconds_waited is not None:
                    return None
                # What an earlier process has built is used from the first call.
                local = LocalRunner(self._local_term, self._skin, may_build=pays)
            with self._lock:
                results = local(snapshot)
            self.local, local.may_build = local, True
            return results
        except NotCachedError:
            return None
        except (NotOneGraphError, TraceError) as error:
            self.local, self._is_local = None, False
            if self.term._local_form == "sites" and self.term._wraps_function:
                self._give_up(NotOneGraphError(str(error)))
        except CompileError as error:
            self.local, self._is_local = None, False
            self._give_up(error)
        return None

    def _give_up(self, error: CompileError) -> None:
        if self.mode is True and not isinstance(error, NotOneGraphError):
            raise CompileError(f"cannot compile {self.term._label}: {error}") from error
        if str(error) not in self._reported:
            self._reported.add(str(error))
            warnings.warn(f"{self.term._label} stays in eager mode: {error}", stacklevel=2)
        self.mode, self.obstacle = False, str(error)

    def _evaluate(self, batch: Batch) -> Derivatives:
        if self.mode is False or self._is_local or batch.numbers.shape[0] == 1:
            return self._received(self._outputs(self.term, batch))
        graph = self._graph_for(batch)
        inputs = self._inputs(batch)
        try:
            kernel = next((kernel for kernel in graph.kernels if kernel.accepts(inputs)), None)
            pays = self.mode is True or graph.eager_seconds >= GRAPH_SECONDS
            if kernel is None and pays and len(graph.kernels) < _KERNELS_PER_GRAPH:
                kernel, graph.eager_seconds = self._compile(batch), 0.0
                graph.kernels.append(kernel)
            if kernel is not None:
                return self._received(kernel(inputs))
        except CompileError as error:
            self._give_up(error)
        start = time.perf_counter()
        derivatives = self._received(self._outputs(self.term, batch))
        # No single call decides: the first also pays for imports, and one large structure is not a run.
        graph.eager_seconds += min(time.perf_counter() - start, GRAPH_SECONDS / 4)
        return derivatives

    def _outputs(self, energy: Callable[[Batch], Tensor], batch: Batch) -> Sequence[Tensor]:
        """What is compiled. A subclass may add to it, and take its part back in `_received`."""
        return differentiate_term(energy, batch)

    def _received(self, outputs: Sequence[Tensor]) -> Derivatives:
        return Derivatives(*outputs)

    def _graph_for(self, batch: Batch) -> _Graph:
        # Inductor builds the thread count into its loops.
        key = self.term._graph_key(batch), self.term._graph_version, torch.get_num_threads()
        self._graphs[key] = self._graphs.pop(key, _Graph())
        if len(self._graphs) > _GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        return self._graphs[key]

    def _inputs(self, batch: Batch) -> list[Tensor]:
        return [*self._weights.values(), *batch._tensors()]

    def _compile(self, batch: Batch) -> InductorGraph:
        require_compiler(batch.positions.device)
        term, names = self.term, list(self._weights)
        fixed_size = term._graph_key(batch) is not None
        batch_axes = [() if fixed_size else axes for axes in batch._axis_names()]

        def evaluate(*tensors: Tensor) -> Sequence[Tensor]:
            energy = partial(call_with, term, dict(zip(names, tensors, strict=False)))
            return self._outputs(energy, batch._with_tensors(tensors[len(names) :]))

        # The forces in a perfect crystal are zero, which a wrong graph might get right.
        noise = torch.randn(
            batch.positions.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64
        )
        shaken = replace(batch, positions=batch.positions + 0.02 * noise.to(batch.positions.device))
        tolerance = Tolerance(1e-9 if term.dtype == torch.float64 else 5e-4)
        kernel = InductorGraph(evaluate, self._inputs(shaken), [()] * len(names) + batch_axes, tolerance)
        self._graph_count += 1
        return kernel
