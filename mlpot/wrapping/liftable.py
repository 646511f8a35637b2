"""Handing a function of all the positions to `mlpot.lifting`, and evaluating what comes back."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import has_values, is_symbolic, outside_transforms, values_of
from mlpot.core.batch import Batch, join_batches, search_batch
from mlpot.core.geometry import Structure
from mlpot.errors import LiftError, NotOneGraphError
from mlpot.lifting.code import Code
from mlpot.lifting.potentials import Lifted
from mlpot.wrapping.binding import BOXES, Binding
from mlpot.wrapping.bound import BoundFunction

WHY_EAGER = "it is lifted to a sum over sites, which runs on kernels or eagerly"


class LiftableFunction(BoundFunction):
    def _binding_for(self, structure: Structure) -> Binding:
        raise NotImplementedError

    def _trace_structure(
        self, binding: Binding, structure: Structure, variables: Mapping[str, Tensor]
    ) -> Tensor:
        positions = variables["positions"]
        cell = variables["cell"] if "cell" in variables else torch.tensor(structure.cell)
        arguments = self._params_at(variables) | binding.arguments(structure, positions, cell)
        return self._traced(arguments, positions, self._returns.energy).flatten()

    def lifted_for(self, structure: Structure) -> Lifted:
        """Raises `LiftError` if it cannot be."""
        try:
            with outside_transforms():
                return self.verifier.lifter.potential_for(self._code(), structure)
        except LiftError as error:
            raise LiftError(f"{self.name} cannot be lifted to a sum over sites: {error}") from error

    def lifted_still_holds(self, structure: Structure) -> bool:
        return self.verifier.lifter.still_holds(self._code(), structure)

    def _code(self) -> Code:
        values, function = self._fitted_values(), cache(self.function.apart)
        ends = list(accumulate(value.size for value in values.values()))

        def run(structure: Structure) -> tuple[np.ndarray, np.ndarray | None]:
            try:
                return self._outcome(self._binding_for(structure), structure, values, function=function())[:2]
            finally:
                self.verifier.remember()

        def trace(structure: Structure, positions: Tensor, parameters: Tensor) -> Tensor:
            variables = {
                name: parameters[end - value.size : end].reshape(value.shape)
                for (name, value), end in zip(values.items(), ends, strict=True)
            }
            binding = self._binding_for(structure)
            return self._trace_structure(binding, structure, variables | {"positions": positions}).sum()

        flat = np.concatenate([np.zeros(0), *(value.ravel() for value in values.values())])
        sources = {each[0] for each in self._options.values()}
        needs_box = bool(sources & set(BOXES)) and "pbc" not in sources
        return Code(
            run, trace, self.verifier.warn, torch.from_numpy(flat), not self.is_only_lifted, needs_box
        )

    def _lifted_energies(self, batch: Batch) -> Tensor:
        """(atoms,) eV. The range is not known when a batch is made, so the search is made here."""
        if is_symbolic(batch.positions):
            raise NotOneGraphError(WHY_EAGER)
        structures, device = list(batch.structures), batch.positions.device
        ends = np.cumsum([len(each.numbers) for each in structures])
        rows = np.split(np.arange(ends[-1]), ends[:-1])
        if has_values(batch.positions) and has_values(batch.cells):
            places = zip(structures, rows, values_of(batch.cells), strict=True)
            positions = values_of(batch.positions)
            structures = [replace(each, positions=positions[own], cell=cell) for each, own, cell in places]
        groups: dict[Lifted, list[int]] = defaultdict(list)
        for index, structure in enumerate(structures):
            groups[self.lifted_for(structure)].append(index)
        flat = [batch.positions.new_zeros(0), *(each.double().flatten() for each in self.fitted().values())]
        energies = batch.positions.new_zeros(len(batch.numbers))
        for lifted, members in groups.items():
            with outside_transforms():
                part = join_batches([search_batch(structures[k], [lifted.cutoff]) for k in members]).to(
                    device
                )
            atoms = torch.tensor(np.concatenate([rows[k] for k in members]), device=device)
            part = replace(part, positions=batch.positions[atoms], cells=batch.cells[members])
            energies = energies.index_add(0, atoms, lifted.energies(part, torch.cat(flat)))
        return energies

    def _lifted_total(self, structure: Structure) -> float:
        lifted = self.lifted_for(structure)
        return lifted.energies(search_batch(structure, [lifted.cutoff]), lifted.values).sum().item()
