"""Structures and their labels as tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from mlpot.batch import Batch, join_batches, search_batch
from mlpot.datasets.labels import labels_of
from mlpot.derivatives import Derivatives, add_up, differentiate
from mlpot.errors import InputError
from mlpot.geometry import Structure
from mlpot.potential import Potential, cutoffs_of


class Values(NamedTuple):
    """Labels or predictions in float64. NaN marks one that does not exist."""

    energy: Tensor  # (structures,) eV per atom
    forces: Tensor  # (atoms, 3) eV/Å
    stress: Tensor  # (structures, 6) eV/Å³


Known = Mapping[Potential, Derivatives]


class Sample:
    """One or more labelled structures. Not a tuple, so that Lightning neither takes it apart nor casts it."""

    def __init__(
        self,
        batch: Batch,
        labels: Values,
        known: Known | None = None,
        weights: Tensor | None = None,
        places: tuple[str, ...] = (),
    ) -> None:
        self.batch, self.labels, self.known = batch, labels, known or {}
        # (structures, 3) float64: each frame's weights of energy, forces and stress in the loss.
        self.weights = labels.energy.new_ones((len(labels.energy), 3)) if weights is None else weights
        # For each structure, the words that say where it came from.
        self.places = places

    def to(self, device: torch.device, non_blocking: bool = False) -> "Sample":
        known = {
            term: Derivatives(*(part.to(device) for part in parts)) for term, parts in self.known.items()
        }
        labels = Values(*(label.to(device) for label in self.labels))
        return Sample(self.batch.to(device), labels, known, self.weights.to(device), self.places)


def fixed_terms(potential: Potential) -> tuple[Potential, ...]:
    """The wrapped terms that training cannot change, so that one evaluation of each frame serves for all."""
    return tuple(term for term in potential.terms if term._wraps_function and not list(term.parameters()))


class Frames(NamedTuple):
    """Labelled frames, each with the words that say where it came from."""

    atoms: list[Atoms]
    places: list[str]

    @classmethod
    def numbered(cls, atoms: Sequence[Atoms], source: str) -> "Frames":
        """All of `atoms`, which must have something to learn from or compare with."""
        frames = cls(list(atoms), [f"{source}, frame {index}" for index in range(len(atoms))])
        if not any({"energy", "forces"} & set(frames.labels(index)) for index in range(len(atoms))):
            keys = sorted({key for frame in atoms for key in (*frame.info, *frame.arrays)})
            raise InputError(
                f"{source} has no energies or forces. Its keys are {', '.join(keys)}; the energy_key and "
                "forces_key options choose among them."
            )
        return frames

    def labels(self, index: int) -> dict[str, np.ndarray]:
        try:
            return labels_of(self.atoms[index])
        except InputError as error:
            raise InputError(f"{self.places[index]}: {error}") from error

    def subset(self, indices: Sequence[int]) -> "Frames":
        return Frames([self.atoms[index] for index in indices], [self.places[index] for index in indices])

    def samples(self, potential: Potential) -> Iterator[Sample]:
        return (self._sample(index, potential) for index in range(len(self.atoms)))

    def _sample(self, index: int, potential: Potential) -> Sample:
        """One frame with its neighbors and the results of the fixed terms, checked for `potential`."""
        atoms, labels = self.atoms[index], self.labels(index)
        try:
            batch = search_batch(Structure.from_atoms(atoms), cutoffs_of(potential))
            for term in potential.terms:
                term._admit(batch)
            fixed = fixed_terms(potential)
            with torch.no_grad():
                known = dict(zip(fixed, differentiate(fixed, batch), strict=True))
        except InputError as error:
            raise type(error)(f"{self.places[index]}: {error}") from error
        arrays = (
            np.full(1, labels.get("energy", np.nan) / len(atoms)),
            np.full((len(atoms), 3), labels.get("forces", np.nan)),
            np.full((1, 6), labels.get("stress", np.nan)),
        )
        return Sample(batch, Values(*map(torch.from_numpy, arrays)), known, None, (self.places[index],))


def join_values(values: Sequence[Values]) -> Values:
    return Values(*(torch.cat(column) for column in zip(*values, strict=True)))


def join_samples(samples: Sequence[Sample]) -> Sample:
    known = {
        term: Derivatives(*map(torch.cat, zip(*(sample.known[term] for sample in samples), strict=True)))
        for term in samples[0].known
    }
    return Sample(
        join_batches([sample.batch for sample in samples]),
        join_values([sample.labels for sample in samples]),
        known,
        torch.cat([sample.weights for sample in samples]),
        tuple(place for sample in samples for place in sample.places),
    )


def predict(potential: Potential, batch: Batch, known: Known | None = None) -> Values:
    """What `potential` gives, in the form of the labels. The terms in `known` are not evaluated again."""
    known = known or {}
    fresh = differentiate([term for term in potential.terms if term not in known], batch)
    energies, forces, strain_gradients = add_up(
        [*fresh, *(known[term] for term in potential.terms if term in known)]
    )
    sizes = energies.new_tensor([len(structure.numbers) for structure in batch._structures])
    volumes = energies.new_tensor(
        [structure.volume * potential.has_stress for structure in batch._structures]
    )[:, None]
    stress = strain_gradients / torch.where(volumes > 0, volumes, 1)
    return Values(
        batch.sum_per_structure(energies) / sizes, forces, torch.where(volumes > 0, stress, torch.nan)
    )
