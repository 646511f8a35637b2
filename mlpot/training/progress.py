"""One progress bar for the whole run, since epochs are short and their number is not known beforehand."""

import sys
import time
from contextlib import nullcontext
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.profilers import PassThroughProfiler
from tqdm import tqdm

from mlpot.training.schedule import local_progress

_SECONDS_PER_REDRAW = 0.5


class NoProfiler(PassThroughProfiler):
    """Lightning's default makes a generator for each of the seventy hooks in a step."""

    _nothing = nullcontext()

    def profile(self, action_name: str) -> Any:
        return self._nothing


class RunProgressBar(ProgressBar):
    """Redrawn in place on a terminal; in a log file, one line for every tenth of the run."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm[Any] | None = None
        self._tenths, self._redrawn = 0, 0.0

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._enabled and sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}  {desc}"
            self._bar = tqdm(
                total=1.0, initial=local_progress(trainer), bar_format=layout, mininterval=0, miniters=0
            )

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if self._bar is not None:
            if time.monotonic() - self._redrawn > _SECONDS_PER_REDRAW:
                self._redraw(trainer)
        elif self._enabled and int(10 * (progress := local_progress(trainer))) > self._tenths:
            self._tenths = int(10 * progress)
            print(f"{progress:4.0%}  {_status(trainer)}", file=sys.stderr, flush=True)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._bar is not None:
            self._redraw(trainer)
            self._bar.close()

    def _redraw(self, trainer: pl.Trainer) -> None:
        assert self._bar is not None
        self._bar.set_description_str(_status(trainer), refresh=False)
        self._bar.update(local_progress(trainer) - self._bar.n)
        self._redrawn = time.monotonic()


def _status(trainer: pl.Trainer) -> str:
    metrics = trainer.callback_metrics
    units = {"validation_energy_rmse": "meV/atom", "validation_forces_rmse": "meV/Å"}
    errors = [f"{1000 * metrics[name]:.1f} {unit}" for name, unit in units.items() if name in metrics]
    detail = (
        "validation RMSE " + ", ".join(errors)
        if errors
        else f"loss {metrics.get('train_loss', float('nan')):.4f}"
    )
    return f"epoch {trainer.current_epoch}, {detail}"
