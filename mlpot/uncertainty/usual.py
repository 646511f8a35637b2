"""What is usual among a network's training atoms: their features, and their surroundings."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch

from mlpot.core.potential import device_of
from mlpot.errors import InputError
from mlpot.networks.base import Network
from mlpot.networks.domain import Domain, Surroundings
from mlpot.networks.last_layer import mahalanobis
from mlpot.serving.samples import Sample, chunks, join_samples

# The directions in which features hardly vary tell the most, so the ridge only has to stay above float32
# rounding. As shares of the features' mean variance, and of their mean square.
_RIDGE, _ROUNDING = 1e-7, 1e-10
# What all elements have in common counts for each like so many of its own atoms, which helps a rare one.
_PRIOR_ATOMS = 4
# The share of unseen atoms that the features may flag, and that each measure of the surroundings may.
_BY_FEATURES, _BY_SURROUNDINGS = 0.001, 0.0005
_FOLDS = 5
# Validation frames widen the limits by no more than this, so that one stray frame cannot blind a grade.
_MOST_WIDENING = 2.0
# In perfect crystals all atoms are alike and symmetric, but for rounding.
_LEAST_REFERENCE, _LEAST_ASYMMETRY, _LEAST_COORDINATION = 3.0, 0.01, 0.01
# Features are products of several densities, so their distance grows as about the cube of a displacement.
_EXPONENT = 3.0


class Seen(NamedTuple):
    """Atoms as a network sees them. Each is (atoms,), unless it says otherwise."""

    frames: np.ndarray  # the index of the one that it is in
    features: np.ndarray  # (atoms, width)
    species: np.ndarray
    coordinations: np.ndarray
    asymmetries: np.ndarray
    nearest: np.ndarray  # (atoms, elements): the distance to each element, as a fraction of the cutoff

    def where(self, kept: np.ndarray) -> "Seen":
        return Seen(*(column[kept] for column in self))

    def surroundings(self) -> Surroundings:
        """With one slot for each element."""
        columns = *self[2:], np.arange(self.nearest.shape[1])
        return Surroundings(*map(torch.from_numpy, columns))


def bonded_atoms(network: Network, samples: Sequence[Sample]) -> Seen:
    """Those with a neighbor. A free atom sets a zero of energy, and teaches nothing of the way there."""
    parts = [_seen_in(network, join_samples(chunk)) for chunk in chunks(samples)]
    frames = np.repeat(np.arange(len(samples)), [len(sample.batch.numbers) for sample in samples])
    seen = Seen(frames, *map(np.concatenate, zip(*parts, strict=True)))
    if not np.isfinite(seen.features).all():
        raise InputError("the network's features are NaN or infinite on its training or validation frames")
    return seen.where(seen.coordinations > 0)


def _seen_in(network: Network, sample: Sample) -> list[np.ndarray]:
    batch = sample.batch.to(device_of(network))
    atoms = Surroundings.in_batch(batch, network.radius, network.species_of)
    nearest = atoms.fractions.new_ones(len(atoms.species), len(network.offsets))
    nearest.scatter_reduce_(1, atoms.neighbor_species, atoms.fractions, "amin")
    return [network.descriptors(batch), *(each.numpy() for each in (*atoms[:3], nearest))]


def usual_features(atoms: Seen) -> tuple[np.ndarray, np.ndarray]:
    """Each element's mean, and the matrix that makes its covariance the identity."""
    features = atoms.features
    groups = [features[atoms.species == each] for each in range(atoms.nearest.shape[1])]
    means = np.array([(group if len(group) else features).mean(0) for group in groups])
    sums = np.array([(group - mean).T @ (group - mean) for group, mean in zip(groups, means, strict=True)])
    counts = np.array([len(group) for group in groups])[:, None, None]
    covariances = (sums + _PRIOR_ATOMS * sums.sum(0) / len(features)) / (counts + _PRIOR_ATOMS)
    variances, axes = np.linalg.eigh(covariances)
    ridge = _RIDGE * variances.mean(1, keepdims=True) + _ROUNDING * np.square(features).mean() + 1e-20
    scaled = axes / np.sqrt(variances.clip(min=0) + ridge)[:, None]
    # The same lengths from a triangular matrix, of which a kernel need read only half.
    return means, np.ascontiguousarray([scipy.linalg.rq(each, mode="r") for each in scaled])


def domain_of(training: Seen, validation: Seen | None) -> Domain:
    """With limits that few atoms pass in frames which are like these, but are not among them.

    Atoms are closer to the data that they are part of, and much closer if those are few. So each training
    frame is judged by the others, which takes neither labels nor validation frames.
    """
    count = training.nearest.shape[1]
    species, scores = map(np.hstack, zip(*(_scores(*fold) for fold in _folds(training)), strict=True))
    references = _quantiles(scores[0], species, count, 1 - _BY_FEATURES).clip(min=_LEAST_REFERENCE)
    allowances = np.quantile(scores[1:], 1 - _BY_SURROUNDINGS, axis=1).clip(min=1)
    # The extremes of a few atoms are easily passed.
    allowances *= 1 + len(species) ** -0.5
    if validation is not None and len(validation.species):
        species, scores = _scores(training, validation)
        grades = np.vstack([scores[0] / references[species], scores[1:] / allowances[:, None]])
        # With a margin for float32 rounding.
        edges = 1.01 * np.quantile(grades, 1 - _BY_FEATURES, axis=1, method="higher")
        widening = edges.clip(1, _MOST_WIDENING)
        references, allowances = references * widening[0], allowances * widening[1:]
    return _ranges(training)._replace(
        references=torch.from_numpy(references), allowances=torch.from_numpy(allowances)
    )


def _folds(atoms: Seen) -> Iterator[tuple[Seen, Seen]]:
    """The atoms that are kept, and those held out: whole frames, if there are several."""
    _, groups = np.unique(atoms.frames, return_inverse=True)
    groups = (groups if groups.any() else np.arange(len(groups))) % _FOLDS
    for fold in np.unique(groups):
        yield atoms.where(groups != fold) if groups.any() else atoms, atoms.where(groups == fold)


def _scores(known: Seen, others: Seen) -> tuple[np.ndarray, np.ndarray]:
    """The species of `others`, and (4, atoms): their Mahalanobis distances and grades of the surroundings."""
    distances = mahalanobis(others.features, others.species, *usual_features(known))
    return others.species, np.vstack([distances, *_ranges(known).grades(others.surroundings())])


def _ranges(atoms: Seen) -> Domain:
    """Of the surroundings, with no references or allowances yet."""
    species, count = atoms.species, atoms.nearest.shape[1]
    closest = np.ones((count, count))
    np.minimum.at(closest, species, atoms.nearest)
    tables = (
        np.ones(count),
        _quantiles(atoms.coordinations, species, count, _BY_SURROUNDINGS / 2),
        _quantiles(atoms.coordinations, species, count, 1 - _BY_SURROUNDINGS / 2).clip(_LEAST_COORDINATION),
        _quantiles(atoms.asymmetries, species, count, 1 - _BY_SURROUNDINGS).clip(_LEAST_ASYMMETRY),
        np.minimum(closest, closest.T),
        np.ones(3),
        np.array(_EXPONENT),
    )
    return Domain(*map(torch.from_numpy, tables))


def _quantiles(values: np.ndarray, species: np.ndarray, count: int, share: float) -> np.ndarray:
    """(elements,). One with no atoms takes that of all."""
    groups = (values[species == each] for each in range(count))
    return np.array([np.quantile(group if len(group) else values, share) for group in groups])
