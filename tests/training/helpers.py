"""Data, callbacks and modules that the tests of training share."""

import signal
import sys

import numpy as np
import pytorch_lightning as pl
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

from mlpot.training import PotentialModule
from mlpot.training.loss import Objective
from tests.helpers import Gaussians, evaluate, silicon_carbide

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
OBJECTIVE = Objective((3.0, 1.0, 2.0), (1e-3, 1e-3, 1e-3))


def labelled(potential, count=12):
    frames = [silicon_carbide(seed=seed) for seed in range(count)]
    for atoms in frames:
        atoms.calc = SinglePointCalculator(atoms, **evaluate(potential, atoms))
    return frames


def by_emt(atoms, stress=False):
    atoms.calc = EMT()
    labels = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
    atoms.calc = SinglePointCalculator(atoms, **labels, **({"stress": atoms.get_stress()} if stress else {}))
    return atoms


def crystals(*constants, stress=False, element="Cu"):
    frames = [bulk(element, "fcc", a=a, cubic=True) for a in constants]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.005, seed=seed)
    return [by_emt(atoms, stress) for atoms in frames]


def shaken(element, count, seed=0):
    """Cells of four atoms at several volumes, labelled by EMT."""
    frames, random = [bulk(element, cubic=True) for _ in range(count)], np.random.default_rng(seed)
    for atoms in frames:
        atoms.set_cell(atoms.cell * random.uniform(0.97, 1.04), scale_atoms=True)
        atoms.rattle(0.12, rng=random)
    return [by_emt(atoms) for atoms in frames]


def gradients(runner, potential, sample):
    loss = runner(sample, OBJECTIVE)
    trained = [parameter for parameter in potential.parameters() if parameter.requires_grad]
    return [loss.detach(), *torch.autograd.grad(loss, trained)]


class Mishap(pl.Callback):
    """Before `step`, a signal, or NaN in the weights, or an error that leaves no time to save."""

    def __init__(self, step: int, kind: str):
        self.step, self.kind = step, kind

    def on_train_batch_start(self, trainer, module, *arguments):
        if trainer.global_step == self.step:
            if self.kind == "NaN":
                module.potential.readout.data.fill_(torch.nan)
            elif self.kind == "crash":
                raise MemoryError
            else:
                signal.raise_signal(signal.Signals[self.kind])


def tensors_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class Rates(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, *arguments):
        self.seen.append(trainer.optimizers[0].param_groups[0]["lr"])


class Scripted(PotentialModule):
    """Reports `losses` in place of the true ones."""

    def __init__(self, losses):
        super().__init__(Gaussians(4.0), compile=False)
        self.losses = iter(losses)

    def on_validation_epoch_end(self):
        self.log("validation_loss", next(self.losses))
