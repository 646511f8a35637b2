"""What a new network takes from the training data before the first step, and after the last."""

import warnings
from collections.abc import Sequence

import torch
from ase.data import chemical_symbols, covalent_radii
from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.core.potential import Potential, device_of
from mlpot.networks.base import Network
from mlpot.networks.correlation import Correlation
from mlpot.serving.samples import Sample
from mlpot.training.free_atoms import is_alone, refit_offsets, start_cohesion
from mlpot.training.network_data import batches_of, element_counts, holder_of, members
from mlpot.training.presets import recipe_for

_DENSITY_SCALE = 2.0
# A hotter run has somewhat shorter bonds than the data. The network extrapolates to those better than ZBL.
_CORE_MARGIN = 0.85
# In eV. Offsets that move further than this show that new data have other zeros of energy.
_SAME_ZERO = 0.1


def is_calibrated(network: Network) -> bool:
    """False for one straight from its constructor."""
    return bool(network.offsets.any() or network.energy_scale != 1)


@torch.no_grad()
def calibrate(network: Network, total: Potential, samples: Sequence[Sample]) -> None:
    """Set the buffers of `network`, which is in `total`, so that it starts at the right scale."""
    holder = holder_of(network, total)
    _set_core_distances(network, holder, samples)
    _whiten_densities(network, holder, samples)
    network.energy_scale.zero_()
    start_cohesion(network, total, samples, network.elements or ())
    missing = refit_offsets(network, total, samples, network.elements)
    by_frame = zip(
        missing.forces.split([len(sample.batch.numbers) for sample in samples]), samples, strict=True
    )
    own = [(forces[members(holder, sample)], sample.weights[0, 1]) for forces, sample in by_frame]
    # A frame of little weight, such as a crushed one, must not set the scale for all.
    usual = torch.stack([weight for _, weight in own]).quantile(0.75).clamp(min=1e-30)
    spread = (
        torch.cat([forces * (weight / usual).clamp(max=1) for forces, weight in own])
        .square()
        .nanmean()
        .sqrt()
    )
    network.energy_scale.fill_(spread.nan_to_num(1.0).clamp(min=1e-3))


@torch.no_grad()
def recalibrate(network: Network, total: Potential, samples: Sequence[Sample], new: Sequence[int]) -> None:
    """Adapt a trained `network` to other data, with the atomic numbers `new`, keeping what it learned."""
    cores, before = network.core_distances.clone(), network.offsets.clone()
    holder = holder_of(network, total)
    _set_core_distances(network, holder, samples)
    network.core_distances.clamp_(max=cores)

    start_cohesion(network, total, samples, new)
    refit_offsets(network, total, samples, new)
    elements = network.elements or ()
    bound = [not is_alone(sample, network.radius) for sample in samples]
    counts = zip(elements, element_counts(holder, samples)[bound].sum(0), strict=True)
    absent = [chemical_symbols[number] for number, count in counts if not count]
    moves = zip(elements, (network.offsets - before).tolist(), strict=True)
    if absent and any(abs(move) > _SAME_ZERO for number, move in moves if number not in new):
        warnings.warn(
            f"the new data have other zeros of energy, but no {', '.join(absent)}, which keep their old ones",
            stacklevel=2,
        )


def _set_core_distances(network: Network, holder: Potential, samples: Sequence[Sample]) -> None:
    """A little under the shortest distance seen for each pair of elements, or under a covalent bond."""
    radii = torch.from_numpy(covalent_radii[list(network.elements or ())])
    closest = (radii[:, None] + radii).flatten()
    for batch in batches_of(holder, samples):
        neighbors = batch.neighborhood(network.radius)
        species = network.species_of.cpu()[batch.numbers]
        kinds = species[:, None] * len(radii) + species[neighbors.indices]
        closest.scatter_reduce_(0, kinds[neighbors.mask], neighbors.distances[neighbors.mask], "amin")
    closest = closest.view_as(network.core_distances)
    if network.shares:
        # Most pairs are rare, but an element that is squeezed by one partner can be by others.
        least = radii * (closest / (radii[:, None] + radii)).amin(1)
        closest = closest.minimum(least[:, None] + least)
    network.core_distances.copy_(_CORE_MARGIN * closest)


def _whiten_densities(network: Network, holder: Potential, samples: Sequence[Sample]) -> None:
    """Make the densities of each degree less correlated and of unit size, whatever the material's density."""
    atoms = sum(len(members(holder, sample)) for sample in samples)
    some = samples[:: min(max(1, atoms // 5000), max(1, len(samples) // 20))]
    batches = [batch.to(device_of(network)) for batch in batches_of(holder, some)]
    # Layer by layer, since each one's densities depend on the whitening of those before it.
    for layer in (module for module in network.modules() if isinstance(module, Correlation)):
        moments = _density_moments(network, layer, batches)
        values, vectors = torch.linalg.eigh(torch.einsum("lm,mpq->lpq", layer.degree_sums, moments))
        # Perfect crystals have no density of some degrees at all, so the floor is shared by all degrees.
        floor = recipe_for([network]).whitening_floor * values[1:].max() + 1e-6 * values.max() + 1e-12
        layer.whitening.copy_(_DENSITY_SCALE * vectors * (values[:, None] + floor).rsqrt() @ vectors.mT)


def _density_moments(network: Network, layer: Correlation, batches: Sequence[Batch]) -> Tensor:
    """The mean products of the densities that `layer` is given, (harmonics, densities, densities)."""
    given: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, arguments: given.append(arguments[0].double())):
        for batch in batches:
            network(batch)
    densities = torch.cat(given, dim=1)
    return densities.mT @ densities / densities.shape[1]
