"""`mlpot.check`: how a potential runs on a structure, and whether it is right there."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from ase import Atoms

from mlpot.core.batch import bare_batch, search_batch
from mlpot.core.derivatives import UNIT_STRAINS
from mlpot.core.geometry import Structure
from mlpot.core.local import is_local
from mlpot.core.placement import placed_copy
from mlpot.core.potential import Potential, cutoffs_of, device_of
from mlpot.core.results import Results
from mlpot.core.verifier import BACKENDS, Route, Verifiers, potentials_in
from mlpot.errors import CompileError, MLPotError, WrapError
from mlpot.func.comparison import Checker, Comparison, random_direction
from mlpot.func.differences import noise_and_step, refined
from mlpot.serving.advice import advice_for
from mlpot.serving.affordable import affordable_part
from mlpot.serving.evaluator import Evaluator
from mlpot.serving.probes import TURN, compare_along, cyclic_order, deformed, displaced, strained, unit_moves
from mlpot.serving.runner import is_short_ranged
from mlpot.wrapping.base import WrappedFunction
from mlpot.wrapping.structure import WrappedStructure
from mlpot.wrapping.wrap import wrap

# On forces and stress, relative to the largest. Opaque code often has fewer digits than float64.
_TOLERANCES = {"compiled": 1e-6, "eager": 1e-6, "own-forces": 1e-3, "finite-difference": 1e-3}
_ATOMS_TO_MOVE = 6
# For each part of the work that can be cut short, so that the whole takes seconds on any structure.
_SECONDS = 1.0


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
        advice: What would make it faster, the largest gain first.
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
    advice: tuple[str, ...] = ()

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
        rows += [("to be faster", text) for text in self.advice]
        lines = [f"  {label:<16}{text}" for label, text in rows]
        return "\n".join([f"{self.name}: {'ok' if self.ok else 'NOT OK'}", *lines])

    __repr__ = __str__

    @property
    def _symmetric(self) -> bool:
        return self.route != "refused" and not any("symmetry" in note for note in self.notes)


def check(potential: Potential | Any, atoms: Atoms, *, compile: bool = True) -> Report:
    """Run each term on `atoms`, and compare it in float64 with finite differences of its own energy.

    It takes seconds. Slow code gets fewer comparisons, on a part of the structure if it can take one.

    Args:
        potential: A potential, or anything that `mlpot.wrap` takes with no options.
        atoms: It is not changed.
        compile: False saves the time of compiling, and so reports no better route than "eager".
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
        advice=tuple(f"{term.name}: {text}" for term in terms for text in term.advice),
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


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)


