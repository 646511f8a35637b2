"""`mlpot fit` with the variables that sbatch, srun and torchrun set."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

import mlpot
from mlpot.cli.fit import FitCLI
from mlpot.errors import InputError
from mlpot.training import PotentialModule, StructureDataModule
from tests.cli.helpers import callback, fit
from tests.helpers import ROOT, quiet_trainer
from tests.training.helpers import LOOPBACK

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("among_dimers"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def sbatch(tasks, nodes=1, **others):
    own = {"JOB_NAME": "job", "JOB_ID": 4321, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    own |= {"NTASKS": tasks, "NNODES": nodes} | others
    return {f"SLURM_{name}": str(value) for name, value in own.items()}


def srun(tasks, nodes, layout, **others):
    step = {"STEP_ID": 0, "STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes, "STEP_TASKS_PER_NODE": layout}
    return sbatch(tasks, nodes, **step | others)


def torchrun(processes, per_node):
    counts = {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(per_node)}
    return {"TORCHELASTIC_RUN_ID": "none", "RANK": "0", "LOCAL_RANK": "0"} | counts


@pytest.fixture
def within(monkeypatch):
    def enter(variables):
        for name, value in (variables | LOOPBACK).items():
            monkeypatch.setenv(name, value)

    return enter


def trainer_for(options):
    """Nothing is started or connected before `fit`."""
    return FitCLI(["--data.train", "train.xyz", "--trainer.accelerator", "cpu", *options.split()]).trainer


@pytest.mark.parametrize(
    ("variables", "options", "processes", "are_running"),
    [
        (sbatch(1), "--trainer.devices 2", 2, False),
        (srun(4, 2, "2(x2)"), "", 4, True),
        (srun(2, 1, "2", JOB_NAME="interactive", NTASKS_PER_NODE=8), "--trainer.devices auto", 2, True),
        (srun(4, 1, "4", STEP_ID=4294967290), "--trainer.devices 2", 2, False),
        (srun(2, 2, "1(x2)") | torchrun(6, 3), "", 6, True),
    ],
)
def test_the_counts_are_the_launchers(within, variables, options, processes, are_running):
    within(variables)
    trainer = trainer_for(options)
    assert trainer.world_size == trainer.num_devices * trainer.num_nodes == processes
    assert trainer.strategy.cluster_environment.creates_processes_externally is are_running
    assert os.environ["SLURM_JOB_NAME"] == variables["SLURM_JOB_NAME"]


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        (srun(5, 2, "3,2"), "", "unevenly"),
        (srun(4, 2, "3,1"), "", "unevenly"),
        (torchrun(2, 2), "--trainer.devices 1", "torchrun has started 2 .* but trainer.devices is 1"),
        (sbatch(2, 2), "--trainer.num_nodes 2", "nothing starts the command on the other nodes"),
    ],
)
def test_what_would_hang_or_train_twice_is_refused(within, variables, options, message):
    within(variables)
    with pytest.raises(InputError, match=message):
        trainer_for(options)


class Requeue(pl.Callback):
    """Once only: the signal before a job's time is up, and then its end."""

    def on_train_batch_start(self, trainer, *arguments):
        with Path("steps").open("a") as steps:
            steps.write(str(trainer.global_step))
        if trainer.global_step == 2 and not Path("requeued").exists():
            signal.raise_signal(signal.SIGUSR1)
            raise SystemExit


def test_a_batch_job_trains_alone_and_resumes_only_its_own_requeued_run(within, monkeypatch, capsys):
    def steps_of(*arguments):
        Path("steps").write_text("")
        fit(*callback("tests.cli.test_clusters.Requeue"), *arguments, steps=4)
        return Path("steps").read_text()

    def scontrol(command):
        Path("requeued").write_text(" ".join(command))
        return 0

    monkeypatch.setattr("pytorch_lightning.trainer.connectors.signal_connector.call", scontrol)
    within(sbatch(4))
    assert steps_of() == "012" and Path("requeued").read_text() == "scontrol requeue 4321"
    assert "has 4 tasks, but the command was not started by srun" in capsys.readouterr().err
    assert steps_of() == "23"
    assert steps_of("--output", "another_run.mlpot") == "0123"
    within(sbatch(1, JOB_ID=4322))
    assert steps_of() == "0123"
    assert "hpc_ckpt_1.ckpt is from another job or run" in capsys.readouterr().err
    # From Python the trainer is the user's own, and Lightning has its way.
    with pytest.warns(UserWarning, match="hpc_ckpt_1.ckpt, which another SLURM job left"):
        quiet_trainer(max_steps=3).fit(PotentialModule(compile=False), StructureDataModule("train.xyz"))


class Weights(pl.Callback):
    def on_train_end(self, trainer, module):
        torch.save(module.potential.readout.data, f"{trainer.global_rank}_of_{trainer.world_size}.pt")


def run_task(rank):
    os.environ.update(srun(2, 1, "2", PROCID=rank, LOCALID=rank))
    options = "--trainer.logger", "false", "--trainer.accelerator", "cpu"
    assert fit(*options, "--output", f"{rank}.mlpot") == 1
    assert fit(*options, *callback("tests.cli.test_clusters.Weights")) == 0
    torch.distributed.barrier()


def test_two_tasks_of_srun_train_one_model_though_no_checkpoint_can_be_written():
    with socket.create_server((LOOPBACK["MASTER_ADDR"], 0)) as probe:
        variables = LOOPBACK | {"MASTER_PORT": str(probe.getsockname()[1]), "PYTHONPATH": str(ROOT)}
    Path("checkpoints").write_text("a file where the folder should be")
    command = [sys.executable, "-m", "tests.cli.test_clusters"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("were given different outputs") == 2
    assert done.stdout.count("Saved the model") == done.stderr.count("cannot write the checkpoint") == 1
    assert torch.equal(torch.load("0_of_2.pt"), torch.load("1_of_2.pt"))
    assert [mlpot.load(path).elements for path in Path().glob("*.mlpot")] == [(1,)]


if __name__ == "__main__":
    # Forked, since importing takes longer than all else.
    fork = multiprocessing.get_context("fork")
    tasks = [fork.Process(target=run_task, args=[rank]) for rank in range(2)]
    for task in tasks:
        task.start()
    for task in tasks:
        task.join(60)
    for task in tasks:
        task.kill()
    sys.exit(any(task.exitcode != 0 for task in tasks))
