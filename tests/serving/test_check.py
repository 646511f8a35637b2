"""`mlpot.check` and `mlpot check`."""

import argparse
import time

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from scipy.spatial.distance import pdist

import mlpot
from mlpot.calculators import morse
from mlpot.cli import main
from mlpot.cli.options import add_source_arguments, inputs_of
from mlpot.compiler import inductor
from mlpot.serving import checking
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.options import checked
from tests.helpers import Gaussians, morse_pair, network, silicon_carbide

pytestmark = pytest.mark.slow


def test_a_sum_reports_each_term_and_the_lowest_route(without_inductor):
    def tether(x):
        return np.sum(x[0] ** 2) / len(np.unique(x[0]))

    class Walled(EMT):
        def calculate(self, atoms, *arguments):
            atoms = atoms.copy()
            atoms.positions = np.frombuffer(atoms.positions.tobytes()).reshape(-1, 3)
            super().calculate(atoms, *arguments)

    atoms = silicon_carbide()
    atoms.numbers[atoms.numbers == 14] = 13
    report = mlpot.check(morse_pair() + mlpot.wrap(tether) + mlpot.wrap(Walled()), atoms)
    assert [term.route for term in report.terms] == ["compiled", "eager", "own-forces"]
    assert report.ok and report.route == "own-forces" and report.force_error < 1e-6
    assert "np.unique(x[0])" in report.terms[1].reason
    assert [len(term.notes) for term in report.terms] == [0, 2, 0]
    assert "breaks translation symmetry" in str(report) and "time per call" in str(report)


def test_a_jump_at_the_cutoff_is_measured_and_noted():
    hard, shifted = (
        mlpot.check(mlpot.wrap_pair(morse.pair_energy, 3.0, shift=shift), silicon_carbide(), compile=False)
        for shift in (False, True)
    )
    assert (
        hard.ok
        and hard.cutoff_jump == pytest.approx(abs(morse.pair_energy(3.0)))
        and "jumps" in hard.notes[0]
    )
    assert shifted.cutoff_jump < 1e-8 and not shifted.notes


def test_torch_models_are_checked_too():
    class Detached(Gaussians):
        def forward(self, batch):
            energies = super().forward(batch)
            return torch.lerp(energies, energies.detach(), 0.01)

    assert mlpot.check(network(), silicon_carbide(), compile=False).ok
    report = mlpot.check(Detached(4.0), silicon_carbide(), compile=False)
    assert not report.ok and "forces and finite differences" in report.reason and "NOT OK" in str(report)


def test_own_forces_that_are_slightly_wrong_or_refused_are_not_ok():
    def function(x, factor):
        return np.sum(np.frombuffer(x.tobytes()) ** 2), factor * x

    slightly, wholly = (
        mlpot.check(
            mlpot.wrap(function, params={"factor": factor}, returns="energy,gradient"), silicon_carbide()
        )
        for factor in (2.006, -2)
    )
    assert (slightly.ok, slightly.route, wholly.ok, wholly.route) == (False, "own-forces", False, "refused")
    assert "wrong sign" in wholly.reason


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = (
        "import numpy as np\ndef energy(v, k):\n    return k * np.sum(np.exp(-v**2)), 2 * v * np.exp(-v**2)\n"
    )
    (tmp_path / "code.py").write_text(code)
    for name in ("structure.xyz", "POSCAR"):
        ase.io.write(name, silicon_carbide())
    mlpot.save(network(), "model.mlpot")


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("code.py:energy structure.xyz --param k=1 --returns energy,forces", 0, "route           compiled"),
        ("code.py:energy POSCAR --param k=-1e0 --returns energy,forces --units kJ/mol nm", 1, "wrong sign"),
        ("code.py:energy POSCAR --param k=1 --returns energy --kind pair --cutoff 2.5", 0, "jump at cutoff"),
        ("model.mlpot structure.xyz --no-compile", 0, "LocalNetwork: ok"),
        ("code.py:energy structure.xyz", 1, "argument 'k' of energy has no value"),
        ("code.py structure.xyz", 1, "code.py:energy"),
        ("code.py:energy missing.cif", 1, "cannot find the structure"),
        ("code.py:energy model.mlpot", 1, "cannot read a structure"),
    ],
)
def test_command(arguments, status, text, folder, without_inductor, capsys):
    assert main(["check", *arguments.split()]) == status
    assert text in "".join(capsys.readouterr())


