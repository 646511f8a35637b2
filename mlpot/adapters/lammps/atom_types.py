"""Which element each LAMMPS atom type is. LAMMPS itself knows only numbers and masses."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ase.data import atomic_masses, atomic_numbers, chemical_symbols

from mlpot.data.formats.common import errors_at, open_text
from mlpot.errors import InputError

# Masses are often typed with three digits.
_MASS_TOLERANCE = 0.01
# Beyond plutonium, the table's masses are whole numbers that several elements share.
_USUAL_ELEMENTS = range(1, 95)


def elements_of_types(named: Sequence[str], data: Path | None, known: Sequence[int] | None) -> list[str]:
    """The words of `pair_coeff`: those `named`, which must agree with the `data` file; or the file's.

    With neither, they are the `known` atomic numbers of the potential, and a warning says what must match.
    """
    for symbol in (symbol for symbol in named if symbol not in chemical_symbols):
        raise InputError(f"--elements takes chemical symbols, and {symbol!r} is none")
    if data is not None:
        with errors_at(data):
            return _agreeing(named, _read_types(data, known))
    symbols = list(named) or [chemical_symbols[number] for number in known or ()]
    if not symbols:
        raise InputError("name the element of each LAMMPS atom type, as in --elements Si C, or give --data")
    if not named and len(symbols) > 1:
        warnings.warn(
            f"the order {' '.join(symbols)} is a guess, and must match the atom types of your data file, or "
            f"every energy is wrong. ASE numbers types alphabetically: {' '.join(sorted(symbols))}. Give "
            "--data FILE, or --elements",
            stacklevel=2,
        )
    return symbols


def order_comment(symbols: Sequence[str]) -> str:
    """A line for LAMMPS's input."""
    order = ", ".join(f"{kind} = {symbol}" for kind, symbol in enumerate(symbols, 1))
    return f"# pair_coeff must match the order of the data file's atom types: {order}."


def _agreeing(named: Sequence[str], found: Sequence[tuple[str | None, bool]]) -> list[str]:
    if named and len(named) != len(found):
        raise InputError(f"it has {len(found)} atom types, but --elements names {len(named)}")
    for kind, (symbol, is_stated) in enumerate(found, 1):
        if not named and symbol is None:
            raise InputError(
                f"no label, comment or mass in it tells the element of atom type {kind}: give --elements. "
                "ASE numbers types alphabetically unless it has a specorder, and adds masses if masses=True"
            )
        if named and symbol not in (None, named[kind - 1]):
            conflict = f"atom type {kind} is {symbol}{'' if is_stated else ' by its mass'}"
            if is_stated or symbol in named:
                raise InputError(f"{conflict}, but --elements makes it {named[kind - 1]}")
    return list(named) or [str(symbol) for symbol, _ in found]


def _read_types(path: Path, known: Sequence[int] | None) -> list[tuple[str | None, bool]]:
    """Each type's element if the file tells, and whether it does in words."""
    count, section = 0, ""
    labels: dict[str, int] = {}
    masses: dict[str, tuple[float, str]] = {}
    with open_text(path) as stream:
        stream.readline()
        for line in stream:
            text, _, comment = line.partition("#")
            words = text.split()
            if words[1:] == ["atom", "types"]:
                count = int(words[0])
            elif section == "Masses" and len(words) == 2 and re.match(r"[\d.+]", words[1]):
                masses[words[0]] = float(words[1]), comment
            elif words and words[0][0].isupper() and not re.search(r"\s[-+.]?\d", text):
                section = " ".join(words)
            elif section == "Atom Type Labels" and len(words) == 2:
                labels[words[1]] = int(words[0])
    if count < 1:
        raise InputError("it is no LAMMPS data file: no line gives its number of atom types")
    label_of = {kind: label for label, kind in labels.items()}
    by_type = {labels.get(word) or int(word): entry for word, entry in masses.items()}
    return [
        _element(kind, label_of.get(kind, ""), known, *by_type.get(kind, (None, "")))
        for kind in range(1, count + 1)
    ]


def _element(
    kind: int, label: str, known: Sequence[int] | None, mass: float | None, comment: str
) -> tuple[str | None, bool]:
    named = [word for word in (label, *comment.split()[:1]) if word in chemical_symbols[1:]]
    own = element_of_mass(mass, known or ())
    if not named:
        number = own or element_of_mass(mass, _USUAL_ELEMENTS)
        return (chemical_symbols[number] if number else None), False
    # A force field's name for a type may be another element's symbol, as Os is for an oxygen.
    if own and known and atomic_numbers[named[0]] not in known:
        return chemical_symbols[own], False
    if own and not _is_mass_of(mass, atomic_numbers[named[0]]):
        message = (
            f"atom type {kind} is taken for {named[0]}, though it has the mass of {chemical_symbols[own]}"
        )
        warnings.warn(message, stacklevel=2)
    return named[0], True


def _is_mass_of(mass: float | None, number: int) -> bool:
    return mass is not None and abs(mass / atomic_masses[number] - 1) < _MASS_TOLERANCE


def element_of_mass(mass: float | None, candidates: Collection[int]) -> int | None:
    """The atomic number among `candidates` with this mass in u, unless there is none or a close second."""
    if mass is None:
        return None
    misses = sorted((abs(mass - atomic_masses[number]), number) for number in candidates)
    if not misses or not _is_mass_of(mass, misses[0][1]) or (misses[1:] and misses[1][0] < 3 * misses[0][0]):
        return None
    return misses[0][1]


def require_matching_masses(
    masses: Sequence[float], elements: Mapping[int, int], known: Collection[int]
) -> None:
    """Raise if `pair_coeff` has its elements in another order than the masses, and warn of a single odd one.

    Args:
        masses: Of each atom type, from the first.
        elements: The atomic number that `pair_coeff` gives to each type, for those that have been seen.
        known: The atomic numbers that may have been meant.
    """
    by_mass = {kind: element_of_mass(mass, known) for kind, mass in enumerate(masses, 1)}
    for kind, number in elements.items():
        if (meant := by_mass[kind]) in (None, number):
            continue
        message = (
            f"pair_coeff makes atom type {kind} {chemical_symbols[number]}, but its mass of "
            f"{masses[kind - 1]:g} is that of {chemical_symbols[meant or 0]}"
        )
        # One odd mass may be meant, as with an isotope. One that has changed places is not.
        if any(found == number != elements.get(other) for other, found in by_mass.items()):
            order = " ".join(chemical_symbols[found] if found else "?" for found in by_mass.values())
            raise InputError(f"{message}. By the masses, the line should be: pair_coeff * * {order}")
        warnings.warn(message, stacklevel=2)
