"""Fitting a network's uncertainty: what is usual from the training frames, its size from the validation's."""

import copy
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
import scipy.linalg
import torch

from mlpot.core.potential import Potential, device_of
from mlpot.data.labelled import Frame
from mlpot.errors import InputError
from mlpot.networks.base import Network, featured_term
from mlpot.networks.last_layer import Calibration
from mlpot.serving.metrics import Comparison, compare_samples
from mlpot.serving.samples import Sample, chunks, join_samples, spread

if TYPE_CHECKING:
    from mlpot.training.data import StructureDataModule

# Beyond the training data errors grow somewhat faster than the distance. Within a mixed set they grow more
# slowly, and its validation frames overrule this power once their log distances vary by more than that.
_POWER, _POWER_VARIANCE, _LEAST_POWER = 1.25, 0.15, 0.5
# The directions in which features hardly vary tell the most, so the ridge only has to stay above float32
# rounding. As shares of the features' mean variance, and of their mean square.
_RIDGE, _ROUNDING = 1e-7, 1e-10
# What all elements have in common counts for each like so many of its own atoms, which helps a rare one.
_PRIOR_ATOMS = 4
_VALIDATION_ATOMS, _FEWEST_FRAMES = 10_000, 10
# An error below so many eV/Å, or this share of the upper quartile, is small by symmetry and says nothing of
# the model. One of this many times the median is likely a wrong label's.
_SYMMETRIC_ERROR, _SYMMETRIC_SHARE, _OUTLIER = 1e-5, 0.05, 6.0


def calibrate(potential: Potential, data: "StructureDataModule") -> Potential:
    """A copy of `potential` that gives `uncertainties`, through `MLPotCalculator` and once it is saved.

    Args:
        potential: A trained network, or a sum with one.
        data: What it was trained and validated on. A bounded number of frames is used. The validation
            frames need forces.
    """
    if not isinstance(potential, Potential):
        raise InputError(f"expected a Potential, not a {type(potential).__name__}: use mlpot.load first")
    if not hasattr(data, "representative_samples"):
        raise InputError(f"data must be an mlpot.training.StructureDataModule, not a {type(data).__name__}")
    if (network := featured_term(potential)) is None:
        raise InputError("only a network that sees all atoms has an uncertainty of its own: use a committee")
    frames = data.splits()
    name = "validation" if "validation" in frames else "train"
    most = max(_FEWEST_FRAMES, round(_VALIDATION_ATOMS / frames[name].sizes.mean()))
    # Where few frames have forces, an even spread of all could miss them.
    usable = [index for index in spread(len(frames[name]), 20 * most) if _has_forces(frames[name][index])]
    if not usable:
        raise InputError(
            f"an uncertainty is calibrated on force errors, and the {name} frames have no forces"
        )
    if name == "train":
        warnings.warn("with no validation frames, the uncertainty is likely to be too small", stacklevel=2)

    means, whitenings = _usual_features(network, data.representative_samples(potential))
    ones = torch.ones_like(means[:, 0])
    distances = Calibration(means, whitenings, ones, ones[0], network.weights_digest())
    samples = data.samples_of(name, potential)
    chosen = [samples[usable[k]] for k in spread(len(usable), most)]
    groups = _by_element(network, list(compare_samples(potential, chosen, distances)))
    power = _power(groups)
    calibration = distances._replace(scales=_scales(groups, power), power=ones.new_tensor(power))
    calibrated = copy.deepcopy(potential)
    cast(Network, featured_term(calibrated)).set_calibration(calibration)
    return calibrated


def _has_forces(frame: Frame) -> bool:
    return "forces" in frame.labels and frame.weights[1] > 0


def _usual_features(network: Network, samples: Sequence[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each element's mean, and the matrix that makes its covariance the identity."""
    batches = [join_samples(chunk).batch for chunk in chunks(samples)]
    features = np.concatenate([network.descriptors(batch.to(device_of(network))) for batch in batches])
    species = network.species_in(np.concatenate([batch.numbers.numpy() for batch in batches]))
    if not np.isfinite(features).all():
        raise InputError("the network's features are NaN or infinite on its training frames")
    groups = [features[species == each] for each in range(len(network.offsets))]
    means = np.array([(group if len(group) else features).mean(0) for group in groups])
    sums = np.array([(group - mean).T @ (group - mean) for group, mean in zip(groups, means, strict=True)])
    counts = np.array([len(group) for group in groups])[:, None, None]
    covariances = (sums + _PRIOR_ATOMS * sums.sum(0) / len(features)) / (counts + _PRIOR_ATOMS)
    variances, axes = np.linalg.eigh(covariances)
    ridge = _RIDGE * variances.mean(1, keepdims=True) + _ROUNDING * np.square(features).mean() + 1e-20
    scaled = axes / np.sqrt(variances.clip(min=0) + ridge)[:, None]
    # The same lengths from a triangular matrix, of which a kernel need read only half.
    whitenings = np.array([scipy.linalg.rq(each, mode="r") for each in scaled])
    return torch.from_numpy(means), torch.from_numpy(np.ascontiguousarray(whitenings))


def _by_element(network: Network, comparisons: Sequence[Comparison]) -> list[np.ndarray]:
    """For each element, (2, atoms): the distances and the force errors of the atoms that tell anything."""
    atoms = np.hstack([np.array([each.uncertainties, each.force_errors]) for each in comparisons])
    species = network.species_in(np.concatenate([each.numbers for each in comparisons]))
    if not (telling := (atoms[0] > 0) & (atoms[1] > _SYMMETRIC_ERROR)).any():
        raise InputError("the validation frames have no force errors to calibrate on, as in perfect crystals")
    groups = [atoms[:, telling & (species == each)] for each in range(len(network.offsets))]
    return [_without_outliers(group) if group.size else group for group in groups]


def _without_outliers(group: np.ndarray) -> np.ndarray:
    group = group[:, group[1] > _SYMMETRIC_SHARE * np.quantile(group[1], 0.75, method="lower")]
    ratios = group[1] / group[0]
    return group[:, ratios <= _OUTLIER * np.median(ratios)]


def _power(groups: Sequence[np.ndarray]) -> float:
    """The slope of log error against log distance within the elements, drawn toward `_POWER`."""
    logs = [np.log(group) for group in groups if group.size]
    distances, errors = np.hstack([each - each.mean(1, keepdims=True) for each in logs])
    slope = (np.mean(distances * errors) + _POWER_VARIANCE * _POWER) / (distances.var() + _POWER_VARIANCE)
    return float(np.clip(slope, _LEAST_POWER, _POWER))


def _scales(groups: Sequence[np.ndarray], power: float) -> torch.Tensor:
    """(elements,) eV/Å, such that an atom's force error over its uncertainty has a mean square of one."""
    squares = [np.square(errors / distances**power) for distances, errors in groups]
    common = np.median([each.mean() for each in squares if len(each)])
    # Elements' errors differ severalfold, so here the others count for no more than one atom.
    return torch.from_numpy(np.sqrt([(each.sum() + common) / (len(each) + 1) for each in squares]))
