"""Code that branches on values, traced once for many inputs, against the code itself on each of them."""

import collections
import linecache
import math
import random

import numpy as np
import pytest
import torch
from ase import Atoms

from mlpot.compiler.scalar.graph import record_graph
from mlpot.errors import ValuesNeededError
from mlpot.tracer.branches import on_rows
from mlpot.tracer.call import tracing
from tests.helpers import numerical_gradient

INPUTS = np.random.default_rng(0).uniform(-1, 1, (40, 4))
TABLE, ROW = np.arange(5.0) ** 2, np.array([1.0, 2.0, 3.0, 4.0])
Pair = collections.namedtuple("Pair", "value slope")
calls = 0.0


def traced(function, x):
    with tracing(function, x.dtype, x.device) as (tracer, rebind):
        return tracer.tensor(rebind(function)(tracer.wrap(x))).double()


def by_masks(function, x):
    """Under `vmap` no value can be asked for."""
    return torch.vmap(lambda row: traced(function, row))(x)


def by_paths(function, x):
    with tracing(function, x.dtype, x.device) as (tracer, rebind):
        return on_rows(tracer, lambda row: rebind(function)(tracer.wrap(row)), [x])


def assert_agrees(function, run, slopes=6):
    x = torch.tensor(INPUTS, requires_grad=True)
    found = run(function, x)
    (gradient,) = torch.autograd.grad(found.sum() + 0 * x.sum(), x)
    np.testing.assert_allclose(found.detach(), [function(row.copy()) for row in INPUTS], 1e-12, 1e-12)
    assert gradient.isfinite().all()
    for row, each in zip(INPUTS[:slopes], gradient, strict=False):
        np.testing.assert_allclose(each, numerical_gradient(lambda y: function(y.copy()), row), 1e-5, 1e-5)


def piecewise(r):
    if r > 0.5:
        return 0.0
    elif r < -0.5:
        return 1
    return math.sin(r)


def early_returns(x):
    return sum(piecewise(r) * (k + 1) for k, r in enumerate(x))


def jumps(x):
    total, last = 0.0, -1
    for i in range(4):
        if x[i] < -0.6:
            continue
        for j in range(i):
            key = f"{i} {j}"
            if x[i] * x[j] > 0.3:
                break
            if x[j] < -0.9:
                return total - 7
            total += x[i] * x[j] * len(key)
        else:
            total *= 1.5
        last = i
    return total + last


def expressions(x):
    inside = -0.5 < x[0] <= abs(x[1]) < 0.9
    count = (not inside) + (not x[2] > 0) + bool(x[3] > 0)
    chosen = x[0] if x[1] > 0 and not (x[2] > 0 or x[3] > 0.5) else x[1] ** 2
    return count * chosen + (np.floor(x[0]) or x[3]) + (x[2] > 0 and x[1])


def searches(x):
    return any(r > 0.7 for r in x) * x[0] + all(r > -0.8 for r in x) * x[1] + any(x < -0.5) - all(x < 0.9)


def undefined_on_the_other_side(x):
    total = 0.0
    for r in x:
        if r > 0:
            total += math.sqrt(r) * math.log(r) + (r * x) @ (x / np.sqrt(r))
        if 0 <= r < 0.5:
            total += TABLE[int(r * 10)] * r
    return total


def writes_to_arrays(x):
    sums, counts, own = np.zeros((2, 4)), np.zeros(4, int), x.copy()
    view = sums[1]
    for k in range(4):
        if x[k] > 0:
            sums[0, k] = x[k] ** 2
            view += x * k
            counts[k:] += 1
            own[k] *= 3
        elif x[k] < -0.5:
            np.add.at(sums, (0, [k, k]), 1.0)
            np.multiply(own, 0.5, out=own)
    return np.sum(sums * counts) + own @ ROW


def writes_to_constants(x):
    a, b, c = np.ones(3), np.ones((2, 2)), np.ones(2)
    if x[0] > 0:
        a.fill(2)
        np.fill_diagonal(b, 5)
        c *= 4
    return (a.sum() + b.sum() + c.sum()) * x[1]


class Tally:
    def __init__(self):
        self.__total, self.parts = 0.0, {"near": 0.0, "far": np.zeros(4)}

    @property
    def total(self):
        return self.__total

    @total.setter
    def total(self, value):
        self.__total = 0.9 * value

    def add(self, r, x):
        self.total += r
        self.parts["far"] += x
        if r > 0.5:
            self.parts["near"] -= r * r


def writes_to_objects(x):
    tally, bins = Tally(), [0.0, 1.0]
    for r in x:
        if r > 0:
            tally.add(r, x)
            bins[1] *= r
            scratch = [Tally()]
            scratch.append(r)
            scratch[0].extra = 2
            bins[0] += scratch[1] * scratch[0].extra
    return tally.total + tally.parts["near"] + tally.parts["far"] @ ROW + sum(bins)


