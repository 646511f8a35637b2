"""SciPy's `Rotation`, made from traced values or applied to them."""

from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from mlpot.tracer.array import TracedArray
from mlpot.tracer.context import Context
from mlpot.tracer.tables.elementwise import Operation


class TracedRotation:
    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix

    def as_matrix(self) -> Any:
        return self._matrix.copy()

    def inv(self) -> "TracedRotation":
        return TracedRotation(self._matrix.mT)

    def apply(self, vectors: Any, inverse: bool = False) -> Any:
        matrix = self._matrix.mT if inverse else self._matrix
        return np.einsum("...ab,...b->...a", matrix, vectors)

    def __mul__(self, other: Any) -> "TracedRotation":
        return TracedRotation(self._matrix @ other.as_matrix())


def apply_fixed(tracer: Context, rotation: Rotation, vectors: Any, inverse: bool = False) -> Any:
    return TracedRotation(tracer.wrap(tracer.tensor(rotation.as_matrix()))).apply(vectors, inverse)


def _from_vector(tracer: Context, rotvec: Any, degrees: bool = False) -> TracedRotation:
    vector = TracedArray(tracer, tracer.tensor(rotvec) * (np.pi / 180 if degrees else 1))
    generator = np.cross(np.eye(3), vector[..., None, :])
    return TracedRotation(tracer.wrap(torch.linalg.matrix_exp(tracer.tensor(generator).contiguous())))


def _aligning(tracer: Context, a: Any, b: Any, weights: Any = 1.0) -> tuple[TracedRotation, Any]:
    """Kabsch's solution."""
    a, b = tracer.wrap((tracer.tensor(a), tracer.tensor(b)))
    if a.ndim < 2 or len(a) < 3:
        raise NotImplementedError
    left, _, right = np.linalg.svd(a.T * weights @ b)
    handedness = np.where(np.arange(3) < 2, 1, np.sign(np.linalg.det(left @ right)))
    rotation = TracedRotation(left * handedness @ right)
    return rotation, np.sqrt(np.sum(weights * np.sum((a - rotation.apply(b)) ** 2, axis=1)))


ROTATIONS: dict[Any, Operation] = {Rotation.from_rotvec: _from_vector, Rotation.align_vectors: _aligning}
