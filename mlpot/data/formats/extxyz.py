"""Extended XYZ. ASE's reader misreads other letter cases, and cannot say where a file is wrong."""

import re
import warnings
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian

from mlpot.data.formats.common import (
    Records,
    atomic_number,
    errors_at,
    numbers_of_types,
    open_text,
    place_of,
    real,
)
from mlpot.data.formats.xyz_comment import doubts_about, flag, parse_comment
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError

_CONVERTERS: dict[str, Callable[[str], Any]] = {"R": real, "I": int, "L": flag, "S": str}
# Other programs' names for the arrays that ASE, and so every command, acts on.
_SYNONYMS = {
    "masses": ("masses", "mass"),
    "momenta": ("momenta", "momentum"),
    "initial_charges": ("initial_charges", "initial_charge"),
    "initial_magmoms": ("initial_magmoms", "initial_magmom"),
    "charges": ("charges", "charge", "q"),
}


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
            for doubt in doubts_about(comment, atoms, options) if index == 0 else ():
                warnings.warn(f"{place_of(path, index, line)}: {doubt}", stacklevel=2)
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
    info = parse_comment(comment)
    properties = str(info.pop("properties", "species:S:1:pos:R:3"))
    if isinstance(info.get("comment"), float) and len(rows[-1]) == 7 and "=" not in comment:
        options.require_units("XYZ with a bare energy and force columns, as in MD17,", "kcal/mol,Angstrom")
        properties, info = f"{properties}:forces:R:3", {"energy": info["comment"]}
    columns = _read_columns(properties, rows, first_line)
    numbers = columns.pop("z", None)
    if "species" in columns and (columns["species"].min() > 0 or numbers is None):
        numbers = columns["species"]
        if numbers.min() <= 0:
            numbers = numbers_of_types(-numbers, options.elements, first=1)
    columns.pop("species", None)
    lattice = info.pop("lattice", np.zeros(9))
    if np.size(lattice) != 9 or np.asarray(lattice).dtype.kind not in "if":
        raise InputError(f"Lattice must be nine numbers, not {lattice!r}")
    cell = np.reshape(lattice, (3, 3))
    pbc = info.pop("pbc") if "pbc" in info else cell.any(axis=1)
    if np.asarray(pbc).dtype.kind not in "bi" or np.size(pbc) not in (1, 3):
        raise InputError(f'pbc must be three flags such as "T T F", not {pbc!r}')
    atoms = Atoms(numbers=numbers, positions=columns.pop("pos"), cell=cell, pbc=pbc, info=info)
    if "move_mask" in columns:
        atoms.set_constraint(_fixing(~columns.pop("move_mask").astype(bool)))
    _add_synonyms(columns)
    atoms.arrays.update(columns)
    return atoms


def _fixing(fixed: np.ndarray) -> list:
    if fixed.ndim == 1:
        return [FixAtoms(mask=fixed)] if fixed.any() else []
    if fixed.shape[1] != 3:
        raise InputError("move_mask must have one column or three")
    patterns = [pattern for pattern in np.unique(fixed, axis=0) if pattern.any()]
    return [FixCartesian(np.flatnonzero((fixed == each).all(axis=1)), each) for each in patterns]


def _add_synonyms(columns: dict[str, np.ndarray]) -> None:
    spelled = {name.lower(): name for name, values in columns.items() if values.dtype.kind in "if"}
    for name, synonyms in _SYNONYMS.items():
        found = next((spelled[synonym] for synonym in synonyms if synonym in spelled), None)
        if found is not None and name not in columns and found != "charge":  # which ASE knows too
            columns[name] = columns[found].astype(float)
    if "masses" in columns and (columns["masses"].ndim != 1 or columns["masses"].dtype.kind not in "if"):
        raise InputError("the masses must be one number for each atom")


def _species(word: str) -> int:
    """An atomic number, or minus a type number."""
    return -int(word) if word.isdecimal() else atomic_number(word)


@lru_cache(maxsize=64)
def _layout(properties: str) -> tuple[_Column, ...]:
    if not re.fullmatch(r"(:[^:]+:[RILS]:[1-9]\d*)+", f":{properties}", re.IGNORECASE):
        raise InputError(f"Properties must be name:type:count triples, not {properties!r}")
    fields, start = properties.split(":"), 0
    columns = []
    for name, kind, width in zip(fields[0::3], fields[1::3], fields[2::3], strict=True):
        name = name.lower() if name.lower() in ("species", "pos", "z", "move_mask") else name
        name = "pos" if name.lower() == "positions" else name
        convert = _species if name == "species" else _CONVERTERS[kind.upper()]
        columns.append(_Column(name, convert, start, start := start + int(width)))
    if len({column.name for column in columns}) < len(columns):
        raise InputError(f"Properties names a column twice: {properties}")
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
