"""The training loss: norms of errors, which outliers sway less than squares."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.core.results import Results
from mlpot.core.transfer import sent
from mlpot.serving.samples import Sample


class Objective(NamedTuple):
    """Each is of energy in eV/atom, forces in eV/Å and stress in eV/Å³."""

    # Of one frame's energy, one atom's force and one frame's stress. They do not depend on the batch, so
    # the losses of several ranks add up to that of their joined batch.
    weights: tuple[float, float, float]
    # Below these errors a norm turns into a square: an error of exactly zero then has a gradient, and a
    # frame that is already right stops adding noise to the step.
    softenings: tuple[float, float, float]


class Targets(NamedTuple):
    """Labels in the form of `Results`, with no NaN, so that the loss has no branch."""

    frames: Tensor  # (structures, 11): energy, 6 strain gradients, 1 / atoms, 1 / volume, and two weights
    atoms: Tensor  # (atoms, 4): force and weight
    softenings: Tensor  # (3,)


def targets_of(sample: Sample, objective: Objective, has_stress: bool) -> Targets:
    structures, (energy, forces, stress) = sample.batch.structures, sample.labels
    given = [*objective.weights, *objective.softenings]
    given += [number for s in structures for number in (len(s.numbers), s.volume * has_stress)]
    numbers = sent(torch.tensor(given, dtype=energy.dtype), energy.device)
    weights, (sizes, volumes) = sample.weights * numbers[:3], numbers[6:].view(-1, 2).T
    # A missing label has no weight, nor has the stress of a molecule or of a model without one.
    columns = (
        sizes.reciprocal(),
        volumes.reciprocal().nan_to_num(posinf=0),
        weights[:, 0] * ~energy.isnan(),
        weights[:, 2] * ~stress[:, 0].isnan(),
    )
    frames = torch.column_stack([energy * sizes, stress * volumes[:, None], *columns])
    atoms = torch.column_stack([forces, weights[sample.batch.structure_index, 1] * ~forces[:, 0].isnan()])
    return Targets(frames.nan_to_num(), atoms.nan_to_num(), numbers[3:6].clone())


def loss_of(found: Results[Tensor], batch: Batch, targets: Targets) -> Tensor:
    frames, atoms, softenings = targets
    energy = (batch.sum_per_structure(found.energies) - frames[:, 0]) * frames[:, 7]
    # Where stress means nothing, an opaque term may give NaN for it.
    strain = torch.where(frames[:, 8:9] * frames[:, 10:] > 0, found.strain_gradients, frames[:, 1:7])
    stress = (strain - frames[:, 1:7]) * frames[:, 8:9]
    squares = energy.square(), (found.forces - atoms[:, :3]).square().sum(1), stress.square().sum(1)
    weights = frames[:, 9], atoms[:, 3], frames[:, 10]
    terms = [
        (weight * ((square + softening**2).sqrt() - softening)).sum()
        for weight, square, softening in zip(weights, squares, softenings.unbind(), strict=True)
    ]
    return terms[0] + terms[1] + terms[2]


def loss_and_gradients(
    found: Results[np.ndarray], sample: Sample, objective: Objective, has_stress: bool
) -> tuple[float, Results[np.ndarray]]:
    """`loss_of`, and its gradients by `found`. In torch they would take a third as long as the kernels."""
    owners, weights = sample.batch.structure_index.numpy(), sample.weights.numpy() * objective.weights
    sizes = np.bincount(owners)[:, None]
    volumes = np.array([[structure.volume * has_stress or np.nan] for structure in sample.batch.structures])
    predicted = (
        np.bincount(owners, found.energies)[:, None] / sizes,
        found.forces,
        found.strain_gradients / volumes,
    )
    weights_by_row = weights[:, 0], weights[owners, 1], weights[:, 2] * ~np.isnan(volumes[:, 0])
    total, gradients = 0.0, []
    for values, labels, weight, softening in zip(
        predicted, sample.labels, weights_by_row, objective.softenings, strict=True
    ):
        expected = labels.numpy().reshape(values.shape)
        weight = weight * ~np.isnan(expected[:, 0])
        errors = np.where(weight[:, None] > 0, values - expected, 0)
        norms = np.sqrt(np.einsum("ij,ij->i", errors, errors) + softening**2)
        total += weight @ (norms - softening)
        gradients.append(errors * (weight / norms)[:, None])
    by_strain = np.where(np.isnan(volumes), 0, gradients[2] / volumes)
    return float(total), Results((gradients[0] / sizes)[owners, 0], gradients[1], by_strain)


def with_gradients(loss: Tensor, gradients: Sequence[Tensor], variables: Sequence[Tensor]) -> Tensor:
    """Hands known gradients to autograd, so that accumulation, clipping and DDP work as ever."""
    return _KnownGradient.apply(loss, gradients, *variables)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: Sequence[Tensor], *variables: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(context.gradients, factor)
