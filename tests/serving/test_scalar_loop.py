"""Wrapped functions of all the positions, served from scalar graphs, against their own finite differences."""

import numpy as np
import pytest
import scipy.special
import torch
from ase import Atoms
from ase.calculators.fd import calculate_numerical_stress

import mlpot
from mlpot.compiler.scalar import slopes
from mlpot.core.graphs import TermGraphs
from mlpot.errors import CompileError, InputError, NotOneGraphError
from mlpot.serving import scalar_loop
from mlpot.wrapping import verifier
from tests.helpers import numerical_gradient

pytestmark = pytest.mark.filterwarnings("ignore:.*(eager mode|sheared|by zero|finite differences)")


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """With no Inductor to fall back on, and with no second comparison to mend a wrong step."""

    def refuse(*_):
        raise NotOneGraphError("it is left to Inductor")

    monkeypatch.setattr(TermGraphs, "_compile", refuse)
    monkeypatch.setattr(verifier, "RECHECK_RATIO", 1e9)


def frame(seed=0, count=6):
    return Atoms(f"Cu{count}", np.random.default_rng(seed).uniform(0, 4, (count, 3)), cell=[4, 4.5, 5])


def distances(x):
    i, j = np.triu_indices(len(x), 1)
    return np.linalg.norm(x[i] - x[j], axis=1)


def assert_right(calculator, function, atoms):
    assert calculator.get_potential_energy(atoms) == pytest.approx(function(atoms.get_positions()), rel=1e-11)
    expected = -numerical_gradient(function, atoms.positions)
    assert calculator.get_forces(atoms) == pytest.approx(expected, rel=1e-6, abs=1e-6)


def runner_of(calculator):
    return calculator.evaluator.runners[0]


def dense(x):
    r = np.sqrt(((x[:, None] - x) ** 2).sum(-1))
    return np.where(r > 0, 1 / r, 0).sum() + np.exp(-r).sum()


def lowest_state(x):
    vectors = np.linalg.eigh(np.exp(-((x[:, None] - x) ** 2).sum(-1) / 9))[1]
    return np.sum(vectors[:, -1] ** 4)


@pytest.mark.parametrize(
    "function",
    [
        dense,
        lowest_state,
        lambda x: np.sum(np.abs(np.exp(1j * x).sum(0)) ** 2),
        lambda x: np.sum(scipy.special.jv(2, distances(x))),
        lambda x: np.sum(np.sort(distances(x))[:4] ** 2),
    ],
)
def test_one_plan_serves_all_geometries_and_the_code_is_not_run_again(function, monkeypatch):
    calculator = mlpot.MLPotCalculator(mlpot.wrap(function), compile=True)
    assert_right(calculator, function, frame())
    monkeypatch.setattr(runner_of(calculator), "_in_torch", None)
    for seed in (1, 2):
        assert_right(calculator, function, frame(seed))
    assert runner_of(calculator).route().backend == "compiled" and runner_of(calculator).compilations == 1


def in_cell(x, cell):
    return np.sum(np.cos(2 * np.pi * x @ np.linalg.inv(cell) + 1)) / np.linalg.det(cell) + np.sum(x[0] * x[1])


def in_box(x, box):
    return np.sum(np.cos(2 * np.pi * x / box)) * box[0] + np.sum(x[0] * x[1])


@pytest.mark.parametrize(("function", "parts"), [(in_cell, 6), (in_box, 3)])
def test_stress_follows_the_positions_and_the_cell(function, parts):
    potential, atoms = mlpot.wrap(function), frame()
    atoms.pbc, calculator = True, mlpot.MLPotCalculator(potential, compile=True)
    for step in range(4):
        atoms.rattle(0.1, seed=step)
        atoms.cell *= 1.1 if step == 2 else 1
        atoms.calc = mlpot.MLPotCalculator(potential, compile=False)
        expected = calculate_numerical_stress(atoms, 1e-5)[:3] if parts == 6 else atoms.get_stress()[:3]
        stress = calculator.get_stress(atoms)
        assert stress[:3] == pytest.approx(expected, abs=1e-7) and stress == pytest.approx(atoms.get_stress())
        assert np.count_nonzero(stress) == parts
    assert runner_of(calculator).route().backend == "compiled" and runner_of(calculator).compilations == 1


