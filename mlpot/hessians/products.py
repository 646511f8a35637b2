"""How any term's forces and virial change along a direction: exactly, or else by differences."""

import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.inductor import InductorGraph, Tolerance, require_compiler
from mlpot.compiler.policy import CompilePolicy
from mlpot.compiler.weights import call_with, weights_of
from mlpot.core.batch import Batch, search_batch
from mlpot.core.derivatives import UNIT_STRAINS, differentiate_term
from mlpot.core.potential import Potential, differentiate
from mlpot.core.results import Results
from mlpot.core.verifier import Verifiers
from mlpot.errors import CompileError, InputError, MLPotError
from mlpot.hessians.memory import Built
from mlpot.hessians.smoothness import is_contradicted, is_smooth

# In Å. Large enough for the noise of a self-consistent code, and the error is still about 1e-5 of the result.
DIFFERENCE_STEP = 1e-3
# Pairs times directions in one eager call. A network keeps some tens of kilobytes for each.
_PAIRS_AT_ONCE = 20_000
_MOST_OPERATIONS = 9000


class GeneralCurvature:
    """Of one term at one structure. Only if `strained` do the strains of a direction count.

    A direction is a row: the atoms' displacements, then six strains in Voigt's order, with shears doubled.
    Its product is the change in minus the forces, then that in the six strain gradients.
    """

    def __init__(
        self, term: Potential, batch: Batch, built: Built, policy: CompilePolicy, strained: bool
    ) -> None:
        self._term, self._built, self._policy, self._strained = term, built, policy, strained
        self._verifiers = Verifiers(term)
        self._batch, self._structure = replace(batch, wants_stress=strained), batch.structures[0]
        atoms = len(batch.numbers)
        pairs = atoms * atoms if term.cutoff is None else batch.table(term.cutoff).indices.numel()
        self.chunk_size = int(np.clip(_PAIRS_AT_ONCE // pairs, 1, 64))
        # This also settles which route wrapped code takes.
        self.derivatives = differentiate([term], self._batch)
        if not self.derivatives.is_finite:
            raise InputError(f"{term.name} gives a NaN or infinite energy or force")
        self._exact = self._verifiers.opaque_route() is None
        if self._exact and not is_smooth(term) and (obstacle := self._obstacle()):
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
            kernel, start = self._kernel(), time.perf_counter()
            if kernel is None:
                products = self._eagerly(chunk)
                for cost in (self._built.graph_cost, self._built.kernel_cost):
                    cost.add(time.perf_counter() - start)
            else:
                products = self._compiled(kernel, chunk)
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
        kernel = self._built.graphs.get(self._key())
        if kernel is not None and not self._strained and kernel.accepts(self._inputs(direction)):
            found = self._compiled(kernel, direction[None])[0]
            if not np.abs(found - exact).max() <= _tolerance(self._term).relative * max(1, sizes.max()):
                self._built.graphs.clear()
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
        slopes = (self._gradient_at(step * direction) - self._gradient_at(-step * direction)) / (2 * step)
        if not np.isfinite(slopes).all():
            raise InputError(f"{self._term.name} gives NaN or infinite forces beside this geometry")
        return slopes

    def _key(self) -> Any:
        # Inductor builds the thread count into its loops.
        return self._verifiers.graph_key(self._batch), torch.get_num_threads()

    def _inputs(self, direction: np.ndarray) -> list[Tensor]:
        moves = self._batch.positions.new_tensor(direction[:-6].reshape(-1, 3))
        return [*(each.detach() for each in weights_of(self._term).values()), *self._batch.tensors(), moves]

    def _compiled(self, kernel: InductorGraph, chunk: np.ndarray) -> np.ndarray:
        rows = [kernel(self._inputs(direction))[0].flatten().cpu().numpy() for direction in chunk]
        return np.pad(np.array(rows), [(0, 0), (0, 6)])

    def _kernel(self) -> InductorGraph | None:
        built, term, batch = self._built, self._term, self._batch
        has_graphs = built.has_graphs and term.why_eager is None and len(batch.numbers) > 1
        if not self._policy.may_compile or self._strained or not has_graphs:
            return None
        example = self._inputs(np.random.default_rng(0).normal(size=batch.positions.numel() + 6))
        kernel = built.graphs.get(self._key())
        if kernel is not None and kernel.accepts(example):
            return kernel
        if not self._policy.should_build(built.graph_cost):
            return None
        fixed_size, weights = self._verifiers.graph_key(batch) is not None, list(weights_of(self._term))
        axes = [() if fixed_size else names for names in [*batch.axis_names(), ("atoms",)]]
        function = partial(_product, weakref.ref(term), weights, batch)
        try:
            require_compiler(batch.positions.device)
            kernel = InductorGraph(
                function, example, [()] * len(weights) + axes, _tolerance(term), _MOST_OPERATIONS
            )
        except CompileError as error:
            self._policy.failed(error)
            built.has_graphs = False
            return None
        built.graphs[self._key()], built.graph_cost.eager_seconds = kernel, 0.0
        return kernel


def _tolerance(term: Potential) -> Tolerance:
    return Tolerance(1e-8 if term.dtype == torch.float64 else 1e-3)


def _product(term: Callable[[], Any], names: list[str], like: Batch, *tensors: Tensor) -> list[Tensor]:
    """From the weights, a batch's tensors and the displacements; in reverse mode, by symmetry."""
    energy = partial(call_with, term(), dict(zip(names, tensors, strict=False)))
    batch = like.with_tensors(tensors[len(names) : -1])

    def slope(positions: Tensor) -> Tensor:
        return -(differentiate_term(energy, replace(batch, positions=positions)).forces * tensors[-1]).sum()

    return [torch.func.grad(slope)(batch.positions)]
