"""Structures as a list of edges, and the quantities that a graph's fields can be filled with."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from mlpot.core.batch import Batch, Components
from mlpot.core.geometry import numbers_of
from mlpot.errors import InputError

Place = Literal["ndata", "edata", "arguments"]

OF_NODES = ("numbers", "types", "one_hot", "positions", "charges")
OF_EDGES = ("distances", "vectors", "shifts", "offsets")
_ALLOWED = {
    "ndata": (*OF_NODES, "cells"),
    "edata": (*OF_EDGES, "cells"),
    "arguments": (*OF_NODES, *OF_EDGES, "cells"),
}
_COLUMN = "[:,None]"


@dataclass(frozen=True, eq=False)
class EdgeList:
    """A batched graph as plain tensors, in Å and float64. Each pair of neighbors has an edge either way."""

    numbers: Tensor  # (atoms,)
    positions: Tensor  # (atoms, 3)
    charges: Tensor  # (atoms,)
    structure_index: Tensor  # (atoms,)
    cells: Tensor  # (structures, 3, 3)
    sources: Tensor  # (edges,)
    destinations: Tensor  # (edges,)
    components: Components  # three of (edges,): the vector from source to destination
    shifts: Tensor  # (edges, 3): whole cell vectors to add to the destination's position

    @classmethod
    def of(cls, batch: Batch, cutoff: float) -> "EdgeList":
        """The pairs within `cutoff` Å, in order of their source."""
        neighbors = batch.neighborhood(cutoff)
        rows, slots = neighbors.mask.nonzero(as_tuple=True)
        return cls(
            batch.numbers,
            batch.positions,
            batch.charges,
            batch.structure_index,
            # Compiled training appends a structure with no atoms.
            batch.cells[: int(batch.structure_index[-1]) + 1],
            rows,
            neighbors.indices[rows, slots],
            tuple(component[rows, slots] for component in neighbors.components),
            batch.table(cutoff).shifts[:, rows, slots].T.double(),
        )

    def structure(self, index: int) -> "EdgeList":
        """One of the structures alone."""
        atoms = (self.structure_index == index).nonzero()[:, 0]
        edges = self.structure_index[self.sources] == index
        return EdgeList(
            self.numbers[atoms],
            self.positions[atoms],
            self.charges[atoms],
            torch.zeros_like(atoms),
            self.cells[index : index + 1],
            self.sources[edges] - atoms[0],
            self.destinations[edges] - atoms[0],
            tuple(component[edges] for component in self.components),
            self.shifts[edges],
        )

    def with_dimer(self, length: float) -> "EdgeList":
        """For a list that has no edges: with one more structure, of two bonded atoms."""
        pair = len(self.numbers) + torch.arange(2, device=self.numbers.device)
        ends = self.positions.new_tensor([[0, 0, 0], [length, 0, 0]])
        return replace(
            self,
            numbers=torch.cat([self.numbers, self.numbers[:1].expand(2)]),
            positions=torch.cat([self.positions, ends]),
            charges=torch.cat([self.charges, self.charges.new_zeros(2)]),
            structure_index=torch.cat([self.structure_index, torch.full_like(pair, len(self.cells))]),
            cells=torch.cat([self.cells, self.cells[:1]]),
            sources=pair,
            destinations=pair.flip(0),
            components=(ends.flip(0) - ends).unbind(1),
            shifts=torch.zeros_like(ends),
        )


@dataclass(frozen=True)
class Quantities:
    """Gives a quantity by its name, in the terms that one model expects."""

    elements: tuple[int, ...] | None  # in the order that "types" and "one_hot" count them
    length: float = 1.0  # the model's unit, in Å

    def checked(self, fields: Any, place: Place) -> dict[Any, str]:
        """`fields`, which maps the user's names to quantities, or an error."""
        if not isinstance(fields, Mapping):
            raise InputError(f"{place} must map the graph's names to quantities, not be {fields!r}")
        for name, text in fields.items():
            if not isinstance(text, str) or quantity_in(text) not in _ALLOWED[place]:
                raise InputError(
                    f"{place}[{name!r}] cannot be filled with {text!r}: choose from "
                    f"{', '.join(_ALLOWED[place])}, with [:, None] after it to make it a column"
                )
            if quantity_in(text) in ("types", "one_hot") and self.elements is None:
                raise InputError(f"{place}[{name!r}] is filled with {text!r}, which needs `elements`")
        return dict(fields)

    def fill(
        self, fields: Mapping[Any, str], place: Place, edges: EdgeList, dtype: torch.dtype
    ) -> dict[Any, Tensor]:
        """Copies, since a model may write to its graph's fields."""
        filled = {}
        for name, text in fields.items():
            values = self._exact(quantity_in(text), place, edges)
            values = values.to(dtype if values.is_floating_point() else values.dtype, copy=True)
            filled[name] = values[:, None] if text.replace(" ", "").endswith(_COLUMN) else values
        return filled

    def _exact(self, quantity: str, place: Place, edges: EdgeList) -> Tensor:
        if quantity in ("numbers", "charges", "shifts"):
            return getattr(edges, quantity)
        if quantity in ("types", "one_hot"):
            matches = edges.numbers[:, None] == torch.tensor(self.elements, device=edges.numbers.device)
            return matches.long().argmax(1) if quantity == "types" else matches.double()
        lengths = _lengths(quantity, place, edges)
        return lengths if self.length == 1 else lengths / self.length


def _lengths(quantity: str, place: Place, edges: EdgeList) -> Tensor:
    x, y, z = edges.components
    if quantity == "distances":
        return torch.sqrt(x * x + y * y + z * z)
    if quantity == "vectors":
        return torch.stack([x, y, z], dim=1)
    if quantity == "positions":
        return edges.positions
    if quantity == "offsets":
        return (edges.shifts[:, :, None] * _lengths("cells", "edata", edges)).sum(1)
    if place == "arguments":
        return edges.cells
    owners = edges.structure_index
    return edges.cells[owners if place == "ndata" else owners[edges.sources]]


def quantity_in(text: str) -> str:
    return text.replace(" ", "").removesuffix(_COLUMN)


def distinct_numbers(elements: Iterable[int | str] | None) -> tuple[int, ...] | None:
    """Atomic numbers from numbers or symbols, in the order given."""
    numbers = None if elements is None else tuple(numbers_of(elements))
    if numbers is not None and not 0 < len(numbers) == len(set(numbers)):
        raise InputError(f"elements must be distinct chemical symbols or atomic numbers, not {elements!r}")
    return numbers
