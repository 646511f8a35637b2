"""What kind of matter a structure is, and the cells, defects and fragments that are made from it."""

import warnings
from itertools import combinations_with_replacement
from typing import Literal

import numpy as np
import spglib
from ase import Atoms
from ase.build import surface
from ase.data import covalent_radii

from mlpot.core.geometry import Folded, Structure, widest_gaps
from mlpot.core.neighbors import pairs_within
from mlpot.errors import InputError
from mlpot.simulation.md.surroundings import BONDED, pieces_of

Phase = Literal["crystal", "liquid", "slab", "molecule"]

# In Å. No bulk solid has a gap as wide as the first. The second is left beside a slab or a fragment.
_VACUUM, _SEPARATION = 6.0, 12.0
# In Å: rounding in a file, and a crystal's thermal motion.
_SYMMETRY_TOLERANCE, _THERMAL_TOLERANCE = 1e-3, 0.3
# A cell with no more atoms cannot hold a liquid.
_FEWEST_FOR_LIQUID = 15
# Bragg peaks are sought between these wavenumbers in 1/Å.
_WAVENUMBERS = 1.0, 4.5
# A liquid's structure factor stays below this, and this share of its atoms, since a larger cell has more
# wave vectors to peak at by chance. That of a small hot crystal stays above the last share.
_LIQUID_PEAK, _LIQUID_SHARE, _CRYSTAL_SHARE = 20.0, 0.04, 0.55


def phase_of(atoms: Atoms) -> Phase:
    """A cluster counts as a molecule, a wire as a slab, and a glass as a liquid."""
    open_axes = open_axes_of(atoms)
    if open_axes.any():
        return "molecule" if open_axes.all() else "slab"
    if len(atoms) <= _FEWEST_FOR_LIQUID or _has_symmetry(atoms):
        return "crystal"
    atoms = _bare(atoms)
    # In a solid electrolyte, only some elements are on a lattice.
    lattices = [atoms, *(atoms[atoms.numbers == number] for number in np.unique(atoms.numbers))]
    return "crystal" if any(map(_has_bragg_peak, lattices)) else "liquid"


def _bare(atoms: Atoms) -> Atoms:
    """With no constraints, many of which ASE can neither repeat nor slice."""
    return Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)


def require_phase(atoms: Atoms, phase: Phase | None) -> None:
    if phase in ("crystal", "liquid") and not atoms.pbc.all():
        raise InputError(
            f"a {phase} needs a cell that is periodic in all directions, but pbc is {atoms.pbc.tolist()}"
        )


def open_axes_of(atoms: Atoms) -> np.ndarray:
    """(3,) True where it is not periodic, or has a vacuum."""
    if not atoms.pbc.any():
        return ~atoms.pbc
    return ~atoms.pbc | (widest_gaps(atoms.positions, atoms.cell.complete().array)[0] > _VACUUM)


def _has_symmetry(atoms: Atoms) -> bool:
    with warnings.catch_warnings(action="ignore"):
        found = spglib.get_symmetry(_spglib_cell(atoms, np.zeros(len(atoms), int)), _THERMAL_TOLERANCE)
    return found is not None and len(found["rotations"]) > 1


def _has_bragg_peak(atoms: Atoms) -> bool:
    folded = Folded.of(Structure.from_atoms(atoms))
    most = np.ceil(_WAVENUMBERS[1] * np.linalg.norm(folded.basis, axis=1) / (2 * np.pi)).astype(int)
    # The spectrum of a histogram, with bins fine enough to blur little.
    counts = np.histogramdd(folded.fractions % 1, 4 * most, [(0, 1)] * 3)[0]
    indices = np.stack(np.meshgrid(*(np.fft.fftfreq(n, 1 / n) for n in counts.shape), indexing="ij"), -1)
    wavenumbers = 2 * np.pi * np.linalg.norm(indices @ np.linalg.inv(folded.basis).T, axis=-1)
    within = (wavenumbers > _WAVENUMBERS[0]) & (wavenumbers < _WAVENUMBERS[1])
    peak = (abs(np.fft.fftn(counts)[within]) ** 2).max(initial=0) / len(atoms)
    return len(atoms) > _FEWEST_FOR_LIQUID and peak > min(
        _LIQUID_PEAK + _LIQUID_SHARE * len(atoms), _CRYSTAL_SHARE * len(atoms)
    )


