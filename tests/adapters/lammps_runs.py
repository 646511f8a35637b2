"""Running the real LAMMPS, on this machine alone."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.data import atomic_masses, atomic_numbers

from tests.helpers import ROOT

# LAMMPS's own number of bar in 1 eV/Å³, which has only eight digits.
BAR = 1.6021765e6
_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}


def lammps_programs():
    """A LAMMPS that has been named must be there, so that CI cannot pass without it."""
    named = os.environ.get("MLPOT_TEST_LAMMPS")
    if not named:
        pytest.skip("needs LAMMPS: set MLPOT_TEST_LAMMPS to its conda environment, as docs/lammps.md says")
    programs = Path(named).resolve() / "bin"
    for name in ("lmp", "mpirun", f"python{sys.version_info.major}.{sys.version_info.minor}"):
        assert (programs / name).exists(), f"MLPOT_TEST_LAMMPS is {named}, which has no bin/{name}"
    return programs


def launch(ranks, program, *arguments, folder, **changes):
    """LAMMPS's Python borrows this one's packages, and leaves the count of threads to mlpot.

    The keywords change variables of the environment.
    """
    programs = lammps_programs()
    packages = [str(ROOT), *(entry for entry in sys.path if entry.endswith("site-packages"))]
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | _MPI
    variables |= {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": ":".join(packages)}
    # It ends itself, and with it all ranks, if they wait for each other for ever.
    mpirun = ["mpirun", "-np", str(ranks), "--oversubscribe", "--bind-to", "none", "--timeout", "500"]
    return subprocess.run(
        [*mpirun * (ranks > 1), program, *arguments],
        cwd=folder,
        env=variables | changes,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )


def run_input(ranks, text, folder, **changes):
    (folder / "input").write_text(text)
    return launch(ranks, "lmp", "-in", "input", "-log", "none", folder=folder, **changes)


@dataclass
class Case:
    """`types` has the element of each atom type. An element's atoms take its types in turn."""

    potential: object
    atoms: Atoms
    types: list
    lines: str
    run: str = "run 0"
    before_box: str = ""
    box_options: str = ""

    def input(self, name, units="metal"):
        atoms = self.atoms.copy()
        atoms.set_cell(atoms.cell.standard_form()[0], scale_atoms=True)
        (xx, _, _), (xy, yy, _), (xz, yz, zz) = atoms.cell.array.tolist()
        kinds = {one: [k + 1 for k, other in enumerate(self.types) if other == one] for one in self.types}
        placed = [
            f"create_atoms {kinds[symbol][k % len(kinds[symbol])]} single {x!r} {y!r} {z!r} remap yes"
            for k, (symbol, (x, y, z)) in enumerate(zip(atoms.symbols, atoms.positions.tolist(), strict=True))
        ]
        masses = [f"mass {k + 1} {atomic_masses[atomic_numbers[one]]}" for k, one in enumerate(self.types)]
        totals = ["pe", *(f"c_virial[{k}]" for k in (1, 2, 3, 6, 5, 4)), "lx", "xy", "ly", "xz", "yz", "lz"]
        stresses = " ".join(f"c_stress[{k}]" for k in (1, 2, 3, 6, 5, 4))
        return f"""clear
units {units}
processors * 1 1
{self.before_box}
region box prism 0 {xx!r} 0 {yy!r} 0 {zz!r} {xy!r} {xz!r} {yz!r}
create_box {len(self.types)} box {self.box_options}
{chr(10).join(placed + masses)}
{self.lines}
compute virial all pressure NULL virial
thermo_style custom step {" ".join(totals)}
{self.run}
print "{" ".join(f"$({total}:%.17g)" for total in totals)}" file {name}.totals screen no
compute energy all pe/atom
compute stress all stress/atom NULL virial
dump last all custom 1 {name}.dump type x y z fx fy fz c_energy {stresses}
dump_modify last sort id format float %.17g
run 0
undump last
"""

    def outcome(self, name, folder):
        """The structure that the run ended with, and what LAMMPS gave it, in ASE's units."""
        totals, rows = np.loadtxt(folder / f"{name}.totals"), np.loadtxt(folder / f"{name}.dump", skiprows=9)
        cell = np.zeros((3, 3))
        cell[np.tril_indices(3)] = totals[7:]
        atoms = Atoms([self.types[int(kind) - 1] for kind in rows[:, 0]], rows[:, 1:4], cell=cell, pbc=True)
        return atoms, {
            "energy": totals[0],
            "stress": -totals[1:7] / BAR,
            "forces": rows[:, 4:7],
            "energies": rows[:, 7],
            "stresses": rows[:, 8:] / BAR / atoms.get_volume(),
        }
