"""Many-body energies as people write them, for whole structures. The parameters are made up."""

import math
from collections import defaultdict
from itertools import combinations, product

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist, squareform

METALS = {"Cu": (0.0855, 1.224, 2.556), "Ag": (0.1028, 1.178, 2.889), "Au": (0.2061, 1.790, 2.884)}


def fade(r, end=4.5):
    return np.where(r < end, (1 - (r / end) ** 2) ** 3, 0.0)


def second_moment(positions, box, repulsion=0.17, hopping=1.2, end=4.5):
    d = positions[:, None] - positions[None]
    d -= box * np.round(d / box)
    r = np.sqrt((d**2).sum(-1)) + 100 * np.eye(len(positions))
    density = (hopping**2 * np.exp(-4.5 * (r / 2.55 - 1)) * fade(r, end)).sum(1)
    return repulsion * (np.exp(-11 * (r / 2.55 - 1)) * fade(r, end)).sum(1) - np.sqrt(density)


def alloy_in_loops(positions, symbols):
    total, density = 0.0, [0.0] * len(positions)
    for i in range(len(positions)):
        for j in range(i + 1, len(positions)):
            a, xi, r0 = ((x + y) / 2 for x, y in zip(METALS[symbols[i]], METALS[symbols[j]], strict=True))
            r = np.linalg.norm(positions[i] - positions[j])
            if r < 1.6 * r0:
                total += 2 * a * (math.exp(-11 * (r / r0 - 1)) - math.exp(-6.6))
                share = xi**2 * (math.exp(-4.5 * (r / r0 - 1)) - math.exp(-2.7))
                density[i] += share
                density[j] += share
    return total - sum(math.sqrt(each) for each in density)


def with_no_cutoff(positions):
    r = squareform(pdist(positions))
    np.fill_diagonal(r, np.inf)
    return 0.012 * (0.5 * np.sum((3.6 / r) ** 9) - 39.4 * np.sqrt(np.sum((3.6 / r) ** 6, axis=1)).sum())


def angles_in_loops(positions, cell):
    inverse, count, total = np.linalg.inv(cell), len(positions), 0.0

    def bond(i, j):
        s = (positions[j] - positions[i]) @ inverse
        d = (s - np.rint(s)) @ cell
        return d, math.sqrt(d @ d)

    for i in range(count):
        for j in range(count):
            if j == i:
                continue
            u, a = bond(i, j)
            if a >= 3.7:
                continue
            total += 7.6 * (11.6 / a**4 - 1) * math.exp(2.1 / (a - 3.7))
            for k in range(j + 1, count):
                if k != i:
                    v, b = bond(i, k)
                    if b < 3.7:
                        total += (
                            45 * math.exp(2.5 / (a - 3.7) + 2.5 / (b - 3.7)) * (u @ v / (a * b) + 1 / 3) ** 2
                        )
    return total


def angles_by_the_law_of_cosines(positions):
    r = squareform(pdist(positions)) + 50 * np.eye(len(positions))
    weight = fade(r, 3.6)
    a, b, c = r[:, :, None], r[:, None, :], r[None]
    unlike = 1 - np.eye(len(positions))
    bend = ((a**2 + b**2 - c**2) / (2 * a * b) + 0.3) ** 2 * unlike
    return np.sum(weight * (40 / r**4 - 3)) + np.einsum("ij,ik,ijk->", weight, weight, bend)


def bond_order_by_the_law_of_cosines(positions):
    r, unlike = distances(positions), 1 - np.eye(len(positions))
    a, b, c = r[:, :, None], r[:, None, :], r[None]
    others = np.sum(fade(b, 3.6) * (1 + ((a**2 + b**2 - c**2) / (2 * a * b)) ** 2) * unlike, axis=2)
    return -np.sum(fade(r, 3.6) / np.sqrt(1 + others))


def mean_bond_order(positions):
    d = positions[None] - positions[:, None]
    r = np.sqrt((d**2).sum(-1) + 900 * np.eye(len(positions)))
    unit, weight = d / r[..., None], fade(r, 3.6)
    cosines = np.einsum("ijx,ikx->ijk", unit, unit)
    others = (weight[:, None, :] * (1 + (cosines + 0.4) ** 2) * (1 - np.eye(len(positions)))).sum(2)
    order = (1 + others) ** -0.5
    i, j = np.triu_indices(len(positions), 1)
    mean = (order[i, j] + order[j, i]) / 2
    return np.sum(weight[i, j] * (900 * np.exp(-2.5 * r[i, j]) - mean * 200 * np.exp(-1.3 * r[i, j])))


