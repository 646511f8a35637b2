"""Signals, a diverged loss and checkpoints, in one process."""

import os
import shutil
import signal

import pytest
import pytorch_lightning as pl
import torch

import mlpot
from mlpot.compiler import inductor
from mlpot.errors import InputError
from mlpot.training import PotentialModule, StructureDataModule, TrainingStopped
from mlpot.training.cadence import LatestCheckpoint, StepCadence
from tests.helpers import Gaussians, morse_pair, network, quiet_trainer
from tests.training.helpers import Mishap, labelled, tensors_in

pytestmark = pytest.mark.slow


def fit(module, folder, *callbacks, checkpoint=None, limit=None):
    """Four steps in each epoch, with the callbacks of `mlpot fit`."""
    trainer = quiet_trainer(
        **(limit or {"max_steps": 16}),
        callbacks=[*callbacks, StepCadence(), LatestCheckpoint()],
        check_val_every_n_epoch=None,
        enable_checkpointing=True,
        default_root_dir=folder,
    )
    data = StructureDataModule(labelled(morse_pair(), 5), batch_size=1)
    trainer.fit(module, data, ckpt_path=checkpoint, weights_only=True)
    return torch.load(folder / "checkpoints/latest.ckpt", weights_only=True)


def small(**options):
    return PotentialModule(network(), **{"compile": False} | options)


@pytest.mark.parametrize("limit", [{"max_steps": 16}, {"max_epochs": 4}])
@pytest.mark.parametrize(
    "mishaps",
    [[(5, "SIGINT"), (11, "SIGTERM")], [(4, "SIGTERM"), (8, "SIGINT")], [(7, "crash"), (13, "crash")]],
)
def test_a_run_resumes_exactly_from_a_moved_checkpoint(tmp_path, monkeypatch, mishaps, limit):
    monkeypatch.setattr("mlpot.training.averaging._WINDOW", 0.5)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    whole, resumed, moved = small(), small(), None
    expected = fit(whole, tmp_path / "whole", limit=limit)
    for step, kind in mishaps:
        with pytest.raises(MemoryError if kind == "crash" else TrainingStopped):
            fit(small(), tmp_path / "cut", Mishap(step, kind), checkpoint=moved, limit=limit)
        moved = shutil.move(tmp_path / "cut/checkpoints/latest.ckpt", tmp_path / "moved.ckpt")
    found = fit(resumed, tmp_path / "rest", checkpoint=moved, limit=limit)
    assert (found["epoch"], found["global_step"]) == (expected["epoch"], 16)
    for part in ("state_dict", "optimizer_states", "callbacks"):
        torch.testing.assert_close(tensors_in(found[part]), tensors_in(expected[part]), rtol=0, atol=0)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


def test_resuming_a_finished_run_gives_its_model(tmp_path, monkeypatch):
    monkeypatch.setattr("mlpot.training.averaging._WINDOW", 0.5)
    first, again = small(), small()
    fit(first, tmp_path)
    fit(again, tmp_path, checkpoint=tmp_path / "checkpoints/latest.ckpt")
    torch.testing.assert_close(again.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_nan_leaves_the_best_weights_and_resumes_at_a_lower_rate(tmp_path):
    validated = {}

    class Watcher(pl.Callback):
        def on_validation_end(self, trainer, module):
            validated[trainer.callback_metrics["validation_loss"].item()] = module.potential.readout.clone()

    module = small()
    with pytest.raises(TrainingStopped, match="not finite at step 7") as caught:
        fit(module, tmp_path, Watcher(), Mishap(7, "NaN"))
    torch.testing.assert_close(module.potential.readout, validated[min(validated)])
    stored = torch.load(caught.value.checkpoint, weights_only=True)
    assert all(tensor.isfinite().all() for tensor in tensors_in([stored, module.state_dict()]))
    last = fit(small(learning_rate=1e-4), tmp_path, checkpoint=caught.value.checkpoint)
    assert last["global_step"] == 16 and last["optimizer_states"][0]["param_groups"][0]["peak_lr"] == 1e-4


@pytest.mark.parametrize("place", ["tracing", "building", "kernels"])
def test_a_signal_cuts_compiling_short(tmp_path, monkeypatch, place):
    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("compiling went on")

    if place == "tracing":
        monkeypatch.setattr("mlpot.training.compiled.loss_of", interrupted)
    monkeypatch.setattr(inductor, "_build", interrupted)
    monkeypatch.setattr("mlpot.training.runner.trains_on_kernels", lambda _: place == "kernels")
    monkeypatch.setattr("mlpot.kernels.training_step.rendered_parts", interrupted)
    with pytest.raises(TrainingStopped, match="SIGTERM at step 0") as caught:
        fit(small(compile=True), tmp_path)
    assert (caught.value.model_step, caught.value.checkpoint) == (0, None)


def test_a_checkpoint_cut_off_in_writing_leaves_the_last_one_whole(tmp_path, monkeypatch):
    save = pl.Trainer.save_checkpoint

    def dying(trainer, path, **options):
        save(trainer, path, **options)
        if trainer.global_step == 4:
            os.truncate(path, 100)
            raise MemoryError

    monkeypatch.setattr(pl.Trainer, "save_checkpoint", dying)
    with pytest.raises(MemoryError):
        fit(small(), tmp_path)
    assert torch.load(tmp_path / "checkpoints/latest.ckpt", weights_only=True)["global_step"] == 2


def test_code_that_a_checkpoint_names_is_refused_and_never_imported(tmp_path, monkeypatch):
    (tmp_path / "foreign.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    stored, path = fit(PotentialModule(), tmp_path, limit={"max_steps": 1}), tmp_path / "edited.ckpt"
    settings = {"_instantiator": "pytorch_lightning.cli.instantiate_module"}
    torch.save(stored | {"hyper_parameters": settings | {"potential": {"class_path": "foreign.Model"}}}, path)
    with pytest.raises(InputError, match=r"foreign\.Model.*trust_code"):
        PotentialModule.load_from_checkpoint(path)
    assert PotentialModule.load_from_checkpoint(path, trust_code=True).potential.elements == (6, 14)

    torch.save(stored | {"hyper_parameters": {"_class_path": "mlpot.training.PotentialModule"}}, path)
    assert isinstance(PotentialModule.load_from_checkpoint(path).potential, mlpot.Potential)
    torch.save(stored | {"extra": Gaussians(4.0)}, path)
    with pytest.raises(InputError, match="pickled"):
        PotentialModule.load_from_checkpoint(path, trust_code=True, weights_only=False)
