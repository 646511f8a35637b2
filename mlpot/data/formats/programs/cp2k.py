"""CP2K's output. It prints only the first geometry, so later ones come from the files beside it."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
from ase.geometry import cellpar_to_cell
from ase.units import Bohr, Hartree

from mlpot.core.units import unit_size
from mlpot.data.formats.common import atomic_number, open_bytes, open_text, rows_of, symbol_in, with_suffixes
from mlpot.data.formats.programs.log import UNCONVERGED, Log, Program, Step, columns, decimals, marks

_MARKS = marks(
    project=r"GLOBAL\| Project name",
    task=r"GLOBAL\| Run type|MD(_PAR)?\| Ensemble [Tt]ype",
    vector=r"CELL\| Vector [abc] \[angstrom",
    angle=r"CELL\| Angle",
    periodic=r"(CELL|POISSON)\| Periodicity",
    state=r"DFT\| (Charge|Multiplicity) -?\d+$",
    positions=r"MODULE QUICKSTEP: ATOMIC COORDINATES IN",
    converged=r"\*+ SCF run converged|outer SCF loop converged",
    unconverged=r"Leaving inner SCF loop|outer SCF loop FAILED|.*SCF run NOT converged",
    scf="SCF WAVEFUNCTION OPTIMIZATION",
    energy=r"ENERGY\| Total FORCE_EVAL",
    forces=r"ATOMIC FORCES in|FORCES\| Atomic forces",
    stress=r"(NUMERICAL )?STRESS TENSOR \[|STRESS\| (Analytical|Numerical) stress tensor",
)
_FIXED_CELL = ("ENERGY", "ENERGY_FORCE", "GEO_OPT", "MD", "NVE", "NVT", "LANGEVIN", "ISOKIN", "REFTRAJ")
_NO_CELL = "the cell is not printed (that takes PRINT_LEVEL MEDIUM, or MOTION/PRINT/CELL)"
_STARTING_ELSEWHERE = ("REFTRAJ", "BAND", "VIBRATIONAL_ANALYSIS")
_COMMENT = re.compile(rb"i\s*=\s*(\d+),(?:\s*time\s*=\s*([\d.]+),)?\s*E\s*=\s*(-?\d+\.\d+)")
_SIDE_FILES = ("-pos-1.xyz", "-frc-1.xyz", "-1.cell")


def files_beside(path: Path) -> list[Path]:
    """Those that may be read with this output."""
    with open_text(path) as stream:
        names = {line.split(maxsplit=3)[-1].strip() for line in stream if "Project name" in line}
    return [file for name in sorted(names) for end in _SIDE_FILES if (file := _beside(path, name + end))]


def _beside(path: Path, name: str) -> Path | None:
    return next((file for file in with_suffixes(path.parent / Path(name).name) if file.is_file()), None)


# The step's number and time, and how often the two have come before: each new run appends to the files.
_Moment = tuple[int, float, int]


def _moment(number: int, time: float, seen: Counter[tuple[int, float]]) -> _Moment:
    seen[number, time] += 1
    return number, time, seen[number, time]


class _Trajectory:
    """The frames of an XYZ file, found by their energy. That holds across restarts and line searches."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._frames: dict[int, tuple[_Moment, int, int]] = {}  # with the start and size of its atoms' lines
        seen: Counter[tuple[int, float]] = Counter()
        lines = filter(bytes.strip, stream)
        while count := re.fullmatch(rb"(?:\xef\xbb\xbf)?\s*(\d+)\s*", next(lines, b"")):
            comment = _COMMENT.search(next(lines, b""))
            start, rows = stream.tell(), list(islice(lines, int(count[1])))
            if comment and len(rows) == int(count[1]) and rows[-1].endswith(b"\n"):
                moment = _moment(int(comment[1]), float(comment[2] or 0), seen)
                self._frames[round(float(comment[3]) * 1e10)] = moment, start, stream.tell() - start

    def take(self, hartrees: float) -> tuple[_Moment, list[str]] | None:
        """The atoms' lines. A geometry that was computed twice is given once."""
        nearest = round(np.nan_to_num(hartrees) * 1e10)
        key = next((key for key in (nearest, nearest - 1, nearest + 1) if key in self._frames), None)
        if key is None:
            return None
        moment, start, size = self._frames.pop(key)
        self._stream.seek(start)
        return moment, list(filter(str.strip, self._stream.read(size).decode(errors="replace").splitlines()))


