"""Choosing one of ASE's integrators, and taking out and putting back all that it remembers."""

from functools import reduce
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import PropertyNotImplementedError
from ase.md.bussi import Bussi
from ase.md.langevin import Langevin
from ase.md.nose_hoover_chain import MTKNPT, IsotropicMTKNPT, MaskedMTKNPT
from ase.md.verlet import VelocityVerlet

from mlpot.errors import InputError
from mlpot.simulation.md.settings import Settings
from mlpot.simulation.md.start import constraint_names

# ASE has no restart, so this reaches into its integrators. The names on the left are part of the restart
# file's format, so the attributes can move.
_CHAINS = {
    "positions": "_q",
    "momenta": "_p",
    "thermostat_positions": "_thermostat._eta",
    "thermostat_momenta": "_thermostat._p_eta",
    "barostat_positions": "_barostat._xi",
    "barostat_momenta": "_barostat._p_xi",
}
_MEMORY: dict[type, dict[str, str]] = {
    VelocityVerlet: {},
    Langevin: {},
    Bussi: {"heat": "transferred_energy"},
    IsotropicMTKNPT: _CHAINS | {"strain": "_eps", "cell_momenta": "_p_eps"},
    MTKNPT: _CHAINS | {"cell": "_h", "cell_momenta": "_p_g"},
    MaskedMTKNPT: _CHAINS | {"cell": "_h", "cell_momenta": "_p_c"},
}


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
    pressure, cell_damping = settings.pressure * units.GPa, settings.barostat_time * units.fs
    arguments = atoms, timestep, settings.temperature, pressure, damping, cell_damping
    if settings.barostat == "isotropic":
        return IsotropicMTKNPT(*arguments)
    if settings.barostat == "full":
        return MTKNPT(*arguments)
    return MaskedMTKNPT(*arguments, mask=_moving_axes(settings))


def require_barostat(atoms: Atoms, settings: Settings) -> None:
    """Raise unless this structure and its calculator can run at constant pressure."""
    if atoms.constraints:
        raise InputError(
            f"ASE's barostat cannot honour the structure's {', '.join(sorted(constraint_names(atoms)))}: "
            "use --ensemble nvt, or remove the constraints"
        )
    if not atoms.pbc[_moving_axes(settings)].all():
        raise InputError(
            f"--barostat {settings.barostat} needs a cell that is periodic along the axes that it moves, but "
            f"pbc is {atoms.pbc.tolist()}"
            + (". For a slab, name them: --barostat ab" * bool(atoms.pbc.any()))
        )
    try:
        atoms.get_stress()
    except PropertyNotImplementedError as error:
        raise InputError(f"NPT needs the stress: {error}") from error


def _moving_axes(settings: Settings) -> list[bool]:
    return [settings.barostat in ("isotropic", "full") or axis in settings.barostat for axis in "abc"]


def conserved_energy(integrator: Any, total_energy: float) -> float | None:
    """In eV, with what the thermostat and barostat hold. ASE's Langevin keeps no account of that."""
    if isinstance(integrator, Langevin):
        return None
    if isinstance(integrator, IsotropicMTKNPT | MTKNPT):
        return float(integrator.get_conserved_energy())
    return total_energy - getattr(integrator, "transferred_energy", 0.0)


def state_of(integrator: Any) -> dict[str, np.ndarray]:
    """All that has changed since the integrator was made, but for the random numbers."""
    atoms = integrator.atoms
    state = {"positions": atoms.positions, "momenta": atoms.get_momenta(), "cell": atoms.cell.array}
    for name, path in _MEMORY[type(integrator)].items():
        state[name] = reduce(getattr, path.split("."), integrator)
    return {name: np.array(value, float) for name, value in state.items()}


def restore(integrator: Any, state: dict[str, np.ndarray]) -> None:
    """Into an integrator that was made as the first one was, from the same structure."""
    atoms = integrator.atoms
    atoms.set_cell(state["cell"], apply_constraint=False)
    atoms.set_positions(state["positions"], apply_constraint=False)
    atoms.set_momenta(state["momenta"].copy(), apply_constraint=False)
    for name, path in _MEMORY[type(integrator)].items():
        *owners, attribute = path.split(".")
        value = state[name].copy() if state[name].ndim else float(state[name])
        setattr(reduce(getattr, owners, integrator), attribute, value)
