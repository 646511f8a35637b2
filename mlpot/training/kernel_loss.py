"""The loss of a sum with a network, and its gradient, from that network's kernels."""

from typing import Any

import torch
from torch import Tensor

from mlpot.compiler.inductor import Tolerance, compare
from mlpot.compiler.weights import weights_of
from mlpot.core.batch import Batch
from mlpot.core.local import LocalPotential
from mlpot.core.potential import differentiate
from mlpot.core.results import Results
from mlpot.kernels.batches import BatchKernels
from mlpot.kernels.training_step import Weights
from mlpot.serving.samples import Sample
from mlpot.training.loss import Objective, loss_and_gradients, loss_of, targets_of, with_gradients

_BATCHES_TO_COMPARE = 2
# Gradients are compared for the same gradients by the results, since a norm's own jumps at an error of zero.
_TOLERANCES = {torch.float32: Tolerance(5e-3, floor=0.02), torch.float64: Tolerance(1e-8, floor=0.02)}


class KernelLoss:
    """Stands in for `loss_of`. It takes the arguments of `BatchKernels`, and may raise CompileError."""

    def __init__(self, term: LocalPotential, threads: int) -> None:
        self._term, self._kernels, self._tensors = term, BatchKernels(term, threads), Weights(term)
        self._compared = 0
        self._fixed = [(x, x._version) for x in weights_of(term).values() if not x.requires_grad]

    @property
    def is_outdated(self) -> bool:
        """Whether a frozen weight or a buffer, which the kernels have built in, has been written to."""
        return any(tensor._version != version for tensor, version in self._fixed)

    def __call__(
        self, sample: Sample, objective: Objective, others: Results[Tensor] | None, has_stress: bool
    ) -> Tensor:
        """`others` is the sum of the other terms."""
        with torch.autocast("cpu", enabled=False):
            weights = self._weights()
            own = self._kernels.forward(sample.batch, weights)
            found = own if others is None else own + others.map(lambda part: part.detach().numpy())
            value, by_results = loss_and_gradients(found, sample, objective, has_stress)
            flat = torch.from_numpy(self._kernels.backward(by_results))
            gradients = list(
                map(Tensor.view_as, flat.split_with_sizes([x.numel() for x in weights]), weights)
            )
            if others is not None:
                gradients, weights = [*gradients, *by_results.map(torch.from_numpy)], [*weights, *others]
            loss = with_gradients(torch.scalar_tensor(value, dtype=torch.float64), gradients, weights)
            if self._compared < _BATCHES_TO_COMPARE and loss.isfinite():
                expected = loss_of(
                    found.map(torch.from_numpy), sample.batch, targets_of(sample, objective, has_stress)
                )
                self._compare(sample, own, by_results, loss, expected)
        return loss

    def results(self, batch: Batch) -> Results[Tensor]:
        """The term's, with no gradients."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self._kernels.forward(batch, self._weights()).map(torch.from_numpy)

    def _weights(self) -> list[Tensor]:
        tensors = self._tensors()
        return [tensors[name] for name in self._kernels.names]

    def _compare(
        self, sample: Sample, own: Results[Any], seeds: Results[Any], loss: Tensor, expected: Tensor
    ) -> None:
        parameters = [each for each in self._term.parameters() if each.requires_grad]
        eager = list(differentiate([self._term], sample.batch))
        ours = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        theirs = torch.autograd.grad(
            eager, parameters, [*seeds.map(torch.from_numpy)], materialize_grads=True
        )
        # Offsets would hide any error in the energies.
        energies = torch.from_numpy(own.energies) - eager[0].mean(), eager[0] - eager[0].mean()
        compare(
            [loss, energies[0], *map(torch.from_numpy, list(own)[1:]), *ours],
            [expected, energies[1], *eager[1:], *theirs],
            _TOLERANCES[self._term.dtype],
        )
        self._compared += bool(sample.batch.table(self._term.cutoff).filled.any())
