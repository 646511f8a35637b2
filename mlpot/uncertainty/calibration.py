"""Fitting a network's grade and uncertainty: what is usual in its data, and how large its errors are."""

import copy
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from mlpot.core.potential import Potential
from mlpot.data.labelled import Frame
from mlpot.errors import InputError
from mlpot.networks.base import Network, featured_term
from mlpot.networks.domain import Domain
from mlpot.networks.last_layer import Calibration
from mlpot.serving.metrics import Comparison, compare_samples
from mlpot.serving.samples import spread
from mlpot.uncertainty.usual import bonded_atoms, domain_of, usual_features

if TYPE_CHECKING:
    from mlpot.training.data import StructureDataModule

# Beyond the training data errors grow somewhat faster than the distance. Within a mixed set they grow more
# slowly, and its validation frames overrule this power once their log distances vary by more than that.
_POWER, _POWER_VARIANCE, _LEAST_POWER = 1.25, 0.15, 0.5
# At a grade of one, errors are a few times the typical. Few frames put that at a huge distance, so the power
# is kept low enough for the uncertainty there to be no more than this many times.
_MOST_AT_EDGE = 6.0
# At this grade the uncertainty is this many eV/Å, about a bond's force, unless the model is so rough that it
# is more. That is what lets one limit on the grade suit narrow data and wide.
_LOST_GRADE, _LOST_ERROR = 10.0, 1.0
_VALIDATION_ATOMS, _FEWEST_FRAMES = 10_000, 10
# An error below so many eV/Å, or this share of the upper quartile, is small by symmetry and says nothing of
# the model. One of this many times the median is likely a wrong label's.
_SYMMETRIC_ERROR, _SYMMETRIC_SHARE, _OUTLIER = 1e-5, 0.05, 6.0


def calibrate(potential: Potential, data: "StructureDataModule") -> Potential:
    """A copy of `potential` that gives `extrapolation_grades` and `uncertainties`, also once it is saved.

    The grade needs no labels. The uncertainty needs errors of the forces, so with energies alone or only
    perfect crystals there is none, and a warning says so.

    Args:
        potential: A trained network, or a sum with one.
        data: What it was trained and validated on. A bounded number of frames is used.
    """
    if not isinstance(potential, Potential):
        raise InputError(f"expected a Potential, not a {type(potential).__name__}: use mlpot.load first")
    if not hasattr(data, "representative_samples"):
        raise InputError(f"data must be an mlpot.training.StructureDataModule, not a {type(data).__name__}")
    if (network := featured_term(potential)) is None:
        raise InputError("only a network that sees all atoms has an uncertainty of its own: use a committee")
    training = bonded_atoms(network, data.representative_samples(potential))
    if not len(training.species):
        raise InputError("no atom of the training frames has a neighbor within the network's cutoff")
    validation = None
    if "validation" in data.splits():
        samples = data.samples_of("validation", potential)
        chosen = spread(len(samples), _most_frames(data, "validation"))
        validation = bonded_atoms(network, [samples[index] for index in chosen])
    means, whitenings = map(torch.from_numpy, usual_features(training))
    calibration = Calibration(
        means, whitenings, None, means.new_ones(()), network.weights_digest(), domain_of(training, validation)
    )
    calibration = _with_uncertainty(calibration, potential, network, data)
    calibrated = copy.deepcopy(potential)
    cast(Network, featured_term(calibrated)).set_calibration(calibration)
    return calibrated


def _most_frames(data: "StructureDataModule", split: str) -> int:
    return max(_FEWEST_FRAMES, round(_VALIDATION_ATOMS / data.splits()[split].sizes.mean()))


