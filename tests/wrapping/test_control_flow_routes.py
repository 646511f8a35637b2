"""Whole-structure code with control flow keeps one graph while the atoms move, or builds another."""

import itertools
import math

import numpy as np
import pytest
import scipy.stats
from ase import Atoms

import mlpot
from tests.helpers import numerical_gradient

BOX, CUTOFF = 5.0, 2.4


def minimum_image_by_hand(x):
    total = 0.0
    for i, j in itertools.combinations(range(len(x)), 2):
        dx, dy, dz = x[i] - x[j]
        while dx > BOX / 2:
            dx -= BOX
        while dx < -BOX / 2:
            dx += BOX
        if abs(dy) > BOX / 2:
            dy -= math.copysign(BOX, dy)
        dz -= BOX * int(dz / BOX + (0.5 if dz > 0 else -0.5))
        r2 = dx * dx + dy * dy + dz * dz
        if r2 < 1e-6:
            raise ValueError(f"atoms {i} and {j} overlap at {r2:.2e}")
        total += (CUTOFF**2 - r2) ** 2 if 0 < r2 < CUTOFF**2 else 0.0
    return total


def table_by_hand(x, table=np.cos(np.arange(26) / 5)):  # noqa: B008
    total = 0.0
    for a, b in itertools.combinations(x, 2):
        r = np.linalg.norm(a - b)
        if r >= CUTOFF:
            continue
        k = int(r / 0.1)
        total += table[k] + (r / 0.1 - k) * (table[k + 1] - table[k])
    return total


def angles_among_near_atoms(x):
    total = 0.0
    for i in range(len(x)):
        near = [j for j in range(len(x)) if j != i and np.linalg.norm(x[j] - x[i]) < 3.5]
        for a in range(len(near)):
            for b in near[a + 1 :]:
                total += math.cos((x[near[a]] - x[i]) @ (x[b] - x[i]))
    return total


def nearest_two(x):
    rows = (sorted((np.linalg.norm(a - b), j) for j, b in enumerate(x) if j != i) for i, a in enumerate(x))
    return sum(first[0] * second[0] for first, second, *_ in rows)


def opaque_where_it_never_goes(x):
    if np.abs(x).max() > 1e3:
        return scipy.stats.skew(x.ravel()) + float(f"{x[0, 0]}")
    return np.sum(np.sin(x))


def served(function, seeds):
    calculator = mlpot.MLPotCalculator(mlpot.wrap(function), compile=True)
    for seed in seeds:
        atoms = Atoms("Ar5", np.random.default_rng(seed).uniform(0, BOX, (5, 3)))
        atoms.positions[:, 0] += BOX * seed * np.arange(5) * (function is minimum_image_by_hand)
        assert calculator.get_potential_energy(atoms) == pytest.approx(function(atoms.get_positions()), 1e-10)
        slopes = numerical_gradient(lambda x: function(x.copy()), atoms.positions)
        assert calculator.get_forces(atoms) == pytest.approx(-slopes, abs=1e-5)
    return calculator.evaluator.runners[0].compilations


@pytest.mark.parametrize(
    "function",
    [minimum_image_by_hand, table_by_hand, angles_among_near_atoms, nearest_two, opaque_where_it_never_goes],
)
def test_one_graph_serves_every_geometry(function):
    assert served(function, range(4)) == 1


def writes_to_the_nearer(x):
    first, second = x[:2].copy(), x[2:4].copy()
    nearer = first if np.linalg.norm(first) < np.linalg.norm(second) else second
    nearer *= 2
    return np.sum(np.sin(first) * second)


def test_what_cannot_be_merged_has_a_graph_for_each_outcome():
    assert served(writes_to_the_nearer, range(6)) == 2
