"""Which reader a path needs."""

import re
from collections.abc import Callable
from pathlib import Path

from ase.io.formats import UnknownFileTypeError, filetype, ioformats

from mlpot.data.formats import (
    ase_files,
    database,
    deepmd,
    extxyz,
    fitsnap,
    lammps,
    ml_ab,
    mtp,
    n2p2,
    npz,
    programs,
)
from mlpot.data.formats.common import LeaveOut, Records, open_bytes, plain_name
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError

_READERS: dict[str, Callable[[Path, ReadOptions], Records]] = {
    "extxyz": extxyz.read,
    "deepmd": deepmd.read,
    "mtp": mtp.read,
    "n2p2": n2p2.read,
    "npz": npz.read,
    "db": database.read,
    "fitsnap": fitsnap.read,
    "vasp-mlab": ml_ab.read,
    "lammps-dump-text": lammps.read_dump,
    "lammps-data": lammps.read_data,
}
_ALIASES = {"xyz": "extxyz", "runnerdata": "n2p2", "json": "db", "aselmdb": "db"}
_SERVERS = ("postgresql", "mysql")
_SUFFIXES = {".xyz": "extxyz", ".extxyz": "extxyz", ".npz": "npz"}
# A queue's or a launcher's messages may come before a program's banner.
_HEAD_BYTES = 2**16
_TEXT_START = rb"(?i)(?:\xef\xbb\xbf)?(?:\s|#.*\n)*"
_BEGINNINGS = {
    "mtp": _TEXT_START + rb"begin_cfg\s",
    "n2p2": _TEXT_START + rb"begin\b.*\s+(?:comment|lattice|atom|energy|charge|#)",
    "extxyz": _TEXT_START + rb"\d+\s*[\r\n].*\b(?:properties|lattice)\s*=",
    "lammps-data": rb"[^\n]*\n(?:\s|#.*\n)*\d+\s+atoms\s",
    "db": rb"SQLite format 3",
    "deepmd": rb"\x89HDF",
    "fitsnap": _TEXT_START + rb'\{\s*"Dataset"',
    "vasp-mlab": rb"(?is).{0,300}?\*{10}\s+The\s+number\s+of\s+configurations",
}
_UNSUPPORTED = {
    rb"\xff\xfe|\xfe\xff": "the file is in UTF-16. Save it as UTF-8.",
    rb"(?s).{257}ustar": "a tar archive is not supported. Unpack it, and name the files in it.",
    _TEXT_START + rb'(?s:[\[{].*"@module":\s*"pymatgen)': (
        "pymatgen's JSON is not supported, since it does not fix the names, units or order of its labels. "
        "Write it as extended XYZ, with pymatgen's AseAtomsAdaptor."
    ),
}


def format_of(path: Path, chosen: str | None) -> str:
    name = chosen.lower() if chosen else _detect(path)
    name = _ALIASES.get(name, name)
    is_ases = name in ioformats and name not in _SERVERS and ioformats[name].can_read
    if not (name in _READERS or name in programs.PROGRAMS or is_ases):
        unknown = "its format is unsupported, or not recognized"
        problem = f"{chosen!r} is not a format that can be read" if chosen else unknown
        raise InputError(
            f"{problem}. The format option takes "
            f"{', '.join([*_READERS, *programs.PROGRAMS])}, or a name from `ase info --formats`."
        )
    return name


def has_free_keys(name: str) -> bool:
    """Whether the writer of such a file chooses the names of its labels."""
    return name in ("extxyz", "npz", "db", *ase_files.CONTAINERS)


def has_type_numbers(name: str) -> bool:
    """Whether such a file may number the kinds of atoms without naming them."""
    return name in ("extxyz", "deepmd", "mtp", "lammps-dump-text", "lammps-data")


def has_fixed_units(name: str) -> bool:
    """Whether a program wrote it, in units that no option changes."""
    return name == "vasp-mlab" or (name not in _READERS and name not in ase_files.CONTAINERS)


def records_of(path: Path, options: ReadOptions, name: str, leave_out: LeaveOut | None = None) -> Records:
    """With the constraints. With `leave_out`, the steps whose results are no labels go to it instead."""
    if name in programs.PROGRAMS:
        return programs.read(path, name, leave_out)
    if name in _READERS:
        return _READERS[name](path, options)
    return ase_files.read(path, name, for_labels=leave_out is not None)


def _detect(path: Path) -> str:
    if path.is_dir():
        return "deepmd" if deepmd.is_system(path) else "bundletrajectory"
    with open_bytes(path) as stream:
        head = stream.read(4096)
        if not head.strip():
            raise InputError("the file holds no frames")
        for name, beginning in _BEGINNINGS.items():
            if re.match(beginning, head) and not (name == "deepmd" and plain_name(path).suffix == ".nc"):
                return name
        for beginning, problem in _UNSUPPORTED.items():
            if re.match(beginning, head):
                raise InputError(problem)
        if (suffix := plain_name(path).suffix.lower()) in _SUFFIXES:
            return _SUFFIXES[suffix]
        head += stream.read(_HEAD_BYTES)
    if head.startswith(b"PK\x03\x04"):
        raise InputError("a zip archive is not supported. Unpack it, or give the format option npz.")
    if program := programs.writer_of("\n".join(head.decode("utf-8-sig", "replace").splitlines())):
        return program
    try:
        # Absolute, because ASE takes a name that begins with "postgres" for a server's address.
        return filetype(str(path.absolute()))
    except UnknownFileTypeError:
        return ""
