"""The relaxed structure, whether it is still the one that was given, and its properties at rest."""

from collections.abc import Iterator
from itertools import combinations_with_replacement

import numpy as np
from ase import Atoms, units
from ase.vibrations import VibrationsData
from phonopy import Phonopy
from phonopy.structure.atoms import PhonopyAtoms

from mlpot.core.derivatives import UNIT_STRAINS
from mlpot.errors import InputError
from mlpot.validation.structures import (
    Phase,
    bonds_of,
    deformed,
    first_of_each_element,
    kinds_of,
    low_planes,
    nearest_distances,
    repeated,
    repeats_for,
    shaken,
    slab_of,
    unit_cell,
    with_vacancy,
)
from mlpot.validation.subject import Check, Curve, Subject

# Relaxing may change the volume by this factor, the shape by this strain, and move the median atom by this
# share of its distance to its nearest. Atoms that come closer than the last share of that have collapsed.
_VOLUME_FACTOR, _SHEAR, _MOVE, _COLLAPSED = 1.3, 0.12, 0.25, 0.6
# In bond lengths.
_BROKEN = 1.3
_STRAIN, _DISPLACEMENT = 0.005, 0.01
# In Å, across a supercell and through a slab.
_WIDTH, _THICKNESS = 10.0, 12.0
# Larger cells would take thousands of calls.
_MOST_ATOMS, _MOST_DISPLACEMENTS = 300, 200
# Constants that symmetry makes equal to others: about a fourfold or sixfold axis, and then in a cube.
_AXIAL_TWINS = {"c22": "c11", "c23": "c13", "c55": "c44"}
_CUBIC_TWINS = {"c33": "c11", "c13": "c12", "c66": "c44"}
# In THz and in 1/cm: how far below zero differences and a finite supercell take a soft mode.
_SOFT_PHONON, _SOFT_VIBRATION = 0.15, 20.0
# From the `_sums` of the stiffnesses and of the compliances, Voigt's and Reuss's shear moduli.
_VOIGT_SHEAR, _REUSS_SHEAR = np.array([1, -1, 3]) / 15, np.array([4, -4, 3]) / 15


def check_relaxation(start: Atoms, end: Atoms, phase: Phase, pressure: float = 0.0) -> Iterator[Check]:
    """`end` is `start`, relaxed at a `pressure` in GPa, which may compress it by any amount."""
    before, after = nearest_distances(start), nearest_distances(end)
    around = "train on this structure, shaken and strained, and on the steps of this relaxation"
    # From the one cell to the other, less any turn.
    mapping = np.linalg.solve(start.cell, end.cell) if phase == "crystal" else np.eye(3)
    stretches = np.linalg.svd(mapping, compute_uv=False)
    volume, shear = stretches.prod(), abs(np.log(stretches) - np.log(stretches).mean()).max()
    moves = end.positions - start.positions @ mapping
    move = np.median(np.linalg.norm(moves - moves.mean(0), axis=1))
    first, second, lengths = bonds_of(start)
    changes = [
        np.linalg.norm(end.get_distance(i, j, mic=True, vector=True)) / length
        for i, j, length in zip(first, second, lengths, strict=True)
        if phase == "molecule"
    ]
    if (after < _COLLAPSED * before.min()).any():
        finding = f"atoms collapse to {after.min():.2f} Å apart, from {before.min():.2f}"
        yield Check("relaxation", "failed", finding, "train on compressed cells, or add a repulsive core")
    elif volume > _VOLUME_FACTOR or (volume < 1 / _VOLUME_FACTOR and pressure <= 0):
        yield Check("relaxation", "failed", f"the volume changes by {volume - 1:+.0%}", around)
    elif shear > _SHEAR:
        yield Check("relaxation", "failed", f"the cell shears by {shear:.0%}", around)
    elif phase in ("crystal", "slab") and move > _MOVE * np.median(before):
        yield Check("relaxation", "failed", f"most atoms leave their sites, by {move:.2f} Å or more", around)
    elif max(changes, default=0) > _BROKEN:
        i, j = first[np.argmax(changes)], second[np.argmax(changes)]
        finding = f"the bond of atoms {i} ({start.symbols[i]}) and {j} ({start.symbols[j]}) breaks"
        yield Check("relaxation", "failed", finding, around)
    else:
        change = f"the volume changes by {volume - 1:+z.1%}, and " * (not np.allclose(start.cell, end.cell))
        yield Check("relaxation", "passed", f"{change}the median atom moves by {move:.2f} Å")


def cohesion(subject: Subject, atoms: Atoms) -> None:
    energy = subject.results([atoms])[0].energy
    subject.properties["cohesive_energy"] = (subject.energy_apart(atoms) - energy) / len(atoms)


