"""Whole examinations, from Python and from the command line."""

import json
import re

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, make_supercell, molecule
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms, FixInternals
from ase.eos import EquationOfState

import mlpot
from mlpot.calculators import lennard_jones
from mlpot.cli import main
from mlpot.errors import InputError
from mlpot.simulation.inputs import Inputs
from mlpot.validation.page import page_of
from tests.helpers import ARGON, argon_pair, evaluate, needs, shared
from tests.validation.systems import Argon, argon, argon_cluster, copper_gold

pytestmark = pytest.mark.slow

CODE = """
from ase.calculators.emt import EMT
import mlpot
from mlpot.calculators import lennard_jones

calculator, potential = EMT(), mlpot.wrap(EMT())

def make(asap_cutoff=False):
    return EMT(asap_cutoff=asap_cutoff)

def energy(positions):
    return lennard_jones.cluster_energy(positions, 0.0104, 3.4)

def optional(atoms=None):
    return energy(atoms.positions)

def nothing():
    return 3
"""


def validate(potential, atoms, **options):
    return mlpot.validate(potential, atoms, **{"steps": 100} | options)


def statuses(report):
    return {check.name: check.status for check in report.checks}


def assert_all_pass(report):
    assert report.ok and set(statuses(report).values()) == {"passed"}, report


def test_an_alloy_from_a_skewed_cell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    atoms = make_supercell(copper_gold(), [[1, 0, 0], [2, 1, 0], [-1, 3, 1]])
    before = atoms.copy()
    report = validate(EMT, atoms, temperature=1800)
    assert_all_pass(report)
    assert atoms == before and atoms.calc is None and not list(tmp_path.iterdir())
    cells = [copper_gold() for _ in range(7)]
    for cell, edge in zip(cells, np.linspace(3.68, 3.74, 7), strict=True):
        cell.set_cell([edge] * 3, scale_atoms=True)
        cell.calc = EMT()
    curve = EquationOfState([x.cell.volume for x in cells], [x.get_potential_energy() for x in cells])
    volume, _, modulus = curve.fit()
    assert report.properties["lattice_a"] == pytest.approx(volume ** (1 / 3), rel=1e-4)
    assert report.properties["bulk_modulus"] == pytest.approx(modulus / ase.units.GPa, rel=0.01)


def test_a_slab_with_fixed_atoms():
    slab = fcc111("Al", (2, 2, 3), vacuum=7)
    slab.constraints = [FixAtoms(range(4))]
    assert_all_pass(report := validate("ase.calculators.emt:EMT", slab, compile=False))
    assert report.phase == "slab"


def test_a_metal_cluster():
    assert_all_pass(report := validate(mlpot.wrap(EMT()), Icosahedron("Cu", 2), compile=False))
    assert report.properties["lowest_frequency"] > 50


@needs("tblite")
def test_water_with_xtb():
    from tblite.ase import TBLite

    report = validate(TBLite(verbosity=0), molecule("H2O"))
    assert_all_pass(report)
    # Measured: 0.958 Å, and 1649 1/cm for the harmonic bend.
    assert report.properties["bond_length_H_O"] == pytest.approx(0.958, abs=0.005)
    assert report.properties["lowest_frequency"] == pytest.approx(1649, rel=0.1)


@pytest.mark.parametrize(
    ("name", "options", "causes"),
    [
        ("crystals_only", {}, ["held by a barrier"]),
        ("with_free_atoms", {"temperature": 1800, "steps": 500}, ["pulls hardest", "has left its start"]),
    ],
)
def test_models_that_boil(name, options, causes):
    report = validate(shared(f"faults/boiling/{name}.mlpot"), shared("faults/boiling/start.xyz"), **options)
    assert not report.ok and all(cause in " ".join(report.failures) for cause in causes)
    assert all("train on" in failure for failure in report.failures)


