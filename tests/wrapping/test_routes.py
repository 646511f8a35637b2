"""Each route, the fall from one to the next, and that none goes stale."""

import ctypes
import os
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.calculator import Calculator, PropertyNotImplementedError
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from scipy.spatial import cKDTree
from scipy.spatial.distance import pdist

import mlpot
from mlpot.calculators import morse
from mlpot.tracer import tables
from mlpot.wrapping import verifier
from tests.helpers import assert_same, evaluate, numerical_gradient, silicon_carbide

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(finite differences|eager mode)")]


def cluster(seed=0, count=6):
    return Atoms(f"Cu{count}", silicon_carbide(2, seed).positions[:count])


def smooth(x):
    return np.sum(morse.pair_energy(pdist(x)))


def opaque(function):
    """The same function behind a wall that tracing cannot pass."""
    return lambda x: function(np.frombuffer(x.tobytes()).reshape(x.shape).copy())


def assert_right(calculator, function, atoms, tolerance=1e-6):
    assert calculator.get_potential_energy(atoms) == pytest.approx(function(atoms.get_positions()), rel=1e-10)
    assert calculator.get_forces(atoms) == pytest.approx(
        -numerical_gradient(function, atoms.positions), abs=tolerance
    )


def route(potential, atoms):
    report = mlpot.check(potential, atoms, compile=False)
    assert report.ok, report
    return report.route


def branches(x):
    return np.sum(x**2) if x[0, 0] > x[1, 0] else np.sum(x**3)


def nearest_by_tree(x):
    return np.sum((x - x[cKDTree(x).query(x, k=2)[1][:, 1]]) ** 2)


@pytest.mark.parametrize(
    "function",
    [
        branches,
        nearest_by_tree,
        lambda x: np.sum(pdist(x)[pdist(x) < 3] ** 2),
        lambda x: np.sum(pdist(x)[np.argsort(pdist(x))[:3]] ** 2),
        lambda x: float(x[0, 0]) * x[1, 1].item() + sum(x[2].tolist()) * int(x[3, 0]),
    ],
)
def test_a_later_geometry_takes_its_own_path(function, without_inductor):
    calculator, atoms = mlpot.MLPotCalculator(mlpot.wrap(function), compile=True), cluster()
    for seed in range(4):
        atoms.positions = np.random.default_rng(seed).uniform(0, 4, (6, 3))
        assert_right(calculator, function, atoms)
    assert calculator.evaluator.members[0].verifier.opaque_reason is None


def test_an_untraceable_branch_met_later_moves_it_to_the_next_route_and_names_the_line():
    def energy(x):
        if x[0, 0] > 5:
            return scipy.special.zeta(x[0, 0] - 3)
        return np.sum(x**2)

    calculator, atoms = mlpot.MLPotCalculator(mlpot.wrap(energy)), cluster()
    assert_right(calculator, energy, atoms)
    atoms.positions += 6
    with pytest.warns(UserWarning, match="finite differences: 36 calls"):
        assert_right(calculator, energy, atoms)
    assert "test_routes.py" in mlpot.check(energy, atoms).reason
    assert "zeta(x[0, 0] - 3)" in calculator.evaluator.members[0].verifier.opaque_reason


class Restraint:
    def __init__(self):
        self.stiffness, self.center, self.calls = 1.0, np.zeros(3), 0

    def energy(self, x):
        self.calls += 1
        return self.stiffness * np.sum((x[0] - self.center) ** 2)


def test_a_changed_attribute_or_array_outdates_the_graph_at_once(without_inductor):
    restraint, atoms = Restraint(), cluster()
    calculator = mlpot.MLPotCalculator(mlpot.wrap(restraint.energy), compile=True)
    counts = []
    for step in range(8):
        atoms.rattle(seed=step)
        assert_right(calculator, restraint.energy, atoms)
        counts.append(calculator.evaluator.runners[0].compilations)
        restraint.stiffness += step == 1
        restraint.center += step > 2
    assert counts == [1, 1, 2, 2, 3, 3, 3, 3]
    assert "keeps changing" in calculator.evaluator.runners[0].policy.obstacle


def test_a_change_that_cannot_be_watched_is_found_by_the_periodic_comparison(without_inductor, monkeypatch):
    atoms = cluster()
    monkeypatch.setenv("STRENGTH", "1")

    def energy(x):
        return int(os.getenv("STRENGTH")) * np.sum(x**2)

    monkeypatch.setattr(verifier, "RECHECK_RATIO", 1e-9)
    calculator = mlpot.MLPotCalculator(mlpot.wrap(energy), compile=True)
    assert_right(calculator, energy, atoms)
    monkeypatch.setenv("STRENGTH", "2")
    atoms.rattle()
    with pytest.warns(UserWarning, match="stopped agreeing"):
        assert_right(calculator, energy, atoms)


