"""Make charged_dimers_train.xyz and charged_dimers_test.xyz: two ions far apart, labelled by GFN2-xTB.

Needs tblite: pip install ".[xtb]". It takes about a minute.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.langevin import Langevin
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

try:
    from tblite.ase import TBLite
except ImportError as error:
    raise SystemExit('this script needs tblite: pip install ".[xtb]"') from error

CORNERS = np.array([[0, 0, 0], [1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
# Formula, charge, and a rough geometry in Å.
IONS = {
    "ammonium": ("NH4", 1, 0.59 * CORNERS),
    "hydronium": ("OH3", 1, [[0, 0, 0.25], [0.95, 0, 0], [-0.48, 0.82, 0], [-0.48, -0.82, 0]]),
    "tetrafluoroborate": ("BF4", -1, 0.81 * CORNERS),
    "nitrate": ("NO3", -1, [[0, 0, 0], [1.24, 0, 0], [-0.62, 1.07, 0], [-0.62, -1.07, 0]]),
}
# Of opposite ions only one pair is here. In the others, xTB moves part of an electron across the gap.
PAIRS = [
    *combinations_with_replacement(["ammonium", "hydronium"], 2),
    *combinations_with_replacement(["tetrafluoroborate", "nitrate"], 2),
    *[("ammonium", "tetrafluoroborate")] * 2,
]
TEMPERATURE, STEPS_BETWEEN_SHAPES = 300, 20
# In Å, between the closest two atoms of the ions. No preset's cutoff reaches across.
SHORTEST_GAP, LONGEST_GAP = 6.0, 9.0


def xtb(charge: int) -> TBLite:
    return TBLite(method="GFN2-xTB", charge=charge, electronic_temperature=30, accuracy=0.1, verbosity=0)


def shapes(name: str, random: np.random.Generator) -> Iterator[Atoms]:
    """One ion alone in Langevin MD, turned at random about its center."""
    formula, charge, positions = IONS[name]
    atoms = Atoms(formula, positions, calculator=xtb(charge))
    dynamics = Langevin(
        atoms, 0.5 * units.fs, temperature_K=TEMPERATURE, friction=0.05 / units.fs, fixcm=False, rng=random
    )
    dynamics.run(200)
    while True:
        dynamics.run(STEPS_BETWEEN_SHAPES)
        turn = Rotation.from_quat(random.normal(size=4))
        yield Atoms(formula, turn.apply(atoms.positions - atoms.positions.mean(0)))


def joined(first: Atoms, second: Atoms, gap: float) -> Atoms:
    second.positions[:, 0] += gap
    for _ in range(20):
        second.positions[:, 0] += gap - cdist(first.positions, second.positions).min()
    return first + second


def dimers(count: int, seed: int) -> Iterator[Atoms]:
    """`count` frames for each entry of `PAIRS`."""
    random = np.random.default_rng(seed)
    runs = {name: shapes(name, random) for name in IONS}
    for _ in range(count):
        for names in PAIRS:
            first, second = (next(runs[name]) for name in names)
            charge = sum(IONS[name][1] for name in names)
            atoms = joined(first, second, random.uniform(SHORTEST_GAP, LONGEST_GAP))
            atoms.info = {"charge": charge, "config_type": "_".join(names)}
            calculator = xtb(charge)
            labels = {
                "energy": calculator.get_potential_energy(atoms),
                "forces": calculator.get_forces(atoms),
            }
            if abs(calculator.get_charges(atoms)[: len(first)].sum() - IONS[names[0]][1]) > 1e-3:
                raise SystemExit(f"xTB moves charge between {' and '.join(names)}")
            atoms.calc = SinglePointCalculator(atoms, **labels)
            yield atoms


if __name__ == "__main__":
    # The test frames come from runs of their own, so no ion in them has a shape from the training frames.
    for name, count, seed in (("train", 50, 0), ("test", 15, 1)):
        ase.io.write(Path(__file__).with_name(f"charged_dimers_{name}.xyz"), list(dimers(count, seed)))
