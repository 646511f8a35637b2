"""From a silicon model to its lattice constant, elastic constants, phonon bands and a melt.

    pip install phonopy
    mlpot fit --data.train Si_train.xyz --trainer.max_time 00:00:05:00 --output si.mlpot
    python examples/silicon_properties.py si.mlpot

The training set should hold the liquid too, as mlearn's does (Zuo et al., J. Phys. Chem. A 124, 731, 2020).
"""

import argparse
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.filters import FrechetCellFilter
from ase.md.bussi import Bussi
from ase.neighborlist import neighbor_list
from ase.optimize import BFGS
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from phonopy import Phonopy
from phonopy.structure.atoms import PhonopyAtoms

import mlpot

# In fractions of the primitive cell's reciprocal vectors.
PATH = [
    ("Γ", (0, 0, 0)),
    ("X", (0.5, 0, 0.5)),
    ("K", (0.375, 0.375, 0.75)),
    ("Γ", (0, 0, 0)),
    ("L", (0.5,) * 3),
]
TIME_STEP = 2.0  # fs
# With no surface to start from, a small crystal melts only far above its melting point of 1,687 K.
MELTING, LIQUID = 4000.0, 2000.0  # K
LIQUID_VOLUME = 18.2  # Å³ per atom, for 2.56 g/cm³


def lattice_constant(calculator: mlpot.MLPotCalculator, axes: Axes) -> float:
    atoms = bulk("Si", a=5.4, cubic=True)
    atoms.calc = calculator
    BFGS(FrechetCellFilter(atoms, hydrostatic_strain=True), logfile=None).run(fmax=1e-4, steps=100)
    length = atoms.cell.lengths()[0]
    lengths = length * np.linspace(0.94, 1.06, 25)
    energies = np.array([calculator.get_potential_energy(bulk("Si", a=a)) / 2 for a in lengths])
    axes.plot(lengths, energies - energies.min())
    axes.set(xlabel="lattice constant (Å)", ylabel="energy (eV/atom)", title=f"a = {length:.3f} Å")
    return length


def elastic_constants(potential: mlpot.Potential, crystal: Atoms, axes: Axes) -> dict[str, float]:
    matrix = mlpot.elastic_constants(potential, crystal) / units.GPa
    constants = {"C11": matrix[0, 0], "C12": matrix[0, 1], "C44": matrix[3, 3]}
    axes.bar_label(axes.bar(list(constants), list(constants.values())), fmt="%.0f")
    axes.set(ylabel="GPa", title="Elastic constants")
    return constants


def phonon_bands(calculator: mlpot.MLPotCalculator, crystal: Atoms, axes: Axes) -> float:
    """Returns the optical frequency at Γ, in THz."""
    cell = PhonopyAtoms(crystal.get_chemical_symbols(), cell=crystal.cell[:], positions=crystal.positions)
    phonons = Phonopy(cell, np.diag([6, 6, 6]), primitive_matrix=np.eye(3))
    large = phonons.supercell
    supercell = Atoms(large.symbols, large.positions, cell=large.cell, pbc=True)
    phonons.force_constants = calculator.get_force_constants(supercell)
    names, corners = zip(*PATH, strict=True)
    phonons.run_band_structure([np.linspace(*ends, 40) for ends in zip(corners, corners[1:], strict=False)])
    bands = phonons.band_structure
    for distances, frequencies in zip(bands.distances, bands.frequencies, strict=True):
        axes.plot(distances, frequencies, color="C0")
    axes.set_xticks([0, *(distances[-1] for distances in bands.distances)], names)
    axes.set(ylabel="frequency (THz)", title="Phonons")
    return bands.frequencies[0][0, -1]


def melt(calculator: mlpot.MLPotCalculator, steps: int, motion: Axes, structure: Axes) -> tuple[float, float]:
    """Returns the liquid's diffusion constant in Å²/ps, and its number of neighbors within 3.1 Å."""
    atoms, random = (
        bulk("Si", a=(8 * LIQUID_VOLUME) ** (1 / 3), cubic=True).repeat(3),
        np.random.default_rng(0),
    )
    momenta = random.normal(size=(len(atoms), 3)) * np.sqrt(units.kB * MELTING * atoms.get_masses())[:, None]
    atoms.set_momenta(momenta - momenta.mean(axis=0))
    atoms.calc = calculator
    for temperature in (MELTING, LIQUID):
        dynamics = Bussi(atoms, TIME_STEP * units.fs, temperature, taut=100 * units.fs, rng=random)
        dynamics.run(steps)
    frames = [atoms.copy() for step, _ in enumerate(dynamics.irun(steps)) if step % (steps // 20) == 0]

    times = np.arange(len(frames)) * (steps // 20) * TIME_STEP / 1000
    squares = [np.mean((frame.positions - frames[0].positions) ** 2) * 3 for frame in frames]
    motion.plot(times, squares)
    motion.set(xlabel="time (ps)", ylabel="mean square displacement (Å²)", title=f"Liquid at {LIQUID:.0f} K")

    distances = np.concatenate([neighbor_list("d", frame, 7.0) for frame in frames])
    counts, edges = np.histogram(distances, 100, (0, 7.0))
    ideal = 4 / 3 * np.pi * np.diff(edges**3) / LIQUID_VOLUME * len(atoms) * len(frames)
    structure.plot((edges[1:] + edges[:-1]) / 2, counts / ideal)
    structure.set(xlabel="distance (Å)", ylabel="g(r)", title=f"Liquid at {LIQUID:.0f} K")
    return np.polyfit(times[2:], squares[2:], 1)[0] / 6, np.sum(distances < 3.1) / len(atoms) / len(frames)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--steps", type=int, default=2500, help="for each of melting, settling and measuring")
    parser.add_argument("--plot", type=Path, default=Path("output/silicon.png"))
    parser.add_argument("--trust-code", action="store_true")
    options = parser.parse_args(arguments)
    if options.steps < 20:
        parser.error("--steps must be at least 20")
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    potential = mlpot.load(options.model, trust_code=options.trust_code)
    calculator = mlpot.MLPotCalculator(potential)
    figure = Figure((12, 7), layout="constrained")
    panels = figure.subplot_mosaic("aabbcc;dddeee")

    length = lattice_constant(calculator, panels["a"])
    print(f"lattice constant: {length:.4f} Å")
    crystal = bulk("Si", a=length)
    for name, value in elastic_constants(potential, crystal, panels["b"]).items():
        print(f"{name}: {value:.1f} GPa")
    print(f"optical phonon: {phonon_bands(calculator, crystal, panels['c']):.2f} THz")
    diffusion, neighbors = melt(calculator, options.steps, panels["d"], panels["e"])
    print(f"diffusion in the liquid: {diffusion:.2f} Å²/ps\nneighbors in the liquid: {neighbors:.1f}")
    figure.savefig(options.plot, dpi=110)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
