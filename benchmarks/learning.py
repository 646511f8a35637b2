"""`mlpot.learn` from one structure, judged on MD of its teacher that it never saw.

    python -m benchmarks.learning SYSTEM [--seed 0] [--selection random] [--survive] [--lammps lmp]

The systems are Cu3Au (EMT), Si (Stillinger-Weber), aspirin (GFN2-xTB, which needs tblite) and Li6PS5Cl
(7net-0, which needs sevenn). Models, reports and the teacher's frames go to output/learning/. A model that is
there is used again, so that `--lammps` can time it later, with nothing else running.
"""

import argparse
import logging
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
import numpy as np
import torch
from ase import Atoms, units
from ase.build import bulk, diamond100, diamond111
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.langevin import Langevin
from ase.spacegroup import crystal

import mlpot
from benchmarks.cases import Case
from benchmarks.peers import exported, run_lammps
from benchmarks.speed import report
from mlpot.calculators.stillinger_weber import StillingerWeber


def copper_gold() -> Atoms:
    atoms = bulk("Cu", a=3.72, cubic=True)
    atoms.symbols[0] = "Au"
    return atoms.repeat(2)


def aspirin() -> Atoms:
    """Planar but for the ester, from usual bond lengths, and relaxed with the teacher."""
    turns = np.radians(60 * np.arange(6))
    outward = np.c_[np.cos(turns), np.sin(turns), np.zeros(6)]
    ring = Atoms("C6H4", np.r_[1.4 * outward, 2.48 * outward[2:]])
    acid = Atoms("COOH", [[2.89, 0, 0], [3.6, 0.98, 0], [3.42, -1.24, 0], [4.39, -1.15, 0]])
    ester = [[1.33, 2.43, 0], [1.9, 2.95, 1.13], [1.83, 2.45, 2.22], [2.61, 4.23, 0.8]]
    methyl = [[1.95, 4.9, 0.23], [3.47, 4.0, 0.16], [2.95, 4.72, 1.71]]
    return mlpot.relax(mlpot.wrap(xtb()), ring + acid + Atoms("OCOCH3", ester + methyl))[0].copy()


def argyrodite() -> Atoms:
    """In F-43m, with lithium on the 24g sites."""
    sites = {"Li": (0.25, 0.25, 0.023), "P": (0.5, 0.5, 0.5), "Cl": (0, 0, 0)}
    basis = [*sites.values(), (0.25, 0.25, 0.25), (0.6185, 0.6185, 0.6185)]
    return crystal([*sites, "S", "S"], basis, spacegroup=216, cellpar=[10.1] * 3 + [90] * 3)


def stillinger_weber() -> Any:
    silicon = StillingerWeber()
    return mlpot.wrap_site(silicon.site_energy, cutoff=silicon.cutoff)


def xtb() -> Any:
    from tblite.ase import TBLite

    return TBLite(method="GFN2-xTB", verbosity=0)


def sevennet() -> Any:
    from sevenn.calculator import SevenNetCalculator

    return SevenNetCalculator("7net-0", device="cpu")


class System(NamedTuple):
    start: Callable[[], Atoms]
    teacher: Callable[[], Any]
    temperatures: tuple[float, float]  # K
    labels: int
    minutes: float
    timestep: float  # fs
    test_steps: int  # of the teacher's MD at each temperature
    picoseconds: float  # to survive
    is_cheap: bool  # whether mlpot compiles the teacher, so that it can run long and at constant pressure


SYSTEMS = {
    "Cu3Au": System(copper_gold, EMT, (300, 1800), 200, 10, 4.0, 8000, 1000, True),
    "Si": System(
        lambda: bulk("Si", cubic=True).repeat(2),
        stillinger_weber,
        (300, 3000),
        300,
        15,
        2.5,
        12000,
        1000,
        True,
    ),
    "aspirin": System(aspirin, xtb, (300, 600), 400, 30, 0.5, 3000, 100, False),
    "Li6PS5Cl": System(argyrodite, sevennet, (300, 1000), 300, 60, 2.0, 300, 100, False),
}


def as_potential(teacher: Any) -> mlpot.Potential:
    return teacher if isinstance(teacher, mlpot.Potential) else mlpot.wrap(teacher)


