"""Which reader a path needs."""

import re
from collections.abc import Callable
from pathlib import Path

from ase.io.formats import UnknownFileTypeError, filetype, ioformats

from mlpot.datasets.formats import ase_files, database, deepmd, extxyz, lammps, mtp, n2p2, npz
from mlpot.datasets.formats.common import Records, open_bytes, plain_name
from mlpot.datasets.options import ReadOptions
from mlpot.errors import InputError

_READERS: dict[str, Callable[[Path, ReadOptions], Records]] = {
    "extxyz": extxyz.read,
    "deepmd": deepmd.read,
    "mtp": mtp.read,
    "n2p2": n2p2.read,
    "npz": npz.read,
    "db": database.read,
    "lammps-dump-text": lammps.read_dump,
    "lammps-data": lammps.read_data,
}
_ALIASES = {"xyz": "extxyz", "runnerdata": "n2p2", "json": "db", "aselmdb": "db"}
_SERVERS = ("postgresql", "mysql")
_SUFFIXES = {".xyz": "extxyz", ".extxyz": "extxyz", ".npz": "npz"}
_TEXT_START = rb"(?i)(?:\xef\xbb\xbf)?(?:\s|#.*\n)*"
_BEGINNINGS = {
    "mtp": _TEXT_START + rb"begin_cfg\s",
    "n2p2": _TEXT_START + rb"begin\b.*\s+(?:comment|lattice|atom|energy|charge|#)",
    "extxyz": _TEXT_START + rb"\d+\s*[\r\n].*\b(?:properties|lattice)\s*=",
    "lammps-data": rb"[^\n]*\n(?:\s|#.*\n)*\d+\s+atoms\s",
    "db": rb"SQLite format 3",
}


def format_of(path: Path, chosen: str | None) -> str:
    name = chosen.lower() if chosen else _detect(path)
    name = _ALIASES.get(name, name)
    if name not in _READERS and (name not in ioformats or name in _SERVERS or not ioformats[name].can_read):
        problem = f"{chosen!r} is not a format that can be read" if chosen else "its format is not recognized"
        raise InputError(
            f"{problem}. The format option takes {', '.join(_READERS)}, or a name from `ase info --formats`."
        )
    return name


def has_free_keys(name: str) -> bool:
    """Whether the writer of such a file chooses the names of its labels."""
    return name in ("extxyz", "npz", "db", *ase_files.CONTAINERS)


def records_of(path: Path, options: ReadOptions, name: str) -> Records:
    return _READERS[name](path, options) if name in _READERS else ase_files.read(path, name)


def _detect(path: Path) -> str:
    if path.is_dir():
        return "deepmd" if deepmd.is_system(path) else "bundletrajectory"
    with open_bytes(path) as stream:
        head = stream.read(4096)
    if not head.strip():
        raise InputError("the file holds no frames")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError("the file is in UTF-16. Save it as UTF-8.")
    for name, beginning in _BEGINNINGS.items():
        if re.match(beginning, head):
            return name
    try:
        # Absolute, because ASE takes a name that begins with "postgres" for a server's address.
        return _SUFFIXES.get(plain_name(path).suffix.lower()) or filetype(str(path.absolute()))
    except UnknownFileTypeError:
        return ""
