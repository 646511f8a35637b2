"""What has been compiled for a term's second derivatives, which lives as long as the term does."""

from typing import Any

import torch

from mlpot.compiler.policy import GRAPH_SECONDS, KERNEL_SECONDS, Cost
from mlpot.compiler.weights import weights_of
from mlpot.core.graphs import TermGraphs
from mlpot.core.potential import Potential
from mlpot.core.verifier import Verifiers
from mlpot.kernels.kernel_set import KernelSet

_MOST_OPERATIONS = 9000


class Built:
    def __init__(self, term: Potential, purpose: Any) -> None:
        self.purpose, self.tolerance = purpose, 1e-8 if term.dtype == torch.float64 else 1e-3
        # By the one element that is built in, if any.
        self.kernels: dict[int | None, KernelSet] = {}
        self.has_kernels, self.kernel_cost = True, Cost(KERNEL_SECONDS)
        # Such a graph takes about twice as long to build as that of the forces.
        self.graphs = TermGraphs(term, 2 * GRAPH_SECONDS, self.tolerance, _MOST_OPERATIONS)


def built_for(term: Potential) -> Built:
    """Emptied if anything that the term is known to read has changed, but for the values of its weights."""
    verifiers = Verifiers(term)
    verifiers.refresh()
    purpose = verifiers.version(), [(id(x), x.shape, x.dtype, x.device) for x in weights_of(term).values()]
    if (built := term.verifier.built) is None or built.purpose != purpose:
        built = term.verifier.built = Built(term, purpose)
    return built
