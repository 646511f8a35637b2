"""Training with Lightning, gradients frame by frame, and least squares.

It may import `uncertainty`, `serving`, `kernels`, `data`, `terms`, `networks`, `wrapping`, `core`, `func`,
`tracer`, `compiler`, `signals`, `files` and `errors`.
"""

from mlpot.training.data import StructureDataModule
from mlpot.training.fitting import LeastSquaresFit, least_squares
from mlpot.training.module import PotentialModule
from mlpot.training.per_structure import per_structure_gradients
from mlpot.training.stopping import TrainingStopped

__all__ = [
    "LeastSquaresFit",
    "PotentialModule",
    "StructureDataModule",
    "TrainingStopped",
    "least_squares",
    "per_structure_gradients",
]
