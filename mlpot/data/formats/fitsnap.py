"""FitSNAP's JSON files."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from mlpot.data.formats.common import Records, atomic_number, errors_at, open_text, place_of
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError

_NAMES = {"electronvolt": "eV", "electronvoltperangstrom": "eV/Å"}
_STYLES = {
    "energy_unit": ("EnergyStyle", "eV"),
    "length_unit": ("PositionsStyle", "Å"),
    "forces_unit": ("ForcesStyle", "eV/Å"),
    "stress_unit": ("StressStyle", "bar"),
}


def read(path: Path, options: ReadOptions) -> Records:
    with open_text(path) as stream:
        content = json.loads("".join("\n" if line.startswith("#") else line for line in stream))
    try:
        dataset = content["Dataset"]
        units = {key: str(dataset.get(style, usual)) for key, (style, usual) in _STYLES.items()}
        units = {key: _NAMES.get(name.lower(), name) for key, name in units.items()}
        units["stress_unit"] = "-" + units["stress_unit"]  # compression is positive
        if str(dataset.get("LatticeStyle", "")).lower() not in ("", units["length_unit"].lower(), "angstrom"):
            raise InputError("a LatticeStyle that differs from the PositionsStyle is not supported")
        for index, entry in enumerate(dataset["Data"]):
            with errors_at(place_of(path, index)):
                atoms = _frame(entry, units)
            yield atoms, None
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"this layout of FitSNAP's JSON is not supported ({error!r})") from error


def _frame(entry: dict[str, Any], units: dict[str, str]) -> Atoms:
    numbers = [atomic_number(name) for name in entry["AtomTypes"]]
    atoms = Atoms(numbers, entry["Positions"], cell=entry["Lattice"], pbc=True, info=dict(units))
    atoms.info |= {key.lower(): entry[key] for key in ("Energy", "Stress") if key in entry}
    if "Forces" in entry:
        atoms.arrays["forces"] = np.array(entry["Forces"])
    return atoms
