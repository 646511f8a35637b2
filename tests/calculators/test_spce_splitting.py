"""The default Ewald splitting of SPC/E, which NIST gives as 5.6 over the shortest edge."""

import math

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import molecule

import mlpot
from mlpot.calculators.spce import SPCE


def water(cell):
    atoms = molecule("H2O") + molecule("H2O") + molecule("H2O")
    atoms.positions += np.repeat([[0, 0, 0], [2.0, 1.9, 1.1], [7.0, 5.0, 3.0]], 3, axis=0)
    atoms.rattle(0.1, seed=0)
    return Atoms(atoms, cell=cell, pbc=True)


def terms(atoms, alpha=None):
    return SPCE(alpha=alpha).terms(atoms.positions, atoms.cell.array, atoms.pbc, atoms.numbers)


@pytest.mark.parametrize(
    "cell", [[20, 20, 20], [20, 20, 45], [30, 20, 25], [21, 20.5, 20], [24, 20, 28, 80, 100, 70]], ids=str
)
def test_alpha_is_that_of_the_shortest_edge(cell):
    found, alpha = terms(water(cell)), 5.6 / 20
    squared_charges = 3 * 6 * 0.4238**2
    self_energy = -units.Hartree * units.Bohr * alpha / math.sqrt(math.pi) * squared_charges
    assert found["self"] == pytest.approx(self_energy, rel=1e-7)
    assert found == pytest.approx(terms(water(cell), alpha), rel=1e-9)


def test_nearly_equal_edges_stay_close_to_the_shortest():
    exact = terms(water([20, 20, 20]))["self"]
    for other in 20 + np.linspace(0, 0.1, 21):
        assert terms(water([other, 20, other]))["self"] == pytest.approx(exact, rel=5e-4)


@pytest.mark.parametrize("cell", [[20, 20, 20], [20, 20, 45], [20, 20.02, 25]], ids=str)
def test_equal_edges_keep_exact_derivatives(cell):
    report = mlpot.check(mlpot.wrap(SPCE().energy), water(cell), compile=False)
    assert report.ok and report.route == "eager", report
