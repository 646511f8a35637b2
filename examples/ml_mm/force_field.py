"""The MM part: a toy force field in eV and Å. Each molecule has a tag of its own, and the solute's is 1."""

import numpy as np

import mlpot

SOLUTE = 1
COULOMB = 14.399645  # eV Å / e²
# Lennard-Jones sigma and epsilon by atomic number. Hydrogen has none.
LENNARD_JONES = {1: (1.0, 0.0), 6: (3.4, 0.0047), 8: (3.15, 0.0066), 17: (4.4, 0.0043)}


def between_molecules(atoms):
    """Lennard-Jones and Coulomb energy of all pairs that are not in one molecule."""
    tags, charges, positions = atoms.get_tags(), atoms.get_initial_charges(), atoms.get_positions()
    first, second = np.nonzero(tags[:, None] < tags)
    sigma, epsilon = np.array([LENNARD_JONES[number] for number in atoms.numbers]).T
    r = np.linalg.norm(positions[first] - positions[second], axis=1)
    sixth = ((sigma[first] + sigma[second]) / (2 * r)) ** 6
    depths = np.sqrt(epsilon[first] * epsilon[second])
    return np.sum(4 * depths * sixth * (sixth - 1) + COULOMB * charges[first] * charges[second] / r)


def within_waters(positions, numbers):
    """Harmonic bonds and angles. It takes every oxygen and the next two atoms for a water molecule."""
    oxygens = np.flatnonzero(numbers == 8)
    left, right = positions[oxygens + 1] - positions[oxygens], positions[oxygens + 2] - positions[oxygens]
    a, b = np.linalg.norm(left, axis=1), np.linalg.norm(right, axis=1)
    angles = np.arccos(np.sum(left * right, axis=1) / (a * b))
    return np.sum(20 * ((a - 0.96) ** 2 + (b - 0.96) ** 2) + 2 * (angles - np.radians(104.5)) ** 2)


def solvent():
    """`within_waters` must not see the solute, whose oxygen it would take for a water's."""
    return mlpot.Subset(mlpot.wrap(within_waters), tags=SOLUTE, invert=True)
