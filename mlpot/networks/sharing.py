"""What like elements learn together."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mlpot.networks.periodic_table import element_descriptors

X = eval(os.environ.get("X", "{}"))


class Shared(nn.Module):
    """Adds a linear function of the elements' fixed descriptors to a table that has a row for each.

    Args:
        elements: Atomic numbers.
        width: The entries in a row.
        size: Of those that it adds at first.
        generator: For the initial weights.
    """

    descriptors: Tensor

    def __init__(self, elements: Sequence[int], width: int, size: float, generator: torch.Generator) -> None:
        super().__init__()
        known = element_descriptors(elements)
        rows = np.c_[np.ones(len(known)), X.get("ds", 2) * known / known.shape[1] ** 0.5]
        # Stored, so that a model outlives any correction of the periodic table's figures.
        self.register_buffer("descriptors", torch.tensor(rows, dtype=torch.float32))
        first = torch.randn(rows.shape[1], width, generator=generator, dtype=torch.float32)
        self.weights = nn.Parameter(size * first / (1 + X.get("ds", 2) ** 2) ** 0.5)

    def forward(self, own: Tensor) -> Tensor:
        return X.get("own", 0.3) * own + (self.descriptors @ self.weights).view_as(own)


def sharing(elements: Sequence[int], own: Tensor, shares: bool, generator: torch.Generator) -> nn.Module:
    """What makes a table from the elements' `own` rows."""
    if not shares:
        return nn.Identity()
    return Shared(elements, own[0].numel(), own.detach().std(correction=0).item(), generator)
