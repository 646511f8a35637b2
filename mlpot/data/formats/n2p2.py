"""The input.data files of n2p2 and RuNNer. ASE's reader assumes atomic units, which many do not use."""

from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from mlpot.data.formats.common import Records, Rows, atomic_number, periodic_along, read_blocks, reals
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError


def read(path: Path, options: ReadOptions) -> Records:
    options.require_units("the n2p2 format", "Hartree,Bohr")
    return read_blocks(path, "begin", "end", _frame)


def _frame(block: Rows) -> Atoms:
    info: dict[str, Any] = {}
    for word in block[0][1][1:]:
        if not word.lower().startswith("set="):
            raise InputError(f"only the standard atom columns can be read, but begin is followed by {word!r}")
        info["set"] = word[4:]
    vectors, numbers, rows = [], [], []
    for line, (keyword, *words) in block[1:]:
        match keyword.lower():
            case "atom":
                # x y z element charge energy fx fy fz
                if len(words) != 9:
                    raise InputError(f"line {line} has {len(words)} values where 9 are expected")
                numbers.append(atomic_number(words.pop(3)))
                rows.append(reals(words, 8, line))
            case "lattice":
                vectors.append(reals(words, 3, line))
            case "energy" | "charge" | "weight":
                info[keyword.lower()] = reals(words, 1, line)[0]
            case "comment":
                info["comment"] = " ".join(words)
            case _:
                raise InputError(f"line {line}: {keyword!r} is not a keyword of the n2p2 format")
    if not rows:
        raise InputError("the frame has no atoms")
    table = np.array(rows)
    atoms = Atoms(numbers, table[:, :3], info=info, **periodic_along(vectors))
    atoms.arrays["forces"] = table[:, 5:]
    return atoms
