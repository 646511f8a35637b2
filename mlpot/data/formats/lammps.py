"""LAMMPS's dumps and data files. ASE takes type numbers for atomic numbers, and assumes metal units."""

import re
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ase import Atoms

from mlpot.data.conversion import given_units
from mlpot.data.formats.ase_files import frames_of
from mlpot.data.formats.common import Records, numbers_of_types, open_text, rows_of
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError


def read_dump(path: Path, options: ReadOptions) -> Records:
    options.require_units("a LAMMPS dump", "kcal/mol,Angstrom")
    header = next((words for _, words in rows_of(path) if words[:2] == ["ITEM:", "ATOMS"]), [])
    masses = _masses(path)
    for atoms in frames_of(path, "lammps-dump-text"):
        if not {"element", "mass"} & set(header):
            atoms.numbers = numbers_of_types(atoms.numbers, options.elements, first=1)
        if "mass" in header:
            velocities = atoms.get_velocities() if atoms.has("momenta") else None
            atoms.set_masses(next(masses))
            if velocities is not None:
                atoms.set_velocities(velocities)
        # ASE makes this one up.
        if atoms.info.get("energy") == 0:
            del atoms.info["energy"]
        if not _is_metal(options):
            _drop_velocities(atoms, path)
        yield atoms, None


def _masses(path: Path) -> Iterator[list[float]]:
    """Each frame's, in the order of the atoms' ids. ASE uses them only to guess the elements."""
    rows = (words for _, words in rows_of(path))
    for words in rows:
        if words[:4] == ["ITEM:", "NUMBER", "OF", "ATOMS"]:
            count = int(next(rows)[0])
        elif words[:2] == ["ITEM:", "ATOMS"]:
            table = [dict(zip(words[2:], row, strict=True)) for row in islice(rows, count)]
            yield [float(atom["mass"]) for atom in sorted(table, key=lambda atom: int(atom.get("id", 0)))]


def read_data(path: Path, options: ReadOptions) -> Records:
    with open_text(path) as stream:
        stated = re.search(r"units = (\w+)", stream.readline())
    style = stated[1] if stated else "metal"
    if style not in ("metal", "real") and options.units is None:
        raise InputError(f"it is in LAMMPS's {style} units: give their size with the units option")
    for atoms in frames_of(path, "lammps-data"):
        if options.elements is not None or "masses" not in atoms.arrays:
            atoms.numbers = numbers_of_types(atoms.arrays["type"], options.elements, first=1)
        if style != "metal" or not _is_metal(options):
            _drop_velocities(atoms, path)
        yield atoms, None


def _is_metal(options: ReadOptions) -> bool:
    return all(unit.size == 1 for unit in given_units(options).values())


def _drop_velocities(atoms: Atoms, path: Path) -> None:
    if atoms.get_momenta().any():
        warnings.warn(f"{path}: its velocities are ignored, since it is not in metal units", stacklevel=2)
    atoms.arrays.pop("momenta", None)
