"""The values that a wrapped function is given, which of their numbers are fitted, and within what bounds."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mlpot.errors import WrapError
from mlpot.wrapping.places import Place, find, names_below, numbers_in, root_of

Bounds = Mapping[str, Sequence[Any]]
# The lowest and the highest value of each entry.
Limits = tuple[np.ndarray, np.ndarray]
# The value of an argument or attribute that was not given, or `MISSING`.
Default = Callable[[str], Any]
MISSING = object()


def assembled(params: Mapping[str, Any], default: Default, owner: str) -> dict[str, Any]:
    """By argument. A name such as `table[Si, O]` replaces a part of the default, or begins a dictionary."""
    values = {name: _checked(name, x, owner) for name, x in params.items() if name == root_of(name)}
    begun = set()
    for name, value in params.items():
        if (root := root_of(name)) != name:
            if root not in values:
                values[root] = _checked(root, default(root), owner)
            if values[root] is MISSING or values[root] is None:
                values[root] = {}
                begun.add(root)
            for place in find(values, name, may_be_new=root in begun):
                values = place.put(values, _entry(place, values, _checked(name, value, owner)))
    return values


def _entry(place: Place, values: Mapping[str, Any], value: Any) -> Any:
    """In the form of what it replaces: one number fills an array, and a record keeps its fields' names."""
    try:
        old = place.get(values)
    except KeyError:
        old = None
    try:
        if isinstance(old, np.ndarray | np.number):
            return np.broadcast_to(value, old.shape).astype(float)[()]
    except (TypeError, ValueError) as error:
        raise WrapError(
            f"{place.name} has the shape {old.shape}, which {value!r:.60} does not fill"
        ) from error
    # A row of a table has numbers of unlike sizes, which are fitted one by one.
    items = [float(x) for x in value] if isinstance(value, np.ndarray) and value.ndim == 1 else value
    if isinstance(old, tuple) and isinstance(items, list) and len(items) == len(old):
        return tuple.__new__(type(old), items)
    return items


class Parameters:
    """Of one function, which messages call `owner`.

    Attributes:
        values: What it is given at the start, by argument or attribute.
        places: Where each trainable number or array is in those, by name.
        bounds: As they were given. Later ones replace earlier ones.
    """

    def __init__(
        self, params: Mapping[str, Any], trainable: Sequence[str], default: Default, owner: str
    ) -> None:
        self.values, self._owner = assembled(params, default, owner), owner
        self.places: dict[str, Place] = {}
        self.bounds: dict[str, list[Any]] = {}
        for root in dict.fromkeys(map(root_of, trainable)):
            value = _checked(root, self.values[root] if root in self.values else default(root), owner)
            is_array = root in trainable and _is_numeric(value) and not _holds_records(value)
            self.values[root] = np.array(value) if is_array and np.ndim(value) else copy.deepcopy(value)
        for name in trainable:
            self._add(name)
        self.limits: dict[str, Limits] = {
            name: (np.full(start.shape, -np.inf), np.full(start.shape, np.inf))
            for name, start in self.starts().items()
        }

    def _add(self, name: str) -> None:
        chosen = find(self.values, name)
        found = [each for place in chosen for each in numbers_in(self.values, place)]
        if not found or not all(_is_numeric(place.get(self.values)) for place in found):
            inner = chosen and names_below(self.values, chosen[0])
            raise WrapError(
                f"parameter {name!r} of {self._owner} must be a number or an array of numbers, "
                + (
                    f"so choose among {inner}"
                    if inner
                    else f"not {chosen and chosen[0].get(self.values)!r:.80}"
                )
            )
        for place in found:
            twins = [other for other in self.places.values() if _overlap(place, other)]
            if not twins:
                self.places[place.name] = place
            elif not np.array_equal(twins[0].entries, place.entries):  # type: ignore[arg-type]
                raise WrapError(f"trainable {place.name} and {twins[0].name} overlap: name each number once")

    def starts(self) -> dict[str, np.ndarray]:
        """Of the trainable values."""
        return {name: np.array(place.get(self.values), float) for name, place in self.places.items()}

    def restrict(self, name: str, bounds: Sequence[Any]) -> bool:
        """Bound all that is trainable at or below `name`, and say whether there is any."""
        chosen = find(self.values, name) if root_of(name) in self.values else []
        pairs = [(outer, own) for outer in chosen for own in self.places.values() if _overlap(own, outer)]
        for outer, own in pairs:
            if outer.entries is None:
                self.limits[own.name] = limits_for(name, bounds, self.limits[own.name][0].shape)
                continue
            array = own._replace(entries=None).get(self.values)
            entries = np.arange(array.size).reshape(array.shape) if own.entries is None else own.entries
            sides = np.zeros((2, array.size))
            sides[:, entries] = self.limits[own.name]
            sides[:, outer.entries] = limits_for(name, bounds, outer.entries.shape)
            self.limits[own.name] = np.asarray(sides[0, entries]), np.asarray(sides[1, entries])
        if pairs:
            self.bounds.pop(name, None)
            self.bounds[name] = [None if x is None else np.asarray(x, float).tolist() for x in bounds]
        return bool(pairs)


def limits_for(name: str, bounds: Sequence[Any], shape: tuple[int, ...]) -> Limits:
    """From `(lower, upper)`, each None, a number or an array."""
    try:
        sides = zip(bounds, (-np.inf, np.inf), strict=True)
        lower, upper = (np.full(shape, np.asarray(far if x is None else x, float)) for x, far in sides)
    except (TypeError, ValueError) as error:
        raise WrapError(
            f"the bounds of {name} must be (lower, upper), each None, a number or an array of its shape"
        ) from error
    if not (lower < upper).all():
        raise WrapError(f"the bounds of {name} leave it no range: the lower must be below the upper")
    return lower, upper


def require_bounds(bounds: Any) -> Bounds:
    if not isinstance(bounds, Mapping | None):
        raise WrapError(f'bounds must be a dictionary such as {{"depth": (0, None)}}, not {bounds!r:.60}')
    return bounds or {}


def _overlap(place: Place, other: Place) -> bool:
    if not place.is_within(other):
        return False
    return place.entries is None or other.entries is None or bool(np.isin(place.entries, other.entries).any())


def _checked(name: str, value: Any, owner: str) -> Any:
    if _is_numeric(value) and not np.isnan(value).any():
        if _is_collection(value):
            return value
        return np.array(value) if np.ndim(value) else np.array(value).item()
    if _is_numeric(value) or _is_number_as_text(value):
        raise WrapError(
            f"parameter {name!r} of {owner} must be a number or an array of numbers, not {value!r}"
        )
    return value


def _is_numeric(value: Any) -> bool:
    try:
        return (
            isinstance(value, int | float | np.generic | np.ndarray | list | tuple)
            and np.array(value).dtype.kind in "biuf"
        )
    except ValueError:  # ragged
        return False


def _holds_records(value: Any) -> bool:
    return hasattr(value, "_fields") or isinstance(value, list | tuple) and any(map(_holds_records, value))


def _is_collection(value: Any) -> bool:
    """Tuples, and nested lists that hold indices. As an array, `(0, 1) in bonds` would change meaning."""
    if not isinstance(value, list) or np.ndim(value) < 2:
        return isinstance(value, tuple)
    return isinstance(value[0], tuple) or not all(isinstance(x, float) for x in np.array(value, object).flat)


def _is_number_as_text(value: Any) -> bool:
    """As YAML leaves 1e-3."""
    try:
        return isinstance(value, str) and np.isfinite(float(value))
    except ValueError:
        return False
