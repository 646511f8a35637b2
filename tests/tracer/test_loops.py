"""Loops are deferred and batched. Results are compared with NumPy's own, and with its finite differences."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.interpolate import CubicSpline
from torch.utils._python_dispatch import TorchDispatchMode

from mlpot.compiler.scalar.graph import record_graph
from mlpot.errors import TooManyOperationsError, TraceError, ValuesNeededError
from mlpot.tracer import context
from tests.compiler.test_scalar_graph import evaluated
from tests.helpers import numerical_gradient
from tests.tracer.tracing import flat, traced

GRID = np.linspace(0, 6, 12)
SPLINE = CubicSpline(GRID, np.cos(GRID))


def points(count, seed=0):
    return np.random.default_rng(seed).uniform(0, 2, (count, 3))


def pairs(x):
    return itertools.combinations(range(len(x)), 2)


def triplets(x):
    total = 0
    for a, b, c in itertools.combinations(x, 3):
        total += np.dot(a - b, c - b) / (np.linalg.norm(a - b) * np.linalg.norm(b - c)) ** 3
    return total


def scratch_memory_and_a_cutoff(x):
    d, energies, count = np.zeros(3), np.zeros(len(x)), 0
    for i, j in pairs(x):
        for k in range(3):
            d[k] = x[i, k] - x[j, k]
            d[k] -= 1.7 * round(d[k] / 1.7)
        r = math.sqrt(d @ d)
        if r > 1:
            continue
        count += 1
        if r < 0.6:
            energies[i] += r**2
        else:
            energies[j] -= math.exp(-r)
    return energies * count


def filled_matrix(x):
    r = np.ones((len(x), len(x)))
    for i, j in pairs(x):
        r[i, j] = r[j, i] = np.sum((x[i] - x[j]) ** 2)
    return np.exp(-r).sum(axis=0)


class Bond:
    def __init__(self, i, j):
        self.i, self.j, self.stiffness, self.length = i, j, 1 + i / 7, 1 + j / 9

    def energy(self, x):
        self.normal = np.cross(x[self.i], x[self.j])
        stretch = np.clip(np.einsum("a,a", self.normal, self.normal), 0.1, 3) - self.length
        return self.stiffness * stretch**2


def list_of_objects(x):
    return np.array([Bond(*pair).energy(x) for pair in pairs(x)])


def rows_of_unequal_length(x):
    flat_x = x.reshape(-1)
    return sum(
        np.sum(np.linalg.norm(x[:i] - flat_x[3 * i : 3 * i + 3], axis=1) ** -1) for i in range(1, len(x))
    )


def rows_under_a_mask(x):
    total = 0.0
    for i in range(1, len(x)):
        r = np.sqrt(((x[:i] - x[i]) ** 2).sum(1))
        near = r[r < 1.5]
        near -= 1.5
        r[r < 1.5] = near**2
        total += np.sum(near**3) + r.sum()
    return total


def tables(x):
    lengths = [np.linalg.norm(x[i] - x[j]) for i, j in pairs(x)]
    return sum(SPLINE(r) + np.interp(r, GRID, GRID**2) for r in lengths)


def small_matrices(x):
    total = 0.0
    for i, j in pairs(x):
        frame = np.diag(1 + x[i] ** 2) + np.outer(np.roll(x[j], 1), x[i]) / 9
        total += np.linalg.det([x[i], x[j], frame[0]]) + np.vecdot(np.linalg.inv(frame)[0], x[j])
        total += math.hypot(*x[j])
    return total


def scattered(x):
    density = np.zeros(len(x))
    for i, j in pairs(x):
        np.add.at(density, [i, j, i], np.exp(x[i] - x[j]))
    return np.sqrt(density)


def forces_that_are_not_needed(x):
    energy, forces = 0.0, np.zeros_like(x)
    for i, j in pairs(x):
        d = x[i] - x[j]
        energy += np.exp(-d @ d)
        forces[i] += np.arctan(d)
        forces[j] -= np.arctan(d)
    return energy


INDEPENDENT = [
    triplets,
    scratch_memory_and_a_cutoff,
    filled_matrix,
    list_of_objects,
    rows_of_unequal_length,
    rows_under_a_mask,
    tables,
    small_matrices,
    scattered,
    forces_that_are_not_needed,
]


def recurrence(x):
    total, history = 0.0, []
    for row in x:
        total += np.sin(total) + row[0]
        total = row[1] - total
        history.append(total)
    return total, np.array(history)


def views_from_before_and_within(x):
    y = np.zeros((len(x), 3))
    column, backward, first, wide = y[:, 1], y[::-1], x[0], x.T
    for i in range(len(x)):
        row = y[i]
        copy = y[[i]]
        row += x[i] * column.sum() + backward[i] + first
        copy += 1
        x[i - 1] *= 0.5
        wide[2, i] = row[0]
    return y, column, backward, first, x, copy


def a_mask_from_before_the_loop(x):
    squares, near = np.zeros_like(x), x[x < 1]
    total = sum(x[i] for i in range(len(x)))
    squares[x < 1] = near**2
    return squares * total


def rows_that_are_too_long_to_defer(x):
    grid, table = np.linspace(0, 2, 1100), np.ones((20, 1100))
    for i, row in enumerate(x):
        table[2 * i] = np.cos(grid - row[0])
        table[2 * i, ::2] *= row[1]
    return table[:, ::100] ** 2


def constants_that_change_later(x):
    weights, terms = np.ones(3), []
    for row in x:
        terms += [weights * row, np.cross(row, weights)]
        weights[0] += 1
    return np.array(terms)


def integers_and_flags(x):
    counts, total = np.zeros(3, int), 0.0
    for row in x:
        counts += row > 1
        counts[0] = 3 * row[1]
        total += (row[0] > 1) * row[1] + np.floor(4 * row[2]).astype(int) ** 2 * row[0] / 2
    return total + counts * x[0]


def an_array_that_is_one_of_two(x):
    total = np.zeros(3)
    for row in x:
        if row[0] > 1:
            total += row
            total[:2].fill(row[2])
        best = row if row[1] > 1 else -row
        total = total + best**2
    return total


def masked_infinities(x):
    total = 0.0
    for a, b in itertools.product(x, repeat=2):
        r = np.linalg.norm(a - b)
        total += np.where(r > 0, 1 / r, 0.0)
    return total


def a_function_of_each_within(x):
    squares = [row[0] ** 2 for row in x]
    each = np.vectorize(lambda y: sum(y**k * square for k, square in enumerate(squares)))(x[:, 1])
    return each, np.array(squares)


def steered_by_values(x):
    order = sorted(range(len(x)), key=lambda i: x[i] @ x[i])
    return sum(k * x[i] for k, i in enumerate(order))


OTHERS = [
    recurrence,
    views_from_before_and_within,
    rows_that_are_too_long_to_defer,
    a_mask_from_before_the_loop,
    constants_that_change_later,
    integers_and_flags,
    an_array_that_is_one_of_two,
    masked_infinities,
    a_function_of_each_within,
    steered_by_values,
]


def graph_of(function, x):
    return record_graph(lambda tensor: traced(function, tensor), [torch.tensor(x)])


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("function", INDEPENDENT + OTHERS)
def test_a_loop_gives_what_numpy_does(function):
    x = points(9)
    expected = flat(function(x.copy()))
    weights = np.random.default_rng(1).normal(size=expected.shape)
    found = traced(function, leaf := torch.tensor(x, requires_grad=True))
    (gradient,) = torch.autograd.grad(found @ torch.tensor(weights), leaf)
    np.testing.assert_allclose(found.detach(), expected, rtol=1e-12, atol=1e-12)
    differences = numerical_gradient(lambda y: flat(function(y.copy())) @ weights, x)
    np.testing.assert_allclose(gradient, differences, rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("function", INDEPENDENT + OTHERS)
def test_a_loop_without_values_gives_what_numpy_does(function):
    samples = [points(9, seed) for seed in range(2)]
    try:
        found = torch.vmap(lambda x: traced(function, x))(torch.tensor(np.array(samples)))
    except ValuesNeededError:
        assert function is steered_by_values
    else:
        np.testing.assert_allclose(found, [flat(function(x)) for x in samples], rtol=1e-12, atol=1e-12)


def test_what_a_loop_reads_is_guarded():
    graph = graph_of(steered_by_values, x := points(9))
    near, far = (evaluated(graph, torch.tensor(y)) for y in (x * 1.01, x[[*range(7), 8, 7]]))
    assert [near[node] for node in graph.outputs[0]] == pytest.approx(steered_by_values(x * 1.01))
    assert all(near[node] == value for node, value in graph.guards)
    assert any(far[node] != value for node, value in graph.guards)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def operations(function, count, with_values=True):
    def run(x):
        return traced(function, x)

    with Counting() as counting:
        (run if with_values else torch.vmap(run))(torch.tensor(points(count))[() if with_values else None])
    return counting.names


@pytest.mark.parametrize("with_values", [True, False])
@pytest.mark.parametrize("function", INDEPENDENT)
def test_more_rounds_take_no_more_operations(function, with_values):
    few, many = (len(operations(function, count, with_values)) for count in (10, 20))
    assert many < 1.15 * few


def test_work_that_is_not_needed_never_runs():
    # But for the rounds by which a loop is recognized.
    assert operations(forces_that_are_not_needed, 20).count("atan") < 2 * context.REPEATS_OF_A_LOOP


def test_an_error_in_a_loop_names_its_line():
    def overruns(x):
        return sum(x[i + 1] @ x[i] for i in range(len(x)))

    with pytest.raises(TraceError, match=r"IndexError.*x\[i \+ 1\]"):
        traced(overruns, torch.tensor(points(20)))


def test_a_loop_is_given_up_once_it_passes_the_limit(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(context, "MAXIMUM_OPERATIONS", 500)
    with pytest.raises(TooManyOperationsError):
        traced(endless, torch.tensor(points(2)))
