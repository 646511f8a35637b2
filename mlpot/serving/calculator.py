"""Any potential as an ASE calculator."""

import copy
import math
from collections.abc import Sequence
from functools import reduce
from operator import iadd, itruediv
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, PropertyNotImplementedError, all_changes
from ase.outputs import Properties, all_outputs

from mlpot.compiler.policy import CompileMode
from mlpot.core.geometry import volume_of
from mlpot.core.placement import placed_copy
from mlpot.core.potential import Potential
from mlpot.core.results import Results
from mlpot.core.snapshot import State, state_of
from mlpot.core.store import Model, potential_from
from mlpot.errors import InputError
from mlpot.hessians.hessians import hessian
from mlpot.serving.atom_stress import atom_stresses
from mlpot.serving.evaluator import Evaluator
from mlpot.terms.coulomb import charges_and_dipole, only_coulomb

_PROPERTIES = frozenset(["energy", "free_energy", "forces", "energies", "stress"])
# These are computed only for those who ask.
_ESTIMATES = frozenset(["uncertainties", "extrapolation_grades"])
_ON_REQUEST = _ESTIMATES | {"stresses", "charges", "dipole", "hessian", "descriptors"}


class MLPotCalculator(BaseCalculator):
    """Serves `energy`, `free_energy`, `energies`, `forces` and `stress`.

    On request it also gives `stresses` and `hessian`, and with a Coulomb term `charges` and `dipole`.
    Through `get_property`, a calibrated network or a committee also gives `uncertainties`, (atoms,) eV/Å,
    which come with all later forces once they have been asked for. A calibrated network, or a committee of
    those, gives `extrapolation_grades`, (atoms,), which are above 1 outside the training data. A network
    gives `descriptors`, (atoms, width).

    Args:
        potential: A potential, which is copied as it is now, or the path of a saved model. A list of
            several is a committee, whose mean is served.
        device: "cpu" or "cuda". By default, where the potential is.
        dtype: "float32" or "float64", for the arithmetic inside each term. By default wrapped code runs
            in float64, and a model in its own `dtype`. Geometry and energy sums are always float64.
        compile: "auto" starts eagerly, and compiles each term once it has used about as much time as
            compiling takes. True compiles at the first call, and raises if it cannot. False never does.
        skin: Extra radius of the neighbor list in Å. It changes the speed, never the result. By default
            each term picks its own.
        trust_code: Allow a saved model to import the Python code that it names.
    """

    def __init__(
        self,
        potential: Model | Sequence[Model],
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        compile: CompileMode = "auto",
        skin: float | None = None,
        trust_code: bool = False,
    ) -> None:
        super().__init__()
        if skin is not None and not 0 <= skin < math.inf:
            raise InputError(f"skin must be zero or a positive number of Å, not {skin!r}")
        models: Any = potential if isinstance(potential, list | tuple) else [potential]
        if not models:
            raise InputError("a committee needs at least one model")
        members = [placed_copy(potential_from(model, trust_code), device, dtype) for model in models]
        self.evaluator = Evaluator(members, compile, skin)
        self._terms = [term for member in members for term in member.terms]
        # Once it has been asked for, it is found at every step, even where it costs extra.
        self._wants_stress = False
        self._volume: tuple[Any, float] = None, 0.0
        self.reset()

    @property
    def implemented_properties(self) -> list[str]:
        has_energies = all(term.has_atom_energies for term in self._terms)
        has_stress = all(term.has_stress for term in self._terms)
        has_charges = all(only_coulomb(member) is not None for member in self.evaluator.members)
        optional = {
            "energies": has_energies,
            "stress": has_stress,
            "stresses": has_energies and has_stress,
            "charges": has_charges,
            "dipole": has_charges,
            "hessian": True,
            "uncertainties": self.evaluator.has_uncertainties,
            "extrapolation_grades": self.evaluator.has_grades,
            "descriptors": bool(self.evaluator.networks),
        }
        return ["energy", "free_energy", "forces", *(name for name, has in optional.items() if has)]

    def reset(self) -> None:
        """Forget the last results."""
        self._state: State | None = None
        self.atoms: Atoms | None = None
        self._found: Results[np.ndarray] | None = None
        self._results: dict[str, Any] | None = None

    @property
    def results(self) -> dict[str, Any]:
        """Filled when first read, since an integrator needs only the forces."""
        if self._results is None:
            self._results = {} if self._found is None else self._named(self._found)
        return self._results

    @results.setter
    def results(self, results: dict[str, Any]) -> None:
        self._state, self._found, self._results = None, None, results

    def _named(self, found: Results[np.ndarray]) -> dict[str, Any]:
        results: dict[str, Any] = dict.fromkeys(("energy", "free_energy"), found.energy) | {
            "forces": found.forces
        }
        has_energies = has_stress = True
        for term in self._terms:
            has_energies, has_stress = has_energies and term.has_atom_energies, has_stress and term.has_stress
        if has_energies and not any(term.verifier.shares_otherwise for term in self._terms):
            results["energies"] = found.energies
        if has_stress and (stress := found.stress(self._volume[1])) is not None:
            results["stress"] = stress
        if found.uncertainties is not None:
            results["uncertainties"] = found.uncertainties
        return results

    def export_properties(self) -> Properties:
        # ASE's container refuses names that it does not know.
        return Properties({name: value for name, value in self.results.items() if name in all_outputs})

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        is_same = state_of(atoms, self.evaluator.reads_details, self._state) is self._state
        return [] if is_same and not self._is_outdated() else list(all_changes)

    def _is_outdated(self) -> bool:
        """Whether there are no results, or a parameter of the user's code has changed, which drops them."""
        if self.evaluator.refresh():
            self._state = self._found = self._results = None
        return self._state is None

    def get_forces(self, atoms: Atoms | None = None) -> np.ndarray:
        # Spelled out, since an integrator asks three times in each step.
        evaluator, last = self.evaluator, self._state
        state = last if atoms is None else state_of(atoms, evaluator.reads_details, last)
        if state is not last or last is None or evaluator.refresh():
            self._calculate(atoms, None if atoms is None else state, False)
        return self._found.forces.copy()  # type: ignore[union-attr]

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        if name not in _PROPERTIES:
            return self._on_request(name, atoms, allow_calculation)
        state = self._state if atoms is None else state_of(atoms, self.evaluator.reads_details, self._state)
        left_out = name == "stress" and not self._wants_stress and name not in self.results
        if state is not self._state or self._is_outdated() or left_out:
            if not allow_calculation:
                return None
            self._calculate(atoms, None if atoms is None else state, name == "stress")
        if name not in self.results:
            if not allow_calculation:
                return None
            if name == "energies" and name in self.implemented_properties:
                return self._own_energies()
            raise PropertyNotImplementedError(self._why_missing(name))
        value = self.results[name]
        return value if type(value) is float else value.copy()

    def _own_energies(self) -> np.ndarray:
        """Each atom's, as the wrapped code itself splits the total."""
        assert self.atoms is not None
        self.results["energies"] = Evaluator(self.evaluator.members, False)(self.atoms, False).energies
        return self.results["energies"].copy()

    def own_grades(self, atoms: Atoms) -> np.ndarray:
        """(atoms,) extrapolation grades, with nothing handed on to neighbors, which may take a search.

        The largest is that of `extrapolation_grades`, so this is the one to watch at every step.
        """
        self._want_estimates("extrapolation_grades")
        if self.check_state(atoms):
            self._calculate(atoms, None, False)
        assert self._found is not None and self._found.grades is not None
        return self._found.grades.copy()

    def get_hessian(self, atoms: Atoms | None = None) -> np.ndarray:
        """(3 atoms, 3 atoms) eV/Å², as `VibrationsData.from_2d` takes it. Constraints are ignored."""
        return self.get_property("hessian", atoms)

    def get_force_constants(self, atoms: Atoms | None = None) -> np.ndarray:
        """The Hessian as (atoms, atoms, 3, 3), as phonopy takes it."""
        matrix = self.get_hessian(atoms)
        count = len(matrix) // 3
        return np.ascontiguousarray(matrix.reshape(count, 3, count, 3).transpose(0, 2, 1, 3))

    def _on_request(self, name: str, atoms: Atoms | None, allow_calculation: bool) -> np.ndarray | None:
        if name not in _ON_REQUEST:
            raise PropertyNotImplementedError(f"{name} is not implemented")
        if name not in self.results or (self._is_outdated() if atoms is None else self.check_state(atoms)):
            if not allow_calculation:
                return None
            self._provide(name, atoms)
        # A Hessian may be gigabytes, and ASE would write it into every file.
        return self.results.pop(name) if name == "hessian" else self.results[name].copy()

    def _provide(self, name: str, atoms: Atoms | None) -> None:
        """Put one of `_ON_REQUEST` into `results`, with no more evaluation than it takes."""
        if name in _ESTIMATES:
            self._want_estimates(name)
        atoms = self.atoms if atoms is None else atoms
        if name == "stresses":
            self.get_property("stress", atoms)
        elif atoms is None or self.check_state(atoms):
            self._calculate(atoms, None, False)
        # Asked only now, since wrapped code shows what it has when it is first called.
        if name not in self.implemented_properties:
            raise PropertyNotImplementedError(self._why_missing(name))
        assert self._state is not None and atoms is not None
        if name == "descriptors":
            self.results[name] = self.evaluator.descriptors(atoms, self._state)
        elif name == "extrapolation_grades":
            self.results[name] = self.evaluator.with_neighbors(self.own_grades(atoms), atoms)
        elif name != "uncertainties":
            total = reduce(iadd, (self._of_member(name, member, atoms) for member in self.evaluator.members))
            self.results[name] = itruediv(total, len(self.evaluator.members))

    def _of_member(self, name: str, member: Potential, atoms: Atoms) -> np.ndarray:
        if name == "hessian":
            return hessian(member, atoms, compile=self.evaluator.mode)
        if name == "stresses":
            return atom_stresses(member, atoms)
        term = only_coulomb(member)
        assert term is not None
        return charges_and_dipole(term, atoms)[name]

    def _want_estimates(self, name: str) -> None:
        if not (self.evaluator.has_uncertainties if name == "uncertainties" else self.evaluator.has_grades):
            raise PropertyNotImplementedError(self._why_missing(name))
        if not self.evaluator.is_estimating:
            self.evaluator.start_estimating()
            self._state = self._found = self._results = None

    def calculate(
        self, atoms: Atoms | None = None, properties: Sequence[str] = (), system_changes: Sequence[str] = ()
    ) -> None:
        """Fill `results` with every property at once, since they come from one gradient."""
        for name in _ESTIMATES.intersection(properties):
            self._want_estimates(name)
        self._calculate(atoms, None, "stress" in properties or "stresses" in properties)
        if "energies" in properties and "energies" in self.implemented_properties:
            self.get_property("energies")
        for name in _ON_REQUEST.intersection(properties):
            self._provide(name, atoms)

    def _calculate(self, atoms: Atoms | None, state: State | None, wants_stress: bool) -> None:
        atoms = self.atoms if atoms is None else atoms
        if atoms is None:
            raise InputError("the calculator has no structure yet: pass an Atoms")
        self._wants_stress |= wants_stress
        self._state = self._found = self._results = None
        state = state or state_of(atoms, self.evaluator.reads_details, None)
        found = self.evaluator(atoms, self._wants_stress, state)
        if self._volume[0] != state.cell:
            self._volume = state.cell, volume_of(atoms.cell.array)
        self._found, self._state, self.atoms = found, state, atoms

    def _why_missing(self, name: str) -> str:
        if name == "descriptors":
            return "descriptors are a network's features: this potential has none, or its last is on a subset"
        networks = self.evaluator.networks
        if name == "extrapolation_grades" and len(networks) < len(self.evaluator.members):
            return "an extrapolation grade needs a network on all atoms, in each model of a committee"
        if name == "extrapolation_grades":
            return (
                "a network has no extrapolation grade until it is calibrated, nor once its weights have "
                "changed. `mlpot fit` calibrates what it trains, and mlpot.uncertainty.calibrate(potential, "
                "data) any other network, such as one from an older file."
            )
        if name == "uncertainties" and self.evaluator.has_grades:
            return (
                "this network's data had no force errors to calibrate an uncertainty on. It has "
                "extrapolation_grades, and a committee of several models has uncertainties."
            )
        if name == "uncertainties" and networks:
            return (
                "this network's uncertainty is not calibrated, or its weights have changed since. "
                "`mlpot fit` calibrates what it trains, and mlpot.uncertainty.calibrate(potential, data) any "
                "other network. A committee of several models needs neither."
            )
        if name == "uncertainties":
            return "this potential has no network, or its last is on a subset: uncertainties take a committee"
        if name in ("charges", "dipole"):
            return "charges and the dipole need exactly one mlpot.terms.Coulomb, which must cover all atoms"
        for term in self._terms:
            if name == "stress" and not term.has_stress:
                return f"{term.name} has no stress, because it does not take the cell, or cannot strain it"
            if name in ("energies", "stresses") and not term.has_atom_energies:
                return f"{term.name} gives the energy of a whole structure, not of each atom"
        return "stress needs a cell with a volume, and a finite derivative by it"

    def __getstate__(self) -> dict[str, Any]:
        # A copy must share no results with its original, nor the kernels that hold them.
        forgotten = dict.fromkeys(("_state", "atoms", "_found", "_results"))
        return vars(self) | forgotten | {"evaluator": copy.copy(self.evaluator)}
