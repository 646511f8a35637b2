"""A potential applied to some of the atoms."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import is_symbolic
from mlpot.core.batch import Batch
from mlpot.core.derivatives import differentiate_term
from mlpot.core.geometry import Structure
from mlpot.core.potential import Potential, Sum, device_of, results_of
from mlpot.core.results import Results
from mlpot.core.transfer import sent
from mlpot.core.verifier import Engine
from mlpot.errors import InputError, NotOneGraphError
from mlpot.terms.regions import RegionBatch, RegionFinder
from mlpot.terms.selection import Indices, Selection, Tags
from mlpot.terms.surroundings import surrounded

_DECIDED_OUTSIDE = "which atoms a Subset takes is decided outside the graph"


class Subset(Potential):
    """A potential that sees only some atoms, in the structure's own cell, as if the others were not there.

    The subset of a sum is the sum of its terms' subsets.

    Args:
        potential: Any potential. It is shared, not copied.
        atoms: Indices from 0, a mask, or text such as "0-8,12". The potential gets the atoms in this order.
        tags: In place of `atoms`, the ASE tag or tags to select, which suits structures that differ.
        invert: Take all the other atoms, of which there may be none.
        weight: A factor on the energy. With -1, it takes a force field's own energy of the region back out.

    Attributes:
        potential: The inner potential.
        weight: As given.
    """

    potential: Potential
    selection: Selection
    _finder: RegionFinder
    weight: float
    _charge_cutoff: float | None

    def __new__(cls, potential: Any = None, *arguments: Any, **keywords: Any) -> Any:
        # Each term keeps its own cutoff, route and graph.
        if isinstance(potential, Sum):
            # An iterator would be used up by the first.
            first = cls(potential.terms[0], *arguments, **keywords)
            return Sum([first, *map(first.around, potential.terms[1:])])
        return super().__new__(cls)

    def __init__(
        self,
        potential: Potential,
        atoms: Indices | None = None,
        *,
        tags: Tags | None = None,
        invert: bool = False,
        weight: float = 1.0,
    ) -> None:
        # It declares no cutoff, since it finds its own neighbors: those of the other atoms are not needed.
        super().__init__()
        if not isinstance(potential, Potential):
            raise InputError(f"expected a Potential, not a {type(potential).__name__}: use mlpot.wrap first")
        if not (isinstance(weight, Real) and math.isfinite(weight) and weight):
            raise InputError(f"weight must be a number other than zero, not {weight!r}")
        self.potential, self.weight = potential, float(weight)
        self.selection = selection = Selection.of(atoms, tags, invert)
        self._charge_cutoff = getattr(potential, "electrostatic_cutoff", None)
        self._finder = RegionFinder(selection, potential.cutoff, self._charge_cutoff)
        self._precision = torch.empty(0, dtype=potential.dtype, device=device_of(potential))
        self.name, self.reads_details = f"{potential.name} on {selection}", selection.tags is not None
        if isinstance(potential, Subset):
            self.why_eager = _DECIDED_OUTSIDE
        self.constructor_call = (potential,), selection.arguments() | {"weight": self.weight}

    @property
    def dtype(self) -> torch.dtype:
        return self.potential.dtype

    @property
    def reach(self) -> float:
        return self.potential.reach

    @property
    def is_weighted(self) -> bool:
        return self.weight != 1

    def extra_repr(self) -> str:
        return str(self.selection) + f", weight={self.weight:g}" * self.is_weighted

    def forward(self, batch: Batch) -> Tensor:
        if is_symbolic(batch.positions) and not isinstance(batch, RegionBatch):
            raise NotOneGraphError(_DECIDED_OUTSIDE)
        if (prepared := self.with_regions(batch)) is None:
            return 0 * batch.positions[:, 0]
        cutoff = self._charge_cutoff
        region = prepared.region() if cutoff is None else surrounded(prepared, cutoff)
        try:
            energies = self.potential(region)
        except InputError as error:
            raise type(error)(f"among {self.selection}, numbered anew from 0: {error}") from error
        return self._placed(energies.double(), prepared.members, batch.numbers.shape[0])

    def inner_batch(self, batch: Batch) -> Batch | None:
        prepared = self.with_regions(batch)
        return prepared and prepared.region()

    def _placed(self, values: Tensor, rows: Tensor, count: int) -> Tensor:
        return values.new_zeros((count, *values.shape[1:])).index_add(0, rows, self.weight * values)

    def around(self, potential: Potential) -> "Subset":
        """Another potential on the same atoms."""
        return Subset(potential, **self.constructor_call[1])

    def with_regions(self, batch: Batch) -> RegionBatch | None:
        """None if no atom is selected."""
        if isinstance(batch, RegionBatch):
            return batch
        return self._finder.batch_of(batch, is_trajectory=not self.training)

    def _differentiate(self, batch: Batch, engine: Engine) -> Results[Tensor]:
        """The inner term keeps its own checks and routes, and `engine` serves it wherever it asks for one."""
        count, structures = len(batch.numbers), len(batch.structures)
        if (prepared := self.with_regions(batch)) is None:
            return Results(*map(batch.positions.new_zeros, [(count,), (count, 3), (structures, 6)]))
        # Graphs treat a size of one as special.
        is_compilable = len(prepared.members) > 1 and prepared.owners is None
        if self._charge_cutoff is not None:
            return engine(prepared) if is_compilable else differentiate_term(self, prepared)
        region, members = prepared.region(), prepared.members

        def inner_engine(given: Batch) -> Results[Tensor]:
            if isinstance(given, RegionBatch) or not is_compilable:
                return differentiate_term(self.potential, given)
            energies, forces, strain = engine(prepared)
            return Results(*(x / self.weight for x in (energies[members], forces[members], strain)))

        energies, forces, strain = results_of(self.potential, region, inner_engine)
        owners = sent(torch.tensor(prepared.owners or range(structures), device="cpu"), members.device)
        return Results(
            self._placed(energies, members, count),
            self._placed(forces, members, count),
            self._placed(strain, owners, structures),
        )


def innermost(term: Potential) -> Potential:
    """`term` itself, unless it is a subset."""
    return innermost(term.potential) if isinstance(term, Subset) else term


def members_of(term: Potential, structure: Structure) -> np.ndarray:
    """The indices of the atoms that `innermost(term)` sees."""
    if not isinstance(term, Subset):
        return np.arange(len(structure.numbers))
    members = term.selection.members(structure)
    return members[members_of(term.potential, structure.part(members))] if len(members) else members


def batch_within(term: Potential, batch: Batch) -> Batch | None:
    """Those atoms with their neighbors, or None if there are none."""
    if not isinstance(term, Subset):
        return batch
    region = term.inner_batch(batch)
    return region and batch_within(term.potential, region)


def with_innermost(term: Potential, replacement: Potential) -> Potential:
    """`replacement` on the atoms that `term` takes: `term` itself if that changes nothing."""
    if replacement is innermost(term):
        return term
    return (
        term.around(with_innermost(term.potential, replacement)) if isinstance(term, Subset) else replacement
    )
