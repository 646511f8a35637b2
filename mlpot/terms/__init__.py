"""Physical terms that add to any potential."""

from mlpot.terms.coulomb import Coulomb
from mlpot.terms.dispersion import Dispersion

__all__ = ["Coulomb", "Dispersion"]
