"""Functions that have nothing to do with atoms, made differentiable in torch.

It may import `tracer`, `compiler` and `errors`.
"""

from mlpot.func.compiled import compile
from mlpot.func.per_sample import per_sample_gradients, unflatten
from mlpot.func.traced import from_numpy
from mlpot.func.untraced import numerical

__all__ = ["compile", "from_numpy", "numerical", "per_sample_gradients", "unflatten"]
