"""A graph with DGL's methods, made of torch operations whose sizes do not depend on any value.

Its edges are the slots of the padded neighbor rows, and each leads to the atom that owns the row. A slot of
padding repeats one real edge, so that whatever is finite on real edges is finite there too. Every reduction
leaves the padding out.
"""

import copy
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mlpot.adapters.dgl.fields import EdgeList
from mlpot.adapters.dgl.library import import_dgl
from mlpot.adapters.dgl.loops import from_neighbors, stored
from mlpot.core.batch import Batch
from mlpot.errors import NotOneGraphError

# DGL's name for every node or edge.
ALL = "__ALL__"
_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "dot": lambda left, right: (left * right).sum(-1, keepdim=True),
}
_IDENTITIES = {"sum": 0, "mean": 0, "max": -math.inf, "min": math.inf}


class Rows:
    """The structure of a stand-in graph, where a real one has its index in C++.

    Args:
        batch: With neighbors up to `cutoff` Å.
        poisoned: Fill the padding with NaN, to find out whether it can reach a result.
    """

    def __init__(self, batch: Batch, cutoff: float, poisoned: bool = False) -> None:
        neighbors, table = batch.neighborhood(cutoff), batch.table(cutoff)
        self._mask, self._poisoned = stored(neighbors.mask), poisoned
        self.atoms, self._slots = self._mask.shape
        self.structures = batch.cells.shape[0]
        self._indices, self._mirrors = table.indices, table.indices * self._slots + table.mirrors
        self._repeated = self._mask.flatten().int().argmax(0, keepdim=True)
        own = torch.arange(self.atoms, device=self._mask.device)
        # With no real edge to repeat, the padding must still join two atoms that are apart.
        others = torch.where(self._mask, table.indices, self.atoms - 1)
        self.edges = EdgeList(
            batch.numbers,
            batch.positions,
            batch.charges,
            batch.structure_index,
            batch.cells,
            sources=self._padded(others),
            destinations=self._padded(self._in_rows(own)),
            components=tuple(stored(self._padded(-component)) for component in neighbors.components),
            shifts=self._padded(-table.shifts.permute(1, 2, 0).double()),
        )
        self.degrees = self._mask.sum(1)
        # Compiled training appends a structure with no atoms, and a model may divide by these counts.
        self.node_counts = batch.sum_per_structure(torch.ones_like(own)).clamp(min=1)
        self.edge_counts = batch.sum_per_structure(self.degrees)

    def number_of_etypes(self) -> int:
        return 1

    def __getattr__(self, name: str) -> Any:
        raise NotOneGraphError("it calls a DGL function that reads the structure of the graph")

    def message(self, name: str, left: Any, right: Any, targets: str) -> Tensor:
        """DGL's `gsddmm`. `targets` is two of u, v and e, for source, destination and edge."""
        if name in ("copy_lhs", "copy_rhs"):
            return self.on_edges(left, targets[0]) if name == "copy_lhs" else self.on_edges(right, targets[1])
        axes = max(left.ndim, right.ndim, 2)
        # DGL lines the features up from their last axis, and keeps the first for the edges.
        first, second = (
            self.on_edges(values, target)[(slice(None), *[None] * (axes - values.ndim))]
            for values, target in zip((left, right), targets, strict=True)
        )
        result = _OPERATIONS[name](first, second)
        return result[:, 0] if left.ndim == right.ndim == 1 else result

    def on_edges(self, values: Tensor, target: str) -> Tensor:
        if target == "e":
            return values
        if target == "v":
            return self._padded(self._in_rows(values), values[self.edges.destinations[self._repeated]])
        rows = from_neighbors(values, self._indices, self._mirrors)
        return self._padded(rows, values[self.edges.sources[self._repeated]])

    def reduce(self, messages: Tensor, name: str) -> Tensor:
        """Over each node's incoming edges. Where it has none, the maximum is -inf."""
        rows = self._masked(messages.unflatten(0, (self.atoms, self._slots)), _IDENTITIES[name])
        if name in ("max", "min"):
            return rows.amax(1) if name == "max" else rows.amin(1)
        return rows.sum(1) if name == "sum" else rows.sum(1) / _column(self.degrees.clamp(min=1), messages)

    def softmax(self, logits: Tensor, norm_by: str) -> Tensor:
        rows = logits[self._mirrors] if norm_by == "src" else logits.unflatten(0, (self.atoms, self._slots))
        shifted = self._masked(rows - self._masked(rows.detach(), -math.inf).amax(1, keepdim=True), 0)
        weights = self._masked(shifted.exp(), 0)
        totals = weights.sum(1, keepdim=True)
        shares = weights / torch.where(totals > 0, totals, 1)
        return self._padded(shares.flatten(0, 1)[self._mirrors] if norm_by == "src" else shares)

    def owners(self, counts: Any) -> Tensor | None:
        """The structure of each node, or of each edge, if `counts` is this graph's own count of those."""
        if counts is self.edge_counts:
            return self.edges.structure_index[self.edges.destinations]
        return self.edges.structure_index if counts is self.node_counts else None

    def _in_rows(self, values: Tensor) -> Tensor:
        return values[:, None].expand(-1, self._slots, *values.shape[1:])

    def _masked(self, rows: Tensor, padding: Tensor | float) -> Tensor:
        return torch.where(_column(self._mask, rows), rows, padding)

    def _padded(self, rows: Tensor, repeated: Tensor | None = None) -> Tensor:
        """(atoms, slots, ...) to (edges, ...)."""
        repeated = rows.flatten(0, 1)[self._repeated] if repeated is None else repeated
        poisoned = self._poisoned and rows.is_floating_point()
        return self._masked(rows, math.nan if poisoned else repeated.detach()).flatten(0, 1)


