"""One structure from a file of any format, without labels."""

from collections import deque
from pathlib import Path

import ase.io
from ase import Atoms

from mlpot.data.formats.ase_files import ase_errors
from mlpot.data.formats.common import errors_at
from mlpot.data.formats.detection import format_of, records_of
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError

# For these, mlpot's readers need options that there is no way to give here.
_LEFT_TO_ASE = ("n2p2", "lammps-dump-text", "lammps-data", "npz", "mtp")


def read_structure(path: str) -> Atoms:
    """The last frame."""
    if not Path(path).is_file():
        raise InputError(f"cannot find the structure file {path}")
    with errors_at(f"cannot read a structure from {path}"):
        if (kind := format_of(Path(path), None)) in _LEFT_TO_ASE:
            with ase_errors(kind):
                return ase.io.read(Path(path).absolute(), do_not_split_by_at_sign=True)
        # Labels are not used, so their units do not matter.
        last = deque(records_of(Path(path), ReadOptions(units="eV"), kind), maxlen=1)
    if not last:
        raise InputError(f"{path} holds no frames")
    atoms = last[0][0]
    for name in ("charges", "charge"):
        if name in atoms.arrays and "initial_charges" not in atoms.arrays:
            atoms.set_initial_charges(atoms.arrays[name])
    return atoms
