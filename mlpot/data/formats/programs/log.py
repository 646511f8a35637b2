"""What the readers of programs' outputs share: a step, and a way through the lines of one job."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlpot.data.formats.common import real

UNCONVERGED = "the electrons did not converge"
NOT_SELF_CONSISTENT = "the calculation is not self-consistent"
NO_POSITIONS = "the output does not give the positions"
ZEROED_FORCES = "the forces on fixed atoms were set to zero"

# Fortran's columns may touch, and a number that is too wide for its own becomes stars.
_DECIMAL = re.compile(
    r"(?:-|(?<![\d.]))\d*\.\d+(?:[EeDd][-+]?\d+|[-+]\d{3}(?![\d.]))?|\*{3,}|NaN|-?Infinity",
)


@dataclass
class Step:
    """One geometry and its results, in eV and Å. A reader yields it at once, and fills it as it reads on."""

    line: int
    numbers: list[int] | None = None
    positions: np.ndarray | None = None  # (atoms, 3)
    cell: np.ndarray | None = None  # (3, 3)
    pbc: Any = True
    energy: float | None = None  # the one whose derivatives the forces are
    forces: np.ndarray | None = None  # (atoms, 3)
    stress: np.ndarray | None = None  # (3, 3) or (6,), in ASE's sign and order
    info: dict[str, Any] = field(default_factory=dict)
    constraints: list = field(default_factory=list)
    fault: str | None = None  # why its results are no labels


class Program(NamedTuple):
    """The reader of one job, and patterns for the start of its first line and of its last."""

    read_job: Callable[["Log"], Iterator[Step]]
    begin: str
    finished: str
    failed: str = "(?!)"


class JobEnded(Exception):
    """In the middle of a table."""


class Log:
    """The lines of a file, a job at a time. Blank lines are skipped, and runs of spaces made single."""

    def __init__(self, path: Path, stream: Iterable[str], program: Program) -> None:
        self.path, self.line = path, 0
        self.begun = self.finished = self.failed = self.exhausted = False
        self._stream = enumerate(stream, 1)
        self._bounds = marks(finished=program.finished, failed=program.failed, begin=program.begin)
        self._held: str | None = None
        self._is_fresh, self._unended = True, ""

    def next_job(self) -> None:
        self.begun = self.finished = self.failed = False
        self._is_fresh = True

    def __iter__(self) -> Iterator[str]:
        while not (self.finished or self.failed) and (text := self._take()) is not None:
            if bound := self._bounds.match(text):
                if bound.lastgroup == "begin" and not self._is_fresh:
                    self._held = text
                    return
                self.begun |= bound.lastgroup == "begin"
                self.finished, self.failed = bound.lastgroup == "finished", bound.lastgroup == "failed"
            self._is_fresh = False
            yield text

    def find(self, wanted: re.Pattern[str]) -> Iterator[tuple[str | None, str]]:
        """Each of the job's lines that begins with one of the `marks`, after that mark's name."""
        return ((found.lastgroup, text) for text in self if (found := wanted.match(text)))

    def table(self, row: str, heading: int = 0) -> list[str]:
        """The next lines that begin like `row`, after at most `heading` others."""
        pattern, rows = re.compile(row), []
        for text in self:
            if pattern.match(text):
                rows.append(text)
            elif rows or (heading := heading - 1) < 0:
                self._held = None if self.finished or self.failed else text
                return rows
        if rows and self._unended and not pattern.match(self._unended):
            return rows
        raise JobEnded

    def _take(self) -> str | None:
        if self._held is not None:
            text, self._held = self._held, None
            return text
        for number, raw in self._stream:
            self.line, text = number, " ".join(raw.split())
            # A last line with no end may stop in the middle of a number.
            if text and (raw.endswith("\n") or self._bounds.match(text)):
                return text
            self._unended = text
        self.exhausted = True
        return None


def marks(**patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in patterns.items()))


def decimals(text: str, count: int = 1) -> list[float]:
    """The first `count` numbers that have a point. Those that are missing or illegible are NaN."""
    found = [np.nan if "*" in word else real(word) for word in _DECIMAL.findall(text)[:count]]
    return found + [np.nan] * (count - len(found))


def columns(rows: list[str], count: int = 3) -> np.ndarray:
    """(rows, count) of `decimals`."""
    return np.array([decimals(row, count) for row in rows]).reshape(-1, count)
