"""A scalar graph's functions on tensors, with the tracer's provisions for masked infinities."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mlpot.compiler.lanes.program import COMPARISONS, FLOAT_FUNCTIONS, ROUNDINGS
from mlpot.tracer.tables.elementwise import ARITHMETIC, EXACT, INEXACT

_PLAIN = (*FLOAT_FUNCTIONS, *ROUNDINGS, *COMPARISONS, "abs", "sign")
_BY_NUMPY_NAME = EXACT | INEXACT

OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch.ops.aten, name) for name in _PLAIN},
    **{name: INEXACT[f"arc{name[1:]}"] for name in _PLAIN if f"arc{name[1:]}" in INEXACT and name[0] == "a"},
    **{name: _BY_NUMPY_NAME[name] for name in FLOAT_FUNCTIONS if name in _BY_NUMPY_NAME},
    **{name: EXACT[name] for name in ("maximum", "minimum", "remainder", "fmod", "floor_divide")},
    "trunc_divide": partial(torch.div, rounding_mode="trunc"),
    "mul": ARITHMETIC["multiply"],
    "pow": ARITHMETIC["power"],
}
