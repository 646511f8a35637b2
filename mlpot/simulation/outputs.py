"""Making sure that an output is none of the inputs, and that one process writes it."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlpot.errors import MLPotError
from mlpot.files import StrPath, locked, naming_errors
from mlpot.launchers import launch_and_task, mpi_rank


class IncompleteError(MLPotError):
    """A workflow failed part of the way. `frames` has the `Atoms` that it had by then."""

    def __init__(self, message: str, frames: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.frames = list(frames)


class LeftToAnotherTask(MLPotError):
    """No failure of a command, since a launcher ends all its tasks when one fails."""


@contextmanager
def claimed(path: StrPath, command: object = None, lock_name: str | None = None) -> Iterator[None]:
    """Be the one process that writes `path`, whose folder must exist.

    Args:
        command: All that this process was told to do. Of a launcher's tasks that were told the same, the
            first goes on, and the others raise `LeftToAnotherTask`. Tasks with different outputs all go on.
        lock_name: For a set of files, what they share in place of the name of `path`.
    """
    target = Path(path)
    stem = f".{lock_name or target.name}"
    with (
        _first_task(target, stem, command),
        locked(target.with_name(f"{stem}.lock"), busy=f"another process is writing {path}"),
    ):
        yield


@contextmanager
def claimed_by_first_rank(path: str, command: object) -> Iterator[str]:
    """`claimed`, once a potential is loaded. Gives the path to write to.

    A calculator that runs on several ranks needs the same calls on each, so the others write to scratch.
    """
    if mpi_rank():
        with TemporaryDirectory() as folder:
            yield os.path.join(folder, Path(path).name)
    else:
        with claimed(path, command):
            yield path


@contextmanager
def _first_task(target: Path, stem: str, command: object) -> Iterator[None]:
    """By making a file, which only one can do even where locks are missing, or hold on one node only."""
    if (names := launch_and_task()) is None:
        yield
        return
    launch, task = repr([command, names[0]]).encode(), names[1].encode()
    claim = target.with_name(f"{stem}.task-{hashlib.sha256(launch).hexdigest()[:16]}")
    try:
        with naming_errors(target):
            claim.touch(exist_ok=False)
    except FileExistsError:
        # Its own claim is one that a kill has left, in a launch of the same name.
        if _content(claim) != task:
            raise LeftToAnotherTask(f"it runs as one process, and another task writes {target}") from None
    try:
        with naming_errors(target):
            claim.write_bytes(task)
        yield
    finally:
        claim.unlink(missing_ok=True)


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
