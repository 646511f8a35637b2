"""Extended XYZ. ASE's reader misreads other letter cases, and cannot say where a file is wrong."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from ase import Atoms

from mlpot.datasets.formats.common import Records, atomic_number, errors_at, open_text, place_of, real
from mlpot.datasets.options import ReadOptions
from mlpot.errors import InputError

_PAIR = re.compile(
    r"""("[^"]*"|[^\s=]+) (?:\s*(=) (?:\s+(?!\w+=))?
    ( "[^"\\]*(?:\\.[^"\\]*)*" | '[^']*' | \{[^}]*\} | \[(?:[^][]|\[[^][]*\])*\] | \S* ))?""",
    re.VERBOSE,
)
_SEPARATORS = str.maketrans(",[]", "   ")
_LAYOUT_KEYS = {"lattice", "properties", "pbc", "config_type"}
_FLAGS = {"t": True, "true": True, "f": False, "false": False, "1": True, "0": False}


def _flag(word: str) -> bool:
    if word.lower() not in _FLAGS:
        raise ValueError(f"{word!r} is neither T nor F")
    return _FLAGS[word.lower()]


_CONVERTERS: dict[str, Callable[[str], Any]] = {"R": real, "I": int, "L": _flag, "S": str}


class _Column(NamedTuple):
    name: str
    convert: Callable[[str], Any]
    start: int
    stop: int


def read(path: Path, options: ReadOptions) -> Records:
    with open_text(path) as stream:
        line = index = 0
        for header in stream:
            line += 1
            if not (count := header.strip()):
                continue
            with errors_at(place_of(path, index, line)):
                if not count.isdecimal() or int(count) == 0:
                    raise InputError(
                        f"expected the number of atoms, as in extended XYZ, but found {count[:60]!r}"
                    )
                comment, rows = _take_frame(stream, int(count))
                atoms = _frame(comment, rows, line + 2, options)
            yield atoms, line
            line, index = line + 1 + len(rows), index + 1


def _take_frame(stream: IO[str], count: int) -> tuple[str, list[list[str]]]:
    """The comment, and the words of each line after it. A line that holds no atom has none."""
    comment, found = next(stream, ""), 0
    rows: list[list[str]] = []
    for text in stream:
        if not found and "=" in text and comment.isspace():
            # What looked like an empty comment was a stray blank line.
            comment, text = text, ""
        rows.append(text.split())
        found += bool(rows[-1])
        if found == count:
            return comment, rows
    raise InputError(f"the file ends after {found} of {count} atoms")


def _frame(comment: str, rows: list[list[str]], first_line: int, options: ReadOptions) -> Atoms:
    info = _parse_comment(comment)
    properties = str(info.pop("properties", "species:S:1:pos:R:3"))
    if isinstance(info.get("comment"), float) and len(rows[-1]) == 7 and "=" not in comment:
        options.require_units("XYZ with a bare energy and force columns, as in MD17,", "kcal/mol,Angstrom")
        properties, info = f"{properties}:forces:R:3", {"energy": info["comment"]}
    columns = _read_columns(properties, rows, first_line)
    numbers = columns.pop("z", None)
    numbers = columns.pop("species", numbers)
    lattice = info.pop("lattice", np.zeros(9))
    if np.size(lattice) != 9 or np.asarray(lattice).dtype.kind not in "if":
        raise InputError(f"Lattice must be nine numbers, not {lattice!r}")
    cell = np.reshape(lattice, (3, 3))
    pbc = info.pop("pbc") if "pbc" in info else cell.any(axis=1)
    if np.asarray(pbc).dtype.kind not in "bi" or np.size(pbc) not in (1, 3):
        raise InputError(f'pbc must be three flags such as "T T F", not {pbc!r}')
    atoms = Atoms(numbers=numbers, positions=columns.pop("pos"), cell=cell, pbc=pbc, info=info)
    columns.pop("move_mask", None)
    atoms.arrays.update(columns)
    return atoms


def _parse_comment(comment: str) -> dict[str, Any]:
    if "=" not in comment:
        return {"comment": _parse_value(comment.strip())} if comment.strip() else {}
    info = {}
    for key, equals, text in _PAIR.findall(comment):
        key = key.lower() if key.lower() in _LAYOUT_KEYS else key.strip('"')
        if len(text) > 1 and text[0] + text[-1] in ('""', "''", "{}"):
            text = re.sub(r"\\(.)", r"\1", text[1:-1]) if "\\" in text else text[1:-1]
        if equals:
            info[key] = text.strip() if key in ("properties", "config_type") else _parse_value(text)
        else:
            info.setdefault(key, True)
    return info


def _parse_value(text: str) -> Any:
    """Integers, reals, flags or JSON where the text is that, as ASE has it."""
    if text.startswith("_JSON "):
        content = json.loads(text[6:])
        try:
            return np.array(content) if np.array(content).dtype.kind in "ifb" else content
        except ValueError:  # ragged
            return content
    words = text.translate(_SEPARATORS).split()
    # Python would read 300_1 as a number.
    for convert in (int, real, _flag) if words and "_" not in text else ():
        try:
            values = [convert(word) for word in words]
        except ValueError:
            continue
        return values[0] if len(values) == 1 else np.array(values)
    return text


@lru_cache(maxsize=64)
def _layout(properties: str) -> tuple[_Column, ...]:
    if not re.fullmatch(r"(:[^:]+:[RILS]:[1-9]\d*)+", f":{properties}", re.IGNORECASE):
        raise InputError(f"Properties must be name:type:count triples, not {properties!r}")
    fields, start = properties.split(":"), 0
    columns = []
    for name, kind, width in zip(fields[0::3], fields[1::3], fields[2::3], strict=True):
        name = name.lower() if name.lower() in ("species", "pos", "z", "move_mask") else name
        name = "pos" if name.lower() == "positions" else name
        convert = atomic_number if name == "species" else _CONVERTERS[kind.upper()]
        columns.append(_Column(name, convert, start, start := start + int(width)))
    shapes = {(column.name, column.stop - column.start) for column in columns}
    if ("pos", 3) not in shapes or not {("species", 1), ("z", 1)} & shapes:
        raise InputError(f"Properties must include species:S:1 or Z:I:1, and pos:R:3, but is {properties}")
    return tuple(columns)


def _read_columns(properties: str, rows: list[list[str]], first_line: int) -> dict[str, np.ndarray]:
    layout = _layout(properties)
    width = layout[-1].stop
    for number, row in enumerate(rows, first_line):
        if row and len(row) != width:
            raise InputError(f"line {number} has {len(row)} columns, but {properties} makes {width}")
    columns = {}
    for name, convert, start, stop in layout:
        words = [word for row in rows for word in row[start:stop]]
        try:
            values = list(map(float if convert is real else convert, words))
        except ValueError:
            values = []
            for number, row in enumerate(rows, first_line):
                try:
                    values += map(convert, row[start:stop])
                except ValueError as error:
                    raise InputError(f"line {number}: cannot read {name}: {error}") from error
        columns[name] = np.array(values) if stop == start + 1 else np.array(values).reshape(-1, stop - start)
    return columns
