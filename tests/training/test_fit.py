"""`mlpot.fit` and `mlpot.evaluate`, as a script or a notebook calls them."""

import copy
import json
import logging
import os
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.neighborlist import neighbor_list

import mlpot
from mlpot.cli import main
from mlpot.compiler.modes import RandomState
from mlpot.training import TrainingStopped, least_squares
from tests.helpers import ETHANOL_TEST, Gaussians, evaluate, morse_pair
from tests.training.helpers import Mishap

pytestmark = pytest.mark.slow

TRUE = {"strength": 40.0, "screening": 1.3}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def frames():
    return mlpot.read(ETHANOL_TEST)[::8]


class Yukawa(mlpot.PairPotential):
    def __init__(self, strength, screening):
        super().__init__(cutoff=5.0)
        self.strength = torch.nn.Parameter(torch.tensor(strength))
        self.screening = torch.nn.Parameter(torch.tensor(screening))

    def pair_energy(self, r, numbers_i, numbers_j):
        return self.strength * torch.exp(-self.screening * r) / r


class YukawaSites(mlpot.SitePotential):
    def __init__(self, strength, screening):
        super().__init__(cutoff=5.0)
        self.strength = torch.nn.Parameter(torch.tensor(strength))
        self.screening = torch.nn.Parameter(torch.tensor(screening))

    def site_energy(self, vectors, number, neighbor_numbers):
        r = vectors.norm(dim=1)
        return (self.strength * torch.exp(-self.screening * r) / r).sum() / 2


def yukawa_frames():
    """Labelled from the formula and its derivative."""
    frames = []
    for seed, edge in enumerate(np.linspace(3.4, 4.2, 6)):
        atoms = bulk("Cu", cubic=True, a=edge)
        atoms.rattle(0.15, seed=seed)
        i, r, vectors = neighbor_list("idD", atoms, 5.0)
        energies = TRUE["strength"] * np.exp(-TRUE["screening"] * r) / r
        forces = np.zeros((4, 3))
        np.add.at(forces, i, (-energies * (TRUE["screening"] + 1 / r) / r)[:, None] * vectors)
        atoms.calc = SinglePointCalculator(atoms, energy=energies.sum() / 2, forces=forces)
        frames.append(atoms)
    return frames


def values(potential):
    return {name: parameter.item() for name, parameter in potential.named_parameters()}


def test_the_function_and_the_command_write_the_same_model(frames):
    ase.io.write("train.xyz", frames)
    term = {"function": "tests.helpers:Gaussians", "kind": "potential", "params": {"cutoff": 3.0}}
    words = "--data.train train.xyz --trainer.max_steps 12 --seed_everything 7 --data.batch_size 4"
    assert main(["fit", *words.split(), "--model.cutoff", "4", "--model.terms", json.dumps([term])]) == 0
    options = {"terms": term, "max_steps": 12, "batch_size": 4, "cutoff": 4.0}
    potential = mlpot.fit(Path("train.xyz"), seed=7, output="same.mlpot", **options)
    mlpot.save(potential, "returned.mlpot")
    mlpot.fit("train.xyz", seed=8, output="other.mlpot", **options)
    files = {path.stem: path.read_bytes() for path in Path().glob("*.mlpot")}
    assert files["model"] == files["same"] == files["returned"] != files["other"]
    assert potential.terms[1].calibration() is not None


def test_nothing_is_changed_printed_or_written_in_any_thread(ethanol_model, frames, capfd, caplog):
    def state():
        levels = [logging.getLogger(name).level for name in ("pytorch_lightning", "lightning_fabric")]
        return RandomState.now(), torch.initial_seed(), list(warnings.filters), dict(os.environ), levels

    def tuned(_=None):
        options = {"max_steps": 3, "freeze": "*_weights", "enable_progress_bar": False}
        return mlpot.fit(iter(frames), terms=[term], start_from=ethanol_model, **options).state_dict()

    term = morse_pair(params={"depth": 0.1}, trainable=["depth"])
    given = term + ethanol_model
    weights, trained = copy.deepcopy(given.state_dict()), [x.requires_grad for x in given.parameters()]
    random.seed(5)
    capfd.readouterr()
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        before = state()
        with torch.inference_mode():
            first = tuned()
        with ThreadPoolExecutor(2) as pool:
            others = list(pool.map(tuned, range(2)))
        assert state() == before
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)
    torch.testing.assert_close(given.state_dict(), weights, rtol=0, atol=0)
    assert not torch.equal(first["parts.1.readout"], weights["parts.1.readout"])
    assert [x.requires_grad for x in given.parameters()] == trained
    assert (capfd.readouterr(), caplog.text, caught, os.listdir()) == (("", ""), "", [], [])


def test_seconds_limit_the_run_and_a_folder_gets_the_logs(frames, capsys):
    mlpot.fit(frames, max_time=1e-3, validation=frames[0], default_root_dir="runs")
    assert "100%  epoch 0" in capsys.readouterr().err and os.listdir() == ["runs"]
    assert Path("runs/lightning_logs/version_0/checkpoints/latest.ckpt").is_file()


