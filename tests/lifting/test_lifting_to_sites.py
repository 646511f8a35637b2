"""Calculators and many-body functions as pair and site potentials, against the originals."""

import copy

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators import emt
from ase.calculators.calculator import Calculator
from ase.calculators.lj import LennardJones
from ase.calculators.tersoff import Tersoff
from ase.cluster import Icosahedron

import mlpot
from mlpot.adapters.lammps.lifted import with_lifted_terms
from mlpot.core.geometry import Structure
from tests.helpers import needs, shared
from tests.lifting import functions
from tests.tracer import calculators

pytestmark = pytest.mark.slow


def shaken(atoms, amount=0.06):
    atoms.rattle(amount, seed=3)
    return atoms


def copper(repeats=3):
    return shaken(bulk("Cu", cubic=True) * repeats)


def silicon():
    return shaken(bulk("Si", cubic=True) * 2, 0.15)


def alloy_cluster():
    atoms = Icosahedron("Cu", 2, latticeconstant=3.9)
    atoms.symbols[::3], atoms.symbols[1::4] = "Au", "Ag"
    return shaken(atoms)


def like(atoms):
    """The small skewed cell itself, a slab, and a cluster with a lone atom."""
    slab, cluster = shaken(atoms * (2, 1, 1)), shaken(atoms * (2, 2, 2))
    slab.pbc, cluster.pbc = [True, True, False], False
    cluster.positions[0] -= 9
    cluster.center(vacuum=3)
    return atoms, slab, cluster


def served(potential, **options):
    return mlpot.MLPotCalculator(potential, **{"compile": True} | options)


def route_of(calculator):
    (route,) = calculator.evaluator.routes()
    return route


def lifted(potential, atoms):
    return potential.verifier.lifted(Structure.from_atoms(atoms))


def eagerly(potential, atoms):
    return served(lifted(potential, atoms), compile=False)


LOCAL = ["LennardJones", "smooth LennardJones", "MorsePotential", "EMT", "EAM", "Tersoff"]
LOCAL += ["SumCalculator", "MixedCalculator"]
OF_MATSCIPY = [
    pytest.param(name, marks=needs("matscipy")) for name in ("matscipy's EAM", "PairPotential", "Manybody")
]


@pytest.mark.parametrize("name", [*LOCAL, *OF_MATSCIPY])
def test_a_calculator_is_lifted_and_equals_itself(name):
    make, structure = (calculators.OF_ASE | calculators.OF_MATSCIPY)[name]
    potential = mlpot.wrap(make())
    for atoms in like(structure()):
        found, expected = eagerly(potential, atoms), make()
        assert found.get_potential_energy(atoms) == pytest.approx(
            expected.get_potential_energy(atoms), abs=1e-9
        )
        np.testing.assert_allclose(found.get_forces(atoms), expected.get_forces(atoms), rtol=0, atol=1e-9)
        np.testing.assert_allclose(found.get_stress(atoms), expected.get_stress(atoms), rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["LennardJones", "EMT", "Tersoff"])
def test_a_lifted_calculator_runs_on_kernels_and_keeps_its_atoms_energies(name):
    make, structure = calculators.OF_ASE[name]
    atoms = shaken(structure() * 2)
    found, expected = served(mlpot.wrap(make())), make()
    np.testing.assert_allclose(found.get_forces(atoms), expected.get_forces(atoms), rtol=0, atol=1e-9)
    assert route_of(found).backend == "compiled" and route_of(found).linear
    np.testing.assert_allclose(
        found.get_property("energies", atoms), expected.results["energies"], atol=1e-10
    )


def test_a_calculator_that_fails_on_a_lone_bond_is_lifted():
    def make():
        return Tersoff.from_lammps(shared("data/lammps_potentials/SiC.tersoff"))

    atoms = shaken(bulk("SiC", "zincblende", a=4.36) * 2)
    with pytest.raises(ZeroDivisionError):
        make().get_forces(Atoms("SiC", [[0, 0, 0], [0, 0, 1.9]]))
    found = eagerly(mlpot.wrap(make()), atoms).get_forces(atoms)
    np.testing.assert_allclose(found, make().get_forces(atoms), rtol=0, atol=1e-8)


