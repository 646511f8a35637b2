"""An ASE calculator as a function of an `Atoms`."""

import inspect
import threading
from contextlib import suppress
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError

from mlpot.errors import WrapError
from mlpot.legacy.results import Outcome
from mlpot.references import CodeReference, reference_to

# Options of ASE's base class, which change where a calculator works but not what it gives.
_HOUSEKEEPING = {"self", "restart", "ignore_bad_restart_file", "label", "atoms", "directory"}


def is_calculator(source: Any) -> bool:
    """An ASE calculator, or its class."""
    return hasattr(source, "get_potential_energy") and not isinstance(source, Atoms) and source is not Atoms


class CalculatorFunction:
    """Given a class, it takes the constructor's arguments as its parameters."""

    def __init__(self, source: Any) -> None:
        self.is_class = isinstance(source, type)
        self._kind = source if self.is_class else type(source)
        self._calculator, self._made_with = None if self.is_class else source, ""
        self.__name__, self._lock = self._kind.__name__, threading.Lock()

    def __call__(self, atoms: Atoms, *, with_stress: bool = False, **params: Any) -> Outcome:
        # Copies of a potential share the one calculator, which keeps its results in itself.
        with self._lock:
            return self._calculate(atoms, with_stress, params)

    def _calculate(self, atoms: Atoms, with_stress: bool, params: dict[str, Any]) -> Outcome:
        calculator, properties = self._with(params), self.properties(params)
        atoms.calc = calculator
        # The dearest first, since calculators keep what they find on the way.
        stress = atoms.get_stress(voigt=False) if with_stress and "stress" in properties else None
        gradient = -np.array(atoms.get_forces(), float) if "forces" in properties else None
        energy = atoms.get_potential_energy()
        if "free_energy" in properties:
            with suppress(PropertyNotImplementedError):
                energy = atoms.get_potential_energy(force_consistent=True)
        shares = np.array(getattr(calculator, "results", {}).get("energies", []), float)
        whole = len(shares) == len(atoms) and np.isclose(shares.sum(), energy, rtol=1e-12, atol=1e-12)
        return Outcome(shares if whole else np.array(energy, float), gradient, stress)

    def properties(self, params: dict[str, Any]) -> list[str]:
        calculator = self._with(params)
        by_method = [name for name in ("forces", "stress") if hasattr(calculator, f"get_{name}")]
        return list(getattr(calculator, "implemented_properties", None) or by_method)

    def _with(self, params: dict[str, Any]) -> Any:
        text = repr(
            {
                name: np.asarray(value).tolist() if isinstance(value, np.ndarray) else value
                for name, value in params.items()
            }
        )
        if self.is_class and text != self._made_with:
            try:
                self._calculator, self._made_with = self._kind(**params), text
            except Exception as error:
                raise WrapError(f"cannot make a {self.__name__} from params={params}: {error}") from error
        return self._calculator

    def recipe(self) -> tuple[CodeReference | None, dict[str, Any]]:
        """The class and arguments that would make this calculator again; no class if they are not known."""
        parameters = dict(getattr(self._calculator, "parameters", None) or {})
        for kind in self._kind.__mro__:
            if "__init__" in vars(kind) and not kind.__module__.endswith(
                ("calculators.calculator", "builtins")
            ):
                for name, argument in inspect.signature(vars(kind)["__init__"]).parameters.items():
                    if argument.kind is not argument.VAR_KEYWORD and name not in {
                        *_HOUSEKEEPING,
                        *parameters,
                    }:
                        return None, {}
        return reference_to(self._kind), parameters
