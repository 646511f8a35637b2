import gc
import os
import signal

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import mlpot
from mlpot.compiler import cache, inductor
from mlpot.training import PotentialModule, StructureDataModule
from tests.helpers import ETHANOL_TRAIN, quiet_trainer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Slow as a whole, like the files that say so in their `pytestmark`.
SLOW = ("tests/release/", "tests/test_docs.py")
# Each takes most of a minute or more, so a worker that began one late would finish alone.
LONGEST = [
    "tests/test_docs.py",
    "tests/training/test_compiled_training.py",
    "tests/learning/test_accuracy.py",
    "tests/learning/test_workflow.py",
    "tests/validation/test_validate.py",
    "tests/compiler/test_inductor.py",
    "tests/devices/test_devices.py",
    "tests/tracer/test_legacy_code.py",
    "tests/compiler/test_expressions.py",
    "tests/tracer/test_operations.py",
    "tests/adapters/test_dgl.py",
    "tests/training/test_distributed.py",
    "tests/adapters/test_lammps.py",
    "tests/test_contract.py",
    "tests/hessians/test_hessians.py",
]


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """New for each run, and the same for all of its workers."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(autouse=True, scope="session")
def empty_kernel_cache(run_folder):
    """No test depends on what the user has built before, and no worker builds what another has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLPOT_CACHE", str(run_folder / "kernel_cache"))
        yield


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A run that a script starts in the background would otherwise ignore it, as would its subprocesses."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def without_inductor(monkeypatch):
    """Runs the traced graph as it is, for tests of everything around the slow C++ build."""
    monkeypatch.setattr(inductor, "_build", lambda trace, **_: trace.graph)


@pytest.fixture(scope="session")
def ethanol_model(run_folder):
    """Trained by the first worker that needs it."""
    path = run_folder / "ethanol.mlpot"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            torch.manual_seed(0)
            module = PotentialModule()
            data = StructureDataModule(mlpot.read(ETHANOL_TRAIN)[::2], batch_size=8)
            quiet_trainer(max_steps=300).fit(module, datamodule=data)
            mlpot.save(module.potential, path)
    return mlpot.load(path)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """The longest files first, then other slow ones, and short ones last, to even out the workers."""
    files = {item: item.nodeid.partition("::")[0] for item in items}
    for item, file in files.items():
        if file.startswith(SLOW) or "ethanol_model" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    slow = sorted({file for item, file in files.items() if item.get_closest_marker("slow")})
    order = list(dict.fromkeys([*LONGEST, *slow, *files.values()]))
    items.sort(key=lambda item: order.index(files[item]))


def pytest_collection_finish():
    # What torch and the tests have imported is millions of objects, and each full collection walks them all.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def choose_instructions(monkeypatch):
    """As a new process would read it."""

    def choose(name):
        monkeypatch.setenv("MLPOT_INSTRUCTIONS", name)
        cache._limit.cache_clear()

    yield choose
    cache._limit.cache_clear()
