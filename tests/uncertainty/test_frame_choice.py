"""The frames that `mlpot select` picks, and those that `mlpot evaluate` doubts."""

import json

import ase.io
import numpy as np
import pytest

import mlpot
from mlpot.cli import main
from mlpot.training import StructureDataModule
from mlpot.uncertainty import calibrate
from tests.helpers import ETHANOL_TEST, ETHANOL_TRAIN, morse_pair, silicon_carbide

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def calibrated(ethanol_model):
    frames = mlpot.read(ETHANOL_TRAIN)
    return calibrate(ethanol_model, StructureDataModule(frames[::2], frames[1::10]))


@pytest.fixture(autouse=True)
def workspace(calibrated, ethanol_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mlpot.save(calibrated, "model.mlpot")
    mlpot.save(ethanol_model, "plain.mlpot")


def suspects(capsys, model, *files):
    assert main(["evaluate", model, *files, "--json"]) == 0
    return json.loads(capsys.readouterr().out)["suspects"]


@pytest.mark.parametrize("model", ["model.mlpot", "plain.mlpot"])
def test_five_corrupted_frames_in_500_come_first(capsys, model):
    frames = ase.io.read(ETHANOL_TRAIN, ":500")
    ase.io.write("clean.xyz", frames)
    assert len(suspects(capsys, model, "clean.xyz")) <= 2
    for index in (3, 250, 499):
        frames[index].calc.results["forces"] *= -1
    frames[0].calc.results["energy"] += 1
    frames[320].calc.results["energy"] -= 1
    ase.io.write("a.xyz", frames[:300])
    ase.io.write("b, frame 1.xyz", frames[300:])
    first = suspects(capsys, model, "a.xyz", "b, frame 1.xyz")[:5]
    found = {(each["file"][0], each["frame"]): each["reason"] for each in first}
    assert found.keys() == {("a", 0), ("a", 3), ("a", 250), ("b", 20), ("b", 199)}
    assert "too high" in found["a", 0] and "too low" in found["b", 20] and "sign" in found["a", 3]


def test_another_zero_of_energy_is_no_frames_fault_but_a_wrong_unit_is(capsys):
    frames = ase.io.read(ETHANOL_TEST, ":40")
    for atoms in frames:
        atoms.calc.results["energy"] += 100
    frames[11].calc.results["forces"] *= 23.06
    del frames[5].calc.results["forces"], frames[6].calc.results["energy"]
    ase.io.write("data.xyz", frames)
    assert main(["evaluate", "model.mlpot", "data.xyz"]) == 0
    assert "worst first (1):\n  data.xyz, frame 11: forces off by" in capsys.readouterr().out


def test_exact_labels_raise_no_alarm_but_a_flipped_stress_does(capsys):
    mlpot.save(morse_pair(), "pair.mlpot")
    frames = [silicon_carbide(seed=seed) for seed in range(6)]
    for atoms in frames:
        atoms.calc = mlpot.MLPotCalculator(morse_pair(), compile=False)
        atoms.get_stress()
    frames[2].calc.results["stress"] *= -1
    ase.io.write("data.xyz", frames)
    (found,) = suspects(capsys, "pair.mlpot", "data.xyz", "--trust-code")
    assert (found["frame"], found["label"]) == (2, "stress") and "sign" in found["reason"]


def stretched(atoms, neighbor, length, seed=0):
    atoms = atoms.copy()
    atoms.set_distance(0, neighbor, length, fix=0)
    atoms.rattle(0.002, seed=seed)
    return atoms


def test_select_takes_each_odd_structure_once(capsys):
    usual = ase.io.read(ETHANOL_TRAIN, ":30")
    hydrogen = next(k for k in range(9) if usual[0].numbers[k] == 1 and usual[0].get_distance(0, k) < 1.3)
    odd = [stretched(usual[0], *bond, seed) for bond in ((1, 2.2), (hydrogen, 1.7)) for seed in range(5)]
    ase.io.write("a.xyz", usual)
    ase.io.write("b.xyz", odd)
    assert main(["select", "model.mlpot", "a.xyz", "b.xyz", "--count", "4", "--no-compile"]) == 0
    picked = ase.io.read("selected.xyz", ":")
    assert [atoms.info["source_file"] for atoms in picked] == ["b.xyz", "b.xyz", "a.xyz", "a.xyz"]
    assert {atoms.info["source_frame"] // 5 for atoms in picked[:2]} == {0, 1}
    np.testing.assert_allclose(picked[0].positions, odd[picked[0].info["source_frame"]].positions, atol=1e-7)
    expected = mlpot.MLPotCalculator("model.mlpot", compile=False).get_property("uncertainties", picked[2])
    np.testing.assert_allclose(picked[2].arrays["uncertainties"], expected, 1e-3)
    assert picked[2].calc is None and "Wrote 4 of 40 frames" in capsys.readouterr().out

    limit = str(0.5 * picked[1].info["uncertainty"])
    assert main(["select", "model.mlpot", "*[ab].xyz", "--max-uncertainty", limit, "--no-compile"]) == 0
    assert {atoms.info["source_file"][-5:] for atoms in ase.io.read("selected.xyz", ":")} == {"a.xyz"}


def test_a_committee_without_networks_selects_and_leaves_out_copies(capsys):
    for name, depth in (("a.mlpot", 0.3), ("b.mlpot", 0.4)):
        mlpot.save(morse_pair(params={"depth": depth}), name)
    ase.io.write("md.traj", [silicon_carbide(seed=seed % 3) for seed in range(9)])
    assert main(["select", "a.mlpot", "b.mlpot", "md.traj", "--trust-code", "--no-compile"]) == 0
    assert sorted(atoms.info["source_frame"] % 3 for atoms in ase.io.read("selected.xyz", ":")) == [0, 1, 2]
    assert "only 3 distinct frames" in capsys.readouterr().err


def test_frames_that_blew_up_are_named_and_passed_over(capsys):
    frames = ase.io.read(ETHANOL_TRAIN, ":8")
    ase.io.write("clean.traj", frames)
    broken = [frames[0].copy() for _ in range(3)]
    broken[0].positions[2, 1], broken[1].positions[3] = np.nan, broken[1].positions[0]
    broken[2].cell[0, 0] = np.inf
    ase.io.write("md.traj", [broken[0], *frames[:4], broken[1], *frames[4:], broken[2]])
    picked = {}
    for name in ("clean.traj", "md.traj"):
        assert main(["select", "model.mlpot", name, "--count", "5", "--no-compile"]) == 0
        picked[name] = [atoms.info["source_frame"] for atoms in ase.io.read("selected.xyz", ":")]
    assert picked["md.traj"] == [index + 1 + (index >= 4) for index in picked["clean.traj"]]
    printed = capsys.readouterr()
    assert "Wrote 5 of 11 frames" in printed.out and "md.traj, frame 0: NaN" in printed.err
    assert (
        "passed over md.traj, frame 5: " in printed.err and "passed over md.traj, frame 10: " in printed.err
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plain.mlpot", "md.xyz"], "not calibrated"),
        (["model.mlpot", "missing.xyz"], "missing.xyz"),
        (["model.mlpot", "other.xyz"], "other.xyz, frame 0: atom 0 is Si"),
        (["model.mlpot", "md.xyz", "--output", "md.xyz"], "also an input"),
        (["model.mlpot", "md.xyz", "--output", "POSCAR"], "use .xyz or .traj"),
        (["model.mlpot", "md.xyz", "--count", "0"], "at least 1"),
        (["model.mlpot", "md.xyz", "--max-uncertainty", "1e-9"], "every frame is above"),
    ],
)
def test_selects_mistakes_get_one_line(tmp_path, capsys, arguments, message):
    ase.io.write("md.xyz", ase.io.read(ETHANOL_TEST))
    ase.io.write("other.xyz", silicon_carbide())
    assert main(["select", *arguments, "--no-compile"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "selected.xyz").exists()


@pytest.mark.parametrize("is_stopped", [False, True])
def test_fit_calibrates_what_it_saves(is_stopped):
    mishap = {"class_path": "tests.training.helpers.Mishap", "init_args": {"step": 2, "kind": "SIGINT"}}
    options = ["--trainer.callbacks", json.dumps([mishap])] * is_stopped
    fit = ["fit", "--data.train", str(ETHANOL_TEST), "--trainer.max_steps", "3", "--output", "tuned.mlpot"]
    assert main([*fit, "--model.start_from", "model.mlpot", *options]) == is_stopped
    atoms, plain = ase.io.read(ETHANOL_TEST), mlpot.load("tuned.mlpot")
    found, before, anew = (
        mlpot.MLPotCalculator(model, compile=False).get_property("uncertainties", atoms)
        for model in ("tuned.mlpot", "model.mlpot", calibrate(plain, StructureDataModule(ETHANOL_TEST)))
    )
    np.testing.assert_allclose(found, anew, 1e-6)
    assert not np.allclose(found, before, 0.01)
