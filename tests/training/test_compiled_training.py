"""The compiled training step against eager autograd, and the optimizer against known optima."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from mlpot.compiler import inductor
from mlpot.data.labelled import Frames
from mlpot.errors import CompileError
from mlpot.serving.samples import LazySamples, join_samples, split_sample
from mlpot.training.optimizer import Penalty, RotatedAdam
from mlpot.training.runner import LossRunner
from tests.helpers import Gaussians, message_passing, morse_pair, network, silicon_carbide
from tests.training.helpers import OBJECTIVE, gradients

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    """As on a GPU, or for a network on a region."""
    monkeypatch.setattr("mlpot.training.runner.trains_on_kernels", lambda _: False)


def batches(potential):
    """Of many sizes: crystals and clusters, some without stress or forces, and a lone atom."""
    random, frames = (
        np.random.default_rng(0),
        [silicon_carbide(2, seed)[: 64 - 9 * seed] for seed in range(6)],
    )
    frames += [Atoms("C")]
    frames[2].pbc, frames[2].cell = False, None
    for index, atoms in enumerate(frames):
        labels = {"energy": random.normal(), "forces": random.normal(size=(len(atoms), 3))}
        labels |= {"stress": random.normal(size=6)} if index in (0, 3) else {}
        atoms.calc = SinglePointCalculator(atoms, **({"energy": 1.0} if index == 4 else labels))
    samples = LazySamples(Frames.numbered(frames, "frames"), potential)
    choices = [0, 1], [2], [3, 4, 5], [5, 6], [6], [0, 2, 4, 6], [1, 2, 3], [4, 0]
    return [join_samples([samples[index] for index in choice]) for choice in choices]


def require_same_as_eager(potential, tolerance):
    eager, compiled = (LossRunner(potential, mode, 0, None) for mode in (False, True))
    for sample in batches(potential):
        for found, expected in zip(
            *(gradients(r, potential, sample) for r in (compiled, eager)), strict=True
        ):
            torch.testing.assert_close(
                found, expected, rtol=0, atol=tolerance * (expected.abs().max() + 1e-3)
            )
        # The weights are inputs of the graph, so it must follow them.
        with torch.no_grad():
            for parameter in potential.parameters():
                parameter *= 1.01
    assert len(compiled.compiled.kernels) == 1 and len(compiled._times) == 1


@pytest.mark.parametrize(
    "build", [message_passing, lambda: morse_pair(trainable=["depth"]) + network() + morse_pair()]
)
def test_traced_gradients_equal_eager_at_other_sizes(build, without_inductor, two_threads):
    require_same_as_eager(build().double(), 1e-9)
    assert torch.get_num_threads() == 2


def test_built_gradients_equal_eager_at_other_sizes(two_threads):
    require_same_as_eager(network(), 2e-3)


def test_a_wrong_gradient_is_caught(monkeypatch):
    def slightly_off(trace, **_):
        return lambda *inputs: [x * (1.05 if x.ndim else 1) for x in trace.graph(*inputs)]

    monkeypatch.setattr(inductor, "_build", slightly_off)
    model = Gaussians(4.0)
    sample, runner = batches(model)[2], LossRunner(model, "auto", 0, lambda _: 1.0)
    with pytest.raises(CompileError, match="differs from eager"):
        LossRunner(model, True, 0, None)(sample, OBJECTIVE)
    with pytest.warns(UserWarning, match="stays in eager mode"):
        losses = [runner(sample, OBJECTIVE).item() for _ in range(12)]
    assert losses == pytest.approx([losses[0]] * 12)


@pytest.mark.parametrize(("seconds_left", "compiles"), [(100, False), (1000, True)])
def test_only_a_long_run_is_compiled(seconds_left, compiles, without_inductor):
    model = Gaussians(4.0)
    sample, runner = batches(model)[3], LossRunner(model, "auto", 100, lambda _: seconds_left)
    for _ in range(12):
        runner(sample, OBJECTIVE)
    assert (runner.compiled is not None) == compiles


def test_threads_get_like_shares_and_no_lone_atom():
    samples = batches(Gaussians(4.0))
    sizes = [[len(part.batch.numbers) for part in split_sample(samples[k], 2)] for k in (1, 2, 3, 5)]
    assert sizes == [[46], [37, 47], [20], [65, 74]]


@pytest.mark.parametrize("from_start", [False, True])
def test_the_penalty_gives_the_ridge_solution(from_start):
    model = network().double().requires_grad_(False)
    weights = model.correlation.hidden_weights.requires_grad_()
    center = weights.detach().clone() * from_start
    # Curvatures that differ by a factor of 1,000, along no axis.
    inputs = torch.logspace(0, -1.5, 16).double()[:, None] * torch.linalg.qr(torch.randn(16, 16).double())[0]
    labels = torch.randn(16, 16).double()
    optimizer = RotatedAdam(model, 0.1, Penalty(0.002, from_start))

    def closure():
        optimizer.zero_grad()
        loss = 5 + (inputs @ weights - labels).square().sum()
        loss.backward()
        return loss

    for step in range(1500):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 1500)
        strength = 0.002 * optimizer.step(closure).item()
    expected = torch.linalg.solve(
        inputs.T @ inputs + strength * torch.eye(16), inputs.T @ labels + strength * center
    )
    torch.testing.assert_close(weights.detach(), expected, rtol=0, atol=5e-3)
