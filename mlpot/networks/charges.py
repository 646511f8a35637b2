"""A small network for the charge of each atom."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from ase.data import chemical_symbols
from torch import Tensor, nn

from mlpot.compiler.values import has_values
from mlpot.core.batch import Batch, Components
from mlpot.networks.base import random_weights, species_table
from mlpot.networks.basis import envelope, radial_basis

# These sizes are part of the model format.
_RADIAL, _SPECIES_CHANNELS, _CHANNELS, _HIDDEN = 6, 4, 8, 32

# Energies of neutral structures cannot tell all charges from their opposites, so the start picks the sign.
# These are Pauling's electronegativities, rounded. Metals share one, and noble gases start as hydrogen does.
_ELECTRONEGATIVITIES = {"H": 2.2, "B": 2.0, "C": 2.6, "N": 3.0, "O": 3.4, "F": 4.0, "Si": 1.9, "P": 2.2}
_ELECTRONEGATIVITIES |= {"S": 2.6, "Cl": 3.2, "Ge": 2.0, "As": 2.2, "Se": 2.6, "Br": 3.0, "Te": 2.1, "I": 2.7}
_ELECTRONEGATIVITIES |= dict.fromkeys(["He", "Ne", "Ar", "Kr", "Xe", "Rn"], 2.2)
_OF_METALS, _NEUTRAL, _CHARGE_PER_UNIT = 1.2, 2.5, 0.3


class _Bonds(NamedTuple):
    indices: Tensor  # (atoms, slots)
    radial: Tensor  # (atoms, radial, slots): smoothly zero at the cutoff, and in padding
    directions: Components


class ChargeNetwork(nn.Module):
    """An atom's charge has three parts, all learned.

    1. Its own, from its surroundings, by which an ion far from others has a whole charge.
    2. What flows to it from its neighbors. That leaves every separate molecule's charge alone, to which the
       energy is far more sensitive, so dipoles are learned many times faster than from the first part.
    3. A share of what those lack of the structure's total, so that an added electron can go to the kind of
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
        # For the atom's own charge, the logarithm of its share, and its pull at each radial function.
        self.readout = random(count, 2 + _RADIAL, _HIDDEN, fan_in=400 * _HIDDEN)
        self.element_pulls = nn.Parameter(torch.zeros(count, _RADIAL))
        scale = [_ELECTRONEGATIVITIES.get(chemical_symbols[number], _OF_METALS) for number in elements]
        starts = [_CHARGE_PER_UNIT * (_NEUTRAL - each) for each in scale]
        self.element_charges = nn.Parameter(torch.tensor(starts, dtype=torch.float32))
        self.register_buffer("species_of", species_table(elements), persistent=False)
        self.float()

    def forward(self, batch: Batch, totals: Tensor) -> Tensor:
        """(atoms,) e in float64, which add up to the (structures,) `totals`."""
        species, bonds = self.species_of[batch.numbers], self._bonds(batch)
        inputs = self._invariants(bonds, species) @ self.input_weights + self.center_biases[species]
        # Bounded, so that no geometry far from the data gets huge charges and collapses under them.
        features = torch.tanh(nn.functional.silu(inputs) @ self.hidden_weights)
        outputs = (features[:, None] * self.readout[species]).sum(-1)
        pulls = outputs[:, 2:] + self.element_pulls[species]
        flows = (bonds.radial * (pulls[bonds.indices].mT - pulls[..., None])).sum((1, 2))
        local = (self.element_charges[species] + outputs[:, 0] + flows).double()
        shares = outputs[:, 1].double().exp()
        lacking = (totals - batch.sum_per_structure(local)) / batch.sum_per_structure(shares)
        return local + shares * lacking[batch.structure_index]

    def _bonds(self, batch: Batch) -> _Bonds:
        near = batch.neighborhood(self.cutoff, self.readout.dtype)
        rows = [near.mask, near.indices, near.distances, *near.components]
        if has_values(near.mask):
            # The table is as wide as the Ewald sum needs, which is several times what is needed here.
            slots = (~near.mask).argsort(dim=1, stable=True)[:, : max(1, int(near.mask.sum(1).max()))]
            rows = [row.gather(1, slots) for row in rows]
        mask, indices, distances, *components = rows
        fractions = distances / self.cutoff
        radial = torch.where(mask, envelope(fractions), 0)[:, None] * radial_basis(fractions, _RADIAL)
        return _Bonds(indices, radial, tuple(component / distances for component in components))

    def _invariants(self, bonds: _Bonds, species: Tensor) -> Tensor:
        """Of two and three bodies, (atoms, features)."""
        embedding = self.neighbor_embedding[species[bonds.indices]].mT
        densities = (embedding[:, :, None] * bonds.radial[:, None]).flatten(1, 2)  # (atoms, densities, slots)
        x, y, z = bonds.directions
        mixed = (math.sqrt(2) * each for each in (x * y, x * z, y * z))
        moments = torch.bmm(torch.stack([x, y, z, x * x, y * y, z * z, *mixed], dim=1), densities.mT)
        left, right = (moments @ self.density_weights).chunk(2, dim=-1)
        products = left * right
        return torch.cat([densities.sum(-1), products[:, :3].sum(1), products[:, 3:].sum(1)], dim=1)
