"""`mlpot predict` and `mlpot relax` with an ASE calculator, each call of which is dear."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT

import mlpot
from mlpot.cli import main
from tests.adapters.lammps_runs import launch
from tests.helpers import ROOT, assert_same, evaluate, morse_pair, network

pytestmark = pytest.mark.slow

# It computes only what it is asked for, notes each call, and fails or dies on the frames that a file names.
SOURCE = """
import os, signal
from pathlib import Path
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT

class Dear(Calculator):
    implemented_properties = ["energy", "free_energy", "forces", "stress"]

    def __init__(self, scale=1.0, table=None, log="calls"):
        super().__init__()
        self.scale, self.log = scale * (float(Path(table).read_text()) if table else 1), log

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, properties, system_changes)
        name = atoms.info["name"]
        with open(self.log, "a") as stream:
            print(name, file=stream)
        if Path(f"kill-{name}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if Path(f"fail-{name}").exists():
            raise RuntimeError("SCF did not converge")
        scale = float("nan") if Path(f"nan-{name}").exists() else self.scale
        scale *= 1 + atoms.info.get("charge", 0)
        peer = EMT()
        self.results |= {each: scale * peer.get_property(each, atoms) for each in properties}

instance = Dear(scale=float(os.environ.get("DEAR_SCALE", 1)))
"""


@pytest.fixture(autouse=True)
def frames(tmp_path, monkeypatch):
    """Of five compositions. The last is a molecule."""
    monkeypatch.chdir(tmp_path)
    Path("dear.py").write_text(SOURCE)
    made = [bulk("Cu", cubic=True) for _ in range(5)]
    for gold, atoms in enumerate(made):
        atoms.symbols[:gold] = "Au"
        atoms.rattle(0.05, seed=gold)
        atoms.info["name"], atoms.pbc = "abcde"[gold], gold < 4
    ase.io.write("in.traj", made)
    return made


def calls():
    """The frames that the calculator has been called for since this was last asked."""
    names = "".join(Path("calls").read_text().split()) if Path("calls").exists() else ""
    Path("calls").write_text("")
    return names


def predict(*options, potential="dear.py:Dear"):
    return main(["predict", potential, "in.traj", "--no-compile", *options])


def emt(atoms, scale=1.0):
    names = ["energy", "forces", "stress"][: 2 + atoms.pbc.any()]
    return {name: scale * EMT().get_property(name, atoms) for name in names}


def assert_labelled(frames, scale=1.0):
    for atoms, found in zip(frames, ase.io.read("predicted.xyz", ":"), strict=True):
        assert_same(found.calc.results, emt(atoms, scale), 1e-12)


def test_one_call_a_frame_and_only_failures_are_tried_again(frames, capsys):
    Path("fail-b").touch()
    Path("nan-d").touch()
    assert predict() == 1 and calls() == "abcde"
    (line,) = capsys.readouterr().err.splitlines()
    assert "2 of 5 frames failed: in.traj, frame 1: " in line and "frame 3: Dear gives a NaN" in line
    written = ase.io.read("predicted.xyz", ":")
    assert [atoms.calc is None for atoms in written] == [0, 1, 0, 1, 0]
    assert "SCF did not converge" in written[1].info["predict_error"]
    os.remove("fail-b")
    os.remove("nan-d")
    assert predict() == 0 and calls() == "bd"
    assert "Took 3 of the calculator's results from predicted.xyz.labels" in capsys.readouterr().out
    assert_labelled(frames)
    # A finished run leaves nothing for the next to take.
    assert predict() == 0 and calls() == "abcde" and not Path("predicted.xyz.bak2").exists()


def test_labels_survive_a_kill_and_half_a_line(frames):
    Path("kill-c").touch()
    command = [sys.executable, "-m", "mlpot", "predict", "dear.py:Dear", "in.traj"]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode == -signal.SIGKILL
    assert calls() == "abc" and len(ase.io.read(*Path().glob("partial-*"), ":")) == 2
    os.remove("kill-c")
    os.truncate("predicted.xyz.labels", os.path.getsize("predicted.xyz.labels") - 9)
    assert predict() == 0 and calls() == "bcde" and not list(Path().glob("partial-*"))
    assert_labelled(frames)


@pytest.fixture
def never_finished(monkeypatch):
    """As if each run were killed just before it removed its results."""
    unlink = Path.unlink
    monkeypatch.setattr(Path, "unlink", lambda path, **how: path.suffix == ".labels" or unlink(path, **how))


def test_no_label_comes_from_other_settings_code_or_frames(frames, never_finished):
    assert predict() == 0 and calls() == "abcde"
    assert predict("--param", "scale=2") == 0 and calls() == "abcde"
    assert_labelled(frames, 2)
    for scale in (3, 4):
        Path("table").write_text(str(scale))
        # Its own log changes all the time, and that outdates nothing.
        for expected in ("abcde", ""):
            assert predict("--param", "table=table", "--param", "log=calls") == 0 and calls() == expected
        assert_labelled(frames, scale)

    frames[1].positions[0, 0] += 1e-9
    frames[2].cell[0, 0] += 0.1
    frames[3].set_initial_magnetic_moments([1, 0, 0, 0])
    ase.io.write("in.traj", frames[::-1])
    assert predict() == 0 and calls() == "dcb"
    assert_labelled(frames[::-1])

    Path("other").mkdir()
    for scale, file in ((5, "other/dear.py"), (6, "dear.py")):
        Path(file).write_text(SOURCE.replace("scale * peer", f"{scale} * peer"))
        assert predict(potential=f"{file}:Dear") == 0
        assert_labelled(frames[::-1], scale)


def test_nor_from_another_instance_or_an_edited_helper(frames, monkeypatch, never_finished):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("dear.py").write_text(
        SOURCE.replace("scale * peer", "FACTOR * scale * peer") + "from factor import *"
    )
    for scale, factor in ((2, 1), (3, 1), (3, 5)):
        monkeypatch.setenv("DEAR_SCALE", str(scale))
        Path("factor.py").write_text(f"FACTOR = {factor}")
        before = set(sys.modules)
        assert predict(potential="dear.py:instance") == 0
        assert_labelled(frames, scale * factor)
        # As in a new process.
        for name in set(sys.modules) - before:
            if name == "factor" or name.startswith("_mlpot_file_"):
                del sys.modules[name]


def test_frames_that_differ_in_their_charge_alone(frames):
    charged = frames[0].copy()
    charged.info["charge"] = 1
    ase.io.write("in.traj", [frames[0], charged])
    assert predict() == 0 and calls() == "aa"
    assert_same(ase.io.read("predicted.xyz", 1).calc.results, emt(charged, 2), 1e-12)


def test_a_sum_calls_it_once_and_not_where_another_term_fails(frames):
    others = morse_pair() + network([29, 79]).double()
    mlpot.save(mlpot.wrap("dear.py:Dear") + others, "sum.mlpot")
    frames[2].symbols[0] = "Ag"
    ase.io.write("in.traj", frames)
    assert predict("--trust-code", potential="sum.mlpot") == 1 and calls() == "abde"
    for index in (0, 4):
        rest = evaluate(others, frames[index])
        expected = {name: value + rest[name] for name, value in emt(frames[index]).items()}
        assert_same(ase.io.read("predicted.xyz", index).calc.results, expected)


def test_on_a_subset_too(frames):
    mlpot.save(mlpot.Subset(mlpot.wrap("dear.py:Dear"), [3, 1], weight=-1), "part.mlpot")
    assert predict("--trust-code", potential="part.mlpot") == 0 and calls() == "abcde"
    for atoms, found in zip(frames, ase.io.read("predicted.xyz", ":"), strict=True):
        expected, forces = emt(atoms[[3, 1]], -1), np.zeros((4, 3))
        forces[[3, 1]] = expected["forces"]
        assert_same(found.calc.results, expected | {"forces": forces})


def test_relax_calls_it_once_a_step_and_retraces_its_steps_for_nothing(frames):
    ase.io.write("in.traj", frames[:3])
    relax = ["relax", "dear.py:Dear", "in.traj", "--fmax", "0.05"]
    Path("fail-b").touch()
    assert main([*relax, "--steps", "2"]) == 1 and calls() == "aaabccc"
    statuses = [atoms.info["relax_status"] for atoms in ase.io.read("relaxed.xyz", ":")]
    assert statuses == ["unconverged", "failed", "unconverged"]
    os.remove("fail-b")
    assert main(relax) == 0 and not Path("relaxed.xyz.steps").exists()
    relaxed, made = ase.io.read("relaxed.xyz", ":"), calls()
    for atoms, earlier in zip(relaxed, (3, 0, 3), strict=True):
        assert made.count(atoms.info["name"]) == atoms.info["relax_steps"] + 1 - earlier
        assert abs(emt(atoms)["forces"]).max() < 0.05


ON_ALL_RANKS = """
from mpi4py import MPI
from ase.calculators.emt import EMT

class Shared(EMT):
    def calculate(self, *arguments):
        super().calculate(*arguments)
        total = MPI.COMM_WORLD.allreduce(self.results["energy"] / 2)
        self.results |= {"energy": total, "free_energy": total}
"""


def test_a_calculator_that_runs_on_all_ranks_gets_them(tmp_path):
    Path("shared.py").write_text(ON_ALL_RANKS)
    atoms = bulk("Cu", cubic=True)
    atoms.write("one.xyz")
    ran = launch(2, "python", "-m", "mlpot", "predict", "shared.py:Shared", "one.xyz", folder=tmp_path)
    assert ran.returncode == 0 and ran.stdout.count("Labelled 1 frame") == 1, ran.stderr
    assert ase.io.read("predicted.xyz").get_potential_energy() == pytest.approx(
        EMT().get_potential_energy(atoms)
    )
