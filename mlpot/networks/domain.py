"""The surroundings that a network's training atoms had, and how far outside those an atom is.

A network's features are trained to tell the energies of its data apart, and may hardly change at a surface,
in a gas, or below the distance where its input levels off. These measures of plain geometry do.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlpot.core.batch import Batch, Components
from mlpot.networks.basis import envelope

# A grade rises by this for each factor of e in the coordination. This share of the data's highest is added
# to every coordination, so that a free atom has a grade of about 14.
_COORDINATION_SLOPE, _COORDINATION_FLOOR = 5.0, 0.05
# A grade rises by one for this much asymmetry, a fifth of a metal surface's, and for each such share by which
# a pair is closer than any in the data.
_ASYMMETRY_STEP, _CLOSER = 0.4, 0.1
# Below one, a grade falls so many times as fast. Among usual atoms, the features alone rank the errors.
_FADING = 10.0


class Surroundings(NamedTuple):
    """Of atoms, within a network's cutoff. Each is (atoms,), but the last two are (atoms, slots)."""

    species: Tensor
    coordinations: Tensor  # a smooth count of neighbors
    # The length of a sum of the directions to them, which is large at a surface and in the layer under it.
    asymmetries: Tensor
    fractions: Tensor  # distances over the cutoff, and one in padding
    neighbor_species: Tensor

    @classmethod
    def in_batch(cls, batch: Batch, cutoff: float, species_of: Tensor) -> "Surroundings":
        """On the CPU, in float64. `species_of` has the index of each atomic number."""
        found, species = batch.neighborhood(cutoff), species_of[batch.numbers]
        fractions = torch.where(found.mask, found.distances / cutoff, 1)
        own = cls._of(found.components, fractions, cutoff, species, species[found.indices])
        return cls(*(each.detach().cpu() for each in own))

    @classmethod
    def of_site(
        cls, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor, cutoff: float, species_of: Tensor
    ) -> "Surroundings":
        """From the arguments of `site_energy`."""
        x, y, z = vectors.detach()[None].unbind(-1)
        fractions = ((x * x + y * y + z * z).sqrt() / cutoff).clamp(max=1)
        species, neighbors = species_of[number[None]], species_of[neighbor_numbers[None]]
        return cls._of((x, y, z), fractions, cutoff, species, neighbors)

    @classmethod
    def _of(
        cls, components: Components, fractions: Tensor, cutoff: float, species: Tensor, neighbors: Tensor
    ) -> "Surroundings":
        # Far neighbors count most, since thermal motion turns their directions least.
        weights = fractions * (1 - fractions * fractions)
        x, y, z = ((weights * each).sum(1) for each in components)
        asymmetries = (x * x + y * y + z * z).sqrt() / cutoff
        return cls(species, envelope(fractions).sum(1), asymmetries, fractions, neighbors)


class Domain(NamedTuple):
    """Where each grade is one. All are on the CPU in float64, and their names are in the model file."""

    references: Tensor  # (elements,) Mahalanobis distances
    least_coordinations: Tensor  # (elements,)
    most_coordinations: Tensor  # (elements,)
    asymmetries: Tensor  # (elements,)
    closest: Tensor  # (elements, elements) fractions of the cutoff, and one for a pair that never met
    allowances: Tensor  # (3,) at least one: what the three `grades` are divided by
    exponent: Tensor  # () at least one: a grade of g stands for the distance `reference * g ** exponent`

    def grades(self, atoms: Surroundings) -> list[Tensor]:
        """Each (atoms,): by the coordination, the asymmetry and the closest pair. Above one is outside."""
        dtype, species = atoms.fractions.dtype, atoms.species
        least, most, asymmetry = (table.to(dtype)[species] for table in self[1:4])
        floor = _COORDINATION_FLOOR * most
        own = atoms.coordinations + floor
        outside = torch.maximum((least + floor) / own, own / (most + floor)).log()
        # A pair that never met thus sets in smoothly at the cutoff.
        steepness = ((1 - _CLOSER) / self.closest).clamp(min=1).to(dtype)
        if len(steepness) > 1:
            steepness = steepness[species[:, None], atoms.neighbor_species]
        closeness = (1 - atoms.fractions * steepness).amax(1) / _CLOSER
        found = (
            1 + _COORDINATION_SLOPE * outside,
            1 + (atoms.asymmetries - asymmetry) / _ASYMMETRY_STEP,
            closeness,
        )
        return [each / allowance for each, allowance in zip(found, self.allowances.tolist(), strict=True)]

    def distances(self, atoms: Surroundings) -> Tensor:
        """(atoms,) the worst of the `grades`, as a Mahalanobis distance. It is zero well inside."""
        first, second, third = self.grades(atoms)
        worst = torch.maximum(torch.maximum(first, second), third)
        faded = torch.minimum(worst, 1 + _FADING * (worst - 1)).clamp(min=0)
        return self.references.to(faded.dtype)[atoms.species] * faded ** self.exponent.item()

    def fits(self, elements: int) -> bool:
        return [tensor.shape for tensor in self] == [*[(elements,)] * 4, (elements, elements), (3,), ()]
