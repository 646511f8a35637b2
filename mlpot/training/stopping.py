"""Signals and a diverged loss, turned into a stop that all ranks make at the same step."""

import math
import signal
from collections.abc import Callable
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import Tensor

from mlpot.core.potential import Potential
from mlpot.errors import MLPotError
from mlpot.signals import StopRequest
from mlpot.training.moments import finds_axes

# Above every signal's number, so that it wins where ranks have different causes.
DIVERGED = 1000


class TrainingStopped(MLPotError):
    """Ctrl-C, SIGTERM or a loss that is not finite ended a run. Its best weights are kept.

    Attributes:
        model_step: The step that those weights are from; 0 if they are untrained.
        checkpoint: The file to resume from, if there is one.
        potential: The model with those weights.
    """

    def __init__(
        self,
        message: str,
        model_step: int = 0,
        checkpoint: Path | None = None,
        potential: Potential | None = None,
    ) -> None:
        super().__init__(message)
        self.model_step, self.checkpoint, self.potential = model_step, checkpoint, potential


def describe_stop(cause: int, step: int) -> str:
    if cause == DIVERGED:
        return f"the loss is not finite at step {step}: try a lower learning_rate"
    return f"stopped by {'Ctrl-C' if cause == signal.SIGINT else signal.Signals(cause).name} at step {step}"


class StopSignals(StopRequest, pl.Callback):
    """Notes signals while training runs. Lightning's own SIGTERM handler can leave ranks out of step.

    A lone process on an accelerator does not wait for each loss. It notes the first that is not finite on the
    device, and makes all gradients NaN from then on, which the optimizer passes over.
    """

    def __init__(self) -> None:
        super().__init__()
        # On the device: the step of that loss, or infinity.
        self._diverged_at: Tensor | None = None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # However the run ends, Lightning's teardown puts back the handlers that it found.
        self.__enter__()
        if trainer.received_sigterm:
            self.signal = signal.SIGTERM

    on_sanity_check_start = on_train_start

    def loss_or_cause(
        self, trainer: pl.Trainer, compute: Callable[[], Tensor], is_slow: bool
    ) -> Tensor | int:
        """The loss; or, on every rank if any has one, the cause to stop: a signal's number or DIVERGED.

        A signal cuts `compute` short if it `is_slow`, as when it compiles: a queue soon follows with SIGKILL.
        """
        loss = None
        try:
            self.may_abandon = is_slow
            loss = None if self.signal else compute()
            self.may_abandon = False
        except (KeyboardInterrupt, Exception):
            self.may_abandon = False
            # Ctrl-C also reaches a compiler or a wrapped program, whose failure is then no news.
            if not self.signal:
                raise
        if self.signal and is_slow and trainer.strategy.launcher and trainer.local_rank == 0:
            trainer.strategy.launcher.kill(signal.SIGTERM)
        cause = int(self.signal or 0)
        # With several ranks, Lightning itself waits for the device at every step.
        if loss is not None and not loss.is_cpu and trainer.world_size == 1:
            loss = self._watched(loss, trainer.global_step)
        elif not cause and (loss is None or not math.isfinite(loss.item())):
            cause = DIVERGED
        if (cause or finds_axes(trainer.global_step + 1)) and self.diverged_at() is not None:
            cause = DIVERGED
        if trainer.world_size > 1:
            shared = torch.tensor(cause, device=trainer.strategy.root_device)
            torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
            cause = int(shared)
        return cause if cause or loss is None else loss

    def diverged_at(self) -> int | None:
        """The first step whose loss was not finite and was let pass, if any. This waits for the device."""
        step = math.inf if self._diverged_at is None else self._diverged_at.item()
        return int(step) if step < math.inf else None

    def _watched(self, loss: Tensor, step: int) -> Tensor:
        now = loss.new_full((), step, dtype=torch.float64).masked_fill_(loss.isfinite(), math.inf)
        self._diverged_at = now if self._diverged_at is None else self._diverged_at.minimum(now)
        return loss * torch.ones_like(loss).masked_fill_(self._diverged_at < math.inf, math.nan)
