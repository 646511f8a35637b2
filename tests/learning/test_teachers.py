"""Every kind of teacher and executor gives true labels, with one call each."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.calculator import Calculator

import mlpot
from mlpot.errors import InputError, MLPotError
from tests.helpers import needs, network
from tests.learning import teachers
from tests.learning.helpers import alloy, assert_true_labels, learn
from tests.learning.teachers import Counted, ThroughFiles, WithoutStress, calls_in, plan

pytestmark = pytest.mark.usefixtures("trainings")


def locked(log):
    teacher = Counted(log)
    teacher.lock = threading.Lock()
    return teacher


CALCULATORS = {
    "instance": lambda log: (Counted(log), {}),
    "class": lambda log: (Counted, {"param": {"log": log}}),
    "function": lambda log: (lambda: Counted(log), {}),
    "module": lambda log: ("tests.learning.teachers:made", {"param": {"log": log}}),
    "file": lambda log: (f"{teachers.__file__}:Counted", {"param": {"log": log}}),
    "wrapped": lambda log: (mlpot.wrap(Counted(log)), {}),
    "unpicklable": lambda log: (locked(log), {}),
    "unpicklable with no executor": lambda log: (locked(log), {"executor": None}),
    "without stress": lambda log: (WithoutStress(log), {}),
}


@pytest.mark.parametrize("kind", CALCULATORS)
def test_each_label_is_one_call(kind, log, tmp_path, capfd):
    teacher, options = CALCULATORS[kind](log)
    start = alloy()
    result = learn(teacher, start, max_labels=12, **options)
    assert len(result.frames) == len(calls_in(log)) == len(set(calls_in(log))) == 12
    assert_true_labels(result.frames)
    assert ("stress" in result.frames[0].calc.results) == (kind != "without stress")
    assert start == alloy() and start.calc is None and not start.info
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


def test_a_numpy_energy_teaches_and_its_parameters_tell_it_apart():
    cluster = Atoms("Cu3", [[0, 0, 0], [2.4, 0, 0], [1.2, 2.1, 0]])
    run = partial(learn, teachers.springs, cluster, max_labels=10, output="m.mlpot")
    frames = run(param={"stiffness": 3.0}).frames
    assert len(frames) == 10
    for atoms in frames:
        assert atoms.get_potential_energy() == pytest.approx(teachers.springs(atoms.positions, 3.0))
    assert len(run(param={"stiffness": 3.0}).frames) == 10
    for other in (
        {"param": {"stiffness": 4.0}},
        {"param": {"stiffness": 3.0}, "units": ("kcal/mol", "Angstrom")},
    ):
        with pytest.raises(InputError, match="another teacher"):
            run(**other)


def test_a_model_teaches_and_is_read_anew_by_a_worker_that_lives_on():
    with ThreadPoolExecutor(1) as executor:
        model = network((29, 79))
        for _ in range(2):
            model.offsets += 1
            mlpot.save(model, "teacher.mlpot")
            frames = learn(Path("teacher.mlpot"), max_labels=10, executor=executor).frames
            assert_true_labels(frames, partial(mlpot.MLPotCalculator, model, compile=False), 1e-2)


@pytest.mark.slow
def test_failed_calls_are_recorded_and_passed_over(log):
    plan(log, error=[1], nan=[4], exit=[9], crash=[11])
    result = learn(Counted(log), executor=None, output="m.mlpot")
    assert len(calls_in(log)) == len(set(calls_in(log))) == 20 and len(result.frames) == 16
    for failure, words in zip(result.failures, ["no convergence", "NaN", "sys.exit(3)", "died"], strict=True):
        assert words in failure
    assert_true_labels(result.frames)
    assert learn(Counted(log), output="m.mlpot").failures == result.failures and len(calls_in(log)) == 20


def test_a_call_that_fails_leaves_the_calculator_fit_for_the_next():
    class SetsUp(Calculator):
        implemented_properties = ["energy"]

        def calculate(self, atoms, properties, system_changes):
            super().calculate(atoms, properties, system_changes)
            if not atoms.positions.any():
                raise RuntimeError("no convergence")
            if "numbers" in system_changes:
                self.table = atoms.numbers.copy()
            self.results = {"energy": float(self.table.sum())}

    calculator = mlpot.wrap(SetsUp()).function.calculator
    calculator(Atoms("Cu", [[1, 0, 0]]))
    with pytest.raises(RuntimeError):
        calculator(Atoms("Au"))
    assert np.sum(calculator(Atoms("Au", [[1, 0, 0]])).energies) == 79


def test_a_teacher_that_always_fails_is_given_up_and_may_be_mended(log):
    plan(log, error=range(1000))
    with pytest.raises(InputError, match="failed in its first.*no convergence"):
        learn(locked(log), max_labels=100, output="m.mlpot")
    assert len(calls_in(log)) <= 8
    plan(log)
    result = learn(Counted(log, asap_cutoff=False), output="m.mlpot")
    assert len(result.frames) == 20 and not result.failures


def test_quick_failures_that_overtake_slow_labels_do_not_end_the_run(log):
    class OnlyLarge(Counted):
        def calculate(self, atoms, *arguments):
            if len(atoms) < 10:
                raise RuntimeError("too few electrons")
            super().calculate(atoms, *arguments)

    result = learn(OnlyLarge(log, 0.3), threads=14, max_labels=40)
    assert len(result.failures) >= 4 and len(result.frames) + len(result.failures) == 40


@pytest.mark.filterwarnings("ignore:the earlier")
def test_a_teacher_that_breaks_down_does_not_use_up_the_budget(log):
    plan(log, error=range(11, 1000))
    result = learn(Counted(log), max_labels=30, output="m.mlpot")
    assert result.stopped == "failures" and len(calls_in(log)) == 17 and result.potential is not None
    plan(log)
    result = learn(Counted(log), max_labels=30, output="m.mlpot")
    assert result.stopped == "labels" and len(calls_in(log)) == 30 and len(result.frames) == 24


@pytest.mark.slow
def test_workers_have_their_own_files_and_their_own_crashes(log):
    result = learn(ThroughFiles(log, is_fragile=True), executor=None, workers=2)
    assert len(result.failures) == 1 and len(result.frames) == 19 and len(calls_in(log)) == 20
    assert_true_labels(result.frames)


def test_threads_have_their_own_files(log):
    assert_true_labels(learn(ThroughFiles(log), threads=3).frames)
    assert len(list(Path().glob("worker-*/energy.txt"))) == 3


def test_an_executor_that_ends_is_blamed_on_no_frame(log):
    class Ending(ThreadPoolExecutor):
        left = 7

        def submit(self, *arguments):
            self.left -= 1
            return super().submit(*arguments if self.left >= 0 else (open, "/nonexistent"))

    with Ending(1) as executor, pytest.raises(MLPotError, match="executor could not") as caught:
        learn(Counted(log), executor=executor, output="m.mlpot")
    assert len(caught.value.frames) == 6
    result = learn(Counted(log), output="m.mlpot")
    assert len(result.frames) == len(calls_in(log)) == 20


@needs("distributed")
@pytest.mark.slow
def test_a_dask_cluster_labels(log, tmp_path_factory):
    from distributed import Client, LocalCluster

    scratch = tmp_path_factory.mktemp("dask")
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(scratch)}
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster, Client(cluster) as client:
        client.write_scheduler_file(file := scratch / "scheduler.json")
        for number, executor in enumerate([client, client.get_executor(), cluster.scheduler_address, file]):
            own = f"{log}{number}"
            result = learn(Counted(own), executor=executor, max_labels=12)
            assert len(result.frames) == len(calls_in(own)) == 12
            assert_true_labels(result.frames)
        result = learn(Counted(log, 0.2), executor=client, max_labels=400, max_time=1)
        assert result.stopped == "time" and len(result.frames) == len(calls_in(log)) < 30
        assert client.submit(abs, -1).result() == 1
