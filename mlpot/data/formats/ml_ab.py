"""ML_AB and ML_ABN, the DFT steps on which VASP has trained its force field."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.io.vasp_parsers.vasp_outcar_parsers import convert_vasp_outcar_stress

from mlpot.data.formats.common import (
    ASE_UNITS,
    Records,
    Rows,
    atomic_number,
    errors_at,
    place_of,
    reals,
    rows_of,
    symbol_in,
)
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError

_COUNT, _SPECIES = "the number of configurations", "atom types and atom numbers"
_TABLES = ("primitive lattice vectors", "atomic positions", "total energy", "forces", "xx yy zz", "xy yz zx")
_OTHERS = ("system name", "the number of", "the maximum", "ctifor", "stress")
_TITLE = re.compile("|".join((_COUNT, _SPECIES, *_TABLES, *_OTHERS)))


def read(path: Path, options: ReadOptions) -> Records:
    parts = _parts(path)
    _, header = next(parts)
    index = -1
    for index, (line, sections) in enumerate(parts):
        with errors_at(place_of(path, index, line)):
            atoms = _frame(sections)
        yield atoms, line
    for line, words in header.get(_COUNT, [])[:1]:
        if (count := reals(words, 1, line)[0]) > index + 1:
            raise InputError(f"the file is cut off after {index + 1} of its {count:.0f} configurations")


def _parts(path: Path) -> Iterator[tuple[int, dict[str, Rows]]]:
    """The header and then each configuration: its first line, and the rows under each title."""
    start = 1
    sections: dict[str, Rows] = {}
    rows: Rows = []
    for line, words in rows_of(path):
        text = " ".join(words).lower()
        if text.startswith("configuration num"):
            yield start, sections
            start, sections, rows = line, {}, []
        elif title := _TITLE.match(text):
            rows = sections[title[0]] = []
        elif not re.fullmatch(r"[-=*]{10,}", text):
            rows.append((line, words))
    yield start, sections


def _frame(sections: dict[str, Rows]) -> Atoms:
    def table(title: str, count: int, width: int = 3) -> np.ndarray:
        rows = sections.get(title, [])
        if len(rows) != count:
            raise InputError(f"there are {len(rows)} lines under {title!r}, where {count} are expected")
        return np.array([reals(words, width, line) for line, words in rows])

    if not sections.get(_TABLES[-1]):
        raise InputError("the configuration is cut off before the end of its stress")
    del sections[_TABLES[-1]][1:]  # part of the next one's title, in a file that is cut off there
    numbers = []
    for line, (name, *count) in sections.get(_SPECIES, []):
        numbers += [atomic_number(symbol_in(name))] * int(reals(count, 1, line)[0])
    cell, positions = table(_TABLES[0], 3), table(_TABLES[1], len(numbers))
    atoms = Atoms(numbers, positions, cell=cell, pbc=True, info=dict(ASE_UNITS))
    atoms.info["free_energy"] = table(_TABLES[2], 1, 1).item()
    atoms.arrays["forces"] = table(_TABLES[3], len(numbers))
    atoms.info["stress"] = convert_vasp_outcar_stress(np.ravel([table(title, 1) for title in _TABLES[4:]]))
    return atoms
