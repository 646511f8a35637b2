"""Nested arguments and results, as a list of leaves and a structure that can be a dictionary's key."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from enum import Enum
from types import EllipsisType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch

# None for a leaf; otherwise a type, its keys, and the structure of each item.
Structure = tuple[type, tuple[Any, ...], tuple["Structure", ...]] | None

_PLAIN = (
    *(NoneType, EllipsisType, int, float, complex, str, bytes, range, Enum),
    *(np.number, np.bool_, np.dtype, torch.dtype, torch.device),
)


def is_plain(value: Any) -> bool:
    """Whether it is a value that cannot change, and holds no other."""
    return isinstance(value, _PLAIN)


def plain_key(value: Any) -> tuple[type, Any]:
    """Tells 1 from 1.0 and 0.0 from -0.0, and takes one NaN for another."""
    return type(value), repr(value) if isinstance(value, float | complex | np.inexact) else value


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Opens tuples, lists, dictionaries, namespaces and dataclasses."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def _flatten(tree: Any, leaves: list[Any]) -> Structure:
    kind = type(tree)
    if kind in (tuple, list) or (isinstance(tree, tuple) and _is_named_tuple(kind)):
        keys, items = (), tree
    elif kind in (dict, OrderedDict):
        keys, items = tuple(tree), tree.values()
    elif kind is SimpleNamespace or (dataclasses.is_dataclass(kind) and _is_record(tree)):
        keys, items = tuple(vars(tree)), vars(tree).values()
    else:
        leaves.append(tree)
        return None
    return kind, keys, tuple([_flatten(item, leaves) for item in items])


def _is_named_tuple(kind: type) -> bool:
    """Python's, or one of `torch.return_types`."""
    return hasattr(kind, "_make") or hasattr(kind, "n_fields")


def _is_record(instance: Any) -> bool:
    return hasattr(instance, "__dict__") and not isinstance(instance, torch.nn.Module | dict)


def rebuild(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _rebuild(structure, iter(leaves))


def _rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind: Any
    kind, keys, parts = structure
    items = [_rebuild(part, leaves) for part in parts]
    if issubclass(kind, tuple | list):
        return getattr(kind, "_make", kind)(items)
    if issubclass(kind, dict):
        return kind(zip(keys, items, strict=True))
    record = kind.__new__(kind)
    vars(record).update(zip(keys, items, strict=True))
    return record


def kinds_in(structure: Structure) -> Iterator[type]:
    """The type of each record, whose methods may read more than its fields."""
    if structure is not None:
        if structure[0] not in (tuple, list, dict):
            yield structure[0]
        for part in structure[2]:
            yield from kinds_in(part)
