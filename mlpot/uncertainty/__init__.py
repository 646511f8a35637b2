"""How far to trust a model on each atom, which frames to label next, and which labels to doubt.

It may import `serving`, `data`, `networks`, `core`, `files` and `errors`.
"""

from mlpot.uncertainty.calibration import calibrate

__all__ = ["calibrate"]
