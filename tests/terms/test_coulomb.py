"""The Coulomb term against published lattice sums, formulas and finite differences."""

import copy
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.units import Bohr, Hartree
from scipy.special import erfc

import mlpot
from mlpot import testing
from mlpot.core.derivatives import differentiate_term
from mlpot.serving.samples import predict
from mlpot.terms import Coulomb, ewald
from mlpot.terms.coulomb import charges_and_dipole
from tests.helpers import assert_same, evaluate, morse_pair, needs
from tests.terms.helpers import learned

pytestmark = pytest.mark.slow

COULOMB = Hartree * Bohr
SALT = {"Na": 1, "Cl": -1}
periodic = needs("torchpme")


@pytest.fixture(params=["waves", "mesh"])
def method(request, monkeypatch):
    """Small cells go through the mesh too."""
    if request.param == "mesh":
        monkeypatch.setattr(ewald, "_ATOMS_WITHOUT_MESH", 0)
        monkeypatch.setattr(ewald, "_MESH_POINT_COST", 0)
    return request.param


def shaken_salt(pbc=True):
    atoms = bulk("NaCl", "rocksalt", a=5.64, cubic=True)
    atoms.set_cell(atoms.cell.array @ [[1, 0.2, 0.1], [0, 1.1, -0.3], [0.15, 0, 0.9]], scale_atoms=True)
    atoms.rattle(0.3, seed=0)
    atoms.pbc = pbc
    return atoms


def textbook_ewald(atoms, charges):
    """Energy and forces with another splitting, converged to rounding, for cells of 5 to 10 Å."""
    alpha, volume = 0.35, atoms.get_volume()
    multiples = np.array(list(product(range(-7, 8), repeat=3)))
    vectors = (atoms.positions[:, None] - atoms.positions)[:, :, None] + multiples @ atoms.cell.array
    r = np.linalg.norm(vectors, axis=-1)
    r[r == 0] = 1e9
    products = (charges[:, None] * charges)[..., None]
    energy = (products * erfc(alpha * r) / r).sum() / 2
    slopes = erfc(alpha * r) / r + 2 * alpha / np.sqrt(np.pi) * np.exp(-((alpha * r) ** 2))
    forces = ((products * slopes / r**2)[..., None] * vectors).sum((1, 2))
    waves = 2 * np.pi * multiples[multiples.any(1)] @ atoms.cell.reciprocal().array
    squares, phases = (waves**2).sum(1), np.exp(1j * atoms.positions @ waves.T)
    weights, factors = 4 * np.pi / volume * np.exp(-squares / (4 * alpha**2)) / squares, charges @ phases
    energy += weights @ abs(factors) ** 2 / 2 - alpha / np.sqrt(np.pi) * charges @ charges
    energy -= np.pi * charges.sum() ** 2 / (2 * volume * alpha**2)
    forces += charges[:, None] * (weights * (phases * factors.conj()).imag) @ waves
    return COULOMB * energy, COULOMB * forces


@periodic
@pytest.mark.parametrize(
    ("formula", "lattice", "edge", "bond", "madelung"),
    [
        ("NaCl", "rocksalt", 5.64, 1 / 2, 1.747564594633),
        ("CsCl", "cesiumchloride", 4.12, 3**0.5 / 2, 1.762674773071),
    ],
)
def test_madelung_constants(formula, lattice, edge, bond, madelung, method):
    term = Coulomb({"Na": 1, "Cs": 1, "Cl": -1})
    for length, repeat in ((edge, 1), (2.0, 1), (0.93 * edge, (1, 2, 3)), (3 * edge, 1)):
        atoms = bulk(formula, lattice, a=length).repeat(repeat)
        found = evaluate(term, atoms)
        assert -found["energy"] * bond * length / (COULOMB * len(atoms) / 2) == pytest.approx(
            madelung, abs=1e-6
        )
    # The energy falls as one over a length, which fixes the pressure.
    np.testing.assert_allclose(found["stress"][:3] * atoms.get_volume(), -found["energy"] / 3, rtol=1e-4)


@periodic
def test_a_large_crystal_takes_the_mesh():
    atoms = bulk("NaCl", "rocksalt", a=5.64, cubic=True).repeat(4)
    assert ewald.Split(1e-6).mesh_for(atoms.cell.array, len(atoms)) is not None
    energy = evaluate(Coulomb(SALT), atoms)["energy"]
    assert -energy * 2.82 / (COULOMB * 256) == pytest.approx(1.747564594633, abs=1e-6)


