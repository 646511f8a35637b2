"""Loading torch into a process that already has LAMMPS's libraries."""

import ctypes
import os
import sys
import warnings
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def keep_torch_to_its_own_blas() -> None:
    """Call before torch is imported.

    LAMMPS brings OpenBLAS, whose functions would replace those of the same names inside torch. They do not
    heed torch's count of threads, and a batched product of small matrices crashes in them.
    """
    if not hasattr(os, "RTLD_DEEPBIND") or not hasattr(ctypes.CDLL(None), "cblas_dgemm_batch"):
        return
    imported = list(sys.modules)
    if "torch" not in imported:
        spec = find_spec("torch")
        if spec is not None and spec.origin is not None:
            with suppress(OSError):
                ctypes.CDLL(str(Path(spec.origin).with_name("lib") / "libtorch_cpu.so"), os.RTLD_DEEPBIND)
    elif "mliap_unified_couple" in imported[: imported.index("torch")]:
        warnings.warn(
            "torch was imported after LAMMPS was started, and may crash in its BLAS: import torch first",
            stacklevel=2,
        )
