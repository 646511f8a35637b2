"""The physics that every potential must pass. Each check raises `AssertionError` with what it measured.

Checks run on a float64 copy of the potential. Give them a small structure without symmetry, such as a
rattled one: where forces are zero anyway, little can go wrong.
"""

import numpy as np
import torch
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress
from scipy.spatial.transform import Rotation

from mlpot.core.batch import Batch
from mlpot.core.derivatives import VOIGT_COLUMNS, VOIGT_ROWS
from mlpot.core.local import is_local
from mlpot.core.placement import placed_copy
from mlpot.core.potential import Potential, device_of
from mlpot.core.verifier import Verifiers
from mlpot.errors import InputError
from mlpot.serving.calculator import MLPotCalculator
from mlpot.serving.samples import predict

__all__ = [
    "check_all",
    "check_batching",
    "check_compiled",
    "check_extensivity",
    "check_forces",
    "check_permutation",
    "check_rotation",
    "check_stress",
    "check_translation",
]

_Results = dict[str, np.ndarray]
_STEP = 1e-5


def check_all(potential: Potential, atoms: Atoms, *, compile: bool = True) -> None:
    """Run every check that applies, and report all that fail. `compile=False` leaves out the slow one."""
    checks = [
        check_translation,
        check_rotation,
        check_permutation,
        check_extensivity,
        check_forces,
        check_batching,
    ]
    if potential.has_stress and atoms.cell.rank == 3:
        checks.append(check_stress)
    # D3 and ASE calculators, say, are never compiled.
    if compile and any(map(_may_compile, potential.terms)):
        checks.append(check_compiled)
    failures = []
    for check in checks:
        try:
            check(potential, atoms)
        except AssertionError as error:
            failures.append(str(error))
    if failures:
        raise AssertionError("\n".join(failures))


def check_translation(potential: Potential, atoms: Atoms, *, tolerance: float = 1e-8) -> None:
    """Moving all atoms together changes nothing."""
    moved = atoms.copy()
    moved.positions += [3.71, -8.13, 0.59]
    _require("translation", _results(potential, moved), _results(potential, atoms), tolerance)


def check_rotation(potential: Potential, atoms: Atoms, *, tolerance: float = 1e-8) -> None:
    """Turning atoms and cell keeps the energy, and turns forces and stress."""
    rotation = Rotation.from_rotvec([0.7, -1.1, 0.4]).as_matrix()
    turned = atoms.copy()
    turned.positions, turned.cell = atoms.positions @ rotation.T, atoms.cell.array @ rotation.T
    expected = _results(potential, atoms)
    expected["forces"] = expected["forces"] @ rotation.T
    if "stress" in expected:
        expected["stress"] = rotation @ expected["stress"] @ rotation.T
    _require("rotation", _results(potential, turned), expected, tolerance)


def check_permutation(potential: Potential, atoms: Atoms, *, tolerance: float = 1e-8) -> None:
    """Renumbering the atoms renumbers the forces."""
    cycle = np.random.default_rng(0).permutation(len(atoms))
    order = np.empty_like(cycle)
    order[cycle] = np.roll(cycle, 1)  # one cycle, so that no atom keeps its place
    expected = _results(potential, atoms)
    expected["forces"] = expected["forces"][order]
    _require("permutation", _results(potential, _plain(atoms)[order]), expected, tolerance)


def check_extensivity(potential: Potential, atoms: Atoms, *, tolerance: float = 1e-8) -> None:
    """A doubled cell, or two copies of a molecule far apart, has twice the energy."""
    atoms = _plain(atoms)
    expected = _results(potential, atoms)
    if atoms.pbc.any():
        doubled = atoms.repeat(1 + np.eye(3, dtype=int)[atoms.pbc.argmax()])
    else:
        distant = atoms.copy()
        gap = potential.reach + 1 if np.isfinite(potential.reach) else 1e5
        distant.positions[:, 0] += np.ptp(atoms.positions[:, 0]) + gap
        doubled = atoms + distant
        expected.pop("stress", None)
    expected |= {"energy": 2 * expected["energy"], "forces": np.tile(expected["forces"], (2, 1))}
    _require("extensivity", _results(potential, doubled), expected, tolerance)


def check_forces(potential: Potential, atoms: Atoms, *, tolerance: float = 1e-5) -> None:
    """Forces equal central differences of the energy, for up to 20 atoms spread through the structure."""
    calculator = _calculator(potential)
    chosen = np.unique(np.linspace(0, len(atoms) - 1, 20).astype(int))
    slopes = np.zeros((len(chosen), 3))
    for row, axis in np.ndindex(slopes.shape):
        for sign in (1, -1):
            moved = _plain(atoms)
            moved.positions[chosen[row], axis] += sign * _STEP
            slopes[row, axis] += sign * calculator.get_potential_energy(moved) / (2 * _STEP)
    found = {"forces": calculator.get_forces(atoms)[chosen]}
    _require("finite differences", found, {"forces": -slopes}, tolerance + _rounding(calculator, atoms))


