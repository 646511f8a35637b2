"""Names for the numbers inside dictionaries, sequences, arrays and objects, as in `table[Si, O].A`."""

import ast
import copy
import dataclasses
import re
from collections.abc import Iterator, Mapping
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from mlpot.errors import WrapError

_STEP = re.compile(r"""\.(\w+|\*)|\[((?:'[^']*'|"[^"]*"|[^\]'"])+)\]""")
_ALL = object()


class Place(NamedTuple):
    """Somewhere in a dictionary of parameters.

    Attributes:
        name: As the user wrote it, with each `*` filled in.
        path: The keys, indices and attributes that lead there, or to its array.
        entries: For a part of an array, its indices in the flattened array, in the part's shape.
    """

    name: str
    path: tuple[Any, ...]
    entries: np.ndarray | None = None

    def get(self, tree: Any) -> Any:
        for key in self.path:
            tree = _item(tree, key)
        return tree if self.entries is None else tree.reshape(-1)[self.entries]

    def put(self, tree: Any, value: Any) -> Any:
        """A tree with `value` here. All on the way is copied, and all else shared. Either may be traced."""
        if self.path:
            key, rest = self.path[0], self._replace(path=self.path[1:])
            is_last = not rest.path and rest.entries is None
            return _with_item(tree, key, value if is_last else rest.put(_item(tree, key), value))
        flat = tree.astype(float).reshape(-1)
        flat[self.entries] = value
        return flat.reshape(tree.shape)

    def is_within(self, other: "Place") -> bool:
        """Arrays count as wholes."""
        return self.path[: len(other.path)] == other.path

    def child(self, key: Any, text: str = "") -> "Place":
        is_word = isinstance(key, str) and key.isidentifier()
        text = text or (f".{key}" if is_word else f"[{_key_text(key)}]")
        return Place(self.name + text, (*self.path, key))


def root_of(name: Any) -> str:
    """The argument or attribute that a name begins with."""
    if not isinstance(name, str):
        raise WrapError(f'a parameter\'s name must be text, such as "table[Si, O].depth", not {name!r}')
    return re.split(r"[.\[]", name)[0]


def find(tree: Mapping[str, Any], name: str, may_be_new: bool = False) -> list[Place]:
    """One place, or as many as a `*` stands for. If `may_be_new`, a dictionary need not have the last key."""
    places, steps = [Place(root_of(name), (root_of(name),))], list(_steps(name))
    for count, (text, key) in enumerate(steps, 1):
        is_free = may_be_new and count == len(steps)
        places = [found for place in places for found in _step(tree, place, text, key, is_free)]
    return places


def numbers_in(tree: Mapping[str, Any], place: Place) -> Iterator[Place]:
    """The numbers and arrays at or below `place`, without what looks like flags, indices or counts."""
    value = place.get(tree)
    if isinstance(value, int | float | np.integer | np.floating | np.ndarray):
        yield place
    elif isinstance(value, Mapping | list | tuple | SimpleNamespace) or dataclasses.is_dataclass(value):
        items, declared = _items(value), getattr(type(value), "__annotations__", {})
        is_index_list = type(value) in (list, tuple) and all(isinstance(x, Integral) for x in items.values())
        for key, item in items.items():
            is_whole = is_index_list or declared.get(key) in (int, "int") or isinstance(item, bool)
            if not is_whole and not (isinstance(item, np.ndarray) and item.dtype.kind != "f"):
                yield from numbers_in(tree, place.child(key))


def names_below(tree: Mapping[str, Any], place: Place) -> str:
    """The first few, for a message."""
    value = place.get(tree)
    settable = [name for name, each in vars(type(value)).items() if isinstance(each, property) and each.fset]
    keys = [key for key in (*settable, *_items(value)) if not str(key).startswith("_")]
    return ", ".join(place.child(key).name for key in keys[:16]) + ", ..." * (len(keys) > 16)


