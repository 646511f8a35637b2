"""Langevin dynamics in OpenMM, with a saved model's forces. It needs `pip install openmm openmmml`.

python examples/run_openmm.py output/ethanol.mlpot data/ethanol_test.xyz --trust-code
"""

import argparse
from pathlib import Path

import ase.io
import openmm
from ase import Atoms, units
from ase.calculators.singlepoint import SinglePointCalculator
from openmm import app, unit
from openmmml import MLPotential

from mlpot import MLPotCalculator, MLPotError


def topology_of(atoms: Atoms) -> app.Topology:
    """Elements and a box are all that a potential needs. The topology of a PDB file serves as well."""
    topology = app.Topology()
    residue = topology.addResidue("UNK", topology.addChain())
    for atom in atoms:
        topology.addAtom(atom.symbol, app.Element.getByAtomicNumber(atom.number), residue)
    if atoms.pbc.any():
        topology.setPeriodicBoxVectors(atoms.cell.array / 10 * unit.nanometer)
    return topology


def turn_into_openmm_box(atoms: Atoms) -> None:
    """OpenMM wants a along x, b in the xy plane, and no vector leaning by more than half of another."""
    cell, rotation = atoms.cell.standard_form()
    a, b, c = (vector * (1 if vector[axis] > 0 else -1) for axis, vector in enumerate(cell.array))
    c = c - b * round(c[1] / b[1])
    c, b = c - a * round(c[0] / a[0]), b - a * round(b[0] / a[0])
    atoms.cell, atoms.positions = [a, b, c], atoms.positions @ rotation.T


def frame_of(atoms: Atoms, context: openmm.Context) -> Atoms:
    """OpenMM's own positions, energy and forces, in eV and Å."""
    state = context.getState(positions=True, energy=True, forces=True)
    frame = atoms.copy()
    frame.positions = state.getPositions(asNumpy=True) / unit.angstrom
    forces = state.getForces(asNumpy=True).value_in_unit(unit.kilojoule_per_mole / unit.angstrom)
    energy = state.getPotentialEnergy().value_in_unit(unit.kilojoule_per_mole)
    scale = units.kJ / units.mol
    frame.calc = SinglePointCalculator(frame, energy=energy * scale, forces=forces * scale)
    return frame


def main() -> None:
    parser = argparse.ArgumentParser(description="Langevin dynamics in OpenMM with a saved model.")
    parser.add_argument("model")
    parser.add_argument("structure", help="any file that ASE reads; its first frame is used")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--interval", type=int, default=50, help="steps between frames")
    parser.add_argument("--timestep", type=float, default=0.5, help="fs")
    parser.add_argument("--temperature", type=float, default=300.0, help="K")
    parser.add_argument("--output", type=Path, default=Path("output/openmm.traj"))
    parser.add_argument("--trust-code", action="store_true", help="import the code that the model names")
    options = parser.parse_args()
    if options.output.resolve() == Path(options.structure).resolve():
        parser.error("--output would replace the structure")

    atoms = ase.io.read(options.structure, 0)
    if atoms.constraints or atoms.pbc.any() != atoms.pbc.all():
        raise SystemExit("error: this example takes a molecule or a crystal, without constraints")
    if atoms.pbc.all():
        turn_into_openmm_box(atoms)
    # The potential sees this Atoms, so its charges reach the terms that read them.
    atoms.calc = MLPotCalculator(options.model, trust_code=options.trust_code)
    system = MLPotential("ase").createSystem(topology_of(atoms), aseAtoms=atoms)
    for index, mass in enumerate(atoms.get_masses()):
        system.setParticleMass(index, mass)

    integrator = openmm.LangevinMiddleIntegrator(
        options.temperature * unit.kelvin, 10 / unit.picosecond, options.timestep * unit.femtosecond
    )
    integrator.setRandomNumberSeed(1)
    # All the work is in the calculator, so the platform that keeps float64 costs nothing.
    context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("Reference"))
    context.setPositions(atoms.positions * unit.angstrom)
    context.setVelocitiesToTemperature(options.temperature * unit.kelvin, 1)

    frames = [frame_of(atoms, context)]
    for done in range(0, options.steps, options.interval):
        integrator.step(min(options.interval, options.steps - done))
        frames.append(frame_of(atoms, context))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    ase.io.write(options.output, frames)
    print(f"Wrote {len(frames)} frames to {options.output}")


if __name__ == "__main__":
    try:
        main()
    except (MLPotError, OSError, openmm.OpenMMException) as error:
        raise SystemExit(f"error: {error}") from error
