"""`mlpot.func.compile` against eager execution. Most tests run the traced graphs without Inductor."""

import copy
import pickle
import random
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import mlpot
from mlpot.compiler import inductor
from mlpot.func import compile, from_numpy
from tests.helpers import quiet_trainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*stays in eager mode")]
SCALE = 2.0
TABLE = np.array([1.0, 2.0, 3.0])


@pytest.fixture
def graphs(monkeypatch):
    """One entry for each graph that is built, which counts its runs."""
    built = []

    def build(trace, **_):
        built.append(0)
        index = len(built) - 1

        def run(*arguments):
            built[index] += 1
            return trace.graph(*arguments)

        return run

    monkeypatch.setattr(inductor, "_build", build)
    return built


def points(count=5, requires_grad=True):
    return torch.randn(count, 3, dtype=torch.float64, requires_grad=requires_grad)


def stack(*middle):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), *middle, nn.Linear(4, 1)).double()


def derivatives(function, x, parameters=(), orders=3):
    """The value, then gradients by `x` and the parameters, each order of a scalar made from the last."""
    found = [value := function(x)]
    for _ in range(orders):
        gradients = torch.autograd.grad(value.sin().sum(), [x, *parameters], create_graph=True)
        found += gradients
        value = gradients[0]
    return found


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = stack()

    def forward(self, positions):
        positions.requires_grad_()
        energy = self.energy(positions).sum()
        (gradient,) = torch.autograd.grad(energy, positions, create_graph=self.training, retain_graph=True)
        return {"energy": energy, "forces": -gradient}


def test_inductor_gives_three_orders_at_any_batch_size(monkeypatch):
    builds, build = [], inductor._build
    monkeypatch.setattr(inductor, "_build", lambda trace: builds.append(trace) or build(trace))
    model = stack()
    compiled, parameters = compile(model), list(model.parameters())
    counts = []
    for size in (40, 57, 33, 200):
        x = points(size)
        assert_close(
            derivatives(compiled, x, parameters), derivatives(model, x, parameters), rtol=1e-9, atol=1e-11
        )
        counts.append(len(builds))
    assert counts == [4] * 4


