"""A function of the pair distance, summed over a neighbor list."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import combinations_with_replacement, compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlpot.compiler.values import has_values, is_recording, is_symbolic, values_of
from mlpot.core.batch import Batch
from mlpot.core.local import AtomEnvironment, PairPotential
from mlpot.errors import TraceError, WrapError
from mlpot.tracer.branches import Paths
from mlpot.wrapping.binding import in_unit
from mlpot.wrapping.local import LocalFunction
from mlpot.wrapping.opaque import OpaquePairs
from mlpot.wrapping.pair_table import NotSmoothError, PairTable
from mlpot.wrapping.parameters import Bounds
from mlpot.wrapping.results import Outcome
from mlpot.wrapping.user_function import FunctionSource, Rows
from mlpot.wrapping.verification import Probe

# What is known of each pair's two atoms, by the names in `FACTS`.
Facts = Mapping[str, Any]
FACTS = ("numbers_i", "numbers_j", "charges_i", "charges_j")
_SAMPLES = 48
_SQUARED_NAMES = ("r2", "rsq", "r_sq", "r_squared")


def wrap_pair(
    function: Callable[..., Any] | str,
    cutoff: float,
    *,
    params: Mapping[str, Any] | None = None,
    trainable: Sequence[str] = (),
    bounds: Bounds | None = None,
    shift: bool = False,
    units: Sequence[str | float] = ("eV", "Angstrom"),
    returns: str | None = None,
) -> "WrappedPair":
    """A potential from a pair energy. It has stress and per-atom energies, and costs O(N).

    Args:
        function: `function(r, ...)` maps one distance, or an array of them, to the energy of each pair. It
            may also take `numbers_i`, `numbers_j`, `charges_i` and `charges_j`. Or "file.py:name".
        cutoff: In Å, whatever the function's units. Pairs at this distance or beyond are left out.
        params: Values for its other arguments, for attributes of a method's object, or for the
            constructor of a method's class.
        trainable: The parameters that training may change, or parts of them such as "table[Si, O].depth".
            Their values are in the result's `params`.
        bounds: `(lower, upper)` by the same names: numbers, arrays, or None for no bound.
        shift: Subtract the energy at the cutoff from each pair, so that the energy is continuous.
        units: Its unit of energy and of length, as in ("kJ/mol", "nm").
        returns: "energy,gradient" where it also returns dE/dr, or "energy,forces" for -dE/dr. "energy"
            takes the first item of any tuple.
    """
    settings = {
        "params": params,
        "trainable": trainable,
        "bounds": bounds,
        "units": units,
        "returns": returns,
    }
    return WrappedPair(function, cutoff=cutoff, shift=shift, **settings)


class PairSum(LocalFunction, PairPotential):
    """All that does not depend on how the function gives one pair's energy."""

    reads_numbers = False
    # For opaque code, and the trainable values that it was made with.
    _table: PairTable
    _table_params: list[bytes] | None = None

    def __init__(self, source: FunctionSource, /, *, shift: bool, **settings: Any) -> None:
        super().__init__(source, shift=shift, **settings)
        self._shift = shift
        # Whether it takes only one pair at a time.
        self._scalar = False
        self._paths: dict[Any, Paths] = {}

    def _run_once(self, facts: Facts, variables: Mapping[str, Any]) -> Outcome:
        """Real energies, of an array of pairs or of one. `variables` has the distances and the parameters."""
        raise NotImplementedError

    def _trace(self, facts: Facts, variables: Mapping[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def _trace_rows(
        self, kind: Any, columns: list[Tensor], arguments: Callable[..., Any], pick: Any
    ) -> Tensor:
        """For `_trace`, one pair at a time. `kind` names the pairs that take the same paths."""
        paths = self._paths.setdefault(kind, set())
        known = len(paths)
        energies = self._traced(Rows(columns, arguments, paths), columns[0], pick)
        self.verifier.version += len(paths) > known
        return energies

    def _run(self, facts: Facts, variables: Mapping[str, Any]) -> Outcome:
        """Each pair's energy from the function itself, before any shift."""
        distances = variables["distances"]
        if not len(distances):
            return Outcome(distances, distances if self._returns.sign else None)
        if not self._scalar:
            return self._run_once(facts, variables)
        outcomes = [
            self._run_once(
                {name: x[k].item() for name, x in facts.items()}, {**variables, "distances": distance}
            )
            for k, distance in enumerate(distances)
        ]
        energies, gradients, _ = map(np.array, zip(*outcomes, strict=True))
        return Outcome(energies, gradients if self._returns.sign else None)

    def _opaque(self, facts: Facts, variables: Mapping[str, Tensor]) -> Tensor:
        if not self.verifier.has_own_forces:
            self.verifier.warn(
                "gets its forces from finite differences: six calls for each pair. mlpot.check says why"
            )
        return self._by_calls(facts, variables)

    def _by_calls(self, facts: Facts, variables: Mapping[str, Tensor]) -> Tensor:
        run = partial(self._run, {name: values_of(column) for name, column in facts.items()})
        return OpaquePairs(run, self.trainable)(*variables.values())

    def _tabulated(self, facts: Facts, variables: Mapping[str, Tensor], is_sample: bool = False) -> Tensor:
        """Where the table has nothing, a kernel or a graph gives NaN, and an eager call takes the function.

        The pairs of a sample may be made up, and the function need not be defined for them.
        """
        distances, numbers = variables["distances"], [facts.get(name) for name in FACTS[:2]]
        energies = self._table(distances, *numbers)
        if is_recording() or not has_values(energies) or not (lacking := np.isnan(values_of(energies))).any():
            return energies
        inside, outside = (
            torch.tensor(np.flatnonzero(x), device=energies.device) for x in (~lacking, lacking)
        )
        try:
            called = self._by_calls(
                {name: column[outside] for name, column in facts.items()},
                {**variables, "distances": distances[outside]},
            )
        except WrapError:
            if not is_sample:
                raise
            return energies
        if not is_sample:
            self.verifier.warn(
                f"is called for each pair that its table lacks, as at {values_of(distances)[lacking][0]:.3g} "
                f"Å. The table starts at {self._table.shortest:.3g} Å, and has gaps where it is not smooth"
            )
        # Anew, since the NaN would reach the gradient.
        found = self._table(distances[inside], *(None if x is None else x[inside] for x in numbers))
        parts = torch.cat([found, called.to(found.dtype)])
        return torch.zeros_like(energies).index_add(0, torch.cat([inside, outside]), parts)

    def _examine(self, batch: Batch) -> None:
        super()._examine(batch)
        verifier = self.verifier
        if (verifier.opaque_reason or verifier.table_reason) and verifier.may_tabulate:
            # A table has no derivatives by the parameters, and no room for charges.
            are_fixed = all(type(x) is nn.Parameter and not x.requires_grad for x in self.fitted().values())
            verifier.use_table(are_fixed and not self.reads_charges)
        if verifier.table_reason is not None:
            try:
                self._tabulate(batch)
            except NotSmoothError as error:
                verifier.stop_tracing(TraceError(str(error)))

    def _tabulate(self, batch: Batch) -> None:
        if "table" not in self.verifier.verified or self._fitted_bytes() != self._table_params:
            self._table, self._table_params = PairTable(self.cutoff), self._fitted_bytes()
            self.verifier.verified.add("table")
        for structure in batch.structures:
            for pair in combinations_with_replacement(structure.elements if self.reads_numbers else [0], 2):
                if pair not in self._table:
                    self._table.add(pair, partial(self._energies_at, pair), self.function.function)
                    self.verifier.version += 1

    def is_table_stale(self) -> bool:
        # Changed trainable values are for `_tabulate` to find.
        is_current = "table" in self.verifier.verified and self._fitted_bytes() == self._table_params
        return is_current and not self._table.holds()

    def _fitted_bytes(self) -> list[bytes]:
        return [value.tobytes() for value in self._fitted_values().values()]

    def _energies_at(self, pair: tuple[int, int], distances: np.ndarray) -> np.ndarray:
        facts = {name: np.full(len(distances), number) for name, number in zip(FACTS, pair, strict=False)}
        variables = {"distances": distances} | self._fitted_values()
        return self._run(facts if self.reads_numbers else {}, variables).energies

    def _real(self, facts: Facts, variables: Mapping[str, Tensor]) -> Tensor:
        given = ({name: values_of(x) for name, x in each.items()} for each in (facts, variables))
        return variables["distances"].new_tensor(self._run(*given).energies)

    def _shifted(self, energy: Callable[..., Tensor], distances: Tensor, *columns: Tensor) -> Tensor:
        """`columns` are in the order of `FACTS`."""
        reads = (self.reads_numbers,) * 2 + (self.reads_charges,) * 2
        facts = dict(compress(zip(FACTS, columns, strict=False), reads))
        fitted = {name: tensor.to(distances.dtype) for name, tensor in self.fitted().items()}
        energies = energy(facts, {"distances": distances} | fitted)
        if not self._shift:
            return energies
        # Just inside, for a function that has the same cutoff itself.
        edge = self.cutoff * (1 - 8 * torch.finfo(distances.dtype).eps)
        return energies - energy(
            facts, {"distances": torch.full_like(distances if facts else distances[:1], edge)} | fitted
        )

    def pair_energy(self, r: Tensor, numbers_i: Tensor, numbers_j: Tensor, *charges: Tensor) -> Tensor:
        if is_symbolic(r):
            self.verifier.require_compilable()
        energy: Callable[..., Tensor] = self._trace if self.verifier.opaque_reason is None else self._opaque
        if self.verifier.table_reason is not None:
            energy = partial(self._tabulated, is_sample=True)
        return self._shifted(energy, r, numbers_i, numbers_j, *charges)

    def energy_without_kernel(self, atom: AtomEnvironment) -> float:
        return self._energy_of_atom(partial(self._shifted, self._real), atom, torch.float64)

    def traced_energies(self, batch: Batch) -> Tensor:
        energy = self._trace if self.verifier.table_reason is None else self._tabulated
        return self._sum_over_pairs(partial(self._shifted, energy), batch, self.dtype)

    def opaque_energies(self, batch: Batch) -> Tensor:
        return self._sum_over_pairs(partial(self._shifted, self._opaque), batch, torch.float64)

    def _real_energies(self, batch: Batch) -> Tensor:
        return self._sum_over_pairs(partial(self._shifted, self._real), batch, torch.float64)

    def _check_pair(self, pair: tuple[int, int], charges: np.ndarray | None, numbers: np.ndarray) -> None:
        def facts(count: int, order: int = 1) -> dict[str, np.ndarray]:
            random = np.random.default_rng(0)
            columns: list[tuple[str, np.ndarray]] = []
            if self.reads_numbers:
                columns += zip(FACTS[:2], [np.full(count, number) for number in pair][::order], strict=True)
            if charges is not None and self.reads_charges:
                drawn = [random.choice(charges[(numbers == each) | (each == 0)], count) for each in pair]
                columns += zip(FACTS[2:], drawn[::order], strict=True)
            return dict(columns)

        def real(distances: np.ndarray, rows: slice = slice(None), order: int = 1) -> np.ndarray:
            columns = {name: column[rows] for name, column in facts(len(distances), order).items()}
            return self._run(columns, {"distances": distances[rows]} | self._fitted_values()).energies

        distances = self._usable_distances(real)
        columns, start = facts(len(distances)), {"distances": distances} | self._fitted_values()

        def trace(variables: Mapping[str, Tensor]) -> Tensor:
            return self._trace({name: torch.tensor(column) for name, column in columns.items()}, variables)

        self.verifier.verify(Probe(self.name, start, partial(self._run, columns), trace, each=True))
        self._require_pair_energy(partial(real, distances), bool(columns))
        if self._shift and not np.isfinite(real(np.full(2, self.cutoff * (1 - 1e-15)))).all():
            raise WrapError(f"{self.name} is NaN or infinite at the cutoff, so it cannot be shifted")
        self.verifier.verified.add(pair)

    def _usable_distances(self, real: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Samples up to the cutoff at which it is defined. This also settles whether it takes arrays."""
        # Jittered, since round distances are where functions switch from one form to another.
        fractions = (np.arange(_SAMPLES) + np.random.default_rng(0).uniform(0.1, 0.9, _SAMPLES)) / _SAMPLES
        distances, errors = self.cutoff * (0.05 + 0.95 * fractions), []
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
                    raise WrapError(f"{self.name} itself returns NaN or infinity")
                return distances[start:][finite]
        raise errors[0]


class WrappedPair(PairSum):
    def __init__(self, source: FunctionSource, /, **settings: Any) -> None:
        super().__init__(source, **settings)
        self._first, self._taken = self._arguments_to_fill(FACTS, "the distance")
        self.reads_numbers = not set(FACTS[:2]).isdisjoint(self._taken)
        self.reads_charges = not set(FACTS[2:]).isdisjoint(self._taken)
        if not self._taken:
            self._check_pair((0, 0), None, np.zeros(0, int))

    def _arguments(self, facts: Facts, variables: Mapping[str, Any]) -> dict[str, Any]:
        distances = in_unit(variables["distances"], self._units.length)
        first = distances * distances if self._first in _SQUARED_NAMES else distances
        taken = {name: facts[name] for name in self._taken}
        return self._params_at(variables) | taken | {self._first: first}

    def _run_once(self, facts: Facts, variables: Mapping[str, Any]) -> Outcome:
        shape = np.shape(variables["distances"])
        outcome = self._returns.outcome(
            self.function.run(self._arguments(facts, variables)), shape, *self._units
        )
        if outcome.energies.shape != shape:
            raise WrapError(
                f"{self.name} must return one energy for each distance that it is given, "
                f"but returned an array of shape {outcome.energies.shape} for one of shape {shape}"
            )
        return outcome

    def _trace(self, facts: Facts, variables: Mapping[str, Tensor]) -> Tensor:
        distances = variables["distances"]
        if not self._scalar:
            return self._traced(self._arguments(facts, variables), distances, self._returns.energy)

        def arguments(distance: Tensor, *row: Tensor) -> dict[str, Any]:
            return self._arguments(dict(zip(facts, row, strict=True)), {**variables, "distances": distance})

        return self._trace_rows(None, [distances, *facts.values()], arguments, self._returns.energy)
