"""Path-integral MD in i-PI, with a saved model as its client on a Unix socket. It needs `pip install ipi`.

python examples/run_ipi.py output/ethanol.mlpot data/ethanol_test.xyz --trust-code
"""

import argparse
import shutil
import subprocess
import sysconfig
import time
import uuid
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.socketio import SocketClient

from mlpot import MLPotCalculator, MLPotError

INPUT = """\
<simulation verbosity="low">
  <output prefix="ipi">
    <properties filename="out" stride="{interval}">
      [step, time{{femtosecond}}, potential{{ase}}, kinetic_cv{{ase}}, conserved{{ase}}, virial_cv{{ase}}]
    </properties>
    <trajectory filename="positions" stride="{interval}" format="ase"> positions </trajectory>
    <trajectory filename="forces" stride="{interval}" format="ase"> forces </trajectory>
  </output>
  <total_steps> {steps} </total_steps>
  <prng> <seed> 1 </seed> </prng>
  <ffsocket name="mlpot" mode="unix" pbc="false">
    <address> {address} </address>
    <exit_on_disconnect> true </exit_on_disconnect>
  </ffsocket>
  <system>
    <initialize nbeads="{beads}">
      <file mode="ase"> start.xyz </file>
      <velocities mode="thermal" units="kelvin"> {temperature} </velocities>
    </initialize>
    <forces> <force forcefield="mlpot"/> </forces>
    <ensemble> <temperature units="kelvin"> {temperature} </temperature> </ensemble>
    <motion mode="dynamics">
      <dynamics mode="nvt">
        <timestep units="femtosecond"> {timestep} </timestep>
        <thermostat mode="pile_l"> <tau units="femtosecond"> 100 </tau> </thermostat>
      </dynamics>
    </motion>
  </system>
</simulation>
"""


def starting_structure(atoms: Atoms) -> Atoms:
    """i-PI always has a cell, with a along x and b in the xy plane. The client's `pbc` says if it counts."""
    start = Atoms(atoms.numbers, atoms.positions, cell=100 * np.eye(3), pbc=True, masses=atoms.get_masses())
    if atoms.pbc.any():
        cell, rotation = atoms.cell.complete().standard_form()
        # Reversing a vector leaves the lattice as it is, and makes the volume positive.
        start.cell = cell.array * np.sign(cell.array.diagonal())[:, None]
        start.positions = atoms.positions @ rotation.T
    return start


def connect(address: str, server: subprocess.Popen) -> SocketClient:
    while server.poll() is None:
        try:
            return SocketClient(unixsocket=address)
        except (FileNotFoundError, ConnectionRefusedError):
            time.sleep(0.1)
    raise OSError("i-PI ended before it opened its socket: see ipi.log")


def main() -> None:
    parser = argparse.ArgumentParser(description="Path-integral MD in i-PI with a saved model.")
    parser.add_argument("model")
    parser.add_argument("structure", help="any file that ASE reads; its first frame is used")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--interval", type=int, default=10, help="steps between frames")
    parser.add_argument("--beads", type=int, default=8, help="1 gives classical MD")
    parser.add_argument("--timestep", type=float, default=0.25, help="fs")
    parser.add_argument("--temperature", type=float, default=300.0, help="K")
    parser.add_argument("--output", type=Path, default=Path("output/ipi"), help="a folder for i-PI's files")
    parser.add_argument("--trust-code", action="store_true", help="import the code that the model names")
    options = parser.parse_args()
    if (options.output / "start.xyz").resolve() == Path(options.structure).resolve():
        parser.error("start.xyz in --output would replace the structure")

    program = shutil.which("i-pi", path=sysconfig.get_path("scripts")) or shutil.which("i-pi")
    if program is None:
        raise SystemExit("error: cannot find i-pi: pip install ipi")
    atoms = ase.io.read(options.structure, 0)
    if atoms.constraints:
        raise SystemExit("error: this example takes no constraints; i-PI has <fixatoms> for that")
    atoms.calc = MLPotCalculator(options.model, trust_code=options.trust_code)
    # What the model cannot do shows here, before there is a server to clean up after.
    atoms.get_forces()
    has_stress = bool(atoms.pbc.any()) and "stress" in atoms.calc.implemented_properties

    address = f"mlpot_{uuid.uuid4().hex}"
    options.output.mkdir(parents=True, exist_ok=True)
    ase.io.write(options.output / "start.xyz", starting_structure(atoms))
    (options.output / "input.xml").write_text(INPUT.format(address=address, **vars(options)))
    with (options.output / "ipi.log").open("w") as log:
        server = subprocess.Popen([program, "input.xml"], cwd=options.output, stdout=log, stderr=log)
        try:
            # Without use_stress the client sends a virial of zero, and a barostat would believe it.
            connect(address, server).run(atoms, use_stress=has_stress)
            status = server.wait()
        finally:
            server.terminate()
    if status:
        raise SystemExit(f"error: i-PI failed: see {options.output / 'ipi.log'}")
    print(f"Wrote {options.output / 'ipi.out'}, and the positions and forces of each bead beside it")


if __name__ == "__main__":
    try:
        main()
    except (MLPotError, OSError) as error:
        raise SystemExit(f"error: {error}") from error
