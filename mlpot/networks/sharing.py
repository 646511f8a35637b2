"""What like elements learn together."""

from collections.abc import Sequence

import numpy as np
import torch
from ase.data import covalent_radii
from torch import Tensor, nn

from mlpot.networks.periodic_table import element_descriptors

# The length of an element's descriptors, beside the constant one that all have.
_SPREAD = 2.0
# An element's own row counts so much, so it changes more slowly and at a higher penalty than what is shared.
OWN_SHARE = 0.3


class Shared(nn.Module):
    """Makes a table by element from the elements' own rows and a linear function of their descriptors.

    Its name is that of the own rows with "_sharing" after it, by which `freeze` takes the two as one.

    Args:
        elements: Atomic numbers.
        own: The first such rows. What is added to them starts with their spread.
        generator: For the initial weights.
        own_share: The factor on them.
    """

    descriptors: Tensor

    def __init__(
        self, elements: Sequence[int], own: Tensor, generator: torch.Generator, own_share: float = OWN_SHARE
    ) -> None:
        super().__init__()
        known, self._own_share = element_descriptors(elements), own_share
        rows = np.c_[np.ones(len(known)), _SPREAD * known / known.shape[1] ** 0.5]
        # Stored, so that a model outlives any correction of the periodic table's figures.
        self.register_buffer("descriptors", torch.tensor(rows, dtype=torch.float32))
        first = torch.randn(rows.shape[1], own[0].numel(), generator=generator, dtype=torch.float32)
        self.shared_weights = nn.Parameter(own.detach().std(correction=0) * first / (1 + _SPREAD**2) ** 0.5)

    def forward(self, own: Tensor) -> Tensor:
        return torch.addmm(
            own.flatten(1), self.descriptors, self.shared_weights, beta=self._own_share
        ).view_as(own)


def sharing(elements: Sequence[int], own: Tensor, generator: torch.Generator, shares: bool) -> nn.Module:
    """What makes a table from the elements' `own` rows."""
    return Shared(elements, own, generator) if shares else nn.Identity()


class Sizes(nn.Module):
    """Four learned numbers for each element, which add up to those of a pair.

    They are a shift of the distance that the network sees, as a fraction of the cutoff; and the radius in Å,
    the decay in 1/Å and the logarithm of the strength in eV of an exponential repulsion. With the shift, a
    bond of usual length looks alike whatever its elements.
    """

    starts: Tensor
    steps: Tensor

    def __init__(self, elements: Sequence[int], cutoff: float, generator: torch.Generator) -> None:
        super().__init__()
        radii = covalent_radii[list(elements)]
        starts = np.broadcast_arrays(0.7 * (radii - 1.3) / cutoff, radii, 1.2, np.log(0.1) / 2)
        self.register_buffer("starts", torch.tensor(np.column_stack(starts), dtype=torch.float32))
        self.register_buffer("steps", 0.3 * torch.tensor([1 / cutoff, 1, 1, 1], dtype=torch.float32))
        self.changes = nn.Parameter(torch.zeros(len(radii), 4, dtype=torch.float32))
        self.changes_sharing = Shared(elements, self.changes, generator)

    def derived(self) -> dict[str, Tensor]:
        return {"table": torch.addcmul(self.starts, self.steps, self.changes_sharing(self.changes))}

    def forward(self, species: Tensor, neighbor_species: Tensor) -> Sequence[Tensor]:
        """Each (atoms, slots)."""
        table = self.derived()["table"]
        return (table[species][:, None] + table[neighbor_species]).unbind(-1)