def test_gradgradcheck_by_inputs_and_parameters(graphs):
    compiled = compile(lambda x, weight, bias: torch.tanh(x @ weight.T + bias).square())
    inputs = points(2), points(4), torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(compiled, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(compiled, inputs, check_batched_grad=True)
    assert len(graphs) >= 3 and all(graphs)


def test_a_loss_with_derivatives_is_compiled_at_once_and_gradcheck_builds_few_graphs(graphs):
    t, x, weight = points(), points(), points()
    u = compile(lambda t, x, weight: (weight * t * x).sin())(t, x, weight)
    u_t, u_x = torch.autograd.grad(u.sum(), (t, x), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
    (u_t + u * u_x - u_xx).sum().backward()
    # The function, its gradient, the gradient's by `u_x` alone and with `u_t`, and a third order.
    assert len(graphs) == 5
    graphs.clear()
    assert torch.autograd.gradcheck(compile(lambda x: [x**k for k in range(1, 7)]), points(2))
    assert len(graphs) == 1 + 3


def test_a_derivative_that_cannot_be_built_leaves_the_function_compiled(graphs, monkeypatch):
    compiled, x = compile(torch.sin), points()
    value = compiled(x)
    monkeypatch.setattr(inductor, "_build", lambda trace: lambda *a: [1.01 * y for y in trace.graph(*a)])
    with pytest.warns(UserWarning, match="a derivative of order 1 of sin stays in eager mode.*differs"):
        value.sum().backward()
    assert_close(x.grad, x.detach().cos())
    runs = graphs[0]
    assert_close(compiled(x), x.sin())
    assert graphs == [runs + 1]


def test_autocast_is_eager_only_while_it_is_on(graphs):
    compiled, x = compile(torch.sin), points()
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="autocast is on"):
        assert_close(compiled(x), x.sin())
    assert not graphs
    assert_close(compiled(x), x.sin())
    assert len(graphs) == 1


def test_each_order_is_built_on_first_use(graphs):
    value, x = compile(stack()), points()
    value = value(x)
    for order in range(3):
        assert len(graphs) == order + 1
        (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)


def test_higher_derivatives_of_one_linear_layer_are_zero(graphs):
    layer, x = nn.Linear(3, 2).double(), points()
    (slope,) = torch.autograd.grad(compile(layer)(x).sum(), x, create_graph=True)
    assert_close(slope, layer.weight.sum(0).expand(5, 3))
    for _ in range(2):
        (slope,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        assert_close(slope, torch.zeros_like(x))


def test_forces_inside_forward_train_and_validate_under_lightning(monkeypatch):
    runs, call = [], inductor.InductorGraph.__call__
    monkeypatch.setattr(
        inductor.InductorGraph,
        "__call__",
        lambda *a: runs.append(torch.is_inference_mode_enabled()) or call(*a),
    )

    class Task(pl.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, x, index):
            return (self.model(x)["forces"] + x).square().mean()

        def validation_step(self, x, index):
            self.log("error", self.training_step(x, index), batch_size=len(x))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    model, data = Forces(), points(22, requires_grad=False)
    eager, loader = copy.deepcopy(model), torch.utils.data.DataLoader(data, batch_size=8)
    task, trainer = Task(compile(model)), quiet_trainer(max_epochs=5, num_sanity_val_steps=1)
    trainer.fit(task, loader, loader)
    quiet_trainer(max_epochs=5).fit(Task(eager), loader)
    assert_close(model.state_dict(), eager.state_dict(), rtol=1e-7, atol=1e-9)
    runs.clear()
    (scores,) = trainer.validate(task, loader, verbose=False)
    assert scores["error"] == pytest.approx(Task(eager).training_step(data, 0).item())
    assert runs.count(True) >= 3


def test_a_module_keeps_its_keys_and_reads_its_tensors_live(graphs):
    model, x = stack(nn.BatchNorm1d(4)).eval(), points(requires_grad=False)
    compiled = compile(model)
    assert isinstance(compiled, nn.Sequential) and list(compiled.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(compiled.parameters(), model.parameters(), strict=True))
    compiled(x).sum().backward()
    torch.optim.SGD(compiled.parameters(), 0.1).step()
    model[2].running_mean += 1
    model[0].weight = nn.Parameter(torch.ones(4, 3, dtype=torch.float64))
    assert_close(compiled(x), model(x))
    assert len(graphs) == 2
    assert_close(compiled.float()(x.float()), model(x.float()))
    assert_close(compiled[:2](x.float()), model[:2](x.float()))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_is_compiled_and_has_its_own_weights(graphs, duplicate):
    model, x = stack(), points()
    twin = duplicate(compile(model))
    nn.init.zeros_(twin[2].weight)
    assert_close(twin(x), model[2].bias.expand(5, 1))
    assert model[2].weight.all() and len(graphs) == 1


def test_tied_frozen_and_unused_parameters(graphs):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.spare = (nn.Linear(3, 3).double() for _ in range(3))
            self.second.weight = self.first.weight
            self.second.bias.requires_grad_(False)

        def forward(self, x):
            return self.second(self.first(x).tanh())

    model, x = Tied(), points()
    used = list(model.first.parameters())
    assert_close(derivatives(compile(model), x, used, 2), derivatives(model, x, used, 2))
    compile(model)(x).sum().backward()
    assert model.spare.weight.grad is None and model.second.bias.grad is None


@dataclass
class Cloud:
    positions: torch.Tensor
    power: int


def test_nested_arguments_and_results(graphs):
    def function(cloud, extras, *, mode, activation):
        y = activation(cloud.positions**cloud.power + extras["shift"][0])
        return {
            "top": y.max(1),
            "parts": [y.sum() if mode == "sum" else y.mean(), None, mode],
            "flags": y > 0,
        }

    compiled = compile(function)
    for size, power, mode, activation in [
        (5, 2, "sum", torch.sin),
        (7, 2, "sum", torch.sin),
        (5, 3, "sum", torch.sin),
        (5, 3, "mean", torch.cos),
    ]:
        arguments = Cloud(points(size), power), {"shift": (points(size),)}
        found, expected = (f(*arguments, mode=mode, activation=activation) for f in (compiled, function))
        assert found["parts"].pop() == expected["parts"].pop()
        assert_close(found, expected)
        assert found["top"].values.requires_grad and not found["top"].indices.requires_grad
    assert len(graphs) == 3


def test_any_axis_may_vary_and_sizes_of_one_and_zero_work(graphs):
    def function(x):
        return (x[:, :, None] * x[:, None]).sin().flatten()

    compiled = compile(function)
    for shape in [(4, 3), (5, 3), (5, 4), (6, 7), (2, 9), (1, 3), (0, 3)]:
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        assert_close(derivatives(compiled, x, orders=1), derivatives(function, x, orders=1))
    assert len(graphs) == 2 * 4


def test_a_size_that_is_built_in_is_never_reused_and_builds_are_limited(graphs):
    compiled = compile(lambda x: x.sum() / len(x))
    with pytest.warns(UserWarning, match="sets of sizes"):
        for size in range(2, 14):
            x = points(size, requires_grad=False)
            assert_close(compiled(x), 3 * x.mean())
    assert len(graphs) == 8


def test_an_output_without_a_cotangent_spreads_no_nan(graphs):
    x = torch.zeros(3, requires_grad=True)
    compile(lambda x: (2 * x, x.sqrt()))(x)[0].sum().backward()
    assert_close(x.grad, torch.full((3,), 2.0))


def test_detach_and_custom_backward_passes_are_kept(graphs):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return -SCALE * gradient

    def function(x):
        return Reversed.apply(x) ** 3 * x.detach()

    x = points()
    assert_close(derivatives(compile(function), x, orders=2), derivatives(function, x, orders=2))


def test_changed_globals_closures_attributes_and_arrays_are_seen(graphs, monkeypatch):
    settings, shifts, table, power = SimpleNamespace(gain=1.0), {"a": [0.0]}, TABLE.copy(), 2

    def helper(x):
        return SCALE * x

    def function(x):
        return helper(x) ** power * settings.gain + sum(shifts["a"]) + torch.from_numpy(table.copy())

    compiled, x = compile(function), points()
    changes = [
        lambda: None,
        partial(monkeypatch.setitem, globals(), "SCALE", 3.0),
        partial(setattr, settings, "gain", 0.5),
        partial(shifts["a"].append, 4.0),
        partial(table.fill, 7.0),
    ]
    for change in changes:
        change()
        assert_close(compiled(x), function(x))
    power = 3
    assert_close(compiled(x), function(x))
    assert len(graphs) == 6


def test_a_backward_pass_uses_the_values_of_its_own_forward_pass(graphs):
    compiled, x, total = compile(lambda x: (power * x) ** power), points(), 0
    for power in (2, 3):  # noqa: B007
        total = total + compiled(x).sum()
    power = 10
    total.backward()
    assert_close(x.grad, 8 * x + 81 * x**2)
    assert power == 10


def test_captured_tensors_get_gradients_and_may_be_replaced(graphs):
    def function(x, pair):
        return (x * weight * doubled).sin() * pair[0]

    x, weight, other = points(), points(1), points(1)
    bound = partial(lambda pair, x: function(x, pair), (other,))
    compiled = compile(bound)
    for _ in range(2):
        weight = points(1)
        doubled = 2 * weight
        assert_close(derivatives(compiled, x, [weight, other], 2), derivatives(bound, x, [weight, other], 2))
    assert len(graphs) == 3


def test_a_value_that_keeps_changing_ends_in_eager_mode(graphs):
    compiled, x = compile(lambda x, time: x * time), points()
    with pytest.warns(UserWarning, match="keeps changing"):
        for time in np.linspace(0, 1, 12).tolist():
            assert_close(compiled(x, time), x * time)
    assert len(graphs) == 8


def test_a_branch_on_a_value_is_never_stale(graphs):
    compiled, x = compile(lambda x: x**2 if x.sum() > 0 else -x), points().abs()
    with pytest.warns(UserWarning, match="depends on the values"):
        assert_close(compiled(x), x**2)
    assert_close(compiled(-x), x)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(4)], ids=["dropout", "batch norm"])
