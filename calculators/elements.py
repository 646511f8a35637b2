"""Another name for `mlpot.calculators.elements`."""

import sys

from mlpot.calculators.elements import *

sys.modules[__name__] = sys.modules["mlpot.calculators.elements"]
