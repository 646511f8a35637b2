"""Finite differences that stay sound at a jump, at the edge of a domain, and under noise."""

from collections.abc import Callable
from typing import Any

import numpy as np

# A function of one number, the distance moved along some direction.
Line = Callable[[float], Any]

ROUNDING = 4 * float(np.finfo(float).eps)
# Not two, at which values rounded to a few digits would often agree by chance.
_WIDER = 1.913
_LEVELS = 7


def central(along: Line, step: float) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (along(step) - along(-step)) / (2 * step)


def refined(along: Line, step: float, noise: np.ndarray | float) -> np.ndarray:
    """Each entry's derivative at zero, to fourth order, from the largest step at which it is smooth.

    Args:
        along: The function.
        step: The first step to try. Each next one is a tenth of it.
        noise: The absolute error of the function's values.
    """
    with np.errstate(all="ignore"):
        for level in range(_LEVELS):
            size = step / 10**level
            near, far = central(along, size), central(along, _WIDER * size)
            estimate, gap = (_WIDER**2 * near - far) / (_WIDER**2 - 1), np.abs(near - far)
            if level == 0:
                found, first_gap, settled = estimate, np.nan_to_num(gap, posinf=0), np.zeros(gap.shape, bool)
                smooth = gap <= 1e-4 * np.abs(near) + noise / size
            else:
                # An exact zero is what a function with few digits gives at any small step.
                smooth = (gap <= 1e-4 * (np.abs(near) + 2 * first_gap) + noise / size) & (near != 0)
            smooth &= np.isfinite(estimate)
            found, settled = np.where(smooth & ~settled, estimate, found), settled | smooth
            if settled.all():
                return found
        # Either noise, which the first step bears best, or a jump or an edge at the point itself.
        here, small = along(0.0), step / 100
        right, left = (along(small) - here) / small, (here - along(-small)) / small
        gentle = np.where(np.isnan(left) | (np.abs(right) < np.abs(left)), right, left)
        one_sided = ~(np.abs(found) <= 30 * np.abs(gentle) + noise / small) & (np.abs(found) != 0)
        return np.where(~settled & one_sided & ~(np.abs(right - left) <= 30 * np.abs(found)), gentle, found)


def at_own_scale(along: Line, step: float, coarse: np.ndarray) -> np.ndarray:
    """For a tiny input, such as a length in metres: the derivatives at a tiny step, where those are clean."""
    with np.errstate(all="ignore"):
        near, far = central(along, step), central(along, _WIDER * step)
        clean = np.abs(near - far) < 1e-3 * np.minimum(
            np.abs(near), np.nan_to_num(np.abs(near - coarse), nan=np.inf)
        )
        return np.where(clean, (_WIDER**2 * near - far) / (_WIDER**2 - 1), coarse)


def quick_derivatives(lines: list[Line], here: float, step: float, noise: float) -> np.ndarray:
    """The derivative of a number along each of several lines, at two calls each unless one is not smooth."""
    ahead, behind = (np.array([along(sign * step) for along in lines], float) for sign in (1, -1))
    with np.errstate(invalid="ignore"):
        found, bends = (ahead - behind) / (2 * step), np.abs(ahead - 2 * here + behind)
    # A hard cutoff within the step would give an enormous force. It shows as a bend unlike the others.
    usual = min(20 * np.median(np.nan_to_num(bends)), 300 * step**2) + 20 * noise
    for index in np.flatnonzero(~(bends <= usual)):
        found[index] = refined(lines[index], step, noise)
    return found


def noise_and_step(along: Line) -> tuple[float, float]:
    """The error of a number that varies on a scale of about 0.3, and the best central step for it."""
    for spacing in (2e-5, 2e-3):
        values = np.array([along(k * spacing) for k in range(-3, 4)], float)
        if len(set(values)) > 3:
            break
    size = float(np.abs(values).max())
    # Fourth differences of pure noise have 70 times its variance. The cap keeps a jump from passing for it.
    scatter = float(np.sqrt(np.mean(np.diff(values, 4) ** 2) / 70))
    noise = ROUNDING * size + (min(3 * scatter, 1e-4 + 1e-6 * size) if np.isfinite(scatter) else 0.0)
    third_derivative = max(10 * abs(values[-1] - values[0]) / (6 * spacing), 1.0)
    return noise, float(np.clip(np.nan_to_num(np.cbrt(noise / third_derivative)), 1e-5, 1e-2))
