"""From what a user names (files, folders, patterns or `Atoms`) to what is read."""

import glob
import os
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ase import Atoms

from mlpot.data.formats import deepmd
from mlpot.data.formats.common import errors_at, natural_order
from mlpot.data.formats.detection import format_of, traits_of
from mlpot.data.formats.table import imported
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError
from mlpot.files import StrPath

Paths = StrPath | Sequence[StrPath]
# What every workflow takes as its frames.
Source = Atoms | Iterable[Atoms] | StrPath | Iterable[StrPath]


def paths_or_atoms(source: Any, name: str, options: ReadOptions | None = None) -> list[Any]:
    """A `Source`, which messages call `name`, as a list of paths alone or of `Atoms` alone."""
    single = isinstance(source, str | os.PathLike | Atoms) or not isinstance(source, Iterable)
    items = [source] if single else list(source)
    if all(isinstance(item, str | os.PathLike) for item in items):
        return items
    if not all(isinstance(item, Atoms) for item in items):
        kinds = " and ".join(sorted({type(item).__name__ for item in items}))
        raise InputError(f"{name} must be paths or Atoms, not {kinds}")
    if options and (given := [key for key, value in vars(options).items() if value]):
        warnings.warn(
            f"{name} is given as Atoms, on which {' and '.join(given)} can have no effect: they and the "
            "labels in their calculators are taken to be in eV and Å",
            stacklevel=3,
        )
    return items


def paths_of(source: Paths) -> list[Path]:
    """Each file, or folder that is one data set, in the order of reading."""
    names = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not names:
        raise InputError("the list of data files is empty")
    return [path for name in names for path in _expand(name)]


def source_files(source: Paths) -> list[Path]:
    """Every file whose change could change what is read from `source`."""
    files = []
    for path in paths_of(source):
        if deepmd.is_system(path):
            files += deepmd.files_of(path)
        elif path.is_dir():
            files += sorted(inner for inner in path.rglob("*") if inner.is_file())
        else:
            # SQLite may keep the newest rows in a log beside the database.
            log = Path(f"{path}-wal")
            files += [path, log] if log.exists() else [path]
            # What is wrong with a file is said when it is read.
            with suppress(InputError), errors_at(path):
                if lister := traits_of(format_of(path, None)).other_files:
                    files += imported(lister)(path)
    return files


def _expand(name: str | os.PathLike[str]) -> list[Path]:
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise InputError(f"expected the path of a data file, not {name!r}")
    text = os.path.expanduser(name)
    matches = [text] if os.path.exists(text) else sorted(glob.glob(text, recursive=True), key=natural_order)
    if not matches:
        raise InputError(f"cannot read {text}: No such file or directory")
    return list(dict.fromkeys(path for match in matches for path in _data_sets(Path(match))))


def _data_sets(path: Path) -> list[Path]:
    is_bundle = (path / "metadata.json").exists() and (path / "F0").exists()
    if not path.is_dir() or deepmd.is_system(path) or is_bundle:
        return [path]
    # Unlike Path.rglob, this follows linked folders.
    markers = glob.glob(os.path.join(glob.escape(str(path)), "**", "type.raw"), recursive=True)
    if not markers:
        raise InputError(
            f"{path} is a folder with no DeePMD system (no type.raw) in it. Name the files to read, or give "
            f'a pattern such as "{path / "*.xyz"}" or "{path / "**" / "OUTCAR"}".'
        )
    return [Path(marker).parent for marker in sorted(markers, key=natural_order)]
