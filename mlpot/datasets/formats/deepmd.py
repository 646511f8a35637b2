"""One DeePMD-kit system: a folder with type.raw, and either .raw text files or set.* folders of .npy."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
from ase import Atoms

from mlpot.datasets.formats.common import (
    Records,
    errors_at,
    numbers_of_types,
    periodic_along,
    place_of,
    reals,
    rows_of,
)
from mlpot.datasets.options import ReadOptions
from mlpot.errors import InputError

_TABLES = ("coord", "box", "energy", "force", "virial", "real_atom_types")


def is_system(folder: Path) -> bool:
    return (folder / "type.raw").is_file()


def files_of(folder: Path) -> list[Path]:
    tables = [path for part in _parts(folder) for path in part.values()]
    return [
        path for name in ("type.raw", "type_map.raw", "nopbc") if (path := folder / name).exists()
    ] + tables


def read(folder: Path, options: ReadOptions) -> Records:
    with errors_at(folder / "type.raw"):
        types = np.concatenate([[], *_rows(folder / "type.raw")])
    elements = _type_map(folder) or options.elements
    periodic, index = not (folder / "nopbc").exists(), 0
    for part in _parts(folder):
        if "coord" not in part:
            raise InputError("coord.raw or set.*/coord.npy is missing")
        if periodic and "box" not in part:
            raise InputError(
                "the box is missing, and there is no file named nopbc to say that none is needed"
            )
        if not periodic:
            part.pop("box", None)
        for rows in zip_longest(*map(_rows, part.values())):
            with errors_at(place_of(folder, index)):
                atoms = _frame(_checked(part, rows, len(types)), types, elements)
            yield atoms, None
            index += 1


def _parts(folder: Path) -> list[dict[str, Path]]:
    """The tables of each set. The text files are what the sets were made from, so they count only alone."""
    homes = [(home, "npy") for home in sorted(folder.glob("set.*")) if home.is_dir()] or [(folder, "raw")]
    return [
        {name: path for name in _TABLES if (path := home / f"{name}.{suffix}").exists()}
        for home, suffix in homes
    ]


def _type_map(folder: Path) -> list[str]:
    path = folder / "type_map.raw"
    names = [word for _, words in rows_of(path) for word in words] if path.exists() else []
    # dpdata makes up such names where it has none.
    return [] if any(name.lower().startswith("type_") for name in names) else names


def _rows(path: Path) -> Iterator[np.ndarray]:
    with errors_at(path):
        if path.suffix == ".npy":
            table = np.atleast_1d(np.asarray(np.load(path, mmap_mode="r", allow_pickle=False)))
            yield from (np.array(row, dtype=np.float64).ravel() for row in table)
        else:
            yield from (np.array(reals(words, len(words), line)) for line, words in rows_of(path))


def _checked(part: dict[str, Path], rows: Iterable[np.ndarray | None], size: int) -> dict[str, np.ndarray]:
    widths = dict(zip(_TABLES, (3 * size, 9, 1, 3 * size, 9, size), strict=True))
    values = {}
    for (name, path), row in zip(part.items(), rows, strict=True):
        if row is None:
            raise InputError(f"{path} has fewer frames than the files beside it")
        if len(row) != widths[name]:
            raise InputError(f"{path} has {len(row)} values, where {size} atoms need {widths[name]}")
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
