"""Another name for `mlpot.calculators.neighbors`."""

import sys

from mlpot.calculators.neighbors import *

sys.modules[__name__] = sys.modules["mlpot.calculators.neighbors"]
