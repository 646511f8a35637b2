"""`mlpot.read`: labelled frames from files of any format."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ase import Atoms

from mlpot.datasets.conversion import Converter, given_units
from mlpot.datasets.formats.common import errors_at, place_of
from mlpot.datasets.formats.detection import format_of, has_free_keys, records_of
from mlpot.datasets.labels import LABELS, candidates_for, resembling
from mlpot.datasets.options import ReadOptions
from mlpot.datasets.sources import Source, paths_of, source_files
from mlpot.datasets.survey import Survey
from mlpot.errors import InputError

__all__ = ["ReadOptions", "Source", "iterate", "read", "source_files"]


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
    """The frames of a file, a DeePMD folder, a glob pattern or a list of these, in eV and Å.

    Labels come back through `get_potential_energy()`, `get_forces()` and `get_stress()`. Constraints are
    dropped, so that the forces are whole. Numbers that look like other units give a warning.

    Args:
        energy_key, forces_key, stress_key: the labels' names, where a file has several candidates or unusual
            ones. A name with "virial" in it is read as a virial, and one with "grad" as minus the forces.
        units: of energy and length, as ("Hartree", "Bohr"), "Hartree,Bohr" or "kcal/mol", for files that do
            not state them. A third is the unit of the forces, where that is not the quotient of the two.
        stress_unit: such as "GPa", where it is not energy per volume. "-kbar" also reverses the sign.
        elements: the symbols for a file's type numbers, in order, as ["O", "H"] or "O,H".
        format: extxyz, deepmd, mtp, n2p2, npz, db or one of ASE's names, where it is not recognized.
    """
    options = ReadOptions(energy_key, forces_key, stress_key, units, stress_unit, elements, format)
    survey = Survey()
    frames = [atoms for atoms, _ in iterate(source, options, survey)]
    for message in survey.warnings():
        warnings.warn(message, stacklevel=2)
    return frames


def iterate(
    source: Source, options: ReadOptions, survey: Survey | None = None
) -> Iterator[tuple[Atoms, str]]:
    """Each labelled frame in eV and Å with the words that say where it is, one at a time."""
    given_units(options)  # a mistyped unit is no file's fault
    absent: dict[str, str] = {}
    found: set[str] = set()
    for path in paths_of(source):
        with errors_at(path):
            name = format_of(path, options.format)
            # Keys are meant for the other files of a source, where this one's format fixes its own.
            keyless = replace(options, energy_key=None, forces_key=None, stress_key=None)
            own = options if has_free_keys(name) else keyless
            converter = Converter(own)
            yield from _frames(path, name, own, converter, survey)
        if survey is not None:
            _describe(path, name, converter, survey)
        for label in LABELS:
            if converter.keys[label]:
                found.add(label)
            elif own.key(label) is not None:
                keys = ", ".join(sorted(converter.keys_for(label))) or "none"
                absent[label] = (
                    f"{path}: no frame has the {label} key {own.key(label)!r}; the keys are {keys}"
                )
                # One file of several may lack a label, but not have it under another name.
                if candidates_for(label, converter.keys_for(label)):
                    raise InputError(absent[label])
    for label, message in absent.items():
        if label not in found:
            raise InputError(message)


def _frames(
    path: Path, name: str, options: ReadOptions, converter: Converter, survey: Survey | None
) -> Iterator[tuple[Atoms, str]]:
    index = -1
    for index, (atoms, line) in enumerate(records_of(path, options, name)):
        with errors_at(place_of(path, index, line)):
            converter.convert(atoms)
        place = place_of(path, index)
        if survey is not None:
            survey.add(atoms, place)
        yield atoms, place
    if index < 0:
        raise InputError(f"read as {name}, it holds no frames. The format option names another format.")


def _describe(path: Path, name: str, converter: Converter, survey: Survey) -> None:
    survey.add_file(name, converter.used)
    if converter.overruled:
        quantities = ", ".join(sorted(converter.overruled))
        survey.add_warning(
            f"{path} has its own units ({quantities}), so the options' were not applied to it."
        )
    for label in LABELS:
        if not converter.keys[label] and (similar := resembling(label, converter.keys_for(label))):
            survey.add_warning(
                f"{path} was read with no {label}. If that is {' or '.join(similar)}, "
                f"say so with the {label}_key option."
            )
