import numpy as np
import pytest

import mlpot
from benchmarks.emt_frames import free_atoms, warm_crystals


@pytest.fixture(scope="session")
def crystals():
    """Copper, gold and their alloy with EMT's labels: to train on, to validate, and fresh ones."""
    random = np.random.default_rng(0)
    return [list(warm_crystals(runs, (0, 0.5, 1), random)) for runs in (12, 3, 6)]


@pytest.fixture(scope="session")
def alloy_model(crystals):
    training, validation, _ = crystals
    options = {"preset": "tiny", "max_steps": 200, "compile": False, "enable_progress_bar": False}
    return mlpot.fit(training + free_atoms(), validation=validation, **options)
