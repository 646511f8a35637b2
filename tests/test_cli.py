import json
import re
import shutil
import subprocess
import sys

import ase.io
import numpy as np
import pytest
import yaml

import mlpot
from mlpot.cli import main
from tests.helpers import ETHANOL_TEST, ROOT, evaluate


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    for folder in ("calculators", "data", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)


def fit(*arguments):
    return main(["fit", "--data.train", "data/ethanol_test.xyz", "--trainer.max_steps", "3", *arguments])


def test_the_example_trains_evaluates_and_runs_md(tmp_path, capsys):
    assert main(["fit", "--config", "examples/fit_ethanol.yaml", "--trainer.max_steps", "40"]) == 0
    printed = capsys.readouterr()
    assert re.search(r"^test +90( +[\d.]+){4}$", printed.out, re.MULTILINE) and "%  epoch" in printed.err
    term, _ = mlpot.load("output/ethanol.mlpot", trust_code=True).terms
    assert term.params["depth"] != 0.5 and term.params["end"] == 3.0
    assert list(tmp_path.glob("output/lightning_logs/*/metrics.csv"))

    assert main(["evaluate", "output/ethanol.mlpot", "data/ethanol_test.xyz"]) == 1
    assert "--trust-code" in capsys.readouterr().err
    script = [
        "examples/run_md.py",
        "output/ethanol.mlpot",
        "data/ethanol_test.xyz",
        "--trust-code",
        "--steps",
        "20",
    ]
    subprocess.run([sys.executable, *script], check=True)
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
