"""Where a model's folder may go, and putting it there in one step."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlpot.adapters.kim.library import LIBRARY
from mlpot.adapters.kim.sources import FILES
from mlpot.errors import InputError
from mlpot.files import naming_errors, require_output

# The model is a target of CMake's too.
_RESERVED = ("all", "clean", "edit_cache", "help", "install", "preinstall", "rebuild_cache", "test")
# Its README has CMake work in `build`.
_OWN = {*FILES, LIBRARY, "build"}


def require_folder(folder: Path, overwrite: bool) -> None:
    """Raise unless a model may have this name and place, and make the folder above it."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", folder.name):
        raise InputError(
            f"the folder's name is the model's, and {folder.name!r} is no KIM name: use letters, digits and "
            "underscores, with no digit first, as in Si_model"
        )
    if folder.name in _RESERVED:
        raise InputError(f"CMake cannot build a model that is named {folder.name}: choose another --output")
    require_output(folder.with_name(f".{folder.name}.tmp"))
    if not os.path.lexists(folder):
        return
    if folder.is_symlink() or not folder.is_dir():
        raise InputError(f"cannot write {folder}: it is a file or a link")
    entries = set(os.listdir(folder))
    if entries and (entries - _OWN or "portable_model.cpp" not in entries):
        other = min(entries - _OWN or entries)
        raise InputError(f"cannot write {folder}: it holds {other}, which no export wrote, and would be lost")
    if entries and not overwrite:
        raise InputError(f"{folder} exists already: give --overwrite to replace it")


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder of the same name, alone in a scratch folder. It takes its place if all goes well."""
    with (
        naming_errors(folder),
        tempfile.TemporaryDirectory(".tmp", f".{folder.name}.", folder.parent) as scratch,
    ):
        written, earlier = Path(scratch, folder.name).absolute(), Path(scratch, "earlier.model")
        written.mkdir()
        yield written
        # Again, since building takes a while.
        require_folder(folder, overwrite)
        try:
            if folder.exists():
                folder.rename(earlier)
            written.rename(folder)
        finally:
            if earlier.exists() and not folder.exists():
                earlier.rename(folder)
