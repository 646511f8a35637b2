"""Neighbor search in any cell: triclinic, smaller than the cutoff, partly periodic, or none.

The search yields integers alone. Vectors are then plain arithmetic on positions and cell, so derivatives flow
through them. Every pair of atoms is tried, so the time grows with the square of their number.
"""

import itertools

import numpy as np
from numpy.typing import ArrayLike

# How many candidate pairs are tried at once, which bounds the memory.
BLOCK_SIZE = 300_000


def find_pairs(
    positions: np.ndarray, cell: np.ndarray | None, pbc: ArrayLike, cutoff: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pair closer than `cutoff` once, as integers: first (pairs,), second (pairs,), shifts (pairs, 3).

    `positions` is (atoms, 3) and may lie outside the (3, 3) `cell`, whose rows are the lattice vectors.
    `pbc` is one flag or three. Rows that are not periodic are ignored, and `cell` may be None if all are.
    """
    if not np.isfinite(positions).all():
        raise ValueError("the positions must be finite")
    axes = np.flatnonzero(np.broadcast_to(pbc, 3))
    lattice, dual = _periodic_lattice(cell, axes)
    # The nearest image is within half a cell along each axis, and the cell's heights are 1 / |dual|.
    reach = np.floor(cutoff * np.linalg.norm(dual, axis=0) + 0.5).astype(int)
    images = np.array(list(itertools.product(*(range(-n, n + 1) for n in reach))), dtype=int)
    # Opposite images mirror each other in this list, so its second half has each self-pair once.
    forward = np.arange(len(images)) > len(images) // 2

    atoms = np.arange(len(positions))
    rows = max(1, BLOCK_SIZE // max(1, len(atoms) * len(images)))
    blocks = [np.zeros((0, 5), dtype=int)]
    for start in range(0, len(atoms), rows):
        first, second = np.nonzero(atoms[start : start + rows, None] <= atoms)
        first = first + start
        differences = positions[second] - positions[first]
        nearest = -np.round(differences @ dual)
        vectors = (differences + nearest @ lattice)[:, None] + images @ lattice
        close = np.einsum("pix,pix->pi", vectors, vectors) < cutoff**2
        pair, image = np.nonzero(close & ((first != second)[:, None] | forward))
        shifts = (nearest[pair].astype(int) + images[image]) @ np.eye(3, dtype=int)[axes]
        blocks.append(np.column_stack([first[pair], second[pair], shifts]))
    found = np.concatenate(blocks)
    return found[:, 0], found[:, 1], found[:, 2:]


def pair_vectors(
    positions: np.ndarray, cell: np.ndarray | None, first: np.ndarray, second: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    """The (..., 3) vectors from the atoms `first` to the images of the atoms `second`."""
    differences = positions[second] - positions[first]
    return differences if cell is None else differences + shifts @ cell


def padded_neighbors(
    positions: np.ndarray, cell: np.ndarray | None, pbc: ArrayLike, cutoff: float
) -> tuple[np.ndarray, np.ndarray]:
    """Every atom's neighbors: their (atoms, K, 3) vectors and (atoms, K) indices.

    K is the largest count. Spare slots hold the atom's own index and a vector twice as long as `cutoff`,
    so a potential that vanishes past its cutoff needs no mask.
    """
    first, second, shifts = find_pairs(positions, cell, pbc, cutoff)
    centers = np.concatenate([first, second])
    order = np.argsort(centers, kind="stable")
    counts = np.bincount(centers, minlength=len(positions))
    filled = np.arange(counts.max(initial=0)) < counts[:, None]

    atoms = np.arange(len(positions))[:, None]
    indices = np.repeat(atoms, filled.shape[1], axis=1)
    indices[filled] = np.concatenate([second, first])[order]
    padded_shifts = np.zeros((*filled.shape, 3), dtype=int)
    padded_shifts[filled] = np.concatenate([shifts, -shifts])[order]
    vectors = pair_vectors(positions, cell, atoms, indices, padded_shifts)
    return np.where(filled[..., None], vectors, np.array([2.0 * cutoff, 0.0, 0.0])), indices


def _periodic_lattice(cell: np.ndarray | None, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (axes, 3) periodic vectors, and the (3, axes) matrix that turns a vector into fractions of them."""
    if len(axes) == 0:
        return np.zeros((0, 3)), np.zeros((3, 0))
    if cell is None:
        raise ValueError("a periodic structure needs a cell")
    lattice = cell[axes]
    metric = lattice @ lattice.T
    if not np.linalg.det(metric) > 1e-12 * np.prod(np.diag(metric)):
        raise ValueError("the cell's periodic vectors must be finite, nonzero and independent")
    return lattice, lattice.T @ np.linalg.inv(metric)
