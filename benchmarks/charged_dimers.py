"""Force errors on pairs of ions beyond the cutoff, for the `fast` network with and without learned charges.

    python -m benchmarks.charged_dimers [--steps 1000] [--seed 0]

Both get the same frames, steps and default settings. data/make_charged_dimers.py made the frames.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from ase import Atoms
from ase.data import chemical_symbols

import mlpot
from mlpot.terms import Coulomb
from mlpot.training import PotentialModule, StructureDataModule

DATA = Path(__file__).resolve().parent.parent / "data"


def trained(term: mlpot.Potential | None, frames: list[Atoms], steps: int, **data: int) -> mlpot.Potential:
    module = PotentialModule(term, "fast", compile=False)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = pl.Trainer(max_steps=steps, accelerator="cpu", limit_val_batches=0, **quiet)
    trainer.fit(module, datamodule=StructureDataModule(frames, validation_fraction=0, **data))
    return module.potential


def force_error(potential: mlpot.Potential, frames: list[Atoms]) -> float:
    """The root mean square over components, in eV/Å."""
    calculator = mlpot.MLPotCalculator(potential, compile=False)
    errors = np.concatenate([calculator.get_forces(atoms) - atoms.get_forces() for atoms in frames])
    return float(np.sqrt(np.mean(errors**2)))


def learned_charges(frames: list[Atoms]) -> Coulomb:
    return Coulomb("learned", elements={chemical_symbols[z] for atoms in frames for z in atoms.numbers})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*does not have many workers|.*LeafSpec")
    train, test = (mlpot.read(DATA / f"charged_dimers_{name}.xyz") for name in ("train", "test"))
    errors = []
    for term in (None, learned_charges(train)):
        torch.manual_seed(options.seed)
        errors.append(1000 * force_error(trained(term, train, options.steps), test))
    print(
        f"charged dimers, {len(train)} training and {len(test)} test frames, {options.steps} steps: "
        f"force RMSE {errors[0]:.1f} meV/Å without charges and {errors[1]:.1f} with, "
        f"a ratio of {errors[1] / errors[0]:.3f} (target: at most 0.2)"
    )


if __name__ == "__main__":
    main()
