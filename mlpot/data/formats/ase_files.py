"""Everything else that ASE reads. None of the readers that it offers by name unpickles."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.io.formats import ioformats

from mlpot.data.formats.common import ASE_UNITS, Records, errors_at, open_text, place_of, uncompressed
from mlpot.errors import InputError

# These hold whatever numbers a user put in. For the output of a program, ASE knows the units.
CONTAINERS = ("traj", "bundletrajectory")
_FULLY_OCCUPIED = 0.99
_UNCONVERGED = "the electrons did not converge in a step, and mlpot cannot leave it out of this format"
_OTHER_METHOD = "the energies of this method are not supported: ASE would give the ground state's SCF energy"
# What a program prints where ASE would go on to give a wrong label.
_PITFALLS = {
    "abinit-out": {r"was not enough SCF cycles to converge": _UNCONVERGED},
    "gamess-us-out": {r"SCF IS UNCONVERGED": _UNCONVERGED},
    "gamess-us-punch": {r"^E\(.*\)=\s+0\.0{8}": _UNCONVERGED, r"E\(MP2\)": _OTHER_METHOD},
    "gpaw-out": {r"Did not converge!": _UNCONVERGED},
    "nwchem-out": {r"Calculation failed to converge": _UNCONVERGED, r"TDDFT Gradient Module": _OTHER_METHOD},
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
            f"cannot be read as {kind} ({type(error).__name__}: {error}). This form of it is unsupported, "
            "or the file is incomplete. If it is of another kind, name that with the format option."
        ) from error


def expose_results(atoms: Atoms, calculator: object) -> Atoms:
    """The same `atoms`, with the calculator's labels where a text file would have them."""
    results = getattr(calculator, "results", {})
    atoms.info |= {key: results[key] for key in ("energy", "free_energy", "stress") if key in results}
    if "forces" in results:
        atoms.arrays["forces"] = results["forces"]
    atoms.calc = None
    return atoms


def read(path: Path, kind: str, for_labels: bool) -> Records:
    if for_labels and kind in _PITFALLS:
        _refuse_pitfalls(path, _PITFALLS[kind])
    for atoms in frames_of(path, kind):
        _make_definite(atoms, kind)
        if kind not in CONTAINERS:
            # A program's other energy is an extrapolation, of which the forces are not the derivatives.
            if "free_energy" in atoms.info:
                atoms.info.pop("energy", None)
            atoms.info |= ASE_UNITS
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
            yield expose_results(atoms, atoms.calc)


def _refuse_pitfalls(path: Path, pitfalls: dict[str, str]) -> None:
    with open_text(path) as stream:
        for number, line in enumerate(stream, 1):
            for pattern, problem in pitfalls.items():
                if re.search(pattern, line):
                    raise InputError(f"line {number}: {problem}")
