"""Any potential as an ASE calculator."""

import math
import os
from collections.abc import Callable, Sequence
from functools import reduce
from operator import iadd, itruediv
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, PropertyNotImplementedError, all_changes
from ase.outputs import Properties, all_outputs

from mlpot.compiler.policy import CompileMode, require_compile_mode
from mlpot.core.neighbors import NeighborCache
from mlpot.core.placement import placed_copy
from mlpot.core.potential import Potential, cutoffs_of, device_of
from mlpot.core.snapshot import Results, Snapshot, State, added, state_of
from mlpot.core.store import load
from mlpot.errors import InputError
from mlpot.hessians.hessians import hessian
from mlpot.networks.base import featured_term
from mlpot.serving.atom_stress import atom_stresses
from mlpot.serving.estimators import Committee, NetworkRunner
from mlpot.serving.runner import TermRunner
from mlpot.terms.coulomb import charges_and_dipole, only_coulomb

Model = Potential | str | os.PathLike[str]

_PROPERTIES = frozenset(["energy", "free_energy", "forces", "energies", "stress"])
# These are computed only for those who ask.
_ON_REQUEST = frozenset(["stresses", "charges", "dipole", "hessian", "uncertainties", "descriptors"])
_EAGER_SKIN = 0.5


class MLPotCalculator(BaseCalculator):
    """Serves `energy`, `free_energy`, `energies`, `forces` and `stress`.

    On request it also gives `stresses` and `hessian`, and with a Coulomb term `charges` and `dipole`.
    Through `get_property`, a calibrated network or a committee also gives `uncertainties`, (atoms,) eV/Å,
    which come with all later forces once they have been asked for. A network gives `descriptors`,
    (atoms, width).

    Args:
        potential: A potential, which is copied as it is now, or the path of a saved model. A list of
            several is a committee, whose mean is served.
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
        potential: Model | Sequence[Model],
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
        models = potential if isinstance(potential, list | tuple) else [potential]
        if not models:
            raise InputError("a committee needs at least one model")
        # One potential, or those of a committee. Every property is their mean, or tells of its spread.
        self._members = [placed_copy(_loaded(model, trust_code), device, dtype) for model in models]
        if len({device_of(member) for member in self._members}) > 1:
            raise InputError("the committee's models are on different devices: choose one with `device`")
        self._mode, self._skin = compile, skin
        # Once one has been asked for, it is found at every step, even where it costs extra.
        self._wants_stress = self._wants_uncertainties = False
        self._start()

    @property
    def implemented_properties(self) -> list[str]:
        has_energies = all(term.has_atom_energies for term in self._terms)
        has_stress = all(term.has_stress for term in self._terms)
        has_charges = all(only_coulomb(member) is not None for member in self._members)
        optional = {
            "energies": has_energies,
            "stress": has_stress,
            "stresses": has_energies and has_stress,
            "charges": has_charges,
            "dipole": has_charges,
            "hessian": True,
            "uncertainties": self._estimator is not None,
            "descriptors": bool(self._networks),
        }
        return ["energy", "free_energy", "forces", *(name for name, has in optional.items() if has)]

    @property
    def _potential(self) -> Potential:
        """For code that knows nothing of committees, and must not take one member for all."""
        if len(self._members) > 1:
            raise InputError("this needs one model, not a committee")
        return self._members[0]

    def _start(self) -> None:
        self._device = device_of(self._members[0])
        self._terms = [term for member in self._members for term in member.terms]
        self._reads_details = any(term._reads_details for term in self._terms)
        self._watches = [term._is_outdated for term in self._terms]
        reported: set[str] = set()
        members = [_runners_for(member, self._mode, self._skin, reported) for member in self._members]
        self._runners = [runner for member in members for runner in member]
        self._networks = [runner for runner in self._runners if isinstance(runner, NetworkRunner)]
        self._estimator: Committee | NetworkRunner | None
        self._summands: Sequence[Callable[[Snapshot], Results]]
        if len(members) > 1:
            self._estimator = Committee(members)
            self._summands = [self._estimator]
        else:
            self._estimator = next((runner for runner in self._networks if runner.calibration), None)
            self._summands = self._runners
        if self._estimator and self._wants_uncertainties:
            self._estimator.start_estimating()
        self._uncertainties: np.ndarray | None = None
        skin = _EAGER_SKIN if self._skin is None else self._skin
        cutoffs = sorted({cutoff for member in self._members for cutoff in cutoffs_of(member)})
        self._caches = [NeighborCache(cutoff, skin, self._device) for cutoff in cutoffs]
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
        has_energies, has_stress = True, self._volume[1] and not math.isnan(strain_gradient[0])
        for term in self._terms:
            has_energies, has_stress = has_energies and term.has_atom_energies, has_stress and term.has_stress
        if has_energies:
            results["energies"] = energies
        if has_stress:
            results["stress"] = strain_gradient / self._volume[1]
        if self._uncertainties is not None:
            results["uncertainties"] = self._uncertainties
        return results

    def export_properties(self) -> Properties:
        # ASE's container refuses names that it does not know.
        return Properties({name: value for name, value in self.results.items() if name in all_outputs})

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        is_same = state_of(atoms, self._reads_details, self._state) is self._state
        return [] if is_same and not self._is_outdated() else list(all_changes)

    def _is_outdated(self) -> bool:
        """Whether there are no results, or a parameter of the user's code has changed, which drops them."""
        for is_outdated in self._watches:
            if is_outdated():
                self._state = self._found = self._results = None
        return self._state is None

    def get_forces(self, atoms: Atoms | None = None) -> np.ndarray:
        # Spelled out, since an integrator asks three times in each step.
        state = self._state if atoms is None else state_of(atoms, self._reads_details, self._state)
        if state is not self._state or self._is_outdated():
            self._calculate(atoms, None if atoms is None else state, False)
        return self._found[2].copy()  # type: ignore[index]

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        if name not in _PROPERTIES:
            return self._on_request(name, atoms, allow_calculation)
        state = self._state if atoms is None else state_of(atoms, self._reads_details, self._state)
        left_out = name == "stress" and not self._wants_stress and name not in self.results
        if state is not self._state or self._is_outdated() or left_out:
            if not allow_calculation:
                return None
            self._calculate(atoms, None if atoms is None else state, name == "stress")
        if name not in self.results:
            if not allow_calculation:
                return None
            raise PropertyNotImplementedError(self._why_missing(name))
        value = self.results[name]
        return value if type(value) is float else value.copy()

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
        if name == "uncertainties":
            self._want_uncertainties()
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
            snapshot = Snapshot(atoms, self._state, self._caches, False)
            self.results[name] = np.hstack([network.descriptors(snapshot) for network in self._networks])
        elif name != "uncertainties":
            total = reduce(iadd, (self._of_member(name, member, atoms) for member in self._members))
            self.results[name] = itruediv(total, len(self._members))

    def _of_member(self, name: str, member: Potential, atoms: Atoms) -> np.ndarray:
        if name == "hessian":
            return hessian(member, atoms, compile=self._mode)
        if name == "stresses":
            return atom_stresses(member, atoms)
        term = only_coulomb(member)
        assert term is not None
        return charges_and_dipole(term, atoms)[name]

    def _want_uncertainties(self) -> None:
        if self._estimator is None:
            raise PropertyNotImplementedError(self._why_missing("uncertainties"))
        if not self._wants_uncertainties:
            self._estimator.start_estimating()
            self._wants_uncertainties = True
            self._state = self._found = self._results = None

    def calculate(
        self, atoms: Atoms | None = None, properties: Sequence[str] = (), system_changes: Sequence[str] = ()
    ) -> None:
        """Fill `results` with every property at once, since they come from one gradient."""
        if "uncertainties" in properties:
            self._want_uncertainties()
        self._calculate(atoms, None, "stress" in properties or "stresses" in properties)
        for name in _ON_REQUEST.intersection(properties):
            self._provide(name, atoms)

    def _calculate(self, atoms: Atoms | None, state: State | None, wants_stress: bool) -> None:
        atoms = self.atoms if atoms is None else atoms
        if atoms is None:
            raise InputError("the calculator has no structure yet: pass an Atoms")
        self._wants_stress |= wants_stress
        self._state = self._found = self._results = None
        state = state or state_of(atoms, self._reads_details, None)
        snapshot = Snapshot(atoms, state, self._caches, self._wants_stress)
        found = None
        for runner in self._summands:
            found = runner(snapshot) if found is None else added(found, runner(snapshot))
        if self._wants_uncertainties:
            self._uncertainties = self._estimator.uncertainties(snapshot)  # type: ignore[union-attr]
        if self._volume[0] != state.cell:
            self._volume = state.cell, snapshot.structure.volume
        self._found, self._state, self.atoms = found, state, atoms

    def _why_missing(self, name: str) -> str:
        if name == "descriptors":
            return "descriptors are a network's features: this potential has none, or its last is on a subset"
        if name == "uncertainties" and self._networks:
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
                return f"{term._label} has no stress, because it does not take the cell, or cannot strain it"
            if name in ("energies", "stresses") and not term.has_atom_energies:
                return f"{term._label} gives the energy of a whole structure, not of each atom"
        return "stress needs a cell with a volume, and a finite derivative by it"

    def __getstate__(self) -> dict[str, Any]:
        # Built kernels cannot be pickled, and a copy must share no results with its original.
        runners = "_runners", "_networks", "_estimator", "_summands", "_caches", "_watches"
        rebuilt = (*runners, "_state", "atoms", "_found", "_results", "_uncertainties")
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()


def _loaded(model: object, trust_code: bool) -> Potential:
    if isinstance(model, str | os.PathLike):
        return load(model, trust_code=trust_code)
    if not isinstance(model, Potential):
        raise InputError(
            f"expected a Potential or a model's path, not a {type(model).__name__}. "
            "A NumPy function becomes a Potential through mlpot.wrap or mlpot.wrap_pair."
        )
    return model


def _runners_for(
    potential: Potential, mode: CompileMode, skin: float | None, reported: set[str]
) -> list[TermRunner]:
    runners = [TermRunner(term, mode, skin, reported) for term in potential.terms]
    if (network := featured_term(potential)) is not None:
        runners[potential.terms.index(network)] = NetworkRunner(network, mode, skin, reported)
    return runners
