"""A guess at a molecule's Hessian from its bonds, which saves BFGS most of its steps."""

from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

# Typical of covalent molecules: a bond in eV/Å², and for what has no spring of its own, such as the turning
# of a methyl group, one on each coordinate.
_BOND, _FLOOR = 35.0, 1.5
# In eV/rad². The last two keep conjugated parts flat.
_ANGLE, _OUT_OF_PLANE, _TORSION = 4.0, 1.5, 0.3
# Over the sum of covalent radii.
_LONGEST_BOND = 1.35
_MOST_BONDS = 4

# For each atom that springs of one kind join: its index, (springs,), and the gradient by its position of
# their lengths or angles, times the root of their stiffness, (springs, 3).
Springs = list[tuple[np.ndarray, np.ndarray]]


class _Bonds(NamedTuple):
    """Each is listed from both of its atoms, in the order of `centers`."""

    centers: np.ndarray
    ends: np.ndarray
    lengths: np.ndarray  # (bonds, 1) Å
    directions: np.ndarray  # (bonds, 3)
    strengths: np.ndarray  # (bonds, 1): 1 at the sum of covalent radii
    counts: np.ndarray  # (atoms,)


def model_hessian(atoms: Atoms) -> np.ndarray | None:
    """(3 atoms, 3 atoms) in eV/Å². None unless each atom has one to four bonds, as in a molecule."""
    bonds = _bonds_of(atoms)
    if bonds.counts.min() < 1 or bonds.counts.max() > _MOST_BONDS:
        return None
    hessian = _FLOOR * np.eye(3 * len(atoms))
    for springs in filter(None, (kind(bonds) for kind in (_stretches, _angles, _out_of_plane, _torsions))):
        count = len(springs[0][0])
        rows, each = np.zeros((count, len(atoms), 3)), np.arange(count)
        for indices, gradients in springs:
            rows[each, indices] += gradients
        flat = rows.reshape(count, len(hessian))
        hessian += flat.T @ flat
    return hessian


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(axis=-1, keepdims=True)


def _bonds_of(atoms: Atoms) -> _Bonds:
    radii, vectors = covalent_radii[atoms.numbers], atoms.positions - atoms.positions[:, None]
    distances = np.sqrt(_dot(vectors, vectors))[..., 0]
    np.fill_diagonal(distances, np.inf)
    stretches = distances / (radii + radii[:, None])
    centers, ends = np.nonzero(stretches < _LONGEST_BOND)
    lengths, strengths = distances[centers, ends, None], np.exp(1 - stretches[centers, ends, None] ** 2)
    counts = np.bincount(centers, minlength=len(atoms))
    return _Bonds(centers, ends, lengths, vectors[centers, ends] / lengths, strengths, counts)


def _stretches(bonds: _Bonds) -> Springs:
    along = np.sqrt(_BOND * bonds.strengths / 2) * bonds.directions
    return [(bonds.ends, along), (bonds.centers, -along)]


def _angles(bonds: _Bonds) -> Springs:
    centers, ends, lengths, directions, strengths, _ = bonds
    one, other = np.nonzero((centers[:, None] == centers) & (ends[:, None] < ends))
    cosines = _dot(directions[one], directions[other])
    # A straight angle has no gradient, so its spring fades out.
    scales = np.sqrt(_ANGLE * strengths[one] * strengths[other] / np.maximum(1 - cosines**2, 0.01))
    near = scales * (cosines * directions[one] - directions[other]) / lengths[one]
    far = scales * (cosines * directions[other] - directions[one]) / lengths[other]
    return [(ends[one], near), (ends[other], far), (centers[one], -near - far)]


def _out_of_plane(bonds: _Bonds) -> Springs:
    """The summed tilt of an atom's three bonds, which their angles do not feel where they lie flat."""
    triples = np.flatnonzero(bonds.counts[bonds.centers] == 3).reshape(-1, 3).T
    if not triples.size:
        return []
    directions = bonds.directions[triples]
    # The gradient of their triple product, which no rotation changes. Of unit length for angles of 120°.
    normals = np.cross(np.roll(directions, -1, axis=0), np.roll(directions, -2, axis=0)) / 0.866
    across = normals - _dot(normals, directions) * directions
    tilts = np.sqrt(_OUT_OF_PLANE) * across / bonds.lengths[triples]
    return [*zip(bonds.ends[triples], tilts, strict=True), (bonds.centers[triples[0]], -tilts.sum(axis=0))]


def _torsions(bonds: _Bonds) -> Springs:
    """About each bond that may be partly double: both of its atoms have two or three bonds."""
    centers, ends, lengths, directions, strengths, counts = bonds
    unsaturated = (counts == 2) | (counts == 3)
    axes = np.flatnonzero(unsaturated[centers] & unsaturated[ends] & (centers < ends))
    if not axes.size:
        return []
    before = (centers == centers[axes, None]) & (ends != ends[axes, None])
    after = (centers == ends[axes, None]) & (ends != centers[axes, None])
    chains = [
        (axis, first, last)
        for axis, firsts, lasts in zip(axes, before, after, strict=True)
        for first in np.flatnonzero(firsts)
        for last in np.flatnonzero(lasts)
    ]
    axis, *arms = np.transpose(chains)
    springs: Springs = []
    for arm, sign in zip(arms, (1, -1), strict=True):
        across = np.cross(directions[arm], directions[axis])
        turn = sign * np.sqrt(_TORSION * strengths[axis]) * across
        turn /= lengths[arm] * np.maximum(_dot(across, across), 0.3)
        # The axis takes the opposite push, shared by the lever rule.
        share = (sign < 0) + lengths[arm] * _dot(directions[arm], directions[axis]) / lengths[axis]
        springs += [(ends[arm], turn), (centers[axis], (share - 1) * turn), (ends[axis], -share * turn)]
    return springs
