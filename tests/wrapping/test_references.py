"""Wrapped Lennard-Jones against NIST and ASE, and the network's repulsion against its formula."""

import json

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.lj import LennardJones
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from ase.phonons import Phonons

import mlpot
from mlpot.calculators import lennard_jones
from tests.helpers import ARGON, argon_pair, evaluate, network, shared

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", range(8))
@pytest.mark.parametrize("kind", ["pair", "structure"])
def test_nist_pair_energies_and_virials(case, kind):
    folder = shared("data/nist_lj")
    reference = json.loads((folder / "reference.json").read_text())["cases"][case]
    atoms, cutoff = ase.io.read(folder / reference["file"]), reference["cutoff"]
    if kind == "pair":
        potential = mlpot.wrap_pair(lennard_jones.pair_energy, cutoff)
    else:
        potential = mlpot.wrap(lennard_jones.box_energy, params={"cutoff": cutoff})
    results = evaluate(potential, atoms)
    found = [results["energy"], -results["stress"][:3].sum() * atoms.get_volume()]
    for source, tolerance in (("published", 5e-5), ("recomputed", 1e-10)):
        assert found == pytest.approx(
            [reference[source]["U_pair"], reference[source]["W_pair"]], rel=tolerance
        )


def both_calculators():
    return mlpot.MLPotCalculator(argon_pair(shift=True), compile=False), LennardJones(rc=8.5, **ARGON)


def test_cell_relaxation_follows_ase():
    relaxed = []
    for calculator in both_calculators():
        atoms = bulk("Ar", a=5.4, cubic=True)
        atoms.set_cell(atoms.cell.array @ [[1, 0.02, 0], [0, 0.98, 0], [0.01, 0, 1]], scale_atoms=True)
        atoms.rattle(0.05, seed=0)
        atoms.calc = calculator
        assert BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-4, steps=200)
        relaxed.append(atoms)
    ours, theirs = relaxed
    np.testing.assert_allclose(ours.cell.array, theirs.cell.array, atol=1e-6)
    np.testing.assert_allclose(ours.positions, theirs.positions, atol=1e-6)
    assert ours.get_potential_energy() == pytest.approx(theirs.get_potential_energy(), abs=1e-10)


def test_phonons_equal_ase(tmp_path):
    bands, atoms = [], bulk("Ar", a=5.27)
    for index, calculator in enumerate(both_calculators()):
        phonons = Phonons(atoms, calculator, supercell=(4, 4, 4), name=tmp_path / str(index))
        phonons.run()
        phonons.read()
        bands.append(phonons.band_structure(np.array([[0.5, 0, 0.5], [0.5, 0.5, 0.5], [0.1, 0.2, 0.3]])))
    assert bands[1].min() > 1e-3
    np.testing.assert_allclose(*bands, atol=1e-10)


def test_repulsion_at_short_range_is_zbl():
    model, r = network().double(), 0.2
    model.energy_scale.zero_()
    x = r * (6**0.23 + 14**0.23) / 0.4685
    screening = np.dot(
        [0.18175, 0.50986, 0.28022, 0.02817], np.exp(-x * np.array([3.1998, 0.94229, 0.4029, 0.20162]))
    )
    energy = evaluate(model, Atoms("CSi", [[0, 0, 0], [r, 0, 0]]))["energy"] - model.offsets.sum().item()
    assert energy == pytest.approx(14.399645 * 6 * 14 * screening / r, rel=1e-4)
