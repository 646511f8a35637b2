"""Batches: their sizes, their order, and their shares under DDP."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning.callbacks import ModelCheckpoint

import mlpot
from mlpot.calculators import morse
from mlpot.training.data import StructureDataModule
from mlpot.training.sampler import Share, ShuffledBatches, ordered_batches
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

SIZES = st.lists(st.integers(1, 40) | st.integers(200, 900), min_size=1, max_size=60).map(np.array)
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def chains(count):
    """Of two to five atoms. The energy per atom is the frame's index."""
    frames = [Atoms(f"Si{size}", np.outer(range(size), [0, 0, 2.5])) for size in np.arange(count) % 4 + 2]
    for index, atoms in enumerate(frames):
        atoms.calc = SinglePointCalculator(atoms, energy=float(index * len(atoms)))
    return frames


class Empty(mlpot.Potential):
    cutoff = 3.0

    def forward(self, batch):
        return 0 * batch.positions[:, 0]


class Killed(Exception):
    pass


class Recorder(pl.LightningModule):
    """Notes which frames it is given."""

    def __init__(self, potential=None, killed_at=None):
        super().__init__()
        self.potential, self.killed_at = potential or Empty(), killed_at
        self.weight = torch.nn.Parameter(torch.zeros(()))
        # DDP exchanges buffers in the first validation step, which every rank must therefore take.
        self.register_buffer("offset", torch.zeros(()))
        self.trained, self.validated, self.total = [], [], None

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], lr=0.1)

    def training_step(self, sample, index):
        if self.global_step == self.killed_at:
            raise Killed
        self.trained.append(sample.labels.energy.int().tolist())
        self.known = sample.known
        return self.weight**2

    def validation_step(self, sample, index):
        self.validated += [int(energy) for energy in sample.labels.energy if not energy.isnan()]

    def on_validation_epoch_end(self):
        self.total = self.trainer.strategy.reduce(torch.tensor(len(self.validated)), reduce_op="sum").item()

    def predict_step(self, sample, index):
        return sample.labels.energy


def small_batches(*sources, **options):
    data = StructureDataModule(*sources, **options)
    data.atoms_per_batch = 10
    return data


@given(SIZES, st.integers(1, 5), st.sampled_from([None, 1, 3]), st.integers(0, 3))
def test_ranks_take_equal_steps_and_every_frame_once(sizes, ranks, frames, epoch):
    plans = [ShuffledBatches(sizes, Share(100, frames, rank, ranks), 0, sizes) for rank in range(ranks)]
    shares = [list(plan.batches(epoch)) for plan in plans]
    assert all(len(share) == len(plans[0]) and all(share) for share in shares)
    used = sorted(index for share in shares for batch in share for index in batch)
    assert sorted(set(used)) == list(range(len(sizes)))
    assert len(used) == max(len(sizes), ranks)


@given(SIZES, st.integers(1, 5), st.sampled_from([None, 1, 3]))
def test_evaluation_takes_every_frame_once(sizes, ranks, frames):
    shares = [ordered_batches(sizes, Share(100, frames, rank, ranks)) for rank in range(ranks)]
    assert sorted(index for share in shares for batch in share for index in batch) == list(range(len(sizes)))
    assert all(all(share) for share in shares)
    assert sum(map(bool, shares)) == min(ranks, len(sizes))


def test_batches_hold_about_the_atoms_asked_for_on_every_rank():
    sizes = np.random.default_rng(0).integers(2, 30, 2000)
    plans = [ShuffledBatches(sizes, Share(250, None, rank, 2), 0) for rank in range(2)]
    atoms = np.array([[sizes[batch].sum() for batch in plan.batches(0)] for plan in plans])
    assert abs(atoms - 250).max() < 45
    assert abs(atoms[0] - atoms[1]).mean() < 8


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def batches(seed, epoch):
        return sorted(map(sorted, ShuffledBatches(np.full(40, 5), Share(20), seed).batches(epoch)))

    assert batches(0, 1) == batches(0, 1)
    assert batches(0, 1) not in (batches(0, 0), batches(1, 1), batches(1, 0))


def test_two_ranks_share_what_one_takes_in_a_batch_twice_the_size():
    sizes = np.arange(24) + 1
    first, second = (ShuffledBatches(sizes, Share(250, 3, rank, 2), 0).batches(0) for rank in range(2))
    whole = [sorted(batch) for batch in ShuffledBatches(sizes, Share(250, 6), 0).batches(0)]
    assert [sorted(ours + theirs) for ours, theirs in zip(first, second, strict=True)] == whole
    assert {len(batch) for batch in whole} == {6}


