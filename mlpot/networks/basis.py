"""Functions of one pair vector, and the grid on which functions on the sphere are multiplied."""

import math
from itertools import product

import torch
from scipy.integrate import lebedev_rule
from scipy.linalg import qr
from torch import Tensor

MAXIMUM_DEGREE = 3
# The degree l of each of the 16 harmonics.
DEGREES = tuple(degree for degree in range(MAXIMUM_DEGREE + 1) for _ in range(2 * degree + 1))


def spherical_harmonics(x: Tensor, y: Tensor, z: Tensor) -> list[Tensor]:
    """The 16 real harmonics up to l = 3 of a unit vector, each with a mean square of one on the sphere.

    They are polynomials, so no direction is singular.
    """
    xy, zz, difference = x * y, z * z, x * x - y * y
    tilt = 5 * zz - 1
    return [
        torch.ones_like(x),
        math.sqrt(3) * y,
        math.sqrt(3) * z,
        math.sqrt(3) * x,
        math.sqrt(15) * xy,
        math.sqrt(15) * y * z,
        math.sqrt(5 / 4) * (3 * zz - 1),
        math.sqrt(15) * x * z,
        math.sqrt(15 / 4) * difference,
        math.sqrt(35 / 8) * (2 * x * xy + y * difference),
        math.sqrt(105) * xy * z,
        math.sqrt(21 / 8) * y * tilt,
        math.sqrt(7 / 4) * z * (tilt - 2),
        math.sqrt(21 / 8) * x * tilt,
        math.sqrt(105 / 4) * z * difference,
        math.sqrt(35 / 8) * (x * difference - 2 * y * xy),
    ]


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
    to_grid = torch.stack(spherical_harmonics(*(points / points.norm(dim=0))), dim=1)
    return to_grid, (to_grid * weights[:, None]).T.contiguous()


def lobe(cosines: Tensor) -> Tensor:
    return cosines * cosines * (1 + cosines)


def lobes(x: Tensor, y: Tensor, z: Tensor, axes: Tensor) -> Tensor:
    """One cubic of the angle to each of 16 `axes`, for unit vectors. (atoms, slots) to (atoms, 16, slots)

    These span the same functions as the harmonics, in one expression rather than sixteen, so they run
    and compile several times faster. `lobe_basis` turns their sums into sums of harmonics.
    """
    along_x, along_y, along_z = axes[..., None]
    return lobe(along_x * x[:, None] + along_y * y[:, None] + along_z * z[:, None])


def lobe_basis() -> tuple[Tensor, Tensor]:
    """Well-spread axes for `lobes`, (3, 16), and the matrix from lobes to harmonics, (16, 16), in float64."""
    points = torch.from_numpy(lebedev_rule(23)[0])
    harmonics = torch.stack(spherical_harmonics(*points))
    axes = points[:, torch.from_numpy(qr(harmonics.numpy(), pivoting=True)[2][: len(DEGREES)]).long()]
    return axes, harmonics @ torch.linalg.pinv(lobe(axes.T @ points))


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
