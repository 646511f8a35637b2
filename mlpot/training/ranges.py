"""What a network sees of the training data: its atoms, their densities, and neighbors within its cutoff."""

import warnings
from collections.abc import Iterable

import numpy as np
from ase.data import chemical_symbols

from mlpot.core.potential import Potential
from mlpot.data.loading import FRAMES_IN_MEMORY
from mlpot.networks.base import Network, TrainingRange, featured_term, is_one_value
from mlpot.serving.samples import Sample, frozen_terms, naming, spread
from mlpot.terms.subset import batch_within, innermost, members_of
from mlpot.training.data import StructureDataModule
from mlpot.training.network_data import holder_of, last_network

# Beyond this share of its cutoff, a network hardly feels a neighbor.
_FELT = 0.8
_MOST_ELEMENTS_NAMED = 10


def record_range(potential: Potential, data: StructureDataModule, *, learns_stress: bool) -> None:
    """Widen the record of the network that sees all atoms, if there is one, to cover `data`.

    Of cached data, some frames stand for the rest. Isolated atoms are left out: they set a zero of energy,
    and teach nothing of the way there.
    """
    if (network := featured_term(potential)) is None:
        return
    frames, samples = data.splits()["train"], data.samples_of("train", potential)
    volumes, has_stress = {}, False
    searched = range(len(frames)) if frames.in_memory else data.representatives()
    for index in sorted({*searched, *spread(len(frames), FRAMES_IN_MEMORY)}):
        frame = frames[index]
        if frame.structure.pbc.all() and not (
            frames.sizes[index] == 1 and _neighbor_range([samples[index]], network.radius) is None
        ):
            volumes[index] = frame.structure.volume
            has_stress |= bool("stress" in frame.labels and frame.weights[2] > 0)
    densities = {index: float(frames.sizes[index] / volume) for index, volume in volumes.items()}
    ends = [choose(densities, key=densities.__getitem__) for choose in (min, max) if densities]
    neighbors = _neighbor_range((samples[index] for index in {*searched, *ends}), network.radius)
    one_volume = is_one_value(densities.values()) or is_one_value(volumes.values())
    network.widen_range(
        TrainingRange(
            density=(densities[ends[0]], densities[ends[1]]) if ends else None,
            neighbors=neighbors or (0, 0),
            cutoff=network.radius,
            fixes_pressure=not one_volume or (has_stress and learns_stress and potential.has_stress),
        )
    )


def _neighbor_range(samples: Iterable[Sample], cutoff: float) -> tuple[int, int] | None:
    """The least and the most neighbors of any atom, or None if there are only isolated atoms."""
    ends: list[int] = []
    for sample in samples:
        tables = sample.batch.tables
        # A table that was searched for this cutoff holds no other pairs, which spares finding the distances.
        mask = tables[cutoff].filled if cutoff in tables else sample.batch.neighborhood(cutoff).mask
        counts = mask.numpy().sum(1)
        if len(counts) > 1 or counts.any():
            ends += int(counts.min()), int(counts.max())
    return (min(ends), max(ends)) if ends else None


def warn_of_short_cutoffs(potential: Potential, data: StructureDataModule) -> None:
    """For a term to be trained that finds no neighbors, or a network that finds none for most atoms."""
    for term in potential.terms:
        inner = innermost(term)
        if inner.cutoff is None or term in frozen_terms(potential):
            continue
        samples, rows = data.samples_of("train", potential), []
        for index in spread(len(samples), 100):
            if (batch := batch_within(term, samples[index].batch)) is not None:
                found = batch.neighborhood(inner.cutoff)
                rows.append(np.where(found.mask.numpy(), found.distances.numpy(), np.inf).min(1))
        # Isolated atoms are meant to have none.
        nearest = np.concatenate([[], *(row for row in rows if len(row) > 1 or row[0] < np.inf)])
        if np.isinf(nearest).all():
            finding = "no atom has a neighbor within it"
        elif isinstance(inner, Network) and (share := np.mean(nearest > _FELT * inner.cutoff)) > 0.5:
            finding = f"{share:.0%} of the atoms have no neighbor within {_FELT * inner.cutoff:.3g} Å, "
            finding += "beyond which it fades out"
        else:
            continue
        warnings.warn(
            f"the cutoff of {inner.cutoff:g} Å is too short for {inner.name} to learn from these data: "
            f"{finding}. Raise it, or check the data's unit of length",
            stacklevel=2,
        )


def warn_of_forgetting(potential: Potential, data: StructureDataModule) -> None:
    """For a trained network that is about to be trained on without some of its elements."""
    network = last_network(potential)
    if network is None or holder_of(network, potential) in frozen_terms(potential):
        return
    if absent := sorted(set(network.elements or ()).difference(data.elements())):
        names = ", ".join(chemical_symbols[number] for number in absent[:_MOST_ELEMENTS_NAMED])
        if len(absent) > _MOST_ELEMENTS_NAMED:
            names += f" and {len(absent) - _MOST_ELEMENTS_NAMED} more"
        warnings.warn(
            f"the model may forget {names}, which these data lack. To keep what it knows, give its earlier "
            "training data as replay, or --data.replay",
            stacklevel=2,
        )


def network_share(potential: Potential, data: StructureDataModule) -> float:
    """Of the training atoms, those that the last network sees."""
    network, frames = last_network(potential), data.splits()["train"]
    if network is None or network in potential.terms:
        return 1.0
    chosen, members = spread(len(frames), 100), 0
    for frame in (frames[index] for index in chosen):
        with naming([frame.place]):
            members += len(members_of(holder_of(network, potential), frame.structure))
    return max(1, members) / frames.sizes[chosen].sum().item()
