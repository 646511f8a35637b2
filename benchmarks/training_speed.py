"""A training step's time, beside that of another checkout of mlpot, on the same batches.

    python -m benchmarks.training_speed DATA_FOLDER --other CHECKOUT [--only Si llzo] [--threads 2] [--busy]

Both trainings stay alive and take turns, so that a machine's changing speed falls on both alike.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

# The preset, the frames, and how many make a batch. All have a cutoff of 5 Å.
CASES = {
    "Si": ("fast", "mlearn/Si_train.xyz", 4),
    "Si, large batches": ("fast", "mlearn/Si_train.xyz", 16),
    "llzo": ("fast", "llzo/train_100.xyz", 2),
    "nbmotaw": ("fast", "nbmotaw/test.xyz", 10),
    "acetylacetone": ("accurate", "acac/train_300K.xyz", 5),
    "dipeptides": ("accurate", "dipeptides/train.xyz", 2),
}
WARM_UP, STEPS_PER_TURN, TURNS = 60, 40, 7


def train(preset: str, path: str, batch_size: int) -> None:
    """Prints the seconds of each turn, and then waits for a line."""
    import pytorch_lightning as pl

    from mlpot.training import PotentialModule, StructureDataModule

    class Turns(pl.Callback):
        start = time.perf_counter()

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                print("seconds", 0, flush=True)
            if trainer.global_step >= WARM_UP and (trainer.global_step - WARM_UP) % STEPS_PER_TURN == 0:
                print("seconds", time.perf_counter() - self.start, flush=True)
                input()
                self.start = time.perf_counter()

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = pl.Trainer(
        max_steps=WARM_UP + TURNS * STEPS_PER_TURN, callbacks=[Turns()], accelerator="cpu", **quiet
    )
    data = StructureDataModule(path, validation_fraction=0, batch_size=batch_size)
    trainer.fit(PotentialModule(preset=preset, cutoff=5.0, compile=True), datamodule=data)


def next_seconds(process: subprocess.Popen[str]) -> float:
    for line in process.stdout:
        if line.startswith("seconds"):
            return float(line.split()[1])
    raise SystemExit(f"a training failed: {process.args}")


def turn(process: subprocess.Popen[str]) -> float:
    """Milliseconds of a step."""
    print(file=process.stdin, flush=True)
    return 1000 * next_seconds(process) / STEPS_PER_TURN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--other", type=Path, required=True, help="a folder that holds another mlpot/")
    parser.add_argument("--only", nargs="+", choices=CASES)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--busy", action="store_true", help="let another program take one core")
    options = parser.parse_args()
    for name in options.only or CASES:
        (preset, path, batch_size), processes, starts = CASES[name], [], []
        with tempfile.TemporaryDirectory() as cache:
            for root in (Path(__file__).resolve().parents[1], options.other.resolve()):
                settings = {
                    "PYTHONPATH": str(root),
                    "OMP_NUM_THREADS": str(options.threads),
                    "MLPOT_CACHE": cache,
                }
                command = [
                    sys.executable,
                    __file__,
                    "train",
                    preset,
                    str(options.data / path),
                    str(batch_size),
                ]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
                start = time.perf_counter()
                processes.append(subprocess.Popen(command, env=os.environ | settings, text=True, **pipes))
                next_seconds(processes[-1])
                starts.append(time.perf_counter() - start)
                next_seconds(processes[-1])
            with subprocess.Popen([sys.executable, "-c", f"while {options.busy}: pass"]) as rival:
                try:
                    times = np.array([list(map(turn, processes)) for _ in range(TURNS)])
                finally:
                    rival.kill()
            for process in processes:
                process.communicate("\n")
        ratios, (ours, theirs) = times[:, 1] / times[:, 0], np.median(times, axis=0)
        print(
            f"{name}, {preset}: {ours:.1f} ms against {theirs:.1f}, {np.median(ratios):.2f} times as fast "
            f"({ratios.min():.2f} to {ratios.max():.2f}); "
            f"first compiled step after {starts[0]:.0f} s against {starts[1]:.0f}",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main()
