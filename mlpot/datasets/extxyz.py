"""Extended XYZ. ASE parses each comment line; the frames are cut here, so that errors can name a place."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import atomic_numbers
from ase.io.extxyz import key_val_str_to_dict

from mlpot.datasets.labels import choose_keys, extract_labels
from mlpot.errors import InputError

_LAYOUT_KEY = re.compile(r"(?<![^\s])(lattice|properties|pbc|config_type)(?=\s*=)", re.IGNORECASE)
_FORTRAN_EXPONENT = re.compile(r"(?<![\w.])([-+]?\d*\.\d*)[dD](?=[-+]?\d+\b)")
_FLAGS = {"t": True, "true": True, "f": False, "false": False}
_COLUMN_TYPES: dict[str, Any] = {"R": float, "I": int, "S": str, "L": lambda word: _FLAGS[word.lower()]}


def read(
    path: str | os.PathLike[str],
    *,
    energy_key: str | None = None,
    forces_key: str | None = None,
    stress_key: str | None = None,
) -> list[Atoms]:
    """The frames of an extended XYZ file in eV and Å, without constraints.

    Labels come back through `get_potential_energy()`, `get_forces()` and `get_stress()`. They are found
    by their usual names; the options choose where a file has several candidates. A stress key with
    "virial" in its name is read as a virial in eV.
    """
    by_place = read_frames(path)
    frames = list(by_place.values())
    per_frame = {key for frame in frames for key in frame.info}
    per_atom = {key for frame in frames for key in frame.arrays}
    try:
        keys = {
            "energy": choose_keys("energy", per_frame, energy_key),
            "forces": choose_keys("forces", per_atom, forces_key),
            "stress": choose_keys("stress", per_frame, stress_key),
        }
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    for place, frame in by_place.items():
        try:
            labels = extract_labels(frame, keys)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        # ASE refuses to write a frame that has one name both here and in its calculator.
        for name in ("energy", "free_energy", "stress"):
            frame.info.pop(name, None)
        frame.arrays.pop("forces", None)
        frame.calc = SinglePointCalculator(frame, **labels) if labels else None
    return frames


def read_frames(path: str | os.PathLike[str]) -> dict[str, Atoms]:
    """The frames as they are written, each under the words that say where it is."""
    frames = {}
    for index, (line, lines) in enumerate(_split(Path(path))):
        place = f"{path}, frame {index} (line {line})"
        try:
            frames[place] = _parse(lines, line)
        except (ValueError, LookupError, AssertionError) as error:
            raise InputError(f"{place}: {error}") from error
    if not frames:
        raise InputError(f"{path} holds no frames")
    return frames


def _split(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each frame's first line number, and its comment and atom lines."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if "\0" in text:
        raise InputError(f"{path} is binary or UTF-16, and only extended XYZ in UTF-8 can be read")
    lines = text.rstrip().split("\n")
    position = index = 0
    while position < len(lines):
        count = lines[position].strip()
        if not count:
            position += 1
            continue
        place = f"{path}, frame {index} (line {position + 1})"
        if not count.isdecimal() or int(count) == 0:
            raise InputError(
                f"{place}: expected the number of atoms, as in extended XYZ, but found {count[:60]!r}"
            )
        body = lines[position + 1 : position + 2 + int(count)]
        if len(body) <= int(count):
            raise InputError(f"{place}: the file ends after {max(len(body) - 1, 0)} of {count} atoms")
        yield position + 1, body
        position, index = position + 2 + int(count), index + 1


def _parse(lines: list[str], first_line: int) -> Atoms:
    comment = _LAYOUT_KEY.sub(lambda key: key[0].lower(), _FORTRAN_EXPONENT.sub(r"\1e", lines[0])).strip()
    # ASE gives `Lattice` and `stress` meanings of its own, and insists on nine numbers for each.
    comment = re.sub(r"(?<![^\s])(stress|virial)(?=\s*=)", r"\1__", comment)
    info = (
        {key.removesuffix("__"): value for key, value in key_val_str_to_dict(comment).items()}
        if comment
        else {}
    )
    columns = _columns(str(info.pop("properties", "species:S:1:pos:R:3")), lines[1:], first_line + 2)
    names = {name.lower(): name for name in columns}
    if "pos" not in names or not {"species", "z"} & set(names):
        raise InputError(f"Properties must include species and pos, but has only {', '.join(columns)}")
    numbers: Any = columns.pop(names["z"]) if "z" in names else None
    if "species" in names:
        numbers = [_atomic_number(symbol) for symbol in columns.pop(names["species"])]
    lattice = info.pop("lattice", None)
    if lattice is not None and (np.size(lattice) != 9 or np.asarray(lattice).dtype.kind not in "if"):
        raise InputError(f"Lattice must be nine numbers, not {lattice!r}")
    pbc = info.pop("pbc", lattice is not None)
    if np.asarray(pbc).dtype.kind not in "bi" or np.size(pbc) not in (1, 3):
        raise InputError(f'pbc must be three flags such as "T T F", not {pbc!r}')
    cell = None if lattice is None else np.reshape(lattice, (3, 3))
    atoms = Atoms(numbers=numbers, positions=columns.pop(names["pos"]), cell=cell, pbc=pbc, info=info)
    if not np.isfinite(atoms.positions).all():
        raise InputError("the positions hold NaN or infinity")
    columns.pop("move_mask", None)
    for name, values in columns.items():
        atoms.new_array(name, values)
    return atoms


def _columns(properties: str, lines: list[str], first_line: int) -> dict[str, np.ndarray]:
    fields = properties.split(":")
    if len(fields) % 3 or any(kind.upper() not in _COLUMN_TYPES for kind in fields[1::3]):
        raise InputError(f"Properties must be name:type:count triples, not {properties!r}")
    widths = [int(width) for width in fields[2::3]]
    rows = [_FORTRAN_EXPONENT.sub(r"\1e", line).split() for line in lines]
    for number, row in enumerate(rows, first_line):
        if len(row) != sum(widths):
            raise InputError(f"line {number} has {len(row)} columns, but {properties} makes {sum(widths)}")
    columns, start = {}, 0
    for name, kind, width in zip(fields[0::3], fields[1::3], widths, strict=True):
        convert, values = _COLUMN_TYPES[kind.upper()], []
        for number, row in enumerate(rows, first_line):
            try:
                values.append([convert(word) for word in row[start : start + width]])
            except (ValueError, KeyError) as error:
                raise InputError(
                    f"line {number}: cannot read {name} from {' '.join(row[start : start + width])!r}"
                ) from error
        columns[name] = np.array(values)[:, 0] if width == 1 else np.array(values)
        start += width
    return columns


def _atomic_number(symbol: str) -> int:
    if symbol.capitalize() not in atomic_numbers:
        raise InputError(f"{str(symbol)!r} is not the symbol of an element")
    return atomic_numbers[symbol.capitalize()]
