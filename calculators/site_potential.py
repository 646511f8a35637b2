"""Another name for `mlpot.calculators.site_potential`."""

import sys

from mlpot.calculators.site_potential import *

sys.modules[__name__] = sys.modules["mlpot.calculators.site_potential"]
