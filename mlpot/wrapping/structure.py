"""A function of all the positions."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.core.derivatives import VOIGT_COLUMNS, VOIGT_ROWS
from mlpot.core.geometry import Structure
from mlpot.core.local import LocalPotential
from mlpot.core.results import Results
from mlpot.errors import LiftError, TooManyOperationsError, TraceError, WrapError
from mlpot.func.comparison import gradients_agree, random_direction
from mlpot.wrapping.binding import BOXES, Binding
from mlpot.wrapping.forms import choose_sources
from mlpot.wrapping.liftable import LiftableFunction
from mlpot.wrapping.opaque import OpaqueStructure, Precision
from mlpot.wrapping.parameters import Bounds
from mlpot.wrapping.results import Outcome
from mlpot.wrapping.user_function import FunctionSource
from mlpot.wrapping.verification import Probe, verify_own_stress

# Finite differences of a function that is too long to trace are refused for more atoms than this.
_LARGEST_SLOW_STRUCTURE = 100


class WrappedStructure(LiftableFunction):
    """Always runs in float64: the function subtracts positions itself, and float32 would lose the digits."""

    # Until the function is seen to return them.
    has_atom_energies = False
    _has_own_stress = False

    def __init__(
        self,
        source: FunctionSource,
        /,
        *,
        params: Mapping[str, Any] | None,
        trainable: Sequence[str],
        units: Sequence[str | float],
        returns: str | None,
        bind: Mapping[str, str],
        bounds: Bounds | None = None,
    ) -> None:
        super().__init__(source, params, trainable, units=units, returns=returns, bind=bind, bounds=bounds)
        self._bindings: dict[tuple[str, ...], Binding] = {}
        # Bindings that a structure with no energy could not decide, to be chosen again for the next.
        self._unsettled: list[tuple[str, ...]] = []
        self._last_admitted: Structure | None = None
        self._precision_of_code, self._stress_verified = Precision(), False
        # One that may yet turn out to take an `Atoms` is settled by its first call.
        self.has_stress = any(sources[0] in (*BOXES, "atoms") for sources in self._options.values())
        if self.function.calculator is not None:
            self._adopt_calculator()

    def _adopt_calculator(self) -> None:
        calculator = self.function.calculator
        assert calculator is not None
        if self._units != (1, 1) or self._returns.sign:
            raise WrapError(f"{self.name} is an ASE calculator, so `units` and `returns` do not apply")
        properties = calculator.properties(self.params)
        self._options = {"atoms": ("atoms",)}
        self.verifier.has_own_forces = "forces" in properties
        self._has_own_stress = "stress" in properties
        if self.verifier.has_own_forces:
            # A trace takes far longer than a call, and a short run would never win that back.
            self.verifier.defer_tracing("it is an ASE calculator")
        self.has_stress = "stress" in properties or not self.verifier.has_own_forces

    def _binding_for(self, structure: Structure) -> Binding:
        has_box = structure.pbc.any() or (structure.cell.any() and ("pbc",) in self._options.values())
        names = tuple(options := self._options_for(structure, bool(has_box)))
        if names not in self._bindings:
            self._refuse_endless(self._bound({name: each[0] for name, each in options.items()}), structure)
            sources, settled = choose_sources(self.function, options, structure, self._attempt)
            binding = self._bound(sources)
            self._unsettled += [names] * (not settled)
            if not self._bindings and not self.may_be_lifted:
                self.has_stress = binding.uses("atoms") or any(s[0] in BOXES for s in self._options.values())
            self._bindings[names] = binding
        return self._bindings[names]

    def _refuse_endless(self, binding: Binding, structure: Structure) -> None:
        """Before the first real call, since a loop that is too long to trace is slow to run as well."""
        if len(structure.numbers) > _LARGEST_SLOW_STRUCTURE and self.verifier.opaque_reason is None:
            variables = {"positions": structure.positions, "cell": structure.cell} | self._fitted_values()
            try:
                with torch.no_grad():
                    self._trace_structure(
                        binding, structure, {name: torch.tensor(value) for name, value in variables.items()}
                    )
            except TooManyOperationsError as error:
                self.verifier.stop_tracing(error, len(structure.numbers))
            except TraceError:
                pass

    def refuse_if_too_slow(self, error: TraceError, atoms: int) -> None:
        if atoms > _LARGEST_SLOW_STRUCTURE and not (self.verifier.has_own_forces or self.function.calculator):
            raise WrapError(
                f"cannot wrap {self.name} for {atoms:,} atoms: {error}. If it is a sum over pairs, give "
                "wrap a `cutoff`. Otherwise write its loops as array expressions"
            ) from error

    @property
    def may_be_lifted(self) -> bool:
        return self.is_only_lifted or self.function.calculator is not None

    def lifted(self, structure: Structure) -> LocalPotential | None:
        if self.is_only_lifted:
            return self.lifted_for(structure)
        try:
            found = self.lifted_for(structure) if self.may_be_lifted else None
        except LiftError as error:
            found, self.verifier.why_not_lifted = None, str(error.__cause__)
        if found is not None:
            self.has_stress, self.has_atom_energies = True, bool(self.verifier.lifter.same_shares)
        return found

    def _is_fitted_as_lifted(self, batch: Batch) -> bool:
        return self._is_being_fitted() and all(self.lifted(each) is not None for each in batch.structures)

    def check_inputs(self, batch: Batch) -> None:
        self.verifier.refresh()
        if not (self.verifier.is_untried and self._is_fitted_as_lifted(batch)):
            super().check_inputs(batch)

    def _each_structure(
        self, batch: Batch, energies_of: Callable[[Structure, dict[str, Tensor]], Tensor]
    ) -> Tensor:
        fitted = {name: tensor.double() for name, tensor in self.fitted().items()}
        sizes = [len(structure.numbers) for structure in batch.structures]
        parts = []
        for structure, positions, cell in zip(
            batch.structures, batch.positions.split(sizes), batch.cells, strict=True
        ):
            energies = energies_of(structure, {"positions": positions, "cell": cell} | fitted)
            parts.append(
                energies
                if len(energies) == len(positions)
                else (energies.sum() / len(positions)).expand(len(positions))
            )
        return torch.cat(parts)

    def traced_energies(self, batch: Batch) -> Tensor:
        return self._each_structure(
            batch,
            lambda structure, variables: self._trace_structure(
                self._binding_for(structure), structure, variables
            ),
        )

    def opaque_energies(self, batch: Batch) -> Tensor:
        if self.verifier.is_untried and self._is_fitted_as_lifted(batch):
            return self._lifted_energies(batch)
        return self._each_structure(batch, partial(self._opaque, batch.wants_stress))

    def _opaque(self, wants_stress: bool, structure: Structure, variables: dict[str, Tensor]) -> Tensor:
        binding, (positions, cell, *fitted) = self._binding_for(structure), variables.values()
        with_stress = wants_stress and self.has_stress and structure.volume > 0
        options: dict[str, Any] = {"with_stress": with_stress} if self.function.calculator else {}

        def run(values: Mapping[str, np.ndarray]) -> Outcome:
            deformation = binding.possible(values["deformation"])
            moved = {"positions": values["positions"] @ deformation, "cell": structure.cell @ deformation}
            return self._outcome(binding, structure, {**values, **moved}, **options)

        deformation = torch.eye(3, dtype=cell.dtype, device=cell.device)
        if with_stress:
            # Written so that it is exactly the identity, and the function sees exactly these positions.
            change = cell.new_tensor(np.linalg.inv(structure.cell)) @ (cell - cell.new_tensor(structure.cell))
            deformation = deformation + change
            positions = positions @ torch.linalg.inv(deformation)
        box = OpaqueStructure(
            run, self.trainable, structure.volume, self._precision_of_code, self.verifier.warn
        )
        total = box(positions, deformation, *fitted)
        assert box.first is not None
        shares = total.new_tensor(box.first[1].energies).flatten()
        return shares + (total - total.detach()) / len(shares)

    def has_own_results(self, batch: Batch) -> bool:
        needs_stress = batch.wants_stress and self.has_stress and any(s.volume > 0 for s in batch.structures)
        return self.verifier.has_own_forces and (self._has_own_stress or not needs_stress)

    def own_results(self, batch: Batch) -> Results[Tensor]:
        ends = np.cumsum([len(structure.numbers) for structure in batch.structures])
        places = np.split(batch.positions.numpy(force=True), ends[:-1]), batch.cells.numpy(force=True)
        parts = map(partial(self._own_result, batch.wants_stress), batch.structures, *places)
        device = batch.positions.device
        return Results(*(torch.from_numpy(np.concatenate(x)).to(device) for x in zip(*parts, strict=True)))

    def _own_result(
        self, wants_stress: bool, structure: Structure, positions: np.ndarray, cell: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with_stress = wants_stress and self.has_stress and structure.volume > 0
        options: dict[str, Any] = {"with_stress": with_stress} if self.function.calculator else {}
        variables = {"positions": positions, "cell": cell} | self._fitted_values()
        energies, gradient, stress = self._outcome(
            self._binding_for(structure), structure, variables, **options
        )
        assert gradient is not None
        if energies.size != len(positions):
            energies = np.full(len(positions), energies.sum() / len(positions))
        strain = positions.T @ gradient if stress is None else stress * structure.volume
        return energies.ravel(), -gradient, (strain + strain.T)[None, VOIGT_ROWS, VOIGT_COLUMNS] / 2

    def possible_strain(self, strain: np.ndarray) -> np.ndarray:
        """The part of a (3, 3) strain that the function can be told of."""
        for binding in self._bindings.values():
            strain = binding.possible(strain)
        return strain

    def limit_stress(self, batch: Batch, results: Results[Tensor], is_opaque: bool) -> Results[Tensor]:
        lengths, edge = (any(each.uses(form) for each in self._bindings.values()) for form in BOXES[1:])
        if not batch.wants_stress and (lengths or edge or is_opaque and self.has_stress):
            return results.without_stress()
        if not (lengths or edge):
            return results
        defined = "its diagonal: the shear components are given as zero" if lengths else "the pressure"
        self.verifier.warn(f"cannot be told of a sheared cell, so of the stress it defines only {defined}")
        normal = results.strain_gradients[:, :3]
        normal = normal if lengths else normal.mean(1, keepdim=True).expand_as(normal)
        return replace(results, strain_gradients=torch.cat([normal, normal * 0], dim=1))

    def _examine(self, batch: Batch) -> None:
        if batch.structures[0] is not self._last_admitted:
            self._bindings = {
                names: each for names, each in self._bindings.items() if names not in self._unsettled
            }
            self._unsettled, self._last_admitted = [], batch.structures[0]
        for structure in batch.structures:
            binding = self._binding_for(structure)
            binding.require_fit(structure)
            key = np.bincount(structure.numbers).tobytes(), structure.pbc.tobytes(), *binding.sources.items()
            if key not in self.verifier.verified:
                if self.verifier.verified:
                    self._refuse_endless(binding, structure)
                self._verify_on(binding, structure)
                self.verifier.verified.add(key)
            own_stress = self._has_own_stress and self.verifier.has_own_forces
            if own_stress and batch.wants_stress and structure.volume and not self._stress_verified:
                run = partial(self._outcome, binding, structure)
                verify_own_stress(self.name, structure, run, self._fitted_values())
                self._stress_verified = True

    def _verify_on(self, binding: Binding, structure: Structure) -> None:
        # The true geometry goes first, for code that takes the first one it sees as its reference.
        energies = self._outcome(binding, structure, self._fitted_values()).energies
        if len(structure.numbers) > 1:
            self.has_atom_energies = energies.ndim == 1
        if self.has_stress and self.function.calculator is None:
            self.has_stress = self._takes_strain(binding, structure)
        if self.function.calculator is not None:
            self.verifier.eager_watch = self.function.watch_on_settings()
        probe = partial(self._probe, binding, structure)
        try:
            self.verifier.verify(probe(0), partial(probe, 1))
        except TooManyOperationsError as error:
            self.verifier.stop_tracing(error, len(structure.numbers))

    def _takes_strain(self, binding: Binding, structure: Structure) -> bool:
        """Some code insists on a cubic or a triangular cell."""
        try:
            strained = structure.cell @ (np.eye(3) + 1e-4 * random_direction((3, 3)))
            self._outcome(binding, structure, self._fitted_values() | {"cell": strained})
        except WrapError:
            return False
        return True

    def _probe(self, binding: Binding, structure: Structure, seed: int) -> Probe:
        # Shaken, since a perfect lattice sits on the kinks of abs, max and the minimum image.
        noise = np.random.default_rng(seed).normal(0, 0.01, structure.positions.shape)
        start = {"positions": structure.positions + noise}
        if self.has_stress and structure.volume > 0:
            start["cell"] = structure.cell
        run, trace = (
            partial(self._outcome, binding, structure),
            partial(self._trace_structure, binding, structure),
        )
        return Probe(self.name, start | self._fitted_values(), run, trace)

    def real_energy(self, structure: Structure) -> float:
        return float(
            self._outcome(self._binding_for(structure), structure, self._fitted_values()).energies.sum()
        )

    def agrees(self, batch: Batch, results: Results[Tensor]) -> bool:
        structure = batch.structures[0]
        energies, forces = (
            part[: len(structure.numbers)].numpy(force=True) for part in (results.energies, results.forces)
        )

        def at(positions: np.ndarray) -> float:
            return self.real_energy(replace(structure, positions=positions))

        is_opaque, tolerance = self.verifier.opaque_reason is not None, self.verifier.tolerance(results)
        same = is_opaque or abs(self.real_energy(structure) - energies.sum()) <= tolerance
        return same and gradients_agree(
            at, structure.positions, -forces[None], roughly=self.verifier.is_rough
        )

    def graph_key(self, batch: Batch) -> Hashable:
        return tuple(
            (len(each.numbers), self._binding_for(each).constants(each)) for each in batch.structures
        )
