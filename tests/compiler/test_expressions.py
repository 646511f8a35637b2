"""Kernels against NumPy: every operation for every type, and seeded random expressions."""

from collections import Counter

import numpy as np
import pytest

from mlpot.compiler.lanes import cpp
from tests.compiler import expressions
from tests.compiler.expressions import Expression, compare, compare_random

pytestmark = pytest.mark.slow

PARTS = 6


@pytest.fixture(scope="module")
def operations():
    return list(expressions.every_operation())


@pytest.mark.parametrize("part", range(PARTS))
def test_every_operation_for_every_type(operations, part):
    own, tally = operations[part::PARTS], Counter()
    faults = [f for k in range(0, len(own), 20) for f in compare(own[k : k + 20], np.float64, False, tally)]
    assert not faults
    assert tally["expressions"] > 0.9 * len(own) and tally["values"] > 25 * tally["expressions"]
    assert tally["derivatives"] > 4 * tally["expressions"]


def test_random_expressions():
    tally = Counter()
    assert not compare_random(0, 100, tally)
    assert tally["expressions"] > 70 and tally["values"] > 20 * tally["expressions"]


def lines(*texts):
    return Expression(True, [(text, ()) for text in texts])


# Where the last digit decides, or a type is not a float.
DELICATE = [
    lines("2**m"),
    lines("2.0**m == 8"),
    lines("10.0**-m == 0.01"),
    lines("49 * m / (49 * m) == 1"),
    lines("np.minimum(x, 49) / 49 < 1"),
    lines("(49 / x).astype(int)"),
    lines("np.sign(0.1 * m - 0.1 * n)"),
    lines("x % 0.1"),
    lines("x // 0.1"),
    lines("np.cos(x) == 1"),
    lines("np.maximum(p, q)"),
    lines("np.max(p) + 2 * np.min(q)"),
    lines("np.min(m * 2**40)"),
    lines("np.any(x[0])"),
    lines("q @ p"),
    lines("np.sign(np.sin(np.pi * m))"),
    lines("np.mean(q[:3]) + np.average(m, weights=m * m + 1) + np.sinc(m).sum()"),
    lines("np.heaviside(x / y, 3) < 1"),
    lines("np.fmod(np.floor(m), n + 100)"),
    lines("np.isinf(np.exp(x))"),
    lines("np.isnan(np.clip(m, 0, y / y))"),
    lines("np.reciprocal(m) + np.dot(p, q)"),
]


def test_ties_and_types():
    tally = Counter()
    assert not compare(DELICATE, np.float64, False, tally)
    assert tally["expressions"] == len(DELICATE) and tally["values"] > 25 * len(DELICATE)


def test_integers_that_outgrow_a_float32_kernel_are_left_to_numpy():
    tally = Counter()
    assert not compare([lines("m**7 / 1e9"), lines("m * 3_000_000_000 / 1e9")], np.float32, False, tally)
    assert tally["no kernel"] == 1 and tally["values"] and tally["values left to the function"]


@pytest.mark.parametrize(
    ("kind", "name", "text", "line"),
    [
        ("f", "div", "v_div<false>({0}, {1})", "49 * m / (49 * m) == 1"),
        ("b", "or", "v_max({0}, {1})", "np.maximum(p, q)"),
        ("f", "cos", "v_sin<{exact}>({0})", "np.sin(x)"),
    ],
)
def test_the_comparison_finds_a_wrong_lowering(monkeypatch, kind, name, text, line):
    monkeypatch.setitem(cpp.CPP, (name, kind), text)
    monkeypatch.setattr(expressions.Kernel, "require_same", lambda *_: None)
    assert compare([lines(line)], np.float64, False, Counter())
