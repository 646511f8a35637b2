"""`mlpot.read`: labelled frames from files of any format."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from ase import Atoms

from mlpot.data.conversion import Converter, given_units
from mlpot.data.formats.common import errors_at, place_of
from mlpot.data.formats.detection import format_of, records_of, traits_of
from mlpot.data.labels import LABELS, candidates_for, resembling
from mlpot.data.options import ReadOptions
from mlpot.data.sources import Paths, paths_of, source_files
from mlpot.data.survey import LeftOut, Survey
from mlpot.errors import InputError

__all__ = ["ReadOptions", "iterate", "read", "source_files", "unused_options"]

_KEYS = ("energy_key", "forces_key", "stress_key")
_NO_EFFECT = dict.fromkeys(_KEYS, "the format fixes the labels") | {
    "stress_unit": "no stress is read (a virial has the unit of energy)",
    "elements": "the elements are already named",
}


def read(
    source: Paths,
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
    dropped, so that the forces are whole. Numbers that look like other units give a warning, and so do
    the steps of a program's output that are left out, such as those that did not converge.

    Args:
        energy_key: the energy's name, where a file has several candidates or unusual ones.
        forces_key: likewise. A name with "grad" in it is read as minus the forces.
        stress_key: likewise. A name with "virial" in it is read as a virial.
        units: of energy and length, as ("Hartree", "Bohr"), "Hartree,Bohr" or "kcal/mol", for files that do
            not state them. A third is the unit of the forces, where that is not the quotient of the two.
        stress_unit: such as "GPa", where it is not energy per volume. "-kbar" also reverses the sign.
        elements: the symbols for a file's type numbers, in order, as ["O", "H"] or "O,H".
        format: such as extxyz, cp2k-out or one of ASE's names, where it is not recognized. For a format of
            your own, "file.py:function" or "package.module:function", which is imported and called with each
            path. It yields `Atoms`, with the labels in their calculator or in `info` and `arrays`.
    """
    options = ReadOptions(energy_key, forces_key, stress_key, units, stress_unit, elements, format)
    survey = Survey()
    frames = [atoms for atoms, _ in iterate(source, options, survey)]
    for message in survey.warnings():
        warnings.warn(message, stacklevel=2)
    return frames


def iterate(source: Paths, options: ReadOptions, survey: Survey) -> Iterator[tuple[Atoms, str]]:
    """Each labelled frame in eV and Å with the words that say where it is, one at a time.

    The survey collects the warnings, so that a cache can repeat them.
    """
    given_units(options)  # a mistyped unit is no file's fault
    paths, left_out = paths_of(source), LeftOut()
    absent: dict[str, str] = {}
    found: set[str] = set()
    unused = {name for name in (*_KEYS, "stress_unit") if getattr(options, name) is not None}
    has_frames = False
    for path in paths:
        with errors_at(path):
            name = format_of(path, options.format)
            traits = traits_of(name)
            # Keys are meant for the other files of a source, where this one's format fixes its own.
            keyless = replace(options, energy_key=None, forces_key=None, stress_key=None)
            own = options if traits.free_keys else keyless
            converter = Converter(own)
            for atoms, place in _frames(path, name, own, converter, left_out):
                survey.add(atoms, place, check_units=not traits.fixed_units)
                has_frames = True
                yield atoms, place
        survey.add_file(name, converter.used)
        for message in _doubts(path, converter):
            survey.add_warning(message)
        unused -= {*_KEYS} if traits.free_keys else set()
        unused -= {"stress_unit"} if "stress" in converter.applied else set()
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
    if not has_frames:
        raise InputError(" ".join([*left_out.messages(), "No other step gives labels."]))
    for message in (*left_out.messages(), *unused_options(paths, options, unused)):
        survey.add_summary(message)


def unused_options(paths: list[Path], options: ReadOptions, known: Iterable[str] = ()) -> list[str]:
    """A warning for `elements` if it changes nothing in these files, and for each that is `known` not to."""
    names = sorted(known)
    if options.elements is not None and not any(_needs_elements(path, options) for path in paths):
        names.append("elements")
    files = f"{paths[0]}{' and the other files' * (len(paths) > 1)}"
    return [f"the {name} option has no effect on {files}, where {_NO_EFFECT[name]}" for name in names]


def _needs_elements(path: Path, options: ReadOptions) -> bool:
    """Whether the first frame is another, or none, without the option."""
    try:
        with errors_at(path), warnings.catch_warnings(action="ignore"):
            if not traits_of(name := format_of(path, options.format)).type_numbers:
                return False
            both = (replace(options, elements=each, units="eV") for each in (options.elements, None))
            first, second = (
                [list(a.numbers) for a, _ in islice(records_of(path, each, name), 1)] for each in both
            )
    except InputError:
        return True
    return first != second


def _frames(
    path: Path, name: str, options: ReadOptions, converter: Converter, left_out: LeftOut
) -> Iterator[tuple[Atoms, str]]:
    indices = count()

    def leave_out(fault: str, line: int) -> None:
        left_out.add(fault, place_of(path, next(indices), line))

    for atoms, line in records_of(path, options, name, leave_out):
        index = next(indices)
        with errors_at(place_of(path, index, line)):
            converter.convert(atoms)
        yield atoms, place_of(path, index)
    if next(indices) == 0:
        raise InputError(f"read as {name}, it holds no frames. The format option names another format.")


def _doubts(path: Path, converter: Converter) -> Iterator[str]:
    if converter.overruled:
        quantities = ", ".join(sorted(converter.overruled))
        yield f"{path} has its own units ({quantities}), so the options' were not applied to it."
    if converter.doubt:
        yield f"{path}: {converter.doubt}. The stress_key option chooses one."
    for label in LABELS:
        if not converter.keys[label] and (similar := resembling(label, converter.keys_for(label))):
            yield (
                f"{path} was read with no {label}. If that is {' or '.join(similar)}, "
                f"say so with the {label}_key option."
            )
