"""`mlpot md --final-temperature`"""

from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from matplotlib.figure import Figure

from mlpot.simulation.md.report import read_log, write_plot
from mlpot.simulation.md.settings import Settings
from tests.simulation.md_helpers import argon, error_line, log, md, on
from tests.simulation.test_md_restart import Killed, assert_same_run, at_step, die

pytestmark = [pytest.mark.usefixtures("workspace"), pytest.mark.filterwarnings("ignore:.*does not vanish")]

THERMOSTATS = ["--thermostat langevin", "--thermostat bussi", "--pressure 0.5"]


@pytest.mark.parametrize(("first", "last"), [(20, 120), (120, 20)])
@pytest.mark.parametrize("thermostat", THERMOSTATS)
def test_the_temperature_follows_the_line_and_the_energy_is_accounted_for(thermostat, first, last, capsys):
    ase.io.write("large.xyz", argon(3))
    options = f"{thermostat} --temperature {first} --final-temperature {last} --steps 500 --log-every 1"
    assert md(f"{options} --timestep 5 --thermostat-time 40", on("large.xyz")) == 0
    rows, line, printed = log(), np.linspace(first, last, 501), capsys.readouterr()
    np.testing.assert_allclose(rows["target_temperature_K"], line)
    # The first fifth goes to sharing the energy with the bonds.
    found, expected = (each[101:].reshape(4, 100).mean(axis=1) for each in (rows["temperature_K"], line))
    np.testing.assert_allclose(found, expected, rtol=0.12)
    if "langevin" not in thermostat:
        assert np.ptp(rows["conserved_energy_eV"]) < 0.01 * 1.5 * 108 * units.kB * 100
    assert f"from {first} K to {last} K by step 500" in printed.out and "arning" not in "".join(printed)
    means = rows["temperature_K"][450:].mean(), line[450:].mean()
    assert "last tenth: {:.1f} K for a target of {:.1f} K".format(*means) in printed.out


@pytest.mark.parametrize("thermostat", THERMOSTATS)
def test_a_ramp_goes_on_after_a_kill_and_holds_when_it_is_extended(thermostat, capsys):
    options = f"{thermostat} --temperature 30 --final-temperature 150 --timestep 5 --log-every 1"
    assert md(f"{options} --steps 70 --ramp-steps 40 --output whole") == 0
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        at_step(patch, 18, die)
        md(f"{options} --steps 40 --checkpoint-seconds 0")
    assert md(f"{options} --restart --steps 50 --checkpoint-seconds 30") == md("--restart --steps 70") == 0
    assert_same_run("md", "whole")
    np.testing.assert_allclose(log()["target_temperature_K"], np.minimum(30 + 3 * np.arange(71), 150))
    assert md("--restart --final-temperature 200") == 1 and "was 150.0" in error_line(capsys)
    assert md("--restart --ramp-steps 70") == 1 and "--ramp-steps was 40" in error_line(capsys)


def test_the_limit_on_the_temperature_follows_the_hot_end():
    Path("trap.py").write_text("def energy(positions):\n    return (positions**2).sum()\n")
    ase.io.write("atoms.xyz", Atoms("Ar20", np.random.default_rng(0).normal(0, 0.1, (20, 3))))
    options = "--temperature 10 --final-temperature 20000 --steps 30 --thermostat-time 4"
    assert md(f"{options} --no-compile", ["trap.py:energy", "atoms.xyz"]) == 0
    assert log()["temperature_K"][-1] > 10_000


def test_the_plot_draws_the_ramp(monkeypatch):
    assert md("--temperature 10 --final-temperature 40 --steps 30") == 0
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    settings = Settings(temperature=10, final_temperature=40, ramp_steps=30)
    write_plot(read_log(Path("md.csv")), settings, 32, Path("md.png"))
    _, target = figures[0].axes[1].lines
    np.testing.assert_allclose(target.get_ydata(), [10, 20, 30, 40])
