"""Errors of a potential against labels, as numbers, a table and a parity plot."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlpot.core.potential import Potential, device_of
from mlpot.errors import InputError
from mlpot.files import write_atomically
from mlpot.networks.base import featured_term
from mlpot.networks.last_layer import Calibration
from mlpot.serving.estimates import distances_in
from mlpot.serving.samples import Sample, Values, chunks, join_samples, join_values, predict, spread

UNITS = {"energy": "eV/atom", "forces": "eV/Å", "stress": "eV/Å³"}
# A row of `error_rows` takes no more than these, which pins its errors down to a percent or two.
_MOST_FRAMES, _MOST_ATOMS = 5000, 500_000


class Comparison(NamedTuple):
    """One frame's labels beside its predictions."""

    group: str | None  # its config_type
    labels: Values
    predictions: Values
    place: str  # the words that say where it came from
    numbers: np.ndarray  # (atoms,)
    uncertainties: np.ndarray | None  # (atoms,) eV/Å

    @property
    def force_errors(self) -> np.ndarray:
        """(atoms,) eV/Å: the length of each atom's, or NaN without a label."""
        return (self.predictions.forces - self.labels.forces).norm(dim=1).numpy()


def compare_samples(
    potential: Potential, samples: Iterable[Sample], calibration: Calibration | None = None
) -> Iterator[Comparison]:
    """With the uncertainties that `calibration` gives for the potential's network."""
    for chunk in chunks(samples):
        (energy, forces, stress), uncertainties = _predicted(potential, join_samples(chunk), calibration)
        end = 0
        for index, sample in enumerate(chunk):
            structure, (place,) = sample.batch.structures[0], sample.places
            atoms = slice(end, end := end + len(structure.numbers))
            predictions = Values(energy[index : index + 1], forces[atoms], stress[index : index + 1])
            # Further on, NaN means "no label", so a NaN prediction would vanish from the errors.
            if not (predictions.energy.sum() + predictions.forces.sum()).isfinite():
                raise InputError(f"{place}: the model's energy or forces are NaN or infinite")
            group = None if (name := structure.info.get("config_type")) is None else str(name)
            own = None if uncertainties is None else uncertainties[atoms]
            yield Comparison(group, sample.labels, predictions, place, structure.numbers, own)


@torch.no_grad()
def _predicted(
    potential: Potential, sample: Sample, calibration: Calibration | None
) -> tuple[Values, np.ndarray | None]:
    network, placed = featured_term(potential), sample.to(device_of(potential))
    with ExitStack() as stack:
        seen = [] if network is None else stack.enter_context(network.watching_features())
        values = Values(*(value.cpu() for value in predict(potential, placed.batch, placed.known)))
    if network is None or calibration is None:
        return values, None
    distances = distances_in(placed.batch, seen[-1].detach().cpu().numpy(), network, calibration)
    return values, calibration.uncertainties(distances, network.species_in(sample.batch.numbers.numpy()))


def error_rows(
    potential: Potential, splits: Mapping[str, Sequence[Sample]]
) -> list[tuple[str, dict[str, Any]]]:
    """Rows for `format_table`. A huge split is judged by evenly spread frames, and its title says so."""
    rows = []
    for name, samples in splits.items():
        size = np.mean([len(samples[index].batch.numbers) for index in spread(len(samples), 50)])
        chosen = spread(len(samples), max(1, min(_MOST_FRAMES, int(_MOST_ATOMS / size))))
        title = name if len(chosen) == len(samples) else f"{name} (a sample of {len(samples):,})"
        rows.append((title, errors(list(compare_samples(potential, (samples[index] for index in chosen))))))
    return rows


def _pairs(labels: Values, predictions: Values) -> list[tuple[Tensor, Tensor]]:
    """Flat labels and predictions of energy, forces and stress, where there is a label."""
    present = [~label.isnan() for label in labels]
    # A NaN stress is a structure with no volume or a model with no stress. Other NaNs must show.
    present[2] = present[2] & ~predictions.stress.isnan()
    return [(label[own], found[own]) for label, found, own in zip(labels, predictions, present, strict=True)]


