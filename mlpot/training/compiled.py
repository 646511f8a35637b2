"""One term's energy, its forces, the loss and that loss's gradient, as one compiled graph."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlpot.batch import Batch
from mlpot.compiler.kernel import Kernel, Tolerance, require_compiler
from mlpot.derivatives import Derivatives, add_up, differentiate_term
from mlpot.potential import Potential
from mlpot.training.loss import Targets, loss_of

# Force training makes about six operations of each one in the energy.
_MOST_OPERATIONS = 15_000
# Inductor picks some loops by size, so one graph may not serve every batch.
_MOST_KERNELS = 2
# A gradient is small, so it is compared relative to itself. Near the optimum it is a sum that nearly cancels.
_TOLERANCES = {torch.float32: Tolerance(1e-2, floor=1e-3), torch.float64: Tolerance(1e-7, floor=1e-3)}


def can_compile(term: Potential) -> bool:
    """Wrapped functions have few parameters, and their own ways to be checked."""
    return not term._wraps_function and any(parameter.requires_grad for parameter in term.parameters())


class CompiledLoss:
    """Stands in for `loss_of`. It builds its graph at the first call, or raises CompileError."""

    def __init__(self, term: Potential) -> None:
        require_compiler(term._precision.device)
        self.term = term
        tensors = dict(term.named_parameters()) | dict(term.named_buffers())
        self._trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        self._fixed = {name: tensor for name, tensor in tensors.items() if not tensor.requires_grad}
        self.kernels: list[Kernel] = []
        self._misses = 0

    def __call__(self, batch: Batch, others: Derivatives | None, targets: Targets) -> Tensor | None:
        """With `others`, the sum of the other terms, added. None for a batch that no graph fits."""
        self.term._admit(batch)
        # Graphs treat a size of one as special, so there is always one more structure, with no atoms.
        frames, atoms = _padded(targets.frames), len(batch.numbers)
        batch = replace(batch._narrowed(self.term.cutoff), cells=_padded(batch.cells))
        added = [] if others is None else [others.energies, others.forces, _padded(others.strain_gradients)]
        varied = [*self._trained.values(), *added]
        inputs = [
            x.detach() for x in (*varied, *self._fixed.values(), *batch._tensors(), frames, *targets[1:])
        ]
        kernel = next((kernel for kernel in self.kernels if kernel.accepts(inputs)), None)
        if kernel is None:
            self._misses += atoms > 1
            # A rare batch is not worth a graph of its own.
            if atoms == 1 or len(self.kernels) == _MOST_KERNELS or self._misses <= 500 * len(self.kernels):
                return None
            kernel = self._compile(batch, inputs, len(varied))
            self.kernels.append(kernel)
        loss, *gradients = kernel(inputs)
        return _KnownGradient.apply(loss, gradients, *varied)

    def _compile(self, batch: Batch, inputs: Sequence[Tensor], varied: int) -> Kernel:
        names, trained, fixed = [*self._trained, *self._fixed], len(self._trained), len(self._fixed)
        batch = replace(batch, _structures=(*batch._structures, batch._structures[0]))

        def evaluate(*tensors: Tensor) -> list[Tensor]:
            constants, structures = tensors[varied : varied + fixed], tensors[varied + fixed : -3]
            inner = batch._with_tensors(structures)

            def loss(variables: Sequence[Tensor]) -> Tensor:
                weights = dict(zip(names, (*variables[:trained], *constants), strict=True))
                own = differentiate_term(partial(torch.func.functional_call, self.term, weights), inner)
                total = add_up([own, Derivatives(*variables[trained:])]) if varied > trained else own
                return loss_of(total, inner, Targets(*tensors[-3:]))

            gradients, value = torch.func.grad_and_value(loss)(tensors[:varied])
            return [value, *gradients]

        atoms, structures = ("atoms",), ("structures",)
        batch_axes = [axes or structures for axes in batch._axis_names()]
        added = [atoms, atoms, structures][: varied - trained]
        axes = [*[()] * trained, *added, *[()] * fixed, *batch_axes, structures, atoms, ()]
        return Kernel(evaluate, inputs, axes, _TOLERANCES[self.term.dtype], _MOST_OPERATIONS)


def _padded(rows: Tensor) -> Tensor:
    return torch.cat([rows, torch.zeros_like(rows[:1])])


class _KnownGradient(torch.autograd.Function):
    """Hands the graph's gradients to autograd, so that accumulation, clipping and DDP work as ever."""

    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: list[Tensor], *variables: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(factor * gradient for gradient in context.gradients)
