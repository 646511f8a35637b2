"""What a new network takes from the training data before the first step, and after the last."""

from collections.abc import Iterator, Sequence

import torch
from ase.data import covalent_radii
from torch import Tensor

from mlpot.datasets.samples import Sample, Values, join_samples, join_values, predict
from mlpot.networks.local import LocalNetwork
from mlpot.potential import Potential, device_of

# Directions of the densities' covariance below this share of the largest are amplified no further. Full
# whitening would make rapid radial wiggles as cheap as smooth trends, and the network would overfit.
_WHITENING_FLOOR = 0.2
_DENSITY_SCALE = 2.0


def _chunks(samples: Sequence[Sample], device: torch.device) -> Iterator[Sample]:
    size = max(1, 1000 // max(len(sample.batch.numbers) for sample in samples))
    for start in range(0, len(samples), size):
        yield join_samples(samples[start : start + size]).to(device)


@torch.no_grad()
def residuals(potential: Potential, samples: Sequence[Sample]) -> Values:
    """Labels less predictions, on the CPU."""
    parts = []
    for chunk in _chunks(samples, device_of(potential)):
        predictions = predict(potential, chunk.batch, chunk.known)
        parts.append(
            Values(*((label - value).cpu() for label, value in zip(chunk.labels, predictions, strict=True)))
        )
    return join_values(parts)


@torch.no_grad()
def calibrate(network: LocalNetwork, total: Potential, samples: Sequence[Sample]) -> None:
    """Set the buffers of `network`, which is a term of `total`, so that it starts at the right scale."""
    _set_core_distances(network, samples)
    _whiten_densities(network, samples)
    network.energy_scale.zero_()
    missing = residuals(total, samples)
    _absorb_into_offsets(network, samples, missing.energy)
    spread = missing.forces.square().nanmean().sqrt()
    network.energy_scale.fill_(spread.nan_to_num(1.0).clamp(min=1e-3))


@torch.no_grad()
def refit_offsets(network: LocalNetwork, total: Potential, samples: Sequence[Sample]) -> None:
    """Take out the mean energy error of each element, which noisy steps never quite remove."""
    _absorb_into_offsets(network, samples, residuals(total, samples).energy)


def _absorb_into_offsets(network: LocalNetwork, samples: Sequence[Sample], missing: Tensor) -> None:
    """Least squares on the energy per atom, (frames,). Isolated atoms are matched exactly instead."""
    species_of, count = network.species_of.cpu(), len(network.offsets)
    counts = torch.stack(
        [species_of[sample.batch.numbers].bincount(minlength=count) for sample in samples]
    ).double()
    alone = torch.tensor([not _has_neighbors(network, sample) for sample in samples]) & (counts.sum(1) == 1)
    labelled = ~missing.isnan()
    fractions = counts / counts.sum(1, keepdim=True)
    # The pseudoinverse shares the energy out evenly where the composition never varies.
    change = torch.linalg.pinv(fractions[labelled & ~alone], rtol=1e-8) @ missing[labelled & ~alone]
    singles = fractions[labelled & alone]
    shifts = (singles.T @ missing[labelled & alone]) / singles.sum(0).clamp(min=1) - change * singles.any(0)
    network.offsets += change.to(network.offsets.device)
    network.isolated_shifts += shifts.to(network.offsets.device)


def _has_neighbors(network: LocalNetwork, sample: Sample) -> bool:
    return bool(sample.batch._table(network.radius).filled.any())


def _set_core_distances(network: LocalNetwork, samples: Sequence[Sample]) -> None:
    """The shortest distance seen for each pair of elements, but no more than a covalent bond."""
    radii = torch.from_numpy(covalent_radii[list(network.elements or ())])
    closest = (radii[:, None] + radii).flatten()
    for chunk in _chunks(samples, torch.device("cpu")):
        neighbors = chunk.batch.neighborhood(network.radius)
        species = network.species_of.cpu()[chunk.batch.numbers]
        kinds = species[:, None] * len(radii) + species[neighbors.indices]
        closest.scatter_reduce_(0, kinds[neighbors.mask], neighbors.distances[neighbors.mask], "amin")
    network.core_distances.copy_(closest.view_as(network.core_distances))


def _whiten_densities(network: LocalNetwork, samples: Sequence[Sample]) -> None:
    """Make the densities of each degree uncorrelated and of unit size, whatever the material's density."""
    chosen = samples[:: max(1, len(samples) // 200)]
    densities = torch.cat(
        [network.expand(network.sites(chunk.batch))[0] for chunk in _chunks(chosen, network.offsets.device)],
        dim=1,
    )
    moments = torch.einsum("map,maq->mpq", densities.double(), densities.double()) / densities.shape[1]
    values, vectors = torch.linalg.eigh(torch.einsum("lm,mpq->lpq", network.degree_sums.double(), moments))
    # Perfect crystals have no density of some degrees at all, so the floor is shared by all degrees.
    floor = _WHITENING_FLOOR * values[1:].max() + 1e-6 * values.max() + 1e-12
    network.radial_transform.copy_(_DENSITY_SCALE * vectors * (values[:, None] + floor).rsqrt() @ vectors.mT)
