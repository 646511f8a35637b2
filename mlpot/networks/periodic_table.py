"""What is known of each element before any data are seen."""

from collections.abc import Sequence

import numpy as np
from ase.data import covalent_radii
from ase.data.cohesive_energies import cohesive_energy_kittel2005
from ase.units import kcal, mol

from mlpot.errors import InputError

_LAST_ELEMENT = 118
_NOBLE_GASES = (2, 10, 18, 36, 54, 86, 118)
# In eV per atom, where Kittel's table has gaps.
_OTHER_COHESIVE_ENERGIES = {1: 51.63 * kcal / mol, 2: 0.001, 85: 1.0, 87: 0.8, 91: 5.9, 118: 0.2}
_GUESSED_COHESIVE_ENERGY = 3.0
# Pauling's scale, by periods. A dash is unknown.
_ELECTRONEGATIVITIES = """
    2.20 -
    0.98 1.57 2.04 2.55 3.04 3.44 3.98 -
    0.93 1.31 1.61 1.90 2.19 2.58 3.16 -
    0.82 1.00 1.36 1.54 1.63 1.66 1.55 1.83 1.88 1.91 1.90 1.65 1.81 2.01 2.18 2.55 2.96 -
    0.82 0.95 1.22 1.33 1.60 2.16 1.90 2.20 2.28 2.20 1.93 1.69 1.78 1.96 2.05 2.10 2.66 -
    0.79 0.89 1.10 1.12 1.13 1.14 1.15 1.17 - 1.20 1.20 1.22 1.23 1.24 1.25 1.10
              1.27 1.30 1.50 1.70 1.90 2.20 2.20 2.28 2.54 2.00 1.62 1.80 2.02 - - -
    - - - 1.30 - 1.38
"""

Numbers = Sequence[int] | np.ndarray


def cohesive_energies(numbers: Numbers) -> np.ndarray:
    """(elements,) in eV per atom: what it takes to turn each element's standard state into free atoms.

    The figures are those of Kittel's Introduction to Solid State Physics, as `ase.data.cohesive_energies` has
    them: for the solid at 0 K, which for N, O and the halogens is close to half the molecule's bond energy.
    That of H is the atom's enthalpy of formation in `ase.data.g2_1`. He, At, Fr, Pa and Og are estimated from
    their neighbors. Any other number gets 3 eV, among them 0, Pm and the elements after Cm.
    """
    known = {number: value for number, value in enumerate(cohesive_energy_kittel2005) if value is not None}
    known |= _OTHER_COHESIVE_ENERGIES
    return np.array([known.get(int(number), _GUESSED_COHESIVE_ENERGY) for number in numbers], np.float64)


def element_descriptors(numbers: Numbers) -> np.ndarray:
    """(elements, 16), without units, and alike for elements that behave alike.

    The columns are the covalent radius, period, electronegativity, cohesive energy and log Z; the s, p, d and
    f electrons beyond the last noble gas; how open the p and d shells are; whether it is a noble gas; and
    four waves along the groups. Each has a mean of 0 and a variance of 1 over the elements 1 to 118, whatever
    `numbers` are. The number 0, which is no element, gets that mean.
    """
    every = np.arange(1, _LAST_ELEMENT + 1)
    periods, is_noble = np.searchsorted(_NOBLE_GASES, every) + 1, np.isin(every, _NOBLE_GASES)
    (s, p, d, f), groups = _valence_electrons().T, _groups()
    waves = [np.cos(order * np.pi * (groups - 0.5) / 18) for order in (1, 2, 3, 4)]
    measured = covalent_radii[every], electronegativities(every), cohesive_energies(every)
    shells = s, p, d, f, p * (6 - p), d * (10 - d), is_noble
    table = np.column_stack([measured[0], periods, *measured[1:], np.log(every), *shells, *waves])
    return np.vstack([np.zeros(table.shape[1]), (table - table.mean(0)) / table.std(0)])[_rows(numbers)]


def _rows(numbers: Numbers) -> np.ndarray:
    rows = np.asarray(numbers, np.int64)
    if unknown := [number for number in rows.tolist() if not 0 <= number <= _LAST_ELEMENT]:
        raise InputError(f"atomic numbers go from 0 to {_LAST_ELEMENT}, so there is no element {unknown[0]}")
    return rows


def _groups() -> np.ndarray:
    """(118,). The f block counts as group 3, and helium stands above neon."""
    s, p, d, f = _valence_electrons().T
    is_noble = np.isin(np.arange(1, _LAST_ELEMENT + 1), _NOBLE_GASES)
    return np.where(is_noble, 18, s + p + np.where(p > 0, 10, np.maximum(d, f > 0)))


def _valence_electrons() -> np.ndarray:
    """(118, 4): the s, p, d and f electrons of each element beyond the noble gas before it."""
    # The Madelung rule: subshells fill in the order of n + l, and then of n.
    subshells = sorted((n + degree, n, degree) for n in range(1, 8) for degree in range(min(n, 4)))
    order = [degree for *_, degree in subshells for _ in range(4 * degree + 2)]
    cores = (max(gas for gas in (0, *_NOBLE_GASES) if gas <= index) for index in range(_LAST_ELEMENT))
    return np.array([np.bincount(order[core : index + 1], minlength=4) for index, core in enumerate(cores)])


def electronegativities(numbers: Numbers) -> np.ndarray:
    """Pauling's, from the Magpie tables in matminer. The number 0 gets their mean.

    An unknown one is that of the nearest known element in its group, or for a noble gas a halogen's.
    """
    known = {index: float(word) for index, word in enumerate(_ELECTRONEGATIVITIES.split()) if word != "-"}
    values = []
    for index, group in enumerate(groups := _groups()):
        alike = (other for other in known if groups[other] == min(group, 17))
        values.append(known[min((abs(other - index), other) for other in alike)[1]])
    return np.array([np.mean(values), *values])[_rows(numbers)]
