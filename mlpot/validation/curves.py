"""Energies along two paths from crushed to free atoms: of each dimer, and of the whole structure."""

from collections.abc import Iterator, Sequence

import numpy as np
from ase import Atoms
from scipy.signal import find_peaks

from mlpot.errors import InputError, MLPotError
from mlpot.serving.batching import Found
from mlpot.validation.structures import deformed, element_pairs, fragment, nearest_distances
from mlpot.validation.subject import Check, Curve, Subject, is_nan

# In Å. Some of Buckingham's holes open only below 0.5.
_CLOSEST, _SPACING = 0.1, 0.1
# A wall is at least so many depths of the well high, and so many eV.
_WALL_DEPTHS, _LEAST_WALL = 2.0, 1.0
# In eV. No atom gets so far up the wall, or could stay there.
_FAR_UP = 10.0
# A step counts from this share of the well's depth, but not below rounding: in eV, and as a share of the
# energy there. Halving an interval so often leaves nothing of a smooth curve's error.
_JUMP_SHARE, _LEAST_JUMP, _ROUNDING, _HALVINGS = 1e-3, 5e-5, 1e-4, 12
# A barrier on the way out counts from this share of the binding, plus so many eV for a dimer. True dimers
# have small ones where their spin or their charges change.
_HUMP_SHARE, _DIMER_HUMP = 0.25, 0.5
# A bond pulls hardest soon beyond its length. Late is further by this share of it, and by so many Å, which
# allows for hydrogen's short bonds. In eV/Å: EMT's aluminium is sound, and pulls with 2.1 at its cutoff.
_LATE, _LEAST_LATE, _STRONG_PULL = 0.6, 1.3, 3.0
_SMALLEST_SCALE = 0.7
# In eV/atom: the fall under compression that counts where there are no free atoms to measure the binding by.
_LEAST_FALL = 0.1
_FREE_ATOM_DATA = "train on free atoms, and on dimers and expanded cells all the way out to the cutoff"
_CORE = "add a repulsive core such as ZBL's, or train on dimers and cells that are compressed further"


def _along_dimer(
    subject: Subject, atoms: Atoms, pair: tuple[int, int], distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[Found]]:
    """The energy above the free atoms in eV and its slope in eV/Å, NaN if a call fails; and each call."""
    apart = subject.energy_apart(fragment(atoms, pair, 1.0))
    dimers = [fragment(atoms, pair, distance, subject.range) for distance in distances]
    rows, calls = np.full((len(dimers), 2), np.nan), subject.scan(dimers)
    for row, dimer, found in zip(rows, dimers, calls, strict=True):
        if not isinstance(found, MLPotError):
            bond = dimer.positions[1] - dimer.positions[0]
            row[:] = found.energy - apart, -found.forces[1] @ bond / np.linalg.norm(bond)
    return rows[:, 0], rows[:, 1], calls


def _gaps(calls: Sequence[Found], is_wall: np.ndarray) -> dict[int, MLPotError]:
    """The calls that fail beyond the last point of the wall. No atom gets behind that."""
    first = np.flatnonzero(is_wall).max(initial=0)
    return {k: found for k, found in enumerate(calls) if k >= first and isinstance(found, MLPotError)}


def _name_of(atoms: Atoms, pair: tuple[int, int]) -> str:
    return "-".join(atoms.symbols[index] for index in pair)


def draw_dimers(subject: Subject, atoms: Atoms, like: Subject) -> None:
    """Those of a reference, with few calls."""
    bond = nearest_distances(atoms).min()
    distances = np.geomspace(0.6 * bond, min(like.range, max(7.0, 2 * bond)), 24)
    for pair in element_pairs(atoms):
        energies = _along_dimer(subject, atoms, pair, distances)[0]
        subject.curves.append(Curve("dimers", _name_of(atoms, pair), distances, energies))


def check_dimers(subject: Subject, atoms: Atoms) -> Iterator[Check]:
    sound, refused, has_failed = [], {}, False
    for pair in element_pairs(atoms):
        name = _name_of(atoms, pair)
        try:
            failures = list(_faults_of_dimer(subject, atoms, pair))
        except InputError as error:
            if not is_nan(error):
                refused[name] = error
                continue
            failures = [Check.of_nan("dimers", error)]
        yield from (each._replace(finding=f"{name} {each.finding}") for each in failures)
        sound += [] if failures else [name]
        has_failed |= bool(failures)
    if refused:
        yield Check("dimers", "skipped", f"{', '.join(refused)}: {next(iter(refused.values()))}")
    if sound and not has_failed:
        names = ", ".join(sound) if len(sound) < 7 else f"{len(sound)} pairs"
        yield Check("dimers", "passed", f"smooth, with a wall and no hole, for {names}")


