"""Labels from outputs that the user has made, found by their geometry wherever they are in a folder."""

import glob
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from mlpot.core.neighbors import pairs_within
from mlpot.data.formats.common import errors_at
from mlpot.data.formats.detection import format_of, traits_of
from mlpot.data.options import ReadOptions
from mlpot.data.reading import iterate
from mlpot.data.survey import Survey
from mlpot.errors import InputError
from mlpot.validation.structures import nearest_distances

# In Å: how far an atom's surroundings are compared, and how closely, after a program's rounding.
_RADIUS, _TOLERANCE = 6.0, 2e-3
_MOST_TO_NAME = 8


class Found(NamedTuple):
    labels: list[tuple[Atoms, Atoms]]  # a wanted frame, and its output in the same order of atoms
    advice: list[str]  # on outputs that gave no label
    doubts: list[str]  # about the units of the labels


def _signature(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """An order of the atoms, and (atoms, 3) numbers that turning, wrapping and renumbering leave as they are.

    They are the elements, and sorted within each: a smooth count of the neighbors, which gives the order, and
    the distance to the nearest. In a small cell, the count alone hardly depends on where an atom is.
    """
    first, second, distances = pairs_within(atoms, _RADIUS)
    weights = np.tile((1 - distances / _RADIUS) ** 2, 2) * (
        1 + np.log(atoms.numbers[np.r_[second, first]]) / 4
    )
    counts = np.bincount(np.r_[first, second], weights, len(atoms))
    order = np.lexsort([counts, atoms.numbers])
    nearest = nearest_distances(atoms)
    return order, np.c_[atoms.numbers[order], counts[order], nearest[np.lexsort([nearest, atoms.numbers])]]


def _outputs(folder: Path, options: ReadOptions, advice: list[str]) -> Iterator[tuple[Atoms, str, bool]]:
    """Each frame that has results, its place, and whether its format fixes the units. Oldest first."""
    # Unlike Path.rglob, this follows linked folders.
    paths = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    for path in sorted(filter(Path.is_file, paths), key=lambda path: (path.stat().st_mtime, path)):
        kind, frames = None, []
        # A job's folder also has its scripts and scratch files.
        with suppress(InputError), errors_at(path):
            kind = format_of(path, None)
        if kind is None:
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                # One at a time, so that the frames before a torn one are kept.
                for frame in iterate(path, options, Survey()):
                    frames.append(frame)
        except InputError as error:
            advice.append(str(error))
        yield from ((atoms, place, traits_of(kind).fixed_units) for atoms, place in frames if atoms.calc)


def found_labels(
    folder: Path, wanted: Sequence[Atoms], others: Sequence[Atoms], options: ReadOptions
) -> Found:
    """Outputs for the `others` are passed over in silence.

    A label has the geometry of its output, so that its forces fit it however a program has turned it.
    """
    requests = [_signature(atoms) for atoms in (*wanted, *others)]
    found: dict[int, Atoms] = {}
    unread: list[str] = []
    advice: list[str] = []
    survey = Survey()
    for output, place, has_fixed_units in _outputs(folder, options, unread):
        try:
            order, signature = _signature(output)
        except InputError as error:
            advice.append(f"{place}: {error}")
            continue
        alike = [
            index
            for index, (_, other) in enumerate(requests)
            if other.shape == signature.shape and abs(other - signature).max() < _TOLERANCE
        ]
        if alike and alike[0] >= len(wanted):
            continue
        results = output.calc.results
        if not alike:
            advice.append(f"{place} is none of the frames to label: it was changed, or is not in Å")
        elif "energy" not in results or ("forces" not in results and len(output) > 1):
            advice.append(f"{place} lacks the energy or the forces")
        else:
            survey.add(output, place, check_units=not has_fixed_units)
            for index in (index for index in alike if index < len(wanted)):
                found[index] = _reordered(output, order[np.argsort(requests[index][0])])
    # With the units given, the user has answered for them.
    doubts = survey.warnings() if options.units is None else []
    advice += unread if len(found) < len(wanted) else []
    if (more := len(advice) - _MOST_TO_NAME) > 0:
        advice[_MOST_TO_NAME:] = [f"There are {more:,} more such files or frames"]
    return Found([(wanted[index], found[index]) for index in sorted(found)], advice, doubts)


def _reordered(output: Atoms, rows: np.ndarray) -> Atoms:
    results: dict[str, Any] = output.calc.results
    frame = output[rows]
    frame.calc = SinglePointCalculator(
        frame,
        # With smearing, it is the free energy that the forces belong to.
        energy=results.get("free_energy", results["energy"]),
        forces=results.get("forces", np.zeros((1, 3)))[rows],
        stress=results.get("stress"),
    )
    return frame
