"""A user's `PairPotential` and `SitePotential`, against the same formulas in NumPy on ASE's neighbor list."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.neighborlist import neighbor_list
from torch import nn

import mlpot
from tests import user_terms
from tests.helpers import assert_same, evaluate, network, served, silicon_carbide, used_kernels
from tests.user_terms import Embedded, Yukawa


def pair_energies(atoms):
    first, second, r = neighbor_list("ijd", atoms, 4.5)
    return (
        np.bincount(first, user_terms.yukawa(r, atoms.numbers[first], atoms.numbers[second]), len(atoms)) / 2
    )


def site_energies(atoms):
    first, second, vectors = neighbor_list("ijD", atoms, 4.0)
    return [
        user_terms.embedded(vectors[first == atom], number, atoms.numbers[second[first == atom]])
        for atom, number in enumerate(atoms.numbers)
    ]


def pair_potential(energy, **attributes):
    return type("Pair", (mlpot.PairPotential,), {"pair_energy": staticmethod(energy), **attributes})(
        4.0
    ).double()


def site_potential(energy):
    return type("Site", (mlpot.SitePotential,), {"site_energy": staticmethod(energy)})(4.0).double()


@pytest.mark.parametrize(("kind", "expected"), [(Yukawa, pair_energies), (Embedded, site_energies)])
def test_one_method_gives_kernels_and_hessians(kind, expected):
    potential = kind().double()
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    for atoms in (silicon_carbide(), silicon_carbide(2, seed=1)[::5], Atoms("C")):
        eager = evaluate(potential, atoms)
        assert eager["energies"] == pytest.approx(expected(atoms), abs=1e-12)
        assert_same(served(calculator, atoms), eager, names=("energies", "forces", "stress"))
    assert used_kernels(calculator)
    atoms = silicon_carbide()
    report = mlpot.check(potential, atoms)
    assert (report.ok, report.route) == (True, "compiled")
    by_blocks = mlpot.hessian(potential, atoms, compile=True)
    assert by_blocks == pytest.approx(2 * mlpot.hessian(user_terms.Halved(potential), atoms, compile=False))


def test_a_pair_may_read_charges():
    def energy(r, numbers_i, numbers_j, charges_i, charges_j):
        return charges_i * charges_j * (4 - r) ** 2

    atoms, calculator = (
        silicon_carbide(),
        mlpot.MLPotCalculator(pair_potential(energy, reads_charges=True), compile=True),
    )
    with pytest.raises(mlpot.MLPotError, match="set_initial_charges"):
        calculator.get_forces(atoms)
    for seed in (0, 1):
        atoms.set_initial_charges(charges := np.random.default_rng(seed).normal(size=len(atoms)))
        first, second, r = neighbor_list("ijd", atoms, 4.0)
        expected = energy(r, 0, 0, charges[first], charges[second]).sum() / 2
        assert calculator.get_potential_energy(atoms) == pytest.approx(expected)
    assert used_kernels(calculator)


def test_a_site_that_branches_on_values_runs_eagerly():
    def energy(vectors, number, neighbor_numbers):
        r = vectors.norm(dim=1)
        return (4 - r[r < 3]).square().sum() if number.item() == 14 else 0 * r.sum()

    atoms = silicon_carbide()
    first, r = neighbor_list("id", atoms, 3.0)
    with pytest.warns(UserWarning, match="stays in eager mode"):
        found = mlpot.MLPotCalculator(site_potential(energy), compile=True).get_potential_energy(atoms)
    assert found == pytest.approx(np.sum((4 - r[atoms.numbers[first] == 14]) ** 2))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("build", "energy", "message"),
    [
        (pair_potential, lambda r, first, second: first / r, "swap places"),
        (pair_potential, lambda r, first, second: r / r.sum(), "depends on the others"),
        (pair_potential, lambda r, first, second: r.sum(), "shape of r"),
        (site_potential, lambda vectors, number, others: vectors[0].norm(), "order of the neighbors"),
        (site_potential, lambda vectors, number, others: vectors.norm(dim=1), "tensor of one number"),
    ],
)
def test_what_is_no_pair_or_site_energy_is_refused(build, energy, message, compile):
    with pytest.raises(mlpot.MLPotError, match=message):
        mlpot.MLPotCalculator(build(energy), compile=compile).get_forces(silicon_carbide())


def test_a_changed_forward_is_not_passed_over(without_inductor):
    class Tripled(Yukawa):
        def forward(self, batch):
            return 3 * super().forward(batch)

    hooked, atoms = Yukawa().double(), silicon_carbide()
    hooked.register_forward_hook(lambda module, inputs, energies: 3 * energies)
    for potential in (Tripled().double(), hooked):
        found = mlpot.MLPotCalculator(potential, compile=True).get_potential_energies(atoms)
        assert found == pytest.approx(3 * pair_energies(atoms))


def test_a_pair_may_be_built_from_a_wrapped_one(monkeypatch):
    class Doubled(mlpot.PairPotential):
        def __init__(self, inner):
            super().__init__(inner.cutoff)
            self.inner = inner

        def pair_energy(self, r, numbers_i, numbers_j):
            return 2 * self.inner.pair_energy(r, numbers_i, numbers_j)

    atoms, strength = silicon_carbide(), np.array(0.125)
    inner = mlpot.wrap_pair(
        lambda r, numbers_i, numbers_j: user_terms.yukawa(r, numbers_i, numbers_j, strength), 4.5
    )
    calculator = mlpot.MLPotCalculator(Doubled(inner).double(), compile=True)
    assert calculator.get_potential_energies(atoms) == pytest.approx(2 * pair_energies(atoms))
    strength *= 2
    assert calculator.get_potential_energies(atoms) == pytest.approx(4 * pair_energies(atoms))
    assert used_kernels(calculator)


def test_a_changed_global_rebuilds_the_kernel():
    height = torch.tensor(1.0, dtype=torch.float64)
    calculator = mlpot.MLPotCalculator(pair_potential(lambda r, i, j: height * (4 - r) ** 2), compile=True)
    first = calculator.get_potential_energy(silicon_carbide())
    height *= 3
    assert calculator.get_potential_energy(silicon_carbide()) == pytest.approx(3 * first)


def test_weights_that_came_to_tell_the_two_atoms_apart_are_noticed():
    potential = pair_potential(lambda r, first, second: potential.table[first, second] * (4 - r) ** 2)
    potential.table = torch.nn.Parameter(torch.ones(15, 15, dtype=torch.float64))
    potential(mlpot.Batch.from_atoms(silicon_carbide(), 4.0))
    potential.table.data[6, 14] = 3
    with pytest.warns(UserWarning, match="swap places"):
        evaluate(potential, silicon_carbide())


def test_counting_its_calls_does_not_rebuild_the_kernel_at_every_step():
    class Counting(Yukawa):
        calls = 0

        def pair_energy(self, r, numbers_i, numbers_j):
            self.calls += 1
            return super().pair_energy(r, numbers_i, numbers_j)

    calculator, atoms = mlpot.MLPotCalculator(Counting().double(), compile=True), silicon_carbide()
    for _ in range(5):
        atoms.positions += 0.01
        assert calculator.get_potential_energies(atoms) == pytest.approx(pair_energies(atoms))
    assert used_kernels(calculator) and calculator.evaluator.members[0].verifier.version == 0


def test_a_site_may_have_energies_of_its_own_for_each_element():
    class Shifted(Embedded):
        def element_energies(self, numbers):
            return 0.5 * numbers

        def site_energy(self, vectors, number, neighbor_numbers):
            return super().site_energy(vectors, number, neighbor_numbers) + self.element_energies(number)

    atoms = silicon_carbide()
    found = mlpot.MLPotCalculator(Shifted().double(), compile=True).get_potential_energies(atoms)
    assert found == pytest.approx(site_energies(atoms) + 0.5 * atoms.numbers)


def test_a_site_of_torchs_usual_layers_gets_kernels():
    class Learned(mlpot.SitePotential):
        def __init__(self):
            super().__init__(3.0, elements=[6, 14])
            layers = nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 3), nn.ReLU(), nn.Linear(3, 1), nn.Softplus()
            self.species, self.layers = nn.Embedding(15, 2), nn.Sequential(*layers)

        def site_energy(self, vectors, number, neighbor_numbers):
            weights = (3 - vectors.norm(dim=1)) ** 3
            own = self.species(number)
            return self.layers(torch.cat([weights @ self.species(neighbor_numbers), own]))

    torch.manual_seed(0)
    potential = Learned().double()
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    for atoms in (silicon_carbide(), Atoms("C")):
        assert_same(served(calculator, atoms), evaluate(potential, atoms), names=("energies", "forces"))
    assert used_kernels(calculator) and served(calculator, silicon_carbide())["forces"].any()


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, own, others: table[own, others, 1],
        lambda table, own, others: table[own][others][:, 1],
        lambda table, own, others: table[own, 3][1] * table[others, own, 0] + table[own][own].sum(),
    ],
)
def test_a_site_may_index_tables_by_its_own_number(look_up):
    table = np.random.default_rng(0).uniform(size=(15, 15, 2))
    tensor, atoms = torch.tensor(table), silicon_carbide()
    potential = site_potential(lambda v, own, others: (look_up(tensor, own, others) * v.norm(dim=1)).sum())
    first, second, r = neighbor_list("ijd", atoms, 4.0)
    expected = [
        look_up(table, own, atoms.numbers[second[first == atom]]) @ r[first == atom]
        for atom, own in enumerate(atoms.numbers)
    ]
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    assert calculator.get_potential_energies(atoms) == pytest.approx(expected)
    assert used_kernels(calculator)
    assert evaluate(potential, atoms)["energies"] == pytest.approx(expected)


def test_a_users_torch_compile_keeps_the_check_of_elements():
    model, atoms = network().double(), silicon_carbide()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    found = compiled(mlpot.Batch.from_atoms(atoms, model.cutoff)).sum().item()
    assert found == pytest.approx(evaluate(model, atoms)["energy"])
    atoms.numbers[0] = 8
    with pytest.raises(RuntimeError, match="does not know"):
        compiled(mlpot.Batch.from_atoms(atoms, model.cutoff))


def test_a_formula_runs_in_float64_unless_it_has_float32_weights():
    class Formula(mlpot.PairPotential):
        def __init__(self):
            super().__init__(cutoff=4.5)

        def pair_energy(self, r, numbers_i, numbers_j):
            return numbers_i * numbers_j * torch.exp(-0.75 * r) / r * (1 - (r / 4.5) ** 2) ** 4 / 8

    atoms = silicon_carbide()
    assert evaluate(Formula(), atoms)["energies"] == pytest.approx(pair_energies(atoms), abs=1e-13)
    assert (Formula().float().dtype, Yukawa().dtype) == (torch.float32, torch.float32)


def test_a_plain_table_in_float32_keeps_the_kernel():
    table, atoms = torch.linspace(0.1, 2.3, 15), silicon_carbide()
    potential = pair_potential(lambda r, i, j: (table[i] * table[j]).sqrt() * (4 - r) ** 2)
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    assert_same(served(calculator, atoms), evaluate(potential, atoms), 1e-4)
    assert used_kernels(calculator)
