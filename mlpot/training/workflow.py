"""`mlpot.fit`: from frames to a model, so that no failure on the way loses what was learned."""

import copy
import inspect
import logging
import math
import random
import shlex
import tempfile
import threading
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from mlpot.compiler.modes import with_autograd
from mlpot.core.potential import Potential
from mlpot.core.store import Model, describe, serialized
from mlpot.data.sources import Source
from mlpot.errors import InputError, MLPotError, require_known_options
from mlpot.files import StrPath, cache_root, files_named_in, require_no_code, require_output, write_atomically
from mlpot.networks.base import Network, featured_term
from mlpot.networks.walls import raise_walls
from mlpot.signals import StopRequest
from mlpot.training.checkpoints import DirectCheckpointIO, read_checkpoint
from mlpot.training.configured import ConfiguredModule, Term
from mlpot.training.data import StructureDataModule
from mlpot.training.launching import Job, new_trainer, without_slurm_detection
from mlpot.training.logs import begin_logs, log_folder
from mlpot.training.module import PotentialModule
from mlpot.training.stopping import TrainingStopped
from mlpot.training.underfitting import warn_of_underfitting
from mlpot.uncertainty.calibration import calibrate

_NOISE = (
    # Advice on loader workers and logging intervals does not apply to small batches held in memory.
    ".*does not have many workers",
    ".*smaller than the logging interval",
    ".*LeafSpec",
    ".*tensorboardX",
    # mlpot sees to these itself.
    ".*sync_dist=True",
    ".*`srun` command is available",
    ".*across ranks is zero",
    "Experiment logs directory",
)
# The random generators and the warning filters belong to the process, so threads take turns to fit.
_ONE_AT_A_TIME = threading.RLock()


def fit(
    frames: Source,
    *,
    max_time: float | str | timedelta | None = None,
    preset: str | None = None,
    terms: Model | Mapping[str, Any] | Sequence[Model | Mapping[str, Any]] | None = None,
    start_from: Model | None = None,
    validation: Source | None = None,
    output: StrPath | None = None,
    seed: int = 0,
    ckpt_path: StrPath | None = None,
    trust_code: bool = False,
    **options: Any,
) -> Potential:
    """Train a potential on labelled frames, as `mlpot fit` does. Whatever is passed in stays as it is.

    Args:
        frames: Labelled `Atoms`, one or many, or whatever paths `mlpot.read` takes.
        max_time: In seconds, or as "DD:HH:MM:SS". The learning rate falls to zero at this limit, at
            `max_steps` or at `max_epochs`, whichever comes first. With none of them, it trains 1,000 epochs.
        preset: The network: "tiny", "fast", "accurate", or "none" to fit `terms` alone. By default "fast",
            but none is added to `start_from`.
        terms: One or a list, to which the network adds. Each is a `Potential`, a model's path, or a
            dictionary as in a config's `model.terms`. Their parameters are trained too, unless frozen.
        start_from: A `Potential` or a model's path, to fine-tune.
        validation: As `frames`. By default, 5% of those are split off.
        output: A file to save the model to as well. An earlier one is kept beside it.
        seed: Of the network's first weights. With a limit of steps or epochs, it decides the whole model.
        ckpt_path: A checkpoint to resume from, with the arguments that wrote it.
        trust_code: Allow a saved model or the checkpoint to name Python code.
        options: Any keyword of `mlpot.training.PotentialModule`, such as `cutoff` and `freeze`; of
            `mlpot.training.StructureDataModule`, such as `replay`, `units` and `batch_size`; or of
            Lightning's `Trainer`, such as `max_steps`, `max_epochs` and `enable_progress_bar`. Logs and
            checkpoints are written only on request: `default_root_dir` asks for both.

    Returns:
        The terms, then the network with its calibrated uncertainty, as one potential on the CPU. If several
        processes train together, only that of the first has the uncertainty.

    Raises:
        TrainingStopped: After Ctrl-C, SIGTERM or a loss that is not finite. It has the best `potential`.
    """
    of_model, of_data, of_trainer = _sorted_options(options)
    if "default_root_dir" not in of_trainer:
        of_trainer = {"logger": False, "enable_checkpointing": False} | of_trainer
    with _isolated(seed), without_noise():
        listed = terms if isinstance(terms, list | tuple | Iterator) else [] if terms is None else [terms]
        # In one copy, so that what they share stays shared.
        listed, start_from = copy.deepcopy(([*listed], start_from))
        parts: list[Any] = [_term(each) if isinstance(each, Mapping) else each for each in listed]
        module = ConfiguredModule(parts, preset, start_from, trust_code, **of_model)  # type: ignore[arg-type]
        data = StructureDataModule(frames, validation, **of_data)  # type: ignore[arg-type]
        data.prints_survey = False
        trainer = new_trainer(max_time=_duration(max_time), **of_trainer)
        return train(trainer, module, data, output, Job("", output), ckpt_path, trust_code)


