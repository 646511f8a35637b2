"""The operations that the tracer knows. `tests/tracer/test_operations.py` compares each with the real one.

An entry has the library's argument names, and leaves out the options that it lacks or raises
`NotImplementedError` for them. Such a call then takes the next way, as one with no entry does: the
library's own Python source is traced, and failing that the real function runs on the values.
"""

from mlpot.tracer.tables import (
    choices,
    composites,
    elementwise,
    functions,
    linear_algebra,
    reductions,
    special,
)
from mlpot.tracer.tables.layout import INDICES, LINEAR, REARRANGEMENTS, VIEWS

__all__ = ["COMPOSITES", "FUNCTIONS", "INDICES", "INEXACT_UFUNCS", "LINEAR", "REARRANGEMENTS", "VIEWS"]

# Arguments of `FUNCTIONS` with these names arrive as tensors, or as lists of tensors.
OPERANDS = frozenset(
    ["a", "b", "x", "y", "v", "z", "condition", "where", "weights", "xp", "fp", "p", "a_min", "a_max"]
)
SEQUENCES = frozenset(["arrays", "condlist", "choicelist", "operands"])

INEXACT_UFUNCS = elementwise.INEXACT | special.UFUNCS
FUNCTIONS = functions.FUNCTIONS | reductions.FUNCTIONS | linear_algebra.FUNCTIONS | special.FUNCTIONS
COMPOSITES = composites.COMPOSITES | choices.CHOICES
_UFUNCS = frozenset([*elementwise.ARITHMETIC, *elementwise.EXACT, *elementwise.PRODUCTS, *INEXACT_UFUNCS])
has_ufunc = _UFUNCS.__contains__
