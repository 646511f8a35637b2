import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, graphene, make_supercell, molecule, nanotube
from ase.cluster import Icosahedron
from ase.constraints import FixBondLengths
from ase.lattice.hexagonal import Graphite
from scipy.spatial.transform import Rotation

from mlpot.validation.structures import at_rest, is_molecular, phase_of, slab_of, unit_cell

SKEW = [[1, 0, 0], [3, 1, 0], [-2, 4, 1]]


def hard_spheres(count, seed=0):
    """A dense fluid, with the structure factor of a simple liquid: overlapping spheres pushed apart."""
    edge = (14.0 * count) ** (1 / 3)
    positions = np.random.default_rng(seed).random((count, 3)) * edge
    for _ in range(60):
        vectors = (positions[:, None] - positions + edge / 2) % edge - edge / 2
        distances = np.linalg.norm(vectors, axis=2) + np.eye(count)
        positions += 0.3 * (vectors * ((2.45 - distances).clip(min=0) / distances)[..., None]).sum(1)
    return Atoms(f"Cu{count}", positions, cell=[edge] * 3, pbc=True)


def water_box():
    sites, box = hard_spheres(32), Atoms(cell=[9.86] * 3, pbc=True)
    for site, turn in zip(sites.get_scaled_positions(), Rotation.random(32, random_state=0), strict=True):
        box += Atoms("OH2", 9.86 * site + 0.9 * turn.apply(molecule("H2O").positions))
    return box


def hot(atoms, amplitude):
    atoms.rattle(amplitude, seed=1)
    return atoms


def boxed_water():
    atoms = molecule("H2O", cell=[11, 11, 11], pbc=True)
    atoms.wrap()
    return atoms


def periodic(atoms):
    atoms.pbc = True
    return atoms


PHASES = {
    "primitive": (lambda: bulk("Cu"), "crystal"),
    "skewed": (lambda: make_supercell(bulk("Si").repeat(3), SKEW), "crystal"),
    # As far from their sites as just below the melting point.
    "hot 32": (lambda: hot(bulk("Cu", cubic=True).repeat(2), 0.19), "crystal"),
    "hot 108": (lambda: hot(bulk("Cu", cubic=True).repeat(3), 0.22), "crystal"),
    "hot silicon": (lambda: hot(bulk("Si", cubic=True).repeat(2), 0.2), "crystal"),
    "hot hcp": (lambda: hot(bulk("Mg").repeat(3), 0.24), "crystal"),
    "graphite": (lambda: Graphite("C", latticeconstant={"a": 2.46, "c": 6.7}), "crystal"),
    "water": (water_box, "liquid"),
    "graphene with no c": (graphene, "slab"),
    "graphene in a box": (lambda: periodic(graphene(vacuum=8)), "slab"),
    "slab": (lambda: fcc111("Al", (2, 2, 3), vacuum=6, periodic=True), "slab"),
    "wire": (lambda: nanotube(4, 0), "slab"),
    "cluster": (lambda: Icosahedron("Cu", 2), "molecule"),
    "molecule across its box": (boxed_water, "molecule"),
}


@pytest.mark.parametrize("name", PHASES)
def test_phase(name):
    make, expected = PHASES[name]
    assert phase_of(make()) == expected


@pytest.mark.parametrize("count", [32, 64, 108])
def test_liquids_are_not_taken_for_crystals(count):
    assert {phase_of(hard_spheres(count, seed)) for seed in range(5)} == {"liquid"}


def test_rigid_bonds_do_not_hide_what_it_is():
    water = water_box()
    water.constraints = [FixBondLengths([(0, 1), (0, 2)])]
    assert phase_of(water) == "liquid" and is_molecular(molecule("H2O"))
    dimer = Atoms(
        "N2", [[0, 0, 0], [0, 0, 1.1]], cell=[4, 4, 4], pbc=True, constraint=FixBondLengths([(0, 1)])
    )
    assert is_molecular(dimer) and not is_molecular(bulk("Si")) and not is_molecular(graphene())


def test_a_molecule_across_its_box_is_made_whole():
    assert at_rest(boxed_water()).get_all_distances() == pytest.approx(molecule("H2O").get_all_distances())


def test_a_skewed_cell_gives_the_conventional_one():
    unit = unit_cell(make_supercell(bulk("Si", a=5.43), SKEW))
    assert len(unit) == 8 and unit.cell.array == pytest.approx(5.43 * np.eye(3))


def test_silicon_is_cut_through_one_bond_of_each_surface_atom():
    slab = slab_of(bulk("Si", a=5.43, cubic=True), (1, 1, 1), 9.0).repeat((2, 2, 1))
    assert set((slab.get_all_distances(mic=True) < 2.5).sum(1) - 1) == {3, 4}
