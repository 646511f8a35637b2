"""`least_squares`: the parameters of formulas, with their standard errors."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np
import scipy.optimize
from ase.data import chemical_symbols

from mlpot.compiler.modes import with_autograd
from mlpot.core.potential import Potential
from mlpot.core.verifier import potentials_in
from mlpot.data.sources import Source
from mlpot.errors import InputError, WrapError
from mlpot.serving.metrics import UNITS
from mlpot.training.constants import Constant, bounded_constants, has_constants
from mlpot.training.per_structure import frames_of, require_potential
from mlpot.training.reference_energies import offsets_in, with_offsets_for
from mlpot.training.residuals import Residuals, assign

# A direction in which the residuals change less than this, relative to the best one, is not determined.
_RANK_TOLERANCE = 1e-7
# The covariance of so many numbers takes 800 MB.
_MOST_NUMBERS = 10_000
_LARGE_ENERGY_ERROR = 0.05  # eV/atom


@dataclass(frozen=True, eq=False, repr=False)
class LeastSquaresFit:
    """What `least_squares` found. It prints as a table. Parameters are in their function's own units.

    Attributes:
        potential: A copy with the fitted values. With `free_offsets`, it is a sum that also holds those.
        params: Each value by name: a number, or an array.
        standard_errors: The same for their errors: infinite where the data do not determine a value, and
            NaN where it sits on a bound.
        names: Of the rows of `covariance`, as in "depth" or "table[0, 1]".
        covariance: (names, names), with NaN between names that have no finite error.
        on_bound: The names that sit on a bound. The others' errors are with these held fixed.
        undetermined: The names that can change, alone or together, with no effect on the residuals.
        offsets: With `free_offsets`, the eV that `potential` has gained for each atom, by element.
        rmse: Of whichever were fitted of "energy" in eV/atom, "forces" in eV/Å and "stress" in eV/Å³.
        converged: False if the solver ran out of evaluations.
    """

    potential: Potential
    params: dict[str, Any]
    standard_errors: dict[str, Any]
    names: tuple[str, ...]
    covariance: np.ndarray
    on_bound: tuple[str, ...]
    undetermined: tuple[str, ...]
    offsets: dict[str, float]
    rmse: dict[str, float]
    converged: bool

    def __repr__(self) -> str:
        notes = dict.fromkeys(self.on_bound, "on a bound")
        notes |= dict.fromkeys(self.undetermined, "not determined")
        values, errors = (
            np.concatenate([np.ravel(x) for x in d.values()]) for d in (self.params, self.standard_errors)
        )
        width = max(map(len, self.names))
        lines = [
            f"{name:<{width}} {value:>14.8g}  {notes.get(name, f'± {error:.2g}')}"
            for name, value, error in zip(self.names, values, errors, strict=True)
        ]
        lines += [f"offset of {symbol}: {value:.8g} eV" for symbol, value in self.offsets.items()]
        lines.append("RMSE: " + ", ".join(f"{k} {1000 * x:.4g} m{UNITS[k]}" for k, x in self.rmse.items()))
        return "\n".join(lines + ["The solver has not converged."] * (not self.converged))


def least_squares(
    potential: Potential,
    frames: Source,
    *,
    bounds: Mapping[str, Sequence[Any]] | None = None,
    energy_weight: float = 1.0,
    forces_weight: float = 1.0,
    stress_weight: float = 1.0,
    free_offsets: bool = False,
    max_evaluations: int | None = None,
    **reading: Any,
) -> LeastSquaresFit:
    """Fit the parameters of formulas with SciPy's solver, from exact Jacobians.

    Those are the `trainable` ones of wrapped functions, and all that are not frozen in a `PairPotential` or
    `SitePotential`, unless it is a neural network: one with more than 64 numbers in torch layers.

    It minimizes the sum of squared errors of each energy per atom, force component and stress component,
    times the weights given here and the frames' own. Standard errors take these weighted errors to be
    independent and alike, so a weight is best 1/σ², for the noise σ in that label.

    Args:
        potential: Is not changed. In a sum, networks and other terms stay as they are. A name that several
            terms share gets the term's index in front, as in "1.depth".
        frames: Labelled `Atoms`, or a file that `mlpot.read` takes.
        bounds: `(lower, upper)` by name: numbers, arrays, or None for no bound. They replace those that
            a function was wrapped with, and the fitted function keeps them.
        energy_weight: Of the squared error in eV/atom.
        forces_weight: Of the squared error in eV/Å.
        stress_weight: Of the squared error in eV/Å³.
        free_offsets: Also fit a constant for each element, for labels with another zero of energy.
        max_evaluations: Of the residuals. By default 100 for each parameter.
        reading: Options of `mlpot.read`, such as `format` and `units`.
    """
    require_potential(potential)
    weights = energy_weight, forces_weight, stress_weight
    if not all(isinstance(weight, Real) and 0 <= weight < math.inf for weight in weights):
        raise InputError(f"the weights must be finite numbers, zero or more, not {weights}")
    if max_evaluations is not None and not (isinstance(max_evaluations, int) and max_evaluations > 0):
        raise InputError(f"max_evaluations must be a positive whole number, not {max_evaluations!r}")
    with with_autograd():
        # Two copies, since wild trial values may push a function onto a slower route for good.
        trial, fitted = copy.deepcopy(potential), copy.deepcopy(potential)
        constants = _isolated_constants(trial, bounds)
        names = [name for each in constants for name in each.entry_names()]
        columns = [(each.tensor.numpy(force=True), each.lower, each.upper) for each in constants]
        start, lower, upper = np.concatenate([np.reshape(each, (3, -1)) for each in columns], axis=1)
        # A float32 value may lie a rounding outside.
        start = np.clip(start, lower, upper)
        data = frames_of(frames, **reading)
        if not len(data):
            raise InputError("there are no frames to fit to")
        residuals = Residuals(trial, [each.tensor for each in constants], data, weights, free_offsets)
        _require_finite(residuals, start)
        residuals.leaders = leaders = _leaders(constants, start, residuals.jacobian)
        values, errors, jacobian, converged = _solve(residuals, start, lower, upper, max_evaluations)
        values = values[leaders]
        assign([each.tensor for each in bounded_constants(fitted, bounds)], values)
        offsets = {}
        if residuals.offsets_fitted:
            changes = residuals.offsets(values).tolist()
            offsets = {chemical_symbols[z]: change for z, change in zip(data.elements, changes, strict=True)}
            fitted = _with_offsets(fitted, data.elements, changes)
    on_bound = _on_bound(values, lower, upper, errors, jacobian, _scales(start))
    covariance, undetermined = _covariance(errors, jacobian, ~on_bound, residuals.offsets_fitted)
    on_bound, undetermined, covariance = (
        on_bound[leaders],
        undetermined[leaders],
        covariance[leaders][:, leaders],
    )
    fit = LeastSquaresFit(
        potential=fitted,
        params=_by_name(values, constants),
        standard_errors=_by_name(np.sqrt(covariance.diagonal()), constants),
        names=tuple(names),
        covariance=covariance,
        on_bound=tuple(names[index] for index in np.flatnonzero(on_bound)),
        undetermined=tuple(names[index] for index in np.flatnonzero(undetermined)),
        offsets=offsets,
        rmse={
            name: float(np.sqrt(np.mean((errors / residuals.roots)[residuals.kinds == kind] ** 2)))
            for kind, name in enumerate(UNITS)
            if kind in residuals.kinds
        },
        converged=converged,
    )
    _warn_about(fit)
    error = 0 if free_offsets or fit.on_bound or not converged else fit.rmse.get("energy", 0)
    if error > _LARGE_ENERGY_ERROR and error > 2 * residuals.energy_scatter():
        warnings.warn(
            f"the energies are still {error:.2g} eV/atom off, worse than a constant for each element. "
            "If the labels have another zero of energy, pass free_offsets=True",
            stacklevel=2,
        )
    return fit


def _with_offsets(potential: Potential, elements: Sequence[int], changes: Sequence[float]) -> Potential:
    """`changes` in eV are added to its term of offsets, which it gets if it has none."""
    result = with_offsets_for(potential, elements)
    term = offsets_in(result)
    assert term is not None
    term.offsets.data[term.species_of[list(elements)]] += term.offsets.new_tensor(changes)
    if offsets_in(potential) is None:
        # They are no parameter of the user's, whose gradient anyone would ask for.
        term.requires_grad_(False)
    return result


def _isolated_constants(potential: Potential, bounds: Mapping[str, Sequence[Any]] | None) -> list[Constant]:
    """Those to fit, in float64, with all other parameters frozen."""
    constants = bounded_constants(potential, bounds)
    if not constants:
        raise InputError(
            "there is nothing to fit: name parameters in `trainable` when you wrap the function. "
            "A neural network is for mlpot.fit"
        )
    if len({each.name for each in constants}) < len(constants):
        raise InputError("two functions within one term have trainable parameters of the same name")
    if (count := sum(each.tensor.numel() for each in constants)) > _MOST_NUMBERS:
        raise InputError(
            f"{count:,} numbers are too many for least squares, which takes {_MOST_NUMBERS:,}: fit parts of "
            'the tables, as in trainable=["table[0, :50]"], or use mlpot.fit'
        )
    for part in filter(has_constants, potentials_in(potential)):
        part.double()
    potential.requires_grad_(False).eval()
    for each in constants:
        each.tensor.requires_grad_()
    return constants


def _require_finite(residuals: Residuals, start: np.ndarray) -> None:
    if not (finite := np.isfinite(residuals(start))).all():
        raise InputError(f"{residuals.places[finite.argmin()]}: the starting values give NaN or infinity")


def _leaders(
    constants: Sequence[Constant], start: np.ndarray, jacobian_at: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Each variable's index, or its mirror image's in a table by two elements whose order has no effect.

    The data would leave the two halves free to drift apart, which no pair energy allows.
    """
    leaders, jacobian = np.arange(len(start)), cache(partial(jacobian_at, start))
    ends = np.cumsum([each.lower.size for each in constants])
    for each, indices in zip(constants, np.split(leaders.copy(), ends[:-1]), strict=True):
        own = indices.reshape(each.lower.shape)
        if own.ndim < 2 or not len(own) == len(own[0]) > 1:
            continue
        if all(np.array_equal(x, x.swapaxes(0, 1)) for x in (start[own], each.lower, each.upper)):
            ours, mirrored = jacobian()[:, own], jacobian()[:, own.swapaxes(0, 1)]
            if (np.abs(ours - mirrored) <= 1e-9 * np.abs(ours).max(0)).all():
                leaders[own] = np.minimum(own, own.swapaxes(0, 1))
    return leaders


