"""What every command owes a user whose input is wrong: one clear line, and an exit code that is not zero."""

import json
import os
import subprocess
import sys

import ase.io
import numpy as np
import pytest
import safetensors
import safetensors.torch
from ase.calculators.singlepoint import SinglePointCalculator

import mlpot
from mlpot import cli
from mlpot.core import store
from tests.helpers import network, silicon_carbide

# Outside pytest, Python hides these.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

ARGUMENTS = {
    "check": "{model} {structures} --no-compile",
    "fit": "--model.start_from {model} --data.train {structures} --data.test {test} --trainer.max_steps 1"
    " --trainer.enable_progress_bar false",
    "learn": "{structures} --teacher {model} --max-labels 10",
    "validate": "{model} {structures}",
    "evaluate": "{model} {structures}",
    "predict": "{model} {structures}",
    "select": "{model} {model} {structures}",
    "md": "{model} {structures} --steps 1",
    "relax": "{model} {structures}",
    "lammps": "{model} --elements Si {element}",
    "export": "{model} --elements Si {element} --output Model",
}
GOOD = {"model": "good.mlpot", "structures": "SiC.xyz", "test": "SiC.xyz", "element": "C"}


def write_labelled(name, symbol):
    frames = [silicon_carbide(seed=seed) for seed in range(4)]
    for seed, atoms in enumerate(frames):
        atoms.symbols[1] = symbol
        forces = np.random.default_rng(seed).normal(size=(8, 3))
        labels = {"energy": -40.0 + seed, "forces": forces - forces.mean(axis=0), "stress": np.full(6, 0.01)}
        atoms.calc = SinglePointCalculator(atoms, **labels)
    ase.io.write(name, frames)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mlpot.save(network(), "good.mlpot")
    write_labelled("SiC.xyz", "C")
    write_labelled("SiGe.xyz", "Ge")


def refusal(command, capsys, **changes):
    before = set(os.listdir())
    status = cli.main([command, *ARGUMENTS[command].format(**GOOD | changes).split()])
    lines = capsys.readouterr().err.splitlines()
    assert status != 0
    assert len(lines) == 1 and lines[0].startswith(f"mlpot {command}: error: "), lines
    # What `fit` has trained is kept, even if its test data then prove unusable.
    assert command == "fit" or not [name for name in set(os.listdir()) - before if os.path.isfile(name)]
    return lines[0]


def test_every_command_is_covered():
    assert set(ARGUMENTS) == set(cli._COMMANDS)


@pytest.mark.parametrize("command", ARGUMENTS)
def test_a_missing_model(command, capsys):
    line = refusal(command, capsys, model="absent.mlpot")
    assert "absent.mlpot" in line and ("cannot find" in line or "No such file" in line)


@pytest.mark.parametrize("command", [name for name, text in ARGUMENTS.items() if "{structures}" in text])
def test_a_missing_structure_file(command, capsys):
    line = refusal(command, capsys, structures="absent.xyz")
    assert "absent.xyz" in line and ("cannot find" in line or "No such file" in line)


@pytest.mark.parametrize("damage", ["cut off", "one bit", "empty"])
@pytest.mark.parametrize("command", ARGUMENTS)
def test_a_damaged_model(command, damage, tmp_path, capsys):
    whole = (tmp_path / "good.mlpot").read_bytes()
    contents = {"cut off": whole[:-100], "one bit": whole[:-1] + bytes([whole[-1] ^ 1]), "empty": b""}
    (tmp_path / "broken.mlpot").write_bytes(contents[damage])
    line = refusal(command, capsys, model="broken.mlpot")
    assert "broken.mlpot" in line and "damaged" in line


@pytest.mark.parametrize("command", ARGUMENTS)
def test_a_model_from_a_newer_version(command, capsys):
    with safetensors.safe_open("good.mlpot", framework="pt") as stored:
        description = json.loads(stored.metadata()["mlpot"]) | {"format_version": store.FORMAT_VERSION + 1}
    tensors = safetensors.torch.load_file("good.mlpot")
    safetensors.torch.save_file(tensors, "newer.mlpot", metadata={"mlpot": json.dumps(description)})
    line = refusal(command, capsys, model="newer.mlpot")
    assert "newer.mlpot" in line and "upgrade mlpot" in line


@pytest.mark.parametrize("command", ARGUMENTS)
def test_an_unknown_element(command, capsys):
    # Training adds the elements of its own data to a model, so only those of the test data can be unknown.
    changes = {"test": "SiGe.xyz"} if command == "fit" else {"structures": "SiGe.xyz", "element": "Ge"}
    line = refusal(command, capsys, **changes)
    assert "Ge" in line.replace("SiGe.xyz", "") and "element" in line


def test_help_does_not_import_torch():
    # The options of `fit` are read from Lightning's signatures.
    commands = [[], *([name] for name in ARGUMENTS if name != "fit")]
    script = (
        "import contextlib, sys\n"
        "from mlpot.cli import main\n"
        f"for command in {commands}:\n"
        "    with contextlib.suppress(SystemExit):\n"
        "        main([*command, '--help'])\n"
        "    assert 'torch' not in sys.modules, command\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--timestep fs" in done.stdout and "Stop below this force" in done.stdout
    assert all(f"usage: {' '.join(['mlpot', *command])} " in done.stdout for command in commands)


@pytest.mark.parametrize("role", ["structures", "test"])
def test_only_training_data_need_to_fix_the_pressure(role, capsys):
    frames = mlpot.read("SiC.xyz")
    for atoms in frames:
        del atoms.calc.results["stress"]
    ase.io.write("one_volume.xyz", frames)
    assert cli.main(["fit", *ARGUMENTS["fit"].format(**GOOD | {role: "one_volume.xyz"}).split()]) == 0
    assert ("do not fix the pressure" in capsys.readouterr().err) == (role == "structures")
