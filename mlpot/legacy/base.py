"""What wrapped pair and whole-structure functions share: their arguments and parameters."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlpot.errors import WrapError
from mlpot.legacy.user_function import UserFunction
from mlpot.potential import Potential
from mlpot.references import CodeReference

FunctionSource = Callable[..., Any] | str | CodeReference
_PREFIX = "fitted_"


class WrappedFunction(Potential):
    """A potential whose energy is a user's NumPy function."""

    _wraps_function = True
    # The argument names, after the first, that are filled from the structure.
    _supplied_names: tuple[str, ...] = ()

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
        self._trainable = list(dict.fromkeys([trainable] if isinstance(trainable, str) else trainable))
        self._initial = {name: self._checked(name, value) for name, value in (params or {}).items()}
        for name in self._trainable:
            if name not in self._initial:
                self._initial[name] = self._checked(name, self._default(name))
            self.register_parameter(
                _PREFIX + name, nn.Parameter(torch.tensor(self._initial[name], dtype=torch.float64))
            )
        self._supplied = self._bind()
        self._verified: set[Hashable] = set()
        self._constructor_call = (), {"params": self._initial, "trainable": self._trainable, **settings}
        self.double()

    @property
    def params(self) -> dict[str, Any]:
        """The present value of each parameter that was given or trained, as a number or NumPy array."""
        values = {name: tensor.detach().double().cpu().numpy() for name, tensor in self._fitted().items()}
        return copy.deepcopy(self._initial | {name: v if v.ndim else v.item() for name, v in values.items()})

    @property
    def _label(self) -> str:
        return self._function.name

    def extra_repr(self) -> str:
        values = (
            f"{name}={np.array2string(np.asarray(value), precision=6)}" for name, value in self.params.items()
        )
        return f"{self._label}({', '.join(values)})"

    def _fitted(self) -> dict[str, Tensor]:
        return {name: getattr(self, _PREFIX + name) for name in self._trainable}

    def _traced_params(self, dtype: torch.dtype) -> dict[str, Any]:
        """Frozen values stay numbers, so that code which branches or loops on them still compiles."""
        return self._initial | {name: tensor.to(dtype) for name, tensor in self._fitted().items()}

    def _initial_size(self, parameter_name: str) -> float:
        return float(np.abs(self._initial[parameter_name.removeprefix(_PREFIX)]).mean()) or 1.0

    def _later_arguments(self) -> dict[str, Parameter]:
        return dict(list(self._function.signature.parameters.items())[1:])

    def _checked(self, name: str, value: Any) -> Any:
        arguments = self._later_arguments()
        takes_any = any(argument.kind is Parameter.VAR_KEYWORD for argument in arguments.values())
        if not (name in arguments or takes_any or self._function.is_attribute(name)):
            raise WrapError(f"{self._label} has no parameter {name!r}; it takes {self._function.signature}")
        try:
            array = np.array(value)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "biuf" or np.isnan(array).any():
            raise WrapError(
                f"parameter {name!r} of {self._label} must be a number or an array of numbers, not {value!r}"
            )
        return array if array.ndim else array.item()

    def _default(self, name: str) -> Any:
        if self._function.is_attribute(name):
            return getattr(self._function.owner, name)
        argument = self._later_arguments().get(name)
        if argument is None or argument.default is Parameter.empty:
            raise WrapError(
                f"trainable {name!r} has no starting value: add it to params. "
                f"{self._label} takes {self._function.signature}"
            )
        return argument.default

    def _bind(self) -> list[str]:
        """The arguments to fill from the structure. Any other must have a value already."""
        if not self._function.signature.parameters:
            raise WrapError(f"{self._label} takes no arguments, so its energy cannot depend on the atoms")
        supplied = []
        for name, argument in self._later_arguments().items():
            if name in self._initial or argument.kind in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL):
                continue
            if name in self._supplied_names:
                supplied.append(name)
            elif argument.default is Parameter.empty:
                raise WrapError(
                    f"argument {name!r} of {self._label} has no value: pass params={{{name!r}: ...}}. "
                    f"Only {', '.join(self._supplied_names)} are filled from the structure."
                )
        return supplied
