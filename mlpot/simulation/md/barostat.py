"""Constant pressure and temperature, by the equations of Martyna, Tobias and Klein.

It takes the steps of ASE's `IsotropicMTKNPT`, `MTKNPT` and `MaskedMTKNPT`. Those keep their state private, so
a run of theirs could not be continued.
"""

import numpy as np
from ase import Atoms, units
from scipy.special import exprel

from mlpot.simulation.md.settings import Settings

# The shares of a step in Suzuki and Yoshida's scheme of fourth order.
_SHARES = np.array([1, -(2 ** (1 / 3)), 1]) / (2 - 2 ** (1 / 3))


class _Chain:
    """Three Nosé-Hoover thermostats, of which the first acts on `freedom` momenta and has this `weight`."""

    def __init__(self, thermal_energy: float, time: float, freedom: int, weight: int) -> None:
        self.positions, self.momenta = np.zeros(3), np.zeros(3)
        self._time, self._weights, self._freedoms = time, np.array([weight, 1, 1]), np.array([freedom, 1, 1])
        self._aim_at(thermal_energy)

    def _aim_at(self, thermal_energy: float) -> None:
        self._masses = thermal_energy * self._time**2 * self._weights
        self._targets = thermal_energy * self._freedoms

    def set_thermal_energy(self, thermal_energy: float) -> None:
        """In eV. Its time, its rates of friction and its `energy` stay as they are."""
        energy, rates = self.energy(), self.momenta / self._masses
        self._aim_at(thermal_energy)
        self.momenta[:] = rates * self._masses
        # The positions act on nothing and only keep the account, so the work of this change is booked there.
        self.positions[0] += (energy - self.energy()) / self._targets[0]

    def energy(self) -> float:
        return self._targets @ self.positions + (self.momenta**2 / self._masses).sum() / 2

    def advance(self, kinetic_energy: float, time: float) -> float:
        """Gives the factor by which to scale the momenta that have this energy."""
        scale = 1.0
        for part in _SHARES * time:
            self._push((2, 1, 0), kinetic_energy * scale**2, part / 2)
            self.positions += part * self.momenta / self._masses
            scale *= np.exp(-part * self.momenta[0] / self._masses[0])
            self._push((0, 1, 2), kinetic_energy * scale**2, part / 2)
        return scale

    def _push(self, links: tuple[int, ...], kinetic_energy: float, time: float) -> None:
        momenta, masses = self.momenta, self._masses
        for k in links:
            drag = np.exp(-time / 2 * momenta[k + 1] / masses[k + 1]) if k < 2 else 1.0
            drive = momenta[k - 1] ** 2 / masses[k - 1] if k else 2 * kinetic_energy
            momenta[k] = (momenta[k] * drag + time * (drive - self._targets[k])) * drag


class Barostat:
    """The cell's rate of strain is a sum of fixed (3, 3) modes, each of which has a momentum.

    Attributes:
        memory: All its state but the atoms', by the names in the restart file. It is changed in place.
    """

    def __init__(self, atoms: Atoms, settings: Settings) -> None:
        self.atoms, self._masses = atoms, atoms.get_masses()[:, None]
        self._timestep, self._pressure = settings.timestep * units.fs, settings.pressure * units.GPa
        thermal_energy, cell_time = settings.temperature * units.kB, settings.barostat_time * units.fs
        # One mass for all of a ramp. That of its cold end could make the cell swing too fast for the steps.
        self._cell_mass = (len(atoms) + 1) * (settings.highest_temperature * units.kB) * cell_time**2
        if settings.barostat == "isotropic":
            self._modes, freedom, weight = np.eye(3).reshape(1, 9), 1, 9
            self._cell_mass *= 3
        elif settings.barostat == "full":
            self._modes, freedom, weight = np.eye(9), 6, 6
        else:
            axes = atoms.cell.array / atoms.cell.lengths()[:, None] * np.c_[settings.moving_axes]
            self._modes = np.einsum("ki,kj->kij", axes, axes).reshape(3, 9)
            freedom = weight = sum(settings.moving_axes)
        self._cell_momenta, count = np.zeros(len(self._modes)), atoms.get_number_of_degrees_of_freedom()
        self._chain = _Chain(thermal_energy, settings.thermostat_time * units.fs, count, count)
        self._cell_chain = _Chain(thermal_energy, cell_time, freedom, weight)
        self.memory = {"cell_momenta": self._cell_momenta}
        for name, chain in (("thermostat", self._chain), ("barostat", self._cell_chain)):
            self.memory |= {f"{name}_positions": chain.positions, f"{name}_momenta": chain.momenta}

    def energy(self) -> float:
        """In eV: what it adds to the atoms' total energy, to give a conserved one."""
        held = self._chain.energy() + self._cell_chain.energy() + self._cell_kinetic_energy()
        return held + self._pressure * self.atoms.cell.volume

    def set_temperature(self, temperature_K: float) -> None:
        for chain in (self._chain, self._cell_chain):
            chain.set_thermal_energy(temperature_K * units.kB)

    def step(self) -> None:
        atoms, time, half = self.atoms, self._timestep, self._timestep / 2
        momenta = self._thermalized(atoms.get_momenta(), half)
        self._push_cell(momenta, half)
        rates, axes = np.linalg.eigh((self._cell_momenta @ self._modes).reshape(3, 3) / self._cell_mass)
        growth, decay = rates * time, -(rates + rates.sum() / (3 * len(atoms))) * half
        # The exact solutions for a constant rate of strain, as matrices with these eigenvalues.
        factors = np.array([np.exp(growth), time * exprel(growth), np.exp(decay), half * exprel(decay)])
        stretch, drift, drag, kick = (axes * factors[:, None]) @ axes.T
        momenta = momenta @ drag + atoms.get_forces() @ kick
        atoms.positions = atoms.positions @ stretch + (momenta / self._masses) @ drift
        atoms.set_cell(atoms.cell.array @ stretch)
        momenta = momenta @ drag + atoms.get_forces() @ kick
        self._push_cell(momenta, half)
        atoms.set_momenta(self._thermalized(momenta, half))

    def _cell_kinetic_energy(self) -> float:
        return (self._cell_momenta**2).sum() / (2 * self._cell_mass)

    def _thermalized(self, momenta: np.ndarray, time: float) -> np.ndarray:
        self._cell_momenta *= self._cell_chain.advance(self._cell_kinetic_energy(), time)
        return momenta * self._chain.advance((momenta**2 / self._masses).sum() / 2, time)

    def _push_cell(self, momenta: np.ndarray, time: float) -> None:
        kinetic, volume = momenta.T @ (momenta / self._masses), self.atoms.cell.volume
        isotropic = kinetic.trace() / (3 * len(momenta)) - self._pressure * volume
        force = kinetic - volume * self.atoms.get_stress(voigt=False) + isotropic * np.eye(3)
        self._cell_momenta += time * self._modes @ force.ravel()
