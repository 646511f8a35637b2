"""The network within a potential, and what it sees of the training data."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mlpot.core.batch import Batch, join_batches
from mlpot.core.potential import Potential, device_of
from mlpot.networks.base import Network
from mlpot.serving.samples import Sample, Values, chunks, join_samples, join_values, predict
from mlpot.terms.subset import batch_within, innermost, members_of


def last_network(potential: Potential) -> Network | None:
    """It may be inside a subset, and then must not be given whole structures."""
    return next((term for term in map(innermost, potential.terms[::-1]) if isinstance(term, Network)), None)


def holder_of(network: Network, potential: Potential) -> Potential:
    """The term that is `network`, or a subset around it."""
    return next(term for term in potential.terms[::-1] if innermost(term) is network)


def batches_of(holder: Potential, samples: Sequence[Sample]) -> Iterator[Batch]:
    """What the network that `holder` is or holds sees of `samples`."""
    joined = (join_batches([sample.batch for sample in chunk]) for chunk in chunks(samples))
    return filter(None, (batch_within(holder, batch) for batch in joined))


def members(holder: Potential, sample: Sample) -> np.ndarray:
    return members_of(holder, sample.batch.structures[0])


def element_counts(holder: Potential, samples: Sequence[Sample]) -> Tensor:
    """(frames, elements of `holder`'s innermost term) in float64, among the atoms that it sees."""
    elements = innermost(holder).elements
    numbers = (sample.batch.structures[0].numbers[members(holder, sample)] for sample in samples)
    return torch.from_numpy(np.array([(each[:, None] == elements).sum(0) for each in numbers], np.float64))


@torch.no_grad()
def residuals(potential: Potential, samples: Sequence[Sample]) -> Values:
    """Labels less predictions, on the CPU."""
    parts = []
    for chunk in (join_samples(each).to(device_of(potential)) for each in chunks(samples)):
        predictions = predict(potential, chunk.batch, chunk.known)
        parts.append(
            Values(*((label - value).cpu() for label, value in zip(chunk.labels, predictions, strict=True)))
        )
    return join_values(parts)