def _scales(start: np.ndarray) -> np.ndarray:
    return np.where(start != 0, np.abs(start), 1.0)


def _solve(
    residuals: Residuals, start: np.ndarray, lower: np.ndarray, upper: np.ndarray, most: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """The best values, the residuals and Jacobian there, and whether the solver converged."""
    values, is_used = start, np.zeros(len(start), bool)
    errors, jacobian, converged = residuals(values), residuals.jacobian(values), True
    # Entries of a table that no frame reads would slow the solver, and might drift. Others may wake them.
    while converged and (jacobian.any(0) & ~is_used).any():
        is_used |= jacobian.any(0)
        values, converged = _minimize(residuals, values, is_used, _scales(start), (lower, upper), most)
        errors, jacobian = residuals(values), residuals.jacobian(values)
    return values, errors, jacobian, converged


def _minimize(
    residuals: Residuals,
    start: np.ndarray,
    is_used: np.ndarray,
    scales: np.ndarray,
    limits: tuple[np.ndarray, np.ndarray],
    most: int | None,
) -> tuple[np.ndarray, bool]:
    """Over the variables that are used."""
    # SciPy stops when a step is small beside all the variables together, so they must be of one size.
    scales = scales[is_used]

    def values_at(scaled: np.ndarray) -> np.ndarray:
        values = start.copy()
        values[is_used] = scaled * scales
        return np.clip(values, *limits)

    def errors(scaled: np.ndarray) -> np.ndarray:
        try:
            return residuals(values_at(scaled))
        except WrapError:
            # The step has left the function's domain, and the solver will try a shorter one.
            return np.full(len(residuals.roots), np.nan)

    def gradients(scaled: np.ndarray) -> np.ndarray:
        jacobian = residuals.jacobian(values_at(scaled))[:, is_used]
        if not np.isfinite(jacobian).all():
            raise InputError(
                f"the function has no finite gradient by its parameters at {values_at(scaled)}: give bounds"
            )
        return jacobian * scales

    with np.errstate(over="ignore"):
        found = scipy.optimize.least_squares(
            errors,
            start[is_used] / scales,
            gradients,
            tuple(side[is_used] / scales for side in limits),
            ftol=1e-12,
            xtol=1e-12,
            gtol=1e-15,
            max_nfev=most,
        )
    return values_at(found.x), bool(found.success)


def _on_bound(
    values: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    errors: np.ndarray,
    jacobian: np.ndarray,
    scales: np.ndarray,
) -> np.ndarray:
    """The solver stays strictly inside, so a value counts if it is near a bound and is pressed against it."""
    curvatures = np.square(jacobian).sum(0)
    reached = values - errors @ jacobian / np.where(curvatures > 0, curvatures, np.inf)
    gaps = np.minimum(values - lower, upper - values) / scales
    return (gaps < 1e-9) | ((gaps < 1e-4) & ((reached < lower) | (reached > upper)))


def _covariance(
    errors: np.ndarray, jacobian: np.ndarray, is_free: np.ndarray, offsets: int
) -> tuple[np.ndarray, np.ndarray]:
    """s² (JᵀJ)⁻¹ over the directions that the data determine, and which variables have a part in others."""
    columns = jacobian[:, is_free]
    norms = np.linalg.norm(columns, axis=0)
    norms[norms == 0] = 1
    _, singular, directions = np.linalg.svd(columns / norms, full_matrices=False)
    kept = singular > _RANK_TOLERANCE * singular.max(initial=0)
    spread = directions[kept] / singular[kept, None] / norms
    freedom = len(errors) - kept.sum() - offsets
    covariance = np.full((len(is_free), len(is_free)), np.nan)
    undetermined = is_free.copy()
    if freedom > 0:
        covariance[np.ix_(is_free, is_free)] = errors @ errors / freedom * (spread.T @ spread)
        undetermined[is_free] = np.square(directions[kept]).sum(0) < 1 - 1e-10
    covariance[undetermined] = covariance[:, undetermined] = np.nan
    covariance[undetermined, undetermined] = np.inf
    return covariance, undetermined


def _by_name(flat: np.ndarray, constants: Sequence[Constant]) -> dict[str, Any]:
    parts = np.split(flat, np.cumsum([each.tensor.numel() for each in constants])[:-1])
    return {
        each.name: part.reshape(each.tensor.shape) if each.tensor.ndim else part.item()
        for each, part in zip(constants, parts, strict=True)
    }


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + f" and {len(names) - 12:,} more" * (len(names) > 12)


def _warn_about(fit: LeastSquaresFit) -> None:
    if not fit.converged:
        warnings.warn("the fit has not converged: raise max_evaluations, or start nearer", stacklevel=3)
    if fit.on_bound:
        warnings.warn(f"on a bound, and so with no standard error: {_listed(fit.on_bound)}", stacklevel=3)
    if fit.undetermined:
        warnings.warn(
            f"these data do not determine {_listed(fit.undetermined)}: fit fewer parameters, or add frames",
            stacklevel=3,
        )
