"""A step of `mlpot md`, with its default output, over a bare step of the same ASE integrator.

Lennard-Jones argon, the cheapest potential, is the worst case. Run it from the top of the repository, as
`python -m benchmarks.md_command`, with nothing else running.
"""

import contextlib
import io
import tempfile
import time
import warnings

import numpy as np
import torch
from ase import units
from ase.build import bulk
from ase.md.nose_hoover_chain import IsotropicMTKNPT

import mlpot
from mlpot.calculators.lennard_jones import pair_energy
from mlpot.signals import StopRequest
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.md.records import RunFiles
from mlpot.simulation.md.report import Progress
from mlpot.simulation.md.run import Run

ROUNDS = 5
# Cubic cells along each side, and steps in one round.
SIZES = {2: 2000, 5: 600, 10: 200}
CASES = {
    "nve": ({"ensemble": "nve"}, "md.traj"),
    "nve to .xyz": ({"ensemble": "nve"}, "md.xyz"),
    "nvt": ({"ensemble": "nvt"}, "md.traj"),
    "npt": ({"ensemble": "npt"}, "md.traj"),
}


def seconds(potential: mlpot.Potential, repeat: int, name: str, bare: bool) -> float:
    """For one step, without the start and the plot."""
    options, output = CASES[name]
    steps = SIZES[repeat] // (2 if name == "npt" else 1)
    given = options | {"steps": steps, "temperature": 80.0, "timestep": 5.0}
    crystal = bulk("Ar", a=5.3, cubic=True).repeat(repeat)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        files = RunFiles(f"{folder}/{output}")
        run = Run(Inputs(potential, crystal, compile=True), given, files)
        start = time.process_time()
        if bare and name == "npt":
            settings = 5 * units.fs, 80.0, units.bar, 100 * units.fs, 1000 * units.fs
            IsotropicMTKNPT(run.atoms, *settings).run(steps)
        elif bare:
            run._integrator.run(steps)
        else:
            with contextlib.closing(run._opened(files)) as records:
                assert run._advance(records, Progress(0, run.settings, True), StopRequest(), ()) is None
        return (time.process_time() - start) / steps


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*does not vanish")
    potential = mlpot.wrap_pair(pair_energy, 8.5, params={"epsilon": 0.0104, "sigma": 3.4}, shift=True)
    for repeat in SIZES:
        for name in CASES:
            times = np.array(
                [[seconds(potential, repeat, name, bare) for bare in (False, True)] for _ in range(ROUNDS)]
            )
            ratios = times[:, 0] / times[:, 1]
            print(
                f"{4 * repeat**3:>5,} atoms, {name:<11}  {1e6 * np.median(times[:, 0]):6.0f} µs a step, "
                f"{np.median(ratios):.2f} times ASE alone ({ratios.min():.2f} to {ratios.max():.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
