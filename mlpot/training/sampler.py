"""Which frames go into which batch, on each rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlpot.serving.samples import dealt

# Frames are sorted by their padding only within this many steps, so the epoch as a whole stays mixed.
_STEPS_SORTED_TOGETHER = 4


class Share(NamedTuple):
    """What one rank takes of each step."""

    atoms: int  # in a batch, on average
    frames: int | None = None  # in a batch; it overrides `atoms`
    rank: int = 0
    ranks: int = 1


@dataclass(frozen=True, eq=False)
class ShuffledBatches:
    """Training batches. Every epoch and every rank has as many, and each frame is in one of them.

    Of the replayed frames, each epoch draws only as many as `epoch_sizes` has room for.
    An epoch is cut into steps, and each step is dealt out to the ranks, so no rank need ask another.
    """

    sizes: np.ndarray  # (frames,) atoms in each
    share: Share
    seed: int
    widths: np.ndarray | None = None  # (frames,) slots in each one's neighbor table, where known
    replayed: int = 0  # so many of the frames, at the end, are replayed

    @cached_property
    def _epoch_sizes(self) -> np.ndarray:
        return epoch_sizes(self.sizes, self.replayed)

    def __len__(self) -> int:
        rounds = max(1, len(self._epoch_sizes) // self.share.ranks)
        if self.share.frames is not None:
            return -(-rounds // self.share.frames)
        atoms = _costs(self._epoch_sizes, self.share).sum() / self.share.ranks
        return int(np.clip(round(atoms / self.share.atoms), 1, rounds))

    def batches(self, epoch: int, start: int = 0) -> Iterator[list[int]]:
        """This rank's indices of frames, from step `start` on."""
        random, ranks, steps = np.random.default_rng([self.seed, epoch]), self.share.ranks, len(self)
        order = self._by_padding(random.permutation(self._drawn(random)), steps)
        if len(order) < ranks:
            # A rank with nothing to train on would stall the others.
            order = np.resize(order, ranks)
        # Steps are whole rounds of one frame for each rank, so that frames of one size divide evenly.
        rounds = np.arange(len(order) // ranks) * ranks
        if self.share.frames is None:
            starts = rounds[_cut(np.add.reduceat(_costs(self.sizes[order], self.share), rounds), steps)]
        else:
            starts = rounds[:: self.share.frames]
        ends = np.append(starts[1:], len(order))
        for step in random.permutation(steps)[start:]:
            frames = order[starts[step] : ends[step]]
            if ranks > 1:
                frames = frames[dealt(self.sizes[frames].tolist(), ranks)[self.share.rank]]
            yield frames.tolist()

    def _drawn(self, random: np.random.Generator) -> np.ndarray:
        """The indices of one epoch's frames."""
        new = len(self.sizes) - self.replayed
        if len(self._epoch_sizes) == len(self.sizes):
            return np.arange(len(self.sizes))
        old = random.choice(self.replayed, len(self._epoch_sizes) - new, replace=False)
        return np.append(np.arange(new), new + old)

    def _by_padding(self, order: np.ndarray, steps: int) -> np.ndarray:
        """A batch is padded to its widest table, so frames twice as wide or narrow as most go together."""
        if self.widths is None:
            return order
        kinds = np.trunc(np.log2(self.widths[order] / np.median(self.widths[order])))
        pools = np.arange(len(order)) * steps // (len(order) * _STEPS_SORTED_TOGETHER)
        # Alternate pools run backward, so that a batch across two of them is of one kind too.
        return order[np.lexsort((np.where(pools % 2, -kinds, kinds), pools))]


def epoch_sizes(sizes: np.ndarray, replayed: int) -> np.ndarray:
    """The atoms in each frame of an average epoch, if the last `replayed` of `sizes` are replayed.

    Those bring about as many atoms as the others have. Their count is fixed, since Lightning needs as many
    steps in every epoch.
    """
    new, old = np.split(sizes, [len(sizes) - replayed])
    if old.sum() <= new.sum():
        return sizes
    return np.append(new, np.full(max(1, round(new.sum() / old.mean())), round(old.mean())))


def ordered_batches(sizes: np.ndarray, share: Share) -> list[range]:
    """This rank's batches for evaluation: no frame twice, and none only if ranks outnumber frames."""
    costs = _costs(sizes, share)
    wanted = len(sizes) / share.frames if share.frames is not None else costs.sum() / share.atoms
    count = min(len(sizes), int(np.ceil(wanted / share.ranks)) * share.ranks)
    starts = _cut(costs if share.frames is None else np.ones(len(sizes)), count).tolist()
    return list(map(range, starts, [*starts[1:], len(sizes)]))[share.rank :: share.ranks]


def _costs(sizes: np.ndarray, share: Share) -> np.ndarray:
    """A frame cannot fill more than one batch, however large it is."""
    return np.minimum(sizes, share.atoms, dtype=np.int64)


def _cut(costs: np.ndarray, count: int) -> np.ndarray:
    """Where each of `count` runs of `costs` starts, so that their sums are alike and none is empty."""
    totals, runs = costs.cumsum(), np.arange(count)
    starts = np.searchsorted(totals - costs / 2, runs * (totals[-1] / count))
    return np.clip(np.maximum.accumulate(starts - runs), 0, len(costs) - count) + runs
