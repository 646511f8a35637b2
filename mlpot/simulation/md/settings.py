"""The options of a run: their defaults, their checks, and which of them a restart may change."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

from mlpot.errors import InputError
from mlpot.simulation.options import flag

# In eV/Å: the strength of a bond. The worst atom of a sound silicon melt passes 1 now and then.
DEFAULT_MAX_UNCERTAINTY = 5.0
# Extrapolation grades, of one atom and of most. Past either, forces are off by a quarter or more.
DEFAULT_MAX_GRADE, DEFAULT_MAX_MEDIAN_GRADE = 30.0, 8.0
# Up to 1% of familiar atoms have a grade above 1, and so has nearly every frame of a large system.
DEFAULT_SAVED_GRADE = 2.0

# These leave the trajectory as it is, and so may change at a restart.
_LIMITS = ("max_temperature", "max_uncertainty", "max_grade", "save_uncertain")
_ADJUSTABLE = ("steps", *_LIMITS, "uncertain_every", "checkpoint_seconds")
_ONLY_FOR = {
    "final_temperature": ("nvt", "npt"),
    "thermostat": ("nvt",),
    "thermostat_time": ("nvt", "npt"),
    "pressure": ("npt",),
    "barostat": ("npt",),
    "barostat_time": ("npt",),
}
_INTERVALS = ("log_every", "trajectory_every", "uncertain_every")
_POSITIVE = ("timestep", "thermostat_time", "barostat_time", *_INTERVALS)
_NOT_NEGATIVE = ("temperature", "final_temperature", "steps", "seed", "checkpoint_seconds")
# Lighter atoms than this, in u, are hydrogen, whose bonds vibrate in 10 fs.
_HYDROGEN_MASS = 3.5


@dataclass(frozen=True)
class Settings:
    """`mlpot.md` describes each. They are stored under these names in the restart file."""

    ensemble: Literal["nve", "nvt", "npt"] = "nvt"
    steps: int = 10_000
    timestep: float = 1.0  # fs
    temperature: float = 300.0  # K
    final_temperature: float | None = None  # K; None for no ramp
    ramp_steps: int | None = None  # apart from `steps`, since a restart may change those
    thermostat: Literal["langevin", "bussi"] = "langevin"
    thermostat_time: float = 100.0  # fs
    pressure: float = 1.01325e-4  # GPa
    barostat: Literal["isotropic", "full", "abc", "ab", "ac", "bc", "a", "b", "c"] = "isotropic"
    barostat_time: float = 1000.0  # fs
    seed: int = 0
    new_velocities: bool = False
    log_every: int = 10
    trajectory_every: int = 100
    # A grade, or None. As a float, the check of the options would turn a user's True into a grade of 1.
    save_uncertain: Any = None
    uncertain_every: int = 100
    checkpoint_seconds: float = 30.0
    max_temperature: float | None = None  # K; None for one that follows from the start
    max_uncertainty: float | None = None  # eV/Å
    max_grade: float | None = None  # None for both defaults

    def __post_init__(self) -> None:
        for name in (*_POSITIVE, *_NOT_NEGATIVE, "pressure"):
            if not math.isfinite(getattr(self, name) or 0):
                raise InputError(f"{flag(name)} must be a finite number, not {getattr(self, name)}")
        for name in (*_POSITIVE, "ramp_steps", *_LIMITS):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise InputError(f"{flag(name)} must be above zero, not {getattr(self, name):g}")
        for name in _NOT_NEGATIVE:
            if (getattr(self, name) or 0) < 0:
                raise InputError(f"{flag(name)} must not be negative, as {getattr(self, name):g} is")
        if self.temperature == 0 and self.rescales_velocities:
            raise InputError("--temperature must be above zero, but for NVE and the Langevin thermostat")
        if self.final_temperature == 0 and self.rescales_velocities:
            raise InputError("--final-temperature must be above zero, but for the Langevin thermostat")
        if self.ramp_steps is not None and self.final_temperature is None:
            raise InputError("--ramp-steps needs a --final-temperature")
        for name in ("thermostat_time", "barostat_time"):
            if self.ensemble in _ONLY_FOR[name] and getattr(self, name) < 2 * self.timestep:
                raise InputError(
                    f"{flag(name)} is in fs, and {getattr(self, name):g} is too short for steps of "
                    f"{self.timestep:g} fs"
                )

    def target_temperature(self, step: int) -> float:
        """In K: the thermostat's, on the way from the step before to this one."""
        if self.final_temperature is None or self.ramp_steps is None:
            return self.temperature
        share = min(step / self.ramp_steps, 1.0)
        return (1 - share) * self.temperature + share * self.final_temperature

    @property
    def highest_temperature(self) -> float:
        """In K, of all targets."""
        return max(self.temperature, self.final_temperature or 0.0)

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
    settings = _applicable(Settings(**defaults | _with_saved_grade(given)), given)
    if settings.final_temperature is None or settings.ramp_steps is not None:
        return settings
    if settings.steps == 0:
        raise InputError("--final-temperature needs --steps or --ramp-steps above zero")
    return replace(settings, ramp_steps=settings.steps)


def continued_settings(stored: Settings, given: dict[str, Any]) -> Settings:
    """What is left out stays as it was, and what would change the trajectory is refused."""
    for name, value in given.items():
        if name not in _ADJUSTABLE and value != getattr(stored, name):
            raise InputError(
                f"{flag(name)} was {getattr(stored, name)} in this run, and cannot become {value}. "
                "Leave it out, or start a new run from the last frame with another --output."
            )
    return _applicable(replace(stored, **_with_saved_grade(given)), given)


def _with_saved_grade(given: dict[str, Any]) -> dict[str, Any]:
    """True means what the flag does with no value, and False is the same as leaving it out."""
    others = dict(given)
    grade = others.pop("save_uncertain", False)
    if not isinstance(grade, Real):
        raise InputError(f"--save-uncertain must be an extrapolation grade or True, not {grade!r}")
    if grade is False:
        return others
    return others | {"save_uncertain": DEFAULT_SAVED_GRADE if grade is True else float(grade)}


def _applicable(settings: Settings, given: dict[str, Any]) -> Settings:
    for name, ensembles in _ONLY_FOR.items():
        if name in given and settings.ensemble not in ensembles:
            raise InputError(f"{flag(name)} does not apply to --ensemble {settings.ensemble}")
    if "uncertain_every" in given and settings.save_uncertain is None:
        raise InputError("--uncertain-every needs --save-uncertain")
    return settings
