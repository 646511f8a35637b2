"""The SchNet-like example, compiled by mlpot, against the same module on real DGL.

Run it from the top of the repository, as `python -m benchmarks.dgl_speed`, with nothing else running.

DGL is timed with ordinary autograd on a graph that is already built, so it pays for no neighbor list. mlpot
is timed through the calculator, which also checks its list and finds the stress.
"""

import argparse
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk

import mlpot
from mlpot.adapters.dgl import DGLPotential, to_dgl
from mlpot.data.labelled import Frames
from mlpot.serving.samples import LazySamples, join_samples
from mlpot.training.loss import Objective
from mlpot.training.runner import LossRunner

ROOT, CUTOFF = Path(__file__).resolve().parent.parent, 5.0
Step = Callable[[], Any]


def on_real_dgl(module: torch.nn.Module, frames: list[Atoms], training: bool) -> Step:
    """A function for the energies and forces, as a user of DGL would write it."""
    batch = mlpot.Batch.from_atoms(frames, CUTOFF)
    graph = to_dgl(batch, CUTOFF, ndata={"Z": "numbers"}, edata={"offsets": "offsets"}, dtype=torch.float32)
    sources, destinations = graph.edges()
    positions = batch.positions.float().requires_grad_()

    def step() -> tuple[torch.Tensor, torch.Tensor]:
        graph.edata["d"] = (positions[destinations] + graph.edata["offsets"] - positions[sources]).norm(dim=1)
        energies = module(graph)[:, 0]
        return energies, -torch.autograd.grad(energies.sum(), positions, create_graph=training)[0]

    return step


def compare(name: str, ours: Step, theirs: Step, clock: Callable[[], float], rounds: int = 7) -> None:
    costs = np.zeros((rounds + 1, 2))
    # The two take turns, so that a noisy spell hits both. The first round only warms up.
    for row, column in np.ndindex(costs.shape):
        start, calls = clock(), 0
        while calls < 3 or clock() - start < 0.2:
            (ours, theirs)[column]()
            calls += 1
        costs[row, column] = 1000 * (clock() - start) / calls
    ratios, (compiled, real) = costs[1:, 1] / costs[1:, 0], np.median(costs[1:], axis=0)
    print(
        f"{name}: compiled is {np.median(ratios):.2f} times as fast as real DGL "
        f"({ratios.min():.2f} to {ratios.max():.2f}); {compiled:.2f} against {real:.2f} ms",
        flush=True,
    )


def serving(potential: DGLPotential, calculator: mlpot.MLPotCalculator, atoms: Atoms) -> tuple[Step, Step]:
    theirs, moved = on_real_dgl(potential.module, [atoms], training=False), atoms.copy()
    np.testing.assert_allclose(calculator.get_forces(atoms), theirs()[1], atol=1e-4)
    assert calculator.evaluator.runners[0].policy.obstacle is None
    moved.rattle(0.005, seed=1)
    # Two geometries in turn, so that no result is remembered.
    frames = cycle([moved, atoms])
    return lambda: calculator.get_forces(next(frames)), theirs


def training(potential: DGLPotential, frames: list[Atoms]) -> tuple[Step, Step]:
    sample = join_samples(list(LazySamples(Frames.numbered(frames, "frames"), potential)))
    runner, objective = LossRunner(potential, True, 0, float), Objective((1.0, 1.0, 0.0), (1e-3,) * 3)
    predict, weights = on_real_dgl(potential.module, frames, training=True), list(potential.parameters())
    labels = [label.float() for label in sample.labels]

    def theirs() -> None:
        energies, forces = predict()
        loss = (energies / len(frames[0]) - labels[0]).abs().sum() + (forces - labels[1]).norm(dim=1).sum()
        torch.autograd.grad(loss, weights)

    return lambda: torch.autograd.grad(runner(sample, objective), weights), theirs


def main() -> None:
    parser = argparse.ArgumentParser(description="A DGL model, compiled and on real DGL.")
    parser.add_argument("--threads", type=int, default=1, help="set OMP_NUM_THREADS to the same, for DGL")
    parser.add_argument("--no-training", action="store_true", help="save the time of compiling that step")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    clock = time.process_time if options.threads == 1 else time.perf_counter
    potential = DGLPotential(
        f"{ROOT}/examples/dgl_schnet.py:SchNet", CUTOFF, ndata={"Z": "numbers"}, edata={"d": "distances"}
    )
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    ethanol, silicon = mlpot.read(ROOT / "data/ethanol_test.xyz"), bulk("Si", cubic=True).repeat(3)
    silicon.rattle(0.1, seed=0)
    compare("Forces of 216 Si atoms", *serving(potential, calculator, silicon), clock)
    compare("Forces of ethanol", *serving(potential, calculator, ethanol[0]), clock)
    if not options.no_training:
        compare("A training step on 28 ethanol frames", *training(potential, ethanol[:28]), clock)


if __name__ == "__main__":
    main()
