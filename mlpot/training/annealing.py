"""Ending a run early once more passes over the data would only overfit."""

import logging
import math
from typing import Any

import pytorch_lightning as pl

from mlpot.training.schedule import time_limit

_logger = logging.getLogger("mlpot.training")

# A run has stalled if doubling its steps has not brought the validation error down to this share.
_IMPROVEMENT = 0.99
# Before these, a stall is more likely a noisy validation set or a slow start.
_FEWEST_STEPS, _FEWEST_EPOCHS = 2000, 100
# The learning rate then falls to zero over this share of the steps so far.
_ANNEALING = 0.5


class EarlyAnnealing(pl.Callback):
    """For a run that only the clock limits. One that is given its steps or epochs takes them all."""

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
