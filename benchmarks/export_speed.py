"""Exported models in LAMMPS, against ASE, LAMMPS's own styles and the release: ratios with their spread.

Run it from the top of the repository, as `python -m benchmarks.export_speed`, with nothing else running.
A row is left out if its model is not given. Empty `--folder` after a change to mlpot.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from ase import Atoms

from benchmarks.cases import Case, standard_case
from benchmarks.peers import Run, exported, fastest_variant, other_calculator, parser_for_exports, run_lammps
from benchmarks.speed import Timer, report


class Bench:
    """Each row of the table is a method. Times are per atom, so that runs of unlike sizes compare."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.lammps = partial(run_lammps, options.lammps)

    def case(self, name: str) -> Case:
        model = getattr(self.options, name, None)
        case = standard_case("fast" if model else name, self.options.potentials.resolve(), model)
        return replace(case, repeat=3) if self.options.small else case

    def export(self, name: str) -> Case:
        return exported(self.case(name), name, self.options)

    def silicon(self, repeat: int | None = None) -> Atoms:
        """The same thermal state for every model."""
        return self.case("tersoff").warmed(2 if self.options.small else repeat)

    def in_lammps(self, case: Case, atoms: Atoms, steps: int) -> Timer:
        return lambda: self.lammps(case, atoms, steps).seconds / len(atoms)

    def in_ase(self, name: str, atoms: Atoms, steps: int) -> tuple[Timer, np.ndarray]:
        """Also the forces. Like a peer's, each run starts from `atoms`, with its neighbor list built."""
        case, moving = self.case(name), atoms.copy()
        moving.calc = case.served(2).calc

        def restart() -> np.ndarray:
            moving.positions = atoms.positions
            moving.set_momenta(atoms.get_momenta())
            return moving.get_forces()

        def timer() -> float:
            restart()
            return case.time_steps(moving, steps) / len(atoms)

        return timer, restart()

    def report(self, label: str, first: Timer, second: Timer, most_rounds: int = sys.maxsize) -> None:
        report(label, first, second, min(self.options.rounds, most_rounds), 1e6, "µs per atom")

    def compare(self, name: str, first: np.ndarray, second: np.ndarray) -> None:
        print(f"{name}: forces differ by {np.abs(first - second).max():.1e} eV/Å")

    def million(self) -> None:
        case, atoms, runs = self.export("fast"), self.silicon(5), list[Run]()

        def of(*copies: int) -> float:
            # So few steps that neither size rebuilds its list.
            runs.append(self.lammps(case, atoms, 3, copies))
            return runs[-1].seconds / len(atoms) / np.prod(copies)

        label = f"fast, {1000 * len(atoms):,} atoms / {32 * len(atoms):,}"
        self.report(label, lambda: of(10, 10, 10), lambda: of(4, 4, 2), most_rounds=3)
        print(f"LAMMPS peaks at {max(run.gigabytes for run in runs):.2f} GB")

    def ranks(self) -> None:
        case, atoms = self.export("fast"), self.silicon(5)

        def on(ranks: int) -> float:
            return self.lammps(case, atoms, 8, (4, 4, 4), ranks).seconds / len(atoms) / 64

        self.report(f"fast, {64 * len(atoms):,} atoms: one rank / two", lambda: on(1), lambda: on(2))

    def ase(self) -> None:
        case, atoms = self.export("fast"), self.silicon()
        in_ase, forces = self.in_ase("fast", atoms, 60)
        self.compare("fast in LAMMPS and in ASE", self.lammps(case, atoms, 0).forces, forces)
        self.report("fast in LAMMPS / in ASE", self.in_lammps(case, atoms, 60), in_ase)

    def tersoff(self) -> None:
        atoms = self.silicon()
        peer = self.in_lammps(
            fastest_variant(self.options.lammps, self.case("tersoff"), atoms, 100), atoms, 100
        )
        for name in filter(vars(self.options).get, ("fast", "tiny")):
            self.report(f"{name} / tersoff", self.in_lammps(self.export(name), atoms, 100), peer)

    def classical(self) -> None:
        for name in ("lennard-jones", "eam"):
            atoms = self.case(name).warmed()
            cases = self.export(name), fastest_variant(self.options.lammps, self.case(name), atoms, 300)
            self.compare(f"{name} and LAMMPS's own", *(self.lammps(case, atoms, 0).forces for case in cases))
            self.report(f"{name} / LAMMPS's own", *(self.in_lammps(case, atoms, 300) for case in cases))

    def accurate(self) -> None:
        atoms, options = self.silicon(), self.options
        with other_calculator(
            sys.executable,
            "mlpot:MLPotCalculator",
            options.accurate,
            python_path=str(options.release.resolve()),
            compile=not options.small,
        ) as release:
            # This run compiles.
            expected = release(atoms, 3).forces

            def theirs() -> float:
                return release(atoms, 3).seconds / len(atoms)

            in_ase, forces = self.in_ase("accurate", atoms, 5)
            self.compare("accurate in ASE and in the release", forces, expected)
            self.report("accurate: the release / in ASE", theirs, in_ase)
            case = self.export("accurate")
            self.compare(
                "accurate in LAMMPS and in the release", self.lammps(case, atoms, 0).forces, expected
            )
            self.report("accurate: the release / in LAMMPS", theirs, self.in_lammps(case, atoms, 5))


def main() -> None:
    parser = parser_for_exports(__doc__)
    parser.add_argument("--release", type=Path, help="a checkout of the release, commit 84d5d02")
    rows = ["ase", "tersoff", "classical", "ranks", "million", "accurate"]
    parser.add_argument("--only", nargs="+", choices=rows, default=rows)
    parser.add_argument("--rounds", type=int, default=5, help="three at most for the million atoms")
    parser.add_argument(
        "--small", action="store_true", help="only build and check: few atoms, and the release not compiled"
    )
    options = parser.parse_args()
    if options.release and not (options.release / "mlpot/__init__.py").exists():
        parser.error(f"{options.release} is no checkout of mlpot")
    torch.set_num_threads(1)
    possible = {
        "tersoff": options.fast or options.tiny,
        "classical": True,
        "accurate": options.accurate and options.release,
    }
    print(f"{'':<52}{'ratio (range)':<26}medians")
    for row in options.only:
        if possible.get(row, options.fast):
            getattr(Bench(options), row)()


if __name__ == "__main__":
    main()
