"""What a user does with stored files. A release does it once for the record, and the tests do it again.

Only public names, commands and documented file formats may appear here. Paths are relative to a working
directory that holds a release's files.
"""

import hashlib
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import ase.io
import numpy as np
import pytorch_lightning as pl

import mlpot
from mlpot.training import PotentialModule, StructureDataModule

# The potential and the settings of each trajectory. They differ in the state that a restart file must hold.
MD_RUNS = {
    "defaults.traj": ("models/wrapped_pair.mlpot --trust-code", ""),
    "nve.xyz": ("force_field.py:morse --kind pair --cutoff 4.5 --param depth=0.4", "--ensemble nve"),
    "npt.traj": ("models/local_network.mlpot", "--pressure 1 --barostat full --barostat-time 300"),
}
MD_STEPS_STORED, MD_STEPS_IN_ALL = 10, 20
TRAINING_STEPS_IN_ALL = 14
_READ_OPTIONS = ("energy_key", "forces_key", "stress_key", "units", "stress_unit", "elements", "format")
_CACHE_HEADER_BYTES = 512


def command(*words):
    """`python -m mlpot`, in this process. It must succeed."""
    with mock.patch.object(sys, "argv", ["mlpot", *map(str, words)]):
        try:
            runpy.run_module("mlpot", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, f"mlpot {' '.join(map(str, words))} exited with {stop.code}"


def results(potential, properties=None, compile=False, structure="start.xyz"):
    """By default, all that it offers of the properties that depend on what is stored."""
    atoms, calculator = ase.io.read(structure), mlpot.MLPotCalculator(potential, compile=compile)
    if properties is None:
        # Wrapped code shows whether it has a stress only once it has run.
        calculator.get_property("forces", atoms)
        wanted = "energy", "forces", "stress", "energies", "charges", "uncertainties"
        properties = [name for name in wanted if name in calculator.implemented_properties]
    return {name: np.asarray(calculator.get_property(name, atoms)).tolist() for name in properties}


def trainable_count(potential):
    return sum(parameter.numel() for parameter in potential.parameters() if parameter.requires_grad)


def resumed_training(config):
    limit = ["--trainer.max_steps", TRAINING_STEPS_IN_ALL]
    command("fit", "--config", config, "--ckpt_path", "latest.ckpt", *limit, "--output", "resumed.mlpot")
    return results(
        mlpot.load("resumed.mlpot", trust_code=True), ["energy", "forces", "stress"], structure="copper.xyz"
    )


def run_md(name, steps, folder="md", restart=False):
    """The positions and cells of the whole trajectory, and its last momenta.

    A restart is given no settings, so that they can only come from its file.
    """
    potential, settings = MD_RUNS[name]
    first, *wrapping = potential.split()
    options = ["--restart"] if restart else [*settings.split(), "--trajectory-every", 5, "--log-every", 5]
    output = ["--steps", steps, "--output", f"{folder}/{name}"]
    command("md", first, "start.xyz", *wrapping, "--no-compile", *output, *options)
    frames = ase.io.read(f"{folder}/{name}", ":")
    return {
        "positions": [frame.positions.tolist() for frame in frames],
        "cells": [frame.cell.array.tolist() for frame in frames],
        "momenta": frames[-1].get_momenta().tolist(),
    }


def frames_as_seen(source):
    """Errors and predictions over the frames in `source` or its cache, of a model that reads all of each."""
    potential = (
        mlpot.wrap_pair("force_field.py:morse", 4.0)
        + mlpot.Subset(mlpot.wrap_pair("force_field.py:morse", 4.0), tags=1)
        + mlpot.wrap_pair(_of_charges, 4.0)
        + mlpot.wrap("force_field.py:in_field")
    )
    data = StructureDataModule(source, test=source, cache="cache")
    trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    module = PotentialModule(potential, compile=False)
    (errors,) = trainer.test(module, datamodule=data, verbose=False)
    batches = trainer.predict(module, datamodule=data)
    return errors | {
        name: np.concatenate([batch[name].numpy() for batch in batches]).tolist()
        for name in ("energy", "forces")
    }


def _of_charges(r, numbers_i, numbers_j, charges_i, charges_j):
    return (charges_i * charges_j + numbers_i * numbers_j / 1000) / r


def cache_path(source):
    """Where format 1 keeps the entry of one file that is read with no options."""
    identity = [[str(Path(source).absolute())], dict.fromkeys(_READ_OPTIONS)]
    return Path("cache", f"{_digest(identity)[:32]}.h5")


def stamped(entry, source):
    """The bytes of a cache entry, had it been written from `source` as that now stands.

    The stamp holds the file's path and time of change, which no copy keeps. All else stays as it is.
    """
    state = Path(source).stat()
    facts = [[str(Path(source).absolute()), state.st_size, state.st_mtime_ns, state.st_ctime_ns]]
    *start, _, checksum = entry[:_CACHE_HEADER_BYTES].split()
    header = b" ".join([*start, _digest([mlpot.__version__, facts]).encode(), checksum]) + b"\n"
    return header.ljust(_CACHE_HEADER_BYTES) + entry[_CACHE_HEADER_BYTES:]


def _digest(facts):
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
