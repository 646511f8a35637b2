"""The options of `mlpot.learn`, checked."""

import math
import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import numpy as np

from mlpot.errors import InputError
from mlpot.simulation.options import flag

_FEWEST_LABELS = 10


@dataclass
class Settings:
    """`mlpot.learn` describes each. The first two become lists, and `max_time` seconds or infinity."""

    temperature: Any = 300.0
    pressure: Any = 0.0
    max_labels: int = 400
    max_time: Any = None
    tolerance: float = 0.01
    phase: Literal["crystal", "liquid", "slab", "molecule"] | None = None
    preset: Literal["tiny", "fast", "accurate"] | None = None
    cutoff: float | None = None
    selection: Literal["uncertain", "random"] = "uncertain"
    seed: int = 0
    workers: int = 1
    skip_missing: bool = False

    def __post_init__(self) -> None:
        self.temperature, self.pressure = (
            _numbers(name, getattr(self, name)) for name in ("temperature", "pressure")
        )
        self.max_time = _seconds(self.max_time)
        if min(self.temperature) <= 0:
            raise InputError(f"--temperature is in K and must be above zero, not {min(self.temperature):g}")
        for name, least in {"max_labels": _FEWEST_LABELS, "tolerance": 0, "seed": 0, "workers": 1}.items():
            if not getattr(self, name) >= least:
                raise InputError(f"{flag(name)} must be at least {least}, not {getattr(self, name)}")
        if self.cutoff is not None and not 0 < self.cutoff < math.inf:
            raise InputError(f"--cutoff must be a positive number of Å, not {self.cutoff}")


def _numbers(name: str, given: Any) -> list[float]:
    try:
        numbers = np.array(given, float).ravel()
    except (TypeError, ValueError):
        numbers = np.empty(0)
    if not len(numbers) or not np.isfinite(numbers).all():
        raise InputError(f"{flag(name)} must be a number, or the two ends of a range, not {given!r}")
    return sorted(set(numbers.tolist()))


def _seconds(given: Any) -> float:
    if isinstance(given, timedelta):
        given = given.total_seconds()
    if isinstance(given, str) and re.fullmatch(r"\d+(:\d+){3}", given):
        given = np.dot([86400, 3600, 60, 1], list(map(int, given.split(":"))))
    try:
        seconds = math.inf if given is None else float(given)
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds > 0:
        raise InputError(f"--max-time must be a positive number of seconds, or DD:HH:MM:SS, not {given!r}")
    return seconds
