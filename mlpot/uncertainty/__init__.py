"""How far to trust a model on each atom, which frames to label next, and which labels to doubt."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlpot.uncertainty.calibration import calibrate

__all__ = ["calibrate"]


def __getattr__(name: str) -> Any:
    # It needs Lightning, which the commands that import this package can start without.
    if name == "calibrate":
        from mlpot.uncertainty.calibration import calibrate

        return calibrate
    raise AttributeError(f"module 'mlpot.uncertainty' has no attribute {name!r}")
