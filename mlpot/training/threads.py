"""Keeping torch's small operations on one thread."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mlpot.core.potential import Potential
from mlpot.networks.base import Network
from mlpot.serving.samples import Sample
from mlpot.terms.subset import innermost
from mlpot.wrapping.base import WrappedFunction

# From about here on, an eager operation is long enough to share between threads.
_MANY_ATOMS = 4000


@contextmanager
def one_thread(wanted: bool = True) -> Iterator[None]:
    """OpenMP's threads spin at the end of each operation until the last of them is done.

    Where another program holds a core, every operation then lasts one of the scheduler's time slices.
    """
    before = torch.get_num_threads()
    if before == 1 or not wanted:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def is_small(potential: Potential, sample: Sample) -> bool:
    """Whether evaluating it eagerly takes only small operations. Those of a user's torch model may not be."""
    evaluated = (innermost(term) for term in potential.terms if term not in sample.known)
    is_ours = all(isinstance(term, Network | WrappedFunction) for term in evaluated)
    return is_ours and sample.batch.numbers.shape[0] < _MANY_ATOMS
