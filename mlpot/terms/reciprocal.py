"""The smooth part of an Ewald sum, through torch-pme. Only this file imports it."""

import math
from typing import Any

import torch
import torchpme
from torch import Tensor

from mlpot.core.geometry import Structure
from mlpot.terms.ewald import SMEARING, Split, fading
from mlpot.terms.long_range import Box

_SPLINE_POINTS = 5


def smooth_potentials(
    split: Split, structure: Structure, charges: Tensor, positions: Tensor, cell: Tensor
) -> Tensor:
    """(atoms,) e/Å at each atom of a crystal or slab, from the Gaussians of all other atoms and images."""
    box = Box(structure)
    vacuum = split.vacuum(box.longest_period)
    planned, (positions, basis) = box.basis(vacuum), box.enclose(positions, cell, vacuum)
    mesh = split.mesh_for(planned, len(charges))
    if mesh is None:
        waves = 2 * math.pi * basis.new_tensor(split.waves(planned)) @ _reciprocal(basis)[0]
        potentials = _over_waves(_HalfSpace(split.wave_cutoff), charges, positions, basis, waves)
    else:
        potentials = _on_mesh(charges, positions, basis, mesh)
    if structure.pbc.all():
        return potentials
    return potentials + _without_stacking(charges, positions, basis, int(structure.pbc.argmin()))


def _reciprocal(basis: Tensor) -> tuple[Tensor, Tensor]:
    """The reciprocal vectors in rows, without 2π, and the volume."""
    areas = torch.linalg.cross(basis.roll(-1, 0), basis.roll(-2, 0))
    volume = areas[0] @ basis[0]
    return areas / volume, volume.abs()


class _HalfSpace(torchpme.CoulombPotential):
    """For a sum that has one wave of each opposite pair, and fades out at `wave_cutoff`."""

    def __init__(self, wave_cutoff: float) -> None:
        super().__init__(smearing=SMEARING)
        self.wave_cutoff = wave_cutoff

    def lr_from_k_sq(self, k_sq: Tensor) -> Tensor:
        return 2 * super().lr_from_k_sq(k_sq) * fading(k_sq.sqrt() / self.wave_cutoff)


def _over_waves(
    kernel: _HalfSpace, charges: Tensor, positions: Tensor, basis: Tensor, waves: Tensor
) -> Tensor:
    calculator = torchpme.EwaldCalculator(kernel, lr_wavelength=2 * math.pi / kernel.wave_cutoff)
    # Neighbors are summed elsewhere, for the whole batch at once.
    no_pairs = torch.zeros((0, 2), dtype=torch.int64, device=charges.device), charges.new_zeros(0)
    return 2 * calculator(charges[:, None], basis, positions, *no_pairs, kvectors=waves)[:, 0]


def _on_mesh(charges: Tensor, positions: Tensor, basis: Tensor, mesh: tuple[int, ...]) -> Tensor:
    """Particle-mesh Ewald with B-splines, from torch-pme's parts.

    Its own `PMECalculator` has forces that jump at the mesh planes, and its `P3MCalculator` corrects for
    the splines along x, y and z, which is right only where the cell's vectors lie along those.
    """
    kernel, (reciprocal, volume) = torchpme.CoulombPotential(smearing=SMEARING), _reciprocal(basis)
    like: dict[str, Any] = {"dtype": basis.dtype, "device": basis.device}
    splines = torchpme.lib.MeshInterpolator(
        torch.eye(3, **like), torch.tensor(mesh, device=basis.device), _SPLINE_POINTS, "P3M"
    )
    splines.compute_weights(positions @ reciprocal.T)
    frequencies = (
        torch.fft.fftfreq(mesh[0], **like)[:, None, None],
        torch.fft.fftfreq(mesh[1], **like)[:, None],
        torch.fft.rfftfreq(mesh[2], **like),
    )
    a, b, c = (2 * math.pi * count * each for count, each in zip(mesh, frequencies, strict=True))
    metric = reciprocal @ reciprocal.T
    squares = (metric[0, 0] * a * a + metric[1, 1] * b * b + 2 * metric[0, 1] * a * b) + c * (
        metric[2, 2] * c + 2 * (metric[0, 2] * a + metric[1, 2] * b)
    )
    sharpening = math.prod(torch.sinc(each) ** (-2 * _SPLINE_POINTS) for each in frequencies)
    density = torch.fft.rfftn(splines.points_to_mesh(charges[:, None])[0])
    field = torch.fft.irfftn(density * (kernel.lr_from_k_sq(squares) * sharpening), mesh, norm="forward")
    background = 2 * kernel.background_correction() * charges.sum()
    return (
        splines.mesh_to_points(field[None])[:, 0] - background
    ) / volume - charges * kernel.self_contribution()


def _without_stacking(charges: Tensor, positions: Tensor, basis: Tensor, axis: int) -> Tensor:
    """What turns the potentials in a stack of slabs along `axis` into those in one slab.

    It is the dipole correction of Yeh and Berkowitz, with the terms for a net charge that keep each atom's
    share independent of the origin and of the vacuum. torch-pme's own needs the normal along x, y or z.
    """
    reciprocal, volume = _reciprocal(basis)
    spacing = 1 / reciprocal[axis].square().sum().sqrt()
    heights = (positions - positions.mean(0)) @ reciprocal[axis] * spacing
    total, dipole, spread = charges.sum(), charges @ heights, charges @ heights**2
    return (2 * math.pi / volume) * (2 * heights * dipole - spread - total * (heights**2 + spacing**2 / 6))
