"""What wrapped functions with a cutoff share."""

from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import numpy as np
from torch import Tensor

from mlpot.core.batch import Batch, search_batch
from mlpot.core.geometry import Structure
from mlpot.core.local import LocalPotential
from mlpot.core.results import Results
from mlpot.errors import WrapError
from mlpot.func.comparison import close
from mlpot.wrapping.base import WrappedFunction
from mlpot.wrapping.user_function import FunctionSource


class LocalFunction(WrappedFunction, LocalPotential):
    def __init__(self, source: FunctionSource, /, *, params: Any, trainable: Any, **settings: Any) -> None:
        super().__init__(source, params, trainable, **settings)
        if self.function.calculator is not None:
            raise WrapError(f"{self.name} is an ASE calculator: give it to mlpot.wrap")

    def _real_energies(self, batch: Batch) -> Tensor:
        """(atoms,) eV, from the function itself."""
        raise NotImplementedError

    def real_energy(self, structure: Structure) -> float:
        batch = search_batch(structure, [self.cutoff]).to(self._precision.device)
        return self._real_energies(batch).sum().item()

    def agrees(self, batch: Batch, results: Results[Tensor]) -> bool:
        difference = self._real_energies(batch) - results.energies.detach()
        return difference.abs().sum().item() <= self.verifier.tolerance(results)

    def _require_same(self, found: np.ndarray, expected: np.ndarray, fault: str, precision: float) -> None:
        if not close(found, expected, precision):
            raise WrapError(f"{self.name} {fault}")

    def _arguments_to_fill(self, known: Sequence[str], meaning: str) -> tuple[str, tuple[str, ...]]:
        """The first argument, which takes `meaning`, and those of `known` that it has. Others need values."""
        if not self.function.signature.parameters:
            raise WrapError(f"{self.name} has no argument for {meaning}")
        first, *others = self.function.signature.parameters.values()
        variadic = (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
        given = {*self._initial, *self.function.preset}
        free = [each for each in others if each.name not in given and each.kind not in variadic]
        for argument in free:
            if argument.name not in known and argument.default is Parameter.empty:
                raise WrapError(
                    f"argument {argument.name!r} of {self.name} has no value: pass "
                    f"params={{{argument.name!r}: ...}}. The structure fills only {', '.join(known)}"
                )
        return first.name, tuple(argument.name for argument in free if argument.name in known)
