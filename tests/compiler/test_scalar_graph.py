"""Graphs are evaluated here node by node in plain Python, and compared with torch."""

import math
import operator

import pytest
import torch

from mlpot.compiler.scalar.graph import record_graph
from mlpot.compiler.values import values_of
from mlpot.errors import NotOneGraphError

SPECIAL = {"div": operator.truediv, "maximum": max, "minimum": min, "where": lambda f, a, b: a if f else b}
SPECIAL |= {"to_b": bool, "to_i": int, "to_f": float, "round": round}
SPECIAL |= {"or": operator.or_, "and": operator.and_, "not": operator.not_}
SPECIAL |= {"sign": lambda a: (a > 0) - (a < 0), "remainder": operator.mod}


def evaluated(graph, x):
    values = []
    for k in range(len(graph)):
        name, operands, detail = graph.node(k)
        given = [values[operand] for operand in operands]
        by_detail = {
            "input": lambda detail: x.flatten()[detail].item(),
            "constant": lambda detail: detail,
            "fixed_pow": lambda detail, base: base**detail,
            "offset": lambda detail, index: index % detail,
            "lookup": lambda detail, index: detail[index],
            "search_left": lambda detail, value: int((detail < value).sum()),
        }
        if name in by_detail:
            values.append(by_detail[name](detail, *given))
        else:
            values.append((SPECIAL.get(name) or getattr(operator, name, None) or getattr(math, name))(*given))
    return values


def points(seed):
    return torch.randn(5, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def written(x):
    y = torch.zeros(4, 3, dtype=x.dtype).index_add(0, torch.tensor([0, 2, 2, 0, 1]), x)
    y[1:, 0] *= x[0]
    return y


TABLE = torch.arange(24.0, dtype=torch.float64).reshape(6, 4) ** 2
FUNCTIONS = {
    "pairs": lambda x: (-((x[:, None] - x[None]) ** 2).sum(-1)).exp().triu(1).sum(),
    "products": lambda x: (x @ x.T) @ TABLE[:5] + 1 - x.amax(1, keepdim=True),
    "written": written,
    "tables": lambda x: TABLE[torch.searchsorted(torch.linspace(-1, 1, 5, dtype=x.dtype), x)],
    "inverse": lambda x: torch.linalg.inv(x[:3]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_graph_holds_at_other_points(name):
    graph, other = record_graph(FUNCTIONS[name], [points(0)]), points(1)
    values = evaluated(graph, other)
    assert not graph.guards
    found = [values[k] for k in graph.outputs[0].ravel()]
    assert found == pytest.approx(FUNCTIONS[name](other).flatten().tolist())


def test_work_that_is_not_needed_is_dropped():
    graph = record_graph(lambda x: x.sin()[0, 0], [points(0)])
    assert [graph.node(k).name for k in range(len(graph))] == ["input"] * 15 + ["sin"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum() if x[0, 0] > 0 else x[0, 0],
        lambda x: x.sum() * int(values_of(x[0, 0] > 0)),
        lambda x: x[x > 0].sum(),
        lambda x: x[:, 0].sort().values[1],
        lambda x: x[x[:, 0].argmin()[None]].sum(),
    ],
)
def test_what_python_reads_is_guarded(function):
    graph = record_graph(function, [start := points(0)])
    near, far = evaluated(graph, start * 1.01), evaluated(graph, -start)
    assert near[graph.outputs[0]] == pytest.approx(function(start * 1.01).item())
    assert all(near[node] == value for node, value in graph.guards)
    assert any(far[node] != value for node, value in graph.guards)


def test_a_large_graph_is_refused():
    with pytest.raises(NotOneGraphError, match="limit of 20 operations"):
        record_graph(lambda x: x.sin().sum(), [points(0)], maximum_nodes=20)
