"""Unedited ASE calculators through `mlpot.wrap`, against themselves, on about 2,000 atoms and one core.

Both get the frames of one MD run in order, so each builds its neighbor list as often as it would there.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet

FRAMES = 200
# The original gets fewer frames if it takes longer than this.
SECONDS = 20.0


def cases(files: Path) -> dict[str, tuple[Callable[[], Any], Atoms, float]]:
    """What makes the calculator, its crystal, and the temperature that it starts with in K."""
    from ase.calculators import eam, emt, lj, morse, tersoff
    from matscipy.calculators.eam import EAM

    copper, table = bulk("Cu", cubic=True) * 8, str(files / "CuNi.eam.alloy")
    alloy = bulk("Cu", a=3.75, cubic=True) * 8
    alloy.symbols = np.random.default_rng(0).choice(["Cu", "Ni", "Au"], len(alloy))
    argon, silicon = bulk("Ar", a=5.26, cubic=True) * 8, bulk("Si", cubic=True) * (6, 6, 7)
    return {
        "LennardJones": (lambda: lj.LennardJones(sigma=3.4, epsilon=0.0104), argon, 100),
        "MorsePotential": (lambda: morse.MorsePotential(epsilon=0.34, r0=2.6, rho0=4.5), copper, 600),
        "EMT": (emt.EMT, copper, 600),
        "EMT, three elements": (emt.EMT, alloy, 600),
        "EAM": (lambda: eam.EAM(potential=table), copper, 600),
        "Tersoff": (lambda: tersoff.Tersoff.from_lammps(files / "Si.tersoff"), silicon, 600),
        "matscipy's EAM": (lambda: EAM(table), copper, 600),
    }


def replay(calculator: Any, frames: list[Atoms]) -> tuple[float, np.ndarray]:
    """Seconds for each frame after the first, and the forces of the first."""
    atoms = frames[0].copy()
    atoms.calc = calculator
    forces, start, done = atoms.get_forces(), time.perf_counter(), 0
    while done + 1 < len(frames) and time.perf_counter() - start < SECONDS:
        atoms.positions = frames[done := done + 1].positions
        atoms.get_forces()
    return (time.perf_counter() - start) / done, forces


def trajectory(calculator: Any, atoms: Atoms, temperature: float) -> list[Atoms]:
    atoms = atoms.copy()
    atoms.calc = calculator
    spreads = np.sqrt(units.kB * temperature * atoms.get_masses())[:, None]
    atoms.set_momenta(spreads * np.random.default_rng(0).standard_normal((len(atoms), 3)))
    dynamics = VelocityVerlet(atoms, 4 * units.fs)
    dynamics.run(100)
    return [atoms.copy() for _ in dynamics.irun(FRAMES)]


def asap_seconds(python: str, frames: list[Atoms]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        ase.io.write(path := Path(folder, "frames.traj"), frames)
        return float(subprocess.check_output([python, __file__, str(path), "--as-asap"], text=True))


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, help="a folder with LAMMPS's CuNi.eam.alloy and Si.tersoff")
    parser.add_argument("--asap", help="a Python that has asap3, to time its EMT too")
    parser.add_argument("--only", default="", help="a part of the calculators' names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as-asap", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_asap:
        import asap3

        return print(replay(asap3.EMT(), ase.io.read(options.files, ":"))[0])
    import torch

    import mlpot

    torch.set_num_threads(1)
    for name, (make, atoms, temperature) in cases(options.files).items():
        if options.only not in name:
            continue
        start, wrapped = time.perf_counter(), mlpot.MLPotCalculator(mlpot.wrap(make()))
        wrapped.get_forces(atoms)
        first, frames = time.perf_counter() - start, trajectory(wrapped, atoms, temperature)
        steps, gains, over_asap = [], [], []
        for _ in range(options.rounds):
            (ours, found), (theirs, expected) = replay(wrapped, frames), replay(make(), frames)
            steps.append(1000 * ours)
            gains.append(theirs / ours)
            if options.asap and name.startswith("EMT"):
                over_asap.append(asap_seconds(options.asap, frames) / ours)
        print(f"{name}: {wrapped.evaluator.routes()[0].reason}; first forces in {first:.1f} s")
        error = np.abs(found - expected).max()
        print(f"  ms a step {spread(steps)}, gain {spread(gains)}, forces off by {error:.0e} eV/Å")
        if over_asap:
            print(f"  gain over asap3 {spread(over_asap)}")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
