"""The C++ neighbor list and force loop, against ASE's Lennard-Jones."""

import copy
import os

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.lj import LennardJones
from ase.md.verlet import VelocityVerlet
from ase.neighborlist import neighbor_list
from hypothesis import given
from hypothesis import strategies as st

import mlpot
from mlpot.calculators import lennard_jones
from mlpot.kernels import recheck
from tests.adapters.lammps_functions import in_own_box
from tests.helpers import assert_same, evaluate, network, served, silicon_carbide, used_kernels

pytestmark = pytest.mark.slow

CUTOFF, EVERYTHING = 2.5, ("energy", "energies", "forces", "stress")


def half_of_each_pair(vectors):
    energies = lennard_jones.pair_energy(np.linalg.norm(vectors, axis=1)) - lennard_jones.pair_energy(CUTOFF)
    return energies.sum() / 2


@pytest.fixture(scope="module", params=["pairs", "sites"])
def potential(request):
    if request.param == "sites":
        return mlpot.wrap_site(half_of_each_pair, CUTOFF)
    return mlpot.wrap_pair(lennard_jones.pair_energy, CUTOFF, shift=True)


@pytest.fixture(scope="module")
def calculator(potential):
    return mlpot.MLPotCalculator(potential, compile=True)


def assert_as_ase(calculator, atoms):
    reference = LennardJones(rc=CUTOFF)
    reference.calculate(atoms)
    assert_same(served(calculator, atoms), reference.results, 1e-8, EVERYTHING)
    assert used_kernels(calculator)


@given(seed=st.integers(0, 10_000))
def test_any_cell_boundary_and_placement(calculator, seed):
    random = np.random.default_rng(seed)
    atoms = bulk("Ar", "sc", a=random.uniform(1.2, 2.7)).repeat(random.integers(1, 5, 3))
    atoms.rattle(0.05, seed=seed)
    atoms.pbc = random.random(3) < 0.75
    skew = np.eye(3) + np.triu(random.integers(-3, 4, (3, 3)), 1) * atoms.pbc.all()
    atoms.set_cell(skew @ atoms.cell.array * random.choice([-1, 1], (3, 1)))
    atoms.set_cell(atoms.cell.array @ (np.eye(3) + random.uniform(-0.08, 0.08, (3, 3))), scale_atoms=True)
    atoms.positions += random.integers(-3, 4, (len(atoms), 3)) * atoms.pbc @ atoms.cell.array + random.normal(
        0, 30, 3
    )
    assert_as_ase(calculator, atoms)


def test_lone_atoms_and_clusters_far_apart(calculator):
    cluster = Atoms("Ar27", bulk("Ar", "sc", a=1.2).repeat(3).positions)
    spread = Atoms(
        "Ar81",
        np.concatenate([cluster.positions + shift for shift in ([0, 0, 0], [1e4, 0, 0], [0, 9e3, -7e3])]),
    )
    assert served(calculator, spread)["forces"] == pytest.approx(
        np.tile(LennardJones(rc=CUTOFF).get_forces(cluster), (3, 1)), abs=1e-8
    )
    for atoms in (Atoms("Ar"), Atoms("Ar2", [[0, 0, 0], [0, 0, 9]]), bulk("Ar", a=1.7)):
        assert_as_ase(calculator, atoms)


@pytest.mark.parametrize("threads", [1, 3])
def test_no_pair_is_missed_in_a_hot_liquid_whose_cell_breathes(potential, threads):
    atoms, before = bulk("Ar", a=1.68, cubic=True).repeat(5), torch.get_num_threads()
    atoms.set_masses(np.ones(len(atoms)))
    atoms.set_velocities(np.random.default_rng(0).normal(0, 2, (len(atoms), 3)))
    atoms.calc = mlpot.MLPotCalculator(potential, compile=True)
    torch.set_num_threads(threads)
    try:
        for step in range(12):
            VelocityVerlet(atoms, 0.004).run(7)
            assert_as_ase(atoms.calc, atoms)
            atoms.set_cell(atoms.cell.array * (0.99 if step % 4 else 1.02), scale_atoms=True)
            if step == 8:
                atoms.wrap()
    finally:
        torch.set_num_threads(before)
    assert 3 < atoms.calc.evaluator.runners[0].local.builds < 40


def test_a_shrinking_cell_alone_brings_in_new_pairs(calculator):
    atoms = bulk("Ar", "sc", a=3.3).repeat(2)
    for _ in range(30):
        atoms.set_cell(atoms.cell.array * 0.985, scale_atoms=True)
        assert_as_ase(calculator, atoms)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda atoms: atoms.positions.__setitem__(3, np.nan), r"NaN or infinite positions for atoms \[3\]"),
        (
            lambda atoms: atoms.positions.__setitem__(3, atoms.positions[5]),
            "atoms 3 and 5 are at the same point",
        ),
        (lambda atoms: atoms.set_cell(atoms.cell.array / 30, scale_atoms=True), "limit is 5,000"),
    ],
)
def test_bad_structures_are_refused_and_leave_it_usable(potential, spoil, message):
    calculator, atoms = (
        mlpot.MLPotCalculator(potential, compile=True),
        bulk("Ar", a=1.7, cubic=True).repeat(2),
    )
    expected, good = calculator.get_forces(atoms), atoms.copy()
    spoil(atoms)
    with pytest.raises(mlpot.MLPotError, match=message):
        calculator.get_forces(atoms)
    assert calculator.get_forces(good) == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
