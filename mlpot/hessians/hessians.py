"""The Hessian by positions, its products and its trace. Constraints on the atoms are ignored."""

from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from numpy.typing import ArrayLike

from mlpot.compiler.policy import CompileMode
from mlpot.core.potential import Potential
from mlpot.errors import InputError
from mlpot.hessians.assembly import Assembly, Dense, Sparse, Trace
from mlpot.hessians.routes import terms_at

# Such a matrix takes 2.6 GB, and a sum of terms holds three at its peak.
MOST_DENSE_ATOMS = 6000


class Estimate(NamedTuple):
    value: float
    standard_error: float


def hessian(
    potential: Potential, atoms: Atoms, *, sparse: bool = False, compile: CompileMode = "auto"
) -> Any:
    """Second derivatives by positions, (3 atoms, 3 atoms) in eV/Å², with x, y and z running fastest.

    Args:
        potential: It runs in its own dtype, on its own device.
        atoms: In a periodic cell, an atom moves together with its images.
        sparse: Give a SciPy CSR array rather than a NumPy one.
        compile: "auto" compiles what is large or slow enough to repay it. True always does, and False never.
    """
    if not sparse and len(atoms) > MOST_DENSE_ATOMS:
        raise InputError(
            f"a dense Hessian is limited to {MOST_DENSE_ATOMS:,} atoms, and there are {len(atoms):,}: "
            "use mlpot.hessian with sparse=True, or mlpot.hessian_vector_product"
        )
    return _summed(potential, atoms, Sparse() if sparse else Dense(), compile)


def hessian_vector_product(
    potential: Potential, atoms: Atoms, vectors: ArrayLike, *, compile: CompileMode = "auto"
) -> np.ndarray:
    """The Hessian times `vectors`, in their shape: (..., atoms, 3) or (..., 3 atoms). It forms no matrix."""
    given, count = np.array(vectors, float), len(atoms)
    if given.shape[-2:] != (count, 3) and given.shape[-1:] != (3 * count,):
        raise InputError(
            f"vectors must have the shape (..., {count}, 3) or (..., {3 * count}), not {given.shape}"
        )
    if not given.size or not np.isfinite(given).all():
        raise InputError("vectors must hold at least one vector, and no NaN or infinity")
    with terms_at(potential, atoms, compile) as terms:
        return reduce(add, (term.products(given.reshape(-1, count, 3)) for term in terms)).reshape(
            given.shape
        )


def laplacian(potential: Potential, atoms: Atoms, *, compile: CompileMode = "auto") -> float:
    """The Hessian's trace in eV/Å², exactly. It takes as long as the Hessian, but not its memory."""
    return _summed(potential, atoms, Trace(), compile)


def estimate_laplacian(
    potential: Potential, atoms: Atoms, samples: int = 16, *, seed: int = 0, compile: CompileMode = "auto"
) -> Estimate:
    """The Hessian's trace in eV/Å², without bias, from its products with vectors of random signs.

    Returns:
        The named tuple `(value, standard_error)`.
    """
    if not isinstance(samples, int | np.integer) or samples < 2:
        raise InputError(f"samples must be a whole number of at least 2, not {samples!r}")
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (samples, len(atoms), 3))
    values = (signs * hessian_vector_product(potential, atoms, signs, compile=compile)).sum((1, 2))
    return Estimate(float(values.mean()), float(values.std(ddof=1) / samples**0.5))


def _summed(potential: Potential, atoms: Atoms, assembly: Assembly, mode: CompileMode) -> Any:
    with terms_at(potential, atoms, mode) as terms:
        return reduce(add, (term.assembled(assembly) for term in terms))
