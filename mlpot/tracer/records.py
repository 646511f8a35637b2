"""Structured arrays, with each field as an array of its own, so that any of them can take traced values."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from mlpot.tracer.array import TracedArray, holds_traced, refuse_escape
from mlpot.tracer.constants import Constant, as_constant
from mlpot.tracer.context import Context
from mlpot.tracer.fallbacks import mapped, real


def has_float_fields(dtype: np.dtype[Any]) -> bool:
    """Only such a structured array may come to hold a gradient."""
    return any(
        dtype[name].base.kind in "fc" or has_float_fields(dtype[name].base) for name in dtype.names or ()
    )


class Records:
    """Each of `fields` has `shape`, followed by the field's own."""

    def __init__(
        self, tracer: Context, dtype: np.dtype[Any], shape: tuple[int, ...], fields: dict[str, Any]
    ) -> None:
        vars(self).update(_tracer=tracer, dtype=dtype, shape=shape, _fields=fields)

    @classmethod
    def of(cls, tracer: Context, array: np.ndarray) -> "Records":
        """A copy."""
        array = np.asarray(array)
        fields = {
            name: cls.of(tracer, array[name]) if array[name].dtype.names else as_constant(array[name])
            for name in array.dtype.names or ()
        }
        return cls(tracer, array.dtype, array.shape, fields)

    def _with(self, shape: tuple[int, ...], change: Callable[[Any], Any]) -> "Records":
        return Records(self._tracer, self.dtype, shape, {k: change(v) for k, v in self._fields.items()})

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._fields[key] if self.shape else self._fields[key][()]
        if isinstance(key, list) and key and isinstance(key[0], str):
            return Records(self._tracer, self.dtype[key], self.shape, {k: self._fields[k] for k in key})
        if not self.shape and isinstance(key, int):
            return self[list(self._fields)[key]]
        parts = key if isinstance(key, tuple) else (key,)
        is_mask = any(isinstance(part, TracedArray) and part.dtype == bool for part in parts)
        key = real(key) if is_mask else key
        shape = np.shape(as_constant(np.zeros(self.shape, bool))[key])
        return (
            self._with(shape, lambda field: field[self._within(field, key)]) if shape else _Record(self, key)
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str):
            self._fields[key][...] = value
            return
        if isinstance(key, list) and key and isinstance(key[0], str):
            self[key][...] = value
            return
        for field, column in zip(self._fields.values(), self._columns(value), strict=True):
            field[self._within(field, key)] = column

    def _within(self, field: Any, key: Any) -> Any:
        """`key`, with any dots kept from the field's own axes."""
        parts = key if isinstance(key, tuple) else (key,)
        has_dots = any(part is ... for part in parts)
        return (*parts, *[slice(None)] * (field.ndim - len(self.shape))) if has_dots else key

    def _columns(self, value: Any) -> list[Any]:
        """What is assigned to whole records, by field."""
        if isinstance(value, Records | np.void) or getattr(getattr(value, "dtype", None), "names", None):
            return [value[name] for name in value.dtype.names]
        if isinstance(value, list):
            return [list(column) for column in zip(*map(self._columns, value), strict=True)]
        return list(value) if isinstance(value, tuple) else [value] * len(self._fields)

    def __getattr__(self, name: str) -> Any:
        if name in _FUNCTIONS_AS_METHODS:
            return partial(getattr(np, name), self)
        if name in _OF_ANY_ARRAY:
            return getattr(np.empty(self.shape, self.dtype), name)
        if name in vars(self).get("_fields", ()):
            return self[name]
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a structured array has no attribute {name!r}")
        return getattr(self.frozen(), name)

    def frozen(self) -> np.ndarray:
        """The real array, unless it has traced values. It is a copy, so a write to it would be lost."""
        array = np.asarray(self)
        array.setflags(write=False)
        return array

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(self._fields)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == np.asarray(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def view(self, kind: Any = None) -> "Records":
        if kind is not None and getattr(kind, "stands_for", kind) not in (np.recarray, np.ndarray):
            return self._tracer.attempt(refuse_escape)
        return self

    def copy(self) -> "Records":
        return self._with(self.shape, lambda field: field.copy())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Records":
        return self.copy()

    __copy__ = copy

    def reshape(self, *shape: Any) -> "Records":
        new = np.empty(self.shape, bool).reshape(*shape).shape
        return self._with(new, lambda field: field.reshape(new + field.shape[len(self.shape) :]))

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.shape else tuple(self)

    def sort(self, **options: Any) -> None:
        self[...] = np.sort(self, **options)

    def assembled(self, change: Callable[[Any], Any]) -> np.ndarray:
        """A real structured array, of `change(field)`."""
        array = np.zeros(self.shape, self.dtype)
        for name in self._fields:
            array[name] = change(self[name])
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.assembled(np.asarray), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._tracer.attempt(on_records, self._tracer, function, args, kwargs)


class _Record(Records):
    """One row, which passes writes on to its array, as NumPy's does."""

    def __init__(self, array: Records, key: Any) -> None:
        super().__init__(array._tracer, array.dtype, (), array._fields)
        vars(self).update(_key=key)

    def __getitem__(self, key: Any) -> Any:
        return self._fields[key if isinstance(key, str) else list(self._fields)[key]][self._key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._fields[key if isinstance(key, str) else list(self._fields)[key]][self._key] = value

    def copy(self) -> Records:
        return _from_columns(self._tracer, self.dtype, (1,), list(self))[0]


_FUNCTIONS_AS_METHODS = ("argsort", "take", "repeat", "ravel")
_OF_ANY_ARRAY = ("ndim", "size", "itemsize", "nbytes")
_CONVERSIONS = (np.array, np.asarray, np.asanyarray, np.fromiter, np.rec.array, np.rec.fromrecords)
_OF_SHAPE_ALONE = (np.zeros_like, np.empty_like, np.ones_like, np.shape, np.ndim, np.size)
# They choose whole records, without regard to what is in them.
_MOVING = (
    *(np.concatenate, np.append, np.hstack, np.vstack, np.stack, np.delete, np.take, np.compress),
    *(np.roll, np.flip, np.repeat, np.tile, np.ravel, np.reshape, np.copy, np.split, np.array_split),
)


def _records_in(value: Any) -> Iterator[Records]:
    if isinstance(value, Records):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _records_in(item)


def _asked_type(args: tuple[Any, ...], kwargs: dict[str, Any]) -> np.dtype[Any] | None:
    """The structured type that a conversion is asked for."""
    asked = kwargs.get("dtype", args[1] if len(args) > 1 else None)
    return dtype if asked is not None and (dtype := np.dtype(asked)).names else None


def makes_records(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call is one for `on_records`, and NumPy would not send it there."""
    if function is np.rec.fromarrays:
        return holds_traced(args)
    if not args or not any(function is each for each in _CONVERSIONS):
        return False
    is_typed = function is np.rec.fromrecords or _asked_type(args, kwargs) is not None
    return (is_typed and holds_traced(args[0])) or next(_records_in(args[0]), None) is not None


def on_records(tracer: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function of NumPy's that takes or makes a structured array."""
    if function in (*_CONVERSIONS, np.rec.fromarrays):
        return _converted(tracer, function, args, kwargs)
    if function in _MOVING:
        return _moved(tracer, function, args, kwargs)
    if function in (np.sort, np.argsort):
        records = args[0]
        order = np.argsort(records.assembled(real), *args[1:], **kwargs).view(Constant)
        if len(records.shape) == 1:
            return records[order] if function is np.sort else order
    plain = (lambda field: 0) if function in _OF_SHAPE_ALONE else np.asarray
    args, kwargs = mapped(lambda x: x.assembled(plain) if isinstance(x, Records) else x, (args, kwargs))
    return mapped(partial(_as_traced_code_takes, tracer), function(*args, **kwargs))


def _as_traced_code_takes(tracer: Context, value: Any) -> Any:
    if type(value) not in (np.ndarray, np.recarray):
        return value
    return Records.of(tracer, value) if has_float_fields(value.dtype) else as_constant(value)


def _from_columns(tracer: Context, dtype: Any, shape: tuple[int, ...], columns: list[Any]) -> Records:
    records = Records.of(tracer, np.zeros(shape, dtype))
    records[...] = tuple(columns)
    return records


def _converted(tracer: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Records:
    data = args[0]
    if isinstance(data, Records):
        return data if function in (np.asarray, np.asanyarray) else data.copy()
    # The real function gives the type and the shape, for stand-ins of the values.
    empty = mapped(_blank, data)
    template = function(empty, *args[1:], **kwargs)
    records = Records.of(tracer, template)
    records[...] = tuple(data) if function is np.rec.fromarrays else list(data)
    return records


def _blank(value: Any) -> Any:
    return np.zeros(value.shape, value.dtype)[()] if isinstance(value, TracedArray | Records) else value


def _moved(tracer: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The real function moves the records' numbers."""
    dtype = next(_records_in((args, list(kwargs.values())))).dtype
    pool: list[Records] = []

    def numbered(value: Any) -> Any:
        if not isinstance(value, Records):
            return real(value)
        start = sum(each.size for each in pool)
        pool.append(value)
        return np.arange(start, start + value.size).reshape(value.shape).view([("number", int)])

    given = mapped(numbered, (args, kwargs))
    moved = function(*given[0], **given[1])
    whole, start = Records.of(tracer, np.zeros(sum(each.size for each in pool), dtype)), 0
    for each in pool:
        whole[start : (start := start + each.size)] = each.reshape(-1) if each.shape else each
    return mapped(lambda numbers: whole[numbers["number"]], moved)
