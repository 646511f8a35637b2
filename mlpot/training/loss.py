"""The training loss: norms of errors, which outliers sway less than squares."""

import torch
from torch import Tensor

from mlpot.datasets.samples import Values

# For energy, forces and stress. Below these errors the norm turns into a square: an error of exactly zero
# then has a gradient, and a frame that is already right stops adding noise to the step.
_SOFTENINGS = (1e-2, 1e-3, 1e-3)


def masked_errors(predictions: Values, labels: Values) -> list[Tensor]:
    """Errors of energy, forces and stress as (rows, components), without the rows that have no label."""
    errors = [
        (found - label).reshape(len(label), -1) for found, label in zip(predictions, labels, strict=True)
    ]
    present = [~label.reshape(len(label), -1)[:, 0].isnan() for label in labels]
    # A NaN stress is a structure with no volume or a model with no stress. Other NaNs must show.
    present[2] = present[2] & ~predictions.stress[:, 0].isnan()
    return [error[rows] for error, rows in zip(errors, present, strict=True)]


def weighted_loss(predictions: Values, labels: Values, weights: tuple[float, float, float]) -> Tensor:
    terms = [
        weight * ((error.square().sum(1) + softening**2).sqrt() - softening).sum() / max(len(error), 1)
        for weight, softening, error in zip(
            weights, _SOFTENINGS, masked_errors(predictions, labels), strict=True
        )
    ]
    return torch.stack(terms).sum()
