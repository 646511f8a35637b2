"""A guess at a molecule's Hessian from its bonds and angles, which saves BFGS most of its steps."""

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

# Typical of covalent molecules: a bond in eV/Å², an angle in eV/rad², and for all else, such as torsions,
# a spring in eV/Å² on each coordinate.
_BOND, _ANGLE, _FLOOR = 35.0, 4.0, 1.5
# Over the sum of covalent radii.
_LONGEST_BOND = 1.35
_MOST_BONDS = 4


def model_hessian(atoms: Atoms) -> np.ndarray | None:
    """(3 atoms, 3 atoms) in eV/Å². None unless each atom has one to four bonds, as in a molecule."""
    count, radii = len(atoms), covalent_radii[atoms.numbers]
    vectors = atoms.positions - atoms.positions[:, None]
    distances = np.sqrt((vectors * vectors).sum(axis=2))
    np.fill_diagonal(distances, np.inf)
    stretches = distances / (radii + radii[:, None])
    # Each bond is listed from both of its ends.
    centers, ends = np.nonzero(stretches < _LONGEST_BOND)
    bonds = np.bincount(centers, minlength=count)
    if bonds.min() < 1 or bonds.max() > _MOST_BONDS:
        return None
    lengths = distances[centers, ends, None]
    directions = vectors[centers, ends] / lengths
    strengths = np.exp(1 - stretches[centers, ends, None] ** 2)

    # A row for each spring: the gradient of its length or angle, times the root of its stiffness.
    one, other = np.nonzero((centers[:, None] == centers) & (ends[:, None] != ends))
    cosines = (directions[one] * directions[other]).sum(axis=1, keepdims=True)
    # A straight angle has no gradient, so its spring fades out.
    scales = np.sqrt(_ANGLE * strengths[one] * strengths[other] / 2 / np.maximum(1 - cosines**2, 0.01))
    near = scales * (cosines * directions[one] - directions[other]) / lengths[one]
    far = scales * (cosines * directions[other] - directions[one]) / lengths[other]
    along = np.sqrt(_BOND * strengths / 2) * directions
    rows = np.zeros((len(one) + len(ends), count, 3))
    of_angles, of_bonds = np.arange(len(one)), np.arange(len(one), len(rows))
    rows[of_angles, ends[one]], rows[of_angles, ends[other]] = near, far
    rows[of_angles, centers[one]] = -near - far
    rows[of_bonds, ends], rows[of_bonds, centers] = along, -along
    rows = rows.reshape(len(rows), -1)
    return rows.T @ rows + _FLOOR * np.eye(3 * count)