def test_comparisons_are_repeated_but_take_under_two_percent_of_the_work():
    calls = []

    def energy(x):
        calls.append(1)
        return np.sum(x**2), -2 * np.frombuffer(x.tobytes())

    calculator, atoms = mlpot.MLPotCalculator(mlpot.wrap(energy, returns="energy,forces")), cluster()
    calculator.get_forces(atoms)
    calls.clear()
    for _ in range(800):
        atoms.positions += 1e-3
        calculator.get_forces(atoms)
    assert 800 < len(calls) < 816


def test_a_new_size_is_compared_again():
    def energy(x):
        return np.sum(x**2) * (2 if len(x) > 6 and type(x) is np.ndarray else 1)

    calculator = mlpot.MLPotCalculator(mlpot.wrap(energy))
    for count in (6, 7):
        assert_right(calculator, energy, cluster(count=count))


def test_a_wrong_derivative_in_the_tracer_is_caught(monkeypatch):
    monkeypatch.setitem(tables.INEXACT_UFUNCS, "exp", lambda x: torch.exp(0.99 * x + 0.01 * x.detach()))
    for potential in (mlpot.wrap_pair(morse.pair_energy, 9.0), mlpot.wrap(smooth)):
        assert_right(mlpot.MLPotCalculator(potential), smooth, cluster())
        assert "disagrees with finite differences" in mlpot.check(potential, cluster()).reason


def test_code_that_remembers_keeps_its_meaning():
    class Remembering:
        reference = last = None

        def tethered(self, x):
            if self.reference is None:
                self.reference = x.copy()
            return np.sum((x - self.reference) ** 2)

        def cached(self, x):
            if self.last is None or not np.array_equal(x, self.last[0]):
                self.last = x.copy(), smooth(x)
            return self.last[1]

    atoms = cluster()
    calculator = mlpot.MLPotCalculator(mlpot.wrap(Remembering().tethered))
    assert calculator.get_potential_energy(atoms) == 0
    atoms.positions += 0.5
    assert calculator.get_forces(atoms) == pytest.approx(-np.ones((6, 3)))
    assert_right(mlpot.MLPotCalculator(mlpot.wrap(Remembering().cached)), smooth, atoms)


def test_equal_eigenvalues_give_no_false_force():
    def energy(x):
        values, vectors = np.linalg.eigh(-np.exp(-np.sum((x[:, None] - x) ** 2, axis=-1) / 4))
        return np.sum((vectors * np.tanh(values) @ vectors.T)[0, 1:] ** 2)

    atoms = molecule("C6H6")[:6]
    atoms.positions = 1.4 * np.array([[np.cos(k * np.pi / 3), np.sin(k * np.pi / 3), 0] for k in range(6)])
    with pytest.warns(UserWarning, match="no finite exact derivative"):
        assert_right(mlpot.MLPotCalculator(mlpot.wrap(energy)), energy, atoms)


def test_a_double_loop_on_2000_atoms_is_refused_before_it_is_ever_run():
    finished = []

    def energy(x):
        total = sum(np.linalg.norm(x[i] - x[j]) ** -6 for i in range(len(x)) for j in range(i))
        finished.append(total)
        return total

    with pytest.raises(mlpot.MLPotError, match="limit of 200,000 array operations.*`cutoff`"):
        evaluate(mlpot.wrap(energy), bulk("Cu", cubic=True).repeat((5, 10, 10)))
    assert not finished


def test_a_function_that_uses_threads_gets_its_forces():
    def energy(x):
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(lambda row: np.exp(-np.linalg.norm(row)), x))

    assert_right(mlpot.MLPotCalculator(mlpot.wrap(energy)), energy, cluster())


def test_an_error_that_the_function_catches_is_not_raised_by_its_graph(without_inductor):
    def energy(x):
        try:
            return np.linalg.cholesky(np.eye(2) * (5 - x[0, 0])).sum()
        except np.linalg.LinAlgError:
            return np.sum(x**2)

    calculator, atoms = mlpot.MLPotCalculator(mlpot.wrap(energy), compile=True), cluster()
    for _ in range(2):
        assert_right(calculator, energy, atoms)
        atoms.positions += 6


