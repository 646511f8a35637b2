"""A network's sites share kernels and lanes, whatever their counts of neighbors."""

import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import neighbor_list

import mlpot
from tests.helpers import (
    assert_same,
    evaluate,
    message_passing,
    network,
    served,
    silicon_carbide,
    used_kernels,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("make", "libraries"), [(network, 1), (message_passing, 3)])
def test_a_droplet_in_its_vapor_needs_one_library_for_each_pass(make, libraries):
    atoms = silicon_carbide(2) + Atoms("CSiC", [[30, 0, 0], [50, 0, 0], [51.8, 0, 0]])
    atoms.positions, atoms.pbc = 0.93 * atoms.positions, False
    counts = set(np.bincount(neighbor_list("i", atoms, 4.5)))
    # None, one, a size of the network's, and one that is rounded up.
    assert counts >= {0, 1, 16} and any(count > 32 and count % 2 for count in counts)
    model = make().double()
    calculator = mlpot.MLPotCalculator(model, compile=True)
    assert_same(served(calculator, atoms), evaluate(model, atoms), names=("energies", "forces"))
    assert used_kernels(calculator)
    kernels = list(calculator.evaluator.runners[0].local.kernels.by_count.values())
    assert len({kernel.code for kernel in kernels}) == libraries
    assert len({id(max(kernel.tables, key=len)) for kernel in kernels}) <= libraries
