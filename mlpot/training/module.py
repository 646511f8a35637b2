"""The Lightning module."""

import json
import logging
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, Self

import pytorch_lightning as pl
import torch
from torch import Tensor

from mlpot.datasets.samples import Sample, predict
from mlpot.errors import InputError
from mlpot.networks.base import Network
from mlpot.potential import Potential
from mlpot.serving import CompileMode, require_compile_mode
from mlpot.training.averaging import WeightAveraging
from mlpot.training.calibration import calibrate, recalibrate, refit_offsets
from mlpot.training.checkpoints import read_checkpoint, rewind_unfinished_step, write_checkpoint
from mlpot.training.data import StructureDataModule
from mlpot.training.fine_tuning import covering, freeze_matching, is_calibrated, last_network
from mlpot.training.loss import Objective
from mlpot.training.metrics import error_sums, metrics_of, no_errors
from mlpot.training.optimizer import Penalty, RotatedAdam
from mlpot.training.presets import choose_cutoff, preset_named, recipe_for
from mlpot.training.runner import LossRunner
from mlpot.training.schedule import energy_factor, rate_factor, run_progress, seconds_left, time_limit
from mlpot.training.stopping import DIVERGED, StopSignals, TrainingStopped, describe_stop

_logger = logging.getLogger("mlpot.training")

CHECKPOINT_VERSION = 1
_FINE_TUNING_RATE = 0.2  # of the recipe's
_SOFTENINGS = (1e-3, 1e-3, 1e-3)
# Unlike CPUs find slightly different axes for the optimizer, and the ranks' weights would drift apart.
_STEPS_PER_BROADCAST = 50


