"""What the readers share: opening files, numbers, elements and the places in messages."""

import bz2
import gzip
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from mlpot.data.options import as_list
from mlpot.errors import InputError

Records = Iterator[tuple[Atoms, int | None]]
Rows = list[tuple[int, list[str]]]  # each line's number and words
LeaveOut = Callable[[str, int], None]  # is told why a step gives no frame, and at which line it begins

# For formats whose program fixes the units.
ASE_UNITS = {"energy_unit": "eV", "length_unit": "Å", "forces_unit": "eV/Å", "stress_unit": "eV/Å³"}

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])(?:[dD](?=[-+]?\d+$)|(?=[-+]\d{3}$))")
_NUMBERS = {symbol.lower(): number for symbol, number in atomic_numbers.items() if number}


class PlacedError(InputError):
    """An error whose message already says where it arose."""


def place_of(path: Path, index: int, line: int | None = None) -> str:
    return f"{path}, frame {index}" + ("" if line is None else f" (line {line})")


@contextmanager
def errors_at(place: str | Path) -> Iterator[None]:
    """Turn what bad content raises into an error that begins with the innermost place."""
    try:
        yield
    except PlacedError:
        raise
    except (ValueError, OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise PlacedError(f"{place}: {getattr(error, 'strerror', None) or error}") from error


def plain_name(path: Path) -> Path:
    """The name without the suffix of its compression."""
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def natural_order(name: str) -> list[str | int]:
    """Puts run_2 before run_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def with_suffixes(path: Path) -> list[Path]:
    """The name as it is, and as each compression would make it."""
    return [path, *(path.with_name(path.name + suffix) for suffix in _OPENERS)]


def open_bytes(path: Path) -> IO[bytes]:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


def open_text(path: Path) -> IO[str]:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig", errors="replace")


@contextmanager
def uncompressed(path: Path) -> Iterator[Path]:
    """An absolute path to the plain content, for libraries that open files themselves."""
    if plain_name(path) == path:
        yield path.absolute()
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, plain_name(path).name)
        with open_bytes(path) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy


def rows_of(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and words of each line that is neither blank nor a comment."""
    with open_text(path) as stream:
        for number, line in enumerate(stream, 1):
            if (words := line.split()) and not words[0].startswith("#"):
                yield number, words


def read_blocks(path: Path, begin: str, end: str, parse: Callable[[Rows], Atoms]) -> Records:
    """The frames of a format that puts each between two keywords. `parse` gets all but the last line."""
    block: Rows = []
    index = 0
    for line, words in rows_of(path):
        keyword = words[0].lower()
        if not block and keyword != begin.lower():
            raise PlacedError(f"{place_of(path, index, line)}: expected {begin}, but found {words[0][:60]!r}")
        if block and keyword == begin.lower():
            break
        if keyword != end.lower():
            block.append((line, words))
            continue
        with errors_at(place_of(path, index, block[0][0])):
            atoms = parse(block)
        yield atoms, block[0][0]
        block, index = [], index + 1
    if block:
        raise PlacedError(f"{place_of(path, index, block[0][0])}: the frame is cut off before its {end}")


def real(word: str) -> float:
    """A number, also as Fortran writes it: 1.5D+00 or 1.5-100."""
    try:
        return float(word)
    except ValueError:
        return float(_FORTRAN_EXPONENT.sub("e", word))


def reals(words: Sequence[str], count: int, line: int) -> list[float]:
    """Exactly `count` numbers from one line."""
    if len(words) != count:
        raise InputError(f"line {line} has {len(words)} values where {count} are expected")
    try:
        return [real(word) for word in words]
    except ValueError as error:
        raise InputError(f"line {line}: {error}") from error


def atomic_number(symbol: str) -> int:
    try:
        return _NUMBERS[symbol.lower()]
    except KeyError:
        raise InputError(f"{symbol!r} is not the symbol of an element") from None


def symbol_in(kind: str) -> str:
    """Kinds of one element, such as the two spins of an antiferromagnet, are named Fe1 and Fe2 or Fe_up."""
    return re.sub(r"(?<=[A-Za-z])[\d_].*", "", kind)


def numbers_of_types(types: np.ndarray, elements: str | Sequence[str] | None, first: int = 0) -> np.ndarray:
    """Atomic numbers for type numbers that count from `first`."""
    symbols = as_list(elements or [])
    if types.min() < first or (types % 1).any():
        raise InputError(f"atom types must be whole numbers from {first} up")
    if types.max() - first >= len(symbols):
        raise InputError(
            f"the atoms have type numbers up to {types.max():.0f}, and {len(symbols) or 'no'} elements are "
            f'named. List them from type {first} on with the elements option, such as elements="O,H".'
        )
    numbers = [atomic_number(symbol_in(str(symbol))) for symbol in symbols]
    return np.array(numbers)[types.astype(int) - first]


def periodic_along(vectors: Sequence[Sequence[float]]) -> dict[str, Any]:
    """The `cell` and `pbc` arguments of Atoms, for up to three lattice vectors."""
    if len(vectors) > 3:
        raise InputError(f"there are {len(vectors)} lattice vectors")
    cell = np.zeros((3, 3))
    cell[: len(vectors)] = np.reshape(vectors, (-1, 3))
    return {"cell": cell, "pbc": cell.any(axis=1)}
