"""What lifting needs of the user's code."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mlpot.core.geometry import Structure


class Code(NamedTuple):
    """In eV and Å."""

    # The energy or each atom's, and the code's own gradient if it has one.
    run: Callable[[Structure], tuple[np.ndarray, np.ndarray | None]]
    # The total, at these positions, with all trainable numbers in one vector.
    trace: Callable[[Structure, Tensor, Tensor], Tensor]
    warn: Callable[[str], None]
    parameters: Tensor
    # Whether it deals with the cell itself, so that it must be matched there too.
    owns_images: bool
    # Whether it takes a box and no `pbc`, so that a cluster must lie in a periodic one.
    needs_box: bool