class PotentialModule(pl.LightningModule):
    """Fits a potential to energies, forces and stresses. The result is its `potential` attribute.

    Args:
        potential: What to train, in place. Its frozen parameters stay as they are. A trained network in
            it is fine-tuned, and gives way to a larger copy if the data have new elements.
        preset: "fast" or "accurate": a network to build from the data and add to `potential`, so that it
            learns what that misses. With no `potential`, the default is "fast"; with one, no network.
        cutoff: Of that network, in Å. By default it is chosen from the data.
        freeze: Shell-style patterns for the names of parameters that are not to be trained.
        learning_rate: The peak of the schedule, which falls to zero at the trainer's limit. By default
            the preset's, or a fifth of that for fine-tuning.
        regularization: A factor on the preset's penalty for large weights; in fine-tuning, for changed ones.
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
        freeze: Sequence[str] = (),
        learning_rate: float | None = None,
        regularization: float = 1.0,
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
            all(weight >= 0 for weight in (regularization, *self._loss_weights)) and any(self._loss_weights)
        ):
            raise InputError(
                "neither regularization nor a weight may be negative, and one loss weight must be above zero"
            )
        self._cutoff, self._learning_rate, self._regularization = cutoff, learning_rate, regularization
        self._compile, self._freeze = compile, [freeze] if isinstance(freeze, str) else list(freeze)
        self._is_fine_tuning = self._has_started = self._has_finished = False
        # The preset's name and its network's arguments, once that is built.
        self._network_settings: dict[str, Any] | None = None
        self._runner: LossRunner | None = None
        self._progress = self._seconds_paused = 0.0
        self._error_sums = no_errors()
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
        elif self._preset is None and stage == "fit":
            self._adapt_network()
        if stage == "fit":
            freeze_matching(self.potential, self._freeze)
            # Built now, since Lightning's own SIGTERM handler is in charge while it asks for the loaders.
            for name in ("train", "validation"):
                data._samples_of(name, self.potential)
        limit, self._mean_size = time_limit(self.trainer), float(data._sizes("train").mean())
        atoms = recipe_for(self.potential.terms).batch_for(
            limit[1] if limit else 0, torch.get_num_threads(), self._mean_size
        )
        # Machines may differ in their threads, but every rank must cut an epoch alike.
        data._atoms_per_batch = self.trainer.strategy.broadcast(atoms)
        self._batch_atoms = data._batch_size * self._mean_size if data._batch_size else data._atoms_per_batch

    def _adapt_network(self) -> None:
        if (given := last_network(self.potential)) is None:
            return
        elements, self._is_fine_tuning = self._data()._elements(), is_calibrated(given)
        self.potential = covering(self.potential, elements)
        network = last_network(self.potential) or given
        if self._is_fine_tuning:
            new = sorted(set(elements).difference(given.elements or ()))
            recalibrate(network, self.potential, self._representatives(), new)
        else:
            calibrate(network, self.potential, self._representatives())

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

    def configure_callbacks(self) -> list[pl.Callback]:
        if self.trainer.state.fn != "fit":
            return []
        self._averaging, self._signals = WeightAveraging(self), StopSignals()
        self._has_started = self._has_finished = False
        return [self._averaging, self._signals]

    def configure_optimizers(self) -> RotatedAdam:
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError(
                "there is nothing to train: add a preset, name parameters in `trainable`, or freeze fewer"
            )
        recipe = recipe_for(self.potential.terms)
        strength = self._regularization * recipe.penalty_for(self._data()._sizes("train").sum().item())
        return RotatedAdam(
            self.potential,
            self._learning_rate or recipe.learning_rate * (_FINE_TUNING_RATE if self._is_fine_tuning else 1),
            Penalty(strength, from_start=self._is_fine_tuning),
        )

    def on_train_start(self) -> None:
        self._has_started = True
        _logger.info(self._summary())
        # A checkpoint brings back its own rate, which may be the one that diverged.
        for group in self.trainer.optimizers[0].param_groups if self._learning_rate else ():
            group["peak_lr"] = self._learning_rate
        compile_seconds = recipe_for(self.potential.terms).compile_seconds
        self._runner = LossRunner(
            self.potential, self._compile, compile_seconds, partial(seconds_left, self.trainer)
        )

    def _summary(self) -> str:
        network = last_network(self.potential)
        subject = f"preset {self._preset}" if self._preset else (network or self.potential.terms[-1])._label
        cutoff = (network or self.potential).cutoff
        count = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
        return (
            f"{'Fine-tuning' if self._is_fine_tuning else 'Training'} {subject}: "
            + (f"cutoff {cutoff:g} Å, " if cutoff else "")
            + f"{count:,} parameters, about {self._batch_atoms:.0f} atoms per batch"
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
        compute = partial(self._runner, sample, self._objective(self._progress, self._batch_atoms))
        loss = self._signals.attempt(self.trainer, compute, self._runner.will_compile)
        self._seconds_paused += self._runner.seconds_compiling - before
        if isinstance(loss, int):
            self._stop(loss)
        # Logging at every step would take a tenth of a compiled one.
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not batch_idx or (every and (self.global_step + 1) % every == 0):
            self.log("train_loss", loss, prog_bar=True, batch_size=len(sample.labels.energy))
            self.log("learning_rate", self.trainer.optimizers[0].param_groups[0]["lr"], batch_size=1)
        return loss

    def _stop(self, cause: int) -> NoReturn:
        """On all ranks at once, before the step has changed anything."""
        safe_step = self._averaging.retreat() if cause == DIVERGED else self.global_step
        checkpoint = write_checkpoint(self.trainer) if self.global_step else None
        model_step = min(safe_step, self._finish())
        raise TrainingStopped(describe_stop(cause, self.global_step), model_step, checkpoint)

    def _finish(self) -> int:
        """Returns the step that the final weights are from."""
        self._runner, self._has_finished = None, True
        step = self._averaging.finish(self.global_step)
        if (network := last_network(self.potential)) is not None:
            refit_offsets(network, self.potential, self._representatives())
        return step

    def on_train_end(self) -> None:
        if (step := self._finish()) < self.global_step:
            _logger.info("Keeping the weights of step %d, which were clearly better than the last", step)

    def on_fit_end(self) -> None:
        # Lightning skips the loop and its hooks on resuming a run that has already reached its limit.
        if not self._has_finished and self.global_step:
            self.on_train_end()

    def validation_step(self, sample: Sample, batch_idx: int) -> None:
        self._error_sums = self._error_sums + error_sums(self.potential, sample, self._objective(1.0, 1.0))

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
        self._error_sums = no_errors()
        for name, value in metrics_of(sums, self._data()._sizes(stage).sum().item()).items():
            self.log(f"{stage}_{name}", value, prog_bar=name in ("energy_rmse", "forces_rmse"))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | os.PathLike[str], *, trust_code: bool = False, **arguments: Any
    ) -> Self:
        """With the checkpoint's raw weights, on the CPU. `arguments` are the constructor's, as in that run.

        Lightning's own would import the classes that a checkpoint's hyperparameters name.
        """
        checkpoint = read_checkpoint(checkpoint_path, trust_code=trust_code)
        module = cls(**{k: v for k, v in arguments.items() if k not in ("weights_only", "map_location")})
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        return module

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Plain data alone. Saved hyperparameters would name code that Lightning imports unasked.
        stored: dict[str, Any] = {"network": self._network_settings, "seconds_paused": self._seconds_paused}
        stored["elements"] = (last_network(self.potential) or self.potential).elements
        rewind_unfinished_step(checkpoint)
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
        elif not hasattr(self, "potential"):
            raise InputError("the checkpoint's run started from a potential: give that as `potential`")
        elif self._trainer is None:
            self.potential = covering(self.potential, stored.get("elements") or ())
        shapes = [
            {k: v.shape for k, v in state.items()} for state in (checkpoint["state_dict"], self.state_dict())
        ]
        if shapes[0] != shapes[1]:
            raise InputError("the checkpoint has other terms than this model: use the config that wrote it")