@periodic
@pytest.mark.parametrize("accuracy", [1e-3, 1e-6])
def test_forces_are_as_accurate_as_asked(accuracy, method):
    atoms = shaken_salt().repeat((1, 1, 2))
    atoms.rattle(0.4, seed=1)
    charges = np.random.default_rng(0).choice([-1.0, 1.0], len(atoms))
    assert charges.sum()
    atoms.set_initial_charges(charges)
    found, (energy, forces) = evaluate(Coulomb(accuracy=accuracy), atoms), textbook_ewald(atoms, charges)
    assert np.sqrt(((found["forces"] - forces) ** 2).sum(1).mean()) < accuracy * COULOMB
    assert abs(found["energy"] - energy) < accuracy * COULOMB * len(atoms)


@periodic
def test_a_charged_cell_has_a_neutralizing_background(method):
    atoms = Atoms("Na", cell=[5, 5, 5], pbc=True)
    assert evaluate(Coulomb(SALT), atoms)["energy"] == pytest.approx(-2.837297479 * COULOMB / 10, abs=2e-6)


@periodic
def test_any_cell_of_one_lattice_gives_the_same(method):
    atoms, term = shaken_salt(), Coulomb(SALT)
    expected = evaluate(term, atoms)
    for change in ([[1, 7, 0], [0, 1, 0], [-5, 3, 1]], [[0, 1, 0], [1, 0, 0], [0, 0, 1]]):
        other = atoms.copy()
        other.cell = change @ atoms.cell.array
        other.positions += np.random.default_rng(0).integers(-900, 900, (8, 3)) @ atoms.cell.array
        assert_same(evaluate(term, other), expected, 1e-8 if method == "waves" else 3e-5)


@periodic
@pytest.mark.parametrize("pbc", [True, (True, False, True), False], ids=["crystal", "slab", "molecule"])
@pytest.mark.parametrize("make", [lambda: Coulomb(SALT), learned], ids=["fixed", "learned"])
def test_physics(make, pbc):
    term, atoms = make(), shaken_salt(pbc)[:4]
    for check in (testing.check_translation, testing.check_rotation, testing.check_permutation):
        check(term, atoms)
    testing.check_forces(term, atoms)
    testing.check_stress(term, atoms)
    # A wider slab gets more vacuum, and so another error within the accuracy.
    testing.check_extensivity(term, atoms, tolerance=1e-6)


@periodic
def test_the_mesh_has_the_derivatives_of_its_energy(monkeypatch):
    monkeypatch.setattr(ewald, "_ATOMS_WITHOUT_MESH", 0)
    monkeypatch.setattr(ewald, "_MESH_POINT_COST", 0)
    atoms = shaken_salt()[:3]
    testing.check_forces(Coulomb(SALT, accuracy=1e-3), atoms, tolerance=1e-7)
    testing.check_stress(Coulomb(SALT, accuracy=1e-3), atoms, tolerance=1e-7)


@periodic
def test_the_energy_is_smooth_as_the_cell_grows():
    """At a poor accuracy, where a pair or a wave that left its sum abruptly would show."""
    calculator = mlpot.MLPotCalculator(Coulomb(SALT, accuracy=1e-2))
    start, logarithms, energies, slopes = bulk("NaCl", "rocksalt", a=5.0), np.linspace(0, 0.3, 61), [], []
    for logarithm in logarithms:
        atoms = start.copy()
        atoms.set_cell(start.cell * np.exp(logarithm), scale_atoms=True)
        energies.append(calculator.get_potential_energy(atoms))
        slopes.append(calculator.get_stress(atoms)[:3].sum() * atoms.get_volume())
    work = (np.array(slopes[1:]) + slopes[:-1]) / 2 * np.diff(logarithms)
    np.testing.assert_allclose(np.diff(energies), work, atol=3e-5)


@periodic
@pytest.mark.parametrize("third", [0.0, 0.3, 900.0])
def test_a_sheet_of_salt_has_the_madelung_constant_of_a_square_lattice(third, method):
    atoms = Atoms("NaCl", [[0, 0, 7], [2.8, 0, 7]], cell=[[2.8, 2.8, 0], [-2.8, 2.8, 0], [0, 0, third]])
    atoms.pbc = True, True, False
    atoms.rotate(40, [1, 2, 0.5], rotate_cell=True)
    assert -evaluate(Coulomb(SALT), atoms)["energy"] * 2.8 / COULOMB == pytest.approx(1.6155426267, abs=1e-6)


