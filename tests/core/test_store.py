import pickle
import shutil
import sys

import numpy as np
import pytest
import torch

import mlpot
from tests.helpers import Gaussians, assert_same, evaluate, morse_pair, network, rewrite, silicon_carbide

SOURCE = """
from pathlib import Path
import numpy as np
Path(__file__).with_name("imported").touch()
def energy(r, scale, powers):
    return scale * np.exp(-r) * np.polyval(powers, r)
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "code.py").write_text(SOURCE)
    params = {"scale": 2.0, "powers": np.array([0.1, 1.0])}
    potential = mlpot.wrap_pair(
        f"{folder}/code.py:energy", 4.0, params=params, trainable=["scale"], shift=True
    )
    next(potential.parameters()).data += 0.5
    mlpot.save(potential, folder / "model.mlpot")
    (folder / "imported").unlink()
    del sys.modules[potential.function.function.__module__]
    return folder, evaluate(potential, silicon_carbide())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_network_round_trip_is_exact_and_needs_no_trust(tmp_path, dtype):
    model = network().to(dtype)
    model.readout.data *= 1.2345678912345
    mlpot.save(model, tmp_path / "model.mlpot")
    assert mlpot.load(tmp_path / "model.mlpot").dtype == dtype
    assert_same(evaluate(tmp_path / "model.mlpot", silicon_carbide()), evaluate(model, silicon_carbide()), 0)


def test_sum_with_a_users_class_survives_two_round_trips(tmp_path):
    potential = loaded = network() + morse_pair(trainable=["depth"]) + Gaussians(3.5, width=5)
    for name in ("first", "second"):
        mlpot.save(loaded, tmp_path / name)
        loaded = mlpot.load(tmp_path / name, trust_code=True)
    assert_same(evaluate(loaded, silicon_carbide()), evaluate(potential, silicon_carbide()), 0)


def test_code_runs_only_with_trust(project):
    folder, expected = project
    for opening in (mlpot.load, mlpot.MLPotCalculator):
        with pytest.raises(mlpot.MLPotError, match=r"code\.py:energy.*trust_code=True"):
            opening(folder / "model.mlpot")
    assert not (folder / "imported").exists()
    assert_same(evaluate(folder / "model.mlpot", silicon_carbide(), trust_code=True), expected, 0)
    assert (folder / "imported").exists()


def test_a_name_among_the_arguments_is_not_imported(project):
    folder, _ = project
    rewrite(
        folder / "model.mlpot",
        lambda stored: stored["terms"][0].update(code=None, arguments=[f"{folder}/code.py:energy"]),
    )
    with pytest.raises(mlpot.MLPotError):
        mlpot.load(folder / "model.mlpot")
    assert not (folder / "imported").exists()


def test_model_and_code_move_together(project, tmp_path):
    folder, expected = project
    shutil.move(folder, tmp_path / "moved")
    assert_same(evaluate(tmp_path / "moved/model.mlpot", silicon_carbide(), trust_code=True), expected, 0)


def test_changed_source_warns_and_missing_source_is_named(project):
    folder, _ = project
    (folder / "code.py").write_text(SOURCE.replace("-r", "-2 * r"))
    with pytest.warns(UserWarning, match="has changed"):
        mlpot.load(folder / "model.mlpot", trust_code=True)
    (folder / "code.py").unlink()
    with pytest.raises(mlpot.MLPotError, match=r"cannot find .*code\.py"):
        mlpot.load(folder / "model.mlpot", trust_code=True)


def test_lambda_and_closure_cannot_be_saved_and_nothing_is_lost(tmp_path):
    def closure(r):
        return 1 / r

    (tmp_path / "model").write_text("earlier")
    for function in (closure, lambda r: 1 / r):
        with pytest.raises(mlpot.MLPotError, match="cannot be saved"):
            mlpot.save(mlpot.wrap_pair(function, 3.0), tmp_path / "model")
    assert (tmp_path / "model").read_text() == "earlier"


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space")

    (tmp_path / "model").write_text("earlier")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        mlpot.save(network(), tmp_path / "model")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "cannot find"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100] + bytes(100)), "damaged"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "not an mlpot model"),
        (lambda path: rewrite(path, lambda stored: stored.update(format_version=6)), "upgrade mlpot"),
        (
            lambda path: rewrite(path, lambda stored: stored["terms"][0]["keywords"].update(hidden=3)),
            "damaged",
        ),
    ],
)
def test_bad_files_are_named(tmp_path, damage, message):
    mlpot.save(network(), tmp_path / "model.mlpot")
    damage(tmp_path / "model.mlpot")
    with pytest.raises(mlpot.MLPotError, match=message) as caught:
        mlpot.load(tmp_path / "model.mlpot")
    assert "model.mlpot" in str(caught.value)


def test_a_changed_setting_is_damage(tmp_path):
    mlpot.save(network(), path := tmp_path / "model.mlpot")
    assert path.read_bytes().count(b": 4.5,") == 1
    path.write_bytes(path.read_bytes().replace(b": 4.5,", b": 5.5,"))
    with pytest.raises(mlpot.MLPotError, match="checksum"):
        mlpot.load(path)


def test_nan_weights_never_replace_a_model(tmp_path):
    mlpot.save(model := network(), path := tmp_path / "model.mlpot")
    model.readout.data[0, 0] = torch.nan
    with pytest.raises(mlpot.MLPotError, match="readout hold NaN"):
        mlpot.save(model, path)
    assert mlpot.load(path).readout.isfinite().all()


class Mixed(mlpot.Potential):
    def __init__(self, factors):
        super().__init__()
        self.factor, self.layer = factors[0], torch.nn.Linear(1, 1)


def test_arguments_are_saved_as_given_and_weights_in_their_own_precision(tmp_path):
    model = Mixed(factors := [1.0])
    factors[0] = 2.0
    model.layer.double().weight.data.fill_(1000.123456789)
    mlpot.save(model, tmp_path / "model.mlpot")
    loaded = mlpot.load(tmp_path / "model.mlpot", trust_code=True)
    assert (loaded.factor, loaded.layer.weight.item()) == (1.0, 1000.123456789)
