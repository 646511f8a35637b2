"""Another name for `mlpot.calculators.eam_tables`."""

import sys

from mlpot.calculators.eam_tables import *

sys.modules[__name__] = sys.modules["mlpot.calculators.eam_tables"]
