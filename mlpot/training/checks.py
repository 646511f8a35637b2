"""Settings that do not suit the data or cannot work, found before the first step."""

import hashlib
import warnings
from typing import Any

import numpy as np

from mlpot.core.potential import Potential
from mlpot.data.labelled import Frames
from mlpot.data.loading import FRAMES_IN_MEMORY
from mlpot.errors import InputError
from mlpot.networks.base import Network
from mlpot.serving.samples import spread
from mlpot.terms.subset import batch_within, innermost
from mlpot.training.data import StructureDataModule

# Beyond this share of its cutoff, a network hardly feels a neighbor.
_FELT = 0.8


def require_precision(precision: str | int | None) -> None:
    """Of Lightning's trainer. A mixed one leaves the weights in float32, and works."""
    if str(precision).startswith(("16-true", "bf16-true", "transformer-engine")):
        raise InputError(
            f"trainer.precision {precision} cannot work: weights of 16 bits or fewer are too coarse for "
            "forces and for the optimizer. Use 32-true, which is the default, or 64-true"
        )


def warn_of_short_cutoffs(potential: Potential, data: StructureDataModule) -> None:
    """For a term to be trained that finds no neighbors, or a network that finds none for most atoms."""
    for term in potential.terms:
        inner = innermost(term)
        if inner.cutoff is None or not any(weight.requires_grad for weight in term.parameters()):
            continue
        samples, rows = data._samples_of("train", potential), []
        for index in spread(len(samples), 100):
            if (batch := batch_within(term, samples[index].batch)) is not None:
                found = batch.neighborhood(inner.cutoff)
                rows.append(np.where(found.mask.numpy(), found.distances.numpy(), np.inf).min(1))
        # Isolated atoms are meant to have none.
        nearest = np.concatenate([[], *(row for row in rows if len(row) > 1 or row[0] < np.inf)])
        if np.isinf(nearest).all():
            finding = "no atom has a neighbor within it"
        elif isinstance(inner, Network) and (share := np.mean(nearest > _FELT * inner.cutoff)) > 0.5:
            finding = f"{share:.0%} of the atoms have no neighbor within {_FELT * inner.cutoff:.3g} Å, "
            finding += "beyond which it fades out"
        else:
            continue
        warnings.warn(
            f"the cutoff of {inner.cutoff:g} Å is too short for {inner.name} to learn from these data: "
            f"{finding}. Raise it, or check the data's unit of length",
            stacklevel=2,
        )


def data_record(frames: Frames) -> dict[str, Any]:
    """Plain data that tell one training set from another, wherever its files lie."""
    digest = hashlib.sha256(frames.sizes.astype("<i8").tobytes())
    for index in spread(len(frames), FRAMES_IN_MEMORY):
        structure, labels, _, _ = frames[index]
        for values in (
            structure.numbers,
            structure.positions,
            structure.cell,
            *map(labels.get, sorted(labels)),
        ):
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
