"""Another name for `mlpot.calculators.potential_file`."""

import sys

from mlpot.calculators.potential_file import *

sys.modules[__name__] = sys.modules["mlpot.calculators.potential_file"]
