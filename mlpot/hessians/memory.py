"""What has been compiled for a term, kept for as long as the term lives."""

import threading
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mlpot.compiler.inductor import InductorGraph
from mlpot.compiler.lanes.kernel import Kernel
from mlpot.compiler.lanes.source import Source
from mlpot.compiler.policy import GRAPH_SECONDS, KERNEL_SECONDS, Cost
from mlpot.core.potential import Potential
from mlpot.core.verifier import Verifiers


@dataclass
class Built:
    """It must not refer to its term, which would then never be freed."""

    version: int
    weights: list[Tensor]
    # By the one element that is built in, if any, and then by the count of neighbors.
    site_kernels: dict[tuple[int | None, int], Kernel] = field(default_factory=dict)
    site_references: dict[int | None, list[Source]] = field(default_factory=dict)
    has_site_kernels: bool = True
    graphs: dict[Any, InductorGraph] = field(default_factory=dict)
    has_graphs: bool = True
    kernel_cost: Cost = field(default_factory=lambda: Cost(KERNEL_SECONDS))
    # This graph takes about twice as long to build as that of the forces.
    graph_cost: Cost = field(default_factory=lambda: Cost(2 * GRAPH_SECONDS))


# Beside the terms and not in them, since they are copied, pickled and saved.
_BUILT: "WeakKeyDictionary[Potential, Built]" = WeakKeyDictionary()
_LOCK = threading.Lock()


def built_for(term: Potential) -> Built:
    """Emptied if the term's weights have changed, or anything else that it is known to read."""
    verifiers = Verifiers(term)
    verifiers.refresh()
    weights = [*term.parameters(), *term.buffers()]
    with _LOCK:
        built = _BUILT.get(term)
        if built is None or built.version != verifiers.version() or not _same(built.weights, weights):
            built = _BUILT[term] = Built(verifiers.version(), [each.detach().clone() for each in weights])
        return built


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        (one.dtype, one.device) == (other.dtype, other.device) and torch.equal(one, other)
        for one, other in zip(first, second, strict=True)
    )
