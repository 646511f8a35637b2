"""How any term's forces and virial change along a direction: exactly, or else by differences."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.policy import CompilePolicy
from mlpot.core.batch import Batch, search_batch
from mlpot.core.derivatives import UNIT_STRAINS, differentiate_term
from mlpot.core.potential import Potential, differentiate
from mlpot.core.results import Results
from mlpot.core.verifier import Verifiers
from mlpot.errors import InputError, MLPotError
from mlpot.hessians.built import built_for
from mlpot.hessians.smoothness import is_contradicted
from mlpot.networks.base import Network

# In Å. Large enough for the noise of a self-consistent code, and the error is still about 1e-5 of the result.
DIFFERENCE_STEP = 1e-3
# Pairs times directions in one eager call. A network keeps some tens of kilobytes for each.
_PAIRS_AT_ONCE = 20_000


class GeneralCurvature:
    """Of one term at one structure. Only if `strained` do the strains of a direction count.

    A direction is a row: the atoms' displacements, then six strains in Voigt's order, with shears doubled.
    Its product is the change in minus the forces, then that in the six strain gradients.
    """

    def __init__(self, term: Potential, batch: Batch, policy: CompilePolicy, strained: bool) -> None:
        self._term, self._built, self._policy, self._strained = term, built_for(term), policy, strained
        self._batch, self._structure = replace(batch, wants_stress=strained), batch.structures[0]
        atoms = len(batch.numbers)
        pairs = atoms * atoms if term.cutoff is None else batch.table(term.cutoff).indices.numel()
        self.chunk_size = int(np.clip(_PAIRS_AT_ONCE // pairs, 1, 64))
        # This also settles which route wrapped code takes.
        self.derivatives = differentiate([term], self._batch)
        if not self.derivatives.is_finite:
            raise InputError(f"{term.name} gives a NaN or infinite energy or force")
        self._exact = Verifiers(term).opaque_route() is None
        # A network has no singular parts, so checking it would be a waste.
        if self._exact and not isinstance(term, Network) and (obstacle := self._obstacle()):
            warnings.warn(
                f"{term.name} gets its second derivatives from differences of its forces: {obstacle}",
                stacklevel=2,
            )
            self._exact = False

    def products(self, directions: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """For each (directions, 3 atoms + 6) chunk."""
        for chunk in directions:
            if not self._exact:
                yield np.array([self._by_differences(row) for row in chunk])
                continue
            if (products := self._compiled(chunk)) is None:
                start, products = time.perf_counter(), self._eagerly(chunk)
                for cost in (self._built.graphs.graph_for(self._batch).cost, self._built.kernel_cost):
                    cost.add(time.perf_counter() - start)
            if not np.isfinite(products).all():
                raise InputError(f"{self._term.name} has a NaN or infinite second derivative")
            yield products

    def _obstacle(self) -> str | None:
        direction = np.random.default_rng(0).uniform(-1, 1, 3 * len(self._structure.numbers) + 6)
        direction[-6:] *= 0.3 * self._strained
        try:
            exact = self._eagerly(direction[None])[0]
        except (MLPotError, RuntimeError) as error:
            return "torch.func cannot take them (" + str(error).strip().partition("\n")[0] + ")"
        sizes = np.concatenate([np.full(len(part), np.abs(part).max()) for part in (exact[:-6], exact[-6:])])
        if is_contradicted(exact, sizes, lambda step: self._gradient_at(step * direction), self._term.dtype):
            return "at this geometry a part of its code is singular, as a straight angle or a zero length is"
        # A graph has built in whatever the code read when it was traced, such as an attribute.
        found, allowed = self._compiled(direction[None]), self._built.tolerance * max(1, sizes.max())
        if found is not None and not np.abs(found[0] - exact).max() <= allowed:
            self._built.graphs.graph_for(self._batch).builds.clear()
        return None

    def _row(self, derivatives: Results[Tensor]) -> Tensor:
        strain = derivatives.strain_gradients[0]
        return torch.cat(
            [-derivatives.forces.flatten(), strain if self._strained else torch.zeros_like(strain)]
        )

    def _eagerly(self, chunk: np.ndarray) -> np.ndarray:
        batch, rows = self._batch, self._batch.positions.new_tensor(chunk)
        strains = torch.einsum("dk,kab->dab", rows[:, -6:], rows.new_tensor(UNIT_STRAINS))
        moves = rows[:, :-6].unflatten(1, (-1, 3)) + batch.positions @ strains

        def gradient(positions: Tensor, cells: Tensor) -> Tensor:
            return self._row(differentiate_term(self._term, replace(batch, positions=positions, cells=cells)))

        def product(*tangents: Tensor) -> Tensor:
            return torch.func.jvp(gradient, (batch.positions, batch.cells), tangents)[1]

        return torch.func.vmap(product)(moves, batch.cells @ strains[:, None]).cpu().numpy()

    def _gradient_at(self, direction: np.ndarray) -> np.ndarray:
        structure, cutoff = self._structure, self._term.cutoff
        deformation = np.eye(3) + np.tensordot(direction[-6:], UNIT_STRAINS, 1)
        positions = structure.positions @ deformation + direction[:-6].reshape(-1, 3)
        moved = replace(structure, positions=positions, cell=structure.cell @ deformation)
        batch = search_batch(moved, [] if cutoff is None else [cutoff]).to(self._batch.positions.device)
        found = differentiate([self._term], replace(batch, wants_stress=self._strained))
        return self._row(found).cpu().numpy()

    def _by_differences(self, direction: np.ndarray) -> np.ndarray:
        # A strain moves neighbors a few Å apart by that many times as much.
        size = max(np.abs(direction[:-6]).max(), 3 * np.abs(direction[-6:]).max())
        if not size:
            return np.zeros_like(direction)
        step = DIFFERENCE_STEP / size
        changes = (self._gradient_at(step * direction) - self._gradient_at(-step * direction)) / (2 * step)
        if not np.isfinite(changes).all():
            raise InputError(f"{self._term.name} gives NaN or infinite forces beside this geometry")
        return changes

    def _compiled(self, chunk: np.ndarray) -> np.ndarray | None:
        if self._strained:
            return None
        rows = np.zeros_like(chunk)
        for row, direction in zip(rows, chunk, strict=True):
            moves = self._batch.positions.new_tensor(direction[:-6].reshape(-1, 3))
            if (outputs := self._built.graphs(_product, self._policy, self._batch, moves)) is None:
                return None
            row[:-6] = outputs[0].flatten().numpy(force=True)
        return rows


def _product(energy: Callable[[Batch], Tensor], batch: Batch, moves: Tensor) -> list[Tensor]:
    """In reverse mode, by symmetry."""

    def directional_derivative(positions: Tensor) -> Tensor:
        return -(differentiate_term(energy, replace(batch, positions=positions)).forces * moves).sum()

    return [torch.func.grad(directional_derivative)(batch.positions)]
