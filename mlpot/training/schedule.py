"""A learning rate that follows whichever limit will end the run: the clock or the steps."""

import math

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Timer

_WARM_UP = 0.02


def time_limit(trainer: pl.Trainer) -> tuple[float, float] | None:
    """The seconds used and the seconds allowed. Both are restored with a checkpoint."""
    for timer in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(timer, Timer) and (remaining := timer.time_remaining()) is not None:
            return timer.time_elapsed(), timer.time_elapsed() + remaining
    return None


def local_progress(trainer: pl.Trainer, paused: float = 0.0) -> float:
    """From 0 to 1. It stands still for `paused` seconds, as while a graph is compiled."""
    fractions = []
    if limit := time_limit(trainer):
        fractions.append((limit[0] - paused) / (limit[1] - paused) if limit[1] > paused else 1.0)
    if 0 < trainer.estimated_stepping_batches < math.inf:
        fractions.append((trainer.global_step + 0.5) / trainer.estimated_stepping_batches)
    # With no limit at all, the rate stays at its peak.
    return max(0.0, min(1.0, max(fractions, default=_WARM_UP)))


def run_progress(trainer: pl.Trainer, paused: float) -> float:
    """The first process's progress: clocks differ between processes, and their weights must not."""
    return trainer.strategy.broadcast(local_progress(trainer, paused))


def seconds_left(trainer: pl.Trainer, seconds_per_step: float) -> float:
    by_steps = (trainer.estimated_stepping_batches - trainer.global_step) * seconds_per_step
    limit = time_limit(trainer)
    return min(
        by_steps if trainer.estimated_stepping_batches > 0 else math.inf,
        limit[1] - limit[0] if limit else math.inf,
    )


def rate_factor(progress: float) -> float:
    """A short linear rise to 1, then a linear fall to 0."""
    return min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))


def energy_factor(progress: float) -> float:
    """On the energy's weight. A frame has one energy, so its gradient is noisy, and is best left late."""
    return 0.2 + 0.8 * progress**2
