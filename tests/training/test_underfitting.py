"""What `fit` says when its model misses the training frames."""

import ase.io
import numpy as np
import pytest
import torch

import mlpot
from mlpot.cli import main
from mlpot.serving.metrics import Comparison
from mlpot.serving.samples import Values
from mlpot.training.underfitting import large_errors
from tests.training.helpers import shaken

SHORT = {"preset": "tiny", "batch_size": 8, "compile": False, "enable_progress_bar": False}


def compared(count, energy=(0.3, 0.003), forces=(0.8, 0.06), *, mean=0.0, off=0.0, group=None, file="a.xyz"):
    """`energy` and `forces` are the labels' spread and the RMSE. The defaults are a sound fit of silicon."""
    random, frames = np.random.default_rng(count), []
    no_stress = torch.full((1, 6), torch.nan)
    for index in range(count):
        labels = random.normal(mean, energy[0], 1), random.normal(0, forces[0], (8, 3))
        found = random.normal(labels[0] + off, energy[1]), random.normal(labels[1], forces[1])
        values = (Values(*map(torch.from_numpy, each), no_stress) for each in (labels, found))
        frames.append(Comparison(group, *values, f"{file}, frame {index}", np.full(8, 14), None))
    return frames


def subjects(comparisons):
    return [line.partition(" RMSE")[0] for line in large_errors(comparisons)]


@pytest.mark.parametrize(
    "frames",
    [
        compared(100),
        compared(300, (0.6, 0.1), (2.5, 0.45)) + compared(1, off=2.0),
        compared(100) + compared(20, forces=(0.005, 0.2), off=0.03, group="surface"),
        compared(100, (0.003, 0.002), (0.002, 0.005)),
        compared(100, (np.nan, 0)),
        compared(100, forces=(np.nan, 0)),
        compared(1),
    ],
    ids=[
        "silicon",
        "hot and varied",
        "relaxed surfaces",
        "all relaxed",
        "no energy",
        "no forces",
        "one frame",
    ],
)
def test_sound_fits_have_no_large_errors(frames):
    assert large_errors(frames) == []


def test_forces_are_held_to_half_their_size():
    (line,) = large_errors(compared(400, forces=(1.0, 0.55)))
    assert line.startswith("all frames: forces RMSE 5") and "meV/Å, where the labels spread by" in line
    hard = compared(5, forces=(2.0, 1.5), group="liquid\x1b")
    assert subjects(compared(100) + hard) == [r"config_type liquid\x1b: forces"]


def test_gas_that_is_missed_is_named_by_its_kind_or_its_places():
    gas = {"mean": 4.0, "off": 0.3}
    assert subjects(compared(100) + compared(4, **gas, group="gas")) == ["config_type gas: energy"]
    assert sorted(subjects(compared(100) + compared(2, **gas))) == [
        f"a.xyz, frame {k}: energy" for k in (0, 1)
    ]
    assert subjects(compared(100) + compared(50, **gas))[0] == "all frames: energy"


def test_the_zeros_of_the_elements_are_no_part_of_the_spread():
    def frames(error):
        light, heavy = (compared(50, (0.05, error), (np.nan, 0), mean=mean) for mean in (0, -900))
        return light + [each._replace(numbers=np.full(8, 29)) for each in heavy]

    assert subjects(frames(0.04))[0] == "all frames: energy" and not subjects(frames(0.01))


@pytest.fixture
def two_zeros():
    frames = shaken("Cu", 40)
    for atoms in frames[20:]:
        atoms.calc.results["energy"] += 0.5 * len(atoms)
    return frames


@pytest.mark.slow
def test_fit_tells_of_two_zeros_of_energy_but_not_after_a_trial(two_zeros, caplog):
    mlpot.fit(two_zeros, max_steps=10, **SHORT)
    assert "could not fit" not in caplog.text
    mlpot.fit(two_zeros, max_steps=200, **SHORT)
    assert caplog.text.count("could not fit its training data") == 1
    assert "all frames: energy RMSE" in caplog.text and "forces RMSE" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("ignored", ["by the loss", "by the frames"])
def test_labels_of_no_weight_need_not_be_fitted(two_zeros, caplog, ignored):
    for atoms in two_zeros if ignored == "by the frames" else ():
        atoms.info["config_energy_weight"] = 0.0
    mlpot.fit(two_zeros, max_steps=200, energy_weight=0.0 if ignored == "by the loss" else None, **SHORT)
    assert "could not fit" not in caplog.text


@pytest.mark.slow
def test_the_command_names_the_files_and_still_saves(two_zeros, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ase.io.write("a.xyz", two_zeros[:20])
    ase.io.write("b.xyz", two_zeros[20:])
    words = "fit --preset tiny --data.train a.xyz b.xyz --data.batch_size 8 --model.compile false"
    assert main([*words.split(), "--trainer.max_steps=200"]) == 0
    printed = capsys.readouterr().out
    assert "a.xyz: energy RMSE" in printed and "b.xyz: energy RMSE" in printed and "two zeros" in printed
    assert mlpot.load("model.mlpot").elements == (29,)
