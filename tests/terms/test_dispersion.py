"""The D3 term against the library's own ASE calculator."""

import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule

import mlpot
from mlpot import testing
from mlpot.core.derivatives import differentiate_term
from mlpot.terms import Dispersion, dispersion
from tests.helpers import assert_same, evaluate, network, silicon_carbide

DFTD3 = pytest.importorskip("dftd3.ase").DFTD3


def ethanol():
    atoms = molecule("CH3CH2OH")
    atoms.rattle(0.05, seed=0)
    return atoms


def reference(atoms, **options):
    calculator = DFTD3(**({"method": "PBE", "damping": "d3bj"} | options))
    calculator.get_forces(atoms)
    return calculator.results


@pytest.mark.parametrize("make", [ethanol, silicon_carbide])
@pytest.mark.parametrize(
    ("functional", "damping"),
    [("PBE", "d3bj"), ("B3LYP", "d3zero"), ("pbe0", "d3bjm"), ("BLYP", "d3zerom"), ("TPSS", "d3op")],
)
def test_it_matches_the_library(functional, damping, make):
    expected = reference(make(), method=functional, damping=damping)
    assert abs(expected["forces"]).max() > 1e-3
    assert_same(evaluate(Dispersion(functional, damping), make()), expected, 1e-11)


def test_the_three_body_term():
    expected = reference(ethanol(), params_tweaks={"method": "PBE", "atm": True})
    assert abs(expected["energy"] - reference(ethanol())["energy"]) > 1e-5
    assert_same(evaluate(Dispersion("PBE", three_body=True), ethanol()), expected, 1e-11)


def test_a_skewed_left_handed_cell_with_atoms_outside():
    atoms = silicon_carbide()
    expected = reference(atoms)
    atoms.positions += np.random.default_rng(0).integers(-50, 50, (8, 3)) @ atoms.cell.array
    atoms.cell = [[0, 1, 6], [1, 0, 0], [-4, 0, 1]] @ atoms.cell.array
    assert_same(evaluate(Dispersion("PBE"), atoms), expected, 1e-10)


@pytest.mark.parametrize("pbc", [(True, True, False), (False, True, False)], ids=["slab", "wire"])
@pytest.mark.parametrize("length", [0, 0.5, 500])
def test_open_axes_are_vacuum_whatever_their_vectors(pbc, length):
    atoms, is_open = fcc111("Cu", (1, 1, 3), vacuum=1), ~np.array(pbc)
    atoms.rattle(0.1, seed=0)
    atoms.rotate(35, [1, 2, 3], rotate_cell=True)
    directions = atoms.cell.array / atoms.cell.lengths()[:, None]
    atoms.cell[is_open], atoms.pbc = 100 * directions[is_open], True
    expected = reference(atoms)
    atoms.cell[is_open], atoms.pbc = length * directions[is_open], pbc
    found = evaluate(Dispersion("PBE"), atoms)
    assert_same(found, expected, 1e-10, names=("energy", "forces"))
    if length:
        virial = expected["stress"] * atoms.get_volume() * (100 / length) ** is_open.sum()
        np.testing.assert_allclose(found["stress"] * atoms.get_volume(), virial, atol=1e-9)


def test_physics():
    testing.check_all(Dispersion("PBE"), ethanol())
    testing.check_batching(Dispersion("PBE"), silicon_carbide()[:3])
    testing.check_stress(Dispersion("PBE"), silicon_carbide()[:3])


def test_second_derivatives():
    atoms, term = molecule("H2O"), Dispersion("PBE")
    batch, move = mlpot.Batch.from_atoms(atoms), torch.randn(3, 3, dtype=torch.float64)
    _, found = torch.func.jvp(
        lambda positions: differentiate_term(term, replace(batch, positions=positions)).forces,
        (batch.positions,),
        (move,),
    )
    ahead, behind = (reference(Atoms("OH2", atoms.positions + s * move.numpy())) for s in (1e-5, -1e-5))
    np.testing.assert_allclose(found, (ahead["forces"] - behind["forces"]) / 2e-5, atol=1e-8, rtol=1e-5)


def test_a_sum_is_saved_without_code_and_its_calculator_is_pickled(tmp_path):
    potential, atoms = network() + Dispersion("r2SCAN"), silicon_carbide()
    mlpot.save(potential, tmp_path / "model.mlpot")
    calculator = pickle.loads(pickle.dumps(mlpot.MLPotCalculator(tmp_path / "model.mlpot", compile=False)))
    expected = evaluate(network(), atoms)["forces"] + reference(atoms, method="r2SCAN")["forces"]
    np.testing.assert_allclose(calculator.get_forces(atoms), expected, atol=1e-10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("PBF",), "no d3bj parameters for .*'PBF'"),
        (("PBE", "bj"), "damping must be"),
        ((3,), "must be a name"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        Dispersion(*arguments)


@pytest.mark.parametrize(
    ("atoms", "message"),
    [(Atoms("Og"), "atom 0 is Og"), (Atoms("H2"), "same point"), (bulk("Cu", a=0.36), "neighbors within")],
    ids=["element", "coincident", "nanometers"],
)
def test_bad_structures_are_refused(atoms, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        evaluate(Dispersion("PBE"), atoms)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "dftd3.interface", None)
    dispersion._damping_parameters.cache_clear()
    with pytest.raises(mlpot.MLPotError, match=r"pip install 'mlpot\[dispersion\]'"):
        Dispersion("PBE")
