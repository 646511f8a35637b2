"""Writing files so that a kill or a full disk never leaves half of one."""

import os
import uuid
from pathlib import Path

from mlpot.errors import InputError


def require_writable(path: str | os.PathLike[str]) -> None:
    """Make the folder of `path`, and raise if a file could not be written there."""
    target = Path(path)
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
    require_writable(path)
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
