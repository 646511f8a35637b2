"""The condition under which the code that is now running would really run."""

from functools import cached_property, reduce
from operator import and_
from typing import Any


class Mask:
    """`condition`, within `parent`. Conditions are single traced flags, and None stands for "always".

    Attributes:
        opposite: The condition of the other side of the same `if`.
        made: By id, the objects that were made under just this mask, so that no other side sees them.
    """

    def __init__(self, parent: "Mask | None", condition: Any, opposite: Any = None) -> None:
        self.parent, self.condition, self.opposite = parent, condition, opposite
        self.depth: int = 1 + _depth(parent)
        self.made: dict[int, Any] = {}

    @cached_property
    def flag(self) -> Any:
        """All conditions up to here."""
        return self.condition if self.parent is None else self.parent.flag & self.condition


def union(first: Mask, second: Mask) -> tuple[Mask | None, Any]:
    """Of two that exclude each other, and a flag that within it tells the first from the second."""
    ends: list[Any] = [first, second]
    conditions: tuple[list[Any], list[Any]] = [], []
    while ends[0] is not ends[1]:
        deeper = int(_depth(ends[1]) > _depth(ends[0]))
        conditions[deeper].append(ends[deeper].condition)
        ends[deeper] = ends[deeper].parent
    if first.parent is second.parent and first.opposite is second.condition:
        return first.parent, first.condition
    one, other = (reduce(and_, reversed(each)) for each in conditions)
    return Mask(ends[0], one | other), one


def is_within(mask: Mask | None, outer: Mask) -> bool:
    while mask is not None and mask.depth > outer.depth:
        mask = mask.parent
    return mask is outer


def _depth(mask: Mask | None) -> int:
    return 0 if mask is None else mask.depth
