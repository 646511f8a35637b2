"""Functions of one pair vector, and the grid on which functions on the sphere are multiplied."""

import math
from itertools import product

import numpy as np
import torch
from scipy.integrate import lebedev_rule
from scipy.linalg import qr
from scipy.special import sph_harm_y
from torch import Tensor

# Up to this degree, expansions are multiplied with each other. It has 16 harmonics.
PRODUCT_DEGREE = 3


def degrees_up_to(degree: int) -> Tensor:
    """The degree l of each harmonic."""
    return torch.tensor([each for each in range(degree + 1) for _ in range(2 * each + 1)])


def spherical_harmonics(points: Tensor, degree: int) -> Tensor:
    """The real harmonics of (3, points) unit vectors, each with a mean square of one. (harmonics, points)"""
    x, y, z = points.numpy()
    rows = []
    for each in range(degree + 1):
        for order in range(-each, each + 1):
            values = sph_harm_y(each, abs(order), np.arccos(z.clip(-1, 1)), np.arctan2(y, x))
            rows.append(
                (values.imag if order < 0 else values.real) * math.sqrt(8 * math.pi / (1 + (not order)))
            )
    return torch.from_numpy(np.array(rows))


def sphere_grid() -> tuple[Tensor, Tensor]:
    """Matrices from harmonics to values on a grid, (points, 16), and back, (16, points), in float64.

    The vertices of an icosahedron and of its dual dodecahedron make a rule that is exact to degree 9, with
    32 points to Lebedev's 38. A product of two expansions thus projects back with no error, and rotating
    the atoms changes nothing.
    """
    golden, signs = (1 + math.sqrt(5)) / 2, (1.0, -1.0)

    def cycled(first: float, second: float) -> list[tuple[float, ...]]:
        corners = [(0.0, one * first, other * second) for one, other in product(signs, signs)]
        return [corner[k:] + corner[:k] for corner in corners for k in range(3)]

    vertices = cycled(1, golden) + cycled(golden, 1 / golden) + list(product(signs, repeat=3))
    points = torch.tensor(vertices, dtype=torch.float64).T
    weights = torch.tensor([25 / 840] * 12 + [27 / 840] * 20, dtype=torch.float64)
    to_grid = spherical_harmonics(points / points.norm(dim=0), PRODUCT_DEGREE).T.contiguous()
    return to_grid, (to_grid * weights[:, None]).T.contiguous()


def lobe(cosines: Tensor, degree: int) -> Tensor:
    """A function of the angle to an axis that holds every degree up to `degree`.

    With as many axes as harmonics, these span the same functions. They are one polynomial rather than many,
    so they run and compile several times faster, and no direction is singular.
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


def radial_basis(fraction: Tensor, count: int) -> Tensor:
    """Cosines of distances given as fractions of the cutoff. (atoms, slots) to (atoms, count, slots)

    Polynomials from a recurrence would be cheaper, but Inductor inlines each step into the next, and
    its compile time grows exponentially with their number.
    """
    frequencies = math.pi * torch.arange(count, dtype=fraction.dtype, device=fraction.device)
    return torch.cos(fraction[:, None] * frequencies[:, None])