def counts_other_bonds(positions):
    """Each bond is weakened by the others of its atom, whatever their angle."""
    r = squareform(pdist(positions)) + 50 * np.eye(len(positions))
    weight, total = fade(r, 3.8), 0.0
    for i, j in zip(*np.nonzero(1 - np.eye(len(positions))), strict=True):
        total -= weight[i, j] / np.sqrt(1 + np.delete(weight[i], j).sum())
    return total


def dipoles(positions, numbers):
    d = positions[None] - positions[:, None]
    r = np.sqrt((d**2).sum(-1) + 900 * np.eye(len(positions)))
    moments = ((numbers / 40 * fade(r))[..., None] * d).sum(1)
    return 0.5 * (moments**2).sum(1) - 0.01 * numbers


def two_hops(positions):
    weight = fade(squareform(pdist(positions)) + 50 * np.eye(len(positions)))
    return np.sum(np.sqrt(1 + weight @ np.sqrt(1 + weight.sum(1))))


def root_of_the_total(positions):
    return -np.sqrt(1 + fade(pdist(positions)).sum())


def first_atom_apart(positions, box):
    return second_moment(positions, box) * np.where(np.arange(len(positions)) == 0, 1.1, 1.0)


def seventh_atom_apart(positions, box):
    return second_moment(positions, box) * np.where(np.arange(len(positions)) == 6, 1.0001, 1.0)


def six_nearest(positions):
    r = np.sort(squareform(pdist(positions)) + 50 * np.eye(len(positions)), axis=1)[:, :6]
    return -np.sqrt(fade(r).sum(1) + 0.1).sum()


def in_a_field(positions, box):
    return second_moment(positions, box) + 1e-3 * positions[:, 2]


def with_a_tail(positions, box):
    return second_moment(positions, box).sum() - 5 * len(positions) ** 2 / np.prod(box)


def with_charges(positions, box, charges):
    return second_moment(positions, box) * (1 + charges)


def above_a_distant_wall(positions, box):
    return second_moment(positions, box) + np.minimum(positions[:, 2] + 500, 0) ** 2


def cut_at_half_the_box(positions, box):
    return second_moment(positions, box, end=min(4.5, float(box[0]) / 2))


def stretched_pairs(positions):
    """It depends on the bonds' directions, and has a constant for each atom."""
    r = pdist(positions)
    return np.sum(fade(r) * np.exp(-pdist(positions * [1, 1, 2]))) + 0.1 * len(positions)


def needs_neighbors(positions):
    density = fade(squareform(pdist(positions)) + 50 * np.eye(len(positions))).sum(1)
    return np.sum(density * np.log(density))


def distances(positions):
    return squareform(pdist(positions)) + 50 * np.eye(len(positions))


def linear_at_high_density(positions):
    """Three neighbors cannot reach the bend."""
    density = np.minimum(fade(distances(positions)), 0.5).sum(1)
    return np.where(density < 2.0, -(density**2), 4 - 4 * density)


def keeps_sixty_neighbors(positions):
    weight = fade(distances(positions))
    return sum(-np.sqrt(0.1 + row[np.flatnonzero(row)[:60]].sum()) for row in weight)


def angles_from_a_short_list(positions):
    total, bonds = 0.0, [[] for _ in positions]
    for i, j in KDTree(positions).query_pairs(5.0):
        vector = positions[j] - positions[i]
        r = np.linalg.norm(vector)
        total += (5 - r) ** 3
        if r < 3.0:
            bonds[i].append((vector, r))
            bonds[j].append((-vector, r))
    for own in bonds:
        for (u, a), (v, b) in combinations(own, 2):
            total += ((3 - a) * (3 - b)) ** 3 * (u @ v / (a * b) + 0.3) ** 2
    return total


def in_bins(positions):
    bins, density = defaultdict(list), np.full(len(positions), 0.1)
    for index, position in enumerate(positions):
        bins[tuple(np.floor(position / 4.5).astype(int))].append(index)
    for place, members in list(bins.items()):
        for step in product([-1, 0, 1], repeat=3):
            for i, j in product(members, bins.get(tuple(np.add(place, step)), [])):
                if i != j:
                    density[i] += fade(np.linalg.norm(positions[i] - positions[j]))
    return -np.sqrt(density)