def test_a_stopped_run_still_gives_its_model(frames):
    with pytest.raises(TrainingStopped, match="Ctrl-C at step 2") as caught:
        mlpot.fit(frames, max_steps=5, callbacks=Mishap(2, "SIGINT"))
    assert caught.value.model_step == 2 and caught.value.potential.calibration() is not None
    assert not os.listdir()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("kind", "factors"), [(Yukawa, (1.3, 0.7)), (YukawaSites, (0.7, 1.3))])
def test_a_users_formula_is_recovered_and_not_compiled(kind, factors, monkeypatch):
    monkeypatch.setattr("mlpot.training.runner.CompiledLoss", lambda term: pytest.fail("it was compiled"))
    monkeypatch.setattr("mlpot.training.module.seconds_left", lambda *_: np.inf)
    start = kind(*(factor * value for factor, value in zip(factors, TRUE.values(), strict=True)))
    fitted = mlpot.fit(yukawa_frames(), terms=start, preset="none", max_steps=300, validation_fraction=0)
    assert type(fitted) is kind and values(fitted) == pytest.approx(TRUE, rel=1e-3)
    assert least_squares(start, yukawa_frames()).params == pytest.approx(TRUE, rel=1e-6)


@pytest.mark.parametrize("freeze", [(), "layer.*"])
def test_a_frozen_term_is_evaluated_no_more_often_in_a_longer_run(frames, freeze):
    calls = []

    class Counted(Gaussians):
        def forward(self, batch):
            calls[-1] += 1
            return super().forward(batch)

    for epochs in (1, 3):
        calls.append(0)
        mlpot.fit(frames, terms=Counted(3.0).requires_grad_(bool(freeze)), freeze=freeze, max_epochs=epochs)
    assert calls[0] == calls[1] > 0


def test_a_frozen_network_is_trained_beside_with_its_refitted_offsets(ethanol_model, frames):
    shifted = copy.deepcopy(frames)
    for atoms in shifted:
        atoms.calc.results = {"energy": atoms.get_potential_energy() + 900, "forces": atoms.get_forces()}
    frozen = copy.deepcopy(ethanol_model).requires_grad_(False)
    options = {"terms": Yukawa(0.01, 2.0), "max_steps": 1, "default_root_dir": "."}
    potential = mlpot.fit(shifted, start_from=frozen, **options)
    logged = np.genfromtxt("lightning_logs/version_0/metrics.csv", delimiter=",", names=True)
    assert np.nanmax(logged["validation_energy_rmse"]) < 0.05
    assert mlpot.evaluate(potential, shifted).energy_rmse < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_step": 3}, "no option max_step: did you mean max_steps?"),
        ({"max_time": -1}, "positive number of seconds"),
        ({"max_time": "5 min"}, "DD:HH:MM:SS"),
        ({"seed": -1}, "seed must be"),
        ({"preset": "quick"}, "no preset 'quick'"),
        ({"terms": np.sin}, "mlpot.wrap"),
        ({"terms": {"function": "a.py:f", "kind": "pair", "radius": 3}}, "'radius'"),
        ({"terms": {"function": "a.py:f", "kind": "bond"}}, "not 'bond'"),
        ({"start_from": "missing.mlpot"}, "cannot find the model file"),
        ({"output": ETHANOL_TEST}, "also an input"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        mlpot.fit(ETHANOL_TEST, **options)


def test_errors_print_as_the_commands_table_and_have_names(ethanol_model, frames, capsys):
    mlpot.save(ethanol_model, "model.mlpot")
    ase.io.write("test.xyz", frames)
    assert main(["evaluate", "model.mlpot", "test.xyz"]) == 0
    printed = capsys.readouterr().out
    errors = mlpot.evaluate(ethanol_model, frames)
    assert capsys.readouterr() == ("", "") and sorted(os.listdir()) == ["model.mlpot", "test.xyz"]
    print(errors)
    assert capsys.readouterr().out == printed
    differences = [evaluate(ethanol_model, atoms)["forces"] - atoms.get_forces() for atoms in frames]
    assert errors.forces_mae == errors["forces_mae"] == pytest.approx(np.abs(differences).mean(), rel=1e-3)
    assert sum(group["frames"] for group in errors.config_types.values()) == errors.frames == len(frames)
    assert mlpot.evaluate(Path("model.mlpot"), Path("test.xyz"), plot="parity.svg") == pytest.approx(errors)
    assert "<svg" in Path("parity.svg").read_text()
    with pytest.warns(UserWarning, match="units can have no effect"):
        assert mlpot.evaluate(ethanol_model, frames[0], units="kcal/mol").frames == 1
    with pytest.raises(mlpot.MLPotError, match="also an input"):
        mlpot.evaluate("model.mlpot", frames, plot="model.mlpot")
