"""A term's arguments as JSON that keeps arrays, tuples, records, potentials and a dictionary's keys."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from mlpot.core.potential import Potential
from mlpot.core.references import CodeReference, reference_to, warn_if_unguarded_script
from mlpot.core.references.cells import functions_in
from mlpot.errors import InputError

# The first version of the model file that has objects and paths.
OBJECTS_VERSION = 3
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Encoder:
    """For one term of a file in `folder`.

    Args:
        nested: Describes a potential among the arguments.
        may_name_code: Whether the term needs `trust_code` anyway, so that it may hold objects.

    Attributes:
        version: Of the first format that has all that it has written.
    """

    def __init__(self, folder: Path, nested: Callable[[Potential], Any], may_name_code: bool) -> None:
        self._folder, self._nested, self._may_name_code = folder, nested, may_name_code
        self._within: list[int] = []
        self.version = 1

    def __call__(self, value: Any, place: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Potential):
            return {"potential": self._nested(value)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            facts = {} if value.size else {"shape": value.shape}
            facts |= {} if value.flags.writeable else {"read_only": True}
            return {"array": value.tolist(), "dtype": value.dtype.name} | facts
        if isinstance(value, Path):
            self.version = OBJECTS_VERSION
            return {"path": str(value)}
        if self._may_name_code and _is_plain(type(value)) and (kind := reference_to(type(value))):
            warn_if_unguarded_script(kind)
            return {"object": kind.to_json(self._folder), "attributes": self.attributes(value, place)}
        if self._may_name_code and (fields := _fields_of_mere_record(type(value))):
            record = {"name": type(value).__name__, "is_tuple": isinstance(value, tuple), "is_int": fields}
            return {"record": record, "attributes": self.attributes(value, place)}
        if isinstance(value, list):
            return [self(item, place) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self(list(value), place)}
        # An object's methods may count on what a subclass adds.
        if isinstance(value, dict) and (type(value) in (dict, OrderedDict) or not self._within):
            return {"dict": [self(list(item), place) for item in value.items()]}
        raise InputError(
            f"cannot save the {type(value).__name__} given to {place}: arguments must be numbers, text, "
            "NumPy arrays, potentials, or lists, dictionaries and plain objects of those"
        )

    def attributes(self, value: Any, place: str) -> dict[str, Any]:
        """All that an object holds, by name."""
        if not _is_plain(type(value)) or id(value) in self._within:
            raise InputError(
                f"cannot save the {type(value).__name__} of {place}: it refers back to itself, or holds more "
                "than its attributes. Give it a name at the top of the .py file that defines its class"
            )
        self.version = OBJECTS_VERSION
        self._within.append(id(value))
        encoded = {name: self(getattr(value, name), f"{name} of {place}") for name in _attribute_names(value)}
        self._within.pop()
        return encoded


class Decoder:
    """The reverse. `nested` builds a potential, and `may_name_code` is whether the term was trusted."""

    def __init__(self, folder: Path, nested: Callable[[Any], Potential], may_name_code: bool) -> None:
        self._folder, self._nested, self._may_name_code = folder, nested, may_name_code
        self._classes: dict[CodeReference, Any] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "tuple" in value:
            return tuple(self(value["tuple"]))
        if "dict" in value:
            return dict(self(value["dict"]))
        if "potential" in value:
            return self._nested(value["potential"])
        if "path" in value:
            return Path(value["path"])
        if "object" in value:
            return self.instance(CodeReference.from_json(value["object"], self._folder), value["attributes"])
        if "record" in value:
            name, is_tuple, fields = (value["record"][key] for key in ("name", "is_tuple", "is_int"))
            make: Any = NamedTuple if is_tuple else dataclasses.make_dataclass
            kind = make(name, [(field, int if is_int else float) for field, is_int in fields.items()])
            return self._filled(kind, value["attributes"])
        array = np.array(value["array"], dtype=value["dtype"])
        array = array.reshape(value["shape"]) if "shape" in value else array
        array.setflags(write=not value.get("read_only"))
        return array

    def instance(self, reference: CodeReference, attributes: dict[str, Any]) -> Any:
        """With these attributes. Its constructor is not called."""
        if not self._may_name_code:
            raise InputError(f"it is damaged: a term that has no code names the class {reference}")
        if reference not in self._classes:
            self._classes[reference] = reference.resolve()
        kind = self._classes[reference]
        if not (isinstance(kind, type) and _is_plain(kind)):
            raise InputError(f"{reference} is no longer a plain class")
        return self._filled(kind, attributes)

    def _filled(self, kind: type, attributes: dict[str, Any]) -> Any:
        values = {name: self(item) for name, item in attributes.items()}
        if issubclass(kind, tuple):
            return kind(**values)
        made = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        for name, item in values.items():
            object.__setattr__(made, name, item)
        return made


def _attribute_names(value: Any) -> list[str]:
    if isinstance(value, tuple):
        return list(value._fields)  # type: ignore[attr-defined]
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return list(dict.fromkeys([*fields, *getattr(value, "__dict__", ())]))


def _fields_of_mere_record(kind: type) -> dict[str, bool] | None:
    """Whether each is declared an integer, if its class has nothing else, and so needs no name to import."""
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    else:
        names = list(getattr(kind, "_fields", ()))
    functions = (function for member in vars(kind).values() for function in functions_in(member))
    has_code = any(
        each.__code__.co_filename != "<string>" and each.__globals__.get("__name__") == kind.__module__
        for each in functions
    )
    has_more = any(name[0] != "_" and name not in names for name in vars(kind))
    if has_code or has_more or kind.__bases__ not in ((object,), (tuple,)):
        return None
    return {name: getattr(kind, "__annotations__", {}).get(name) in (int, "int") for name in names}


def _is_plain(kind: type) -> bool:
    """Whether its objects are no more than their attributes."""
    if kind is SimpleNamespace or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return True
    hooks = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__del__"}
    return kind is not object and all(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        and (dataclasses.is_dataclass(base) or not (hooks & set(vars(base)) or vars(base).get("__slots__")))
        for base in kind.__mro__[:-1]
    )