def shared_variables(x):
    global calls
    calls, total = 0.0, 1.0

    def add(r):
        global calls
        nonlocal total
        total *= r
        calls += 1

    for r in x:
        if r > 0:
            add(r)
            total += 1
    return total + calls


def tuples_and_vectors(x):
    def pair(r):
        return Pair(r * r, x * r) if r > 0 else Pair(0, ROW)

    d = x - 0.1
    if x[0] > x[1]:
        d = -d
    d /= 2
    value, slope = pair(x[2])
    return value + slope @ d + pair(x[3]).value


def wraps_into_a_box(x):
    d, box = 7 * x, 1.5
    for k in range(3):
        while d[k] > box / 2:
            d[k] -= box
        while d[k] <= -box / 2:
            d[k] = d[k] + box
    dx = d[3]
    if dx > box / 2:
        dx -= box
    cell = int(x[0] * 9)
    while cell >= 4:
        cell -= 4
    while cell < 0:
        cell += 4
    return d[:3] @ ROW[:3] + dx * ROW[cell]


def asks_ase(x):
    atoms = Atoms("H2")
    atoms.positions[0] = x[:3]
    if x[3] > 0:
        atoms.positions = 2 * atoms.positions + 1
        atoms.translate([1, 0, 0])
    return np.sum(atoms.positions**2)


def deeply_nested(x):
    total, two = 0.0, 2
    for a in range(two):
        for b in range(two):
            for c in range(a + 1):
                for d in range(b + 1):
                    for e in range(two - c):
                        for f in range(two - d):
                            if x[a] > 0.5:
                                continue
                            if x[b] > -0.5:
                                if x[c] > -0.7:
                                    if x[d + e] > 0:
                                        total += x[f]
                                    else:
                                        total -= 1
                                else:
                                    break
                            else:
                                total *= 0.9
    return total


def tables_in_lists(x):
    pieces = [(-0.3, 1, 0.5), (0.4, 2, x[3]), (1.0, 3, -1.5)]
    for k in range(3):
        if x[0] < pieces[k][0]:
            break
    _, power, factor = pieces[k]
    return factor * x[0] ** power + [1.0, 4, 9.5, 16][int(x[1] * 3)] * x[2]


def returns_containers(x):
    def parts(r):
        with np.errstate(all="ignore"):
            if r < 0:
                return {"energy": 0, "slope": np.zeros(4)}
            return {"energy": np.sqrt(r), "slope": x * r}

    def pair(r):
        if r > 0:
            return [r, 1]
        return [0.0, r * r]

    found = pair(x[1])
    found.append(parts(x[0])["energy"])
    return parts(x[2])["slope"] @ ROW + found @ ROW[:3]


MERGED = [
    *(tables_in_lists, returns_containers),
    deeply_nested,
    *(early_returns, jumps, expressions, searches, undefined_on_the_other_side, writes_to_arrays),
    *(
        writes_to_constants,
        writes_to_objects,
        shared_variables,
        tuples_and_vectors,
        wraps_into_a_box,
        asks_ase,
    ),
]


@pytest.mark.parametrize("function", MERGED)
def test_both_sides_run_under_masks(function):
    assert_agrees(function, by_masks)


def grows_a_dictionary(x):
    seen = collections.defaultdict(float)
    for k, r in enumerate(x):
        if r > 0:
            seen[k % 2] += r
    return len(seen) + sum(seen.values())


def none_or_text(x):
    best, kind = None, "a"
    if x[0] > 0:
        best, kind = x[1], "bb"
    flag = bool(x[2] > 0)
    return len(kind) * (x[3] if best is None else best) + (flag is True)


def catches(x):
    def root(r):
        if r < 0:
            raise ValueError(f"{r:.2f} is negative")
        return math.sqrt(r)

    total = 0.0
    for k, r in enumerate(x[:2]):
        try:
            if x[2] > 0.5:
                continue
            total += root(r) + (1 / k if x[3] > 0 else 0)
        except (ValueError, ZeroDivisionError):
            total -= 3 * r
        else:
            total *= 2
    return total


def uses_up_an_iterator(x):
    items = iter([1.0, 2.0, 3.0, 4.0, 5.0])
    for item in items:
        if item * x[0] > 1:
            break
    if x[1] > 0:
        next(items, None)
    return sum(items) * x[2]


def writes_to_one_of_two(x):
    first, second, third = x.copy(), 2 * x, np.ones(4)
    chosen = first if x[0] > 0 else second
    chosen += 1
    other = third if x[1] > 0 else np.zeros(4)
    third += 1
    return first @ second + other @ x


def resets_an_object(x):
    tally = Tally()
    tally.add(x[0], x)
    if x[1] > 0:
        tally.__init__()
    return tally.total + tally.parts["far"].sum()


def writes_to_records(x):
    records = np.zeros(2, [("near", int), ("r", float)])
    if x[0] > 0:
        records[1] = 1, 2.0
    return records["r"].sum() * x[1] + records["near"][1]


