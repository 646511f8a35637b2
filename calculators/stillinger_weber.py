"""Another name for `mlpot.calculators.stillinger_weber`."""

import sys

from mlpot.calculators.stillinger_weber import *

sys.modules[__name__] = sys.modules["mlpot.calculators.stillinger_weber"]
