"""Write lammps.json: seeded structures with the energy, forces and stress that LAMMPS gives them.

    python tests/calculators/references/make_lammps.py path/to/lmp path/to/lammps/potentials

Results are in eV and Å. The stress has ASE's sign and order: xx, yy, zz, yz, xz, xy.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from ase.build import bulk

HERE = Path(__file__).resolve().parent
# LAMMPS's own factor from eV/Å^3 to bar, which differs from ASE's in the eighth digit.
BAR_PER_EV_PER_CUBIC_ANGSTROM = 1.6021765e6
STYLES = {".eam": "eam", ".alloy": "eam/alloy", ".fs": "eam/fs", ".sw": "sw", ".tersoff": "tersoff"}
# Lower triangular, as LAMMPS's cells are, so that no result needs rotating.
SHEAR = np.array([[1.0, 0.0, 0.0], [0.09, 0.98, 0.0], [-0.06, 0.11, 1.02]])

SCRIPT = """
units metal
boundary {boundary}
read_data structure.data
mass * 1.0
pair_style {style}
pair_coeff * * potential {symbols}
compute virial all pressure NULL virial
thermo_style custom pe c_virial[*]
dump forces all custom 1 forces.dump fx fy fz
dump_modify forces sort id format float %.17g
run 0
print "$(pe:%.17g) {pressure}" file results.txt
"""


def structure(lattice, constant, symbols, shape, seed):
    """A shaken crystal with `symbols` spread at random, or in turn for zincblende."""
    random = np.random.default_rng(seed)
    atoms = bulk("Si", "fcc" if lattice == "fcc" else "diamond", a=constant, cubic=shape != "tiny")
    if shape == "tiny":
        # Two to four atoms in a skewed cell lower than the cutoff, so atoms meet their own images.
        atoms = atoms.repeat((2, 2, 1) if lattice == "fcc" else 1)
        atoms.set_cell(atoms.cell.standard_form()[0], scale_atoms=True)
    else:
        atoms = atoms.repeat((2, 2, 2) if lattice == "fcc" and shape == "crystal" else (2, 1, 1))
    spread = np.resize(symbols, len(atoms))
    atoms.symbols = spread if lattice == "zincblende" else random.permutation(spread)
    if shape in ("triclinic", "tiny"):
        atoms.set_cell(np.tril(atoms.cell.array @ SHEAR), scale_atoms=True)
    atoms.positions += random.normal(0, 0.08 if shape == "crystal" else 0.2, (len(atoms), 3))
    if shape in ("slab", "cluster"):
        atoms.pbc = [shape == "slab", shape == "slab", False]
        atoms.center(vacuum=1.0, axis=np.flatnonzero(~atoms.pbc))
    return atoms


def cases():
    """The name, the potential's file and the structure of each case."""
    usual = ("crystal", "triclinic", "tiny")
    recipes = [
        ("Cu_u3.eam", "fcc", 3.615, ["Cu"], usual),
        ("Cu_mishin1.eam.alloy", "fcc", 3.615, ["Cu"], usual),
        ("CuNi.eam.alloy", "fcc", 3.57, ["Cu", "Ni"], (*usual, "slab")),
        ("NiAlH_jea.eam.fs", "fcc", 3.65, ["Al", "H", "Ni"], usual),
        ("made_up.eam.fs", "fcc", 3.7, ["Al", "Ni"], ("triclinic", "cluster")),
        ("Si.sw", "diamond", 5.431, ["Si"], (*usual, "cluster")),
        ("made_up.sw", "diamond", 5.3, ["Ge", "Si"], ("triclinic", "tiny")),
        ("Si.tersoff", "diamond", 5.431, ["Si"], (*usual, "cluster")),
        ("SiC.tersoff", "zincblende", 4.36, ["Si", "C"], ("crystal", "tiny", "slab")),
        ("SiC.tersoff", "diamond", 4.36, ["Si", "C"], ("triclinic",)),
        ("made_up.tersoff", "diamond", 5.3, ["Ge", "Si"], ("triclinic",)),
        # These go past the end of the table of F, or put many bonds into the range where f fades out.
        ("Cu_u3.eam", "fcc", 2.3, ["Cu"], ("compressed",)),
        ("CuNi.eam.alloy", "fcc", 2.3, ["Cu", "Ni"], ("compressed",)),
        ("made_up.eam.fs", "fcc", 3.1, ["Al", "Ni"], ("compressed",)),
        ("Si.tersoff", "diamond", 4.5, ["Si"], ("compressed",)),
        ("made_up.tersoff", "diamond", 4.3, ["Ge", "Si"], ("compressed",)),
    ]
    for seed, (file, lattice, constant, symbols, shapes) in enumerate(recipes):
        for shape in shapes:
            yield f"{file}-{shape}", file, structure(lattice, constant, symbols, shape, seed)


def data_file(atoms, symbols):
    (x, _, _), (xy, y, _), (xz, yz, z) = atoms.cell.array.tolist()
    lines = ["structure", "", f"{len(atoms)} atoms", f"{len(symbols)} atom types"]
    lines += [
        f"0 {x} xlo xhi",
        f"0 {y} ylo yhi",
        f"0 {z} zlo zhi",
        f"{xy} {xz} {yz} xy xz yz",
        "",
        "Atoms",
        "",
    ]
    for index, (symbol, position) in enumerate(zip(atoms.symbols, atoms.positions.tolist(), strict=True)):
        lines.append(" ".join(map(str, [index + 1, symbols.index(symbol) + 1, *position])))
    return "\n".join(lines) + "\n"


def run_lammps(program, potential, atoms):
    style, symbols = STYLES[potential.suffix], sorted(set(atoms.symbols))
    script = SCRIPT.format(
        boundary=" ".join("p" if periodic else "f" for periodic in atoms.pbc),
        style=style,
        symbols="" if style == "eam" else " ".join(symbols),
        pressure=" ".join(f"$(c_virial[{index}]:%.17g)" for index in (1, 2, 3, 6, 5, 4)),
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copyfile(potential, folder / "potential")
        (folder / "structure.data").write_text(data_file(atoms, symbols))
        (folder / "in.lammps").write_text(script)
        run = subprocess.run([program, "-in", "in.lammps"], cwd=folder, capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(f"LAMMPS failed on {potential}:\n{run.stdout}{run.stderr}")
        energy, *pressure = np.loadtxt(folder / "results.txt")
        return {
            "program": next(line for line in run.stdout.splitlines() if line.startswith("LAMMPS")),
            "energy": energy,
            "forces": np.loadtxt(folder / "forces.dump", skiprows=9).tolist(),
            "stress": [-value / BAR_PER_EV_PER_CUBIC_ANGSTROM for value in pressure],
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lmp", help="the LAMMPS program")
    parser.add_argument("potentials", type=Path, help="the folder of LAMMPS's potential files")
    arguments = parser.parse_args()
    program = shutil.which(arguments.lmp) or parser.error(f"cannot run {arguments.lmp}")
    lines = []
    for name, file, atoms in cases():
        folder = HERE if file.startswith("made_up") else arguments.potentials
        case = {
            "name": name,
            "file": file,
            "numbers": atoms.numbers.tolist(),
            "positions": atoms.positions.tolist(),
            "cell": atoms.cell.array.tolist(),
            "pbc": atoms.pbc.tolist(),
        }
        lines.append(json.dumps(case | run_lammps(Path(program).absolute(), folder / file, atoms)))
    (HERE / "lammps.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
