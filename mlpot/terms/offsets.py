"""A constant energy for each element."""

from collections.abc import Sequence

import torch
from ase.data import chemical_symbols
from torch import Tensor, nn

from mlpot.core.batch import Batch
from mlpot.core.potential import Potential
from mlpot.core.results import Results
from mlpot.core.verifier import Engine
from mlpot.networks.base import species_table


class Offsets(Potential):
    """The data's zeros of energy, for a model that has no place of its own for them. Always in float64.

    Args:
        elements: Atomic numbers.
    """

    why_eager = "it is a constant for each element"
    _kept_in_float64 = ("offsets",)
    species_of: Tensor

    def __init__(self, elements: Sequence[int]) -> None:
        super().__init__(elements=elements)
        numbers = list(self.elements or ())
        self.offsets = nn.Parameter(torch.zeros(len(numbers), dtype=torch.float64))
        self.register_buffer("species_of", species_table(numbers), persistent=False)

    @property
    def reach(self) -> float:
        return 0.0

    def extra_repr(self) -> str:
        pairs = zip(self.elements or (), self.offsets.tolist(), strict=True)
        return ", ".join(f"{chemical_symbols[number]}: {value:.6f} eV" for number, value in pairs)

    def forward(self, batch: Batch) -> Tensor:
        self._check_if_eager(batch)
        return self.offsets[self.species_of[batch.numbers]]

    def _differentiate(self, batch: Batch, engine: Engine) -> Results[Tensor]:
        """There is nothing to differentiate, or to compile."""
        strain = batch.cells.new_zeros((len(batch.cells), 6))
        return Results(self(batch), torch.zeros_like(batch.positions), strain)