def error_sums(labels: Values, predictions: Values) -> Tensor:
    """(3, 3) For each quantity: the count, absolute errors and squares. They add up over batches."""
    errors = [found - label for label, found in _pairs(labels, predictions)]
    sums = [(len(error), error.abs().sum().item(), error.square().sum().item()) for error in errors]
    return torch.tensor(sums, dtype=torch.float64)


def mean_errors(sums: Tensor) -> dict[str, float]:
    """MAE and RMSE in `UNITS`, over the components of each quantity that has labels."""
    means: dict[str, float] = {}
    for name, (count, absolute, squared) in zip(UNITS, sums.tolist(), strict=True):
        if count:
            means |= {f"{name}_mae": absolute / count, f"{name}_rmse": (squared / count) ** 0.5}
    return means


def _joined(comparisons: Sequence[Comparison]) -> tuple[Values, Values]:
    labels = join_values([each.labels for each in comparisons])
    return labels, join_values([each.predictions for each in comparisons])


def errors(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """`mean_errors`, and the count of frames."""
    return {"frames": len(comparisons)} | mean_errors(error_sums(*_joined(comparisons)))


def errors_by_group(comparisons: Sequence[Comparison]) -> dict[str, dict[str, Any]]:
    groups = sorted({comparison.group for comparison in comparisons if comparison.group is not None})
    return {group: errors([each for each in comparisons if each.group == group]) for group in groups}


def format_table(rows: Sequence[tuple[str, dict[str, Any]]]) -> str:
    """Named results of `errors`, in meV."""
    quantities = [name for name in UNITS if any(f"{name}_mae" in row for _, row in rows)]
    titles = [printable(title) for title, _ in rows]
    width = max(map(len, titles))
    lines = [
        " " * (width + 8) + "".join(f"{f'{name} (m{UNITS[name]})':>20}" for name in quantities),
        " " * width + f"{'frames':>8}" + f"{'MAE':>11}{'RMSE':>9}" * len(quantities),
    ]
    for title, (_, row) in zip(titles, rows, strict=True):
        cells = [
            (f" {1000 * row[f'{name}_{kind}']:.2f}" if f"{name}_{kind}" in row else "-").rjust(size)
            for name in quantities
            for kind, size in (("mae", 11), ("rmse", 9))
        ]
        lines.append(f"{title:<{width}}{row['frames']:>8}" + "".join(cells))
    return "\n".join(lines)


def printable(text: str) -> str:
    """A file's own words must not move the terminal's cursor."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def plot_format(path: str | os.PathLike[str]) -> str:
    from matplotlib.backend_bases import FigureCanvasBase

    suffix = Path(path).suffix.removeprefix(".").lower() or "png"
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"cannot write a plot as {path}: use .png, .pdf or .svg")
    return suffix


def write_parity_plot(comparisons: Sequence[Comparison], path: str | os.PathLike[str]) -> None:
    """One panel per quantity, in the format that the suffix of `path` names."""
    from matplotlib.figure import Figure

    scores, found = errors(comparisons), zip(UNITS, _pairs(*_joined(comparisons)), strict=True)
    pairs = {name: pair for name, pair in found if f"{name}_rmse" in scores}
    figure = Figure(figsize=(4 * len(pairs), 4), layout="constrained")
    panels = figure.subplots(1, len(pairs), squeeze=False)[0]
    for axes, (name, (label, prediction)) in zip(panels, pairs.items(), strict=True):
        axes.axline((label[0].item(),) * 2, slope=1, color="0.6", linewidth=1)
        axes.plot(label.numpy(), prediction.numpy(), ".", markersize=4, alpha=0.6, rasterized=True)
        axes.locator_params(nbins=5)
        axes.set_xlabel(f"reference {name} ({UNITS[name]})")
        axes.set_ylabel(f"predicted {name} ({UNITS[name]})")
        axes.set_title(f"RMSE {1000 * scores[f'{name}_rmse']:.2f} m{UNITS[name]}")
    image = io.BytesIO()
    figure.savefig(image, format=plot_format(path), dpi=150)
    write_atomically(path, image.getvalue(), keep_earlier=True)
