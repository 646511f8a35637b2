"""Structures as tensors, with their neighbors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from mlpot.core.geometry import Structure, refuse_coincident_atoms
from mlpot.core.neighbors import NeighborTable, find_neighbors, join_tables
from mlpot.errors import InputError

# Masked slots are given this fraction of the cutoff as their distance. Functions are often singular at
# zero and at the cutoff itself, and a NaN would reach the parameters' gradients through the mask.
MASKED_DISTANCE = 0.8125


# x, y and z apart, each (atoms, slots). Stacked, their gradient compiles to a loop three times as slow.
Components = tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class Neighborhood:
    """Each atom's neighbors in padded rows. Entries where `mask` is False are finite, and mean nothing.

    Attributes:
        distances: (atoms, slots) Å.
        indices: (atoms, slots): which atom of the batch the neighbor is, or is an image of.
        mask: (atoms, slots): True for a real neighbor inside the cutoff.
    """

    distances: Tensor
    indices: Tensor
    mask: Tensor
    components: Components = field(repr=False)

    @property
    def vectors(self) -> Tensor:
        """(atoms, slots, 3) Å, from the atom to its neighbor."""
        return torch.stack(self.components, dim=-1)


@dataclass(frozen=True, eq=False)
class Batch:
    """One or more structures, as a `Potential` sees them. Build one with `Batch.from_atoms`.

    Attributes:
        positions: (atoms, 3) Å, float64.
        numbers: (atoms,) atomic numbers.
        charges: (atoms,) ASE's initial charges in e, float64.
        structure_index: (atoms,): which structure each atom belongs to.
        cells: (structures, 3, 3) Å, float64, one lattice vector in each row.
    """

    positions: Tensor
    numbers: Tensor
    charges: Tensor
    structure_index: Tensor
    cells: Tensor
    # The rest is mlpot's own. The same structures on the host, for whatever must be known without reading a
    # tensor. A graph would keep those that it was traced with.
    structures: tuple[Structure, ...] = field(repr=False)
    # By the cutoff up to which each is complete, so that a short-ranged term pays only for its own pairs.
    tables: Mapping[float, NeighborTable] = field(repr=False)
    # Set by the derivative engine for the one table left: it differentiates by these.
    pair_vectors: Components | None = field(default=None, repr=False)
    # False lets a term for which stress costs extra give NaN in its place.
    wants_stress: bool = field(default=True, repr=False)

    @classmethod
    def from_atoms(cls, atoms: Atoms | Sequence[Atoms], cutoff: float | None = None) -> "Batch":
        """Structures with their neighbors within `cutoff` Å, or with none."""
        frames = [atoms] if isinstance(atoms, Atoms) else atoms
        cutoffs = [] if cutoff is None else [cutoff]
        return join_batches([search_batch(Structure.from_atoms(frame), cutoffs) for frame in frames])

    def neighborhood(self, cutoff: float, dtype: torch.dtype = torch.float64) -> Neighborhood:
        """The neighbors closer than `cutoff` Å. Vectors are found in float64, then cast to `dtype`."""
        table = self.table(cutoff)
        exact = vectors_of(self, table) if self.pair_vectors is None else self.pair_vectors
        x, y, z = (component.detach() for component in exact)
        mask = table.filled & (x * x + y * y + z * z < cutoff**2)
        x, y, z = (torch.where(mask, part.to(dtype), MASKED_DISTANCE * cutoff / 3**0.5) for part in exact)
        return Neighborhood(torch.sqrt(x * x + y * y + z * z), table.indices, mask, (x, y, z))

    def sum_per_structure(self, values: Tensor) -> Tensor:
        """(atoms, ...) to (structures, ...)."""
        if len(self.structures) == 1:
            return values.sum(0, keepdim=True)
        totals = values.new_zeros((self.cells.shape[0], *values.shape[1:]))
        return totals.index_add(0, self.structure_index, values)

    def to(self, device: torch.device | str) -> "Batch":
        """The same batch on another device."""
        return self.map(lambda tensor: tensor.to(device))

    @property
    def largest_size(self) -> int:
        """The most atoms in one structure."""
        return max(len(structure.numbers) for structure in self.structures)

    def table(self, cutoff: float) -> NeighborTable:
        enough = [radius for radius in self.tables if radius >= cutoff]
        if not enough:
            raise InputError(
                f"neighbors within {cutoff:g} Å were asked of a batch that has them only within "
                f"{max(self.tables, default=0):g} Å: raise the `cutoff` that the potential declares"
            )
        return self.tables[min(enough)]

    def narrowed(self, cutoff: float | None) -> "Batch":
        """This batch with only the table that a term of this cutoff needs."""
        return replace(self, tables={} if cutoff is None else {cutoff: self.table(cutoff)})

    def tensors(self) -> list[Tensor]:
        own = [self.positions, self.numbers, self.charges, self.structure_index, self.cells]
        return own + [tensor for table in self.tables.values() for tensor in table]

    def axis_names(self) -> list[tuple[str | None, ...]]:
        """For each of `tensors`, the leading axes whose sizes vary from one structure to another."""
        pair = ("atoms", "slots")
        return [*[("atoms",)] * 4, (), *[pair, pair, (None, *pair), pair] * len(self.tables)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Batch":
        positions, numbers, charges, structure_index, cells, *rest = tensors
        tables = {cutoff: NeighborTable(*rest[4 * k : 4 * k + 4]) for k, cutoff in enumerate(self.tables)}
        own = positions, numbers, charges, structure_index, cells
        return Batch(*own, self.structures, tables, wants_stress=self.wants_stress)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return self.with_tensors([function(tensor) for tensor in self.tensors()])


def vectors_of(batch: Batch, table: NeighborTable, centers: Tensor | None = None) -> Components:
    """From each atom, or from `centers` if only those have rows, to each neighbor, in Å and float64."""
    owners = batch.structure_index if centers is None else batch.structure_index[centers]
    cells = batch.cells[owners].permute(2, 1, 0)[..., None]
    a, b, c = table.shifts.double()
    return tuple(
        coordinate[table.indices]
        - (coordinate if centers is None else coordinate[centers])[:, None]
        + (a * cell[0] + b * cell[1] + c * cell[2])
        for coordinate, cell in zip(batch.positions.T, cells, strict=True)
    )


def single_batch(structure: Structure, tables: Mapping[float, NeighborTable]) -> Batch:
    """One structure, with tables that are already built."""
    if not tables:
        refuse_coincident_atoms(structure)
    return replace(bare_batch(structure), tables=tables)


def bare_batch(structure: Structure) -> Batch:
    """One structure, with no neighbors and no checks."""
    count = len(structure.numbers)
    charges = np.zeros(count) if structure.charges is None else structure.charges
    arrays = structure.positions, structure.numbers, charges, np.zeros(count, np.int64), structure.cell[None]
    positions, numbers, charge_tensor, structure_index, cells = map(torch.from_numpy, arrays)
    return Batch(positions, numbers, charge_tensor, structure_index, cells, (structure,), {})


def search_batch(structure: Structure, cutoffs: Iterable[float]) -> Batch:
    """One structure, with a fresh table for each cutoff."""
    return single_batch(structure, {cutoff: find_neighbors(structure, cutoff) for cutoff in cutoffs})


def join_batches(batches: Sequence[Batch]) -> Batch:
    """One batch from several on the CPU that have the same cutoffs."""
    if not batches:
        raise InputError("a batch needs at least one structure")
    if len(batches) == 1:
        return batches[0]
    structures = tuple(structure for batch in batches for structure in batch.structures)
    sizes = [len(structure.numbers) for structure in structures]
    return Batch(
        positions=torch.cat([batch.positions for batch in batches]),
        numbers=torch.cat([batch.numbers for batch in batches]),
        charges=torch.cat([batch.charges for batch in batches]),
        structure_index=torch.from_numpy(np.repeat(np.arange(len(sizes), dtype=np.int64), sizes)),
        cells=torch.cat([batch.cells for batch in batches]),
        structures=structures,
        tables={cutoff: join_tables([b.tables[cutoff] for b in batches]) for cutoff in batches[0].tables},
    )
