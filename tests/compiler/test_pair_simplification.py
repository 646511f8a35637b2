"""A simplified pair kernel gives what NumPy gives, at ties, poles and the ends of its range too."""

import itertools
import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch

from mlpot.compiler.lanes.kernel import Kernel, record
from mlpot.compiler.pairs.bounds import Bounds, bounds_of
from mlpot.errors import MLPotError, NotOneGraphError
from tests.compiler.expressions import FLOATS, Expression, faults_of, random_expression
from tests.helpers import operations_of

pytestmark = pytest.mark.slow

SPAN = 1e-12, 9.0
DIAGONAL = 3**-0.5


def built(function, real=np.float64, others=(), weights=None, is_guarded=False):
    """`function` takes r, and the kernel r²."""
    inputs = [torch.tensor(np.array([value], real)) for value in (2.0, *others)]
    recording = record(lambda s, *rest: function(s.sqrt(), *rest), inputs, is_guarded, weights, SPAN)
    return Kernel(recording, [], may_build=True)


def run(kernel, *columns):
    return [x.ravel() for x in kernel([np.array(column, kernel.real)[:, None] for column in columns])]


def neighbors_of(value, real=np.float64, count=40):
    return real(value) + np.spacing(real(value)) * np.arange(-count, count, dtype=real)


def rebuilt(r):
    """As a loop finds it from three components."""
    d = r * DIAGONAL
    return (d * d + d * d + d * d) ** 0.5 if isinstance(r, np.ndarray) else (d * d + d * d + d * d).sqrt()


def of_distance(seed):
    """A random expression in which most operands are functions of `x`."""
    others = {"y": "np.sqrt(x)", "n": "(2 - x / 3)", "p": "(np.sqrt(x) / 3 < 0.5)"}
    lines = random_expression(seed, is_site=False).lines
    return Expression(False, [(form, tuple(others.get(x, x) for x in names)) for form, names in lines])


def rows_in_span(seed):
    random = np.random.default_rng(seed)
    squares = [*random.uniform(0.05, 8.9, 6), *(x for x in FLOATS if 0 < x < 9), 2.25, 4.0, 6.0, 0.25, 1e-4]
    return [(np.float32([x]).astype(float), np.ones(1), *random.integers(1, 6, (2, 1))) for x in squares]


@pytest.mark.parametrize("first", [0, 12])
@np.errstate(all="ignore")
def test_random_expressions_agree_with_numpy(first):
    tally, faults = Counter(), []
    for seed in range(first, first + 12):
        expression, rows, real = (
            of_distance(seed),
            rows_in_span(seed),
            (np.float64, np.float32)[seed % 4 == 3],
        )
        example = [torch.tensor(np.array(column, real)) for column in (*rows[0], 0)]
        try:
            recording = record(lambda *x, e=expression: e.traced(*x[:4]), example, seed % 2, None, SPAN)
        except MLPotError:
            continue
        kernel = Kernel(recording, [], may_build=True)
        faults += [f"{expression}: {fault}" for fault in faults_of(expression, kernel, 0, rows, real, tally)]
    assert not faults
    assert tally["values"] > 150 and tally["derivatives"] > 30


@pytest.mark.parametrize("real", [np.float64, np.float32])
@np.errstate(all="ignore")
def test_bounds_hold_numpys_results(real):
    random, functions = np.random.default_rng(0), {"sub": np.subtract, "mul": np.multiply, "div": np.divide}
    functions |= {"pow": np.power, "floor_divide": np.floor_divide, "lt": np.less, "ge": np.greater_equal}
    functions |= {"eq": np.equal, "round": np.rint, "abs": np.abs, "cosh": np.cosh, "log": np.log}
    functions |= {"reciprocal": np.reciprocal, "sqrt": np.sqrt, "square": np.square, "minimum": np.minimum}
    for name, function in functions.items():
        finite = 0
        for _ in range(200):
            ends = np.sort(random.choice(FLOATS, (function.nin, 2))).astype(real)
            kind = "b" if name in ("lt", "ge", "eq") else "f"
            bounds = bounds_of(name, kind, [Bounds(*each) for each in ends.tolist()], real)
            inner = [np.clip(real([*FLOATS, *np.linspace(*each, 9)]), *each) for each in ends]
            values, finite = function(*np.meshgrid(*inner)), finite + bounds.is_finite
            assert not bounds.is_finite or ((values >= bounds.low) & (values <= bounds.high)).all(), name
        assert finite > 40


@pytest.mark.parametrize("real", [np.float64, np.float32])
@pytest.mark.parametrize("test", ["__lt__", "__le__", "__eq__"])
def test_a_test_of_the_distance_turns_where_numpys_does_and_needs_no_root(test, real):
    def flag(r):
        return getattr(rebuilt(r) / 0.7, test)(2.0)

    kernel = built(lambda r: torch.where(flag(r), r * r, 0), real)
    squares = np.append(neighbors_of(1.96, real), real([1e-12, 1, 8.9]))
    expected = flag(np.sqrt(squares))
    assert expected.any() and not expected.all()
    assert np.array_equal(run(kernel, squares)[0] > 0, expected)
    assert not operations_of(kernel)["sqrt"]


def test_a_rounding_that_the_bounds_leave_open_is_numpys():
    kernel = built(lambda r: (rebuilt(r) / 0.1).floor())
    squares = np.concatenate([neighbors_of((k / 10) ** 2, count=4) for k in range(1, 30)])
    assert np.array_equal(run(kernel, squares)[0], np.floor(rebuilt(np.sqrt(squares)) / 0.1))


