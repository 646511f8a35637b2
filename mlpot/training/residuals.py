"""A potential's weighted errors on some frames, as a function of a few of its parameters."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mlpot.core.potential import Potential, device_of
from mlpot.data.labelled import Frames
from mlpot.errors import InputError
from mlpot.serving.samples import (
    LazySamples,
    Sample,
    chunks,
    frozen_terms,
    join_samples,
    predict,
    with_results_of,
)


class Residuals:
    """Errors of energy per atom, force and stress, each times the root of its weight.

    Args:
        potential: Is written to. Only `parameters` may require gradients.
        parameters: Their entries, flattened, are the variables.
        frames: Labels that a frame lacks, or gives no weight, have no residual.
        weights: Of energy, forces and stress.
        free_offsets: Leave out of the energies what a constant for each element would explain.

    Attributes:
        leaders: For each variable, the index of the one whose value it takes: at first its own.
    """

    def __init__(
        self,
        potential: Potential,
        parameters: Sequence[Tensor],
        frames: Frames,
        weights: Sequence[float],
        free_offsets: bool,
    ) -> None:
        self._potential, self._parameters = potential, parameters
        self.leaders = np.arange(sum(parameter.numel() for parameter in parameters))
        self._chunks = [
            with_results_of(frozen_terms(potential), join_samples(chunk)).to(device_of(potential))
            for chunk in chunks(LazySamples(frames, potential))
        ]
        self._rows, self.places = [], []
        all_roots, kinds, compositions = [], [], []
        for chunk in self._chunks:
            frame, kind = _origins(chunk)
            has_stress = [potential.has_stress and s.volume > 0 for s in chunk.batch.structures]
            roots = np.sqrt(chunk.weights.numpy(force=True) * weights)[frame, kind]
            labelled = ~_flat(chunk.labels).isnan().numpy(force=True)
            (rows,) = np.nonzero(labelled & (roots > 0) & ((kind != 2) | np.array(has_stress)[frame]))
            self._rows.append(torch.from_numpy(rows))
            all_roots.append(roots[rows])
            kinds.append(kind[rows])
            self.places += [chunk.places[index] for index in frame[rows]]
            shares = [[np.mean(s.numbers == z) for z in frames.elements] for s in chunk.batch.structures]
            compositions.append(np.array(shares)[frame[rows][kind[rows] == 0]])
        self.roots, self.kinds = np.concatenate(all_roots), np.concatenate(kinds)
        if not len(self.roots):
            raise InputError("the frames have no energy, forces or stress with a weight above zero")
        # The offsets are linear, so their best values are solved for at once, wherever the rest stand.
        self._compositions = np.concatenate(compositions)
        design = self.roots[self.kinds == 0, None] * self._compositions * free_offsets
        self._design, self._inverse = design, np.linalg.pinv(design, rtol=1e-10)
        self.offsets_fitted = round(float(np.trace(self._inverse @ design)))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """(residuals,)"""
        return self._without_offsets(self._weighted_errors(values))

    def offsets(self, values: np.ndarray) -> np.ndarray:
        """(elements,) eV: what the potential lacks for each atom of each element."""
        return -self._inverse @ self._weighted_errors(values)[self.kinds == 0]

    def energy_scatter(self) -> float:
        """The RMS error in eV/atom that a constant for each element would have by itself."""
        labels = [_flat(chunk.labels)[rows] for chunk, rows in zip(self._chunks, self._rows, strict=True)]
        energies = torch.cat(labels).numpy(force=True)[self.kinds == 0]
        rest = energies - self._compositions @ np.linalg.lstsq(self._compositions, energies)[0]
        return float(np.sqrt(np.mean(rest**2)))

    def jacobian(self, values: np.ndarray) -> np.ndarray:
        """(residuals, variables), at the cost of one backward pass for each variable that the frames use."""
        assign(self._parameters, values[self.leaders])
        blocks, random = [], np.random.default_rng(0)
        for index in range(len(self._chunks)):
            errors = self._errors(index)
            block = np.zeros((len(errors), len(values)))
            if errors.requires_grad:
                # Jᵀv is linear in v, so its gradient by v is J. Forward mode would not pass through all code.
                probe = errors.new_tensor(random.uniform(1, 2, len(errors))).requires_grad_()
                gradients = torch.autograd.grad(
                    errors, self._parameters, probe, create_graph=True, allow_unused=True
                )
                entries = [
                    entry
                    for gradient, parameter in zip(gradients, self._parameters, strict=True)
                    for entry in ([None] * parameter.numel() if gradient is None else gradient.flatten())
                ]
                for column, entry in enumerate(entries):
                    # With a random probe, only a column of zeros gives zero.
                    if entry is not None and entry.requires_grad and entry != 0:
                        (found,) = torch.autograd.grad(
                            entry, probe, retain_graph=True, materialize_grads=True
                        )
                        block[:, self.leaders[column]] += found.numpy(force=True)
            blocks.append(block)
        return self._without_offsets(self.roots[:, None] * np.concatenate(blocks))

    def _errors(self, index: int) -> Tensor:
        chunk, rows = self._chunks[index], self._rows[index]
        return _flat(predict(self._potential, chunk.batch, chunk.known))[rows] - _flat(chunk.labels)[rows]

    def _weighted_errors(self, values: np.ndarray) -> np.ndarray:
        assign(self._parameters, values[self.leaders])
        with torch.no_grad():
            errors = torch.cat([self._errors(index) for index in range(len(self._chunks))])
        return self.roots * errors.numpy(force=True)

    def _without_offsets(self, rows: np.ndarray) -> np.ndarray:
        if self.offsets_fitted and np.isfinite(rows).all():
            energies = rows[self.kinds == 0]
            rest = energies - self._design @ (self._inverse @ energies)
            # Of a parameter that acts just as an offset does, only rounding is left.
            rows[self.kinds == 0] = rest * (np.abs(rest).max(0) > 1e-13 * np.abs(energies).max(0))
        return rows


def assign(parameters: Sequence[Tensor], values: np.ndarray) -> None:
    parts = torch.tensor(values).split([parameter.numel() for parameter in parameters])
    with torch.no_grad():
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))


def _flat(values: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in values])


def _origins(chunk: Sample) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of `_flat`: its frame, and 0, 1 or 2 for an energy, a force or a stress."""
    frames = np.arange(len(chunk.places))
    parts = frames, chunk.batch.structure_index.numpy(force=True).repeat(3), frames.repeat(6)
    return np.concatenate(parts), np.repeat([0, 1, 2], [len(part) for part in parts])
