"""Two processes on loopback. One pair runs every case, since starting them is what takes the time."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from ase.calculators.singlepoint import SinglePointCalculator

import mlpot
from mlpot.compiler import inductor
from mlpot.training import PotentialModule, StructureDataModule, TrainingStopped
from tests.helpers import (
    ETHANOL_TEST,
    ROOT,
    Gaussians,
    evaluate,
    morse_pair,
    network,
    quiet_trainer,
    silicon_carbide,
)
from tests.training.helpers import LOOPBACK, Mishap, tensors_in

pytestmark = pytest.mark.slow

# The schedule starts at zero, so the first step changes no weight. The other two do.
THREE_STEPS = {"max_steps": 3, "terms": True}
MISHAPS = [("SIGINT", 0), ("SIGTERM", 1), ("NaN", 1)]


def unequal_frames():
    """The largest goes to a rank of its own, which thus has no stress labels."""
    frames = [
        silicon_carbide((2, 1, 1)),
        silicon_carbide(seed=1)[:5],
        silicon_carbide(seed=2),
        silicon_carbide()[:2],
    ]
    for index, atoms in enumerate(frames):
        results = evaluate(morse_pair(), atoms)
        names = ["energy", "forces", "stress"][: 3 if index else 2]
        atoms.calc = SinglePointCalculator(atoms, **{name: results[name] for name in names})
    return frames


class Record(pl.Callback):
    def __init__(self):
        self.gradients, self.rates, self.updates = [], [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append([parameter.grad.clone() for parameter in module.parameters()])
        self.rates.append(optimizer.param_groups[0]["lr"])
        self.before = [parameter.detach().clone() for parameter in module.parameters()]

    def on_train_batch_end(self, trainer, module, *arguments):
        self.updates.append(
            [p.detach() - old for p, old in zip(module.parameters(), self.before, strict=True)]
        )


def other_terms():
    """One for each of the optimizer's other rules. The torch model has a weight that it never uses."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Gaussians(4.0)
    model.unused = torch.nn.Parameter(torch.ones(2))
    return morse_pair(params={"depth": 0.5}, trainable=["depth"]) + model.double()


def fit(ranks, *callbacks, compile=False, terms=False, **options):
    """Each step takes all the frames."""
    model = other_terms() + network().double() if terms else network().double()
    module, frames, record = PotentialModule(model, compile=compile), unequal_frames(), Record()
    options |= {"devices": 2, "strategy": "ddp"} if ranks == 2 else {}
    trainer, stop = quiet_trainer(callbacks=[record, *callbacks], **options), None
    try:
        trainer.fit(module, StructureDataModule(frames, frames[:3], batch_size=4 // ranks))
    except TrainingStopped as error:
        stop = str(error)
    metrics = {name: value for name, value in trainer.callback_metrics.items() if "validation" in name}
    return {
        "gradients": record.gradients,
        "updates": record.updates,
        "rates": record.rates,
        "weights": module.state_dict(),
        "metrics": metrics,
        "stop": stop,
    }


def run_rank(folder):
    inductor._build = lambda trace, **_: trace.graph
    results = {"eager": fit(2, **THREE_STEPS), "compiled": fit(2, compile=True, **THREE_STEPS)}
    rank = torch.distributed.get_rank()
    for kind, victim in MISHAPS:
        mishap = Mishap(2 if rank == victim else -1, kind)
        results[kind] = fit(2, mishap, max_steps=9, enable_checkpointing=True, default_root_dir=folder / kind)

    class Clock(pl.Callback):
        def on_train_batch_start(self, trainer, *arguments):
            pl.callbacks.Timer.time_elapsed = lambda *_, step=trainer.global_step: (1.0 + 0.1 * rank) * step

    results["clock"] = fit(2, Clock(), max_time="00:00:00:05")
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.barrier()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.training.test_distributed", folder]
    process = subprocess.run(
        command, cwd=ROOT, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
    return folder


def both(folder, case):
    return [torch.load(folder / f"{rank}.pt", weights_only=True)[case] for rank in range(2)]


@pytest.mark.parametrize("case", ["eager", "compiled"])
def test_two_ranks_update_and_score_as_one_on_the_joined_batch(folder, case):
    alone = fit(1, **THREE_STEPS)
    assert sum(update.abs().max() > 1e-4 for update in alone["updates"][1]) == len(alone["updates"][1]) - 1
    assert "validation_stress_rmse" in alone["metrics"]
    for found in both(folder, case):
        torch.testing.assert_close(found["gradients"][0], alone["gradients"][0], rtol=1e-7, atol=1e-8)
        torch.testing.assert_close(found["updates"], alone["updates"], rtol=0, atol=1e-9)
        torch.testing.assert_close(found["weights"], alone["weights"], rtol=0, atol=1e-7)
        torch.testing.assert_close(found["metrics"], alone["metrics"], rtol=1e-6, atol=0)


def test_ranks_with_unlike_clocks_keep_the_same_rate_and_weights(folder):
    first, second = both(folder, "clock")
    assert first["rates"] == second["rates"] and len(set(first["rates"])) == 5
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("kind", dict(MISHAPS))
def test_what_befalls_one_rank_stops_both(folder, kind):
    first, second = both(folder, kind)
    assert first["stop"] == second["stop"] and "at step 2" in first["stop"]
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    stored = torch.load(folder / kind / "checkpoints/latest.ckpt", weights_only=True)
    assert stored["global_step"] == 2 and not any(tensor.isnan().any() for tensor in tensors_in(stored))


def test_the_command_survives_sigterm_and_resumes(tmp_path):
    command = [sys.executable, "-m", "mlpot", "fit", "--data.train", ETHANOL_TEST, "--model.compile", "false"]
    command += ["--trainer.devices", "2", "--trainer.strategy", "ddp", "--trainer.accelerator", "cpu"]
    options = {"cwd": tmp_path, "env": os.environ | LOOPBACK, "text": True}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*command, "--trainer.max_steps", "60"], **options, **pipes) as process:
        next(line for line in process.stdout if "%  epoch" in line)
        process.send_signal(signal.SIGTERM)
        # The pipe closes only when both ranks are gone.
        printed = process.communicate(timeout=120)[0]
    assert process.returncode == 1 and printed.count("stopped by SIGTERM") == 1, printed
    before = mlpot.load(tmp_path / "model.mlpot").readout
    checkpoint = printed.partition("--ckpt_path ")[2].splitlines()[0].strip("'")
    resume = ["--trainer.max_steps", "60", "--ckpt_path", checkpoint]
    finished = subprocess.run([*command, *resume], **options, **pipes, timeout=300)
    assert finished.returncode == 0 and finished.stdout.count("Training preset fast") == 1, finished.stdout
    assert not torch.equal(mlpot.load(tmp_path / "model.mlpot").readout, before)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
