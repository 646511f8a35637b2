"""From a trainer, a module and data to a model file, so that no failure on the way loses what was learned."""

import shlex
import tempfile
import uuid
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.plugins.io import TorchCheckpointIO

from mlpot.core.potential import Potential
from mlpot.core.store import describe, serialized
from mlpot.data.cache import default_folder
from mlpot.errors import MLPotError
from mlpot.files import files_named_in, require_output, write_atomically
from mlpot.networks.base import featured_term
from mlpot.training.checkpoints import DirectCheckpointIO, checkpoint_file, read_checkpoint
from mlpot.training.data import StructureDataModule
from mlpot.training.launching import Job
from mlpot.training.logs import begin_logs, log_folder
from mlpot.training.module import PotentialModule
from mlpot.training.stopping import TrainingStopped, handling_signals

# `mlpot.uncertainty.calibrate`, which lies above this layer.
Calibrator = Callable[[Potential, StructureDataModule], Potential]


def train_and_save(
    trainer: pl.Trainer,
    module: PotentialModule,
    data: StructureDataModule,
    output: Path,
    calibrate: Calibrator,
    *,
    job: Job,
    config: str,
    checkpoint: Path | None = None,
    trust_code: bool = False,
    inputs: Sequence[Path] = (),
) -> None:
    """A run that ends early raises, with words that say where its best model is.

    Args:
        trainer: Gains callbacks.
        module: What to train.
        data: What to train it on.
        output: The model file. An earlier one is kept beside it.
        calibrate: Gives a network its uncertainty.
        job: Finds the checkpoint of a requeued run.
        config: The run's settings as YAML, for its logs.
        checkpoint: To resume from.
        trust_code: Whether that may name code.
        inputs: Files that the module or the settings came from, and that must not be replaced.
    """
    inputs = [*inputs, *data.input_files(), *filter(None, [checkpoint])]
    if hasattr(module, "potential"):
        # What cannot be saved is refused now, not after the training.
        inputs += files_named_in(describe(module.potential, output.resolve().parent)["terms"], _may_be_path)
    require_output(output, inputs)
    if checkpoint is not None:
        read_checkpoint(checkpoint, trust_code=trust_code)
    # A job that began from a checkpoint has got further by the time that it is requeued.
    checkpoint = job.requeued_checkpoint(trainer) or checkpoint
    logs = log_folder(trainer)
    if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        begin_logs(trainer, logs, config, inputs)
    trainer.callbacks[:0] = [job, _BestWeightsOnFailure()]  # type: ignore[attr-defined]
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = DirectCheckpointIO()

    def interrupt(number: int, frame: Any) -> None:
        # The module takes the signals while it trains. After that, only the saving is left, and must go on.
        if not module.has_started:
            raise KeyboardInterrupt

    def save(step: int, *lines: str) -> list[str]:
        """What there is to tell, if the run has not gone as planned."""
        if lines and not step:
            words = [f"There are no trained weights yet, so {output} was not written."]
        elif failure := _save(module.potential, data, output, calibrate, logs):
            words = [failure]
        else:
            words = [f"Saved the best model so far, of step {step}, to {output}"] if lines else []
        if words and (latest := checkpoint_file(trainer).written):
            words.append(f"To resume, repeat the command with --ckpt_path {shlex.quote(str(latest))}")
        return [*lines, *words]

    with handling_signals(interrupt):
        try:
            trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        except TrainingStopped as stop:
            # Other ranks leave quietly: were one to fail, its launcher would kill the first as it saves.
            if trainer.is_global_zero:
                raise MLPotError("\n".join(save(stop.model_step, str(stop)))) from stop
        except SystemExit as error:
            # Lightning's answer to a KeyboardInterrupt.
            raise MLPotError(f"interrupted; {output} was not written") from error
        except Exception as error:
            if not (trainer.is_global_zero and module.model_step):
                raise
            is_unnamed = isinstance(error, OSError) and error.filename is None
            cause = f"{error}, perhaps in writing the logs in {logs}" if is_unnamed else str(error)
            lines = save(module.model_step, cause)
            if isinstance(error, MLPotError | OSError):
                raise MLPotError("\n".join(lines)) from error
            error.add_note("\n".join(lines[1:]))
            raise
        else:
            if trainer.is_global_zero and (lines := save(module.model_step)):
                raise MLPotError("\n".join(lines))


class _BestWeightsOnFailure(pl.Callback):
    def on_exception(self, trainer: pl.Trainer, pl_module: Any, exception: BaseException) -> None:
        # Here and not later, since Lightning is about to move the weights away from their averages.
        if isinstance(exception, Exception) and pl_module.has_started:
            # What has just failed may fail again as the offsets are refitted, which the model can do without.
            with suppress(Exception):
                pl_module.finish()


def _save(
    potential: Potential, data: StructureDataModule, output: Path, calibrate: Calibrator, logs: Path
) -> str | None:
    """Returns None, or else why the model is not at `output`, and where it is."""
    # First without the uncertainty, so that a kill in the seconds which that takes loses no training.
    plain, failure = serialized(potential, output), None
    try:
        write_atomically(output, plain, keep_earlier=True)
    except (OSError, MLPotError) as error:
        failure = f"cannot write {output}: {error.strerror}" if isinstance(error, OSError) else str(error)
        if (rescued := _rescue(potential, output, logs)) is None:
            return f"{failure}. No other folder could take the model either"
        output, plain = rescued, serialized(potential, rescued)
        failure += f"\nSaved the model to {output} instead: move it to a safe place"
    if featured_term(potential) is not None:
        try:
            content = serialized(calibrate(potential, data), output)
            # Another run may have put its own model there in the meantime.
            write_atomically(output, content, keep_earlier=output.read_bytes() != plain)
        except (OSError, MLPotError) as error:
            warnings.warn(f"the model has no uncertainty: {error}", stacklevel=1)
    return failure


def _rescue(potential: Potential, output: Path, logs: Path) -> Path | None:
    """Try the folders that are likely to be on other disks, and the one that a cluster wipes last."""
    name = f"{output.stem}-{uuid.uuid4().hex[:8]}{output.suffix}"
    for folder in (lambda: logs, lambda: default_folder().with_name("rescued"), tempfile.gettempdir):
        with suppress(OSError, MLPotError):
            path = Path(folder(), name)
            write_atomically(path, serialized(potential, path))
            return path
    return None


def _may_be_path(key: str) -> bool:
    """In a model's description: all but the names that mlpot itself gives."""
    return key not in ("kind", "dtype", "module", "name", "relative_file")
