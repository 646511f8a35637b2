"""Another name for `mlpot.calculators.bonded`."""

import sys

from mlpot.calculators.bonded import *

sys.modules[__name__] = sys.modules["mlpot.calculators.bonded"]
