"""The selected atoms of each structure as a batch of their own, with their own neighbors."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.core.geometry import Structure
from mlpot.core.neighbors import (
    NeighborTable,
    TableArrays,
    arrays_around,
    join_arrays,
    neighbor_arrays,
    still_covers,
)
from mlpot.core.transfer import sent
from mlpot.errors import InputError
from mlpot.terms.selection import Selection

_SKIN = 0.5  # Å


class Region(NamedTuple):
    """Of one structure."""

    members: np.ndarray
    structure: Structure
    neighbors: TableArrays | None  # within the region
    charges: TableArrays | None  # the charged atoms around it, by their indices in the whole


@dataclass(frozen=True, eq=False, kw_only=True)
class RegionBatch(Batch):
    """Whole structures, and all that cuts their regions out as tensors, so that one graph serves for any."""

    members: Tensor  # (region atoms,)
    parts: tuple[Structure, ...] = field(repr=False)
    # The structures that `parts` are from, or None if every one has a region.
    owners: list[int] | None
    cutoff: float | None
    neighbors: NeighborTable | None
    surroundings: NeighborTable | None

    def region(self) -> Batch:
        """Its positions and cells are functions of this batch's."""
        cells, owner = self.cells, self.structure_index[self.members]
        # Compiled training appends a structure with no atoms.
        parts = self.parts + self.parts[:1] * (len(self.structures) - len(self.parts))
        if self.owners is not None:
            owners = owner.new_tensor(self.owners)
            cells, owner, parts = cells[owners], torch.searchsorted(owners, owner), self.parts
        tables = {} if self.cutoff is None or self.neighbors is None else {self.cutoff: self.neighbors}
        positions, numbers, charges = (x[self.members] for x in (self.positions, self.numbers, self.charges))
        return Batch(positions, numbers, charges, owner, cells, parts, tables, None, self.wants_stress)

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), self.members, *(self.neighbors or ()), *(self.surroundings or ())]

    def axis_names(self) -> list[tuple[str | None, ...]]:
        names = [*super().axis_names(), ("region",)]
        for table, slots in ((self.neighbors, "region_slots"), (self.surroundings, "charge_slots")):
            pair = ("region", slots)
            names += [pair, pair, (None, *pair), pair] if table else []
        return names

    def with_tensors(self, tensors: Sequence[Tensor]) -> "RegionBatch":
        # The whole structures need no table, so five tensors are theirs.
        members, *rest = tensors[5:]
        return replace(
            self,
            **fields_of(super().with_tensors(tensors[:5])),
            members=members,
            neighbors=self.neighbors and NeighborTable(*rest[:4]),
            surroundings=self.surroundings and NeighborTable(*rest[-4:]),
        )


def fields_of(batch: Batch) -> dict[str, Any]:
    """For the constructor of a subclass."""
    return {each.name: getattr(batch, each.name) for each in fields(Batch)}


class RegionFinder:
    """Searches only around the selected atoms, and remembers each structure's region while that lives.

    Args:
        selection: Which atoms.
        cutoff: Of the pairs within a region, in Å, or None if they are not needed.
        charge_cutoff: Of the charges around it, likewise.
    """

    def __init__(self, selection: Selection, cutoff: float | None, charge_cutoff: float | None) -> None:
        self._selection, self._cutoff, self._charge_cutoff = selection, cutoff, charge_cutoff
        self._found: WeakKeyDictionary[Structure, Region] = WeakKeyDictionary()
        self._last_search: tuple[Structure, TableArrays] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RegionFinder, (self._selection, self._cutoff, self._charge_cutoff)

    def batch_of(self, batch: Batch, *, is_trajectory: bool) -> RegionBatch | None:
        """None if no atom is selected. Along a trajectory, one wider search serves for many steps."""
        for structure in batch.structures:
            if structure not in self._found:
                self._found[structure] = self._region_of(structure, is_trajectory)
        found = [self._found[structure] for structure in batch.structures]
        owners = [index for index, region in enumerate(found) if len(region.members)]
        if not owners:
            return None
        regions, sizes = [found[index] for index in owners], [len(s.numbers) for s in batch.structures]
        starts, device = np.cumsum([0, *sizes]), batch.positions.device
        members = np.concatenate([found[index].members + starts[index] for index in owners])

        def joined(tables: list[Any], counts: list[int]) -> NeighborTable | None:
            if tables[0] is None:
                return None
            arrays = tables[0] if len(tables) == 1 else join_arrays(tables, counts)
            return NeighborTable(*(sent(torch.from_numpy(array), device) for array in arrays))

        neighbors = joined([each.neighbors for each in regions], [len(each.members) for each in regions])
        # A structure with no region has no rows here, but its atoms still count.
        surroundings = joined([each.charges for each in regions], np.diff(starts[[*owners, -1]]).tolist())
        if surroundings is not None and owners[0]:
            surroundings = surroundings._replace(indices=surroundings.indices + int(starts[owners[0]]))
        return RegionBatch(
            **fields_of(replace(batch, tables={}, pair_vectors=None)),
            members=sent(torch.from_numpy(members), device),
            parts=tuple(region.structure for region in regions),
            owners=None if len(owners) == len(found) else owners,
            cutoff=self._cutoff,
            neighbors=neighbors,
            surroundings=surroundings,
        )

    def _region_of(self, structure: Structure, is_trajectory: bool) -> Region:
        members = self._selection.members(structure)
        part, neighbors, charges = structure.part(members), None, None
        if len(members) and self._cutoff is not None:
            neighbors = self._neighbors_in(part, self._cutoff, is_trajectory)
        if len(members) and self._charge_cutoff is not None:
            charges = arrays_around(structure, members, _charged(structure, members), self._charge_cutoff)
        return Region(members, part, neighbors, charges)

    def _neighbors_in(self, part: Structure, cutoff: float, is_trajectory: bool) -> TableArrays:
        if not is_trajectory:
            return neighbor_arrays(part, cutoff)
        last = self._last_search
        if last is None or not still_covers(last[0], part, cutoff, _SKIN):
            last = self._last_search = part, neighbor_arrays(part, cutoff + _SKIN)
        return last[1]


def _charged(structure: Structure, members: np.ndarray) -> np.ndarray:
    """The indices of the charged atoms that are not among `members`."""
    others = np.delete(np.arange(len(structure.numbers)), members)
    if not len(others):
        return others
    if structure.charges is None:
        raise InputError(
            "the network takes the potential of the surrounding charges, but the structure has none: call "
            "set_initial_charges, or give the file a column `initial_charges`"
        )
    if len(broken := others[~np.isfinite(structure.charges[others])]):
        raise InputError(f"NaN or infinite charges on atoms {broken[:10].tolist()}")
    return others[structure.charges[others] != 0]
