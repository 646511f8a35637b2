"""The Lightning module."""

import json
import logging
import os
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, Self

import pytorch_lightning as pl
import torch
from torch import Tensor

from mlpot.compiler.policy import CompileMode, require_compile_mode
from mlpot.core.potential import Potential, differentiate
from mlpot.errors import InputError
from mlpot.serving.metrics import error_sums, mean_errors
from mlpot.serving.samples import Sample, as_values, predict
from mlpot.terms.selection import Selection
from mlpot.training.assembly import Assembly
from mlpot.training.averaging import WeightAveraging
from mlpot.training.checkpoints import (
    CheckpointFile,
    data_record,
    read_checkpoint,
    rewind_unfinished_step,
    warn_of_other_data,
)
from mlpot.training.constants import bounded_constants
from mlpot.training.data import StructureDataModule
from mlpot.training.loss import Objective, loss_of, targets_of
from mlpot.training.optimizer import Penalty, RotatedAdam
from mlpot.training.per_structure import require_potential
from mlpot.training.presets import recipe_for
from mlpot.training.ranges import network_share, record_range, warn_of_forgetting, warn_of_short_cutoffs
from mlpot.training.reference_energies import refit_zeros
from mlpot.training.runner import LossRunner
from mlpot.training.schedule import (
    EarlyAnnealing,
    energy_factor,
    local_progress,
    rate_factor,
    seconds_left,
    time_limit,
)
from mlpot.training.stopping import DIVERGED, StopSignals, TrainingStopped, describe_stop
from mlpot.training.threads import is_small, one_thread

_logger = logging.getLogger("mlpot.training")

CHECKPOINT_VERSION = 1
_FINE_TUNING_RATE = 0.2  # of the recipe's
_SOFTENINGS = (1e-3, 1e-3, 1e-3)
# Unlike CPUs find slightly different axes for the optimizer, and the ranks' weights would drift apart.
_STEPS_PER_BROADCAST = 50


def require_precision(precision: str | int | None) -> None:
    """Of Lightning's trainer. A mixed one leaves the weights in float32, and works."""
    if str(precision).startswith(("16-true", "bf16-true", "transformer-engine")):
        raise InputError(
            f"trainer.precision {precision} cannot work: weights of 16 bits or fewer are too coarse for "
            "forces and for the optimizer. Use 32-true, which is the default, or 64-true"
        )


