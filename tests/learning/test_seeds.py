from collections import Counter

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.constraints import FixAtoms
from ase.neighborlist import neighbor_list

from mlpot.learning.seeds import Start, first_structures


def alloy():
    atoms = bulk("Cu", a=3.72, cubic=True)
    atoms.symbols[0] = "Au"
    return atoms


def seeds_of(*structures, count=200):
    return first_structures([Start(atoms) for atoms in structures], count, np.random.default_rng(0))


def of_kind(frames, kind):
    return [atoms for atoms in frames if atoms.info["config_type"] == kind]


def test_an_alloy_gets_every_kind_of_structure():
    frames = seeds_of(alloy())
    formulas = {
        kind: {atoms.get_chemical_formula() for atoms in of_kind(frames, kind)}
        for kind in {atoms.info["config_type"] for atoms in frames}
    }
    surfaces = formulas.pop("surface")
    assert formulas == {
        "shaken": {"Au8Cu24"},
        "swapped": {"Au8Cu24"},
        "scaled": {"AuCu3"},
        "vacancy": {"Au7Cu24", "Au8Cu23"},
        "interstitial": {"Au9Cu24", "Au8Cu25"},
        "dimer": {"Cu2", "AuCu", "Au2"},
        "free atom": {"Cu", "Au"},
    }
    assert surfaces and all(
        3 * a.symbols.count("Au") == a.symbols.count("Cu") for a in of_kind(frames, "surface")
    )
    # No two gold atoms touch in the ordered crystal.
    assert all(len(neighbor_list("i", a, {("Au", "Au"): 3.0})) for a in of_kind(frames, "swapped"))
    assert all(not len(neighbor_list("i", atoms, 10.0)) for atoms in of_kind(frames, "free atom"))


@pytest.mark.parametrize(
    ("atoms", "bond"),
    [(alloy(), 2.63), (bulk("Si"), 2.35), (bulk("Ar", a=5.26), 3.72), (molecule("CH3CH2OH"), 0.97)],
    ids=["alloy", "silicon", "argon", "ethanol"],
)
def test_no_atoms_are_crushed_and_dimers_span_the_bond(atoms, bond):
    frames = seeds_of(atoms)
    others = [each for each in frames if each.info["config_type"] != "dimer"]
    assert not any(len(neighbor_list("i", each, 0.55 * bond)) for each in others)
    lengths = [each.get_distance(0, 1) for each in of_kind(frames, "dimer")]
    assert min(lengths) < 0.9 * bond and max(lengths) > 1.5 * bond


def test_a_small_budget_keeps_the_mix():
    kinds = Counter(atoms.info["config_type"] for atoms in seeds_of(alloy(), count=16))
    assert kinds.total() == 16 and kinds["free atom"] == 2
    assert all(kinds[kind] for kind in ("shaken", "scaled", "dimer", "surface"))


def test_unlike_elements_and_molecules_are_not_swapped():
    for atoms in (bulk("NaCl", "rocksalt", a=5.64), molecule("CH3CH2OH")):
        assert not of_kind(seeds_of(atoms), "swapped")


def test_frames_are_periodic_only_if_their_start_is():
    assert not any(atoms.pbc.any() for atoms in seeds_of(molecule("H2O")))
    assert all(atoms.pbc.all() for atoms in seeds_of(bulk("Cu")))


def test_labels_are_of_whole_forces_and_the_start_is_left_alone():
    slab = fcc111("Pt", (2, 2, 3), vacuum=8)
    slab.set_constraint(FixAtoms(range(4)))
    slab.set_momenta(np.ones((12, 3)))
    before = slab.copy()
    frames = seeds_of(slab)
    assert not any(atoms.constraints or atoms.has("momenta") for atoms in frames)
    assert slab == before and slab.constraints and (slab.get_momenta() == before.get_momenta()).all()


def test_every_element_of_several_starts_has_its_free_atom():
    frames = seeds_of(bulk("Cu"), bulk("Al"), Atoms("Pt2", [[0, 0, 0], [0, 0, 2.4]]), count=12)
    assert {str(atoms.symbols) for atoms in of_kind(frames, "free atom")} == {"Cu", "Al", "Pt"}


@pytest.mark.parametrize(("edge", "atoms"), [(6.2, 24), (5.5, 96)])
def test_a_box_that_is_nearly_wide_enough_is_labelled_as_it_is(edge, atoms):
    box = molecule("H2O", cell=[edge / 2] * 3, pbc=True).repeat(2)
    assert len(Start(box, "liquid").cell) == atoms
