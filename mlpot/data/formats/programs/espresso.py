"""The output of Quantum ESPRESSO's pw.x."""

import re
from collections.abc import Iterator

import numpy as np
from ase.data import atomic_numbers
from ase.io.espresso import convert_constraint_flags, label_to_symbol
from ase.units import Bohr, Rydberg

from mlpot.data.formats.programs.log import (
    NOT_SELF_CONSISTENT,
    UNCONVERGED,
    Log,
    Program,
    Step,
    columns,
    decimals,
    marks,
)
from mlpot.errors import InputError

_MARKS = marks(
    accuracy="estimated scf accuracy <",
    scale=r"celldm\(1\)=",
    axes="crystal axes:",
    sites=r"site n\. atom positions \((alat|a_0) units",
    threshold="(scf )?convergence threshold =",
    cell=r"CELL_PARAMETERS \(",
    positions=r"ATOMIC_POSITIONS \(",
    moving="Entering Dynamics|number of bfgs steps",
    scf="Self-consistent Calculation",
    bands="Band Structure Calculation",
    energy="!!? total energy =",
    refining="EXX: now go back",
    unconverged=r"convergence NOT achieved|Calculation \(EXX\) stopped",
    forces="Forces acting on atoms",
    stress=r"total stress \(Ry",
)


def read(log: Log) -> Iterator[Step]:
    numbers: list[int] = []
    constraints: list = []
    step, cell, positions = None, None, None
    scale, threshold, is_new = np.nan, np.inf, True
    for mark, text in log.find(_MARKS):
        # A hybrid functional takes several SCF runs for one step, of which the first is semilocal.
        if mark in ("scf", "bands", "energy") and (step is None or is_new or step.forces is not None):
            yield (step := Step(log.line, numbers, positions, cell, constraints=constraints))
            is_new = False
        match mark:
            case "scale":
                scale = decimals(text)[0] * Bohr
            case "axes":
                cell = scale * columns(log.table(r"a\(\d\)"))
            case "sites":
                rows = log.table(r"\d+ \S+ tau\(")
                numbers = [_number(row.split()[1]) for row in rows]
                positions, is_new = scale * columns([row.partition("=")[2] for row in rows]), True
            case "threshold":
                (threshold,) = decimals(text)
            case "cell":
                cell = _length(text, scale) * columns(log.table(r"-?[\d*]"))
            case "positions":
                rows = log.table(r"[A-Za-z]\S{0,5} ?(-?\d*\.\d|\*\*\*|NaN)")
                is_fractional = "crystal" in text and cell is not None
                positions = columns(rows) @ (cell if is_fractional else _length(text, scale) * np.eye(3))
                free = [re.search(r" ([01]) ([01]) ([01])$", row) for row in rows]
                flags = [tuple(map(int, each.groups())) if each else None for each in free]
                constraints, is_new = convert_constraint_flags(flags), True
            case "moving":
                positions = None
            case _ if step is None:
                continue
            case "bands":
                step.fault = NOT_SELF_CONSISTENT
            case "energy":
                # Some settings mark every iteration so, and its accuracy follows.
                step.energy, step.fault = decimals(text)[0] * Rydberg, step.fault if "!!" in text else None
            case "scf" | "refining":
                step.energy = step.fault = None
            # With scf_must_converge off, pw.x claims to have converged. The estimate has eight decimals.
            case "accuracy" if step.energy is not None and decimals(text)[0] > 1.05 * threshold + 1e-8:
                step.fault = UNCONVERGED
            case "unconverged":
                step.fault = UNCONVERGED
            case "forces":
                step.forces = columns(log.table(r"atom ?\d+ type", heading=2)) * Rydberg / Bohr
            case "stress":
                step.stress = -columns(log.table(r"-?[\d*]|NaN")[:3]) * Rydberg / Bohr**3
    if step is not None and step.energy is None and log.finished:  # as when its time ran out
        step.fault = step.fault or UNCONVERGED


def _number(label: str) -> int:
    try:
        return atomic_numbers[label_to_symbol(label)]
    except KeyError:
        raise InputError(f"the species {label!r} does not begin with the symbol of an element") from None


def _length(heading: str, scale: float) -> float:
    """The unit that a card's heading names, in Å."""
    if "alat=" in heading:
        return decimals(heading)[0] * Bohr
    return Bohr if "bohr" in heading else 1.0 if "angstrom" in heading else scale


OUTPUT = Program(read, begin="Program PWSCF", finished="JOB DONE", failed="Error in routine")