def test_each_atom_s_energy_and_a_changed_weight():
    def energies(x, numbers, stiffness=2.0):
        return stiffness * numbers * np.sum(x**2, axis=1)

    calculator = mlpot.MLPotCalculator(mlpot.wrap(energies, trainable=["stiffness"]), compile=True)
    for seed, stiffness in enumerate([2.0, 2.0, 5.0, 5.0]):
        with torch.no_grad():
            runner_of(calculator).term.fitted_stiffness.fill_(stiffness)
        atoms = frame(seed)
        atoms.numbers[0] += seed == 3
        expected = energies(atoms.positions, atoms.numbers, stiffness)
        assert calculator.get_property("energies", atoms) == pytest.approx(expected)


def counted(x):
    """The number of its terms comes from a position."""
    return sum(np.sin(k * x).sum() for k in range(1, 2 + int(x[0, 0])))


def test_a_failed_guard_records_again_and_earlier_plans_are_kept():
    calculator, counts = mlpot.MLPotCalculator(mlpot.wrap(counted), compile=True), []
    for seed, place in enumerate([0.5, 0.6, 1.5, 1.6, 0.5, 1.5]):
        (atoms := frame(seed)).positions[0, 0] = place
        assert_right(calculator, counted, atoms)
        counts.append(runner_of(calculator).compilations)
    assert counts == [1, 1, 2, 2, 2, 2] and runner_of(calculator).route().backend == "compiled"


def test_guards_that_fail_at_every_step_end_the_recording():
    calculator = mlpot.MLPotCalculator(mlpot.wrap(counted), compile=True)
    for step in range(16):
        (atoms := frame()).positions[0, 0] = step + 0.5
        assert calculator.get_potential_energy(atoms) == pytest.approx(counted(atoms.positions))
    assert runner_of(calculator).route().backend == "eager" and runner_of(calculator).compilations < 14


def test_a_wrong_plan_is_never_used(monkeypatch):
    monkeypatch.setitem(slopes._SLOPES, "exp", (lambda y, x: y * 1.0001,))
    calculator = mlpot.MLPotCalculator(mlpot.wrap(dense), compile=True)
    assert_right(calculator, dense, frame())
    assert runner_of(calculator).route().backend == "eager"


def test_equal_eigenvalues_leave_the_plan_for_that_step():
    def energy(x):
        return np.sum(np.linalg.eigh(np.diag(x[0]) + 1e-12 * x[1, 0])[1][:, 0] ** 4) + np.sum(x**2)

    calculator, atoms = mlpot.MLPotCalculator(mlpot.wrap(energy), compile=True), frame()
    calculator.get_forces(atoms)
    assert runner_of(calculator).route().backend == "compiled"
    atoms.positions[0] = 1, 1 + 1e-9, 3
    with pytest.warns(UserWarning, match="no finite exact derivative"):
        calculator.get_forces(atoms)


def test_bad_positions_are_refused_after_quick_steps():
    calculator = mlpot.MLPotCalculator(mlpot.wrap(lambda x: np.sum(1 / distances(x[1:]))), compile=True)
    for first, second, message in [(np.nan, 1, "NaN|finite"), (0, 2, "same point")]:
        calculator.get_forces(frame(1)), calculator.get_forces(atoms := frame())
        atoms.positions[0], atoms.positions[1] = first, atoms.positions[second]
        with pytest.raises(InputError, match=message):
            calculator.get_forces(atoms)


def test_auto_waits_until_a_plan_pays(monkeypatch):
    monkeypatch.setattr(scalar_loop, "INTERPRETER_SECONDS", 2**-20)
    monkeypatch.setattr(scalar_loop, "PLAN_SECONDS", 2**-20)
    calculator, routes = mlpot.MLPotCalculator(mlpot.wrap(dense)), []
    for seed in range(6):
        calculator.get_forces(frame(seed))
        routes.append(runner_of(calculator).route().backend)
    assert routes == ["eager"] * 4 + ["compiled"] * 2


def test_with_no_compiler_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("MLPOT_CACHE", str(tmp_path))
    with pytest.raises(CompileError, match="no C.. compiler"):
        mlpot.MLPotCalculator(mlpot.wrap(dense), compile=True).get_forces(frame())
