"""What a new network takes from the training data before the first step, and after the last."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from ase.data import chemical_symbols, covalent_radii
from torch import Tensor

from mlpot.core.batch import Batch, join_batches
from mlpot.core.potential import Potential, device_of
from mlpot.networks.base import Network
from mlpot.networks.correlation import Correlation
from mlpot.serving.samples import Sample, Values, chunks, join_samples, join_values, predict
from mlpot.terms.subset import batch_within, innermost, members_of
from mlpot.training.presets import recipe_for

_DENSITY_SCALE = 2.0
# A hotter run has somewhat shorter bonds than the data. The network extrapolates to those better than ZBL.
_CORE_MARGIN = 0.85
# In eV. Offsets that move further than this show that new data have other zeros of energy.
_SAME_ZERO = 0.1


def last_network(potential: Potential) -> Network | None:
    """It may be inside a subset, and then must not be given whole structures."""
    return next((term for term in map(innermost, potential.terms[::-1]) if isinstance(term, Network)), None)


def holder_of(network: Network, potential: Potential) -> Potential:
    """The term that is `network`, or a subset around it."""
    return next(term for term in potential.terms[::-1] if innermost(term) is network)


def is_calibrated(network: Network) -> bool:
    """False for one straight from its constructor."""
    return bool(network.offsets.any() or network.energy_scale != 1)


def _batches(holder: Potential, samples: Sequence[Sample]) -> Iterator[Batch]:
    """What the network that `holder` is or holds sees of `samples`."""
    joined = (join_batches([sample.batch for sample in chunk]) for chunk in chunks(samples))
    return filter(None, (batch_within(holder, batch) for batch in joined))


def _members(holder: Potential, sample: Sample) -> np.ndarray:
    return members_of(holder, sample.batch.structures[0])


def element_counts(holder: Potential, samples: Sequence[Sample]) -> Tensor:
    """(frames, elements of `holder`'s innermost term) in float64, among the atoms that it sees."""
    elements = innermost(holder).elements
    numbers = (sample.batch.structures[0].numbers[_members(holder, sample)] for sample in samples)
    return torch.from_numpy(np.array([(each[:, None] == elements).sum(0) for each in numbers], np.float64))


@torch.no_grad()
def residuals(potential: Potential, samples: Sequence[Sample]) -> Values:
    """Labels less predictions, on the CPU."""
    parts = []
    for chunk in (join_samples(each).to(device_of(potential)) for each in chunks(samples)):
        predictions = predict(potential, chunk.batch, chunk.known)
        parts.append(
            Values(*((label - value).cpu() for label, value in zip(chunk.labels, predictions, strict=True)))
        )
    return join_values(parts)


@torch.no_grad()
def calibrate(network: Network, total: Potential, samples: Sequence[Sample]) -> None:
    """Set the buffers of `network`, which is in `total`, so that it starts at the right scale."""
    holder = holder_of(network, total)
    _set_core_distances(network, holder, samples)
    _whiten_densities(network, holder, samples)
    network.energy_scale.zero_()
    missing = refit_offsets(network, total, samples)
    by_frame = zip(
        missing.forces.split([len(sample.batch.numbers) for sample in samples]), samples, strict=True
    )
    own = torch.cat([forces[_members(holder, sample)] for forces, sample in by_frame])
    spread = own.square().nanmean().sqrt()
    network.energy_scale.fill_(spread.nan_to_num(1.0).clamp(min=1e-3))


@torch.no_grad()
def recalibrate(network: Network, total: Potential, samples: Sequence[Sample], new: Sequence[int]) -> None:
    """Adapt a trained `network` to other data, with the atomic numbers `new`, keeping what it learned."""
    cores, before = network.core_distances.clone(), network.offsets.clone()
    holder = holder_of(network, total)
    _set_core_distances(network, holder, samples)
    network.core_distances.clamp_(max=cores)

    refit_offsets(network, total, samples, new)
    elements = network.elements or ()
    counts = zip(elements, element_counts(holder, samples).sum(0), strict=True)
    absent = [chemical_symbols[number] for number, count in counts if not count]
    moves = zip(elements, (network.offsets - before).tolist(), strict=True)
    if absent and any(abs(move) > _SAME_ZERO for number, move in moves if number not in new):
        warnings.warn(
            f"the new data have other zeros of energy, but no {', '.join(absent)}, which keep their old ones",
            stacklevel=2,
        )


def refit_offsets(
    network: Network, total: Potential, samples: Sequence[Sample], new: Sequence[int] = ()
) -> Values:
    """Least squares on the energy per atom, but exact for isolated atoms. Returns the earlier residuals."""
    holder, errors = holder_of(network, total), residuals(total, samples)
    missing = errors.energy
    counts, count = element_counts(holder, samples), len(network.offsets)
    sizes = torch.tensor([len(sample.batch.numbers) for sample in samples])
    alone = torch.tensor([_is_alone(network, holder, sample) for sample in samples])
    singles, bonded = missing.isfinite() & alone, missing.isfinite() & ~alone
    fractions = counts[bonded] / sizes[bonded, None]
    isolated = counts[singles].T @ missing[singles] / counts[singles].sum(0).clamp(min=1)
    # One composition cannot tell the elements' zeros apart, so they start from the isolated atoms': a huge
    # isolated shift would be a pit or a wall as an atom leaves. The rest goes to the least known elements.
    change, is_open = isolated.clone(), ~counts[singles].any(0)
    is_new = torch.tensor([number in new for number in network.elements or ()])
    for free in (is_new & is_open, is_open, torch.ones(count)):
        change += torch.linalg.pinv(fractions * free, rtol=1e-8) @ (missing[bonded] - fractions @ change)
    network.offsets += change.to(network.offsets.device)
    network.isolated_shifts += ((isolated - change) * ~is_open).to(network.offsets.device)
    return errors


def _is_alone(network: Network, holder: Potential, sample: Sample) -> bool:
    batch = batch_within(holder, sample.batch) if len(sample.batch.numbers) == 1 else None
    return batch is not None and not batch.neighborhood(network.radius).mask.any()


def _set_core_distances(network: Network, holder: Potential, samples: Sequence[Sample]) -> None:
    """A little under the shortest distance seen for each pair of elements, or under a covalent bond."""
    radii = torch.from_numpy(covalent_radii[list(network.elements or ())])
    closest = (radii[:, None] + radii).flatten()
    for batch in _batches(holder, samples):
        neighbors = batch.neighborhood(network.radius)
        species = network.species_of.cpu()[batch.numbers]
        kinds = species[:, None] * len(radii) + species[neighbors.indices]
        closest.scatter_reduce_(0, kinds[neighbors.mask], neighbors.distances[neighbors.mask], "amin")
    network.core_distances.copy_(_CORE_MARGIN * closest.view_as(network.core_distances))


def _whiten_densities(network: Network, holder: Potential, samples: Sequence[Sample]) -> None:
    """Make the densities of each degree less correlated and of unit size, whatever the material's density."""
    atoms = sum(len(_members(holder, sample)) for sample in samples)
    some = samples[:: min(max(1, atoms // 5000), max(1, len(samples) // 20))]
    batches = [batch.to(device_of(network)) for batch in _batches(holder, some)]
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
