"""A user's code, which the stored models name. Each release's folder has a copy that never changes."""

import numpy as np
import torch
from ase.calculators.lj import LennardJones

import mlpot


def morse(r, depth=0.3, stiffness=1.4, distance=2.6):
    decay = np.exp(-stiffness * (r - distance))
    return depth * decay * (decay - 2)


def by_element(r, numbers_i, numbers_j, strengths, powers):
    return strengths[numbers_i] * strengths[numbers_j] * np.polyval(powers, r) * np.exp(-r)


def embedding(vectors, strength=1.5):
    r = np.linalg.norm(vectors, axis=1)
    return -strength * np.sqrt(0.01 + np.sum((1 - r / 4.0) ** 4))


def all_pairs(positions, height=2.0):
    first, second = np.triu_indices(len(positions), 1)
    r = np.linalg.norm(positions[first] - positions[second], axis=1)
    return height * np.sum(np.maximum(1 - r / 4.0, 0) ** 3)


def waves(where, cell, amplitude=1.0):
    return amplitude * np.sum(np.cos(2 * np.pi * where @ np.linalg.inv(cell)) ** 2) + np.linalg.det(cell) / 50


def spring(positions, stiffness=0.1):
    arms = positions - positions.mean(axis=0)
    return stiffness * np.sum(arms**2), -2 * stiffness * arms


def in_field(atoms):
    return atoms.info["field"] * np.sum(atoms.arrays["coupling"] * atoms.positions[:, 2])


class Calculator(LennardJones):
    pass


class Density(mlpot.Potential):
    def __init__(self, cutoff, widths=(1.0, 2.0)):
        super().__init__(cutoff)
        self.widths = widths
        self.layer = torch.nn.Linear(len(widths), 1)

    def forward(self, batch):
        neighbors = batch.neighborhood(self.cutoff, self.dtype)
        fading = neighbors.mask * (1 - neighbors.distances / self.cutoff) ** 2
        sums = [(fading * torch.exp(-neighbors.distances / width)).sum(1) for width in self.widths]
        return torch.tanh(self.layer(torch.stack(sums, dim=1)))[:, 0]
