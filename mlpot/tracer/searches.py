"""Guards for a real search, which must see the values while a graph is recorded.

Reading the values would tie the graph to one geometry. So the search gets them unread, and the graph reads
the comparisons that decide its result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from ase.geometry import complete_cell
from ase.neighborlist import primitive_neighbor_list

from mlpot.compiler.values import can_guard, first_sample, has_values
from mlpot.tracer.array import TracedArray, traced_in
from mlpot.tracer.constants import Constant
from mlpot.tracer.fallbacks import mapped, real

# The cutoff of each pair, from the indices of its two ends.
Reach = Callable[[np.ndarray, np.ndarray], Any]
Pairs = tuple[np.ndarray, np.ndarray, np.ndarray]

# A cluster of at most so many points has all its pairs guarded, and may then move freely.
_MOST_FOR_ALL_PAIRS = 200
# Otherwise, pairs that are this much beyond the cutoff, as a fraction of it, are guarded as a Verlet list's.
_MARGIN = 0.3


def needs_guard(value: Any) -> bool:
    return any(not has_values(array.tensor) for array in traced_in(value))


def unread(value: Any) -> Any:
    """As `real`, but it leaves the guard to the caller."""

    def plain(item: Any) -> Any:
        if isinstance(item, TracedArray):
            return first_sample(item.tensor)[()] if can_guard(item.tensor) else real(item)
        return np.array(item) if type(item) is Constant else item

    return mapped(plain, value)


def guard_pairs(positions: Any, cell: Any, pbc: Any, reach: Reach, longest: float, found: Pairs) -> None:
    """Let the graph hold only while the pairs that are closer than their `reach` are those `found`.

    Args:
        positions: (points, 3).
        cell: (3, 3).
        pbc: (3,) flags.
        reach: As `Reach`.
        longest: No pair's reach is longer.
        found: i, j and (pairs, 3) shifts, in one direction or both.
    """
    if not needs_guard([positions, cell]):
        return
    (start, box), pbc = unread([positions, cell]), np.broadcast_to(np.asarray(pbc, bool), 3)
    if pbc.any() or len(start) > _MOST_FOR_ALL_PAIRS:
        radius = longest * (1 + _MARGIN)
        i, j, shifts = _distinct(primitive_neighbor_list("ijS", pbc, complete_cell(box), start, radius))
        # A pair from beyond the radius loses at most half of the margin to strain, and half to motion.
        strain = np.linalg.pinv(box[pbc]) @ (cell[pbc] - box[pbc]) if pbc.any() else np.zeros((3, 3))
        moves = positions - start - start @ strain
        real(np.sum(strain**2) < (_MARGIN * longest / 2 / radius) ** 2)
        real(np.sum(moves**2, axis=1) < (_MARGIN * longest / 4) ** 2)
    else:
        i, j = np.triu_indices(len(start), 1)
        shifts = np.zeros((len(i), 3), int)
    near = real(lengths(pair_vectors(positions, cell, (i, j, shifts))) < reach(i, j))
    if not all(map(np.array_equal, _distinct(found), _distinct((i[near], j[near], shifts[near])))):
        # As for a pair exactly at the cutoff, the search has its own idea.
        real([positions, cell])


def pair_vectors(positions: Any, cell: Any, pairs: Pairs) -> Any:
    i, j, shifts = pairs
    vectors = positions[j] - positions[i]
    return vectors + shifts @ cell if shifts.any() else vectors


def lengths(vectors: Any) -> Any:
    return np.sqrt(np.sum(vectors * vectors, axis=-1))


def _distinct(pairs: Pairs) -> Pairs:
    """Sorted, each in one direction, and without a point's pair with itself."""
    i, j, shifts = pairs
    rows = np.column_stack([i, j, np.reshape(shifts, (-1, 3))]).astype(int)
    steps = np.column_stack([rows[:, 1] - rows[:, 0], rows[:, 2:]])
    way = np.sign(steps[np.arange(len(rows)), np.argmax(steps != 0, axis=1)])
    turned = np.column_stack([rows[:, 1], rows[:, 0], -rows[:, 2:]])
    rows = np.unique(np.concatenate([rows[way > 0], turned[way < 0]]), axis=0)
    return rows[:, 0], rows[:, 1], rows[:, 2:]


def order_by_keys(keys: Any) -> Any:
    """`np.lexsort`, along the last axis of flat keys."""
    keys = list(keys)
    if any(np.ndim(key) != 1 for key in keys):
        raise NotImplementedError
    order = np.lexsort(unread(keys))
    first, second = order[:-1], order[1:]
    # A key matters only between neighbors in the order that all weightier keys leave tied.
    for key in reversed(keys) if needs_guard(keys) else ():
        if len(first):
            real(key[first] < key[second])
            tied = real(key[first] == key[second])
            first, second = first[tied], second[tied]
    return order.view(Constant)
