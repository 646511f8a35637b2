"""Another name for `mlpot.calculators.morse`."""

import sys

from mlpot.calculators.morse import *

sys.modules[__name__] = sys.modules["mlpot.calculators.morse"]
