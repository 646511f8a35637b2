"""The programs that mlpot is timed against, each in a process of its own."""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms, units

import mlpot
from benchmarks.cases import Case, parser_for_cases

PRESETS = ("tiny", "fast", "accurate")
# No peer finds mlpot unless it is told where. Ranks talk through shared memory.
ALONE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
    "OMP_NUM_THREADS": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
}
# What makes each of LAMMPS's variants use one thread and double precision.
PACKAGES = {"": "", "opt": "", "omp": "package omp 1", "intel": "package intel 0 omp 1 mode double"}
# LAMMPS's metal units have ps, and a mass that makes ASE's velocities right in them.
PICOSECOND = 1000 * units.fs


class Run(NamedTuple):
    seconds: float  # for each step
    forces: np.ndarray  # before the first step
    gigabytes: float = np.nan  # the peak of the first rank's resident memory, on Linux


class Nothing:
    """A calculator that costs nothing, so that what is left is ASE's own step."""

    def __init__(self, count: int) -> None:
        self.forces = np.zeros((count, 3))

    def get_forces(self, atoms: Atoms) -> np.ndarray:
        return self.forces

    def get_potential_energy(self, atoms: Atoms, force_consistent: bool = False) -> float:
        return 0.0


def data_file(atoms: Atoms) -> tuple[str, np.ndarray]:
    """Turned into LAMMPS's axes, with types in the order of the symbols; and the rotation that turns back."""
    cell, rotation = atoms.cell.standard_form()
    _, firsts, types = np.unique(list(atoms.symbols), return_index=True, return_inverse=True)
    lines = [f"\n{len(atoms)} atoms\n{len(firsts)} atom types"]
    lines += [f"0 {cell[k, k]} {axis}lo {axis}hi" for k, axis in enumerate("xyz")]
    if not atoms.cell.orthorhombic:
        lines.append(f"{cell[1, 0]} {cell[2, 0]} {cell[2, 1]} xy xz yz")
    lines += ["\nMasses\n", *(f"{k} {mass}" for k, mass in enumerate(atoms.get_masses()[firsts], 1))]
    for title, prefixes, rows in (
        ("Atoms", types + 1, atoms.get_positions(wrap=True)),
        ("Velocities", [""] * len(atoms), atoms.get_velocities() * PICOSECOND),
    ):
        lines.append(f"\n{title}\n")
        turned = zip(prefixes, (rows @ rotation.T).tolist(), strict=True)
        lines += [f"{k} {prefix} {x} {y} {z}" for k, (prefix, (x, y, z)) in enumerate(turned, 1)]
    return "\n".join(lines) + "\n", rotation


def run_lammps(
    program: str,
    case: Case,
    atoms: Atoms,
    steps: int,
    copies: tuple[int, int, int] = (1, 1, 1),
    ranks: int = 1,
    python_path: str = "",
) -> Run:
    """From the state of `atoms`, repeated along each axis. The forces are those on the first copy."""
    program = os.path.abspath(shutil.which(program) or program)
    variables = ALONE | {"PATH": f"{Path(program).parent}:{ALONE['PATH']}", "PYTHONPATH": python_path}
    mpirun = f"mpirun -np {ranks} --allow-run-as-root --oversubscribe --bind-to none".split()
    data, rotation = data_file(atoms)
    with tempfile.TemporaryDirectory() as folder:
        # LAMMPS dumps while it sets up a run, which it does not time.
        script = f"""{PACKAGES[case.suffix]}
suffix {case.suffix or "off"}
units metal
read_data atoms.data
replicate {" ".join(map(str, copies))}
group first id <= {len(atoms)}
{case.lammps}
neighbor {case.skin} bin
neigh_modify every 1 delay 0 check yes
timestep {case.time_step / PICOSECOND}
fix 1 all nve
dump 1 first custom {steps + 1} "{folder}/forces.txt" fx fy fz
dump_modify 1 sort id format float %.17g
run {steps}
shell 'grep VmHWM /proc/$PPID/status > {folder}/memory.txt'
"""
        Path(folder, "atoms.data").write_text(data)
        Path(folder, "input").write_text(script)
        command = [*mpirun * (ranks > 1), program, "-log", "none", "-in", "input"]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"LAMMPS failed:\n{done.stdout[-1000:]}{done.stderr[-3000:]}")
        forces = np.loadtxt(Path(folder, "forces.txt"), skiprows=9) @ rotation
        peak = re.findall(r"\d+", Path(folder, "memory.txt").read_text()) or [np.nan]
    seconds = float(re.findall(r"Loop time of (\S+)", done.stdout)[-1])
    return Run(seconds / max(steps, 1), forces, 1024e-9 * float(peak[0]))


