"""Machine-learning interatomic potentials that build on your NumPy energy functions.

The names in `__all__` are public, with those that `func`, `terms`, `testing`, `training`, `uncertainty` and
`adapters.dgl` list in theirs. Every other module is private. Units are ASE's: eV and Å.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlpot.batch import Batch
    from mlpot.calculator import MLPotCalculator
    from mlpot.checking import check
    from mlpot.curvature.elasticity import elastic_constants
    from mlpot.curvature.hessians import estimate_laplacian, hessian, hessian_vector_product, laplacian
    from mlpot.datasets.reading import read
    from mlpot.errors import MLPotError
    from mlpot.legacy.pair import wrap_pair
    from mlpot.legacy.site import wrap_site
    from mlpot.legacy.wrap import wrap
    from mlpot.potential import Potential
    from mlpot.store import load, save
    from mlpot.terms.subset import Subset

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "MLPotCalculator",
    "MLPotError",
    "Potential",
    "Subset",
    "check",
    "elastic_constants",
    "estimate_laplacian",
    "hessian",
    "hessian_vector_product",
    "laplacian",
    "load",
    "read",
    "save",
    "wrap",
    "wrap_pair",
    "wrap_site",
]

# Importing torch takes seconds, so each name is imported on first use.
_HOMES = {
    "Batch": "batch",
    "MLPotCalculator": "calculator",
    "MLPotError": "errors",
    "Potential": "potential",
    "Subset": "terms.subset",
    "check": "checking",
    "elastic_constants": "curvature.elasticity",
    "estimate_laplacian": "curvature.hessians",
    "hessian": "curvature.hessians",
    "hessian_vector_product": "curvature.hessians",
    "laplacian": "curvature.hessians",
    "load": "store",
    "read": "datasets.reading",
    "save": "store",
    "wrap": "legacy.wrap",
    "wrap_site": "legacy.site",
    "wrap_pair": "legacy.pair",
}
_PACKAGES = ("func", "terms", "testing", "training", "uncertainty")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"mlpot.{_HOMES[name]}"), name)
    if name in _PACKAGES:
        return import_module(f"mlpot.{name}")
    raise AttributeError(f"module 'mlpot' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES, "__version__"]
