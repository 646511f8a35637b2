"""Comparing a traced function of a (4, 3) array with the real one."""

import numpy as np
import torch

from mlpot.compiler.scalar.graph import record_graph
from mlpot.compiler.scalar.library import Status, load_interpreter
from mlpot.compiler.scalar.plan import Plan
from mlpot.compiler.tracing import Trace
from mlpot.errors import NotOneGraphError
from mlpot.tracer.call import tracing
from mlpot.tracer.context import REPEATS_OF_A_LOOP
from tests.helpers import numerical_gradient


def flat(result):
    """Real numbers from any result."""
    parts = [np.ravel(part) * (1 + 0j) for part in (result if isinstance(result, tuple | list) else [result])]
    return np.concatenate([part.real + 0.7 * part.imag for part in parts])


def traced(function, x):
    with tracing(function, x.dtype, x.device) as (tracer, rebind):
        result = rebind(function)(tracer.wrap(x))
        parts = [
            tracer.tensor(part).flatten()
            for part in (result if isinstance(result, tuple | list) else [result])
        ]
    return torch.cat([part.real + 0.7 * part.imag if part.is_complex() else part.double() for part in parts])


def graph_of(function, weights):
    """Value and gradient as one graph, recorded without values."""

    def both(x):
        gradient, values = torch.func.grad(
            lambda y: ((values := traced(function, y)) @ weights, values), has_aux=True
        )(x)
        return values, gradient

    return Trace(both, [torch.ones(4, 3, dtype=torch.float64)], [()]).graph


def in_a_loop(function, x, weights):
    """Value and gradient from the last of several calls that are deferred, and batched where they can be."""

    def rounds(y):
        for _ in range(REPEATS_OF_A_LOOP):
            y[0]
        results = [function(y * scale) for scale in (0.98, 0.99, 1.0)]
        return [part for each in results for part in (each if isinstance(each, tuple | list) else [each])]

    leaf = torch.tensor(x, requires_grad=True)
    found = traced(rounds, leaf)[-len(weights) :]
    return found.detach(), *torch.autograd.grad(found @ torch.tensor(weights) + 0 * leaf.sum(), leaf)


def by_a_plan(function, x, weights):
    """Value and gradient from a scalar graph that was recorded nearby, unless a guard fails."""
    near = x + 1e-6 * np.arange(1, 13).reshape(4, 3)
    graph = record_graph(
        lambda y: traced(function, y) * torch.tensor(weights), [torch.tensor(near)], may_call=True
    )
    plan = Plan(load_interpreter(), graph, [near])
    if (status := plan.run(x.tobytes())) == Status.GUARD_FAILED:
        return []
    assert status == Status.DONE
    return [(plan.results / weights, -plan.descent.reshape(4, 3))]


def agrees(function, seed, graph="if it has one"):
    """Eagerly, for one seed in a loop and a plan, and as a graph if it has one or `graph` is "required"."""
    random = np.random.default_rng(seed)
    x = random.uniform(0.1, 0.9, (4, 3))
    with np.errstate(all="ignore"):
        expected = flat(function(x.copy()))
        weights = random.normal(size=expected.shape)
        differences = numerical_gradient(lambda y: flat(function(y)) @ weights, x)
    leaf = torch.tensor(x, requires_grad=True)
    found = traced(function, leaf)
    results = [(found.detach(), *torch.autograd.grad(found @ torch.tensor(weights) + 0 * leaf.sum(), leaf))]
    if seed == 0:
        results += [in_a_loop(function, x, weights), *by_a_plan(function, x, weights)]
    try:
        results.append(graph_of(function, torch.tensor(weights))(torch.tensor(x)))
    except NotOneGraphError as error:
        if graph == "required" or "depends on the values" not in str(error):
            raise
    for values, gradient in results:
        np.testing.assert_allclose(values, expected, rtol=1e-10, atol=1e-12)
        np.testing.assert_allclose(gradient, differences, rtol=1e-5, atol=2e-6)
