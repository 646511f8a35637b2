"""Lifting one piece of code for each set of elements that it meets, and keeping the result proved."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import torch
from ase.data import covalent_radii

from mlpot.core.geometry import Structure
from mlpot.errors import CompileError, LiftError, WrapError
from mlpot.lifting.clusters import Clusters, edge_for
from mlpot.lifting.code import Code
from mlpot.lifting.extraction import Extraction, graph_of
from mlpot.lifting.potentials import Lifted, lifted
from mlpot.lifting.proof import Proof, kind_of_cell
from mlpot.lifting.ranges import RangeFinder, Ranges

# In Å. Code that reaches further has too many neighbors for a list to pay.
_LONGEST_RANGE = 20.0
# Room for a range that follows a parameter as that is trained.
_MARGIN = 1.1


@dataclass
class _Lift:
    served: Lifted
    # The same, with all the neighbors that the code feels.
    whole: Lifted
    # As they were found. Those of `whole` may be wider, if it is tests in the formulas that end the bonds.
    ranges: Ranges
    # For each kind of cell and of details that it has met, why it fails there, if it does.
    faults: dict[Hashable, str | None] = field(default_factory=dict)

    @property
    def reach(self) -> float:
        return max(self.ranges.values())


class Lifter:
    """A copy starts afresh, since what the code reads is watched only where it was traced.

    Args:
        cutoff: In Å, where the user has given one. Neighbors beyond it are left out.

    Attributes:
        same_shares: Those of all its proofs.
    """

    def __init__(self, name: str, cutoff: float | None) -> None:
        self._name, self._cutoff = name, cutoff
        self._limit = _LONGEST_RANGE if cutoff is None else 2 * cutoff
        self._lifts: dict[tuple[int, ...], _Lift | str] = {}
        # Where a lift has failed in a run. Unless the code had changed, the next fails there too.
        self._doubtful: dict[tuple[int, ...], Structure] = {}
        self._proofs, self._sizes, self.same_shares = 0, cycle([13, 50, 100]), set[bool]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lifter, (self._name, self._cutoff)

    def forget(self) -> None:
        self._lifts = {}

    def potential_for(self, code: Code, structure: Structure) -> Lifted:
        """The same object, for as long as it holds. Raises `LiftError` with the reason if there is none."""
        elements = tuple(structure.elements)
        lift = self._lifts.get(elements)
        if isinstance(lift, _Lift) and not torch.equal(lift.served.values, code.parameters):
            lift = self._at_new_values(lift, code, structure)
        if lift is None:
            try:
                lift = self._new(code, structure)
            except (WrapError, CompileError) as error:
                lift = str(error)
            if isinstance(lift, _Lift) and lift.reach > lift.served.cutoff * (1 + 1e-9):
                code.warn(
                    f"reaches beyond its cutoff of {self._cutoff:g} Å, and the neighbors there are left out"
                )
        self._lifts[elements] = lift
        if isinstance(lift, str):
            raise LiftError(lift)
        charges = None if structure.charges is None else structure.charges.tobytes()
        checks = {("details", charges, *structure.details()): Proof.on_structure}
        if code.owns_images:
            checks["size", len(structure.numbers).bit_length()] = Proof.on_structure
            if structure.pbc.any() or structure.volume:
                checks["cell", *kind_of_cell(structure, lift.whole.cutoff)] = Proof.on_cells
        faults: dict[Any, str | None] = {}
        for key, check in checks.items():
            if key not in lift.faults:
                if check not in faults:
                    faults[check] = self._fault(check, lift, code, structure)
                lift.faults[key] = faults[check]
            if (fault := lift.faults[key]) is not None:
                raise LiftError(fault)
        return lift.served

    def still_holds(self, code: Code, structure: Structure) -> bool:
        """On another piece of the structure each time."""
        lift = self._lifts.get(tuple(structure.elements))
        if not isinstance(lift, _Lift):
            return True
        proof = self._proof(code, lift.whole, structure)
        try:
            proof.on(piece := proof.piece(next(self._sizes)))
        except LiftError:
            self._doubtful[tuple(structure.elements)] = piece
            return False
        return True

    def _fault(
        self, check: Callable[[Proof], None], lift: _Lift, code: Code, structure: Structure
    ) -> str | None:
        proof = self._proof(code, lift.whole, structure)
        try:
            check(proof)
        except LiftError as error:
            return str(error)
        self.same_shares |= proof.same_shares
        if proof.force_gap > 1e-6:
            code.warn(
                f"has forces of its own that differ from its energy's gradient by {proof.force_gap:.0e} of "
                "the largest. Now that it is lifted, the forces are that gradient"
            )
        return None

    def _proof(self, code: Code, whole: Lifted, structure: Structure) -> Proof:
        self._proofs += 1
        clusters = Clusters(structure, code.needs_box, whole.cutoff, self._proofs)
        # Code that still reaches at the limit can be matched only where all atoms are within it.
        radius = 0.499 * self._limit if whole.cutoff >= self._limit else 1.2 * whole.cutoff
        return Proof(code, whole, clusters, radius)

    def _new(self, code: Code, structure: Structure) -> _Lift:
        clusters = Clusters(structure, code.needs_box)
        # Before any real call, since those of code that cannot be traced may be dear.
        graph_of(
            code,
            clusters.compact(
                clusters.elements[:1] * 3, 1.3 * min(clusters.spacing, 3.0), edge_for(self._limit)
            ),
        )
        errors: list[LiftError] = []
        for whole, ranges in self._guesses(code, clusters, errors):
            try:
                (proof := self._proof(code, whole, structure)).on_clusters()
                if (piece := self._doubtful.get(tuple(clusters.elements))) is not None:
                    proof.on(piece)
            except LiftError as error:
                errors.append(error)
            else:
                self.same_shares |= proof.same_shares
                return _Lift(self._served(whole, code), whole, ranges)
        raise errors[0]

    def _guesses(
        self, code: Code, clusters: Clusters, errors: list[LiftError]
    ) -> Iterator[tuple[Lifted, Ranges]]:
        """From the fastest form on. What stands in the way of one is added to `errors`."""
        dimers = RangeFinder(code, clusters, self._limit, is_bonded=False).ranges({})
        if self._cutoff is None and max(dimers.values()) == self._limit:
            raise LiftError(f"its atoms still interact {self._limit:g} Å apart")
        reach = max(dimers.values()) or 2.5 * covalent_radii[clusters.elements].max()
        clusters = Clusters(clusters.structure, code.needs_box, reach)
        bonded = RangeFinder(code, clusters, self._limit, is_bonded=True).ranges(dimers)
        if not any(bonded.values()):
            raise LiftError("its atoms do not interact")
        yield from self._guesses_within(bonded, code, clusters, errors)
        # Where ranges are very unlike, it may be a bystander that was felt.
        if any(dimers.values()) and any(bonded[pair] > 1.02 * each for pair, each in dimers.items()):
            yield from self._guesses_within(dimers, code, clusters, errors)

    def _guesses_within(
        self, ranges: Ranges, code: Code, clusters: Clusters, errors: list[LiftError]
    ) -> Iterator[tuple[Lifted, Ranges]]:
        wide = dict.fromkeys(ranges, min(self._limit, _MARGIN * max(ranges.values())))
        ways = [(False, wide) if len(code.parameters) else (True, ranges), (False, ranges)]
        may_need_more = False
        # The narrow cluster is for code that has a second, shorter list.
        for copies, width in [(4, 0.9), (5, 0.9), (4, 0.35)]:
            extraction = Extraction(code, clusters, ranges, width)
            for uses_ranges, limits in ways if copies == 4 or may_need_more else []:
                try:
                    for formulas in extraction.formulas(copies, uses_ranges, limits):
                        yield (
                            lifted(self._name, formulas, limits, max(limits.values()), code.parameters),
                            ranges,
                        )
                        # A loop over all neighbors but one has two terms, here taken for two more bonds.
                        may_need_more |= formulas.bonded.depth > 2
                except LiftError as error:
                    errors.append(error)
                    may_need_more = True

    def _served(self, whole: Lifted, code: Code) -> Lifted:
        cutoff = min(whole.cutoff, self._cutoff or whole.cutoff)
        return lifted(self._name, whole.formulas, whole.ranges, cutoff, code.parameters)

    def _at_new_values(self, lift: _Lift, code: Code, structure: Structure) -> _Lift | None:
        """The formulas take any values, but a range may have moved with them."""
        finder = RangeFinder(
            code, Clusters(structure, code.needs_box, lift.reach), self._limit, is_bonded=True
        )
        is_sharp = lift.whole.ranges == lift.ranges
        for pair, distance in lift.whole.ranges.items():
            if is_sharp and distance and not finder.ends_at(pair, distance):
                return None
            if not is_sharp and distance < self._limit and finder.is_felt(pair, distance):
                return None
        if self._fault(Proof.on_piece, lift, code, structure) is not None:
            return None
        lift.served = self._served(lift.whole, code)
        return lift
