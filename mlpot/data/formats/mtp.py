"""The .cfg files of MLIP, the moment tensor potential package."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from mlpot.data.formats.common import Records, Rows, numbers_of_types, periodic_along, read_blocks, reals
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError

_SECTIONS = ("size", "supercell", "atomdata", "energy", "plusstress")
_VOIGT = ["xx", "yy", "zz", "yz", "xz", "xy"]


def read(path: Path, options: ReadOptions) -> Records:
    return read_blocks(path, "BEGIN_CFG", "END_CFG", partial(_frame, options=options))


def _frame(block: Rows, options: ReadOptions) -> Atoms:
    sections, info = _sections(block)
    if "size" not in sections or len(sections.get("atomdata", [])) < 2:
        raise InputError("the frame needs Size and AtomData")
    columns = _table(sections["atomdata"])
    if "type" not in columns:
        raise InputError("AtomData has no type column")
    if (size := _scalar(sections["size"])) != len(columns["type"]):
        raise InputError(f"Size is {size:.0f}, but AtomData has {len(columns['type'])} atoms")
    box = periodic_along([reals(words, 3, line) for line, words in sections.get("supercell", []) if words])
    positions = _vectors(columns, "cartes_")
    if positions is None:
        if (fractions := _vectors(columns, "direct_")) is None or not box["pbc"].all():
            raise InputError("AtomData needs cartes_x, cartes_y and cartes_z, or direct_x and a Supercell")
        positions = fractions @ box["cell"]
    if "energy" in sections:
        info["energy"] = _scalar(sections["energy"])
    if "plusstress" in sections:
        components = _table(sections["plusstress"])
        if sorted(components) != sorted(_VOIGT):
            raise InputError(f"PlusStress must have the columns {' '.join(_VOIGT)}")
        # Despite its name, this is an energy, and positive under compression.
        info["virial"] = np.concatenate([components[name] for name in _VOIGT])
    atoms = Atoms(numbers_of_types(columns["type"], options.elements), positions, info=info, **box)
    if (forces := _vectors(columns, "f")) is not None:
        atoms.arrays["forces"] = forces
    return atoms


def _sections(block: Rows) -> tuple[dict[str, Rows], dict[str, Any]]:
    """The lines of each section, beginning with the rest of its keyword's line; and the features."""
    sections: dict[str, Rows] = {}
    features, current = {}, None
    for line, words in block[1:]:
        keyword = words[0].lower().rstrip(":")
        if keyword == "feature":
            features[words[1] if words[1:] else "feature"] = " ".join(words[2:])
        elif keyword in _SECTIONS:
            current = sections[keyword] = [(line, words[1:])]
        elif current is None or (keyword[:1].isalpha() and keyword not in ("nan", "inf")):
            raise InputError(f"line {line}: {words[0]!r} is none of {', '.join(_SECTIONS)} and feature")
        else:
            current.append((line, words))
    return sections, features


def _scalar(section: Rows) -> float:
    return reals([word for _, words in section for word in words], 1, section[-1][0])[0]


def _table(section: Rows) -> dict[str, np.ndarray]:
    names = [name.lower() for name in section[0][1]]
    values = np.array([reals(words, len(names), line) for line, words in section[1:]])
    return dict(zip(names, values.T, strict=False))


def _vectors(columns: dict[str, np.ndarray], prefix: str) -> np.ndarray | None:
    parts = [columns[prefix + axis] for axis in "xyz" if prefix + axis in columns]
    return np.stack(parts, axis=1) if len(parts) == 3 else None
