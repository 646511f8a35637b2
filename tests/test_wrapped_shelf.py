"""The shelf of potentials through `mlpot.wrap`, against LAMMPS and NIST."""

import json

import ase.io
import pytest

import mlpot
from calculators import spce
from tests.helpers import shared
from tests.shelf_cases import lammps_cases


@pytest.mark.parametrize("case", lammps_cases(), ids=lambda case: case.name)
def test_energy_forces_and_stress_are_those_of_lammps(case):
    calculator = mlpot.MLPotCalculator(mlpot.wrap(case.factory().energy), compile=False)
    assert calculator.get_potential_energy(case.atoms) == pytest.approx(case.energy, abs=1e-9)
    assert calculator.get_forces(case.atoms) == pytest.approx(case.forces, abs=1e-8)
    assert calculator.get_stress(case.atoms) == pytest.approx(case.stress, abs=1e-9)
    assert calculator._potential._opaque_reason is None


def test_water_has_the_energy_of_nist_and_exact_derivatives():
    folder = shared("data/nist_spce")
    reference = json.loads((folder / "reference.json").read_text())["cases"][0]
    atoms, potential = (
        ase.io.read(folder / reference["file"]),
        mlpot.wrap(spce.SPCE(reference["cutoff"]).energy),
    )
    energy = mlpot.MLPotCalculator(potential).get_potential_energy(atoms)
    assert energy / spce.BOLTZMANN == pytest.approx(reference["published"]["Etotal"], rel=2e-5)
    report = mlpot.check(potential, atoms[:60], compile=False)
    assert report.ok and report.route == "eager"