def test_training_mode_is_as_eager_and_evaluation_is_compiled(graphs, layer):
    eager, x = stack(layer), points()
    compiled = compile(copy.deepcopy(eager))
    results = []
    with pytest.warns(UserWarning, match="stays in eager mode"):
        for model in (compiled, eager):
            torch.manual_seed(1)
            results.append([model.train(mode)(x) for mode in (True, False, True, True, False)])
    assert_close(*results)
    assert_close(compiled.state_dict(), eager.state_dict())
    assert len(graphs) == 1


def test_other_effects_happen_once_for_each_call(graphs):
    log, x = [], points(requires_grad=False)
    expected = x + 5
    logging, writing = compile(lambda x: log.append(1) or x + len(log)), compile(lambda x: x.add_(1) * 2)
    rarely = compile(lambda x: x * (random.random() < 2))
    with pytest.warns(UserWarning) as caught:
        for count in range(1, 6):
            assert_close(logging(x), x + count)
            writing(x), rarely(x)
    assert_close(x, expected)
    messages = " ".join(str(warning.message) for warning in caught)
    assert all(words in messages for words in ("changes 'log'", "writes to an argument", "random"))


@pytest.mark.parametrize("kind", ["in place", "assigned", "running mean"])
def test_an_update_that_torch_does_not_count_happens_once(graphs, kind):
    def function(x, state):
        if kind == "in place":
            state.data.add_(x.detach().sum(0))
        elif kind == "assigned":
            state.data = state.data + x.detach().sum(0)
        else:
            nn.functional.batch_norm(x + 1, state, torch.ones_like(state), training=True)
        return x * 2

    states, batches = [], [0 * points(), points(), points()]
    with pytest.warns(UserWarning, match="stays in eager mode"):
        for run in (compile(function), function):
            states.append(torch.zeros(3, dtype=torch.float64))
            for x in batches:
                run(x, states[-1])
    assert_close(*states)


