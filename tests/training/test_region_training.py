"""Training a network on a region, and torch models whose data have large zeros of energy."""

import re
import runpy
import shutil
import sys

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

import mlpot
from mlpot.cli import main
from mlpot.data.labelled import Frames
from mlpot.serving.samples import LazySamples, join_samples
from mlpot.terms.subset import Subset
from mlpot.training import PotentialModule, StructureDataModule
from mlpot.training.optimizer import Penalty, RotatedAdam
from mlpot.training.runner import LossRunner
from tests.helpers import ROOT, Gaussians, assert_same, evaluate, morse_pair, network, quiet_trainer
from tests.terms.helpers import REGION, embedded, solvated
from tests.training.helpers import gradients

pytestmark = pytest.mark.slow


def labelled(frames, potential, zeros=None):
    for atoms in frames:
        results = evaluate(potential, atoms)
        energy = results["energy"] + sum(zeros[number] for number in atoms.numbers if zeros)
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=results["forces"])
    return frames


def fit(module, frames, checkpoint=None, **options):
    data = StructureDataModule(frames, validation_fraction=0, batch_size=3)
    quiet_trainer(**({"max_steps": 1} | options)).fit(module, data, ckpt_path=checkpoint)
    return module.potential


def energy_errors(potential, frames):
    return np.array([(evaluate(potential, a)["energy"] - a.get_potential_energy()) / len(a) for a in frames])


def unequal_frames(count=6):
    """The same region, in more or less of the solvent."""
    return [solvated(seed)[REGION + [2, 5, 7][: seed % 4]] for seed in range(count)]


def test_the_example_trains_through_the_command(tmp_path, monkeypatch, capsys):
    for folder in ("data", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "examples/ml_mm")
    # Other tests have a module of this name. Set first, so that this one is taken away afterwards.
    monkeypatch.setitem(sys.modules, "force_field", None)
    del sys.modules["force_field"]
    runpy.run_path("examples/ml_mm/make_data.py")["main"](tmp_path / "output", {"train": 6, "test": 2})
    options = ["--trainer.max_steps", "5", "--model.compile", "false"]
    assert main(["fit", "--config", "examples/ml_mm/fit.yaml", *options]) == 0
    assert re.search(
        r"preset fast on atoms tagged 1.*^test +2( +[\d.]+){4}$", capsys.readouterr().out, re.S | re.M
    )
    with pytest.raises(mlpot.MLPotError, match="between_molecules.*within_waters.*trust_code"):
        mlpot.load("output/solvated.mlpot")
    region, frames = (
        mlpot.load("output/solvated.mlpot", trust_code=True).terms[-1],
        mlpot.read("output/*.xyz"),
    )
    assert region.potential.elements == (1, 6, 8) and any(17 in atoms.numbers for atoms in frames)
    assert evaluate(region, frames[0])["forces"][9:].all()


def test_the_network_is_built_and_calibrated_as_on_the_region_alone():
    region = Subset(morse_pair(), tags=1)
    rest, zeros = Subset(morse_pair(), tags=1, invert=True), {6: -1000.0, 14: -7000.0, 8: 0.0}
    whole = labelled(unequal_frames(), region + rest, zeros)
    alone = labelled([atoms[:5] for atoms in whole], morse_pair(), zeros)
    found = fit(PotentialModule(rest, "fast", region="0-4", learning_rate=1e-12), whole)
    expected = fit(PotentialModule(learning_rate=1e-12), alone)
    assert len(found.terms) == 2 and found.terms[1].potential.cutoff == expected.cutoff
    # The offsets are fitted to energies per atom, so that the frames' sizes weight them.
    states = [model.state_dict() for model in (found.terms[1].potential, expected)]
    torch.testing.assert_close(*(state.pop("offsets") for state in states), rtol=0, atol=0.1)
    torch.testing.assert_close(*states)


def test_the_electrostatic_input_learns_what_the_plain_network_cannot():
    def induction(positions, charges):
        away = positions[0] - positions[2:]
        return -20 * np.sum((charges[2:] @ (away / np.linalg.norm(away, axis=1)[:, None] ** 3)) ** 2)

    random, frames = np.random.default_rng(0), []
    for direction in random.normal(size=(40, 3)):
        place = random.uniform(2.5, 3.5) * direction / np.linalg.norm(direction)
        frames.append(Atoms("COCl", [[0, 0, 0], [1.2, 0, 0], place], charges=[0, 0, random.choice([-1, 1])]))
    labelled(frames, mlpot.wrap(induction))
    errors = [
        energy_errors(
            fit(PotentialModule(**options, compile=False), frames[:30], max_steps=steps), frames[30:]
        )
        for options, steps in (({"region": [0, 1]}, 20), ({"region": [0, 1], "electrostatic_cutoff": 9}, 100))
    ]
    assert np.abs(errors[1]).mean() < 0.3 * np.abs(errors[0]).mean()


def test_a_solvent_of_varying_size_gets_its_zero_of_energy():
    frames = labelled(unequal_frames(), Subset(morse_pair(), tags=1), {6: -1000.0, 14: -7000.0, 8: -2000.0})
    model = fit(PotentialModule(region_tags=1), frames)
    assert np.abs(energy_errors(model, frames)).max() < 0.3