def check_stress(potential: Potential, atoms: Atoms, *, tolerance: float = 1e-5) -> None:
    """Stress times volume equals central differences of the energy under strain."""
    if not potential.has_stress or atoms.cell.rank < 3:
        raise InputError("checking stress needs a potential that has stress, and a cell with a volume")
    calculator = _calculator(potential)
    slopes = np.zeros(6)
    for component, (row, column) in enumerate(zip(VOIGT_ROWS, VOIGT_COLUMNS, strict=True)):
        for sign in (1, -1):
            deformation = np.eye(3)
            deformation[row, column] += sign * _STEP / 2
            deformation[column, row] += sign * _STEP / 2
            strained = _plain(atoms)
            strained.set_cell(atoms.cell.array @ deformation, scale_atoms=True)
            slopes[component] += sign * calculator.get_potential_energy(strained) / (2 * _STEP)
    found = {"stress times volume": calculator.get_stress(atoms) * atoms.get_volume()}
    _require(
        "finite differences", found, {"stress times volume": slopes}, tolerance + _rounding(calculator, atoms)
    )


def check_batching(potential: Potential, atoms: Atoms, *, tolerance: float = 1e-8) -> None:
    """Structures evaluated together, as in training, get the results that they get alone."""
    other = _plain(atoms)
    other.rattle(0.03, seed=1)
    other.positions, other.cell = 1.02 * other.positions, 1.02 * other.cell.array
    frames = [other, atoms, other]
    placed = placed_copy(potential, dtype="float64")
    with torch.no_grad():
        batch = Batch.from_atoms(frames, potential.cutoff).to(device_of(placed))
        energy, forces, stress = (value.cpu().numpy() for value in predict(placed, batch))
    found = {"energy": energy * len(atoms), "forces": forces.reshape(3, -1, 3), "stress": stress}
    alone = [_results(potential, frame) for frame in frames]
    expected = {name: np.array([each[name] for each in alone]) for name in alone[0]}
    if "stress" in expected:
        expected["stress"] = expected["stress"][:, VOIGT_ROWS, VOIGT_COLUMNS]
    _require("batching", found, expected, tolerance)


def check_compiled(potential: Potential, atoms: Atoms, *, tolerance: float = 1e-8) -> None:
    """The compiled path equals eager, here and at another geometry. It takes up to a minute.

    It fails if no term could be compiled, since it would then compare eager with eager. In a sum, one
    that cannot warns and runs eagerly, as it does in the calculator.
    """
    compiled = _calculator(potential, compile=True)
    other = _plain(atoms)
    other.rattle(0.05, seed=2)
    for frame in (atoms, other):
        _require("compilation", _results_from(compiled, frame), _results(potential, frame), tolerance)
    routes = compiled.evaluator.routes()
    if not any(route.backend == "compiled" for route in routes):
        reasons = sorted({route.reason for route in routes})
        raise AssertionError(f"compilation: nothing was compiled, because {'; '.join(reasons)}")


def _may_compile(term: Potential) -> bool:
    return (is_local(term) or term.why_eager is None) and Verifiers(term).opaque_route() is None


def _calculator(potential: Potential, compile: bool = False) -> MLPotCalculator:
    return MLPotCalculator(potential, dtype="float64", compile=compile)


def _plain(atoms: Atoms) -> Atoms:
    copy = atoms.copy()
    copy.set_constraint()
    return copy


def _results(potential: Potential, atoms: Atoms) -> _Results:
    return _results_from(_calculator(potential), atoms)


def _results_from(calculator: MLPotCalculator, atoms: Atoms) -> _Results:
    results = {
        "energy": np.array(calculator.get_potential_energy(atoms)),
        "forces": calculator.get_forces(atoms),
    }
    if "stress" in calculator.results:
        results["stress"] = voigt_6_to_full_3x3_stress(calculator.results["stress"])
    return results


def _rounding(calculator: MLPotCalculator, atoms: Atoms) -> float:
    """The error that rounding of a large total energy alone puts into a difference quotient."""
    return 4 * np.finfo(float).eps * abs(calculator.get_potential_energy(atoms)) / _STEP


def _require(check: str, found: _Results, expected: _Results, tolerance: float) -> None:
    """`tolerance` is relative to the largest expected entry of each quantity, or to 1 if that is larger."""
    for name, values in expected.items():
        difference, allowed = np.abs(found[name] - values).max(), tolerance * max(1.0, np.abs(values).max())
        if not difference <= allowed:
            raise AssertionError(f"{check}: {name} off by {difference:.3g}, where {allowed:.3g} is allowed")
