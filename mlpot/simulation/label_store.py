"""Each result of an ASE calculator, on disk from the moment that it comes, so that none is paid for twice."""

import hashlib
import json
import os
import sys
import sysconfig
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlpot.core.geometry import Structure
from mlpot.files import append_line, files_named_in, loaded_files
from mlpot.launchers import mpi_rank
from mlpot.tracer.context import CALCULATORS_FOLDER
from mlpot.wrapping.own_results import Calculate
from mlpot.wrapping.results import Outcome

# A result that took less is not worth waiting for the disk. It survives a kill anyway, if not a power cut.
_SYNC_SECONDS = 1.0
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_FIXED = os.path.join(sysconfig.get_path("stdlib"), ""), os.path.join(Path(__file__).parents[1], "")


class LabelStore:
    """A file that only grows, with one line of JSON for each result.

    A line has a hash of the calculator's settings and the structure, and one of each file that the result may
    depend on: the user's Python modules, and what the settings name. It is taken only while all of them hold.

    Attributes:
        taken: How many results have come from earlier runs.
    """

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.taken = 0
        self._folder = os.path.dirname(os.path.abspath(path))
        self._digests: dict[str, str | None] = {}
        self._modules: tuple[int, list[str]] = 0, []
        self._offsets: dict[str, int] = {}
        self._earlier_size = 0

    def keeping(self, calculate: Calculate, settings: dict[str, Any]) -> Calculate:
        """`calculate`, called only for what is not in the file."""
        # Paths in the settings start from the working folder.
        identity = json.dumps([settings, os.path.relpath(os.curdir, self._folder)], sort_keys=True)
        identity = identity.replace(f'"{self._folder}{os.sep}', '"')
        named = [self._relative(str(path)) for path in files_named_in(settings)]
        # Now, since a file may be edited while the code from it runs on.
        for name in (*named, *self._user_modules()):
            self._digest(name)
        # Only the first rank has the file, and a call that it alone skipped would leave the others waiting.
        if mpi_rank() is None:
            self._read_index()

        def kept(structure: Structure, with_stress: bool) -> Outcome:
            key = _key(identity, structure, with_stress)
            if key in self._offsets:
                return self._read(self._offsets[key])
            start, before = time.monotonic(), list(map(self._stamp, named))
            outcome = calculate(structure, with_stress)
            # What the calculator itself writes to, such as its log, is no input.
            read = [name for name, stamp in zip(named, before, strict=True) if self._stamp(name) == stamp]
            files = {name: self._digest(name) for name in (*read, *self._user_modules())}
            self._append(key, files, outcome, sync=time.monotonic() - start > _SYNC_SECONDS)
            return outcome

        return kept

    def _read_index(self) -> None:
        with suppress(FileNotFoundError), self.path.open("rb") as stream:
            offset = 0
            for line in stream:
                # A kill or a full disk leaves half a line.
                with suppress(ValueError, LookupError, TypeError):
                    entry = json.loads(line)
                    if all(self._digest(name) == digest for name, digest in entry["files"].items()):
                        self._offsets[entry["key"]] = offset
                offset += len(line)
            self._earlier_size = offset

    def _read(self, offset: int) -> Outcome:
        with self.path.open("rb") as stream:
            stream.seek(offset)
            entry = json.loads(stream.readline())
        self.taken += offset < self._earlier_size
        stress = None if entry["stress"] is None else np.array(entry["stress"])
        return Outcome(np.array(entry["energy"]), -np.array(entry["forces"]), stress)

    def _append(self, key: str, files: dict[str, str | None], outcome: Outcome, *, sync: bool) -> None:
        assert outcome.gradient is not None
        labels = {"energy": outcome.energies.sum(), "forces": -outcome.gradient, "stress": outcome.stress}
        line = json.dumps({"key": key, "files": files, **labels}, default=np.ndarray.tolist)
        self._offsets[key] = append_line(self.path, line, sync=sync)

    def _user_modules(self) -> list[str]:
        """Those loaded so far that are neither Python's, nor mlpot's, nor installed."""
        if self._modules[0] != len(sys.modules):
            sources = (file for file in loaded_files() if file.endswith(".py"))
            files = (f for f in sources if not f.startswith(_FIXED) or f.startswith(CALCULATORS_FOLDER))
            own = {self._relative(file) for file in files if _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep))}
            self._modules = len(sys.modules), sorted(own)
        return self._modules[1]

    def _relative(self, path: str) -> str:
        """So that the folder can be moved with all that is in it."""
        return os.path.abspath(path).removeprefix(self._folder + os.sep)

    def _digest(self, name: str) -> str | None:
        if name not in self._digests:
            self._digests[name] = None
            with suppress(OSError), Path(self._folder, name).open("rb") as stream:
                self._digests[name] = hashlib.file_digest(stream, "sha256").hexdigest()[:16]
        return self._digests[name]

    def _stamp(self, name: str) -> tuple[int, int] | None:
        with suppress(OSError):
            status = Path(self._folder, name).stat()
            return status.st_mtime_ns, status.st_size
        return None


def _key(identity: str, structure: Structure, with_stress: bool) -> str:
    # Which file a frame is in changes no label.
    info = {name: value for name, value in structure.info.items() if name != "source_file"}
    arrays = structure.numbers, structure.positions, structure.cell, structure.pbc, structure.charges
    geometry = [None if array is None else array.tobytes() for array in arrays]
    whole = identity, with_stress, geometry, replace(structure, info=info).details()
    return hashlib.sha256(repr(whole).encode()).hexdigest()
