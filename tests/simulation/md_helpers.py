"""Small systems for `mlpot md`, and readers of what it writes."""

import ase.io
import numpy as np
from ase.build import bulk

from mlpot.cli import main
from tests.helpers import ROOT

LENNARD_JONES = f"{ROOT}/mlpot/calculators/lennard_jones.py:pair_energy"
ARGON = [LENNARD_JONES, "argon.xyz", "--kind", "pair", "--cutoff", "8", "--shift", "--compile"]
ARGON += ["--param", "epsilon=0.0104", "--param", "sigma=3.4"]


def argon(repeat=2):
    return bulk("Ar", a=5.27, cubic=True).repeat(repeat)


def md(options="", potential=ARGON):
    return main(["md", *potential, *options.split()])


def on(structure, potential=ARGON):
    return [potential[0], structure, *potential[2:]]


def log(name="md.csv"):
    return np.genfromtxt(name, delimiter=",", names=True)


def frames(name="md.traj"):
    return ase.io.read(name, ":")


def error_line(capsys):
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("mlpot md: error: ")
    return last
