"""A run that is made to see what happens, and whose failure is a finding like any other."""

import signal
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from ase import Atoms

from mlpot.errors import MLPotError
from mlpot.serving.calculator import MLPotCalculator
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.md.monitor import TooUncertain
from mlpot.simulation.md.run import Run
from mlpot.simulation.md.settings import Settings

ATMOSPHERE = Settings.pressure
# In fs for a mass of 1 u. The fastest vibration then takes twenty steps or more.
_STEP_OF_HYDROGEN, _LONGEST_STEP = 0.5, 4.0


class Trial(NamedTuple):
    frames: list[Atoms]  # from step 0 on, each with the potential's results
    steps: int  # how many it has made
    failure: str | None  # why the run gave up
    departure: str | None  # how it boiled, collapsed or fell apart, which also ends it
    doubt: str | None  # how it left the training data
    lost: Atoms | None  # the frame that was too uncertain, if that is the failure


def safe_timestep(atoms: Atoms) -> float:
    """In fs, from the lightest atom."""
    return round(min(_STEP_OF_HYDROGEN * atoms.get_masses().min() ** 0.5, _LONGEST_STEP), 1)


def trial_run(
    calculator: MLPotCalculator,
    start: Atoms,
    every: int,
    must_end: Callable[[], bool] = lambda: False,
    **settings: Any,
) -> Trial:
    """With a frame `every` so many steps, at which `must_end` is asked. `settings` are `mlpot.md`'s."""
    frames: list[Atoms] = []
    run = failure = lost = None

    def keep(frame: Atoms) -> bool:
        frames.append(frame)
        return must_end() or (run is not None and "start" in run.departures)

    with warnings.catch_warnings(action="ignore"):
        try:
            run = Run(Inputs(calculator, start), settings, None)
            run.finish([(keep, every)])
        except MLPotError as error:
            failure = str(error)
            if isinstance(error.__cause__, TooUncertain):
                lost = start.copy() if run is None else run.monitor.snapshot(run.step + 1)
    if run is not None and run.signal:
        signal.raise_signal(run.signal)
    found = {} if run is None else run.departures
    return Trial(
        frames, 0 if run is None else run.step, failure, found.get("start"), found.get("training data"), lost
    )
