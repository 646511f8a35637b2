"""Writing frames one after another, to a file that appears only once it is whole."""

import glob
import io
import json
import re
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian
from ase.io.formats import UnknownFileTypeError, filetype, ioformats, open_with_compression
from ase.stress import voigt_6_to_full_3x3_stress

from mlpot.data.formats.common import plain_name
from mlpot.errors import InputError
from mlpot.files import StrPath, naming_errors, publish

_IN_TRAJ = {"numbers", "positions", "masses", "tags", "momenta", "initial_magmoms", "initial_charges"}
_LAYOUT = ("lattice", "properties", "pbc")
_COLUMN_TYPES = {"f": "R", "i": "I", "u": "I", "b": "L"}

Write = Callable[[Atoms], None]


def holds_labels(path: StrPath) -> bool:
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


def _ase_format(path: StrPath) -> str:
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
def writing_frames(path: StrPath | None) -> Iterator[Write]:
    """Formats other than those of `holds_labels` take one frame. An earlier file is kept as a backup.

    An exception leaves `path` as it was. Labelled frames then stay in a partial file, which a warning names.
    """
    if path is None:
        yield lambda atoms: None
        return
    # Visible, and of the same format, since it is what remains after a kill.
    partial = Path(path).resolve().with_name(f"partial-{uuid.uuid4().hex[:8]}-{Path(path).name}")
    count = labelled = 0

    def write(atoms: Atoms) -> None:
        nonlocal count, labelled
        with naming_errors(path):
            add(atoms)
        count, labelled = count + 1, labelled + (atoms.calc is not None)

    try:
        with ExitStack() as stack:
            with naming_errors(path):
                add, close = _opened(partial, path)
            stack.callback(naming_errors(path)(close))
            yield write
        with naming_errors(path):
            publish(partial, path, keep_earlier=True)
    except BaseException:
        if labelled:
            warnings.warn(f"the work so far, up to frame {count - 1:,}, is in {partial}", stacklevel=1)
        else:
            partial.unlink(missing_ok=True)
        raise
    _remove_beginnings(path)


def _opened(partial: Path, path: StrPath) -> tuple[Write, Callable[[], None]]:
    """How to add a frame, and how to close the file."""
    if _is_xyz(partial) and plain_name(partial) == partial:
        plain = partial.open("xb", buffering=0)
        return lambda atoms: _append_whole(plain, xyz_bytes(atoms)), plain.close
    if _is_xyz(partial):
        stream = open_with_compression(str(partial), "wb")
        return lambda atoms: stream.write(xyz_bytes(atoms)), stream.close
    if holds_labels(path):
        trajectory = ase.io.Trajectory(partial, "w", master=True)
        return lambda atoms: trajectory.write(_noting_lost_arrays(atoms)), trajectory.close
    return lambda atoms: _write_with_ase(partial, atoms, _ase_format(path)), lambda: None


def _append_whole(stream: io.FileIO, content: bytes) -> None:
    """All or nothing, so that a full disk leaves a file that can be read."""
    start, rest = stream.tell(), memoryview(content)
    try:
        while rest:
            rest = rest[stream.write(rest) :]
    except BaseException:
        stream.truncate(start)
        raise


def _remove_beginnings(path: StrPath) -> None:
    """The partial files of earlier runs, if the finished one holds all that is in them."""
    target = Path(path).resolve()
    for partial in target.parent.glob(f"partial-{'[0-9a-f]' * 8}-{glob.escape(Path(path).name)}"):
        with suppress(OSError):
            with partial.open("rb") as earlier, target.open("rb") as whole:
                is_held = all(line == whole.read(len(line)) for line in earlier)
            if is_held:
                partial.unlink()


def _noting_lost_arrays(atoms: Atoms) -> Atoms:
    # The largest uncertainty and grade are in the info.
    for name in atoms.arrays.keys() - _IN_TRAJ - {"uncertainties", "extrapolation_grades"}:
        warnings.warn(f"a .traj file has no place for each atom's {name}; an .xyz file has", stacklevel=1)
    return atoms


def xyz_bytes(atoms: Atoms) -> bytes:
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
    return "\n".join([str(len(atoms)), comment, *lines, ""]).encode(errors="replace")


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
