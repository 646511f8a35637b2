"""Structures with the results that LAMMPS gives them, as references/make_lammps.py recorded them."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms

from mlpot.calculators.eam import EAM
from mlpot.calculators.site_potential import SitePotential
from mlpot.calculators.stillinger_weber import StillingerWeber
from mlpot.calculators.tersoff import Tersoff
from tests.helpers import shared

REFERENCES = Path(__file__).resolve().parent / "references"
MODELS = {".eam": EAM, ".alloy": EAM, ".fs": EAM, ".sw": StillingerWeber, ".tersoff": Tersoff}
BUILT_IN = {"Si.sw": StillingerWeber, "Si.tersoff": Tersoff}


class Case(NamedTuple):
    name: str
    factory: Callable[[], SitePotential]  # skips the test if it needs a file in ../shared that is absent
    atoms: Atoms
    energy: float  # eV
    forces: np.ndarray  # (atoms, 3), eV/Å
    stress: np.ndarray  # (6,), eV/Å^3, in ASE's sign and order; over the cell's volume for any pbc


def load(file):
    path = REFERENCES / file if file.startswith("made_up") else shared(f"data/lammps_potentials/{file}")
    return MODELS[path.suffix](path)


def lammps_cases():
    """Every recorded case, and those of silicon again for the built-in parameters, which need no file."""
    cases = []
    for record in json.loads((REFERENCES / "lammps.json").read_text()):
        factories = {record["name"]: partial(load, record["file"])}
        if record["file"] in BUILT_IN:
            factories[f"default-{record['name']}"] = BUILT_IN[record["file"]]
        for name, factory in factories.items():
            atoms = Atoms(**{key: record[key] for key in ("numbers", "positions", "cell", "pbc")})
            forces, stress = np.array(record["forces"]), np.array(record["stress"])
            cases.append(Case(name, factory, atoms, record["energy"], forces, stress))
    return cases
