"""The local equivariant network of the `fast` preset."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mlpot.core.local import SitePotential
from mlpot.networks.base import Network, Pairs, Sites, random_weights
from mlpot.networks.basis import radial_basis
from mlpot.networks.correlation import Correlation
from mlpot.networks.sharing import OWN_SHARE, Shared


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
        species_channels: Up to this many elements each get their own density. More share them.
        cohesion: As for `Network`.
        shares: Likewise.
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
        species_channels: int = 4,
        cohesion: bool = False,
        shares: bool = False,
    ) -> None:
        generator = torch.Generator().manual_seed(seed)
        super().__init__(elements, cutoff, hidden, generator, cohesion, shares)
        self.radial, numbers = radial, self.elements or ()
        count, are_many = len(numbers), len(numbers) > species_channels
        shared = random_weights(generator, count, species_channels, fan_in=species_channels)
        # With one element, `features` skips it.
        own = nn.Parameter(torch.eye(count), requires_grad=count > 1)
        self.neighbor_embedding = shared if are_many else own
        self.neighbor_embedding_sharing: nn.Module = nn.Identity()
        if shares and are_many:
            # With no factor on the own rows, so that those of a network with fewer elements can be copied.
            self.neighbor_embedding_sharing = Shared(numbers, shared, generator, own_share=1)
            shared.data *= OWN_SHARE
        densities = radial * self.neighbor_embedding.shape[1]
        self.correlation = Correlation(numbers, densities, degree, channels, hidden, generator, shares)
        self.float()

    def derived(self) -> dict[str, Tensor]:
        return super().derived() | {"neighbors": self.neighbor_embedding_sharing(self.neighbor_embedding)}

    def features(self, sites: Sites, pairs: Pairs) -> Tensor:
        radial = pairs.weights[:, None] * radial_basis(pairs.fractions, self.radial, 1, pairs.unrolled)
        if len(self.offsets) > 1:
            embedding = self.derived()["neighbors"][sites.neighbor_species].mT
            radial = (embedding[:, :, None] * radial[:, None]).flatten(1, 2)
        angular = self.correlation.angular(pairs, axis=1)
        density = angular.to_harmonics(torch.bmm(angular.values, radial.mT))
        return self.correlation(density, sites.species).scalars

    def site_energy(self, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor) -> Tensor:
        """Less its element's offset, which `offsets_beside_kernel` has."""
        sites = self._one_site(vectors, number, neighbor_numbers)
        pairs = self.pairs(sites)
        return self._above_offsets(sites, pairs, self.features(sites, pairs))[0]
