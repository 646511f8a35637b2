"""Errors as sums, which add up over batches and ranks to what one pass over all frames would give."""

import torch
from torch import Tensor

from mlpot.core.potential import Potential, differentiate
from mlpot.serving.samples import Sample, Values, as_values
from mlpot.training.loss import Objective, loss_of, masked_errors, targets_of


def no_errors() -> Tensor:
    return torch.zeros(10, dtype=torch.float64)


def error_sums(potential: Potential, sample: Sample, objective: Objective) -> Tensor:
    """(10,) Of energy, forces and stress: the count, absolute errors and squares. Then the loss."""
    found, has_stress = differentiate(potential.terms, sample.batch, sample.known), potential.has_stress
    errors = masked_errors(as_values(found, sample.batch, has_stress), sample.labels)
    sums = [x for e in errors for x in (e.numel(), e.abs().sum().item(), e.square().sum().item())]
    loss = loss_of(found, sample.batch, targets_of(sample, objective, has_stress))
    return torch.tensor([*sums, loss.item()], dtype=torch.float64)


def metrics_of(sums: Tensor, atoms: int) -> dict[str, float]:
    """The loss, and the MAE and RMSE of each kind of label that there is, in eV and Å."""
    metrics = {"loss": sums[-1].item() / atoms}
    for name, (count, absolute, squared) in zip(Values._fields, sums[:-1].view(3, 3).tolist(), strict=True):
        if count:
            metrics |= {f"{name}_mae": absolute / count, f"{name}_rmse": (squared / count) ** 0.5}
    return metrics