def test_a_cache_that_is_filled_once_does_not_stop_compilation(graphs):
    cache = {}

    def function(x):
        if "grid" not in cache:
            cache["grid"] = torch.arange(3.0)
        return x * cache["grid"]

    compiled, x = compile(function), points()
    for _ in range(3):
        assert_close(compiled(x), x * torch.arange(3.0))
    assert len(graphs) == 1


def test_what_cannot_be_watched_is_found_by_later_comparisons(graphs, tmp_path):
    path = str(tmp_path / "factor")

    def function(x):
        return x * np.loadtxt(path).item()

    compiled, x = compile(function), points()
    np.savetxt(path, [2.0])
    compiled(x)
    np.savetxt(path, [3.0])
    with pytest.warns(UserWarning, match="may be stale"):
        results = [compiled(x) for _ in range(3)]
    assert_close(results[-1], 3 * x)


@pytest.mark.parametrize("inner", [lambda u, x: u, lambda u, x: u * x], ids=["unreachable", "partial"])
def test_a_derivative_through_the_history_of_an_argument(graphs, inner):
    def function(u, x):
        return torch.autograd.grad(inner(u, x).sum(), x, create_graph=True)[0]

    x = points()
    with pytest.warns(UserWarning, match="stays in eager mode"):
        assert_close(compile(function)(x.sin(), x), function(x.sin(), x))


def ripple(x):
    return np.sum(np.sin(SCALE * x) * TABLE, axis=1) / np.linalg.norm(x, axis=1)


def test_it_composes_with_from_numpy(graphs, monkeypatch):
    compiled, x = compile(from_numpy(ripple)), points()
    for scale in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)

        def by_hand(x, scale=scale):
            return (scale * x).sin() @ torch.tensor(TABLE) / x.norm(dim=1)

        assert_close(derivatives(compiled, x, orders=2), derivatives(by_hand, x, orders=2))
    assert len(graphs) == 6


def test_it_works_under_torch_func_and_inside_itself(graphs):
    model, x = stack(), points()
    inner = compile(model)
    assert_close(torch.func.hessian(inner)(x[0]), torch.func.hessian(model)(x[0]))
    assert_close(compile(lambda x: inner(x) * 2)(x), model(x) * 2)
    assert len(graphs) == 1
    hessians = [
        torch.autograd.functional.hessian(lambda x, f=f: f(x).sum(), x, vectorize=True)
        for f in (inner, model)
    ]
    assert_close(*hessians)
    saved = checkpoint(inner, x, use_reentrant=False)
    assert_close(torch.autograd.grad(saved.sum(), x), torch.autograd.grad(model(x).sum(), x))


def test_it_decorates_a_method(graphs):
    class Scaled(nn.Linear):
        @compile
        def forward(self, x):
            return super().forward(x) * self.in_features

    x = points()
    for layer in (Scaled(3, 2).double(), Scaled(3, 2).double()):
        assert_close(layer(x), 3 * (x @ layer.weight.T + layer.bias))
    assert len(graphs) == 1


def test_a_graph_that_disagrees_is_not_used(monkeypatch):
    monkeypatch.setattr(inductor, "_build", lambda trace: lambda *a: [1.01 * x for x in trace.graph(*a)])
    x = points()
    with pytest.warns(UserWarning, match="differs from eager"):
        assert_close(compile(torch.sin)(x), x.sin())


def test_errors_are_the_functions_own(graphs):
    with pytest.raises(mlpot.MLPotError, match="function or a module"):
        compile(nn.Linear)
    compiled = compile(lambda x, index: x[index])
    compiled(points(), torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        compiled(points(), torch.tensor([0, 9]))
