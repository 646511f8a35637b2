"""The manual's way to screen a dump, on one that the real LAMMPS has written."""

import ase.io
import numpy as np
import pytest

import mlpot
from benchmarks.emt_frames import alloyed, crystal
from tests.adapters.lammps_runs import run_input
from tests.test_docs import blocks_of, commands_in, run_command

pytestmark = pytest.mark.slow

# Atom 7 is pushed at a neighbor for the frame of step 100 alone. Nothing else moves.
INPUT = """units metal
read_data alloy.data
group pushed id 7
{dump}
run 99
displace_atoms pushed move 0.8 0.8 0 units box
run 100
displace_atoms pushed move -0.8 -0.8 0 units box
run 1
"""


def test_the_manuals_commands_find_the_atom_and_the_step(alloy_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    atoms = alloyed(crystal(3), 0.5, np.random.default_rng(0))
    atoms.rattle(0.03, seed=0)
    ase.io.write("alloy.data", atoms, format="lammps-data", masses=True, specorder=["Au", "Cu"])
    mlpot.save(alloy_model, "alloy.mlpot")
    blocks = blocks_of("docs/lammps.md")
    dump, commands, script = next(blocks[k : k + 3] for k, b in enumerate(blocks) if "run.dump" in b.text)
    # Two ranks write the atoms out of order.
    done = run_input(2, INPUT.format(dump=dump.text), tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (np.diff(np.loadtxt("run.dump", skiprows=9, max_rows=len(atoms))[:, 0]) < 0).any()

    for line, words in commands_in(commands):
        run_command(line, [*words, "--no-compile"])
    capsys.readouterr()
    exec(script.text, {})
    before, pushed, after = capsys.readouterr().out.replace("\n ", " ").splitlines()
    assert (before, after) == ("0 []", "200 []")
    assert pushed.startswith("100 [") and "7" in pushed[5:-1].split()
    assert ase.io.read("selected.xyz", 0).info["timestep"] == 100

    atoms.positions[6] += 0.8, 0.8, 0
    found, calculator = ase.io.read("screened.xyz", 1), mlpot.MLPotCalculator(alloy_model, compile=False)
    assert found.numbers.tolist() == atoms.numbers.tolist()
    for name in ("extrapolation_grades", "uncertainties"):
        np.testing.assert_allclose(found.arrays[name], calculator.get_property(name, atoms), rtol=1e-2)
