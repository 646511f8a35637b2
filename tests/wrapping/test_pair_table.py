"""Opaque pair energies as tables, against the same formulas traced, or summed over ASE's neighbor list."""

import os

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.neighborlist import neighbor_list
from scipy.spatial.distance import pdist

import mlpot
from mlpot.calculators import morse
from mlpot.wrapping.pair_table import PairTable
from tests.helpers import evaluate, silicon_carbide, used_kernels

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*does not vanish")]
SETTINGS = {"depth": 1.0}


def hidden(x):
    """Behind a wall that tracing cannot pass."""
    return np.frombuffer(np.asarray(x).tobytes()).reshape(np.shape(x))


def lennard_jones(r):
    return 0.4 * ((1.7 / r) ** 12 - (1.7 / r) ** 6)


SHAPES = {
    "smooth": lennard_jones,
    "Morse": morse.pair_energy,
    "jump": lambda r: np.where(r < 3.1, lennard_jones(r), 0),
    "kink": lambda r: np.abs(r - 2.5) * np.exp(-r),
    "switch": lambda r: lennard_jones(r) * (1 + np.cos(np.pi * np.clip(r - 2.7, 0, 1))),
    "soft end": lambda r: np.maximum(3.3 - r, 0) ** 3,
}


def dimer(distance, symbols="H2"):
    return Atoms(symbols, [[0, 0, 0], [0, 0, distance]])


def assert_exact(calculator, exact, atoms):
    for name, expected in evaluate(exact, atoms).items():
        if name in ("energy", "forces", "stress"):
            assert calculator.get_property(name, atoms) == pytest.approx(expected, abs=1e-8, rel=1e-10)


@pytest.mark.parametrize("shape", SHAPES)
def test_values_and_slopes_at_any_distance(shape):
    table, energy = PairTable(4.0), SHAPES[shape]
    table.add((0, 0), energy, energy)
    r = np.random.default_rng(0).uniform(1.3, 4, 20_000)
    found = table(leaf := torch.tensor(r, requires_grad=True), None, None)
    assert found.detach().numpy() == pytest.approx(energy(r), abs=1e-11, rel=1e-10)
    exact = torch.tensor(r, requires_grad=True)
    mlpot.wrap_pair(energy, 4.0).pair_energy(exact, None, None).sum().backward()
    slopes = torch.autograd.grad(found.sum(), leaf)[0]
    assert slopes.numpy() == pytest.approx(exact.grad.numpy(), abs=1e-8, rel=1e-9)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("shape", ["smooth", "jump"])
def test_it_runs_on_a_kernel_without_calling_the_function_for_each_pair(shape):
    sizes = []

    def energy(r):
        sizes.append(np.size(r))
        return SHAPES[shape](hidden(r))

    calculator = mlpot.MLPotCalculator(mlpot.wrap_pair(energy, 4.0, shift=True), compile=True)
    calculator.get_forces(silicon_carbide())
    before = sum(sizes)
    assert_exact(calculator, mlpot.wrap_pair(SHAPES[shape], 4.0, shift=True), silicon_carbide(3, seed=1))
    assert used_kernels(calculator) and sum(sizes) - before < 400
    ((backend, reason, linear),) = calculator.evaluator.routes()
    assert backend == "compiled" and linear and "spline table" in reason


def test_each_pair_of_elements_has_its_own_and_a_new_element_may_come():
    def energy(x, numbers):
        i, j = np.triu_indices(len(x), 1)
        return np.sum(np.sqrt(numbers[i] * numbers[j]) * np.exp(-pdist(hidden(x))))

    calculator, atoms = mlpot.MLPotCalculator(mlpot.wrap(energy, cutoff=4.0), compile=True), silicon_carbide()
    for number in (14, 32):
        atoms.numbers[0] = number
        i, j, r, vectors = neighbor_list("ijdD", atoms, 4.0)
        pairs, forces = np.sqrt(atoms.numbers[i] * atoms.numbers[j]) * np.exp(-r), np.zeros((len(atoms), 3))
        np.add.at(forces, i, -(pairs / r)[:, None] * vectors)
        assert calculator.get_forces(atoms) == pytest.approx(forces, abs=1e-8)
        assert calculator.get_potential_energy(atoms) == pytest.approx(pairs.sum() / 2, rel=1e-11)
        assert used_kernels(calculator)


