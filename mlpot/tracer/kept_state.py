"""Copies of objects that keep state from one call to the next: ASE's calculators and neighbor lists.

An attribute is copied, and watched, only when the traced call reads it before writing it. So what each
call overwrites is never taken for a parameter, and tables that the energy does not need cost nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators import calculator
from ase.neighborlist import NeighborList

from mlpot.tracer.array import TracedArray, holds_traced
from mlpot.tracer.constants import Constant
from mlpot.tracer.context import Context
from mlpot.tracer.neighbor_lists import KEPT_LISTS
from mlpot.tracer.selection import Selection
from mlpot.tracer.watch import Reads

# Through these, code reaches all of an object's attributes at once.
_WHOLE = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__", "__dir__")


def keeps_state(kind: type) -> bool:
    is_calculator = hasattr(kind, "get_potential_energy") and not issubclass(kind, Atoms)
    is_plain = kind.__getattribute__ is object.__getattribute__ and not getattr(kind, "__slots__", ())
    return is_plain and (is_calculator or issubclass(kind, (NeighborList, *KEPT_LISTS)))


class LazyCopies:
    """The copies of one traced call."""

    def __init__(self, rebind: Callable[[Any], Any], reads: Reads) -> None:
        self._rebind, self._reads = rebind, reads
        # By the id of the copy: its original, its own attributes, and the names that it has been asked for.
        self._copies: dict[int, tuple[Any, dict[str, Any], set[str]]] = {}

    def methods(self) -> dict[str, Any]:
        """For the copy of a class."""

        def read(copy: Any, name: str) -> Any:
            self._fill(copy, name)
            return object.__getattribute__(copy, name)

        def delete(copy: Any, name: str) -> None:
            self._fill(copy, name)
            object.__delattr__(copy, name)

        return {"__getattribute__": read, "__delattr__": delete}

    def add(self, original: Any, copy: Any) -> None:
        own = vars(copy)
        self._copies[id(copy)] = original, own, set()
        if isinstance(original, calculator.BaseCalculator):
            own.update(results={}, atoms=None)

    def _fill(self, copy: Any, name: str) -> None:
        if id(copy) not in self._copies:
            return
        original, own, asked = self._copies[id(copy)]
        for each in list(vars(original)) if name in _WHOLE else () if name.startswith("__") else (name,):
            is_new = each not in asked and each not in own
            asked.add(each)
            if is_new:
                if each in vars(original):
                    own[each] = self._rebind(vars(original)[each])
                # One that is missing counts too, since a new one would hide the class's.
                self._reads.add_entry(original, each, vars(original), own)


def is_unchanged(tracer: Context, equal: Any, a: Any, b: Any, *args: Any, **kwargs: Any) -> bool:
    """ASE's `equal`, by which a calculator decides what to keep.

    Traced arrays that merely have equal values count as different: their derivatives may not be equal.
    """
    a, b = tracer.array_inside(a), tracer.array_inside(b)
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return all(is_unchanged(tracer, equal, a[key], b[key], *args, **kwargs) for key in a)
    if not holds_traced([a, b]):
        return bool(np.all(equal(a, b, *args, **kwargs)))
    return isinstance(a, TracedArray) and isinstance(b, TracedArray) and a.tensor is b.tensor


def compares_with_earlier_positions(tracer: Context, a: Any, b: Any) -> bool:
    """Older calculators keep their last positions, to see whether their results still hold.

    Those results have no gradient, so the positions count as different even where their values are equal.
    """
    kept, given = (a, b) if type(a) is Constant else (b, a)
    if tracer.positions is None or type(kept) is not Constant or kept.shape != tracer.positions.shape:
        return False
    return (
        type(given) is not Selection and isinstance(given, TracedArray) and given.tensor is tracer.positions
    )
