"""Potentials as a user would write them, at the top of a file so that they can be saved."""

import numpy as np
import torch

import mlpot


class Yukawa(mlpot.PairPotential):
    def __init__(self, cutoff=4.5):
        super().__init__(cutoff)
        self.strength = torch.nn.Parameter(torch.tensor(0.125))

    def pair_energy(self, r, numbers_i, numbers_j):
        fade = (1 - (r / self.cutoff) ** 2) ** 4
        return self.strength * numbers_i * numbers_j * torch.exp(-0.75 * r) / r * fade


def yukawa(r, numbers_i, numbers_j, strength=0.125):
    return strength * numbers_i * numbers_j * np.exp(-0.75 * r) / r * (1 - (r / 4.5) ** 2) ** 4


class Embedded(mlpot.SitePotential):
    def __init__(self, cutoff=4.0):
        super().__init__(cutoff)
        self.depth = torch.nn.Parameter(torch.tensor(0.25))

    def site_energy(self, vectors, number, neighbor_numbers):
        weights = neighbor_numbers * (1 - (vectors * vectors).sum(1) / self.cutoff**2) ** 4
        dipole = (weights[:, None] * vectors).sum(0)
        return 0.01 * (dipole * dipole).sum() - self.depth * torch.sqrt(number + weights.sum())


def embedded(vectors, number, neighbor_numbers, depth=0.25):
    weights = neighbor_numbers * (1 - (vectors * vectors).sum(1) / 16) ** 4
    dipole = weights @ vectors
    return 0.01 * dipole @ dipole - depth * np.sqrt(number + weights.sum())


def springs(positions, cell, stiffness=0.125):
    """Between atoms that follow each other, and on the cell's edges."""
    lengths = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    return stiffness * np.sum((lengths - 2) ** 2) + 0.01 * np.sum(cell * cell)


def pair_loop(positions, height=2.0):
    total = 0.0
    for i in range(len(positions)):
        for j in range(i):
            r = np.linalg.norm(positions[i] - positions[j])
            total += height * max(0.0, 1 - r / 4.0) ** 4
    return total


class Halved(mlpot.Potential):
    def __init__(self, inner):
        super().__init__(inner.cutoff)
        self.held = torch.nn.ModuleDict({"inner": inner})

    def forward(self, batch):
        return self.held["inner"](batch) / 2
