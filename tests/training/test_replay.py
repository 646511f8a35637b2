"""Fine-tuning beside the earlier training data, of which each epoch takes a share."""

import warnings

import ase.io
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from ase.build import bulk
from hypothesis import given
from hypothesis import strategies as st

import mlpot
from mlpot.cli import main
from mlpot.errors import InputError
from mlpot.networks.base import training_range
from mlpot.training import StructureDataModule, TrainingStopped
from mlpot.training.sampler import Share, ShuffledBatches
from tests.training.helpers import Mishap, shaken
from tests.training.test_data_batches import QUIET, SIZES, Recorder, chains, small_batches

pytestmark = pytest.mark.slow

EAGER = {"compile": False, "enable_progress_bar": False}


@pytest.fixture(scope="module")
def copper():
    return shaken("Cu", 60)


@pytest.fixture(scope="module")
def silver():
    return shaken("Ag", 20)


@pytest.fixture(scope="module")
def model(copper):
    return mlpot.fit(copper, preset="tiny", max_steps=150, batch_size=8, **EAGER)


def frames_in(plan, epoch):
    return sorted(index for batch in plan.batches(epoch) for index in batch)


def test_an_epoch_has_all_new_frames_and_a_fresh_share_with_as_many_atoms():
    plan = ShuffledBatches(np.repeat([10, 20], [40, 1000]), Share(100), 0, replayed=1000)
    first, second = frames_in(plan, 0), frames_in(plan, 1)
    assert first[:40] == second[:40] == list(range(40))
    assert len(set(first)) == len(set(second)) == len(first) == 60 and len(plan) == 8
    assert len(set(first[40:]) & set(second[40:])) < 5
    assert first == frames_in(plan, 0)


def test_a_small_old_set_is_replayed_whole_and_a_huge_frame_still_is():
    assert frames_in(ShuffledBatches(np.full(12, 5), Share(20), 0, replayed=3), 0) == list(range(12))
    assert len(frames_in(ShuffledBatches(np.array([2, 900, 900]), Share(20), 0, replayed=2), 0)) == 2


@given(SIZES, SIZES, st.integers(1, 5), st.sampled_from([None, 1, 3]), st.integers(0, 3))
def test_ranks_take_equal_steps_and_draw_the_same_share(new, old, ranks, frames, epoch):
    sizes = np.append(new, old)
    plans = [ShuffledBatches(sizes, Share(100, frames, k, ranks), 0, sizes, len(old)) for k in range(ranks)]
    shares = [list(plan.batches(epoch)) for plan in plans]
    assert all(len(share) == len(plans[0]) and all(share) for share in shares)
    used = [index for share in shares for batch in share for index in batch]
    assert set(used) == set(frames_in(ShuffledBatches(sizes, Share(100), 0, None, len(old)), epoch))
    assert set(used) > set(range(len(new))) and len(used) == max(len(set(used)), ranks)


@pytest.mark.parametrize("workers", [0, 1])
def test_cached_frames_are_replayed_as_those_in_memory(tmp_path, workers):
    frames = chains(48)
    ase.io.write(tmp_path / "old.xyz", frames[8:])
    held, cached = Recorder(), Recorder()
    for module, options in [(held, {}), (cached, {"cache": tmp_path, "num_workers": workers})]:
        data = small_batches(frames[:8], replay=tmp_path / "old.xyz", **options)
        pl.Trainer(**QUIET, max_epochs=2, enable_checkpointing=False).fit(module, datamodule=data)
    assert not data.splits()["train"].in_memory and data.input_files() == [tmp_path / "old.xyz"]
    assert (cached.trained, cached.validated) == (held.trained, held.validated)
    trained = sum(held.trained, [])
    assert max(trained) >= 8 and max(held.validated) >= 8 and not set(trained) & set(held.validated)


