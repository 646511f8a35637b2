"""Whether a finished run has fitted its own training frames."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from mlpot.core.potential import Potential
from mlpot.errors import InputError
from mlpot.serving.metrics import UNITS, Comparison, compare_samples, errors, printable
from mlpot.serving.samples import Values, spread
from mlpot.training.data import StructureDataModule

_logger = logging.getLogger("mlpot.training")

# A shorter run is a trial, from which nobody expects a fit.
_FEWEST_STEPS = 200
# Comparing so many atoms takes about a second.
_ATOMS, _FEWEST_FRAMES = 10_000, 100
# An RMSE is large from this share of the labels' spread on, but never below these, in eV/atom and eV/Å.
_LARGE, _FLOORS = 0.5, {"energy": 0.01, "forces": 0.02}
# Gas beside crystals spreads the energies so widely that half of it would hide any error. In a sound fit, the
# energy's error per atom is well below the work of the force error over this length in Å, so that is a
# second limit. It goes no lower than this share of the spread.
_LENGTH, _SMALL = 1.0, 0.05
# The errors of single frames scatter, so each is allowed this many times as much as a kind of frames. Varied
# data have a few beyond any limit, so they count only once they are this share of all.
_SCATTER, _NOTABLE_SHARE = 2.0, 0.01
_MOST_LINES = 3
_ADVICE = (
    "Likely causes are too short a run; labels that contradict each other, as from two codes or with two "
    "zeros of energy; too short a cutoff; or frames of another kind than the rest, which need more examples "
    "or a larger model. mlpot evaluate on these frames gives each config_type's errors, and lists the labels "
    "that look wrong."
)


class _Miss(NamedTuple):
    excess: float  # the error over its limit
    words: str


def warn_of_underfitting(
    potential: Potential, data: StructureDataModule, steps: int, loss_weights: Sequence[float]
) -> None:
    """After so many `steps`, from a bounded sample. `loss_weights` are those of energy, forces and stress."""
    if steps < _FEWEST_STEPS:
        return
    candidates, samples = data.representatives(), data.samples_of("train", potential)
    most = max(_FEWEST_FRAMES, round(_ATOMS / data.splits()["train"].sizes[candidates].mean()))
    chosen = [samples[candidates[index]] for index in spread(len(candidates), most)]
    weights = [sample.weights[0] * sample.weights.new_tensor(loss_weights) for sample in chosen]
    try:
        lines = large_errors(list(map(_as_trained_on, compare_samples(potential, chosen), weights)))
    except InputError as error:
        lines = [str(error)]
    if lines:
        _logger.warning("The model could not fit its training data:\n  %s\n%s", "\n  ".join(lines), _ADVICE)


def _as_trained_on(comparison: Comparison, weights: torch.Tensor) -> Comparison:
    """Without the labels whose weight is zero."""
    pairs = zip(comparison.labels, weights, strict=True)
    return comparison._replace(labels=Values(*(label.where(w > 0, torch.nan) for label, w in pairs)))


def large_errors(comparisons: Sequence[Comparison]) -> list[str]:
    """A line for each error that is large beside the labels' spread: overall, by kind, or of one frame."""
    force_spread, energy_spread = _force_spread(comparisons), _energy_spread(comparisons)
    by_forces = _LENGTH * errors(comparisons).get("forces_rmse", np.inf)
    energy_limit = float(np.clip(by_forces, _SMALL * energy_spread, _LARGE * energy_spread))

    def misses(label: str, title: str, frames: Sequence[Comparison], allowance: float) -> Iterator[_Miss]:
        own_spread, limit = energy_spread, energy_limit
        if label == "forces":
            # Nearly perfect crystals have next to no forces, and are not held to a share of those.
            own_spread = _force_spread(frames)
            limit = _LARGE * max(own_spread, force_spread)
        error, limit = errors(frames).get(f"{label}_rmse", 0.0), allowance * max(limit, _FLOORS[label])
        if error > limit:
            words = f"{printable(title)}: {label} RMSE {1000 * error:,.0f} m{UNITS[label]}"
            yield _Miss(error / limit, f"{words}, where the labels spread by {1000 * own_spread:,.0f}")

    lines: list[str] = []
    for label in _FLOORS:
        overall = list(misses(label, "all frames", comparisons, 1.0))
        kinds = [miss for title, own in _kinds(comparisons) for miss in misses(label, title, own, 1.0)]
        singles = [miss for each in comparisons for miss in misses(label, each.place, [each], _SCATTER)]
        if len(singles) < _NOTABLE_SHARE * len(comparisons):
            singles = []
        lines += [miss.words for miss in (*overall, *sorted(kinds or singles, reverse=True)[:_MOST_LINES])]
    return lines


def _kinds(comparisons: Sequence[Comparison]) -> list[tuple[str, list[Comparison]]]:
    """The frames of each config_type and of each source, unless those are all frames, or only one."""
    kinds = defaultdict(list)
    for each in comparisons:
        kinds[each.place.rpartition(", frame ")[0]].append(each)
        if each.group is not None:
            kinds[f"config_type {each.group}"].append(each)
    return [(title, own) for title, own in kinds.items() if 1 < len(own) < len(comparisons)]


def _force_spread(comparisons: Sequence[Comparison]) -> float:
    """The RMS of the labels' components in eV/Å, or 0 if there are none."""
    return (
        torch.cat([each.labels.forces for each in comparisons]).square().nanmean().nan_to_num().item() ** 0.5
    )


def _energy_spread(comparisons: Sequence[Comparison]) -> float:
    """In eV/atom: the standard deviation of the labels about the best constant for each element."""
    known = [each for each in comparisons if not each.labels.energy.isnan()]
    if not known:
        return 0.0
    elements = np.unique(np.concatenate([each.numbers for each in known]))
    fractions = np.array([(each.numbers[:, None] == elements).mean(0) for each in known])
    energies = np.array([each.labels.energy.item() for each in known])
    offsets, _, rank, _ = np.linalg.lstsq(fractions, energies, rcond=1e-8)
    return float(np.linalg.norm(energies - fractions @ offsets) / np.sqrt(max(1, len(known) - rank)))
