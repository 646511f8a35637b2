"""Each traced operation against real NumPy, for its value and its gradient."""

import math

import numpy as np
import pytest
import scipy.special
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import distance

from mlpot.legacy.elementwise import ARITHMETIC, EXACT, INEXACT
from mlpot.legacy.functions import FUNCTIONS, VIEWS
from mlpot.legacy.user_function import UserFunction
from tests.helpers import numerical_gradient

GRID = np.linspace(0.2, 0.8, 7)


def agrees(function, seed):
    random = np.random.default_rng(seed)
    x = random.uniform(0.1, 0.9, (4, 3))
    expected = np.asarray(function(x.copy()), float)
    weights = random.normal(size=expected.shape)
    leaf = torch.tensor(x, requires_grad=True)
    found = UserFunction(function).trace(leaf, {})
    assert found.shape == expected.shape
    np.testing.assert_allclose(found.detach(), expected, rtol=1e-11, atol=1e-13)
    (gradient,) = torch.autograd.grad((found * torch.tensor(weights)).sum() + 0 * leaf.sum(), leaf)
    slopes = numerical_gradient(lambda y: np.sum(np.asarray(function(y), float) * weights), x)
    np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", [*ARITHMETIC, *EXACT, *INEXACT])
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_ufunc(name, seed):
    ufunc = getattr(np, name, None) or getattr(scipy.special, name)
    if name.startswith(("bitwise", "logical", "invert")):
        agrees(lambda x: ufunc(*[x > 0.5, x[0] > 0.4][: ufunc.nin]), seed)
        return
    agrees(lambda x: ufunc(*[x[1:], x[0]][: ufunc.nin]), seed)
    if ufunc.nin == 2:
        agrees(lambda x: ufunc(x, 0.37), seed)
        agrees(lambda x: ufunc(2, x), seed)


def square(x):
    return x[:3] + 2 * np.eye(3)


# How to call each function that needs more than one array.
CALLS = {
    np.where: lambda f, x: f(x > 0.5, x, 2),
    np.select: lambda f, x: f([x > 0.6, x > 0.3], [x, x**2], default=1.0),
    np.clip: lambda f, x: f(x, 0.3, None) + x.clip(0.2, 0.7),
    np.dot: lambda f, x: f(x, x[0]) + f(np.arange(3), x.T),
    np.inner: lambda f, x: f(x, x),
    np.outer: lambda f, x: f(x, x[0]),
    np.cross: lambda f, x: f(x, x[0]),
    np.einsum: lambda f, x: f("ia,ja->ij", x, x),
    np.roll: lambda f, x: f(x, 1) * f(x, 1, axis=0),
    np.repeat: lambda f, x: f(x, 2, axis=1),
    np.tile: lambda f, x: f(x, (2, 1)),
    np.broadcast_to: lambda f, x: f(x, (2, 4, 3)),
    np.append: lambda f, x: f(x, 1.0),
    np.bincount: lambda f, x: f([0, 2, 2, 5], weights=x[:, 0], minlength=7),
    np.interp: lambda f, x: f(x, GRID, GRID**3) + f(x[0, 0], GRID, GRID**2, left=4.0),
    np.polyval: lambda f, x: f([1, -2, 0.5], x),
    np.linalg.norm: lambda f, x: f(x) + f(x, axis=1, keepdims=True),
    np.linalg.solve: lambda f, x: f(square(x), x[3]),
    distance.cdist: lambda f, x: f(x, x[:2]),
    np.reshape: lambda f, x: f(x.T, (2, -1)),
    np.swapaxes: lambda f, x: f(x, 0, 1),
    np.moveaxis: lambda f, x: f(x[None], 0, -1),
    np.expand_dims: lambda f, x: f(x, 1),
    **dict.fromkeys([np.linalg.det, np.linalg.inv, np.linalg.eigvalsh], lambda f, x: f(square(x))),
    **dict.fromkeys([np.sum, np.mean, np.max, np.min, np.prod], lambda f, x: f(x) + f(x, axis=0)),
    **dict.fromkeys([np.any, np.all, np.nonzero], lambda f, x: f(x > 0.3)),
    **dict.fromkeys(
        [np.concatenate, np.stack, np.vstack, np.hstack, np.column_stack], lambda f, x: f([x[0], x[2]])
    ),
}


@pytest.mark.parametrize("function", [*FUNCTIONS, *VIEWS], ids=lambda function: function.__name__)
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_array_function(function, seed):
    call = CALLS.get(function, lambda f, x: f(x))
    agrees(lambda x: call(function, x), seed)


def writes_through_a_view(x):
    column, flat = x[:, 0], x.reshape(-1)
    column *= x[:, 1]
    x[1:][::-1][0] = flat[0]
    return x * flat.sum()


def numbers_are_copies(x):
    first = kept = x[0, 0]
    first += 1
    x[0, 0] = 5
    return first * kept


def last_write_wins(x):
    target = np.zeros(3)
    target[[0, 2, 0, 2]] = x[:, 0]
    np.add.at(target, [1, 1, 0, 2], x[:, 1])
    return target


def masks(x):
    result = np.ones_like(x)
    result[x > 0.5] = x[x > 0.5] ** 2
    result[x < 0.2] = 0
    return result[np.eye(4, 3, dtype=bool)]


def masked_singularities(x):
    squares = ((x[:, None] - x) ** 2).sum(-1)
    with np.errstate(all="ignore"):
        return np.where(squares > 0, np.log(squares) / np.sqrt(squares) * squares**-3 * 1e-4, 0)


def python_numbers(x):
    from math import sin

    return float(
        math.exp(x[0, 0])
        + sin(x[1, 1].item())
        + math.atan2(*x[2, :2])
        + np.array(x.tolist(), dtype=float).sum()
    )


def mixed_index(x):
    return (x[:, :, None] * x[:, None])[1, :, [0, 2]]


def complex_numbers(x):
    return np.abs(np.exp(1j * x).sum(0)) ** 2 + np.multiply.outer(x[0], x[1]) @ x[2]


@pytest.mark.parametrize(
    "function",
    [
        writes_through_a_view,
        numbers_are_copies,
        last_write_wins,
        masks,
        masked_singularities,
        python_numbers,
        mixed_index,
        complex_numbers,
    ],
)
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_numpy_semantics(function, seed):
    agrees(function, seed)
