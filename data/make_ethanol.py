"""Make ethanol_train.xyz and ethanol_test.xyz: Langevin MD of one molecule, labelled by GFN2-xTB.

Needs tblite: pip install ".[xtb]". It takes a few minutes.
"""

from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.langevin import Langevin

try:
    from tblite.ase import TBLite
except ImportError as error:
    raise SystemExit('this script needs tblite: pip install ".[xtb]"') from error

TEMPERATURES = (300, 600, 1000)  # K
STEPS_BETWEEN_FRAMES = 40


def sample(temperature: int, count: int, seed: int) -> Iterator[Atoms]:
    atoms = molecule("CH3CH2OH")
    atoms.calc = TBLite(method="GFN2-xTB", accuracy=0.1, verbosity=0)
    random = np.random.default_rng([seed, temperature])
    dynamics = Langevin(
        atoms, 0.5 * units.fs, temperature_K=temperature, friction=0.02 / units.fs, fixcm=False, rng=random
    )
    dynamics.run(500)
    for _ in range(count):
        dynamics.run(STEPS_BETWEEN_FRAMES)
        frame = Atoms(atoms.numbers, atoms.positions, info={"config_type": f"md_{temperature}K"})
        frame.calc = SinglePointCalculator(
            frame, energy=atoms.get_potential_energy(), forces=atoms.get_forces()
        )
        yield frame


if __name__ == "__main__":
    # The test frames come from runs of their own, so none is a neighbor in time of a training frame.
    for name, count, seed in (("train", 200, 0), ("test", 30, 1)):
        frames = [frame for temperature in TEMPERATURES for frame in sample(temperature, count, seed)]
        ase.io.write(Path(__file__).with_name(f"ethanol_{name}.xyz"), frames)
