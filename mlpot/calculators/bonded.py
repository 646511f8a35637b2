"""A bonded force field for molecules in open space, in kcal/mol, Å, degrees and elementary charges.

    E = sum_bonds k (r - r0)^2 + sum_angles k (theta - theta0)^2 + sum_torsions k (1 + cos(n phi - phase))
      + sum_pairs 4 epsilon ((sigma / r)^12 - (sigma / r)^6) + q_i q_j / (4 pi epsilon_0 r)

This is AMBER's form, whose harmonic terms have no factor 1/2: Cornell et al., J. Am. Chem. Soc. 117, 5179
(1995). sigma mixes by the arithmetic mean, and epsilon by the geometric one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import dijkstra

COULOMB = 332.0637133  # kcal/mol Å / e^2


class Atom(NamedTuple):
    charge: float  # e
    sigma: float  # Å
    epsilon: float  # kcal/mol


class Bond(NamedTuple):
    atoms: tuple[int, int]
    stiffness: float  # kcal/mol/Å^2
    length: float  # Å


class Angle(NamedTuple):
    atoms: tuple[int, int, int]  # the vertex is in the middle
    stiffness: float  # kcal/mol/rad^2
    angle: float  # degrees


class Torsion(NamedTuple):
    """One cosine. List the same atoms again for more; they need not be bonded, so impropers fit too."""

    atoms: tuple[int, int, int, int]
    amplitude: float  # kcal/mol
    periodicity: int
    phase: float  # degrees, with the dihedral angle 0 for cis and signed as by IUPAC


class Topology(NamedTuple):
    """Each atom's parameters, in the order of the positions, and terms that count atoms from 0."""

    atoms: Sequence[Atom]
    bonds: Sequence[Bond] = ()
    angles: Sequence[Angle] = ()
    torsions: Sequence[Torsion] = ()


class BondedForceField:
    """The energy of a `topology`, with no cutoff.

    Atoms one or two bonds apart have no pair energy, and those three bonds apart have it scaled, by default
    as in AMBER. In a ring, the shortest way counts.
    """

    def __init__(
        self, topology: Topology, lennard_jones_14_scale: float = 0.5, coulomb_14_scale: float = 1 / 1.2
    ) -> None:
        self.size = len(topology.atoms)
        self.bonds = _atom_indices(topology.bonds, 2, self.size)
        self.bond_stiffness = np.array([bond.stiffness for bond in topology.bonds], dtype=float)
        self.rest_lengths = np.array([bond.length for bond in topology.bonds], dtype=float)
        self.angles = _atom_indices(topology.angles, 3, self.size)
        self.angle_stiffness = np.array([angle.stiffness for angle in topology.angles], dtype=float)
        self.rest_angles = np.radians([angle.angle for angle in topology.angles])
        self.torsions = _atom_indices(topology.torsions, 4, self.size)
        self.amplitudes = np.array([torsion.amplitude for torsion in topology.torsions], dtype=float)
        self.periodicities = np.array([torsion.periodicity for torsion in topology.torsions], dtype=float)
        self.phases = np.radians([torsion.phase for torsion in topology.torsions])

        charges, sigma, epsilon = np.array(topology.atoms, dtype=float).reshape(self.size, 3).T
        if (sigma < 0).any() or (epsilon < 0).any():
            raise ValueError("an atom's sigma and epsilon must not be negative")
        bonded = np.zeros((self.size, self.size))
        bonded[self.bonds[:, 0], self.bonds[:, 1]] = 1
        bonds_between = dijkstra(bonded, directed=False, limit=3)
        first, second = np.nonzero(np.triu(bonds_between >= 3))
        scaled = bonds_between[first, second] == 3
        self.pairs = np.column_stack([first, second])
        self.sigma = (sigma[first] + sigma[second]) / 2
        self.epsilon = np.sqrt(epsilon[first] * epsilon[second]) * np.where(scaled, lennard_jones_14_scale, 1)
        self.charge_products = charges[first] * charges[second] * np.where(scaled, coulomb_14_scale, 1)

    def energy(self, positions: np.ndarray) -> float:
        """The total energy in kcal/mol of (atoms, 3) `positions` in Å."""
        return sum(self.terms(positions).values())

    def terms(self, positions: np.ndarray) -> dict[str, float]:
        """The parts of `energy`: bonds, angles, torsions, lennard_jones and coulomb."""
        if positions.shape != (self.size, 3):
            raise ValueError(f"the topology needs positions of shape ({self.size}, 3), not {positions.shape}")
        stretch = _distances(positions[self.bonds]) - self.rest_lengths
        bend = _angles(positions[self.angles]) - self.rest_angles
        twist = self.periodicities * _dihedrals(positions[self.torsions]) - self.phases
        r = _distances(positions[self.pairs])
        sixth = (self.sigma / r) ** 6
        return {
            "bonds": (self.bond_stiffness * stretch**2).sum(),
            "angles": (self.angle_stiffness * bend**2).sum(),
            "torsions": (self.amplitudes * (1 + np.cos(twist))).sum(),
            "lennard_jones": (4 * self.epsilon * sixth * (sixth - 1)).sum(),
            "coulomb": COULOMB * (self.charge_products / r).sum(),
        }


def _atom_indices(terms: Sequence[Bond | Angle | Torsion], width: int, size: int) -> np.ndarray:
    """The (terms, width) atoms of `terms`, checked against the `size` of the topology."""
    for term in terms:
        if len(term.atoms) != width or len(set(term.atoms).intersection(range(size))) != width:
            raise ValueError(f"{term} needs {width} different atoms from 0 to {size - 1}")
    return np.array([term.atoms for term in terms], dtype=int).reshape(-1, width)


def _distances(points: np.ndarray) -> np.ndarray:
    """From (terms, 2, 3) points."""
    return np.linalg.norm(points[:, 1] - points[:, 0], axis=1)


def _angles(points: np.ndarray) -> np.ndarray:
    """In radians, from (terms, 3, 3) points. arccos would lose half the digits near a straight angle."""
    left, right = points[:, 0] - points[:, 1], points[:, 2] - points[:, 1]
    return np.arctan2(np.linalg.norm(np.cross(left, right), axis=1), (left * right).sum(axis=1))


def _dihedrals(points: np.ndarray) -> np.ndarray:
    """In radians, from (terms, 4, 3) points."""
    before, axis, after = (points[:, step + 1] - points[:, step] for step in range(3))
    front, back = np.cross(before, axis), np.cross(axis, after)
    return np.arctan2(np.linalg.norm(axis, axis=1) * (before * back).sum(axis=1), (front * back).sum(axis=1))
