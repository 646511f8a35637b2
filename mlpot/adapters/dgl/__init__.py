"""Models written for the Deep Graph Library as potentials, and structures as its graphs."""

from mlpot.adapters.dgl.conversion import from_dgl, to_dgl
from mlpot.adapters.dgl.potential import DGLPotential

__all__ = ["DGLPotential", "from_dgl", "to_dgl"]