def _spglib_cell(atoms: Atoms, kinds: np.ndarray) -> tuple:
    return atoms.cell.array, atoms.get_scaled_positions(), kinds


def at_rest(atoms: Atoms) -> Atoms:
    """A copy with no velocities, and in one piece if it lies across the edge of a box with a vacuum."""
    copy = atoms.copy()
    copy.arrays.pop("momenta", None)
    if (boxed := open_axes_of(copy) & copy.pbc).any():
        cell = copy.cell.complete().array
        copy.positions -= (widest_gaps(copy.positions, cell)[1] * boxed) @ cell
        copy.wrap(pbc=boxed)
    return copy


def kinds_of(atoms: Atoms) -> np.ndarray:
    """(atoms,) the index of the first atom that no calculator could tell from each."""
    columns = atoms.numbers, atoms.get_masses(), atoms.get_initial_charges(), atoms.get_tags()
    table = np.column_stack([*columns, atoms.get_initial_magnetic_moments()])
    _, firsts, kinds = np.unique(table, axis=0, return_index=True, return_inverse=True)
    return firsts[kinds.ravel()]


def unit_cell(crystal: Atoms, *, primitive: bool = False, tolerance: float = _SYMMETRY_TOLERANCE) -> Atoms:
    """The conventional or primitive cell, along the standard axes. With no symmetry, the cell as it is."""
    cell = _spglib_cell(crystal, kinds_of(crystal))
    with warnings.catch_warnings(action="ignore"):
        symmetry = spglib.get_symmetry(cell, tolerance)
        found = spglib.standardize_cell(cell, to_primitive=primitive, symprec=tolerance)
    if found is None or symmetry is None or len(symmetry["rotations"]) == 1:
        return crystal.copy()
    result = crystal[list(found[2])]
    result.set_cell(found[0])
    result.set_scaled_positions(found[1])
    return result


def repeated(atoms: Atoms, width: float, fewest: int, most: int) -> Atoms:
    """Until it is `width` Å across and has the `fewest` atoms, but not past the `most`, nor over a vacuum."""
    return atoms.repeat(repeats_for(atoms, width, fewest, most))


def repeats_for(atoms: Atoms, width: float, fewest: int, most: int) -> np.ndarray:
    counts = np.ones(3, int)
    widths = np.where(
        open_axes_of(atoms), np.inf, 1 / np.linalg.norm(np.linalg.inv(atoms.cell.complete()), axis=0)
    )
    while (least := (counts * widths).min()) < np.inf and (
        least < width or counts.prod() * len(atoms) < fewest
    ):
        # Equal axes grow together if they can, so that a cube stays one.
        choices = np.isclose(counts * widths, least, rtol=0.02), np.arange(3) == (counts * widths).argmin()
        fitting = [counts + grown for grown in choices if (counts + grown).prod() * len(atoms) <= most]
        if not fitting:
            break
        counts = fitting[0]
    return counts


def nearest_distances(atoms: Atoms) -> np.ndarray:
    """(atoms,) Å, and no more than `_VACUUM`."""
    first, second, distances = pairs_within(atoms, _VACUUM)
    nearest = np.full(len(atoms), _VACUUM)
    np.minimum.at(nearest, np.r_[first, second], np.r_[distances, distances])
    return nearest


