"""The densities and neighbor counts of the training data, which a network keeps as its record."""

from collections.abc import Iterable

import numpy as np

from mlpot.core.potential import Potential
from mlpot.data.labelled import Frame
from mlpot.data.loading import FRAMES_IN_MEMORY
from mlpot.networks.base import TrainingRange, featured_term, is_one_value
from mlpot.serving.samples import Sample, spread
from mlpot.training.data import StructureDataModule


def record_range(potential: Potential, data: StructureDataModule, *, learns_stress: bool) -> None:
    """Widen the record of the network that sees all atoms, if there is one, to cover `data`.

    Of cached data, some frames stand for the rest. Isolated atoms are left out: they set a zero of energy,
    and teach nothing of the way there.
    """
    if (network := featured_term(potential)) is None:
        return
    frames, samples = data._splits()["train"], data._samples_of("train", potential)
    volumes, has_stress = {}, False
    for index in range(len(frames)) if frames.in_memory else spread(len(frames), FRAMES_IN_MEMORY):
        frame = frames[index]
        if frame.structure.pbc.all() and not (
            frames.sizes[index] == 1 and _neighbor_range([samples[index]], network.radius) is None
        ):
            volumes[index], has_stress = frame.structure.volume, has_stress or _has_stress(frame)
    densities = {index: float(frames.sizes[index] / volume) for index, volume in volumes.items()}
    ends = [choose(densities, key=densities.__getitem__) for choose in (min, max) if densities]
    chosen = range(len(frames)) if frames.in_memory else {*data._representatives(), *ends}
    neighbors = _neighbor_range((samples[index] for index in chosen), network.radius)
    one_volume = is_one_value(densities.values()) or is_one_value(volumes.values())
    network.widen_range(
        TrainingRange(
            density=(densities[ends[0]], densities[ends[1]]) if ends else None,
            neighbors=neighbors or (0, 0),
            cutoff=network.radius,
            fixes_pressure=not one_volume or (has_stress and learns_stress and potential.has_stress),
        )
    )


def _has_stress(frame: Frame) -> bool:
    return bool("stress" in frame.labels and frame.weights[2] > 0)


def _neighbor_range(samples: Iterable[Sample], cutoff: float) -> tuple[int, int] | None:
    """The least and the most neighbors of any atom, or None if there are only isolated atoms."""
    ends: list[int] = []
    for sample in samples:
        counts = neighbor_counts(sample, cutoff)
        if len(counts) > 1 or counts.any():
            ends += int(counts.min()), int(counts.max())
    return (min(ends), max(ends)) if ends else None


def neighbor_counts(sample: Sample, cutoff: float) -> np.ndarray:
    """(atoms,) within `cutoff` Å."""
    tables = sample.batch.tables
    # A table that was searched for this cutoff holds no other pairs, which spares finding the distances.
    mask = tables[cutoff].filled if cutoff in tables else sample.batch.neighborhood(cutoff).mask
    return mask.numpy().sum(1)
