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
from ase.data import atomic_numbers, chemical_symbols

from mlpot.tracer.constants import Constant, as_constant
from mlpot.tracer.context import Context, package_of
from mlpot.tracer.fallbacks import mapped, real
from mlpot.tracer.searches import guard_pairs, lengths, needs_guard, pair_vectors, unread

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
        return _MATSCIPY_FORMS.get(function.__name__)
    return _ASE_FORMS.get(function) if inspect.isfunction(function) else None


def _quantities(names: str, pairs: Any, positions: Any, cell: Any) -> list[Any]:
    """By ASE's letters, from the real `i`, `j` and `S`."""
    i, j, shifts = map(as_constant, pairs)
    found = {"i": i, "j": j, "S": shifts, "P": np.stack([i, j], axis=1).view(Constant)}
    if {"d", "D"} & set(names):
        found["D"] = pair_vectors(positions, cell, (i, j, shifts))
    if "d" in names:
        found["d"] = lengths(found["D"])
    if unknown := set(names) - set(found):
        raise ValueError(f"a neighbor list has no quantity {min(unknown)!r}")
    return [found[name] for name in names]


def _array(tracer: Context, value: Any) -> Any:
    return tracer.wrap(tracer.tensor(value))


def _guard(positions: Any, cell: Any, pbc: Any, cutoff: Any, numbers: Any, pairs: Any) -> None:
    """`cutoff` is one length, a radius for each atom, or a table by `numbers`: an array or a dictionary."""
    if not needs_guard([positions, cell]):
        return
    if isinstance(cutoff, dict):
        entries, cutoff = cutoff, np.zeros((len(chemical_symbols),) * 2)
        for ends, length in entries.items():
            a, b = (atomic_numbers.get(end, end) for end in ends)
            cutoff[a, b] = cutoff[b, a] = length
    table = np.asarray(cutoff, float)

    def reach(i: np.ndarray, j: np.ndarray) -> Any:
        if table.ndim == 2:
            return table[numbers[i], numbers[j]]
        return table[i] + table[j] if table.ndim else float(table)

    guard_pairs(positions, cell, pbc, reach, table.max(initial=0) * (2 if table.ndim == 1 else 1), pairs)


def _ase_pairs(tracer: Context, search: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(search).bind(*args, **kwargs).arguments
    positions, cell = _array(tracer, given.pop("positions")), _array(tracer, given.pop("cell"))
    given = unread(real(given))
    pairs = search(**given | {"quantities": "ijS", "positions": unread(positions), "cell": unread(cell)})
    positions = positions @ cell if given.get("use_scaled_positions") else positions
    _guard(positions, cell, given["pbc"], given["cutoff"], given.get("numbers"), pairs)
    found = _quantities(given["quantities"], pairs, positions, cell)
    return found[0] if len(found) == 1 else tuple(found)


def _matscipy_pairs(
    tracer: Context, search: Any, names: str, origin: Any, cell: Any, inverse: Any, pbc: Any, *rest: Any
) -> Any:
    positions, cell = _array(tracer, rest[0]), _array(tracer, cell)
    pbc, cutoff, numbers = unread(real((pbc, *rest[1:])))
    pairs = search("ijS", *unread((origin, cell, inverse, pbc, positions, cutoff, numbers)))
    _guard(positions, cell, pbc, cutoff, numbers, pairs)
    found = _quantities(names, pairs, positions, cell)
    return found[0] if len(found) == 1 else tuple(found)


def _matscipy_triplets(tracer: Context, search: Any, starts: Any, *within: Any) -> Any:
    """`within` is nothing, or the pairs' distances and a cutoff."""
    if within:
        real(within[0] < within[1])
    return tuple(map(as_constant, search(*unread((starts, *within)))))


def vesin_pairs(
    tracer: Context, kept: Any, points: Any, box: Any, periodic: Any, quantities: str = "ij", copy: Any = True
) -> list[Any]:
    """`vesin.NeighborList.compute`, by a new list, since the user's may have lent out its memory."""
    points, box = _array(tracer, points), _array(tracer, box)
    search = vesin.NeighborList(cutoff=kept.cutoff, full_list=kept.full_list, sorted=kept.sorted)
    i, j, shifts = search.compute(*unread((points, box, periodic)), "ijS")
    pairs = i.astype(int), j.astype(int), shifts
    _guard(points, box, periodic, kept.cutoff, None, pairs)
    return _quantities(quantities, pairs, points, box)


def _built(tracer: Context, method: Any, copy: Any, *args: Any, **kwargs: Any) -> bool:
    """`build` and `update`. The search is always made, so that no earlier positions steer the trace."""
    _, pbc, cell, positions, *numbers = inspect.signature(method).bind(copy, *args, **kwargs).args
    cell, positions = _array(tracer, cell), _array(tracer, positions)
    kind: Any = next(each for each in KEPT_LISTS if method in vars(each).values())
    search = kind.__new__(kind)
    vars(search).update({name: unread(real(getattr(copy, name))) for name in _SETTINGS}, nupdates=0)
    search.build(*unread((pbc, cell, positions, *numbers)))
    if needs_guard([positions, cell]) and len(positions):
        others, shifts = zip(*map(search.get_neighbors, range(len(positions))), strict=True)
        centers = np.repeat(np.arange(len(positions)), list(map(len, others)))
        pairs = centers, np.concatenate(others), np.concatenate(shifts)
        _guard(
            positions @ cell if search.use_scaled_positions else positions,
            cell,
            pbc,
            search.cutoffs,
            None,
            pairs,
        )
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
_MATSCIPY_FORMS: dict[str, Callable[..., Any]] = {
    "neighbour_list": _matscipy_pairs,
    "triplet_list": _matscipy_triplets,
}
