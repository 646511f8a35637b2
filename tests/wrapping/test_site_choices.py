"""Site code that branches or sorts for each neighbor runs on kernels."""

import heapq
import itertools
import math

import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import neighbor_list

import mlpot
from tests.helpers import numerical_gradient, used_kernels

pytestmark = pytest.mark.slow

CUTOFF = 3.3


def fade(r):
    if r < 2.0:
        return 1.0
    if r > 3.1:
        return 0.0
    return 0.5 + 0.5 * math.cos(math.pi * (r - 2.0) / 1.1)


def branches_for_each(vectors):
    total = 0.0
    for j, a in enumerate(vectors):
        r = np.linalg.norm(a)
        if r < 0.01:
            raise ValueError(f"two atoms are {r} apart")
        if (weight := fade(r)) == 0:
            continue
        for k, b in enumerate(vectors):
            if k != j and b @ b < 3.1**2:
                total += weight * fade(np.linalg.norm(b)) * math.sqrt(3.1**2 - b @ b) * (a @ b) ** 2 / 100
    return total


def sorts_arrays(vectors):
    r = np.linalg.norm(vectors, axis=1)
    nearest = vectors[np.argsort(r)[:3]]
    total = np.sum((nearest @ nearest.T) ** 2) / 100 + np.sort(r) @ np.arange(len(r)) / 10
    total += np.sum(np.partition(r, 1)[:2] ** 2) + np.median(r) + np.sum(np.cumsum(np.sort(r)) ** 2) / 100
    return (
        total
        + vectors[np.argmin(r)] @ vectors[r.argmax()]
        + np.sum(vectors[np.argpartition(r, 1)[:2]].sum(0) ** 2)
    )


def sorts_lists(vectors):
    by_length = sorted(vectors, key=np.linalg.norm)
    pairs = [(np.linalg.norm(v), k) for k, v in enumerate(vectors)]
    pairs.sort(reverse=True)
    total = by_length[0] @ by_length[1] + pairs[0][0] * vectors[pairs[1][1]] @ by_length[0]
    return (
        total
        + min(vectors, key=lambda v: v @ v) @ max(vectors, key=lambda v: v @ v)
        + sum(heapq.nsmallest(2, [r for r, _ in pairs]))
    )


def collects_bonds(vectors):
    bonds = []
    for v in vectors:
        if v @ v < 2.5**2:
            bonds.append(v)
    if not bonds:
        return -1.0
    total = sum(math.cos(a @ b) for a, b in itertools.combinations(bonds, 2))
    return total / len(bonds) + sum(sorted(v @ v for v in bonds)[:2])


def selects(vectors):
    r = np.linalg.norm(vectors, axis=1)
    (near,) = np.where(r < 2.5)
    if len(near) == 0:
        return 0.0
    return (
        np.mean(r[near])
        + np.sum(np.sort(r[r > 1.9])[:2])
        + sum(vectors[j] @ vectors[near].sum(0) for j in near)
    )


@pytest.mark.parametrize("function", [branches_for_each, sorts_arrays, sorts_lists, collects_bonds, selects])
def test_it_gets_kernels(function):
    def total(positions):
        i, vectors = neighbor_list("iD", Atoms(atoms.numbers, positions), CUTOFF)
        return sum(function(vectors[i == k]) for k in range(len(atoms)))

    # All of its atoms have five neighbors, so one kernel serves.
    corners = np.concatenate([np.eye(3), -np.eye(3)])
    atoms, calculator = Atoms("Si6"), mlpot.MLPotCalculator(mlpot.wrap_site(function, CUTOFF), compile=True)
    for seed in range(3):
        atoms.positions = 1.4 * corners + np.random.default_rng(seed).uniform(-0.17, 0.17, (6, 3))
        assert calculator.get_potential_energy(atoms) == pytest.approx(total(atoms.positions), rel=1e-10)
        assert calculator.get_forces(atoms) == pytest.approx(
            -numerical_gradient(total, atoms.positions), abs=1e-6
        )
    assert used_kernels(calculator)