def _with_uncertainty(
    calibration: Calibration, potential: Potential, network: Network, data: "StructureDataModule"
) -> Calibration:
    """From the force errors of the validation frames, or else of the training frames, if either has any."""
    # With these, an uncertainty is the features' distance itself.
    distances = calibration._replace(scales=torch.ones_like(calibration.means[:, 0]), domain=None)
    for split in (name for name in ("validation", "train") if name in data.splits()):
        frames, samples, most = (
            data.splits()[split],
            data.samples_of(split, potential),
            _most_frames(data, split),
        )
        # Where few frames have forces, an even spread of all could miss them.
        usable = [index for index in spread(len(frames), 20 * most) if _has_forces(frames[index])]
        chosen = [samples[usable[k]] for k in spread(len(usable), most)]
        if groups := _by_element(network, list(compare_samples(potential, chosen, distances))):
            if split == "train":
                message = (
                    "with no validation frames that have force errors, the uncertainty is likely too small"
                )
                warnings.warn(message, stacklevel=3)
            return _fitted_to(calibration, groups)
    warnings.warn(
        "the model has an extrapolation grade but no uncertainty, which is calibrated on force errors: the "
        "frames have no forces, or only those that vanish by symmetry, as in perfect crystals",
        stacklevel=3,
    )
    return calibration


def _fitted_to(calibration: Calibration, groups: Sequence[np.ndarray]) -> Calibration:
    """`groups` is from `_by_element`."""
    domain = cast(Domain, calibration.domain)
    power = _power(groups, domain.references.numpy())
    scales = _scales(groups, power)
    at_edge = (scales * domain.references**power).log().mean()
    exponent = (np.log(_LOST_ERROR) - at_edge) / (power * np.log(_LOST_GRADE))
    domain = domain._replace(exponent=exponent.clamp(min=1))
    return calibration._replace(scales=scales, power=scales.new_tensor(power), domain=domain)


def _has_forces(frame: Frame) -> bool:
    return "forces" in frame.labels and frame.weights[1] > 0


def _by_element(network: Network, comparisons: Sequence[Comparison]) -> list[np.ndarray]:
    """For each element, (2, atoms): the distances and the force errors of the atoms that tell anything.

    It is empty if none does.
    """
    if not comparisons:
        return []
    atoms = np.hstack([np.array([each.uncertainties, each.force_errors]) for each in comparisons])
    species = network.species_in(np.concatenate([each.numbers for each in comparisons]))
    if not (telling := (atoms[0] > 0) & (atoms[1] > _SYMMETRIC_ERROR)).any():
        return []
    groups = [atoms[:, telling & (species == each)] for each in range(len(network.offsets))]
    return [_without_outliers(group) if group.size else group for group in groups]


def _without_outliers(group: np.ndarray) -> np.ndarray:
    group = group[:, group[1] > _SYMMETRIC_SHARE * np.quantile(group[1], 0.75, method="lower")]
    ratios = group[1] / group[0]
    return group[:, ratios <= _OUTLIER * np.median(ratios)]


def _power(groups: Sequence[np.ndarray], references: np.ndarray) -> float:
    """The slope of log error against log distance within the elements, drawn toward `_POWER`."""
    logs = [np.log(group) for group in groups if group.size]
    distances, errors = np.hstack([each - each.mean(1, keepdims=True) for each in logs])
    slope = (np.mean(distances * errors) + _POWER_VARIANCE * _POWER) / (distances.var() + _POWER_VARIANCE)
    to_edge = np.hstack(
        [np.log(each / group[0]) for group, each in zip(groups, references, strict=True)]
    ).mean()
    slope = min(slope, np.log(_MOST_AT_EDGE) / max(to_edge, 1.0))
    return float(np.clip(slope, _LEAST_POWER, _POWER))


def _scales(groups: Sequence[np.ndarray], power: float) -> torch.Tensor:
    """(elements,) eV/Å, such that an atom's force error over its uncertainty has a mean square of one."""
    squares = [np.square(errors / distances**power) for distances, errors in groups]
    common = np.median([each.mean() for each in squares if len(each)])
    # Elements' errors differ severalfold, so here the others count for no more than one atom.
    return torch.from_numpy(np.sqrt([(each.sum() + common) / (len(each) + 1) for each in squares]))