def test_below_its_range_the_function_is_called_and_may_refuse():
    def energy(r):
        if np.min(hidden(r)) < 0.05:
            raise ValueError("off the table")
        return np.exp(-hidden(r))

    potential = mlpot.wrap_pair(energy, 4.0)
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    atoms = Atoms("H3", [[0, 0, 0], [0, 0, 0.1], [0, 0, 2]])
    with pytest.warns(UserWarning, match="table lacks, as at 0.1 Å"):
        assert calculator.get_forces(atoms)[0, 2] == pytest.approx(-np.exp(-0.1) - np.exp(-2), abs=1e-8)
    assert mlpot.hessian(potential, dimer(0.1)).ravel()[-1] == pytest.approx(np.exp(-0.1), abs=1e-5)
    with pytest.raises(mlpot.MLPotError, match="off the table"):
        calculator.get_forces(dimer(0.02))


@pytest.mark.parametrize(
    "rough",
    [
        lambda r: np.interp(r, np.linspace(0, 4, 300), np.exp(-np.linspace(0, 4, 300))),
        lambda r: np.exp(-r).round(9),
    ],
)
def test_what_is_not_smooth_keeps_its_finite_differences(rough):
    report = mlpot.check(mlpot.wrap_pair(lambda r: rough(hidden(r)), 4.0), dimer(2.0))
    assert report.ok and report.route == "finite-difference" and "not smooth" in report.reason


def test_a_spike_between_the_samples_is_found_by_the_comparison():
    def energy(r):
        return np.exp(-hidden(r)) + np.exp(-(((hidden(r) - 2.003) / 1e-4) ** 2))

    with pytest.warns(UserWarning):
        results = evaluate(mlpot.wrap_pair(energy, 4.0), dimer(2.003))
    assert results["energy"] == pytest.approx(np.exp(-2.003) + 1)


def depth_now():
    return SETTINGS["depth"]


@pytest.mark.parametrize("compile", [False, True])
def test_a_changed_global_takes_a_new_table(compile, monkeypatch):
    potential = mlpot.wrap_pair(lambda r: np.exp(-hidden(r)) * depth_now(), 4.0)
    potential(mlpot.Batch.from_atoms(dimer(2.0), 4.0))
    monkeypatch.setitem(SETTINGS, "depth", 5.0)
    calculator = mlpot.MLPotCalculator(potential, compile=compile)
    for depth in (5.0, 2.0, 3.0):
        monkeypatch.setitem(SETTINGS, "depth", depth)
        assert calculator.get_forces(dimer(2.0))[1, 2] == pytest.approx(depth * np.exp(-2))


def test_a_change_of_hidden_state_or_of_a_part_of_the_range_is_seen_at_once(monkeypatch):
    def energy(r):
        return float(os.getenv("DEPTH")) * np.exp(-hidden(r)) * (hidden(r) < 3 + SETTINGS["depth"] / 2)

    monkeypatch.setenv("DEPTH", "1")
    calculator = mlpot.MLPotCalculator(mlpot.wrap_pair(energy, 4.0), compile=False)
    assert calculator.get_potential_energy(dimer(3.4)) == pytest.approx(np.exp(-3.4))
    monkeypatch.setenv("DEPTH", "2")
    assert calculator.get_potential_energy(dimer(3.4)) == pytest.approx(2 * np.exp(-3.4))
    monkeypatch.setitem(SETTINGS, "depth", 0.5)
    assert calculator.get_potential_energy(dimer(3.4)) == 0


def test_parameters_are_fitted_without_a_table_and_served_with_one():
    potential = mlpot.wrap_pair(lambda r, a=1.5: np.exp(-hidden(a * r)), 4.0, trainable=["a"])
    batch, (parameter,) = mlpot.Batch.from_atoms(dimer(2.0), 4.0), potential.parameters()
    potential.requires_grad_(False)
    for a in (1.5, 0.5):
        parameter.fill_(a)
        assert potential(batch).sum().item() == pytest.approx(np.exp(-2 * a), rel=1e-11)
        assert potential.verifier.table_reason
    with pytest.warns(UserWarning, match="finite differences"):
        potential.requires_grad_()(batch).sum().backward()
    assert parameter.grad.item() == pytest.approx(-2 * np.exp(-1))
