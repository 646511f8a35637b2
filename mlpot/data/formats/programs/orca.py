"""ORCA's output."""

import re
from collections.abc import Iterator

from ase.data import atomic_numbers
from ase.units import Bohr, Hartree

from mlpot.data.formats.programs.log import UNCONVERGED, Log, Program, Step, columns, decimals, marks

_MARKS = marks(
    positions=r"CARTESIAN COORDINATES \(ANGSTROEM\)",
    charge=r"Total Charge Charge \.+ -?\d+$",
    multiplicity=r"Multiplicity Mult \.+ \d+$",
    converged=r"\* SCF CONVERGED AFTER",
    unconverged=r"\* SCF NOT CONVERGED|\W*(The|This) wavefunction IS NOT",
    correction=r"(Dispersion|gCP|gCP\+bas) correction -?\d",
    layers=r"FINAL SINGLE POINT ENERGY \(",
    energy="FINAL SINGLE POINT ENERGY",
    mp2="The final MP2 gradient",
    gradient=r"CARTESIAN GRADIENT( \(NUMERICAL\))?$|The cartesian numerical gradient",
)


def read(log: Log) -> Iterator[Step]:
    step = None
    state: dict[str, int] = {}
    gradients, is_corrected = 0, False
    for mark, text in log.find(_MARKS):
        if mark == "positions" or (mark == "energy" and (step is None or step.energy is not None)):
            yield (step := Step(log.line, pbc=False, info=dict(state)))
            gradients, is_corrected = 0, False
        match mark:
            case _ if step is None:
                continue
            case "positions":
                rows = log.table(r"[A-Za-z]\S{0,5} -?[\d*]", heading=1)
                # A ">" marks an atom with a core potential, and a ":" one with basis functions alone.
                names = [re.sub(r">|\(\d+\)", "", row.split()[0]).capitalize() for row in rows]
                step.numbers, step.positions = [atomic_numbers.get(name, 0) for name in names], columns(rows)
                if not all(step.numbers):
                    step.fault = "ghost atoms, dummy atoms and point charges are not supported"
            case "charge" | "multiplicity":
                state[mark] = step.info[mark] = int(text.split()[-1])
            case "converged" if step.fault == UNCONVERGED:
                step.fault = None
            case "unconverged":
                step.fault = UNCONVERGED
            case "layers":
                step.fault = "multiscale calculations are not supported"
            case "correction":
                is_corrected = True
            case "energy":
                step.energy = decimals(text)[0] * Hartree
                if "not fully converged" in text:
                    step.fault = UNCONVERGED
                # The MP2 module's gradient comes before such corrections, and need not include them.
                if is_corrected and not gradients:
                    step.forces = None
            case "mp2" | "gradient":
                rows = log.table(r"\d+ ?(\S+ )?:", heading=3)
                step.forces = -columns([row.partition(":")[2] for row in rows]) * Hartree / Bohr
                if (gradients := gradients + (mark == "gradient")) > 1:
                    step.fault = step.fault or "there are gradients of several states"


OUTPUT = Program(
    read,
    begin=r"\* O R C A \*",
    finished=r"\*+ORCA TERMINATED NORMALLY",
    failed=r"ORCA finished by error|\W*[Aa]borting the run",
)
