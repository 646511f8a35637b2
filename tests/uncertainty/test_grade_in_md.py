"""What `mlpot md` does with the extrapolation grade: it logs it, warns, and stops."""

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import fcc111

import mlpot
from benchmarks.emt_frames import alloyed, crystal, scaled
from mlpot.simulation.md import report
from mlpot.simulation.md.surroundings import SurroundingsWatch
from mlpot.training import StructureDataModule
from mlpot.uncertainty import calibrate
from tests.helpers import ROOT
from tests.simulation.md_helpers import error_line, log, md

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_plots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "write_plot", lambda *_: None)


def alloy():
    return alloyed(crystal(), 0.5, np.random.default_rng(0))


def command(model, atoms, options):
    mlpot.save(model, "model.mlpot")
    ase.io.write("start.xyz", atoms)
    return md(options, ["model.mlpot", "start.xyz", "--no-compile"])


@pytest.mark.filterwarnings("error:.*the run")
def test_a_healthy_run_logs_it_and_says_nothing(alloy_model):
    options = {"temperature": 700, "timestep": 5, "steps": 100, "trajectory_every": 50, "compile": False}
    last = mlpot.md(alloy_model, alloy(), output="md.xyz", **options)
    expected = mlpot.MLPotCalculator(alloy_model, compile=False).get_property("extrapolation_grades", last)
    for frame in (last, ase.io.read("md.xyz")):
        np.testing.assert_allclose(frame.arrays["extrapolation_grades"], expected, 1e-3)
    assert log()["extrapolation_grade"][-1] == pytest.approx(last.info["extrapolation_grade"])
    assert 0 < log()["extrapolation_grade"].max() < 2


def test_a_surface_or_one_free_atom_gets_one_warning_and_goes_on(alloy_model):
    slab = fcc111("Cu", (3, 3, 6), 3.61, 8.0)
    for atoms in (slab, slab + Atoms("Cu", [[0, 0, 0.5]])):
        with pytest.warns(UserWarning, match="training data") as caught:
            assert mlpot.md(alloy_model, atoms, steps=5, compile=False).info["step"] == 5
        (warning,) = caught
        assert "has an extrapolation grade of" in str(warning.message)


@pytest.mark.filterwarnings("ignore:.*the run")
def test_a_gas_or_a_crushed_crystal_stops_unless_a_limit_allows_it(alloy_model, capsys):
    gas = scaled(alloy(), 1.6)
    assert command(alloy_model, gas, "--steps 2") == 1
    assert "32 of the 32 atoms are far outside the training data" in error_line(capsys)
    assert command(alloy_model, scaled(alloy(), 0.7), "--steps 2 --max-uncertainty inf") == 1
    assert "past the --max-grade of 30" in error_line(capsys)
    assert command(alloy_model, gas, "--steps 2 --max-grade 30") == 0


@pytest.mark.filterwarnings("ignore:.*the run")
def test_it_stops_at_a_given_limit_and_goes_on_under_a_higher_one(alloy_model, capsys):
    options = "--ensemble nve --temperature 4000 --timestep 4 --steps 20 --log-every 1 --output md.xyz"
    assert command(alloy_model, alloy(), f"{options} --max-grade 1") == 1
    assert "past the --max-grade of 1" in error_line(capsys)
    stopped = ase.io.read("md.uncertain.xyz")
    assert log()["extrapolation_grade"].max() <= 1 < stopped.info["extrapolation_grade"]
    assert command(alloy_model, alloy(), "--restart --max-grade inf --output md.xyz") == 0
    assert log()["extrapolation_grade"][stopped.info["step"]] > 1 and len(log()) == 21


@pytest.mark.parametrize(
    ("count", "high", "grade", "warns"),
    [
        (32, 2, 5.0, False),
        (32, 4, 2.5, True),
        (4000, 40, 5.0, False),
        (4000, 1, 11.0, True),
        (2, 2, 2.5, True),
    ],
)
def test_a_hard_collision_is_not_worth_a_warning(count, high, grade, warns, recwarn):
    atoms = crystal(10)[:count]
    watch = SurroundingsWatch(atoms, 5.0, [], moves_cell=False)
    watch.look(7, -1.0, np.where(np.arange(count) < high, grade, 0.5))
    assert len(recwarn) == len(watch.found) == warns


@pytest.mark.filterwarnings("ignore:.*the run")
def test_a_log_keeps_its_columns_when_the_model_gains_a_grade(crystals):
    old = mlpot.load(ROOT / "tests/release/v0.1.0/models/calibrated.mlpot")
    options = {
        "output": "md.traj",
        "log_every": 1,
        "compile": False,
        "restart": True,
        "max_uncertainty": np.inf,
    }
    mlpot.md(old, alloy(), steps=2, **options)
    columns = log().dtype.names
    last = mlpot.md(calibrate(old, StructureDataModule(*crystals[:2])), alloy(), steps=4, **options)
    assert "extrapolation_grade" in last.info and "extrapolation_grade" not in columns
    assert log().dtype.names == columns and log()["step"].tolist() == [0, 1, 2, 3, 4]
