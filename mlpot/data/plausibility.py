"""Telling from the physics that a data set is not in eV and Å, or that its forces have the wrong sign."""

from itertools import product
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.units import Hartree

_CENTERS = 32
_IMAGES = np.array(list(product((-1, 0, 1), repeat=3)))
# Covalent radii say nothing about how far apart these sit.
_NOBLE_GASES = (2, 10, 18, 36, 54, 86)
_ADVICE = "If so, give the units option, such as"


class Probe(NamedTuple):
    """One frame's evidence: the bonds from some of its atoms to their nearest neighbors."""

    pairs: np.ndarray  # (bonds,) a code for the two elements
    lengths: np.ndarray  # (bonds,) Å
    stretches: np.ndarray  # (bonds,) length over the sum of covalent radii; NaN where that means nothing
    tensions: np.ndarray  # (bonds,) eV/Å, how the forces pull the two together; NaN without forces
    depth: float  # the energy over an estimate of the all-electron energy; NaN without one


def probe(atoms: Atoms, energy: float, forces: np.ndarray | None) -> Probe:
    numbers, size = atoms.numbers, len(atoms)
    centers = np.arange(0, size, -(-size // _CENTERS))
    vectors = atoms.positions - atoms.positions[centers, None]
    shifts = np.zeros((1, 3))
    if atoms.pbc.any():
        cell = atoms.cell.array * atoms.pbc[:, None]
        vectors -= np.rint(vectors @ np.linalg.pinv(cell)) @ cell
        if size <= _CENTERS:  # in a larger cell, the nearest neighbor is in the nearest image
            shifts = _IMAGES @ cell
    vectors = (vectors[:, :, None] + shifts).reshape(len(centers), -1, 3)
    distances = np.linalg.norm(vectors, axis=2)
    distances[distances < 1e-9] = np.inf
    rows, nearest = np.arange(len(centers)), distances.argmin(axis=1)
    lengths, others = distances[rows, nearest], nearest // len(shifts)
    first, second = numbers[centers], numbers[others]
    stretches = lengths / (covalent_radii[first] + covalent_radii[second])
    # A lone pair of atoms is usually a scan out to dissociation.
    unbonded = np.isin(first, _NOBLE_GASES) | np.isin(second, _NOBLE_GASES) | (size <= 2)
    tensions = np.full(len(centers), np.nan)
    if forces is not None:
        tensions = ((forces[centers] - forces[others]) * vectors[rows, nearest]).sum(axis=1) / (2 * lengths)
    # An atom's total energy is within a few percent of -Z^2.4 / 2 Hartree.
    depth = energy / (-0.5 * Hartree * (numbers**2.4).sum())
    pairs = np.minimum(first, second) * 128 + np.maximum(first, second)
    return Probe(pairs, lengths, np.where(unbonded, np.nan, stretches), tensions, depth)


def doubts(probes: list[Probe], force: float, stress: float) -> list[str]:
    """Warnings, given a typical frame's RMS `force` (eV/Å) and largest `stress` (eV/Å³), or NaN for none."""
    if not probes:
        return []
    pairs, lengths, stretches, tensions = (np.concatenate([p[i] for p in probes]) for i in range(4))
    stretch, depth = median(stretches), median(np.array([p.depth for p in probes]))
    bonded = (stretches < 1.3 * min(stretch, 2)) & np.isfinite(tensions)
    correlation, stiffness = _elasticity(pairs[bonded], lengths[bonded], tensions[bonded])
    bond = median(lengths[bonded])
    messages = []
    if stretch > 1.45 or stretch < 0.25:
        unit, example = ("Bohr", "Hartree,Bohr") if stretch > 1 else ("nm", "kJ/mol,nm")
        messages.append(
            f"Nearest neighbors are {stretch:.2g} times as far apart as in a chemical bond, so the lengths "
            f'may be in {unit}. {_ADVICE} units="{example}".'
        )
    # Stiffness times length squared is about 5 eV in alkali metals, 30 to 60 eV in most bonds, 170 eV in N2.
    rigidity = stiffness * bond**2 if abs(correlation) > 0.5 else np.nan
    if force > 12 or depth > 2 or (rigidity > 250 and force > 3):
        messages.append(
            "The energies or forces are too large for eV and eV/Å, and may be in kcal/mol, kJ/mol or meV. "
            f'{_ADVICE} units="kcal/mol".'
        )
    is_compound = bool((pairs // 128 != pairs % 128).any())
    is_covalent = bond < 1.6 * stretch
    is_total_in_hartree = 1 < depth * Hartree < 1.1 and is_compound
    if (rigidity < (4 if is_covalent else 2.5) or is_total_in_hartree) and not force > 0.2:
        messages.append(
            "The energies or forces are too small for eV and eV/Å, and may be in Hartree or Rydberg. "
            f'{_ADVICE} units="Hartree,Bohr" or units="Hartree,Angstrom".'
        )
    if correlation < -0.45:
        messages.append(
            "The forces stretch long bonds and squeeze short ones, so they may be gradients. If so, add "
            'their unit with a minus sign to the units option, as in units="eV,Angstrom,-eV/Angstrom".'
        )
    # Strongly disturbed structures have large stresses as well as large forces.
    if stress > 0.3 * (1 + np.nan_to_num(force)):
        messages.append(
            f"A typical stress is {stress:.3g} eV/Å³, or {160.2 * stress:.0f} GPa, so the numbers may be in "
            'GPa or kbar, or be virials. If so, give the stress_unit option, such as "GPa", or "-kbar" for '
            "VASP's unit and sign."
        )
    return messages


def median(values: np.ndarray) -> float:
    """Of the finite values; NaN if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if finite.size else np.nan


def _elasticity(pairs: np.ndarray, lengths: np.ndarray, tensions: np.ndarray) -> tuple[float, float]:
    """The correlation of tension with length among bonds of like elements, and the slope's size in eV/Å²."""
    if len(pairs) < 20:
        return np.nan, np.nan
    _, kinds, counts = np.unique(pairs, return_inverse=True, return_counts=True)
    x, y = (values - (np.bincount(kinds, values) / counts)[kinds] for values in (lengths, tensions))
    # Each kind counts alike, or one that mixes single and double bonds would drown the others.
    spreads = np.sqrt(np.bincount(kinds, x * x) / counts)[kinds]
    # Relaxed bonds vary little, and what force is left on them has nothing to do with their length.
    varied = spreads > 0.015
    x, y = x[varied] / spreads[varied], y[varied] / spreads[varied]
    if len(x) < 20 or not y.any():
        return np.nan, np.nan
    return float(x @ y / np.sqrt((x @ x) * (y @ y))), float(abs(x @ y) / (x @ x))
