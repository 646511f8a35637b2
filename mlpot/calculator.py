"""Any potential as an ASE calculator."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, PropertyNotImplementedError, all_changes

from mlpot.errors import InputError
from mlpot.neighbors import NeighborCache
from mlpot.placement import placed_copy
from mlpot.potential import Potential, cutoffs_of, device_of
from mlpot.serving import CompileMode, TermRunner, require_compile_mode
from mlpot.snapshot import Results, Snapshot, State, state_of
from mlpot.store import load

_PROPERTIES = frozenset(["energy", "free_energy", "forces", "energies", "stress"])
_EAGER_SKIN = 0.5


class MLPotCalculator(BaseCalculator):
    """Serves `energy`, `free_energy`, `energies`, `forces` and `stress`.

    Args:
        potential: A potential, which is copied as it is now, or the path of a saved model.
        device: "cpu" or "cuda". By default, where the potential is.
        dtype: "float32" or "float64", for the arithmetic inside each term. By default wrapped code runs
            in float64, and a network as it was trained. Geometry and energy sums are always float64.
        compile: "auto" starts eagerly, and compiles each term once it has used about as much time as
            compiling takes. True compiles at the first call, and raises if it cannot. False never does.
        skin: Extra radius of the neighbor list in Å. It changes the speed, never the result. By default
            each term picks its own.
        trust_code: Allow a saved model to import the Python code that it names.
    """

    def __init__(
        self,
        potential: Potential | str | os.PathLike[str],
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        compile: CompileMode = "auto",
        skin: float | None = None,
        trust_code: bool = False,
    ) -> None:
        super().__init__()
        require_compile_mode(compile)
        if skin is not None and not 0 <= skin < math.inf:
            raise InputError(f"skin must be zero or a positive number of Å, not {skin!r}")
        if isinstance(potential, str | os.PathLike):
            potential = load(potential, trust_code=trust_code)
        if not isinstance(potential, Potential):
            raise InputError(
                f"expected a Potential or a model's path, not a {type(potential).__name__}. "
                "A NumPy function becomes a Potential through mlpot.wrap or mlpot.wrap_pair."
            )
        self._potential = placed_copy(potential, device, dtype)
        self._mode, self._skin = compile, skin
        # Once stress has been asked for, it is found at every step, even where it costs extra.
        self._wants_stress = False
        self._start()

    @property
    def implemented_properties(self) -> list[str]:
        potential = self._potential
        optional = ["energies"] * potential.has_atom_energies + ["stress"] * potential.has_stress
        return ["energy", "free_energy", "forces", *optional]

    def _start(self) -> None:
        self._device = device_of(self._potential)
        self._reads_details = any(term._reads_details for term in self._potential.terms)
        reported: set[str] = set()
        self._runners = [TermRunner(term, self._mode, self._skin, reported) for term in self._potential.terms]
        skin = _EAGER_SKIN if self._skin is None else self._skin
        self._caches = [NeighborCache(cutoff, skin, self._device) for cutoff in cutoffs_of(self._potential)]
        self._volume: tuple[Any, float] = None, 0.0
        self.reset()

    def reset(self) -> None:
        """Forget the last results."""
        self._state: State | None = None
        self.atoms: Atoms | None = None
        self._found: Results | None = None
        self._results: dict[str, Any] | None = None

    @property
    def results(self) -> dict[str, Any]:
        """Filled when first read, since an integrator needs only the forces."""
        if self._results is None:
            self._results = {} if self._found is None else self._named(*self._found)
        return self._results

    @results.setter
    def results(self, results: dict[str, Any]) -> None:
        self._state, self._found, self._results = None, None, results

    def _named(
        self, energy: float, energies: np.ndarray, forces: np.ndarray, strain_gradient: np.ndarray
    ) -> dict[str, Any]:
        results = {"energy": energy, "free_energy": energy, "forces": forces}
        if self._potential.has_atom_energies:
            results["energies"] = energies
        if self._volume[1] and self._potential.has_stress and not math.isnan(strain_gradient[0]):
            results["stress"] = strain_gradient / self._volume[1]
        return results

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        return [] if state_of(atoms, self._reads_details, self._state) is self._state else list(all_changes)

    def get_forces(self, atoms: Atoms | None = None) -> np.ndarray:
        # Spelled out, since an integrator asks three times in each step.
        state = self._state if atoms is None else state_of(atoms, self._reads_details, self._state)
        if state is None or state is not self._state:
            self._calculate(atoms, state, False)
        return self._found[2].copy()  # type: ignore[index]

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        if name not in _PROPERTIES:
            raise PropertyNotImplementedError(f"{name} is not implemented")
        state = self._state if atoms is None else state_of(atoms, self._reads_details, self._state)
        left_out = name == "stress" and not self._wants_stress and name not in self.results
        if state is None or state is not self._state or left_out:
            if not allow_calculation:
                return None
            self._calculate(atoms, None if atoms is None else state, name == "stress")
        if name not in self.results:
            if not allow_calculation:
                return None
            raise PropertyNotImplementedError(self._why_missing(name))
        value = self.results[name]
        return value if type(value) is float else value.copy()

    def calculate(
        self, atoms: Atoms | None = None, properties: Sequence[str] = (), system_changes: Sequence[str] = ()
    ) -> None:
        """Fill `results` with every property at once, since they come from one gradient."""
        self._calculate(atoms, None, "stress" in properties)

    def _calculate(self, atoms: Atoms | None, state: State | None, wants_stress: bool) -> None:
        atoms = self.atoms if atoms is None else atoms
        if atoms is None:
            raise InputError("the calculator has no structure yet: pass an Atoms")
        self._wants_stress |= wants_stress
        self._state = self._found = self._results = None
        state = state or state_of(atoms, self._reads_details, None)
        snapshot = Snapshot(atoms, state, self._caches, self._wants_stress)
        found = None
        for runner in self._runners:
            found = runner(snapshot) if found is None else _added(found, runner(snapshot))
        if self._volume[0] != state.cell:
            self._volume = state.cell, snapshot.structure.volume
        self._found, self._state, self.atoms = found, state, atoms

    def _why_missing(self, name: str) -> str:
        for term in self._potential.terms:
            if name == "stress" and not term.has_stress:
                return f"{term._label} has no stress, because it does not take the cell, or cannot strain it"
            if name == "energies" and not term.has_atom_energies:
                return f"{term._label} gives the energy of a whole structure, not of each atom"
        return "stress needs a cell with a volume, and a finite derivative by it"

    def __getstate__(self) -> dict[str, Any]:
        # Built kernels cannot be pickled, and a copy must share no results with its original.
        rebuilt = ("_runners", "_caches", "_state", "atoms", "_found", "_results")
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()


def _added(first: Results, second: Results) -> Results:
    return first[0] + second[0], first[1] + second[1], first[2] + second[2], first[3] + second[3]
