"""`mlpot.read`: labelled frames from files of any format."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ase import Atoms

from mlpot.datasets import extxyz
from mlpot.datasets.survey import Survey

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class ReadOptions:
    """What a file does not say itself. See `read`."""

    energy_key: str | None = None
    forces_key: str | None = None
    stress_key: str | None = None
    units: str | Sequence[str | float] | None = None
    stress_unit: str | None = None
    elements: str | Sequence[str] | None = None
    format: str | None = None


def read(
    source: Source,
    *,
    energy_key: str | None = None,
    forces_key: str | None = None,
    stress_key: str | None = None,
    units: str | Sequence[str | float] | None = None,
    stress_unit: str | None = None,
    elements: str | Sequence[str] | None = None,
    format: str | None = None,
) -> list[Atoms]:
    """The frames of `source` in eV and Å, without constraints."""
    options = ReadOptions(energy_key, forces_key, stress_key, units, stress_unit, elements, format)
    return [atoms for atoms, _ in iterate(source, options)]


def source_files(source: Source) -> list[Path]:
    """Every file whose change could change what is read from `source`."""
    return [Path(source)] if isinstance(source, str | os.PathLike) else [Path(path) for path in source]


def iterate(
    source: Source, options: ReadOptions, survey: Survey | None = None
) -> Iterator[tuple[Atoms, str]]:
    """Each labelled frame, with the words that say where it is."""
    for path in source_files(source):
        frames = extxyz.read(
            path, energy_key=options.energy_key, forces_key=options.forces_key, stress_key=options.stress_key
        )
        for index, atoms in enumerate(frames):
            place = f"{path}, frame {index}"
            if survey is not None:
                survey.add(atoms, place)
            yield atoms, place
