"""Frames on disk, for data larger than memory. The format is described in docs/large-data.md.

HDF5 is read by system calls and not mapped, so a process does not grow with the file.
"""

import hashlib
import io
import json
import os
import socket
import uuid
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np

import mlpot
from mlpot.data.labelled import Frame, Frames
from mlpot.data.packing import pack, unpack
from mlpot.errors import InputError
from mlpot.files import locked

CACHE_VERSION = 1
_HEADER_BYTES = 512
_BLOCK_BYTES = 2**18


class Findings(NamedTuple):
    """What the survey said of a source."""

    report: str
    warnings: list[str]


class CacheEntry:
    """The file in `folder` for the source and options that `identity` describes, as `files` now stand."""

    def __init__(self, folder: Path, identity: object, files: Sequence[Path]) -> None:
        # The state of the files is not in the name, so that a new entry takes the place of an outdated one.
        self.path = folder.expanduser().absolute() / f"{_digest(identity)[:32]}.h5"
        self._files = files
        self._stamp = self._current_stamp()

    def read(self) -> tuple[Frames, Findings] | None:
        """None if the entry is missing, outdated or damaged."""
        if not self._is_sound():
            return None
        with _open(self.path) as file:
            ends, sizes = file["ends"][:], file["sizes"][:]
            summary = json.loads(file["summary"][:].tobytes())
        frames = Frames(_Records(self.path, ends), np.arange(len(sizes)), sizes, summary["elements"])
        return frames, Findings(summary["report"], summary["warnings"])

    def fill(self, frames: Iterable[Frame], findings: Callable[[], Findings]) -> tuple[Frames, Findings]:
        """Write the entry, unless another process does so first, and read it."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with locked(self.path.with_suffix(".lock")) as is_locked:
                if (found := self.read()) is not None:
                    return found
                # A lock may not reach other machines. It does guard this machine's name, which also reuses
                # what a kill left. With no lock, each writer needs a name of its own.
                writer = _digest(socket.gethostname())[:8] if is_locked else uuid.uuid4().hex
                temporary = self.path.with_suffix(f".{writer}.tmp")
                try:
                    _write(temporary, frames, findings)
                    self._publish(temporary)
                finally:
                    temporary.unlink(missing_ok=True)
                found = self.read()
        except OSError as error:
            raise InputError(
                f"cannot write the data cache {self.path} ({error.strerror or error}): "
                "name another folder with the `cache` option"
            ) from error
        if found is None:
            raise InputError(f"the data cache {self.path} was changed as soon as it was written")
        return found

    def _publish(self, temporary: Path) -> None:
        if self._current_stamp() != self._stamp:
            names = ", ".join(map(str, self._files[:3])) + ", ..." * (len(self._files) > 3)
            raise InputError(f"{names} changed while it was being read")
        with temporary.open("r+b") as stream:
            header = self._header(stream)
            stream.seek(0)
            stream.write(header)
            stream.flush()
            os.fsync(stream.fileno())
        # On a network disk, replacing a sound file would pull it from under the machine that wrote it.
        if not self._is_sound():
            temporary.replace(self.path)

    def _is_sound(self) -> bool:
        """Checked before HDF5 sees the file, because damage to its own tables can crash it."""
        try:
            with self.path.open("rb") as stream:
                header = stream.read(_HEADER_BYTES)
                return self._stamp.encode() in header and header == self._header(stream)
        except OSError:
            return False

    def _header(self, stream: BinaryIO) -> bytes:
        stream.seek(_HEADER_BYTES)
        checksum = 0
        while block := stream.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
        return f"mlpot frames {CACHE_VERSION} {self._stamp} {checksum:08x}\n".encode().ljust(_HEADER_BYTES)

    def _current_stamp(self) -> str:
        try:
            states = [(os.path.abspath(file), file.stat()) for file in self._files]
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
        # Copying tools restore the time of modification, but nothing can restore the time of change.
        facts = [(name, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for name, state in states]
        return _digest([mlpot.__version__, facts])


class _Records(Sequence[Frame]):
    def __init__(self, path: Path, ends: np.ndarray) -> None:
        self._path, self._ends = path, ends
        # Opened now, so that a run keeps its data even if the entry is deleted or replaced.
        self._bytes = _open(path)["records"]

    def __reduce__(self) -> tuple[Any, ...]:
        # For workers and ranks that are spawned, not forked.
        return _Records, (self._path, self._ends)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: Any) -> Any:
        start = self._ends[index - 1] if index else 0
        try:
            return unpack(self._bytes[int(start) : int(self._ends[index])].tobytes())
        except (OSError, ValueError) as error:
            raise InputError(
                f"the data cache {self._path} was damaged while in use (frame {index}: {error}). "
                "The next run will write it anew."
            ) from error


def _open(path: Path) -> h5py.File:
    # With no chunk cache only the bytes asked for are read. HDF5's locks fail on many network disks.
    return h5py.File(path, "r", rdcc_nbytes=0, locking=False)


class _ShieldedFile(io.FileIO):
    """Hides a failed write from HDF5, which could then not close the file, and would crash the process."""

    _failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and self._failure is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
        return size or 0

    def require_written(self) -> None:
        if self._failure is not None:
            raise self._failure


def _write(path: Path, frames: Iterable[Frame], findings: Callable[[], Findings]) -> None:
    ends, sizes, pending = array("q"), array("i"), bytearray()
    elements: set[int] = set()
    left_out: dict[str, str] = {}
    with _ShieldedFile(path, "w+") as stream, h5py.File(stream, "w", userblock_size=_HEADER_BYTES) as file:
        records = file.create_dataset("records", (0,), np.uint8, maxshape=(None,), chunks=(_BLOCK_BYTES,))

        def flush() -> None:
            records.resize((ends[-1],))
            records[ends[-1] - len(pending) :] = np.frombuffer(bytes(pending), np.uint8)
            pending.clear()
            stream.require_written()

        for frame in frames:
            if len(pending) >= _BLOCK_BYTES:
                flush()
            record, keys = pack(frame)
            pending += record
            ends.append(len(record) + (ends[-1] if ends else 0))
            sizes.append(len(frame.structure.numbers))
            elements.update(frame.structure.elements)
            for key in keys:
                left_out.setdefault(key, frame.place)
        flush()
        report, warnings = findings()
        warnings = warnings + [
            f"{place}: {key!r} is not plain data, so the cache leaves it out, and no term can read it"
            for key, place in left_out.items()
        ]
        summary = json.dumps({"elements": sorted(elements), "report": report, "warnings": warnings})
        file["ends"], file["sizes"] = np.asarray(ends), np.asarray(sizes)
        file["summary"] = np.frombuffer(summary.encode(), np.uint8)
    stream.require_written()


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()
