"""Looking at a run: its log rows and frames, and whether it has gone wrong."""

import math
from collections import deque
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.singlepoint import SinglePointCalculator

from mlpot.errors import InputError, MLPotError
from mlpot.serving.estimates import with_estimates
from mlpot.simulation.md.ensembles import conserved_energy
from mlpot.simulation.md.settings import (
    DEFAULT_MAX_GRADE,
    DEFAULT_MAX_MEDIAN_GRADE,
    DEFAULT_MAX_UNCERTAINTY,
    Settings,
)
from mlpot.simulation.md.start import RIGID_BONDS, constraint_names
from mlpot.simulation.md.surroundings import GRAMS_PER_CM3

_RECENT_STEPS, _RECENT_ATOMS = 20, 2_000_000
# A failure is put down to the barostat if the volume has changed by this factor.
_RUNAWAY = 10.0


class TooUncertain(MLPotError):
    """The step is sound, but the potential does not know its forces."""


class _Labels(SinglePointCalculator):
    """For a frame that is written at once. ASE's comparisons of the atoms would take half of that time."""

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        return []


class Monitor:
    """Made at step 0, whose temperature sets the default limit.

    Attributes:
        grades: (atoms,) their own extrapolation grades at the step that was checked last, if there are any.
    """

    def __init__(self, integrator: Any, settings: Settings) -> None:
        self._integrator, self._settings = integrator, settings
        self._atoms = atoms = integrator.atoms
        self._inverse_masses = np.repeat(1 / atoms.get_masses(), 3)
        self._mass, freedom = atoms.get_masses().sum(), atoms.get_number_of_degrees_of_freedom()
        self._kelvins_per_ev = 2 / (freedom * units.kB)
        # The second term is for the wide swings of a few atoms' temperature.
        usual = max(settings.highest_temperature, atoms.get_temperature(), 500.0)
        self._max_temperature = settings.max_temperature or (10 + 50 / freedom) * usual
        self._max_uncertainty = settings.max_uncertainty or DEFAULT_MAX_UNCERTAINTY
        self._has_uncertainty = "uncertainties" in atoms.calc.implemented_properties
        if settings.max_uncertainty not in (None, math.inf) and not self._has_uncertainty:
            raise InputError(
                "--max-uncertainty needs an uncertainty: a network from mlpot fit, or several models"
            )
        self._has_grade = "extrapolation_grades" in atoms.calc.implemented_properties
        if settings.max_grade not in (None, math.inf) and not self._has_grade:
            raise InputError(
                "--max-grade needs an extrapolation grade, which a network gets from mlpot fit or from "
                "mlpot.uncertainty.calibrate"
            )
        if settings.save_uncertain not in (None, math.inf) and not self._has_grade:
            advice = ". mlpot select picks from a trajectory by the uncertainty alone" * self._has_uncertainty
            raise InputError(
                "--save-uncertain needs an extrapolation grade, which a network gets from mlpot fit or from "
                f"mlpot.uncertainty.calibrate{advice}"
            )
        self.grades: np.ndarray | None = None
        self._has_pressure, self._first_cell = _has_pressure(atoms), atoms.cell.array.copy()
        self._kinetic_energy = self.temperature = 0.0
        self._recent: deque[tuple[int, np.ndarray, np.ndarray, np.ndarray]] = deque(
            maxlen=max(2, min(_RECENT_STEPS, _RECENT_ATOMS // len(atoms)))
        )

    def check(self, step: int) -> None:
        """Raise if this step is no good, and else remember it. The calculator itself raises on NaN forces."""
        arrays = self._atoms.arrays
        momenta = arrays["momenta"].ravel()
        self._kinetic_energy = 0.5 * float(momenta.dot(momenta * self._inverse_masses))
        self.temperature = self._kinetic_energy * self._kelvins_per_ev
        if not self.temperature <= self._max_temperature:
            if not math.isfinite(self.temperature):
                raise MLPotError("the velocities are NaN or infinite")
            raise MLPotError(
                f"the temperature ran away to {self.temperature:.5g} K, past the --max-temperature of "
                f"{self._max_temperature:.5g} K"
            )
        if self._has_grade:
            self.grades = self._atoms.calc.own_grades(self._atoms)
            self._check_grades(self.grades)
        if self._has_uncertainty and self._max_uncertainty < math.inf:
            uncertainties = self._uncertainties()
            if not uncertainties.max() <= self._max_uncertainty:
                atom = int(uncertainties.argmax())
                raise TooUncertain(
                    f"the force on atom {atom} ({self._atoms.symbols[atom]}) is uncertain by "
                    f"{uncertainties[atom]:.3g} eV/Å, past the --max-uncertainty of {self._max_uncertainty:g}"
                )
        self._recent.append((step, arrays["positions"].copy(), momenta.copy(), self._atoms.cell.array.copy()))

    def _check_grades(self, grades: np.ndarray) -> None:
        given, largest = self._settings.max_grade, grades.max()
        if not largest <= (limit := given or DEFAULT_MAX_GRADE):
            atom = int(grades.argmax())
            raise TooUncertain(
                f"atom {atom} ({self._atoms.symbols[atom]}) is far outside the training data, with an "
                f"extrapolation grade of {largest:.3g}, past the --max-grade of {limit:g}"
            )
        # One atom that has come loose leaves the rest of a run sound, but a gas in place of a solid does not.
        count = np.count_nonzero(grades > DEFAULT_MAX_MEDIAN_GRADE)
        if given is None and count > len(grades) / 2:
            raise TooUncertain(
                f"{count:,} of the {len(grades):,} atoms are far outside the training data, with "
                f"extrapolation grades from {DEFAULT_MAX_MEDIAN_GRADE:g} to {largest:.3g}. Give a "
                "--max-grade to have only that limit"
            )

    def runaway_cell(self) -> str | None:
        """After a failure: what the barostat has done, if the cell is nothing like that of the start."""
        if self._settings.ensemble != "npt":
            return None
        cells = np.array([self._first_cell, self._recent[-1][3], self._atoms.cell.array])
        with np.errstate(all="ignore"):
            volumes, lengths = abs(np.linalg.det(cells)), np.linalg.norm(cells, axis=2)
            ratios = np.c_[volumes / volumes[0], lengths / lengths[0]]
        if ((ratios > 1 / _RUNAWAY) & (ratios < _RUNAWAY)).all():
            return None
        last = 2 if 0 < volumes[2] < math.inf else 1
        return (
            f"the cell ran away at a pressure of {self._settings.pressure:g} GPa, from a volume of "
            f"{volumes[0]:.4g} Å³ to {volumes[last]:.3g}, with edges of "
            + ", ".join(f"{length:.3g}" for length in lengths[last])
            + " Å"
        )

    def _uncertainties(self) -> np.ndarray:
        return self._atoms.calc.get_property("uncertainties", self._atoms)

    def row(self, step: int) -> dict[str, float]:
        """Of the step that was checked last."""
        atoms, kinetic = self._atoms, self._kinetic_energy
        potential = atoms.get_potential_energy()
        row = {
            "step": step,
            "time_fs": step * self._settings.timestep,
            "temperature_K": self.temperature,
            "potential_energy_eV": potential,
            "kinetic_energy_eV": kinetic,
            "total_energy_eV": potential + kinetic,
        }
        if (conserved := conserved_energy(self._integrator, potential + kinetic)) is not None:
            row["conserved_energy_eV"] = conserved
        if self._has_pressure:
            volume, stress = abs(np.linalg.det(atoms.cell.array)), atoms.calc.get_property("stress", atoms)
            row["pressure_GPa"] = (2 * kinetic / volume - stress[:3].sum()) / 3 / units.GPa
            row["volume_A3"], row["density_g_per_cm3"] = volume, self._mass / volume * GRAMS_PER_CM3
        if self._has_uncertainty:
            row["uncertainty_eV_per_A"] = self._uncertainties().max()
        if self.grades is not None:
            row["extrapolation_grade"] = self.grades.max()
        if self._settings.final_temperature is not None:
            row["target_temperature_K"] = self._settings.target_temperature(step)
        return row

    def frame(self, step: int) -> Atoms:
        """The atoms as they are, with the potential's own results, to which no constraint is applied."""
        atoms = self._atoms
        frame = self.bare_frame(step, atoms.positions, atoms.get_momenta(), atoms.cell.array)
        names = ["energy", "forces", *["stress"] * self._has_pressure]
        results = {name: atoms.calc.get_property(name, atoms) for name in names}
        frame.calc = _Labels(frame, **results)
        grades = atoms.calc.get_property("extrapolation_grades", atoms) if self._has_grade else None
        return with_estimates(frame, self._uncertainties() if self._has_uncertainty else None, grades)

    def snapshot(self, step: int) -> Atoms:
        """A `frame` to keep: it shares nothing with the run, and its labels end when it is changed."""
        copy = (frame := self.frame(step)).copy()
        copy.calc = SinglePointCalculator(copy, **frame.calc.results)
        return copy

    def recent_frames(self) -> list[Atoms]:
        """The last steps that passed their check."""
        return [self.bare_frame(*kept) for kept in self._recent]

    def bare_frame(self, step: int, positions: np.ndarray, momenta: np.ndarray, cell: np.ndarray) -> Atoms:
        """The run's atoms at any step, with no results. The arrays are not copied."""
        atoms = self._atoms
        info = atoms.info | {"step": step, "time_fs": step * self._settings.timestep}
        frame = Atoms(numbers=atoms.numbers, cell=cell, pbc=atoms.pbc, info=info)
        frame.arrays |= atoms.arrays | {"positions": positions, "momenta": momenta.reshape(-1, 3)}
        frame.constraints = atoms.constraints
        return frame


def _has_pressure(atoms: Atoms) -> bool:
    # ASE does not give the virial of the forces that hold a bond rigid, without which a pressure is wrong.
    if not atoms.pbc.any() or constraint_names(atoms) & RIGID_BONDS:
        return False
    try:
        atoms.calc.get_property("stress", atoms)
    except PropertyNotImplementedError:
        return False
    return True
