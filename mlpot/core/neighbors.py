"""Neighbor search, and its reuse from one MD step to the next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import vesin
from ase import Atoms
from scipy.spatial import KDTree
from torch import Tensor

from mlpot.core.geometry import COINCIDENT_DISTANCE, Folded, Structure, coincidence_error, full_basis
from mlpot.errors import InputError

MAXIMUM_NEIGHBORS = 5000

# A `NeighborTable` in NumPy, which can be made inside a `torch.func` transform, and outlive it.
TableArrays = tuple[np.ndarray, ...]


class NeighborTable(NamedTuple):
    """Every atom's neighbors, one padded row per atom. An empty slot points to itself.

    Each pair stands in both of its atoms' rows, and `mirrors` links the two entries, so that forces can
    be gathered. A scatter would need atomic additions, which are slow and not reproducible.
    """

    indices: Tensor  # (atoms, slots): the neighbor
    mirrors: Tensor  # (atoms, slots): the slot of this same pair in the neighbor's row
    shifts: Tensor  # (3, atoms, slots): whole cell vectors to add to the neighbor's position
    filled: Tensor  # (atoms, slots): False for padding

    def to(self, device: torch.device | str) -> "NeighborTable":
        return NeighborTable(*(tensor.to(device) for tensor in self))


def find_neighbors(structure: Structure, cutoff: float) -> NeighborTable:
    """All pairs within `cutoff` Å, periodic images included."""
    return NeighborTable(*map(torch.from_numpy, neighbor_arrays(structure, cutoff)))


def neighbor_arrays(structure: Structure, cutoff: float) -> TableArrays:
    folded = Folded.of(structure)
    _refuse_crowding(_estimate_neighbors(folded, structure.pbc, cutoff), cutoff)
    lengths = np.where(structure.pbc, 1.0, folded.fractions.max(axis=0) + cutoff)
    search = vesin.NeighborList(cutoff=cutoff, full_list=False, n_threads=torch.get_num_threads())
    first, second, shifts, distances = search.compute(
        folded.fractions @ folded.basis, folded.basis * lengths[:, None], structure.pbc, "ijSd"
    )
    if len(distances) and distances.min() < COINCIDENT_DISTANCE:
        closest = distances.argmin()
        raise coincidence_error(int(first[closest]), int(second[closest]))
    shifts = (shifts + folded.wraps[first] - folded.wraps[second]) @ folded.reduction

    centers = np.concatenate([first, second])
    slots, (indices, mirrors, all_shifts, filled) = _rows_for(centers, len(structure.numbers), cutoff)
    entries = centers * indices.shape[1] + slots
    indices.reshape(-1)[entries] = np.concatenate([second, first])
    mirrors.reshape(-1)[entries] = np.roll(slots, len(first))
    all_shifts.reshape(3, -1)[:, entries] = np.concatenate([shifts, -shifts]).T
    filled.reshape(-1)[entries] = True
    return indices, mirrors, all_shifts, filled


def arrays_around(
    structure: Structure, centers: np.ndarray, sources: np.ndarray, cutoff: float
) -> TableArrays:
    """One row for each of the atoms `centers`, of the `sources` and their images within `cutoff` Å.

    Pairs of two sources are never looked for. Each pair stands in one row, so the mirrors mean nothing.
    """
    folded = Folded.of(structure)
    _refuse_crowding(_estimate_neighbors(folded, structure.pbc, cutoff), cutoff)
    margins, own = cutoff * np.linalg.norm(np.linalg.inv(folded.basis), axis=0), folded.fractions[centers]
    images = np.zeros((len(sources), 3))
    for axis, (low, high) in enumerate(zip(own.min(0) - margins, own.max(0) + margins, strict=True)):
        steps = np.arange(np.floor(low), np.floor(high) + 1) if structure.pbc[axis] else np.zeros(1)
        moved = folded.fractions[sources, axis, None] + steps
        kept, step = np.nonzero((moved >= low) & (moved <= high))
        sources, images = sources[kept], images[kept]
        images[:, axis] = steps[step]
    candidates = KDTree((folded.fractions[sources] + images) @ folded.basis)
    pairs = KDTree(own @ folded.basis).sparse_distance_matrix(candidates, cutoff, output_type="ndarray")
    rows, found = pairs["i"].astype(np.int64), sources[pairs["j"]]
    slots, (indices, mirrors, shifts, filled) = _rows_for(rows, len(centers), cutoff)
    whole = (images[pairs["j"]] + folded.wraps[centers[rows]] - folded.wraps[found]) @ folded.reduction
    indices[rows, slots], shifts[:, rows, slots], filled[rows, slots] = found, whole.T, True
    return indices, mirrors, shifts, filled


def _rows_for(centers: np.ndarray, atoms: int, cutoff: float) -> tuple[np.ndarray, TableArrays]:
    """The slot of each pair in its center's row, and an empty table that is wide enough."""
    counts = np.bincount(centers, minlength=atoms)
    _refuse_crowding(counts.max(), cutoff)
    slots = np.empty_like(centers)
    slots[np.argsort(centers, kind="stable")] = np.arange(len(centers)) - np.repeat(
        counts.cumsum() - counts, counts
    )
    # At least two slots, because compiled graphs treat sizes 0 and 1 as special.
    return slots, _empty_arrays(atoms, max(2, counts.max()))


