"""Any potential as an ASE calculator."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, PropertyNotImplementedError, all_changes

from mlpot.batch import single_batch
from mlpot.compiler.kernel import require_compiler
from mlpot.derivatives import Derivatives, add_up
from mlpot.errors import InputError
from mlpot.geometry import Structure, refuse_coincident_atoms
from mlpot.neighbors import NeighborCache
from mlpot.placement import placed_copy
from mlpot.potential import Potential, cutoffs_of, device_of
from mlpot.serving import CompileMode, TermRunner
from mlpot.store import load


class MLPotCalculator(BaseCalculator):
    """Serves `energy`, `free_energy`, `energies`, `forces` and `stress`.

    Args:
        potential: A potential, which is copied as it is now, or the path of a saved model.
        device: "cpu" or "cuda". By default, where the potential is.
        dtype: "float32" or "float64", for the arithmetic inside each term. By default wrapped code runs
            in float64, and a network as it was trained. Geometry and energy sums are always float64.
        compile: "auto" starts eagerly, and compiles each term once it has used about as much time as
            compiling takes. True compiles at the first call, and raises if it cannot. False never does.
        skin: Extra radius of the neighbor list in Å. It changes the speed, never the result.
        trust_code: Allow a saved model to import the Python code that it names.
    """

    def __init__(
        self,
        potential: Potential | str | os.PathLike[str],
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        compile: CompileMode = "auto",
        skin: float = 0.5,
        trust_code: bool = False,
    ) -> None:
        super().__init__()
        if not (isinstance(compile, bool) or compile == "auto"):
            raise InputError(f'compile must be "auto", True or False, not {compile!r}')
        if not 0 <= skin < np.inf:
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
        if compile is True:
            require_compiler(self._device)

    @property
    def implemented_properties(self) -> list[str]:
        potential = self._potential
        optional = ["energies"] * potential.has_atom_energies + ["stress"] * potential.has_stress
        return ["energy", "free_energy", "forces", *optional]

    def _start(self) -> None:
        self._device = device_of(self._potential)
        self._reads_details = any(term._reads_details for term in self._potential.terms)
        reported: set[str] = set()
        self._runners = [TermRunner(term, self._mode, reported) for term in self._potential.terms]
        self._caches = [
            NeighborCache(cutoff, self._skin, self._device) for cutoff in cutoffs_of(self._potential)
        ]
        self.reset()

    def reset(self) -> None:
        """Forget the last results."""
        self._structure: Structure | None = None
        self.atoms: Atoms | None = None
        self.results: dict[str, Any] = {}

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        # ASE's own version takes longer than a whole small MD step, and overlooks tiny moves.
        last = self._structure
        same = (
            last is not None
            and last.matches(atoms)
            and (not self._reads_details or last.matches_details(atoms))
        )
        return [] if same else list(all_changes)

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        if name not in ("energy", "free_energy", "forces", "energies", "stress"):
            raise PropertyNotImplementedError(f"{name} is not implemented")
        left_out = name == "stress" and not self._wants_stress and name not in self.results
        if self._structure is None or left_out or (atoms is not None and self.check_state(atoms)):
            if not allow_calculation:
                return None
            self.calculate(atoms, [name])
        if name not in self.results:
            if not allow_calculation:
                return None
            raise PropertyNotImplementedError(self._why_missing(name))
        return copy.copy(self.results[name])

    def calculate(
        self, atoms: Atoms | None = None, properties: Sequence[str] = (), system_changes: Sequence[str] = ()
    ) -> None:
        """Fill `results` with every property at once, since they come from one gradient."""
        atoms = self.atoms if atoms is None else atoms
        if atoms is None:
            raise InputError("the calculator has no structure yet: pass an Atoms")
        self._wants_stress |= "stress" in properties
        self.reset()
        structure = Structure.from_atoms(atoms)
        with torch.inference_mode(False), torch.no_grad():
            tables = {cache.cutoff: cache.table_for(structure) for cache in self._caches}
            batch = replace(single_batch(structure, tables), _wants_stress=self._wants_stress)
            if self._device.type != "cpu":
                batch = batch.to(self._device)
            terms = [runner(batch) for runner in self._runners]
            energies, forces, strain_gradients = (tensor.cpu().numpy() for tensor in add_up(terms))
        energy = float(energies.sum())
        if not np.isfinite(energy + forces.sum()):
            raise self._non_finite_error(structure, terms)
        results = {"energy": energy, "free_energy": energy, "forces": np.ascontiguousarray(forces)}
        if self._potential.has_atom_energies:
            results["energies"] = energies
        if (
            self._potential.has_stress
            and (volume := structure.volume)
            and not np.isnan(strain_gradients).any()
        ):
            results["stress"] = strain_gradients[0] / volume
        self.results, self._structure, self.atoms = results, structure, atoms

    def _why_missing(self, name: str) -> str:
        for term in self._potential.terms:
            if name == "stress" and not term.has_stress:
                return f"{term._label} has no stress, because it does not take the cell, or cannot strain it"
            if name == "energies" and not term.has_atom_energies:
                return f"{term._label} gives the energy of a whole structure, not of each atom"
        return "stress needs a cell with a volume, and a finite derivative by it"

    def _non_finite_error(self, structure: Structure, terms: list[Derivatives]) -> InputError:
        refuse_coincident_atoms(structure)
        for runner, term in zip(self._runners, terms, strict=True):
            broken = (~(term.energies + term.forces.sum(1)).isfinite()).nonzero().flatten().tolist()
            if broken:
                return InputError(
                    f"{runner.term._label} gives a NaN or infinite energy or force on atoms {broken[:10]}"
                )
        return InputError("the total energy overflows")

    def __getstate__(self) -> dict[str, Any]:
        # Built kernels cannot be pickled, and a copy must share no results with its original.
        rebuilt = ("_runners", "_caches", "_structure", "atoms", "results")
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()
