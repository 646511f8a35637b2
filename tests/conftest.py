import gc

import pytest
import torch
from hypothesis import settings

import mlpot
from mlpot.compiler import inductor
from mlpot.training import PotentialModule, StructureDataModule
from tests.helpers import ETHANOL_TRAIN, quiet_trainer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def empty_kernel_cache(tmp_path_factory):
    """One for each run, so that no test depends on what the user has built before."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLPOT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def without_inductor(monkeypatch):
    """Runs the traced graph as it is, for tests of everything around the slow C++ build."""
    monkeypatch.setattr(inductor, "_build", lambda trace, **_: trace.graph)


@pytest.fixture(scope="session")
def ethanol_model():
    torch.manual_seed(0)
    module = PotentialModule()
    data = StructureDataModule(mlpot.read(ETHANOL_TRAIN)[::2], batch_size=8)
    quiet_trainer(max_steps=300).fit(module, datamodule=data)
    return module.potential


def pytest_collection_finish():
    # What torch and the tests have imported is millions of objects, and each full collection walks them all.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
