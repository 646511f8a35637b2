"""Summing blocks or rows into a Hessian, or into its trace alone."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy import sparse

_BLOCKS_BEFORE_MERGING = 500_000

# Atoms, (sites, members), with their symmetric (sites, members, members, 3, 3) blocks.
Blocks = Iterable[tuple[np.ndarray, np.ndarray]]
# Consecutive rows of the whole matrix, each (rows, 3 atoms).
Rows = Iterable[np.ndarray]


class Dense:
    def from_blocks(self, blocks: Blocks, atoms: int) -> np.ndarray:
        matrix = np.zeros((3 * atoms, 3 * atoms))
        for members, values in blocks:
            rows = 3 * members[:, :, None, None] + np.arange(3)
            _add_rows(matrix.reshape(-1, 3), (rows * atoms + members[:, None, :, None]).ravel(), values)
        return matrix

    def from_rows(self, rows: Rows, atoms: int) -> np.ndarray:
        matrix = np.concatenate(list(rows)) / 2
        return matrix + matrix.T


class Sparse:
    def from_blocks(self, blocks: Blocks, atoms: int) -> sparse.csr_array:
        parts, waiting = [(np.zeros(0, int), np.zeros((0, 9)))], 0
        for members, values in blocks:
            parts.append(((members[:, :, None] * atoms + members[:, None]).ravel(), values.reshape(-1, 9)))
            waiting += len(parts[-1][0])
            # Sites share most of their entries, so unmerged they would take several times the memory.
            if waiting > max(len(parts[0][0]), _BLOCKS_BEFORE_MERGING):
                parts, waiting = [_merged(parts)], 0
        places, values = _merged(parts)
        starts = np.searchsorted(places, atoms * np.arange(atoms + 1))
        layout = values.reshape(-1, 3, 3), places % atoms, starts
        return sparse.csr_array(sparse.bsr_array(layout, (3 * atoms, 3 * atoms)))

    def from_rows(self, rows: Rows, atoms: int) -> sparse.csr_array:
        matrix = sparse.vstack([sparse.csr_array(each / 2) for each in rows])
        return sparse.csr_array(matrix + matrix.T)


class Trace:
    def from_blocks(self, blocks: Blocks, atoms: int) -> float:
        # In a small cell, two members may be images of one atom.
        return sum(
            float(np.einsum("kaa->", values[members[:, :, None] == members[:, None]]))
            for members, values in blocks
        )

    def from_rows(self, rows: Rows, atoms: int) -> float:
        total, start = 0.0, 0
        for each in rows:
            total, start = total + float(np.trace(each, start)), start + len(each)
        return total


Assembly = Dense | Sparse | Trace


def _add_rows(total: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    # NumPy's `add.at` takes ten times as long on whole rows.
    torch.from_numpy(total).index_add_(
        0, torch.from_numpy(rows), torch.from_numpy(values).reshape(len(rows), total.shape[1])
    )


def _merged(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    places = np.unique(np.concatenate([part[0] for part in parts]))
    total = np.zeros((len(places), 9))
    for own, values in parts:
        _add_rows(total, np.searchsorted(places, own), values)
    return places, total
