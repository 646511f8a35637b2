"""From a frame as its file has it to one in eV and Å, with its labels in a calculator."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from mlpot.core.units import unit_size
from mlpot.data.labels import LABELS, choose_keys, finite_numbers, is_setting, voigt, weights_of
from mlpot.data.options import ReadOptions, as_list
from mlpot.errors import InputError


class Unit(NamedTuple):
    name: str
    size: float  # in eV and Å; negative where the file has the opposite sign


@lru_cache(maxsize=256)
def _unit(name: str | float, quantity: str) -> Unit:
    return Unit(str(name), unit_size(name, quantity))


def given_units(options: ReadOptions) -> dict[str, Unit]:
    """The units that the options name, by quantity."""
    names = [] if options.units is None else as_list(options.units)
    if options.units is not None and not 1 <= len(names) <= 3:
        raise InputError(f'units must be an energy and a length, as in "Hartree,Bohr", not {options.units!r}')
    units = {
        quantity: _unit(name, quantity)
        for quantity, name in zip(("energy", "length", "forces"), names, strict=False)
    }
    if len(names) == 1 and units["energy"].size in (unit_size("Ha", "energy"), unit_size("Ry", "energy")):
        raise InputError(f'the units option needs the length too: "{names[0]},Bohr" or "{names[0]},Angstrom"')
    if options.stress_unit is not None:
        units["stress"] = _unit(options.stress_unit, "stress")
    return units


class Converter:
    """Converts the frames of one file. It remembers their keys, so that a label means one thing in all."""

    def __init__(self, options: ReadOptions) -> None:
        self._options, self._given = options, given_units(options)
        self.per_frame: set[str] = set()
        self.per_atom: set[str] = set()
        self.keys: dict[str, list[str]] = {label: [] for label in LABELS}
        self.used: dict[tuple[str, str, str], None] = {}  # quantity, key and unit, in order of appearance
        self.overruled: set[str] = set()  # quantities for which the file states another unit than the options
        self.applied: set[str] = set()  # and those for which a label needed a unit
        self.doubt: str | None = None  # about frames whose stress and virial disagree

    def keys_for(self, label: str) -> set[str]:
        return self.per_atom if label == "forces" else self.per_frame

    def convert(self, atoms: Atoms) -> None:
        """Change `atoms`, fresh from a reader, in place."""
        atoms.set_constraint()
        new = [key for key in atoms.info.keys() - self.per_frame if not is_setting(key, atoms.info[key])]
        if new or not self.per_atom.issuperset(atoms.arrays):
            self._choose_keys(new, atoms)
        if not len(atoms) or atoms.numbers.min() < 1 or atoms.numbers.max() > 118:
            raise InputError("the frame has no atoms, or atoms that are not elements")
        if not np.isfinite(atoms.positions.sum() + atoms.cell.array.sum()):
            raise InputError("the positions or the cell hold NaN or infinity")
        stated = {key.lower().removesuffix("s"): atoms.info.pop(key) for key in _unit_keys(atoms)}
        length = self._unit_of("length", stated.get("length_unit")) or _unit("Å", "length")
        self.used["length", "", length.name] = None
        if length.size != 1:
            atoms.positions *= length.size
            atoms.cell.array *= length.size
        results = self._results(atoms, stated, length)
        weights_of(atoms)
        # ASE refuses to write a frame that has one name both here and in its calculator.
        for key in (*self.keys["energy"], *self.keys["stress"], "energy", "free_energy", "stress"):
            atoms.info.pop(key, None)
        for key in (*self.keys["forces"], "forces"):
            atoms.arrays.pop(key, None)
        if results:
            atoms.calc = SinglePointCalculator(atoms, **results)

    def _choose_keys(self, new: list[str], atoms: Atoms) -> None:
        self.per_frame.update(new)
        self.per_atom.update(atoms.arrays)
        problems = []
        for label in LABELS:
            try:
                self.keys[label] = choose_keys(label, self.keys_for(label), self._options.key(label))
            except InputError as error:
                problems.append(str(error))
        if problems:
            raise InputError(" Also, ".join(problems))

    def _unit_of(self, quantity: str, stated: Any) -> Unit | None:
        """What the file states, or else what the options give."""
        given = self._given.get(quantity)
        self.applied.add(quantity)
        if stated is None:
            return given
        try:
            unit = _unit(str(stated), quantity)
        except InputError as error:
            if given is None:
                option = "stress_unit" if quantity == "stress" else "units"
                raise InputError(f"the file's unit {error}. The {option} option replaces it.") from error
            return given
        if given is not None and abs(given.size / unit.size - 1) > 1e-6:
            self.overruled.add(quantity)
        return unit

    def _results(self, atoms: Atoms, stated: dict[str, Any], length: Unit) -> dict[str, Any]:
        found = {
            label: [key for key in keys if key in (atoms.arrays if label == "forces" else atoms.info)]
            for label, keys in self.keys.items()
        }

        def unit_of(label: str) -> Unit | None:
            names = [f"{name}_unit" for name in (*found[label][:2], label, label.removesuffix("s"))]
            return self._unit_of(label, next((stated[n.lower()] for n in names if n.lower() in stated), None))

        energy = unit_of("energy") or _unit("eV", "energy")
        results: dict[str, Any] = {}
        for label, keys in found.items():
            if not keys:
                continue
            key = keys[0]
            if len(keys) > 1 and keys[1].lower() == key.lower():
                raise InputError(
                    f"both {key} and {keys[1]} are there. Choose one with the {label}_key option."
                )
            values = finite_numbers((atoms.arrays if label == "forces" else atoms.info)[key], key)
            if label == "energy" and values.size == 1:
                unit = energy
                results["energy"] = results["free_energy"] = values.item() * unit.size
                if len(keys) > 1:
                    results["energy"] = finite_numbers(atoms.info[keys[1]], keys[1]).item() * unit.size
            elif label == "forces" and values.shape == (len(atoms), 3):
                unit = unit_of(label) or Unit(f"{energy.name}/{length.name}", energy.size / length.size)
                results["forces"] = values * (-unit.size if "grad" in key.lower() else unit.size)
            elif label == "stress" and values.size in (6, 9):
                # A molecule has no stress, whatever placeholder its writer put there.
                if not atoms.pbc.any() or not (volume := abs(np.linalg.det(atoms.cell.array))):
                    continue
                virials = [key for key in keys if "virial" in key.lower() and "stress" not in key.lower()]
                per_virial = Unit(energy.name, -energy.size / volume)
                derived = Unit(f"{energy.name}/{length.name}³", energy.size / length.size**3)
                unit = per_virial if key in virials else unit_of(label) or derived
                results["stress"] = voigt(values) * unit.size
                if virials and key not in virials and np.size(atoms.info[virials[0]]) in (6, 9):
                    other = voigt(finite_numbers(atoms.info[virials[0]], virials[0])) * per_virial.size
                    if self._prefers_virial(key, results["stress"], virials[0], other):
                        key, unit, results["stress"] = virials[0], per_virial, other
            else:
                raise InputError(f"{key} has shape {values.shape}, which cannot be the {label}")
            self.used[label, key, unit.name] = None
        return results

    def _prefers_virial(self, key: str, stress: np.ndarray, virial: str, other: np.ndarray) -> bool:
        """Given the (6,) stress in eV/Å³ that each of two keys makes."""
        if not other.any() or abs(stress - other).max() <= 1e-5 + 0.01 * abs(other).max():
            return False
        # All programs agree on the sign of a virial. GPUMD's "stress" is a pressure, with a kinetic part.
        is_pressure = bool(stress @ other < 0)
        if is_pressure:
            self.doubt = f"{key} has the opposite sign to the stress that {virial} gives, so {virial} is used"
        else:
            self.doubt = f"{key} differs from the stress that {virial} gives, and is used"
        return is_pressure


def _unit_keys(atoms: Atoms) -> list[str]:
    return [key for key in atoms.info if key.lower().endswith(("_unit", "_units"))]
