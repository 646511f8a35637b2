"""Gradients sample by sample and frame by frame, against loops and finite differences."""

import copy
import random

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import mlpot
from benchmarks.per_sample import with_autograd, with_func
from mlpot.func import per_sample_gradients, unflatten
from mlpot.training import per_structure_gradients
from tests.helpers import evaluate, message_passing, morse_pair, network, silicon_carbide

pytestmark = pytest.mark.filterwarnings("error:.*one sample at a time")


def mlp(*middle):
    return nn.Sequential(
        nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), *middle, nn.Linear(5, 1)
    ).double()


def random_tensor(*shape):
    return torch.randn(shape, dtype=torch.float64)


def by_backward(loss, module, *samples):
    module, rows = copy.deepcopy(module), []
    for sample in zip(*samples, strict=True):
        module.zero_grad()
        loss(module, *(x.clone() for x in sample)).backward()
        rows.append(
            parameters_to_vector(
                torch.zeros_like(x) if x.grad is None else x.grad for x in module.parameters()
            )
        )
    return torch.stack(rows)


def with_hessian(model, t, x):
    return torch.func.hessian(lambda point: model(point)[0])(torch.stack([t, x])).trace() ** 2


def squares(model, x):
    return model(x).square().sum()


@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("loss", [with_autograd, with_func, with_hessian])
def test_a_loss_with_derivatives_equals_the_loop(loss, chunk_size):
    model, t, x = mlp(), random_tensor(9), random_tensor(9)
    with torch.inference_mode():
        rows = per_sample_gradients(loss, model, t.clone(), x, chunk_size=chunk_size)
    assert_close(rows, by_backward(loss, model, t, x), rtol=1e-10, atol=1e-13)
    assert not (rows.requires_grad or x.requires_grad) and all(p.grad is None for p in model.parameters())


def test_samples_that_already_require_gradients():
    def loss(model, x):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

    model, x = mlp(), random_tensor(4, 2).requires_grad_()
    assert_close(per_sample_gradients(loss, model, x), by_backward(loss, model, x))


