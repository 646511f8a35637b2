"""Telling a run's steady speed from the time that went into compiling and other start-up."""

import time

from mlpot.serving.evaluator import Evaluator
from mlpot.simulation.md.report import ns_per_day

# No build is as quick, so after a quicker step there is no need to look for one.
_QUICKER_THAN_A_BUILD = 5e-4


class Stopwatch:
    """Each lap counts as compiling if anything was built in it, as start-up, or as a step.

    Eager steps before a term is first compiled are start-up too, which shows only once it is.

    Args:
        began: When the start-up did, by `time.monotonic()`.
    """

    def __init__(self, evaluator: Evaluator, began: float | None) -> None:
        self._evaluator, self._built, self._last = evaluator, evaluator.builds(), time.monotonic()
        self._compiling, self._starting = 0.0, 0.0 if began is None else self._last - began
        self._steps, self._stepping = 0, 0.0

    def lap(self, steps: int) -> float:
        """Count the time since the last lap, in which 0 or 1 steps were made. Gives `time.monotonic()`."""
        now = time.monotonic()
        seconds, self._last = now - self._last, now
        if seconds > _QUICKER_THAN_A_BUILD and (built := self._evaluator.builds()) != self._built:
            if any(new and not old for new, old in zip(built, self._built, strict=True)):
                self._starting, self._steps, self._stepping = self._starting + self._stepping, 0, 0.0
            self._built, self._compiling = built, self._compiling + seconds
        elif steps:
            self._steps, self._stepping = self._steps + steps, self._stepping + seconds
        else:
            self._starting += seconds
        return now

    def line(self, timestep: float) -> str:
        """With steps of `timestep` fs."""
        apart = f"{self._compiling:.1f} s of compiling and {self._starting:.1f} s of other start-up"
        if not self._steps:
            return f"No steady speed yet, after {apart}"
        rate = self._steps / max(self._stepping, 1e-9)
        eager = ", not compiled" * (not any(self._built))
        digits = ",.0f" if rate >= 100 else ".3g"
        return (
            f"Steady speed: {ns_per_day(rate * timestep, 1.0)} ({rate:{digits}} steps/s over {self._steps:,} "
            f"steps{eager}), apart from {apart}"
        )
