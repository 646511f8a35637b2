"""A run that only the clock limits ends early once its validation error stalls."""

import itertools

import pytest
import pytorch_lightning as pl

from mlpot.training import StructureDataModule
from tests.helpers import morse_pair, quiet_trainer
from tests.training.helpers import Scripted, labelled

pytestmark = pytest.mark.slow

AN_HOUR = {"max_time": "00:01:00:00", "max_epochs": -1}


@pytest.fixture(autouse=True)
def short_runs_count(monkeypatch):
    monkeypatch.setattr("mlpot.training.schedule._FEWEST_STEPS", 10)
    monkeypatch.setattr("mlpot.training.schedule._FEWEST_EPOCHS", 1)


class Rates(pl.Callback):
    def __init__(self, last_step):
        self.by_step, self.last_step = {}, last_step

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.by_step[trainer.global_step] = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop |= trainer.global_step >= self.last_step


def fit(losses, last_step=60, checkpoint=None, **limits):
    """It validates at every fourth step."""
    rates, frames = Rates(last_step), labelled(morse_pair(), 4)
    trainer = quiet_trainer(callbacks=[rates], **limits)
    data = StructureDataModule(frames, frames[:1], batch_size=1)
    trainer.fit(Scripted(losses), data, ckpt_path=checkpoint, weights_only=True)
    return trainer, rates.by_step


def stalling():
    return itertools.chain([4.0, 3.0, 2.0], itertools.repeat(1.995))


def test_a_stalled_run_cools_and_ends():
    # The best is at step 12, so the stall is seen at 24, and cooling takes 12 more.
    trainer, rates = fit(stalling(), **AN_HOUR)
    assert trainer.global_step == 36
    assert rates[35] == pytest.approx(rates[30] / 6, rel=0.01)


def test_an_improving_run_and_one_with_given_steps_go_on():
    assert fit((0.9**k for k in itertools.count()), **AN_HOUR)[0].global_step == 60
    assert fit(stalling(), max_steps=1000, **AN_HOUR)[0].global_step == 60


def test_cooling_continues_from_a_checkpoint(tmp_path):
    fit(stalling(), last_step=28, **AN_HOUR)[0].save_checkpoint(tmp_path / "a.ckpt")
    assert fit(itertools.repeat(1.995), checkpoint=tmp_path / "a.ckpt", **AN_HOUR)[0].global_step == 36
