import copy

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

import mlpot
from mlpot.core.results import Results
from mlpot.serving.samples import Sample, Values
from mlpot.training import PotentialModule, StructureDataModule
from mlpot.training.loss import Objective, loss_of, targets_of
from tests.helpers import (
    ETHANOL_TEST,
    Gaussians,
    evaluate,
    morse_pair,
    network,
    quiet_trainer,
    silicon_carbide,
)
from tests.training.helpers import Rates, labelled

pytestmark = pytest.mark.slow


def fit(module, frames, **options):
    trainer = quiet_trainer(**options)
    trainer.fit(module, datamodule=StructureDataModule(frames, batch_size=3))
    return trainer


def test_network_learns_unseen_frames(ethanol_model):
    frames = mlpot.read(ETHANOL_TEST)
    results = [evaluate(ethanol_model, atoms) for atoms in frames]
    for name, share in (("forces", 0.15), ("energy", 0.3)):
        labels = np.array([atoms.calc.results[name] for atoms in frames])
        error = np.array([each[name] for each in results]) - labels
        assert np.sqrt(np.mean(error**2)) < share * labels.std()


def test_trainable_params_are_recovered_and_frozen_ones_kept():
    term = morse_pair(
        params={"depth": 1.2, "stiffness": 1.5, "distance": 2.1}, trainable=["depth", "distance"]
    )
    fit(PotentialModule(term), labelled(morse_pair()), max_steps=300)
    assert term.params == pytest.approx({"depth": 1.0, "stiffness": 1.5, "distance": 2.35}, rel=2e-3)
    assert term.params["stiffness"] == 1.5


def test_network_learns_only_what_the_term_misses():
    frames = labelled(morse_pair())
    module = PotentialModule(morse_pair(), preset="fast")
    fit(module, frames, max_steps=10)
    term, network = module.potential.terms
    assert (
        abs(evaluate(network, frames[0])["forces"]).max()
        < 0.2 * abs(evaluate(term, frames[0])["forces"]).max()
    )


def test_offsets_are_fitted_per_element_and_isolated_atoms_matched():
    frames, per_atom, alone = [], {6: -1000.0, 14: -7000.0}, {6: -993.0, 14: -6996.0}
    for carbons in range(1, 8):
        atoms = Atoms([6] * carbons + [14] * (8 - carbons), 2.4 * np.indices((2, 2, 2)).reshape(3, -1).T)
        atoms.calc = SinglePointCalculator(atoms, energy=sum(per_atom[number] for number in atoms.numbers))
        frames.append(atoms)
    for number, energy in alone.items():
        frames.append(Atoms([number]))
        frames[-1].calc = SinglePointCalculator(frames[-1], energy=energy)
    module = PotentialModule(learning_rate=1e-9)
    fit(module, frames, max_steps=1)
    assert module.potential.offsets.tolist() == pytest.approx(list(per_atom.values()), abs=0.3)
    assert [evaluate(module.potential, Atoms([n]))["energy"] for n in alone] == pytest.approx(
        list(alone.values()), abs=1e-6
    )


def test_one_composition_with_isolated_atoms_leaves_no_pit_as_an_atom_departs():
    alone, frames = {6: -1030.0, 14: -7870.0}, labelled(morse_pair(), 4)
    for atoms in frames:
        atoms.calc.results["energy"] = sum(alone[number] - 6 for number in atoms.numbers)
        del atoms.calc.results["free_energy"]
    for number, energy in alone.items():
        frames.append(Atoms([number]))
        frames[-1].calc = SinglePointCalculator(frames[-1], energy=energy)
    module = PotentialModule(learning_rate=1e-9)
    fit(module, frames, max_steps=1)
    for distance in np.linspace(2, 5, 13):
        energy = evaluate(module.potential, Atoms("CC", [[0, 0, 0], [distance, 0, 0]]))["energy"]
        assert -15 < energy - 2 * alone[6] < 1


def test_missing_labels_are_masked_and_zero_error_has_a_finite_gradient():
    batch = mlpot.Batch.from_atoms([silicon_carbide()[:2]] * 2)
    found = Results(*(torch.ones(shape, requires_grad=True) for shape in [(4,), (4, 3), (2, 6)]))
    labels = Values(torch.tensor([3.0, torch.nan]), torch.ones(4, 3), torch.full((2, 6), torch.nan))
    objective = Objective((1.0, 1.0, 1.0), (1e-3, 1e-3, 1e-3))
    loss = loss_of(found, batch, targets_of(Sample(batch, labels), objective, True))
    loss.backward()
    assert loss.item() == pytest.approx(2, abs=2e-3)
    assert found.energies.grad.tolist() == pytest.approx([-0.5, -0.5, 0, 0], abs=1e-4)
    assert not found.forces.grad.any() and not found.strain_gradients.grad.any()


