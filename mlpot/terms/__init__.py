"""Physical terms that add to any potential."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlpot.terms.coulomb import Coulomb
    from mlpot.terms.dispersion import Dispersion

__all__ = ["Coulomb", "Dispersion"]

# Imported on first use: the networks need `zbl` from here, and learned charges need the networks.
_HOMES = {"Coulomb": "coulomb", "Dispersion": "dispersion"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"mlpot.terms.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'mlpot.terms' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
