"""Structures and potentials for the tests of `mlpot.validate`."""

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import CalculationFailed
from ase.calculators.lj import LennardJones

from mlpot.validation.subject import Subject
from tests.helpers import ARGON

CUTOFF = 8.5


def argon():
    return bulk("Ar", a=5.26)


def argon_cluster():
    """A tetrahedron, in which every pair is at the bottom of its well."""
    corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    return Atoms("Ar4", corners * 2 ** (1 / 6) * ARGON["sigma"] / 8**0.5)


def copper_gold():
    atoms = bulk("Cu", a=3.72, cubic=True)
    atoms.symbols[0] = "Au"
    return atoms


def eager(potential):
    return Subject(potential, False)


def failures(checks):
    return [check.finding for check in checks if check.status == "failed"]


class Argon(LennardJones):
    """ASE's own, shifted. It fails where `refuses` says so, and its forces or stress may be wrong."""

    def __init__(self, refuses=None, force_factor=1.0, stress_factor=1.0, epsilon=ARGON["epsilon"]):
        super().__init__(sigma=ARGON["sigma"], epsilon=epsilon, rc=CUTOFF)
        self.refuses, self.factors = refuses, {"forces": force_factor, "stress": stress_factor}

    def calculate(self, atoms=None, properties=None, system_changes=()):
        if self.refuses and self.refuses(atoms):
            raise CalculationFailed("no <b>convergence</b>")
        super().calculate(atoms, properties, system_changes)
        for name in self.factors.keys() & self.results.keys():
            self.results[name] = self.results[name] * self.factors[name]
