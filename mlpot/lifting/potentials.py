"""Lifted code as a pair or site potential, at fixed values of its parameters."""

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.core.local import LocalPotential, PairPotential, SitePotential
from mlpot.lifting.extraction import SiteFormulas
from mlpot.lifting.ranges import Ranges


class Lifted(LocalPotential):
    """It is the code's only for structures with exactly these elements."""

    def __init__(
        self, name: str, formulas: SiteFormulas, ranges: Ranges, cutoff: float, parameters: Tensor
    ) -> None:
        super().__init__(cutoff, {pair[0] for pair in ranges})
        self.name, self.formulas, self.ranges = name, formulas, ranges
        self.values = parameters.detach().clone()

    def energies(self, batch: Batch, parameters: Tensor) -> Tensor:
        """(atoms,) eV, at any values."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        self._check_if_eager(batch)
        return self.energies(batch, self.values.to(batch.positions.device))


class LiftedPairs(Lifted, PairPotential):
    def __init__(self, *args: object) -> None:
        super().__init__(*args)  # type: ignore[arg-type]
        self._step, self._offsets = self.formulas.bonded.pair_step(), np.zeros(len(chemical_symbols))
        for number, energy in (self.formulas.offsets or {}).items():
            self._offsets[number] = energy

    def pair_energy(self, r: Tensor, numbers_i: Tensor, numbers_j: Tensor) -> Tensor:
        return self._at(self.values, r * r, numbers_i, numbers_j)

    def energies_of_squares(self, squares: Tensor, *columns: Tensor) -> Tensor:
        return self._at(self.values, squares, *columns[:2])

    def offsets_beside_kernel(self, numbers: np.ndarray) -> np.ndarray | None:
        return self._offsets[numbers] if self._offsets.any() else None

    def energies(self, batch: Batch, parameters: Tensor) -> Tensor:
        pairs = self._sum_over_pairs(
            lambda r, *both: self._at(parameters, r * r, *both), batch, torch.float64
        )
        return pairs + pairs.new_tensor(self._offsets)[batch.numbers]

    def _at(self, parameters: Tensor, squares: Tensor, numbers_i: Tensor, numbers_j: Tensor) -> Tensor:
        half = self.formulas.bonded(squares, numbers_i, numbers_j, parameters, self._step)
        return (2 * half).expand(squares.shape)


class LiftedSites(Lifted, SitePotential):
    def site_energy(self, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor) -> Tensor:
        return self._at(self.values, vectors, number, neighbor_numbers)

    def energy_of_site(self, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor) -> Tensor:
        return self.site_energy(vectors, number, neighbor_numbers)

    def energies(self, batch: Batch, parameters: Tensor) -> Tensor:
        return self._sum_over_sites(
            torch.vmap(lambda *site: self._at(parameters, *site)), batch, torch.float64
        )

    def _at(self, parameters: Tensor, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor) -> Tensor:
        arguments = vectors, number, neighbor_numbers, parameters, None
        if not len(vectors):
            return self.formulas.alone(*arguments)
        energy = self.formulas.bonded(*arguments).reshape(())
        if min(self.ranges.values()) >= self.cutoff:
            return energy
        limits = np.zeros((len(chemical_symbols),) * 2)
        limits[*zip(*self.ranges, strict=True)] = list(self.ranges.values())
        is_near = (vectors * vectors).sum(1) < vectors.new_tensor(limits**2)[number[None], neighbor_numbers]
        return torch.where(is_near.any(), energy, self.formulas.alone(*arguments))


def lifted(name: str, formulas: SiteFormulas, ranges: Ranges, cutoff: float, parameters: Tensor) -> Lifted:
    return (LiftedSites if formulas.offsets is None else LiftedPairs)(
        name, formulas, ranges, cutoff, parameters
    )
