"""Another name for `mlpot.calculators.eam`."""

import sys

from mlpot.calculators.eam import *

sys.modules[__name__] = sys.modules["mlpot.calculators.eam"]
