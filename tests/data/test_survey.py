"""The report on a data set, and the warnings about its units."""

import re

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

import mlpot
from mlpot.cli import main
from mlpot.data.loading import load_atoms
from mlpot.data.reading import ReadOptions, iterate
from mlpot.data.survey import Survey
from tests.helpers import ETHANOL_TEST, shared

pytestmark = pytest.mark.slow


def copper():
    frames = [bulk("Cu", a=3.5 + 0.02 * seed, cubic=True).repeat((2, 2, 1)) for seed in range(6)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.08, seed=seed)
        atoms.calc = EMT()
        atoms.get_stress()
    return frames


def ethanol():
    return ase.io.read(ETHANOL_TEST, "::3")


def scaled(atoms, energy=1.0, length=1.0, forces=1.0, stress=1.0):
    factors = {"energy": energy, "forces": forces * energy / length, "stress": stress}
    copy = atoms.copy()
    copy.positions *= length
    copy.cell *= length
    labels = {name: value * factors[name] for name, value in atoms.calc.results.items() if name in factors}
    copy.calc = SinglePointCalculator(copy, **labels)
    return copy


def surveyed(frames):
    survey = Survey()
    for index, atoms in enumerate(frames):
        survey.add(atoms, f"list, frame {index}")
    return survey


@pytest.mark.parametrize("source", [copper, ethanol])
@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ({}, "^$"),
        ({"energy": 23.06}, "kcal/mol.*units option"),
        ({"energy": 1 / 27.21}, "Hartree.*units option"),
        ({"length": 1.89}, "in Bohr.*units option"),
        ({"length": 0.1}, "in nm.*units option"),
        ({"forces": -1}, "gradients"),
    ],
)
def test_other_units_are_noticed(source, slip, message):
    assert re.search(message, " ".join(surveyed(scaled(atoms, **slip) for atoms in source()).warnings()))


@pytest.mark.parametrize(("factor", "unit"), [(160.2177, "GPa"), (-1602.177, "-kbar")])
def test_the_advice_on_stress_cures_the_warning(tmp_path, recwarn, factor, unit):
    frames = copper()
    ase.io.write(tmp_path / "a.xyz", [scaled(atoms, stress=factor) for atoms in frames])
    stress = mlpot.read(tmp_path / "a.xyz", stress_unit=unit)[0].get_stress()
    assert stress == pytest.approx(frames[0].get_stress(), rel=1e-5) and not recwarn
    with pytest.warns(UserWarning, match=f"a.xyz: .*stress_unit option.*{unit}"):
        mlpot.read(tmp_path / "a.xyz")


@pytest.mark.parametrize(
    ("pattern", "units"),
    [
        *((f"mlearn/{element}_test.xyz", None) for element in ("Si", "Cu", "Li", "Mo")),
        *((f"acac/test_{name}.xyz", None) for name in ("MD_600K", "H_transfer", "dihedral")),
        ("rmd17/*_train_01.npz", "kcal/mol"),
        ("water_deepmd", None),
    ],
)
def test_real_data_raise_no_alarm(pattern, units):
    survey = Survey()
    assert sum(1 for _ in iterate(shared("data") / pattern, ReadOptions(units=units), survey))
    assert not survey.warnings() and "suspicious" not in survey.report()


def test_the_report_says_what_was_found(tmp_path):
    (tmp_path / "a.xyz").write_text(
        "2\nProperties=species:S:1:pos:R:3:REF_forces:R:3 REF_energy=-3000 weight=2\n"
        "O 0 0 0 3000 0 0\nH 1 0 0 -3000 0 0\n1\nREF_energy=-250\nH 0 0 0\n"
    )
    survey = Survey()
    list(iterate(tmp_path / "a.xyz", ReadOptions(units="meV"), survey))
    assert survey.report().splitlines() == [
        "frames     2 of 1 to 2 atoms; sources: 1 extxyz",
        "elements   H O",
        "lengths    read in Å",
        "energy     -1.5 to -0.25 eV/atom; read from REF_energy in meV",
        "forces     up to 3 eV/Å, RMS 1.73; in 1 of the frames; read from REF_forces in meV/Å",
        "stress     none",
        "weights    not 1 in 1 of the frames",
    ]