def lattice(subject: Subject, crystal: Atoms) -> None:
    """Of the conventional cell."""
    subject.properties["volume_per_atom"] = crystal.cell.volume / len(crystal)
    lengths = unit_cell(crystal).cell.lengths()
    for axis, length in zip("abc", lengths, strict=True):
        if axis == "a" or not np.isclose(length, lengths[0], rtol=1e-3):
            subject.properties[f"lattice_{axis}"] = length


def elasticity(subject: Subject, crystal: Atoms) -> None:
    """From the stress of strained cells with relaxed atoms, which any reference can give."""
    strained = [
        deformed(crystal, np.eye(3) + sign * _STRAIN * unit) for sign in (1, -1) for unit in UNIT_STRAINS
    ]
    stresses = np.array([atoms.get_stress() for atoms in subject.relaxed(strained, 3e-4, steps=60)])
    matrix = (stresses[:6] - stresses[6:]) / (2 * _STRAIN * units.GPa)
    matrix = (matrix + matrix.T) / 2
    subject.properties |= _distinct(matrix)
    if np.linalg.eigvalsh(matrix)[0] <= 0:
        subject.notes.append("the crystal is unstable under a small shear")
        return
    stiff, soft = (_sums(each) for each in (matrix, np.linalg.inv(matrix)))
    subject.properties["bulk_modulus"] = ((stiff[0] + 2 * stiff[1]) / 9 + 1 / (soft[0] + 2 * soft[1])) / 2
    subject.properties["shear_modulus"] = (stiff @ _VOIGT_SHEAR + 1 / (soft @ _REUSS_SHEAR)) / 2


def _distinct(matrix: np.ndarray) -> dict[str, float]:
    """The (6, 6) constants by name, less those that are zero or repeat another by symmetry."""
    least = 0.01 * matrix.diagonal().max()
    named = {
        f"c{row + 1}{column + 1}": matrix[row, column]
        for row, column in combinations_with_replacement(range(6), 2)
        if column < 3 or row == column or abs(matrix[row, column]) > least
    }
    for twins in (_AXIAL_TWINS, _CUBIC_TWINS):
        if any(abs(named[name] - named[twin]) > least for name, twin in twins.items()):
            break
        named = {name: value for name, value in named.items() if name not in twins}
    return named


def _sums(matrix: np.ndarray) -> np.ndarray:
    """Of the normal, the cross and the shear constants."""
    return np.array(
        [matrix.diagonal()[:3].sum(), np.triu(matrix[:3, :3], 1).sum(), matrix.diagonal()[3:].sum()]
    )


