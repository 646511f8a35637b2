"""The restart file: NumPy's npz with no pickle, whose zip checksums show any damage."""

import hashlib
import io
import json
import zipfile
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.io.jsonio import encode

from mlpot import __version__
from mlpot.errors import InputError
from mlpot.files import write_atomically
from mlpot.simulation.md.records import Mark, RunFiles
from mlpot.simulation.md.settings import Settings

FORMAT_VERSION = 5


@dataclass(frozen=True)
class Checkpoint:
    """A run at one step, before that step's frame and row are written."""

    step: int
    settings: Settings
    potential: Any  # `Inputs.identity`
    dtypes: list[str]  # of each term
    structure: str  # `fingerprint` of the start
    trajectory_suffix: str
    marks: dict[str, Mark]  # how far the files of `Records` went
    random: dict[str, Any]  # the state of NumPy's generator
    state: dict[str, np.ndarray]  # of the atoms, the integrator and `UncertainFrames`
    # To tell whether a function's code, or a file that it reads, has changed since.
    energy: float
    forces: np.ndarray  # (atoms, 3) eV/Å
    departures: dict[str, str] = field(default_factory=dict)  # the warnings of `SurroundingsWatch`


def fingerprint(atoms: Atoms) -> str:
    """Of what a structure holds, so that its file may be written again."""
    digest = hashlib.sha256(encode([constraint.todict() for constraint in atoms.constraints]).encode())
    geometry = atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc
    for array in (*geometry, atoms.get_masses(), atoms.get_momenta(), atoms.get_initial_charges()):
        # Adding zero makes -0.0 the same as 0.0.
        digest.update((np.round(np.asarray(array, float), 10) + 0.0).astype("<f8").tobytes())
    return digest.hexdigest()


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    description = {each.name: getattr(checkpoint, each.name) for each in fields(checkpoint)}
    arrays = {"forces": description.pop("forces"), **description.pop("state")}
    description |= {"format_version": FORMAT_VERSION, "written_by": __version__}
    text = json.dumps(description, default=asdict)
    content = io.BytesIO()
    np.savez(content, mlpot_md=np.frombuffer(text.encode(), np.uint8), **arrays)
    write_atomically(path, content.getvalue())


def stored_run(files: RunFiles, *, restart: bool, overwrite: bool) -> Checkpoint | None:
    """What to go on from. A restart where no run has begun is none, so a queue's script can always ask."""
    if restart and files.restart.exists():
        return read_checkpoint(files.restart)
    for path in () if overwrite else files.existing():
        if restart:
            raise InputError(
                f"cannot continue, since there is no {files.restart}. --overwrite replaces {path}."
            )
        raise InputError(
            f"{path} exists: add --restart to continue that run or --overwrite to replace it, or give "
            "another --output"
        )
    return None


def read_checkpoint(path: Path) -> Checkpoint:
    content = io.BytesIO(path.read_bytes())
    try:
        with zipfile.ZipFile(content) as archive:
            # Read whole, since only then is a member's checksum compared.
            members = {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
        arrays = {name: np.load(io.BytesIO(data), allow_pickle=False) for name, data in members.items()}
        description = json.loads(arrays.pop("mlpot_md").tobytes())
        version = description.pop("format_version")
        if version <= FORMAT_VERSION:
            del description["written_by"]
            description["settings"] = Settings(**description["settings"])
            description["marks"] = {name: Mark(**mark) for name, mark in description["marks"].items()}
            return Checkpoint(**description, forces=arrays.pop("forces"), state=arrays)
    except (zipfile.BadZipFile, EOFError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a restart file of mlpot md, or is damaged ({error})") from error
    raise InputError(
        f"{path} has format version {version}, and this mlpot reads up to {FORMAT_VERSION}: upgrade mlpot"
    )
