"""DeePMD-kit's data. A system has type.raw, and either .raw text files or set.* folders of .npy.

It is a folder, or a group in an HDF5 file, which may hold many.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from mlpot.data.formats.common import (
    Records,
    errors_at,
    natural_order,
    numbers_of_types,
    periodic_along,
    place_of,
    reals,
    rows_of,
    symbol_in,
    uncompressed,
)
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError

_TABLES = ("coord", "box", "energy", "force", "virial", "real_atom_types")
_BLOCK = 256


class _Table(NamedTuple):
    name: str  # for messages
    rows: Iterable[np.ndarray]


class _System(NamedTuple):
    types: np.ndarray  # (atoms,)
    names: list[str]  # of the types
    periodic: bool
    sets: list[dict[str, _Table]]


def is_system(folder: Path) -> bool:
    return (folder / "type.raw").is_file()


def files_of(folder: Path) -> list[Path]:
    tables = [path for part in _parts(folder) for path in part.values()]
    return [
        path for name in ("type.raw", "type_map.raw", "nopbc") if (path := folder / name).exists()
    ] + tables


def read(path: Path, options: ReadOptions) -> Records:
    index = 0
    for types, names, periodic, sets in [_in_folder(path)] if path.is_dir() else _in_hdf5(path):
        elements = _elements(names, options)
        for tables in sets:
            if "coord" not in tables:
                raise InputError("coord.raw or set.*/coord.npy is missing")
            if periodic and "box" not in tables:
                raise InputError(
                    "the box is missing, and there is no file named nopbc to say that none is needed"
                )
            if not periodic:
                tables.pop("box", None)
            for rows in zip_longest(*(table.rows for table in tables.values())):
                with errors_at(place_of(path, index)):
                    atoms = _frame(_checked(tables, rows, len(types)), types, elements)
                yield atoms, None
                index += 1


def _elements(names: list[str], options: ReadOptions) -> str | Sequence[str] | None:
    """The type map, unless it holds other names: OW and HW, or the Type_0 that dpdata makes up."""
    others = [name for name in names if symbol_in(name).capitalize() not in chemical_symbols[1:]]
    if others and options.elements is None:
        raise InputError(
            f"the type map has {', '.join(names)}, and {others[0]} is no element. List the elements in that "
            'order with the elements option, such as elements="O,H".'
        )
    return names if names and not others else options.elements


def _in_folder(folder: Path) -> _System:
    with errors_at(folder / "type.raw"):
        types = np.concatenate([[], *_rows(folder / "type.raw")])
    path = folder / "type_map.raw"
    names = [word for _, words in rows_of(path) for word in words] if path.exists() else []
    sets = [{name: _Table(str(file), _rows(file)) for name, file in part.items()} for part in _parts(folder)]
    return _System(types, names, not (folder / "nopbc").exists(), sets)


def _in_hdf5(path: Path) -> Iterator[_System]:
    import h5py

    # HDF5's locks fail on many network disks.
    with uncompressed(path) as plain, h5py.File(plain, "r", locking=False) as file:
        try:
            inside: list[str] = []
            file.visit(inside.append)
            homes = [name.removesuffix("type.raw") for name in inside if name.split("/")[-1] == "type.raw"]
            if not homes:
                raise InputError("this HDF5 file is unsupported: only DeePMD's, with a type.raw, can be read")
            for group in (file[f"/{home}"] for home in sorted(homes, key=natural_order)):
                names = np.asarray(group.get("type_map.raw", [])).astype(str).ravel().tolist()
                sets = [_datasets(group[name]) for name in sorted(group) if name.startswith("set.")]
                types = np.ravel(group["type.raw"]).astype(float)
                yield _System(types, names, not np.any(group.get("nopbc", False)), sets or [{}])
        except (KeyError, RuntimeError, TypeError) as error:
            raise InputError(f"HDF5 cannot read it: {error}") from error


def _datasets(group: Any) -> dict[str, _Table]:
    found = {name: group[f"{name}.npy"] for name in _TABLES if f"{name}.npy" in group}
    return {name: _Table(dataset.name, _in_blocks(dataset)) for name, dataset in found.items()}


def _in_blocks(dataset: Any) -> Iterator[np.ndarray]:
    """A call to HDF5 costs far more than a row."""
    for start in range(0, len(dataset), _BLOCK):
        yield from (np.array(row, dtype=np.float64).ravel() for row in dataset[start : start + _BLOCK])


def _parts(folder: Path) -> list[dict[str, Path]]:
    """The tables of each set. The text files are what the sets were made from, so they count only alone."""
    homes = [(home, "npy") for home in sorted(folder.glob("set.*")) if home.is_dir()] or [(folder, "raw")]
    return [
        {name: path for name in _TABLES if (path := home / f"{name}.{suffix}").exists()}
        for home, suffix in homes
    ]


def _rows(path: Path) -> Iterator[np.ndarray]:
    with errors_at(path):
        if path.suffix == ".npy":
            table = np.atleast_1d(np.asarray(np.load(path, mmap_mode="r", allow_pickle=False)))
            yield from (np.array(row, dtype=np.float64).ravel() for row in table)
        else:
            yield from (np.array(reals(words, len(words), line)) for line, words in rows_of(path))


def _checked(
    tables: dict[str, _Table], rows: Iterable[np.ndarray | None], size: int
) -> dict[str, np.ndarray]:
    widths = dict(zip(_TABLES, (3 * size, 9, 1, 3 * size, 9, size), strict=True))
    values = {}
    for (name, table), row in zip(tables.items(), rows, strict=True):
        if row is None:
            raise InputError(f"{table.name} has fewer frames than the files beside it")
        if len(row) != widths[name]:
            raise InputError(f"{table.name} has {len(row)} values, where {size} atoms need {widths[name]}")
        values[name] = row
    return values


def _frame(values: dict[str, np.ndarray], types: np.ndarray, elements: str | Sequence[str] | None) -> Atoms:
    types = values.get("real_atom_types", types)
    present = types >= 0  # systems of mixed types are padded with -1
    if not present.any():
        raise InputError("the frame has no atoms")
    atoms = Atoms(
        numbers_of_types(types[present], elements),
        values["coord"].reshape(-1, 3)[present],
        info={name: values[name] for name in ("energy", "virial") if name in values},
        **periodic_along(values["box"].reshape(3, 3).tolist() if "box" in values else []),
    )
    if "force" in values:
        atoms.arrays["force"] = values["force"].reshape(-1, 3)[present]
    return atoms
