"""Every frame of any file as a structure to compute on: with its constraints, and without its old results."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.calculator import all_properties

from mlpot.core.units import unit_size
from mlpot.data.conversion import given_units
from mlpot.data.formats.common import errors_at, place_of
from mlpot.data.formats.detection import format_of, records_of
from mlpot.data.labels import candidates_for
from mlpot.data.options import ReadOptions
from mlpot.data.reading import unused_options
from mlpot.data.sources import Source, paths_of
from mlpot.errors import InputError

_RESULT = re.compile(r"energ|enthalp|force|gradient|stress|virial|dipole|hessian|uncertaint", re.IGNORECASE)
_SETTING = re.compile(r"weight|sigma|cutoff", re.IGNORECASE)


class Frame(NamedTuple):
    atoms: Atoms
    place: str


def read_unlabelled(source: Source, options: ReadOptions) -> Iterator[Frame]:
    """In Å. Frames of several files get the name of theirs as `source_file`."""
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
    for key in [key for key in atoms.info if key.lower().endswith(("_unit", "_units"))]:
        if key.lower().startswith("length_unit"):
            stated = atoms.info.pop(key)
            given, length = length, unit_size(str(stated), "length")
            if given != 1 and abs(given / length - 1) > 1e-6:
                warnings.warn(f"the file's lengths are in {stated}, whatever units were given", stacklevel=1)
        elif _RESULT.search(key):
            del atoms.info[key]
    atoms.info.pop("predict_error", None)
    atoms.positions *= length
    atoms.cell.array *= length
    for name in ("charges", "charge"):
        if name in atoms.arrays:
            atoms.arrays.setdefault("initial_charges", atoms.arrays.pop(name).astype(float))
    for table in (atoms.info, atoms.arrays):
        for key in [key for key, value in table.items() if _is_result(key, value)]:
            del table[key]
    # Whatever its value, a key that reads as a label would make the new one ambiguous.
    for label, table in (("energy", atoms.info), ("stress", atoms.info), ("forces", atoms.arrays)):
        for key in candidates_for(label, table):
            del table[key]


def _is_result(key: str, value: Any) -> bool:
    # A comment that is one real number is an energy, in the plain XYZ files of many programs.
    if key in all_properties or (key == "comment" and isinstance(value, float)):
        return True
    is_numeric = isinstance(value, int | float | list | np.number | np.ndarray) and not isinstance(
        value, bool
    )
    return is_numeric and bool(_RESULT.search(key)) and not _SETTING.search(key)
