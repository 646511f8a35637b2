"""The units that a wrapped function or a data file works in."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ase import units

from mlpot.errors import InputError, WrapError

_ENERGIES = {
    "eV": 1.0,
    "meV": 1e-3,
    "kcal/mol": units.kcal / units.mol,
    "kJ/mol": units.kJ / units.mol,
    "J/mol": units.J / units.mol,
    "J": units.J,
    "K": units.kB,
    "cm-1": units.invcm,
    **dict.fromkeys(["Hartree", "Ha", "Eh"], units.Hartree),
    **dict.fromkeys(["Rydberg", "Ry"], units.Rydberg),
}
_LENGTHS = {
    **dict.fromkeys(["Angstrom", "Ang", "A", "Å", "Ångström"], 1.0),
    **dict.fromkeys(["Bohr", "a0"], units.Bohr),
    "nm": units.nm,
    "pm": units.nm / 1000,
    "m": units.m,
}
_PRESSURES = {
    "GPa": units.GPa,
    "MPa": units.GPa / 1000,
    "Pa": units.Pascal,
    **dict.fromkeys(["kbar", "kB"], 1000 * units.bar),
    "bar": units.bar,
    "atm": 101325 * units.Pascal,
}


class Units(NamedTuple):
    energy: float  # in eV
    length: float  # in Å

    @classmethod
    def named(cls, names: Sequence[str | float]) -> "Units":
        if isinstance(names, str) or len(names) != 2:
            raise WrapError(
                f'units must be an energy and a length, as in ("kcal/mol", "Angstrom"), not {names!r}'
            )
        return cls(_size(names[0], _ENERGIES, "energy"), _size(names[1], _LENGTHS, "length"))


def _size(unit: str | float, known: dict[str, float], kind: str) -> float:
    if isinstance(unit, int | float) and 0 < unit < float("inf"):
        return float(unit)
    for name, size in known.items():
        if str(unit).casefold() == name.casefold():
            return size
    raise WrapError(
        f"{unit!r} is not a unit of {kind}: choose from {', '.join(known)}, "
        f"or give its size in {next(iter(known))} as a number"
    )


def unit_size(unit: str | float, quantity: str) -> float:
    """One `unit` of "energy", "length", "forces" or "stress", in eV and Å.

    Forces and stress take a quotient such as Hartree/Bohr or eV/Å^3, and a minus sign for the opposite sign.
    """
    name = str(unit).strip()
    if re.fullmatch(r"\d*\.?\d+(e[-+]?\d+)?", name) and float(name) > 0:
        return float(name)
    if quantity in ("energy", "length"):
        return _size(name, _ENERGIES if quantity == "energy" else _LENGTHS, quantity)
    if name.startswith("-"):
        return -unit_size(name[1:], quantity)
    if quantity == "forces":
        if parts := re.fullmatch(r"(.+)/(.+)", name):
            return unit_size(parts[1], "energy") / unit_size(parts[2], "length")
        raise InputError(f"{unit!r} is not a unit of force, such as Hartree/Bohr")
    if parts := re.fullmatch(r"(.+?)/([^/]+?)(?:(?:\^|\*\*)?3|³|/\2/\2)", name):
        return unit_size(parts[1], "energy") / unit_size(parts[2], "length") ** 3
    for known, size in _PRESSURES.items():
        if name.casefold() == known.casefold():
            return size
    raise InputError(f"{unit!r} is not a unit of stress: choose from {', '.join(_PRESSURES)}, or as eV/Ang^3")


def energy_ratio_hint(ratio: float) -> str:
    """The unit slip, if any, that would make forces `ratio` times too large."""
    for energy in ("eV", "kcal/mol", "kJ/mol", "Hartree", "Rydberg"):
        for length in ("Angstrom", "Bohr", "nm"):
            size = _ENERGIES[energy] / _LENGTHS[length]
            if size != 1 and ratio and min(abs(ratio * size - 1), abs(ratio / size - 1)) < 0.005:
                return f", which is the factor between eV/Angstrom and {energy}/{length}"
    return ""
