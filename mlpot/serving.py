"""Running one term again and again: eagerly at first, and compiled once that pays."""

import time
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from mlpot.batch import Batch
from mlpot.compiler.kernel import Kernel, require_compiler
from mlpot.derivatives import Derivatives, differentiate_term
from mlpot.errors import CompileError, NotOneGraphError
from mlpot.potential import Potential

CompileMode = bool | Literal["auto"]

# About what one compilation takes. Compiling once eager calls have cost as much keeps the total within
# a small factor of the best choice in hindsight, however long the run turns out to be.
COMPILE_SECONDS = 30.0
# Graphs kept for a term that needs one per composition.
_GRAPHS_KEPT = 32
_KERNELS_PER_GRAPH = 4


@dataclass
class _Graph:
    eager_seconds: float = 0.0
    # More than one only where Inductor picked its loops by a size, as it does for long sums.
    kernels: list[Kernel] = field(default_factory=list)


class TermRunner:
    """Evaluates one term of a potential, with gradients off, on one structure at a time."""

    def __init__(self, term: Potential, mode: CompileMode, reported: set[str]) -> None:
        self.term, self.mode = term, mode
        # Shared by the terms of one potential, so that a missing compiler is mentioned once.
        self._reported = reported
        self.compilations = 0
        # Why it has given up compiling, if it has.
        self.obstacle: str | None = None
        # Inputs of the graph rather than constants in it, so that a changed weight is never missed.
        self._weights = dict(term.named_parameters()) | dict(term.named_buffers())
        self._graphs: dict[Hashable, _Graph] = {}

    def __call__(self, batch: Batch) -> Derivatives:
        self.term._admit(batch)
        return self.term._differentiate(batch._narrowed(self.term.cutoff), self._evaluate)

    def _evaluate(self, batch: Batch) -> Derivatives:
        if self.mode is False or batch.numbers.shape[0] == 1:
            return differentiate_term(self.term, batch)
        graph = self._graph_for(batch)
        inputs = self._inputs(batch)
        try:
            kernel = next((kernel for kernel in graph.kernels if kernel.accepts(inputs)), None)
            pays = self.mode is True or graph.eager_seconds >= COMPILE_SECONDS
            if kernel is None and pays and len(graph.kernels) < _KERNELS_PER_GRAPH:
                kernel, graph.eager_seconds = self._compile(batch), 0.0
                graph.kernels.append(kernel)
            if kernel is not None:
                return Derivatives(*kernel(inputs))
        except CompileError as error:
            if self.mode is True and not isinstance(error, NotOneGraphError):
                raise CompileError(f"cannot compile {self.term._label}: {error}") from error
            self._warn(error)
            self.mode, self.obstacle = False, str(error)
        start = time.perf_counter()
        derivatives = differentiate_term(self.term, batch)
        # No single call decides: the first also pays for imports, and one large structure is not a run.
        graph.eager_seconds += min(time.perf_counter() - start, COMPILE_SECONDS / 4)
        return derivatives

    def _warn(self, error: CompileError) -> None:
        if str(error) not in self._reported:
            self._reported.add(str(error))
            warnings.warn(f"{self.term._label} stays in eager mode: {error}", stacklevel=2)

    def _graph_for(self, batch: Batch) -> _Graph:
        # Inductor builds the thread count into its loops.
        key = self.term._graph_key(batch), self.term._graph_version, torch.get_num_threads()
        self._graphs[key] = self._graphs.pop(key, _Graph())
        if len(self._graphs) > _GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        return self._graphs[key]

    def _inputs(self, batch: Batch) -> list[Tensor]:
        return [*self._weights.values(), *batch._tensors()]

    def _compile(self, batch: Batch) -> Kernel:
        require_compiler(batch.positions.device)
        term, names = self.term, list(self._weights)
        fixed_size = term._graph_key(batch) is not None
        batch_axes = [() if fixed_size else axes for axes in batch._axis_names()]

        def evaluate(*tensors: Tensor) -> Derivatives:
            energy = partial(torch.func.functional_call, term, dict(zip(names, tensors, strict=False)))
            return differentiate_term(energy, batch._with_tensors(tensors[len(names) :]))

        # The forces in a perfect crystal are zero, which a wrong graph might get right.
        noise = torch.randn(
            batch.positions.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64
        )
        shaken = replace(batch, positions=batch.positions + 0.02 * noise.to(batch.positions.device))
        tolerance = 1e-9 if term.dtype == torch.float64 else 5e-4
        kernel = Kernel(evaluate, self._inputs(shaken), [()] * len(names) + batch_axes, tolerance)
        self.compilations += 1
        return kernel
