"""The outputs of electronic-structure programs, as steps whose results belong to their positions.

ASE's parsers of these pair results with the wrong positions or method, stop after one job, and fail on
parts that hold no label. dpdata's and cclib's do not say which geometry, energy and gradient go together.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from ase import Atoms

from mlpot.data.formats.common import ASE_UNITS, LeaveOut, Records, errors_at, open_text
from mlpot.data.formats.programs.log import NO_POSITIONS, ZEROED_FORCES, JobEnded, Log, Program, Step
from mlpot.data.labels import are_zeroed
from mlpot.errors import InputError

_ILLEGIBLE = "numbers are missing, NaN or too wide for their columns"


def read(path: Path, name: str, program: Program, leave_out: LeaveOut | None) -> Records:
    """Without `leave_out`, only structures are wanted, so steps with faulty results are kept."""
    lost: dict[str, int] = {}
    methods: dict[str, None] = {}
    step = None
    for step in _steps(path, program):
        atoms, method = _structure(step), step.info.pop("method", None)
        fault = step.fault or _fault(step, atoms)
        if fault and leave_out is not None:
            leave_out(fault, step.line)
        elif atoms is None:
            lost.setdefault(str(fault), step.line)
        else:
            atoms.info |= step.info | ASE_UNITS
            if not fault:
                for key, value in _labels(step).items():
                    (atoms.arrays if key == "forces" else atoms.info)[key] = value
                methods |= {method: None} if method else {}
            yield atoms, step.line
    if step is None:
        raise InputError(
            f"this kind of file or run is unsupported: read as {name}, it has no step with a total energy. "
            "The format option names another format."
        )
    for fault, line in lost.items():
        warnings.warn(f"{path}, line {line}: a step is left out, since {fault}", stacklevel=2)
    if len(methods) > 1 and leave_out is not None:
        warnings.warn(f"{path} mixes the energies of several methods: {', '.join(methods)}", stacklevel=2)


def _steps(path: Path, program: Program) -> Iterator[Step]:
    """Those of every job, each once it is complete."""
    with open_text(path) as stream:
        log = Log(path, stream, program)
        while not log.exhausted:
            log.next_job()
            try:
                yield from _steps_of_job(log, program)
            except ValueError as error:
                with errors_at(f"{path}, line {log.line}"):
                    raise InputError(str(error)) from error


def _steps_of_job(log: Log, program: Program) -> Iterator[Step]:
    last, has_stress = None, False
    with suppress(JobEnded):
        for step in program.read_job(log):
            # What has no energy is other work, such as a response calculation or a summary.
            if last is not None and (last.energy is not None or last.fault):
                has_stress = last.stress is not None
                yield last
            last = step
    if log.finished:
        if last is not None and (last.energy is not None or last.fault):
            yield last
        return
    cause = "the program stopped with an error" if log.failed else "the run is cut off there"
    # Until the forces are there, the energy may be only that of a first stage, such as MP2's SCF.
    if last is not None and (
        last.energy is None or last.forces is None or (has_stress and last.stress is None)
    ):
        last.fault = f"{last.fault}, and {cause}" if last.fault else cause
        yield last
        return
    if last is not None:
        yield last
    if (log.begun or log.failed) and (last is not None or log.failed or log.exhausted):
        yield Step(log.line, fault=cause)


def _structure(step: Step) -> Atoms | None:
    if not step.numbers or step.positions is None or step.positions.shape != (len(step.numbers), 3):
        return None
    cell = np.zeros((3, 3)) if step.cell is None and not np.any(step.pbc) else step.cell
    if cell is None or cell.shape != (3, 3) or not np.isfinite(step.positions.sum() + cell.sum()):
        return None
    return Atoms(step.numbers, step.positions, cell=cell, pbc=step.pbc, constraint=step.constraints)


def _labels(step: Step) -> dict[str, np.ndarray | float]:
    labels = {"free_energy": step.energy, "forces": step.forces, "stress": step.stress}
    return {key: value for key, value in labels.items() if value is not None}


def _fault(step: Step, atoms: Atoms | None) -> str | None:
    if atoms is None:
        return NO_POSITIONS if step.positions is None else _ILLEGIBLE
    if not all(np.isfinite(value).all() for value in _labels(step).values()):
        return _ILLEGIBLE
    if step.stress is not None and step.stress.shape not in ((6,), (3, 3)):
        return _ILLEGIBLE
    if step.forces is not None and step.forces.shape != (len(atoms), 3):
        return _ILLEGIBLE
    return ZEROED_FORCES if step.forces is not None and are_zeroed(step.forces) else None
