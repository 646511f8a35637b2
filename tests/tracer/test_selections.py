"""Arrays and lists whose length depends on the values, traced once for many inputs."""

import itertools
import math

import numpy as np
import pytest
import torch

from mlpot.compiler.scalar.graph import record_graph
from mlpot.tracer.context import Context
from tests.tracer.test_control_flow import INPUTS, ROW, assert_agrees, by_masks, by_paths, traced

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")

MATRIX = np.arange(12.0).reshape(4, 3) / 7 - 0.5
KINDS = np.array([0, 1, 1, 0])


def indices_of_a_mask(x):
    (near,) = np.where(x > 0)
    i, j = np.nonzero(np.triu(np.outer(x, x) > 0, 1))
    pairs = np.argwhere(x[:, None] > x)
    total = np.sum(np.sqrt(x[near]) * ROW[near]) + np.sum(np.sqrt(x[i] * x[j]) * np.outer(ROW, x)[i, j])
    return total + np.sum(x[pairs[:, 0]] * ROW[pairs[:, 1]]) + MATRIX[np.flatnonzero(x < 0), 1].sum()


def a_selection_of_a_selection(x):
    nearest, total = np.arange(4)[x > -0.5], 0.0
    for kind in range(2):
        use = KINDS[nearest] == kind
        if not use.any():
            continue
        total += np.sum(x[nearest][use] * MATRIX[nearest][use][:, kind]) + 1
    return total


def masked_writes(x):
    f, d, near = np.zeros((4, 3)), MATRIX * x[:, None], np.where(x > 0)[0]
    f[~(x > 0), 1] = x[~(x > 0)] ** 2
    f[near] += d[near] / np.sqrt(x[near])[:, None]
    f[2, d[0] > 0] = 0.5
    kept = x[x > -0.5]
    kept[kept > 0.5] = 0.5
    kept[kept < 0] *= kept[kept < 0]
    rows = d[x < 0.5]
    rows[:, 0] -= 1
    sums = np.zeros(2)
    np.add.at(sums, KINDS[near], x[near] ** 3)
    sums += np.bincount(KINDS[near], np.log(x[near]), minlength=2)
    return np.sum(f * MATRIX) + kept.sum() + np.sum(rows**2) + sums @ ROW[:2]


def counts_and_statistics(x):
    r = x[x > -0.3]
    if len(r) == 0:
        return -1.0
    weights = np.ones(len(r)) + np.zeros_like(r)
    total = r.mean() + r.max() - min(r) + np.prod(r) + np.linalg.norm(r) + r.size * (weights @ r)
    return total + np.count_nonzero(r > 0) * x[0] + np.all(r < 0.8) + np.sort(r)[1:3].sum()


def products(x):
    keep = x > 0
    d, r = (MATRIX + x[:, None])[keep], np.sqrt(x)[keep]
    turned = np.cross(d / r[:, None], MATRIX[0] * x[0]) @ (MATRIX[:3] * x[1])
    table = np.column_stack([r, np.einsum("ij,ij->i", turned, d)])
    return (
        np.sum(r @ table)
        + np.dot(r, d) @ x[:3]
        + np.einsum("i,ij,j->", r, d, x[1:])
        + d.copy().reshape(-1, 3, 1).sum()
    )


def transposes(x):
    d, w = (MATRIX * x[:, None])[x > 0], np.sqrt(x)[x > 0]
    a, b, c = d.T
    virial = np.dot(d.T, (d.T / w).T) + np.array([a * b, b * c, c * w]).sum(axis=1)
    return np.sum(virial * MATRIX[:3]) + np.sum((d.T**2).sum(0) * w)


def loops_over_selections(x):
    total = 0.0
    for j in np.where(x > 0)[0]:
        total += math.sqrt(x[j]) * [1, 2, 3, 4][j]
    for k, (r, row) in enumerate(zip(x[x < 0.5], MATRIX[x < 0.5], strict=True)):
        if r < -0.8:
            break
        total += k * r * row[0]
    return total


def appends(x):
    places, lengths = [], []
    for k, r in enumerate(x):
        if r <= -0.4:
            continue
        places.append(k)
        lengths.append(math.sqrt(r + 0.4))
    total = np.sum(np.array(lengths) * ROW[np.array(places, int)]) + math.fsum(lengths)
    if lengths:
        total += max(lengths) * sum(r * x[k] for k, r in zip(places, lengths, strict=True))
    return total + sum(a * b for a, b in itertools.permutations(lengths, 2)) + len(places)


def comprehensions(x):
    products = [(i, a * b) for i, a in enumerate(x) if a > -0.5 for b in x[:i] if b < 0.5 and i != 2]
    return (
        sum(i * p for i, p in products)
        + sum(math.log(r) for r in x if r > 0)
        + any(p > 0.2 for _, p in products)
    )


@pytest.mark.parametrize(
    "function",
    [
        indices_of_a_mask,
        a_selection_of_a_selection,
        masked_writes,
        products,
        transposes,
        loops_over_selections,
        comprehensions,
    ],
)
def test_no_value_is_asked_for(function):
    assert_agrees(function, by_masks)
    assert not record_graph(lambda x: traced(function, x), [torch.tensor(INPUTS[0])]).guards


def items_by_their_places(x):
    bonds = [r for r in x if r > -0.3]
    total = bonds[-1] if bonds else 0.0
    for j in range(len(bonds) - 1):
        for k in range(j + 1, len(bonds)):
            total += (j + 2 * k) * bonds[j] * bonds[k] ** 2
    near = np.flatnonzero(x < 0.6)
    for a, j in enumerate(near):
        total += sum(x[j] * x[k] ** 3 for k in near[a + 1 :]) + x[near[a]] * x[x < 0.6][-1]
    return total + sum(bonds[1:3]) + sum(bonds[-2:]) ** 2


def sorts(x):
    near = [(round(r), -r, k) for k, r in enumerate(x) if r > -0.5]
    near.sort(reverse=True)
    total = sum(place * r * ROW[k] for place, (_, r, k) in enumerate(near))
    return total + max(x, key=abs) + min((r * r, k) for k, r in enumerate(x))[1] * sorted(x)[1]


@pytest.mark.parametrize("function", [counts_and_statistics, appends, items_by_their_places, sorts])
def test_the_only_conditions_are_those_of_errors(function, monkeypatch):
    monkeypatch.setattr(Context, "decide", lambda *_: pytest.fail("a value is asked for"))
    assert_agrees(function, by_paths)


def changes_its_list(x):
    near = [r for r in x if r > 0]
    if x[0] > 0.5:
        near.append(2.0)
    alias = near
    if x[1] < 0 and near:
        alias.pop()
    near += [1.0]
    return isinstance(near, list) * sum(k * r for k, r in enumerate([3.0] + alias))


def writes_through_repeated_indices(x):
    sums, kept = np.zeros(2), x[x > -0.9]
    sums[KINDS[x > 0]] += x[x > 0]
    kept[::-1][:1] = 5
    return sums @ ROW[:2] + kept.sum()


@pytest.mark.parametrize("function", [changes_its_list, writes_through_repeated_indices])
def test_other_uses_are_guards(function):
    for row in INPUTS[:12]:
        results = []
        graph = record_graph(lambda x: results.append(traced(function, x)) or results[0], [torch.tensor(row)])  # noqa: B023
        assert graph.guards
        assert results[0].item() == pytest.approx(function(row.copy()))
