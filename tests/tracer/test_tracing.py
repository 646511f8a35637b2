"""The meaning of NumPy and Python code is kept: aliases, masks, classes, imports and state."""

import abc
import functools
import math
import sys
import threading
from collections import defaultdict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlpot.errors import TraceError
from tests.tracer.tracing import agrees, traced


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
    return (
        np.abs(np.exp(1j * x).sum(0)) ** 2
        + np.multiply.outer(x[0], x[1]) @ x[2]
        + x[:3, :2].copy().view(complex).imag
    )


def copies_do_not_alias(x):
    columns, row = x.T.reshape(-1), x[0].flatten()
    x.shape = (12,)
    x[::-1][0] *= 2
    columns[0] = row[1] = 0
    return x + columns + row.sum()


def views_made_before_a_write(x):
    whole = np.eye(3) * 2
    row, flat, other = whole[1], np.ravel(whole), whole.copy()
    row[:2] = x[0, :2]
    flat += x[:3].ravel()
    return whole @ other + row


def masks_written_twice(x):
    r, energies = np.linalg.norm(x, axis=1), np.zeros(4)
    energies[r < 0.9] += np.where(r[r < 0.9] > 0.7, 1 / r[r < 0.9], 2)
    far = ~(r < 0.9)
    units = x[far] / r[far][:, None]
    return energies + np.dot(r[far], r[far]) + np.sum(np.sum(units**3, axis=1))


def number_types(x):
    import cmath as complex_math

    assert isinstance(x, np.ndarray) and isinstance(x[0, 0], (int, float)) and x.dtype == np.float64
    phase = complex_math.exp(complex(x[0, 0], x[0, 1]))
    return np.float64(phase.real) + np.exp([x[1, 0], 2]) + max(-1, min(0.5, x[2, 2])) + np.finfo(float).eps


def text_and_python_containers(x):
    print("E = %.3f" % x[0, 0], f"{x[0, 1]:.2f}", x[0])  # noqa: UP031
    cells = defaultdict(list)
    for row in x:
        cells[tuple(np.floor(2 * row).astype(int))].append(row)
    return sum(len(rows) * rows[0] for rows in cells.values()) * sorted(x[0])[1]


class Shape(abc.ABC):
    def __init__(self, width):
        self.work = np.zeros(3)
        self.width = width

    def energy(self, x):
        self.work[:] = x[0]
        return math.exp(self.work.sum() * self.scale)

    @property
    @abc.abstractmethod
    def scale(self): ...


class Well(Shape):
    OFFSET = np.arange(3.0)

    @property
    def scale(self):
        return math.sqrt(self.width + self.work[0])

    @staticmethod
    def length(vector):
        return math.hypot(*vector)

    def energy(self, x):
        return super().energy(x) + self.length(x[1] - Well.OFFSET)


@dataclass(frozen=True, slots=True)
class Point:
    x: float
    y: float

    def __abs__(self):
        return math.hypot(self.x, self.y)


Bond = namedtuple("Bond", "first second form")
SETTINGS = SimpleNamespace(terms={"well": Well(2.0)}, bonds=[Bond(0, 1, lambda r: math.sin(r))], history=[])


def objects(x):
    total = SETTINGS.terms["well"].energy(x) + Well(x[2, 0]).energy(x) + abs(Point(*x[3, :2]))
    SETTINGS.history.append(total)
    return total + sum(bond.form(math.dist(x[bond.first], x[bond.second])) for bond in SETTINGS.bonds)


COMMON, WORK = None, np.zeros(4)


def store(x):
    global COMMON
    COMMON = x**2
    WORK[:] = x[:, 0]


@functools.lru_cache
def pairs(count):
    return np.triu_indices(count, 1)


@np.errstate(divide="ignore")
def common_block(x):
    store(x)
    first, second = pairs(len(x))
    return COMMON[first, 0] * functools.partial(np.multiply, 2)(WORK[second])


COMPILING = [
    writes_through_a_view,
    numbers_are_copies,
    last_write_wins,
    masks,
    masked_singularities,
    python_numbers,
    mixed_index,
    complex_numbers,
    copies_do_not_alias,
    views_made_before_a_write,
    masks_written_twice,
    number_types,
    objects,
    common_block,
]


@pytest.mark.slow
@pytest.mark.parametrize("function", [*COMPILING, text_and_python_containers])
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_semantics(function, seed):
    agrees(function, seed, "required" if function in COMPILING else "if it has one")


def test_the_users_objects_and_modules_are_left_alone_also_for_other_threads():
    seen = []

    def look():
        module = sys.modules[__name__]
        seen.append(
            (module.np is sys.modules["numpy"], type(sys.modules["numpy"].zeros(1)), type(module.COMMON))
        )

    real_look = SimpleNamespace(run=threading.Thread(target=look))

    def function(x):
        total = objects(x) + common_block(x).sum()
        real_look.run.start()
        real_look.run.join()
        return total

    common_block(np.ones((4, 3)))
    before = len(SETTINGS.history), SETTINGS.terms["well"].work.tolist(), WORK.tolist()
    traced(function, torch.rand(4, 3, dtype=torch.float64))
    assert (len(SETTINGS.history), SETTINGS.terms["well"].work.tolist(), WORK.tolist()) == before
    assert seen == [(True, np.ndarray, np.ndarray)] and type(COMMON) is np.ndarray


def hides_the_failure(x):
    try:
        return x.byteswap().sum() + np.asarray(x, np.float32).sum()
    except AttributeError:
        try:
            return np.asarray(x, np.float32).sum()
        except Exception:
            return 0.0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: x.byteswap(),
            r"\.byteswap is not supported at .*test_tracing.py:\d+ \(`lambda x: x.byteswap",
        ),
        (hides_the_failure, "float32"),
        (lambda x: float(f"{x[0, 0]:.8f}"), "gradient would be lost"),
        (
            lambda x: np.array(np.random.default_rng(0).random(3).__setitem__(0, x[0, 0])),
            "gradient would be lost",
        ),
        (
            lambda x: np.linalg.cond(x) * __import__("scipy.special").special.zeta(x + 2),
            "zeta has no known derivative",
        ),
    ],
)
def test_a_lost_gradient_is_never_passed_over(function, message):
    with pytest.raises(TraceError, match=message):
        traced(function, torch.rand(4, 3, dtype=torch.float64, requires_grad=True)).sum().backward()
