"""Structures and their labels as tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlpot.core.batch import Batch, join_batches, search_batch
from mlpot.core.potential import Potential, cutoffs_of, device_of, differentiate
from mlpot.core.results import Results, concatenated
from mlpot.core.transfer import sent
from mlpot.core.verifier import Verifiers
from mlpot.data.labelled import Frame, Frames
from mlpot.errors import InputError
from mlpot.serving.batching import in_groups

_ATOMS_PER_CHUNK = 1000


class Values(NamedTuple):
    """Labels or predictions in float64. NaN marks one that does not exist."""

    energy: Tensor  # (structures,) eV per atom
    forces: Tensor  # (atoms, 3) eV/Å
    stress: Tensor  # (structures, 6) eV/Å³


Known = Mapping[Potential, Results[Tensor]]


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
        # What it was joined from, if anything, and while that is on the same device.
        self.parts: Sequence[Sample] = ()

    @property
    def width(self) -> int:
        """The slots in each row of its widest neighbor table, or 1 if it has none."""
        return max((table.indices.shape[1] for table in self.batch.tables.values()), default=1)

    def to(self, device: torch.device, non_blocking: bool = False) -> "Sample":
        if torch.device(device) == self.weights.device:
            return self
        send = partial(sent, device=torch.device(device))
        known = {term: results.map(send) for term, results in self.known.items()}
        labels = Values(*map(send, self.labels))
        return Sample(self.batch.map(send), labels, known, send(self.weights), self.places)


def constant_terms(potential: Potential) -> tuple[Potential, ...]:
    """Those with no parameters. Nothing in mlpot changes them, so a sample can always keep their results."""
    return tuple(term for term in potential.terms if not list(term.parameters()))


def frozen_terms(potential: Potential) -> tuple[Potential, ...]:
    """Those with no trainable parameters. Their offsets are still refitted, before and after the steps."""
    return tuple(term for term in potential.terms if not any(x.requires_grad for x in term.parameters()))


def searched(frame: Frame, cutoffs: Iterable[float]) -> Sample:
    """One frame with its neighbors."""
    with naming([frame.place]):
        batch = search_batch(frame.structure, cutoffs)
    size = len(frame.structure.numbers)
    arrays = (
        np.full(1, frame.labels.get("energy", np.nan) / size),
        np.full((size, 3), frame.labels.get("forces", np.nan)),
        np.full((1, 6), frame.labels.get("stress", np.nan)),
    )
    weights = torch.from_numpy(np.array([frame.weights], np.float64))
    return Sample(batch, Values(*map(torch.from_numpy, arrays)), None, weights, (frame.place,))


def admitted(sample: Sample, potential: Potential) -> Sample:
    """`sample`, checked for `potential` and with the results of its constant terms."""
    with naming(sample.places), torch.no_grad():
        for term in potential.terms:
            Verifiers(term).check(sample.batch)
    return with_results_of(constant_terms(potential), sample)


def with_results_of(terms: Iterable[Potential], sample: Sample) -> Sample:
    """Of a sample on the CPU. Those terms are then not evaluated for it again."""
    known = dict(sample.known)
    with naming(sample.places), torch.no_grad():
        for term in (term for term in terms if term not in known):
            known[term] = differentiate([term], sample.batch.to(device_of(term))).map(Tensor.cpu)
    return Sample(sample.batch, sample.labels, known, sample.weights, sample.places)


@contextmanager
def naming(places: Sequence[str]) -> Iterator[None]:
    """Put where the frames came from before the message of an error in them."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{' or '.join(places)}: {error}") from error


@dataclass(frozen=True, eq=False)
class LazySamples(Sequence[Sample]):
    """The samples of `frames`, each made anew whenever it is asked for."""

    frames: Frames
    potential: Potential

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazySamples(self.frames[index], self.potential)
        return admitted(searched(self.frames[index], cutoffs_of(self.potential)), self.potential)

    def __iter__(self) -> Iterator[Sample]:
        # The inherited one would take an IndexError in wrapped code for the end of the data.
        return (self[index] for index in range(len(self)))


def spread(count: int, most: int) -> list[int]:
    """At most `most` of `count` indices, evenly spread from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def chunks(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    """In their order, as many at a time as are quick to evaluate together."""
    return in_groups(samples, _ATOMS_PER_CHUNK, lambda sample: len(sample.batch.numbers))


def join_values(values: Sequence[Values]) -> Values:
    return Values(*(torch.cat(column) for column in zip(*values, strict=True)))


def join_samples(samples: Sequence[Sample]) -> Sample:
    if len(samples) == 1:
        return samples[0]
    known = {term: concatenated([sample.known[term] for sample in samples]) for term in samples[0].known}
    joined = Sample(
        join_batches([sample.batch for sample in samples]),
        join_values([sample.labels for sample in samples]),
        known,
        torch.cat([sample.weights for sample in samples]),
        tuple(place for sample in samples for place in sample.places),
    )
    joined.parts = samples
    return joined


def dealt(sizes: Sequence[int], count: int) -> list[list[int]]:
    """The indices of `sizes` in `count` groups. Largest first, each goes to the one with the least so far."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lightest = loads.index(min(loads))
        groups[lightest].append(index)
        loads[lightest] += sizes[index]
    return groups


def split_sample(sample: Sample, most: int) -> list[Sample]:
    """Into samples of about equal cost, none of them a lone atom."""
    sizes = [len(part.batch.numbers) for part in sample.parts]
    for count in range(min(most, len(sizes)), 1, -1):
        groups = dealt(sizes, count)
        if all(sum(sizes[index] for index in group) > 1 for group in groups):
            return [join_samples([sample.parts[index] for index in group]) for group in groups]
    return [sample]


def predict(potential: Potential, batch: Batch, known: Known | None = None) -> Values:
    """What `potential` gives, in the form of the labels."""
    return as_values(differentiate(potential.terms, batch, known), batch, potential.has_stress)


def as_values(found: Results[Tensor], batch: Batch, has_stress: bool) -> Values:
    energies, forces, strain_gradients = found
    sizes = energies.new_tensor([len(structure.numbers) for structure in batch.structures])
    volumes = energies.new_tensor([structure.volume * has_stress for structure in batch.structures])[:, None]
    stress = strain_gradients / torch.where(volumes > 0, volumes, 1)
    return Values(
        batch.sum_per_structure(energies) / sizes, forces, torch.where(volumes > 0, stress, torch.nan)
    )
