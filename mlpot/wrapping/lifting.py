"""A function of all the positions that is a sum over pairs, run over a neighbor list.

Given two atoms, such a function is its own pair energy. That it is nothing more is proved on small clusters.
If it is more, it is lifted to a sum over sites.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import is_symbolic, values_of
from mlpot.core.batch import Batch, bare_batch
from mlpot.core.geometry import Structure
from mlpot.core.local import AtomEnvironment, LocalPotential
from mlpot.core.results import Results
from mlpot.errors import InputError, LiftError, WrapError
from mlpot.wrapping.binding import BOXES, Binding
from mlpot.wrapping.forms import Sources, choose_sources, names_a_search
from mlpot.wrapping.liftable import WHY_EAGER, LiftableFunction
from mlpot.wrapping.pair import Facts, PairSum
from mlpot.wrapping.pair_proof import DIAGONAL, NotPairSumError, PairProof, small_cluster
from mlpot.wrapping.results import Outcome
from mlpot.wrapping.user_function import FunctionSource


class WrappedPairSum(PairSum, LiftableFunction):
    def __init__(self, source: FunctionSource, /, **settings: Any) -> None:
        super().__init__(source, **settings)
        self._scalar, self._binding = True, self._bound({})
        self._bound_with_charges: bool | None = None
        self._elements: list[int] = []
        self._changes_proved = 0
        self._proof = PairProof(
            self.name, self.cutoff, self._real_cluster, self._real_dimer, self.verifier.warn
        )
        # What a box argument gets: large enough for any pair, and small enough to cost float32 few digits.
        self._cell = np.eye(3) * 2.0 ** np.ceil(np.log2(4 * self.cutoff))
        # A search cannot be traced for many dimers at once, and ASE's takes minutes in the proof's huge cell.
        self._searches = names_a_search(self.function)

    @property
    def may_read_charges(self) -> bool:
        """If a structure has them."""
        return ("charges",) in self._options.values()

    @property
    def has_own_box(self) -> bool:
        """Whether it was last found to fold distances by itself, or to depend on direction."""
        return self._proof.wraps_at < np.inf

    @property
    def is_local(self) -> bool:
        return not self.is_only_lifted and super().is_local

    @property
    def may_be_lifted(self) -> bool:
        return True

    def lifted(self, structure: Structure) -> LocalPotential | None:
        if not self.verifier.verified:
            self.check_inputs(bare_batch(structure))
        return self.lifted_for(structure) if self.is_only_lifted else None

    def _binding_for(self, structure: Structure) -> Binding:
        return self._binding

    def traced_energies(self, batch: Batch) -> Tensor:
        return self._lifted_energies(batch) if self.is_only_lifted else super().traced_energies(batch)

    def real_energy(self, structure: Structure) -> float:
        return self._lifted_total(structure) if self.is_only_lifted else super().real_energy(structure)

    def _examine(self, batch: Batch) -> None:
        if self.is_only_lifted:
            return self._lift(batch)
        if self._searches and not self._shift and not self.verifier.verified:
            with suppress(LiftError):
                return self._lift_for_good(batch)
        try:
            self._examine_pairs(batch)
        except NotPairSumError as error:
            if self._shift:
                raise
            try:
                self._lift_for_good(batch)
            except LiftError as cause:
                raise NotPairSumError(f"{error}. Nor can it be lifted to sites: {cause.__cause__}") from cause

    def _lift_for_good(self, batch: Batch) -> None:
        try:
            self.is_only_lifted = True
            self._lift(batch)
        except LiftError:
            self.is_only_lifted = False
            raise
        self.why_eager, self.verifier.opaque_reason, self.verifier.has_own_forces = WHY_EAGER, None, False
        self.verifier.version += 1

    def _lift(self, batch: Batch) -> None:
        for structure in batch.structures:
            self._bind_for(structure)
            self.lifted_for(structure)

    def _examine_pairs(self, batch: Batch) -> None:
        cores = self._proof.cores
        for structure in batch.structures:
            self._bind_for(structure)
            present = structure.elements
            if not set(present) <= set(self._elements):
                self._elements = sorted({*self._elements, *present})
                self.verifier.version += 1
            charged = structure.charges is not None and bool(structure.charges.any())
            key = "proof", charged, *present, *(structure.details() if self.reads_details else ())
            if key not in self.verifier.verified:
                self._proof.require_sum_over_pairs(structure)
                self._require_box_not_to_matter(structure)
                self.verifier.verified.add(key)
            if self.verifier.changes != self._changes_proved:
                # A three-body term, say, may have been switched on.
                self._proof.find_cores(structure)
                self._proof.require_around(structure, 0)
                self._changes_proved = self.verifier.changes
            self._proof.require_same_box(structure)
        self.verifier.version += cores != self._proof.cores
        if self._proof.cores and batch.tables:
            self._refuse_overlap(batch)
        super()._examine(batch)

    def _refuse_overlap(self, batch: Batch) -> None:
        neighbors = batch.neighborhood(self.cutoff)
        distances, others, numbers = map(values_of, (neighbors.distances, neighbors.indices, batch.numbers))
        cores = self._proof.cores_of(numbers[:, None], numbers[others])
        for atom, slot in np.argwhere(values_of(neighbors.mask) & (distances < cores))[:1]:
            owners = values_of(batch.structure_index)
            first = np.searchsorted(owners, owners[atom])
            raise InputError(
                f"atoms {atom - first} and {others[atom, slot] - first} are {distances[atom, slot]:.4g} "
                f"Å apart, but {self.name} gives up on a pair closer than {cores[atom, slot]:.4g} Å"
            )

    def _shifted(self, energy: Callable[..., Tensor], distances: Tensor, *columns: Tensor) -> Tensor:
        """NaN for a pair that overlaps, so that a kernel leaves the step to `_refuse_overlap`."""
        if not self._proof.cores:
            return super()._shifted(energy, distances, *columns)
        if self.reads_numbers:
            overlaps = distances < 0
            for (a, b), core in self._proof.cores.items():
                is_pair = (columns[0] == a) & (columns[1] == b) | (columns[0] == b) & (columns[1] == a)
                overlaps = overlaps | is_pair & (distances < core)
        else:
            overlaps = distances < max(self._proof.cores.values())
        energies = super()._shifted(energy, torch.where(overlaps, 0.999 * self.cutoff, distances), *columns)
        return torch.where(overlaps, torch.nan, energies)

    def _require_box_not_to_matter(self, structure: Structure) -> None:
        if self._binding.uses(*BOXES, "atoms"):
            self._proof.require_same_pairs_in(self._cell)
            if structure.pbc.all():
                self._proof.require_same_pairs_in(np.eye(3) * structure.volume ** (1 / 3))

    def agrees(self, batch: Batch, results: Results[Tensor]) -> bool:
        structure = batch.structures[0]
        if self.is_only_lifted:
            self.verifier.recheck_lifted(structure)
            return True
        self._proof.require_around(structure, self.function.calls % len(structure.numbers))
        return super().agrees(batch, results)

    def energy_without_kernel(self, atom: AtomEnvironment) -> float:
        charges = np.append(atom.charge, atom.charges) if self._bound_with_charges else None
        cluster = self._few(np.append(atom.number, atom.numbers), charges)
        self._proof.require_around(replace(cluster, positions=np.vstack([np.zeros(3), atom.vectors])), 0)
        return super().energy_without_kernel(atom)

    def _bind_for(self, structure: Structure) -> None:
        charged = structure.charges is not None
        if charged == self._bound_with_charges:
            return
        self._binding = self._bound(self._sources_for(structure))
        reads = (
            self._binding.uses("numbers", "symbols", "masses", "atoms"),
            charged and self._binding.uses("charges", "atoms"),
        )
        if reads != (self.reads_numbers, self.reads_charges) or self._bound_with_charges is None:
            self.verifier.verified.clear()
            self.verifier.version += 1
        (self.reads_numbers, self.reads_charges), self._bound_with_charges = reads, charged

    def _sources_for(self, structure: Structure) -> Sources:
        options, errors = self._options_for(structure), []
        # The second is for code that fails where atoms overlap.
        for diameter in (self.cutoff, 2.5 * self.cutoff):
            cell = 2 * self._cell if self._searches else self._proof.cell
            cluster = small_cluster(structure, 7, diameter, cell, seed=0)
            try:
                return choose_sources(self.function, options, cluster, self._attempt)[0]
            except WrapError as error:
                errors.append(error)
        if errors[0].__cause__ is None:
            raise errors[0]
        raise WrapError(
            f"with a cutoff, a function must take any number of atoms, but {errors[0]}"
        ) from errors[0]

    def _real_cluster(self, structure: Structure) -> float:
        return float(self._outcome(self._binding, structure, self._fitted_values()).energies.sum())

    def _real_dimer(self, structure: Structure, first: int, second: int, vector: np.ndarray) -> float:
        """Of two atoms of `structure`, of which it is told only what a pair energy may depend on."""
        charges = None if structure.charges is None else structure.charges[[first, second]]
        dimer = self._few(structure.numbers[[first, second]], charges)
        return self._real_cluster(
            replace(dimer, positions=np.array([np.zeros(3), vector]), cell=structure.cell)
        )

    def _few(self, numbers: Any, charges: Any) -> Structure:
        """Atoms that have yet to be placed."""
        periodic = np.full(3, self._binding.uses(*BOXES, "atoms"))
        return Structure(
            np.zeros((len(numbers), 3)), np.array(numbers), self._cell, periodic, charges, {}, {}
        )

    def _run_once(self, facts: Facts, variables: Mapping[str, Any]) -> Outcome:
        numbers = [facts.get(name, self._elements[0]) for name in ("numbers_i", "numbers_j")]
        charges = np.array([facts["charges_i"], facts["charges_j"]]) if "charges_i" in facts else None
        dimer = replace(
            self._few(numbers, charges), positions=np.outer([0, variables["distances"]], DIAGONAL)
        )
        energies, gradient, _ = self._outcome(self._binding, dimer, variables)
        return Outcome(energies.sum(), None if gradient is None else gradient[1] @ DIAGONAL)

    def _trace(self, facts: Facts, variables: Mapping[str, Tensor]) -> Tensor:
        charges = [facts[name] for name in ("charges_i", "charges_j") if name in facts]
        if "numbers_i" not in facts:
            return self._trace_dimers((self._elements[0],) * 2, charges, variables)
        # Once for each pair of elements, with real numbers and symbols, since those often key a dictionary.
        energies = torch.zeros_like(variables["distances"])
        in_order = facts["numbers_i"] <= facts["numbers_j"]
        low, high = (
            torch.where(in_order, facts[a], facts[b])
            for a, b in (("numbers_i", "numbers_j"), ("numbers_j", "numbers_i"))
        )
        charges = [torch.where(in_order, a, b) for a, b in zip(charges, charges[::-1], strict=True)]
        for pair in combinations_with_replacement(self._elements, 2):
            chosen = (low == pair[0]) & (high == pair[1])
            # A pair of elements that have never met is not needed, and the function may not know it.
            if (
                is_symbolic(chosen)
                and pair in self.verifier.verified
                or not is_symbolic(chosen)
                and chosen.any()
            ):
                own = dict(variables)
                if self._proof.cores:
                    # Another pair's distance may lie within this one's core.
                    own["distances"] = torch.where(chosen, own["distances"], 0.999 * self.cutoff)
                energies = torch.where(chosen, self._trace_dimers(pair, charges, own), energies)
        return energies

    def _check_pair(self, pair: tuple[int, int], charges: np.ndarray | None, numbers: np.ndarray) -> None:
        super()._check_pair(pair, charges, numbers)
        self.verifier.version += 1

    def _trace_dimers(
        self, pair: tuple[int, ...], charges: list[Tensor], variables: Mapping[str, Tensor]
    ) -> Tensor:
        distances = variables["distances"]
        along, cell = distances.new_tensor(np.outer([0, 1], DIAGONAL)), distances.new_tensor(self._cell)

        def arguments(distance: Tensor, *row: Tensor) -> dict[str, Any]:
            dimer = self._few(pair, torch.stack(row) if row else None)
            positions = torch.stack([along[0], distance * along[1]])
            return self._params_at(variables) | self._binding.arguments(dimer, positions, cell)

        return (
            self._trace_rows(pair, [distances, *charges], arguments, self._returns.energy)
            .reshape(len(distances), -1)
            .sum(1)
        )
