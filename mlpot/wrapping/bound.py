"""What wrapped functions of all the positions share, with a cutoff or without."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlpot.core.geometry import Structure
from mlpot.errors import WrapError
from mlpot.wrapping.base import WrappedFunction
from mlpot.wrapping.binding import BOXES, Binding, possible_sources
from mlpot.wrapping.forms import Sources
from mlpot.wrapping.results import Outcome
from mlpot.wrapping.user_function import UserFunction


class BoundFunction(WrappedFunction):
    """Its arguments are filled from a structure."""

    def __init__(self, *args: Any, bind: Mapping[str, str], **settings: Any) -> None:
        super().__init__(*args, bind=bind, **settings)
        self._options = possible_sources(self.function, {*self._initial, *self.function.preset}, bind)
        self.reads_details = any({"atoms", "masses"} & set(sources) for sources in self._options.values())

    def _options_for(self, structure: Structure, has_box: bool = True) -> dict[str, tuple[str, ...]]:
        """An argument with a default keeps it where the structure has nothing to give it."""
        lacking = BOXES * (not has_box) + ("charges",) * (structure.charges is None)
        arguments = self.function.signature.parameters
        required = [name for name, argument in arguments.items() if argument.default is argument.empty]
        options = {k: each for k, each in self._options.items() if each[0] not in lacking or k in required}
        if ("charges",) in options.values():
            structure.require_charges(self.name)
        return options

    def _bound(self, sources: Sources) -> Binding:
        return Binding(self.function, sources, self._units.length)

    def _outcome(
        self,
        binding: Binding,
        structure: Structure,
        variables: Mapping[str, Any],
        invalid: str = "ignore",
        function: UserFunction | None = None,
        **options: Any,
    ) -> Outcome:
        """One real call. `variables` has the trainable parameters, and any positions or cell to use."""
        positions = variables.get("positions", structure.positions)
        cell = variables.get("cell", structure.cell)
        arguments = self._params_at(variables) | binding.arguments(structure, positions, cell)
        result = (function or self.function).run(arguments | options, invalid)
        if isinstance(result, Outcome):
            return result
        return self._returns.of_structure(
            result, positions, binding.uses("transposed_positions"), self._units
        )

    def _attempt(self, sources: Sources, structure: Structure, invalid: str) -> np.ndarray:
        energies = self._outcome(self._bound(sources), structure, self._fitted_values(), invalid).energies
        if not np.isfinite(energies).all():
            raise WrapError(f"{self.name} itself returns NaN or infinity")
        return energies
