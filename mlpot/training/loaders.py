"""What Lightning iterates over.

These are not torch's `DataLoader`s, into which Lightning would put a distributed sampler of its own.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from mlpot.core.potential import cutoffs_of
from mlpot.serving.samples import LazySamples, Sample, Values, admitted, join_samples, searched
from mlpot.training.sampler import ShuffledBatches


class TrainingLoader:
    """Each iteration gives the batches of the epoch that `trainer` is in."""

    def __init__(
        self, samples: Sequence[Sample], plan: ShuffledBatches, workers: int, trainer: pl.Trainer
    ) -> None:
        self._samples, self._plan, self._workers, self._trainer = samples, plan, workers, trainer
        self._resuming = False

    def __len__(self) -> int:
        return len(self._plan)

    def __iter__(self) -> Iterator[Sample]:
        # This must stay a generator: Lightning asks for the iterator before it has restored its counts.
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        start, self._resuming = progress.current.completed if self._resuming else 0, False
        # Not Lightning's own number, which skips one on resuming from an epoch's end under `max_steps`.
        epoch = math.ceil((progress.total.completed - start) / max(1, self._trainer.num_training_batches))
        yield from _joined(self._samples, self._plan.batches(epoch, start), self._workers)

    def state_dict(self) -> dict[str, Any]:
        """Empty, because the trainer's own count is right even where a step was cut short."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resuming = True


class OrderedLoader:
    def __init__(self, samples: Sequence[Sample], batches: Sequence[range], workers: int) -> None:
        self._samples, self._batches, self._workers = samples, batches, workers

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Sample]:
        return _joined(self._samples, self._batches, self._workers)


def without_labels(sample: Sample) -> Sample:
    """A batch that counts for nothing."""
    labels = Values(*(torch.full_like(label, torch.nan) for label in sample.labels))
    return Sample(sample.batch, labels, sample.known, torch.zeros_like(sample.weights), sample.places)


def _joined(samples: Sequence[Sample], batches: Iterable[Sequence[int]], workers: int) -> Iterator[Sample]:
    if not workers or not isinstance(samples, LazySamples):
        return (join_samples([samples[index] for index in batch]) for batch in batches)
    # Workers only read and search: wrapped code need not survive a fork, or the way back to this process.
    loader: Any = DataLoader(
        samples.frames,  # type: ignore[arg-type]
        batch_sampler=batches,  # type: ignore[arg-type]
        num_workers=workers,
        collate_fn=partial(_search_and_join, cutoffs_of(samples.potential)),
        # Or every epoch would draw from the global generator.
        generator=torch.Generator(),
    )
    return (admitted(sample, samples.potential) for sample in loader)


def _search_and_join(cutoffs: list[float], frames: list[Any]) -> Sample:
    return join_samples([searched(frame, cutoffs) for frame in frames])
