"""Signals and a diverged loss, turned into a stop that all ranks make at the same step."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from mlpot.core.potential import Potential
from mlpot.errors import MLPotError

# Above every signal's number, so that it wins where ranks have different causes.
DIVERGED = 1000
# Launchers pass on a Ctrl-C that the terminal has already sent. Only a later one is the user's second.
_ECHO_SECONDS = 2.0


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


def _install(handler: Callable[[int, Any], None]) -> dict[signal.Signals, Any]:
    """For Ctrl-C and SIGTERM; returns the previous handlers. Python lets only the main thread have any."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous = _install(handler)
    try:
        yield
    finally:
        for number, original in previous.items():
            signal.signal(number, signal.SIG_DFL if original is None else original)


class _Abandoned(BaseException):
    """Not an Exception, which the compiler would catch."""


class StopSignals(pl.Callback):
    """Notes signals while training runs. Lightning's own SIGTERM handler can leave ranks out of step."""

    def __init__(self) -> None:
        self._signal, self._signal_time = 0, 0.0
        self._may_abandon = False

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # However the run ends, Lightning's teardown puts back the handlers that it found.
        _install(self._note)
        if trainer.received_sigterm:
            self._signal = signal.SIGTERM

    on_sanity_check_start = on_train_start

    def attempt(self, trainer: pl.Trainer, compute: Callable[[], Tensor], is_slow: bool) -> Tensor | int:
        """The loss; or, on every rank if any has one, the cause to stop: a signal's number or DIVERGED.

        A signal cuts `compute` short if it `is_slow`, as when it compiles: a queue soon follows with SIGKILL.
        """
        loss = None
        try:
            self._may_abandon = is_slow
            loss = None if self._signal else compute()
            self._may_abandon = False
        except (_Abandoned, Exception):
            self._may_abandon = False
            # Ctrl-C also reaches a compiler or a wrapped program, whose failure is then no news.
            if not self._signal:
                raise
        if self._signal and is_slow and trainer.strategy.launcher and trainer.local_rank == 0:
            trainer.strategy.launcher.kill(signal.SIGTERM)
        cause = int(self._signal) or (0 if loss is not None and loss.isfinite() else DIVERGED)
        if trainer.world_size > 1:
            shared = torch.tensor(cause, device=trainer.strategy.root_device)
            torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
            cause = int(shared)
        return cause if cause or loss is None else loss

    def _note(self, number: int, frame: Any) -> None:
        if not self._signal:
            self._signal, self._signal_time = number, time.monotonic()
            if self._may_abandon:
                raise _Abandoned
        elif number == signal.SIGINT and time.monotonic() - self._signal_time > _ECHO_SECONDS:
            raise KeyboardInterrupt