def test_a_range_that_depends_on_the_elements_is_found_for_each_set():
    found = served(mlpot.wrap(emt.EMT(asap_cutoff=True)))
    for atoms in (copper(2), alloy_cluster(), copper(2)):
        np.testing.assert_allclose(
            found.get_forces(atoms), emt.EMT(asap_cutoff=True).get_forces(atoms), atol=1e-9
        )
        assert route_of(found).linear


def differences(function, atoms, **arguments):
    """The energy, and the forces on three atoms."""

    def energy(move):
        return np.sum(function(atoms.positions + move, **arguments))

    moves = 1e-4 * np.eye(3 * len(atoms))[:9].reshape(9, -1, 3)
    slopes = [(8 * (energy(m) - energy(-m)) - energy(2 * m) + energy(-2 * m)) / 12e-4 for m in moves]
    return energy(0), -np.reshape(slopes, (3, 3))


def free(atoms):
    return Atoms(atoms.numbers, atoms.positions)


def small_silicon():
    return free(shaken(bulk("Si", cubic=True) * (2, 1, 1), 0.15))


@pytest.mark.parametrize(
    ("function", "structure", "given"),
    [
        (functions.second_moment, copper, lambda atoms: {"box": atoms.cell.lengths()}),
        (functions.alloy_in_loops, alloy_cluster, lambda atoms: {"symbols": list(atoms.symbols)}),
        (functions.dipoles, alloy_cluster, lambda atoms: {"numbers": atoms.numbers}),
        (functions.angles_in_loops, small_silicon, lambda atoms: {"cell": 50 * np.eye(3)}),
        (functions.angles_by_the_law_of_cosines, small_silicon, lambda atoms: {}),
        (functions.bond_order_by_the_law_of_cosines, small_silicon, lambda atoms: {}),
        (functions.mean_bond_order, small_silicon, lambda atoms: {}),
        (functions.counts_other_bonds, small_silicon, lambda atoms: {}),
        (functions.needs_neighbors, lambda: free(copper(2)), lambda atoms: {}),
        (functions.linear_at_high_density, lambda: free(copper(2)), lambda atoms: {}),
        (functions.angles_from_a_short_list, small_silicon, lambda atoms: {}),
        (functions.in_bins, small_silicon, lambda atoms: {}),
        (functions.stretched_pairs, small_silicon, lambda atoms: {}),
    ],
)
def test_a_function_is_lifted_within_the_range_that_is_found(function, structure, given):
    atoms = structure()
    found = served(mlpot.wrap(function, cutoff="auto"), compile=False)
    energy, forces = differences(function, atoms, **given(atoms))
    assert found.get_potential_energy(atoms) == pytest.approx(energy, abs=1e-10)
    np.testing.assert_allclose(found.get_forces(atoms)[:3], forces, rtol=0, atol=1e-8)


@pytest.mark.parametrize("cutoff", [4.5, 6.0, "auto"])
def test_a_lifted_function_counts_all_images_and_is_compiled(cutoff):
    atoms, potential = copper(1), mlpot.wrap(functions.second_moment, cutoff=cutoff)
    large = atoms * 3
    expected = functions.second_moment(large.positions, large.cell.lengths())[:4]
    np.testing.assert_allclose(served(potential).get_property("energies", atoms), expected, atol=1e-11)
    report = mlpot.check(potential, atoms)
    assert (report.ok, report.route, report.linear) == (True, "compiled", True)


def test_an_energy_that_ends_as_a_square_has_its_exact_range():
    def energy(positions):
        r = functions.squareform(functions.pdist(positions)) + 50 * np.eye(len(positions))
        return -np.sqrt(1 + (np.maximum(4.321 - r, 0) ** 2).sum(1))

    assert lifted(mlpot.wrap(energy, cutoff="auto"), copper()).cutoff == pytest.approx(4.321, abs=2e-9)


@pytest.mark.parametrize("is_inside", [np.less, np.less_equal])
def test_a_shell_right_at_the_cutoff_counts_as_in_the_code(is_inside):
    def energy(positions):
        r = functions.distances(positions)
        return -np.sqrt(0.1 + (is_inside(r, 4.0) * np.exp(-r)).sum(1))

    atoms = free(bulk("Au", a=4.0, cubic=True) * 2)
    found = served(mlpot.wrap(energy, cutoff="auto"), compile=False).get_potential_energy(atoms)
    assert found == pytest.approx(energy(atoms.positions).sum(), abs=1e-10)


def test_a_curve_may_start_from_atoms_that_are_far_apart():
    def energy(positions, numbers):
        radii = np.where(numbers == 1, 1.0, 2.6)
        return -np.sqrt(
            0.1 + (np.maximum(radii[:, None] + radii - functions.distances(positions), 0) ** 3).sum(1)
        )

    found = served(mlpot.wrap(energy, cutoff="auto"), compile=False)
    for distance in (10.0, 3.0, 1.6):
        atoms = Atoms("PdH", [[0, 0, 0], [0, 0, distance]])
        assert found.get_potential_energy(atoms) == pytest.approx(
            energy(atoms.positions, atoms.numbers).sum()
        )


def test_a_cutoff_that_leaves_neighbors_out_is_announced():
    atoms = free(copper(1))
    with pytest.warns(UserWarning, match="reaches beyond its cutoff of 6 Å"):
        found = served(mlpot.wrap(functions.with_no_cutoff, cutoff=6.0), compile=False).get_potential_energy(
            atoms
        )
    assert found == pytest.approx(functions.with_no_cutoff(atoms.positions), abs=1e-10)
    with pytest.raises(mlpot.MLPotError, match="still interact 20 Å apart"):
        served(mlpot.wrap(functions.with_no_cutoff, cutoff="auto")).get_forces(atoms)


@pytest.mark.parametrize(
    "function",
    [
        functions.two_hops,
        functions.root_of_the_total,
        functions.first_atom_apart,
        functions.seventh_atom_apart,
        functions.six_nearest,
        functions.keeps_sixty_neighbors,
        functions.in_a_field,
        functions.above_a_distant_wall,
        functions.with_a_tail,
        functions.cut_at_half_the_box,
        functions.with_charges,
    ],
)
def test_what_is_no_sum_over_sites_is_refused(function):
    atoms = copper(2)
    atoms.set_initial_charges(np.arange(len(atoms)) == 7)
    with pytest.raises(mlpot.MLPotError, match=f"{function.__name__} cannot be lifted"):
        served(mlpot.wrap(function, cutoff="auto")).get_forces(atoms)


class NearestImages(Calculator):
    """Energy and forces of springs between all atoms that are close, with one image of each."""

    implemented_properties = ["energy", "forces"]

    def calculate(self, atoms, properties, changes):
        super().calculate(atoms, properties, changes)
        d = atoms.positions[:, None] - atoms.positions
        if atoms.pbc.all():
            d -= atoms.cell.lengths() * np.rint(d / atoms.cell.lengths())
        r = np.sqrt((d**2).sum(-1) + 99 * np.eye(len(atoms)))
        gap = np.maximum(4 - r, 0) * (1 + atoms.get_tags()) * (1 + atoms.get_tags()[:, None])
        scale = (1 + atoms.get_tags()) * (1 + atoms.get_tags()[:, None])
        self.results = {"energy": (gap**2).sum() / 2, "forces": ((2 * gap * scale / r)[..., None] * d).sum(1)}


def test_a_calculator_is_lifted_only_for_the_cells_and_details_on_which_it_is_a_sum_over_sites():
    potential, tagged = mlpot.wrap(NearestImages()), copper()
    tagged.set_tags(np.arange(len(tagged)) == 50)
    assert lifted(potential, copper()) is not None
    assert lifted(potential, copper(2)) is None and lifted(potential, tagged) is None
    found = served(potential)
    for atoms in (copper(), tagged[48:53], copper()):
        np.testing.assert_allclose(found.get_forces(atoms), NearestImages().get_forces(atoms), atol=1e-9)
    assert route_of(found).linear


def test_a_calculator_that_folds_into_a_cell_that_is_not_periodic_is_not_lifted():
    class Folding(NearestImages):
        def calculate(self, atoms, *arguments):
            periodic = atoms.copy()
            periodic.pbc = bool(atoms.cell.rank)
            super().calculate(periodic, *arguments)

    atoms = Atoms("Cu3", [[4, 5, 5], [6, 5, 5], [5, 7, 5]], cell=[10, 10, 10])
    assert lifted(mlpot.wrap(Folding()), atoms) is None
    assert lifted(mlpot.wrap(NearestImages()), atoms) is not None


def test_own_forces_that_are_not_the_gradient_are_announced():
    class Rough(NearestImages):
        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.results["forces"] = 1.003 * self.results["forces"]

    with pytest.warns(UserWarning, match="differ from its energy's gradient by 3e-03"):
        lifted(mlpot.wrap(Rough()), copper())


def test_a_calculator_that_keeps_its_first_structure_never_sees_a_made_up_one():
    class Bonds(Calculator):
        implemented_properties, bonds = ["energy", "forces"], None

        def calculate(self, atoms, properties, changes):
            super().calculate(atoms, properties, changes)
            d = atoms.positions[:, None] - atoms.positions
            if self.bonds is None:
                self.bonds = (d**2).sum(-1) < 9
            d = d * self.bonds[..., None]
            self.results = {"energy": (d**2).sum() / 4, "forces": -d.sum(1)}

    atoms, found, expected = alloy_cluster(), served(mlpot.wrap(Bonds())), Bonds()
    for _ in range(2):
        np.testing.assert_allclose(found.get_forces(atoms), expected.get_forces(atoms), atol=1e-9)
        atoms.positions *= 1.2
    checked, large = Bonds(), free(copper())
    assert mlpot.check(checked, large).ok
    np.testing.assert_allclose(checked.get_forces(large), Bonds().get_forces(large), atol=1e-9)


def test_a_calculator_that_cannot_be_traced_is_not_probed(tmp_path):
    class Writer(LennardJones):
        def calculate(self, atoms, *arguments):
            with open(tmp_path / "calls", "a") as log:
                log.write(f"{len(atoms)}\n")
            super().calculate(atoms, *arguments)

    served(mlpot.wrap(Writer(sigma=2.3))).get_forces(copper(1))
    assert set((tmp_path / "calls").read_text().split()) == {"4"}


def test_a_changed_parameter_is_lifted_again(monkeypatch):
    atoms, original = copper(2), LennardJones(sigma=2.3, rc=4.0)
    pairs, sites = served(mlpot.wrap(original)), served(mlpot.wrap(emt.EMT()))
    before = pairs.get_forces(atoms), sites.get_forces(atoms)
    original.set(rc=5.0)
    monkeypatch.setitem(emt.parameters, "Cu", (-3.0, *emt.parameters["Cu"][1:]))
    for found, expected, old in zip(
        (pairs, sites), (LennardJones(sigma=2.3, rc=5.0), emt.EMT()), before, strict=True
    ):
        np.testing.assert_allclose(found.get_forces(atoms), expected.get_forces(atoms), atol=1e-9)
        assert route_of(found).linear and np.abs(found.get_forces(atoms) - old).max() > 1e-3


def test_a_change_that_cannot_be_watched_is_found_by_the_next_comparison(tmp_path):
    def energy(positions):
        return float((tmp_path / "scale").read_text()) * functions.mean_bond_order(positions)

    atoms, potential = small_silicon(), mlpot.wrap(energy, cutoff="auto")
    (tmp_path / "scale").write_text("1")
    lifted(potential, atoms)
    (tmp_path / "scale").write_text("2")
    with pytest.warns(UserWarning, match="stopped agreeing"):
        potential.verifier.recheck_lifted(Structure.from_atoms(atoms))
    assert eagerly(potential, atoms).get_potential_energy(atoms) == pytest.approx(
        energy(atoms.positions), rel=1e-12
    )


