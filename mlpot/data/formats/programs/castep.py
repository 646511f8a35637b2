"""CASTEP's .castep file, to which each run appends."""

import re
from collections.abc import Iterator

import numpy as np
from ase.constraints import FixAtoms, FixCartesian

from mlpot.core.units import unit_size
from mlpot.data.formats.common import atomic_number
from mlpot.data.formats.programs.log import (
    UNCONVERGED,
    ZEROED_FORCES,
    Log,
    Program,
    Step,
    columns,
    decimals,
    marks,
)

_MARKS = marks(
    cell=r"Real Lattice ?\(",
    fractions="x Element Atom Fractional coordinates",
    force_unit="output force unit",
    stress_unit="output pressure unit",
    cutoff="Calculating total energy with cut-off",
    energy=r"Final energy(, E)? =",
    free=r"Final free energy \(E-TS\) =",
    dispersion=r"Dispersion corrected final energy",
    unconverged=r"\W*Warning\W* (max\. SCF cycles performed|electronic minimi[sz]ation did not converge)",
    forces=r"\*+ ((Unconstrained|Constrained|Symmetrised) )*Forces \*",
    stress=r"\*+ (Symmetrised )?Stress Tensor \*",
)
_FIXED = "(cons'd)"


def read(log: Log) -> Iterator[Step]:
    numbers: list[int] = []
    step: Step | None = None
    cell: np.ndarray | None = None
    fractions: np.ndarray | None = None
    force_unit, stress_unit, internal = 1.0, unit_size("GPa", "stress"), np.nan
    is_printed = is_repeat = is_whole = False
    for mark, text in log.find(_MARKS):
        if mark in ("energy", "unconverged", "forces", "stress"):
            positions = None if cell is None or fractions is None or len(cell) != 3 else fractions @ cell
            # To correct for the basis, one geometry is computed at several cutoffs, the real one last.
            is_another = mark == "energy" and step is not None and step.energy is not None and not is_repeat
            if step is None or is_another or (is_printed and not _is_at(step, positions, cell)):
                # The displaced geometries of a phonon calculation are not printed.
                yield (step := Step(log.line, numbers, positions if is_printed else None, cell))
                is_whole = False
            is_printed, is_repeat = False, is_repeat and mark == "unconverged"
        match mark:
            case "cell":
                unit = unit_size(re.findall(r"\((.*?)\)", text)[0], "length")
                cell, is_printed = unit * columns(log.table(r"-?[\d*]")[:3]), True
            case "fractions":
                rows = log.table(r"x \S+ [\d*]+ ", heading=2)
                numbers = [atomic_number(row.split()[1].partition(":")[0]) for row in rows]
                fractions, is_printed = columns([row.split(maxsplit=3)[3] for row in rows]), True
            case "force_unit":
                force_unit = unit_size(text.split()[-1], "forces")
            case "stress_unit":
                stress_unit = unit_size(text.split()[-1], "stress")
            case "cutoff":
                is_repeat = step is not None and step.forces is None and not is_printed
            case _ if step is None:
                continue
            case "energy":
                step.energy = internal = _energy(text)
            case "free":
                step.energy = _energy(text)
            case "dispersion" if step.energy is not None:
                step.energy += _energy(text) - internal
            case "unconverged":
                step.fault = UNCONVERGED
            case "forces":
                rows = log.table(r"\* [A-Za-z]\S* \d+ ", heading=5)
                fixed = np.array([_fixed(row) for row in rows], bool).reshape(-1, 3)
                step.constraints = _constraints(fixed) or step.constraints
                if not is_whole:
                    step.forces = force_unit * columns([row.split(maxsplit=3)[3] for row in rows])
                    is_whole = "Unconstrained" in text
                    if step.fault != UNCONVERGED and step.energy is not None:
                        is_zeroed = fixed.any() and not step.forces[fixed].any() and not is_whole
                        step.fault = ZEROED_FORCES if is_zeroed else None
            case "stress":
                step.stress = stress_unit * columns(log.table(r"\* [xyz] -?[\d*]", heading=5))


def _is_at(step: Step, positions: np.ndarray | None, cell: np.ndarray | None) -> bool:
    return np.array_equal(step.positions, positions) and np.array_equal(step.cell, cell)  # type: ignore[arg-type]


def _energy(text: str) -> float:
    return decimals(text.partition("=")[2])[0] * unit_size(text.split()[-1], "energy")


def _fixed(row: str) -> list[bool]:
    marked = [_FIXED in part for part in re.split(r"-?\d*\.\d+", row)[1:]]
    return (marked + [False] * 3)[:3]


def _constraints(fixed: np.ndarray) -> list:
    rows = [(index, row) for index, row in enumerate(fixed) if row.any()]
    return [FixAtoms([index]) if row.all() else FixCartesian(index, row) for index, row in rows]


OUTPUT = Program(read, begin=r"\|.*CASTEP version", finished="Finalisation time|Total time =")
