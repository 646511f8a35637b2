"""What wrapped functions with a cutoff share."""

from collections.abc import Sequence
from inspect import Parameter
from typing import Any

from torch import Tensor

from mlpot.core.batch import Batch, search_batch
from mlpot.core.derivatives import Derivatives
from mlpot.core.geometry import Structure
from mlpot.errors import InputError, WrapError
from mlpot.wrapping.routes import RoutedFunction
from mlpot.wrapping.user_function import FunctionSource


class LocalFunction(RoutedFunction):
    def __init__(
        self,
        source: FunctionSource,
        /,
        *,
        cutoff: float,
        params: Any,
        trainable: Sequence[str],
        **settings: Any,
    ) -> None:
        if cutoff is None:
            raise InputError("a pair or site function needs a cutoff, in Å")
        super().__init__(source, params, trainable, cutoff=cutoff, **settings)
        self._radius = float(cutoff)
        if self._function.calculator is not None:
            raise WrapError(f"{self._label} is an ASE calculator: give it to mlpot.wrap, with no cutoff")

    def _real_energies(self, batch: Batch) -> Tensor:
        """(atoms,) eV, from the function itself."""
        raise NotImplementedError

    def _real_energy(self, structure: Structure) -> float:
        batch = search_batch(structure, [self._radius]).to(self._precision.device)
        return self._real_energies(batch).sum().item()

    def _agrees(self, batch: Batch, derivatives: Derivatives) -> bool:
        difference = self._real_energies(batch) - derivatives.energies.detach()
        return difference.abs().sum().item() <= self._tolerance(derivatives)

    def _arguments_to_fill(self, known: Sequence[str], meaning: str) -> tuple[str, tuple[str, ...]]:
        """The first argument, which takes `meaning`, and those of `known` that it has. Others need values."""
        if not self._function.signature.parameters:
            raise WrapError(f"{self._label} has no argument for {meaning}")
        first, *others = self._function.signature.parameters.values()
        variadic = (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
        given = {*self._initial, *self._function.preset}
        free = [each for each in others if each.name not in given and each.kind not in variadic]
        for argument in free:
            if argument.name not in known and argument.default is Parameter.empty:
                raise WrapError(
                    f"argument {argument.name!r} of {self._label} has no value: pass "
                    f"params={{{argument.name!r}: ...}}. The structure fills only {', '.join(known)}"
                )
        return first.name, tuple(argument.name for argument in free if argument.name in known)