def teachers_frames(system: System, start: Atoms) -> list[Atoms]:
    """From the last two thirds of runs at three temperatures. Each goes on from the hotter one before."""
    frames: list[Atoms] = []
    steps, every, random = system.test_steps, system.test_steps // 30, np.random.default_rng(1234)
    atoms, teacher = start.copy(), system.teacher()
    for temperature in np.linspace(*system.temperatures, 3)[::-1]:
        run: list[Atoms] = []
        if system.is_cheap:
            # From the crystal, and then from the melt.
            for begin in (start, atoms)[
                : 1 + (system.temperatures[0] < temperature < system.temperatures[1])
            ]:
                own: list[Atoms] = []
                settings = {
                    "temperature": temperature,
                    "pressure": 1e-4,
                    "timestep": system.timestep,
                    "seed": 1234,
                }
                atoms = mlpot.md(
                    as_potential(teacher), begin, steps=steps, observers=(own.append, every), **settings
                )
                run += own[len(own) // 3 :]
        else:
            atoms.calc = teacher
            atoms.set_momenta(
                random.normal(size=(len(atoms), 3))
                * (atoms.get_masses()[:, None] * units.kB * temperature) ** 0.5
            )
            friction = 0.02 / units.fs
            dynamics = Langevin(
                atoms,
                system.timestep * units.fs,
                temperature_K=temperature,
                friction=friction,
                rng=random,
                fixcm=False,
            )
            for part in range(30):
                dynamics.run(every)
                frame = atoms.copy()
                frame.calc = SinglePointCalculator(
                    frame, energy=atoms.get_potential_energy(), forces=atoms.get_forces()
                )
                run += [frame] * (part >= 10)
        for frame in run:
            frame.info = {"config_type": f"{temperature:.0f}K"}
        frames += run
    return frames


def survival(model: mlpot.Potential, start: Atoms, picoseconds: float, **settings: Any) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            end = mlpot.md(model, start, steps=round(1000 * picoseconds / settings["timestep"]), **settings)
        except mlpot.MLPotError as error:
            return f"FAILED: {error}"
    doubts = "".join(f"; {each.message}" for each in caught)
    return f"{len(end)} atoms ran {picoseconds:g} ps at {settings['temperature']:g} K{doubts}"


def eightfold(start: Atoms) -> Atoms:
    """Molecules too far apart to meet."""
    if start.pbc.all():
        return start.repeat(2)
    return Atoms(start.symbols, start.positions, cell=[200] * 3).repeat(2)


def export_speed(system: System, model: Path, atoms: Atoms, options: argparse.Namespace) -> None:
    """Whole steps of MD from a hot frame, on one thread each: the teacher's in ASE, the model's in LAMMPS."""
    torch.set_num_threads(1)
    case = Case(lambda: model, atoms, 1, system.temperatures[1], system.timestep * units.fs, "")
    case = exported(case, options.system, argparse.Namespace(folder=options.output, lammps=options.lammps))
    for cell in (atoms, atoms.repeat(2)):
        moving, teacher = cell.copy(), system.teacher()
        moving.calc = mlpot.MLPotCalculator(teacher) if isinstance(teacher, mlpot.Potential) else teacher
        error = run_lammps(options.lammps, case, cell, 0).forces - moving.get_forces()
        print(f"LAMMPS's forces differ from the teacher's by {1000 * error.std():.0f} meV/Å")
        # A teacher's first calls may compile it.
        case.time_steps(moving, 3)
        report(
            f"the teacher / the export, {len(cell)} atoms",
            partial(case.time_steps, moving, 3),
            lambda cell=cell: run_lammps(options.lammps, case, cell, 100_000 // len(cell)).seconds,
            3,
            1e6 / len(cell),
            "µs per atom",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--selection", choices=["uncertain", "random"], default="uncertain")
    parser.add_argument("--preset", choices=["tiny", "fast", "accurate"])
    parser.add_argument("--time-factor", type=float, default=1.0, help="on the time limit")
    parser.add_argument("--survive", action="store_true", help="also run long, hot and eight times as large")
    parser.add_argument("--lammps", help="the lmp program, to time the exported model against its teacher")
    parser.add_argument("--output", type=Path, default=Path("output/learning"))
    options = parser.parse_args()
    system, folder = SYSTEMS[options.system], options.output
    folder.mkdir(parents=True, exist_ok=True)
    logging.getLogger("mlpot.learning").setLevel(logging.INFO)
    logging.getLogger("mlpot.learning").addHandler(logging.StreamHandler())

    start, hottest = system.start(), system.temperatures[1]
    if not (path := folder / f"{options.system}_{options.selection}_{options.seed}.mlpot").exists():
        began = time.monotonic()
        budget = {"max_labels": system.labels, "max_time": 60 * system.minutes * options.time_factor}
        own = {"seed": options.seed, "selection": options.selection, "preset": options.preset, "output": path}
        print(mlpot.learn(system.teacher(), start, temperature=system.temperatures, **budget, **own))
        print(f"Learning took {time.monotonic() - began:.0f} s", flush=True)
    model = mlpot.load(path)
    if not (tests := folder / f"{options.system}_test.xyz").exists():
        ase.io.write(tests, teachers_frames(system, start))
    frames = mlpot.read(tests)
    pairs = zip(frames, mlpot.predict(model, frames), strict=True)
    forces, errors = np.hstack([[a.get_forces(), b.get_forces() - a.get_forces()] for a, b in pairs])
    print(str(mlpot.evaluate(model, frames)).partition("\n\n")[0])
    print(
        f"RMS force {1000 * forces.std():.0f} meV/Å, largest error {1000 * abs(errors).max():.0f}", flush=True
    )
    if options.lammps:
        export_speed(system, path, frames[0].copy(), options)
    if not options.survive:
        return
    if system.is_cheap:
        print(mlpot.validate(model, start, reference=system.teacher(), temperature=hottest, steps=10_000))
    if options.system == "Si":
        for build in (diamond100, diamond111):
            slab = build("Si", (4, 4, 8), vacuum=10, periodic=True)
            print(f"{build.__name__}:", survival(model, slab, 50, temperature=1500, timestep=system.timestep))
    settings = {"temperature": hottest, "timestep": system.timestep} | (
        {"pressure": 1e-4} if start.pbc.all() else {}
    )
    print(survival(model, eightfold(start), system.picoseconds, **settings))


if __name__ == "__main__":
    main()
