"""What all wrapped functions share: their parameters, and their two ways to run."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlpot.compiler.values import is_recording, is_symbolic
from mlpot.core.batch import Batch
from mlpot.core.encoding import OBJECTS_VERSION
from mlpot.core.geometry import Structure
from mlpot.core.local import LocalPotential
from mlpot.core.potential import Potential
from mlpot.core.results import Results
from mlpot.core.store import Recipe
from mlpot.core.units import Units
from mlpot.errors import TraceError, WrapError
from mlpot.tracer.watch import Watch
from mlpot.wrapping.parameters import MISSING, Bounds, Limits, Parameters, require_bounds
from mlpot.wrapping.places import root_of
from mlpot.wrapping.results import Returns
from mlpot.wrapping.user_function import FunctionSource, Patched, Rows, UserFunction
from mlpot.wrapping.verifier import CodeVerifier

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
        bounds: Bounds | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(cutoff=settings.get("cutoff"))
        trainable = list(dict.fromkeys([trainable] if isinstance(trainable, str) else trainable))
        self.function = UserFunction(source, params, trainable)
        self.name = self.function.name
        self._units = Units.named(settings["units"])
        self._returns = Returns(settings.get("returns"), self.name)
        self.verifier = CodeVerifier(self, bool(self._returns.sign))
        for name in map(root_of, params or ()):
            if not self.function.takes(name):
                raise WrapError(f"{self.name} has no parameter {name!r}; {self.function.choices(name)}")
        params = self.function.implied | dict(params or {})
        for name in set(map(root_of, trainable)) - set(map(root_of, params)):
            if self.function.default(name) is MISSING:
                raise WrapError(
                    f"trainable {name!r} of {self.name} has no starting value, in params or of its own; "
                    + self.function.choices(name)
                )
        self._numbers = Parameters(params, trainable, self.function.default, self.name)
        self._initial, self.trainable = self._numbers.values, list(self._numbers.places)
        for name, start in self._numbers.starts().items():
            self.register_parameter(_attribute_for(name), nn.Parameter(torch.from_numpy(start)))
        for name, pair in require_bounds(bounds).items():
            if not self.restrict(name, pair):
                raise WrapError(f"{name!r} of {self.name} has bounds, but is not among `trainable`")
        self.constructor_call = (), {"params": self._initial, "trainable": trainable, **settings}
        self.double()

    @property
    def params(self) -> dict[str, Any]:
        """The present value of each parameter that was given or trained, in the function's own units."""
        values = self._params_at(self._fitted_values())
        return {name: x.real() if isinstance(x, Patched) else copy.deepcopy(x) for name, x in values.items()}

    @property
    def bounds(self) -> dict[str, Limits]:
        """The lowest and highest value of each trainable parameter, infinite where it has no bound."""
        return copy.deepcopy(self._numbers.limits)

    def restrict(self, name: str, bounds: Sequence[Any]) -> bool:
        """Give `(lower, upper)` to all that is trainable under `name`, and say whether there is any."""
        return self._numbers.restrict(name, bounds)

    def recipe(self) -> Recipe:
        """What `save` writes."""
        recipe, bounds = self.function.recipe(), self._numbers.bounds
        keywords = self.constructor_call[1] | recipe.keywords | ({"bounds": bounds} if bounds else {})
        is_flat = not bounds and all(name in self._initial for name in self.trainable)
        return recipe._replace(keywords=keywords, version=recipe.version if is_flat else OBJECTS_VERSION)

    def extra_repr(self) -> str:
        varied = set(map(root_of, self.trainable))
        values = {name: x for name, x in self._initial.items() if name not in varied} | self._fitted_values()
        return f"{self.name}({', '.join(f'{name}={_text(value)}' for name, value in values.items())})"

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
        return {name: getattr(self, _attribute_for(name)) for name in self.trainable}

    def _fitted_values(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy(force=True).astype(float) for name, tensor in self.fitted().items()}

    def _params_at(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """As the function takes them, with the trainable ones from `variables`."""
        arguments, parts = dict(self._initial), defaultdict(list)
        for name, place in self._numbers.places.items():
            value = variables[name]
            value = value.item() if isinstance(value, np.ndarray | np.generic) and not value.ndim else value
            if name in arguments:
                arguments[name] = value
            else:
                parts[place.path[0]].append((place, value))
        return arguments | {root: Patched(arguments[root], values) for root, values in parts.items()}

    def initial_size(self, parameter_name: str) -> float:
        (place,) = (x for name, x in self._numbers.places.items() if _attribute_for(name) == parameter_name)
        return float(np.abs(place.get(self._initial)).mean()) or 1.0


def _attribute_for(name: str) -> str:
    """Torch takes a dot for the way into a submodule."""
    return "fitted_" + name.replace(".", "/")


def _text(value: Any) -> str:
    is_numeric = isinstance(value, int | float | np.ndarray)
    return np.array2string(np.asarray(value), precision=6, threshold=100) if is_numeric else repr(value)
