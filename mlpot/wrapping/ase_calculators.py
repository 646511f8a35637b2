"""An ASE calculator as a function of an `Atoms`."""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, Calculator, PropertyNotImplementedError, all_changes
from ase.stress import voigt_6_to_full_3x3_stress

from mlpot.compiler.values import has_values, values_of
from mlpot.core.geometry import details_of
from mlpot.errors import TraceError, WrapError
from mlpot.tracer.array import TracedArray
from mlpot.wrapping.module_constants import ModuleConstants
from mlpot.wrapping.parameters import MISSING
from mlpot.wrapping.places import contents
from mlpot.wrapping.results import Outcome

# Options of ASE's base class, which change where a calculator works but not what it gives.
_HOUSEKEEPING = {"self", "restart", "ignore_bad_restart_file", "label", "atoms", "directory"}
_GETTERS = ("get_property", "get_potential_energy", "get_forces", "get_stress")


def is_calculator(source: Any) -> bool:
    """An ASE calculator, or its class."""
    return hasattr(source, "get_potential_energy") and not isinstance(source, Atoms) and source is not Atoms


class CalculatorFunction:
    """Given a class, it takes the constructor's arguments and its module's constants as parameters.

    Of those, `given` have values of the user's or are fitted, and `varied` are fitted.
    """

    def __init__(self, source: Any, given: Set[str] = frozenset(), varied: Set[str] = frozenset()) -> None:
        self.is_class, self._varied = isinstance(source, type), varied
        self._kind = source if self.is_class else type(source)
        self.constants = ModuleConstants(self._kind, given and given - self.defaults().keys())
        self._calculator, self._made_with = None if self.is_class else source, ""
        self.__name__, self._lock = self._kind.__name__, threading.Lock()
        self._details: tuple[Any, ...] | None = None
        self._last_options: str | None = None
        # Whether its atoms' energies have added up to its energy in every real call.
        self._shares_add_up = True

    def __call__(self, atoms: Atoms, *, with_stress: bool = False, **params: Any) -> Outcome:
        # Copies of a potential share the one calculator, which keeps its results in itself.
        with self._lock:
            calculator = self._with(params)
            # Most of ASE's calculators keep their results after `set`.
            if isinstance(calculator, BaseCalculator) and self._last_options not in (None, self.options()):
                calculator.atoms, calculator.results = None, {}
            try:
                outcome = self._calculate(atoms, with_stress, params)
            except BaseException:
                # It may have noted these atoms before it was set up for them. And tblite ends the process if
                # it goes on from a loop that has failed.
                if isinstance(calculator, BaseCalculator):
                    calculator.atoms, calculator.results = None, {}
                raise
            self._last_options = self.options()
            return outcome

    def options(self) -> str:
        """What a user may change between calls: `parameters`, and attributes that are numbers or text."""
        attributes = getattr(self._calculator, "__dict__", {})
        plain = {name: value for name, value in attributes.items() if isinstance(value, int | float | str)}
        return repr([as_json(getattr(self._calculator, "parameters", None)), plain])

    def _calculate(self, atoms: Atoms, with_stress: bool, params: dict[str, Any]) -> Outcome:
        calculator, properties = self._with(params), self.properties(params)
        atoms.calc = calculator
        # The dearest first, since calculators keep what they find on the way.
        possible = ["stress"] * with_stress + ["forces", "energy", "free_energy"]
        wanted = [name for name in possible if name in properties or name == "energy"]
        found = self._all_at_once(calculator, atoms, wanted) if _calculates_plainly(calculator) else {}
        getters = {
            "stress": atoms.get_stress,
            "forces": atoms.get_forces,
            "energy": atoms.get_potential_energy,
        }
        if "free_energy" in wanted and "energy" not in found:
            getters["free_energy"] = partial(_free_energy, atoms)
        found |= {name: getters[name]() for name in wanted if name in getters and name not in found}
        energy = found.get("free_energy", found["energy"])
        gradient = -np.array(found["forces"], float) if "forces" in wanted else None
        stress = np.array(found["stress"], float) if "stress" in wanted else None
        if stress is not None and stress.shape == (6,):
            stress = voigt_6_to_full_3x3_stress(stress)
        shares = np.array(getattr(calculator, "results", {}).get("energies", []), float)
        whole = len(shares) == len(atoms) and _add_up(shares, energy)
        self._shares_add_up &= whole or not len(shares)
        return Outcome(shares if whole else np.array(energy, float), gradient, stress)

    def traced(self, arguments: Mapping[str, Any], stand_in: Callable[[Any], Any]) -> Any:
        """The energy or the atoms' energies, from a private copy that has no results yet.

        Args:
            arguments: `atoms`, and the parameters, of which the trainable ones are tensors.
            stand_in: Gives what traced code takes in place of an object.
        """
        params = {name: value for name, value in arguments.items() if name != "atoms"}
        if self._varied:
            self.constants.set_traced(params, stand_in)
            keywords = {name: stand_in(value) for name, value in self.constants.others(params).items()}
            calculator = stand_in(self._kind)(**keywords)
            original = self._calculator
        else:
            with self._lock:
                calculator = stand_in(original := self._with(params))
        if calculator is original or type(calculator) is self._kind:
            raise TraceError(f"{self.__name__} has a metaclass or a compiled base, and cannot be copied")
        atoms = stand_in(arguments["atoms"])
        atoms.calc = calculator
        has_free_energy = "free_energy" in (getattr(original, "implemented_properties", None) or ())
        if _calculates_plainly(original):
            if getattr(calculator, "use_cache", True):
                calculator.atoms = atoms.copy()
            calculator.calculate(atoms, ["energy"] + ["free_energy"] * has_free_energy, list(all_changes))
            energy = calculator.results.get("free_energy" if has_free_energy else "energy")
            energy = calculator.results["energy"] if energy is None else energy
        else:
            refusal = stand_in(PropertyNotImplementedError)
            energy = _free_energy(atoms, refusal) if has_free_energy else atoms.get_potential_energy()
        shares = getattr(calculator, "results", {}).get("energies", ())
        if len(shares) != len(atoms) or not isinstance(energy, TracedArray):
            return energy
        if not has_values(energy.tensor):
            return shares if self._shares_add_up else energy
        return shares if _add_up(*(values_of(energy.tracer.tensor(x)) for x in (shares, energy))) else energy

    def _all_at_once(self, calculator: Any, atoms: Atoms, wanted: list[str]) -> dict[str, Any]:
        """ASE's getters ask for one property at a time, and a calculator may start anew for each."""
        changes, details = calculator.check_state(atoms), details_of(atoms)
        # ASE's comparison overlooks a total charge or a spin in the info.
        if changes or details != self._details:
            calculator.atoms, calculator.results = None, {}
            changes, self._details = changes or ["positions"], details
        if any(name not in calculator.results for name in wanted if name != "free_energy"):
            if getattr(calculator, "use_cache", True):
                calculator.atoms = atoms.copy()
            calculator.calculate(atoms, list(wanted), changes)
        return {name: calculator.results[name] for name in wanted if name in calculator.results}

    def settings(self, params: dict[str, Any]) -> dict[str, Any]:
        """As JSON, all that shows of how the calculator is set up. Ask before it has run."""
        return {"params": as_json(params), "calculator": as_json(self._with(params))}

    @contextmanager
    def working_apart(self, params: dict[str, Any], name: str) -> Iterator[None]:
        with ExitStack() as stack:
            for calculator in _with_directories(self._with(params)):
                stack.callback(setattr, calculator, "directory", calculator.directory)
                calculator.directory = folder = Path(calculator.directory, name)
                # A calculator that writes nothing also runs where nothing can be written.
                with suppress(OSError):
                    folder.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, folder)
            yield

    def properties(self, params: dict[str, Any]) -> list[str]:
        calculator = self._with(params)
        by_method = [
            name
            for name in ("forces", "stress")
            if hasattr(calculator, f"get_{name}") and not _inherits(calculator, f"get_{name}")
        ]
        return list(getattr(calculator, "implemented_properties", None) or by_method)

    def _with(self, params: dict[str, Any]) -> Any:
        text = repr(
            {
                name: contents(value) if name in self._varied or isinstance(value, np.ndarray) else value
                for name, value in params.items()
            }
        )
        if self.is_class and text != self._made_with:
            try:
                kind = self.constants.code_with(params)
                self._calculator, self._made_with = kind(**self.constants.others(params)), text
            except Exception as error:
                raise WrapError(f"cannot make a {self.__name__} from params={params}: {error}") from error
        return self._calculator

    def defaults(self) -> dict[str, Any]:
        """Of the arguments of its class. Those that have none are `MISSING`."""
        named = _named_arguments(self._kind).items()
        own = {name: MISSING if each.default is each.empty else each.default for name, each in named}
        return dict(getattr(self._kind, "default_parameters", None) or {}) | own


