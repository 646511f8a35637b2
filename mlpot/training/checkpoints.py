"""Writing checkpoints that are whole and resume exactly, and reading them without running any code."""

import hashlib
import io
import os
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from mlpot.data.labelled import Frames
from mlpot.data.loading import FRAMES_IN_MEMORY
from mlpot.errors import InputError
from mlpot.files import publish, write_atomically
from mlpot.serving.samples import spread
from mlpot.tracer.context import CALCULATORS
from mlpot.training.logs import log_folder

# Under these keys, Lightning's hyperparameters and `model.terms` name something to import.
_CODE_KEYS = ("class_path", "_class_path", "_instantiator", "function")


class CheckpointFile:
    """The one checkpoint that a run keeps replacing.

    Attributes:
        written: Its path, once this run has written it.
    """

    def __init__(self) -> None:
        self.written: Path | None = None
        self._has_warned = False

    def write(self, trainer: pl.Trainer) -> Path | None:
        """Returns `written`. A failure only warns, as the run is worth more. Every rank must call this."""
        if trainer.checkpoint_callback is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return None
        path = log_folder(trainer) / "checkpoints" / "latest.ckpt"
        # Lightning moves its file in from the temporary folder, which is a plain copy from another disk.
        temporary, failure = path.with_name(".latest.tmp"), None
        try:
            trainer.save_checkpoint(temporary, weights_only=False)
        except (OSError, InputError) as error:
            failure = error
            # Only the first rank writes, and the others wait for it at the end of that call.
            trainer.strategy.barrier()
        if trainer.is_global_zero and failure is None:
            try:
                publish(temporary, path, keep_earlier=self.written is None)
            except OSError as error:
                failure = error
        if trainer.strategy.broadcast(failure is None):
            self.written, self._has_warned = path, False
        elif trainer.is_global_zero:
            with suppress(OSError):
                temporary.unlink()
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"cannot write the checkpoint {path} at step {trainer.global_step}: "
                    f"{getattr(failure, 'strerror', None) or failure}. Training goes on without it",
                    stacklevel=1,
                )
        return self.written


class DirectCheckpointIO(TorchCheckpointIO):
    """For all checkpoints. Lightning's own needs room in the temporary folder, and names no file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        torch.save(checkpoint, content := io.BytesIO())
        write_atomically(path, content.getvalue())


def rewind_unfinished_step(checkpoint: dict[str, Any]) -> None:
    """Uncount a step that has begun but changed nothing, or Lightning's counts would stay one apart."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    if progress and progress["total"]["ready"] > progress["total"]["processed"]:
        progress["is_last_batch"] = False
        for counts in (progress["total"], progress["current"]):
            counts["ready"] = counts["started"] = counts["processed"]


def data_record(frames: Frames) -> dict[str, Any]:
    """Plain data that tell one training set from another, wherever its files lie."""
    digest = hashlib.sha256(frames.sizes.astype("<i8").tobytes())
    for index in spread(len(frames), FRAMES_IN_MEMORY):
        structure, labels, _, _ = frames[index]
        arrays = structure.numbers, structure.positions, structure.cell
        for values in (*arrays, *map(labels.get, sorted(labels))):
            # Not every bit, since another machine may round a change of units otherwise.
            digest.update(np.asarray(values, "<f4").tobytes())
    return {"frames": len(frames), "atoms": int(frames.sizes.sum()), "sha256": digest.hexdigest()}


def warn_of_other_data(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    """The arguments are the `data_record` of a checkpoint's run, and that of the run that resumes it."""
    before, now = (f"{each['frames']:,} frames with {each['atoms']:,} atoms" for each in (theirs, ours))
    warnings.warn(
        f"the checkpoint was trained on other data ({before}; now "
        f"{'as many, but not the same' if before == now else now}). Its weights and what is left of its "
        "schedule carry on. To train a model on new data, fine-tune it with model.start_from",
        stacklevel=2,
    )


def read_checkpoint(path: str | os.PathLike[str], *, trust_code: bool = False) -> dict[str, Any]:
    """Onto the CPU. Nothing is unpickled or imported, even with `trust_code`, which only lets names pass."""
    if not Path(path).is_file():
        raise InputError(f"cannot find the checkpoint {path}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise InputError(
            f"{path} is not a checkpoint, is damaged, or holds pickled objects, which are never loaded"
        ) from error
    names = set(_code_names(checkpoint))
    foreign = sorted(name for name in names if not name.startswith("mlpot.") or name.startswith(CALCULATORS))
    if foreign and not trust_code:
        raise InputError(
            f"{path} names code to import: {', '.join(foreign)}. "
            "If you trust that code, pass trust_code=True, or --trust-code to a command."
        )
    if not isinstance(checkpoint, dict) or not {"state_dict", "mlpot"} <= checkpoint.keys():
        raise InputError(f"{path} is not a checkpoint of mlpot's")
    return checkpoint


def _code_names(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from (value[key] for key in _CODE_KEYS if isinstance(value.get(key), str))
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _code_names(item)
