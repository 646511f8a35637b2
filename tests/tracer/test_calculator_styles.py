"""Calculators in the styles that people write them in. Each is recorded, and holds at another geometry."""

import logging
import math
from typing import Protocol

import numpy as np
import pytest
import sympy
import torch
from ase import Atoms
from ase.calculators.calculator import Calculator
from ase.calculators.lj import LennardJones
from ase.geometry import find_mic
from ase.neighborlist import neighbor_list
from ase.parallel import world
from ase.utils.timing import Timer
from scipy import special
from scipy.spatial.distance import pdist

import mlpot
from mlpot.compiler.scalar.graph import record_graph
from tests.compiler.test_scalar_graph import evaluated
from tests.helpers import evaluate, numerical_gradient
from tests.tracer.test_calculators import traced_energy


def structure():
    positions = [[0.3, 0.2, 0.1], [2.3, 1.4, 0.6], [1.1, 2.9, 1.2], [4.7, 1.2, 2.8]]
    return Atoms("Cu2Ni2", positions, cell=[[5, 0, 0], [0.5, 5.2, 0], [0.2, 0.3, 4.8]], pbc=True)


def repulsion(atoms):
    return np.exp(-pdist(atoms.positions)).sum()


class BeforeTheBaseClass:
    """Keeps its last positions and cell, and does nothing while they stay."""

    positions = None

    def get_potential_energy(self, atoms=None, force_consistent=False):
        if self.positions is None or self.has_moved(atoms) or (self.cell != atoms.cell).any():
            self.positions, self.cell, self.energy = atoms.get_positions(), atoms.get_cell(), repulsion(atoms)
        return self.energy

    def has_moved(self, atoms):
        return (self.positions != atoms.get_positions()).any()


class WithTolerance(BeforeTheBaseClass):
    def has_moved(self, atoms):
        return not np.allclose(atoms.positions, self.positions, rtol=0, atol=1e-14)


class OnlyAGetter(Calculator):
    def get_potential_energy(self, atoms=None, force_consistent=False):
        return repulsion(atoms) * (atoms.cell * atoms.cell).sum()


class Plain(Calculator):
    implemented_properties = ("energy",)

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, properties, system_changes)
        self.results["energy"] = self.energy(self.atoms)


class Delegating(Plain):
    inner = LennardJones(sigma=2.0, rc=3.5)

    def energy(self, atoms):
        part = atoms[atoms.symbols == "Cu"] + atoms[3:]
        part.calc = self.inner
        return part.get_potential_energy()


class Talkative(Plain):
    timer = Timer()

    def energy(self, atoms):
        with self.timer("energy"):
            energy = repulsion(atoms) * world.size
        print(f"{energy:.3f}", round(energy, 2), "%g" % energy)  # noqa: UP031
        logging.getLogger(__name__).debug(f"at {atoms.positions}")
        return energy


class MinimumImage(Plain):
    def energy(self, atoms):
        _, far = find_mic(atoms.positions[1:] - atoms.positions[0], atoms.cell)
        return np.exp(-far).sum() + atoms.get_distance(2, 3, mic=True) * atoms.cell.reciprocal()[0, 0]


class Term(Protocol):
    def __call__(self, r): ...


class Decay(Term):
    def __call__(self, r):
        if type(r) is np.ndarray and hasattr(r, "__len__") and not hasattr(r[0], "__len__"):
            return sum(map(self, r))
        return math.exp(-r) if type(r) in (float, np.float64) else 0.0


class OfTerms(Plain):
    r = sympy.Symbol("r")
    terms = Decay(), lambda r, f=sympy.lambdify(r, sympy.erfc(r / 3) / r, "math"): sum(map(f, r))  # noqa: B008

    def energy(self, atoms):
        return sum(term(pdist(atoms.positions)) for term in self.terms)


class Tabulated(Plain):
    table = np.exp(-np.arange(80) / 10)

    def energy(self, atoms):
        place = neighbor_list("d", atoms, 3.5) * 10
        low = np.int32(place)
        return np.sum(self.table[low] + (self.table[low + 1] - self.table[low]) * (place - low))


class Angular(Plain):
    def energy(self, atoms):
        i, vectors = neighbor_list("iD", atoms, 3.5)
        units = vectors / np.linalg.norm(vectors, axis=1)[:, None]
        cosines = np.concatenate([(units[i == k] @ units[i == k].T).ravel() for k in np.unique(i)])
        polynomials = special.eval_legendre(4, cosines) + special.eval_chebyt(3, cosines)
        return np.sum(polynomials + special.eval_gegenbauer(3, 1.5, cosines))


STYLES = [BeforeTheBaseClass, WithTolerance, OnlyAGetter, Delegating, Talkative, MinimumImage, OfTerms]


@pytest.mark.parametrize("style", [*STYLES, Tabulated, Angular])
def test_style(style):
    calculator, atoms = style(), structure()

    def real(positions):
        return calculator.get_potential_energy(Atoms(atoms.symbols, positions, cell=atoms.cell, pbc=True))

    potential = mlpot.wrap(calculator)
    forces = evaluate(potential, atoms)["forces"]
    assert potential.verifier.opaque_reason is None
    assert forces == pytest.approx(-numerical_gradient(real, atoms.positions), abs=1e-6)

    real(atoms.positions)
    start = torch.tensor(np.concatenate([atoms.positions, atoms.cell]))
    graph = record_graph(lambda x: traced_energy(calculator, atoms, x[:4], x[4:]), [start])
    moved = atoms.positions + np.random.default_rng(0).normal(0, 1e-3, (4, 3))
    values = evaluated(graph, torch.tensor(np.concatenate([moved, atoms.cell])))
    assert all(values[node] == value for node, value in graph.guards)
    assert values[int(graph.outputs[0])] == pytest.approx(real(moved), abs=1e-12)
