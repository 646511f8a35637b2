"""The optimizer's steps against the plain formulas, its state, and its threads."""

import copy
from functools import partial

import pytest
import pytorch_lightning as pl
import torch

from mlpot.training import PotentialModule, StructureDataModule
from mlpot.training.optimizer import Penalty, RotatedAdam
from mlpot.training.presets import Recipe
from tests.helpers import ROOT, Gaussians, morse_pair, network, quiet_trainer
from tests.training.helpers import labelled, tensors_in


def mixed():
    """With all three rules, and two dtypes."""
    return morse_pair(trainable=["depth", "distance"]) + Gaussians(4.0) + network()


def step(optimizer, seed, factor=1.0, loss=1.0):
    random = torch.Generator().manual_seed(seed)
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        parameter.grad = factor * torch.randn(parameter.shape, generator=random, dtype=parameter.dtype)
    optimizer.step(lambda: torch.tensor(loss))


def test_a_matrix_takes_the_steps_of_soap():
    model = network().double().requires_grad_(False)
    matrix = model.correlation.hidden_weights.requires_grad_()
    optimizer, weights = RotatedAdam(model, 0.01, Penalty(0.05)), matrix.detach().clone()
    rows, columns, mean, square = torch.zeros(4, *weights.shape, dtype=torch.float64)
    left = right = torch.eye(len(weights), dtype=torch.float64)
    level, usual = 1, None
    for count in range(1, 46):
        step(optimizer, count, factor=10 if count == 20 else 1, loss=count)
        level = 0.99 * level + 0.01 * count
        gradient = matrix.grad + 2 * 0.05 * level * weights
        usual = usual or gradient.norm()
        gradient *= min(1, 2 * usual / gradient.norm())
        usual = 0.95 * usual + 0.05 * gradient.norm()
        if count <= 10 or count % 2 == 0:
            rows = 0.99 * rows + 0.01 * gradient @ gradient.T
            columns = 0.99 * columns + 0.01 * gradient.T @ gradient
        if count <= 10 or count == 40:
            new_left, new_right = (torch.linalg.eigh(each)[1] for each in (rows, columns))
            mean = new_left.T @ left @ mean @ right.T @ new_right
            square = (new_left.T @ left) ** 2 @ square @ (right.T @ new_right) ** 2
            left, right = new_left, new_right
        rotated = left.T @ gradient @ right
        mean, square = 0.95 * mean + 0.05 * rotated, 0.99 * square + 0.01 * rotated**2
        direction = left @ (mean / (square + 1e-3 * square.mean()).sqrt()) @ right.T
        weights -= 0.01 * (1 - 0.99**count) ** 0.5 / (1 - 0.95**count) * direction
    torch.testing.assert_close(matrix.detach(), weights, rtol=0, atol=1e-8)


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_spoils_neither_weights_nor_state(bad, before):
    optimizer = RotatedAdam(model := mixed(), 0.01, Penalty(0.01))
    for seed in range(before):
        step(optimizer, seed)
    weights = [parameter.clone() for parameter in model.parameters()]
    step(optimizer, 10, factor=bad, loss=bad)
    assert all(map(torch.equal, model.parameters(), weights))
    step(optimizer, 11)
    assert all(tensor.isfinite().all() for tensor in tensors_in([optimizer.state, *model.parameters()]))
    assert not any(
        p.requires_grad and p.equal(old) for p, old in zip(model.parameters(), weights, strict=True)
    )


def test_a_step_marks_the_weights_as_changed():
    optimizer = RotatedAdam(model := network(), 0.01, Penalty())
    square = model.readout.square().sum()
    step(optimizer, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.backward()


@pytest.mark.parametrize("from_start", [False, True])
def test_a_state_loaded_between_steps_takes_over(from_start):
    models = [first := mixed(), copy.deepcopy(first)]
    optimizers = [RotatedAdam(model, 0.01, Penalty(0.01, from_start)) for model in models]
    for seed in range(12):
        step(optimizers[0], seed, loss=1 + seed)
    step(optimizers[1], 99)
    models[1].load_state_dict(first.state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    for optimizer in optimizers:
        step(optimizer, 12, factor=10)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_the_state_has_the_layout_of_the_first_release():
    stored = torch.load(ROOT / "tests/release/v0.1.0/latest.ckpt", weights_only=True)["optimizer_states"][0]
    step(optimizer := RotatedAdam(morse_pair(trainable=["depth"]) + network(), 0.01, Penalty(0.01)), 0)
    layouts = [
        {
            (group["rule"], name, getattr(value, "ndim", 0))
            for group in each["param_groups"]
            for name, value in each["state"][group["params"][0]].items()
        }
        for each in (stored, optimizer.state_dict())
    ]
    assert layouts[0] == layouts[1]


class ThreadCounts(torch.overrides.TorchFunctionMode, pl.Callback):
    """Torch's threads in the network's and the optimizer's products, the backward pass and a user's hook."""

    def __init__(self):
        super().__init__()
        self.in_products, self.in_backward, self.in_hooks = set(), set(), set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.bmm:
            self.in_products.add(torch.get_num_threads())
        return function(*args, **kwargs or {})

    def on_train_start(self, trainer, module):
        next(module.parameters()).register_hook(lambda _: self.in_backward.add(torch.get_num_threads()))
        self.__enter__()

    def on_train_batch_end(self, *arguments):
        self.in_hooks.add(torch.get_num_threads())

    def on_train_epoch_end(self, *arguments):
        self.__exit__(None, None, None)


@pytest.mark.parametrize(("build", "threads"), [(network, 1), (lambda: Gaussians(4.0), 2)])
def test_small_operations_take_one_thread_and_a_users_model_all(request, build, threads):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    counts, data = ThreadCounts(), StructureDataModule(labelled(morse_pair(), 3))
    quiet_trainer(max_epochs=1, callbacks=counts).fit(PotentialModule(build(), compile=False), data)
    assert counts.in_products == {threads} - {2} and counts.in_backward == {threads}
    assert counts.in_hooks == {2} == {torch.get_num_threads()}


def test_batches_on_an_accelerator_follow_the_clock_and_not_the_threads():
    assert [Recipe().batch_for(seconds, None, 500) for seconds in (0, 10, 900, 3600)] == [
        250,
        1000,
        1000,
        2000,
    ]