def phonons(subject: Subject, crystal: Atoms, like: Atoms) -> None:
    """Along the path of the crystal `like`, so that two potentials share it."""
    cell, like = (unit_cell(each, primitive=True) for each in (crystal, like))
    if len(cell) != len(like):
        like = cell
    repeats = repeats_for(like, _WIDTH, 1, _MOST_ATOMS)
    # Phonopy tells atoms apart by their symbols alone.
    names = [f"{symbol}{kind + 1}" for symbol, kind in zip(cell.symbols, kinds_of(cell), strict=True)]
    unit = PhonopyAtoms(
        symbols=names,
        cell=cell.cell.array,
        scaled_positions=cell.get_scaled_positions(),
        masses=cell.get_masses(),
    )
    phonon = Phonopy(unit, np.diag(repeats), primitive_matrix="P")
    phonon.generate_displacements(distance=_DISPLACEMENT, is_plusminus=True)
    if len(displaced := phonon.supercells_with_displacements or []) > _MOST_DISPLACEMENTS:
        raise InputError(f"with so little symmetry they would take {len(displaced):,} calls")
    whole = cell[np.repeat(np.arange(len(cell)), repeats.prod())]
    whole.cell, frames = phonon.supercell.cell, []
    for each in displaced:
        frames.append(whole.copy())
        frames[-1].positions = each.positions
    phonon.forces = np.array([results.forces for results in subject.results(frames)])
    phonon.produce_force_constants()
    phonon.symmetrize_force_constants()
    path = like.cell.bandpath(npoints=max(30, min(150, 1500 // len(cell))), eps=1e-3)
    phonon.run_qpoints(path.kpts)
    assert phonon.qpoints is not None
    frequencies, (places, ticks, labels) = phonon.qpoints.frequencies, path.get_linear_kpoint_axis()
    subject.curves.append(Curve("phonons", "", places, frequencies))
    subject.ticks = [(tick, label.replace("G", "Γ")) for tick, label in zip(ticks, labels, strict=True)]
    subject.properties |= {
        "lowest_phonon": round(frequencies.min(), 3) + 0.0,
        "highest_phonon": frequencies.max(),
    }
    if frequencies.min() < -_SOFT_PHONON:
        subject.notes.append("the crystal has imaginary phonons, so it is unstable at 0 K")


def vacancies(subject: Subject, crystal: Atoms, pressure: float = 0.0) -> None:
    """Enthalpies, at a `pressure` in GPa. The atom goes where it is bound as the crystal's mean atom is."""
    if len(crystal) > _MOST_ATOMS:
        raise InputError(f"the cell has more than {_MOST_ATOMS} atoms")
    whole, random = repeated(crystal, _WIDTH, 1, _MOST_ATOMS), np.random.default_rng(0)
    energy, found = subject.results([whole])[0].energy, {}
    enthalpy = (energy + pressure * units.GPa * whole.cell.volume) / len(whole)
    is_compound = len(set(whole.numbers)) > 1
    for site in (sites := first_of_each_element(whole)):
        # The ideal vacancy may be a shallow minimum of its own, as in Stillinger-Weber silicon.
        starts = [shaken(with_vacancy(whole, site, inward), 0.01, random) for inward in (0, 0.25)]
        ends = subject.relaxed(starts[: 1 if is_compound else 2], fmax=0.01)
        found[site] = min(atoms.get_potential_energy() for atoms in ends) - energy + enthalpy
        if is_compound:
            found[site] += subject.energy_apart(whole[[site]]) - subject.energy_apart(whole) / len(whole)
    shares = [np.mean(whole.numbers == whole.numbers[site]) for site in sites]
    subject.properties["vacancy_energy"] = np.dot(shares, list(found.values()))
    for site in sites * is_compound:
        subject.properties[f"vacancy_energy_{whole.symbols[site]}"] = found[site]
    if subject.properties["vacancy_energy"] < 0:
        subject.notes.append("the crystal gains energy from a vacancy")


def surfaces(subject: Subject, crystal: Atoms) -> None:
    slabs = {plane: slab_of(crystal, plane, _THICKNESS, subject.range) for plane in low_planes(crystal)}
    if not (slabs := {plane: slab for plane, slab in slabs.items() if len(slab) <= _MOST_ATOMS // 2}):
        raise InputError(f"each slab has more than {_MOST_ATOMS // 2} atoms")
    energy = subject.results([crystal])[0].energy / len(crystal)
    for plane, slab in zip(slabs, subject.relaxed(list(slabs.values()), fmax=0.01), strict=True):
        area = 2 * np.linalg.norm(np.cross(*slab.cell[:2]))
        excess = (slab.get_potential_energy() - len(slab) * energy) / area
        subject.properties["surface_energy_{}{}{}".format(*plane)] = excess * units.m**2 / units.J
        if excess < 0:
            subject.notes.append("the crystal gains energy from a ({}{}{}) surface".format(*plane))


def geometry(subject: Subject, molecule: Atoms, like: Atoms) -> None:
    """The mean length of each kind of bond that the molecule `like` has."""
    lengths: dict[str, list[float]] = {}
    for first, second, _ in zip(*bonds_of(like), strict=True):
        name = "_".join(sorted(like.symbols[index] for index in (first, second)))
        lengths.setdefault(name, []).append(molecule.get_distance(first, second))
    subject.properties |= {f"bond_length_{name}": float(np.mean(lengths[name])) for name in sorted(lengths)}
    arms = molecule.positions - molecule.positions.mean(0)
    subject.properties["radius_of_gyration"] = np.sqrt((arms**2).sum(1).mean())


def vibrations(subject: Subject, molecule: Atoms) -> None:
    size = 3 * len(molecule)
    if size > 3 * _MOST_DISPLACEMENTS:
        raise InputError(f"they would take {2 * size:,} calls")
    frames = [molecule.copy() for _ in range(2 * size)]
    for frame, move in zip(frames, np.r_[np.eye(size), -np.eye(size)], strict=True):
        frame.positions += _DISPLACEMENT / 2 * move.reshape(-1, 3)
    forces = np.array([results.forces.ravel() for results in subject.results(frames)])
    hessian = (forces[size:] - forces[:size]) / _DISPLACEMENT
    found = VibrationsData.from_2d(molecule, (hessian + hessian.T) / 2).get_frequencies()
    inertia = Atoms(molecule, pbc=False).get_moments_of_inertia()
    rigid = 5 if inertia[0] < 1e-4 * inertia[2] else 6
    # An imaginary one is given as negative.
    frequencies = np.sort((found.real - found.imag)[abs(found).argsort()[rigid:]])
    subject.curves.append(Curve("frequencies", "", np.arange(1, len(frequencies) + 1), frequencies))
    subject.properties |= {"lowest_frequency": frequencies[0], "highest_frequency": frequencies[-1]}
    subject.properties["zero_point_energy"] = frequencies.clip(min=0).sum() * units.invcm / 2
    if frequencies[0] < -_SOFT_VIBRATION:
        subject.notes.append("the molecule has an imaginary frequency, so it is at a saddle point")
