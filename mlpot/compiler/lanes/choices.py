"""Sorting, and indices that depend on the values, in terms of comparisons.

Each lane has other indices, so an entry is taken by looking at every place that it could come from. That
suits short axes, such as an atom's neighbors.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlpot.errors import NotOneGraphError

Varies = Callable[[Tensor], bool]
Key = Sequence[Tensor | None]

_MOST_COMPARISONS = 300_000


def _require_few(comparisons: int) -> None:
    if comparisons > _MOST_COMPARISONS:
        raise NotOneGraphError("it sorts or picks among too many values by indices that depend on the values")


def _candidates(varies: Varies, shape: torch.Size, key: Key) -> tuple[Tensor, Tensor]:
    """The flat places that each entry of `array[key]` can have, on a new first axis, and which it has."""
    if any(part is not None and varies(part) and part.dtype == torch.bool for part in key):
        raise NotOneGraphError("it picks among values by a mask that depends on the values")
    free = [part is not None and varies(part) for part in key]
    places = torch.arange(math.prod(shape)).reshape(shape)
    zeros = [torch.zeros_like(part) if is_free else part for part, is_free in zip(key, free, strict=True)]  # type: ignore[arg-type]
    first = torch.ops.aten.index(places, zeros)
    steps = places[
        tuple(slice(None) if is_free else 0 for is_free in free + [False] * (len(shape) - len(key)))
    ]
    _require_few(steps.numel() * first.numel())
    candidates = first + steps.reshape(-1, *[1] * first.ndim)
    return candidates, candidates == torch.ops.aten.index(places, key)


def _index(varies: Varies, array: Tensor, key: Key) -> Any:
    if not varies(array) or not any(part is not None and varies(part) for part in key):
        return NotImplemented
    candidates, is_it = _candidates(varies, array.shape, key)
    return torch.where(is_it, array.flatten()[candidates], array.new_zeros(())).sum(0).to(array.dtype)


def _index_put(
    varies: Varies, array: Tensor, key: Key, values: Tensor, accumulate: bool = False, *_: Any
) -> Any:
    if not any(part is not None and varies(part) for part in key):
        return NotImplemented
    candidates, is_it = _candidates(varies, array.shape, key)

    def added(start: Tensor, terms: Tensor) -> Tensor:
        chosen = torch.where(is_it, terms, terms.new_zeros(())).flatten()
        return start.flatten().index_add(0, candidates.flatten(), chosen).reshape(array.shape)

    if accumulate:
        return added(array, values)
    if not array.is_floating_point():
        raise NotOneGraphError("it writes integers by indices that depend on the values")
    counts = added(torch.zeros_like(array), array.new_ones(()))
    # Of several writes to one entry, torch does not say which wins.
    return torch.where(
        counts == 0, array, torch.where(counts == 1, added(torch.zeros_like(array), values), math.nan)
    )


def _along(index: Tensor, dim: int) -> list[Tensor]:
    """The key by which `gather` and `scatter` reach their entries."""
    key = list(torch.meshgrid([torch.arange(size) for size in index.shape], indexing="ij"))
    key[dim] = index
    return key


def _scatter(accumulate: bool, varies: Varies, array: Tensor, dim: int, index: Tensor, values: Any) -> Any:
    if not (varies(index) or accumulate):
        return NotImplemented
    values = (
        values[tuple(map(slice, index.shape))] if isinstance(values, Tensor) else array.new_full((), values)
    )
    return array.index_put(tuple(_along(index, dim)), values, accumulate)


def _gather(varies: Varies, array: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    return array[tuple(_along(index, dim))] if varies(index) else NotImplemented


def _sort(
    varies: Varies, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    keys = x.movedim(dim, -1)
    _require_few(keys.numel() * keys.shape[-1])
    keys = torch.where(keys != keys, math.inf, keys) if keys.is_floating_point() else keys
    places, own, other = torch.arange(keys.shape[-1]), keys[..., :, None], keys[..., None, :]
    is_before = (other > own if descending else other < own) | (other == own) & (places < places[:, None])
    is_at = is_before.sum(-1)[..., None, :] == places[:, None]
    values = torch.where(is_at, x.movedim(dim, -1)[..., None, :], x.new_zeros(())).sum(-1).to(x.dtype)
    return values.movedim(-1, dim), torch.where(is_at, places, 0).sum(-1).movedim(-1, dim)


def _extreme(
    largest: bool, varies: Varies, x: Tensor, dim: Any = None, keepdim: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    extreme = torch.amax if largest else torch.amin
    if isinstance(dim, Tensor):
        return torch.maximum(x, dim) if largest else torch.minimum(x, dim)
    if dim is None:
        return extreme(x)
    return extreme(x, dim, keepdim), _place_of_extreme(largest, varies, x, dim, keepdim)


def _place_of_extreme(
    largest: bool, varies: Varies, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    if dim is None:
        return _place_of_extreme(largest, varies, x.flatten(), 0).reshape([1] * x.ndim * keepdim)
    x = x.movedim(dim, -1)
    x = x.long() if x.dtype == torch.bool else x
    is_extreme = x == (torch.amax if largest else torch.amin)(x, -1, True)
    first = torch.where(is_extreme, torch.arange(x.shape[-1]), x.shape[-1] - 1).amin(-1)
    return first.unsqueeze(dim) if keepdim else first


def _cumsum(varies: Varies, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    terms = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)).movedim(dim, -1)
    _require_few(terms.numel() * terms.shape[-1])
    places = torch.arange(terms.shape[-1])
    return torch.where(places <= places[:, None], terms[..., None, :], 0).sum(-1).movedim(-1, dim)


# Each first gets the recorder's `varies`, and gives NotImplemented if no index varies.
CHOICES: dict[str, Callable[..., Any]] = {
    "index": _index,
    **dict.fromkeys(["index_put", "_index_put_impl"], _index_put),
    "index_select": lambda varies, x, dim, index: (
        torch.ops.aten.index(x, [None] * (dim % x.ndim) + [index]) if varies(index) else NotImplemented
    ),
    "index_add": lambda varies, x, dim, index, values: _index_put(
        varies, x, [None] * (dim % x.ndim) + [index], values, True
    ),
    "gather": _gather,
    "scatter": partial(_scatter, False),
    "scatter_add": partial(_scatter, True),
    "sort": _sort,
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "argmax": partial(_place_of_extreme, True),
    "argmin": partial(_place_of_extreme, False),
    "cumsum": _cumsum,
}
