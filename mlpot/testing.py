"""The physics that every potential must pass. Each check raises `AssertionError` with what it measured.

Checks run on a float64 copy of the potential. Give them a small structure without symmetry, such as a
rattled one: where forces are zero anyway, little can go wrong.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress

from mlpot.core.batch import Batch
from mlpot.core.derivatives import UNIT_STRAINS, VOIGT_COLUMNS, VOIGT_ROWS
from mlpot.core.geometry import Structure
from mlpot.core.local import is_local
from mlpot.core.placement import placed_copy
from mlpot.core.potential import Potential, device_of
from mlpot.core.verifier import Verifiers
from mlpot.errors import InputError
from mlpot.func.comparison import Checker
from mlpot.func.differences import ROUNDING
from mlpot.serving import probes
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
    moved = probes.displaced(Structure.from_atoms(atoms), np.array([3.71, -8.13, 0.59])).to_atoms()
    _require("translation", _results(potential, moved), _results(potential, atoms), tolerance)


def check_rotation(potential: Potential, atoms: Atoms, *, tolerance: float = 1e-8) -> None:
    """Turning atoms and cell keeps the energy, and turns forces and stress."""
    turned, expected = probes.deformed(Structure.from_atoms(atoms), probes.TURN), _results(potential, atoms)
    expected["forces"] = expected["forces"] @ probes.TURN
    if "stress" in expected:
        expected["stress"] = probes.TURN.T @ expected["stress"] @ probes.TURN
    _require("rotation", _results(potential, turned.to_atoms()), expected, tolerance)


def check_permutation(potential: Potential, atoms: Atoms, *, tolerance: float = 1e-8) -> None:
    """Renumbering the atoms renumbers the forces."""
    order, expected = probes.cyclic_order(np.zeros(len(atoms))), _results(potential, atoms)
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
    calculator, moves = _calculator(potential), probes.unit_moves(len(atoms), 20)
    claimed = -np.tensordot(np.array(moves), calculator.get_forces(atoms))
    _require_derivatives("forces", calculator, atoms, probes.displaced, moves, claimed, tolerance)


def check_stress(potential: Potential, atoms: Atoms, *, tolerance: float = 1e-5) -> None:
    """Stress times volume equals central differences of the energy under strain."""
    if not potential.has_stress or atoms.cell.rank < 3:
        raise InputError("checking stress needs a potential that has stress, and a cell with a volume")
    calculator = _calculator(potential)
    name, claimed = "stress times volume", calculator.get_stress(atoms) * atoms.get_volume()
    _require_derivatives(name, calculator, atoms, probes.strained, UNIT_STRAINS, claimed, tolerance)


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


def _require_derivatives(
    name: str,
    calculator: MLPotCalculator,
    atoms: Atoms,
    change: Callable[[Structure, np.ndarray], Structure],
    directions: Iterable[np.ndarray],
    claimed: np.ndarray,
    tolerance: float,
) -> None:
    def energy(structure: Structure) -> float:
        return calculator.get_potential_energy(structure.to_atoms())

    # Rounding of a large total energy alone puts this much into a difference quotient.
    tolerance += ROUNDING * abs(calculator.get_potential_energy(atoms)) / _STEP
    changed = partial(change, Structure.from_atoms(atoms))
    found = probes.compare_along(Checker([_STEP], tolerance), energy, changed, directions, claimed)
    estimates = np.concatenate([each.estimates[0] for each in found])
    _require("finite differences", {name: claimed}, {name: estimates}, tolerance)


def _require(check: str, found: _Results, expected: _Results, tolerance: float) -> None:
    """`tolerance` is relative to the largest expected entry of each quantity, or to 1 if that is larger."""
    for name, values in expected.items():
        difference, allowed = np.abs(found[name] - values).max(), tolerance * max(1.0, np.abs(values).max())
        if not difference <= allowed:
            raise AssertionError(f"{check}: {name} off by {difference:.3g}, where {allowed:.3g} is allowed")
