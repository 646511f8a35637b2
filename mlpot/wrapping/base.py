"""What all wrapped functions share: their parameters."""

import copy
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlpot.core.potential import Potential
from mlpot.core.units import Units
from mlpot.errors import WrapError
from mlpot.wrapping.results import Returns
from mlpot.wrapping.user_function import FunctionSource, UserFunction

_PREFIX = "fitted_"


class WrappedFunction(Potential):
    """A potential whose energy is a user's function."""

    _wraps_function = True

    def __init__(
        self,
        source: FunctionSource,
        params: Mapping[str, Any] | None,
        trainable: Sequence[str],
        **settings: Any,
    ) -> None:
        super().__init__(cutoff=settings.get("cutoff"))
        self._function = UserFunction(source)
        self._function_reference = self._function.reference
        self._units = Units.named(settings["units"])
        self._returns = Returns(settings.get("returns"), self._label)
        self._trainable = list(dict.fromkeys([trainable] if isinstance(trainable, str) else trainable))
        self._initial = {name: self._checked(name, value) for name, value in (params or {}).items()}
        for name in self._trainable:
            if name not in self._initial:
                self._initial[name] = self._checked(name, self._default(name))
            self.register_parameter(
                _PREFIX + name, nn.Parameter(torch.tensor(self._initial[name], dtype=torch.float64))
            )
        self._constructor_call = (), {"params": self._initial, "trainable": self._trainable, **settings}
        self.double()

    @property
    def params(self) -> dict[str, Any]:
        """The present value of each parameter that was given or trained, in the function's own units."""
        return copy.deepcopy(self._initial) | self._numbers(self._fitted_values())

    @property
    def _label(self) -> str:
        return self._function.name

    def extra_repr(self) -> str:
        values = (
            f"{name}={np.array2string(np.asarray(value), precision=6) if _is_numeric(value) else repr(value)}"
            for name, value in self.params.items()
        )
        return f"{self._label}({', '.join(values)})"

    def _fitted(self) -> dict[str, Tensor]:
        """Frozen values are left out. They stay numbers, so that code that branches on them compiles."""
        return {name: getattr(self, _PREFIX + name) for name in self._trainable}

    def _fitted_values(self) -> dict[str, np.ndarray]:
        return {
            name: tensor.detach().double().cpu().numpy().copy() for name, tensor in self._fitted().items()
        }

    def _numbers(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """The trainable parameters among `variables`, as the function takes them."""
        chosen = {name: variables[name] for name in self._trainable}
        return {
            name: v.item() if isinstance(v, np.ndarray | np.generic) and not v.ndim else v
            for name, v in chosen.items()
        }

    def _initial_size(self, parameter_name: str) -> float:
        return float(np.abs(self._initial[parameter_name.removeprefix(_PREFIX)]).mean()) or 1.0

    def _checked(self, name: str, value: Any) -> Any:
        arguments = self._function.signature.parameters
        takes_any = any(argument.kind is Parameter.VAR_KEYWORD for argument in arguments.values())
        if not (name in arguments or takes_any or self._function.is_attribute(name)):
            raise WrapError(f"{self._label} has no parameter {name!r}; it takes {self._function.signature}")
        if _is_numeric(value) and not np.isnan(value).any():
            if name not in self._trainable and _is_collection(value):
                return value
            return np.array(value) if np.ndim(value) else np.array(value).item()
        if _is_numeric(value) or name in self._trainable or _is_number_as_text(value):
            raise WrapError(
                f"parameter {name!r} of {self._label} must be a number or an array of numbers, not {value!r}"
            )
        return value

    def _default(self, name: str) -> Any:
        if self._function.is_attribute(name):
            return getattr(self._function.owner, name)
        argument = self._function.signature.parameters.get(name)
        if argument is None or argument.default is Parameter.empty:
            raise WrapError(
                f"trainable {name!r} has no starting value: add it to params. "
                f"{self._label} takes {self._function.signature}"
            )
        return argument.default


def _is_numeric(value: Any) -> bool:
    try:
        return (
            isinstance(value, int | float | np.generic | np.ndarray | list | tuple)
            and np.array(value).dtype.kind in "biuf"
        )
    except ValueError:  # ragged
        return False


def _is_collection(value: Any) -> bool:
    """Tuples, and nested lists that hold indices. As an array, `(0, 1) in bonds` would change meaning."""
    if not isinstance(value, list) or np.ndim(value) < 2:
        return isinstance(value, tuple)
    return isinstance(value[0], tuple) or not all(isinstance(x, float) for x in np.array(value, object).flat)


def _is_number_as_text(value: Any) -> bool:
    """As YAML leaves 1e-3."""
    try:
        return isinstance(value, str) and np.isfinite(float(value))
    except ValueError:
        return False