def test_c_library(tmp_path):
    source = (
        "double energy(double *x, int n) { double e = 0; while (n--) e += x[n] * x[n] * x[n]; return e; }"
    )
    subprocess.run(
        ["g++", "-xc", "-shared", "-fPIC", "-o", tmp_path / "cubes.so", "-"],
        input=source.encode(),
        check=True,
    )
    library = ctypes.CDLL(str(tmp_path / "cubes.so"))
    library.energy.restype, library.energy.argtypes = (
        ctypes.c_double,
        [np.ctypeslib.ndpointer(), ctypes.c_int],
    )
    potential, atoms = mlpot.wrap(lambda x: library.energy(x, x.size)), cluster()
    assert route(potential, atoms) == "finite-difference"
    assert evaluate(potential, atoms)["forces"] == pytest.approx(-3 * atoms.positions**2, abs=1e-7)


def test_numba_is_opaque_without_source_but_may_supply_indices():
    numba = pytest.importorskip("numba")

    # With `target`, it is a ufunc in machine code alone.
    cube = numba.vectorize(["f8(f8)"], target="parallel")(lambda x: x**3)

    def cubes(x):
        return cube(x).sum()

    @numba.njit
    def outermost(x):
        return np.argsort((x**2).sum(axis=1))[-2:]

    assert route(cubes, cluster()) == "finite-difference"
    assert route(lambda x: np.sum(x[outermost(x)] ** 2), cluster()) == "eager"
    assert evaluate(mlpot.wrap(cubes), cluster())["forces"] == pytest.approx(
        -3 * cluster().positions ** 2, abs=1e-7
    )


def test_subprocess_that_prints_six_decimals_and_is_flat_at_first():
    def energy(x):
        program = f"import math; r = {np.linalg.norm(x[0] - x[1]):.10f}; print('%.6f' % (max(0, 3 - r) ** 4))"
        return float(subprocess.run([sys.executable, "-S", "-c", program], capture_output=True).stdout)

    calculator = mlpot.MLPotCalculator(mlpot.wrap(energy))
    assert not calculator.get_forces(Atoms("H2", [[0, 0, 0], [0, 0, 4]])).any()
    assert calculator.get_forces(Atoms("H2", [[0, 0, 0], [0, 0, 2]]))[1] == pytest.approx([0, 0, 4], abs=2e-3)


def test_single_precision_gets_a_larger_step():
    atoms = cluster()
    forces = evaluate(mlpot.wrap(lambda x: smooth(x.astype(np.float32)).astype(np.float32)), atoms)["forces"]
    assert forces == pytest.approx(-numerical_gradient(smooth, atoms.positions), abs=2e-3)


@pytest.mark.parametrize("distance", [3 - 4e-6, 3.0, 3 + 4e-6])
def test_a_hard_cutoff_within_the_step_gives_no_spike(distance):
    potential = mlpot.wrap(opaque(lambda x: np.sum(np.where(pdist(x) < 3, 1 / pdist(x), 0))))
    forces = evaluate(potential, Atoms("H2", [[0, 0, 0], [0, 0, distance]]))["forces"]
    assert forces[1] == pytest.approx([0, 0, (distance < 3) / 9], abs=1e-5)


def test_opaque_stress_is_found_only_when_asked_for():
    calls, atoms = [], silicon_carbide()

    def energy(positions, cell):
        calls.append(1)
        frame = Atoms(atoms.numbers, np.frombuffer(positions.tobytes()).reshape(-1, 3), cell=cell, pbc=True)
        frame.calc = LennardJones(sigma=1.6, rc=4, smooth=True)
        return frame.get_potential_energy(), frame.get_forces()

    calculator = mlpot.MLPotCalculator(mlpot.wrap(energy, returns="energy,forces"))
    calculator.get_forces(silicon_carbide(seed=1))
    calls.clear()
    calculator.get_forces(atoms)
    assert len(calls) == 1
    expected = LennardJones(sigma=1.6, rc=4, smooth=True).get_stress(atoms)
    assert calculator.get_stress(atoms) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("hide", [opaque, lambda function: function])
@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (2, "wrong sign"),
        (-2 / units.Bohr, "wrong scale or unit: they are 1.89 times.*Bohr"),
        (-2 * 23.0605, "23.06 times.*kcal/mol"),
        (np.array([-2, -2, 0]), "not the derivatives"),
    ],
)
def test_wrong_own_forces_are_refused(hide, factor, message):
    potential = mlpot.wrap(hide(lambda x: (np.sum(x**2), factor * x)), returns="energy,forces")
    with pytest.raises(mlpot.MLPotError, match=message):
        evaluate(potential, cluster())


def test_opaque_pair_functions_of_charges_which_no_table_can_hold():
    def with_slope(r, charges_i, charges_j):
        r = np.frombuffer(r.tobytes())
        return np.exp(-r), -np.exp(-r)

    atoms, exact = silicon_carbide(), mlpot.wrap_pair(lambda r: np.exp(-r), 4.0, shift=True)
    atoms.set_initial_charges(np.ones(len(atoms)))
    for returns, name in (("energy,gradient", "own-forces"), ("energy", "finite-difference")):
        potential = mlpot.wrap_pair(with_slope, 4.0, shift=True, returns=returns)
        assert route(potential, atoms) == name
        assert_same(
            evaluate(potential, atoms), evaluate(exact, atoms), names=("energies", "forces", "stress")
        )
    with pytest.raises(mlpot.MLPotError, match="wrong sign"):
        mlpot.wrap_pair(lambda r: with_slope(r, 1, 1), 4.0, returns="energy,forces")


