"""Comparing each route with the function as it really runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.core.geometry import Structure
from mlpot.core.units import energy_ratio_hint
from mlpot.errors import GradientError, TraceError, WrapError
from mlpot.func.comparison import ROUGH, close, gradients_agree, random_direction
from mlpot.func.differences import Line
from mlpot.wrapping.results import Outcome


@dataclass(frozen=True)
class Probe:
    """A function at one sample, as a function of all that it is differentiated by.

    Attributes:
        name: The function's.
        start: The variables by name, the positions or distances first.
        real: Runs it.
        traced: Traces it, and gives the energies.
        each: Whether each energy is that of one entry of the first variable, rather than part of a sum.
    """

    name: str
    start: dict[str, np.ndarray]
    real: Callable[[Mapping[str, np.ndarray]], Outcome]
    traced: Callable[[Mapping[str, Tensor]], Tensor]
    each: bool = False

    def energies(self, name: str, value: np.ndarray) -> np.ndarray:
        """With one variable changed: each pair's energy, or a structure's total."""
        energies = self.real(self.start | {name: value}).energies
        return energies if self.each else energies.sum().reshape(1)


def repeatable_outcome(probe: Probe) -> Outcome:
    first, second = probe.real(probe.start), probe.real(probe.start)
    if not np.isfinite(first.energies).all():
        raise WrapError(f"{probe.name} itself returns NaN or infinity")
    # Threads and restarts from an earlier solution move the last digits of honest code.
    if not np.allclose(first.energies, second.energies, rtol=1e-9, atol=1e-8):
        raise WrapError(
            f"{probe.name} gives different results for the same input, so it is random or keeps state"
        )
    return second


def verify_trace(probe: Probe, expected: Outcome) -> np.ndarray:
    """Raise `TraceError` unless tracing gives the real values, and their gradients.

    Returns:
        The gradient of the total by the first variable.
    """
    with torch.inference_mode(False), torch.enable_grad():
        leaves = {name: torch.tensor(value, requires_grad=True) for name, value in probe.start.items()}
        found = probe.traced(leaves).flatten()
        if not close(found.detach().numpy(), expected.energies.ravel()):
            raise TraceError("traced, it gives another energy than it does itself")
        gradients = _gradients(found if probe.each else found.sum()[None], list(leaves.values()))
    for position, (name, start) in enumerate(probe.start.items()):
        # The entries of one table may differ by orders of magnitude.
        sizes = np.where(start != 0, np.abs(start), np.abs(start).sum() / max(start.size, 1) or 1.0)
        scale = 1.0 if position == 0 or name == "cell" else sizes
        if not gradients_agree(partial(probe.energies, name), start, gradients[position], scale):
            raise GradientError(f"its traced gradient by {name} disagrees with finite differences")
    return gradients[0].sum(0)


def _gradients(values: Tensor, leaves: list[Tensor]) -> list[np.ndarray]:
    """For each leaf, the gradient of each value, as (values, *leaf.shape)."""
    if not values.requires_grad:
        return [np.zeros((len(values), *leaf.shape)) for leaf in leaves]
    try:
        rows = [
            torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True) for value in values
        ]
    except RuntimeError as error:
        raise TraceError(f"torch cannot differentiate it: {error}") from error
    return [torch.stack(column).detach().numpy() for column in zip(*rows, strict=True)]


def verify_own_gradient(probe: Probe, gradient: np.ndarray) -> None:
    """Raise unless it is the energy's gradient, both along itself and along a random direction."""
    name, start = next(iter(probe.start.items()))
    if not np.isfinite(gradient).all():
        raise WrapError(f"{probe.name} returns NaN or infinite forces")
    subject, energies = f"the forces that {probe.name} returns", partial(probe.energies, name)
    direction = np.ones(start.shape) if probe.each else gradient / (np.abs(gradient).max() or 1)
    claimed = gradient if probe.each else np.sum(gradient * direction).reshape(1)
    _require_derivative(lambda distance: energies(start + distance * direction), claimed, subject)
    if not (probe.each or gradients_agree(energies, start, gradient[None], roughly=True)):
        raise WrapError(
            f"{subject} are not the derivatives of its energy: they differ from finite differences"
        )


def verify_own_stress(
    name: str, structure: Structure, run: Callable[..., Outcome], params: dict[str, Any]
) -> None:
    """Raise unless a calculator's stress is the derivative of its energy under a strain of the same shape."""
    # Squeezed a little, since a relaxed crystal has no stress to be wrong about, and shaken off any kink.
    squeeze = 1 - np.pi / 700
    positions = squeeze * structure.positions + 0.01 * random_direction(structure.positions.shape)
    cell = squeeze * structure.cell
    stress = run(params | {"positions": positions, "cell": cell}, with_stress=True).stress
    assert stress is not None
    strain = stress / (3 * np.abs(stress).max() or 1)

    def along(distance: float) -> np.ndarray:
        deformation = np.eye(3) + distance * strain
        return run(params | {"positions": positions @ deformation, "cell": cell @ deformation}).energies.sum()

    claimed = np.sum(stress * strain).reshape(1) * abs(np.linalg.det(cell))
    _require_derivative(along, claimed, f"the stresses that {name} returns")


def _require_derivative(along: Line, claimed: np.ndarray, subject: str) -> None:
    found = ROUGH.compare(along, claimed)
    if found.agrees:
        return
    with np.errstate(all="ignore"):
        ratio = float(np.median((claimed / np.median(found.estimates[:3], axis=0))[~found.within.any(0)]))
    faults = []
    if ratio < 0:
        faults.append(
            'have the wrong sign (which is how returns="energy,forces" and "energy,gradient" differ)'
        )
    if abs(abs(ratio) - 1) > ROUGH.relative:
        faults.append(
            f"have the wrong scale or unit: they are {abs(ratio):.4g} times the derivative of its energy"
            + energy_ratio_hint(abs(ratio))
        )
    raise WrapError(f"{subject} {', and '.join(faults) or 'differ from finite differences of its energy'}")
