"""The files of a run. Those that it adds to only grow, so a restart can cut them back to a mark."""

import hashlib
import io
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ase import Atoms
from ase.io.trajectory import Trajectory

from mlpot.errors import InputError
from mlpot.files import naming_errors, remove_leftovers, require_output, write_atomically
from mlpot.simulation.frame_writer import xyz_bytes
from mlpot.simulation.outputs import claimed

_FORMATS = (".traj", ".xyz", ".extxyz")
# A .traj file starts with its count of frames and the place of their index, which every new frame rewrites.
_TRAJ_HEADER, _TRAJ_COUNT = 48, slice(32, 40)
_TAIL = 256
_ESTIMATES = ("uncertainties", "extrapolation_grades")


class RunFiles:
    """All are named after the trajectory."""

    def __init__(self, output: str) -> None:
        path = Path(output)
        if path.is_dir() or output.endswith(("/", os.sep)):
            path /= "md"
        if path.suffix[1:].isalpha() and path.suffix not in _FORMATS:
            raise InputError(f"cannot write a trajectory as {path}: use {', '.join(_FORMATS)}")
        stem, suffix = (path.stem, path.suffix) if path.suffix in _FORMATS else (path.name, _FORMATS[0])
        self.trajectory, self.last, self.uncertain, self.log, self.plot, self.restart = (
            path.with_name(stem + ending)
            for ending in (suffix, f".last{suffix}", f".uncertain{suffix}", ".csv", ".png", ".restart")
        )
        self._all = [self.restart, self.trajectory, self.log, self.plot, self.last, self.uncertain]

    def existing(self) -> list[Path]:
        return [path for path in self._all if path.exists()]

    @contextmanager
    def claimed(self, inputs: Sequence[str | Path], command: object = None) -> Iterator[None]:
        """Check that they can be written, and keep out a second process, such as a requeued job.

        `command` is as `outputs.claimed` takes it.
        """
        for path in self._all:
            require_output(path, inputs)
        with claimed(self.trajectory, command, lock_name=self.restart.stem):
            for path in self._all:
                remove_leftovers(path)
            yield


@dataclass(frozen=True)
class Mark:
    """How a file ended at a checkpoint."""

    size: int = 0
    header: str = ""  # hexadecimal; the first bytes of a .traj file
    ending: str = ""  # a hash, by which the file is known again


def checked_mark(path: Path, mark: Mark) -> Mark:
    """Raise if cutting `path` back to `mark` would not give what the run had written."""
    if mark.size == 0:
        return mark
    if not path.exists():
        warnings.warn(f"{path} is gone, so a new one starts at the checkpoint", stacklevel=2)
        return Mark()
    # Each of the ways in which ASE fails on a damaged file means the same here.
    with suppress(Exception):
        if path.stat().st_size >= mark.size and _ending(path, mark.size, mark.header) == mark.ending:
            return mark
    raise InputError(
        f"{path} has changed since the checkpoint. Put it back, or move it away to go on in a new file."
    )


def _mark_of(path: Path) -> Mark:
    with naming_errors(path), path.open("r+b") as stream:
        # On the disk before the checkpoint that counts on it.
        os.fsync(stream.fileno())
        header = stream.read(_TRAJ_HEADER if path.suffix == ".traj" else 0).hex()
        size = stream.seek(0, os.SEEK_END)
    if size == 0 or (header and not _frame_count(header)):
        return Mark()
    return Mark(size, header, _ending(path, size, header))


def _frame_count(header: str) -> int:
    return int.from_bytes(bytes.fromhex(header)[_TRAJ_COUNT], "little")


def _ending(path: Path, size: int, header: str) -> str:
    if header:
        with Trajectory(path) as frames:
            return hashlib.sha256(frames[_frame_count(header) - 1].positions.tobytes()).hexdigest()
    with path.open("rb") as stream:
        stream.seek(max(0, size - _TAIL))
        return hashlib.sha256(stream.read(min(size, _TAIL))).hexdigest()


def _cut_back(path: Path, mark: Mark) -> None:
    path.touch()
    with naming_errors(path), path.open("r+b") as stream:
        # The header first, so that the file is whole at every moment.
        stream.write(bytes.fromhex(mark.header))
        stream.flush()
        stream.truncate(mark.size)


class _FrameFile:
    """It is made at its first frame, unless it exists."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stream: Any = None

    def add(self, frame: Atoms) -> None:
        binary = self._path.suffix == ".traj"
        with naming_errors(self._path):
            if self._stream is None:
                self._stream = Trajectory(self._path, "a") if binary else self._path.open("ab")
            if binary:
                self._stream.write(frame)
            else:
                self._stream.write(xyz_bytes(frame))
                self._stream.flush()

    def close(self) -> None:
        if self._stream is not None:
            with naming_errors(self._path):
                self._stream.close()


class Records:
    """The open log, trajectory and, if they have a mark, uncertain frames. Each goes on from its mark."""

    def __init__(self, files: RunFiles, marks: dict[str, Mark], columns: Iterable[str]) -> None:
        self.files = files
        _cut_back(files.log, marks["log"])
        _cut_back(files.trajectory, marks["trajectory"])
        self._has_uncertain = "uncertain" in marks
        if self._has_uncertain and marks["uncertain"].size:
            _cut_back(files.uncertain, marks["uncertain"])
        elif self._has_uncertain:
            # It may never get a frame, and ASE cannot read an empty file.
            files.uncertain.unlink(missing_ok=True)
        self._log = files.log.open("a", encoding="ascii", newline="")
        self._frames, self._uncertain = _FrameFile(files.trajectory), _FrameFile(files.uncertain)
        # A log keeps the columns that it began with, also if the model has since been calibrated anew.
        with naming_errors(files.log), files.log.open(encoding="ascii") as stream:
            header = stream.readline().strip()
        self._columns = header.split(",") if header else list(columns)
        self._rows = [",".join(self._columns) + "\n"] * (not header)

    def add_row(self, row: Mapping[str, float]) -> None:
        """It is written at the next `flush`."""
        self._rows.append(",".join([f"{row.get(name, math.nan):.14g}" for name in self._columns]) + "\n")

    def add_frame(self, frame: Atoms) -> None:
        self._frames.add(frame)

    def add_uncertain(self, frames: Iterable[Atoms]) -> None:
        for frame in map(Atoms.copy, frames):
            if self.files.uncertain.suffix == ".traj":
                # It has no place for other arrays than ASE's own.
                frame.info |= {name: frame.arrays[name] for name in _ESTIMATES if frame.has(name)}
            self._uncertain.add(frame)

    def flush(self) -> None:
        rows, self._rows = self._rows, []
        with naming_errors(self.files.log):
            self._log.write("".join(rows))
            self._log.flush()

    def marks(self) -> dict[str, Mark]:
        self.flush()
        marks = {"log": _mark_of(self.files.log), "trajectory": _mark_of(self.files.trajectory)}
        if self._has_uncertain:
            marks["uncertain"] = _mark_of(self.files.uncertain) if self.files.uncertain.exists() else Mark()
        return marks

    def close(self) -> None:
        self._frames.close()
        self._uncertain.close()
        with naming_errors(self.files.log), self._log:
            self.flush()


def write_frames(path: Path, frames: Sequence[Atoms], *, keep_earlier: bool = False) -> None:
    """A whole file, atomically."""
    content = io.BytesIO()
    if path.suffix == ".traj":
        writer = Trajectory(content, "w")
        for frame in frames:
            writer.write(frame)
    else:
        content.writelines(map(xyz_bytes, frames))
    write_atomically(path, content.getvalue(), keep_earlier=keep_earlier)
