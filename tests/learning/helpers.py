from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT

import mlpot


def alloy():
    atoms = bulk("Cu", a=3.75, cubic=True)
    atoms.symbols[0] = "Au"
    return atoms


def learn(teacher, structures=None, threads=1, **options):
    """In threads, since each process would first import torch."""
    with ThreadPoolExecutor(threads) as executor:
        options = {"max_labels": 20, "executor": teacher and executor} | options
        return mlpot.learn(teacher, alloy() if structures is None else structures, **options)


def assert_true_labels(frames, teacher=EMT, tolerance=1e-9):
    """Each frame's labels are the teacher's for that very frame."""
    assert frames
    for atoms in frames:
        copy = atoms.copy()
        copy.calc = teacher()
        for name in atoms.calc.results.keys() | {"energy", "forces"}:
            expected = copy.calc.get_property(name, copy)
            np.testing.assert_allclose(atoms.calc.results[name], expected, atol=tolerance, err_msg=name)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
