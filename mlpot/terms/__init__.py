"""Physical terms that add to any potential.

It may import `networks`, `core`, `func`, `compiler` and `errors`.
"""

from mlpot.terms.coulomb import Coulomb
from mlpot.terms.dispersion import Dispersion

__all__ = ["Coulomb", "Dispersion"]
