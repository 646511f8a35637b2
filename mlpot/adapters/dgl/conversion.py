"""Between `Batch` and `DGLGraph`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols
from torch import Tensor

from mlpot.adapters.dgl.fields import OF_EDGES, EdgeList, Quantities, distinct_numbers, quantity_in
from mlpot.adapters.dgl.library import import_dgl
from mlpot.core.batch import Batch
from mlpot.errors import InputError

_NDATA = {name: name for name in ("numbers", "positions", "charges", "cells")}
_EDATA = {name: name for name in OF_EDGES}


def to_dgl(
    batch: Batch,
    cutoff: float,
    *,
    ndata: Mapping[str, str] | None = None,
    edata: Mapping[str, str] | None = None,
    elements: Iterable[int | str] | None = None,
    dtype: torch.dtype = torch.float64,
) -> Any:
    """A batched `DGLGraph`, with an edge either way for each pair within `cutoff` Å, images included.

    Its fields are differentiable functions of the batch's positions and cells. `ndata["pbc"]`, (atoms, 3),
    says along which cell vectors each atom's structure is periodic.

    Args:
        batch: With neighbors up to at least `cutoff`.
        cutoff: In Å.
        ndata: The nodes' fields, as for `DGLPotential`. By default numbers, positions, charges and cells.
        edata: The edges' fields. By default distances, vectors, shifts and offsets.
        elements: What "types" and "one_hot" count, in order.
        dtype: Of the fields that are not integers.
    """
    import_dgl()
    if not isinstance(batch, Batch):
        raise InputError(f"expected a Batch, not a {type(batch).__name__}: use mlpot.Batch.from_atoms")
    quantities = Quantities(distinct_numbers(elements))
    if quantities.elements is not None:
        for number in sorted(set(batch.numbers.tolist()).difference(quantities.elements)):
            raise InputError(f"the batch holds {chemical_symbols[number]}, which is not among `elements`")
    edges = EdgeList.of(batch, cutoff)
    graph = bare_graph(edges)
    pbc = torch.from_numpy(np.array([structure.pbc for structure in batch.structures]))
    graph.ndata["pbc"] = pbc.to(graph.device)[batch.structure_index]
    of_nodes = quantities.checked(_NDATA if ndata is None else ndata, "ndata")
    of_edges = quantities.checked(_EDATA if edata is None else edata, "edata")
    graph.ndata.update(quantities.fill(of_nodes, "ndata", edges, dtype))
    graph.edata.update(quantities.fill(of_edges, "edata", edges, dtype))
    return graph


def bare_graph(edges: EdgeList) -> Any:
    """A batched `DGLGraph` with no fields."""
    graph = import_dgl().graph((edges.sources, edges.destinations), num_nodes=len(edges.numbers))
    owners = edges.structure_index
    graph.set_batch_num_nodes(owners.bincount(minlength=len(edges.cells)))
    graph.set_batch_num_edges(owners[edges.sources].bincount(minlength=len(edges.cells)))
    return graph


def from_dgl(
    graph: Any,
    cutoff: float | None = None,
    *,
    ndata: Mapping[str, str] | None = None,
    elements: Iterable[int | str] | None = None,
    cells: Tensor | np.ndarray | None = None,
) -> Batch:
    """The structures in a graph, batched or not. Its edges are ignored: neighbors are searched anew.

    A structure is periodic as `ndata["pbc"]` says. Without that field, it is along each cell vector that is
    not zero, so a graph with no cells holds molecules.

    Args:
        graph: A `DGLGraph` with one type of node, in Å.
        cutoff: Up to which the batch gets neighbors, in Å. None gives it none.
        ndata: Which fields hold "positions", "numbers" (or "types" or "one_hot"), and if there are any,
            "charges" and "cells". By default those of these names.
        elements: What "types" and "one_hot" count, in order.
        cells: (structures, 3, 3), where they are kept beside the graph.
    """
    if not isinstance(graph, import_dgl().DGLGraph) or len(graph.ntypes) != 1:
        raise InputError(f"expected a DGLGraph with one type of node, not {graph!r:.80}")
    quantities = Quantities(distinct_numbers(elements))
    if ndata is None:
        ndata = {name: name for name in _NDATA if name in graph.ndata or name in ("numbers", "positions")}
    found = {}
    for name, text in quantities.checked(ndata, "ndata").items():
        if name not in graph.ndata:
            raise InputError(
                f"the graph has no ndata[{name!r}], only {', '.join(map(repr, graph.ndata)) or 'edges'}: "
                "say which field is which, as in ndata={'Z': 'numbers', 'pos': 'positions'}"
            )
        found[quantity_in(text)] = graph.ndata[name].numpy(force=True)
    sizes = graph.batch_num_nodes().numpy(force=True)
    if not sizes.all():
        raise InputError(f"graph {sizes.argmin()} has no nodes")
    starts, count = sizes.cumsum() - sizes, int(sizes.sum())
    numbers = _numbers(found, quantities.elements, count)
    positions = _shaped(found.get("positions"), "positions", count, 3)
    charges = _shaped(found["charges"], "charges", count) if "charges" in found else np.zeros(count)
    if cells is not None:
        boxes = _shaped(torch.as_tensor(cells).numpy(force=True), "cells", len(sizes), 3, 3)
    else:
        boxes = _shaped(found.get("cells", np.zeros((count, 3, 3))), "cells", count, 3, 3)[starts]
    pbc = boxes.any(axis=2)
    if "pbc" in graph.ndata:
        pbc = _shaped(graph.ndata["pbc"].numpy(force=True), "pbc", count, 3)[starts].astype(bool)
        if (pbc & ~boxes.any(axis=2)).any():
            raise InputError(
                "the graph is periodic but has no cells: name their field in ndata, or pass cells"
            )
    frames = [
        Atoms(
            numbers[own], positions[own], cell=box, pbc=flags, charges=charges[own] if charges.any() else None
        )
        for own, box, flags in zip(map(slice, starts, starts + sizes), boxes, np.asarray(pbc), strict=True)
    ]
    return Batch.from_atoms(frames, cutoff).to(graph.device)


def _numbers(found: Mapping[str, np.ndarray], elements: tuple[int, ...] | None, count: int) -> np.ndarray:
    table = np.arange(len(chemical_symbols))
    if "numbers" in found or elements is None or not found.keys() & {"types", "one_hot"}:
        values = _shaped(found.get("numbers"), "numbers", count)
    elif "types" in found:
        values, table = _shaped(found["types"], "types", count), np.array(elements)
    else:
        values, table = (
            _shaped(found["one_hot"], "one_hot", count, len(elements)).argmax(1),
            np.array(elements),
        )
    for node in np.flatnonzero(~np.isin(values, np.arange(len(table)))):
        raise InputError(f"node {node} has the number or type {values[node]}, which is no known element")
    return table[values.astype(int)]


def _shaped(values: np.ndarray | None, quantity: str, *shape: int) -> np.ndarray:
    """Axes of length one may come or go."""
    if values is None:
        raise InputError(f"ndata names no field that holds {quantity!r}")
    if values.squeeze().shape != tuple(size for size in shape if size != 1):
        raise InputError(f"{quantity} must have the shape {shape}, not {values.shape}")
    return values.reshape(shape)