def _sorted_options(options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those of the model, of the data and of the trainer."""
    owners: list[Any] = [PotentialModule, StructureDataModule, pl.Trainer]
    names = [inspect.signature(owner).parameters.keys() - {"potential", "train"} for owner in owners]
    known = set(inspect.signature(fit).parameters).union(*names) - {"options"}
    others = "the keywords of PotentialModule, StructureDataModule and Lightning's Trainer"
    require_known_options(options, known, f" Besides its own, mlpot.fit takes {others}.")
    given = {name: value for name, value in options.items() if value is not None}
    return [{name: given[name] for name in given if name in own} for own in names]


def _term(entry: Mapping[str, Any]) -> Term:
    try:
        return Term(**entry)
    except TypeError as error:
        raise InputError(f"the term {entry} cannot be used: {error}") from error


def _duration(max_time: Any) -> Any:
    if not isinstance(max_time, Real):
        return max_time
    if not 0 < float(max_time) < math.inf:
        raise InputError(f"max_time must be a positive number of seconds, not {max_time}")
    return timedelta(seconds=float(max_time))


@contextmanager
def _isolated(seed: int) -> Iterator[None]:
    """Seeded as the command is, and without Lightning's banners. All is as before afterwards."""
    if not (isinstance(seed, int | np.integer) and 0 <= seed < 2**32):
        raise InputError(f"seed must be a whole number from 0 to 2**32 - 1, not {seed!r}")
    gpus = range(torch.cuda.device_count())
    with _ONE_AT_A_TIME, with_autograd(), torch.random.fork_rng(gpus), ExitStack() as stack:
        for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logger.level, logging.WARNING))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(int(seed))
        yield


@contextmanager
def without_noise() -> Iterator[None]:
    """Without those of Lightning's warnings that do not apply, and with its refusals as mlpot's."""
    with warnings.catch_warnings():
        for noise in _NOISE:
            warnings.filterwarnings("ignore", noise)
        try:
            yield
        except MisconfigurationException as error:
            raise InputError(str(error)) from error


@without_slurm_detection()
def train(
    trainer: pl.Trainer,
    module: ConfiguredModule,
    data: StructureDataModule,
    output: StrPath | None,
    job: Job,
    checkpoint: StrPath | None,
    trust_code: bool,
    config: str = "",
    config_files: Sequence[Path] = (),
) -> Potential:
    """The part of `fit` that the command shares, whose `config` goes into the logs.

    A run that ends early raises, with words that say where its best model is.
    """
    inputs = [*config_files, *module.input_files, *data.input_files(), *files_named_in(checkpoint)]
    if output is not None:
        output = Path(output)
        if hasattr(module, "potential"):
            # What cannot be saved is refused now, not after the training.
            description = describe(module.potential, output.resolve().parent)
            inputs += files_named_in(description["terms"], _may_be_path)
        require_no_code(output)
        require_output(output, inputs)
    if checkpoint is not None:
        read_checkpoint(checkpoint, trust_code=trust_code)
    # A job that began from a checkpoint has got further by the time that it is requeued.
    resumed = job.requeued_checkpoint(trainer) or (None if checkpoint is None else Path(checkpoint))
    logs = log_folder(trainer)
    if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        begin_logs(trainer, logs, config, inputs)
    guard = _Guard()
    trainer.callbacks[:0] = [job, guard]  # type: ignore[attr-defined]
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = DirectCheckpointIO()

    def finished(step: int, *lines: str) -> tuple[Potential, str]:
        """The model, and what there is to tell if the run has not gone as planned."""
        if lines and not step:
            potential, words = module.potential, [f"There are no trained weights yet, so {unwritten}."]
        else:
            potential, words = _finished(module.potential, data, output, logs)
            if lines and output and not words:
                words = [f"Saved the best model so far, of step {step}, to {output}"]
        if words and (latest := module.checkpoint_file.written):
            words.append(f"To resume, repeat the command with --ckpt_path {shlex.quote(str(latest))}")
        return potential, "\n".join([*lines, *words])

    unwritten = f"{output or 'the model'} was not written"
    with guard:
        try:
            trainer.fit(module, datamodule=data, ckpt_path=resumed, weights_only=True)
        except TrainingStopped as stop:
            # Other ranks leave quietly: were one to fail, its launcher would kill the first as it saves.
            if trainer.is_global_zero:
                potential, message = finished(stop.model_step, str(stop))
                raise TrainingStopped(message, stop.model_step, stop.checkpoint, potential) from None
        except SystemExit as error:
            # Lightning's answer to a KeyboardInterrupt.
            raise MLPotError(f"interrupted; {unwritten}") from error
        except Exception as error:
            if not (output and trainer.is_global_zero and module.model_step):
                raise
            is_unnamed = isinstance(error, OSError) and error.filename is None
            cause = f"{error}, perhaps in writing the logs in {logs}" if is_unnamed else str(error)
            _, message = finished(module.model_step, cause)
            if isinstance(error, MLPotError | OSError):
                raise MLPotError(message) from error
            error.add_note(message.removeprefix(f"{cause}\n"))
            raise
        if not trainer.is_global_zero:
            return module.potential
        potential, message = finished(module.model_step)
    if message:
        raise MLPotError(message)
    warn_of_underfitting(module.potential, data, trainer.global_step, module.loss_weights)
    return potential