def _faults_of_dimer(subject: Subject, atoms: Atoms, pair: tuple[int, int]) -> Iterator[Check]:
    """Raises if the potential takes no such dimer."""
    distances = np.arange(_CLOSEST, subject.range + 5 * _SPACING, _SPACING) + 0.003
    energies, slopes, calls = _along_dimer(subject, atoms, pair, distances)
    if (known := np.isfinite(energies)).sum() < len(known) / 10:
        raise [found for found in calls if isinstance(found, MLPotError)][-1]
    subject.curves.append(Curve("dimers", _name_of(atoms, pair), distances, energies))
    curve = distances[known], energies[known], slopes[known]
    if gaps := _gaps(calls, energies >= _least_wall(_well(curve[1])[1])):
        first, error = max(gaps.items(), key=lambda gap: is_nan(gap[1]))
        finding = f"has no energy at {distances[first]:.2f} Å: {error}"
        # A self-consistent loop often fails for a stretched dimer, which says nothing of other structures.
        if subject.predict.is_slow and not is_nan(error):
            subject.notes.append(f"{_name_of(atoms, pair)} {finding}")
        else:
            yield Check.of_nan("dimers", finding)
            return
    for finding, remedy in (*_faults_of_shape(*curve), *_jumps(subject, atoms, pair, *curve)):
        yield Check("dimers", "failed", finding, remedy)


def _least_wall(depth: float) -> float:
    return max(_WALL_DEPTHS * depth, _LEAST_WALL)


def _well(energies: np.ndarray) -> tuple[int, float]:
    """The top of the wall, and the depth in eV of the well outside it."""
    peaks = [index for index in find_peaks(energies)[0] if energies[index] > 0]
    top = max([0, *peaks], key=energies.__getitem__)
    return top, max(0.0, -energies[top:].min())


def _faults_of_shape(r: np.ndarray, energies: np.ndarray, slopes: np.ndarray) -> Iterator[tuple[str, str]]:
    top, depth = _well(energies)
    if energies.argmin() == 0 and energies[0] < -_LEAST_WALL and not top:
        yield f"has a hole: toward {r[0]:.1f} Å its energy falls to {energies[0]:.3g} eV, with no wall", _CORE
        return
    if energies[: top + 1].min() < -depth - _LEAST_WALL:
        fall = f"falls to {energies[: top + 1].min():.3g} eV"
        behind = f"behind a barrier of {energies[top]:.3g} eV at {r[top]:.2f} Å"
        yield f"has a hole: toward {r[0]:.1f} Å its energy {fall}, {behind}", _CORE
    # Cations that only repel each other through their charges have no wall, and need none.
    elif energies[top] < _least_wall(depth) and abs(energies).max() > _LEAST_JUMP:
        yield f"has no wall: its energy rises to {energies[top]:.3g} eV at most", _CORE
    r, energies, slopes = r[top:], energies[top:], slopes[top:]
    peaks, shapes = find_peaks(energies, prominence=_DIMER_HUMP + _HUMP_SHARE * depth)
    if (heights := shapes["prominences"] * (energies[shapes["left_bases"]] < _FAR_UP)).any():
        remedy = "train on free atoms, on dimers on either side of it, and on expanded cells"
        yield f"has a barrier of {heights.max():.2g} eV at {r[peaks[heights.argmax()]]:.2f} Å", remedy
    bond, hardest = r[energies.argmin()], slopes.argmax()
    if slopes[hardest] > _STRONG_PULL and r[hardest] > bond + max(_LATE * bond, _LEAST_LATE):
        pull = f"pulls hardest, with {slopes[hardest]:.2g} eV/Å, at {r[hardest]:.2f} Å"
        yield f"{pull}, far beyond its bond of {bond:.2f} Å", _FREE_ATOM_DATA