def join_tables(tables: Sequence[NeighborTable]) -> NeighborTable:
    """The table of several structures on the CPU, their atoms numbered one after another."""
    # In NumPy, where a small copy costs a tenth of what it does in torch.
    parts = [tuple(tensor.numpy() for tensor in table) for table in tables]
    return NeighborTable(*map(torch.from_numpy, join_arrays(parts, [len(part[0]) for part in parts])))


def join_arrays(parts: Sequence[TableArrays], sizes: Sequence[int]) -> TableArrays:
    """As `join_tables`. The indices of each part count among so many atoms as `sizes` gives."""
    shapes = [part[0].shape for part in parts]
    joined = _empty_arrays(sum(shape[0] for shape in shapes), max(shape[1] for shape in shapes))
    start = first_atom = 0
    for (indices, *others), (rows, slots), size in zip(parts, shapes, sizes, strict=True):
        block = ..., slice(start, start + rows), slice(slots)
        for target, source in zip(joined, (indices + first_atom, *others), strict=True):
            target[block] = source
        start, first_atom = start + rows, first_atom + size
    return joined


def _empty_arrays(atoms: int, slots: int) -> TableArrays:
    rows, columns = np.indices((atoms, slots), dtype=np.int64)
    return rows, columns, np.zeros((3, atoms, slots), np.float32), np.zeros((atoms, slots), bool)


def _estimate_neighbors(folded: Folded, pbc: np.ndarray, cutoff: float) -> float:
    """Neighbors of an atom in the densest region, from a histogram, so with no list of pairs in memory."""
    heights = 1 / np.linalg.norm(np.linalg.inv(folded.basis), axis=0)
    widths = np.where(pbc, 1 / np.maximum(1, np.floor(heights / cutoff)), cutoff)
    bins = np.floor(folded.fractions / widths)
    # Distant bins may share a key, which can only raise the estimate.
    fullest = np.unique(bins @ [1.0, 2.0**17, 2.0**34], return_counts=True)[1].max()
    density = fullest / (abs(np.linalg.det(folded.basis)) * widths.prod())
    images = np.where(pbc, 2 * np.ceil(cutoff / heights) + 1, 1).prod()
    return min(density * 4 / 3 * np.pi * cutoff**3, len(bins) * images)


def _refuse_crowding(neighbors: float, cutoff: float) -> None:
    if neighbors > MAXIMUM_NEIGHBORS:
        raise InputError(
            f"an atom has about {neighbors:,.0f} neighbors within {cutoff:g} Å, and the limit is "
            f"{MAXIMUM_NEIGHBORS:,}. Are the cell and positions in Å, and has the cell not collapsed?"
        )


class NeighborCache:
    """A table built `skin` Å wider than needed, and kept for as long as no pair can be missing from it."""

    def __init__(self, cutoff: float, skin: float, device: torch.device) -> None:
        self.cutoff, self.skin, self.device = cutoff, skin, device
        self._built: tuple[Structure, NeighborTable] | None = None

    def table_for(self, structure: Structure) -> NeighborTable:
        if self._built is None or not still_covers(self._built[0], structure, self.cutoff, self.skin):
            self._built = structure, find_neighbors(structure, self.cutoff + self.skin).to(self.device)
        return self._built[1]


def still_covers(old: Structure, new: Structure, cutoff: float, skin: float) -> bool:
    """Whether the pairs of `old` within `cutoff + skin` include all those of `new` within `cutoff`."""
    if len(old.numbers) != len(new.numbers) or not np.array_equal(old.pbc, new.pbc):
        return False
    carried, stretch = old.positions, 1.0
    if not np.array_equal(old.cell, new.cell):
        # A change of cell shortens no pair by more than its smallest singular value does.
        deformation = np.linalg.solve(full_basis(old.cell, old.pbc), full_basis(new.cell, new.pbc))
        carried, stretch = carried @ deformation, np.linalg.svd(deformation, compute_uv=False)[-1]
    moves = new.positions - carried
    farthest = np.sqrt(np.einsum("ij,ij->i", moves, moves).max())
    return bool(stretch * (cutoff + skin) - 2 * farthest >= cutoff)


def pairs_within(atoms: Atoms, radius: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pair once, images included: the indices of the two atoms, and their distance in Å."""
    folded = Folded.of(Structure.from_atoms(atoms))
    box = folded.basis * np.where(atoms.pbc, 1.0, folded.fractions.max(axis=0) + radius)[:, None]
    search = vesin.NeighborList(cutoff=radius, full_list=False, n_threads=1)
    first, second, distances = search.compute(folded.fractions @ folded.basis, box, atoms.pbc, "ijd")
    return first.astype(np.intp), second.astype(np.intp), distances
