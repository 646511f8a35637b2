"""The reader of LAMMPS's embedded-atom tables: funcfl, setfl and Finnis-Sinclair setfl."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlpot.calculators.elements import ATOMIC_NUMBERS, SYMBOLS
from mlpot.calculators.potential_file import PotentialFile

# LAMMPS's pair style for each ending of a file's name.
STYLES = {".eam": "eam", ".alloy": "eam/alloy", ".fs": "eam/fs"}
# The funcfl tables were fitted with these rounded values, so more digits would be wrong.
HARTREE_TIMES_BOHR = 27.2 * 0.529
# The slopes at the knots take five points.
MINIMUM_POINTS = 5


@dataclass(frozen=True)
class EAMTables:
    """Functions on even grids that start at zero, in eV and Å."""

    elements: tuple[int, ...]  # atomic numbers, in the order of the tables
    embedding: np.ndarray  # (elements, density points): F(rho)
    density: np.ndarray  # (host, neighbor, distance points): what the neighbor adds to rho at the host
    pair_times_distance: np.ndarray  # (elements, elements, distance points): r phi(r)
    density_step: float
    distance_step: float
    maximum_density: float  # F goes on as a straight line from here
    cutoff: float


def read_eam(path: str | Path, style: str | None = None) -> EAMTables:
    """Read a file for the pair `style` "eam", "eam/alloy" or "eam/fs"; by default its name says which."""
    style = style or STYLES.get(Path(path).suffix.lower())
    if style not in STYLES.values():
        raise ValueError(
            f"{path}: set style to 'eam', 'eam/alloy' or 'eam/fs', "
            "or leave it out and end the file's name in .eam, .eam.alloy or .eam.fs"
        )
    file = PotentialFile(path, title_lines=1 if style == "eam" else 3)
    tables = _read_funcfl(file) if style == "eam" else _read_setfl(file, finnis_sinclair=style == "eam/fs")
    if not file.finished:
        file.words("the rest")
        raise file.error(f"there is more data than the header announces for the style {style!r}")
    return tables


def _read_funcfl(file: PotentialFile) -> EAMTables:
    number = file.integer(file.words("the atomic number")[0], "the atomic number", minimum=1)
    if number not in SYMBOLS:
        raise file.error(f"no element has the atomic number {number}")
    density_points, density_step, distance_points, distance_step, cutoff = _read_grids(file)
    # LAMMPS resamples funcfl onto a grid with the same step and one point fewer, which drops the last value.
    # It still starts the straight part of F at the end of the file's own grid.
    embedding = _read_table(file, density_points, "the embedding energy")[:-1]
    charge = _read_table(file, distance_points, "the effective charge")[:-1]
    density = _read_table(file, distance_points, "the density")[:-1]
    return EAMTables(
        elements=(number,),
        embedding=embedding[None],
        density=density[None, None],
        pair_times_distance=HARTREE_TIMES_BOHR * charge[None, None] ** 2,
        density_step=density_step,
        distance_step=distance_step,
        maximum_density=(density_points - 1) * density_step,
        cutoff=cutoff,
    )


def _read_setfl(file: PotentialFile, finnis_sinclair: bool) -> EAMTables:
    symbols = _read_symbols(file)
    density_points, density_step, distance_points, distance_step, cutoff = _read_grids(file)
    embedding, density_from = [], []
    for symbol in symbols:
        # Published files have wrong atomic numbers on this line, so the symbol counts, as in LAMMPS.
        header = file.words(f"the header of {symbol}")
        file.integer(header[0], f"the atomic number in the header of {symbol}", minimum=0)
        embedding.append(_read_table(file, density_points, f"the embedding energy of {symbol}"))
        what = f"the density of {symbol}"
        if finnis_sinclair:
            density_from.append([_read_table(file, distance_points, f"{what} at {host}") for host in symbols])
        else:
            density_from.append([_read_table(file, distance_points, what)] * len(symbols))
    pair = np.zeros((len(symbols), len(symbols), distance_points))
    for first, second in zip(*np.tril_indices(len(symbols)), strict=True):
        what = f"the {symbols[first]}-{symbols[second]} pair energy"
        pair[first, second] = pair[second, first] = _read_table(file, distance_points, what)
    return EAMTables(
        elements=tuple(ATOMIC_NUMBERS[symbol] for symbol in symbols),
        embedding=np.array(embedding),
        density=np.array(density_from).swapaxes(0, 1),
        pair_times_distance=pair,
        density_step=density_step,
        distance_step=distance_step,
        maximum_density=(density_points - 1) * density_step,
        cutoff=cutoff,
    )


def _read_symbols(file: PotentialFile) -> list[str]:
    first, *symbols = file.words("the list of elements")
    count = file.integer(first, "the number of elements", minimum=1)
    if count != len(symbols):
        raise file.error(f"expected {count} element names, found {len(symbols)}")
    for symbol in symbols:
        if symbol not in ATOMIC_NUMBERS:
            raise file.error(f"{symbol!r} is not a chemical symbol")
        if symbols.count(symbol) > 1:
            raise file.error(f"{symbol} is listed twice")
    return symbols


def _read_grids(file: PotentialFile) -> tuple[int, float, int, float, float]:
    words = file.words("the grid sizes")
    if len(words) < 5:
        raise file.error(f"expected the five values Nrho, drho, Nr, dr and cutoff, found {len(words)}")
    return (
        file.integer(words[0], "Nrho", MINIMUM_POINTS),
        file.positive(words[1], "drho"),
        file.integer(words[2], "Nr", MINIMUM_POINTS),
        file.positive(words[3], "dr"),
        file.positive(words[4], "the cutoff"),
    )


def _read_table(file: PotentialFile, points: int, what: str) -> np.ndarray:
    values: list[float] = []
    while len(values) < points:
        words = file.words(f"value {len(values) + 1} of {points} of {what}")
        values += [file.number(word, what) for word in words]
    if len(values) > points:
        raise file.error(f"{what} should have {points} values, but this line brings it to {len(values)}")
    return np.array(values)
