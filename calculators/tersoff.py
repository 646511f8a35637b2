"""Another name for `mlpot.calculators.tersoff`."""

import sys

from mlpot.calculators.tersoff import *

sys.modules[__name__] = sys.modules["mlpot.calculators.tersoff"]
