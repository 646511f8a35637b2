"""Functions that have nothing to do with atoms, made differentiable in torch."""

from mlpot.func.traced import from_numpy
from mlpot.func.untraced import numerical

__all__ = ["from_numpy", "numerical"]
