"""A small network for the charge of each atom."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from ase.data import chemical_symbols
from torch import Tensor, nn

from mlpot.batch import Batch
from mlpot.compiler.values import has_values
from mlpot.networks.base import random_weights
from mlpot.networks.basis import envelope, radial_basis

# These sizes are part of the model format.
_RADIAL, _SPECIES_CHANNELS, _CHANNELS, _HIDDEN = 6, 4, 8, 32

# Energies of neutral structures cannot tell all charges from their opposites, so the start picks the sign.
# These are Pauling's electronegativities, rounded. Metals share one, and noble gases start as hydrogen does.
_ELECTRONEGATIVITIES = {"H": 2.2, "B": 2.0, "C": 2.6, "N": 3.0, "O": 3.4, "F": 4.0, "Si": 1.9, "P": 2.2}
_ELECTRONEGATIVITIES |= {"S": 2.6, "Cl": 3.2, "Ge": 2.0, "As": 2.2, "Se": 2.6, "Br": 3.0, "Te": 2.1, "I": 2.7}
_ELECTRONEGATIVITIES |= dict.fromkeys(["He", "Ne", "Ar", "Kr", "Xe", "Rn"], 2.2)
_OF_METALS, _NEUTRAL, _CHARGE_PER_UNIT = 1.2, 2.5, 0.3


class ChargeNetwork(nn.Module):
    """Each atom proposes a charge from its neighbors. What the proposals lack of the structure's total is
    shared out by weights, which are learned too.

    An ion far from others can thus propose its own whole charge, and an added electron can go to the kind of
    site that binds it.

    Args:
        elements: Atomic numbers, in order.
        cutoff: In Å.
    """

    species_of: Tensor

    def __init__(self, elements: Sequence[int], cutoff: float) -> None:
        super().__init__()
        self.elements, self.cutoff = tuple(elements), cutoff
        count, densities = len(elements), _RADIAL * _SPECIES_CHANNELS
        random = partial(random_weights, torch.Generator().manual_seed(0))
        self.neighbor_embedding = random(count, _SPECIES_CHANNELS, fan_in=_SPECIES_CHANNELS)
        self.density_weights = random(densities, 2 * _CHANNELS, fan_in=densities)
        self.input_weights = random(densities + 2 * _CHANNELS, _HIDDEN, fan_in=4 * densities)
        self.center_biases = random(count, _HIDDEN, fan_in=4)
        self.hidden_weights = random(_HIDDEN, _HIDDEN, fan_in=_HIDDEN)
        # For the proposed charge, and for the logarithm of the weight.
        self.readout = random(2, count, _HIDDEN, fan_in=400 * _HIDDEN)
        pulls = [_ELECTRONEGATIVITIES.get(chemical_symbols[number], _OF_METALS) for number in elements]
        starts = [_CHARGE_PER_UNIT * (_NEUTRAL - pull) for pull in pulls]
        self.element_charges = nn.Parameter(torch.tensor(starts, dtype=torch.float32))
        species_of = torch.zeros(len(chemical_symbols), dtype=torch.int64)
        species_of[list(elements)] = torch.arange(count)
        self.register_buffer("species_of", species_of, persistent=False)
        self.float()

    def forward(self, batch: Batch, totals: Tensor) -> Tensor:
        """(atoms,) e in float64, which add up to the (structures,) `totals`."""
        species = self.species_of[batch.numbers]
        inputs = self._invariants(batch, species) @ self.input_weights + self.center_biases[species]
        # Bounded, so that no geometry far from the data gets huge charges and collapses under them.
        features = torch.tanh(nn.functional.silu(inputs) @ self.hidden_weights)
        changes, logarithms = (features * self.readout[:, species]).sum(-1).double()
        proposed, weights = self.element_charges[species].double() + changes, logarithms.exp()
        lacking = (totals - batch.sum_per_structure(proposed)) / batch.sum_per_structure(weights)
        return proposed + weights * lacking[batch.structure_index]

    def _invariants(self, batch: Batch, species: Tensor) -> Tensor:
        """Of two and three bodies, (atoms, features)."""
        near = batch.neighborhood(self.cutoff, self.readout.dtype)
        rows = near.mask, near.indices, near.distances, *near._components
        if has_values(near.mask):
            # The table is as wide as the Ewald sum needs, which is several times what is needed here.
            slots = (~near.mask).argsort(dim=1, stable=True)[:, : max(1, int(near.mask.sum(1).max()))]
            rows = tuple(row.gather(1, slots) for row in rows)  # type: ignore[assignment]
        mask, indices, distances, *components = rows
        fractions = distances / self.cutoff
        radial = torch.where(mask, envelope(fractions), 0)[:, None] * radial_basis(fractions, _RADIAL)
        embedding = self.neighbor_embedding[species[indices]].mT
        radial = (embedding[:, :, None] * radial[:, None]).flatten(1, 2)  # (atoms, densities, slots)
        x, y, z = (component / distances for component in components)
        mixed = (math.sqrt(2) * each for each in (x * y, x * z, y * z))
        moments = torch.bmm(torch.stack([x, y, z, x * x, y * y, z * z, *mixed], dim=1), radial.mT)
        left, right = (moments @ self.density_weights).chunk(2, dim=-1)
        products = left * right
        return torch.cat([radial.sum(-1), products[:, :3].sum(1), products[:, 3:].sum(1)], dim=1)