def _jumps(
    subject: Subject, atoms: Atoms, pair: tuple[int, int], *curve: np.ndarray
) -> Iterator[tuple[str, str]]:
    """Where the energy changes by more than its slope explains, however short the interval."""
    top, depth = _well(curve[1])
    points = np.array(curve)[:, top:]
    # Each is (3, intervals): the distance, the energy and the slope at one end.
    left, right = points[:, :-1], points[:, 1:]

    def unexplained(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        steps = right[1] - left[1] - (right[0] - left[0]) * (left[2] + right[2]) / 2
        least = max(_JUMP_SHARE * depth, _LEAST_JUMP) + _ROUNDING * abs(left[1])
        return np.where((abs(steps) > least) & (right[1] < _FAR_UP), steps, 0)

    for _ in range(_HALVINGS):
        if not (suspect := unexplained(left, right) != 0).any():
            return
        left, right = left[:, suspect], right[:, suspect]
        middle = np.vstack([r := (left[0] + right[0]) / 2, *_along_dimer(subject, atoms, pair, r)[:2]])
        is_left = abs(unexplained(left, middle)) > abs(unexplained(middle, right))
        left, right = np.where(is_left, left, middle), np.where(is_left, middle, right)
    steps = unexplained(left, right)
    # A self-consistent loop may change a stretched dimer's state. Beyond a cutoff, there is no force at all.
    is_fault = (right[2] == 0) | (not subject.predict.is_slow)
    if (changes := steps * ~is_fault).any():
        place = right[0, abs(changes).argmax()]
        subject.notes.append(f"{_name_of(atoms, pair)} jumps by {abs(changes).max():.2g} eV at {place:.2f} Å")
    if (steps := steps * is_fault).any():
        worst = abs(steps).argmax()
        remedy = "let it go smoothly to zero at its cutoff, or wrap it with shift=True"
        yield f"jumps by {1000 * steps[worst]:.3g} meV at {right[0, worst]:.2f} Å", remedy


def _scaled(atoms: Atoms, reach: float, points: int) -> tuple[np.ndarray, list[Atoms]]:
    """Volumes over that of `atoms`, one among them, until atoms are `reach` Å apart; and the frames."""
    largest = max(2.0, 1.02 * min(reach, 8.0) / nearest_distances(atoms).min())
    scales = np.unique(np.r_[np.linspace(_SMALLEST_SCALE, 1, points // 3), np.geomspace(1, largest, points)])
    return scales**3, [deformed(atoms, scale) for scale in scales]


def draw_volume_curve(subject: Subject, atoms: Atoms, like: Subject) -> None:
    """That of a reference, with few calls."""
    apart, (volumes, frames) = subject.energy_apart(atoms), _scaled(atoms, like.range, 18)
    subject.curves.append(Curve("volume", "", volumes, (subject.energies(frames) - apart) / len(atoms)))


def check_volume_curve(subject: Subject, atoms: Atoms, is_compressed: bool = False) -> Iterator[Check]:
    """Of the relaxed `atoms`, which a pressure may hold far from their best volume."""
    volumes, frames = _scaled(atoms, subject.range, 48)
    calls = subject.scan(frames)
    energies = np.array([np.nan if isinstance(x, MLPotError) else x.energy for x in calls]) / len(atoms)
    try:
        apart = subject.energy_apart(atoms) / len(atoms)
    except InputError:
        apart = None
    # A wall as high as the free atoms are.
    is_wall = (volumes < 1) & (energies > (energies[volumes == 1] + _LEAST_WALL if apart is None else apart))
    for index, error in _gaps(calls, is_wall).items():
        if is_nan(error):
            yield Check.of_nan("volume curve", f"at {volumes[index]:.0%} of its volume, {error}")
            return
    known = np.isfinite(energies)
    if not known[volumes < 0.8].any() or not known[volumes >= 1].any():
        raise next(found for found in calls if isinstance(found, MLPotError))
    if apart is None:
        faults = list(_falls_inward(volumes[known], energies[known], _LEAST_FALL))
        finding = f"no hole down to {volumes[known][0]:.0%} of the volume. It takes no free atoms"
    else:
        subject.curves.append(Curve("volume", "", volumes, energies - apart))
        faults = _faults_of_well(volumes[known], energies[known] - apart, is_compressed)
        end = "free atoms" if known[-1] else f"{volumes[known][-1]:.2g} times it, beyond which calls fail"
        finding = f"one well from {volumes[known][0]:.0%} of the volume to {end}"
    for fault in faults:
        yield Check("volume curve", "failed", *fault)
    if not faults:
        yield Check("volume curve", "passed", finding)


def _falls_inward(volumes: np.ndarray, energies: np.ndarray, noticeable: float) -> Iterator[tuple[str, str]]:
    inward = energies[volumes <= 1]
    # From each compressed state, the deepest fall on the way further in.
    falls = inward - np.minimum.accumulate(inward)
    if falls.max() > noticeable:
        where = f"below {volumes[falls.argmax()]:.0%} of its volume"
        yield f"{where} the energy falls by {falls.max():.3g} eV/atom", _CORE


def _faults_of_well(volumes: np.ndarray, energies: np.ndarray, is_compressed: bool) -> list[tuple[str, str]]:
    """`energies` are in eV/atom above the free atoms."""
    own = abs(volumes - 1).argmin()
    # A liquid's frame may be a little off its best volume.
    best = np.where(abs(np.log(volumes)) < 0.3, energies, np.inf).argmin()
    while is_compressed and best + 1 < len(energies) and energies[best + 1] < energies[best]:
        best += 1
    binding = -energies[best]
    faults = list(_falls_inward(volumes, energies, noticeable := _HUMP_SHARE * abs(binding)))
    if binding <= 0:
        faults += [
            (f"the structure is not bound, but {abs(binding):.3g} eV/atom above free atoms", _FREE_ATOM_DATA)
        ]
    # Free atoms are the curve's true end, wherever it stops.
    outward = np.r_[energies[own:], max(0.0, energies[-1])]
    falls = outward - np.minimum.accumulate(outward[::-1])[::-1]
    if falls[outward.argmin() :].max() > noticeable:
        top = outward.argmin() + falls[outward.argmin() :].argmax()
        barrier = f"a barrier of {falls[top]:.3g} eV/atom at {volumes[own + top]:.1f} times its volume"
        faults += [
            (f"the structure is bound by {binding:.3g} eV/atom, but held by {barrier}", _FREE_ATOM_DATA)
        ]
    if -outward.min() > binding + noticeable:
        place = volumes[own:][min(outward.argmin(), len(outward) - 2)]
        faults += [(f"it is bound more strongly at {place:.1f} times its volume", _FREE_ATOM_DATA)]
    return faults