def test_suspicious_frames_are_named():
    frames = [*ethanol(), *(scaled(atoms) for atoms in copper())]
    frames[3].calc.results["energy"] += 100
    frames[5].calc.results["forces"] *= 1000
    frames[7] = frames[6]
    frames[9].calc.results["forces"][0] = 0
    frames[11].calc.results["forces"] = frames[11].calc.results["forces"][:, [1, 2, 0]]
    frames[31] = scaled(frames[31], energy=0)
    frames[33].calc.results["free_energy"] = frames[33].calc.results["energy"] - 5
    found = re.findall(r"^suspicious (.*): list, frame (\d+)$", surveyed(frames).report(), re.MULTILINE)
    expected = {
        3: "energy far",
        5: "forces above",
        7: "same",
        9: "fixed atoms",
        11: "torque",
        31: "zero",
        33: "free energy",
    }
    assert sorted(int(index) for _, index in found) == list(expected)
    assert all(expected[int(index)] in fault for fault, index in found)


def test_a_bad_label_in_a_list_is_named():
    frames = ethanol()
    frames[2].calc.results["energy"] = np.nan
    with pytest.raises(mlpot.MLPotError, match="list, frame 2: energy holds NaN"):
        surveyed(frames)


def advice(frames):
    return " ".join(load_atoms(frames, "list")[1].warnings)


def without_stress(frames):
    frames = [scaled(atoms) for atoms in frames]
    for atoms in frames:
        atoms.calc.results.pop("stress", None)
    return frames


def test_one_volume_with_no_stress_does_not_fix_the_pressure():
    one = [copper()[2]] * 3
    larger = one[0].repeat((1, 1, 2))
    larger.calc = SinglePointCalculator(larger, energy=1.0)
    assert "one volume and no stress" in advice([*without_stress(one), larger])
    assert not advice(one) and not advice(without_stress(copper()))


def test_molecules_and_slabs_in_a_box_need_no_pressure():
    molecules, slabs = ethanol(), without_stress([copper()[2]] * 3)
    assert not advice(molecules)
    for atoms in molecules:
        atoms.cell, atoms.pbc = [10, 10, 10], True
    for atoms in slabs:
        atoms.cell[2, 2] += 10
    assert not advice(molecules) and not advice(slabs)


@pytest.mark.parametrize(
    ("key", "message"), [("Charge", r"total charge \(1, 2\)"), ("multiplicity", r"multiplicity \(1, 2\)")]
)
def test_mixed_charges_and_spins_are_named(key, message):
    frames = ethanol()
    for atoms in frames:
        atoms.info[key] = 1
    assert not advice(frames)
    frames[4].info[key] = 2
    assert re.search(f"differ in {message}", advice(frames))


@pytest.mark.parametrize(("energy", "count"), [(0.0, 3), (-1.0, None)])
def test_placeholder_energies_are_named(energy, count):
    frames = ethanol()
    for atoms in frames[:count]:
        atoms.calc.results["energy"] = energy
    assert f"placeholders: {count or len(frames)} frames with forces have exactly {energy:g} eV" in advice(
        frames
    )
    for atoms in frames:
        atoms.info["energy_weight"] = 0
    assert "placeholders" not in advice(frames)


def test_fit_gives_these_warnings(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frames = without_stress(copper()[2:3] * 4)
    for index, atoms in enumerate(frames):
        atoms.info["charge"], atoms.calc.results["energy"] = index % 2, 0.0
    ase.io.write("a.xyz", frames)
    assert main(["fit", "--data.train=a.xyz", "--trainer.max_epochs=1", "--model.compile=false"]) == 0
    shown = capsys.readouterr().err
    assert all(words in shown for words in ("differ in total charge", "placeholders", "one volume"))
