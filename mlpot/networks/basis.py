"""Functions of one pair vector, and the grid on which functions on the sphere are multiplied."""

import math
from collections.abc import Iterable
from itertools import product
from typing import Any

import torch
from scipy.integrate import lebedev_rule
from scipy.linalg import qr
from torch import Tensor

# Up to this degree, expansions are multiplied with each other. It has 16 harmonics.
PRODUCT_DEGREE = 3
# In the order of the harmonics: so many of the 16 are even, and the rest odd.
DEGREES, PARITIES = (0, 2, 1, 3, 4), [6, 10]


def degrees_up_to(degree: int) -> Tensor:
    """The degree l of each harmonic."""
    return torch.tensor([each for each in DEGREES if each <= degree for _ in range(2 * each + 1)])


def spherical_harmonics(directions: Iterable[Tensor], degree: int, axis: int = 0) -> Tensor:
    """Real harmonics of unit vectors' three components, on a new `axis`. Each has a mean square of one."""
    x, y, z = directions
    by_degree: list[list[Tensor]] = [[] for _ in range(degree + 1)]
    # The two parts of (x + iy)^m, and the factor of that in the harmonics with l = m.
    waves, first = [torch.ones_like(x)], 1.0
    for m in range(degree + 1):
        if m:
            waves = [x, y] if m == 1 else [waves[0] * x - waves[1] * y, waves[0] * y + waves[1] * x]
            first *= math.sqrt(3 if m == 1 else 1 + 1 / (2 * m))
        # Legendre's recurrence, for normalized functions.
        legendre: list[Any] = [first]
        steps = [math.sqrt((4 * each**2 - 1) / (each**2 - m**2)) for each in range(m + 1, degree + 1)]
        for k, step in enumerate(steps):
            raised = step * legendre[k] * z
            legendre.append(raised - step / steps[k - 1] * legendre[k - 1] if k else raised)
        for each, factor in enumerate(legendre, m):
            by_degree[each] += [factor * wave for wave in waves]
    return torch.stack([row for each in DEGREES if each <= degree for row in by_degree[each]], axis)


def sphere_grid() -> tuple[Tensor, Tensor]:
    """Matrices from harmonics to values on half a grid, (points, 16), and back, (16, points), in float64.

    The vertices of an icosahedron and of its dual dodecahedron make a rule that is exact to degree 9, with
    32 points to Lebedev's 38. A product of two expansions thus projects back with no error, and rotating
    the atoms changes nothing. Of two opposite points one is enough for a function that is even, or odd.
    """
    golden, signs = (1 + math.sqrt(5)) / 2, (1.0, -1.0)

    def cycled(first: float, second: float) -> list[tuple[float, ...]]:
        corners = [(0.0, first, sign * second) for sign in signs]
        return [corner[k:] + corner[:k] for corner in corners for k in range(3)]

    vertices = cycled(1, golden) + cycled(golden, 1 / golden) + list(product([1.0], signs, signs))
    points = torch.tensor(vertices, dtype=torch.float64).T
    weights = torch.tensor([25 / 420] * 6 + [27 / 420] * 10, dtype=torch.float64)
    to_grid = spherical_harmonics(points / points.norm(dim=0), PRODUCT_DEGREE, axis=1)
    return to_grid, (to_grid * weights[:, None]).T.contiguous()


def lobe(cosines: Tensor, degree: int) -> Tensor:
    """A function of the angle to an axis that holds every degree up to `degree`.

    With as many axes as harmonics, these span the same functions. They are one polynomial rather than many,
    so Inductor runs and compiles them several times faster.
    """
    return cosines ** (degree - 1) * (1 + cosines)


def lobe_basis(degree: int) -> tuple[Tensor, Tensor]:
    """Well-spread axes, (3, lobes), and the matrix from lobes to harmonics, in float64."""
    points = torch.from_numpy(lebedev_rule(23)[0])
    harmonics = spherical_harmonics(points, degree)
    axes = points[:, torch.from_numpy(qr(harmonics.numpy(), pivoting=True)[2][: len(harmonics)]).long()]
    return axes, harmonics @ torch.linalg.pinv(lobe(axes.T @ points, degree))


def envelope(fraction: Tensor) -> Tensor:
    """Falls from 1 at zero to 0 at one and beyond, where its first two derivatives vanish too."""
    return (1 - fraction * fraction).clamp(min=0) ** 3


def radial_basis(fraction: Tensor, count: int, axis: int = 1, unrolled: bool = False) -> Tensor:
    """Cosines of (atoms, slots) distances, given as fractions of the cutoff, on a new `axis`: 1 or 2.

    The `unrolled` recurrence is cheaper, but Inductor inlines each step into the next, and its compile time
    grows exponentially with their number.
    """
    if unrolled:
        rows = [torch.ones_like(fraction), torch.cos(math.pi * fraction)]
        twice = 2 * rows[1]
        while len(rows) < count:
            rows.append(twice * rows[-1] - rows[-2])
        return torch.stack(rows[:count], axis)
    frequencies = math.pi * torch.arange(count, dtype=fraction.dtype, device=fraction.device)
    return torch.cos(fraction.unsqueeze(axis) * (frequencies[:, None] if axis == 1 else frequencies))