class PotentialModule(pl.LightningModule):
    """Fits a potential to energies, forces and stresses. The result is its `potential` attribute.

    Args:
        potential: What to train, in place. Its frozen parameters stay as they are. A trained network in
            it is fine-tuned, and gives way to a larger copy if the data have new elements.
        preset: "tiny", "fast" or "accurate": a network to build from the data and add to `potential`, so
            that it learns what that misses. With no `potential`, the default is "fast"; with one, no network.
        cutoff: Of that network, in Å. By default it is chosen from the data.
        region: The atoms that the network is for, as indices from 0 or as text such as 0-8,12. By
            default all.
        region_tags: In place of `region`, the ASE tag or tags of those atoms.
        electrostatic_cutoff: In Å. With it, the network on a region also takes the potential and field of
            the other atoms' initial charges within this distance.
        freeze: Shell-style patterns for the names of parameters that are not to be trained.
        bounds: `(lower, upper)` for the parameters of formulas, by name, in place of those that they have.
        free_offsets: Give formulas a constant for each element, for labels with another zero of energy.
        atom_energies: Of free atoms, by element, in eV and with the labels' zero. Otherwise they are taken
            from frames of one atom, learned from frames of gas, or guessed from measured cohesive energies.
        learning_rate: The peak of the schedule, which falls to zero at the trainer's limit. By default
            the preset's, or a fifth of that for fine-tuning, unless that adds elements and replays data.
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
        region: list[int] | str | None = None,
        region_tags: int | list[int] | None = None,
        electrostatic_cutoff: float | None = None,
        freeze: Sequence[str] = (),
        bounds: dict[str, Any] | None = None,
        free_offsets: bool = False,
        atom_energies: dict[str, float] | None = None,
        learning_rate: float | None = None,
        regularization: float = 1.0,
        energy_weight: float = 20.0,
        forces_weight: float = 1.0,
        stress_weight: float = 0.3,
        compile: CompileMode = "auto",
    ) -> None:
        super().__init__()
        if potential is not None:
            require_potential(potential)
        selection = None if region is None and region_tags is None else Selection.of(region, region_tags)
        preset = "fast" if potential is None and preset is None else preset
        self._assembly = Assembly(
            preset, cutoff, selection, electrostatic_cutoff, freeze, free_offsets, atom_energies
        )
        self._bounds = bounds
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
        self._learning_rate, self._regularization = learning_rate, regularization
        self._compile = compile
        self._has_finished = False
        # The step that the final weights are from, once there are any.
        self.model_step = 0
        # Of the training data, and whether a checkpoint's run had others.
        self._data_record: dict[str, Any] | None = None
        self._has_other_data = False
        self._runner: LossRunner | None = None
        self._progress = self._seconds_paused = 0.0
        self._has_logged = self._is_small = False
        # Over the batches so far: the loss, and then the flattened `error_sums`.
        self._sums = torch.zeros(10, dtype=torch.float64)
        if potential is not None:
            self.potential = self._assembly.from_options(potential)

    @property
    def loss_weights(self) -> tuple[float, float, float]:
        """Of energy, forces and stress."""
        return self._loss_weights

    def setup(self, stage: str) -> None:
        require_precision(self.trainer.precision)
        data = self._data()
        self.potential = self._assembly.from_data(getattr(self, "potential", None), data, stage)
        if stage == "fit":
            self.potential = self._assembly.for_fitting(self.potential, data, self.trainer.strategy.broadcast)
            # Built now, since Lightning's own SIGTERM handler is in charge while it asks for the loaders.
            for name in ("train", "validation"):
                data.samples_of(name, self.potential)
            record_range(self.potential, data, learns_stress=self._loss_weights[2] > 0)
            self._data_record = data_record(data.splits()["train"])
            if self.trainer.is_global_zero:
                warn_of_short_cutoffs(self.potential, data)
                if self._assembly.is_fine_tuning:
                    warn_of_forgetting(self.potential, data)
        self._plan_batches(data)

    def _plan_batches(self, data: StructureDataModule) -> None:
        """The recipe counts only the atoms that the network sees."""
        sizes, share = data.epoch_sizes(), network_share(self.potential, data)
        self._frame_size, self._learned_atoms = float(sizes.mean()), round(share * sizes.sum().item())
        _, seconds = time_limit(self.trainer) or (0, 0)
        recipe = recipe_for(self.potential.terms)
        threads = torch.get_num_threads() if self.trainer.strategy.root_device.type == "cpu" else None
        atoms = recipe.batch_for(seconds, threads, share * self._frame_size)
        # Machines may differ in their threads, but every rank must cut an epoch alike.
        data.atoms_per_batch = self.trainer.strategy.broadcast(round(atoms / share))
        self._batch_atoms = data.batch_size * self._frame_size if data.batch_size else data.atoms_per_batch

    def _data(self) -> StructureDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, StructureDataModule):
            raise InputError("a PotentialModule needs a StructureDataModule: pass one as `datamodule`")
        return data

    def _objective(self, progress: float, atoms: float) -> Objective:
        """For a loss that is a mean over `atoms` atoms, in frames of the training data's mean size."""
        energy, forces, stress = (weight / atoms for weight in self._loss_weights)
        weights = energy * energy_factor(progress) * self._frame_size, forces, stress * self._frame_size
        return Objective(weights, _SOFTENINGS)

    def configure_callbacks(self) -> list[pl.Callback]:
        if self.trainer.state.fn != "fit":
            return []
        self._averaging, self._annealing = WeightAveraging(self), EarlyAnnealing()
        self._signals = StopSignals()
        self.checkpoint_file, self.model_step = CheckpointFile(), 0
        self._has_finished = self._has_other_data = False
        return [self._averaging, self._signals, self._annealing]

    def configure_optimizers(self) -> RotatedAdam:
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError(
                "there is nothing to train: add a preset, name parameters in `trainable`, or freeze fewer"
            )
        recipe, is_fine_tuning = recipe_for(self.potential.terms), self._assembly.is_fine_tuning
        strength = self._regularization * recipe.penalty_for(self._learned_atoms)
        # A new element has all to learn, and replayed frames hold the old ones in place.
        is_gentle = is_fine_tuning and not (
            self._assembly.new_elements and len(self._data().parts_of("train")) > 1
        )
        return RotatedAdam(
            self.potential,
            self._learning_rate or recipe.learning_rate * (_FINE_TUNING_RATE if is_gentle else 1),
            Penalty(strength, from_start=is_fine_tuning),
            bounded_constants(self.potential, self._bounds),
        )

    def on_train_start(self) -> None:
        if self._has_other_data:
            # Errors on the old data say nothing of which weights suit the new.
            self._averaging.forget_best()
            self._annealing.forget_best()
        self._has_logged = False
        subject = self._assembly.summary(self.potential)
        _logger.info("%s, about %.0f atoms per batch", subject, self._batch_atoms)
        # A checkpoint brings back its own rate, which may be the one that diverged.
        for group in self.trainer.optimizers[0].param_groups if self._learning_rate else ():
            group["peak_lr"] = self._learning_rate
        compile_seconds = recipe_for(self.potential.terms).build_seconds
        self._runner = LossRunner(
            self.potential, self._compile, compile_seconds, partial(seconds_left, self.trainer)
        )

    def on_train_batch_start(self, batch: Sample, batch_idx: int) -> None:
        # The first process's progress: clocks differ between processes, and their weights must not.
        scheduled = self.trainer.strategy.broadcast(local_progress(self.trainer, self._seconds_paused))
        self._progress = self._annealing.progress(self.global_step, scheduled)
        factor = rate_factor(self._progress)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = factor * group.setdefault("peak_lr", group["lr"])
        if self.trainer.world_size > 1 and self.global_step % _STEPS_PER_BROADCAST == 0:
            for parameter in self.parameters():
                torch.distributed.broadcast(parameter.data, 0)

    def training_step(self, sample: Sample, batch_idx: int) -> Tensor:
        assert self._runner is not None
        before, self._is_small = self._runner.seconds_compiling, is_small(self.potential, sample)
        compute = partial(self._runner, sample, self._objective(self._progress, self._batch_atoms))
        loss = self._signals.loss_or_cause(self.trainer, compute, self._runner.will_compile)
        self._seconds_paused += self._runner.seconds_compiling - before
        if isinstance(loss, int):
            self._stop(loss)
        # Logging takes as long as the optimizer's step, and waits for the device.
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not self._has_logged or (every and (self.global_step + 1) % every == 0):
            self._has_logged, rate = True, self.trainer.optimizers[0].param_groups[0]["lr"]
            # On the host, since Lightning reads a logged value again at every later step.
            self.log("train_loss", loss.detach().cpu(), prog_bar=True, batch_size=len(sample.labels.energy))
            self.log("learning_rate", rate, batch_size=1)
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with one_thread(self._is_small):
            super().backward(loss, *args, **kwargs)

    def write_checkpoint(self) -> None:
        """The run's latest, unless a loss that was not finite has yet to stop the run."""
        self._stop_if_diverged()
        self.checkpoint_file.write(self.trainer)

    def _stop_if_diverged(self) -> None:
        if self._signals.diverged_at() is not None:
            self._stop(DIVERGED)

    def _stop(self, cause: int) -> NoReturn:
        """On all ranks at once, before the step has changed anything."""
        step = self.global_step if (earlier := self._signals.diverged_at()) is None else earlier
        safe_step = min(step, self._averaging.retreat()) if cause == DIVERGED else step
        checkpoint = self.checkpoint_file.write(self.trainer) if step else None
        model_step = min(safe_step, self.finish())
        raise TrainingStopped(describe_stop(cause, step), model_step, checkpoint, self.potential)

    def finish(self) -> int:
        """Give the potential its final weights, if it lacks them. Returns the step that they are from."""
        if not self._has_finished:
            self._runner, self._has_finished = None, True
            self.model_step = self._averaging.finish(self.global_step)
            # Noisy steps never quite remove the mean energy error of each element.
            refit_zeros(self.potential, self._data(), self._assembly.atom_energies)
        return self.model_step

    def on_train_end(self) -> None:
        self._stop_if_diverged()
        if (step := self.finish()) < self.global_step:
            _logger.info("Keeping the weights of step %d, which were clearly better than the last", step)

    def on_fit_end(self) -> None:
        # Lightning skips the loop and its hooks on resuming a run that has already reached its limit.
        if not self._has_finished and self.global_step:
            self.on_train_end()

    def validation_step(self, sample: Sample, batch_idx: int) -> None:
        batch, has_stress = sample.batch, self.potential.has_stress
        with one_thread(is_small(self.potential, sample)):
            found = (
                self._runner.results(sample)
                if self._runner
                else differentiate(self.potential.terms, batch, sample.known)
            )
            loss = loss_of(found, batch, targets_of(sample, self._objective(1.0, 1.0), has_stress))
            errors = error_sums(sample.labels, as_values(found, batch, has_stress))
        self._sums = self._sums + torch.cat([loss.detach().cpu()[None], errors.flatten()])

    def test_step(self, sample: Sample, batch_idx: int) -> None:
        self.validation_step(sample, batch_idx)

    def predict_step(self, sample: Sample, batch_idx: int) -> dict[str, Tensor]:
        """Energy (structures,) in eV, forces (atoms, 3), and stress (structures, 6), NaN where undefined."""
        energy, forces, stress = predict(self.potential, sample.batch, sample.known)
        sizes = sample.batch.structure_index.bincount()
        return {"energy": energy * sizes, "forces": forces, "stress": stress}

    def on_validation_epoch_end(self) -> None:
        self._log_errors("validation")

    def on_test_epoch_end(self) -> None:
        self._log_errors("test")

    def _log_errors(self, stage: str) -> None:
        sums = self.trainer.strategy.reduce(self._sums.to(self.device), reduce_op="sum")
        self._sums = torch.zeros_like(self._sums)
        loss = sums[0].item() / self._data().splits()[stage].sizes.sum().item()
        for name, value in ({"loss": loss} | mean_errors(sums[1:].view(3, 3))).items():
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
        stored = self._assembly.stored(self.potential) | {
            "seconds_paused": self._seconds_paused,
            "data": self._data_record,
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
        }
        rewind_unfinished_step(checkpoint)
        checkpoint["mlpot"] = json.dumps({"version": CHECKPOINT_VERSION} | stored)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = json.loads(checkpoint.get("mlpot", "{}"))
        if stored.get("version", CHECKPOINT_VERSION + 1) > CHECKPOINT_VERSION:
            raise InputError("the checkpoint is not mlpot's, or comes from a newer version")
        self._seconds_paused = stored["seconds_paused"]
        if self._trainer is not None and self.trainer.state.fn == "fit":
            self._compare_runs(stored)
        self.potential = self._assembly.from_checkpoint(
            getattr(self, "potential", None), stored, has_data=self._trainer is not None
        )
        shapes = [
            {k: v.shape for k, v in state.items()} for state in (checkpoint["state_dict"], self.state_dict())
        ]
        if shapes[0] != shapes[1]:
            raise InputError("the checkpoint has other terms than this model: use the config that wrote it")

    def _compare_runs(self, stored: dict[str, Any]) -> None:
        """This one, and that of the checkpoint that it resumes, which may have no record of its data."""
        theirs, ours, path = stored.get("data"), self._data_record, str(self.trainer.ckpt_path)
        self._has_other_data = theirs not in (None, ours)
        if not self.trainer.is_global_zero:
            return
        if theirs and ours and self._has_other_data:
            warn_of_other_data(theirs, ours)
        job = os.environ.get("SLURM_JOB_ID")
        if job and job != stored.get("slurm_job") and os.path.basename(path).startswith("hpc_ckpt_"):
            # Under SLURM, `Trainer.fit` takes up such a file unasked.
            warnings.warn(f"training resumes from {path}, which another SLURM job left", stacklevel=1)
