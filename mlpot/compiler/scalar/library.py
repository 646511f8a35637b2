"""The C++ that plans and runs any scalar graph, and the layouts that it shares with NumPy."""

import ctypes
from enum import IntEnum
from pathlib import Path

import numpy as np

from mlpot.compiler.cache import load_library
from mlpot.compiler.lanes.kernel import header
from mlpot.compiler.lanes.program import DIVISIONS, ROUNDINGS
from mlpot.compiler.scalar.nodes import NAMES

# Those of a graph keep their codes.
INSTRUCTIONS = (*NAMES, "copy", "chain", "finite_or_zero", "share", "whole", "quick_log", "quick_pow")
# How many terms an instruction works on at once, and the most in one vector.
BLOCK, WIDEST = 128, 8


class Status(IntEnum):
    DONE = 0
    GUARD_FAILED = 1
    NOT_FINITE = 2  # or an index is out of range


NODE = np.dtype([("code", "u1"), ("kind", "u1"), ("operands", "i4", 3), ("detail", "f8")], align=True)
PART = np.dtype([*((name, "i4") for name in ("node", "start", "size", "depth")), ("signature", "u8")])
MEMBER = np.dtype([("node", "i4"), ("operands", "i2", 3), ("steers", "i2"), ("weight", "f8")], align=True)
NOTE = np.dtype([("depth", "i4"), ("others", "V32")])


def load_interpreter(may_build: bool = True) -> ctypes.CDLL:
    stepwise = " || ".join(f"code == op_{name}" for name in (*ROUNDINGS, *DIVISIONS, "sign"))
    lines = [
        header(np.float64),
        f"enum {{ {', '.join(f'op_{name}' for name in INSTRUCTIONS)} }};",
        f"enum {{ {', '.join(status.name for status in Status)}, BLOCK = {BLOCK} }};",
        f"static bool STEPWISE(int code) {{ return {stepwise}; }}",
        *(Path(__file__).with_name(name).read_text() for name in ("interpreter.cpp", "planner.cpp")),
        *(
            f"static_assert(sizeof({name}) == {layout.itemsize});"
            for name, layout in {"Node": NODE, "Part": PART, "Member": MEMBER, "Note": NOTE}.items()
        ),
    ]
    return load_library("\n".join(lines), may_build)


def call(function: "ctypes._NamedFuncPointer", *arguments: np.ndarray | int) -> int:
    """Arrays are passed by their address."""
    return function(
        *(
            ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else ctypes.c_long(x)
            for x in arguments
        )
    )
