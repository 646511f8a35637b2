"""`mlpot.calculators` counts as a user's code though it is installed, and `calculators/` still names it."""

import importlib
import subprocess
import sys
import warnings

import pytest
import torch
from ase.build import bulk

import mlpot
from mlpot.calculators import spce, tersoff
from mlpot.core.references.scripts import Script
from mlpot.func.module_watch import ModuleWatch
from mlpot.training.checkpoints import read_checkpoint
from tests.calculators.shelf_cases import REFERENCES
from tests.helpers import ROOT

NAMES = [path.stem for path in (ROOT / "mlpot/calculators").glob("[a-z]*.py")]


def energy(potential):
    return mlpot.MLPotCalculator(potential, compile=False).get_potential_energy(bulk("Si", cubic=True))


@pytest.fixture
def installed(monkeypatch):
    for name in NAMES:
        module = importlib.import_module(f"mlpot.calculators.{name}")
        monkeypatch.setattr(module, "__file__", f"/env/site-packages/mlpot/calculators/{name}.py")


def test_both_names_are_one_module_which_imports_neither_torch_nor_ase():
    script = "import sys\n" + "".join(
        f"import calculators.{name}, mlpot.calculators.{name}\n"
        f"assert calculators.{name} is mlpot.calculators.{name}\n"
        for name in NAMES
    )
    script += "assert not {'torch', 'ase'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_a_model_of_the_release_loads_without_a_warning(tmp_path, monkeypatch):
    """It names Morse and Buckingham by module, and Buckingham and Lennard-Jones by file."""
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="error"):
        potential = mlpot.load(REFERENCES / "pairs_v0.1.0.mlpot", trust_code=True)
    assert energy(potential) == pytest.approx(40.099451887006296, rel=1e-12)  # by the release


@pytest.mark.parametrize(
    "place", ["mlpot.calculators.morse", "calculators.morse", ROOT / "calculators/morse.py"]
)
def test_each_path_is_saved_as_the_installed_module_and_needs_trust(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    potential = mlpot.wrap_pair(f"{place}:pair_energy", 4.0)
    mlpot.save(potential, "model.mlpot")
    with pytest.raises(mlpot.MLPotError, match=r"run mlpot\.calculators\.morse:pair_energy.*trust_code"):
        mlpot.load("model.mlpot")
    assert energy(mlpot.load("model.mlpot", trust_code=True)) == energy(potential)


def test_an_installed_class_is_traced_and_watched_from_a_users_function(installed):
    model, atoms = tersoff.Tersoff(), bulk("Si", cubic=True)

    def doubled(positions, cell, pbc, numbers):
        return 2 * model.energy(positions, cell, pbc, numbers)

    potential = mlpot.wrap(doubled)
    assert mlpot.check(potential, atoms, compile=False).route == "eager"
    calculator = mlpot.MLPotCalculator(potential, compile=False)
    before = calculator.get_potential_energy(atoms)
    model.pairs["A"] = 1.1 * model.pairs["A"]
    now = doubled(atoms.positions, atoms.cell.array, atoms.pbc, atoms.numbers)
    assert before != pytest.approx(now) == calculator.get_potential_energy(atoms)


def test_an_installed_constant_is_watched_from_a_torch_module(installed, monkeypatch):
    class Tail(torch.nn.Module):
        def forward(self, *arguments):
            return water._short_range(*arguments)

    water, module, watch = spce.SPCE(), Tail(), ModuleWatch()
    assert [watch.changed(module), watch.changed(module)] == [False, False]
    monkeypatch.setattr(spce, "COULOMB", 3.0)
    assert watch.changed(module)
    water.cutoff = 9.0
    assert watch.changed(module)


def test_a_notebooks_source_can_hold_an_object_of_an_installed_class(installed):
    script, variables = Script(spce.SPCE(cutoff=7.0)), {}
    exec(script.text, variables)
    assert (type(variables[script.name]), variables[script.name].cutoff) == (spce.SPCE, 7.0)


def test_a_checkpoint_that_names_a_calculator_needs_trust(tmp_path):
    terms = [{"function": "mlpot.calculators.morse:pair_energy"}]
    torch.save({"state_dict": {}, "mlpot": "{}", "hyper_parameters": {"terms": terms}}, tmp_path / "a.ckpt")
    with pytest.raises(mlpot.MLPotError, match="morse:pair_energy.*trust_code"):
        read_checkpoint(tmp_path / "a.ckpt")
