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

from mlpot.core.derivatives import UNIT_STRAINS
from mlpot.core.geometry import Structure
from mlpot.core.placement import placed_copy
from mlpot.core.potential import Potential
from mlpot.core.results import Results
from mlpot.core.verifier import BACKENDS, potentials_in
from mlpot.errors import CompileError, MLPotError, WrapError
from mlpot.func.comparison import Checker, Comparison, random_direction
from mlpot.func.differences import noise_and_step, refined
from mlpot.serving.evaluator import Evaluator
from mlpot.serving.probes import TURN, compare_along, cyclic_order, deformed, displaced, strained, unit_moves
from mlpot.wrapping.base import WrappedFunction
from mlpot.wrapping.structure import WrappedStructure
from mlpot.wrapping.wrap import wrap

# On forces and stress, relative to the largest. Opaque code often has fewer digits than float64.
_TOLERANCES = {"compiled": 1e-6, "eager": 1e-6, "own-forces": 1e-3, "finite-difference": 1e-3}
_ATOMS_TO_MOVE = 6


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
        linear: Whether it runs over a neighbor list, so that its cost is O(N).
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
    linear: bool = False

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
        rows = [("route", self.route + ", O(N)" * self.linear), ("reason", self.reason)]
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
        " + ".join(str(term.name) for term in terms),
        all(term.ok for term in terms),
        max((term.route for term in terms), key=BACKENDS.index),
        f"{worst.name}: {worst.reason}",
        notes=tuple(f"{term.name}: {note}" for term in terms for note in term.notes),
        terms=terms,
        linear=all(term.linear for term in terms),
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
        self._shaken = displaced(self._given, np.random.default_rng(2).normal(0, 0.01, (len(atoms), 3)))
        self._obstacle: str | None = None
        try:
            self._start(term, compile)
        except CompileError as error:
            self._start(term, False)
            self._obstacle = str(error)
        eager = Evaluator([placed_copy(self._term)], False)
        self._energy: Callable[[Structure], float] = (
            self._term.real_energy
            if isinstance(self._term, WrappedFunction)
            else lambda structure: eager(structure.to_atoms(), wants_stress=False).energy
        )

    def _start(self, term: Potential, compile: bool) -> None:
        self._term = placed_copy(term, dtype="float64")
        self._evaluator = Evaluator([self._term], compile)
        self._evaluator(self._given.to_atoms(), wants_stress=False)

    def _possible(self, strain: np.ndarray) -> np.ndarray:
        """The part of a (3, 3) strain that all wrapped code can be told of."""
        for part in potentials_in(self._term):
            strain = part.possible_strain(strain) if isinstance(part, WrappedStructure) else strain
        return strain

    def report(self) -> Report:
        seconds = self._seconds_per_call()
        results = self._evaluator(self._shaken.to_atoms(), wants_stress=self._shaken.volume > 0)
        ((route, reason, linear),) = self._evaluator.routes()
        reason = self._obstacle if self._obstacle and route == "eager" else reason
        energy, faults = self._energy(self._shaken), []
        if abs(results.energy - energy) > 1e-9 * abs(energy) + 1e-8:
            faults.append(f"its energy is off by {results.energy - energy:.3g} eV")
        move = random_direction(self._shaken.positions.shape) / 3
        noise = noise_and_step(lambda distance: self._energy(displaced(self._shaken, distance * move)))[0]
        # The small step is for a kink nearby, as a table has at every knot.
        steps = (1e-4, 1e-6) if noise < 1e-10 else (3e-3, 1e-5)
        difference, errors = partial(refined, noise=noise), {}
        checker = Checker(steps, _TOLERANCES[route], 1e-7 + 3e4 * noise, difference=difference)
        for name, found in self._comparisons(results, checker).items():
            errors[name] = float(np.max([each.error for each in found]))
            if not all(each.agrees for each in found):
                faults.append(f"its {name} and finite differences of its energy disagree")
        jump, notes = self._jump(), self._broken_symmetries(energy, noise)
        if jump is not None and jump > 1e-6:
            notes.append(f"the energy jumps at the cutoff of {self._term.cutoff:g} Å, so MD will drift")
        figures = errors["forces"], errors["stress"] / self._shaken.volume if "stress" in errors else None
        reason = "; ".join([*faults, reason])
        return Report(
            self._term.name, not faults, route, reason, *figures, jump, seconds, tuple(notes), linear=linear
        )

    def _seconds_per_call(self) -> float:
        times: list[float] = []
        atoms = self._given.to_atoms()
        while len(times) < 20 and sum(times) < 0.3:
            start = time.perf_counter()
            self._evaluator(atoms, wants_stress=False)
            times.append(time.perf_counter() - start)
        return float(np.median(times))

    def _comparisons(self, results: Results[np.ndarray], checker: Checker) -> dict[str, list[Comparison]]:
        """Of the forces, and of any stress times the volume."""
        start, count = self._shaken, len(self._shaken.numbers)
        # One direction moves every atom, so that none goes untested.
        moves = [
            *unit_moves(count, _ATOMS_TO_MOVE),
            random_direction((count, 3)) / math.sqrt(3 * count),
        ]
        claimed = -np.tensordot(np.array(moves), results.forces)
        compare = partial(compare_along, checker, self._energy)
        found = {"forces": compare(partial(displaced, start), moves, claimed)}
        if self._term.has_stress and results.stress(start.volume) is not None:
            strains = map(self._possible, UNIT_STRAINS)
            found["stress"] = compare(partial(strained, start), strains, results.strain_gradients[0])
        return found

    def _broken_symmetries(self, energy: float, noise: float) -> list[str]:
        start = self._shaken
        changed = {
            "translation": displaced(start, np.array([0.37, -0.81, 0.59])),
            "rotation": deformed(start, TURN),
            "permutation": start.part(cyclic_order(start.numbers)),
        }
        if (self._possible(TURN) != TURN).any():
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
