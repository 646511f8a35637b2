"""The standard MD cases, for mlpot and for LAMMPS."""

import argparse
import shutil
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet

import mlpot

CLASSICAL = ("lennard-jones", "eam", "stillinger-weber", "tersoff")


@dataclass
class Case:
    potential: Callable[[], Any]
    crystal: Atoms  # one cubic cell
    repeat: int  # for the standard size
    temperature: float  # K, of the first velocities
    time_step: float  # in ASE's unit
    lammps: str  # the input lines that differ between cases
    skin: float = 1.0  # of LAMMPS's neighbor list
    suffix: str = ""  # of LAMMPS's accelerated styles

    def atoms(self, repeat: int | None = None) -> Atoms:
        atoms = self.crystal.repeat(repeat or self.repeat)
        spread = np.sqrt(units.kB * self.temperature * atoms.get_masses())
        momenta = spread[:, None] * np.random.default_rng(0).normal(size=(len(atoms), 3))
        atoms.set_momenta(momenta - momenta.mean(axis=0))
        return atoms

    def served(self, repeat: int | None = None) -> Atoms:
        atoms = self.atoms(repeat)
        atoms.calc = mlpot.MLPotCalculator(self.potential(), compile=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not vanish")
            atoms.get_forces()
        return atoms

    def warmed(self, repeat: int | None = None) -> Atoms:
        """After 200 steps, in which a crystal melts or its neighbor counts spread."""
        atoms = self.served(repeat)
        self.time_steps(atoms, 200)
        return atoms

    def time_steps(self, atoms: Atoms, steps: int) -> float:
        """Seconds for each whole step of ASE's integrator."""
        dynamics = VelocityVerlet(atoms, self.time_step)
        start = time.perf_counter()
        dynamics.run(steps)
        return (time.perf_counter() - start) / steps


def standard_case(name: str, files: Path, model: Path | None = None) -> Case:
    """`files` holds LAMMPS's potential files, and `model` is a silicon network for the case "fast"."""
    if name == "lennard-jones":
        from mlpot.calculators.lennard_jones import loop_energy

        # With sigma, epsilon and the mass all 1, ASE's units are the reduced ones.
        crystal = bulk("Ar", a=(4 / 0.8442) ** (1 / 3), cubic=True)
        crystal.set_masses([1] * 4)
        lines = "pair_style lj/cut 2.5\npair_coeff 1 1 1 1"
        potential = partial(mlpot.wrap, loop_energy, cutoff=2.5)
        return Case(potential, crystal, 10, 1.44 / units.kB, 0.005, lines, skin=0.3)
    if name == "eam":
        from mlpot.calculators.eam import EAM

        file = files / "Cu_mishin1.eam.alloy"
        lines = f'pair_style eam/alloy\npair_coeff * * "{file}" Cu'
        return Case(lambda: _sites(EAM(file)), bulk("Cu", a=3.615, cubic=True), 10, 600, 2 * units.fs, lines)
    from mlpot.calculators.stillinger_weber import StillingerWeber
    from mlpot.calculators.tersoff import Tersoff

    style, kind = ("sw", StillingerWeber) if name == "stillinger-weber" else ("tersoff", Tersoff)
    file = files / f"Si.{style}"
    lines = f'pair_style {style}\npair_coeff * * "{file}" Si'
    potential = (lambda: model) if name == "fast" else lambda: _sites(kind(file))
    return Case(potential, bulk("Si", a=5.431, cubic=True), 8, 1000, units.fs, lines)


def parser_for_cases(description: str | None, model: bool = True) -> argparse.ArgumentParser:
    """With the options that say where the cases' files and LAMMPS are."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("potentials", type=Path, help="the folder of LAMMPS's potential files")
    if model:
        parser.add_argument("--model", type=Path, help="a `fast` network for silicon, as silicon.py writes")
    parser.add_argument("--lammps", default=shutil.which("lmp"), help="the lmp program")
    return parser


def _sites(model: Any) -> Any:
    return mlpot.wrap_site(model.site_energy, model.cutoff)
