"""The programs that mlpot is timed against, each in a process of its own."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units

from benchmarks.cases import Case

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


class Nothing:
    """A calculator that costs nothing, so that what is left is ASE's own step."""

    def __init__(self, count: int) -> None:
        self.forces = np.zeros((count, 3))

    def get_forces(self, atoms: Atoms) -> np.ndarray:
        return self.forces

    def get_potential_energy(self, atoms: Atoms, force_consistent: bool = False) -> float:
        return 0.0


def run_lammps(program: str, case: Case, atoms: Atoms, steps: int) -> tuple[float, np.ndarray]:
    """From the state of `atoms`: seconds for each step, and the forces before the first."""
    # LAMMPS's metal units have ps, and a mass that makes ASE's velocities right in them.
    picosecond = 1000 * units.fs
    lengths = atoms.cell.lengths().tolist()
    data = [
        f"\n{len(atoms)} atoms\n1 atom types",
        *(f"0 {x!r} {k}lo {k}hi" for x, k in zip(lengths, "xyz", strict=True)),
    ]
    for title, prefix, rows in (
        ("Atoms", " 1", atoms.get_positions(wrap=True)),
        ("Velocities", "", atoms.get_velocities() * picosecond),
    ):
        data += [
            f"\n{title}\n",
            *(f"{k + 1}{prefix} {x!r} {y!r} {z!r}" for k, (x, y, z) in enumerate(rows.tolist())),
        ]
    script = f"""units metal
read_data atoms.data
mass 1 {atoms.get_masses()[0]}
{case.lammps}
neigh_modify every 1 delay 0 check yes
timestep {case.time_step / picosecond}
fix 1 all nve
run 0
write_dump all custom forces.txt fx fy fz modify sort id format float %.17g
run {steps}
"""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "atoms.data").write_text("\n".join(data) + "\n")
        done = subprocess.run(
            [program, "-log", "none"],
            input=script,
            cwd=folder,
            env=ONE_THREAD,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(f"LAMMPS failed:\n{done.stdout[-1000:]}{done.stderr[-3000:]}")
        forces = np.loadtxt(Path(folder, "forces.txt"), skiprows=9)
    return float(re.findall(r"Loop time of (\S+)", done.stdout)[-1]) / steps, forces


def run_mace(python: str, atoms: Atoms) -> float:
    """Seconds for each step, from `mace_step.py` in MACE's own environment."""
    with tempfile.TemporaryDirectory() as folder:
        ase.io.write(Path(folder, "atoms.xyz"), atoms.copy())
        command = [python, str(Path(__file__).resolve().with_name("mace_step.py")), "atoms.xyz"]
        output = subprocess.run(
            command, cwd=folder, env=ONE_THREAD, capture_output=True, text=True, check=True
        ).stdout
    return float(output.split()[-1])
