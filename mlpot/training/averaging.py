"""A moving average of the trained weights, and the best such average so far."""

import math
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from mlpot.errors import InputError
from mlpot.training.threads import one_thread

_STEPS_PER_UPDATE = 10
_WINDOW = 0.01  # of the steps so far
# Validation sets are small and noisy, so earlier weights win only with this share of the last loss, or less.
_CLEARLY_BETTER = 0.8

Weights = dict[str, Tensor]


class WeightAveraging(pl.Callback):
    """Validation sees the average. Weights change in place: the optimizer and compiled graphs hold them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._averaged: Weights = {}
        self._best: Weights = {}
        # The optimizer's own weights, while the model holds others.
        self._raw: Weights = {}
        self._averaged_step = self._best_step = 0
        self._best_loss = self._last_loss = math.inf

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for stored in (self._averaged, self._best, self._raw):
            if stored and stored.keys() != self._trained().keys():
                raise InputError("the checkpoint trained other parameters: use the options that wrote it")
            stored.update({name: tensor.to(pl_module.device) for name, tensor in stored.items()})
        self._restore_raw()
        self._averaged = self._averaged or self._snapshot()

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        step = trainer.global_step
        if step < _STEPS_PER_UPDATE or step % _STEPS_PER_UPDATE == 0:
            # Only weights that have just given a finite loss, so the average is always safe to fall back on.
            with one_thread():
                is_finite, new = loss.isfinite(), self._average_at(step)
                self._averaged = {name: new[name].where(is_finite, self._averaged[name]) for name in new}
            self._averaged_step = step

    def on_validation_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if _is_training(trainer):
            self._lend(self._average_at(trainer.global_step))

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if _is_training(trainer):
            self._restore_raw()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if _is_training(trainer) and "validation_loss" in trainer.callback_metrics:
            self._last_loss = (
                trainer.callback_metrics["validation_loss"].nan_to_num(math.inf, math.inf).item()
            )
            if self._last_loss < self._best_loss:
                self._best_loss, self._best_step = self._last_loss, trainer.global_step
                self._best = self._average_at(trainer.global_step)

    def finish(self, step: int) -> int:
        """Give the model its final weights after `step` steps, and return the step that they are from."""
        self._restore_raw()
        weights = self._average_at(step)
        is_finite = all(tensor.isfinite().all() for tensor in weights.values())
        if not is_finite or self._best_loss < _CLEARLY_BETTER * self._last_loss:
            weights, step = self._safest()
        self._lend(weights)
        return step

    def retreat(self) -> int:
        """Forget weights that have diverged, and return the step of those that take their place."""
        self._averaged, step = self._safest()
        self._last_loss = self._best_loss
        self._assign(self._averaged)
        return step

    def forget_best(self) -> None:
        self._best, self._best_step, self._best_loss, self._last_loss = {}, 0, math.inf, math.inf

    def state_dict(self) -> dict[str, Any]:
        return {
            "raw": self._raw or self._snapshot(),
            "averaged": self._averaged,
            "best": self._best,
            "steps": [self._averaged_step, self._best_step],
            "losses": [self._last_loss, self._best_loss],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._raw, self._averaged, self._best = (dict(state_dict[key]) for key in ("raw", "averaged", "best"))
        self._averaged_step, self._best_step = state_dict["steps"]
        self._last_loss, self._best_loss = state_dict["losses"]

    def _safest(self) -> tuple[Weights, int]:
        return (self._best, self._best_step) if self._best else (self._averaged, self._averaged_step)

    def _average_at(self, step: int) -> Weights:
        """With the present weights taken in. Nothing is stored, so validating does not change the run."""
        share = min(1.0, (step - self._averaged_step) / max(1.0, _WINDOW * step))
        return {name: self._averaged[name].lerp(tensor, share) for name, tensor in self._trained().items()}

    def _trained(self) -> Weights:
        return {name: p.detach() for name, p in self._module.named_parameters() if p.requires_grad}

    def _snapshot(self) -> Weights:
        return {name: tensor.clone() for name, tensor in self._trained().items()}

    def _assign(self, weights: Weights) -> None:
        for name, tensor in self._trained().items():
            tensor.copy_(weights[name])

    def _lend(self, weights: Weights) -> None:
        self._raw = self._snapshot()
        self._assign(weights)

    def _restore_raw(self) -> None:
        if self._raw:
            self._assign(self._raw)
        self._raw = {}


def _is_training(trainer: pl.Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking
