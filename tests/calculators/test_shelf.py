"""The plain NumPy potentials of `mlpot.calculators` against LAMMPS, NIST, ASE and closed formulas."""

import itertools
import json
import math

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.data import atomic_numbers
from ase.neighborlist import neighbor_list

from mlpot.calculators import bonded, buckingham, elements, neighbors, spce
from mlpot.calculators.eam import CubicTables
from mlpot.calculators.stillinger_weber import StillingerWeber
from mlpot.calculators.tersoff import Tersoff
from tests.calculators.shelf_cases import lammps_cases, load
from tests.helpers import shared

pytestmark = pytest.mark.slow

every_case = pytest.mark.parametrize("case", lammps_cases(), ids=lambda case: case.name)
MADE_UP = ["made_up.eam.fs", "made_up.sw", "made_up.tersoff"]


def arguments(atoms):
    """Read-only copies, so that a potential that changes its input fails."""
    arrays = [np.array(array) for array in (atoms.positions, atoms.cell, atoms.pbc, atoms.numbers)]
    for array in arrays:
        array.flags.writeable = False
    return arrays


def slope(function, step=3e-6):
    return (function(step) - function(-step)) / (2 * step)


def test_symbols_follow_ase():
    assert atomic_numbers == elements.ATOMIC_NUMBERS | {"X": 0}


@pytest.mark.parametrize("pbc", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize("size", [1, 9])
def test_neighbors_follow_ase_in_a_small_skewed_cell(pbc, size, monkeypatch):
    monkeypatch.setattr(neighbors, "BLOCK_SIZE", 40)
    cell = np.array([[3.1, 0.4, -0.3], [2.6, 2.2, 0.5], [-1.0, 1.4, 6.9]])
    fractions = np.random.default_rng(size).uniform(-3, 3, (size, 3)) * np.where(pbc, 1, 0.2)
    atoms = Atoms(positions=fractions @ cell, cell=cell, pbc=pbc)
    expected = np.column_stack(neighbor_list("ijS", atoms, 4.5)).tolist()
    first, second, shifts = neighbors.find_pairs(atoms.positions, cell * np.c_[list(pbc)], pbc, 4.5)
    found = np.vstack([np.column_stack([first, second, shifts]), np.column_stack([second, first, -shifts])])
    assert found.dtype.kind == "i"
    assert sorted(found.tolist()) == sorted(expected)


@pytest.mark.parametrize(
    ("position", "cell", "message"),
    [
        (0.0, None, "needs a cell"),
        (0.0, np.zeros((3, 3)), "nonzero"),
        (0.0, np.array([[1.0, 0, 0], [0, 1, 0], [1, 1, 0]]), "independent"),
        (np.nan, np.eye(3), "positions must be finite"),
    ],
)
def test_neighbors_refuse_impossible_structures(position, cell, message):
    with pytest.raises(ValueError, match=message):
        neighbors.find_pairs(np.full((1, 3), position), cell, True, 3.0)


@every_case
def test_energy_forces_and_stress_follow_lammps(case):
    model = case.factory()
    positions, cell, pbc, numbers = arguments(case.atoms)
    assert model.energy(positions, cell, pbc, numbers) == pytest.approx(case.energy, abs=1e-10)

    def force_along(move):
        return -slope(lambda step: model.energy(positions + step * move, cell, pbc, numbers))

    def virial_along(strain):
        return slope(
            lambda step: model.energy(
                positions + step * positions @ strain, cell + step * cell @ strain, pbc, numbers
            )
        )

    random = np.random.default_rng(0)
    virial = case.stress[[[0, 5, 4], [5, 1, 3], [4, 3, 2]]] * case.atoms.get_volume()
    for _ in range(3):
        move, strain = random.normal(size=positions.shape), random.normal(0, 0.2, (3, 3))
        assert force_along(move) == pytest.approx((case.forces * move).sum(), rel=1e-8, abs=1e-7)
        assert virial_along(strain) == pytest.approx((virial * strain).sum(), rel=1e-8, abs=1e-7)


@every_case
def test_site_energies_add_up_to_the_energy(case):
    model, numbers = case.factory(), case.atoms.numbers
    first, second, vectors = neighbor_list("ijD", case.atoms, model.cutoff)
    sites = [
        model.site_energy(vectors[first == atom], int(number), numbers[second[first == atom]])
        for atom, number in enumerate(numbers)
    ]
    assert np.shape(sites) == numbers.shape
    assert sum(sites) == pytest.approx(model.energy(*arguments(case.atoms)), abs=1e-10)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("file", "alone"), list(zip(MADE_UP, [0.1, 0, 0], strict=True)))
def test_lone_atoms_and_far_neighbors(file, alone):
    model = load(file)
    number = model.elements[0]
    far = model.cutoff * np.array([[1.0, 0, 0], [0, 1 + 1e-9, 0], [0, 0, 1e3]])
    for count in range(4):
        assert model.site_energy(far[:count], number, np.full(count, number)) == alone
        spread = np.arange(count)[:, None] * far[0]
        assert model.energy(spread, None, False, np.full(count, number)) == pytest.approx(count * alone)


@pytest.mark.parametrize("file", MADE_UP)
def test_an_element_that_the_file_lacks(file):
    model = load(file)
    with pytest.raises(ValueError, match=f"{file} has no parameters for C, O, only for"):
        model.energy(*arguments(molecule("CO")))
    with pytest.raises(IndexError):
        model.site_energy(np.ones((1, 3)), model.elements[0], np.array([8]))


def test_stillinger_weber_silicon_has_two_bonds_of_epsilon_for_each_atom():
    crystal = bulk("Si", a=2 ** (1 / 6) * 2.0951 * 4 / math.sqrt(3))
    assert StillingerWeber().energy(*arguments(crystal)) == pytest.approx(-4 * 2.1683, abs=1e-8)


@pytest.mark.filterwarnings("error")
def test_tersoff_does_not_overflow_beside_a_very_short_bond():
    trimer = np.array([[0, 0, 0], [0.1, 0, 0], [-2.75, 0, 0]])
    repulsion = 3264.7 * math.exp(-3.2394 * 0.1)
    assert Tersoff().energy(trimer, None, False, np.full(3, 14)) == pytest.approx(repulsion, rel=0.05)


NIST_NAMES = {
    "dispersion": "Edisp",
    "long_range_correction": "ELRC",
    "real": "Ereal",
    "fourier": "Efourier",
    "self": "Eself",
    "intra": "Eintra",
}


@pytest.mark.parametrize("index", range(8))
def test_spce_terms_follow_nist(index):
    folder = shared("data/nist_spce")
    reference = json.loads((folder / "reference.json").read_text())["cases"][index]
    terms = spce.SPCE(reference["cutoff"]).terms(*arguments(ase.io.read(folder / reference["file"])))
    kelvins = {NIST_NAMES[name]: value / spce.BOLTZMANN for name, value in terms.items()}
    kelvins["Etotal"] = sum(kelvins.values())
    assert kelvins == pytest.approx(reference["published"], rel=2e-5)
    assert kelvins == pytest.approx(reference["recomputed"], rel=1e-9)


def two_waters():
    atoms = molecule("H2O") + molecule("H2O")
    atoms.positions[3:] += [2.0, 1.9, 1.1]
    atoms.rattle(0.1, seed=0)
    atoms.cell, atoms.pbc = [[5.5, 0.3, 0], [1.5, 5, 0.2], [-0.8, 1, 6]], True
    return atoms


def test_converged_spce_depends_on_neither_the_splitting_nor_the_choice_of_cell():
    atoms = two_waters()
    energy = spce.SPCE(12.0, 0.35, 27).energy(*arguments(atoms))
    assert spce.SPCE(12.0, 0.55, 50).energy(*arguments(atoms)) == pytest.approx(energy, abs=1e-6)
    doubled = atoms.repeat((2, 1, 1))
    doubled.wrap()
    assert spce.SPCE(12.0, 0.35, 80).energy(*arguments(doubled)) == pytest.approx(2 * energy, abs=1e-6)


def test_spce_in_a_huge_cell_is_the_sum_over_pairs_in_electronvolts():
    atoms = two_waters()
    atoms.cell = [400, 400, 400]
    r = atoms.get_all_distances()[:3, 3:]
    charges = 0.4238 * np.array([-2, 1, 1])
    sixth = (3.16555789 / r[0, 0]) ** 6
    expected = units.Hartree * units.Bohr * charges @ (1 / r) @ charges
    expected += 4 * 78.19743111 * units.kB * sixth * (sixth - 1)
    assert spce.SPCE(150.0).energy(*arguments(atoms)) == pytest.approx(expected, abs=1e-6)


def test_spce_refuses_what_is_not_periodic_water():
    positions, cell, pbc, numbers = arguments(two_waters())
    for order in ([1, 0, 2, 3, 4, 5], [0, 1, 2, 3]):
        with pytest.raises(ValueError, match="order O, H, H"):
            spce.SPCE().energy(positions[order], cell, pbc, numbers[order])
    with pytest.raises(ValueError, match="periodic in all three"):
        spce.SPCE().energy(positions, cell, [True, True, False], numbers)
    with pytest.raises(ValueError, match="must be positive"):
        spce.SPCE(alpha=0.0)


def test_buckingham_has_the_well_of_its_exp_6_form():
    depth, distance, steepness = 0.3, 2.5, 13.0
    scale = depth / (steepness - 6)
    parameters = 6 * scale * math.exp(steepness), distance / steepness, steepness * scale * distance**6
    assert buckingham.pair_energy(distance, *parameters) == pytest.approx(-depth)
    assert slope(lambda step: buckingham.pair_energy(distance + step, *parameters)) == pytest.approx(
        0, abs=1e-8
    )


def test_buckingham_defaults_bind_argon():
    r = np.linspace(3, 5, 201)
    energies = buckingham.pair_energy(r)
    assert (r[energies.argmin()], energies.min() / units.kB) == pytest.approx((3.8, -135), rel=0.05)


def test_buckingham_looks_up_each_pair_of_elements():
    model = buckingham.Buckingham({("Si", "O"): (18000.0, 0.2, 130.0), ("O", "O"): (1400.0, 0.4, 175.0)})
    found = model.pair_energy(np.full(4, 2.0), np.array([14, 8, 8, 14]), np.array([8, 14, 8, 14]))
    mixed = 18000 * math.exp(-10) - 130 / 64
    assert found == pytest.approx([mixed, mixed, 1400 * math.exp(-5) - 175 / 64, 0])
    with pytest.raises(IndexError):
        model.pair_energy(np.array([2.0]), np.array([8]), np.array([1]))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({("Si", "Ox"): (1, 1, 1)}, "'Ox' is not a chemical symbol"),
        ({("Si", "O"): (1, 0, 1)}, "positive decay length"),
        ({("Si", "O"): (1, 1, 1), ("O", "Si"): (2, 1, 1)}, "different parameters"),
    ],
)
def test_buckingham_refuses_bad_tables(table, message):
    with pytest.raises(ValueError, match=message):
        buckingham.Buckingham(table)


def test_bonded_terms_follow_ase_geometry():
    # A ring of five with a tail, 0-5-6-7, so that some atoms are joined by ways of different lengths.
    links = [(0, 1), (2, 1), (2, 3), (3, 4), (4, 0), (0, 5), (5, 6), (7, 6)]
    one_four = [(2, 5), (3, 5), (1, 6), (4, 6), (0, 7)]
    farther = [(2, 6), (3, 6), (1, 7), (2, 7), (3, 7), (4, 7)]
    random = np.random.default_rng(0)
    atoms = Atoms("C8", random.uniform(0, 6, (8, 3)))
    topology = bonded.Topology(
        atoms=[bonded.Atom(*random.uniform([-1, 2, 0.05], [1, 3, 0.2])) for _ in atoms],
        bonds=[bonded.Bond(link, *random.uniform([200, 1], [400, 2])) for link in links],
        angles=[bonded.Angle((1, 0, 5), 50.0, 109.5), bonded.Angle((5, 6, 7), 35.0, 120.0)],
        torsions=[
            bonded.Torsion((1, 0, 5, 6), 1.4, 3, 0.0),
            bonded.Torsion((1, 0, 5, 6), 0.3, 1, 40.0),
            bonded.Torsion((0, 5, 6, 7), 0.8, 2, -75.0),
        ],
    )
    expected = dict.fromkeys(["bonds", "angles", "torsions", "lennard_jones", "coulomb"], 0.0)
    for indices, stiffness, length in topology.bonds:
        expected["bonds"] += stiffness * (atoms.get_distance(*indices) - length) ** 2
    for indices, stiffness, angle in topology.angles:
        expected["angles"] += stiffness * math.radians(atoms.get_angle(*indices) - angle) ** 2
    for indices, amplitude, periodicity, phase in topology.torsions:
        twist = math.radians(periodicity * atoms.get_dihedral(*indices) - phase)
        expected["torsions"] += amplitude * (1 + math.cos(twist))
    coulomb = units.Hartree * units.Bohr / (units.kcal / units.mol)
    for pair in one_four + farther:
        first, second = (topology.atoms[index] for index in pair)
        r = atoms.get_distance(*pair)
        ratio = (first.sigma + second.sigma) / 2 / r
        well = 4 * math.sqrt(first.epsilon * second.epsilon) * (ratio**12 - ratio**6)
        expected["lennard_jones"] += well * (0.4 if pair in one_four else 1)
        expected["coulomb"] += coulomb * first.charge * second.charge / r * (0.7 if pair in one_four else 1)

    model = bonded.BondedForceField(topology, lennard_jones_14_scale=0.4, coulomb_14_scale=0.7)
    positions = arguments(atoms)[0]
    assert model.terms(positions) == pytest.approx(expected, rel=1e-7)
    assert model.energy(positions) == pytest.approx(sum(expected.values()), rel=1e-7)


def test_unbonded_ions_attract_in_full():
    model = bonded.BondedForceField(bonded.Topology([bonded.Atom(1, 2, 0.1), bonded.Atom(-1, 2, 0.1)]))
    assert model.energy(np.array([[0, 0, 0], [2.0, 0, 0]])) == pytest.approx(-166.03186)
    with pytest.raises(ValueError, match=r"shape \(2, 3\), not \(3, 3\)"):
        model.energy(np.eye(3))


@pytest.mark.parametrize("indices", [(0, 2), (0, -1), (1, 1), (0, 1, 1), (0, 0.5)])
def test_bonded_refuses_bad_indices(indices):
    topology = bonded.Topology([bonded.Atom(0, 1, 1)] * 2, [bonded.Bond(indices, 1.0, 1.0)])
    with pytest.raises(ValueError, match="needs 2 different atoms from 0 to 1"):
        bonded.BondedForceField(topology)


def test_an_eam_pair_table_may_be_replaced_by_one_on_another_grid():
    model, energies = load("made_up.eam.fs"), []
    number, r = model.elements[0], 0.6 * model.cutoff
    grid, step = np.linspace(0, model.cutoff, 17, retstep=True)
    for slope in (0.0, 1.0):
        model.pair_times_distance = CubicTables(
            np.tile(slope * grid**2, (len(model.elements),) * 2 + (1,)), step
        )
        energies.append(model.site_energy(np.array([[r, 0, 0]]), number, np.array([number])))
    assert energies[1] - energies[0] == pytest.approx(r / 2)