def _with_directories(calculator: Any) -> Iterator[Any]:
    """It and the calculators that it adds up or corrects, if they have ASE's `directory`."""
    if isinstance(calculator, Calculator) or hasattr(calculator, "write_inputfiles"):
        yield calculator
    parts = [*getattr(getattr(calculator, "mixer", None), "calcs", ()), getattr(calculator, "dft", None)]
    for part in filter(is_calculator, parts):
        yield from _with_directories(part)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def arguments_of(calculator: Any, must_compare: bool) -> dict[str, Any] | None:
    """Those from which its class would make it again, or None if they are not known.

    Unless all are among its `parameters`, or if `must_compare`, a second one is made and compared with it.
    """
    named = _named_arguments(type(calculator))
    parameters = {} if "parameters" in named else dict(getattr(calculator, "parameters", None) or {})
    if not must_compare and named.keys() <= parameters.keys():
        return parameters
    kept = {name: getattr(calculator, name, each.default) for name, each in named.items()}
    arguments = {name: x for name, x in kept.items() if x is not named[name].default} | parameters
    try:
        twin = type(calculator)(**arguments)
    except Exception:
        return None
    for name in vars(calculator).keys() - {*_HOUSEKEEPING, "results", "prefix", "_directory"}:
        ours, theirs = getattr(calculator, name), getattr(twin, name, None)
        # What only a calculation fills in is no setting.
        is_empty = theirs is None or isinstance(theirs, list | dict) and not theirs
        is_setting = not is_empty or hasattr(twin, name) and isinstance(ours, int | float | str)
        if is_setting and contents(ours) != contents(theirs):
            return None
    return arguments


