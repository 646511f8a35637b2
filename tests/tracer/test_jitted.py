"""Code under numba is traced through its Python source."""

import numpy as np
import pytest
from ase import Atoms

import mlpot
from mlpot.tracer import context
from tests.helpers import evaluate, silicon_carbide
from tests.tracer.tracing import agrees

numba = pytest.importorskip("numba")


@numba.njit
def well(r):
    return r**-2 - numba.float64(r)


@numba.vectorize
def softened(r):
    return r * r if r < 0.5 else r - 0.25


@numba.njit
def add_wells(x, out):
    for i in numba.prange(len(x)):
        out[i] += well(x[i].sum())


@numba.njit
def calls_others(x):
    out, parts = np.zeros(len(x), numba.float64), numba.typed.List.empty_list(numba.float64)
    add_wells(x, out)
    parts.append(well(x[0, 0]) if x[0, 0] > 0.5 else softened(x[0, 0]))
    return out * parts[0]


@numba.experimental.jitclass([("stiffness", numba.float64), ("center", numba.float64[:])])
class Trap:
    def __init__(self, stiffness):
        self.stiffness, self.center = stiffness, np.ones(3)

    @property
    def half(self):
        return self.stiffness / 2

    def energy(self, x):
        return self.half * ((x - self.center) ** 2).sum()


def test_jitted_functions_that_call_each_other_and_write_to_arguments():
    agrees(lambda x: (calls_others(x), softened(x)), 0, graph="required")


def test_a_jitted_class_is_traced_and_watched(without_inductor):
    trap, atoms = Trap(2.0), silicon_carbide()
    agrees(lambda x: Trap(x[0, 0]).energy(x) + trap.energy(x), 0, graph="required")
    assert mlpot.check(mlpot.wrap(trap.energy), atoms).route == "compiled"
    calculator = mlpot.MLPotCalculator(mlpot.wrap(trap.energy), compile=True)
    for stiffness in (2.0, 3.0):
        trap.stiffness = stiffness
        assert calculator.get_forces(atoms) == pytest.approx(stiffness * (1 - atoms.positions), abs=1e-12)


def test_source_that_no_longer_is_what_was_compiled_is_not_used():
    scale = 1.0
    function, atoms = numba.njit(lambda x: scale * (x[0, 0] - x[1, 0]) ** 2), silicon_carbide()
    function(atoms.positions)
    scale = 2.0
    with pytest.warns(UserWarning, match="finite differences"):
        forces = evaluate(mlpot.wrap(function), atoms)["forces"]
    assert forces[0, 0] == pytest.approx(2 * (atoms.positions[1, 0] - atoms.positions[0, 0]))


@numba.njit
def cubes(x):
    total = 0.0
    for row in x:
        total += (row**3).sum()
    return total


def test_source_that_is_too_long_to_trace_is_not_refused(monkeypatch):
    monkeypatch.setattr(context, "MAXIMUM_OPERATIONS", 5)
    atoms = Atoms("H101", np.random.default_rng(0).uniform(0, 9, (101, 3)))
    with pytest.warns(UserWarning, match="finite differences"):
        forces = evaluate(mlpot.wrap(cubes), atoms)["forces"]
    assert forces == pytest.approx(-3 * atoms.positions**2, abs=1e-4)
