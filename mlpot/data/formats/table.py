"""The formats that mlpot has readers of its own for."""

from pkgutil import resolve_name
from typing import Any, NamedTuple


class Format(NamedTuple):
    """How a kind of file is recognized and read. A file's content counts before its name."""

    reader: str = ""  # as "module:name" within this package
    start: bytes = b""  # a pattern for its first 4 kB
    banner: str = ""  # or one for the start of any line in its first 64 kB, with single spaces
    suffixes: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()  # other values of the format option
    free_keys: bool = False  # whoever wrote the file chose the names of its labels
    type_numbers: bool = False  # it may number the kinds of atoms, for the elements option to name
    fixed_units: bool = False  # a program wrote it, in units that no option changes
    other_files: str = ""  # the function that lists what else is read with a path, for the cache to watch


# A byte order mark, blank lines and comments, before a pattern in which case does not matter.
TEXT = rb"(?i)(?:\xef\xbb\xbf)?(?:\s|#.*\n)*"

# The first that fits a file is taken.
FORMATS = {
    "mtp": Format("mtp:read", TEXT + rb"begin_cfg\s", type_numbers=True),
    "n2p2": Format(
        "n2p2:read", TEXT + rb"begin\b.*\s+(?:comment|lattice|atom|energy|charge|#)", aliases=("runnerdata",)
    ),
    "extxyz": Format(
        "extxyz:read",
        TEXT + rb"\d+\s*[\r\n].*\b(?:properties|lattice)\s*=",
        suffixes=(".xyz", ".extxyz"),
        aliases=("xyz",),
        free_keys=True,
        type_numbers=True,
    ),
    "lammps-data": Format("lammps:read_data", rb"[^\n]*\n(?:\s|#.*\n)*\d+\s+atoms\s", type_numbers=True),
    "lammps-dump-text": Format("lammps:read_dump", type_numbers=True),  # which ASE recognizes
    "db": Format("database:read", rb"SQLite format 3", aliases=("json", "aselmdb"), free_keys=True),
    "deepmd": Format("deepmd:read", rb"\x89HDF", type_numbers=True),
    "npz": Format("npz:read", suffixes=(".npz",), free_keys=True),
    "fitsnap": Format("fitsnap:read", TEXT + rb'\{\s*"Dataset"'),
    "vasp-mlab": Format(
        "ml_ab:read", rb"(?is).{0,300}?\*{10}\s+The\s+number\s+of\s+configurations", fixed_units=True
    ),
    "vasp-out": Format("programs.vasp:OUTCAR", banner=r"vasp\.\d", fixed_units=True),
    "vasp-xml": Format("programs.vasp:XML", banner=r"(<\?xml.*)?<modeling>", fixed_units=True),
    "espresso-out": Format("programs.espresso:OUTPUT", banner="Program PWSCF", fixed_units=True),
    "gaussian-out": Format(
        "programs.gaussian:OUTPUT",
        banner="Entering Gaussian System|Entering Link 1 =|Gaussian, Inc",
        fixed_units=True,
    ),
    "orca-output": Format("programs.orca:OUTPUT", banner=r"\* O R C A \*", fixed_units=True),
    "castep-castep": Format("programs.castep:OUTPUT", banner=r"\|.*CASTEP version", fixed_units=True),
    "cp2k-out": Format(
        "programs.cp2k:OUTPUT",
        banner=r"CP2K\| version|DBCSR\| ",
        fixed_units=True,
        other_files="programs.cp2k:files_beside",
    ),
}


def imported(name: str) -> Any:
    """What the table calls "module:name"."""
    return resolve_name(f"{__package__}.{name}")
