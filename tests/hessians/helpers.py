"""Hessians by differences of the forces, and small systems to take them of."""

import numpy as np
from ase.build import bulk

import mlpot


def by_differences(potential, atoms, step=1e-5):
    atoms = atoms.copy()
    atoms.calc = mlpot.MLPotCalculator(potential, compile=False, dtype="float64")
    start, rows = atoms.get_positions(), []
    for change in step * np.eye(start.size).reshape(-1, *start.shape):
        forces = []
        for positions in (start - change, start + change):
            atoms.positions = positions
            forces.append(atoms.get_forces().ravel())
        rows.append((forces[0] - forces[1]) / (2 * step))
    return np.array(rows)


def assert_close(found, expected, tolerance=1e-6):
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def small_carbide():
    """Smaller than the cutoffs, so that atoms are neighbors of their own images."""
    atoms = bulk("SiC", "zincblende", a=4.6).repeat((2, 1, 1))
    atoms.rattle(0.1, seed=1)
    return atoms


def chain(positions, stiffness=3.0):
    lengths = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    return stiffness * np.sum((lengths - 1.5) ** 2) + np.sin(lengths[0] * lengths[-1])
