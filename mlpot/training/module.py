"""The Lightning module."""

import json
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from mlpot.datasets.samples import Sample, Values, predict
from mlpot.errors import InputError, MLPotError
from mlpot.networks.local import LocalNetwork
from mlpot.potential import Potential
from mlpot.training.calibration import calibrate, refit_offsets
from mlpot.training.data import StructureDataModule
from mlpot.training.loss import masked_errors, weighted_loss
from mlpot.training.optimizer import MuonWithAdam
from mlpot.training.schedule import rate_factor, run_progress

CHECKPOINT_VERSION = 1
# Every size is spelled out, because these go into model files, which must outlive a change of defaults.
PRESETS: dict[str, dict[str, Any]] = {"fast": {"cutoff": 5.0, "radial": 8, "channels": 16, "hidden": 64}}


class PotentialModule(pl.LightningModule):
    """Fits a potential to energies, forces and stresses. The result is its `potential` attribute.

    Args:
        potential: What to train, in place. Its frozen parameters stay as they are.
        preset: A network to build from the data and add to `potential`, so that it learns what that
            misses. With no `potential`, the default is "fast"; with one, no network.
        cutoff: Of that network, in Å. By default the preset's.
        learning_rate: The peak of the schedule, which falls to zero at the trainer's limit.
        weight_decay: On the network's matrices.
        energy_weight: Of the error in eV/atom.
        forces_weight: Of the error in eV/Å.
        stress_weight: Of the error in eV/Å³.
    """

    potential: Potential

    def __init__(
        self,
        potential: Potential | None = None,
        preset: str | None = None,
        *,
        cutoff: float | None = None,
        learning_rate: float = 0.01,
        weight_decay: float = 0.13,
        energy_weight: float = 10.0,
        forces_weight: float = 1.0,
        stress_weight: float = 2.0,
    ) -> None:
        super().__init__()
        if potential is not None and not isinstance(potential, Potential):
            raise InputError(f"expected a Potential, not a {type(potential).__name__}: use mlpot.wrap first")
        self._preset = "fast" if potential is None and preset is None else preset
        if self._preset is not None and self._preset not in PRESETS:
            raise InputError(f"there is no preset {preset!r}; choose from {', '.join(PRESETS)}")
        self._loss_weights = energy_weight, forces_weight, stress_weight
        if not (
            learning_rate > 0
            and weight_decay >= 0
            and min(self._loss_weights) >= 0
            and any(self._loss_weights)
        ):
            raise InputError(
                "learning_rate must be positive, no weight negative, and one loss weight above zero"
            )
        self._cutoff, self._learning_rate, self._weight_decay = cutoff, learning_rate, weight_decay
        self._network_settings: dict[str, Any] | None = None
        self._error_sums = torch.zeros(3, 3, dtype=torch.float64)
        if potential is not None:
            self.potential = potential

    def setup(self, stage: str) -> None:
        if self._preset is None or self._network_settings is not None:
            return
        data = self._data()
        elements = sorted(
            {int(number) for atoms in data._frames["train"].atoms for number in set(atoms.numbers)}
        )
        settings = PRESETS[self._preset] | {"elements": elements, "seed": torch.initial_seed() % 2**31}
        network = self._add_network(settings | ({} if self._cutoff is None else {"cutoff": self._cutoff}))
        calibrate(network, self.potential, self._training_samples())

    def _add_network(self, settings: dict[str, Any]) -> LocalNetwork:
        network = LocalNetwork(**settings)
        self.potential = self.potential + network if hasattr(self, "potential") else network
        self._network_settings = settings
        return network

    def _data(self) -> StructureDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, StructureDataModule):
            raise InputError("a preset is built from the data: pass a StructureDataModule as `datamodule`")
        return data

    def _training_samples(self) -> list[Sample]:
        return list(self._data()._samples_of("train", self.potential))

    def configure_optimizers(self) -> MuonWithAdam:
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError("there is nothing to train: add a preset, or name parameters in `trainable`")
        return MuonWithAdam(self.potential, self._learning_rate, self._weight_decay)

    def on_train_batch_start(self, batch: Sample, batch_idx: int) -> None:
        factor = rate_factor(run_progress(self.trainer))
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = factor * group.setdefault("peak_lr", group["lr"])
        self.log("learning_rate", factor * self._learning_rate)

    def training_step(self, sample: Sample, batch_idx: int) -> Tensor:
        loss = weighted_loss(
            predict(self.potential, sample.batch, sample.known), sample.labels, self._loss_weights
        )
        if not loss.isfinite():
            raise MLPotError(
                f"the loss is {loss.item()} at step {self.global_step}: try a lower learning_rate"
            )
        self.log("train_loss", loss, prog_bar=True, batch_size=len(sample.labels.energy))
        return loss

    def on_train_end(self) -> None:
        network = self.potential.terms[-1]
        if self._network_settings is not None and isinstance(network, LocalNetwork):
            refit_offsets(network, self.potential, self._training_samples())

    def validation_step(self, sample: Sample, batch_idx: int) -> None:
        predictions = predict(self.potential, sample.batch, sample.known)
        if not self.trainer.testing:
            loss = weighted_loss(predictions, sample.labels, self._loss_weights)
            self.log("validation_loss", loss, batch_size=len(sample.labels.energy), sync_dist=True)
        sums = [
            [e.numel(), e.abs().sum().item(), e.square().sum().item()]
            for e in masked_errors(predictions, sample.labels)
        ]
        self._error_sums = self._error_sums + torch.tensor(sums, dtype=torch.float64)

    def test_step(self, sample: Sample, batch_idx: int) -> None:
        self.validation_step(sample, batch_idx)

    def predict_step(self, sample: Sample, batch_idx: int) -> dict[str, Tensor]:
        """Energy (structures,) in eV, forces (atoms, 3), and stress (structures, 6), NaN where undefined."""
        energy, forces, stress = predict(self.potential, sample.batch, sample.known)
        return {
            "energy": energy * sample.batch.structure_index.bincount(),
            "forces": forces,
            "stress": stress,
        }

    def on_validation_epoch_end(self) -> None:
        self._log_errors("validation")

    def on_test_epoch_end(self) -> None:
        self._log_errors("test")

    def _log_errors(self, stage: str) -> None:
        sums = self.trainer.strategy.reduce(self._error_sums.to(self.device), reduce_op="sum")
        self._error_sums = torch.zeros_like(self._error_sums)
        for name, (count, absolute, squared) in zip(Values._fields, sums.tolist(), strict=True):
            if count:
                self.log(f"{stage}_{name}_mae", absolute / count)
                self.log(f"{stage}_{name}_rmse", (squared / count) ** 0.5, prog_bar=name != "stress")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Plain data alone. Saved hyperparameters would name code that Lightning imports unasked.
        checkpoint["mlpot"] = json.dumps({"version": CHECKPOINT_VERSION, "network": self._network_settings})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = json.loads(checkpoint.get("mlpot", "{}"))
        if stored.get("version", CHECKPOINT_VERSION + 1) > CHECKPOINT_VERSION:
            raise InputError("the checkpoint is not mlpot's, or comes from a newer version")
        ours, theirs = self._network_settings, stored["network"]
        if ours is None and theirs is not None:
            self._add_network(theirs)
        elif ours is not None and (theirs is None or ours | {"seed": 0} != theirs | {"seed": 0}):
            raise InputError(f"the checkpoint's network is {theirs}, but these data and options give {ours}")
        if set(checkpoint["state_dict"]) != set(self.state_dict()):
            raise InputError("the checkpoint has other terms than this model: use the config that wrote it")