def test_the_network_at_other_sizes_and_compositions(dtype, tolerance):
    calculator, atoms = mlpot.MLPotCalculator(network(), compile=True, dtype=dtype), silicon_carbide(2)
    for frame in (atoms, silicon_carbide(seed=1), atoms[atoms.numbers == 6], Atoms("C")):
        assert_same(served(calculator, frame), evaluate(network(), frame, dtype=dtype), tolerance, EVERYTHING)
    assert used_kernels(calculator)
    assert_same(served(copy.deepcopy(calculator), atoms), served(calculator, atoms), tolerance)
    with pytest.raises(mlpot.MLPotError, match="atom 0 is H"):
        calculator.get_forces(Atoms("H"))


def test_auto_starts_eagerly_and_compiles_once_the_work_adds_up_or_at_once_for_many_atoms():
    potential = mlpot.wrap_pair(lambda r: 0.123 / r**3, 3.0)
    small, large = (
        mlpot.MLPotCalculator(potential),
        mlpot.MLPotCalculator(mlpot.wrap_pair(lambda r: 0.321 / r, 3.0)),
    )
    small.get_forces(silicon_carbide())
    large.get_forces(silicon_carbide(7))
    assert not used_kernels(small) and used_kernels(large)
    small.evaluator.runners[0]._kernel_cost.build_seconds = 1e-9
    assert_same(served(small, silicon_carbide(seed=1)), evaluate(potential, silicon_carbide(seed=1)))
    assert used_kernels(small)


def test_a_changed_value_never_outlives_its_kernel(monkeypatch):
    monkeypatch.setattr(recheck, "RECHECK_RATIO", 1e-9)
    monkeypatch.setenv("STRENGTH", "1")
    watched, atoms = [1.0], silicon_carbide()
    calculator = mlpot.MLPotCalculator(
        mlpot.wrap_pair(lambda r: watched[0] * int(os.getenv("STRENGTH")) / r, 3.0), compile=True
    )
    first = calculator.get_potential_energy(atoms)
    watched[0], atoms.positions = 2.0, atoms.positions + 1
    assert calculator.get_potential_energy(atoms) == pytest.approx(2 * first)
    monkeypatch.setenv("STRENGTH", "3")
    atoms.positions += 1
    with pytest.warns(UserWarning, match="stopped agreeing"):
        assert calculator.get_potential_energy(atoms) == pytest.approx(6 * first)


class Counted(mlpot.SitePotential):
    """Half of 1/r for each neighbor, beside the sum of the squared distances."""

    is_smooth = True

    def site_energy(self, vectors, number, neighbor_numbers):
        squares = (vectors * vectors).sum(1)
        return (0.5 / squares.sqrt()).sum(), squares.sum()

    def energy_without_kernel(self, atom):
        return (0.5 / np.linalg.norm(atom.vectors, axis=1)).sum()


def test_a_site_may_give_a_second_number_that_is_not_differentiated():
    calculator = mlpot.MLPotCalculator(Counted(3.0).double(), compile=True)
    plain = mlpot.MLPotCalculator(mlpot.wrap_site(half_of_each_pair, CUTOFF), compile=True)
    for atoms in (silicon_carbide(), silicon_carbide(2, seed=1)[::3], Atoms("C")):
        assert_same(served(calculator, atoms), evaluate(mlpot.wrap_pair(lambda r: 1 / r, 3.0), atoms))
        first, distances = neighbor_list("id", atoms, 3.0)
        expected = np.bincount(first, distances**2, len(atoms))
        assert calculator.evaluator.runners[0].local.auxiliary == pytest.approx(expected, abs=1e-10)
    plain.get_forces(atoms)
    assert plain.evaluator.runners[0].local.auxiliary is None


def test_a_new_cell_alone_is_checked_but_sends_no_atoms_again(monkeypatch):
    atoms = silicon_carbide()
    atoms.set_cell([12, 12, 12])
    calculator = mlpot.MLPotCalculator(mlpot.wrap(in_own_box, cutoff=3.0), compile=True)
    calculator.get_forces(atoms)
    monkeypatch.setattr(calculator.evaluator.runners[0].local, "_tell_atoms", None)
    atoms.set_cell([[12, 0, 0], [12, 12, 0], [0, 0, 12]])
    assert calculator.get_potential_energy(atoms) == pytest.approx(in_own_box(atoms.positions))
    atoms.set_cell([13, 13, 13])
    with pytest.raises(mlpot.MLPotError, match="has a box built into it"):
        calculator.get_forces(atoms)
