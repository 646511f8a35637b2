"""Awkward structures, for each kind of potential."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.calculator import PropertyNotImplementedError

import mlpot
from mlpot.calculators import lennard_jones
from mlpot.core.batch import Batch
from tests.helpers import assert_same, evaluate, message_passing, morse_pair, network, silicon_carbide

pytestmark = pytest.mark.slow

LOCAL = {
    "pair": morse_pair,
    "network": network,
    "messages": message_passing,
    "sum": lambda: morse_pair() + network(),
}
EVERY = LOCAL | {"structure": lambda: mlpot.wrap(lennard_jones.cluster_energy)}


@pytest.fixture(params=LOCAL)
def local(request):
    return LOCAL[request.param]().double()


@pytest.fixture(params=EVERY)
def potential(request):
    return EVERY[request.param]().double()


def cluster():
    atoms = silicon_carbide()
    return Atoms(atoms.numbers, atoms.positions)


def test_isolated_atoms_have_their_offsets_and_no_force():
    model = network()
    carbon, silicon = model.offsets.tolist()
    for potential, scale in (
        (model, 1),
        (message_passing(), 1),
        (morse_pair(), 0),
        (model + morse_pair(), 1),
    ):
        alone = evaluate(potential, Atoms("C"))
        apart = evaluate(potential, Atoms("CSi", [[0, 0, 0], [0, 0, 5.2]]))
        assert alone["energy"] == pytest.approx(scale * carbon, abs=1e-6)
        assert apart["energies"] == pytest.approx([scale * carbon, scale * silicon], abs=1e-6)
        assert not alone["forces"].any() and not apart["forces"].any()
    assert evaluate(EVERY["structure"](), Atoms("C"))["energy"] == 0


def test_cell_smaller_than_the_cutoff_equals_its_repeat(local):
    small = bulk("Si", "fcc", a=3.7)
    one, many = evaluate(local, small), evaluate(local, small.repeat(3))
    assert many["energies"] == pytest.approx(one["energy"], abs=1e-9)
    assert many["stress"] == pytest.approx(one["stress"], abs=1e-10)
    assert abs(one["stress"][0]) > 1e-4


@pytest.mark.parametrize("change", [[[1, 0, 0], [17, 1, 0], [-40, 23, 1]], [[0, 1, 0], [1, 0, 0], [0, 0, 1]]])
def test_skewed_or_left_handed_cell_changes_nothing(local, change):
    atoms, other = silicon_carbide(), silicon_carbide()
    other.cell = np.array(change) @ atoms.cell.array
    assert_same(evaluate(local, other), evaluate(local, atoms))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-4)])
def test_atoms_outside_the_box(local, dtype, tolerance):
    atoms, other = silicon_carbide(), silicon_carbide()
    other.positions += np.random.default_rng(0).integers(-9, 9, (8, 3)) @ atoms.cell.array
    assert_same(evaluate(local, other, dtype=dtype), evaluate(local, atoms, dtype=dtype), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-4)])
def test_molecule_far_from_the_origin(potential, dtype, tolerance):
    far = cluster()
    far.positions += 10_000
    assert_same(evaluate(potential, far, dtype=dtype), evaluate(potential, cluster(), dtype=dtype), tolerance)


def test_slab_ignores_its_third_vector_but_for_the_volume(local):
    slab = fcc111("Si", (2, 2, 3), a=3.7)
    slab.rattle(0.1, seed=0)
    results = {}
    for height in (0, 1e-3, 500):
        slab.cell[2] = [0, 0, height]
        results[height] = evaluate(local, slab)
        assert_same(results[height], results[0], names=("energy", "forces"))
    assert results[1e-3]["stress"] * 1e-3 == pytest.approx(results[500]["stress"] * 500)
    slab.cell[2] = 0
    with pytest.raises(PropertyNotImplementedError):
        mlpot.MLPotCalculator(local).get_stress(slab)


def test_molecule_without_a_cell_has_no_stress(potential):
    with pytest.raises(PropertyNotImplementedError):
        mlpot.MLPotCalculator(potential).get_stress(cluster())


@pytest.mark.parametrize("axis", range(3))
def test_atoms_in_a_line_have_finite_forces_and_hessian(potential, axis):
    # The last atom has fewer neighbors than the others, so its row is padded.
    atoms = Atoms("CSiCSi", np.outer([0, 1.7, 3.4, 7.0], np.eye(3)[axis]))
    forces = evaluate(potential, atoms)["forces"]
    assert np.isfinite(forces).all() and abs(np.delete(forces, axis, 1)).max() < 1e-9
    batch = Batch.from_atoms(atoms, potential.cutoff)
    rest = batch.tensors()[1:]
    hessian = torch.autograd.functional.hessian(
        lambda x: potential(batch.with_tensors([x, *rest])).sum(), batch.positions
    )
    for direction in range(3):
        sides = []
        for step in (1e-5, -1e-5):
            moved = atoms.copy()
            moved.positions[1, direction] += step
            sides.append(evaluate(potential, moved)["forces"])
        np.testing.assert_allclose(hessian[1, direction], (sides[1] - sides[0]) / 2e-5, atol=1e-5)


@pytest.mark.parametrize("build", [network, message_passing])
def test_pair_crossing_the_cutoff_is_continuous(build):
    model = build().double()

    def at(distance):
        return evaluate(model, Atoms("CSiC", [[0, 0, 0], [-1.7, 0.3, 0], [distance, 0, 0]]))

    assert_same(at(4.5 - 1e-5), at(4.5 + 1e-5), 1e-8)
    assert abs(at(3.5)["forces"][2, 0]) > 1e-4


@pytest.mark.parametrize("pair", ["HH", "CH", "OH", "CC", "CO", "OO"])
def test_dimer_energy_rises_all_the_way_in(ethanol_model, pair):
    start = 0.6 if pair == "HH" else 0.8 if "H" in pair else 1.1
    distances = np.linspace(start, 0.3, 30)
    energies = [evaluate(ethanol_model, Atoms(pair, [[0, 0, 0], [0, 0, r]]))["energy"] for r in distances]
    assert (np.diff(energies) > 0).all()
    assert energies[-1] - energies[0] > 5


def test_atom_pushed_into_its_neighbor_in_a_molecule_meets_no_hole(ethanol_model):
    atoms, energies = molecule("CH3CH2OH"), []
    for distance in np.linspace(0.9, 0.3, 30):
        atoms.set_distance(2, 3, distance, fix=0)
        energies.append(evaluate(ethanol_model, atoms)["energy"])
    assert (np.diff(energies) > 0).all()


@pytest.mark.parametrize("scale", [[0.1, 0.1, 0.1], [1, 1, 1e-5], [1e-4, 1e-4, 1e-4]])
def test_cell_in_nanometers_or_collapsed_is_refused(local, scale):
    atoms = silicon_carbide(repeat=8)
    atoms.set_cell(atoms.cell.array * np.array(scale)[:, None], scale_atoms=True)
    with pytest.raises(mlpot.MLPotError, match="limit is 5,000"):
        evaluate(local, atoms)


def test_periodic_axes_without_a_cell_are_refused(potential):
    with pytest.raises(mlpot.MLPotError, match="no volume"):
        evaluate(potential, Atoms("C2", [[0, 0, 0], [0, 0, 1.5]], pbc=True))


def test_unknown_element_is_named():
    atoms = silicon_carbide()
    atoms.symbols[3] = "Ge"
    with pytest.raises(mlpot.MLPotError, match="atom 3 is Ge.*C, Si"):
        evaluate(network() + morse_pair(), atoms)


def test_nan_position_is_named(potential):
    atoms = cluster()
    atoms.positions[5, 1] = np.nan
    with pytest.raises(mlpot.MLPotError, match=r"atoms \[5\]"):
        evaluate(potential, atoms)


@pytest.mark.parametrize("image", [0, 1])
def test_atoms_at_one_point_are_named(potential, image):
    atoms = silicon_carbide()
    atoms.positions[6] = atoms.positions[2] + image * atoms.cell[0]
    with pytest.raises(mlpot.MLPotError, match="atoms 2 and 6"):
        evaluate(potential, atoms)


def test_atoms_that_meet_under_a_reused_list_are_named(local):
    atoms = Atoms("C2", [[0, 0, 0], [0, 0, 0.2]], calculator=mlpot.MLPotCalculator(local))
    atoms.get_forces()
    atoms.positions[:, 2] = 0.1
    with pytest.raises(mlpot.MLPotError, match="atoms 0 and 1"):
        atoms.get_forces()