def test_a_hot_crystal_beside_a_reference_with_twice_its_energy():
    atoms = bulk("Ar", a=5.35, cubic=True).repeat(2)
    atoms.rattle(0.15)
    twice = mlpot.wrap_pair(lennard_jones.pair_energy, 8.5, params=ARGON | {"epsilon": 0.0208}, shift=True)
    report = validate(argon_pair(shift=True), atoms, reference=twice)
    assert_all_pass(report)
    ratios = {
        "lattice_a": 1,
        "c11": 2,
        "cohesive_energy": 2,
        "surface_energy_111": 2,
        "highest_phonon": 2**0.5,
    }
    found = {name: report.reference_properties[name] / report.properties[name] for name in ratios}
    assert found == pytest.approx(ratios, rel=0.01) and report.properties["lattice_a"] < 5.3
    assert re.search(r"cohesive_energy +\S+ +\S+ +-50.0% +eV/atom", repr(report))
    assert page_of(report).count("<img") == 5


def test_a_liquid():
    start = bulk("Ar", a=5.9, cubic=True).repeat(2)
    melt = mlpot.md(argon_pair(shift=True), start, temperature=300, steps=600, timestep=5)
    report = validate(argon_pair(shift=True), melt, temperature=90, steps=3000)
    assert_all_pass(report)
    # Liquid argon has 1.38 g/cm³, a first shell at 3.7 Å and 2.4e-5 cm²/s. The cutoff thins it a little.
    assert report.phase == "liquid" and report.properties["density"] == pytest.approx(1.3, abs=0.12)
    assert report.properties["rdf_peak"] == pytest.approx(3.72, abs=0.08)
    assert 1.5e-5 < report.properties["diffusion"] < 6e-5


def test_code_that_takes_the_nearest_image_keeps_its_cell():
    def shifted(positions, cell):
        first, second = np.triu_indices(len(positions), 1)
        fractions = (positions[first] - positions[second]) @ np.linalg.inv(cell)
        r = np.linalg.norm((fractions - np.round(fractions)) @ cell, axis=1)
        return (lennard_jones.pair_energy(np.minimum(r, 4.8), **ARGON) - at_cutoff).sum()

    at_cutoff = lennard_jones.pair_energy(4.8, **ARGON)
    report = validate(shifted, bulk("Ar", a=5.4, cubic=True).repeat(2), compile=False)
    assert report.properties["cohesive_energy"] == pytest.approx(6 * (ARGON["epsilon"] + at_cutoff), rel=1e-3)
    assert report.properties["lattice_a"] == pytest.approx(2 ** (2 / 3) * ARGON["sigma"], rel=1e-3)
    assert "size of the cell" in report.notes[0]


def test_with_no_stress_the_given_volume_is_no_property():
    calculator = Argon()
    calculator.implemented_properties = ["energy", "forces"]
    report = validate(calculator, argon(), compile=False)
    assert_all_pass(report)
    assert not {"volume_per_atom", "c11"} & report.properties.keys() and "no stress" in report.notes[0]


def test_a_reference_that_fails_costs_only_its_own_numbers():
    reference = Argon(lambda atoms: len(atoms) < 3)
    report = validate(argon_pair(shift=True), argon_cluster(), reference=reference, compile=False)
    assert_all_pass(report)
    assert "cohesive_energy" not in report.reference_properties and report.properties["forces_rmse"] < 1e-9
    assert report.reference_properties["highest_frequency"] == pytest.approx(
        report.properties["highest_frequency"], rel=0.02
    )
    page = page_of(report)
    assert (
        "no &lt;b&gt;convergence" in page
        and "<b>" not in page
        and "http" not in re.sub("base64,.*", "", page)
    )


def test_skipped_checks_are_named_and_cannot_all_be_skipped():
    whole = validate(Argon(lambda atoms: len(atoms) != 4), argon_cluster(), compile=False)
    assert whole.ok and "could not be made: dimers" in whole.verdict

    def is_unlike(atoms):
        return len(atoms) != 4 or atoms.get_distance(0, 1) < 3.55

    report = validate(Argon(is_unlike), argon_cluster(), temperature=1, compile=False)
    assert [name for name, status in statuses(report).items() if status == "failed"] == ["wall"]


def test_nan_for_a_free_atom_is_no_reason_to_skip():
    def energy(positions):
        return lennard_jones.cluster_energy(positions, **ARGON) + 0 * np.log(len(positions) - 1.0)

    report = validate(energy, argon_cluster(), compile=False)
    assert not report.ok and "free Ar atom" in report.failures[0] and "NaN" in report.failures[0]


