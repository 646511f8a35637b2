"""Making a structure ready to move: its constraints, its degrees of freedom and its first velocities."""

import warnings
from collections.abc import Callable

import numpy as np
from ase import Atoms, units
from ase.md.velocitydistribution import Stationary, ZeroRotation

from mlpot.errors import InputError
from mlpot.simulation.md.settings import Settings

# ASE's other constraints are written for optimizers, and mistreat momenta or do not count what they fix.
RIGID_BONDS = frozenset(["FixBondLengths", "FixLinearTriatomic"])
_INTERNAL = RIGID_BONDS | {"Hookean"}
_ANCHORS = frozenset(["FixAtoms", "FixCartesian", "FixScaled", "FixedLine", "FixedPlane", "FixCom"])
_VELOCITY_COLUMNS = ("vel", "velo", "velocity", "velocities")
# Of a net force or torque to the forces themselves. Rounding and mesh errors stay far below it.
_NEGLIGIBLE = 1e-3


class MovingAtoms(Atoms):
    """ASE's thermostats and temperature ask the atoms for their degrees of freedom, which leave in the drift
    and spin that a run never has. A molecule of nine atoms would run 29% too hot."""

    resting_motions = 0

    def get_number_of_degrees_of_freedom(self) -> int:
        return int(super().get_number_of_degrees_of_freedom()) - self.resting_motions


def constraint_names(atoms: Atoms) -> set[str]:
    return {type(constraint).__name__ for constraint in atoms.constraints}


def has_velocities(atoms: Atoms) -> bool:
    return bool(atoms.get_momenta().any())


def moving_copy(structure: Atoms) -> MovingAtoms:
    """With no calculator. Raises if no ensemble could move it."""
    atoms = MovingAtoms(structure.numbers, structure.positions, cell=structure.cell, pbc=structure.pbc)
    atoms.arrays.update({name: array.copy() for name, array in structure.arrays.items()})
    atoms.info, atoms.constraints = dict(structure.info), structure.copy().constraints
    for name in [name for name in atoms.arrays if name.lower() in _VELOCITY_COLUMNS]:
        del atoms.arrays[name]
        if not has_velocities(atoms):
            warnings.warn(
                f"the column {name} is ignored, since its unit is unknown: give momenta", stacklevel=2
            )
    massless = np.flatnonzero(~(atoms.get_masses() > 0))
    if len(massless):
        raise InputError(f"atoms {massless[:10].tolist()} need a mass above zero")
    if np.shape(atoms.get_momenta()) != (len(atoms), 3) or not np.isfinite(atoms.get_momenta()).all():
        raise InputError("the structure's momenta must be three finite numbers for each atom")
    for name in sorted(constraint_names(atoms) - _INTERNAL - _ANCHORS):
        raise InputError(f"the structure has a {name} constraint, which ASE's integrators cannot honour")
    _refuse_oblique_constraints(atoms)
    # Rigid bonds take their lengths from the first geometry that they are applied to.
    atoms.set_positions(atoms.positions)
    return atoms


def _refuse_oblique_constraints(atoms: Atoms) -> None:
    """ASE's FixScaled does work on the atoms unless the free directions are at right angles to the others."""
    for constraint in atoms.constraints:
        if type(constraint).__name__ == "FixScaled":
            push = np.random.default_rng(0).normal(size=(len(atoms), 3))
            moved, momenta = atoms.positions + push, push.copy()
            constraint.adjust_positions(atoms, moved)
            constraint.adjust_momenta(atoms, momenta)
            work = np.sum((push - momenta) * momenta, axis=1)
            if not (np.allclose(moved - atoms.positions, momenta, atol=1e-4) and abs(work).max() < 1e-4):
                raise InputError(
                    "the structure fixes some atoms along oblique cell vectors (FixScaled), which ASE's "
                    "integrators cannot honour: use FixedLine or FixedPlane"
                )


def set_in_motion(atoms: MovingAtoms, settings: Settings, random: np.random.Generator) -> None:
    """Keep its velocities or draw new ones, and count its degrees of freedom. It needs its calculator."""
    drawn = settings.new_velocities or not has_velocities(atoms)
    if drawn:
        atoms.set_momenta(np.sqrt(atoms.get_masses())[:, None] * random.normal(size=(len(atoms), 3)))
    else:
        atoms.set_momenta(atoms.get_momenta())
    # Langevin's noise drives the drift and spin like any other motion.
    conserved = [] if settings.is_langevin else _conserved_motions(atoms)
    for remove, count in conserved:
        _require_freedom(atoms.get_number_of_degrees_of_freedom() - count)
        before, energy = atoms.get_momenta(), atoms.get_kinetic_energy()
        with np.errstate(divide="ignore", invalid="ignore"):
            remove(atoms, preserve_temperature=False)
        if not drawn and settings.ensemble == "nve":
            # In NVE a file's drift or spin may be the very point, as with a projectile.
            rests = energy - atoms.get_kinetic_energy() <= 1e-9 * energy
            atoms.set_momenta(before)
            count *= rests
        atoms.resting_motions += int(count)
    _require_freedom(atoms.get_number_of_degrees_of_freedom())
    if drawn:
        atoms.set_momenta(atoms.get_momenta() * np.sqrt(settings.temperature / atoms.get_temperature()))
    if settings.rescales_velocities and atoms.get_kinetic_energy() < 1e-3 * units.kB:
        raise InputError("the atoms are all but at rest, so this thermostat has nothing to scale")


def _require_freedom(count: int) -> None:
    if count < 1:
        raise InputError("the structure has no degree of freedom: its atoms are fixed, or it has only one")


def _conserved_motions(atoms: Atoms) -> list[tuple[Callable[..., None], int]]:
    """ASE's function to remove each, and its count. A function may hold a trap or a field, so forces tell."""
    if constraint_names(atoms) - _INTERNAL:
        return []
    probe, random = atoms.copy(), np.random.default_rng(0)
    # Away from any symmetric point, where the forces would cancel anyway.
    probe.positions += random.normal(0, 0.01, (len(atoms), 3)) + random.normal(0, 0.02, 3)
    probe.calc = atoms.calc
    probe.constraints = [each for each in probe.constraints if type(each).__name__ not in RIGID_BONDS]
    forces, arms = probe.get_forces(), probe.positions - probe.get_center_of_mass()
    negligible = _NEGLIGIBLE * np.linalg.norm(forces)
    if np.linalg.norm(forces.sum(axis=0)) > negligible:
        return []
    radius = np.sqrt(np.mean(np.sum(arms**2, axis=1)))
    if atoms.pbc.any() or np.linalg.norm(np.cross(arms, forces).sum(axis=0)) > negligible * radius:
        return [(Stationary, 3)]
    linear = len(atoms) == 2 or (len(atoms) == 3 and "FixLinearTriatomic" in constraint_names(atoms))
    return [(Stationary, 3), (ZeroRotation, 2 if linear else 3)]