def _named_arguments(kind: type) -> dict[str, inspect.Parameter]:
    """Of its own constructors, and not of those of ASE's base classes."""
    return {
        name: argument
        for base in reversed(kind.__mro__)
        if "__init__" in vars(base) and not base.__module__.endswith(("calculators.calculator", "builtins"))
        for name, argument in inspect.signature(vars(base)["__init__"]).parameters.items()
        if argument.kind is not argument.VAR_KEYWORD and name not in _HOUSEKEEPING
    }


def _calculates_plainly(calculator: Any) -> bool:
    """Whether ASE's own getters serve it, so that `calculate` and `results` are all there is to it."""
    return isinstance(calculator, BaseCalculator) and all(_inherits(calculator, name) for name in _GETTERS)


def _inherits(calculator: Any, name: str) -> bool:
    return getattr(getattr(calculator, name), "__func__", None) is getattr(BaseCalculator, name)


def _add_up(shares: np.ndarray, energy: Any) -> bool:
    return bool(np.isclose(shares.sum(), energy, rtol=1e-12, atol=1e-12))


def _free_energy(atoms: Atoms, refusal: type[Exception] = PropertyNotImplementedError) -> Any:
    with suppress(refusal):
        return atoms.get_potential_energy(force_consistent=True)
    return atoms.get_potential_energy()


def as_json(value: Any, depth: int = 8) -> Any:
    """An object shows its class, ASE's `parameters`, and the constructor's arguments that it keeps."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return str(value)
    if not depth or inspect.isroutine(value) or isinstance(value, type):
        return getattr(value, "__qualname__", None)
    if isinstance(value, Mapping):
        return {str(name): as_json(item, depth - 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, depth - 1) for item in value]
    kind, attributes = type(value), getattr(value, "__dict__", {})
    constructors = [vars(each).get("__init__") for each in kind.__mro__]
    names = {
        name
        for each in constructors
        if inspect.isfunction(each)
        for name in inspect.signature(each).parameters
    }
    # ASE's sums of calculators keep their parts in a mixer.
    names = (names - _HOUSEKEEPING) | {"parameters", "mixer"}
    shown = {name: item for name, item in attributes.items() if name.lstrip("_") in names}
    package = sys.modules.get(kind.__module__.partition(".")[0])
    return [kind.__qualname__, str(getattr(package, "__version__", "")), as_json(shown, depth - 1)]
