"""The local equivariant network of the `fast` preset."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mlpot.core.local import SitePotential
from mlpot.networks.base import Network, Pairs, Sites, random_weights
from mlpot.networks.basis import radial_basis
from mlpot.networks.correlation import Correlation

# Up to this many elements each get their own density. More share them, so the cost stops growing.
_SPECIES_CHANNELS = 4


class LocalNetwork(Network, SitePotential):
    """An atom's energy from its own neighbors alone, with correlations of up to five bodies.

    Args:
        elements: Atomic numbers.
        cutoff: In Å.
        radial: Radial functions per species channel.
        degree: The highest of the spherical harmonics, 3 or 4.
        channels: Equivariant channels.
        hidden: Width of the MLP.
        seed: For the initial weights; the global generator is left alone.
    """

    cutoff: float

    def __init__(
        self,
        elements: Sequence[int],
        cutoff: float,
        radial: int,
        degree: int,
        channels: int,
        hidden: int,
        seed: int = 0,
    ) -> None:
        generator = torch.Generator().manual_seed(seed)
        super().__init__(elements, cutoff, hidden, generator)
        self.radial, count = radial, len(self.offsets)
        shared = random_weights(generator, count, _SPECIES_CHANNELS, fan_in=_SPECIES_CHANNELS)
        # With one element, `features` skips it.
        own = nn.Parameter(torch.eye(count), requires_grad=count > 1)
        self.neighbor_embedding = shared if count > _SPECIES_CHANNELS else own
        densities = radial * self.neighbor_embedding.shape[1]
        self.correlation = Correlation(count, densities, degree, channels, hidden, generator)
        self.float()

    def features(self, sites: Sites, pairs: Pairs) -> Tensor:
        radial = pairs.weights[:, None] * radial_basis(pairs.fractions, self.radial, 1, pairs.unrolled)
        if len(self.offsets) > 1:
            embedding = self.neighbor_embedding.T[:, sites.neighbor_species].transpose(0, 1)
            radial = (embedding[:, :, None] * radial[:, None]).flatten(1, 2)
        angular = self.correlation.angular(pairs, axis=1)
        density = angular.to_harmonics(torch.bmm(angular.values, radial.mT))
        return self.correlation(density, sites.species).scalars

    def site_energy(self, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor) -> Tensor:
        """Less its element's offset, which `offsets_beside_kernel` has."""
        sites = self._one_site(vectors, number, neighbor_numbers)
        pairs = self.pairs(sites)
        return self._above_offsets(sites, pairs, self.features(sites, pairs))[0]
