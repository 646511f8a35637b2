"""Another name for `mlpot.calculators.spce`."""

import sys

from mlpot.calculators.spce import *

sys.modules[__name__] = sys.modules["mlpot.calculators.spce"]
