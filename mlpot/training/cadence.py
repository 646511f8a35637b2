"""When `mlpot fit` validates and checkpoints: by steps, since an epoch may take a blink or a day."""

import math
import sys
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint

# Up to each step, the interval. A run that the clock ends may turn out short, so they start small.
_INTERVALS = ((20, 10), (250, 50), (2000, 250), (math.inf, 1000))


def is_due(step: int, total: float) -> bool:
    """Whether to validate after `step` of `total` steps, which is negative or infinite if unknown."""
    interval = next(interval for last, interval in _INTERVALS if step <= last)
    if 0 < total < math.inf:
        interval = min(interval, math.ceil(total / 10))
    return step % interval == 0 or step == total


class StepCadence(pl.Callback):
    """For a trainer whose `check_val_every_n_epoch` is None, which also validates when its time is up."""

    def __init__(self) -> None:
        self._step = 0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._step, trainer.val_check_batch = trainer.global_step, sys.maxsize

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        # While gradients accumulate, the step stands still.
        has_stepped, self._step = trainer.global_step > self._step, trainer.global_step
        due = has_stepped and is_due(self._step, trainer.estimated_stepping_batches)
        trainer.val_check_batch = 1 if due else sys.maxsize


class LatestCheckpoint(Checkpoint):
    """One file, replaced after each validation, when one would be due without any, and at the end."""

    def __init__(self) -> None:
        self._step = 0
        self._has_validated = False

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._step, self._has_validated = trainer.global_step, False

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._has_validated = True

    def on_before_backward(self, trainer: pl.Trainer, pl_module: Any, loss: Any) -> None:
        # Not sooner: only now are the weights known to give a finite loss.
        has_stepped, self._step = trainer.global_step > self._step, trainer.global_step
        if has_stepped and (self._has_validated or is_due(self._step, trainer.estimated_stepping_batches)):
            self._has_validated = False
            pl_module.write_checkpoint()

    def on_train_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        pl_module.write_checkpoint()
