"""The pickle that LAMMPS requires. It holds where the model file is, and nothing of the model."""

import gc
import hashlib
import io
import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlpot.adapters.lammps import _from_pickle
from mlpot.errors import InputError
from mlpot.files import write_atomically

# Only a pickle that names elements needs the second.
FORMAT_VERSION = 2
# More than any such pickle has.
_LONGEST_BYTES = 65536


class _Pointer(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _from_pickle, (dict(self),)


def write_pointer(
    path: Path,
    model: Path,
    *,
    trust_code: bool,
    dtype: str | None,
    lifted_for: list[int] | None = None,
    left_out: Sequence[str] = (),
) -> None:
    """Write the pickle at `path`.

    Args:
        lifted_for: The atomic numbers for which the model's code must be lifted, if any must.
        left_out: The settings of its terms that LAMMPS's own styles supply.
    """
    pointer = _Pointer(
        format_version=1,
        model=str(model.resolve()),
        relative_model=os.path.relpath(model.parent.resolve() / model.name, path.resolve().parent),
        trust_code=trust_code,
        dtype=dtype,
    )
    if lifted_for is not None:
        pointer.update(format_version=FORMAT_VERSION, lifted_for=lifted_for)
    if left_out:
        pointer.update(left_out=list(left_out))
    # The same for the same pickle, so that writing that again leaves no backup.
    pointer["token"] = hashlib.sha256(repr(pointer).encode()).hexdigest()[:32]
    write_atomically(path, pickle.dumps(pointer, protocol=4), keep_earlier=True)


def follow(pointer: dict[str, Any]) -> Path:
    """The model file: where it was as seen from the pickle, or beside that, or where it was."""
    if pointer["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"the pickle has format version {pointer['format_version']}, and this mlpot reads up to "
            f"{FORMAT_VERSION}: upgrade mlpot, or run `mlpot lammps` again"
        )
    folder, relative = _folder_being_read(pointer["token"]), Path(pointer["relative_model"])
    places = [] if folder is None else [folder / relative, folder / relative.name]
    places = list(dict.fromkeys(place.resolve() for place in [*places, Path(pointer["model"])]))
    if (found := next((place for place in places if place.is_file()), None)) is None:
        raise InputError(
            f"cannot find the model file {' or '.join(map(str, places))}: "
            "keep it beside the pickle, or run `mlpot lammps` again"
        )
    return found


def _folder_being_read(token: str) -> Path | None:
    """A pickle is not told its own path. But it is an open file just now, and the one that has this token."""
    for stream in gc.get_objects():
        if type(stream) is io.BufferedReader and not stream.closed:
            with suppress(OSError, AttributeError):
                name = stream.name
                if isinstance(name, str) and os.path.isfile(name):
                    with open(name, "rb") as again:
                        if token.encode() in again.read(_LONGEST_BYTES):
                            return Path(name).resolve().parent
    return None
