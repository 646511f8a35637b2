"""From what a user names (files, folders, patterns) to the paths that are read."""

import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mlpot.data.formats import deepmd
from mlpot.data.formats.common import errors_at, natural_order
from mlpot.data.formats.detection import format_of, traits_of
from mlpot.data.formats.table import imported
from mlpot.errors import InputError

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def paths_of(source: Source) -> list[Path]:
    """Each file, or folder that is one data set, in the order of reading."""
    names = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not names:
        raise InputError("the list of data files is empty")
    return [path for name in names for path in _expand(name)]


def source_files(source: Source) -> list[Path]:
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