def bonds_of(atoms: Atoms) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `pairs_within`, by covalent radii."""
    radii = BONDED * covalent_radii[atoms.numbers]
    first, second, distances = pairs_within(atoms, 2 * radii.max())
    bonded = distances < radii[first] + radii[second]
    return first[bonded], second[bonded], distances[bonded]


def is_molecular(atoms: Atoms) -> bool:
    """Whether bonds join its atoms into separate molecules, as in water, and not into one network."""
    # In a doubled cell a molecule has copies, and a chain or a network grows.
    sizes = []
    for cell in (atoms, _bare(atoms).repeat(1 + atoms.pbc)):
        first, second, _ = bonds_of(cell)
        sizes.append(np.bincount(pieces_of(first, second, len(cell))).max())
    return bool(1 < sizes[0] == sizes[1])


def deformed(atoms: Atoms, deformation: float | np.ndarray) -> Atoms:
    """A copy, scaled by a number or by a (3, 3) matrix."""
    copy, matrix = atoms.copy(), np.eye(3) * deformation if np.ndim(deformation) == 0 else deformation
    copy.positions, copy.cell = atoms.positions @ matrix, atoms.cell.array @ matrix
    return copy


def shaken(atoms: Atoms, amplitude: float, random: np.random.Generator) -> Atoms:
    """A copy with each coordinate moved by about `amplitude` Å, within its constraints."""
    copy = atoms.copy()
    copy.set_positions(atoms.positions + random.normal(0, amplitude, (len(atoms), 3)))
    return copy


def first_of_each_element(atoms: Atoms) -> list[int]:
    return np.unique(atoms.numbers, return_index=True)[1].tolist()


def element_pairs(atoms: Atoms) -> list[tuple[int, int]]:
    """As indices of atoms."""
    return list(combinations_with_replacement(first_of_each_element(atoms), 2))


def fragment(atoms: Atoms, indices: tuple[int, ...], distance: float = 0.0, reach: float = 0.0) -> Atoms:
    """One of the `atoms` alone, or two of them `distance` Å apart, beyond the `reach` of any other.

    It is in a periodic box if they are, since their calculator may know nothing else.
    """
    part = Atoms(pbc=atoms.pbc.any())
    part.arrays = {name: array[list(indices)] for name, array in atoms.arrays.items()}
    # Off the axes, and twice the reach across, for code that takes the nearest image.
    edge = max(_SEPARATION + distance, 2 * reach + 1)
    part.positions = edge / 2 + np.outer([-0.5, 0.5][: len(indices)], [0.48, 0.6, 0.64]) * distance
    part.cell = np.eye(3) * edge * (atoms.cell.rank > 0)
    return part


def with_vacancy(crystal: Atoms, site: int, inward: float = 0.0) -> Atoms:
    """The nearest neighbors of the empty `site` are moved toward it by the share `inward`."""
    vectors = crystal.get_distances(site, range(len(crystal)), mic=True, vector=True)
    distances = np.linalg.norm(vectors, axis=1)
    copy = crystal.copy()
    copy.positions -= inward * vectors * (distances < 1.15 * np.delete(distances, site).min())[:, None]
    del copy[site]
    return copy


def slab_of(crystal: Atoms, plane: tuple[int, int, int], thickness: float, reach: float = 0.0) -> Atoms:
    """At least `thickness` Å, cut where the planes are furthest apart, and periodic over a vacuum."""
    layer = surface(crystal, plane, 1, periodic=True)
    height = crystal.cell.volume / np.linalg.norm(np.cross(*layer.cell[:2]))
    layers = int(np.ceil(thickness / height))
    # Of a thicker slab, whole layers are kept from that gap on.
    slab = surface(crystal, plane, layers + 2, periodic=True)
    gap = widest_gaps(slab.positions, np.diag([1.0, 1.0, height]))[1][2] % 1 * height
    slab = slab[(slab.positions[:, 2] > gap) & (slab.positions[:, 2] < gap + layers * height)]
    slab.center(vacuum=max(_SEPARATION, reach + 1) / 2, axis=2)
    slab.pbc, slab.info = True, {}
    return slab


def low_planes(crystal: Atoms) -> list[tuple[int, int, int]]:
    """Miller indices for its conventional cell, the likeliest surface first."""
    is_cubic = np.allclose(crystal.cell.cellpar(), [crystal.cell.lengths().mean()] * 3 + [90] * 3, rtol=0.02)
    return [(1, 1, 1) if is_cubic else (0, 0, 1), (1, 0, 0), (1, 1, 0)]
