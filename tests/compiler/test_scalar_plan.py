"""The interpreter's values and gradients, against torch's autograd at other points than the recorded one."""

import numpy as np
import pytest
import torch

from mlpot.compiler.lanes.program import DIVISIONS, FLOAT_FUNCTIONS, ROUNDINGS
from mlpot.compiler.scalar.graph import record_graph
from mlpot.compiler.scalar.library import Status, load_interpreter
from mlpot.compiler.scalar.plan import Plan
from mlpot.errors import NotOneGraphError


def points(seed, count=7):
    return torch.from_numpy(np.random.default_rng(seed).uniform(-0.95, 0.95, (count, 3)))


def planned(function, x):
    return Plan(load_interpreter(), record_graph(function, [x], may_call=True), [x.numpy()])


def assert_as_autograd(function, count=7, plan=None):
    plan = plan or planned(function, points(0, count))
    for seed in (1, 2):
        x = points(seed, count).requires_grad_()
        values = function(x)
        (gradient,) = torch.autograd.grad(values.sum() + 0 * x.sum(), x)
        assert plan.run(x.numpy(force=True).tobytes()) == Status.DONE
        assert plan.results == pytest.approx(values.numpy(force=True).ravel(), rel=1e-10, abs=1e-11)
        assert plan.descent == pytest.approx(-gradient.numpy().ravel(), rel=1e-9, abs=1e-10)


def distances(x):
    i, j = torch.triu_indices(len(x), len(x), 1)
    return (x[i] - x[j]).norm(dim=1)


BINARY = ("div", "atan2", "copysign", "maximum", "minimum", "add", "sub", "mul", *DIVISIONS[:2])
UNARY = [x for x in (*FLOAT_FUNCTIONS, *ROUNDINGS, "abs", "sign") if x not in BINARY and hasattr(torch, x)]


@pytest.mark.parametrize("name", UNARY)
def test_each_function_of_one_number(name):
    function, shift = getattr(torch, name), 2 * (name.startswith("log") or name in ("sqrt", "rsqrt", "acosh"))
    # Both signs of one difference, which the simplifier takes for one node.
    assert_as_autograd(
        lambda x: (
            function(shift + (x - x.flip(0) / 2) / 1.5) * x + function(shift + (x.flip(0) / 2 - x) / 1.5)
        )
    )


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_each_function_of_two_numbers(name, signs):
    function = getattr(torch, name)
    assert_as_autograd(lambda x: function(signs[0] * x[:, 0], signs[1] * x[:, 1]) * x[:, 2])


def chain(x):
    total = 0
    for a, b in zip(x.repeat(3, 1), x.flip(0).repeat(3, 1).roll(1, 0), strict=True):
        total = 2 * (a * b).sum().exp() - total + a[0]
    return total


def written_complex(x):
    z = torch.zeros(4, 3, dtype=torch.complex128)
    z[1:] = torch.complex(x[:3], x[3:6])
    z[0] += x[6] * (2 - 1j)
    z[[0, 2]] = z[[0, 2]] * z[1].clone()
    return (z.conj().imag * (z**3 / (z + 2j)).real + (z**-2).angle() + (z.sqrt() / 3).real).sum(0)


WAVES, KNOTS = points(9, 5) * 3, torch.linspace(-1, 1, 9, dtype=torch.float64)
FUNCTIONS = {
    "a constant": lambda x: torch.ones(2, dtype=x.dtype),
    "its input": lambda x: -x,
    "powers": lambda x: (-x) ** 3 + x**-2 + x**0 + (-x) ** -5 + (x + 1) ** 1.5 + (x + 1) ** x.flip(0) + 2**x,
    "a full matrix": lambda x: (1 + ((x[:, None] - x) ** 2).sum(-1)).log().sum(1),
    "sums of sums": lambda x: (distances(x) - distances(x).mean()).square().sum().sqrt() * x.amax(),
    "a chain": chain,
    "products": lambda x: (x @ x.T @ x.repeat(1, 4) @ x.repeat(2, 1)[:12]).tanh(),
    "integers": lambda x: x * (((5 * x).long() * 3 % 4) ^ ~(7 * x).floor().long() // 2),
    "flags": lambda x: x * (~(x > 0) & (x < -0.3) | (x >= 0.5) ^ (x != x.flip(0))),
    "a table": lambda x: x * KNOTS.exp()[torch.searchsorted(KNOTS, x) - 5],
    "a structure factor": lambda x: (torch.exp(1j * (WAVES @ x.T)) @ (KNOTS[:7] + 0j)).abs() ** 2,
    "complex arrays": written_complex,
    "sorting": lambda x: distances(x).sort().values.cumsum(0) + x[x[:, 0].argmin()[None]].sum(),
    "long sorting": lambda x: (x.flatten() * x[:4, :1].exp()).flatten().sort().values.cumsum(0),
    "eigenvalues": lambda x: torch.linalg.eigvalsh((x @ x.T).exp()).sqrt() + torch.linalg.svdvals(x)[0],
    "solutions": lambda x: torch.linalg.solve((x @ x.T).exp(), torch.linalg.solve(x[:3], x.T)[0].sin()),
    "an inverse": lambda x: torch.linalg.inv(x[:3]) @ torch.linalg.inv(x[:2, :2]).sum().lgamma().expand(3),
    "a transform": lambda x: torch.fft.fft(x[:, 0]).abs().cumprod(0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_whole_functions(name):
    assert_as_autograd(FUNCTIONS[name])


def test_more_terms_than_a_block_with_constants_of_their_own():
    strengths = torch.linspace(2, 3, 435, dtype=torch.float64)
    assert_as_autograd(lambda x: (-strengths * distances(x)).exp().sum() + distances(x).amax(), 30)


def test_a_masked_infinity_or_nan_has_no_gradient():
    plan = planned(lambda x: torch.where(x > 0, x.sqrt() + 1 / x.clamp(min=0), 0), points(0))
    assert_as_autograd(lambda x: (x > 0) * (x.abs().sqrt() + 1 / x.abs()), plan=plan)


def test_a_product_with_zero_keeps_a_nan():
    assert_as_autograd(lambda x: x * (0 * x.detach().log()).isnan())


@pytest.mark.parametrize(
    ("function", "status"),
    [
        (lambda x: x * 2 if x[0, 0] < 1 else x, Status.GUARD_FAILED),
        (lambda x: x[x < 1].sum(), Status.GUARD_FAILED),
        (lambda x: x.sum() * len(x.abs().long().unique()), Status.GUARD_FAILED),
        (lambda x: (1 - x).log(), Status.NOT_FINITE),
        (lambda x: KNOTS[x.long()], Status.NOT_FINITE),
        (lambda x: x * (x.long() ** 18 % 7), Status.NOT_FINITE),
        (lambda x: torch.linalg.cholesky(torch.diag(1 - x[0])), Status.GUARD_FAILED),
    ],
)
def test_it_says_where_it_does_not_hold(function, status):
    plan = planned(function, x := points(0))
    assert plan.run(x.numpy().tobytes()) == Status.DONE
    x[0, 0] = 11
    assert plan.run(x.numpy().tobytes()) == status


def test_an_operation_with_no_scalar_form_matters_only_if_it_is_needed():
    assert not record_graph(lambda x: (x.lgamma(), x.sin())[1], [points(0)]).calls
    with pytest.raises(NotOneGraphError, match="lgamma has no scalar form"):
        record_graph(torch.lgamma, [points(0)])
