"""A function of the pair distance, summed over a neighbor list."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.batch import Batch, search_batch
from mlpot.compiler.values import values_of
from mlpot.derivatives import Derivatives
from mlpot.errors import InputError, WrapError
from mlpot.func.comparison import close
from mlpot.geometry import Structure
from mlpot.legacy.opaque import OpaquePairs
from mlpot.legacy.results import Outcome
from mlpot.legacy.routes import RoutedFunction
from mlpot.legacy.user_function import FunctionSource
from mlpot.legacy.verification import Probe

_SAMPLES = 48
_SPECIES = ("numbers_i", "numbers_j")
_SQUARED_NAMES = ("r2", "rsq", "r_sq", "r_squared")


def wrap_pair(
    function: Callable[..., Any] | str,
    cutoff: float,
    *,
    params: Mapping[str, Any] | None = None,
    trainable: Sequence[str] = (),
    shift: bool = False,
    units: Sequence[str | float] = ("eV", "Angstrom"),
    returns: str | None = None,
) -> "WrappedPair":
    """A potential from a pair energy. It has stress and per-atom energies, and costs O(N).

    Args:
        function: `function(r, ...)` maps one distance, or an array of them, to the energy of each pair. It
            may also take `numbers_i` and `numbers_j`, the pairs' atomic numbers. Or "file.py:name".
        cutoff: In Å, whatever the function's units. Pairs at this distance or beyond are left out.
        params: Values for its other arguments, or for attributes of a method's object.
        trainable: The parameters that training may change. Their values are in the result's `params`.
        shift: Subtract the energy at the cutoff from each pair, so that the energy is continuous.
        units: Its unit of energy and of length, as in ("kJ/mol", "nm").
        returns: "energy,gradient" where it also returns dE/dr, or "energy,forces" for -dE/dr. "energy"
            takes the first item of any tuple.
    """
    return WrappedPair(
        function, cutoff=cutoff, params=params, trainable=trainable, shift=shift, units=units, returns=returns
    )


class WrappedPair(RoutedFunction):
    def __init__(
        self,
        source: FunctionSource,
        /,
        *,
        cutoff: float,
        params: Mapping[str, Any] | None,
        trainable: Sequence[str],
        shift: bool,
        units: Sequence[str | float],
        returns: str | None,
    ) -> None:
        if cutoff is None:
            raise InputError("a pair function needs a cutoff, in Å")
        super().__init__(source, params, trainable, cutoff=cutoff, shift=shift, units=units, returns=returns)
        self._radius, self._shift = float(cutoff), shift
        self._distance_name, self._species = self._bind()
        # Whether it takes only one distance at a time.
        self._scalar = False
        if not self._species:
            self._verify_pair(0, 0)

    def _bind(self) -> tuple[str, tuple[str, ...]]:
        """The arguments to fill. Any other must have a value already."""
        if self._function.calculator is not None or not self._function.signature.parameters:
            raise WrapError(f"{self._label} is not a function of the distance: give it to mlpot.wrap")
        first, *others = self._function.signature.parameters.values()
        variadic = (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
        free = [each for each in others if each.name not in self._initial and each.kind not in variadic]
        for argument in free:
            if argument.name not in _SPECIES and argument.default is Parameter.empty:
                raise WrapError(
                    f"argument {argument.name!r} of {self._label} has no value: pass "
                    f"params={{{argument.name!r}: ...}}. "
                    "Only numbers_i and numbers_j are filled from the structure."
                )
        return first.name, tuple(argument.name for argument in free if argument.name in _SPECIES)

    def _arguments(self, numbers: Sequence[Any], variables: Mapping[str, Any]) -> dict[str, Any]:
        distances = variables["distances"]
        distances = distances if self._units.length == 1 else distances / self._units.length
        species = {name: numbers[_SPECIES.index(name)] for name in self._species}
        first = distances * distances if self._distance_name in _SQUARED_NAMES else distances
        return self._initial | self._numbers(variables) | species | {self._distance_name: first}

    def _run(self, numbers: Sequence[np.ndarray], variables: Mapping[str, Any]) -> Outcome:
        """Each pair's energy from the function itself, before any shift."""
        distances = variables["distances"]
        if not len(distances):
            return Outcome(distances, distances if self._returns.sign else None)
        if not self._scalar:
            return self._run_once(numbers, variables)
        outcomes = [
            self._run_once([column[k].item() for column in numbers], {**variables, "distances": distance})
            for k, distance in enumerate(distances)
        ]
        energies, gradients, _ = map(np.array, zip(*outcomes, strict=True))
        return Outcome(energies, gradients if self._returns.sign else None)

    def _run_once(self, numbers: Sequence[Any], variables: Mapping[str, Any]) -> Outcome:
        shape = np.shape(variables["distances"])
        outcome = self._returns.outcome(
            self._function.run(self._arguments(numbers, variables)), shape, *self._units
        )
        if outcome.energies.shape != shape:
            raise WrapError(
                f"{self._label} must return one energy for each distance that it is given, "
                f"but returned an array of shape {outcome.energies.shape} for one of shape {shape}"
            )
        return outcome

    def _trace(self, numbers: Sequence[Tensor], variables: Mapping[str, Tensor]) -> Tensor:
        distances = variables["distances"]
        one_at_a_time = (self._distance_name, *self._species) if self._scalar else ()
        arguments = self._arguments(numbers, variables)
        energies, watch = self._function.trace(arguments, distances, self._returns.energy, one_at_a_time)
        self._keep_watch(watch, distances)
        return energies if self._units.energy == 1 else energies * self._units.energy

    def _opaque(self, numbers: Sequence[Tensor], variables: Mapping[str, Tensor]) -> Tensor:
        if not self._has_own_forces:
            self._warn(
                "gets its forces from finite differences: six calls or more for each structure. "
                "mlpot.check says why"
            )
        run = partial(self._run, [values_of(column) for column in numbers])
        return OpaquePairs(run, self._trainable)(*variables.values())

    def _pair_energies(
        self, energy: Callable[..., Tensor], numbers: list[Tensor], distances: Tensor
    ) -> Tensor:
        fitted = {name: tensor.to(distances.dtype) for name, tensor in self._fitted().items()}
        energies = energy(numbers, {"distances": distances} | fitted)
        if not self._shift:
            return energies
        at_cutoff = torch.full_like(distances if self._species else distances[:1], self._radius)
        return energies - energy(numbers, {"distances": at_cutoff} | fitted)

    def _numbers_of(self, batch: Batch, indices: Tensor) -> list[Tensor]:
        return [batch.numbers[:, None].expand(indices.shape), batch.numbers[indices]] if self._species else []

    def _traced_energies(self, batch: Batch) -> Tensor:
        neighbors = batch.neighborhood(self._radius, self.dtype)
        numbers = [column.flatten() for column in self._numbers_of(batch, neighbors.indices)]
        energies = self._pair_energies(self._trace, numbers, neighbors.distances.flatten())
        return torch.where(neighbors.mask, energies.reshape(neighbors.mask.shape), 0).sum(1).double() / 2

    def _over_true_pairs(self, energy: Callable[..., Tensor], batch: Batch) -> Tensor:
        neighbors = batch.neighborhood(self._radius)
        pairs = neighbors.mask.nonzero(as_tuple=True)
        numbers = [column[pairs] for column in self._numbers_of(batch, neighbors.indices)]
        energies = self._pair_energies(energy, numbers, neighbors.distances[pairs])
        return energies.new_zeros(len(batch.numbers)).index_add(0, pairs[0], energies) / 2

    def _opaque_energies(self, batch: Batch) -> Tensor:
        return self._over_true_pairs(self._opaque, batch)

    def _real_energies(self, batch: Batch) -> Tensor:
        def energy(numbers: list[Tensor], variables: dict[str, Tensor]) -> Tensor:
            outcome = self._run([*map(values_of, numbers)], {k: values_of(v) for k, v in variables.items()})
            return variables["distances"].new_tensor(outcome.energies)

        return self._over_true_pairs(energy, batch)

    def _real_energy(self, structure: Structure) -> float:
        return (
            self._real_energies(search_batch(structure, [self._radius]).to(self._precision.device))
            .sum()
            .item()
        )

    def _agrees(self, batch: Batch, derivatives: Derivatives) -> bool:
        # Slopes were compared over the whole range of distances, so only the function can have changed.
        difference = self._real_energies(batch) - derivatives.energies.detach()
        return difference.abs().sum().item() <= self._tolerance(derivatives)

    def _admit(self, batch: Batch) -> None:
        pairs = [(0, 0)]
        for structure in batch._structures if self._species else ():
            present = np.flatnonzero(np.bincount(structure.numbers)).tolist()
            pairs += combinations_with_replacement(present, 2)
        for pair in pairs[bool(self._species) :]:
            if pair not in self._verified:
                self._verify_pair(*pair)

    def _verify_pair(self, first: int, second: int) -> None:
        def real(distances: np.ndarray, numbers: tuple[int, int] = (first, second)) -> np.ndarray:
            columns = [np.full(len(distances), number) for number in numbers]
            return self._run(columns, {"distances": distances} | self._fitted_values()).energies

        distances = self._usable_distances(real)
        numbers = [np.full(len(distances), number) for number in (first, second)]
        run, trace = partial(self._run, numbers), partial(self._trace, [*map(torch.from_numpy, numbers)])
        self._verify(
            Probe(self._label, {"distances": distances} | self._fitted_values(), run, trace, each=True)
        )
        expected = real(distances)
        if not close(real(distances[::-3]), expected[::-3], 1e-10):
            raise WrapError(
                f"{self._label} is not a pair energy: its result for one distance depends on the others"
            )
        if not close(real(distances, (second, first)), expected, 1e-10):
            raise WrapError(
                f"{self._label} changes when atomic numbers {first} and {second} swap places, "
                "but a pair has no order"
            )
        if self._shift and not np.isfinite(real(np.full(2, self._radius))).all():
            raise WrapError(f"{self._label} is NaN or infinite at the cutoff, so it cannot be shifted")
        self._verified.add((first, second))

    def _usable_distances(self, real: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Samples up to the cutoff at which it is defined. This also settles whether it takes arrays."""
        # Jittered, since round distances are where functions switch from one form to another.
        fractions = (np.arange(_SAMPLES) + np.random.default_rng(0).uniform(0.1, 0.9, _SAMPLES)) / _SAMPLES
        distances, errors = self._radius * (0.05 + 0.95 * fractions), []
        for scalar in (True,) if self._scalar else (False, True):
            self._scalar = scalar
            # Tables and guards often refuse the shortest distances.
            for start in (0, *range(_SAMPLES // 6, _SAMPLES * 3 // 4, _SAMPLES // 12)):
                try:
                    finite = np.isfinite(real(distances[start:]))
                except WrapError as error:
                    errors.append(error)
                    continue
                if not finite.any():
                    raise WrapError(f"{self._label} itself returns NaN or infinity")
                return distances[start:][finite]
        raise errors[0]
