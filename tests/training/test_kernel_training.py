"""Training on kernels, against eager autograd."""

import os

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

import mlpot
from mlpot.compiler.lanes.kernel import header
from mlpot.data.labelled import Frames
from mlpot.errors import CompileError
from mlpot.kernels import batches as kernel_batches
from mlpot.networks.local import LocalNetwork
from mlpot.networks.message_passing import MessagePassingNetwork
from mlpot.serving.samples import LazySamples, join_samples
from mlpot.training.runner import LossRunner
from tests.helpers import morse_pair, network
from tests.training.helpers import OBJECTIVE, gradients, shaken

pytestmark = pytest.mark.slow

MANY = [1, 3, 6, 8, 13, 14, 26, 29, 79]
NEW = {"cohesion": True, "shares": True}


def unsettled(model):
    """With no weight or buffer at a value that would hide a fault."""
    generator = torch.Generator().manual_seed(1)
    for tensor in (*model.parameters(), model.isolated_shifts, model.energy_scale):
        tensor.data += 0.05 * torch.randn(tensor.shape, generator=generator)
    if model.has_cohesion:
        model.learns_free_atom[::2] = 1
    return model


NETWORKS = {
    "one element": lambda: LocalNetwork([14], 4.5, 6, 4, 8, 16, cohesion=True),
    "odd sizes": lambda: LocalNetwork(MANY, 4.5, 5, 3, 3, 11, species_channels=7, **NEW).double(),
    "two layers": lambda: MessagePassingNetwork([6, 14], 4.0, 4, 20, 4, 8, 2, **NEW),
    "three layers": lambda: MessagePassingNetwork([14], 4.0, 4, 6, 2, 4, 3).double(),
}


def samples_for(potential):
    """From lone atoms to 100 neighbors, in skewed cells smaller than the cutoff, and with labels missing."""
    random, frames = np.random.default_rng(0), []
    for side, spacing, pbc in [
        (2, 2.6, True),
        (1, 1.7, True),
        (3, 2.4, False),
        (1, 9, False),
        (4, 2.2, [1, 1, 0]),
    ]:
        grid = np.indices([side] * 3).reshape(3, -1).T + random.uniform(-0.15, 0.15, (side**3, 3))
        cell = side * spacing * (np.eye(3) + random.uniform(-0.1, 0.1, (3, 3))) if pbc else None
        atoms = Atoms(random.choice(potential.elements, side**3), spacing * grid, cell=cell, pbc=pbc)
        labels = {"energy": random.normal(), "forces": random.normal(size=(len(atoms), 3))}
        labels |= {"stress": random.normal(size=6)} if pbc is True else {}
        if side > 2:
            del labels["energy" if pbc else "forces"]
        atoms.calc = SinglePointCalculator(atoms, **labels)
        frames.append(atoms)
    samples = LazySamples(Frames.numbered(frames, "frames"), potential)
    return [
        join_samples([samples[k] for k in choice])
        for choice in ([3], [0], [2, 3], [0, 1, 2, 3, 4], [4, 4], [1])
    ]


def require_same_as_eager(potential, tolerance):
    eager, compiled = (LossRunner(potential, mode, 0, None) for mode in (False, True))
    for index, sample in enumerate(samples_for(potential)):
        both = [[*gradients(each, potential, sample), *each.results(sample)] for each in (compiled, eager)]
        for found, expected in zip(*both, strict=True):
            torch.testing.assert_close(
                found, expected, rtol=0, atol=tolerance * (expected.abs().max().item() + 1e-2)
            )
        # The kernels must follow the trained weights, and be recorded again for frozen ones.
        for parameter in potential.parameters():
            if parameter.requires_grad or index == 3:
                parameter.detach().mul_(1.02)
    assert compiled.kernels is not None and compiled.compiled is None and eager.kernels is None


@pytest.mark.parametrize("name", NETWORKS)
def test_loss_and_gradients_equal_eager(name, two_threads):
    model = unsettled(NETWORKS[name]())
    require_same_as_eager(model, 1e-9 if model.dtype == torch.float64 else 5e-4)


def test_other_terms_train_along_and_frozen_weights_count():
    model = network().double()
    for name in ("readout", "correlation.density_weights", "correlation.center_biases"):
        model.get_parameter(name).requires_grad_(False)
    require_same_as_eager(morse_pair(trainable=["depth"]) + model + morse_pair(), 1e-9)


def test_sixteen_lanes_on_any_processor(monkeypatch, choose_instructions):
    choose_instructions("baseline")
    wide = header(np.float32).replace("#define VECTOR_BYTES 32", "#define VECTOR_BYTES 64")
    monkeypatch.setattr(kernel_batches, "header", lambda _: wide + "static_assert(LANES == 16);\n")
    require_same_as_eager(unsettled(LocalNetwork([6, 14], 4.5, 3, 3, 3, 35, **NEW)), 5e-4)


@pytest.mark.skipif(not os.environ.get("MLPOT_TEST_OLD_CXX"), reason="MLPOT_TEST_OLD_CXX names no g++ 8")
def test_the_oldest_compiler_builds_them(monkeypatch, tmp_path, two_threads):
    monkeypatch.setenv("CXX", os.environ["MLPOT_TEST_OLD_CXX"])
    monkeypatch.setenv("MLPOT_CACHE", str(tmp_path))
    require_same_as_eager(unsettled(NETWORKS["one element"]()), 5e-4)


def test_only_the_last_stage_may_be_trained():
    model = unsettled(MessagePassingNetwork([14], 4.0, 4, 6, 2, 4, 2).double()).requires_grad_(False)
    model.readout.requires_grad_()
    require_same_as_eager(model, 1e-9)


def test_one_kernel_serves_other_data(monkeypatch):
    texts, build = [], kernel_batches.load_library
    monkeypatch.setattr(kernel_batches, "load_library", lambda text: texts.append(text) or build(text))
    counts = []
    for factor in (1.0, 1.3):
        model = unsettled(NETWORKS["one element"]())
        for buffer in (model.core_distances, model.energy_scale, model.coordinations, model.isolated_shifts):
            buffer *= factor
        require_same_as_eager(model, 5e-4)
        counts.append(len(set(texts)))
    assert counts == [3, 3]


def test_a_wrong_gradient_is_caught(monkeypatch):
    right = kernel_batches.BatchKernels.backward
    monkeypatch.setattr(kernel_batches.BatchKernels, "backward", lambda *given: 1.05 * right(*given))
    model = unsettled(NETWORKS["one element"]())
    sample, runner = samples_for(model)[1], LossRunner(model, "auto", 0, lambda _: 1.0)
    with pytest.raises(CompileError, match="differs from eager"):
        LossRunner(model, True, 0, None)(sample, OBJECTIVE)
    with pytest.warns(UserWarning, match="stays in eager mode"):
        found = gradients(runner, model, sample)
    torch.testing.assert_close(found, gradients(LossRunner(model, False, 0, None), model, sample))


def test_a_fit_is_repeatable_and_follows_the_eager_one(two_threads):
    frames, options = (
        shaken("Cu", 60),
        {"preset": "tiny", "max_steps": 12, "batch_size": 30, "precision": "64-true"},
    )
    first, second, eager = (
        mlpot.predict(
            mlpot.fit(frames, compile=mode, enable_progress_bar=False, **options), frames[0], compile=False
        )[0]
        for mode in (True, True, False)
    )
    np.testing.assert_array_equal(first.get_forces(), second.get_forces())
    np.testing.assert_allclose(first.get_forces(), eager.get_forces(), atol=1e-3)
