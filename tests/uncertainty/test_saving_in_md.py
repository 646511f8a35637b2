"""`mlpot md --save-uncertain`"""

from pathlib import Path

import ase.io
import numpy as np
import pytest

import mlpot
from benchmarks.emt_frames import alloyed, crystal
from mlpot.calculators.lennard_jones import pair_energy
from mlpot.simulation.md import report
from tests.simulation.md_helpers import argon, error_line, frames, log, md
from tests.simulation.test_md_restart import Killed, at_step, die

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(the run|does not vanish)")]

HOT = "--ensemble nve --temperature 5000 --timestep 4 --log-every 1 --trajectory-every 1"
SAVING = f"{HOT} --save-uncertain 1 --uncertain-every 8"


@pytest.fixture(autouse=True)
def hot_alloy(alloy_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "write_plot", lambda *_: None)
    mlpot.save(alloy_model, "model.mlpot")
    ase.io.write("start.xyz", alloyed(crystal(), 0.5, np.random.default_rng(0)))


def run(options):
    return md(options, ["model.mlpot", "start.xyz", "--no-compile", "--dtype", "float64"])


def steps_in(name):
    return [frame.info["step"] for frame in frames(name)]


def worst_steps(grades, limit, length):
    above, worst = np.flatnonzero(grades > limit), []
    while len(above):
        worst.append(above[0] + grades[above[0] : above[0] + length].argmax())
        above = above[above >= above[0] + length]
    return worst


@pytest.mark.parametrize(("suffix", "table"), [(".xyz", "arrays"), (".traj", "info")])
def test_the_worst_of_each_stretch_is_saved_with_estimates_and_no_labels(suffix, table, capsys):
    assert run(f"{SAVING} --steps 40 --output md{suffix}") == 0
    name, grades = f"md.uncertain{suffix}", log()["extrapolation_grade"]
    assert f"The frames to label are in {name}" in capsys.readouterr().out
    assert steps_in(name) == worst_steps(grades, 1, 8) and 2 < len(frames(name)) < (grades > 1).sum() / 2
    calculator = mlpot.MLPotCalculator("model.mlpot", compile=False)
    for frame in frames(name):
        assert frame == frames(f"md{suffix}")[frame.info["step"]]
        assert frame.calc is None and not {"energy", "forces", "stress"} & {*frame.info, *frame.arrays}
        for estimate in ("extrapolation_grades", "uncertainties"):
            expected = calculator.get_property(estimate, frame)
            np.testing.assert_allclose(getattr(frame, table)[estimate], expected, rtol=1e-2)
    for picked in mlpot.select("model.mlpot", name, 2, compile=False):
        assert picked.info["step"] in steps_in(name) and "uncertainties" not in picked.info


@pytest.mark.parametrize("suffix", [".xyz", ".traj"])
def test_kills_and_extensions_neither_double_nor_lose_a_frame(suffix):
    assert run(f"{SAVING} --steps 40 --output whole{suffix}") == 0
    expected, again = frames(f"whole.uncertain{suffix}"), f"--restart --output md{suffix}"
    # It ends just after a stretch's worst frame, which only the checkpoint can bring back.
    assert run(f"{SAVING} {again} --steps {expected[0].info['step'] + 1}") == 0
    for step, seconds in ((35, 1e9), (expected[2].info["step"] + 2, 0)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
            at_step(patch, step, die)
            run(f"{again} --steps 40 --checkpoint-seconds {seconds}")
        with open(f"md.uncertain{suffix}", "ab") as stream:
            stream.write(b"32\nhalf of a fra")
    assert run(again) == run(again) == 0
    for found, frame in zip(frames(f"md.uncertain{suffix}"), expected, strict=True):
        assert found.info["step"] == frame.info["step"]
        assert found.info["extrapolation_grade"] == pytest.approx(frame.info["extrapolation_grade"])
        np.testing.assert_allclose(found.positions, frame.positions, rtol=0, atol=1e-8)


def test_the_step_at_which_it_gives_up_comes_last_and_once(capsys):
    assert run(f"{SAVING} --steps 40 --output whole") == 0
    grades = log("whole.csv")["extrapolation_grade"]
    last = grades.argmax()
    expected = worst_steps(grades[: last + 1], 1, 8)
    for _ in range(2):
        assert run(f"{SAVING} --steps 40 --restart --max-grade {grades.max() - 1e-6}") == 1
        assert f"stopped at step {last}" in error_line(capsys)
        assert steps_in("md.uncertain.traj") == expected and len(expected) > 1
    assert frames("md.uncertain.traj")[-1].calc is None and not list(Path().glob("*.bak*"))
    assert run("--restart --max-grade inf") == 0
    assert steps_in("md.uncertain.traj") == steps_in("whole.uncertain.traj")


def test_a_restart_may_begin_saving_and_replaces_no_earlier_result(capsys):
    assert run(f"{HOT} --steps 40 --max-grade 1 --output md.xyz") == 1
    saved, again = Path("md.uncertain.xyz"), "--restart --output md.xyz"
    earlier = saved.read_bytes()
    assert run(f"{again} --max-grade inf --save-uncertain 1 --uncertain-every 8") == 0
    assert Path("md.uncertain.xyz.bak1").read_bytes() == earlier
    assert steps_in(saved) == worst_steps(log()["extrapolation_grade"], 1, 8)
    saved.write_bytes(earlier)
    assert run(again) == 1 and "md.uncertain.xyz has changed" in error_line(capsys)
    assert saved.read_bytes() == earlier


def test_the_flag_alone_and_true_mean_a_grade_of_two(capsys):
    assert run("--steps 3 --temperature 700 --save-uncertain") == 0
    assert "No frame with a grade above 2 was saved" in capsys.readouterr().out
    assert not Path("md.uncertain.traj").exists()
    options = {"ensemble": "nve", "temperature": 5000, "timestep": 4, "steps": 40, "compile": False}
    options |= {"log_every": 1, "uncertain_every": 1, "output": "hot"}
    mlpot.md("model.mlpot", "start.xyz", save_uncertain=True, **options)
    grades = log("hot.csv")["extrapolation_grade"]
    assert steps_in("hot.uncertain.traj") == np.flatnonzero(grades > 2).tolist()
    assert ((grades > 1) & (grades < 2)).any()


def test_what_cannot_be_saved_is_refused():
    with pytest.raises(mlpot.MLPotError, match="`save_uncertain` needs an `output`"):
        mlpot.md("model.mlpot", "start.xyz", save_uncertain=2, compile=False)
    with pytest.raises(mlpot.MLPotError, match="must be an extrapolation grade or True, not 'frames.xyz'"):
        mlpot.md("model.mlpot", "start.xyz", save_uncertain="frames.xyz", output="md", compile=False)
    pairs = [mlpot.wrap_pair(pair_energy, 8.0, params={"epsilon": e, "sigma": 3.4}) for e in (0.009, 0.011)]
    with pytest.raises(mlpot.MLPotError, match="needs an extrapolation grade.*mlpot select picks"):
        mlpot.md(pairs, argon(), save_uncertain=2, output="md", compile=False)