def test_it_says_whether_a_term_is_linear_and_what_would_make_it_faster():
    def opaque(x):
        return np.sum(np.frombuffer(x.tobytes()) ** 2)

    report = mlpot.check(morse_pair() + mlpot.wrap(opaque), silicon_carbide())
    pairs, whole = report.terms
    assert (pairs.linear, whole.linear, report.linear, pairs.advice) == (True, False, False, ())
    assert "compiled, O(N)" in str(pairs) and 'cutoff="auto"' in str(whole) and "energy,forces" in str(whole)
    assert "compiled" in mlpot.check(morse_pair(), silicon_carbide(), compile=False).advice[0]


def test_a_lifted_loop_is_not_called_for_each_pair_of_a_large_structure():
    calls = []

    def energy(x):
        calls.append(len(x))
        return np.sum(morse.pair_energy(pdist(x)))

    report = mlpot.check(mlpot.wrap(energy, cutoff=5.0), bulk("Cu", cubic=True).repeat(8))
    assert report.ok and report.linear and report.stress_error < 1e-8
    # One energy of the whole would take 86,000.
    assert len(calls) < 80_000 and "of the 2,048 atoms" in str(report)


class SlowField(Calculator):
    """Opaque, and only for whole molecules of water."""

    implemented_properties = ["energy", "forces"]

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms)
        assert list(atoms.numbers) == [8, 1, 1] * (len(atoms) // 3)
        self.parameters["count"](len(atoms))
        time.sleep(0.03)
        x = np.frombuffer(atoms.positions.tobytes()).reshape(-1, 3)
        self.results = {"energy": np.sum(np.sin(x)), "forces": -self.parameters["factor"] * np.cos(x)}


@pytest.mark.parametrize("factor", [1, 1.005])
def test_a_slow_calculator_is_checked_on_a_part(factor, monkeypatch):
    monkeypatch.setattr(checking, "_SECONDS", 0.01)
    atoms, sizes = Atoms("OH2" * 100, np.random.default_rng(0).uniform(0, 15, (300, 3))), set()
    report = mlpot.check(SlowField(factor=factor, count=sizes.add), atoms, compile=False)
    assert report.ok == (factor == 1) and sizes == {12} and "12 of the 300 atoms" in str(report)


def test_it_does_not_wait_for_all_finite_differences():
    calls = []

    def energy(x):
        calls.append(time.sleep(0.002))
        return np.sum(np.frombuffer(x.tobytes()) ** 2)

    report = mlpot.check(energy, bulk("Cu", cubic=True).repeat(4))
    assert report.route == "finite-difference" and report.force_error is None and len(calls) < 100
    assert report.seconds_per_call > 6 * 256 * 0.002 and "translation symmetry" in str(report)


def test_it_does_not_wait_for_inductor(monkeypatch):
    monkeypatch.setattr(inductor, "_build", None)
    report = mlpot.check(Gaussians(4.0), silicon_carbide())
    assert report.ok and report.route == "compiled" and "skipped" in report.reason


def test_the_cutoff_of_a_command_is_a_number_or_auto(capsys):
    parser = argparse.ArgumentParser()
    add_source_arguments(parser)
    for text, cutoff in (("auto", "auto"), ("5", 5.0)):
        assert inputs_of(parser.parse_args(["code.py:energy", "--cutoff", text])).cutoff == cutoff
    assert checked({"cutoff": "auto"}, Inputs) == {"cutoff": "auto"}
    with pytest.raises(SystemExit):
        parser.parse_args(["code.py:energy", "--cutoff", "far"])
    assert "a number of Å or auto" in capsys.readouterr().err
