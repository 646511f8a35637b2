"""The networks, with the electrostatics of the charges around their region as a further input."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from mlpot.core.batch import Batch
from mlpot.errors import InputError
from mlpot.networks.base import Network, Pairs, Sites, random_weights
from mlpot.networks.basis import radial_basis
from mlpot.networks.local import LocalNetwork
from mlpot.networks.message_passing import MessagePassingNetwork

_RADIAL, _FILTERS = 6, 8
# In Å. A force field's hydrogen may have no repulsion of its own, and the inputs must stay bounded.
SOFT_CORE = 0.7


@dataclass(frozen=True, eq=False, kw_only=True)
class SurroundedBatch(Batch):
    """A region, and what it feels of the atoms that were left out."""

    electrostatics: Tensor  # (atoms, 4) float64: the potential in V, then the field in V/Å


class _SurroundedSites(Sites):
    electrostatics: Tensor  # as in `SurroundedBatch`


class Embedded(Network):
    """Adds to an atom's features a polynomial of second degree in the potential and the field there.

    The coefficients depend on the atom's neighbors, and stand for its charge, dipole, hardness and
    polarizability. With no charges around it, or outside a `Subset`, it is the plain network.

    Args:
        elements: Atomic numbers.
        electrostatic_cutoff: Of the charges, in Å.
        settings: The plain network's other arguments.
    """

    is_local = False

    def __init__(self, elements: Sequence[int], electrostatic_cutoff: float, **settings: Any) -> None:
        require_electrostatic_cutoff(electrostatic_cutoff)
        super().__init__(elements, **settings)
        self.electrostatic_cutoff = float(electrostatic_cutoff)
        generator = torch.Generator().manual_seed(settings.get("seed", 0) + 1)
        count, width = self.readout.shape
        self.bond_weights = random_weights(generator, _RADIAL, _FILTERS, fan_in=_RADIAL)
        self.bond_gains = random_weights(generator, count, _FILTERS, fan_in=1)
        self.response_weights = random_weights(generator, width, width, fan_in=4 * width)
        self.response_gains = random_weights(generator, count, width, fan_in=1)
        # Zero, so that a network trained in vacuum starts out as it was.
        self.field_weights = nn.Parameter(torch.zeros(3 + 2 * _FILTERS, width, dtype=torch.float32))

    @property
    def reach(self) -> float:
        return max(super().reach, self.electrostatic_cutoff)

    def sites(self, batch: Batch) -> Sites:
        sites = super().sites(batch)
        if not isinstance(batch, SurroundedBatch):
            return sites
        surrounded = _SurroundedSites(*sites)
        surrounded.electrostatics = batch.electrostatics.to(self.dtype)
        return surrounded

    def features(self, sites: Sites, pairs: Pairs) -> Tensor:
        plain = super().features(sites, pairs)
        if not isinstance(sites, _SurroundedSites):
            return plain
        potential, field = sites.electrostatics[:, :1], sites.electrostatics[:, 1:]
        x, y, z = (direction * field[:, axis, None] for axis, direction in enumerate(pairs.directions))
        along = (x + y + z)[..., None]  # (atoms, slots, 1): the field toward each neighbor
        gains = self.bond_gains[sites.neighbor_species] if len(self.offsets) > 1 else self.bond_gains
        filters = radial_basis(pairs.fractions, _RADIAL).mT @ self.bond_weights
        first = filters * gains * pairs.weights[..., None] * along
        squares = potential.square(), field.square().sum(1, keepdim=True), (first * along).sum(1)
        invariants = torch.cat([potential, first.sum(1), *squares], dim=1)
        coefficients = plain @ self.response_weights + self.response_gains[sites.species]
        return plain + coefficients * (invariants @ self.field_weights)


class EmbeddedLocalNetwork(Embedded, LocalNetwork):
    pass


class EmbeddedMessagePassingNetwork(Embedded, MessagePassingNetwork):
    pass


_EMBEDDED: dict[type[Network], type[Embedded]] = {
    LocalNetwork: EmbeddedLocalNetwork,
    MessagePassingNetwork: EmbeddedMessagePassingNetwork,
}


def require_electrostatic_cutoff(cutoff: float) -> None:
    if not (isinstance(cutoff, Real) and 2 * SOFT_CORE < float(cutoff) < math.inf):
        raise InputError(
            f"electrostatic_cutoff must be a number of Å above {2 * SOFT_CORE:g}, not {cutoff!r}"
        )


def with_electrostatics(network: Network, cutoff: float) -> Network:
    """A copy that takes the charges within `cutoff` Å, and gives the same energies until it is trained."""
    if isinstance(network, Embedded):
        if network.electrostatic_cutoff != cutoff:
            raise InputError(
                f"the network must keep its electrostatic cutoff of {network.electrostatic_cutoff:g} Å"
            )
        return network
    if type(network) not in _EMBEDDED:
        raise InputError(f"{network.name} cannot take an electrostatic input")
    arguments, keywords = network.constructor_call
    _, *given = (
        inspect.signature(type(network).__init__).bind(network, *arguments, **keywords).arguments.items()
    )
    copy = _EMBEDDED[type(network)](electrostatic_cutoff=cutoff, **dict(given))
    copy.to(network.offsets.device, network.dtype).load_state_dict(copy.state_dict() | network.state_dict())
    copy.widen_range(network.training_range())
    for name, parameter in network.named_parameters():
        copy.get_parameter(name).requires_grad_(parameter.requires_grad)
    return copy
