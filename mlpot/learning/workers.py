"""Where the teacher runs: a process of mlpot's, this process, or the user's executor."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import loky

from mlpot.errors import InputError


class OwnProcess(Executor):
    """One of `count` processes, which is replaced if it dies. In a pool, one crash would end every call.

    It is loky's, which needs no guard around a script's main code.
    """

    def __init__(self, count: int) -> None:
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, loky.cpu_count() // count))
        # loky would take a teacher's working memory for a leak, and load it again and again.
        env = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"} | ({"OMP_NUM_THREADS": threads} if count > 1 else {})
        self._new = partial(
            loky.ProcessPoolExecutor, 1, initializer=_end_with, initargs=(os.getpid(),), env=env
        )
        self._pool = self._new()

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        try:
            return self._pool.submit(function, *arguments, **keywords)
        except BrokenExecutor:
            self.shutdown()
            self._pool = self._new()
            return self._pool.submit(function, *arguments, **keywords)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.shutdown(kill_workers=True)


def _end_with(parent: int) -> None:
    """After `kill -9`, a worker would wait for ever, and a program that it started would go on writing."""
    # This also keeps out the terminal's Ctrl-C, which would make the call look as if it had failed.
    os.setsid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


class ThisProcess(Executor):
    """Calls at once, in the caller's thread."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*arguments, **keywords))
        return future


@contextmanager
def opened_executors(executor: Any, workers: int) -> Iterator[list[Executor]]:
    """The user's one, which stays open, or else so many processes. `executor` is as for `mlpot.learn`."""
    with ExitStack() as stack:
        if isinstance(executor, str | os.PathLike):
            executor = stack.enter_context(_dask_client(os.fspath(executor)))
        if hasattr(executor, "get_executor"):
            executor = executor.get_executor(pure=False)
        if executor is None:
            yield [stack.enter_context(OwnProcess(workers)) for _ in range(workers)]
        elif isinstance(executor, Executor):
            yield [executor]
        else:
            raise InputError(
                f"--executor must be an Executor, or a Dask client or scheduler, not {executor!r:.80}"
            )


def _dask_client(scheduler: str) -> Any:
    if not (os.path.isfile(scheduler) or ":" in scheduler):
        raise InputError(f"--executor {scheduler} is neither a Dask scheduler's file nor its address")
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError('a scheduler needs Dask: pip install "mlpot[dask]"') from error
    where = {"scheduler_file" if os.path.isfile(scheduler) else "address": scheduler}
    try:
        return Client(**where, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the Dask scheduler {scheduler}: {error}") from error