def _column(values: Tensor, like: Tensor) -> Tensor:
    return values[(..., *[None] * (like.ndim - values.ndim))]


class _OnEdges(Mapping[str, Tensor]):
    """The nodes' fields at one end of each edge, gathered when they are read."""

    def __init__(self, rows: Rows, fields: Mapping[str, Tensor], target: str) -> None:
        self._rows, self._fields, self._target = rows, fields, target

    def __getitem__(self, name: str) -> Tensor:
        return self._rows.on_edges(self._fields[name], self._target)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


class _View:
    """`graph.nodes` or `graph.edges`: called for the indices, or indexed by type for the fields."""

    def __init__(self, indices: Callable[..., Any], fields: dict[str, Tensor]) -> None:
        self._indices, self._fields = indices, fields

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._indices(*arguments, **keywords)

    def __getitem__(self, kind: Any) -> SimpleNamespace:
        _require_all(ALL if kind is None or isinstance(kind, str) else kind)
        return SimpleNamespace(data=self._fields)


def _require_all(chosen: Any) -> None:
    if not (isinstance(chosen, str) and chosen == ALL):
        raise NotOneGraphError("it works on a choice of the nodes or edges")


class StandInGraph:
    """What it lacks of a `DGLGraph` raises `NotOneGraphError`."""

    is_block, is_homogeneous, is_unibipartite, idtype = False, True, False, torch.int64
    ntypes = srctypes = dsttypes = ("_N",)
    etypes, canonical_etypes = ("_E",), (("_N", "_E", "_N"),)

    def __init__(self, rows: Rows) -> None:
        self._graph, self.device, self.batch_size = rows, rows.degrees.device, rows.structures
        self.ndata: dict[str, Tensor] = {}
        self.edata: dict[str, Tensor] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Models tell a graph from a tuple of graphs by `isinstance`.
        return import_dgl().DGLGraph

    def __getattr__(self, name: str) -> Any:
        # An AttributeError would let `hasattr` send the model down another path than on a real graph.
        if not name.startswith("__") and hasattr(import_dgl().DGLGraph, name):
            raise NotOneGraphError(f"it uses DGLGraph.{name}")
        if name.startswith("_") and not name.startswith("__"):
            raise NotOneGraphError("it calls a DGL function that reads the structure of the graph")
        raise AttributeError(name)

    @property
    def srcdata(self) -> dict[str, Tensor]:
        return self.ndata

    dstdata = srcdata

    @property
    def nodes(self) -> _View:
        return _View(lambda ntype=None: torch.arange(self.num_nodes(), device=self.device), self.ndata)

    srcnodes = dstnodes = nodes

    @property
    def edges(self) -> _View:
        return _View(self.all_edges, self.edata)

    def all_edges(self, form: str = "uv", order: str = "eid", etype: Any = None) -> Any:
        if order != "eid":
            raise NotOneGraphError("it sorts the edges")
        ends = self._graph.edges.sources, self._graph.edges.destinations
        indices = torch.arange(self.num_edges(), device=self.device)
        return {"uv": ends, "eid": indices, "all": (*ends, indices)}[form]

    def num_nodes(self, ntype: Any = None) -> int:
        return self._graph.atoms

    number_of_nodes = num_src_nodes = num_dst_nodes = number_of_src_nodes = number_of_dst_nodes = num_nodes

    def num_edges(self, etype: Any = None) -> int:
        """With the padding, since this is the length of an edge field."""
        return self._graph.edges.sources.shape[0]

    number_of_edges = num_edges

    def batch_num_nodes(self, ntype: Any = None) -> Tensor:
        return self._graph.node_counts

    def batch_num_edges(self, etype: Any = None) -> Tensor:
        return self._graph.edge_counts

    def in_degrees(self, v: Any = ALL, etype: Any = None) -> Tensor:
        _require_all(v)
        return self._graph.degrees.clone()

    out_degrees = in_degrees

    def to(self, device: Any, **options: Any) -> "StandInGraph":
        if device is not None and torch.device(device).type != self.device.type:
            raise NotOneGraphError("it moves the graph to another device")
        return self

    def local_var(self) -> "StandInGraph":
        other = StandInGraph(self._graph)
        vars(other).update(vars(self), ndata=copy.copy(self.ndata), edata=copy.copy(self.edata))
        return other

    clone = local_var

    @contextmanager
    def local_scope(self) -> Iterator[None]:
        before = [(fields, dict(fields)) for fields in (self.ndata, self.edata)]
        yield
        for fields, kept in before:
            fields.clear()
            fields.update(kept)

    def apply_nodes(self, func: Any, v: Any = ALL, ntype: Any = None) -> None:
        _require_all(v)
        self.ndata.update(self._node_results(func, self.ndata))

    def apply_edges(self, func: Any, edges: Any = ALL, etype: Any = None) -> None:
        _require_all(edges)
        self.edata.update(self._messages(func))

    def update_all(
        self, message_func: Any, reduce_func: Any, apply_node_func: Any = None, etype: Any = None
    ) -> None:
        if not isinstance(reduce_func, import_dgl().function.BuiltinFunction):
            name = getattr(reduce_func, "__name__", type(reduce_func).__name__)
            raise NotOneGraphError(f"its reduce function `{name}` is not one of DGL's built-in ones")
        messages = self._messages(message_func)[reduce_func.msg_field]
        results = {reduce_func.out_field: self._graph.reduce(messages, reduce_func.name)}
        if apply_node_func is not None:
            results = self._node_results(apply_node_func, self.ndata | results)
        if reduce_func.name in ("max", "min") and results:
            # As DGL does: only now, and in the first field alone.
            first, values = next(iter(results.items()))
            results = results | {first: values.masked_fill(values.isinf(), 0)}
        self.ndata.update(results)

    def _node_results(self, function: Any, fields: dict[str, Tensor]) -> dict[str, Tensor]:
        return function(import_dgl().udf.NodeBatch(self, self.nodes(), self.ntypes[0], fields))

    def _messages(self, function: Any) -> dict[str, Tensor]:
        rows, fields = self._graph, {"u": self.ndata, "v": self.ndata, "e": self.edata}
        if not isinstance(function, import_dgl().function.BuiltinFunction):
            edges = SimpleNamespace(
                src=_OnEdges(rows, self.ndata, "u"),
                dst=_OnEdges(rows, self.ndata, "v"),
                data=self.edata,
                edges=lambda: self.all_edges("all"),
                batch_size=self.num_edges,
                canonical_etype=self.canonical_etypes[0],
            )
            return function(edges)
        if function.name.startswith("copy_"):
            target = function.name[-1]
            return {function.out_field: rows.on_edges(fields[target][function.in_field], target)}
        first, name, second = function.name.split("_")
        operands = fields[first][function.lhs_field], fields[second][function.rhs_field]
        return {function.out_field: rows.message(name, *operands, first + second)}
