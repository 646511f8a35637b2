"""The gradient of each structure's own loss, as the rows of one matrix."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from ase import Atoms
from torch import Tensor

from mlpot.compiler.modes import with_autograd
from mlpot.core.geometry import Structure
from mlpot.core.potential import Potential, device_of
from mlpot.data.labelled import Frame, Frames, numbered
from mlpot.data.labels import labels_of, weights_of
from mlpot.data.options import ReadOptions
from mlpot.data.reading import read
from mlpot.data.sources import Source, paths_or_atoms
from mlpot.errors import InputError, require_known_options
from mlpot.func.per_sample import empty_rows, gradient_row
from mlpot.serving.samples import LazySamples, Sample, Values, naming, predict

Quantities = dict[str, Tensor]


def per_structure_gradients(
    potential: Potential, frames: Source, loss: Callable[[Quantities, Quantities], Tensor] | None = None
) -> Tensor:
    """The gradient of each frame's loss by the parameters of `potential`, which is left as it is.

    One frame is worked on at a time, so the memory beside the result's is that of the largest frame.

    Args:
        potential: A network, wrapped code with `trainable` parameters, or any sum.
        frames: Labelled `Atoms` of any sizes, or a file that `mlpot.read` takes.
        loss: `loss(predicted, labels)` gives one frame's loss from two dictionaries of float64 tensors, with
            whichever exist of "energy" () in eV, "forces" (atoms, 3) and "stress" (6,). By default it is
            the squared error of the energy per atom plus the mean squared error of the forces, each times
            the frame's own weight for it.

    Returns:
        (frames, parameters) in the order of `potential.parameters()`, with zeros for those that are frozen.
        `mlpot.func.unflatten` gives views of it by name.
    """
    require_potential(potential)
    samples = LazySamples(frames_of(frames), potential)
    with with_autograd():
        rows, parameters = empty_rows(len(samples), potential), list(potential.parameters())
        for index, sample in enumerate(samples):
            sample = sample.to(device_of(potential))
            predicted = _quantities(predict(potential, sample.batch, sample.known))
            if not (predicted["energy"] + predicted["forces"].sum()).isfinite():
                raise InputError(f"{sample.places[0]}: the model's energy or forces are NaN or infinite")
            labels = {name: x for name, x in _quantities(sample.labels).items() if not x.isnan().any()}
            try:
                value = (loss or partial(_squared_errors, sample))(predicted, labels)
            except KeyError as error:
                if error.args and error.args[0] in Values._fields:
                    raise InputError(
                        f"{sample.places[0]}: the loss reads {error}, which is missing"
                    ) from error
                raise
            rows[index] = gradient_row(value, parameters)
    return rows


def require_potential(potential: object) -> None:
    if not isinstance(potential, Potential):
        raise InputError(f"expected a Potential, not a {type(potential).__name__}: use mlpot.wrap first")


def frames_of(source: Source, **reading: Any) -> Frames:
    """With whatever labels each has, which may be none. `reading` has options of `mlpot.read`."""
    require_known_options(reading, [field.name for field in fields(ReadOptions)])
    name, items, frames = "the list", paths_or_atoms(source, "frames", ReadOptions(**reading)), []
    if items and not isinstance(items[0], Atoms):
        name, items = ", ".join(map(str, items)), read(items, **reading)
    for atoms, place in numbered(items, name):
        with naming([place]):
            frames.append(Frame(Structure.from_atoms(atoms), labels_of(atoms), weights_of(atoms), place))
    return Frames.held(frames)


def _quantities(values: Values) -> Quantities:
    found = {"energy": values.energy[0] * len(values.forces), "forces": values.forces}
    return found if values.stress.isnan().any() else found | {"stress": values.stress[0]}


def _squared_errors(sample: Sample, predicted: Quantities, labels: Quantities) -> Tensor:
    energy, forces, _ = sample.weights[0]
    weights = {"energy": energy / len(predicted["forces"]) ** 2, "forces": forces}
    terms = [
        w * (predicted[name] - labels[name]).square().mean() for name, w in weights.items() if name in labels
    ]
    if not terms:
        raise InputError(f"{sample.places[0]} has no energy or forces to compare with")
    return torch.stack(terms).sum()
