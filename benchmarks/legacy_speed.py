"""How soon other people's energy code gives compiled forces, and how fast it then runs.

A file has `ENERGIES`, functions of (atoms, 3) positions, and `sample_positions(atoms)`; or `examples()`,
which gives by name the wrapper's name, the code, the options and a structure. Each example runs on one
thread, in a new process with an empty cache. The step, of energy and forces through ASE, is given over the
time that the code itself takes: for a function its energy, and for a calculator its forces too.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from ase import Atoms

CALCULATORS = "ASE"
Example = tuple[str, Any, dict[str, Any], Atoms]


def water(side: int = 3) -> Atoms:
    """Shaken molecules on a cubic grid, in a periodic box."""
    molecule = Atoms("OH2", [[0, 0, 0], [0.757, 0.586, 0], [-0.757, 0.586, 0]], cell=[3.1] * 3, pbc=True)
    atoms = molecule.repeat(side)
    atoms.rattle(0.05, seed=0)
    return atoms


def calculators() -> dict[str, Example]:
    """ASE's two force fields, on 81 atoms."""
    from ase.calculators.ff import ForceField
    from ase.calculators.tip3p import TIP3P
    from ase.utils.ff import Angle, Bond, Coulomb, VdW

    atoms = water()
    oxygens, charges = range(0, len(atoms), 3), [-0.834, 0.417, 0.417]
    apart = [(i, j) for j in range(len(atoms)) for i in range(j - j % 3)]
    field = ForceField(
        bonds=[Bond(o, o + h, 20.0, 0.96) for o in oxygens for h in (1, 2)],
        angles=[Angle(o + 1, o, o + 2, 2.4, 1.82) for o in oxygens],
        vdws=[VdW(i, j, epsilonij=0.0066, sigmaij=3.15) for i, j in apart if i % 3 == j % 3 == 0],
        coulombs=[Coulomb(i, j, chargei=charges[i % 3], chargej=charges[j % 3]) for i, j in apart],
    )
    return {"TIP3P": ("wrap", TIP3P(rc=4.5), {}, atoms), "ForceField": ("wrap", field, {}, atoms)}


def examples(file: str, count: int) -> dict[str, Example]:
    from mlpot.core.references import find_code

    if file == CALCULATORS:
        return calculators()
    with open(file, encoding="utf-8") as text:
        if "def examples(" in text.read():
            return find_code(f"{file}:examples")[0]()
    atoms = Atoms(f"H{count}", find_code(f"{file}:sample_positions")[0](count))
    return {name: ("wrap", code, {}, atoms) for name, code in find_code(f"{file}:ENERGIES")[0].items()}


def seconds_per_step(step: Callable[[], Any], atoms: Atoms) -> float:
    """The mean over the best of five runs of a tenth of a second, with the atoms moved before each step."""
    first, second = (
        atoms.get_positions(),
        atoms.positions + np.random.default_rng(0).normal(0, 1e-5, (len(atoms), 3)),
    )
    means = []
    for _ in range(5):
        steps, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < 0.1:
            first, second = second, first
            atoms.arrays["positions"] = first
            step()
            steps += 1
        means.append(seconds / steps)
    return min(means)


def own_step(source: Any, options: dict[str, Any], atoms: Atoms) -> Callable[[], Any] | None:
    """The code with nothing of mlpot around it. None for code that takes other arguments."""
    if hasattr(source, "get_forces"):
        return partial(source.get_forces, atoms)
    arguments = {"x": lambda: [atoms.get_positions()], "atoms": lambda: [atoms]}
    given = [atoms.cell[0, 0]] * ("bind" in options)
    names = getattr(source, "py_func", source).__code__.co_varnames
    take = arguments.get(names[names[0] == "self"])
    return None if take is None or "cutoff" in options else lambda: source(*take(), *given)


def measure(file: str, name: str, count: int) -> dict[str, Any]:
    import mlpot

    wrapper, source, options, atoms = examples(file, count)[name]
    # The package imports its parts when they are first named, torch among them.
    wrap, make_calculator = getattr(mlpot, wrapper), mlpot.MLPotCalculator
    try:
        start = time.perf_counter()
        calculator = make_calculator(wrap(source, **options), compile=True)
        calculator.get_forces(atoms)
        found: dict[str, Any] = {"atoms": len(atoms), "start": time.perf_counter() - start}
        found["step"] = seconds_per_step(partial(calculator.get_forces, atoms), atoms)
    except mlpot.MLPotError:
        return {"atoms": len(atoms), "route": "refused"}
    if (own := own_step(source, options, atoms)) is not None:
        found["own"] = seconds_per_step(own, atoms)
    return found | {"route": calculator.evaluator.routes()[0].backend}


def in_new_process(*arguments: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        settings = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
        settings |= {"MLPOT_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=True
        ).stdout


def import_seconds() -> float:
    code = "import time; start = time.perf_counter(); import torch; print(time.perf_counter() - start)"
    return statistics.median(float(in_new_process("-c", code)) for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help=f"or {CALCULATORS}, for its TIP3P and ForceField")
    parser.add_argument("--atoms", type=int, nargs="+", default=[13], help="for functions in ENERGIES")
    parser.add_argument("--only", default="", help="a part of the examples' names")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.measure:
        return print(json.dumps(measure(options.files[0], options.measure, options.atoms[0])))
    unit, starts, steps = import_seconds(), [], []
    print(f"import torch: {unit:.2f} s")
    print(f"{'':<34} atoms  {'route':<18} start/s /import   step/µs    own/µs   /own")
    for file in options.files:
        cases = {
            (name, len(row[3])): None
            for count in options.atoms
            for name, row in examples(file, count).items()
        }
        for name, count in (case for case in cases if options.only in case[0]):
            output = in_new_process(__file__, file, "--measure", name, "--atoms", str(count))
            found = json.loads(output.splitlines()[-1])
            start, step, own = (found.get(key, math.nan) for key in ("start", "step", "own"))
            figures = f"{start:8.1f}{start / unit:8.1f}{step * 1e6:10.0f}{own * 1e6:10.0f}{step / own:7.2f}"
            print(f"{name:<34}{count:>6}  {found['route']:<18}{figures}", flush=True)
            if found["route"] == "compiled" and file != CALCULATORS:
                starts.append(start)
                steps += [step / own] * ("own" in found)
    if starts:
        start, step = statistics.median(starts) / unit, statistics.median(steps or [math.nan])
        print(f"Of {len(starts)} compiled, the slowest start takes {max(starts):.0f} s.")
        print(f"Medians: start {start:.1f} times import torch, step {step:.2f} of the code's own.")


if __name__ == "__main__":
    main()
