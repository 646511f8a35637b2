"""The Lightning module."""

import json
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from mlpot.datasets.samples import Sample, Values, as_values, predict, sum_derivatives
from mlpot.errors import InputError, MLPotError
from mlpot.networks.base import Network
from mlpot.potential import Potential
from mlpot.serving import CompileMode, require_compile_mode
from mlpot.training.calibration import calibrate, refit_offsets
from mlpot.training.data import StructureDataModule
from mlpot.training.loss import Objective, loss_of, masked_errors, targets_of
from mlpot.training.optimizer import RotatedAdam
from mlpot.training.presets import choose_cutoff, preset_named, recipe_for
from mlpot.training.runner import LossRunner
from mlpot.training.schedule import energy_factor, rate_factor, run_progress, seconds_left, time_limit

CHECKPOINT_VERSION = 1
_SOFTENINGS = (2e-3, 1e-3, 1e-3)
# Unlike CPUs find slightly different axes for the optimizer, and the ranks' weights would drift apart.
_STEPS_PER_BROADCAST = 50


class PotentialModule(pl.LightningModule):
    """Fits a potential to energies, forces and stresses. The result is its `potential` attribute.

    Args:
        potential: What to train, in place. Its frozen parameters stay as they are.
        preset: "fast" or "accurate": a network to build from the data and add to `potential`, so that it
            learns what that misses. With no `potential`, the default is "fast"; with one, no network.
        cutoff: Of that network, in Å. By default it is chosen from the data.
        learning_rate: The peak of the schedule, which falls to zero at the trainer's limit. By default
            the preset's.
        weight_decay: On the network's matrices. By default it is chosen from the amount of data.
        energy_weight: Of the error in eV/atom, at the end of the run. It starts at a fifth of that.
        forces_weight: Of the error in eV/Å.
        stress_weight: Of the error in eV/Å³.
        compile: "auto" compiles the training step if the run is long enough to repay it. True always
            does, and raises if it cannot. False never does.
    """

    potential: Potential

    def __init__(
        self,
        potential: Potential | None = None,
        preset: str | None = None,
        *,
        cutoff: float | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        energy_weight: float = 20.0,
        forces_weight: float = 1.0,
        stress_weight: float = 0.3,
        compile: CompileMode = "auto",
    ) -> None:
        super().__init__()
        if potential is not None and not isinstance(potential, Potential):
            raise InputError(f"expected a Potential, not a {type(potential).__name__}: use mlpot.wrap first")
        self._preset = "fast" if potential is None and preset is None else preset
        if self._preset is not None:
            preset_named(self._preset)
        require_compile_mode(compile)
        self._loss_weights = energy_weight, forces_weight, stress_weight
        if not (learning_rate is None or learning_rate > 0):
            raise InputError(f"learning_rate must be positive, not {learning_rate}")
        if not (
            all(weight >= 0 for weight in (weight_decay or 0, *self._loss_weights))
            and any(self._loss_weights)
        ):
            raise InputError("no weight may be negative, and one loss weight must be above zero")
        self._cutoff, self._learning_rate, self._weight_decay = cutoff, learning_rate, weight_decay
        self._compile = compile
        # The preset's name and its network's arguments, once that is built.
        self._network_settings: dict[str, Any] | None = None
        self._runner: LossRunner | None = None
        self._progress = self._seconds_paused = 0.0
        # Of energy, forces and stress: the count, absolute errors and squares. Then the loss.
        self._error_sums = torch.zeros(10, dtype=torch.float64)
        if potential is not None:
            self.potential = potential

    def setup(self, stage: str) -> None:
        data = self._data()
        if self._preset is not None and self._network_settings is None:
            preset = preset_named(self._preset)
            cutoff = choose_cutoff(preset, data._splits()["train"]) if self._cutoff is None else self._cutoff
            chosen = {"elements": data._elements(), "cutoff": cutoff, "seed": torch.initial_seed() % 2**31}
            network = self._add_network({"preset": self._preset} | preset.sizes | chosen)
            calibrate(network, self.potential, self._representatives())
        limit = time_limit(self.trainer)
        data._atoms_per_batch = recipe_for(self.potential.terms).batch_for(limit[1] if limit else None)
        sizes = data._sizes("train")
        self._mean_size = float(sizes.mean())
        self._batch_atoms = data._batch_size * self._mean_size if data._batch_size else data._atoms_per_batch

    def _add_network(self, settings: dict[str, Any]) -> Network:
        arguments = {name: value for name, value in settings.items() if name != "preset"}
        network = preset_named(settings["preset"]).network(**arguments)
        self.potential = self.potential + network if hasattr(self, "potential") else network
        self._network_settings = settings
        return network

    def _data(self) -> StructureDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, StructureDataModule):
            raise InputError("a PotentialModule needs a StructureDataModule: pass one as `datamodule`")
        return data

    def _representatives(self) -> list[Sample]:
        samples = self._data()._samples_of("train", self.potential)
        return [samples[index] for index in self._data()._representatives()]

    def _objective(self, progress: float, atoms: float) -> Objective:
        """For a loss that is a mean over `atoms` atoms, in frames of the training data's mean size."""
        energy, forces, stress = (weight / atoms for weight in self._loss_weights)
        weights = energy * energy_factor(progress) * self._mean_size, forces, stress * self._mean_size
        return Objective(weights, _SOFTENINGS)

    def configure_optimizers(self) -> RotatedAdam:
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError("there is nothing to train: add a preset, or name parameters in `trainable`")
        recipe = recipe_for(self.potential.terms)
        decay = recipe.decay_for(self._data()._sizes("train").sum().item())
        return RotatedAdam(
            self.potential,
            self._learning_rate or recipe.learning_rate,
            decay if self._weight_decay is None else self._weight_decay,
        )

    def on_train_start(self) -> None:
        compile_seconds = recipe_for(self.potential.terms).compile_seconds
        self._runner = LossRunner(
            self.potential, self._compile, compile_seconds, partial(seconds_left, self.trainer)
        )

    def on_train_batch_start(self, batch: Sample, batch_idx: int) -> None:
        self._progress = run_progress(self.trainer, self._seconds_paused)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = rate_factor(self._progress) * group.setdefault("peak_lr", group["lr"])
        if self.trainer.world_size > 1 and self.global_step % _STEPS_PER_BROADCAST == 0:
            for parameter in self.parameters():
                torch.distributed.broadcast(parameter.data, 0)

    def training_step(self, sample: Sample, batch_idx: int) -> Tensor:
        assert self._runner is not None
        before = self._runner.seconds_compiling
        loss = self._runner(sample, self._objective(self._progress, self._batch_atoms))
        self._seconds_paused += self._runner.seconds_compiling - before
        if not loss.isfinite():
            raise MLPotError(
                f"the loss is {loss.item()} at step {self.global_step}: try a lower learning_rate"
            )
        # Logging at every step would take a tenth of a compiled one.
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not batch_idx or (every and (self.global_step + 1) % every == 0):
            self.log("train_loss", loss, prog_bar=True, batch_size=len(sample.labels.energy))
            self.log("learning_rate", self.trainer.optimizers[0].param_groups[0]["lr"], batch_size=1)
        return loss

    def on_train_end(self) -> None:
        self._runner = None
        network = self.potential.terms[-1]
        if self._network_settings is not None and isinstance(network, Network):
            refit_offsets(network, self.potential, self._representatives())

    def validation_step(self, sample: Sample, batch_idx: int) -> None:
        found = sum_derivatives(self.potential.terms, sample.batch, sample.known)
        has_stress = self.potential.has_stress
        errors = masked_errors(as_values(found, sample.batch, has_stress), sample.labels)
        sums = [x for e in errors for x in (e.numel(), e.abs().sum().item(), e.square().sum().item())]
        loss = loss_of(found, sample.batch, targets_of(sample, self._objective(1.0, 1.0), has_stress))
        self._error_sums = self._error_sums + torch.tensor([*sums, loss.item()], dtype=torch.float64)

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
        self.log(f"{stage}_loss", sums[-1].item() / self._data()._sizes(stage).sum().item())
        for name, (count, absolute, squared) in zip(
            Values._fields, sums[:-1].view(3, 3).tolist(), strict=True
        ):
            if count:
                self.log(f"{stage}_{name}_mae", absolute / count)
                self.log(f"{stage}_{name}_rmse", (squared / count) ** 0.5, prog_bar=name != "stress")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Plain data alone. Saved hyperparameters would name code that Lightning imports unasked.
        stored = {"network": self._network_settings, "seconds_paused": self._seconds_paused}
        checkpoint["mlpot"] = json.dumps({"version": CHECKPOINT_VERSION} | stored)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = json.loads(checkpoint.get("mlpot", "{}"))
        if stored.get("version", CHECKPOINT_VERSION + 1) > CHECKPOINT_VERSION:
            raise InputError("the checkpoint is not mlpot's, or comes from a newer version")
        self._seconds_paused = stored["seconds_paused"]
        ours, theirs = self._network_settings, stored["network"]
        if ours is None and theirs is not None:
            self._add_network(theirs)
        elif ours is not None and (theirs is None or ours | {"seed": 0} != theirs | {"seed": 0}):
            raise InputError(f"the checkpoint's network is {theirs}, but these data and options give {ours}")
        if set(checkpoint["state_dict"]) != set(self.state_dict()):
            raise InputError("the checkpoint has other terms than this model: use the config that wrote it")
