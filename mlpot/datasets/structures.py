"""One structure from a file of any format, without labels."""

from pathlib import Path

import ase.io
from ase import Atoms

from mlpot.datasets.extxyz import read_frames
from mlpot.errors import InputError


def read_structure(path: str) -> Atoms:
    """The last frame."""
    if Path(path).suffix.lower() in (".xyz", ".extxyz"):
        atoms = list(read_frames(path).values())[-1]
        for name in ("charges", "charge"):
            if name in atoms.arrays and "initial_charges" not in atoms.arrays:
                atoms.set_initial_charges(atoms.arrays[name])
        return atoms
    if not Path(path).is_file():
        raise InputError(f"cannot find the structure file {path}")
    try:
        return ase.io.read(path, do_not_split_by_at_sign=True)
    except Exception as error:
        # Each of ASE's readers fails in its own way.
        raise InputError(f"cannot read a structure from {path} ({type(error).__name__}: {error})") from error
