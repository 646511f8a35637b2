"""Gaussian's logs. It computes in a "standard" orientation, but prints forces in the axes of the input."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from ase.units import Bohr, Hartree

from mlpot.data.formats.programs.log import UNCONVERGED, Log, Program, Step, columns, decimals, marks

_OTHER_AXES = "the positions are not in the axes of the forces (run Gaussian with Geom=PrintInputOrient)"
_OTHER_METHOD = "the energy of its method is not supported"
_TRANSLATION, _DUMMY = -2, -1
# Each holds the name of a method, and ends before its energy. A step's later ones supersede its earlier.
_CORRELATED = (
    r"E[2-4][^=]*=[^=]*? E?U?(MP[2-4]\S*?) ?=",
    r"E2\(\S+\) ?=[^=]* E\((\S+)\) ?=",  # double hybrids
    r"E\(2\)=[^=]* E\((MP2)\)=",
    r"DEMP5 =[^=]* (MP5) =",
    r"DE\((?:Corr|CI)\)=[^=]* E\((CORR|Corr|CI)\)=",
    r"((?:CCSD|QCISD|BD)\(T\w*\))=(?= ?-\d\.\d+[DE])",
    r"(ONIOM): extrapolated energy =",
    r"(Counterpoise):? corrected energy =",
    r"(Recovered) energy=",
    r"(Energy)=(?=.* NIter=)",  # semiempirical methods of older versions
)
_ENERGY = re.compile("|".join(_CORRELATED))
_MARKS = marks(
    echo="Symbolic Z-matrix:",
    state=r"Charge ?= ?-?\d+ Multiplicity ?= ?\d+",
    given="(Input|Z-Matrix) orientation:",
    standard="Standard orientation:",
    scf="SCF Done:",
    unconverged=r">+ Convergence criterion not met",
    failed="Convergence failure",
    correlated=_ENERGY.pattern,
    excited=r"Total Energy, E\(\S+\) =",
    unsupported=r"ITN= ?\d+ MaxIt|Original coordinates restored",
    rotated="Forces in standard orientation",
    forces=r"Center Atomic Forces \(Hartrees/Bohr",
)


class _Geometry(NamedTuple):
    numbers: list[int]
    positions: np.ndarray  # (atoms, 3)
    cell: np.ndarray  # (3, 3), zero where it is not periodic


def read(log: Log) -> Iterator[Step]:
    step, given, standard, echo, excited = None, None, None, None, None
    state: dict[str, int] = {}
    has_missed = has_scf = False
    for mark, text in log.find(_MARKS):
        is_used = step is not None and (step.energy is not None or step.fault)
        is_geometry = mark in ("given", "standard")
        # The displaced geometries of numerical derivatives are not printed.
        if (is_geometry and (is_used or not step)) or (mark == "scf" and step and step.forces is not None):
            yield (step := Step(log.line, pbc=False, info=dict(state)))
            given = standard = excited = None
        match mark:
            case "echo":
                state = _state("".join(log.table("Charge ?=")[:1]))
                rows = log.table(r"\S+( -?\d)?( -?\d+\.\d*){3}$")
                echo = np.array([row.split()[-3:] for row in rows], float)
            case "state":
                state = state or _state(text)
            case _ if step is None:
                continue
            case "given":
                _place(step, given := _geometry(log))
            case "standard":
                given = None if standard is not None else given
                standard = _geometry(log)
                if given is None and echo is not None and _is_rotation(echo, standard):
                    # Above 50 atoms, the input's axes are seen only in its echo.
                    given = standard._replace(positions=echo)
                _place(step, given or standard)
                echo = None
            case "unconverged":
                has_missed = True
            case "failed":
                step.fault = UNCONVERGED
            case "scf":
                # Under SCF=XQC, a second try follows one that has failed.
                step.fault, has_missed = UNCONVERGED if has_missed else None, False
                step.energy, has_scf = decimals(text.partition("=")[2])[0] * Hartree, True
                step.info["method"] = re.sub(r"SCF Done: E\((?:RO|R|U)?(.*?)\).*", r"\1", text)
            case "correlated" if found := _ENERGY.match(text):
                step.energy = decimals(text[found.end() :])[0] * Hartree
                step.info["method"] = "".join(filter(None, found.groups())).upper()
            case "excited":
                excited = decimals(text.partition("=")[2])[0] * Hartree
            case "unsupported":
                step.fault = _OTHER_METHOD
            case "rotated":
                forces = _forces(log, heading=4)
                if given is None:
                    step.forces = forces
            case "forces":
                forces = _forces(log, heading=2)
                if given is not None or standard is None:
                    step.forces = forces
                elif step.forces is None:
                    step.fault = step.fault or _OTHER_AXES
                # Without forces, the excited states are only a property of the ground state.
                if excited is not None:
                    step.energy, step.info["method"] = excited, "an excited state"
                if step.energy is None and not has_scf:  # or else it is a summary
                    step.fault = _OTHER_METHOD


def _state(text: str) -> dict[str, int]:
    return dict(zip(("charge", "multiplicity"), map(int, re.findall(r"-?\d+", text)), strict=False))


def _geometry(log: Log) -> _Geometry:
    rows = log.table(r"\d+ -?\d+ ", heading=4)
    kinds, vectors = np.array([int(row.split()[1]) for row in rows], int), columns(rows)
    cell = np.zeros((3, 3))
    cell[: (kinds == _TRANSLATION).sum()] = vectors[kinds == _TRANSLATION]
    return _Geometry(kinds[kinds > _DUMMY].tolist(), vectors[kinds > _DUMMY], cell)


def _place(step: Step, geometry: _Geometry) -> None:
    step.numbers, step.positions, step.cell = geometry
    step.pbc = geometry.cell.any(axis=1)


def _is_rotation(positions: np.ndarray, geometry: _Geometry) -> bool:
    if positions.shape != geometry.positions.shape or not len(positions) or geometry.cell.any():
        return False
    first, second = (each - each.mean(axis=0) for each in (positions, geometry.positions))
    return np.allclose(first @ first.T, second @ second.T, rtol=1e-4, atol=1e-3)


def _forces(log: Log, heading: int) -> np.ndarray:
    # The rows of lattice vectors have no number of their own, and so end the table.
    rows = log.table(r"\d+ -?\d+[ -]", heading)
    return columns([row for row in rows if not row.split()[1].startswith("-")]) * Hartree / Bohr


OUTPUT = Program(
    read,
    begin="Entering Gaussian System|Entering Link 1 =|Link1: Proceeding",
    finished="Normal termination",
    failed="Error termination",
)
