import csv
import json
import re
import shutil
import signal

import ase.io
import numpy as np
import pytest
import torch
import yaml

import mlpot
from mlpot.cli import main
from mlpot.training import StructureDataModule
from tests.helpers import ETHANOL_TEST, ROOT, evaluate, morse_pair, network

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    for folder in ("calculators", "data", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)


def fit(*arguments):
    data = [] if "--data.train" in arguments else ["--data.train", "data/ethanol_test.xyz"]
    return main(["fit", *data, "--trainer.max_steps", "3", *arguments])


def test_the_example_trains_evaluates_and_runs_md(tmp_path, capsys):
    assert main(["fit", "--config", "examples/fit_ethanol.yaml", "--trainer.max_steps", "40"]) == 0
    printed = capsys.readouterr()
    assert re.search(r"^test +90( +[\d.]+){4}$", printed.out, re.MULTILINE) and "%  epoch" in printed.err
    term, _ = mlpot.load("output/ethanol.mlpot", trust_code=True).terms
    assert term.params["depth"] != 0.5 and term.params["end"] == 3.0
    assert list(tmp_path.glob("output/lightning_logs/*/metrics.csv"))

    assert main(["evaluate", "output/ethanol.mlpot", "data/ethanol_test.xyz"]) == 1
    assert "--trust-code" in capsys.readouterr().err
    inputs = ["output/ethanol.mlpot", "data/ethanol_test.xyz", "--trust-code"]
    assert main(["md", *inputs, "--ensemble", "nve", "--steps", "20", "--output", "output/md.traj"]) == 0
    assert (tmp_path / "output/md.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_reports_the_true_errors(ethanol_model, tmp_path, capsys):
    mlpot.save(ethanol_model, "model.mlpot")
    assert main(["evaluate", "model.mlpot", "data/ethanol_test.xyz", "--json", "--plot", "parity.png"]) == 0
    report = json.loads(capsys.readouterr().out)
    frames = ase.io.read(ETHANOL_TEST, ":")
    for scores, chosen in ((report["overall"], frames), (report["config_types"]["md_600K"], frames[30:60])):
        assert scores["frames"] == len(chosen)
        for name, size in (("energy", 9), ("forces", 1)):
            errors = (
                np.array([evaluate(ethanol_model, a)[name] - a.calc.results[name] for a in chosen]) / size
            )
            assert scores[f"{name}_mae"] == pytest.approx(abs(errors).mean(), rel=1e-3)
            assert scores[f"{name}_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert (tmp_path / "parity.png").read_bytes().startswith(b"\x89PNG")


def test_printed_config_runs_with_callbacks_and_resumes(tmp_path, capsys):
    with pytest.raises(SystemExit):
        fit("--print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    config["trainer"]["callbacks"] = [
        {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "kept", "save_last": True}},
        {"class_path": "TQDMProgressBar"},
    ]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert main(["fit", "--config", "config.yaml"]) == 0
    before = (tmp_path / "model.mlpot").read_bytes()
    assert (
        main(["fit", "--config", "config.yaml", "--ckpt_path", "kept/last.ckpt", "--trainer.max_steps", "9"])
        == 0
    )
    assert (tmp_path / "model.mlpot").read_bytes() != before


def test_a_frozen_whole_structure_term_from_yaml():
    function = "calculators/lennard_jones.py:cluster_energy"
    terms = json.dumps([{"function": function, "kind": "structure", "params": {"sigma": 0.8}}])
    assert fit("--model.terms", terms) == 0
    assert mlpot.load("model.mlpot", trust_code=True).terms[0].params == {"sigma": 0.8}


def mishap(step, kind):
    entry = {"class_path": "tests.training.helpers.Mishap", "init_args": {"step": step, "kind": kind}}
    return "--trainer.callbacks", json.dumps([entry])


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ([], [2, 4, 6, 8, 10, 11]),
        (["--trainer.check_val_every_n_epoch", "2"], [8]),
        (["--trainer.val_check_interval", "5"], [5, 10]),
        (["--trainer.val_check_interval", "0.75"], [3, 7, 11]),
    ],
)
def test_several_files_train_and_are_validated_by_steps_unless_told(tmp_path, capsys, arguments, steps):
    for name, frames in (("a.xyz", ":2"), ("b.xyz", "2:5")):
        ase.io.write(name, ase.io.read(ETHANOL_TEST, frames))
    assert (
        fit(
            "--data.train",
            "a.xyz",
            "b.xyz",
            "--data.batch_size",
            "1",
            "--trainer.max_steps",
            "11",
            *arguments,
        )
        == 0
    )
    assert re.search(
        r"Training preset fast: cutoff 5 Å, [\d,]+ parameters, about 9 atoms", capsys.readouterr().out
    )
    rows = csv.DictReader((tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines())
    assert [int(row["step"]) + 1 for row in rows if row["validation_loss"]] == steps


@pytest.mark.parametrize("kind", ["SIGINT", "NaN"])
def test_a_stopped_run_leaves_a_model_and_says_how_to_resume(capsys, kind):
    assert fit(*mishap(2, kind)) == 1
    message = capsys.readouterr().err
    assert "at step 2" in message and "to model.mlpot" in message
    assert mlpot.load("model.mlpot").elements == (1, 6, 8)
    assert fit("--ckpt_path", message.partition("--ckpt_path ")[2].strip("'\n")) == 0


@pytest.mark.parametrize("kind", ["reading", "SIGTERM", "NaN"])
def test_an_untrained_model_replaces_nothing(tmp_path, monkeypatch, capsys, kind):
    (tmp_path / "model.mlpot").write_text("precious")
    handler = signal.getsignal(signal.SIGINT)
    if kind == "reading":
        monkeypatch.setattr(
            StructureDataModule, "setup", lambda *_, **__: signal.raise_signal(signal.SIGTERM)
        )
    assert fit(*mishap(0, kind)) == 1
    assert "model.mlpot was not written" in capsys.readouterr().err
    assert (tmp_path / "model.mlpot").read_text() == "precious" and signal.getsignal(signal.SIGINT) is handler


def test_a_checkpoint_that_names_code_needs_trust(capsys):
    assert fit() == 0
    stored = torch.load("lightning_logs/version_0/checkpoints/latest.ckpt", weights_only=True)
    torch.save(stored | {"hyper_parameters": {"_class_path": "elsewhere.Model"}}, "edited.ckpt")
    assert fit("--ckpt_path", "edited.ckpt") == 1
    assert re.search("elsewhere.Model.*--trust-code", capsys.readouterr().err)
    assert fit("--ckpt_path", "edited.ckpt", "--trust-code") == 0


def test_a_tiny_network_is_trained_and_fine_tuned_as_one():
    assert fit("--preset", "tiny", "--output", "tiny.mlpot") == 0
    trained = mlpot.load("tiny.mlpot")
    assert (trained.cutoff, tuple(trained.readout.shape)) == (4.0, (3, 16))
    assert fit("--preset", "tiny", "--model.start_from", "tiny.mlpot") == 0


def test_fine_tuning_adds_a_network_only_where_there_is_none_and_one_is_asked_for(capsys):
    mlpot.save(network([1, 6]), "start.mlpot")
    assert fit("--model.start_from", "start.mlpot", "--model.freeze", "*_weights", "readout") == 0
    tuned = mlpot.load("model.mlpot")
    assert tuned.elements == (1, 6, 8) and torch.equal(tuned.readout[:2], network([1, 6]).readout)
    assert fit("--config", "lightning_logs/version_0/config.yaml") == 0
    for arguments, message in (
        (["--output", "start.mlpot"], "also an input"),
        (["--preset", "accurate"], "not that of --preset accurate"),
        (["--preset", "tiny"], "not that of --preset tiny"),
        (["--model.cutoff", "6"], "keep its cutoff"),
    ):
        assert fit("--model.start_from", "start.mlpot", *arguments) == 1
        assert message in capsys.readouterr().err

    mlpot.save(morse_pair(params={"depth": 0.5}, trainable=["depth"]), "start.mlpot")
    assert fit("--model.start_from", "start.mlpot") == 1
    for arguments, count in (([], 1), (["--preset", "fast"], 2)):
        assert fit("--model.start_from", "start.mlpot", "--trust-code", *arguments) == 0
        assert len(mlpot.load("model.mlpot", trust_code=True).terms) == count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data.train", "missing.xyz"], "cannot read missing.xyz"),
        (["--output", "data"], "is a folder"),
        (["--output", "data/ethanol_test.xyz"], "also an input"),
        (["--ckpt_path", "data/README.md"], "not a checkpoint"),
        (["--trainer.max_time", "5 min"], "DD:HH:MM:SS"),
        (["--preset", "none"], "model.terms"),
        (
            ["--model.terms", '[{"function": "calculators/morse.py:nope", "kind": "pair", "cutoff": 3}]'],
            "no 'nope'",
        ),
    ],
)
def test_mistakes_get_one_line(capsys, arguments, message):
    assert fit(*arguments) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("mlpot fit: error: ") and message in last