@periodic
def test_two_charged_sheets_attract_as_a_capacitor_does(method):
    atoms = Atoms("NaCl", [[0, 0, 0], [15, 1, 0.5]], cell=[0, 3, 4], pbc=(False, True, True))
    near = evaluate(Coulomb(SALT), atoms)
    atoms.positions[1, 0] += 10
    pull = 2 * np.pi * COULOMB / 12
    np.testing.assert_allclose(near["forces"], [[pull, 0, 0], [-pull, 0, 0]], atol=3e-5)
    assert evaluate(Coulomb(SALT), atoms)["energy"] - near["energy"] == pytest.approx(10 * pull, abs=3e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_molecule_is_the_sum_over_its_pairs(dtype):
    atoms = molecule("H2O") + molecule("NH3")
    atoms.positions[3:] += 30
    atoms.positions += 10_000
    atoms.set_initial_charges(charges := np.array([-0.8, 0.4, 0.4, 0.1, 0.3, 0.3, 0.3]))
    shares = COULOMB / 2 * charges * (charges / (atoms.get_all_distances() + np.diag([np.inf] * 7))).sum(1)
    np.testing.assert_allclose(evaluate(Coulomb(), atoms, dtype=dtype)["energies"], shares, atol=1e-10)
    assert_same(evaluate(Coulomb(), atoms[:1]), {"energy": 0, "forces": np.zeros((1, 3))})


@periodic
@pytest.mark.parametrize("make", [lambda: Coulomb(SALT), learned], ids=["fixed", "learned"])
def test_molecules_slabs_and_crystals_share_a_batch(make):
    frames = [shaken_salt(False)[:3], shaken_salt(), Atoms("Na"), shaken_salt((1, 1, 0)), shaken_salt(False)]
    frames[0].info["charge"] = 1
    term = make().double()
    with torch.no_grad():
        found = predict(term, mlpot.Batch.from_atoms(frames, term.cutoff))
    alone = [evaluate(term, atoms) for atoms in frames]
    energies = found.energy.numpy() * [len(atoms) for atoms in frames]
    np.testing.assert_allclose(energies, [each["energy"] for each in alone], atol=1e-10)
    np.testing.assert_allclose(found.forces, np.concatenate([each["forces"] for each in alone]), atol=1e-10)
    np.testing.assert_allclose(found.stress[1], alone[1]["stress"], atol=1e-10)


@periodic
def test_learned_charges_in_a_large_box_are_as_in_a_molecule():
    atoms = Atoms("HOH", [[-0.96, 0, 0], [0, 0, 0], [0.96, 0, 0]])
    alone = evaluate(learned(), atoms)
    atoms.cell, atoms.pbc = [60, 60, 60], True
    assert_same(evaluate(learned(), atoms), alone, 1e-5, names=("energy", "forces"))


@periodic
@pytest.mark.parametrize("pbc", [True, (True, True, False), False], ids=["crystal", "slab", "molecule"])
def test_second_derivatives_by_positions_and_cell(pbc, method):
    term = learned(accuracy=1e-3).double().requires_grad_(False)
    batch = mlpot.Batch.from_atoms(shaken_salt(pbc)[:4], term.cutoff)

    def slopes(geometry):
        found = differentiate_term(term, replace(batch, positions=geometry[:4], cells=geometry[None, 4:]))
        return torch.cat([found.forces.flatten(), found.strain_gradients[0]])

    start = torch.cat([batch.positions, batch.cells[0]])
    moves = torch.randn(2, 7, 3, dtype=torch.float64)
    expected = torch.stack([(slopes(start + 1e-5 * m) - slopes(start - 1e-5 * m)) / 2e-5 for m in moves])
    forward = torch.func.vmap(lambda move: torch.func.jvp(slopes, (start,), (move,))[1])(moves)
    np.testing.assert_allclose(forward, expected, atol=1e-6, rtol=1e-6)
    backward = torch.func.jacrev(slopes)(start)
    np.testing.assert_allclose(moves.flatten(1) @ backward.flatten(1).T, expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("info", "initial", "total"),
    [
        ({}, None, 0),
        ({"charge": -1}, None, -1),
        ({"Total_Charge": np.array([2])}, [0, 0, 0], 2),
        ({}, [1, 0, 0], 1),
    ],
)
def test_learned_charges_add_up_to_the_total(info, initial, total):
    atoms = molecule("H2O")
    atoms.info = info
    atoms.set_initial_charges(initial)
    charges = charges_and_dipole(learned(), atoms)["charges"]
    assert charges.sum() == pytest.approx(total, abs=1e-12)
    assert charges[1] == pytest.approx(charges[2], abs=1e-6)


def test_untrained_charges_follow_electronegativity():
    charges = charges_and_dipole(Coulomb("learned", elements="H,O"), molecule("H2O"))["charges"]
    assert charges[0] < -0.1 < 0.05 < charges[1]


def test_a_calculator_notices_a_new_total_charge():
    atoms = molecule("H2O", calculator=mlpot.MLPotCalculator(learned()))
    neutral = atoms.get_potential_energy()
    atoms.info["charge"] = 1
    assert atoms.get_potential_energy() == evaluate(learned(), atoms)["energy"] != neutral


@pytest.mark.parametrize("distance", [5.0, 4.0], ids=["leveling", "charge_cutoff"])
def test_learned_charges_are_smooth(distance):
    sides = (Atoms("NaCl", [[0, 0, 0], [distance + step, 0, 0]]) for step in (-1e-7, 1e-7))
    inside, outside = (evaluate(learned(), atoms, dtype="float64") for atoms in sides)
    assert abs(outside["forces"]).max() > 0.01
    assert_same(inside, outside, 1e-6)


def test_the_dipole():
    atoms = Atoms("NaCl", [[1, 2, 3], [1, 2, 5.5]])
    found = charges_and_dipole(Coulomb(SALT), atoms)
    assert found["charges"].tolist() == [1, -1]
    assert found["dipole"].tolist() == [0, 0, -2.5]


@periodic
@pytest.mark.filterwarnings("error")
def test_it_stays_eager_quietly_while_another_term_compiles():
    potential, atoms = morse_pair() + Coulomb(SALT), shaken_salt()
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    calculator.get_forces(atoms)
    assert [runner.compilations > 0 for runner in calculator.evaluator.runners] == [True, False]
    assert_same(calculator.results, evaluate(potential, atoms))
    assert potential.reach == np.inf


@pytest.mark.parametrize(
    "make",
    [lambda: Coulomb({11: 1, "Cl": -1}, accuracy=1e-4), Coulomb, lambda: learned(charge_cutoff=9)],
    ids=["elements", "initial", "learned"],
)
def test_it_is_saved_and_copied(make, tmp_path):
    term, atoms = make(), shaken_salt(False)
    atoms.set_initial_charges(np.linspace(-1, 2, 8))
    mlpot.save(term, tmp_path / "model.mlpot")
    for other in (mlpot.load(tmp_path / "model.mlpot"), copy.deepcopy(term)):
        assert (other.cutoff, other.dtype, other.elements) == (term.cutoff, term.dtype, term.elements)
        assert_same(evaluate(other, atoms), evaluate(term, atoms), 0)


@pytest.mark.parametrize(
    ("charges", "options", "message"),
    [
        ("learnt", {}, "charges must be"),
        ([1, -1], {}, "set_initial_charges"),
        ({}, {}, "at least one"),
        ({"Na": 1, 11: 2}, {}, "each element once"),
        ({"Xy": 1}, {}, "'Xy' is neither"),
        ({"Na": float("nan")}, {}, "charge of Na"),
        ("learned", {}, "need the elements"),
        ("learned", {"elements": ["H"], "charge_cutoff": 0}, "charge_cutoff must be"),
        (SALT, {"elements": ["Na"]}, "apply only"),
        (SALT, {"accuracy": 0}, "accuracy must be"),
    ],
)
def test_bad_options_are_refused(charges, options, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        Coulomb(charges, **options)


@pytest.mark.parametrize(
    ("make", "atoms", "message"),
    [
        (Coulomb, Atoms("Na"), "has none"),
        (Coulomb, Atoms("Na", charges=[np.nan]), "finite"),
        (lambda: Coulomb(SALT), Atoms("K"), "atom 0 is K"),
        (learned, Atoms("K"), "atom 0 is K"),
        (learned, Atoms("Na", info={"charge": "plus"}), "must be the total charge"),
        (learned, Atoms("Na", info={"charge": 1, "total_charge": 0}), "two total charges"),
        (lambda: Coulomb(SALT), Atoms("NaCl"), "same point"),
        (lambda: Coulomb(SALT), shaken_salt((0, 0, 1)), "wire"),
        (lambda: Coulomb(SALT), shaken_salt((1, 1, 0))[1:], "net charge of -1"),
        (lambda: Coulomb(SALT), Atoms("Na5001", np.arange(15003).reshape(-1, 3)), "limit is 5,000"),
        (lambda: Coulomb(SALT), bulk("NaCl", "rocksalt", a=0.564), "neighbors within"),
        pytest.param(
            lambda: Coulomb(SALT), Atoms("Na", cell=[3000] * 3, pbc=True), "mesh points", marks=periodic
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_structures_are_refused(make, atoms, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        evaluate(make(), atoms)


def test_only_periodic_cells_need_torch_pme(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchpme", None)
    monkeypatch.delitem(sys.modules, "mlpot.terms.reciprocal", raising=False)
    assert evaluate(Coulomb(SALT), shaken_salt(False))["energy"] < 0
    with pytest.raises(mlpot.MLPotError, match=r"pip install 'mlpot\[coulomb\]'"):
        evaluate(Coulomb(SALT), shaken_salt())
