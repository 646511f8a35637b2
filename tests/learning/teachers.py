"""Teachers that note each call in a file, and misbehave on request. Workers import this, so it is light."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from ase.calculators.emt import EMT


def calls_in(log):
    """The positions of each call so far."""
    return Path(log).read_text().splitlines() if Path(log).exists() else []


def plan(log, **faults):
    """For each fault, the calls that have it, counted from 0. Apart from the teacher, as a licence is."""
    Path(f"{log}.plan").write_text(json.dumps({name: list(calls) for name, calls in faults.items()}))


class Counted(EMT):
    def __init__(self, log="calls", seconds=0.0, **options):
        super().__init__(**options)
        self.log, self.seconds = str(log), seconds

    def calculate(self, atoms, properties, system_changes):
        number, planned = len(calls_in(self.log)), Path(f"{self.log}.plan")
        with open(self.log, "a") as stream:
            stream.write(f"{atoms.numbers.sum()}-{hash(tuple(atoms.positions.flat))}\n")
        faults = json.loads(planned.read_text()) if planned.exists() else {}
        fault = next((name for name, calls in faults.items() if number in calls), None)
        if fault == "error":
            raise RuntimeError("no convergence")
        if fault == "exit":
            sys.exit(3)
        if fault == "crash":
            os._exit(1)
        if fault == "hang":
            program = subprocess.Popen(["sleep", "100"])
            Path(f"{self.log}.new").write_text(f"{os.getpid()} {program.pid}")
            os.rename(f"{self.log}.new", f"{self.log}.pids")
            program.wait()
        time.sleep(self.seconds)
        super().calculate(atoms, properties, system_changes)
        if fault == "nan":
            self.results["forces"] = self.results["forces"] * np.nan


class WithoutStress(Counted):
    implemented_properties = ["energy", "forces"]


class ThroughFiles(Counted):
    """Its results pass through a file of a fixed name. It crashes on a free atom if `is_fragile`."""

    def __init__(self, log, is_fragile=False):
        super().__init__(log)
        self.is_fragile = is_fragile

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, properties, system_changes)
        file = Path(self.directory, "energy.txt")
        file.write_text(repr(float(self.results["energy"])))
        time.sleep(0.02 if len(atoms) == 1 else 0.1)
        if self.is_fragile and list(atoms.symbols) == ["Au"]:
            os._exit(1)
        self.results["energy"] = self.results["free_energy"] = float(file.read_text())


def made(log="calls"):
    return Counted(log)


def springs(positions, stiffness=2.0):
    first, second = np.triu_indices(len(positions), 1)
    return stiffness * np.sum((np.linalg.norm(positions[first] - positions[second], axis=1) - 2.5) ** 2)
