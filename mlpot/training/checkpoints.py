"""Writing checkpoints that are whole and resume exactly, and reading them without running any code."""

import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from mlpot.errors import InputError
from mlpot.files import require_output

# Under these keys, Lightning's hyperparameters and `model.terms` name something to import.
_CODE_KEYS = ("class_path", "_class_path", "_instantiator", "function")


def write_checkpoint(trainer: pl.Trainer) -> Path | None:
    """Replace the run's checkpoint, unless checkpointing is off. Every rank must call this."""
    if trainer.checkpoint_callback is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return None
    path = Path(trainer.log_dir or trainer.default_root_dir, "checkpoints", "latest.ckpt")
    # Lightning moves its file in from the temporary folder, which is a plain copy if that is another disk.
    temporary = path.with_name(".latest.tmp")
    if trainer.is_global_zero:
        require_output(path)
    trainer.save_checkpoint(temporary, weights_only=False)
    if trainer.is_global_zero:
        with temporary.open("r+b") as stream:
            os.fsync(stream.fileno())
        temporary.replace(path)
    return path


def rewind_unfinished_step(checkpoint: dict[str, Any]) -> None:
    """Uncount a step that has begun but changed nothing, or Lightning's counts would stay one apart."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    if progress and progress["total"]["ready"] > progress["total"]["processed"]:
        progress["is_last_batch"] = False
        for counts in (progress["total"], progress["current"]):
            counts["ready"] = counts["started"] = counts["processed"]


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
    foreign = sorted({name for name in _code_names(checkpoint) if not name.startswith("mlpot.")})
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
