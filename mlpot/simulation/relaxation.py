"""Relaxing many structures in lockstep, so that they share their force calls."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.filters import Filter, FrechetCellFilter
from ase.optimize import LBFGS
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress

from mlpot.core.results import Results
from mlpot.errors import InputError, MLPotError
from mlpot.serving.batching import BatchPredictor, Found, as_error, labelled
from mlpot.simulation.bfgs import InverseBFGS, longest_row
from mlpot.simulation.model_hessian import model_hessian

# BFGS keeps a matrix of (3 atoms)², so larger structures get ASE's limited-memory form.
_LARGEST_FOR_BFGS = 300
_MARKS = ("relax_status", "relax_error", "relax_steps", "relax_max_force")


@dataclass(frozen=True)
class Goal:
    """`mlpot.relax` describes each."""

    fmax: float
    steps: int
    cell: bool
    plain_bfgs: bool
    pressure: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.fmax < math.inf or self.steps < 0 or not math.isfinite(self.pressure or 0):
            raise InputError("--fmax must be positive, --steps zero or more, and --pressure a finite number")

    @property
    def moves_cell(self) -> bool:
        return self.cell or self.pressure is not None


class _Found:
    """Stands in for a calculator, so that ASE's constraints, filters and optimizers see a batch's results."""

    forces: np.ndarray
    stress: np.ndarray

    def get_forces(self, atoms: Atoms) -> np.ndarray:
        return self.forces.copy()

    def get_stress(self, atoms: Atoms) -> np.ndarray:
        return self.stress.copy()


class Relaxation:
    """One structure on its way down. `finish` may be called at any point, even after a Ctrl-C."""

    def __init__(self, start: Atoms, goal: Goal) -> None:
        self._start, self._goal = start, goal
        self.atoms = start.copy()
        self.atoms.calc = self._found = _Found()
        self._moves_cell = goal.moves_cell and bool(start.pbc.any())
        self._target: Atoms | Filter = self.atoms
        self._optimizer: Any = None
        self.status, self.error = "interrupted", ""
        # The last geometry whose forces are known: steps, largest force, positions, cell and prediction.
        self._reached: tuple[int, float, np.ndarray, np.ndarray, Results[np.ndarray]] | None = None

    @property
    def largest_force(self) -> float:
        """In eV/Å, within the constraints, and with the cell's forces as ASE's filter scales them."""
        return math.nan if self._reached is None else self._reached[1]

    def advance(self, found: Found) -> bool:
        """Take a step, given what was found for `atoms`. False once there is no step left to take."""
        try:
            if isinstance(found, MLPotError):
                raise found
            return self._advance(found)
        except Exception as error:
            # Each of ASE's constraints fails in its own way.
            self.status, self.error = "failed", str(as_error(error))
            return False

    def _advance(self, found: Results[np.ndarray]) -> bool:
        self._found.forces = found.forces
        if self._moves_cell:
            self._found.stress = self._excess_stress(found.stress(self.atoms.cell.volume))
        if self._reached is None:
            self._prepare()
        steps = 0 if self._reached is None else self._reached[0] + 1
        forces = self._target.get_forces()
        largest = longest_row(forces)
        self._reached = steps, largest, self.atoms.positions.copy(), self.atoms.cell.array.copy(), found
        if largest < self._goal.fmax or steps >= self._goal.steps:
            self.status = "converged" if largest < self._goal.fmax else "unconverged"
            return False
        if isinstance(self._optimizer, InverseBFGS):
            self._optimizer.step(forces, found.energy)
        else:
            self._optimizer.step()
        return True

    def _prepare(self) -> None:
        if self._goal.pressure and not self.atoms.pbc.all():
            raise InputError("a pressure needs a cell that is periodic in all three directions")
        if self._moves_cell:
            self._target = FrechetCellFilter(self.atoms)
        if len(self.atoms) > _LARGEST_FOR_BFGS:
            self._optimizer = LBFGS(self._target, logfile=None)
        elif not (self._goal.plain_bfgs or self.atoms.pbc.any() or self.atoms.constraints):
            self._optimizer = InverseBFGS(self._target, model_hessian(self.atoms))
        else:
            self._optimizer = InverseBFGS(self._target)

    def _excess_stress(self, stress: np.ndarray | None) -> np.ndarray:
        """What drives the cell: the stress beyond the pressure, in the periodic directions alone."""
        if stress is None:
            flat = self.atoms.cell.rank < 3
            cause = "a cell of three vectors" if flat else "a potential that has stress"
            raise InputError(f"relaxing the cell needs {cause}")
        if self.atoms.pbc.all():
            return stress + np.repeat([(self._goal.pressure or 0) * units.GPa, 0], 3)
        periodic = self.atoms.cell.array[self.atoms.pbc]
        projection = np.linalg.pinv(periodic) @ periodic
        return full_3x3_to_voigt_6_stress(projection @ voigt_6_to_full_3x3_stress(stress) @ projection)

    def finish(self) -> Atoms:
        """With its labels and marks. One that failed, or never began, is as it was given, with no labels."""
        reached = None if self.error else self._reached
        atoms = self.atoms if reached else self._start.copy()
        atoms.info = {key: value for key, value in atoms.info.items() if key not in _MARKS}
        atoms.info["relax_status"] = self.status
        if self.error:
            atoms.info["relax_error"] = self.error
        if reached is None:
            return atoms
        steps, largest, atoms.positions, atoms.cell, found = reached
        atoms.info |= {"relax_steps": steps, "relax_max_force": largest}
        return labelled(atoms, found)


def relax_together(
    moving: Sequence[Relaxation],
    predictor: BatchPredictor,
    after_step: Callable[[Sequence[Relaxation]], None],
) -> None:
    """Until none is left moving. `after_step` is given those that still are."""
    while moving:
        found = predictor([each.atoms for each in moving])
        with warnings.catch_warnings():
            # SciPy says so of errors of 1e-12, in ASE's cell filter.
            warnings.filterwarnings("ignore", "logm result may be inaccurate")
            moving = [each for each, results in zip(moving, found, strict=True) if each.advance(results)]
        after_step(moving)
