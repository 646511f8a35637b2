"""A wrong kernel is found when it is first used for something new, whatever the atoms at hand look like."""

import numpy as np
import pytest
from ase.build import bulk

import mlpot
from mlpot.compiler.lanes import cpp
from mlpot.errors import CompileError
from mlpot.kernels import recheck
from mlpot.tracer.tables import elementwise
from tests.helpers import assert_same, evaluate, served, used_kernels


@pytest.fixture(autouse=True)
def no_periodic_comparison(monkeypatch):
    monkeypatch.setattr(recheck.Recheck, "mismatch", lambda *_: None)


@pytest.fixture
def wrong_or(monkeypatch):
    monkeypatch.setitem(cpp.CPP, ("or", "b"), "({0} & {1})")


def alloy(*numbers):
    atoms = bulk("Cu", cubic=True).repeat(2)
    atoms.numbers[: len(numbers)] = numbers
    atoms.rattle(0.01, seed=0)
    return atoms


def by_element(r, numbers_i, numbers_j):
    return (1 + np.maximum(numbers_i == 1, numbers_j == 1)) * np.exp(-r)


def site_by_element(vectors, number, neighbor_numbers):
    return by_element(np.linalg.norm(vectors, axis=1), number, neighbor_numbers).sum() / 2


def by_charge(r, charges_i, charges_j):
    return (1 + np.maximum(charges_i < 0, charges_j < 0)) * np.exp(-r)


@pytest.mark.parametrize(
    ("wrap", "function"), [(mlpot.wrap_pair, by_element), (mlpot.wrap_site, site_by_element)]
)
def test_at_a_new_pair_of_elements(wrong_or, wrap, function):
    calculator = mlpot.MLPotCalculator(wrap(function, 3.2), compile=True)
    calculator.get_forces(alloy(47))
    with pytest.raises(CompileError, match="differs from eager"):
        calculator.get_forces(alloy(47, 1))


def test_at_a_new_sign_of_charge(wrong_or):
    calculator, atoms = mlpot.MLPotCalculator(mlpot.wrap_pair(by_charge, 3.2), compile=True), alloy()
    atoms.set_initial_charges(np.ones(32))
    calculator.get_forces(atoms)
    atoms.set_initial_charges([-1] + [1] * 31)
    with pytest.raises(CompileError, match="differs from eager"):
        calculator.get_forces(atoms)


def short_bond(vectors):
    r = np.linalg.norm(vectors, axis=1)
    return np.sum((3.2 - r) ** 2 * (1 + np.maximum((r > 1.90) & (r < 1.92), r < 0)))


def many_short_bonds(vectors):
    r = np.linalg.norm(vectors, axis=1)
    return np.sum((3.2 - r) ** 2) * (1 + np.maximum(np.sum(r < 2.3) == 3, r.sum() < 0))


def narrow_angle(vectors):
    r = np.linalg.norm(vectors, axis=1)
    cosines = vectors @ vectors.T / np.outer(r, r) - np.eye(len(r))
    return np.sum((3.2 - r) ** 2 * (1 + np.maximum(cosines > 0.99, cosines > 2)))


@pytest.mark.parametrize("function", [short_bond, many_short_bonds, narrow_angle])
def test_on_the_side_of_a_mask_that_no_atom_takes(wrong_or, function):
    with pytest.raises(CompileError, match="differs from eager"):
        mlpot.MLPotCalculator(mlpot.wrap_site(function, 3.2), compile=True).get_forces(alloy())


def test_a_wrong_gradient_beside_a_right_energy(monkeypatch):
    def energy(vectors):
        r = np.linalg.norm(vectors, axis=1)
        return np.sum(np.where(r < 2, np.tanh(r), 0) + (3.2 - r) ** 2)

    monkeypatch.setitem(cpp.CPP, ("tanh_backward", "f"), "({0} * (1 + {1} * {1}))")
    with pytest.raises(CompileError, match="derivative at a made-up site"):
        mlpot.MLPotCalculator(mlpot.wrap_site(energy, 3.2), compile=True).get_forces(alloy())


def test_a_fault_of_the_tracer_is_not_left_to_eager_execution(monkeypatch):
    def energy(vectors):
        r = np.linalg.norm(vectors, axis=1)
        return np.sum(np.fmax(2 - r, 0) ** 2 + (3.2 - r) ** 2)

    monkeypatch.setitem(elementwise.EXACT, "fmax", lambda x, y: 0 * x)
    calculator, atoms = mlpot.MLPotCalculator(mlpot.wrap_site(energy, 3.2), compile=True), bulk("Cu")
    with pytest.warns(UserWarning, match="finite differences|eager mode"):
        calculator.get_forces(atoms)
    dimer = atoms.repeat((2, 1, 1))
    dimer.pbc, dimer.positions[1] = False, [1.5, 0, 0]
    assert calculator.get_potential_energy(dimer) == pytest.approx(2 * energy(dimer.positions[1:]))


def guards_itself(vectors):
    r = np.linalg.norm(vectors, axis=1)
    if r.min() < 1.5:
        raise ValueError("too close")
    return np.sum(np.log(r - 1.6) * np.max(r < 2.4) + 2 ** np.sum(r < 2.3) * (3.2 - r) ** 2)


@pytest.mark.parametrize(
    ("wrap", "function"),
    [(mlpot.wrap_pair, by_element)]
    + [(mlpot.wrap_site, each) for each in (site_by_element, narrow_angle, guards_itself)],
)
def test_a_right_kernel_is_kept(wrap, function):
    potential = wrap(function, 3.2)
    calculator, later = mlpot.MLPotCalculator(potential, compile=True), alloy(47, 1, 79)
    later.positions[5] += 0.3
    for atoms in (alloy(47), later):
        assert_same(served(calculator, atoms), evaluate(potential, atoms))
    assert used_kernels(calculator)


def test_so_is_a_float32_kernel_whose_terms_cancel():
    potential = mlpot.wrap_pair(lambda r: 18003 * np.exp(-r / 0.205) - 133 / r**6, 4.0)
    calculator = mlpot.MLPotCalculator(potential, compile=True, dtype="float32")
    assert_same(served(calculator, alloy()), evaluate(potential, alloy()), 1e-4)
