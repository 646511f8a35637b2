"""DGL's free functions, while a model runs: on the stand-in graph, and with exact second derivatives.

`edge_softmax`, the readouts and `dgl.ops` end in four kernels, which take no method of the graph. For the
length of a call those are replaced by functions that pass on to the originals in every other thread.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mlpot.adapters.dgl.library import import_dgl
from mlpot.adapters.dgl.stand_in import ALL, Rows, _column, _require_all


def _gspmm(original: Any, index: Any, name: str, reducer: str, left: Any, right: Any) -> Tensor:
    if not isinstance(index, Rows):
        return original(index, name, reducer, left, right)
    return index.reduce(index.message(name, left, right, "ue"), reducer)


def _gsddmm(original: Any, index: Any, name: str, left: Any, right: Any, first: str, second: str) -> Tensor:
    if not isinstance(index, Rows):
        return original(index, name, left, right, first, second)
    return index.message(name, left, right, first + second)


def _edge_softmax(original: Any, index: Any, logits: Tensor, eids: Any = ALL, norm_by: str = "dst") -> Tensor:
    """On a CPU, DGL's own backward pass has no derivative, so a loss on forces gets a wrong gradient."""
    if isinstance(index, Rows):
        _require_all(eids)
        return index.softmax(logits, norm_by)
    index = index if isinstance(eids, str) else index.edge_subgraph([eids], True).graph
    index, kernels = index.reverse() if norm_by == "src" else index, import_dgl().backend
    largest = kernels.gspmm(index, "copy_rhs", "max", None, logits.detach())
    weights = (logits - kernels.gsddmm(index, "copy_rhs", None, largest.detach(), "u", "v")).exp()
    totals = kernels.gspmm(index, "copy_rhs", "sum", None, weights)
    return weights / kernels.gsddmm(index, "copy_rhs", None, totals, "u", "v")


def _segment_reduce(original: Any, seglen: Tensor, value: Tensor, reducer: str = "sum") -> Tensor:
    """DGL's own maximum and minimum have no second derivative either."""
    rows: Rows | None = _calls.rows
    if rows is not None and (seglen is rows.node_counts or seglen is rows.edge_counts):
        owners = rows.edges.structure_index
        if seglen is rows.edge_counts:
            value = rows.reduce(value, "sum" if reducer == "mean" else reducer)
    elif reducer in ("max", "min"):
        owners = torch.repeat_interleave(seglen.long())
    else:
        return original(seglen, value, reducer)
    shape = seglen.shape[0], *value.shape[1:]
    if reducer in ("max", "min"):
        start = value.new_full(shape, -math.inf if reducer == "max" else math.inf)
        extremes = start.scatter_reduce(0, _column(owners, value).expand_as(value), value, "a" + reducer)
        return extremes.masked_fill(extremes.isinf(), 0)
    totals = value.new_zeros(shape).index_add(0, owners, value)
    return totals / _column(seglen.clamp(min=1), totals) if reducer == "mean" else totals


_REPLACEMENTS: dict[tuple[str, str], Callable[..., Tensor]] = {
    ("dgl.ops.spmm", "gspmm_internal"): _gspmm,
    ("dgl.ops.sddmm", "gsddmm_internal"): _gsddmm,
    ("dgl.ops.edge_softmax", "edge_softmax_internal"): _edge_softmax,
    ("dgl.ops.segment", "segment_reduce"): _segment_reduce,
}


class _Calls(threading.local):
    """Whether this thread is inside a model, and the structure of its stand-in graph if it has one."""

    active = False
    rows: Rows | None = None


_calls, _lock = _Calls(), threading.Lock()
# One entry for each call in progress, in any thread, of what the first of them replaced.
_in_progress: list[dict[tuple[str, str], Any]] = []


def _switching(original: Any, replacement: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(*arguments: Any, **keywords: Any) -> Tensor:
        if _calls.active:
            return replacement(original, *arguments, **keywords)
        return original(*arguments, **keywords)

    return kernel


@contextmanager
def own_kernels(rows: Rows | None) -> Iterator[None]:
    """Around one call of a model, with `rows` if it runs on a stand-in graph."""
    with _lock:
        if _in_progress:
            _in_progress.append(_in_progress[0])
        else:
            originals = {(home, name): getattr(import_module(home), name) for home, name in _REPLACEMENTS}
            for (home, name), original in originals.items():
                setattr(import_module(home), name, _switching(original, _REPLACEMENTS[home, name]))
            _in_progress.append(originals)
    before = _calls.active, _calls.rows
    _calls.active, _calls.rows = True, rows
    try:
        yield
    finally:
        _calls.active, _calls.rows = before
        with _lock:
            originals = _in_progress.pop()
            for (home, name), original in () if _in_progress else originals.items():
                setattr(import_module(home), name, original)
