"""Keeping a trained network's dimers free of holes, at distances shorter than any in its data."""

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.networks.base import LEVELING_WIDTH, Network, core_switch

# In core distances. Further in, the network has levelled off and only the repulsion changes. A finer first
# step would ask for a wall too hard for MD, since the switch is flat there.
_FRACTIONS = torch.linspace(1, 1 - LEVELING_WIDTH, 21, dtype=torch.float64)
# In eV: the fall on the way in that is left alone.
_DIP = 0.25
_PAIRS_AT_ONCE = 100


@torch.no_grad()
def raise_walls(network: Network) -> None:
    """Set its `core_heights` to the least with which each dimer's energy keeps rising inside the core.

    Between the shortest distance of its data and where its input levels off, a network may fall by tens of
    eV, which outweighs ZBL. The heights act only inside the cores, so no training frame's result changes.
    """
    network.core_heights = None
    cores = network.core_distances.clamp(max=network.radius)
    heights, switch = torch.zeros_like(cores), core_switch(_FRACTIONS)
    # Each is (outer points, inner points).
    gains = switch - switch[:, None]
    for pairs in torch.triu_indices(*cores.shape).T.split(_PAIRS_AT_ONCE):
        first, second = pairs.T
        energies = _dimer_energies(network, pairs, cores[first, second].cpu()[:, None] * _FRACTIONS)
        falls = energies[:, :, None] - energies[:, None] - _DIP
        needed = torch.where((gains > 0) & (falls > 0), falls / gains, 0).amax((1, 2))
        heights[first, second] = heights[second, first] = needed.to(heights)
    if heights.any():
        network.core_heights = heights


def _dimer_energies(network: Network, pairs: Tensor, distances: Tensor) -> Tensor:
    """(pairs, points) eV on the CPU, for (pairs, 2) species that are (pairs, points) Å apart."""
    positions = np.zeros((*distances.shape, 2, 3))
    positions[..., :2] = 2 * network.radius * np.indices(distances.shape).transpose(1, 2, 0)[:, :, None]
    positions[..., 1, 2] = distances.numpy()
    numbers = np.array(network.elements)[pairs.numpy()].repeat(distances.shape[1], axis=0)
    batch = Batch.from_atoms(Atoms(numbers.ravel(), positions.reshape(-1, 3)), network.radius)
    return network(batch.to(network.offsets.device)).cpu().view(*distances.shape, 2).sum(2)