def test_validate_test_and_predict_give_forces_in_inference_mode():
    frames, model = labelled(morse_pair(), 4), Gaussians(4.0)
    forces = np.concatenate([evaluate(model, atoms)["forces"] for atoms in frames])
    expected = np.sqrt(np.mean((forces - np.concatenate([atoms.get_forces() for atoms in frames])) ** 2))
    module, trainer = PotentialModule(model), quiet_trainer()
    data = StructureDataModule(frames, frames, frames, batch_size=3)
    assert trainer.validate(module, data, verbose=False)[0]["validation_forces_rmse"] == pytest.approx(
        expected, rel=1e-5
    )
    assert trainer.test(module, data, verbose=False)[0]["test_forces_rmse"] == pytest.approx(
        expected, rel=1e-5
    )
    np.testing.assert_allclose(
        torch.cat([p["forces"] for p in trainer.predict(module, data)]), forces, atol=1e-6
    )


def test_schedule_follows_the_clock(monkeypatch):
    rates = Rates()
    # A clock that ticks once per step.
    monkeypatch.setattr(pl.callbacks.Timer, "time_elapsed", lambda *_: float(len(rates.seen)))
    fit(PotentialModule(Gaussians(4.0)), labelled(morse_pair()), max_time="00:00:00:50", callbacks=[rates])
    assert rates.seen == pytest.approx([0, *np.linspace(0.01, 0, 50)[:-1]])


def test_checkpoint_is_plain_data_and_resumes_the_schedule(tmp_path):
    frames, whole, resumed = labelled(morse_pair()), Rates(), Rates()
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    first = PotentialModule()
    fit(first, frames, max_epochs=4, callbacks=[whole, saver], enable_checkpointing=True)
    stored = torch.load(tmp_path / "epoch=1.ckpt", weights_only=True)
    assert not stored.get("hyper_parameters")
    opened = PotentialModule.load_from_checkpoint(tmp_path / "epoch=1.ckpt", weights_only=True)
    assert torch.equal(opened.potential.readout, stored["state_dict"]["potential.readout"])
    data = StructureDataModule(frames, batch_size=3)
    quiet_trainer(max_epochs=4, callbacks=[resumed]).fit(
        PotentialModule(), data, ckpt_path=tmp_path / "epoch=1.ckpt"
    )
    assert resumed.seen == whole.seen[8:]


def test_bad_frames_are_named_before_training():
    frames = labelled(morse_pair())
    broken = copy.deepcopy(frames)
    broken[4].positions[1] = broken[4].positions[0]
    with pytest.raises(mlpot.MLPotError, match="frame 4: atoms 0 and 1"):
        fit(PotentialModule(), broken, max_steps=1)
    with pytest.raises(mlpot.MLPotError, match="no energies or forces"):
        fit(PotentialModule(), [silicon_carbide()], max_steps=1)
    with pytest.raises(mlpot.MLPotError, match="nothing to train"):
        fit(PotentialModule(morse_pair()), frames, max_steps=1)


@pytest.mark.parametrize("has_network", [False, True])
def test_a_network_joins_the_other_terms_on_their_device(monkeypatch, has_network):
    """The meta device stands in for a GPU, up to the first evaluation."""

    def first_evaluation(network, total, *arguments):
        raise StopIteration({tensor.device.type for tensor in total.state_dict().values()})

    for name in ("calibrate", "recalibrate"):
        monkeypatch.setattr(f"mlpot.training.assembly.{name}", first_evaluation)
    term = Gaussians(4.0).to("meta")
    if has_network:
        monkeypatch.setattr("mlpot.training.assembly.is_calibrated", lambda network: True)
    module = PotentialModule(term + network()) if has_network else PotentialModule(term, preset="fast")
    # Lightning ends a run with this, and nothing can be copied from that device.
    monkeypatch.setattr(module, "cpu", lambda: module)
    with pytest.raises(StopIteration) as caught:
        fit(module, labelled(morse_pair(), 3), max_steps=1)
    assert caught.value.value == {"meta"}