class _Guard(StopRequest, pl.Callback):
    """Lets a signal end the run at once only while nothing is learned, and keeps what is after an error."""

    def __init__(self) -> None:
        super().__init__()
        self.may_abandon = True

    def on_train_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        # The module takes the signals while it trains. After that, only the saving is left, and must go on.
        self.may_abandon = False

    def on_exception(self, trainer: pl.Trainer, pl_module: Any, exception: BaseException) -> None:
        # Here and not later, since Lightning is about to move the weights away from their averages.
        if isinstance(exception, Exception) and not self.may_abandon:
            # What has just failed may fail again as the offsets are refitted, which the model can do without.
            with suppress(Exception):
                pl_module.finish()


def _finished(
    potential: Potential, data: StructureDataModule, output: Path | None, logs: Path
) -> tuple[Potential, list[str]]:
    """With its uncertainty, and saved. If it is not at `output`, the lines say why, and where it is."""
    potential.zero_grad()
    for module in potential.modules():
        if isinstance(module, Network) and any(each.requires_grad for each in module.parameters()):
            raise_walls(module)
    lines = []
    if output is not None:
        # First without the uncertainty, so that a kill in the seconds which that takes loses no training.
        plain = serialized(potential, output)
        try:
            write_atomically(output, plain, keep_earlier=True)
        except (OSError, MLPotError) as error:
            failure = f"cannot write {output}: {error.strerror}" if isinstance(error, OSError) else str(error)
            if (output := _rescue(potential, output, logs)) is None:
                return potential, [f"{failure}. No other folder could take the model either"]
            plain = serialized(potential, output)
            lines = [failure, f"Saved the model to {output} instead: move it to a safe place"]
    if featured_term(potential) is not None:
        try:
            potential = calibrate(potential, data)
            if output is not None:
                # Another run may have put its own model there in the meantime.
                is_ours = output.read_bytes() == plain
                write_atomically(output, serialized(potential, output), keep_earlier=not is_ours)
        except (OSError, MLPotError) as error:
            warnings.warn(f"the model has no uncertainty: {error}", stacklevel=1)
    return potential, lines


def _rescue(potential: Potential, output: Path, logs: Path) -> Path | None:
    """Try the folders that are likely to be on other disks, and the one that a cluster wipes last."""
    name = f"{output.stem}-{uuid.uuid4().hex[:8]}{output.suffix}"
    for folder in (lambda: logs, lambda: cache_root() / "rescued", tempfile.gettempdir):
        with suppress(OSError, MLPotError):
            path = Path(folder(), name)
            write_atomically(path, serialized(potential, path))
            return path
    return None


def _may_be_path(key: str) -> bool:
    """In a model's description: all but the names that mlpot itself gives."""
    return key not in ("kind", "dtype", "module", "name", "relative_file")