class _SideFiles:
    def __init__(self, path: Path, project: str, stack: ExitStack) -> None:
        positions, forces, cells = (_beside(path, project + end) for end in _SIDE_FILES)
        self._positions, self._forces = (
            _Trajectory(stack.enter_context(open_bytes(file)) if file else BytesIO())
            for file in (positions, forces)
        )
        seen: Counter[tuple[int, float]] = Counter()
        self._cells = {
            _moment(int(row[0]), float(row[1]), seen): columns([" ".join(row[2:])], 9).reshape(3, 3)
            for _, row in (rows_of(cells) if cells else [])
            if len(row) == 12
        }

    def fill(self, step: Step, hartrees: float) -> None:
        """Give it the positions, cell and forces that go with this energy, as far as they are there."""
        if (found := self._positions.take(hartrees)) is None:
            return
        moment, rows = found
        step.positions, step.cell = columns(rows), self._cells.get(moment)
        step.numbers = step.numbers or [atomic_number(symbol_in(row.split()[0])) for row in rows]
        if (forces := self._forces.take(hartrees)) is not None:
            step.forces = columns(forces[1]) * Hartree / Bohr


def read(log: Log) -> Iterator[Step]:
    with ExitStack() as stack:
        yield from _read(log, stack)


def _read(log: Log, stack: ExitStack) -> Iterator[Step]:
    numbers: list[int] = []
    vectors: list[list[float]] = []
    angles: list[float] = []
    state: dict[str, int] = {}
    step, positions, side, pbc = None, None, None, np.ones(3, bool)
    project, task, is_first, is_cell_new = "PROJECT", "ENERGY", True, False
    for mark, text in log.find(_MARKS):
        if mark in ("scf", "energy") and (step is None or step.energy is not None):
            yield (step := Step(log.line, numbers, pbc=pbc, info=dict(state)))
        match mark:
            case "project":
                project = text.split(maxsplit=3)[-1]
            case "task":
                task = text.split()[-1]
            case "vector":
                vectors, is_cell_new = [*vectors[-2:], decimals(text, 4)], True
            case "angle":
                angles = [*angles[-2:], *decimals(text)]
            case "periodic":
                pbc = pbc & [axis in text.split()[-1] for axis in "XYZ"]
            case "state":
                state[text.split()[1].lower()] = int(text.split()[2])
            case "positions":
                rows = log.table(r"\d+ \d+ \S+ \d+ ", heading=1)
                numbers = [int(row.split()[3]) for row in rows]
                positions = columns(rows) * unit_size(text.split()[-1], "length")
            case _ if step is None:
                continue
            case "converged" | "unconverged" if step.energy is None:
                step.fault = UNCONVERGED if mark == "unconverged" else None
            case "energy":
                step.energy = decimals(text.rpartition(" ")[2])[0] * _unit(text, "energy")
                # A single point has nothing to do with a trajectory that another run has left.
                if not task.startswith("ENERGY"):
                    side = side or _SideFiles(log.path, project, stack)
                    side.fill(step, step.energy / Hartree)
                if step.positions is None and is_first and task not in _STARTING_ELSEWHERE:
                    step.positions = positions
                if step.cell is None and len(vectors) == 3 and (task in _FIXED_CELL or is_cell_new):
                    step.cell = _cell(np.array(vectors), angles)
                    if task == "REFTRAJ" and is_first:
                        message = f"with no {project}-1.cell, all frames of REFTRAJ get the input's cell"
                        warnings.warn(f"{log.path}: {message}", stacklevel=1)
                if "( QS )" not in text:
                    step.fault = "only Quickstep's results are supported"
                elif step.positions is None and task.startswith("ENERGY"):
                    step.fault = step.fault or "the positions are not printed (that takes PRINT_LEVEL MEDIUM)"
                elif step.positions is None:
                    step.fault = step.fault or f"its positions are neither printed nor in {project}-pos-1.xyz"
                elif step.cell is None and pbc.any():
                    step.fault = step.fault or _NO_CELL
                is_first = is_cell_new = False
            case "forces":
                rows = log.table(r"\d+ \d+ [A-Za-z]|FORCES\| \d", heading=1)
                step.forces = columns(rows) * _unit(text, "forces")
            case "stress":
                rows = log.table(r"(STRESS\| )?[XYZxyz] -?[\d*N]", heading=1)
                step.stress = -columns(rows) * _unit(text, "stress")


def _unit(heading: str, quantity: str) -> float:
    if not (names := re.findall(r"[\[(](\S+)[\])]", heading)):
        raise ValueError(f"the heading of the {quantity} is cut off before its unit")
    name = names[-1]
    atomic = {"energy": Hartree, "forces": Hartree / Bohr, "stress": Hartree / Bohr**3}
    return atomic[quantity] if name == "a.u." else unit_size(name, quantity)


def _cell(printed: np.ndarray, angles: list[float]) -> np.ndarray:
    """From (3, 4) vectors and lengths. Vectors have three decimals, but lengths and angles may have six."""
    vectors = printed[:, :3]
    if len(angles) == 3 and np.isfinite(printed).all():
        finer = cellpar_to_cell([*printed[:, 3], *angles])
        if abs(finer - vectors).max() < 6e-4:
            return finer
    return vectors


OUTPUT = Program(
    read, begin=r"[* ]+PROGRAM STARTED AT", finished=r"[* ]+PROGRAM ENDED AT", failed=r"\* \[ABORT"
)
