"""Which checks and properties a structure gets, in which order, and what happens when one cannot be had."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from ase import Atoms, units
from tqdm import tqdm

from mlpot.errors import InputError, MLPotError
from mlpot.serving.batching import as_error
from mlpot.simulation.md.trial import ATMOSPHERE, Trial
from mlpot.validation import curves, dynamics, statics, symmetries
from mlpot.validation.report import Report
from mlpot.validation.structures import Phase, at_rest, is_molecular, repeated, shaken, unit_cell
from mlpot.validation.subject import Check, Subject, is_nan

# In K, where cohesive energies say nothing of how hot is hot.
_FOR_MOLECULE, _FOR_MOLECULAR_MATTER = 500.0, 300.0
# The MD cell's width in Å, and its fewest and most atoms.
_MD_CELL = 9.0, 64, 200
# A reference's MD ends after so many seconds, and is left out if one call takes as long as the second.
_REFERENCE_SECONDS, _SLOW_CALL = 120.0, 2.0
_FRAMES_TO_COMPARE = 5
# In eV/Å. A liquid has no minimum of its own. Soft modes and soft crystals need a deep one.
_FMAX = {"crystal": 3e-4, "liquid": 0.05, "slab": 0.002, "molecule": 0.001}
# In Å, how near to its sites a hot crystal relaxes. In eV/atom, what the size of a cell may change.
_RELAXED_TOLERANCE, _SIZE_EFFECT = 0.02, 1e-3
# In eV/atom. A symmetric crystal that is so much above its shaken and relaxed self is at a saddle point.
_SADDLE = 1e-3


class Examination:
    """The arguments are `mlpot.validate`'s. The `pressure` is in GPa.

    A run that passes has passed the relaxation, the hot MD and the conserved energy, which are skipped only
    after a failure, and at least one of the two curves.
    """

    def __init__(self, atoms: Atoms, phase: Phase, pressure: float, steps: int, seed: int) -> None:
        self._phase, self._pressure, self._steps, self._seed = phase, pressure, steps, seed
        self._given, self._formula = at_rest(atoms), atoms.get_chemical_formula(empirical=phase != "molecule")
        self._is_molecular, self._own_temperature = is_molecular(atoms), atoms.get_temperature()
        # Constraints belong to the atoms as they are numbered.
        self._is_free = not atoms.constraints
        self._is_bulk = self._is_free and phase in ("crystal", "liquid")
        self._is_crystal = self._is_free and phase == "crystal"
        self._checks: list[Check] = []

    def report(self, model: Subject, reference: Subject | None, temperature: float | None) -> Report:
        for subject in filter(None, (model, reference)):
            # A potential that cannot take the structure at all is an error, and no finding.
            subject.try_on(self._given)
        # Crushed atoms overflow many a formula, which a check then tells.
        with (
            tqdm(desc="validating", unit="part", disable=None, leave=False) as self._bar,
            np.errstate(all="ignore"),
        ):
            start = self._reduced(model, self._given)
            uneven = self._shaken(repeated(start, 0, 4, 64) if self._is_bulk else start, 0.05)
            self._check("symmetries", symmetries.check_symmetries, model, uneven)
            self._check("derivatives", symmetries.check_derivatives, model, uneven)
            relaxed = self._relaxed_and_checked(model, start)
            self._check_curves(model, relaxed or start)
            self._measure_at_rest(model, relaxed, relaxed or start)
            temperature = temperature or self._usual_temperature(model)
            frames = self._dynamics(model, relaxed or start, temperature)
            if reference is not None:
                self._compare_at_rest(reference, model, relaxed or start)
                self._compare_hot(reference, model, relaxed or start, frames, temperature)
        return Report.of(
            self._formula, self._phase, temperature, self._pressure, self._checks, model, reference
        )

    def _check(self, name: str, check: Callable[..., Iterable[Check]], *arguments: Any) -> bool:
        """Whether any of it has passed."""
        self._bar.set_postfix_str(name)
        before = len(self._checks)
        try:
            self._checks += check(*arguments)
        except InputError as error:
            # A force field with fixed bonds, say, has no dimers.
            self._checks.append(
                Check.of_nan(name, error) if is_nan(error) else Check(name, "skipped", str(error))
            )
        self._bar.update()
        return any(each.status == "passed" for each in self._checks[before:])

    def _measure(self, name: str, measure: Callable[..., Any], subject: Subject, *arguments: Any) -> None:
        self._bar.set_postfix_str(name)
        try:
            measure(subject, *arguments)
        except Exception as error:
            # Each library for crystals fails in its own way, and no check depends on a property.
            subject.notes.append(f"no {name}: {as_error(error)}")
        self._bar.update()

    def _shaken(self, atoms: Atoms, amplitude: float) -> Atoms:
        return shaken(atoms, amplitude, np.random.default_rng(self._seed))

    def _reduced(self, subject: Subject, atoms: Atoms, **options: Any) -> Atoms:
        """A crystal's `unit_cell`, unless the nearest image or fixed k-points make it wrong."""
        if self._is_crystal and subject.takes_small_cells:
            small = unit_cell(atoms, **options | {"primitive": True})
            cells = small, repeated(small, 0, 2 * len(small), max(2 * len(small), 64))
            energies = subject.energies(cells) / [len(cell) for cell in cells]
            if np.ptp(energies) < _SIZE_EFFECT:
                return unit_cell(atoms, **options)
            subject.takes_small_cells = False
            subject.notes.append(
                "the energy per atom depends on the size of the cell, so the given cell is kept, and there "
                "are no phonons or surfaces"
            )
        return atoms

    def _moves_cell(self, subject: Subject) -> bool:
        return self._is_bulk and subject.has_stress

    def _relax(self, subject: Subject, start: Atoms, fmax: float, steps: int = 400) -> Atoms:
        pressure = self._pressure if self._is_crystal and subject.has_stress else None
        return subject.relaxed([start], fmax, pressure, steps)[0]

    def _settled(self, subject: Subject, start: Atoms) -> Atoms:
        """Relaxed with its symmetry. Few steps, since noisy forces never get that low."""
        relaxed = self._relax(subject, start, _FMAX[self._phase], 150)
        # A frame of MD shows its lattice only now.
        if len(unit := self._reduced(subject, relaxed, tolerance=_RELAXED_TOLERANCE)) < len(relaxed):
            return self._settled(subject, unit)
        # So does a noisy primitive cell, whose axes were not yet the standard ones.
        if len(unit) > len(relaxed) or not np.allclose(unit.cell, relaxed.cell, atol=0.1):
            relaxed = self._relax(subject, unit, _FMAX[self._phase], 150)
        if (force := relaxed.info["relax_max_force"]) > max(_FMAX[self._phase], 0.01):
            subject.notes.append(f"the relaxation ended with a force of {force:.2g} eV/Å")
        return relaxed

    def _relaxed_and_checked(self, model: Subject, start: Atoms) -> Atoms | None:
        """None if relaxing ruins it."""
        try:
            # A saddle point shows only once the symmetry is broken.
            end = self._relax(model, self._shaken(start, 0.01), max(_FMAX[self._phase], 0.002))
            if self._check("relaxation", statics.check_relaxation, start, end, self._phase, self._pressure):
                if self._phase != "crystal":
                    return self._settled(model, end)
                symmetric = self._settled(model, start)
                if (gain := self._enthalpy(symmetric) - self._enthalpy(end)) < _SADDLE:
                    return symmetric
                model.notes.append(f"the crystal gains {1000 * gain:.2g} meV/atom by breaking its symmetry")
                return self._settled(model, end)
        except InputError as error:
            self._checks = [each for each in self._checks if each.name != "relaxation"]
            remedy = "train on this structure, shaken and strained"
            failure = Check("relaxation", "failed", str(error), remedy)
            self._checks.append(Check.of_nan("relaxation", error) if is_nan(error) else failure)
        return None

    def _enthalpy(self, atoms: Atoms) -> float:
        """In eV/atom."""
        return (atoms.get_potential_energy() + self._pressure * units.GPa * atoms.cell.volume) / len(atoms)

    def _check_curves(self, model: Subject, atoms: Atoms) -> None:
        before, smallest = len(self._checks), self._reduced(model, atoms, primitive=True)
        self._check("dimers", curves.check_dimers, model, self._given)
        self._check("volume curve", curves.check_volume_curve, model, smallest, self._pressure > 0)
        if all(each.status == "skipped" for each in self._checks[before:]):
            finding = "it takes neither dimers nor a scaled structure, so nothing shows that it has no hole"
            self._checks.append(Check("wall", "failed", finding, "let the code take a compressed structure"))

    def _measure_at_rest(self, subject: Subject, relaxed: Atoms | None, like: Atoms) -> None:
        """`like` is the model's own structure, relaxed if it can be."""
        if relaxed is None:
            subject.notes.append("with no relaxed structure, the cohesive energy is that of the given one")
            self._measure("cohesive energy", statics.cohesion, subject, like)
            return
        moves_cell = self._moves_cell(subject)
        if not moves_cell and (self._pressure or self._phase in ("crystal", "liquid")):
            cause = "there is no stress" if self._is_bulk else "it has constraints or a vacuum"
            subject.notes.append(f"the cell is kept as it was given, whatever the pressure, since {cause}")
        crystal, molecule = self._is_crystal, self._phase == "molecule"
        has_defects, divides = crystal and not self._is_molecular, subject.takes_small_cells
        parts: list[tuple[str, Callable[[Subject, Atoms], None], bool]] = [
            ("volume", statics.lattice, crystal and moves_cell),
            ("cohesive energy", statics.cohesion, True),
            ("elastic constants", statics.elasticity, crystal and moves_cell),
            ("phonons", partial(statics.phonons, like=like), crystal and divides),
            ("vacancy energy", partial(statics.vacancies, pressure=self._pressure * moves_cell), has_defects),
            # A slab of a strained crystal would count the strain that it sheds.
            (
                "surface energy",
                statics.surfaces,
                has_defects and divides and moves_cell and not self._pressure,
            ),
            ("geometry", partial(statics.geometry, like=self._given), molecule),
            ("frequencies", statics.vibrations, molecule and self._is_free),
        ]
        for name, measure, applies in parts:
            if applies:
                self._measure(name, measure, subject, relaxed.copy())

    def _usual_temperature(self, model: Subject) -> float:
        if self._phase == "liquid" and self._own_temperature > 1:
            return float(f"{self._own_temperature:.2g}")
        if "cohesive_energy" in model.properties and not self._is_molecular:
            hot = dynamics.hot_temperature(model.properties["cohesive_energy"], self._phase)
            # A pressure holds together what would have little cohesion, or none.
            return max(hot, _FOR_MOLECULAR_MATTER) if self._pressure > 0 else hot
        return _FOR_MOLECULE if self._phase == "molecule" else _FOR_MOLECULAR_MATTER

    def _hot_run(self, subject: Subject, atoms: Atoms, temperature: float, seconds: float = np.inf) -> Trial:
        start = (atoms if subject.takes_small_cells and self._phase != "liquid" else self._given).copy()
        if self._is_free and self._phase != "molecule":
            start = repeated(start, *_MD_CELL)
        conditions: dict[str, Any] = {"temperature": temperature, "seed": self._seed}
        if self._moves_cell(subject):
            conditions["pressure"] = self._pressure or ATMOSPHERE
        elif self._phase in ("crystal", "liquid"):
            # Langevin's friction would slow the diffusion.
            conditions["thermostat"] = "bussi"
        self._bar.set_postfix_str("MD")
        trial = dynamics.hot_run(subject.calculator, start, self._steps, seconds, **conditions)
        dynamics.draw_energy(subject, trial.frames)
        if self._phase in ("crystal", "liquid") and not (trial.failure or trial.departure):
            self._measure("density or diffusion", dynamics.measure, subject, trial.frames, self._phase)
        return trial

    def _dynamics(self, model: Subject, atoms: Atoms, temperature: float) -> list[Atoms]:
        trial = self._hot_run(model, atoms, temperature)
        if self._check("MD", dynamics.check_hot_run, model, trial, temperature):
            steps = max(self._steps // 5, dynamics.FEWEST_STEPS)
            self._check("conserved energy", dynamics.check_conservation, model, trial.frames[-1], steps)
        else:
            self._checks.append(Check("conserved energy", "skipped", "it needs a run that holds together"))
        return trial.frames

    def _compare_at_rest(self, reference: Subject, model: Subject, atoms: Atoms) -> None:
        """From the model's `atoms`, which saves calls, and ends in the same conformer or glass."""
        self._reduced(reference, atoms)
        start, relaxed = atoms if reference.takes_small_cells else self._given, None
        try:
            relaxed = self._settled(reference, start)
        except InputError as error:
            reference.notes.append(f"the structure could not be relaxed: {error}")
        smallest = self._reduced(reference, relaxed or start, primitive=True)
        self._measure("dimers", curves.draw_dimers, reference, self._given, model)
        self._measure("volume curve", curves.draw_volume_curve, reference, smallest, model)
        self._measure_at_rest(reference, relaxed, atoms if relaxed else start)

    def _compare_hot(
        self, reference: Subject, model: Subject, atoms: Atoms, frames: list[Atoms], temperature: float
    ) -> None:
        """`frames` are those of the model's run from `atoms`."""
        late = frames[len(frames) // 2 :][:: -max(1, len(frames) // (2 * _FRAMES_TO_COMPARE))]
        late, began = late[:_FRAMES_TO_COMPARE], time.monotonic()
        errors = [
            frame.get_forces(apply_constraint=False) - found.forces
            for frame, found in zip(late, reference.scan(late), strict=True)
            if not isinstance(found, MLPotError)
        ]
        seconds = (time.monotonic() - began) / max(1, len(late))
        if errors:
            model.properties["forces_rmse"] = np.sqrt(np.mean(np.square(errors)))
        if len(errors) < len(late):
            reference.notes.append(
                f"{len(late) - len(errors)} of {len(late)} frames of the MD have no forces"
            )
        if self._phase not in ("crystal", "liquid"):
            return
        if reference.predict.is_slow and seconds > _SLOW_CALL:
            reference.notes.append(f"no MD was run, since one call takes {seconds:.2g} s")
            return
        trial = self._hot_run(reference, atoms, temperature, _REFERENCE_SECONDS)
        if trial.failure or trial.departure:
            reference.notes.append(f"the MD did not last: {dynamics.ending_of(trial)}")
        elif trial.steps < self._steps:
            reference.notes.append(
                f"the MD was ended at step {trial.steps:,}, after {_REFERENCE_SECONDS:g} s"
            )
