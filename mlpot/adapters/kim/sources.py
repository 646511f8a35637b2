"""The text of each file in a model's folder."""

from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from mlpot import __version__, kernels
from mlpot.adapters.kim.library import COMMON_FLAGS, LIBRARY, MERGE_FLAG, PRIVATE_FLAGS, X86_FLAGS
from mlpot.adapters.kim.samples import Sample
from mlpot.kernels.saved import SavedModel

_COPIED = [
    *(Path(__file__).with_name(name) for name in ("portable_model.cpp", "samples.h", "symbols.map")),
    Path(kernels.__file__).with_name("particles.h"),
]
_FILLED = ("CMakeLists.txt", "README.md")
FILES = (*(path.name for path in _COPIED), *_FILLED, "model.cpp", "tables.cpp", "description.h")
_BYTES_IN_LINE = 64


class _Template(Template):
    # CMake has its own use for a dollar.
    delimiter = "@"


def sources_of(
    name: str,
    model: SavedModel,
    elements: Sequence[int],
    samples: Sequence[Sample],
    instructions: str,
    lines: Sequence[str],
) -> dict[str, str]:
    """By the names in `FILES`. `name` must be a C identifier, and `lines` are LAMMPS's."""
    facts = {
        "name": name,
        "version": __version__,
        "elements": " ".join(chemical_symbols[number] for number in elements),
        "cutoff": f"{model.cutoff:g}",
        "reach": f"{model.reach:g}",
        "max_neighbors": "any number" if model.max_neighbors is None else model.max_neighbors,
        "lines": "\n".join(lines),
        "library": LIBRARY,
        "instructions": instructions,
        "choices": " ".join(X86_FLAGS),
        "common_flags": COMMON_FLAGS,
        "private_flags": PRIVATE_FLAGS,
        "merge_flag": MERGE_FLAG,
        "set_flags": "\n".join(f"  set({each}_flags {flags})" for each, flags in X86_FLAGS.items()),
    }
    templates = {each: Path(__file__).with_name(f"{each}.in").read_text("utf-8") for each in _FILLED}
    return {
        **{path.name: path.read_text("utf-8") for path in _COPIED},
        **{each: _Template(text).substitute(facts) for each, text in templates.items()},
        "model.cpp": model.source,
        "tables.cpp": _tables(model.tables),
        "description.h": _description(name, model, elements, samples),
    }


def _tables(content: bytes) -> str:
    """As a string, which compilers read many times faster than a list of numbers."""
    starts = range(0, len(content), _BYTES_IN_LINE)
    rows = ("\\x" + content[start : start + _BYTES_IN_LINE].hex(" ").replace(" ", "\\x") for start in starts)
    body = "".join(f'\n"{row}"' for row in rows)
    return f'// The numbers that model.cpp reads.\nalignas(64) extern const char TABLES[] = ""{body};\n'


def _description(name: str, model: SavedModel, elements: Sequence[int], samples: Sequence[Sample]) -> str:
    species = ", ".join(f'{{"{chemical_symbols[number]}", {number}}}' for number in elements)
    contents, entries = "", ""
    for index, (atoms, images, results, *tolerances) in enumerate(samples):
        columns = zip(atoms.numbers, atoms.positions, results.energies, results.forces, strict=True)
        rows = "".join(f"    {_braced(row)},\n" for row in columns)
        contents += f"const Sample::Atom ATOMS_{index}[] = {{\n{rows}}};\n"
        fields = [len(atoms), images, atoms.cell.array, *tolerances, results.strain_gradients[0]]
        entries += f"    {_braced([*fields, f'ATOMS_{index}'])},\n"
    return f"""// What this model is, and what its potential gave on made-up crystals. In Å and eV.
#pragma once
#include "samples.h"

const char NAME[] = "{name}";
const double CUTOFF = {float(model.cutoff)}, REACH = {float(model.reach)};
const struct {{ const char *symbol; int number; }} ELEMENTS[] = {{{species}}};

{contents}const Sample SAMPLES[] = {{
{entries}}};
"""


def _braced(value: Any) -> str:
    """A C++ initializer."""
    if isinstance(value, list | tuple | np.ndarray):
        return "{" + ", ".join(map(_braced, value)) + "}"
    return str(value)
