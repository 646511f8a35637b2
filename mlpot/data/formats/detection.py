"""Which reader a path needs: one of the table's, one of ASE's, or the user's own."""

import re
from pathlib import Path

from ase.io.formats import UnknownFileTypeError, filetype, ioformats

from mlpot.data.formats import ase_files, custom, deepmd, programs
from mlpot.data.formats.common import LeaveOut, Records, open_bytes, plain_name
from mlpot.data.formats.programs.log import Program
from mlpot.data.formats.table import FORMATS, TEXT, Format, imported
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError

_SERVERS = ("postgresql", "mysql")
# A queue's or a launcher's messages may come before a program's banner.
_HEAD_BYTES = 2**16
_UNSUPPORTED = {
    rb"\xff\xfe|\xfe\xff": "the file is in UTF-16. Save it as UTF-8.",
    rb"(?s).{257}ustar": "a tar archive is not supported. Unpack it, and name the files in it.",
    TEXT + rb'(?s:[\[{].*"@module":\s*"pymatgen)': (
        "pymatgen's JSON is not supported, since it does not fix the names, units or order of its labels. "
        "Write it as extended XYZ, with pymatgen's AseAtomsAdaptor."
    ),
}


def format_of(path: Path, chosen: str | None) -> str:
    """The name of the file's format, given the format option."""
    if chosen and custom.is_custom(chosen):
        return chosen
    name = chosen.lower() if chosen else _detect(path)
    name = next((own for own, each in FORMATS.items() if name in each.aliases), name)
    if not (name in FORMATS or (name in ioformats and name not in _SERVERS and ioformats[name].can_read)):
        unknown = "its format is unsupported, or not recognized"
        problem = f"{chosen!r} is not a format that can be read" if chosen else unknown
        raise InputError(
            f"{problem}. The format option takes {', '.join(FORMATS)}, a name from `ase info --formats`, "
            "or a reader of your own as file.py:function."
        )
    return name


def traits_of(name: str) -> Format:
    """What the table says of a format, or would say of one that it lacks."""
    holds_anything = name in ase_files.CONTAINERS or custom.is_custom(name)
    return FORMATS.get(name) or Format(free_keys=holds_anything, fixed_units=not holds_anything)


def records_of(path: Path, options: ReadOptions, name: str, leave_out: LeaveOut | None = None) -> Records:
    """With the constraints. With `leave_out`, the steps whose results are no labels go to it instead."""
    if custom.is_custom(name):
        return custom.read(path, name)
    if name not in FORMATS:
        return ase_files.read(path, name, for_labels=leave_out is not None)
    if isinstance(reader := imported(FORMATS[name].reader), Program):
        return programs.read(path, name, reader, leave_out)
    return reader(path, options)


def _detect(path: Path) -> str:
    if path.is_dir():
        return "deepmd" if deepmd.is_system(path) else "bundletrajectory"
    suffix = plain_name(path).suffix
    with open_bytes(path) as stream:
        head = stream.read(4096)
        if not head.strip():
            raise InputError("the file holds no frames")
        for name, each in FORMATS.items():
            # NetCDF is HDF5 too.
            if each.start and re.match(each.start, head) and (name, suffix) != ("deepmd", ".nc"):
                return name
        for beginning, problem in _UNSUPPORTED.items():
            if re.match(beginning, head):
                raise InputError(problem)
        for name, each in FORMATS.items():
            if suffix.lower() in each.suffixes:
                return name
        head += stream.read(_HEAD_BYTES)
    if head.startswith(b"PK\x03\x04"):
        raise InputError("a zip archive is not supported. Unpack it, or give the format option npz.")
    text = re.sub(r"[ \t]+", " ", "\n".join(head.decode("utf-8-sig", "replace").splitlines()))
    for name, each in FORMATS.items():
        if each.banner and re.search(f"(?m)^ ?({each.banner})", text):
            return name
    try:
        # Absolute, because ASE takes a name that begins with "postgres" for a server's address.
        return filetype(str(path.absolute()))
    except UnknownFileTypeError:
        return ""
