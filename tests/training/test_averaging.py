"""Which weights validation sees, and which the model ends with."""

import pytest
import pytorch_lightning as pl
import torch

from mlpot.training import StructureDataModule
from mlpot.training.cadence import is_due
from tests.helpers import morse_pair, quiet_trainer
from tests.training.helpers import Scripted, labelled


class History(pl.Callback):
    """By step, the weights after it and in validation."""

    def __init__(self):
        self.raw, self.validated, self.places = {}, {}, set()

    def on_train_batch_end(self, trainer, module, *arguments):
        self.raw[trainer.global_step] = module.potential.layer.weight.detach().clone()
        self.places.add(module.potential.layer.weight.data_ptr())

    def on_validation_batch_start(self, trainer, module, *arguments):
        self.validated[trainer.global_step] = module.potential.layer.weight.detach().clone()
        self.places.add(module.potential.layer.weight.data_ptr())


def fit(history, losses=(), **options):
    torch.manual_seed(0)
    module, frames = Scripted(losses), labelled(morse_pair(), 3)
    quiet_trainer(callbacks=[history], **options).fit(
        module, StructureDataModule(frames, frames, batch_size=1)
    )
    return module.potential.layer.weight.detach()


def test_validation_sees_the_average_and_leaves_the_run_alone(monkeypatch):
    monkeypatch.setattr("mlpot.training.averaging._WINDOW", 1.0)
    history, unvalidated = History(), History()
    final = fit(history, [1.0] * 8, max_steps=24)
    # With the whole run for a window, each sample of the weights counts for the steps since the last.
    counts = dict.fromkeys(range(1, 11), 1) | {20: 10, 24: 4}
    torch.testing.assert_close(final, sum(count * history.raw[step] for step, count in counts.items()) / 24)
    assert torch.equal(final, history.validated[24]) and not torch.allclose(final, history.raw[24])
    assert torch.equal(final, fit(unvalidated, max_steps=24, limit_val_batches=0))
    assert torch.equal(history.raw[24], unvalidated.raw[24]) and len(history.places) == 1


@pytest.mark.parametrize(("last", "step"), [(1.2, 9), (1.3, 6), (torch.nan, 6)])
def test_earlier_weights_win_only_if_clearly_better(last, step):
    history = History()
    assert torch.equal(fit(history, [2.0, 1.0, last], max_steps=9), history.validated[step])


def test_validation_is_rare_in_long_runs_and_closes_every_run():
    assert [step for step in range(2001, 5501) if is_due(step, -1)] == [3000, 4000, 5000]
    assert [step for step in range(1, 36) if is_due(step, 35)] == [*range(4, 35, 4), 35]
