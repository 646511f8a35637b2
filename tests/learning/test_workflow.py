"""The options of `mlpot.learn`, and whole runs with a real student."""

import os
import subprocess
import sys
from pathlib import Path

import ase.io
import pytest
from ase import Atoms

import mlpot
from mlpot.cli import main
from mlpot.errors import InputError
from mlpot.learning import loop, student, workflow
from mlpot.learning.student import held_out
from tests.helpers import ROOT, morse_pair, network
from tests.learning.helpers import alloy, assert_true_labels, contents, learn
from tests.learning.teachers import Counted, WithoutStress, calls_in


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temperature": (0, 300)}, "`temperature` is in K"),
        ({"pressure": "high"}, "`pressure` must be a number"),
        ({"max_labels": 3}, "`max_labels` must be at least"),
        ({"max_labels": 20.5}, "max_labels must be a whole"),
        ({"max_time": "15:00"}, "`max_time`.*DD:HH:MM:SS"),
        ({"max_label": 20}, "did you mean max_labels"),
        ({"options": 1}, "no option options"),
        ({"preset": "huge"}, "preset must be one of"),
        ({"cutoff": -1}, "`cutoff`"),
        ({"workers": 2}, "`workers` is for local"),
        ({"skip_missing": True}, "`skip_missing` is for"),
        ({"executor": 4}, "`executor` must be"),
        ({"executor": "scheduler.json"}, "neither a Dask scheduler's file"),
        ({"data": "absent.xyz"}, "absent.xyz"),
        ({"data": [alloy()]}, "data"),
        ({"data_units": "furlong"}, "furlong"),
        ({"start_from": "absent.mlpot"}, "absent.mlpot"),
        ({"terms": network((6, 14))}, "of the `terms`, fails"),
        ({"terms": mlpot.wrap_pair(lambda r: r**-9, 4.0), "output": "m.mlpot"}, "cannot be saved"),
        ({"output": "."}, "it is a folder"),
        ({"structures": Atoms("Cu")}, "one free atom"),
        ({"teacher": None}, "must be an `output`"),
        ({"teacher": "absent.py:energy"}, "absent.py"),
        ({"teacher": 3}, "expected a Potential"),
        ({"teacher": lambda: sys.exit(2)}, r"sys.exit\(2\)"),
    ],
)
def test_a_bad_option_is_refused_before_any_label(options, words, log, tmp_path):
    with pytest.raises(InputError, match=words):
        learn(**{"teacher": Counted(log)} | options)
    assert not calls_in(log) and not contents(tmp_path)


def test_the_command_names_flags(capsys):
    ase.io.write("start.xyz", alloy())
    assert main(["learn", "start.xyz", "--max-labels", "3"]) == 1
    assert "--max-labels must be at least" in capsys.readouterr().err


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "mlpot", "learn", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "--teacher NAME" in done.stdout and "numpy" in done.stderr and "torch" not in done.stderr


SCRIPT = """
from ase.build import bulk
from ase.calculators.emt import EMT
import mlpot

class Mine(EMT):
    def calculate(self, *arguments):
        with open("calls", "a") as stream:
            stream.write("call\\n")
        super().calculate(*arguments)

result = mlpot.learn(Mine(), bulk("Cu"), max_labels=10, max_time=0.01, preset="tiny")
print(result.stopped, len(result.frames), result.errors["frames"], result.report.phase)
"""


@pytest.mark.slow
def test_a_script_with_no_guard_gets_a_model_in_no_time_and_prints_nothing():
    Path("script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, env=environment)
    assert (done.stdout, done.stderr) == (f"time {len(calls_in('calls'))} 1 crystal\n", "")
    assert sorted(os.listdir()) == ["calls", "script.py"]


@pytest.fixture
def briefly(monkeypatch):
    for module, name in ((student, "_STEPS"), (student, "_FINAL_STEPS"), (loop, "_SHORTEST_RUN")):
        monkeypatch.setattr(module, name, 40)
    monkeypatch.setattr(workflow, "_STEPS", 100)
    monkeypatch.setattr(workflow, "_FEWEST_STEPS", 100)


@pytest.mark.slow
@pytest.mark.usefixtures("briefly")
def test_a_real_run_with_a_baseline_is_repeated_and_then_fine_tuned(log, tmp_path, recwarn):
    options = {"output": "m.mlpot", "preset": "tiny", "max_labels": 16}
    first = learn(WithoutStress(log), terms=morse_pair(), **options)
    assert first.stopped == "labels" and len(first.frames) == len(calls_in(log)) == 16
    assert_true_labels(first.frames)
    # So rough a student may be lost before its MD gives a frame, and shaken ones then stand in.
    held = held_out(first.frames)
    saved = mlpot.load("m.mlpot", trust_code=True)
    assert first.errors["forces_rmse"] == pytest.approx(mlpot.evaluate(saved, held)["forces_rmse"])
    before = contents(tmp_path)
    assert {"progress.png", "report.html", "report.json", "frames.xyz"} < {path.name for path in before}

    assert repr(learn(WithoutStress(log), terms=morse_pair(), **options)) == repr(first)
    assert [path.name for path, x in contents(tmp_path).items() if before.get(path) != x] == ["state.json"]

    weights = {name: x.clone() for name, x in saved.state_dict().items()}
    tuned = learn(Counted(log), start_from=saved, data=first.frames, max_labels=10, max_time=1e-3)
    assert len(tuned.potential.terms) == 2 and not recwarn.list
    assert all(x.equal(saved.state_dict()[name]) for name, x in weights.items())
