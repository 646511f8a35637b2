"""One term's energy, its forces, the loss and that loss's gradient, as one compiled graph."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from mlpot.compiler.inductor import ConcurrentGraph, InductorGraph, Tolerance, require_compiler
from mlpot.compiler.weights import call_with, weights_of
from mlpot.core.batch import Batch
from mlpot.core.derivatives import differentiate_term
from mlpot.core.potential import Potential, device_of
from mlpot.core.results import Results
from mlpot.core.verifier import Verifiers, potentials_in
from mlpot.terms.regions import RegionBatch
from mlpot.terms.subset import Subset
from mlpot.training.loss import Targets, loss_of, with_gradients

# Force training makes about six operations of each one in the energy.
_MOST_OPERATIONS = 15_000
# Inductor picks some loops by size, so one graph may not serve every batch. Rare ones run eagerly.
_MOST_KERNELS, _MISSES_PER_KERNEL = 2, 500
# A gradient is small, so it is compared relative to itself. Near the optimum it is a sum that nearly cancels.
_TOLERANCES = {torch.float32: Tolerance(1e-2, floor=1e-3), torch.float64: Tolerance(1e-7, floor=1e-3)}


def can_compile(term: Potential) -> bool:
    """Wrapped functions have few parameters, and their own ways to be checked."""
    if any(part.verifier.wraps_code for part in potentials_in(term)) or term.why_eager is not None:
        return False
    # A graph takes every structure to have a region.
    may_be_empty = isinstance(term, Subset) and term.selection.invert
    return not may_be_empty and any(parameter.requires_grad for parameter in term.parameters())


class Part(NamedTuple):
    """Some of a step's structures. The loss is a sum over parts."""

    batch: Batch
    others: Results[Tensor] | None  # the sum of the other terms
    targets: Targets


class CompiledLoss:
    """Stands in for `loss_of`. It builds its graph at the first call, or raises CompileError."""

    def __init__(self, term: Potential) -> None:
        require_compiler(device_of(term))
        self.term = term
        tensors = weights_of(term)
        self._trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        self._fixed = {name: tensor for name, tensor in tensors.items() if not tensor.requires_grad}
        self.kernels: list[InductorGraph] = []
        self._misses = 0

    def __call__(self, parts: Sequence[Part]) -> Tensor | None:
        """None for parts that no graph fits. On a CPU, each runs on a thread of its own."""
        batches, added, calls = zip(*map(self._inputs, parts), strict=True)
        kernel = next((kernel for kernel in self.kernels if all(map(kernel.accepts, calls))), None)
        if kernel is None:
            if any(map(_has_one_atom, batches)) or len(self.kernels) == _MOST_KERNELS:
                return None
            self._misses += 1
            if self.kernels and self._misses < _MISSES_PER_KERNEL:
                return None
            kernel = self._compile(batches[0], calls[0], len(self._trained) + len(added[0]))
            self.kernels.append(kernel)
            if not all(map(kernel.accepts, calls)):
                return None
        outputs = kernel.map(calls) if isinstance(kernel, ConcurrentGraph) else map(kernel, calls)
        columns, shared = list(zip(*outputs, strict=True)), 1 + len(self._trained)
        loss, *gradients = (sum(rest, first) for first, *rest in columns[:shared])
        gradients += [gradient for row in zip(*columns[shared:], strict=True) for gradient in row]
        return with_gradients(loss, gradients, [*self._trained.values(), *chain(*added)])

    def _inputs(self, part: Part) -> tuple[Batch, list[Tensor], list[Tensor]]:
        """The batch as the graph sees it, what the other terms add, and all of the graph's inputs."""
        batch, others, (frames, *targets) = part
        Verifiers(self.term).check(batch)
        # Graphs treat a size of one as special, so there is always one more structure, with no atoms.
        batch = replace(batch.narrowed(self.term.cutoff), cells=_padded(batch.cells))
        if isinstance(self.term, Subset):
            batch = self.term.with_regions(batch) or batch
        added = [] if others is None else [others.energies, others.forces, _padded(others.strain_gradients)]
        varied = [tensor.detach() for tensor in (*self._trained.values(), *added)]
        return batch, added, [*varied, *self._fixed.values(), *batch.tensors(), _padded(frames), *targets]

    def _compile(self, batch: Batch, inputs: Sequence[Tensor], varied: int) -> InductorGraph:
        names, trained, fixed = [*self._trained, *self._fixed], len(self._trained), len(self._fixed)
        batch = replace(batch, structures=(*batch.structures, batch.structures[0]))

        def evaluate(*tensors: Tensor) -> list[Tensor]:
            constants, structures = tensors[varied : varied + fixed], tensors[varied + fixed : -3]
            inner = batch.with_tensors(structures)

            def loss(variables: Sequence[Tensor]) -> Tensor:
                weights = dict(zip(names, (*variables[:trained], *constants), strict=True))
                own = differentiate_term(partial(call_with, self.term, weights), inner)
                if varied > trained:
                    own += Results(*variables[trained:])
                return loss_of(own, inner, Targets(*tensors[-3:]))

            gradients, value = torch.func.grad_and_value(loss)(tensors[:varied])
            return [value, *gradients]

        atoms, structures = ("atoms",), ("structures",)
        batch_axes = [axes or structures for axes in batch.axis_names()]
        added = [atoms, atoms, structures][: varied - trained]
        axes = [*[()] * trained, *added, *[()] * fixed, *batch_axes, structures, atoms, ()]
        kind = ConcurrentGraph if batch.positions.device.type == "cpu" else InductorGraph
        return kind(evaluate, inputs, axes, _TOLERANCES[self.term.dtype], _MOST_OPERATIONS)


def _has_one_atom(batch: Batch) -> bool:
    return len(batch.members if isinstance(batch, RegionBatch) else batch.numbers) == 1


def _padded(rows: Tensor) -> Tensor:
    return torch.cat([rows, torch.zeros_like(rows[:1])])
