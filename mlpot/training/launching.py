"""The trainer of a run, with as many processes as a launcher has started, and what SLURM means for it.

Lightning takes any SLURM job for one whose tasks are all running, though in a batch script only `srun`
starts them. It also resumes any hpc_ckpt_*.ckpt that it finds there, whichever job left it.
"""

import hashlib
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from mlpot.errors import InputError
from mlpot.training.cadence import LatestCheckpoint, StepCadence
from mlpot.training.checkpoints import read_checkpoint
from mlpot.training.logs import MetricsLog
from mlpot.training.module import require_precision
from mlpot.training.progress import NoProfiler, RunProgressBar

# Of all ranks and of those on this node: Open MPI's, then MPICH's and Intel MPI's.
_MPI_COUNTS = (("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), ("PMI_SIZE", "MPI_LOCALNRANKS"))
# From here up, SLURM numbers what is no step of `srun`, such as the shell of `salloc`.
_SPECIAL_STEPS = 0xFFFFFFF0


def trainer_defaults() -> dict[str, Any]:
    """Where they differ from Lightning's."""
    launch = current_launch()
    return {
        # Not "auto", which picks Apple's MPS, where there is no float64 for the positions.
        "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
        "devices": launch.per_node if launch else 1,
        "num_nodes": launch.nodes if launch else 1,
        "check_val_every_n_epoch": None,
        "num_sanity_val_steps": 0,
        "enable_model_summary": False,
    }


def new_trainer(**options: Any) -> pl.Trainer:
    """From Lightning's arguments, with mlpot's own callbacks wherever they leave room for them."""
    options, launch = trainer_defaults() | options, current_launch()
    require_precision(options.get("precision"))
    if launch and str(options["devices"]) in ("auto", "-1"):
        options["devices"] = launch.per_node
    callbacks, plugins = (_as_list(options.get(name)) for name in ("callbacks", "plugins"))
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if options.get("enable_progress_bar") is not False and not has_bar:
        callbacks.append(RunProgressBar())
    if options["check_val_every_n_epoch"] is None:
        if (interval := options.get("val_check_interval")) is None:
            callbacks.append(StepCadence())
        elif isinstance(interval, float):
            # Lightning takes a share of an epoch only along with a count of epochs.
            options["check_val_every_n_epoch"] = 1
    if options.get("enable_checkpointing") is not False and not options.get("barebones"):
        callbacks.append(LatestCheckpoint())
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        plugins += _as_list(_cluster_environment(launch))
    options.update(callbacks=callbacks, plugins=plugins)
    with without_slurm_detection():
        trainer = pl.Trainer(**options)
        _require_counts(trainer, launch)
    if options.get("profiler") is None:
        trainer.profiler = NoProfiler()  # type: ignore[attr-defined]
    is_default = options.get("logger") in (None, True) and isinstance(trainer.logger, CSVLogger)
    if is_default and trainer.is_global_zero:
        trainer.logger = MetricsLog.in_new_folder(trainer.default_root_dir)
    return trainer


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


class Launch(NamedTuple):
    """Processes that are already running, each with the same command."""

    launcher: str
    per_node: int
    nodes: int


def current_launch() -> Launch | None:
    """None if this process is alone, and free to start others."""
    # The innermost launcher counts, and either of the first two may itself run under srun.
    if TorchElasticEnvironment.detect():
        processes = _count("WORLD_SIZE")
        return _even_launch("torchrun", processes, _count("LOCAL_WORLD_SIZE", processes))
    for everywhere, here in _MPI_COUNTS:
        if here in os.environ:
            if _count(everywhere) == 1:
                return None
            if not MPIEnvironment.detect():
                raise InputError("under mpirun, the ranks need mpi4py: install it, or use srun or torchrun")
            return _even_launch("mpirun", _count(everywhere), _count(here))
    if not _is_srun_task() or (tasks := _count("SLURM_STEP_NUM_TASKS", _count("SLURM_NTASKS"))) == 1:
        return None
    # Such as "4(x2)", or "3,2".
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    counts = {int(count) for count in re.findall(r"(?:^|,)(\d+)", layout)}
    nodes = _count("SLURM_STEP_NUM_NODES", _count("SLURM_NNODES"))
    if len(counts) > 1 or tasks % nodes:
        raise InputError(
            f"srun has spread {tasks} tasks unevenly over {nodes} nodes: ask for them with --ntasks-per-node"
        )
    return Launch("srun", tasks // nodes, nodes)


def _count(variable: str, default: int = 1) -> int:
    return int(os.environ.get(variable) or default)


def _even_launch(launcher: str, processes: int, per_node: int) -> Launch:
    if processes % per_node:
        raise InputError(f"{launcher} must start the same number of processes on each node")
    return Launch(launcher, per_node, processes // per_node)


def _is_srun_task() -> bool:
    if _count("SLURM_STEP_ID", _SPECIAL_STEPS) >= _SPECIAL_STEPS:
        return False
    if "SLURM_PTY_PORT" in os.environ:
        # What is typed into the shell of `srun --pty` runs once. The tasks of a further srun inherit the
        # variable, but have no terminal.
        with suppress(OSError), open(os.ctermid(), "rb", buffering=0):
            return False
    return True


class _Slurm(SLURMEnvironment):
    """Without Lightning's checks, which read the counts of the job and not those of the step."""

    @staticmethod
    def _validate_srun_used() -> None: ...

    @staticmethod
    def _validate_srun_variables() -> None: ...

    def validate_settings(self, num_devices: int, num_nodes: int) -> None: ...


class _SrunTasks(_Slurm):
    @property
    def main_address(self) -> str:
        nodes = os.environ.get("SLURM_STEP_NODELIST")
        if nodes is None or "MASTER_ADDR" in os.environ:
            return super().main_address
        return self.resolve_root_node_address(nodes)

    @property
    def main_port(self) -> int:
        # Two steps of one job may run on a node at once, and so may jobs with successive numbers.
        own = 15000 + (_count("SLURM_JOB_ID") + 101 * _count("SLURM_STEP_ID")) % 10000
        return _count("MASTER_PORT", own)

    def world_size(self) -> int:
        return _count("SLURM_STEP_NUM_TASKS", _count("SLURM_NTASKS"))


class _OneTask(LightningEnvironment, _Slurm):
    """Starts its own processes, as outside SLURM, but can still be requeued."""


def _cluster_environment(launch: Launch | None) -> ClusterEnvironment | None:
    """For the trainer's plugins. None where Lightning's own choice is right."""
    if launch is not None:
        return _SrunTasks() if launch.launcher == "srun" else None
    is_batch_job = SLURMEnvironment.job_name() not in ("bash", "interactive")
    return _OneTask() if "SLURM_NTASKS" in os.environ and is_batch_job else None


@contextmanager
def without_slurm_detection() -> Iterator[None]:
    """Lightning leaves alone a job that has this name."""
    name = os.environ.get("SLURM_JOB_NAME")
    if "SLURM_NTASKS" in os.environ:
        os.environ["SLURM_JOB_NAME"] = "interactive"
    try:
        yield
    finally:
        os.environ.pop("SLURM_JOB_NAME", None)
        os.environ.update({} if name is None else {"SLURM_JOB_NAME": name})


def _require_counts(trainer: pl.Trainer, launch: Launch | None) -> None:
    """Raise unless the trainer expects just the processes that there will be: it would wait for others."""
    devices, nodes = trainer.num_devices, trainer.num_nodes
    if launch is not None:
        if (devices, nodes, trainer.world_size) != (*launch[1:], launch.per_node * launch.nodes):
            raise InputError(
                f"{launch.launcher} has started {launch.per_node} process(es) on each of {launch.nodes} "
                f"node(s), but trainer.devices is {devices} and trainer.num_nodes is {nodes}: leave both out "
                "of the command and the config, and they follow the launcher"
            )
        return
    environment = getattr(trainer.strategy, "cluster_environment", None)
    is_in_job = "SLURM_JOB_ID" in os.environ
    if isinstance(environment, SLURMEnvironment):
        if not isinstance(environment, _OneTask) and (trainer.world_size, devices * nodes) != (1, 1):
            raise InputError("a SLURMEnvironment among trainer.plugins needs srun to start the processes")
        # SLURM's signal would reach only the first process, and a checkpoint takes all of them.
        environment.auto_requeue &= trainer.world_size == 1
    needed = ["MASTER_PORT", "NODE_RANK"][: 1 + is_in_job]
    if nodes > 1 and isinstance(environment, LightningEnvironment) and not os.environ.keys() >= {*needed}:
        raise InputError(
            f"trainer.num_nodes is {nodes}, but nothing starts the command on the other nodes: use srun or "
            "torchrun, or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each"
        )
    if trainer.world_size == 1 and not _is_srun_task() and (tasks := _count("SLURM_NTASKS")) > 1:
        warnings.warn(
            f"this SLURM job has {tasks} tasks, but the command was not started by srun, so it trains in one "
            "process on one node. Put srun before it to use all tasks",
            stacklevel=2,
        )


class Job(pl.Callback):
    """Marks checkpoints with the SLURM job and the run, so that a requeued job finds its own and no other.

    Args:
        settings: Any text that tells this run from the others of its job. With none, it is never resumed.
        output: The model file, if any, which all ranks must agree on.
    """

    def __init__(self, settings: str, output: object) -> None:
        job = os.environ.get("SLURM_JOB_ID")
        self._mark = job and settings and f"{job} {hashlib.sha256(settings.encode()).hexdigest()}"
        self._output = str(output)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        agrees = trainer.strategy.broadcast(self._output) == self._output
        if not trainer.strategy.reduce_boolean_decision(agrees):
            raise InputError(
                "the processes that one launcher starts train one model together, but these were given "
                "different outputs. Start each separate run by itself, as with `srun --ntasks 1`"
            )

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._mark:
            checkpoint["mlpot_job"] = self._mark

    def requeued_checkpoint(self, trainer: pl.Trainer) -> Path | None:
        """The last one that Lightning wrote for this very run before it was requeued."""
        if not self._mark:
            return None
        found = Path(trainer.default_root_dir).glob("hpc_ckpt_*.ckpt")
        newest_first = sorted(found, key=lambda path: (len(path.name), path.name), reverse=True)
        for path in newest_first:
            with suppress(InputError):
                if read_checkpoint(path).get("mlpot_job") == self._mark:
                    return path
        if newest_first and trainer.is_global_zero:
            warnings.warn(
                f"{newest_first[0]} is from another job or run, so training starts anew. "
                "To resume from it, give it as --ckpt_path",
                stacklevel=2,
            )
        return None
