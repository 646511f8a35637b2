"""ASE's databases, including SchNetPack's, which keep labels in each row's data and units in the metadata."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import ase.db
import numpy as np

from mlpot.data.formats.ase_files import ase_errors, expose_results
from mlpot.data.formats.common import Records, open_text, plain_name, uncompressed
from mlpot.data.labels import candidates_for
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError

_PAGE = 1000


def read(path: Path, options: ReadOptions) -> Records:
    kind = {".json": "json", ".aselmdb": "aselmdb"}.get(plain_name(path).suffix.lower(), "db")
    with uncompressed(path) as plain, ase_errors("an ASE database"):
        if kind == "db":
            _require_systems(plain)
        elif kind == "json":
            _require_rows(plain)
        database = ase.db.connect(plain, type=kind, use_lock_file=False, serial=True)
        database.count()  # ASE loads the metadata on its first query
        metadata = database.metadata
        units = {f"{key}_unit": unit for key, unit in metadata.get("_property_unit_dict", {}).items()}
        if metadata.get("_distance_unit"):
            units["length_unit"] = metadata["_distance_unit"]
        for row in _pages(database) if kind == "db" else database.select():
            atoms = row.toatoms()
            if not units and atoms.calc is None and candidates_for("energy", row.data):
                options.require_units("a database with its labels in row.data", "Hartree,Angstrom")
            expose_results(atoms, atoms.calc)
            atoms.info |= row.key_value_pairs | units
            for key, value in row.data.items():
                per_atom = key == options.forces_key or candidates_for("forces", [key])
                (atoms.arrays if per_atom else atoms.info)[key] = np.asarray(value) if per_atom else value
            yield atoms, None


def _require_systems(path: Path) -> None:
    """ASE would add its tables to any other SQLite file."""
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'systems'").fetchone():
            raise InputError("this SQLite file is not an ASE database")


def _require_rows(path: Path) -> None:
    with open_text(path) as stream:
        if not re.match(r'\s*\{\s*"(\d+|ids|nextid|metadata)"', stream.read(4096)):
            raise InputError("this JSON is unsupported: it is neither an ASE database nor FitSNAP's")


def _pages(database: Any) -> Iterator[Any]:
    """ASE fetches all that a query selects at once."""
    last = 0
    while rows := list(database.select(f"id>{last}", sort="id", limit=_PAGE)):
        yield from rows
        last = rows[-1].id