@pytest.mark.parametrize("make", [emt.EMT, lambda: LennardJones(sigma=2.3, rc=4.0)])
def test_the_hessian_of_a_lifted_calculator(make):
    atoms, step = calculators.alloy(), 1e-5
    rows = []
    for move in step * np.eye(6).reshape(6, 2, 3):
        ahead, behind = atoms.copy(), atoms.copy()
        ahead.positions += move
        behind.positions -= move
        rows.append((make().get_forces(behind) - make().get_forces(ahead)).ravel() / (2 * step))
    found = served(mlpot.wrap(make()), compile="auto").get_hessian(atoms)
    np.testing.assert_allclose(found, rows, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("cutoff", [5.0, "auto"])
def test_the_gradient_by_parameters_follows_a_range_that_moves(cutoff):
    atoms = copper()
    potential = mlpot.wrap(functions.second_moment, cutoff=cutoff, trainable=["hopping", "end"])

    def expected(hopping, end):
        return functions.second_moment(atoms.positions, atoms.cell.lengths(), hopping=hopping, end=end).sum()

    for hopping, end in [(1.2, 4.5), (1.3, 4.6), (1.1, 4.99)]:
        with torch.no_grad():
            potential.fitted()["hopping"].fill_(hopping), potential.fitted()["end"].fill_(end)
        energy = potential(mlpot.Batch.from_atoms(atoms, potential.cutoff)).sum()
        gradient = torch.autograd.grad(energy, list(potential.fitted().values()))
        slopes = [
            (expected(hopping + a, end + b) - expected(hopping - a, end - b)) / 2e-6
            for a, b in 1e-6 * np.eye(2)
        ]
        assert energy.item() == pytest.approx(expected(hopping, end), abs=1e-9)
        np.testing.assert_allclose(gradient, slopes, rtol=1e-6)


@pytest.mark.parametrize(
    ("source", "cutoff"),
    [(functions.second_moment, "auto"), (functions.second_moment, 4.5), (emt.EMT(), 6.0)],
)
def test_lifted_code_is_saved_copied_and_batched(source, cutoff, tmp_path):
    atoms, potential = copper(1), mlpot.wrap(source, cutoff=cutoff)
    expected = served(potential, compile=False).get_forces(atoms)
    mlpot.save(potential, tmp_path / "lifted.mlpot")
    for again in (mlpot.load(tmp_path / "lifted.mlpot", trust_code=True), copy.deepcopy(potential)):
        np.testing.assert_allclose(served(again, compile=False).get_forces(atoms), expected, atol=1e-12)
    mlpot.testing.check_batching(potential, atoms)


def test_a_calculator_in_a_subset_takes_its_own_route():
    atoms, members = copper(2), [5, 0, 1, 2, 3, 9]
    found, part = served(mlpot.Subset(mlpot.wrap(emt.EMT()), members, weight=-0.5)), atoms[members]
    expected = np.zeros((len(atoms), 3))
    expected[members] = -0.5 * emt.EMT().get_forces(part)
    np.testing.assert_allclose(found.get_forces(atoms), expected, atol=1e-10)
    np.testing.assert_allclose(found.get_stress(atoms), -0.5 * emt.EMT().get_stress(part), atol=1e-10)
    assert route_of(found).backend == "compiled" and route_of(found).linear


def test_lammps_gets_the_lifted_terms():
    atoms = alloy_cluster()
    runnable = with_lifted_terms(mlpot.wrap(emt.EMT()), [29, 47, 79])
    assert runnable.elements == (29, 47, 79) and runnable.cutoff == pytest.approx(5.8768, abs=1e-4)
    np.testing.assert_allclose(
        served(runnable, compile=False).get_forces(atoms), emt.EMT().get_forces(atoms), atol=1e-9
    )
    with pytest.raises(mlpot.MLPotError, match="TIP3P cannot run in LAMMPS"):
        with_lifted_terms(mlpot.wrap(calculators.OF_ASE["TIP3P"][0]()), [1, 8])