def copper():
    atoms = bulk("Cu", cubic=True)
    atoms.set_cell(atoms.cell.array @ [[1, 0.03, 0], [0, 1, 0], [0, 0.02, 0.98]], scale_atoms=True)
    atoms.rattle(0.1, seed=0)
    atoms.positions[0] += 3 * atoms.cell[1]
    return atoms


def test_ase_calculator_adds_to_other_terms_and_can_be_saved_and_pickled(tmp_path):
    atoms, pair = copper(), mlpot.wrap_pair(morse.pair_energy, 4.0)
    mlpot.save(mlpot.wrap(EMT(asap_cutoff=True)) + pair, tmp_path / "model")
    loaded = mlpot.MLPotCalculator(tmp_path / "model", trust_code=True)
    atoms.calc, other = EMT(asap_cutoff=True), evaluate(pair, atoms)
    for calculator in (loaded, pickle.loads(pickle.dumps(loaded))):
        for name in ("energy", "forces", "stress"):
            assert calculator.get_property(name, atoms) == pytest.approx(
                atoms.calc.get_property(name, atoms) + other[name], abs=1e-10
            )
    assert route(EMT(), atoms) == "own-forces"


class Magnetic(Calculator):
    implemented_properties = ["energy"]

    def __init__(self, strength=1.0):
        super().__init__()
        self.factor = strength

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms)
        self.results = {
            "energy": self.factor * atoms.get_initial_magnetic_moments() @ atoms.positions[:, 2] ** 2
        }


def test_ase_calculator_without_forces_sees_the_magnetic_moments(tmp_path):
    atoms, calculator = molecule("O2"), mlpot.MLPotCalculator(mlpot.wrap(Magnetic(2.0)))
    for moments in ([1, 1], [1, -3]):
        atoms.set_initial_magnetic_moments(moments)
        assert calculator.get_forces(atoms)[:, 2] == pytest.approx(-4 * atoms.positions[:, 2] * moments)
    with pytest.raises(PropertyNotImplementedError):
        calculator.get_stress(atoms)
    with pytest.raises(mlpot.MLPotError, match="wrap its class"):
        mlpot.save(mlpot.wrap(Magnetic(2.0)), tmp_path / "model")


def test_ase_calculator_with_the_wrong_stress_is_refused():
    class InGigapascal(EMT):
        def calculate(self, *args, **kwargs):
            super().calculate(*args, **kwargs)
            self.results["stress"] = self.results.get("stress", 0) / units.GPa

    with pytest.raises(mlpot.MLPotError, match="stresses.*160.2 times"):
        mlpot.MLPotCalculator(mlpot.wrap(InGigapascal())).get_stress(copper())


def test_opaque_terms_have_second_derivatives_and_parameter_gradients():
    atoms = Atoms("Ar3", [[0, 0, 0], [0, 0, 1.9], [0.3, 1.8, 0.5]])

    def pair(r, sigma):
        return 4 * ((sigma / r) ** 12 - (sigma / r) ** 6)

    found = []
    for potential in (
        mlpot.wrap(LennardJones, params={"sigma": 1.6, "rc": 50.0}, trainable=["sigma"]),
        mlpot.wrap(
            lambda x, sigma: opaque(lambda y: pair(pdist(y), sigma).sum())(x),
            params={"sigma": 1.6},
            trainable=["sigma"],
        ),
        mlpot.wrap_pair(
            lambda r, sigma: pair(np.frombuffer(r.tobytes()), sigma),
            5.0,
            params={"sigma": 1.6},
            trainable=["sigma"],
        ),
        mlpot.wrap_pair(pair, 5.0, params={"sigma": 1.6}, trainable=["sigma"]),
    ):
        batch = mlpot.Batch.from_atoms(atoms, 5.0)
        positions = batch.positions.requires_grad_()
        with warnings.catch_warnings(action="ignore"):
            (gradient,) = torch.autograd.grad(potential(batch).sum(), positions, create_graph=True)
            second = torch.autograd.grad(gradient.square().sum(), [positions, *potential.parameters()])
        found.append(torch.cat([part.flatten() for part in second]).tolist())
    for numerical in found[:3]:
        assert numerical == pytest.approx(found[3], rel=1e-4, abs=1e-4)
