"""Choosing the frames of a run that are worth labelling."""

import numpy as np
from ase import Atoms

from mlpot.serving.estimates import with_estimates
from mlpot.simulation.md.monitor import Monitor

# Sets its arrays apart from the integrator's in the restart file.
_PREFIX = "uncertain_"


class UncertainFrames:
    """Gives the worst frame of each stretch of steps, with its estimates and without labels.

    A stretch begins at a step whose grade is above the limit. Fixed boundaries would cut some collisions in
    two, and give two frames of each.

    Args:
        limit: An extrapolation grade.
        length: Of a stretch, in steps.
    """

    def __init__(self, monitor: Monitor, limit: float, length: int) -> None:
        self._monitor, self._limit, self._length = monitor, limit, length
        # The worst frame of the stretch so far, and the stretch's first step. Empty between stretches.
        self._held: dict[str, np.ndarray] = {}

    def look(self, step: int) -> list[Atoms]:
        """At the step that was checked last. Gives the frame of a stretch that ends there."""
        grades, held = self._monitor.grades, self._held
        if grades is not None and grades.max() > (held["grades"].max() if held else self._limit):
            self.hold(step)
        return self.release() if self._held and step + 1 >= self._held["first"] + self._length else []

    def hold(self, step: int) -> None:
        """Take the atoms as they are now for the worst of their stretch."""
        frame = self._monitor.frame(step)
        held = {"first": self._held.get("first", step), "step": step, "cell": frame.cell.array}
        held |= {name: frame.arrays.get(name) for name in ("positions", "momenta", "uncertainties")}
        held["grades"] = frame.arrays.get("extrapolation_grades")
        self._held = {name: np.array(value) for name, value in held.items() if value is not None}

    def release(self) -> list[Atoms]:
        """End the stretch. Gives its frame, or none if there was no stretch."""
        held, self._held = self._held, {}
        if not held:
            return []
        frame = self._monitor.bare_frame(int(held["step"]), held["positions"], held["momenta"], held["cell"])
        return [with_estimates(frame, held.get("uncertainties"), held.get("grades"))]

    def state(self) -> dict[str, np.ndarray]:
        return {_PREFIX + name: array for name, array in self._held.items()}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self._held = {name.removeprefix(_PREFIX): state[name] for name in state if name.startswith(_PREFIX)}
