"""Picking frames that are uncertain, and unlike each other."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError

from mlpot.core.batch import Batch
from mlpot.data.structures import Frame
from mlpot.errors import InputError
from mlpot.networks.basis import envelope, radial_basis
from mlpot.serving.calculator import MLPotCalculator
from mlpot.serving.estimates import with_estimates

# An atom counts in its frame's summary with this power of its uncertainty, so that one odd site in a large
# cell is not averaged away.
_EMPHASIS = 4
# Summaries closer than this share of the radius differ by little more than rounding: the frames are copies.
_SAME = 1e-3
# For a committee without a network: Å, and the number of radial functions.
_RADIUS, _RADIAL = 5.0, 12
_FAILURES_TO_NAME = 10


class Scores(NamedTuple):
    indices: np.ndarray  # (frames,) of those that could be scored, among all
    uncertainties: np.ndarray  # (frames,) eV/Å: the largest of any atom
    summaries: np.ndarray  # (frames, width): the descriptors of the most uncertain atoms, averaged
    failures: list[str]  # of the others: the place and the cause


def select_frames(
    calculator: MLPotCalculator, read: Callable[[], Iterable[Frame]], count: int, most_uncertainty: float
) -> tuple[list[Frame], int]:
    """The frames most worth labelling, best first, and how many there were to choose from.

    `read` gives copies, which are then marked. It is called twice, since a trajectory need not fit in memory.
    A frame that the potential cannot take, such as one with a NaN, is named in a warning and passed over.
    """
    scores = score_frames(calculator, read())
    if not len(scores.indices):
        raise InputError(
            scores.failures[0] + ". No other frame can be used either" * (len(scores.failures) > 1)
        )
    for failure in scores.failures[:_FAILURES_TO_NAME]:
        warnings.warn(f"passed over {failure}", stacklevel=2)
    if len(scores.failures) > _FAILURES_TO_NAME:
        warnings.warn(f"passed over {len(scores.failures):,} such frames in all", stacklevel=2)
    picked = [int(scores.indices[k]) for k in islice(in_order_of_worth(scores, most_uncertainty), count)]
    if not picked:
        least = scores.uncertainties.min()
        raise InputError(f"every frame is above --max-uncertainty: the least uncertain has {least:.3g} eV/Å")
    if len(picked) < count:
        warnings.warn(f"only {len(picked)} distinct frames could be picked", stacklevel=2)
    wanted = set(picked)
    frames = {k: frame for k, frame in enumerate(islice(read(), max(picked) + 1)) if k in wanted}
    if len(frames) < len(picked):
        raise InputError("the structures changed while they were being read")
    return [_marked(calculator, *frames[k]) for k in picked], len(scores.indices) + len(scores.failures)


def _marked(calculator: MLPotCalculator, atoms: Atoms, place: str) -> Frame:
    file, _, number = place.rpartition("frame ")
    has_grades = "extrapolation_grades" in calculator.implemented_properties
    grades = calculator.get_property("extrapolation_grades", atoms) if has_grades else None
    with_estimates(atoms, calculator.get_property("uncertainties", atoms), grades)
    atoms.info |= {"source_file": file.removesuffix(", "), "source_frame": int(number)}
    if not file:
        del atoms.info["source_file"]
    return Frame(atoms, place)


def score_frames(calculator: MLPotCalculator, frames: Iterable[Frame]) -> Scores:
    """None of the `frames` is kept."""
    indices, largest, summaries, failures = [], [], [], []
    # Less these, a summary tells what the uncertain atoms' surroundings are like, not only their element.
    references: dict[int, np.ndarray] = {}
    for index, (atoms, place) in enumerate(frames):
        try:
            uncertainties = calculator.get_property("uncertainties", atoms)
            descriptors = _descriptors(calculator, atoms)
            if not np.isfinite(uncertainties.sum() + descriptors.sum()):
                raise InputError("its uncertainty is NaN or infinite")
        except PropertyNotImplementedError as error:
            raise InputError(str(error)) from error
        except InputError as error:
            failures.append(f"{place}: {error}")
            continue
        for number in np.unique(atoms.numbers):
            members = atoms.numbers == number
            descriptors[members] -= references.setdefault(number, descriptors[members].mean(0))
        indices.append(index)
        largest.append(uncertainties.max())
        weights = (uncertainties / largest[-1]) ** _EMPHASIS if largest[-1] else None
        summaries.append(np.average(descriptors, axis=0, weights=weights).astype(np.float32))
    return Scores(np.array(indices), np.array(largest), np.array(summaries), failures)


def _descriptors(calculator: MLPotCalculator, atoms: Atoms) -> np.ndarray:
    if "descriptors" in calculator.implemented_properties:
        return calculator.get_property("descriptors", atoms)
    neighbors = Batch.from_atoms(atoms, _RADIUS).neighborhood(_RADIUS)
    fractions = neighbors.distances / _RADIUS
    return (radial_basis(fractions, _RADIAL) * (envelope(fractions) * neighbors.mask)[:, None]).sum(2).numpy()


def in_order_of_worth(scores: Scores, most_uncertainty: float) -> Iterator[int]:
    """Rows of `scores`: the most uncertain, then each time the most uncertain after a discount for likeness.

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
