"""Noticing where automatic differentiation gives a wrong second derivative of a right energy.

`norm(x) ** 2` at zero and the square of an angle at 180° are smooth, but their parts are not.
"""

from collections.abc import Callable

import numpy as np
import torch

from mlpot.func.comparison import Checker

# In eV/Å². Smaller curvatures are not worth doubting.
_FLOOR = 1e-3


def is_contradicted(
    exact: np.ndarray, sizes: np.ndarray, at: Callable[[float], np.ndarray], dtype: torch.dtype
) -> bool:
    """Whether the derivative of `at` at zero is, in any entry, clearly not `exact`. `sizes` are typical."""
    step, tolerance = (1e-5, 1e-4) if dtype == torch.float64 else (2e-3, 3e-2)
    checker = Checker((step, 3 * step), tolerance)
    return not np.isfinite(exact).all() or checker.compare(at, exact, sizes + _FLOOR).contradicts
