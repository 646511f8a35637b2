"""One atom's energy, as a function of the vectors to its neighbors."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import has_values, is_symbolic, values_of
from mlpot.core.batch import Batch
from mlpot.core.local import AtomEnvironment, SitePotential
from mlpot.errors import WrapError
from mlpot.func.comparison import random_direction
from mlpot.wrapping.binding import in_unit
from mlpot.wrapping.local import LocalFunction
from mlpot.wrapping.opaque import OpaqueSite
from mlpot.wrapping.parameters import Bounds
from mlpot.wrapping.results import Outcome
from mlpot.wrapping.user_function import FunctionSource, Rows
from mlpot.wrapping.verification import Probe

_FACTS = ("number", "neighbor_numbers")


def wrap_site(
    function: Callable[..., Any] | str,
    cutoff: float,
    *,
    params: Mapping[str, Any] | None = None,
    trainable: Sequence[str] = (),
    bounds: Bounds | None = None,
    units: Sequence[str | float] = ("eV", "Angstrom"),
) -> "WrappedSite":
    """A potential from one atom's energy. It has stress and per-atom energies, and costs O(N).

    Args:
        function: `function(vectors, ...)` gives the energy of an atom from the (neighbors, 3) vectors to
            those within the cutoff, which may be none, and come in no set order. It may also take `number`
            and `neighbor_numbers`, the atomic numbers. Or "file.py:name".
        cutoff: In Å, whatever the function's units.
        params: Values for its other arguments, for attributes of a method's object, or for the
            constructor of a method's class.
        trainable: The parameters that training may change, or parts of them such as "table[Si, O].depth".
            Their values are in the result's `params`.
        bounds: `(lower, upper)` by the same names: numbers, arrays, or None for no bound.
        units: Its unit of energy and of length, as in ("Hartree", "Bohr").
    """
    return WrappedSite(
        function, cutoff=cutoff, params=params, trainable=trainable, bounds=bounds, units=units
    )


class WrappedSite(LocalFunction, SitePotential):
    def __init__(self, source: FunctionSource, /, **settings: Any) -> None:
        super().__init__(source, **settings)
        self._first, self._taken = self._arguments_to_fill(_FACTS, "the vectors to the neighbors")
        self.reads_numbers = bool(self._taken)

    def _arguments(self, number: Any, neighbor_numbers: Any, variables: Mapping[str, Any]) -> dict[str, Any]:
        facts = dict(zip(_FACTS, (number, neighbor_numbers), strict=True))
        vectors = in_unit(variables["vectors"], self._units.length)
        taken = {name: facts[name] for name in self._taken}
        return self._params_at(variables) | taken | {self._first: vectors}

    def _run(self, number: int, neighbor_numbers: np.ndarray, variables: Mapping[str, Any]) -> Outcome:
        result = self.function.run(self._arguments(number, neighbor_numbers, variables))
        energy = self._returns.outcome(result, (), *self._units).energies
        if energy.size != 1:
            raise WrapError(
                f"{self.name} must return one atom's energy, but returned an array of shape {energy.shape}"
            )
        return Outcome(energy.reshape(()))

    def _trace(self, numbers: Tensor, neighbor_numbers: Tensor, variables: Mapping[str, Tensor]) -> Tensor:
        """Of atoms with one count of neighbors: `vectors` is (atoms, count, 3)."""
        # What is the same for all atoms is passed as it is, so that any code can take it, and tables fold.
        shared = [_if_shared(column) for column in (numbers, neighbor_numbers)]

        def arguments(vectors: Tensor, *row: Tensor) -> dict[str, Any]:
            number, others = (
                each if common is None else common for each, common in zip(row, shared, strict=True)
            )
            return self._arguments(number, others, {**variables, "vectors": vectors})

        rows = Rows([variables["vectors"], numbers, neighbor_numbers], arguments, None)
        return self._traced(rows, variables["vectors"], self._returns.energy).reshape(-1)

    def _with_fitted(self, energy: Callable[..., Tensor], vectors: Tensor, *numbers: Tensor) -> Tensor:
        """`_trace` or `_one_by_one`, from rows of the arguments of `site_energy`."""
        fitted = {name: tensor.to(vectors.dtype) for name, tensor in self.fitted().items()}
        return energy(*numbers, {"vectors": vectors} | fitted)

    def site_energy(self, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor) -> Tensor:
        if is_symbolic(vectors):
            self.verifier.require_compilable()
        energy = self._trace if self.verifier.opaque_reason is None else self._one_by_one
        return self._with_fitted(energy, vectors[None], number[None], neighbor_numbers[None])[0]

    def energy_without_kernel(self, atom: AtomEnvironment) -> float:
        return float(
            self._run(atom.number, atom.numbers, {"vectors": atom.vectors} | self._fitted_values()).energies
        )

    def _one_by_one(self, numbers: Tensor, neighbor_numbers: Tensor, variables: dict[str, Tensor]) -> Tensor:
        vectors, *fitted = variables.values()
        rows = zip(values_of(numbers).tolist(), values_of(neighbor_numbers), vectors, strict=True)
        return torch.stack(
            [
                OpaqueSite(partial(self._run, number, others), self.trainable)(row, *fitted)
                for number, others, row in rows
            ]
        )

    def traced_energies(self, batch: Batch) -> Tensor:
        return self._sum_over_sites(partial(self._with_fitted, self._trace), batch, self.dtype)

    def opaque_energies(self, batch: Batch) -> Tensor:
        self.verifier.warn(
            "gets its forces from finite differences: twelve calls for each neighbor. mlpot.check says why"
        )
        return self._real_energies(batch)

    def _real_energies(self, batch: Batch) -> Tensor:
        return self._sum_over_sites(partial(self._with_fitted, self._one_by_one), batch, torch.float64)

    def _check_new_site(self, atom: AtomEnvironment, again: bool) -> None:
        def probe(seed: int) -> Probe:
            # Shaken, since a perfect lattice sits on kinks; and drawn in, so as to stay within the cutoff.
            vectors = atom.vectors + (1e-7 if again else 0.005) * random_direction(atom.vectors.shape, seed)
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
            vectors *= np.minimum(1, (self.cutoff - 2e-3) / lengths)
            numbers = torch.tensor([atom.number]), torch.tensor(atom.numbers[None])

            def trace(variables: Mapping[str, Tensor]) -> Tensor:
                return self._trace(*numbers, {**variables, "vectors": variables["vectors"][None]})

            run = partial(self._run, atom.number, atom.numbers)
            return Probe(self.name, {"vectors": vectors} | self._fitted_values(), run, trace)

        self.verifier.verify(first := probe(0), partial(probe, 1))
        self._require_no_order(atom._replace(vectors=first.start["vectors"]))
        if again:
            self.verifier.require_compilable()


def _if_shared(column: Tensor) -> Any:
    """The one row that all are equal to, or None."""
    if not has_values(column) or not ((values := values_of(column)) == values[0]).all():
        return None
    return values[0] if values.ndim > 1 else int(values[0])
