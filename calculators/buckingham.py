"""Another name for `mlpot.calculators.buckingham`."""

import sys

from mlpot.calculators.buckingham import *

sys.modules[__name__] = sys.modules["mlpot.calculators.buckingham"]
