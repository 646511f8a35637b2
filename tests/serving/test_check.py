"""`mlpot.check` and `mlpot check`."""

import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.emt import EMT

import mlpot
from mlpot.calculators import morse
from mlpot.cli import main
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
