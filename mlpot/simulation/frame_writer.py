"""Writing frames one after another, to a file that appears only once it is whole."""

import json
import os
import re
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian
from ase.io.formats import UnknownFileTypeError, filetype, ioformats, open_with_compression
from ase.stress import voigt_6_to_full_3x3_stress

from mlpot.datasets.formats.common import plain_name
from mlpot.errors import InputError

_IN_TRAJ = {"numbers", "positions", "masses", "tags", "momenta", "initial_magmoms", "initial_charges"}
_LAYOUT = ("lattice", "properties", "pbc")
_COLUMN_TYPES = {"f": "R", "i": "I", "u": "I", "b": "L"}

Write = Callable[[Atoms], None]


def holds_labels(path: str) -> bool:
    """Whether `path` names one of the two formats that keep many frames, their info and every digit."""
    return _is_xyz(Path(path)) or Path(path).suffix.lower() == ".traj"


def _is_xyz(path: Path) -> bool:
    return plain_name(path).suffix.lower() in (".xyz", ".extxyz")


def require_format_for(path: str, atoms: Atoms) -> None:
    """Raise unless ASE can write this one structure in the format that `path` names."""
    if Path(path).suffix.lower() in (".db", ".json", ".aselmdb") and Path(path).exists():
        raise InputError(f"cannot write {path}: the rows of that database would be lost")
    with TemporaryDirectory() as folder:
        try:
            _write_with_ase(Path(folder, Path(path).name), atoms, _ase_format(path))
        except Exception as error:
            # Each of ASE's writers fails in its own way.
            raise InputError(f"cannot write {path} ({type(error).__name__}: {error}): try .xyz") from error


def _ase_format(path: str) -> str:
    # Absolute, because ASE takes a name that begins with "postgres" for a server's address.
    name = filetype(str(Path(path).absolute()), read=False)
    if name not in ioformats or not ioformats[name].can_write or name == "bundletrajectory":
        raise UnknownFileTypeError(f"ASE writes no file as {name}")
    if name == "runnerdata":
        raise UnknownFileTypeError("ASE takes .data for RuNNer's format; LAMMPS's ends in .lammps-data")
    return name


def _write_with_ase(path: Path, atoms: Atoms, kind: str) -> None:
    # Only the masses tell which element a type is.
    ase.io.write(path, atoms, kind, **({"masses": True} if kind == "lammps-data" else {}))


@contextmanager
def writing_frames(path: str) -> Iterator[Write]:
    """Formats other than those of `holds_labels` take one frame. An exception leaves `path` as it was."""
    target = Path(path).resolve()
    # Visible, and of the same format, since it is what remains after a kill.
    partial = target.with_name(f"partial-{uuid.uuid4().hex[:8]}-{Path(path).name}")
    try:
        if _is_xyz(partial):
            with open_with_compression(str(partial), "wb") as stream:
                yield lambda atoms: stream.write(_extended_xyz(atoms).encode(errors="replace"))
        elif holds_labels(path):
            with ase.io.Trajectory(partial, "w") as trajectory:
                yield lambda atoms: trajectory.write(_noting_lost_arrays(atoms))
        else:
            yield lambda atoms: _write_with_ase(partial, atoms, _ase_format(path))
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _noting_lost_arrays(atoms: Atoms) -> Atoms:
    for name in atoms.arrays.keys() - _IN_TRAJ:
        warnings.warn(f"a .traj file has no place for each atom's {name}; an .xyz file has", stacklevel=1)
    return atoms


def _extended_xyz(atoms: Atoms) -> str:
    """ASE's own writer keeps eight decimals, and lets a line break in the info break the file."""
    results = {} if atoms.calc is None else atoms.calc.results
    arrays = {"species": np.array(atoms.get_chemical_symbols()), "pos": atoms.positions} | _move_mask(atoms)
    arrays |= {name: array for name, array in atoms.arrays.items() if name not in ("numbers", "positions")}
    info = {key: value for key, value in atoms.info.items() if str(key).lower() not in _LAYOUT}
    for name, value in results.items():
        if name == "forces":
            arrays[name] = value
        else:
            info[name] = voigt_6_to_full_3x3_stress(value).ravel() if name == "stress" else value
    tables = {re.sub(r"[^\w.+-]", "_", name): array.reshape(len(atoms), -1) for name, array in arrays.items()}
    layout = [f"{name}:{_COLUMN_TYPES.get(x.dtype.kind, 'S')}:{x.shape[1]}" for name, x in tables.items()]
    fields = {"Lattice": atoms.cell.array.ravel()} if atoms.cell.array.any() else {}
    fields |= {"Properties": ":".join(layout), **info, "pbc": atoms.pbc}
    comment = " ".join(f"{_key(key)}={_quoted(_value(value))}" for key, value in fields.items())
    lines = map(" ".join, zip(*map(_rows, tables.values()), strict=True))
    return "\n".join([str(len(atoms)), comment, *lines, ""])


def _move_mask(atoms: Atoms) -> dict[str, np.ndarray]:
    free = np.ones((len(atoms), 3), bool)
    for constraint in atoms.constraints:
        if isinstance(constraint, FixAtoms):
            free[constraint.index] = False
        elif isinstance(constraint, FixCartesian):
            free[constraint.index] &= ~constraint.mask
        else:
            name = type(constraint).__name__
            warnings.warn(f"an .xyz file has no place for {name} constraints; a .traj file has", stacklevel=1)
    if free.all():
        return {}
    return {"move_mask": free[:, 0] if (free == free[:, :1]).all() else free}


def _rows(table: np.ndarray) -> list[str]:
    word: Any = repr if table.dtype.kind in "fiu" else _word
    return [" ".join(map(word, row)) for row in table.tolist()]


def _word(value: Any) -> str:
    return "FT"[value] if isinstance(value, bool) else "_".join(str(value).split()) or "_"


def _value(value: Any) -> str:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    items = value if isinstance(value, list | tuple) else [value]
    if items and all(isinstance(item, int | float) for item in items):
        return " ".join(map(_word, items))
    if isinstance(value, str) and value.strip() and value.isprintable() and not value.startswith("_JSON "):
        return value
    try:
        return "_JSON " + json.dumps(value, default=lambda item: item.tolist())
    except (AttributeError, TypeError):
        # Such as the space group that ASE reads from a CIF file.
        return _value(str(getattr(value, "symbol", value)))


def _key(key: Any) -> str:
    return _quoted(re.sub(r'["\\]|[^\S ]', "_", str(key)) or "_")


def _quoted(text: str) -> str:
    return text if re.fullmatch(r"[\w.:+-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
