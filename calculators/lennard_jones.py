"""Another name for `mlpot.calculators.lennard_jones`."""

import sys

from mlpot.calculators.lennard_jones import *

sys.modules[__name__] = sys.modules["mlpot.calculators.lennard_jones"]
