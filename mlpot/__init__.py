"""Machine-learning interatomic potentials that build on your NumPy energy functions.

The names in `__all__` are public, with those that `func`, `terms`, `testing`, `training`, `uncertainty` and
`adapters.dgl` list in theirs. Every other module is private. Units are ASE's: eV and Å.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlpot.adapters.kim.workflow import export
    from mlpot.core.batch import Batch
    from mlpot.core.local import PairPotential, SitePotential
    from mlpot.core.potential import Potential
    from mlpot.core.store import load, save
    from mlpot.data.reading import read
    from mlpot.errors import MLPotError
    from mlpot.hessians.elasticity import elastic_constants
    from mlpot.hessians.hessians import estimate_laplacian, hessian, hessian_vector_product, laplacian
    from mlpot.learning.workflow import learn
    from mlpot.serving.calculator import MLPotCalculator
    from mlpot.serving.checking import check
    from mlpot.simulation.workflows import md, predict, relax, select
    from mlpot.terms.subset import Subset
    from mlpot.training.workflow import fit
    from mlpot.uncertainty.evaluation import evaluate
    from mlpot.validation.workflow import validate
    from mlpot.wrapping.pair import wrap_pair
    from mlpot.wrapping.site import wrap_site
    from mlpot.wrapping.wrap import wrap

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "MLPotCalculator",
    "MLPotError",
    "PairPotential",
    "Potential",
    "SitePotential",
    "Subset",
    "check",
    "elastic_constants",
    "estimate_laplacian",
    "evaluate",
    "export",
    "fit",
    "hessian",
    "hessian_vector_product",
    "laplacian",
    "learn",
    "load",
    "md",
    "predict",
    "read",
    "relax",
    "save",
    "select",
    "validate",
    "wrap",
    "wrap_pair",
    "wrap_site",
]

# Importing torch takes seconds, so each name is imported on first use.
_HOMES = {
    "Batch": "core.batch",
    "MLPotCalculator": "serving.calculator",
    "MLPotError": "errors",
    "PairPotential": "core.local",
    "Potential": "core.potential",
    "SitePotential": "core.local",
    "Subset": "terms.subset",
    "check": "serving.checking",
    "elastic_constants": "hessians.elasticity",
    "estimate_laplacian": "hessians.hessians",
    "evaluate": "uncertainty.evaluation",
    "export": "adapters.kim.workflow",
    "fit": "training.workflow",
    "hessian": "hessians.hessians",
    "hessian_vector_product": "hessians.hessians",
    "laplacian": "hessians.hessians",
    "learn": "learning.workflow",
    "load": "core.store",
    "md": "simulation.workflows",
    "predict": "simulation.workflows",
    "read": "data.reading",
    "relax": "simulation.workflows",
    "save": "core.store",
    "select": "simulation.workflows",
    "validate": "validation.workflow",
    "wrap": "wrapping.wrap",
    "wrap_site": "wrapping.site",
    "wrap_pair": "wrapping.pair",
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
