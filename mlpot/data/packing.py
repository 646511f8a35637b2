"""One frame as bytes and back: a checksum, JSON and raw arrays, so that reading never runs code."""

import json
import math
import struct
import zlib
from typing import Any

import numpy as np

from mlpot.core.geometry import Structure
from mlpot.data.labelled import Frame

_WORD = struct.Struct("<I")
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}


def pack(frame: Frame) -> tuple[bytes, list[str]]:
    """The record, and the keys of `info` and `arrays` left out of it because they hold other objects."""
    structure, raw, left_out = frame.structure, bytearray(), []

    def details(values: dict[str, Any]) -> list[Any]:
        kept = []
        for key, value in values.items():
            try:
                kept.append(_describe((key, value), raw))
            except TypeError:
                left_out.append(str(key))
        return ["dict", kept]

    geometry = structure.positions, structure.numbers, structure.cell, structure.pbc, structure.charges
    parts = [_describe(part, raw) for part in (geometry, frame.labels, frame.weights, frame.place)]
    parts += [details(structure.arrays), details(structure.info)]
    text = json.dumps(parts, separators=(",", ":")).encode()
    body = _WORD.pack(len(text)) + text + raw
    return _WORD.pack(zlib.crc32(body)) + body, left_out


def unpack(record: bytes) -> Frame:
    """Raises ValueError if the record is damaged."""
    if record[:4] != _WORD.pack(zlib.crc32(record[4:])) or len(record) < 8:
        raise ValueError("its checksum is wrong")
    end = 8 + _WORD.unpack_from(record, 4)[0]
    raw = record[end:]
    geometry, labels, weights, place, arrays, info = (_build(part, raw) for part in json.loads(record[8:end]))
    positions, numbers, cell, pbc, charges = geometry
    return Frame(Structure(positions, numbers, cell, pbc, charges, arrays, info), labels, weights, place)


def _describe(value: Any, raw: bytearray) -> Any:
    """`value` for JSON, where a list starts with the name of a type. The bytes of arrays go to `raw`."""
    if isinstance(value, np.ndarray | np.generic | complex):
        array = np.asarray(value)
        if array.dtype == object:
            return ["objects", array.shape, [_describe(item, raw) for item in array.flat]]
        if array.dtype.kind in "biufcSU":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            start = len(raw)
            raw += array.tobytes()
            return [kind, array.shape, array.dtype.str, start]
    elif value is None or isinstance(value, str | int | float):
        return value
    for name, container in _CONTAINERS.items():
        if isinstance(value, container):
            return [name, [_describe(item, raw) for item in (value.items() if name == "dict" else value)]]
    raise TypeError(f"a {type(value).__name__} is not plain data")


def _build(description: Any, raw: bytes) -> Any:
    if not isinstance(description, list):
        return description
    kind, *fields = description
    if kind in _CONTAINERS:
        return _CONTAINERS[kind]([_build(item, raw) for item in fields[0]])
    if kind == "objects":
        return np.fromiter((_build(item, raw) for item in fields[1]), object).reshape(fields[0])
    shape, dtype, start = fields
    array = np.frombuffer(raw, dtype, math.prod(shape), start).reshape(shape).copy()
    return array if kind == "array" else array[()]