def test_validation_watches_old_frames_that_the_earlier_run_held_out():
    def held_out(data):
        return [frame.labels["energy"].item() for frame in data.splits()["validation"]]

    new, old = chains(420)[:20], chains(420)[20:]
    found = held_out(StructureDataModule(new, replay=old))
    assert found[:1] == held_out(StructureDataModule(new)) and len(found) == 6
    assert set(found[1:]) < set(held_out(StructureDataModule(old)))
    assert len(held_out(StructureDataModule(new, new[:2], replay=old))) == 7
    assert "validation" not in StructureDataModule(new, replay=old, validation_fraction=0).splits()
    with pytest.raises(InputError, match="the replay list is empty"):
        StructureDataModule(new, replay=[])


def test_a_few_new_frames_are_represented_beside_many_old_ones(monkeypatch):
    monkeypatch.setattr("mlpot.training.data._ATOMS_TO_REPRESENT", 100)
    data = StructureDataModule(chains(8), replay=chains(600), validation_fraction=0)
    assert data.representatives()[:8] == list(range(8)) and len(data.representatives()) == 108
    assert data.epoch_sizes().sum() == pytest.approx(2 * 28, abs=5)


def test_replay_keeps_the_old_element_while_the_new_one_is_learned(model, copper, silver):
    options = {"start_from": model, "max_steps": 200, "batch_size": 8, "learning_rate": 0.01, **EAGER}
    with pytest.warns(UserWarning, match="may forget Cu, .* --data.replay") as caught:
        alone = mlpot.fit(silver, **options)
    assert sum("may forget" in str(each.message) for each in caught) == 1
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*may forget")
        kept = mlpot.fit(silver, replay=copper, **options)
    old, new = shaken("Cu", 20, seed=1), shaken("Ag", 20, seed=1)
    before, without, replayed = (mlpot.evaluate(each, old) for each in (model, alone, kept))
    assert replayed.forces_rmse < 1.3 * before.forces_rmse < without.forces_rmse / 2
    assert replayed.energy_rmse < without.energy_rmse / 4
    learned, at_best = (mlpot.evaluate(each, new).forces_rmse for each in (kept, alone))
    assert learned < min(2 * at_best, 0.3 * np.std([atoms.get_forces() for atoms in new]))


def test_replayed_frames_count_for_the_saved_model_as_training_frames_do(copper, silver):
    options = {"preset": "tiny", "max_steps": 0, "validation_fraction": 0, "validation": silver[:4], **EAGER}
    replayed, joined = mlpot.fit(silver, replay=copper, **options), mlpot.fit(silver + copper, **options)
    assert replayed.elements == (29, 47)
    assert training_range(replayed) == training_range(joined)
    assert training_range(replayed).density[1] > 1 / bulk("Cu").get_volume()
    torch.testing.assert_close(replayed.state_dict(), joined.state_dict())
    torch.testing.assert_close(replayed.calibration()[:-1], joined.calibration()[:-1])


def test_a_run_with_replay_resumes_exactly(model, copper, silver, tmp_path):
    options = {"start_from": model, "replay": copper, "max_steps": 8, "batch_size": 4, **EAGER}
    with pytest.raises(TrainingStopped) as caught:
        mlpot.fit(silver[:7], callbacks=[Mishap(3, "SIGINT")], default_root_dir=tmp_path, **options)
    resumed = mlpot.fit(silver[:7], ckpt_path=caught.value.checkpoint, **options)
    whole = mlpot.fit(silver[:7], **options)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_command_replays_several_files(model, copper, silver, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mlpot.save(model, "old.mlpot")
    for name, frames in {"new": silver, "a": copper[:10], "b": copper[10:20]}.items():
        ase.io.write(f"{name}.xyz", frames)
    words = "fit --model.start_from old.mlpot --data.train new.xyz --data.replay a.xyz b.xyz"
    assert main([*words.split(), "--trainer.max_steps=2"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    rows = "Replay data", "train 19 ", "train (replay) 19 ", "validation 1 ", "validation (replay) 1 "
    assert all(row in printed for row in rows)
