"""What all wrapped functions share: their parameters, and their two ways to run."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlpot.compiler.values import is_recording, is_symbolic
from mlpot.core.batch import Batch
from mlpot.core.geometry import Structure
from mlpot.core.local import LocalPotential
from mlpot.core.potential import Potential
from mlpot.core.results import Results
from mlpot.core.units import Units
from mlpot.errors import TraceError, WrapError
from mlpot.tracer.watch import Watch
from mlpot.wrapping.results import Returns
from mlpot.wrapping.user_function import FunctionSource, Rows, UserFunction
from mlpot.wrapping.verifier import CodeVerifier

_PREFIX = "fitted_"
# Comparing this much takes about a millisecond.
_BYTES_TO_MENTION = 8_000_000


class WrappedFunction(Potential):
    """A potential whose energy is a user's function, traced or opaque as its verifier decides."""

    verifier: CodeVerifier
    # Whether the user has asked for that by a cutoff, so that it has no other route.
    is_only_lifted = False

    @property
    def may_be_lifted(self) -> bool:
        return False

    def lifted(self, structure: Structure) -> LocalPotential | None:
        """As `Verifier.lifted`."""
        return None

    def lifted_still_holds(self, structure: Structure) -> bool:
        raise NotImplementedError

    def __init__(
        self,
        source: FunctionSource,
        params: Mapping[str, Any] | None,
        trainable: Sequence[str],
        **settings: Any,
    ) -> None:
        super().__init__(cutoff=settings.get("cutoff"))
        self.function = UserFunction(source)
        self.name, self.code_reference = self.function.name, self.function.reference
        self._units = Units.named(settings["units"])
        self._returns = Returns(settings.get("returns"), self.name)
        self.verifier = CodeVerifier(self, self.function, bool(self._returns.sign))
        self.trainable = list(dict.fromkeys([trainable] if isinstance(trainable, str) else trainable))
        self._initial = {name: self._checked(name, value) for name, value in (params or {}).items()}
        for name in self.trainable:
            if name not in self._initial:
                self._initial[name] = self._checked(name, self._default(name))
            self.register_parameter(
                _PREFIX + name, nn.Parameter(torch.tensor(self._initial[name], dtype=torch.float64))
            )
        self.constructor_call = (), {"params": self._initial, "trainable": self.trainable, **settings}
        self.double()

    @property
    def params(self) -> dict[str, Any]:
        """The present value of each parameter that was given or trained, in the function's own units."""
        return copy.deepcopy(self._params_at(self._fitted_values()))

    def extra_repr(self) -> str:
        values = (
            f"{name}={np.array2string(np.asarray(value), precision=6) if _is_numeric(value) else repr(value)}"
            for name, value in self.params.items()
        )
        return f"{self.name}({', '.join(values)})"

    def forward(self, batch: Batch) -> Tensor:
        if is_symbolic(batch.pair_vectors[0] if batch.pair_vectors else batch.positions):
            self.verifier.require_compilable()
            return self.traced_energies(batch)
        self._check_if_eager(batch)
        if self.verifier.opaque_reason is None:
            self.verifier.eager_watch = None
            try:
                return self.traced_energies(batch)
            except TraceError as error:
                self.verifier.stop_tracing(error, batch.largest_size)
        return self.opaque_energies(batch)

    def check_inputs(self, batch: Batch) -> None:
        self.verifier.refresh()
        if self.verifier.is_untried and self._is_being_fitted():
            self.verifier.try_tracing(batch)
        calls = self.function.calls
        self._examine(batch)
        if self.function.calls != calls:
            self.verifier.remember()

    def _is_being_fitted(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.fitted().values())

    def traced_energies(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def opaque_energies(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def has_own_results(self, batch: Batch) -> bool:
        """Whether one call for each structure gives all that `batch` wants."""
        return False

    def own_results(self, batch: Batch) -> Results[Tensor]:
        """From those calls, with no gradients."""
        raise NotImplementedError

    def real_energy(self, structure: Structure) -> float:
        """In eV, from the function itself."""
        raise NotImplementedError

    def agrees(self, batch: Batch, results: Results[Tensor]) -> bool:
        """Whether these are the real function's energies and forces, as far as a few calls can tell."""
        raise NotImplementedError

    def graph_key(self, batch: Batch) -> Hashable | None:
        """As `Verifier.graph_key`."""
        return None

    def limit_stress(self, batch: Batch, results: Results[Tensor], is_opaque: bool) -> Results[Tensor]:
        """As `Verifier.limit_stress`."""
        return results

    def is_table_stale(self) -> bool:
        """While a table stands in for the function: whether that now gives other values."""
        return False

    def refuse_if_too_slow(self, error: TraceError, atoms: int) -> None:
        """For code that is too long to trace."""

    def _examine(self, batch: Batch) -> None:
        """Verify the function for whatever is new in `batch`."""
        super().check_inputs(batch)

    def _traced(
        self, arguments: Mapping[str, Any] | Rows, like: Tensor, pick: Callable[[Any], Any]
    ) -> Tensor:
        """In eV."""
        verifier, for_graph = self.verifier, is_symbolic(like) or is_recording()
        verifier.eager_watch = None if for_graph else verifier.eager_watch or Watch()
        energies = self.function.trace(arguments, like, pick, verifier.eager_watch or verifier.graph_watch)
        if for_graph and (size := verifier.graph_watch.places.bytes_compared) > _BYTES_TO_MENTION:
            verifier.warn(
                f"reads arrays that are compared at every call, in case they change: {size / 1e6:.0f} MB. "
                "To spare that time, make them read-only with array.setflags(write=False)"
            )
        return energies if self._units.energy == 1 else energies * self._units.energy

    def fitted(self) -> dict[str, Tensor]:
        """Frozen values are left out. They stay numbers, so that code that branches on them compiles."""
        return {name: getattr(self, _PREFIX + name) for name in self.trainable}

    def _fitted_values(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy(force=True).astype(float) for name, tensor in self.fitted().items()}

    def _params_at(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """As the function takes them, with the trainable ones from `variables`."""
        chosen = {name: variables[name] for name in self.trainable}
        return self._initial | {
            name: v.item() if isinstance(v, np.ndarray | np.generic) and not v.ndim else v
            for name, v in chosen.items()
        }

    def initial_size(self, parameter_name: str) -> float:
        return float(np.abs(self._initial[parameter_name.removeprefix(_PREFIX)]).mean()) or 1.0

    def _checked(self, name: str, value: Any) -> Any:
        arguments = self.function.signature.parameters
        takes_any = any(argument.kind is Parameter.VAR_KEYWORD for argument in arguments.values())
        if not (name in arguments or takes_any or self.function.is_attribute(name)):
            raise WrapError(f"{self.name} has no parameter {name!r}; it takes {self.function.signature}")
        if _is_numeric(value) and not np.isnan(value).any():
            if name not in self.trainable and _is_collection(value):
                return value
            return np.array(value) if np.ndim(value) else np.array(value).item()
        if _is_numeric(value) or name in self.trainable or _is_number_as_text(value):
            raise WrapError(
                f"parameter {name!r} of {self.name} must be a number or an array of numbers, not {value!r}"
            )
        return value

    def _default(self, name: str) -> Any:
        if self.function.is_attribute(name):
            return getattr(self.function.owner, name)
        argument = self.function.signature.parameters.get(name)
        if argument is None or argument.default is Parameter.empty:
            raise WrapError(
                f"trainable {name!r} has no starting value: add it to params. "
                f"{self.name} takes {self.function.signature}"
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
