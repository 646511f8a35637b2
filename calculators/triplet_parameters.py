"""Another name for `mlpot.calculators.triplet_parameters`."""

import sys

from mlpot.calculators.triplet_parameters import *

sys.modules[__name__] = sys.modules["mlpot.calculators.triplet_parameters"]
