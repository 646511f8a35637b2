"""When a calculator is traced, and when code's own forces serve in place of its trace."""

import subprocess
import sys
import time

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.calculator import Calculator

import mlpot
from mlpot.serving import runner, scalar_loop
from mlpot.serving.speed_trial import SpeedTrial

pytestmark = pytest.mark.filterwarnings("ignore:.*eager mode")


class Quartic(Calculator):
    """A field, so that no neighbor list can serve it."""

    implemented_properties = ["energy", "forces"]

    def __init__(self, strength=1.0):
        super().__init__()
        self.strength = strength

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms)
        x = atoms.positions
        self.results = {"energy": self.strength * np.sum(x**4), "forces": -4 * self.strength * x**3}


def frames(count):
    return [Atoms("H3", np.random.default_rng(seed).uniform(0, 2, (3, 3))) for seed in range(count)]


def routes(calculator, count, forces=lambda x: -4 * x**3):
    found = []
    for atoms in frames(count):
        assert calculator.get_forces(atoms) == pytest.approx(forces(atoms.positions), abs=1e-10)
        found.append(calculator.evaluator.routes()[0].backend)
    return found


def make_building_cheap(monkeypatch):
    monkeypatch.setattr(scalar_loop, "INTERPRETER_SECONDS", 1e-6)
    monkeypatch.setattr(scalar_loop, "PLAN_SECONDS", 1e-6)


def fix_timings(monkeypatch, traced_seconds):
    add = SpeedTrial.add
    monkeypatch.setattr(SpeedTrial, "add", lambda trial, *_: add(trial, traced_seconds, 0.01))


@pytest.mark.parametrize(
    ("rounds", "gain"), [([0.05, 0.01, 0.03, 0.04], 3), ([0.05, 0.05, 0.01, 0.015, 0.01], None), ([2.0], 200)]
)
def test_one_slow_round_decides_only_if_no_pause_could_explain_it(rounds, gain):
    trial = SpeedTrial()
    for seconds in rounds:
        assert trial.is_open
        trial.add(seconds, 0.01)
    assert not trial.is_open and trial.gain == (gain and pytest.approx(gain, rel=0.02))


@pytest.mark.parametrize(("seconds", "last"), [(0.001, "compiled"), (0.1, "own-forces")])
def test_a_calculator_is_traced_once_that_pays_and_keeps_the_faster_route(
    seconds, last, monkeypatch, without_inductor
):
    fix_timings(monkeypatch, seconds)
    make_building_cheap(monkeypatch)
    monkeypatch.setattr(runner, "_CALLS_TO_TRACE", 4.5)
    found = routes(mlpot.MLPotCalculator(mlpot.wrap(Quartic())), 12)
    # Five calls pay for it, and the sixth tries to lift it.
    assert found == ["own-forces"] * 6 + ["compiled"] * 4 + [last] * 2


@pytest.mark.parametrize(("factor", "last"), [(1, "own-forces"), (1.001, "eager")])
def test_a_function_s_own_forces_replace_a_slow_trace_only_if_they_are_exact(factor, last, monkeypatch):
    fix_timings(monkeypatch, 0.1)
    potential = mlpot.wrap(lambda x: (np.sum(x**4), -4 * factor * x**3), returns="energy,forces")
    assert routes(mlpot.MLPotCalculator(potential, compile=False), 5) == ["eager"] * 3 + [last] * 2


def test_the_trial_measures_both_routes():
    def energy(x):
        if type(x) is not np.ndarray:
            time.sleep(0.05)
        return np.sum(x**4), -4 * x**3

    calculator = mlpot.MLPotCalculator(mlpot.wrap(energy, returns="energy,forces"), compile=False)
    assert routes(calculator, 7)[-1] == "own-forces"


def test_an_external_calculator_runs_once_a_frame_also_when_tracing_is_tried(tmp_path, monkeypatch):
    log = tmp_path / "log"

    class External(Quartic):
        def calculate(self, *arguments):
            subprocess.run([sys.executable, "-S", "-c", f"open({str(log)!r}, 'a').write('.')"], check=True)
            super().calculate(*arguments)

    make_building_cheap(monkeypatch)
    monkeypatch.setattr(runner, "_CALLS_TO_TRACE", 2)
    calculator = mlpot.MLPotCalculator(mlpot.wrap(External()))
    calculator.get_forces(frames(9)[-1])
    log.write_text("")
    assert routes(calculator, 6) == ["own-forces"] * 6
    assert log.read_text() == "." * 6
    assert "runs code outside Python" in calculator.evaluator.routes()[0].reason


def test_a_calculator_s_hessian_is_exact():
    (atoms,) = frames(1)
    expected = np.diag(12 * atoms.positions.ravel() ** 2)
    assert mlpot.hessian(mlpot.wrap(Quartic()), atoms).reshape(9, 9) == pytest.approx(expected, abs=1e-11)


def test_a_calculator_whose_parameters_are_fitted_is_traced():
    potential = mlpot.wrap(Quartic, params={"strength": 2.0}, trainable=["strength"])
    (atoms,) = frames(1)
    potential(mlpot.Batch.from_atoms(atoms)).sum().backward()
    assert next(potential.parameters()).grad.item() == pytest.approx(np.sum(atoms.positions**4))
    assert potential.verifier.opaque_reason is None
