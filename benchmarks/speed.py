"""Whole MD steps of mlpot and of each peer that is given, taking turns. Prints ratios with their spread.

Run it from the top of the repository, as `python -m benchmarks.speed`, with nothing else running.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from ase import units
from ase.build import bulk
from torch import Tensor

import mlpot
from benchmarks.cases import CLASSICAL, Case, parser_for_cases, standard_case
from benchmarks.peers import Nothing, fastest_variant, other_calculator, run_lammps

Timer = Callable[[], float]


def report(label: str, first: Timer, second: Timer, rounds: int, scale: float, unit: str) -> None:
    times = np.array([[first(), second()] for _ in range(rounds)])
    ratios, (ours, theirs) = times[:, 0] / times[:, 1], scale * np.median(times, axis=0)
    spread = f"{np.median(ratios):.3g} ({ratios.min():.3g} to {ratios.max():.3g})"
    print(f"{label:<52}{spread:<26}{ours:.3g} against {theirs:.3g} {unit}", flush=True)


def steps_for(case: Case, atoms: object, seconds: float) -> int:
    """Also the warm-up, in which a crystal melts or its neighbor counts spread."""
    return max(20, round(seconds / case.time_steps(atoms, 200 if len(atoms) < 10_000 else 60)))


def against_lammps(name: str, case: Case, options: argparse.Namespace) -> None:
    atoms = case.served()
    steps = min(steps_for(case, atoms, 0.5), 400)
    peer = fastest_variant(options.lammps, case, atoms, steps)
    if name in CLASSICAL:
        error = np.abs(run_lammps(options.lammps, peer, atoms, 0).forces - atoms.get_forces()).max()
        print(f"{name}: forces differ from LAMMPS's by {error:.1e} eV/Å")
    ours, theirs = (
        lambda: case.time_steps(atoms, steps),
        lambda: run_lammps(options.lammps, peer, atoms, steps).seconds,
    )
    label = "LAMMPS" if name in CLASSICAL else "LAMMPS tersoff"
    report(f"{name} / {label}", ours, theirs, options.rounds, 1e6 / len(atoms), "µs per atom")


def against_mace(case: Case, options: argparse.Namespace) -> None:
    # At the standard size one step of MACE takes more memory than many machines have.
    atoms = case.served(4)
    steps = steps_for(case, atoms, 0.5)
    with other_calculator(options.mace, "small_mace:calculator") as mace:
        # TorchScript optimizes during the first calls.
        mace(atoms, 3)
        theirs, ours = lambda: mace(atoms, 2).seconds, lambda: case.time_steps(atoms, steps)
        report("MACE / fast, 512 atoms", theirs, ours, 3, 1e6 / len(atoms), "µs per atom")


def against_nothing(case: Case, options: argparse.Namespace) -> None:
    atoms, idle = case.served(2), case.atoms(2)
    idle.calc = Nothing(len(idle))
    ours, theirs = (lambda each=each: case.time_steps(each, 3000) for each in (atoms, idle))
    report("32 Lennard-Jones atoms / doing nothing", ours, theirs, options.rounds, 1e6, "µs per step")


class Yukawa(mlpot.PairPotential):
    def __init__(self) -> None:
        super().__init__(cutoff=6.0)

    def pair_energy(self, r: Tensor, numbers_i: Tensor, numbers_j: Tensor) -> Tensor:
        return 0.01 * numbers_i * numbers_j * torch.exp(-1.5 * r) / r


class PlainYukawa(Yukawa):
    def pair_energy(self, r: Tensor, numbers_i: Tensor, numbers_j: Tensor) -> Tensor:
        return 8.0 * torch.exp(-1.5 * r) / r


def against_wrapped(options: argparse.Namespace) -> None:
    """A user's `PairPotential` against the same function through `wrap_pair`, both in float64."""
    functions: dict[type, Callable[..., np.ndarray]] = {
        Yukawa: lambda r, numbers_i, numbers_j: 0.01 * numbers_i * numbers_j * np.exp(-1.5 * r) / r,
        PlainYukawa: lambda r: 8.0 * np.exp(-1.5 * r) / r,
    }
    for kind, symbols, repeat in product(functions, ("Cu4", "Cu2Ni2"), (2, 10)):
        crystal = bulk("Cu", cubic=True)
        crystal.symbols = symbols
        makers = kind().double, partial(mlpot.wrap_pair, functions[kind], 6.0)
        case, other = (Case(make, crystal, repeat, 300, units.fs, "") for make in makers)
        atoms = case.served()
        steps = steps_for(case, atoms, 0.1)
        ours, theirs = (partial(case.time_steps, each, steps) for each in (atoms, other.served()))
        report(
            f"{kind.__name__}, {atoms.symbols.formula:metal} / wrap_pair",
            ours,
            theirs,
            options.rounds,
            1e6,
            "µs per step",
        )


def on_two_cores(name: str, case: Case, options: argparse.Namespace) -> None:
    atoms = case.served(2 * case.repeat)
    steps = steps_for(case, atoms, 0.7)

    def on(threads: int) -> float:
        torch.set_num_threads(threads)
        case.time_steps(atoms, 2)
        seconds = case.time_steps(atoms, steps)
        torch.set_num_threads(1)
        return seconds

    report(
        f"{name}, {len(atoms):,} atoms: one core / two",
        lambda: on(1),
        lambda: on(2),
        options.rounds,
        1e6 / len(atoms),
        "µs per atom",
    )


def second_process(name: str, options: argparse.Namespace) -> None:
    def seconds(code: str, **variables: str) -> float:
        variables = os.environ | {"OMP_NUM_THREADS": "1"} | variables
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], check=True, env=variables)
        return time.perf_counter() - start

    code = (
        "from pathlib import Path; from benchmarks.cases import standard_case\n"
        f"case = standard_case({name!r}, Path({str(options.potentials)!r}), {str(options.model)!r})\n"
        "case.time_steps(case.served(3), 3)"
    )
    seconds(code)
    # With no compiler to be found, it could only fail if it needed one.
    ours, theirs = lambda: seconds(code, CXX="none"), lambda: seconds("import torch")
    report(f"{name}: a second process / import torch", ours, theirs, 3, 1, "s")


def main() -> None:
    parser = parser_for_cases(__doc__)
    parser.add_argument("--mace", help="the Python of an environment that has mace-torch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--only", nargs="+", default=["lammps", "mace", "small", "subclass", "cores", "start"]
    )
    options = parser.parse_args()
    options.potentials = options.potentials.resolve()
    torch.set_num_threads(1)
    names = [*CLASSICAL, *["fast"] * bool(options.model)]
    cases = {name: standard_case(name, options.potentials, options.model) for name in names}
    print(f"{'':<52}{'ratio (range)':<26}medians")
    for name in names if options.lammps and "lammps" in options.only else ():
        against_lammps(name, cases[name], options)
    if options.mace and options.model and "mace" in options.only:
        against_mace(cases["fast"], options)
    if "small" in options.only:
        against_nothing(cases["lennard-jones"], options)
    if "subclass" in options.only:
        against_wrapped(options)
    for name in names if "cores" in options.only else ():
        on_two_cores(name, cases[name], options)
    for name in names if "start" in options.only else ():
        second_process(name, options)


if __name__ == "__main__":
    main()
