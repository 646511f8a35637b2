"""Calling the teacher through executors, once for each frame."""

import hashlib
import json
import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import cloudpickle
from ase import Atoms

from mlpot.core.potential import Potential
from mlpot.errors import InputError, MLPotError
from mlpot.learning.workers import OwnProcess, ThisProcess
from mlpot.serving.batching import BatchPredictor, as_error, labelled
from mlpot.simulation.inputs import Inputs, is_model
from mlpot.terms.subset import innermost
from mlpot.wrapping.ase_calculators import as_json
from mlpot.wrapping.own_results import calculator_of, working_apart

# A labelled frame, or why there is none.
Answer: TypeAlias = Atoms | str

# A worker lives from one call to the next, and loading may take longer than labelling.
_worker = threading.local()


class _Loaded:
    """The teacher where it runs. If it `has_company`, a calculator has a folder to itself."""

    def __init__(self, inputs: Inputs, has_company: bool) -> None:
        try:
            potential = inputs.only_potential()
        except SystemExit as error:
            raise InputError(f"loading the teacher called sys.exit({error.code!r})") from None
        settings = json.dumps(list(map(_settings_of, potential.terms)), sort_keys=True)
        self.identity = hashlib.sha256(settings.encode()).hexdigest()
        self._predictor = BatchPredictor(potential, inputs.compile, wants_stress=True)
        self._apart = list(map(innermost, potential.terms)) if has_company else []

    def answer(self, atoms: Atoms, latest: float) -> Answer | None:
        """None, with no call, after the time `latest`. An executor cannot tell which calls have begun."""
        if time.time() > latest:
            return None
        folder = f"worker-{os.uname().nodename}-{os.getpid()}-{threading.get_native_id()}"
        with ExitStack() as stack:
            for term in self._apart:
                stack.enter_context(working_apart(term, folder))
            try:
                (found,) = self._predictor([atoms])
            except SystemExit as error:
                return f"the teacher called sys.exit({error.code!r})"
            except OSError as error:
                found = as_error(error)
        return str(found) if isinstance(found, MLPotError) else labelled(atoms.copy(), found)


def _settings_of(term: Potential) -> Any:
    """As JSON. Not the text of its code, which may be mended between two runs."""
    if (calculator := calculator_of(term)) is not None:
        return calculator[1] | {"code": None}
    weights = hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in term.state_dict().values()))
    recipe = term.recipe() if hasattr(term, "recipe") else None  # type: ignore[operator]
    file = recipe and recipe.code and recipe.code.file and Path(recipe.code.file).name
    return [
        term.name,
        file,
        as_json(recipe.keywords if recipe else term.constructor_call),
        weights.hexdigest(),
    ]


def _loaded(packed: bytes) -> _Loaded:
    if getattr(_worker, "packed", None) != packed:
        inputs, has_company, _ = cloudpickle.loads(packed)
        _worker.teacher, _worker.packed = _Loaded(inputs, has_company), packed
    return _worker.teacher


def _identity(packed: bytes) -> str:
    return _loaded(packed).identity


def _answer(packed: bytes, atoms: Atoms, latest: float) -> Answer | None:
    return _loaded(packed).answer(atoms, latest)


class Teacher:
    """Loads the potential of `inputs` in the `executors`, and raises if that fails.

    Attributes:
        identity: A hash of its settings.
    """

    def __init__(self, inputs: Inputs, executors: Sequence[Executor]) -> None:
        inputs = replace(inputs, potential=list(map(_from_anywhere, inputs.potential)), structures=[])
        self._executors, self._is_own = list(executors), isinstance(executors[0], OwnProcess)
        is_alone = self._is_own and len(executors) == 1
        self._call: Callable[[Atoms, float], Answer | None]
        try:
            # With a token, since a worker may outlive this run, and a file of the same name may change.
            packed = cloudpickle.dumps((inputs, not is_alone, uuid.uuid4()))
            self._call = partial(_answer, packed)
            loading = [executor.submit(_identity, packed) for executor in executors]
            self.identity, *_ = [future.result() for future in loading]
        except MLPotError:
            raise
        except Exception as error:
            may_stay = is_alone or isinstance(executors[0], ThreadPoolExecutor)
            if not may_stay or isinstance(error, BrokenExecutor) or isinstance(inputs.potential[0], str):
                raise InputError(
                    f"the teacher cannot be loaded in a worker ({as_error(error)})"
                    + ". Give a function that returns it" * (not isinstance(inputs.potential[0], str))
                ) from error
            # It holds something that cannot be sent, such as an open file or a library's handle.
            teacher = _Loaded(inputs, has_company=False)
            self._call, self.identity = teacher.answer, teacher.identity
            self._executors, self._is_own = [ThisProcess()], True

    def answers(
        self, frames: Sequence[Atoms], seconds: float = math.inf, at_least: int = 0
    ) -> Generator[tuple[Atoms, Answer], None, None]:
        """Each frame with its answer, as it comes. After `seconds`, only the first `at_least` are begun."""
        # By the clock that a cluster's nodes share.
        end = time.time() + seconds
        waiting = [(atoms, math.inf if index < at_least else end) for index, atoms in enumerate(frames)][::-1]
        # A process of mlpot's has one call at a time, so that a crash is blamed on the right frame.
        idle = self._executors * (1 if self._is_own else len(frames))
        running: dict[Future[Answer | None], tuple[Atoms, Executor]] = {}
        fault: Exception | None = None
        try:
            while running or (waiting and not fault):
                while waiting and idle and not fault:
                    (atoms, latest), executor = waiting.pop(), idle.pop()
                    try:
                        running[executor.submit(self._call, atoms, latest)] = atoms, executor
                    except RuntimeError as error:
                        fault = error
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    atoms, executor = running.pop(future)
                    idle.append(executor)
                    try:
                        answer = future.result()
                    except Exception as error:
                        # Any other is no fault of the frame's. The calls that are under way are paid for.
                        answer = "the teacher's process died" if self._is_crash(error) else None
                        fault = fault if answer else fault or error
                    if answer is not None:
                        yield atoms, answer
        finally:
            for future in running:
                future.cancel()
        if fault:
            raise MLPotError(f"the executor could not call the teacher ({as_error(fault)})") from fault

    def _is_crash(self, error: Exception) -> bool:
        # By name, since Dask is optional.
        return isinstance(error, BrokenExecutor) if self._is_own else type(error).__name__ == "KilledWorker"


def _from_anywhere(name: Any) -> Any:
    """A cluster's workers may run in another folder."""
    is_file = isinstance(name, str) and (is_model(name) or name.rpartition(":")[0].endswith(".py"))
    return os.path.abspath(name) if is_file else name
