"""Nested arguments and results, as their tensors and a template that holds all the rest."""

import dataclasses
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from enum import Enum
from types import EllipsisType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# None for a leaf; otherwise a type, its keys, and the structure of each item.
Structure = tuple[type, tuple[Any, ...], tuple["Structure", ...]] | None

_PLAIN = (
    *(NoneType, EllipsisType, int, float, complex, str, bytes, range, Enum),
    *(np.number, np.bool_, np.dtype, torch.dtype, torch.device),
)
_SLOT = object()


def is_plain(value: Any) -> bool:
    """Whether it is a value that cannot change, and holds no other."""
    return isinstance(value, _PLAIN)


def plain_key(value: Any) -> tuple[type, Any]:
    """Tells 1 from 1.0 and 0.0 from -0.0, and takes one NaN for another."""
    return type(value), repr(value) if isinstance(value, float | complex | np.inexact) else value


class Template(NamedTuple):
    """A tree whose tensors have been taken out."""

    structure: Structure
    leaves: list[Any]

    def objects(self) -> list[Any]:
        """The leaves that are neither tensors nor plain values."""
        return [leaf for leaf in self.leaves if leaf is not _SLOT and not is_plain(leaf)]

    def key(self) -> Hashable:
        """Equal where all but the tensors and the objects is."""
        return self.structure, *[plain_key(x) if is_plain(x) else x is _SLOT for x in self.leaves]

    def filled(self, tensors: Iterable[Tensor], objects: Iterable[Any] | None = None) -> Any:
        """The tree, with these tensors, and with these objects in place of its own."""
        given, others = iter(tensors), iter(self.objects() if objects is None else objects)
        leaves = (next(given) if x is _SLOT else x if is_plain(x) else next(others) for x in self.leaves)
        return _rebuild(self.structure, leaves)


def split(tree: Any) -> tuple[list[Tensor], Template]:
    """Opens tuples, lists and dictionaries, and unlike torch's pytree any namespace or dataclass."""
    leaves: list[Any] = []
    structure = _flatten(tree, leaves)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    return tensors, Template(structure, [_SLOT if isinstance(leaf, Tensor) else leaf for leaf in leaves])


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
