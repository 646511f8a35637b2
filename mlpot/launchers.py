"""What this process knows of the launcher that started it beside others."""

import os
import sys

# Of torchrun, srun and the two kinds of mpirun: what gives a task's number, and how many there are.
_LAUNCHERS = {
    "RANK": "WORLD_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
}
_LAUNCH_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID")


def launch_and_task() -> tuple[str, str] | None:
    """A name that all tasks of a launch share, and one for this task. None if this process is alone."""
    sizes = [os.environ.get(size, "1") if rank in os.environ else "1" for rank, size in _LAUNCHERS.items()]
    if set(sizes) == {"1"}:
        return None
    return repr([sizes, *map(os.environ.get, _LAUNCH_NAMES)]), repr(list(map(os.environ.get, _LAUNCHERS)))


def mpi_rank() -> int | None:
    """Among the ranks that a loaded calculator runs on together, as GPAW's does. None if there is one."""
    for module, name in (("mpi4py.MPI", "COMM_WORLD"), ("gpaw.mpi", "world")):
        if (world := getattr(sys.modules.get(module), name, None)) is not None and world.size > 1:
            return world.rank
    return None
