"""Structures and potentials that several test files use."""

import json
import re
import resource
from collections import Counter
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import safetensors
import safetensors.torch
import torch
from ase.build import bulk

import mlpot
from mlpot.calculators import lennard_jones, morse
from mlpot.core import store
from mlpot.networks.local import LocalNetwork
from mlpot.networks.message_passing import MessagePassingNetwork

ROOT = Path(__file__).resolve().parent.parent
ETHANOL_TRAIN, ETHANOL_TEST = ROOT / "data/ethanol_train.xyz", ROOT / "data/ethanol_test.xyz"
ARGON = {"epsilon": 0.0104, "sigma": 3.4}


def shared(relative):
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs the reference data in ../shared/{relative}")
    return path


def needs(module):
    """Marks a test or a case that is skipped without an optional package."""
    return pytest.mark.skipif(find_spec(module) is None, reason=f"needs {module}")


def argon_pair(cutoff=8.5, **options):
    return mlpot.wrap_pair(lennard_jones.pair_energy, cutoff, params=ARGON, **options)


def morse_pair(**options):
    return mlpot.wrap_pair(morse.smooth_pair_energy, 5.0, **options)


def network(elements=(6, 14)):
    """Untrained, but with forces of a realistic size and large offsets."""
    model = LocalNetwork(list(elements), cutoff=4.5, radial=6, degree=4, channels=8, hidden=16)
    model.energy_scale.fill_(30.0)
    model.offsets.copy_(torch.linspace(-1030.123456789, -7870.987654321, len(elements), dtype=torch.float64))
    return model


def message_passing():
    model = MessagePassingNetwork([6, 14], cutoff=4.5, radial=6, width=8, channels=4, hidden=16, layers=2)
    model.energy_scale.fill_(3.0)
    model.offsets.copy_(network().offsets)
    return model


def silicon_carbide(repeat=1, seed=0):
    """Shaken, in a triclinic cell."""
    atoms = bulk("SiC", "zincblende", a=4.6, cubic=True).repeat(repeat)
    atoms.set_cell(atoms.cell.array @ [[1, 0.04, 0], [0, 1, -0.06], [0.05, 0, 1]], scale_atoms=True)
    atoms.rattle(0.1, seed=seed)
    return atoms


def evaluate(potential, atoms, **options):
    """Every property that a fresh eager calculator gives."""
    calculator = mlpot.MLPotCalculator(potential, compile=False, **options)
    calculator.get_forces(atoms)
    return calculator.results


def used_kernels(calculator):
    """Whether every result so far came from the terms' own C++ kernels."""
    return all(
        runner.local is not None and not runner.local._failures for runner in calculator.evaluator.runners
    )


def operations_of(kernel):
    """In the C++ of its values: calls by their names, "division", and the other operators."""
    values = "".join(re.findall(r"const [VI] v\d+ = (.*?);", kernel.code))
    found = re.findall(r"v_([a-z]+)|(?<= )([-+/?&|^]|[<>=!]=?)(?= )|\(([-~])[a-z]", values)
    return Counter("division" if name in ("/", "div") else name for name in map("".join, found))


def served(calculator, atoms):
    calculator.get_forces(atoms)
    return calculator.results


def assert_same(found, expected, tolerance=1e-9, names=("energy", "forces", "stress")):
    for name in names:
        assert (name in found) == (name in expected)
        if name in expected:
            np.testing.assert_allclose(found[name], expected[name], rtol=1e-13, atol=tolerance, err_msg=name)


def numerical_gradient(function, values, step=1e-6):
    gradient = np.zeros(values.shape)
    for index in np.ndindex(values.shape):
        change = np.zeros(values.shape)
        change[index] = step
        gradient[index] = (function(values + change) - function(values - change)) / (2 * step)
    return gradient


def quiet_trainer(**options):
    off = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return pl.Trainer(**(off | {"accelerator": "cpu", "num_sanity_val_steps": 0} | options))


class Gaussians(mlpot.Potential):
    """A torch model as a user would write one."""

    def __init__(self, cutoff, width=8):
        super().__init__(cutoff)
        self.layer = torch.nn.Linear(width, 1)

    def forward(self, batch):
        neighbors = batch.neighborhood(self.cutoff, self.dtype)
        distances = neighbors.vectors.norm(dim=-1)
        centers = torch.linspace(
            1, self.cutoff, self.layer.in_features, dtype=self.dtype, device=distances.device
        )
        weights = (1 - distances / self.cutoff) ** 3 * neighbors.mask
        features = (torch.exp(-((distances[..., None] - centers) ** 2)) * weights[..., None]).sum(1)
        return self.layer(torch.tanh(features))[:, 0]


@contextmanager
def files_up_to(size):
    """Stands for a disk that has room for so many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as stored:
        description = json.loads(stored.metadata()["mlpot"])
    change(description)
    tensors = safetensors.torch.load(path.read_bytes())
    description["sha256"] = store._checksum(description, tensors)
    path.write_bytes(safetensors.torch.save(tensors, {"mlpot": json.dumps(description)}))
