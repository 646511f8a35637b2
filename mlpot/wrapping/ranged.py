"""A function of all the positions whose range mlpot finds, or a calculator that was given a cutoff."""

from typing import Any

from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.core.geometry import Structure
from mlpot.core.results import Results
from mlpot.errors import InputError
from mlpot.wrapping.liftable import WHY_EAGER
from mlpot.wrapping.structure import WrappedStructure
from mlpot.wrapping.user_function import FunctionSource
from mlpot.wrapping.verifier import CodeVerifier


class WrappedWithinRange(WrappedStructure):
    """It runs only as lifted."""

    is_only_lifted, why_eager = True, WHY_EAGER

    def __init__(self, source: FunctionSource, /, *, cutoff: float | str, **settings: Any) -> None:
        if cutoff != "auto" and (isinstance(cutoff, str) or not 0 < cutoff < float("inf")):
            raise InputError(f'cutoff must be a positive number of Å or "auto", not {cutoff!r}')
        super().__init__(source, **settings)
        self.constructor_call[1]["cutoff"] = cutoff
        self.cutoff = None if cutoff == "auto" else float(cutoff)
        self.verifier = CodeVerifier(self, has_own_forces=False)
        self.has_stress = self.has_atom_energies = True

    def _examine(self, batch: Batch) -> None:
        for structure in batch.structures:
            self.lifted_for(structure)

    def traced_energies(self, batch: Batch) -> Tensor:
        return self._lifted_energies(batch)

    def real_energy(self, structure: Structure) -> float:
        return self._lifted_total(structure)

    def agrees(self, batch: Batch, results: Results[Tensor]) -> bool:
        self.verifier.recheck_lifted(batch.structures[0])
        return True

    def possible_strain(self, strain: Any) -> Any:
        return strain

    def limit_stress(self, batch: Batch, results: Results[Tensor], is_opaque: bool) -> Results[Tensor]:
        return results
