"""Running the student over the user's conditions, and picking the frames to label next."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from scipy.constants import golden

from mlpot.compiler.cache import find_compiler
from mlpot.core.potential import Potential
from mlpot.data.structures import Frame
from mlpot.errors import CompileError, InputError
from mlpot.learning.seeds import Start, named
from mlpot.serving.calculator import MLPotCalculator
from mlpot.serving.samples import spread
from mlpot.simulation.md.trial import ATMOSPHERE, safe_timestep, trial_run
from mlpot.uncertainty.selection import in_order_of_worth, score_frames
from mlpot.validation.structures import nearest_distances, shaken
from mlpot.validation.subject import Subject

# On the highest temperature, since a long run of many atoms meets what a short one does not. Its rarest
# collisions are about 13 kT uphill, and those of the runs here 8, so one run is that much hotter still.
_MARGIN, _OVERHEATED = 1.15, 1.6
# Defects and surfaces are run at this share of the way up, where they move and yet last.
_WARM = 0.5
# A run has left what the student knows at this grade, or at this uncertainty in eV/Å.
_LOST_GRADE, _LOST_UNCERTAINTY = 4.0, 1.5
# A run gives so many frames to pick from, at least so many steps apart.
_ATTEMPTS, _FRAMES, _INTERVAL = 3, 40, 20
# However short time is, a run has so many steps. One that is cut off before the second has not shown much.
_FEWEST_STEPS, _CONVINCING_STEPS = 600, 1500
# In Å: how far most atoms of each element travel in a melt, and the gap that makes a film of it.
_TRAVEL, _GAP = 1.5, 6.0
# In GPa, above which a melt has no voids.
_CLOSING_PRESSURE = 1.0
_BUILDING_STEPS = 200
STARTS_PER_ROUND = 3
FILM = "overheated film"


class Condition(NamedTuple):
    name: str
    start: Atoms | str  # or the name of an earlier run to go on from
    settings: dict[str, float]
    share: float  # of the labels, against the others'
    is_typical: bool = True  # whether the user asked for it, so that it must last, and may be held out
    splits_melt: bool = False  # whether the earlier run is made a film, if it has melted


@dataclass
class Run:
    condition: Condition
    frames: list[Atoms]
    lost: list[Atoms]  # at which attempts left what the student knows, or came apart
    steps: int = 0


def conditions_of(
    start: Start,
    temperatures: Sequence[float],
    pressures: Sequence[float],
    turn: int,
    has_stress: bool = True,
) -> list[Condition]:
    """Temperatures in K and pressures in GPa stand for their ranges. Defects change with the `turn`."""
    low, high = min(temperatures), max(temperatures)
    ladder = sorted({*temperatures, *np.linspace(low, high, 4)[1:3]} - {high} | {high * _MARGIN})
    ladder = [low, *ladder] if low == high else ladder
    moves_cell = has_stress and start.is_bulk and not start.cell.constraints
    conditions = []
    levels = np.unique(np.linspace(min(pressures), max(pressures), 3)) if moves_cell else [None]
    for index, pressure in enumerate(levels):
        cell = {} if pressure is None else {"pressure": pressure or ATMOSPHERE}
        where = f" at {pressure:g} GPa" if pressure else ""
        # The higher pressures share the temperatures, or a short round would hardly get through them.
        for temperature in (ladder, ladder[1:-1] or ladder[-1:], [ladder[0], ladder[-1]])[index]:
            share = 2.0 if temperature > high else 0.6 if temperature == low else 1.0
            name, settings = f"{temperature:.0f} K{where}", {"temperature": temperature} | cell
            conditions.append(Condition(name, start.cell, settings, share))
        if index == 1:
            continue
        hottest = conditions[-1].name
        if low < high:
            # A melt then passes through the supercooled liquid, which heating a crystal never reaches.
            ramp = {
                "temperature": ladder[-1],
                "final_temperature": (low + high) / 2 if start.is_bulk else low,
            }
            conditions.append(Condition(f"cooling{where}", hottest, ramp | cell, 1.5))
        # In a fixed cell, where it cannot boil.
        overheated = {"temperature": _OVERHEATED * high}
        has_voids = pressure is not None and pressure < _CLOSING_PRESSURE and not start.is_molecular
        conditions.append(Condition(f"overheated{where}", hottest, overheated, 1.5, False, has_voids))
    warm = {"temperature": low + _WARM * (high - low)}
    for name, cells in (("vacancy", start.vacancies()), ("surface", start.slabs())):
        if cells:
            conditions.append(Condition(f"warm {name}", cells[turn % len(cells)], warm, 0.7, False))
    return conditions


def _has_melted(frames: Sequence[Atoms]) -> bool:
    first, last = frames[0], frames[-1]
    moves = (last.get_scaled_positions(False) - first.get_scaled_positions(False)) @ last.cell.array
    travel = np.linalg.norm(moves, axis=1)
    return all(np.median(travel[last.numbers == each]) > _TRAVEL for each in set(last.numbers))


def _film(melt: Atoms) -> Atoms:
    """A copy with a gap through it.

    A large hot melt has voids, which a cell to label is too small for. A network that has seen no atom at the
    rim of one digs a hole there.
    """
    film = melt.copy()
    film.wrap()
    film.cell[2] *= 1 + _GAP * film.cell.reciprocal().lengths()[2]
    return film


def _interval(steps: int) -> int:
    return max(_INTERVAL, steps // (4 * _FRAMES))


def _time_limit(end: float, share: float, every: int) -> Callable[[], bool]:
    """Whether a run that asks `every` so many steps must stop. It has until the `end` of `time.monotonic`.

    A melt meets new counts of neighbors, and recording their kernels may take all of that. So it also gets
    enough steps to convince, if at its usual pace they take no more than its `share` of seconds.
    """
    times: list[float] = []

    def must_end() -> bool:
        times.append(time.monotonic())
        steps = (len(times) - 1) * every
        if steps < _FEWEST_STEPS or times[-1] <= end:
            return False
        pace = float(np.median(np.diff(times))) / every
        return steps >= _CONVINCING_STEPS or pace * _CONVINCING_STEPS > share

    return must_end


def _has_compiler() -> bool:
    with suppress(CompileError):
        return bool(find_compiler())
    return False


class Explorer:
    """For one student. `turn` counts the rounds that have explored before.

    It `trusts_uncertainty` once that is calibrated on frames of MD. Until then, only the grade stops a run.
    """

    def __init__(
        self, student: Potential, turn: int, random: np.random.Generator, trusts_uncertainty: bool = True
    ) -> None:
        self._student, self._turn, self._random = student, turn, random
        self._trusts_uncertainty = trusts_uncertainty
        self._calculator = MLPotCalculator(student, compile=True if _has_compiler() else "auto")
        self.runs: list[Run] = []
        self._steps = 0

    @property
    def incomplete(self) -> list[str]:
        """The names of the user's conditions that did not run to their end."""
        return [
            run.condition.name + " for lack of time" * (not run.lost)
            for run in self.runs
            if run.condition.is_typical and (run.lost or run.steps < min(self._steps, _CONVINCING_STEPS))
        ]

    def starts_among(self, starts: Sequence[Start]) -> list[Start]:
        first = self._turn * STARTS_PER_ROUND
        return [starts[(first + k) % len(starts)] for k in range(min(len(starts), STARTS_PER_ROUND))]

    def explore(self, conditions: Sequence[Condition], steps: int, seconds: float) -> Iterator[str]:
        """Gives each condition's name as it begins. Runs are cut short to share the `seconds`."""
        end, self._steps = time.monotonic() + seconds, steps
        # The first steps build the kernels, which must not use up the first run's share.
        self._run(conditions[0], _BUILDING_STEPS, lambda: False)
        for index, condition in enumerate(conditions):
            yield condition.name
            if isinstance(condition.start, str):
                before = next(run for run in self.runs[::-1] if run.condition.name == condition.start)
                if not before.frames:
                    continue
                # It has about as much time as that run, in which to reach the end of a ramp.
                ramps = "final_temperature" in condition.settings
                ramp = {"ramp_steps": max(before.steps, _FEWEST_STEPS)} if ramps else {}
                condition = condition._replace(start=before.frames[-1], settings=condition.settings | ramp)
                if condition.splits_melt and _has_melted(before.frames):
                    condition = condition._replace(name=FILM, start=_film(before.frames[-1]))
            now = time.monotonic()
            own_end = now + (end - now) / (len(conditions) - index)
            must_end = _time_limit(own_end, seconds / len(conditions), _interval(steps))
            self.runs.append(self._run(condition, steps, must_end))

    def _run(self, condition: Condition, steps: int, must_end: Callable[[], bool]) -> Run:
        run, every = Run(condition, [], []), _interval(steps)
        settings: dict[str, Any] = {"timestep": safe_timestep(condition.start), "max_grade": _LOST_GRADE}
        if "uncertainties" in self._calculator.implemented_properties:
            # Calibrated on a frame or two, it may be far too large everywhere, and end each run at once.
            settings["max_uncertainty"] = _LOST_UNCERTAINTY if self._trusts_uncertainty else np.inf
        while len(run.lost) < _ATTEMPTS and run.steps < steps:
            # In a perfect crystal, a run that is lost at once would give a label with no forces.
            atoms = shaken(condition.start, 0.01, self._random)
            own = {"seed": int(self._random.integers(2**31)), "steps": steps - run.steps}
            trial = trial_run(self._calculator, atoms, every, must_end, **settings | condition.settings | own)
            run.steps, later = run.steps + trial.steps, trial.frames[1:]
            is_known = set(atoms.numbers) <= set(self._student.elements or atoms.numbers)
            if is_known and not (trial.frames or trial.lost):
                raise InputError(f"the run at {condition.name} cannot begin: {trial.failure}")
            if trial.failure or trial.departure:
                run.lost.append(trial.lost or (later.pop() if later else atoms))
            run.frames += later
            if not (trial.failure or trial.departure) or not trial.frames:
                break
        # Only now is it known how far the run has got.
        run.frames = [run.frames[index] for index in spread(len(run.frames), _FRAMES)]
        return run

    def relaxed(self, start: Start) -> list[Atoms]:
        """The student's minima, which MD passes by, and from which properties at rest are computed."""
        subject, found = Subject(self._student), []
        defects = [*start.vacancies(0.25)[:1], *start.slabs()[self._turn % 3 :][:1]]
        moves_cell = start.phase == "crystal" and not start.cell.constraints and self._student.has_stress
        for atoms in (start.cell, *defects) if start.phase != "liquid" else ():
            with suppress(InputError):
                pressure = 0.0 if moves_cell and atoms is start.cell else None
                (end,) = subject.relaxed([start.shake(atoms, 0.05, self._random)], 0.02, pressure, steps=60)
                if nearest_distances(end).min() > 0.7 * nearest_distances(atoms).min():
                    found.append(start.shake(named(end, "relaxed"), 0.05, self._random))
        return found

    def held_out(self, count: int) -> list[Atoms]:
        """Frames at random, evenly over the user's conditions. They are no longer there to be picked."""
        typical, found = [run for run in self.runs if run.condition.is_typical and len(run.frames) > 1], []
        # The hottest first, and then by the golden ratio, so that even a few are spread.
        typical.sort(key=lambda run: -run.condition.settings["temperature"])
        for k in range(self._turn * count, (self._turn + 1) * count) if typical else ():
            if (run := typical[int(k * golden % 1 * len(typical))]).frames:
                frame = run.frames.pop(self._random.integers(len(run.frames)))
                found.append(named(frame, run.condition.name))
                found[-1].info["held_out"] = True
        return found

    def picked(self, count: int, *, at_random: bool = False) -> list[Atoms]:
        """Each run has its share, and more if it was lost: of uncertain frames, unlike each other."""
        queue = []
        for run in self.runs:
            share, offset = run.condition.share * (1 + bool(run.lost)), self._random.random()
            ordered = self._shuffled(run) if at_random else self._by_worth(run, count)
            queue += [
                ((k + offset) / share, named(each, run.condition.name)) for k, each in enumerate(ordered)
            ]
        return [atoms for _, atoms in sorted(queue, key=lambda each: each[0])[:count]]

    def _shuffled(self, run: Run) -> list[Atoms]:
        frames = [*run.lost, *run.frames]
        return [frames[index] for index in self._random.permutation(len(frames))]

    def _by_worth(self, run: Run, count: int) -> list[Atoms]:
        if "uncertainties" not in self._calculator.implemented_properties:
            return self._shuffled(run)
        scores = score_frames(self._calculator, (Frame(atoms, "") for atoms in run.frames))
        best = (run.frames[scores.indices[row]] for row in in_order_of_worth(scores, np.inf))
        return [*run.lost, *best][:count]
