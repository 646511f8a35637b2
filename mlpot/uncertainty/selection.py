"""Picking frames that are uncertain, and unlike each other."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from ase import Atoms

from mlpot.batch import Batch
from mlpot.calculator import MLPotCalculator
from mlpot.datasets.samples import naming
from mlpot.networks.basis import envelope, radial_basis

# An atom counts in its frame's summary with this power of its uncertainty, so that one odd site in a large
# cell is not averaged away.
_EMPHASIS = 4
# Summaries closer than this share of the radius differ by little more than rounding: the frames are copies.
_SAME = 1e-3
# For a committee without a network: Å, and the number of radial functions.
_RADIUS, _RADIAL = 5.0, 12


class Scores(NamedTuple):
    uncertainties: np.ndarray  # (frames,) eV/Å: the largest of any atom
    summaries: np.ndarray  # (frames, width): the descriptors of the most uncertain atoms, averaged


def score_frames(calculator: MLPotCalculator, frames: Iterable[tuple[Atoms, str]]) -> Scores:
    """`frames` come with the words that say where they are from. None of them is kept."""
    largest, summaries = [], []
    # Less these, a summary tells what the uncertain atoms' surroundings are like, not only their element.
    references: dict[int, np.ndarray] = {}
    for atoms, place in frames:
        with naming([place]):
            uncertainties = calculator.get_property("uncertainties", atoms)
            descriptors = _descriptors(calculator, atoms)
        for number in np.unique(atoms.numbers):
            members = atoms.numbers == number
            descriptors[members] -= references.setdefault(number, descriptors[members].mean(0))
        largest.append(uncertainties.max())
        weights = (uncertainties / largest[-1]) ** _EMPHASIS if largest[-1] else None
        summaries.append(np.average(descriptors, axis=0, weights=weights).astype(np.float32))
    return Scores(np.array(largest), np.array(summaries))


def _descriptors(calculator: MLPotCalculator, atoms: Atoms) -> np.ndarray:
    if "descriptors" in calculator.implemented_properties:
        return calculator.get_property("descriptors", atoms)
    neighbors = Batch.from_atoms(atoms, _RADIUS).neighborhood(_RADIUS)
    fractions = neighbors.distances / _RADIUS
    return (radial_basis(fractions, _RADIAL) * (envelope(fractions) * neighbors.mask)[:, None]).sum(2).numpy()


def in_order_of_worth(scores: Scores, most_uncertainty: float = np.inf) -> Iterator[int]:
    """Indices of frames: the most uncertain, then each time the most uncertain after a discount for likeness.

    The discount is the square of the distance to a frame already picked, over a radius at which frames
    count as unrelated. Copies of a picked frame never come, nor frames above `most_uncertainty`.
    """
    allowed = np.flatnonzero(scores.uncertainties <= most_uncertainty)
    if not len(allowed):
        return
    uncertainties, points = scores.uncertainties[allowed], scores.summaries[allowed]
    from_center = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    # Clipped, so that a few frames that have blown up do not make all the others look alike.
    typical = np.minimum(from_center, np.quantile(from_center, 0.95)).mean()
    novelties = np.ones(len(allowed))
    while (is_open := novelties > _SAME).any():
        best = np.where(is_open, uncertainties * novelties**2, -1).argmax()
        yield int(allowed[best])
        # Far from the others, all distances are larger, those between consecutive steps too.
        radius = max(typical, from_center[best], np.finfo(np.float32).tiny)
        novelties = np.minimum(novelties, np.linalg.norm(points - points[best], axis=1) / radius)
