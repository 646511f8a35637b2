"""Making sure that an output is none of the inputs, and that one process writes it."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlpot.files import StrPath, locked, naming_errors, require_output

# Of torchrun, srun and the two kinds of mpirun: what gives a task's number, and how many there are.
_LAUNCHERS = {
    "RANK": "WORLD_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
}
_LAUNCH_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID")


class LeftToAnotherTask(Exception):
    """No failure, since a launcher ends all its tasks when one fails."""


def loaded_files() -> list[str]:
    """Of every Python module that has been imported."""
    # Not by getattr, which makes a lazy module import its parts.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def require_no_code(path: StrPath) -> None:
    """Raise if `path` is a Python file that a potential has loaded, by its name or through an import."""
    if Path(path).resolve().suffix == ".py":
        require_output(path, loaded_files())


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


def mpi_world() -> Any:
    """The ranks that a loaded calculator runs on together, as GPAW's does. None if there is only one."""
    for module, name in (("mpi4py.MPI", "COMM_WORLD"), ("gpaw.mpi", "world")):
        if (world := getattr(sys.modules.get(module), name, None)) is not None and world.size > 1:
            return world
    return None


@contextmanager
def claimed_by_first_rank(path: str, command: object) -> Iterator[str]:
    """`claimed`, once a potential is loaded. Gives the path to write to.

    A calculator that runs on several ranks needs the same calls on each, so the others write to scratch.
    """
    if (world := mpi_world()) is not None and world.rank > 0:
        with TemporaryDirectory() as folder, redirect_stdout(None):
            yield os.path.join(folder, Path(path).name)
    else:
        with claimed(path, command):
            yield path


@contextmanager
def _first_task(target: Path, stem: str, command: object) -> Iterator[None]:
    """By making a file, which only one can do even where locks are missing, or hold on one node only."""
    sizes = [os.environ.get(size, "1") if rank in os.environ else "1" for rank, size in _LAUNCHERS.items()]
    if set(sizes) == {"1"}:
        yield
        return
    launch = repr([command, sizes, *map(os.environ.get, _LAUNCH_NAMES)])
    claim = target.with_name(f"{stem}.task-{hashlib.sha256(launch.encode()).hexdigest()[:16]}")
    task = repr(list(map(os.environ.get, _LAUNCHERS))).encode()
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
