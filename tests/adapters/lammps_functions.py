"""NumPy functions for the LAMMPS tests, in a module that is quick for each rank to import."""

import numpy as np


def embedded(vectors, number, neighbor_numbers):
    distances = np.linalg.norm(vectors, axis=1)
    return -0.01 * number * np.sqrt(1 + np.sum(neighbor_numbers * (3.7 - distances) ** 2))


def double_loop(positions, symbols):
    strengths, total = {"C": 0.3, "Si": 0.5}, 0.0
    for i in range(len(positions)):
        for j in range(i):
            distance = np.linalg.norm(positions[i] - positions[j])
            if distance < 3.0:
                total += strengths[symbols[i]] * strengths[symbols[j]] * (3.0 - distance) ** 3
    return total


def converged(vectors):
    """Its path depends on the values, so it has no kernel."""
    density, root = 1 + np.sum((2.6 - np.linalg.norm(vectors, axis=1)) ** 2), 1.0
    while abs(root * root - density) > 1e-14:
        root = (root + density / root) / 2
    return -root


def opaque(r):
    r = np.frombuffer(np.asarray(r, float).tobytes()).reshape(np.shape(r))
    # Rounded, so that no table can stand in for it.
    return np.exp(-r).round(11), -np.exp(-r)


def broken_when_close(r):
    return np.sqrt(r - 1.0)


def with_charges(r, charges_i, charges_j):
    return charges_i * charges_j / r


def charged_loop(positions, charges):
    return sum(
        charges[i] * charges[j] / np.linalg.norm(positions[i] - positions[j])
        for i in range(len(positions))
        for j in range(i)
    )


def in_own_box(positions):
    vectors = positions[:, None] - positions
    distances = np.linalg.norm(vectors - 12.0 * np.round(vectors / 12.0), axis=-1)
    return np.sum(np.triu(np.maximum(3.0 - distances, 0) ** 3, 1))
