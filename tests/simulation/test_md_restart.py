"""`mlpot md --restart` against runs that were never broken."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.constraints import FixBondLengths

import mlpot
from mlpot.simulation.md.checkpoint import read_checkpoint
from mlpot.simulation.md.monitor import Monitor
from mlpot.simulation.md.records import RunFiles
from mlpot.simulation.md.run import Run
from tests.helpers import ROOT, network, silicon_carbide
from tests.simulation.md_helpers import ARGON, LENNARD_JONES, argon, error_line, frames, log, md, on

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("workspace"),
    pytest.mark.filterwarnings("ignore:.*does not vanish"),
]

COMMON = "--temperature 150 --timestep 5 --seed 3 --log-every 3 --trajectory-every 7"


def assert_same_run(name, unbroken, suffix=".traj"):
    for ending in (suffix, f".last{suffix}"):
        for found, expected in zip(frames(name + ending), frames(unbroken + ending), strict=True):
            assert found.info["step"] == expected.info["step"]
            np.testing.assert_allclose(found.positions, expected.positions, rtol=0, atol=1e-8)
            np.testing.assert_allclose(found.cell, expected.cell, rtol=0, atol=1e-8)
    found, expected = log(f"{name}.csv"), log(f"{unbroken}.csv")
    np.testing.assert_allclose(found.tolist(), expected.tolist(), rtol=1e-8, atol=1e-8)


def at_step(patch, wanted, action):
    check = Monitor.check
    patch.setattr(Monitor, "check", lambda self, step: (step == wanted and action(), check(self, step)))


class Killed(BaseException):
    pass


def die():
    raise Killed


@pytest.mark.parametrize(
    ("options", "suffix"),
    [
        ("--ensemble nve", ".traj"),
        ("--thermostat langevin", ".xyz"),
        ("--thermostat bussi", ".traj"),
        ("--pressure 0.3 --barostat full", ".xyz"),
        ("--pressure 0.3 --barostat ac", ".traj"),
    ],
)
def test_a_run_that_dies_in_mid_write_goes_on_exactly(options, suffix):
    assert md(f"{COMMON} {options} --steps 250 --output whole{suffix}") == 0
    # An extension that reaches no checkpoint, so that it leaves frames and rows beyond the last one.
    assert md(f"{COMMON} {options} --steps 42 --output md{suffix}") == 0
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        at_step(patch, 80, die)
        md(f"--restart --steps 250 --output md{suffix} --checkpoint-seconds 1e9")
    assert len(frames(f"md{suffix}")) == 12
    for name in (f"md{suffix}", "md.csv"):
        with open(name, "ab") as stream:
            stream.write(b"32\nhalf of a reco")
    leftover = Path(f".md.restart.{'0' * 32}.tmp")
    leftover.touch()
    assert md(f"--restart --output md{suffix}") == 0
    assert_same_run("md", "whole", suffix)
    assert not leftover.exists()


def test_sigkill():
    options = f"{COMMON} --pressure 0.3"
    # In process first, which also builds the kernels.
    assert md(f"{options} --steps 0") == 0
    command = [sys.executable, "-m", "mlpot", "md", *ARGON, "--restart", "--steps", "10000000"]
    # With a checkpoint at every step, the kill most likely lands in the middle of one.
    command += ["--checkpoint-seconds", "0"]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        try:
            deadline = time.monotonic() + 300
            while read_checkpoint(Path("md.restart")).step < 30:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    steps = read_checkpoint(Path("md.restart")).step + 200
    assert md(f"{options} --restart --steps {steps} --checkpoint-seconds 30") == 0
    assert md(f"{options} --steps {steps} --output whole") == 0
    assert_same_run("md", "whole")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_loses_no_step(capsys, number, status):
    atoms, handler = argon(), signal.getsignal(number)
    atoms.set_constraint(FixBondLengths([(0, 1)]))
    ase.io.write("bonded.traj", atoms)
    with pytest.MonkeyPatch.context() as patch:
        at_step(patch, 23, lambda: signal.raise_signal(number))
        assert md(f"{COMMON} --steps 60 --restart", on("bonded.traj")) == status
    assert "at step 23" in capsys.readouterr().err and signal.getsignal(number) is handler
    assert md("--restart", on("bonded.traj")) == 0
    assert "steps 23 to 60" in capsys.readouterr().out
    assert md(f"{COMMON} --steps 60 --output whole", on("bonded.traj")) == 0
    assert_same_run("md", "whole")


def test_a_kill_right_after_the_first_checkpoint_of_an_overwriting_run():
    assert md(f"{COMMON} --steps 30 --output whole") == md("--steps 300 --seed 9") == 0
    save = Run._save
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Run, "_save", lambda *arguments: (save(*arguments), die()))
        md(f"{COMMON} --steps 30 --overwrite")
    assert md("--restart") == md("--restart") == 0
    assert_same_run("md", "whole")


def contents():
    return {path: path.read_bytes() for path in Path().glob("md.*")}


def test_conflicts_are_refused_and_change_nothing(capsys):
    shutil.copy(LENNARD_JONES.partition(":")[0], "moved.py")
    Path("edited.py").write_text(Path("moved.py").read_text().replace("4 * epsilon", "4.01 * epsilon"))
    shaken = argon()
    shaken.rattle(0.01, seed=0)
    ase.io.write("other.xyz", shaken)
    assert md(f"{COMMON} --steps 20") == 0
    before = contents()
    for options, potential, message in (
        ("", ARGON, "md.restart exists: add --restart"),
        ("--restart --temperature 151", ARGON, "--temperature was 150.0"),
        ("--restart --ensemble npt", ARGON, "--ensemble was nvt"),
        ("--restart --steps 10", ARGON, "at step 20 already"),
        ("--restart --dtype float32", ARGON, "began with --dtype float64"),
        ("--restart --output md.xyz", ARGON, "began with a .traj trajectory"),
        ("--restart --param sigma=3.41", ARGON, "another model"),
        ("--restart", on("other.xyz"), "another structure"),
        ("--restart", ["edited.py:pair_energy", *ARGON[1:]], "the potential has changed"),
    ):
        assert md(options, potential) == 1
        assert message in error_line(capsys) and contents() == before
    with RunFiles("md").claimed([]):
        assert md("--restart") == 1
    assert "another process" in error_line(capsys) and contents() == before
    assert md(f"--restart {COMMON} --steps 21", ["moved.py:pair_energy", *ARGON[1:]]) == 0


def test_a_network_continues_but_not_as_another(capsys):
    ase.io.write("carbide.xyz", silicon_carbide())
    mlpot.save(network(), "first.mlpot")
    mlpot.save(network([6, 8, 14]), "second.mlpot")
    shutil.copy("first.mlpot", "copy.mlpot")

    def run(model, options):
        return md(f"{options} --dtype float64 --no-compile --log-every 1", [f"{model}.mlpot", "carbide.xyz"])

    assert run("first", "--steps 8 --output whole") == run("first", "--steps 3") == 0
    assert run("second", "--restart --steps 8") == 1 and "another model" in error_line(capsys)
    assert run("copy", "--restart --steps 8") == 0
    assert_same_run("md", "whole")


def test_damaged_files_are_refused_and_a_missing_one_is_begun_again(capsys):
    assert md(f"{COMMON} --steps 30 --seed 4 --output other") == md(f"{COMMON} --steps 30") == 0
    good = contents()
    stored = good[Path("md.restart")]
    arrays = dict(np.load("md.restart", allow_pickle=False))
    newer = json.loads(arrays["mlpot_md"].tobytes()) | {"format_version": 99}
    np.savez("newer.npz", **arrays | {"mlpot_md": np.frombuffer(json.dumps(newer).encode(), np.uint8)})
    flipped = bytearray(stored)
    flipped[stored.index(arrays["momenta"].tobytes()) + 8] ^= 1
    for name, content, message in (
        ("md.restart", stored[:-100], "damaged"),
        ("md.restart", bytes(flipped), "damaged"),
        ("md.restart", b"", "damaged"),
        ("md.restart", Path("newer.npz").read_bytes(), "upgrade mlpot"),
        ("md.traj", good[Path("md.traj")][:5000], "md.traj has changed"),
        ("md.traj", Path("other.traj").read_bytes() + bytes(999), "md.traj has changed"),
        ("md.csv", good[Path("md.csv")].replace(b"\n", b"\r\n"), "md.csv has changed"),
    ):
        Path(name).write_bytes(content)
        assert md("--restart --steps 50") == 1
        assert message in error_line(capsys) and contents() == good | {Path(name): content}
        Path(name).write_bytes(good[Path(name)])
    os.remove("md.traj")
    assert md("--restart --steps 50") == 0 and "md.traj is gone" in capsys.readouterr().err
    assert [frame.info["step"] for frame in frames()] == [35, 42, 49]
    os.remove("md.restart")
    assert md("--restart") == 1 and "there is no md.restart" in error_line(capsys)