def halves(r):
    return r if abs(r) < 0.3 else 1 + halves(r / 2)


def recursion_and_open_loops(x):
    r, steps = x[1], 0
    while True:
        if abs(r) < 0.1:
            break
        r, steps = r / 2, steps + 1
    while abs(r) < 0.3 and steps < 5:
        r, steps = 2 * r, steps + 1
    return halves(x[0]) + r * steps


def picks_from_a_list(x):
    k = 0 if x[0] > 0 else 1
    return [math.sin, math.cos][k](x[1]) + len([0] * (k + 1))


def cleans_up(x):
    total = [1.0]

    def inner():
        try:
            if x[0] > 0:
                return x[1]
        finally:
            total[0] += 1
        return x[2]

    return inner() * total[0]


@pytest.mark.parametrize(
    "function",
    [
        *(grows_a_dictionary, none_or_text, uses_up_an_iterator, writes_to_one_of_two, catches),
        *(recursion_and_open_loops, picks_from_a_list, cleans_up, resets_an_object, writes_to_records),
    ],
)
def test_what_cannot_be_merged_asks_for_the_outcome(function):
    with pytest.raises(ValuesNeededError):
        by_masks(function, torch.tensor(INPUTS))
    assert_agrees(function, by_paths)
    for row in INPUTS[:4] if function is not writes_to_one_of_two else ():
        assert record_graph(lambda x: traced(function, x), [torch.tensor(row)]).guards


def test_a_side_that_raises_or_prints_is_a_guard(capsys):
    def energy(x):
        total = 0.0
        for r in x:
            if r > 5:
                raise ValueError(f"{r} is too far")
            if r < -5:
                print(f"{r} is too near")
            total += r if r > 0 else r * r
        return total

    graph = record_graph(lambda x: traced(energy, x), [torch.tensor(INPUTS[0])])
    assert [value for _, value in graph.guards] == [False] * 8
    assert not capsys.readouterr().out


def test_a_row_that_raises_gives_nan():
    def energy(x):
        for r in np.tile(x, 30):
            if r > 0.9:
                raise ValueError(f"{r} is too far")
        return x.sum()

    expected = np.where((INPUTS > 0.9).any(axis=1), np.nan, INPUTS.sum(axis=1))
    np.testing.assert_allclose(by_paths(energy, torch.tensor(INPUTS)), expected)


def test_loops_within_a_cutoff_become_guards_when_they_are_many():
    def energy(x):
        total = 0.0
        for r in np.tile(x, count):
            if r > 5:
                for k in range(50):
                    total += k
        return total + x[0]

    for count, has_guards in ((1, False), (20, True)):  # noqa: B007
        assert bool(record_graph(lambda x: traced(energy, x), [torch.tensor(INPUTS[0])]).guards) == has_guards


def random_block(draw, depth, in_loop):
    def number():
        return draw.choice(["a", "b", f"x[{draw.randrange(4)}]", "v[1]", "d['k']", "0.3"])

    def condition():
        simple = f"math.sin(3 * {number()} + x[{draw.randrange(4)}]) > {draw.uniform(-0.6, 0.6):.2f}"
        return draw.choice([simple] * 4 + ["i == 1", f"i > 0 and {simple}", f"not {simple} or x[0] > 0.5"])

    def inner(loops=in_loop):
        return ["    " + line for line in random_block(draw, depth - 1, loops)]

    lines = []
    for _ in range(draw.randint(1, 3)):
        kind = draw.random() if depth else 1
        if kind < 0.45:
            lines += [f"if {condition()}:", *inner()]
            lines += [f"elif {condition()}:", *inner()] if draw.random() < 0.3 else []
            lines += ["else:", *inner()] if draw.random() < 0.4 else []
        elif kind < 0.65:
            lines += ["for i in range(3):", *inner(True)] + (
                ["else:", *inner()] if draw.random() < 0.3 else []
            )
        else:
            target = draw.choice(["a", "b", "v[i]", "v[:]", "d['k']"])
            lines.append(f"{target} {draw.choice(['=', '+=', '*='])} math.cos({number()} + {number()})")
    jump = draw.choice([f"return a + v.sum() - {number()}", *["break", "continue"] * 2 * in_loop])
    return lines + [jump] * (depth < 3 and draw.random() < 0.3)


@pytest.mark.parametrize("seed", range(25))
def test_random_programs(seed, monkeypatch):
    body = [
        "a, b, i, v, d = 0.0, x[0], 0, np.zeros(3), {'k': 1.0}",
        *random_block(random.Random(seed), 3, False),
    ]
    lines = ["def f(x):\n", *(f"    {line}\n" for line in [*body, "return a + 2 * b + v @ v + d['k'] + i"])]
    file, names = f"<program {seed}>", {"__name__": "program", "np": np, "math": math}
    monkeypatch.setitem(linecache.cache, file, (1, None, lines, file))
    exec(compile("".join(lines), file, "exec"), names)
    assert_agrees(names["f"], by_masks, slopes=1)