def contents(value: Any, within: tuple[int, ...] = ()) -> Any:
    """As plain data that is equal for equal values, however long their arrays are."""
    if id(value) in within:
        return within.index(id(value))
    if isinstance(value, np.ndarray):
        return value.shape, contents(value.tolist(), (*within, id(value)))
    if isinstance(value, int | float | np.integer | np.floating):
        return repr(float(value))
    if callable(value) and hasattr(value, "__name__") or not (items := _items(value)):
        return repr(getattr(value, "__func__", value))
    return type(value).__name__, {key: contents(item, (*within, id(value))) for key, item in items.items()}


def _steps(name: str) -> Iterator[tuple[str, Any]]:
    rest = name.removeprefix(root_of(name))
    while rest:
        if (match := _STEP.match(rest)) is None:
            raise WrapError(f"cannot read the name {name!r} at {rest!r}: write it as in table[Si, O].depth")
        word, inside = match.groups()
        yield match[0], _ALL if (word or inside).strip() == "*" else word or _key(inside)
        rest = rest[match.end() :]


def _key(text: str) -> Any:
    """Python's own notation, but that words need no quotes."""

    def value(node: ast.expr | None) -> Any:
        if isinstance(node, ast.Tuple):
            return tuple(map(value, node.elts))
        if isinstance(node, ast.Slice):
            return slice(value(node.lower), value(node.upper), value(node.step))
        return node and (node.id if isinstance(node, ast.Name) else ast.literal_eval(node))

    try:
        return value(ast.parse(f"_[{text}]", mode="eval").body.slice)  # type: ignore[attr-defined]
    except (SyntaxError, ValueError, AttributeError):
        return text.strip()


def _key_text(key: Any, is_inner: bool = False) -> str:
    if isinstance(key, tuple):
        text = ", ".join(_key_text(each, True) for each in key) + "," * (len(key) == 1)
        return f"({text})" if is_inner else text
    key = key.item() if isinstance(key, np.generic) else key
    return key if isinstance(key, str) and key.isidentifier() and _key(f"{key},") == (key,) else repr(key)


def _step(tree: Mapping[str, Any], place: Place, text: str, key: Any, may_be_new: bool) -> list[Place]:
    value = place.get(tree)
    if isinstance(value, np.ndarray):
        entries = np.arange(value.size).reshape(value.shape) if place.entries is None else place.entries
        try:
            chosen = [(f"[{k}]", k) for k in range(len(value))] if key is _ALL else [(text, key)]
            return [Place(place.name + t, place.path, np.asarray(entries[k])) for t, k in chosen]
        except (IndexError, TypeError) as error:
            raise WrapError(
                f"there is no {place.name}{text}: {place.name} is an array of shape {value.shape}"
            ) from error
    items = _items(value)
    if key is _ALL:
        return [place.child(each) for each in items]
    keys = list(items)
    if isinstance(value, list | tuple) and isinstance(key, int) and -len(keys) <= key < len(keys):
        key = keys[key]
    if isinstance(key, str) and key not in keys and key.isdigit() and int(key) in keys:
        key = int(key)
    is_attribute = isinstance(key, str) and isinstance(
        getattr(type(value), key, None), property | float | int
    )
    if key in keys or is_attribute or (may_be_new and isinstance(value, dict)):
        return [place.child(key, text)]
    raise WrapError(
        f"there is no {place.name}{text}: "
        + (f"there are {names_below(tree, place)}" if items else f"{place.name} is {value!r:.60}")
    )


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def _item(value: Any, key: Any) -> Any:
    return value[key] if isinstance(value, Mapping) or not isinstance(key, str) else getattr(value, key)


def _with_item(value: Any, key: Any, item: Any) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), (_items(value) | {key: item}).values())
    changed: Any = (
        copy.copy(value) if isinstance(value, dict) or not isinstance(value, Mapping) else dict(value)
    )
    if isinstance(value, Mapping | list):
        changed[key] = item
    else:
        # Past a frozen dataclass's refusal, but through a property.
        object.__setattr__(changed, key, item)
    return changed
