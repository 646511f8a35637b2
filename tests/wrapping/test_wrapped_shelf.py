"""The shelf of potentials through `mlpot.wrap` and `mlpot.wrap_site`, against LAMMPS and NIST."""

import json

import ase.io
import pytest

import mlpot
from mlpot.calculators import spce
from tests.calculators.shelf_cases import lammps_cases
from tests.helpers import shared, used_kernels

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", lammps_cases(), ids=lambda case: case.name)
def test_energy_forces_and_stress_are_those_of_lammps(case):
    calculator = mlpot.MLPotCalculator(mlpot.wrap(case.factory().energy), compile=False)
    assert calculator.get_potential_energy(case.atoms) == pytest.approx(case.energy, abs=1e-9)
    assert calculator.get_forces(case.atoms) == pytest.approx(case.forces, abs=1e-8)
    assert calculator.get_stress(case.atoms) == pytest.approx(case.stress, abs=1e-9)
    assert calculator.evaluator.members[0].verifier.opaque_reason is None


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("case", lammps_cases(), ids=lambda case: case.name)
def test_site_energies_are_those_of_lammps(case, compile):
    model = case.factory()
    calculator = mlpot.MLPotCalculator(mlpot.wrap_site(model.site_energy, model.cutoff), compile=compile)
    assert calculator.get_potential_energy(case.atoms) == pytest.approx(case.energy, abs=1e-9)
    assert calculator.get_forces(case.atoms) == pytest.approx(case.forces, abs=1e-8)
    assert calculator.get_stress(case.atoms) == pytest.approx(case.stress, abs=1e-9)
    assert calculator.evaluator.members[0].verifier.opaque_reason is None and (
        not compile or used_kernels(calculator)
    )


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
