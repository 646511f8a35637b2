"""Sums over pairs that give up once two atoms overlap, as Monte Carlo code does."""

from itertools import combinations

import numpy as np
import pytest
from ase import Atoms
from ase.cluster import Icosahedron
from scipy.spatial.distance import pdist

import mlpot
from tests.helpers import numerical_gradient, used_kernels

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*does not vanish")]
RADII = {18: 1.3, 10: 0.9}


def summed(x, numbers, on_overlap):
    total = 0.0
    for i, j in combinations(range(len(x)), 2):
        r = np.linalg.norm(x[i] - x[j])
        if r < RADII[numbers[i]] + RADII[numbers[j]]:
            return on_overlap(total)
        if r < 5:
            total += (1 - r / 5) ** 3
    return total


def fail(total):
    raise RuntimeError("overlap")


def cluster():
    atoms = Icosahedron("Ar", 2, latticeconstant=5.3)
    atoms.numbers[1::3] = 10
    atoms.rattle(0.05)
    return atoms


@pytest.mark.parametrize("on_overlap", [lambda total: total, lambda total: 1e10, lambda total: np.inf, fail])
def test_it_is_lifted_and_an_overlap_is_an_error(on_overlap):
    def energy(x, numbers):
        return summed(x, numbers, on_overlap)

    calculator, atoms = mlpot.MLPotCalculator(mlpot.wrap(energy, cutoff=5.0), compile=True), cluster()
    expected = -numerical_gradient(lambda x: energy(x, atoms.numbers), atoms.positions)
    assert calculator.get_forces(atoms) == pytest.approx(expected, abs=1e-7)
    assert used_kernels(calculator)
    trimer = Atoms("Ar2Ne", [[9, 0, 0], [0, 0, 0], [0, 0, 2.201]])
    assert calculator.get_potential_energy(trimer) == pytest.approx((1 - 2.201 / 5) ** 3)
    trimer.positions[2, 2] = 2.199
    with pytest.raises(mlpot.MLPotError, match="atoms 1 and 2 are 2.199 Å apart.*closer than 2.2 Å"):
        calculator.get_forces(trimer)


def test_an_overlap_in_the_first_structure_is_named_too():
    potential = mlpot.wrap(lambda x: summed(x, [18] * len(x), lambda total: total), cutoff=5.0)
    with pytest.raises(mlpot.MLPotError, match="atoms 0 and 1 are 2 Å apart"):
        mlpot.MLPotCalculator(potential).get_forces(Atoms("Ar3", [[0, 0, 0], [0, 0, 2], [0, 3, 0]]))


def test_a_capped_energy_is_no_overlap():
    calculator = mlpot.MLPotCalculator(mlpot.wrap(lambda x: np.sum(1 / np.maximum(pdist(x), 2)), cutoff=5.0))
    assert calculator.get_potential_energy(Atoms("Ar2", [[0, 0, 0], [0, 0, 1]])) == pytest.approx(0.5)


def test_giving_up_does_not_hide_a_many_body_term():
    def energy(x):
        return summed(x, [18] * len(x), fail) ** 1.01

    with pytest.raises(mlpot.MLPotError, match="more than its pairs alone"):
        mlpot.MLPotCalculator(mlpot.wrap(energy, cutoff=5.0)).get_forces(Atoms("Ar2", [[0, 0, 0], [0, 0, 9]]))
