"""How Ewald's method splits 1/r for a given accuracy, and which sum a cell gets for the smooth part."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from mlpot.errors import InputError

# In Å: the standard deviation of the Gaussians. At the density of a solid, both parts then cost about alike.
SMEARING = 1.4
# Both sums fade out over this last share of their range, so that no energy jumps as a pair or a wave leaves.
_FADING = 0.1
# Up to so many atoms, the exact symmetries of the plain sum are worth more than the mesh's speed.
_ATOMS_WITHOUT_MESH = 200
# A mesh point costs as much as this many products of a wave and an atom.
_MESH_POINT_COST = 1.5
# Of mesh points, or of such products. So many take up to 10 GB.
_MOST_VALUES = 6e7


def fading(fractions: Tensor) -> Tensor:
    """Of a sum's range: 1 for most of it, and 0 from its end on, with two continuous derivatives."""
    rest = ((1 - fractions) / _FADING).clamp(0, 1)
    return rest**3 * (10 + rest * (6 * rest - 15))


@dataclass(frozen=True)
class Split:
    """Nothing here depends on the cell, so a barostat changes no parameter of the energy.

    Attributes:
        accuracy: The root-mean-square error of a force among unit charges at the density of a solid, as a
            share of the force between two of them 1 Å apart.
    """

    accuracy: float

    @property
    def _decay(self) -> float:
        """Both sums end where their terms have fallen off as exp(-decay²)."""
        return math.sqrt(math.log(5 / self.accuracy)) / (1 - _FADING / 2)

    @property
    def cutoff(self) -> float:
        """Of the sum over neighbors, in Å."""
        return math.sqrt(2) * SMEARING * self._decay

    @property
    def wave_cutoff(self) -> float:
        """The longest wave vector, in 1/Å."""
        return math.sqrt(2) / SMEARING * self._decay

    @property
    def _spacing(self) -> float:
        """Of the mesh, in Å. With splines over five points, aliasing spoils forces as its fourth power."""
        return min(2 * math.pi * SMEARING * (self.accuracy / 2) ** 0.25, math.pi / self.wave_cutoff)

    def vacuum(self, period: float) -> float:
        """In Å, between the images of a slab. A wave of length `period` in its plane dies away across it."""
        return max(self.cutoff, period * math.log(200 / self.accuracy) / (2 * math.pi))

    def mesh_for(self, basis: np.ndarray, atoms: int) -> tuple[int, ...] | None:
        """The points along each vector of `basis`, or None where a plain sum over waves is better."""
        volume, counts = abs(np.linalg.det(basis)), np.ceil(np.linalg.norm(basis, axis=1) / self._spacing)
        # Both costs are per volume, so that a run does not change its method as its cell changes.
        products, points = atoms * self.wave_cutoff**3 / (12 * math.pi**2), self._spacing**-3
        prefers_mesh = atoms > _ATOMS_WITHOUT_MESH and products > _MESH_POINT_COST * points
        plain_fits, mesh_fits = products * volume <= _MOST_VALUES, counts.prod() <= _MOST_VALUES
        if not (plain_fits or mesh_fits):
            raise InputError(
                f"an Ewald sum over {volume:,.0f} Å³ at an accuracy of {self.accuracy:g} needs "
                f"{counts.prod():.2g} mesh points, and the limit is {_MOST_VALUES:.0g}. Give Coulomb a "
                "larger `accuracy`, such as 1e-4, or turn pbc off for a molecule"
            )
        if plain_fits and not (prefers_mesh and mesh_fits):
            return None
        return tuple(next_fast_len(int(count), real=True) for count in counts)

    def waves(self, basis: np.ndarray) -> np.ndarray:
        """(waves, 3) whole multiples of the reciprocal vectors, with one of each opposite pair."""
        limits = np.floor(self.wave_cutoff * np.linalg.norm(basis, axis=1) / (2 * math.pi)).astype(int)
        multiples = np.indices(2 * limits + 1).reshape(3, -1).T - limits
        # In this order, the second half is the opposite of the first.
        multiples = multiples[: len(multiples) // 2]
        lengths = 2 * math.pi * np.linalg.norm(multiples @ np.linalg.inv(basis).T, axis=1)
        return multiples[lengths < self.wave_cutoff]


def smooth_part(distances: Tensor) -> Tensor:
    """What the sum over waves holds of 1/r, in 1/Å."""
    return torch.erf(distances / (math.sqrt(2) * SMEARING)) / distances
