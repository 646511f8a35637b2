"""VASP's OUTCAR and vasprun.xml. The steps of its own force field, in an on-the-fly run, are skipped."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

import numpy as np
from ase.constraints import FixAtoms, FixScaled
from ase.io.vasp_parsers.vasp_outcar_parsers import convert_vasp_outcar_stress, read_constraints_from_file
from ase.units import GPa

from mlpot.data.formats.common import atomic_number, real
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

_ONLY_FORCE_FIELD = "every step is from VASP's machine-learned force field, and none from DFT"
_BEYOND_DFT = "energies beyond DFT, such as RPA's, are not supported"
_KILOBAR = 0.1 * GPa
_ROW = r"-?[\d.*]|NaN"
_OUTCAR = marks(
    iteration=r"-+ ?Iteration",
    change=r"total energy-change \(2\. order\)",
    potential="POTCAR:",
    counts="ions per type",
    limit=r"NELM ?= ?\d+;",
    tolerance=r"EDIFF ?= ?\d*\.\d",
    density=r"ICHARG ?= ?\d",
    unconverged=r"\W*aborting loop EDIFF was not reached|hard stop encountered",
    stress="in kB",
    cell="direct lattice vectors",
    force_field=r"POSITION TOTAL-FORCE.*\(ML\)",
    forces="POSITION TOTAL-FORCE",
    results="FREE ENERGIE OF THE ION-ELECTRON",
    beyond=r"HF\+(RPA|E_corr)|POSITION TOTAL RPA",
)


def _is_converged(iterations: int, limit: int, change: float, tolerance: float) -> bool:
    """VASP 5 says that EDIFF is reached also when it gives up. EDIFF = 0 asks for a fixed count."""
    return iterations < limit or abs(change) <= (tolerance or 1e-6)


def read_outcar(log: Log) -> Iterator[Step]:
    names: list[str] = []
    numbers: list[int] = []
    constraints = _constraints_beside(log.path)
    step, cell, stress = None, None, None
    iteration, limit, change, tolerance, is_fixed, has_force_field = 0, 60, np.nan, 1e-4, False, False
    for mark, text in log.find(_OUTCAR):
        if mark in ("iteration", "forces", "results") and (step is None or step.energy is not None):
            yield (step := Step(log.line, numbers, fault=NOT_SELF_CONSISTENT if is_fixed else None))
            iteration, change = 0, np.nan
        match mark:
            case "potential":
                names.append(re.sub(r"POTCAR: (?:(?:PAW|US|NC)\S* )?([A-Za-z]*).*", r"\1", text))
            case "counts":
                counts = [int(word) for word in text.partition("=")[2].split()]
                if len(names) < len(counts):
                    raise InputError("the POTCAR lines do not name every element. Read vasprun.xml instead.")
                numbers = np.repeat([atomic_number(name) for name in names[: len(counts)]], counts).tolist()
            case "limit":
                limit = int(re.findall(r"\d+", text)[0])
            case "tolerance":
                (tolerance,) = decimals(text)
            case "density":
                is_fixed = int(re.findall(r"\d+", text)[0]) >= 10
            case "iteration":
                iteration += 1
            case "change":
                change = np.abs(decimals(text.partition(":")[2], 2)).max()
            case "stress":
                stress = convert_vasp_outcar_stress(decimals(text, 6))
            case "cell":
                cell = columns(log.table(_ROW)[:3])
            case "force_field":
                stress, has_force_field = None, True
            case "unconverged" if step is not None and step.energy is None:
                step.fault = step.fault or UNCONVERGED
            case "beyond" if step is not None:
                step.fault = _BEYOND_DFT
            case "forces" if step is not None:
                table = columns(log.table(_ROW, heading=1), 6)
                step.positions, step.forces, step.cell = table[:, :3], table[:, 3:], cell
                step.constraints = constraints if _fit(constraints, len(table)) else []
            case "results" if step is not None:
                rows = log.table(r"free energy TOTEN", heading=1)
                step.energy, step.stress, stress = decimals("".join(rows))[0], stress, None
                if not _is_converged(iteration, limit, change, tolerance):
                    step.fault = step.fault or UNCONVERGED
                if step.positions is None:
                    step.fault = step.fault or "the OUTCAR has no positions for it, as vasprun.xml does"
    if step is None and has_force_field:
        yield Step(log.line, fault=_ONLY_FORCE_FIELD)


def _constraints_beside(path: Path) -> list:
    """An OUTCAR does not list them, but the CONTCAR or POSCAR does."""
    try:
        return list(read_constraints_from_file(path.absolute().parent) or [])
    except (ValueError, IndexError, RuntimeError, SyntaxError):  # it is not the file that was asked for
        return []


def _fit(constraints: list, size: int) -> bool:
    return all(constraint.index.max(initial=0) < size for constraint in constraints)


def read_xml(log: Log) -> Iterator[Step]:
    numbers: list[int] = []
    constraints: list = []
    parameters, step, has_force_field = Element("parameters"), None, False
    for event, element, depth in _elements(log):
        if depth != 1:
            continue
        if event == "start":
            if element.tag == "calculation":
                yield (step := Step(log.line, numbers, constraints=constraints))
            continue
        if element.tag == "parameters":
            parameters = element
            continue
        if element.tag == "atominfo":
            rows = element.findall("array[@name='atoms']/set/rc")
            # The column has room for two letters, but VASP writes X for xenon and r for zirconium.
            names = [(row.findtext("c") or "").strip() for row in rows]
            numbers = [atomic_number({"X": "Xe", "r": "Zr"}.get(name, name)) for name in names]
        elif element.get("name") == "initialpos":
            constraints = _selective(element)
        elif element.tag == "calculation" and step is not None:
            _fill(step, element, parameters)
        # The force field's steps stand outside any calculation.
        has_force_field |= element.get("name") == "forces"
        element.clear()
    if step is None and has_force_field:
        yield Step(log.line, fault=_ONLY_FORCE_FIELD)


def _elements(log: Log) -> Iterator[tuple[str, Element, int]]:
    """The start and end of each, with the number of elements around it."""
    parser: XMLPullParser = XMLPullParser(("start", "end"))
    depth = 0
    for text in log:
        # Most of the file is rows of eigenvalues and densities of states. A title may hold any character.
        if re.fullmatch(r'<r>[^<]*</r>|<i [^>]*name="SYSTEM">.*</i>', text) or not (depth or text[0] == "<"):
            continue
        try:
            parser.feed(text + "\n")
            for event, element in parser.read_events():  # type: ignore[misc]
                depth -= event == "end"
                yield event, element, depth  # type: ignore[misc]
                depth += event == "start"
        except ParseError as error:
            raise InputError(f"the XML is not well formed ({str(error).partition(':')[0]})") from error


def _number(word: str | None) -> float:
    try:
        return real(word or "")
    except ValueError:
        return np.nan


def _vectors(parent: Element, path: str) -> np.ndarray | None:
    rows = [(row.text or "").split() for row in parent.findall(f"{path}/v")]
    table = [list(map(_number, row)) if len(row) == 3 else [np.nan] * 3 for row in rows]
    return np.array(table) if table else None


def _selective(structure: Element) -> list:
    rows = structure.findall("varray[@name='selective']/v")
    fixed = np.array([[word == "F" for word in (row.text or "").split()] for row in rows], bool).reshape(
        -1, 3
    )
    partly = [FixScaled(index, row) for index, row in enumerate(fixed) if row.any() and not row.all()]
    return partly + [FixAtoms(mask=fixed.all(axis=1))] * bool(fixed.all(axis=1).any())


def _fill(step: Step, calculation: Element, parameters: Element) -> None:
    def parameter(name: str, default: float) -> float:
        return _number(parameters.findtext(f".//i[@name='{name}']", str(default)))

    step.cell = _vectors(calculation, "structure/crystal/varray[@name='basis']")
    fractions = _vectors(calculation, "structure/varray[@name='positions']")
    if step.cell is None or fractions is None or step.cell.shape != (3, 3):
        return
    step.positions = fractions @ step.cell
    energy = calculation.findtext("energy/i[@name='e_fr_energy']")
    history = [_number(each.text) for each in calculation.findall("scstep/energy/i[@name='e_fr_energy']")]
    if energy is None or not history:
        step.fault = "the step has no self-consistent energy"
        return
    # Unlike the OUTCAR's, this energy includes the work against the external pressure.
    step.energy = _number(energy) - parameter("PSTRESS", 0) * _KILOBAR * abs(np.linalg.det(step.cell))
    step.forces = _vectors(calculation, "varray[@name='forces']")
    stress = _vectors(calculation, "varray[@name='stress']")
    step.stress = None if stress is None else -_KILOBAR * stress
    # A response calculation's iterations may follow. The ground state's first and last list every term.
    whole = [i for i, each in enumerate(calculation.findall("scstep/energy")) if len(each) > 3]
    history = history[: whole[1] + 1] if len(whole) > 1 else history
    change = history[-1] - history[-2] if len(history) > 1 else np.nan
    # Energies are printed to eight decimals.
    tolerance = (parameter("EDIFF", 1e-4) or 1e-6) + 1e-8
    if parameter("ICHARG", 0) >= 10:
        step.fault = NOT_SELF_CONSISTENT
    elif not _is_converged(len(history), int(parameter("NELM", 60)), change, tolerance):
        step.fault = UNCONVERGED


OUTCAR = Program(read_outcar, begin=r"vasp\.\d", finished="General timing and accounting")
XML = Program(read_xml, begin=r"<\?xml", finished=".*</modeling>$")