@pytest.mark.parametrize(
    ("atoms", "options", "message"),
    [
        (argon(), {"temperature": 0}, "above zero"),
        (argon(), {"steps": 5}, "at least 100"),
        (argon(), {"phase": "gas"}, "one of crystal"),
        (argon(), {"temprature": 5}, "temprature"),
        (argon_cluster(), {"phase": "liquid"}, "periodic"),
        (Atoms("Ar"), {}, "nothing in the structure can move"),
        (Atoms(argon_cluster(), constraint=FixAtoms(range(4))), {}, "nothing in the structure can move"),
        (Atoms(argon_cluster(), constraint=FixInternals(bonds=[[3.8, [0, 1]]])), {}, "FixInternals"),
    ],
)
def test_bad_input(atoms, options, message):
    with pytest.raises(InputError, match=message):
        validate(argon_pair(shift=True), atoms, **options)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(CODE)
    ase.io.write("start.xyz", argon_cluster())
    return tmp_path


def test_the_command(folder, capsys):
    start = ["validate", "own.py:energy", "start.xyz", "--steps"]
    assert main([*start, "100", "--reference", "own.py:energy", "--output", "report"]) == 0
    assert "All checks passed" in capsys.readouterr().out
    record = json.loads((folder / "report.json").read_text("utf-8"))
    assert record["ok"] and record["units"]["cohesive_energy"] == "eV/atom"
    assert record["reference_properties"]["cohesive_energy"] == pytest.approx(1.5 * 0.0104, rel=0.01)
    assert "All checks passed" in (folder / "report.html").read_text("utf-8")
    assert main([*start, "500", "--temperature", "2000", "--json"]) == 1
    assert "evaporating" in json.loads(capsys.readouterr().out)["failures"][0]


@pytest.mark.parametrize("name", ["calculator", "potential", "make", "EMT"])
def test_a_name_may_be_any_way_to_a_calculator(folder, name):
    atoms = Icosahedron("Cu", 2)
    found = evaluate(Inputs(f"own.py:{name}").only_potential(), atoms)["energy"]
    assert found == pytest.approx(EMT().get_potential_energy(atoms))


def test_an_energy_with_a_default_is_not_taken_to_make_a_calculator(folder):
    found = evaluate(Inputs("own.py:optional").only_potential(), argon_cluster())["energy"]
    assert found == pytest.approx(-6 * 0.0104)
    with pytest.raises(InputError, match="nothing returns 3"):
        Inputs("own.py:nothing").only_potential()


def test_our_own_calculator_stands_for_its_potential():
    calculator = mlpot.MLPotCalculator(argon_pair())
    assert Inputs(calculator).only_potential().cutoff == 8.5
    with pytest.raises(InputError, match="holds its own settings"):
        Inputs(calculator, dtype="float32").calculator()


def test_a_crystal_at_a_saddle_point_has_the_properties_of_its_minimum():
    # A small atom at the centre of a wide cage is better off against its wall.
    def pair(r, numbers_i, numbers_j):
        size = np.where(numbers_i == numbers_j, 3.4, 1.8)
        depth = np.where(numbers_i == numbers_j, 0.1 * (numbers_i == 18) + 1e-6, 0.05)
        return 4 * depth * ((size / r) ** 12 - (size / r) ** 6)

    potential = mlpot.wrap_pair(pair, cutoff=7.0, shift=True)
    atoms = bulk("Ar", a=5.27, cubic=True) + Atoms("He", [[5.27 / 2] * 3])
    report = mlpot.validate(potential, atoms, temperature=30, steps=100, compile=False)
    (centred,) = mlpot.relax(potential, atoms, cell=True, compile=False)
    assert any("breaking its symmetry" in note for note in report.notes)
    assert report.properties["cohesive_energy"] > -centred.get_potential_energy() / 5 + 1e-3


def test_a_report_states_its_pressure():
    report = mlpot.validate(argon_pair(shift=True), argon(), pressure=0.5, steps=100, compile=False)
    assert "at 0.5 GPa" in str(report).splitlines()[0] and "at 0.5 GPa" in page_of(report, [])
    assert json.loads(report.to_json())["pressure"] == 0.5
