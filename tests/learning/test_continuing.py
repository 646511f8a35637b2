"""Budgets, reasons to stop, and going on from the folder."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import ase.io
import pytest
from ase.build import bulk

import mlpot
from mlpot.cli import main
from mlpot.errors import InputError
from mlpot.learning.loop import Loop
from mlpot.learning.student import Student
from tests.helpers import ROOT, morse_pair
from tests.learning.helpers import alloy, assert_true_labels, contents, learn
from tests.learning.teachers import Counted, calls_in, plan

pytestmark = pytest.mark.usefixtures("trainings")
FOLDER = Path("m.learning")


@pytest.mark.parametrize(
    ("reason", "options"),
    [("labels", {}), ("converged", {"tolerance": 1e6, "max_labels": 60}), ("time", {"max_time": 1e-3})],
)
def test_a_finished_run_does_nothing_again(reason, options, log, trainings, tmp_path, recwarn):
    first = learn(Counted(log), output="m.mlpot", **options)
    assert first.stopped == reason and len(first.frames) >= 4
    before = calls_in(log), len(trainings), contents(tmp_path)
    again = learn(Counted(log), output="m.mlpot", **options)
    after = calls_in(log), len(trainings), contents(tmp_path)
    for each in (before, after):
        del each[2][tmp_path / FOLDER / "state.json"]
    assert before == after and repr(again) == repr(first) and not recwarn.list
    assert_true_labels(again.frames)
    assert len(mlpot.read(FOLDER / "frames.xyz")) == len(first.frames)


def test_a_run_that_stopped_for_time_stays_stopped_though_time_is_left(log, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_reason_to_stop", lambda _: "time")
        learn(Counted(log), output="m.mlpot", max_time=1000)
    assert learn(Counted(log), output="m.mlpot", max_time=1000).stopped == "time"
    assert len(calls_in(log)) == 8


@pytest.mark.filterwarnings("ignore:the earlier")
@pytest.mark.parametrize(("max_time", "labels"), [(1000, 20), (1500, 40)])
def test_half_as_much_time_again_is_used(log, max_time, labels):
    learn(Counted(log), output="m.mlpot", max_labels=20, max_time=1000)
    state = json.loads((FOLDER / "state.json").read_text())
    (FOLDER / "state.json").write_text(json.dumps(state | {"seconds": 950}))
    assert len(learn(Counted(log), output="m.mlpot", max_labels=40, max_time=max_time).frames) == labels


def test_a_larger_budget_goes_on_and_keeps_the_earlier_results(log):
    learn(Counted(log), output="m.mlpot")
    earlier = {path: path.read_bytes() for path in (Path("m.mlpot"), FOLDER / "report.json")}
    with pytest.warns(UserWarning, match="the earlier"):
        result = learn(Counted(log), output="m.mlpot", max_labels=33)
    assert len(result.frames) == len(calls_in(log)) == len(set(calls_in(log))) == 33
    assert all(Path(f"{path}.bak1").read_bytes() == content for path, content in earlier.items())


@pytest.mark.filterwarnings("ignore:the earlier")
def test_time_cuts_a_round_short_and_more_time_labels_the_rest(log):
    teacher = Counted(log, 0.02)
    short = learn(teacher, output="m.mlpot", max_labels=40, max_time=0.1, threads=2)
    assert short.stopped == "time" and len(short.frames) == len(calls_in(log)) < 10
    longer = learn(teacher, output="m.mlpot", max_labels=40)
    assert [atoms.info["label_id"] for atoms in longer.frames] == list(range(40)) and len(calls_in(log)) == 40


@pytest.mark.parametrize(("max_time", "reason"), [(None, "frames"), (2.0, "time")])
def test_exploring_without_frames_gives_the_true_reason(max_time, reason, log, monkeypatch):
    monkeypatch.setattr(Loop, "_explore", lambda _, seconds: time.sleep(seconds if max_time else 0) or [])
    assert learn(Counted(log), max_time=max_time).stopped == reason


@pytest.mark.filterwarnings("ignore:the earlier")
def test_the_error_is_of_frames_that_were_never_trained_on(log, trainings, monkeypatch):
    judged = []
    monkeypatch.setattr(Student, "errors", lambda _, frames: judged.append(frames))
    for options in ({"max_time": 1e-3}, {}):
        learn(Counted(log), output="m.mlpot", **options)
        numbers = {atoms.info["label_id"] for atoms in judged[-1]}
        assert numbers and numbers.isdisjoint(set().union(*trainings))


def test_another_teacher_or_structure_is_refused(log, tmp_path):
    learn(Counted(log), output="m.mlpot")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="another teacher.*another `output`"):
        learn(Counted(log, asap_cutoff=True), output="m.mlpot", max_labels=30)
    with pytest.raises(InputError, match="other structures"):
        learn(Counted(log), bulk("Cu"), output="m.mlpot", max_labels=30)
    with pytest.raises(InputError, match="folder that this run writes to"):
        learn(Counted(log), output="m.mlpot", data=FOLDER / "frames.xyz")
    assert contents(tmp_path) == before and len(calls_in(log)) == 20


@pytest.mark.parametrize("name", ["state.json", "labels.jsonl", "round_001.xyz"])
def test_a_lost_file_is_named_and_nothing_is_paid_again(name, log):
    learn(Counted(log), output="m.mlpot")
    (FOLDER / name).unlink()
    with pytest.raises(InputError, match=name):
        learn(Counted(log), output="m.mlpot")
    assert len(calls_in(log)) == 20


def test_an_earlier_run_as_data_is_not_paid_for_again(log):
    first = learn(Counted(log), output="m.mlpot")
    second = learn(Counted(log), data=FOLDER / "frames.xyz", max_time=1e-3)
    assert len(set(calls_in(log))) == len(first.frames) + len(second.frames)


def test_a_start_from_an_earlier_run_is_not_held_out(log):
    (start := alloy()).info["held_out"] = True
    frames = learn(Counted(log), [start, bulk("Cu")]).frames
    assert sum("held_out" in atoms.info for atoms in frames) == 2 and start.info == {"held_out": True}


@pytest.mark.filterwarnings("ignore:the earlier")
def test_a_baseline_with_code_is_opened_again_and_another_model_is_trained_anew(log, trainings):
    for _ in range(2):
        result = learn(Counted(log), output="m.mlpot", terms=morse_pair())
        assert len(trainings) == 3 and len(result.potential.terms) == 2
    assert len(learn(Counted(log), output="m.mlpot").potential.terms) == 1
    assert len(trainings) == 4 and len(calls_in(log)) == 20


@pytest.mark.filterwarnings("ignore:the earlier")
def test_code_that_only_the_folder_names_is_not_run(log):
    learn(Counted(log), output="m.mlpot")
    mlpot.save(morse_pair() + mlpot.load("m.mlpot"), FOLDER / "student.mlpot")
    assert len(learn(Counted(log), output="m.mlpot").potential.terms) == 1


@pytest.mark.filterwarnings("ignore:the earlier")
def test_it_goes_on_from_an_end_before_any_write(log, monkeypatch, tmp_path):
    """A kill can only fall between two renamings, or within a line of the labels."""
    replace, left = Path.replace, [0]

    def ending(*arguments):
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt
        return replace(*arguments)

    monkeypatch.setattr(Path, "replace", ending)
    monkeypatch.setattr(Student, "errors", lambda *_: None)
    (teacher := Counted(log)).unpicklable = threading.Lock()
    for step in range(1, 100):
        left[0], output, before = step, f"{step}/m.mlpot", len(calls_in(log))
        try:
            learn(teacher, output=output, max_labels=10)
            break
        except KeyboardInterrupt:
            if (labels := Path(f"{step}/m.learning/labels.jsonl")).exists():
                labels.write_text(labels.read_text() + '\n{"label_id": 9, "posi')
        result = learn(teacher, output=output, max_labels=10)
        assert len(result.frames) == len(calls_in(log)) - before == 10, step
        assert result.stopped == "labels" and Path(f"{step}/m.learning/report.json").exists()
    assert 20 < step < 99


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_the_same_command_goes_on_after_a_signal(sent, log, capsys):
    ase.io.write("start.xyz", alloy())
    plan(log, hang=[5])
    teacher = ["--teacher", "tests.learning.teachers:Counted", "--param", f"log={log}"]
    command = ["learn", "start.xyz", *teacher, "--max-labels", "20", "--output", "m.mlpot"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    options = {"env": environment, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-m", "mlpot", *command], **options) as process:
        while not (pids := Path(f"{log}.pids")).exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.1)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if sent == signal.SIGINT else os.kill)(process.pid, sent)
        errors = process.communicate(timeout=60)[1]
    assert not any(map(is_running, pids.read_text().split()))
    if sent == signal.SIGINT:
        assert (process.returncode, errors) == (130, "mlpot learn: interrupted\n")
    assert main(command) == 0 and "Stopped with 20 labels" in capsys.readouterr().out
    # Only the call that was cut off is made again.
    assert len(calls := calls_in(log)) == 21 and len(set(calls)) == 20 and calls[5] == calls[6]
    assert_true_labels(mlpot.read(FOLDER / "frames.xyz"), tolerance=1e-7)
