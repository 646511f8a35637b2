"""Writing files so that no kill, full disk or second run loses a result."""

import filecmp
import glob
import itertools
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlpot.errors import InputError

StrPath = str | os.PathLike[str]


def require_output(path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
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


def loaded_files() -> list[str]:
    """Of every Python module that has been imported."""
    # Not by getattr, which makes a lazy module import its parts.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def require_no_code(path: StrPath | None) -> None:
    """Raise if `path` is a Python file that a potential has loaded, by its name or through an import."""
    if path and Path(path).resolve().suffix == ".py":
        require_output(path, loaded_files())


def cache_root() -> Path:
    """The user's folder for all that mlpot can make again."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("MLPOT_CACHE") or Path(base, "mlpot"))


def files_named_in(value: Any, follows: Callable[[Any], bool] = lambda key: True) -> Iterator[Path]:
    """The files whose paths are in nested lists and dictionaries, under the keys that it `follows`."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if follows(key)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from files_named_in(item, follows)
    elif isinstance(value, str | os.PathLike) and os.path.isfile(value):
        yield Path(value)


def write_atomically(path: StrPath, content: bytes, *, keep_earlier: bool = False) -> None:
    """Replace `path` by `content` in one step, or leave it as it was. See `publish` for `keep_earlier`."""
    require_output(path)
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        with naming_errors(path):
            with temporary.open("xb") as stream:
                stream.write(content)
            publish(temporary, path, keep_earlier=keep_earlier)
    finally:
        temporary.unlink(missing_ok=True)


def append_line(path: Path, line: str, *, sync: bool) -> int:
    """Gives the offset at which it begins. Without `sync` it survives a kill, but not a power cut."""
    with naming_errors(path), path.open("ab") as stream:
        offset = stream.tell() + 1
        # The break comes first, to end whatever an earlier run left unfinished.
        stream.write(f"\n{line}".encode())
        stream.flush()
        if sync:
            os.fsync(stream.fileno())
    return offset


def publish(written: Path, path: StrPath, *, keep_earlier: bool = False) -> None:
    """Give a finished file the name `path`, on the same disk.

    With `keep_earlier`, a different file of that name is first renamed to NAME.bak1, or the next free
    number, and a warning says so. The number comes last, so that a pattern such as *.xyz leaves it out.
    """
    target = Path(path).resolve()
    with written.open("rb+") as stream:
        os.fsync(stream.fileno())
    kept = None
    if keep_earlier and target.is_file() and not filecmp.cmp(written, target, shallow=False):
        names = (target.with_name(f"{target.name}.bak{number}") for number in itertools.count(1))
        kept = target.rename(next(name for name in names if not os.path.lexists(name)))
    written.replace(target)
    if kept is not None:
        shown = kept if Path(path).is_symlink() else Path(path).with_name(kept.name)
        warnings.warn(f"the earlier {path} is kept as {shown}", stacklevel=2)


@contextmanager
def naming_errors(path: StrPath) -> Iterator[None]:
    """Put `path` into the message of an error in writing, since that of a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def remove_leftovers(path: StrPath) -> None:
    """What a kill in `write_atomically` has left beside `path`. No other process may be writing it."""
    target = Path(path).resolve()
    for temporary in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 32}.tmp"):
        temporary.unlink(missing_ok=True)


@contextmanager
def locked(lock_file: Path, busy: str | None = None) -> Iterator[bool]:
    """Keep other processes out, and yield whether that worked: NFS and Cray disks may have no locks.

    Args:
        lock_file: Made for the purpose, and removed afterwards.
        busy: The message to raise if another process holds the lock. Without one, wait for it.
    """
    import filelock

    lock = filelock.FileLock(lock_file, timeout=-1 if busy is None else 0)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(busy) from error
    except (OSError, NotImplementedError):
        pass
    try:
        yield lock.is_locked
    finally:
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
