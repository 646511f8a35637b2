"""Structures to compute on, from any file: with their constraints, and without their old results."""

import re
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.calculator import all_properties

from mlpot.core.units import unit_size
from mlpot.data.conversion import given_units
from mlpot.data.formats.ase_files import ase_errors
from mlpot.data.formats.common import errors_at, place_of
from mlpot.data.formats.detection import format_of, records_of
from mlpot.data.labels import candidates_for
from mlpot.data.options import ReadOptions
from mlpot.data.reading import unused_options
from mlpot.data.sources import Paths, paths_of
from mlpot.errors import InputError

# For these, mlpot's readers need options that `read_structure` does not take.
_LEFT_TO_ASE = ("n2p2", "lammps-dump-text", "lammps-data", "npz", "mtp")
_RESULT = re.compile(r"energ|enthalp|force|gradient|stress|virial|dipole|hessian|uncertaint", re.IGNORECASE)
ESTIMATES = ("uncertainty", "uncertainties", "extrapolation_grade", "extrapolation_grades")
_OWN_RESULTS = (*ESTIMATES, "relax_max_force", "predict_error")
_SETTING = re.compile(r"weight|sigma|cutoff", re.IGNORECASE)


class Frame(NamedTuple):
    atoms: Atoms
    place: str


def read_structure(path: str) -> Atoms:
    """The last frame, with all its keys, which a wrapped function may read."""
    if not Path(path).is_file():
        raise InputError(f"cannot find the structure file {path}")
    with errors_at(f"cannot read a structure from {path}"):
        if (kind := format_of(Path(path), None)) in _LEFT_TO_ASE:
            with ase_errors(kind):
                return ase.io.read(Path(path).absolute(), do_not_split_by_at_sign=True)
    # Labels are not used, so their units do not matter.
    return deque(_frames_in([path], ReadOptions(units="eV")), maxlen=1)[0].atoms


def unlabelled_frames(source: Sequence[Any], options: ReadOptions) -> Iterator[Frame]:
    """Of what `paths_or_atoms` gives: copies of the `Atoms`, or the frames of the files."""
    if not source:
        raise InputError("there are no frames")
    from_files = not isinstance(source[0], Atoms)
    for frame in _frames_in(source, options) if from_files else _copies(source):
        _drop_results(frame.atoms, from_files)
        yield frame


def _copies(frames: Sequence[Atoms]) -> Iterator[Frame]:
    for index, each in enumerate(frames):
        with errors_at(place := f"frame {index}"):
            _make_plain(atoms := each.copy(), 1.0)
        yield Frame(atoms, place)


def _frames_in(source: Paths, options: ReadOptions) -> Iterator[Frame]:
    """In Å. Of several files, each names its `source_file`."""
    given = given_units(options)
    length = given["length"].size if "length" in given else 1.0
    paths = paths_of(source)
    for path in paths:
        index = -1
        with errors_at(path):
            kind = format_of(path, options.format)
            # Only its labels could be in other units, and they are not used.
            own = replace(options, units="eV") if kind == "extxyz" else options
            for index, (atoms, line) in enumerate(records_of(path, own, kind)):
                with errors_at(place_of(path, index, line)):
                    _make_plain(atoms, length)
                if len(paths) > 1:
                    atoms.info.setdefault("source_file", str(path))
                yield Frame(atoms, place_of(path, index))
            if index < 0:
                raise InputError(f"read as {kind}, it holds no frames")
    for message in unused_options(paths, options):
        warnings.warn(message, stacklevel=2)


def _make_plain(atoms: Atoms, length: float) -> None:
    if not len(atoms) or atoms.numbers.min() < 0 or atoms.numbers.max() > 118:
        raise InputError("the frame has no atoms, or atoms that are not elements")
    for key in [key for key in atoms.info if key.lower() in ("length_unit", "length_units")]:
        stated = atoms.info.pop(key)
        given, length = length, unit_size(str(stated), "length")
        if given != 1 and abs(given / length - 1) > 1e-6:
            warnings.warn(f"the file's lengths are in {stated}, whatever units were given", stacklevel=1)
    atoms.positions *= length
    atoms.cell.array *= length
    for name in ("charges", "charge"):
        if name in atoms.arrays:
            atoms.arrays.setdefault("initial_charges", atoms.arrays[name].astype(float))


def _drop_results(atoms: Atoms, from_file: bool) -> None:
    """`Atoms` have results in their calculator, so they keep a key such as force_constant for the code."""
    atoms.arrays.pop("charge", None)
    for key in [key for key in atoms.info if key.lower().endswith(("_unit", "_units"))]:
        if _RESULT.search(key):
            del atoms.info[key]
    for table in (atoms.info, atoms.arrays):
        for key, value in list(table.items()):
            if key in all_properties or key in _OWN_RESULTS or (from_file and _is_like_a_result(key, value)):
                del table[key]
    # Whatever its value, a key that reads as a label would make the new one ambiguous.
    for label, table in (("energy", atoms.info), ("stress", atoms.info), ("forces", atoms.arrays)):
        for key in candidates_for(label, table):
            del table[key]


def _is_like_a_result(key: str, value: Any) -> bool:
    # A comment that is one real number is an energy, in the plain XYZ files of many programs.
    if key == "comment" and isinstance(value, float):
        return True
    is_numeric = isinstance(value, int | float | list | np.number | np.ndarray) and not isinstance(
        value, bool
    )
    return is_numeric and bool(_RESULT.search(key)) and not _SETTING.search(key)
