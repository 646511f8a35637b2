"""Everything else that ASE reads. None of the readers that it offers by name unpickles."""

import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import NamedTuple

import ase.io
import numpy as np
from ase import Atoms
from ase.io.formats import ioformats

from mlpot.datasets.formats.common import (
    Records,
    errors_at,
    open_text,
    place_of,
    uncompressed,
)
from mlpot.errors import InputError

# These hold whatever numbers a user put in. For the output of a program, ASE knows the units.
CONTAINERS = ("traj", "bundletrajectory")
_FULLY_OCCUPIED = 0.99
_ASE_UNITS = {"energy_unit": "eV", "length_unit": "Å", "forces_unit": "eV/Å", "stress_unit": "eV/Å³"}


class _Marks(NamedTuple):
    """What a program prints."""

    begun: str  # a step
    energy: str  # with which the step counts as a frame
    afterward: tuple[str, ...]  # results that follow, in runs that have them
    finished: str  # the run, which may well end on work that is no step, such as a response calculation
    unconverged: str | None


_MARKS = {
    "vasp-out": _Marks(
        "- Iteration ",
        "FREE ENERGIE OF THE ION-ELECTRON",
        ("energy  without entropy",),
        "General timing and accounting",
        "EDIFF was not reached",
    ),
    "vasp-xml": _Marks("<calculation>", "</calculation>", (), "</modeling>", None),
    "espresso-out": _Marks(
        "Self-consistent Calculation",
        "!    total energy",
        ("Total force =", "total   stress"),
        "JOB DONE",
        "convergence NOT achieved",
    ),
}


@contextmanager
def ase_errors(kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # Each of ASE's readers fails in its own way.
        raise InputError(
            f"cannot be read as {kind} ({type(error).__name__}: {error}). It may be cut off or damaged; "
            "if it is of another kind, name that with the format option."
        ) from error


def expose_results(atoms: Atoms) -> None:
    """Move the calculator's labels to where a text file would have them."""
    results = getattr(atoms.calc, "results", {})
    atoms.info |= {key: results[key] for key in ("energy", "free_energy", "stress") if key in results}
    if "forces" in results:
        atoms.arrays["forces"] = results["forces"]
    atoms.calc = None
    atoms.set_constraint()


def read(path: Path, kind: str) -> Records:
    if kind in _MARKS:
        _check_steps(path, kind)
    for atoms in frames_of(path, kind):
        _make_definite(atoms, kind)
        if kind not in CONTAINERS:
            # A program's other energy is an extrapolation, of which the forces are not the derivatives.
            if "free_energy" in atoms.info:
                atoms.info.pop("energy", None)
            atoms.info |= _ASE_UNITS
        yield atoms, None


def _make_definite(atoms: Atoms, kind: str) -> None:
    # The PDB standard's way to say that there is no cell.
    if kind == "proteindatabank" and np.allclose(atoms.cell.array, np.eye(3)):
        atoms.cell, atoms.pbc = None, False
    for site in atoms.info.get("occupancy", {}).values() if kind == "cif" else ():
        if max(site.values()) < _FULLY_OCCUPIED:
            raise InputError(f"a site is partly occupied, by {site}: choose which atoms are there")


def frames_of(path: Path, kind: str) -> Iterator[Atoms]:
    is_text = ioformats[kind].acceptsfd and not ioformats[kind].isbinary
    # ASE would open text in the locale's encoding, and stop at an accent in a run's title.
    with uncompressed(path) as plain, open_text(plain) if is_text else nullcontext(plain) as source:
        frames = ase.io.iread(source, ":", kind, parallel=False, do_not_split_by_at_sign=True)
        for index in count():
            # Many readers parse the whole file before they give its first frame.
            with errors_at(place_of(path, index) if index else path), ase_errors(kind):
                atoms = next(frames, None)
            if atoms is None:
                return
            expose_results(atoms)
            yield atoms


def _check_steps(path: Path, kind: str) -> None:
    """ASE passes in silence over a last step that is cut off, and over steps that did not converge."""
    marks, frames, is_open, failed = _MARKS[kind], 0, False, []
    usual: set[str] = set()
    awaited: set[str] = set()
    with open_text(path) as stream:
        for line in stream:
            if marks.begun in line:
                is_open, awaited = True, set()
            elif marks.energy in line:
                frames, is_open, awaited = frames + 1, False, set(usual)
            elif marks.finished in line:
                is_open, awaited = False, set()
            elif marks.unconverged and marks.unconverged in line:
                failed.append(frames)
            for mark in marks.afterward:
                if mark in line:
                    usual.add(mark)
                    awaited.discard(mark)
    if is_open or awaited:
        complete = frames - bool(awaited)
        command = f"ase convert -i {kind} -n :{complete} {shlex.quote(str(path))} complete.extxyz"
        with errors_at(place_of(path, complete)):
            raise InputError(
                "the run is cut off before the end of this step's results"
                + f". To take the steps before it: {command}" * bool(complete)
            )
    if failed:
        warnings.warn(
            f"{path}, frame {failed[0]}: the electrons did not converge ({len(failed)} such steps in all)",
            stacklevel=2,
        )
