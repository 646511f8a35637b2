"""Elastic constants from exact second derivatives."""

import warnings
from typing import Any

import numpy as np
from ase import Atoms
from scipy.sparse.linalg import LinearOperator, minres

from mlpot.compiler.policy import CompileMode
from mlpot.core.potential import Potential
from mlpot.errors import InputError
from mlpot.hessians.hessians import hessian
from mlpot.hessians.routes import terms_at

# In eV/Å.
_RELAXED_FORCE = 0.02


def elastic_constants(
    potential: Potential, atoms: Atoms, *, relax: bool = True, compile: CompileMode = "auto"
) -> np.ndarray:
    """Stress per strain, (6, 6) in eV/Å³ and Voigt's order. Divide by `ase.units.GPa` for GPa.

    Under a stress these are the stress-strain (Birch) coefficients, which decide whether a crystal is stable.

    Args:
        potential: It must have stress.
        atoms: A periodic structure, with its atoms at rest if `relax` is set.
        relax: Let the atoms move within the cell to keep their forces zero. Otherwise they follow the strain.
        compile: As for `hessian`.
    """
    if not (atoms.pbc.any() and atoms.cell.rank == 3 and atoms.cell.volume > 0):
        raise InputError("elastic constants need a periodic cell with a volume")
    with terms_at(potential, atoms, compile) as terms:
        parts = [term.under_strain() for term in terms]
    forces, strain_gradient, products = (np.sum(part, axis=0) for part in zip(*parts, strict=True))
    # A strain changes the volume that the strain gradient is divided by, too.
    constants = products[:, -6:].T - np.outer(strain_gradient, [1, 1, 1, 0, 0, 0])
    if relax and len(atoms) > 1:
        if (largest := np.linalg.norm(forces, axis=1).max()) > _RELAXED_FORCE:
            warnings.warn(
                f"the largest force is {largest:.3g} eV/Å: relax the atoms first, or pass relax=False",
                stacklevel=2,
            )
        couplings = products[:, :-6]
        softening = couplings @ _solve(hessian(potential, atoms, sparse=True, compile=compile), couplings).T
        if np.linalg.eigvalsh(softening + softening.T)[0] < -1e-4 * np.abs(constants).max():
            warnings.warn(
                "the atoms are at a saddle point, so the elastic constants mean little", stacklevel=2
            )
        constants = constants - softening
    return constants / atoms.cell.volume


def _solve(matrix: Any, rows: np.ndarray) -> np.ndarray:
    """Apart from translations, which cost no energy."""

    def centered(vector: np.ndarray) -> np.ndarray:
        moves = vector.reshape(-1, 3)
        return (moves - moves.mean(0)).ravel()

    operator = LinearOperator(matrix.shape, lambda vector: centered(matrix @ centered(vector)), dtype=float)
    solutions = np.array([minres(operator, centered(row), rtol=1e-10)[0] for row in rows])
    left = np.array(
        [centered(row) - operator @ solution for row, solution in zip(rows, solutions, strict=True)]
    )
    if np.abs(left).max() > 1e-3 * max(np.abs(rows).max(), 1):
        raise InputError(
            "a strain pushes the atoms along a mode with no stiffness, so they cannot be relaxed"
        )
    return solutions
