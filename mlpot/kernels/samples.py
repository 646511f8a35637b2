"""Made-up pairs and sites on which a kernel is compared, spread so as to take both sides of its masks."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from ase import Atoms

from mlpot.core.geometry import Structure
from mlpot.core.local import AtomEnvironment

_DISTANCES_PER_KIND = 512
# Of the cutoff.
_SHORTEST, _LONGEST = 0.1, 0.9993

# An element, and a class of charges: zero, or which side of zero and of each half-integer.
Kind = tuple[int, float]


def atoms_by_kind(numbers: np.ndarray, charges: np.ndarray) -> dict[Kind, np.ndarray]:
    """The charges that the atoms of each kind have."""
    classes = np.floor(2 * charges) + np.ceil(2 * charges)
    return {
        (int(number), float(each)): charges[(numbers == number) & (classes == each)]
        for number in np.flatnonzero(np.bincount(numbers))
        for each in np.unique(classes[numbers == number])
    }


def element_pairs(kinds: Iterable[tuple[Kind, Kind]]) -> list[tuple[int, int]]:
    """Of these pairs of kinds, each in both orders."""
    return sorted({(a[0], b[0]) for pair in kinds for a, b in (pair, pair[::-1])})


def pair_samples(
    pairs: Sequence[tuple[Kind, Kind]], charges: dict[Kind, np.ndarray], cutoff: float
) -> list[np.ndarray]:
    """Squared distances, the two numbers and the two charges, with each pair in both orders."""
    random = np.random.default_rng(0)
    distances = cutoff * np.linspace(_LONGEST, _SHORTEST, _DISTANCES_PER_KIND)
    # (pairs, distances, fact, atom)
    facts = np.empty((len(pairs), len(distances), 2, 2))
    for row, pair in zip(facts, pairs, strict=True):
        for atom, kind in enumerate(pair):
            row[:, 0, atom], row[:, 1, atom] = kind[0], random.choice(charges[kind], len(distances))
    facts[:, 1::2] = facts[:, 1::2, :, ::-1].copy()
    return [np.tile(distances**2, len(pairs)), *facts.reshape(-1, 4).T]


def made_up_cluster(elements: Sequence[int], spacing: float) -> Structure:
    """A shaken cube of atoms, with each element at least twice."""
    side, random = max(3, int(np.ceil(np.cbrt(2 * len(elements))))), np.random.default_rng(0)
    positions = spacing * (np.indices([side] * 3).reshape(3, -1).T + random.uniform(-0.1, 0.1, (side**3, 3)))
    return Structure.from_atoms(Atoms(random.permutation(np.resize(elements, side**3)), positions))


def made_up_site(count: int, elements: Sequence[int], cutoff: float) -> AtomEnvironment:
    """An atom of the first element, whose neighbors take the elements in turn."""
    random = np.random.default_rng(0)
    vectors = random.normal(size=(count, 3))
    vectors *= cutoff * random.uniform(0.7, 0.98, (count, 1)) / np.linalg.norm(vectors, axis=1, keepdims=True)
    return AtomEnvironment(vectors, int(elements[0]), np.resize(elements, count), 0.0, np.zeros(count))


def site_samples(
    atom: AtomEnvironment, pairs: Sequence[tuple[int, int]], cutoff: float, count: int, with_ladder: bool
) -> Iterator[AtomEnvironment]:
    """Sites with as many neighbors as `atom`, from itself, shaken, to bonds of any length at any angle.

    Args:
        pairs: The elements of a center and a neighbor. Each gets four sites at least.
        count: The least number of sites.
        with_ladder: Add a series in which every count of bonds is shorter than any given length.
    """
    size, count = len(atom.vectors), max(count, 4 * len(pairs))
    random, elements = np.random.default_rng(size), np.unique(pairs)
    lengths = np.linalg.norm(atom.vectors, axis=1) / cutoff
    # Together they leave no gap in the distances.
    spread = random.permutation(np.linspace(_SHORTEST, _LONGEST, count * size)).reshape(count, size)
    rungs = np.arange(-size, size + 1 if with_ladder and size else -size)[:, None] + np.arange(size)
    for k in range(count + len(rungs)):
        style, directions = sum(divmod(k, len(pairs))) % 4, random.normal(size=(size, 3))
        if k >= count:
            radii = _SHORTEST + (_LONGEST - _SHORTEST) * (rungs[k - count] + 0.4) / size
        elif style == 0:
            directions = atom.vectors + random.uniform(0.01, 0.3) * directions
            radii = lengths * random.uniform(0.7, 1.1) + random.normal(0, 0.01, size)
        else:
            radii = spread[k]
        if style == 3:
            # Angles near 0° and 180°.
            directions = random.choice([-1, 1], (size, 1)) * directions[:1] + directions * random.random() / 3
        margin = 0.002 * random.random(size)
        radii = cutoff * np.clip(radii, _SHORTEST + margin, _LONGEST - margin)
        # Half have one element for all their neighbors.
        center, neighbor = pairs[k % len(pairs)]
        numbers = np.where(
            random.random(size) < random.uniform(-1, 1), random.choice(elements, size), neighbor
        )
        vectors = directions * (radii / np.linalg.norm(directions, axis=1))[:, None]
        yield AtomEnvironment(vectors, center, numbers, 0.0, np.zeros(size))
