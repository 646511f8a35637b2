"""Screened nuclear repulsion, after Ziegler, Biersack and Littmark (1985)."""

import torch
from ase.units import Bohr, Hartree
from torch import Tensor

# The universal screening function, as (weight, decay) pairs, and its length in Å.
_SCREENING = ((0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162))
_SCREENING_LENGTH = 0.46850


def zbl_constants(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """For every two of these atomic numbers, Z₁Z₂e²/4πε₀ in eV·Å and the inverse screening length in 1/Å."""
    charges = numbers.double()
    sizes = charges**0.23
    return Hartree * Bohr * charges[:, None] * charges, (sizes[:, None] + sizes) / _SCREENING_LENGTH


def zbl_energy(distances: Tensor, strengths: Tensor, inverse_lengths: Tensor) -> Tensor:
    """The energy of each pair in eV, from distances in Å and the pairs' `zbl_constants`."""
    reduced = distances * inverse_lengths
    screening = sum(weight * torch.exp(-decay * reduced) for weight, decay in _SCREENING)
    return strengths * screening / distances
