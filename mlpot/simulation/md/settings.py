"""The options of a run: their defaults, their checks, and which of them a restart may change."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from mlpot.errors import InputError
from mlpot.simulation.options import flag

# In eV/Å: the strength of a bond. The worst atom of a sound silicon melt passes 1 now and then.
DEFAULT_MAX_UNCERTAINTY = 5.0
# Extrapolation grades, of one atom and of most. Past either, forces are off by a quarter or more.
DEFAULT_MAX_GRADE, DEFAULT_MAX_MEDIAN_GRADE = 30.0, 8.0

# These leave the trajectory as it is, and so may change at a restart.
_ADJUSTABLE = ("steps", "max_temperature", "max_uncertainty", "max_grade", "checkpoint_seconds")
_ONLY_FOR = {
    "thermostat": ("nvt",),
    "thermostat_time": ("nvt", "npt"),
    "pressure": ("npt",),
    "barostat": ("npt",),
    "barostat_time": ("npt",),
}
_POSITIVE = ("timestep", "thermostat_time", "barostat_time", "log_every", "trajectory_every")
_NOT_NEGATIVE = ("temperature", "steps", "seed", "checkpoint_seconds")
# Lighter atoms than this, in u, are hydrogen, whose bonds vibrate in 10 fs.
_HYDROGEN_MASS = 3.5


@dataclass(frozen=True)
class Settings:
    """`mlpot.md` describes each. They are stored under these names in the restart file."""

    ensemble: Literal["nve", "nvt", "npt"] = "nvt"
    steps: int = 10_000
    timestep: float = 1.0  # fs
    temperature: float = 300.0  # K
    thermostat: Literal["langevin", "bussi"] = "langevin"
    thermostat_time: float = 100.0  # fs
    pressure: float = 1.01325e-4  # GPa
    barostat: Literal["isotropic", "full", "abc", "ab", "ac", "bc", "a", "b", "c"] = "isotropic"
    barostat_time: float = 1000.0  # fs
    seed: int = 0
    new_velocities: bool = False
    log_every: int = 10
    trajectory_every: int = 100
    checkpoint_seconds: float = 30.0
    max_temperature: float | None = None  # K; None for one that follows from the start
    max_uncertainty: float | None = None  # eV/Å
    max_grade: float | None = None  # None for both defaults

    def __post_init__(self) -> None:
        for name in (*_POSITIVE, *_NOT_NEGATIVE, "pressure"):
            if not math.isfinite(getattr(self, name)):
                raise InputError(f"{flag(name)} must be a finite number, not {getattr(self, name)}")
        for name in (*_POSITIVE, "max_temperature", "max_uncertainty", "max_grade"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise InputError(f"{flag(name)} must be above zero, not {getattr(self, name):g}")
        for name in _NOT_NEGATIVE:
            if getattr(self, name) < 0:
                raise InputError(f"{flag(name)} must not be negative, as {getattr(self, name):g} is")
        if self.temperature == 0 and self.rescales_velocities:
            raise InputError("--temperature must be above zero, but for NVE and the Langevin thermostat")
        for name in ("thermostat_time", "barostat_time"):
            if self.ensemble in _ONLY_FOR[name] and getattr(self, name) < 2 * self.timestep:
                raise InputError(
                    f"{flag(name)} is in fs, and {getattr(self, name):g} is too short for steps of "
                    f"{self.timestep:g} fs"
                )

    @property
    def is_langevin(self) -> bool:
        return self.ensemble == "nvt" and self.thermostat == "langevin"

    @property
    def moving_axes(self) -> list[bool]:
        return [self.barostat in ("isotropic", "full") or axis in self.barostat for axis in "abc"]

    @property
    def rescales_velocities(self) -> bool:
        return self.ensemble != "nve" and not self.is_langevin


def new_settings(given: dict[str, Any], lightest_mass: float) -> Settings:
    """`given` holds only the options that the user has typed."""
    defaults: dict[str, Any] = {
        "ensemble": "npt" if "pressure" in given else Settings.ensemble,
        "timestep": 0.5 if lightest_mass < _HYDROGEN_MASS else Settings.timestep,
    }
    return _applicable(Settings(**defaults | given), given)


def continued_settings(stored: Settings, given: dict[str, Any]) -> Settings:
    """What is left out stays as it was, and what would change the trajectory is refused."""
    for name, value in given.items():
        if name not in _ADJUSTABLE and value != getattr(stored, name):
            raise InputError(
                f"{flag(name)} was {getattr(stored, name)} in this run, and cannot become {value}. "
                "Leave it out, or start a new run from the last frame with another --output."
            )
    return _applicable(replace(stored, **given), given)


def _applicable(settings: Settings, given: dict[str, Any]) -> Settings:
    for name, ensembles in _ONLY_FOR.items():
        if name in given and settings.ensemble not in ensembles:
            raise InputError(f"{flag(name)} does not apply to --ensemble {settings.ensemble}")
    return settings
