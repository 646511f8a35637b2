"""NumPy archives with one row for each frame, as rMD17, sGDML and NequIP write them."""

import re
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from ase import Atoms

from mlpot.data.formats.common import Records, atomic_number, uncompressed
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError

_NUMBERS = ("z", "nuclear_charges", "atomic_numbers", "numbers", "species", "symbols")
_POSITIONS = ("r", "coords", "coordinates", "positions", "pos", "coord")
_CELL = ("cell", "cells", "lattice", "lattices", "box")
_UNITS = {"e_unit": "energy_unit", "r_unit": "length_unit"}
_SHORT_NAMES = {"e": "energy", "f": "forces"}
_LABEL = re.compile(r"^[ef]$|energ|force|stress|virial", re.IGNORECASE)


def read(path: Path, options: ReadOptions) -> Records:
    arrays = _load(path)
    units = {
        _UNITS.get(name.lower(), name.lower()): str(arrays.pop(name).astype(str).item())
        for name in list(arrays)
        if name.lower().endswith("_unit") and arrays[name].size == 1
    }
    if not {"energy_unit", "length_unit"} <= set(units):
        options.require_units("this archive", "kcal/mol,Angstrom")
    is_sgdml = {"R", "z", "lattice"} <= set(arrays)
    numbers, positions = _take(arrays, _NUMBERS), _take(arrays, _POSITIONS)
    if numbers is None or positions is None:
        raise InputError(
            f"an archive needs elements ({', '.join(_NUMBERS)}) and positions ({', '.join(_POSITIONS)})"
        )
    if numbers.dtype.kind in "SU":
        numbers = np.vectorize(atomic_number)(numbers.astype(str))
    numbers = np.atleast_1d(numbers)
    if positions.size % (3 * numbers.shape[-1]) or positions.shape[-1] not in (3, 3 * numbers.shape[-1]):
        raise InputError(f"positions of shape {positions.shape} do not fit {numbers.shape[-1]} atoms")
    positions = positions.reshape(-1, numbers.shape[-1], 3)
    count, size = positions.shape[:2]
    numbers = np.broadcast_to(numbers, (count, size))
    cells = _take(arrays, _CELL)
    cells = np.broadcast_to(0.0 if cells is None else cells.reshape(-1, 3, 3), (count, 3, 3))
    if is_sgdml:
        cells = cells.transpose(0, 2, 1)  # its lattice vectors are columns
    flags = _take(arrays, ("pbc",))
    flags = np.broadcast_to(cells.any(axis=2) if flags is None else flags, (count, 3))
    per_frame, per_atom = _columns(arrays, count, size, options)
    for index in range(count):
        present = numbers[index] != 0  # molecules of several sizes are padded with zeros
        info = units | {name: values[index] for name, values in per_frame.items()}
        atoms = Atoms(numbers[index, present], positions[index, present], cell=cells[index], pbc=flags[index])
        atoms.info = info
        atoms.arrays.update({name: values[index, present] for name, values in per_atom.items()})
        yield atoms, None


def _load(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    try:
        with uncompressed(path) as plain, plain.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            for name in archive.files:
                try:
                    arrays[name] = np.asarray(archive[name])
                except ValueError as error:
                    # Unpickling can run any code. Most such entries are only notes on provenance.
                    if _LABEL.search(name) or name.lower() in (*_NUMBERS, *_POSITIONS, *_CELL):
                        raise InputError(
                            f"{name} is pickled or damaged, and is not loaded. Save it as a numeric array."
                        ) from error
    except BadZipFile as error:
        raise InputError(f"the archive is damaged or cut off: {error}") from error
    return arrays


def _take(arrays: dict[str, np.ndarray], names: tuple[str, ...]) -> np.ndarray | None:
    spelled = {name.lower(): name for name in arrays}
    return next((arrays.pop(spelled[name]) for name in names if name in spelled), None)


def _columns(
    arrays: dict[str, np.ndarray], count: int, size: int, options: ReadOptions
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The arrays with a value for each frame, and those with a vector for each atom."""
    per_frame, per_atom = {}, {}
    for name, values in arrays.items():
        if name not in (options.energy_key, options.forces_key):
            name = _SHORT_NAMES.get(name.lower(), name)
        is_forces = name == options.forces_key or re.search("force|gradient", name.lower())
        if is_forces and values.size == count * size * 3:
            per_atom[name] = values.reshape(count, size, 3)
        elif not is_forces and values.shape[:1] == (count,):
            per_frame[name] = values
        elif name.lower() in ("energy", "energies", "forces", "force", "stress", "virial"):
            if count > 1 or is_forces:
                raise InputError(
                    f"{name} has shape {values.shape}, but there are {count} frames of {size} atoms"
                )
            per_frame[name] = values[None]
    return per_frame, per_atom
