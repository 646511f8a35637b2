"""Writing files so that a kill or a full disk never leaves half of one."""

import glob
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from mlpot.errors import InputError


def require_output(path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Make the folder of `path`, and raise if it could not be written, or is one of the `inputs`."""
    target = Path(path)
    if target.resolve() in [Path(source).resolve() for source in inputs]:
        raise InputError(f"cannot write {target}: it is also an input, which would be lost")
    if target.is_dir():
        raise InputError(f"cannot write {target}: it is a folder")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.filename}: {error.strerror}") from error
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"cannot write {target}: no permission to write in {target.parent}")


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace `path` by `content` in one step, or leave it as it was."""
    require_output(path)
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(path: str | os.PathLike[str]) -> None:
    """What a kill in `write_atomically` has left beside `path`. No other process may be writing it."""
    target = Path(path).resolve()
    for temporary in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 32}.tmp"):
        temporary.unlink(missing_ok=True)