def test_a_network_from_vacuum_is_fine_tuned_on_a_region_and_resumes(tmp_path):
    start = network([14])
    frames = labelled(unequal_frames(), Subset(network(), tags=1))
    options = {"region_tags": 1, "electrostatic_cutoff": 6.0, "freeze": "correlation.hidden_weights"}
    silicon = solvated()
    silicon.numbers[REGION] = 14
    expected = evaluate(Subset(start, tags=1), silicon)
    assert_same(evaluate(PotentialModule(start, **options).potential, silicon), expected, 0)

    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    run = {"max_steps": 4, "enable_checkpointing": True}
    tuned = fit(PotentialModule(start, **options), frames, callbacks=[saver], **run)
    assert tuned.potential.elements == (6, 14) and tuned.potential.field_weights.any()
    assert torch.equal(tuned.potential.correlation.hidden_weights, start.correlation.hidden_weights)
    path = tmp_path / "epoch=0.ckpt"
    resumed = fit(PotentialModule(start, **options), frames, path, callbacks=[saver], **run)
    torch.testing.assert_close(resumed.state_dict(), tuned.state_dict())
    assert PotentialModule.load_from_checkpoint(
        path, potential=start, **options
    ).potential.potential.elements == (6, 14)


def test_the_traced_loss_of_a_region_equals_eager(without_inductor):
    model = Subset(morse_pair(trainable=["depth"]), tags=1, invert=True) + Subset(embedded().double(), tags=1)
    frames = labelled([*unequal_frames(4), solvated(4, (2, 1, 1))[1:], solvated()[1:3]], morse_pair())
    samples = LazySamples(Frames.numbered(frames, "frames"), model)
    eager, compiled = (LossRunner(model, mode, 0, None) for mode in (False, True))
    for choice in [1, 2], [4], [0, 3, 4, 5], [5], [0]:
        sample = join_samples([samples[index] for index in choice])
        torch.testing.assert_close(*(gradients(runner, model, sample) for runner in (compiled, eager)))
    assert len(compiled.compiled.kernels) == 1 and len(compiled._times) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"electrostatic_cutoff": 8}, "needs a region"),
        ({"potential": network(), "electrostatic_cutoff": 8}, "needs a region"),
        ({"potential": morse_pair(), "region": [0]}, "there is none"),
        ({"region": [0], "electrostatic_cutoff": 0.8}, "number of Å"),
        ({"region": [0, 6]}, "frame 0: atom 6 is selected"),
        ({"region_tags": 3}, "frame 0: no atom has the tag 3"),
        ({"potential": Subset(embedded(), [0]), "electrostatic_cutoff": 8}, "keep its electrostatic cutoff"),
    ],
)
def test_bad_regions_are_named(options, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        fit(PotentialModule(**options), labelled(unequal_frames(2), morse_pair()))


def test_large_zeros_of_energy_change_nothing_that_a_torch_model_learns(tmp_path):
    found = []
    for zeros in ({6: -20.0, 14: -30.0, 8: -25.0}, {6: -1030.123, 14: -7870.987, 8: -2040.456}):
        torch.manual_seed(0)
        frames, model = labelled(unequal_frames(), morse_pair(), zeros), Gaussians(4.0)
        saver = pl.callbacks.ModelCheckpoint(tmp_path / str(zeros[6]), "last")
        trained = fit(
            PotentialModule(model), frames, max_steps=20, callbacks=[saver], enable_checkpointing=True
        )
        assert trained.terms[0] is model
        mlpot.save(trained.float(), tmp_path / "model")
        found.append(energy_errors(mlpot.load(tmp_path / "model", trust_code=True), frames))
    np.testing.assert_allclose(*found, atol=1e-5)
    assert np.abs(found).max() < 1
    opened = PotentialModule.load_from_checkpoint(saver.best_model_path, potential=Gaussians(4.0))
    assert np.abs(energy_errors(opened.potential, frames)).max() < 1


def test_a_torch_model_stays_one_term_where_it_can_learn_the_zeros():
    model = Gaussians(4.0)
    assert fit(PotentialModule(model), labelled(unequal_frames(), morse_pair())) is model


def test_only_wrapped_constants_share_a_covariance_and_only_a_network_is_penalized():
    wrapped, torch_model = morse_pair(trainable=["depth", "distance"]), Gaussians(4.0, width=3000)
    before = [parameter.clone() for parameter in torch_model.parameters()]
    model = Subset(wrapped, [0, 1]) + torch_model + Subset(network(), [0, 1])
    optimizer, readout = RotatedAdam(model, 0.01, Penalty(1.0)), model.terms[2].potential.readout.clone()
    optimizer.step(lambda: torch.tensor(1.0))
    (together,) = (group for group in optimizer.param_groups if group["rule"] == "together")
    assert set(together["params"]) == set(wrapped.parameters())
    assert all(map(torch.equal, torch_model.parameters(), before))
    assert model.terms[2].potential.readout.norm() < readout.norm()
    assert (
        max(x.numel() for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x))
        < 1e5
    )