class _Examination:
    def __init__(self, term: Potential, atoms: Atoms, compile: bool) -> None:
        self._given, self._compile = Structure.from_atoms(atoms), compile
        self._obstacle: str | None = None
        self._term = placed_copy(term, dtype="float64")
        eager = Evaluator([placed_copy(self._term)], False)
        self._energy: Callable[[Structure], float] = (
            self._term.real_energy
            if isinstance(self._term, WrappedFunction)
            else lambda structure: eager(structure.to_atoms(), wants_stress=False).energy
        )
        self._sample = self._affordable_sample()
        # The true geometry goes first, for code that takes the first one it sees as its reference.
        self._energy(self._sample)
        # In a perfect lattice most forces are zero, and many kinks are exactly underfoot.
        noise = np.random.default_rng(2).normal(0, 0.01, self._sample.positions.shape)
        self._shaken = displaced(self._sample, noise)

    def _affordable_sample(self) -> Structure:
        term = self._term
        if is_local(term):
            # What it is proved on must be the true structure.
            with torch.no_grad():
                Verifiers(term).check(bare_batch(self._given))
        if isinstance(term, WrappedStructure) and term.function.calculator is not None:
            return self._sample_for_calculator(term)
        # Other code may be written for these very atoms, and could be harmed by fewer.
        takes_any = len(potentials_in(term)) == 1 and is_short_ranged(term)
        return affordable_part(self._given, self._energy, 0.1) if takes_any else self._given

    def _sample_for_calculator(self, term: WrappedStructure) -> Structure:
        """Only copies of it see a part, since it may keep the first structure's bonds or list."""
        function, sample = term.function, self._given
        with suppress(WrapError):
            term.function = function.apart()
            # It is traced a few times, and each takes a hundred times as long as a call.
            sample = affordable_part(self._given, self._energy, 0.012)
        term.function = function if sample is self._given else function.apart()
        return sample

    def _start(self, compile: bool) -> None:
        self._evaluator = Evaluator([self._term], compile)
        self._policy = self._evaluator.runners[0].policy
        self._policy.waits_for_inductor = False
        self._evaluator(self._sample.to_atoms(), wants_stress=False)

    def _possible(self, strain: np.ndarray) -> np.ndarray:
        """The part of a (3, 3) strain that all wrapped code can be told of."""
        for part in potentials_in(self._term):
            strain = part.possible_strain(strain) if isinstance(part, WrappedStructure) else strain
        return strain

    def report(self) -> Report:
        numerical = self._numerical_route()
        energy, move = self._energy(self._shaken), random_direction(self._shaken.positions.shape) / 3
        start = time.perf_counter()
        noise = noise_and_step(lambda distance: self._energy(displaced(self._shaken, distance * move)))[0]
        # That takes seven calls.
        call_seconds = (time.perf_counter() - start) / 7
        if numerical is not None and (seconds := 6 * len(self._sample.numbers) * call_seconds) > _SECONDS:
            route, faults = numerical, list[str]()
            figures: dict[str, float] = {}
            notes = ["its forces are finite differences, too slow to wait for, so their time is an estimate"]
            notes += self._note_of_part("the route and the time")
        else:
            route, results, seconds, notes = self._run()
            figures, faults = self._errors(route, results, noise, int(_SECONDS / (4 * call_seconds)))
            if abs(results.energy - energy) > 1e-9 * abs(energy) + 1e-8:
                faults.insert(0, f"its energy is off by {results.energy - energy:.3g} eV")
        jump, notes = self._jump(), self._broken_symmetries(energy, noise) + notes
        if jump is not None and jump > 1e-6:
            notes.append(f"the energy jumps at the cutoff of {self._term.cutoff:g} Å, so MD will drift")
        return Report(
            self._term.name,
            not faults,
            route.backend,
            "; ".join([*faults, route.reason]),
            figures.get("forces"),
            figures["stress"] / self._shaken.volume if "stress" in figures else None,
            jump,
            seconds,
            tuple(notes),
            linear=route.linear,
            advice=advice_for(self._term, route, self._compile),
        )

    def _run(self) -> tuple[Route, Results[np.ndarray], float, list[str]]:
        """Its route, its results for the shaken sample, the seconds for a call, and notes."""
        try:
            self._start(self._compile)
        except CompileError as error:
            self._start(False)
            self._obstacle = str(error)
        seconds = self._seconds_per_call(self._sample)
        results = self._evaluator(self._shaken.to_atoms(), wants_stress=self._shaken.volume > 0)
        route, scale = self._route(), len(self._given.numbers) / len(self._sample.numbers)
        if scale == 1 or not route.linear or route.backend != "compiled" and 4 * scale * seconds > _SECONDS:
            return route, results, seconds, self._note_of_part("the route, the errors and the time")
        self._evaluator(self._given.to_atoms(), wants_stress=False)
        seconds = self._seconds_per_call(self._given)
        return self._route(), results, seconds, self._note_of_part("the errors")

    def _note_of_part(self, what: str) -> list[str]:
        part, whole = len(self._sample.numbers), len(self._given.numbers)
        return [f"to save time, {what} are those of {part} of the {whole:,} atoms"] * (part < whole)

    def _errors(
        self, route: Route, results: Results[np.ndarray], noise: float, affordable: int
    ) -> tuple[dict[str, float], list[str]]:
        """The largest of the forces and of any stress times the volume, and what is wrong."""
        # The small step is for a kink nearby, as a table has at every knot. Many of them look like noise.
        steps = (1e-4, 1e-6) if noise < 1e-10 else (3e-3, 1e-5, 5e-7)
        difference, errors, faults = partial(refined, noise=noise), {}, []
        checker = Checker(steps, _TOLERANCES[route.backend], 1e-7 + 3e4 * noise, difference=difference)
        for name, found in self._comparisons(results, checker, affordable).items():
            errors[name] = float(np.max([each.error for each in found]))
            if not all(each.agrees for each in found):
                faults.append(f"its {name} and finite differences of its energy disagree")
        return errors, faults

    def _numerical_route(self) -> Route | None:
        """For a function of the whole structure that takes six calls for each atom."""
        term = self._term
        if not isinstance(term, WrappedStructure) or term.verifier.has_own_forces:
            return None
        with torch.no_grad():
            Verifiers(term).check(search_batch(self._sample, cutoffs_of(term)).to(device_of(term)))
        return term.verifier.opaque_route

    def _route(self) -> Route:
        (route,) = self._evaluator.routes()
        if route.backend == "eager":
            return route._replace(reason=self._obstacle or route.reason)
        if route.backend == "compiled" and self._policy.has_skipped_inductor:
            return route._replace(reason=f"{route.reason}. Inductor's build was skipped, so a run is faster")
        return route

    def _seconds_per_call(self, structure: Structure) -> float:
        """Of the last calls, since the first few may be a trial of two routes."""
        times: list[float] = []
        while len(times) < 2 or len(times) < 20 and sum(times) < (0.3 if len(times) > 6 else _SECONDS):
            # Moved, since the code may keep its last result.
            move = 1e-9 * random_direction(structure.positions.shape, len(times))
            atoms, start = displaced(structure, move).to_atoms(), time.perf_counter()
            self._evaluator(atoms, wants_stress=False)
            times.append(time.perf_counter() - start)
        return float(np.median(times[len(times) // 2 :]))

    def _comparisons(
        self, results: Results[np.ndarray], checker: Checker, affordable: int
    ) -> dict[str, list[Comparison]]:
        """Of the forces, and of any stress times the volume: about `affordable` of each, and at least two."""
        start, count = self._shaken, len(self._shaken.numbers)
        # Two directions move every atom, so that none goes untested. The forces' own shows a wrong scale.
        moves = [
            *unit_moves(count, min(_ATOMS_TO_MOVE, affordable // 3)),
            random_direction((count, 3)) / math.sqrt(3 * count),
            _unit(results.forces),
        ]
        claimed = -np.tensordot(np.array(moves), results.forces)
        compare = partial(compare_along, checker, self._energy)
        found = {"forces": compare(partial(displaced, start), moves, claimed, np.abs(results.forces).max())}
        if self._term.has_stress and results.stress(start.volume) is not None:
            gradients = results.strain_gradients[0]
            weights = (
                np.eye(6) if affordable >= 6 else np.array([_unit(random_direction((6,))), _unit(gradients)])
            )
            strains = map(self._possible, np.tensordot(weights, UNIT_STRAINS, 1))
            found["stress"] = compare(
                partial(strained, start), strains, weights @ gradients, np.abs(gradients).max()
            )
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
