"""Choosing an integrator, and taking out and putting back all that it remembers."""

from typing import Any

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import PropertyNotImplementedError
from ase.md.bussi import Bussi
from ase.md.langevin import Langevin
from ase.md.verlet import VelocityVerlet

from mlpot.errors import InputError
from mlpot.simulation.md.barostat import Barostat
from mlpot.simulation.md.settings import Settings
from mlpot.simulation.md.start import constraint_names


def integrator_for(atoms: Atoms, settings: Settings, random: np.random.Generator) -> Any:
    timestep, damping = settings.timestep * units.fs, settings.thermostat_time * units.fs
    if settings.ensemble == "nve":
        return VelocityVerlet(atoms, timestep)
    if settings.is_langevin:
        # ASE's own fixing of the center of mass biases the sampling.
        return Langevin(
            atoms, timestep, temperature_K=settings.temperature, friction=1 / damping, fixcm=False, rng=random
        )
    if settings.ensemble == "nvt":
        return Bussi(atoms, timestep, settings.temperature, damping, rng=random)
    return Barostat(atoms, settings)


def set_target(integrator: Any, temperature: float) -> None:
    """Of its thermostat, in K. The `conserved_energy` stays as it is."""
    if isinstance(integrator, Bussi):
        # ASE's has no method for it.
        integrator.temp = temperature * units.kB
        integrator.target_kinetic_energy = 0.5 * integrator.temp * integrator.ndof
    else:
        integrator.set_temperature(temperature_K=temperature)


def require_barostat(atoms: Atoms, settings: Settings) -> None:
    """Raise unless this structure and its calculator can run at constant pressure."""
    if atoms.constraints:
        raise InputError(
            f"the barostat cannot honour the structure's {', '.join(sorted(constraint_names(atoms)))}: "
            "use --ensemble nvt, or remove the constraints"
        )
    if not atoms.pbc[settings.moving_axes].all():
        raise InputError(
            f"--barostat {settings.barostat} needs a cell that is periodic along the axes that it moves, but "
            f"pbc is {atoms.pbc.tolist()}"
            + (". For a slab, name them: --barostat ab" * bool(atoms.pbc.any()))
        )
    try:
        atoms.get_stress()
    except PropertyNotImplementedError as error:
        raise InputError(f"NPT needs the stress: {error}") from error


def conserved_energy(integrator: Any, total_energy: float) -> float | None:
    """In eV, with what the thermostat and barostat hold. ASE's Langevin keeps no account of that."""
    if isinstance(integrator, Langevin):
        return None
    if isinstance(integrator, Barostat):
        return total_energy + integrator.energy()
    return total_energy - getattr(integrator, "transferred_energy", 0.0)


def state_of(integrator: Any) -> dict[str, np.ndarray]:
    """All that has changed since the integrator was made, but for the random numbers and the target."""
    atoms = integrator.atoms
    state = {"positions": atoms.positions, "momenta": atoms.get_momenta(), "cell": atoms.cell.array}
    if isinstance(integrator, Bussi):
        state["heat"] = integrator.transferred_energy
    state |= integrator.memory if isinstance(integrator, Barostat) else {}
    return {name: np.array(value, float) for name, value in state.items()}


def restore(integrator: Any, state: dict[str, np.ndarray]) -> None:
    """Into an integrator that was made as the first one was, from the same structure, and has its target."""
    atoms = integrator.atoms
    atoms.set_cell(state["cell"], apply_constraint=False)
    atoms.set_positions(state["positions"], apply_constraint=False)
    atoms.set_momenta(state["momenta"].copy(), apply_constraint=False)
    if isinstance(integrator, Bussi):
        integrator.transferred_energy = float(state["heat"])
    for name, array in integrator.memory.items() if isinstance(integrator, Barostat) else ():
        array[:] = state[name].ravel()
