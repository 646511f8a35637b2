"""A learning rate that follows whichever limit will end the run: the clock, the steps, or a stalled error."""

import logging
import math
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Timer

_logger = logging.getLogger("mlpot.training")

_WARM_UP = 0.02
# A run has stalled if doubling its steps has not brought the validation error down to this share.
_IMPROVEMENT = 0.99
# Before these, a stall is more likely a noisy validation set or a slow start.
_FEWEST_STEPS, _FEWEST_EPOCHS = 2000, 100
# The learning rate then falls to zero over this share of the steps so far.
_ANNEALING = 0.5


def time_limit(trainer: pl.Trainer) -> tuple[float, float] | None:
    """The seconds used and the seconds allowed. Both are restored with a checkpoint."""
    for timer in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(timer, Timer) and (remaining := timer.time_remaining()) is not None:
            used = timer.time_elapsed()
            return used, used + remaining
    return None


def local_progress(trainer: pl.Trainer, paused: float = 0.0) -> float:
    """From 0 to 1. It stands still for `paused` seconds, as while a graph is compiled."""
    fractions = []
    if limit := time_limit(trainer):
        fractions.append((limit[0] - paused) / (limit[1] - paused) if limit[1] > paused else 1.0)
    if 0 < (steps := trainer.estimated_stepping_batches) < math.inf:
        fractions.append((trainer.global_step + 0.5) / steps)
    # With no limit at all, the rate stays at its peak.
    return max(0.0, min(1.0, max(fractions, default=_WARM_UP)))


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


class EarlyAnnealing(pl.Callback):
    """Ends a run that only the clock limits, once more passes over the data would only overfit."""

    def __init__(self) -> None:
        self._best_error, self._best_step, self._scheduled = math.inf, 0, 0.0
        # The step and the progress at which it began.
        self._start: list[float] | None = None

    @property
    def state_key(self) -> str:
        """Its name in checkpoints."""
        return "EarlyCooling"

    def progress(self, step: int, scheduled: float) -> float:
        """From 0 to 1, where the trainer's limits alone would give `scheduled`."""
        self._scheduled = scheduled
        if self._start is None:
            return scheduled
        first, progress = self._start
        return min(1.0, max(scheduled, progress + (1 - progress) * (step - first) / (_ANNEALING * first)))

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        metrics, step = trainer.callback_metrics, trainer.global_step
        # The energy's error is far noisier, and is left until late in the run.
        error = metrics.get("validation_forces_mae", metrics.get("validation_loss"))
        if error is None or trainer.sanity_checking or self._start is not None:
            return
        if error < _IMPROVEMENT * self._best_error:
            self._best_error, self._best_step = error.item(), step
        elif step >= max(2 * self._best_step, _FEWEST_STEPS) and trainer.current_epoch >= _FEWEST_EPOCHS:
            by_clock = time_limit(trainer) and trainer.max_steps == -1 and trainer.max_epochs in (None, -1)
            if by_clock and (1 + _ANNEALING) * self._scheduled < 1:
                self._start = [step, self._scheduled]
                _logger.info(
                    "The validation error has not fallen since step %d: finishing early", self._best_step
                )

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if self._start is not None and trainer.global_step >= (1 + _ANNEALING) * self._start[0]:
            trainer.should_stop = True

    def forget_best(self) -> None:
        self._best_error = math.inf

    def state_dict(self) -> dict[str, Any]:
        return {"best": [self._best_error, self._best_step], "start": self._start}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        (self._best_error, self._best_step), self._start = state_dict["best"], state_dict["start"]
