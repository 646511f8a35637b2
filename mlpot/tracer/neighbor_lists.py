"""The neighbor lists of ASE, matscipy and vesin, on traced positions.

The real search runs once, on the values, and gives indices and shifts. Vectors and distances are then
computed from the traced positions and cell.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import vesin
from ase import neighborlist

from mlpot.tracer.constants import Constant, as_constant
from mlpot.tracer.context import Context, package_of
from mlpot.tracer.fallbacks import mapped, real

# They keep the last search, which a trace reads only if it does not search again.
KEPT_LISTS = neighborlist.PrimitiveNeighborList, neighborlist.NewPrimitiveNeighborList
_SETTINGS = ("cutoffs", "skin", "sorted", "self_interaction", "bothways", "use_scaled_positions")
# As matscipy may be installed.
_COMPILED_SEARCHES = ("matscipy", "_matscipy")


def is_compiled_search(function: Any) -> bool:
    """One of matscipy's helpers in C, which keep no state."""
    return inspect.isbuiltin(function) and package_of(function.__module__) in _COMPILED_SEARCHES


def search_form(function: Any) -> Callable[..., Any] | None:
    """The traced form of a function that searches for neighbors. It takes the tracer and the function."""
    if is_compiled_search(function):
        return _matscipy_pairs if function.__name__ == "neighbour_list" else None
    return _ASE_FORMS.get(function) if inspect.isfunction(function) else None


def _plain(value: Any) -> Any:
    return mapped(lambda item: np.array(item) if type(item) is Constant else item, real(value))


def _quantities(names: str, pairs: Any, positions: Any, cell: Any) -> list[Any]:
    """By ASE's letters, from the real `i`, `j` and `S`."""
    i, j, shifts = map(as_constant, pairs)
    found = {"i": i, "j": j, "S": shifts, "P": np.stack([i, j], axis=1).view(Constant)}
    if {"d", "D"} & set(names):
        vectors = positions[j] - positions[i]
        found["D"] = vectors + shifts @ cell if shifts.any() else vectors
    if "d" in names:
        found["d"] = np.sqrt(np.sum(found["D"] * found["D"], axis=1))
    if unknown := set(names) - set(found):
        raise ValueError(f"a neighbor list has no quantity {min(unknown)!r}")
    return [found[name] for name in names]


def _array(tracer: Context, value: Any) -> Any:
    return tracer.wrap(tracer.tensor(value))


def _ase_pairs(tracer: Context, search: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(search).bind(*args, **kwargs).arguments
    positions, cell = _array(tracer, given["positions"]), _array(tracer, given["cell"])
    pairs = search(**_plain(given | {"quantities": "ijS", "positions": positions, "cell": cell}))
    positions = positions @ cell if given.get("use_scaled_positions") else positions
    found = _quantities(given["quantities"], pairs, positions, cell)
    return found[0] if len(found) == 1 else tuple(found)


def _matscipy_pairs(
    tracer: Context, search: Any, names: str, origin: Any, cell: Any, inverse: Any, pbc: Any, *rest: Any
) -> Any:
    positions, cell = _array(tracer, rest[0]), _array(tracer, cell)
    pairs = search("ijS", *_plain((origin, cell, inverse, pbc, positions, *rest[1:])))
    found = _quantities(names, pairs, positions, cell)
    return found[0] if len(found) == 1 else tuple(found)


def vesin_pairs(
    tracer: Context, kept: Any, points: Any, box: Any, periodic: Any, quantities: str = "ij", copy: Any = True
) -> list[Any]:
    """`vesin.NeighborList.compute`, by a new list, since the user's may have lent out its memory."""
    points, box = _array(tracer, points), _array(tracer, box)
    search = vesin.NeighborList(cutoff=kept.cutoff, full_list=kept.full_list, sorted=kept.sorted)
    *indices, shifts = search.compute(*_plain((points, box, periodic)), "ijS")
    return _quantities(quantities, (*(each.astype(int) for each in indices), shifts), points, box)


def _built(tracer: Context, method: Any, copy: Any, *args: Any, **kwargs: Any) -> bool:
    """`build` and `update`. The search is always made, so that no earlier positions steer the trace."""
    _, pbc, cell, positions, *numbers = inspect.signature(method).bind(copy, *args, **kwargs).args
    cell, positions = _array(tracer, cell), _array(tracer, positions)
    kind: Any = next(each for each in KEPT_LISTS if method in vars(each).values())
    search = kind.__new__(kind)
    vars(search).update({name: _plain(getattr(copy, name)) for name in _SETTINGS}, nupdates=0)
    search.build(*_plain((pbc, cell, positions, *numbers)))
    traced = {"cell": cell.copy(), "positions": positions.copy(), "coordinates": positions.copy()}
    for name, value in vars(search).items():
        if name not in _SETTINGS:
            own = mapped(lambda item: as_constant(item) if type(item) is np.ndarray else item, value)
            setattr(copy, name, traced.get(name, own))
    return True


_ASE_FORMS: dict[Any, Callable[..., Any]] = {
    neighborlist.primitive_neighbor_list: _ase_pairs,
    **{method: _built for kind in KEPT_LISTS for method in (kind.build, kind.update)},
}
