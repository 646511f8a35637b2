"""How well one model's uncertainty ranks force errors, whether planted labels are found, and what it costs.

    python -m benchmarks.uncertainty ACAC_FOLDER MODEL [MODEL ...] [--only ranking planted cost]

Each model was trained by `mlpot fit` on ACAC_FOLDER/train_300K.xyz with the default split, and is calibrated
here again. Run it with nothing else running.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import ase.io
import numpy as np
import torch
from ase import Atoms
from scipy.stats import spearmanr

import mlpot
from benchmarks.speed import report
from mlpot.cli import main as command
from mlpot.training import StructureDataModule
from mlpot.uncertainty import calibrate

TESTS = {"300 K": "test_MD_300K.xyz", "600 K": "test_MD_600K.xyz"}


def rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(values**2, axis=-1))


def ranking(model: Path, folder: Path) -> None:
    calculator, found = mlpot.MLPotCalculator(model, compile=False), {}
    for name, file in TESTS.items():
        found[name] = np.array(
            [
                (
                    calculator.get_property("uncertainties", atoms),
                    np.linalg.norm(calculator.get_forces(atoms) - atoms.get_forces(), axis=1),
                )
                for atoms in mlpot.read(folder / file)
            ]
        )
    found["together"] = np.concatenate(list(found.values()))
    print("  Spearman of a frame's force RMSE with the RMS, mean and largest of its atoms' uncertainties")
    for name, rows in found.items():
        uncertainties, errors = rows[:, 0], rows[:, 1]
        summaries = rms(uncertainties), uncertainties.mean(1), uncertainties.max(1)
        print(
            f"    {name:<10}"
            + "".join(f"{spearmanr(each, rms(errors)).statistic:7.3f}" for each in summaries)
            + f"   RMS over atoms: {1000 * rms(uncertainties.ravel()):.1f} meV/Å estimated, "
            f"{1000 * rms(errors.ravel()):.1f} true"
        )


def suspects(model: Path, frames: list[Atoms]) -> list[int]:
    ase.io.write(file := model.with_name("frames.xyz"), frames)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        command(["evaluate", str(model), str(file), "--json"])
    return [suspect["frame"] for suspect in json.loads(output.getvalue())["suspects"]]


def planted(model: Path, folder: Path) -> None:
    for name, file in TESTS.items():
        frames = ase.io.read(folder / file, ":500")
        alarms, chosen = suspects(model, frames), np.random.default_rng(0).choice(500, 5, replace=False)
        for index in chosen[:3]:
            frames[index].calc.results["forces"] *= -1
        for index, shift in zip(chosen[3:], (1.0, -1.0), strict=True):
            frames[index].calc.results["energy"] += shift
        hits = len(set(suspects(model, frames)[:5]) & set(chosen))
        print(f"  {name}: {hits} of 5 planted frames are the first five; {len(alarms)} alarms in 500 clean")


def cost(model: Path, folder: Path, rounds: int) -> None:
    molecules = mlpot.read(folder / "train_300K.xyz")
    cluster = Atoms()
    for molecule, site in zip(molecules, np.ndindex(3, 3, 3), strict=False):
        cluster += Atoms(
            molecule.numbers, molecule.positions - molecule.positions.mean(0) + 7.5 * np.array(site)
        )
    plain, asked = (mlpot.MLPotCalculator(model, compile=True) for _ in range(2))

    def seconds(calculator: mlpot.MLPotCalculator, atoms: Atoms, steps: int) -> float:
        start = time.process_time()
        for step in range(steps):
            atoms.positions[0] += 1e-3 * (-1) ** step
            calculator.get_forces(atoms)
            if calculator is asked:
                calculator.get_property("uncertainties", atoms)
        return (time.process_time() - start) / steps

    for atoms in (cluster, molecules[0].copy()):
        seconds(plain, atoms, 2), seconds(asked, atoms, 2)
        steps = 2 * max(2, round(0.1 / seconds(plain, atoms, 4)))
        first, second = (lambda c=c, a=atoms, n=steps: seconds(c, a, n) for c in (asked, plain))
        report(f"  {len(atoms)} atoms: with uncertainties / forces alone", first, second, rounds, 1e6, "µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parts = ["ranking", "planted", "cost"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    data = StructureDataModule(options.folder / "train_300K.xyz")
    for path in options.models:
        print(path.name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            mlpot.save(calibrate(mlpot.load(path), data), model := Path(scratch, "model.mlpot"))
            if "ranking" in options.only:
                ranking(model, options.folder)
            if "planted" in options.only:
                planted(model, options.folder)
            if "cost" in options.only:
                cost(model, options.folder, options.rounds)


if __name__ == "__main__":
    main()
