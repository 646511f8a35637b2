"""Choosing, for each term, how its second derivatives are found."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from ase import Atoms

from mlpot.compiler.cache import NotCachedError
from mlpot.compiler.policy import KERNEL_SECONDS, CompileMode, CompilePolicy, require_compile_mode
from mlpot.core.batch import Batch, search_batch
from mlpot.core.geometry import Structure
from mlpot.core.local import LocalPotential, PairPotential, is_local
from mlpot.core.potential import Potential, cutoffs_of, device_of
from mlpot.core.verifier import Verifiers
from mlpot.errors import CompileError, InputError, NotOneGraphError, TraceError
from mlpot.hessians.assembly import Assembly
from mlpot.hessians.blocks import LocalCurvature
from mlpot.hessians.built import Built, built_for
from mlpot.hessians.products import GeneralCurvature
from mlpot.kernels.kernel_set import KernelSet

Result = TypeVar("Result")

# From this size, a whole Hessian takes about as long eagerly as building a site kernel does.
_ATOMS_TO_COMPILE = 100


@contextmanager
def terms_at(potential: Potential, atoms: Atoms, mode: CompileMode) -> Iterator[list["TermCurvature"]]:
    """Within it, the potential is in evaluation mode, and torch is in a state that can differentiate."""
    if not isinstance(potential, Potential):
        raise InputError(
            f"expected a Potential, not a {type(potential).__name__}. A NumPy function becomes one "
            "through mlpot.wrap, and a saved model through mlpot.load."
        )
    require_compile_mode(mode)
    training = [module for module in potential.modules() if module.training]
    try:
        potential.eval()
        with torch.inference_mode(False), torch.no_grad():
            batch = search_batch(Structure.from_atoms(atoms), cutoffs_of(potential)).to(device_of(potential))
            batch = replace(batch, wants_stress=False)
            yield [TermCurvature(term, batch.narrowed(term.cutoff), mode) for term in potential.terms]
    finally:
        for module in training:
            module.training = True


class TermCurvature:
    """One term at one structure."""

    def __init__(self, term: Potential, batch: Batch, mode: CompileMode) -> None:
        term.verifier.refresh()
        if (lifted := term.verifier.lifted(batch.structures[0])) is not None:
            own = search_batch(batch.structures[0], [lifted.cutoff]).to(batch.positions.device)
            term, batch = lifted, replace(own, wants_stress=False)
        self.term, self._batch, self._mode, self._atoms = term, batch, mode, len(batch.numbers)
        # Differences of a calculator's own forces would lose half the digits.
        Verifiers(term).try_tracing(batch)

    def assembled(self, assembly: Assembly) -> Any:
        def by_rows(general: GeneralCurvature) -> Any:
            size, step = 3 * self._atoms, general.chunk_size
            units = (np.eye(min(step, size - start), size + 6, start) for start in range(0, size, step))
            return assembly.from_rows((rows[:, :-6] for rows in general.products(units)), self._atoms)

        return self._by_best_route(lambda local: assembly.from_blocks(local.blocks(), self._atoms), by_rows)

    def products(self, directions: np.ndarray) -> np.ndarray:
        """The Hessian times each of (directions, atoms, 3)."""

        def by_rows(general: GeneralCurvature) -> np.ndarray:
            rows = np.pad(directions.reshape(len(directions), -1), [(0, 0), (0, 6)])
            return _in_chunks(general, rows)[:, :-6].reshape(directions.shape)

        return self._by_best_route(lambda local: local.products(directions), by_rows)

    def under_strain(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The forces, the six strain gradients, and (6, 3 atoms + 6) products for each unit strain."""
        general = GeneralCurvature(self.term, self._batch, self._policy(), strained=True)
        if not self.term.has_stress:
            raise InputError(f"{self.term.name} has no stress, so it has no elastic constants")
        _, forces, strain_gradients = (part.cpu().numpy() for part in general.derivatives)
        size = 3 * self._atoms
        return forces, strain_gradients[0], _in_chunks(general, np.eye(6, size + 6, size))

    def _by_best_route(
        self, locally: Callable[[LocalCurvature], Result], generally: Callable[[GeneralCurvature], Result]
    ) -> Result:
        term, batch, policy, verifiers = self.term, self._batch, self._policy(), Verifiers(self.term)
        verifiers.check(batch)
        built = built_for(term)
        is_pair = isinstance(term, PairPotential)
        has_blocks = is_pair or (policy.may_compile and built.has_kernels)
        if is_local(term) and has_blocks and batch.positions.is_cpu and not verifiers.opaque_route():
            try:
                # A pair's block needs no kernel.
                return locally(LocalCurvature(term, batch, None if is_pair else self._kernels(term, built)))
            except (NotCachedError, NotOneGraphError, TraceError):
                # Whatever stood in its way would stand in Inductor's too.
                policy = CompilePolicy(False, term.name)
            except CompileError as error:
                policy.failed(error)
                built.has_kernels = False
        return generally(GeneralCurvature(term, batch, policy, strained=False))

    def _kernels(self, term: LocalPotential, built: Built) -> KernelSet:
        structure = self._batch.structures[0]
        only = structure.elements[0] if len(structure.elements) == 1 and term.reads_numbers else None
        may_be_trained = any(parameter.requires_grad for parameter in term.parameters())
        kernels = built.kernels.setdefault(only, KernelSet(term, order=2, names_weights=may_be_trained))
        ahead = KERNEL_SECONDS * self._atoms / _ATOMS_TO_COMPILE
        kernels.may_build = self._policy().should_build(built.kernel_cost, ahead)
        kernels.bind()
        kernels.prepare(structure)
        return kernels

    def _policy(self) -> CompilePolicy:
        return CompilePolicy(self._mode, f"the Hessian of {self.term.name}")


def _in_chunks(general: GeneralCurvature, rows: np.ndarray) -> np.ndarray:
    chunks = (rows[start : start + general.chunk_size] for start in range(0, len(rows), general.chunk_size))
    return np.concatenate(list(general.products(chunks)))