def test_only_very_unlike_frames_are_grouped():
    def batches(widths):
        return list(ShuffledBatches(np.full(1000, 10), Share(100), 0, widths).batches(0))

    assert batches(30 + np.arange(1000) % 10) == batches(None)
    widths = np.where(np.arange(1000) % 5, 8, 80)
    grouped, mixed = (sum(widths[batch].max() for batch in batches(each)) for each in (widths, None))
    assert grouped < 0.6 * mixed


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 12}])
@pytest.mark.parametrize("killed_at", [2, 4, 7])
@pytest.mark.parametrize("validation", [None, chains(2)])
def test_a_resumed_run_goes_on_with_the_unseen_batches(tmp_path, limit, killed_at, validation):
    def fit(module, **options):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        data = small_batches(chains(12), validation, validation_fraction=0)
        pl.Trainer(**QUIET, **limit, callbacks=[saver]).fit(module, datamodule=data, **options)
        return module.trained

    with pytest.raises(Killed):
        fit(Recorder(killed_at=killed_at))
    rest = fit(Recorder(), ckpt_path=tmp_path / f"step={killed_at}.ckpt", weights_only=True)
    whole = fit(Recorder())
    assert len(whole) == 12 and whole[:4] != whole[4:8]
    assert rest == whole[killed_at:]


@pytest.mark.parametrize("killed_at", [2, 4, 7])
def test_a_checkpoint_from_inside_a_step_resumes_at_that_step(tmp_path, killed_at):
    class Saver(pl.Callback):
        def on_exception(self, trainer, module, exception):
            trainer.save_checkpoint(tmp_path / "last.ckpt")

    def fit(module, **options):
        trainer = pl.Trainer(**QUIET, max_epochs=3, callbacks=[Saver()], enable_checkpointing=False)
        trainer.fit(module, datamodule=small_batches(chains(12), chains(2)), **options)
        return module.trained

    with pytest.raises(Killed):
        fit(Recorder(killed_at=killed_at))
    assert fit(Recorder(), ckpt_path=tmp_path / "last.ckpt") == fit(Recorder())[killed_at:]


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 12}])
@pytest.mark.parametrize("validation", [None, chains(2)])
def test_a_checkpoint_from_the_end_of_an_epoch_resumes_at_the_next(tmp_path, limit, validation):
    def fit(module, **options):
        trainer = pl.Trainer(**QUIET, **limit, callbacks=[ModelCheckpoint(tmp_path, "{step}")])
        data = small_batches(chains(12), validation, validation_fraction=0)
        trainer.fit(module, datamodule=data, **options)
        return module.trained

    with pytest.raises(Killed):
        fit(Recorder(killed_at=6))
    assert fit(Recorder(), ckpt_path=tmp_path / "step=4.ckpt") == fit(Recorder())[4:]


@pytest.mark.parametrize("workers", [0, 1])
def test_cached_frames_train_as_those_in_memory(tmp_path, workers):
    ase.io.write(tmp_path / "a.xyz", chains(12))
    # At this cutoff all tables are equally wide, so the frames in memory are not grouped by padding.
    modules = [Recorder(mlpot.wrap_pair(morse.smooth_pair_energy, 3.0)) for _ in range(2)]
    for module, options in zip(modules, [{}, {"cache": tmp_path, "num_workers": workers}], strict=True):
        data = small_batches(tmp_path / "a.xyz", validation_fraction=0.25, **options)
        pl.Trainer(**QUIET, max_epochs=2, enable_checkpointing=False).fit(module, datamodule=data)
    held, cached = modules
    assert (cached.trained, cached.validated) == (held.trained, held.validated)
    torch.testing.assert_close([*cached.known[cached.potential]], [*held.known[held.potential]])


def test_predictions_come_in_the_order_of_the_frames():
    data = StructureDataModule(chains(2), test=chains(7), batch_size=2)
    batches = pl.Trainer(**QUIET, enable_checkpointing=False).predict(Recorder(), datamodule=data)
    assert torch.cat(batches).tolist() == list(range(7))


def run_rank(folder):
    """Two fits: with Lightning's sampler off, and with it on and fewer validation frames than ranks."""
    results = []
    for injected, validation in ((False, 5), (True, 1)):
        module = Recorder()
        options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": injected}
        trainer = pl.Trainer(**QUIET, **options, max_epochs=1, enable_checkpointing=False)
        trainer.fit(module, datamodule=small_batches(folder / "a.xyz", chains(validation), cache=folder))
        results.append({"trained": module.trained, "validated": module.validated, "total": module.total})
    (folder / f"{trainer.global_rank}.json").write_text(json.dumps(results))


def test_two_ranks_neither_stall_nor_count_a_frame_twice(tmp_path):
    ase.io.write(tmp_path / "a.xyz", chains(23))
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, "-m", "tests.training.test_data_batches", tmp_path]
    process = subprocess.run(
        command, cwd=ROOT, env=os.environ | loopback, capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Train data") == 2
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for first, second, validation in zip(*ranks, (5, 1), strict=True):
        assert len(first["trained"]) == len(second["trained"]) == 4
        assert sorted(sum(first["trained"] + second["trained"], [])) == list(range(23))
        assert sorted(first["validated"] + second["validated"]) == list(range(validation))
        assert first["total"] == second["total"] == validation


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
    # The other rank must have written its results by the time that this process ends.
    torch.distributed.barrier()
