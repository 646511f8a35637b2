"""Training and MD speed on one GPU, for copper with EMT's labels. It needs no files.

python -m benchmarks.gpu --device cuda
python -m benchmarks.gpu --device cpu --presets tiny --batches 2 --cells 3 --steps 10 --modes eager
"""

import argparse
import itertools
import time

import numpy as np
import pytorch_lightning as pl
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.verlet import VelocityVerlet

import mlpot

# These steps compile, compare with eager results, and find the optimizer's axes anew each time.
WARM_UP = 15
FRAME_SIZE = 108
MODES = {"eager": False, "compiled": True}


def copper(cells: int, seed: int, stretch: float = 1.0) -> Atoms:
    atoms = bulk("Cu", a=3.6 * stretch, cubic=True).repeat(cells)
    atoms.rattle(0.08, seed=seed)
    return atoms


def labelled_frames(count: int) -> list[Atoms]:
    frames = [copper(3, seed, stretch) for seed, stretch in enumerate(np.linspace(0.97, 1.03, count))]
    for atoms in frames:
        emt = EMT()
        labels = {name: emt.get_property(name, atoms) for name in ("energy", "forces", "stress")}
        atoms.calc = SinglePointCalculator(atoms, **labels)
    return frames


def now(device: torch.device) -> float:
    """In seconds, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Stopwatch(pl.Callback):
    """Only at two steps, so that the host may run ahead of the device between them."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, *_: object) -> None:
        if trainer.global_step in (WARM_UP, trainer.max_steps):
            self.times.append(now(module.device))


def train(
    frames: list[Atoms], preset: str, mode: str, batch: int, steps: int, device: torch.device
) -> mlpot.Potential:
    stopwatch, start = Stopwatch(), now(device)
    model = mlpot.fit(
        frames,
        validation=frames[:2],
        preset=preset,
        compile=MODES[mode],
        batch_size=batch,
        max_steps=WARM_UP + steps,
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        callbacks=[stopwatch],
        limit_val_batches=0,
        enable_progress_bar=False,
    )
    first, last = stopwatch.times
    report("training", preset, mode, batch * FRAME_SIZE, (last - first) / steps, first - start)
    return model


def run_md(
    model: mlpot.Potential, preset: str, mode: str, cells: int, steps: int, device: torch.device
) -> None:
    atoms, start = copper(cells, 0), now(device)
    atoms.calc = mlpot.MLPotCalculator(model, device=device, compile=MODES[mode])
    dynamics = VelocityVerlet(atoms, 1 * units.fs)
    dynamics.run(WARM_UP)
    first = now(device)
    dynamics.run(steps)
    report("MD", preset, mode, len(atoms), (now(device) - first) / steps, first - start)


def report(work: str, preset: str, mode: str, atoms: int, seconds: float, warm_up: float) -> None:
    figures = f"{atoms:,} | {1e3 * seconds:.2f} | {1e6 * seconds / atoms:.3f} | {warm_up:.0f}"
    print(f"| {work} | {preset} | {mode} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Training and MD speed on one GPU.")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--presets", nargs="+", default=["fast", "accurate"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--batches", nargs="+", type=int, default=[2, 10, 40], help="in frames of 108 atoms")
    parser.add_argument("--cells", nargs="+", type=int, default=[6, 20], help="along an edge of the MD box")
    parser.add_argument("--steps", type=int, default=200, help="timed, after the warm-up")
    options = parser.parse_args()
    device = options.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, {torch.get_num_threads()} thread(s)\n")
    print("| Work | Preset | Mode | Atoms | ms per step | µs per atom | Warm-up, s |\n" + "|---" * 7 + "|")
    frames = labelled_frames(2 * max(options.batches))
    for preset, mode in itertools.product(options.presets, options.modes):
        for batch in options.batches:
            # Whole batches only.
            model = train(frames[: len(frames) // batch * batch], preset, mode, batch, options.steps, device)
        for cells in options.cells:
            try:
                run_md(model, preset, mode, cells, options.steps, device)
            except torch.cuda.OutOfMemoryError:
                print(f"| MD | {preset} | {mode} | {4 * cells**3:,} | out of memory | | |", flush=True)


if __name__ == "__main__":
    main()
