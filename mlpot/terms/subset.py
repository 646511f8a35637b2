"""A potential applied to some of the atoms."""

import math
from collections.abc import Callable, Hashable
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import is_symbolic
from mlpot.core.batch import Batch
from mlpot.core.derivatives import Derivatives, differentiate_term
from mlpot.core.geometry import Structure
from mlpot.core.potential import Potential, Sum
from mlpot.errors import InputError, NotOneGraphError
from mlpot.terms.regions import RegionBatch, RegionFinder
from mlpot.terms.selection import Indices, Selection, Tags
from mlpot.terms.surroundings import surrounded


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
    """

    potential: Potential
    _selection: Selection
    _finder: RegionFinder
    _weight: float
    _charge_cutoff: float | None

    def __new__(cls, potential: Any = None, *arguments: Any, **keywords: Any) -> Any:
        # Each term keeps its own cutoff, route and graph.
        if isinstance(potential, Sum):
            # An iterator would be used up by the first.
            first = cls(potential.terms[0], *arguments, **keywords)
            return Sum([first, *map(first._around, potential.terms[1:])])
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
        self.potential, self._weight = potential, float(weight)
        self._selection = selection = Selection.of(atoms, tags, invert)
        self._charge_cutoff = getattr(potential, "_electrostatic_cutoff", None)
        self._finder = RegionFinder(selection, potential.cutoff, self._charge_cutoff)
        self._precision = potential._precision.clone()
        self._constructor_call = (potential,), selection.arguments() | {"weight": self._weight}

    # Asked anew each time, since wrapped code shows what it has only when it is first called.
    @property
    def has_stress(self) -> bool:  # type: ignore[override]
        return self.potential.has_stress

    @property
    def has_atom_energies(self) -> bool:  # type: ignore[override]
        return self.potential.has_atom_energies

    @property
    def dtype(self) -> torch.dtype:
        return self.potential.dtype

    @property
    def reach(self) -> float:
        return self.potential.reach

    @property
    def _reads_details(self) -> bool:  # type: ignore[override]
        return self._selection.tags is not None or self.potential._reads_details

    @property
    def _can_compile(self) -> bool:  # type: ignore[override]
        return not isinstance(self.potential, Subset) and self.potential._can_compile

    @property
    def _graph_version(self) -> int:  # type: ignore[override]
        return self.potential._graph_version

    @property
    def _label(self) -> str:
        return f"{self.potential._label} on {self._selection}"

    def extra_repr(self) -> str:
        return str(self._selection) + f", weight={self._weight:g}" * (self._weight != 1)

    def forward(self, batch: Batch) -> Tensor:
        if not isinstance(batch, RegionBatch):
            if is_symbolic(batch.positions):
                raise NotOneGraphError("which atoms a Subset takes is decided outside the graph")
            if (prepared := self._prepared(batch)) is None:
                return 0 * batch.positions[:, 0]
            batch = prepared
        region = batch.region() if self._charge_cutoff is None else surrounded(batch, self._charge_cutoff)
        return self._placed(self.potential(region).double(), batch.members, batch.numbers.shape[0])

    def _placed(self, values: Tensor, rows: Tensor, count: int) -> Tensor:
        return values.new_zeros((count, *values.shape[1:])).index_add(0, rows, self._weight * values)

    def _around(self, potential: Potential) -> "Subset":
        """Another potential on the same atoms."""
        return Subset(potential, **self._constructor_call[1])

    def _prepared(self, batch: Batch) -> RegionBatch | None:
        return self._finder.batch_of(batch, is_trajectory=not self.training)

    def _admit(self, batch: Batch) -> None:
        if (prepared := self._prepared(batch)) is None:
            return
        try:
            self.potential._admit(prepared.region())
        except InputError as error:
            raise type(error)(f"among {self._selection}, numbered anew from 0: {error}") from error

    def _differentiate(self, batch: Batch, engine: Callable[[Batch], Derivatives]) -> Derivatives:
        """The inner term keeps its own checks and routes, and `engine` serves it wherever it asks for one."""
        count, structures = len(batch.numbers), len(batch._structures)
        if (prepared := self._prepared(batch)) is None:
            return Derivatives(*map(batch.positions.new_zeros, [(count,), (count, 3), (structures, 6)]))
        # Graphs treat a size of one as special.
        is_compilable = len(prepared.members) > 1 and prepared.owners is None
        if self._charge_cutoff is not None:
            return engine(prepared) if is_compilable else differentiate_term(self, prepared)
        region, members = prepared.region(), prepared.members

        def inner_engine(given: Batch) -> Derivatives:
            if given is not region or not is_compilable:
                return differentiate_term(self.potential, given)
            energies, forces, strain = engine(prepared)
            return Derivatives(*(x / self._weight for x in (energies[members], forces[members], strain)))

        energies, forces, strain = self.potential._differentiate(region, inner_engine)
        owners = members.new_tensor(prepared.owners or range(structures))
        return Derivatives(
            self._placed(energies, members, count),
            self._placed(forces, members, count),
            self._placed(strain, owners, structures),
        )

    def _is_outdated(self) -> bool:
        return self.potential._is_outdated()

    def _graph_key(self, batch: Batch) -> Hashable | None:
        prepared = batch if isinstance(batch, RegionBatch) else self._prepared(batch)
        key = None if prepared is None else self.potential._graph_key(prepared.region())
        return None if key is None else (key, len(batch.numbers))


def innermost(term: Potential) -> Potential:
    """`term` itself, unless it is a subset."""
    return innermost(term.potential) if isinstance(term, Subset) else term


def members_of(term: Potential, structure: Structure) -> np.ndarray:
    """The indices of the atoms that `innermost(term)` sees."""
    if not isinstance(term, Subset):
        return np.arange(len(structure.numbers))
    members = term._selection.members(structure)
    return members[members_of(term.potential, structure.part(members))] if len(members) else members


def batch_within(term: Potential, batch: Batch) -> Batch | None:
    """Those atoms with their neighbors, or None if there are none."""
    if not isinstance(term, Subset):
        return batch
    prepared = term._prepared(batch)
    return None if prepared is None else batch_within(term.potential, prepared.region())


def with_innermost(term: Potential, replacement: Potential) -> Potential:
    """`replacement` on the atoms that `term` takes: `term` itself if that changes nothing."""
    if replacement is innermost(term):
        return term
    return (
        term._around(with_innermost(term.potential, replacement)) if isinstance(term, Subset) else replacement
    )
