"""A learning rate that follows whichever limit will end the run: the clock or the steps."""

import math

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Timer

_WARM_UP = 0.02


def local_progress(trainer: pl.Trainer) -> float:
    """From 0 to 1. Both the timer and the step count are restored with a checkpoint."""
    fractions = []
    for timer in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(timer, Timer) and (remaining := timer.time_remaining()) is not None:
            fractions.append(timer.time_elapsed() / max(timer.time_elapsed() + remaining, 1e-9))
    if 0 < trainer.estimated_stepping_batches < math.inf:
        fractions.append((trainer.global_step + 0.5) / trainer.estimated_stepping_batches)
    # With no limit at all, the rate stays at its peak.
    return min(1.0, max(fractions, default=_WARM_UP))


def run_progress(trainer: pl.Trainer) -> float:
    """The first process's progress: clocks differ between processes, and their weights must not."""
    return trainer.strategy.broadcast(local_progress(trainer))


def rate_factor(progress: float) -> float:
    """A short linear rise to 1, then a linear fall to 0."""
    return min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
