"""`mlpot.check`: how a potential runs on a structure, and whether it is right there."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from ase import Atoms
from scipy.spatial.transform import Rotation

from mlpot.core.derivatives import UNIT_STRAINS
from mlpot.core.geometry import Structure
from mlpot.core.placement import placed_copy
from mlpot.core.potential import Potential
from mlpot.core.results import Results
from mlpot.core.verifier import BACKENDS
from mlpot.errors import CompileError, MLPotError, WrapError
from mlpot.func.comparison import random_direction
from mlpot.func.differences import noise_and_step, refined
from mlpot.serving.evaluator import Evaluator
from mlpot.wrapping.base import WrappedFunction
from mlpot.wrapping.structure import WrappedStructure
from mlpot.wrapping.wrap import wrap

# On forces and stress, relative to the largest. Opaque code often has fewer digits than float64.
_TOLERANCES = {"compiled": 1e-6, "eager": 1e-6, "own-forces": 1e-3, "finite-difference": 1e-3}
_ATOMS_TO_MOVE = 6
Energy = Callable[[Structure], float]


@dataclass(frozen=True)
class Report:
    """What `mlpot.check` found. It prints as a short table. A figure that does not apply is None.

    Attributes:
        name: Of the function or model.
        ok: Whether energy and derivatives are right. Notes do not count against it.
        route: "compiled", "eager", "own-forces" or "finite-difference"; "refused" if it cannot run.
        reason: Why it has no better route, with the source line, and why it is not ok.
        force_error: The largest difference from finite differences, in eV/Å.
        stress_error: The same for the stress, in eV/Å³.
        cutoff_jump: The largest step in a pair's energy at the cutoff, in eV.
        seconds_per_call: For energy and forces.
        notes: Broken symmetries, and what else is worth knowing.
        terms: One report for each term.
    """

    name: str
    ok: bool
    route: str
    reason: str
    force_error: float | None = None
    stress_error: float | None = None
    cutoff_jump: float | None = None
    seconds_per_call: float | None = None
    notes: tuple[str, ...] = ()
    terms: tuple["Report", ...] = ()

    def __str__(self) -> str:
        if len(self.terms) > 1:
            verdict = f"the sum: {'ok' if self.ok else 'NOT OK'}, {self.route}"
            return "\n\n".join([*map(str, self.terms), verdict])
        milliseconds = self.seconds_per_call and 1000 * self.seconds_per_call
        figures = [
            ("force error", self.force_error, "eV/Å"),
            ("stress error", self.stress_error, "eV/Å³"),
            ("jump at cutoff", self.cutoff_jump, "eV"),
            ("time per call", milliseconds, "ms"),
        ]
        rows = [("route", self.route), ("reason", self.reason)]
        rows += [(label, f"{value:.3g} {unit}") for label, value, unit in figures if value is not None]
        rows += [("note", note) for note in self.notes] + [("symmetry", "kept")] * self._symmetric
        lines = [f"  {label:<16}{text}" for label, text in rows]
        return "\n".join([f"{self.name}: {'ok' if self.ok else 'NOT OK'}", *lines])

    __repr__ = __str__

    @property
    def _symmetric(self) -> bool:
        return self.route != "refused" and not any("symmetry" in note for note in self.notes)


def check(potential: Potential | Any, atoms: Atoms, *, compile: bool = True) -> Report:
    """Run each term on `atoms`, and compare it in float64 with finite differences of its own energy.

    Args:
        potential: A potential, or anything that `mlpot.wrap` takes with no options.
        atoms: A small structure. It is not changed.
        compile: False saves the time of building each graph, and so reports no better route than "eager".
    """
    potential = potential if isinstance(potential, Potential) else wrap(potential)
    terms = tuple(_check_term(term, atoms, compile) for term in potential.terms)
    if len(terms) == 1:
        return replace(terms[0], terms=terms)
    worst = max(terms, key=lambda term: (not term.ok, BACKENDS.index(term.route)))

    def total(name: str) -> float | None:
        values = [getattr(term, name) for term in terms if getattr(term, name) is not None]
        return sum(values) if values else None

    return Report(
        " + ".join(term.name for term in terms),
        all(term.ok for term in terms),
        max((term.route for term in terms), key=BACKENDS.index),
        f"{worst.name}: {worst.reason}",
        notes=tuple(f"{term.name}: {note}" for term in terms for note in term.notes),
        terms=terms,
        **{name: total(name) for name in ("force_error", "stress_error", "cutoff_jump", "seconds_per_call")},
    )


def _check_term(term: Potential, atoms: Atoms, compile: bool) -> Report:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            report = _Examination(term, atoms, compile).report()
        except WrapError as error:
            return Report(term.name, False, "refused", str(error))
    messages = dict.fromkeys(str(warning.message) for warning in caught if warning.category is UserWarning)
    kept = [text.removesuffix(". mlpot.check says why") for text in messages if "in eager mode" not in text]
    return replace(report, notes=(*report.notes, *kept))


class _Examination:
    def __init__(self, term: Potential, atoms: Atoms, compile: bool) -> None:
        self._given = Structure.from_atoms(atoms)
        # In a perfect lattice most forces are zero, and many kinks are exactly underfoot.
        noise = np.random.default_rng(2).normal(0, 0.01, self._given.positions.shape)
        self._shaken = replace(self._given, positions=self._given.positions + noise)
        self._obstacle: str | None = None
        try:
            self._start(term, compile)
        except CompileError as error:
            self._start(term, False)
            self._obstacle = str(error)
        eager = Evaluator([placed_copy(self._term)], False)
        self._energy: Energy = (
            self._term.real_energy
            if isinstance(self._term, WrappedFunction)
            else lambda structure: eager(_atoms(structure), wants_stress=False).energy
        )

    def _start(self, term: Potential, compile: bool) -> None:
        self._term = placed_copy(term, dtype="float64")
        self._evaluator = Evaluator([self._term], compile)
        self._evaluator(_atoms(self._given), wants_stress=False)

    def _possible(self, strain: np.ndarray) -> np.ndarray:
        """The part of a (3, 3) strain that all wrapped code can be told of."""
        for part in self._term.potentials():
            strain = part.possible_strain(strain) if isinstance(part, WrappedStructure) else strain
        return strain

    def report(self) -> Report:
        seconds = self._seconds_per_call()
        results = self._evaluator(_atoms(self._shaken), wants_stress=self._shaken.volume > 0)
        ((route, reason),) = self._evaluator.routes()
        reason = self._obstacle if self._obstacle and route == "eager" else reason
        energy, faults = self._energy(self._shaken), []
        if abs(results.energy - energy) > 1e-9 * abs(energy) + 1e-8:
            faults.append(f"its energy is off by {results.energy - energy:.3g} eV")
        noise = noise_and_step(partial(self._moved, random_direction(self._shaken.positions.shape) / 3))[0]
        errors: dict[str, float | None] = {"stress": None}
        for name, found, expected, scale in self._derivatives(results, noise):
            errors[name] = float((error := np.abs(found - expected).min(0).max()) / scale)
            allowed = _TOLERANCES[route] * np.abs(expected).max() + 1e-7 + 3e4 * noise
            if not error <= allowed:
                faults.append(f"its {name} and finite differences of its energy disagree")
        jump, notes = self._jump(), self._broken_symmetries(energy, noise)
        if jump is not None and jump > 1e-6:
            notes.append(f"the energy jumps at the cutoff of {self._term.cutoff:g} Å, so MD will drift")
        reason = "; ".join([*faults, reason])
        return Report(
            self._term.name,
            not faults,
            route,
            reason,
            errors["forces"],
            errors["stress"],
            jump,
            seconds,
            tuple(notes),
        )

    def _seconds_per_call(self) -> float:
        times: list[float] = []
        atoms = _atoms(self._given)
        while len(times) < 20 and sum(times) < 0.3:
            start = time.perf_counter()
            self._evaluator(atoms, wants_stress=False)
            times.append(time.perf_counter() - start)
        return float(np.median(times))

    def _moved(self, direction: np.ndarray, distance: float) -> np.ndarray:
        return np.array(
            self._energy(replace(self._shaken, positions=self._shaken.positions + distance * direction))
        )

    def _strained(self, strain: np.ndarray, distance: float) -> np.ndarray:
        start, deformation = self._shaken, np.eye(3) + distance * strain
        return np.array(
            self._energy(
                replace(start, positions=start.positions @ deformation, cell=start.cell @ deformation)
            )
        )

    def _derivatives(
        self, results: Results[np.ndarray], noise: float
    ) -> list[tuple[str, np.ndarray, np.ndarray, float]]:
        """Each quantity's name, its values, their differences at two steps, and the divisor to its unit."""
        shape = self._shaken.positions.shape
        chosen = np.unique(np.linspace(0, shape[0] - 1, _ATOMS_TO_MOVE).astype(int))
        # One direction moves every atom, so that none goes untested.
        directions = [
            np.eye(1, 3 * shape[0], 3 * atom + axis).reshape(shape) for atom in chosen for axis in range(3)
        ]
        directions.append(random_direction(shape) / math.sqrt(3 * shape[0]))
        # The small step is for a kink nearby, as a table has at every knot.
        steps = (1e-4, 1e-6) if noise < 1e-10 else (3e-3, 1e-5)

        def differences(along: Callable[..., np.ndarray], changes: Any) -> np.ndarray:
            return np.array(
                [[refined(partial(along, each), step, noise) for each in changes] for step in steps]
            )

        derivatives = differences(self._moved, directions)
        pairs = [
            ("forces", np.array([np.sum(results.forces * each) for each in directions]), -derivatives, 1.0)
        ]
        if self._term.has_stress and results.stress(self._shaken.volume) is not None:
            derivatives = differences(self._strained, list(map(self._possible, UNIT_STRAINS)))
            pairs.append(("stress", results.strain_gradients[0], derivatives, self._shaken.volume))
        return pairs

    def _broken_symmetries(self, energy: float, noise: float) -> list[str]:
        start, turn = self._shaken, Rotation.from_rotvec([0.7, -1.1, 0.4]).as_matrix()
        order = np.arange(len(start.numbers))
        for number in set(start.numbers):
            order[start.numbers == number] = np.roll(order[start.numbers == number], 1)
        changed = {
            "translation": replace(start, positions=start.positions + [0.37, -0.81, 0.59]),
            "rotation": replace(start, positions=start.positions @ turn, cell=start.cell @ turn),
            "permutation": Structure.from_atoms(_atoms(start)[order]),
        }
        if (self._possible(turn) != turn).any():
            del changed["rotation"]
        notes = []
        for name, structure in changed.items():
            try:
                difference = self._energy(structure) - energy
            except MLPotError:
                difference = math.nan
            if not abs(difference) <= 1e-8 * max(abs(energy), 1) + 30 * noise:
                notes.append(f"it breaks {name} symmetry: the energy changes by {difference:.3g} eV")
        return notes

    def _jump(self) -> float | None:
        cutoff = self._term.cutoff
        if cutoff is None:
            return None
        steps = []
        for pair in combinations_with_replacement(set(self._given.numbers), 2):
            dimers = (Atoms(pair, [[0, 0, 0], [0, 0, cutoff + offset]]) for offset in (-1e-9, 1e-9))
            try:
                inside, outside = (self._energy(Structure.from_atoms(dimer)) for dimer in dimers)
            except WrapError:
                if isinstance(self._term, WrappedFunction):
                    raise
                # Some graph layers refuse an atom that has no neighbors.
                return None
            steps.append(abs(inside - outside))
        return max(steps)


def _atoms(structure: Structure) -> Atoms:
    return structure.to_atoms(structure.positions, structure.cell)