class Odd(nn.Module):
    """Every way to use a parameter."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.spare, self.decayed = (nn.Linear(3, 3) for _ in range(5))
        self.tied.weight, self.again = self.first.weight, self.first
        self.frozen.requires_grad_(False)
        self.left, self.right, self.scaled = (
            nn.Parameter(torch.randn(shape)) for shape in [(2, 4), (3, 5), (5, 2)]
        )
        self.table, self.norm, self.gain = (
            nn.Embedding(4, 3),
            nn.BatchNorm1d(3),
            nn.Parameter(torch.tensor(0.7)),
        )

    def forward(self, x, kinds):
        x = self.again(self.frozen(self.tied(self.first(x + self.table(kinds)).tanh())).tanh())
        y = self.left @ self.decayed(self.norm(x)) @ self.right
        return (
            torch.addmm(self.gain, y, self.scaled, alpha=3).sin().sum() + self.decayed.weight.square().sum()
        )


def test_tied_frozen_unused_and_reused_parameters():
    model, samples = Odd().double().eval(), (random_tensor(6, 4, 3), torch.randint(4, (6, 4)))
    parameters = list(model.parameters())
    rows = per_sample_gradients(
        lambda model, pair: model(**pair), model, dict(zip(("x", "kinds"), samples, strict=True))
    )
    assert_close(rows, by_backward(Odd.__call__, model, *samples))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_unflatten_gives_views():
    model = mlp()
    rows = per_sample_gradients(squares, model, x := random_tensor(3, 2))
    squares(model, x[1]).backward()
    for name, parameter in model.named_parameters():
        assert_close(unflatten(rows, model)[name][1], parameter.grad)
        assert_close(unflatten(rows[1], model)[name], parameter.grad)
    for view in unflatten(rows[1], model).values():
        view.zero_()
    assert not rows[1].any() and rows[0].all()


def test_a_chunk_is_all_that_the_loss_works_on():
    calls = []
    per_sample_gradients(
        lambda model, x: calls.append(1) or squares(model, x), mlp(), random_tensor(10, 2), chunk_size=4
    )
    assert len(calls) == 1 + 3


def test_a_branch_on_a_value_runs_one_sample_at_a_time():
    def loss(model, x):
        return squares(model, x) if x[0] > 0 else model(x)

    model, x = mlp(), random_tensor(8, 2)
    with pytest.warns(UserWarning, match="one sample at a time"):
        assert_close(per_sample_gradients(loss, model, x), by_backward(loss, model, x))


def test_each_sample_has_its_own_random_numbers():
    same = torch.ones(20, 2, dtype=torch.float64)
    assert len(per_sample_gradients(squares, mlp(nn.Dropout()), same).unique(dim=0)) > 5
    with pytest.warns(UserWarning, match="outside torch"):
        rows = per_sample_gradients(lambda model, x: squares(model, x) * random.random(), mlp(), same)
    assert len(rows.unique(dim=0)) == 20


def test_a_compiled_module_and_numpy_code_in_the_loss():
    model, x, of_numpy = mlp(), random_tensor(4, 2), mlpot.func.from_numpy(lambda y: np.sum(y**2))
    rows = per_sample_gradients(lambda model, x: of_numpy(model(x)), mlpot.func.compile(model), x)
    assert_close(rows, by_backward(squares, model, x))


def test_bad_input_is_explained():
    model, x = mlp(), random_tensor(4, 2)
    assert per_sample_gradients(squares, model, x[:0]).shape == (0, 51)
    for message, call in {
        "one number": lambda: per_sample_gradients(lambda model, x: x * model(x), model, x),
        "one length": lambda: per_sample_gradients(squares, model, x, x[1:]),
        "chunk_size": lambda: per_sample_gradients(squares, model, x, chunk_size=0),
        "then a module": lambda: per_sample_gradients(model, squares, x),
        "no parameter": lambda: per_sample_gradients(squares, nn.Tanh(), x),
        "51 parameters": lambda: unflatten(x, model),
    }.items():
        with pytest.raises(mlpot.MLPotError, match=message):
            call()


def frames_of_three_sizes():
    frames = [silicon_carbide(), bulk("Si", a=5.2), Atoms("SiC2", [(0, 0, 0), (1.8, 0, 0), (0.3, 1.9, 0)])]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.05, seed=seed)
        forces = np.random.default_rng(seed).normal(size=(len(atoms), 3))
        atoms.calc = SinglePointCalculator(atoms, energy=-1.0 * len(atoms), forces=forces)
    return frames


def springs(positions, stiffness=0.3):
    return stiffness**2 * np.sum((positions[1:] - positions[:-1]) ** 2)


POTENTIALS = {
    "fast": network,
    "accurate": message_passing,
    "sum": lambda: (
        morse_pair(trainable=["depth", "stiffness"])
        + network()
        + mlpot.wrap(springs, trainable=["stiffness"])
    ),
}


@pytest.mark.parametrize("name", POTENTIALS)
def test_structures_of_different_sizes_against_finite_differences(name):
    potential, frames = POTENTIALS[name]().double(), frames_of_three_sizes()
    for term in potential.terms:
        getattr(term, "offsets", torch.zeros(1)).zero_()
    with torch.no_grad():
        rows = per_structure_gradients(potential, frames)
    start = parameters_to_vector(potential.parameters()).detach()
    direction, losses = random_tensor(len(start)), []
    for step in (1e-6, -1e-6):
        vector_to_parameters(start + step * direction, potential.parameters())
        for atoms in frames:
            found = evaluate(potential, atoms)
            energy = (found["energy"] - atoms.get_potential_energy()) / len(atoms)
            losses.append(energy**2 + np.mean((found["forces"] - atoms.get_forces()) ** 2))
    np.testing.assert_allclose(rows @ direction, np.subtract(losses[:3], losses[3:]) / 2e-6, rtol=1e-5)


def test_a_loss_of_ones_own_needs_no_labels():
    potential, frames = (
        morse_pair(params={"depth": 0.5}, trainable=["depth"]),
        [silicon_carbide(), bulk("Si")],
    )
    rows = per_structure_gradients(potential, frames, lambda found, _: found["energy"] + found["stress"][0])
    # Both are proportional to the depth.
    results = [evaluate(potential, atoms) for atoms in frames]
    np.testing.assert_allclose(rows[:, 0], [(each["energy"] + each["stress"][0]) / 0.5 for each in results])
    with pytest.raises(mlpot.MLPotError, match="frame 0 has no energy or forces"):
        per_structure_gradients(potential, frames)
    with pytest.raises(mlpot.MLPotError, match="frame 0: the loss reads 'forces'"):
        per_structure_gradients(potential, frames, lambda found, labels: labels["forces"].sum())