def fastest_variant(program: str, case: Case, atoms: Atoms, steps: int) -> Case:
    """Times each variant of the case's pair style that this LAMMPS has, and prints which is the fastest."""
    style = re.findall(r"pair_style (\S+)", case.lammps)[0]
    listed = subprocess.run([program, "-h"], env=ALONE, capture_output=True, text=True).stdout.split()
    names = {suffix: f"{style}/{suffix}".rstrip("/") for suffix in PACKAGES}
    costs = {
        suffix: 1e6 * run_lammps(program, replace(case, suffix=suffix), atoms, steps).seconds / len(atoms)
        for suffix, name in names.items()
        if name in listed or not suffix
    }
    best = min(costs, key=costs.__getitem__)
    tried = ", ".join(f"{names[suffix]} {cost:.3g}" for suffix, cost in costs.items())
    print(f"LAMMPS's fastest is {names[best]}: {tried} µs per atom", flush=True)
    return replace(case, suffix=best)


def parser_for_exports(description: str | None) -> argparse.ArgumentParser:
    parser = parser_for_cases(description, model=False)
    for preset in PRESETS:
        parser.add_argument(f"--{preset}", type=Path, help="a model of this preset for silicon")
    parser.add_argument("--folder", type=Path, default=Path("output/exports"), help="keeps the exports")
    return parser


def exported(case: Case, name: str, options: argparse.Namespace) -> Case:
    """The case with its potential as LAMMPS's pair style. An export already in the folder is used again."""
    potential, elements, folder = case.potential(), sorted(case.crystal.symbols.species()), options.folder
    source = potential.read_bytes() if isinstance(potential, Path) else b""
    name = f"{name.replace('-', '_')}_{zlib.crc32(source):08x}"
    if not any(Path(folder, name).glob("*.so")):
        folder.mkdir(parents=True, exist_ok=True)
        prefix = Path(shutil.which(options.lammps)).resolve().parents[1]
        mlpot.export(potential, folder / name, elements=elements, kim_prefix=prefix)
    lines = f'shell cd "{folder.resolve()}"\npair_style kim {name}\npair_coeff * * ' + " ".join(elements)
    return replace(case, lammps=lines, suffix="")


@contextmanager
def other_calculator(
    python: str, maker: str, *arguments: object, python_path: str = "", **keywords: object
) -> Iterator[Callable[[Atoms, int], Run]]:
    """Runs steps of 1 fs with the calculator that `module:name` makes in another environment.

    Its process stays between runs, so whatever it compiles in the first is not timed in the others.
    """
    script = Path(__file__).resolve().with_name("serve.py")
    command = [python, str(script), maker, json.dumps([arguments, keywords], default=str)]
    variables, pipes = (
        ALONE | {"PYTHONPATH": python_path},
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=variables, stderr=log, text=True, **pipes) as process,
    ):

        def run(atoms: Atoms, steps: int) -> Run:
            state = {"numbers": atoms.numbers, "positions": atoms.positions, "cell": atoms.cell.array}
            state |= {"pbc": atoms.pbc, "momenta": atoms.get_momenta()}
            print(json.dumps([state, steps], default=np.ndarray.tolist), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                log.seek(0)
                raise SystemExit(f"{maker} failed:\n{log.read()[-3000:]}")
            seconds, forces = json.loads(answer)
            return Run(seconds, np.array(forces))

        yield run