def test_rounding_by_a_huge_number_is_not_cancelled():
    kernel = built(lambda r: (r + 1.5 * 2**52 - 1.5 * 2**52) * r)
    r = np.linspace(0.11, 2.9, 50)
    assert run(kernel, r**2)[0] == pytest.approx(np.rint(r) * r)


def test_a_power_of_a_difference_keeps_its_digits():
    def energy(r):
        return (r - 2) ** 5 * (r - 2) * (r - 2) * (r - 2) / r

    r = 2 + 2.0 ** -np.arange(4, 20)
    assert run(built(energy), r**2)[0] == pytest.approx((r - 2) ** 8 / r, rel=1e-13, abs=0)


def test_a_recurrence_keeps_its_digits():
    def chebyshev(x):
        before, now = 1, x
        for _ in range(29):
            before, now = now, 2 * x * now - before
        return now

    r = np.arange(1, 48) / 16
    expected = [float(chebyshev(Fraction(each) / 3)) for each in r]
    assert run(built(lambda r: chebyshev(r / 3)), r**2)[0] == pytest.approx(expected, abs=1e-12)


def test_float32_powers_that_would_leave_its_range_are_not_taken_apart():
    r = np.linspace(2, 2.9, 20)
    steep = built(lambda r: (28 / (10 * r)) ** 60 * (28 / (10 * r)) ** 40, np.float32)
    assert run(steep, r**2)[0] == pytest.approx((2.8 / r) ** 100, rel=1e-4)
    fermi = built(lambda r: (torch.exp(20 * r) / (1 + torch.exp(20 * r))) ** 4, np.float32)
    assert run(fermi, r**2)[0] == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("end", [3.0, 1.7, 2.1, 2.3])
def test_a_pair_just_inside_a_tested_pole_is_on_its_near_side(end):
    def energy(r):
        x = rebuilt(r) / 0.7
        return torch.where(x < end / 0.7, 1 + torch.tanh(1 / (x - end / 0.7)), 0)

    squares = neighbors_of(end**2)
    assert not run(built(energy), squares[squares < 9])[0].any()


def test_an_index_stays_in_its_table_up_to_the_cutoff():
    table = torch.arange(30.0, dtype=torch.float64)
    kernel = built(lambda r: table[(r * 10).long().clamp(max=29)])
    assert run(kernel, [*neighbors_of(9.0)[:41], 0.0226])[0].tolist() == [29] * 41 + [1]


def test_an_index_out_of_its_table_is_still_a_fault():
    kernel = built(lambda r: torch.arange(20.0, dtype=torch.float64)[(r * 10).long()])
    with pytest.raises(NotOneGraphError, match="out of range"):
        run(kernel, [8.0])


@pytest.mark.parametrize("use", [lambda x: x, lambda x: 0 * x, lambda x: 2 * x - x - x, lambda x: x / x])
def test_nan_for_a_missing_path_survives(use):
    def energy(r, number):
        return r + use(torch.where((r > 1) & (number < 5), r, math.nan))

    found = run(built(energy, others=[1.0]), [0.9, 4, 4], [1, 7, 1])[0]
    assert np.isnan(found[:2]).all() and found[2] == pytest.approx(2 + use(2.0))


def test_a_floor_under_the_distance_costs_no_root():
    kernel, r = built(lambda r: rebuilt(r).clamp(min=0.5) ** -6), np.array([1e-5, 0.49, 0.51, 2.0])
    energies, slopes = run(kernel, r**2)
    assert energies == pytest.approx(np.maximum(r, 0.5) ** -6)
    assert slopes == pytest.approx(np.where(r > 0.5, -3 * r**-8, 0))
    assert not operations_of(kernel)["sqrt"] and operations_of(kernel)["division"] == 1


@pytest.mark.parametrize("looks_up", [False, True])
def test_weights_can_be_bound_though_they_were_zero_one_or_equal(looks_up):
    weights = {"both": torch.tensor([0.0, 1.0, 1.0], dtype=torch.float64)}

    def energy(r, number):
        a, b, c = weights["both"]
        return a / r**6 + (b - c) * r + (r < b) + (weights["both"][number.long()] if looks_up else b)

    kernel, r = built(energy, others=[1.0], weights=weights), np.array([0.5, 1.5, 2.5])
    kernel.bind({"both": torch.tensor([3.0, 2.0, 7.0], dtype=torch.float64)})
    energies, slopes = run(kernel, r**2, [1, 1, 1])
    assert energies == pytest.approx(3 / r**6 - 5 * r + (r < 2) + 2)
    assert slopes == pytest.approx(-9 / r**8 - 2.5 / r)


def test_tables_and_searches_are_read_at_their_own_places():
    table, knots = (
        torch.arange(12.0, dtype=torch.float64).reshape(2, 2, 3) ** 2,
        torch.tensor([1.0, 2.0]).double(),
    )

    def energy(r, number):
        rows = table[number.long(), :, torch.searchsorted(knots, r)]
        return rows[:, 0] * r + rows[:, 1]

    r, numbers = np.array(list(itertools.product([0.5, 1.5, 2.5], [0, 1]))).T
    first = 6 * numbers + np.floor(r)
    assert run(built(energy, others=[1.0]), r**2, numbers)[0] == pytest.approx(
        first**2 * r + (first + 3) ** 2
    )


def test_a_divisor_too_small_to_invert_is_left_alone():
    r = np.array([0.5, 2.0])
    kernel = built(lambda r: r + torch.where(r > 2.9, r / 1e-320, 0).detach())
    assert run(kernel, r**2)[0] == pytest.approx(r)
