"""Ctrl-C and SIGTERM, put off until the work is at a point where it can stop."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Self

# Launchers pass on a Ctrl-C that the terminal has already sent. Only a later one is the user's second.
_ECHO_SECONDS = 1.0


class StopRequest:
    """A context in which `signal` becomes the first signal that arrives. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._time = 0.0
        # While this is set, the first signal also raises KeyboardInterrupt.
        self.may_abandon = False

    def __enter__(self) -> Self:
        # Python lets only the main thread have handlers.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def attempt(self, work: Callable[[], None]) -> None:
        """Do `work` unless a signal has come. One that comes meanwhile cuts it short at once."""
        try:
            self.may_abandon = True
            if self.signal is None:
                work()
            self.may_abandon = False
        except KeyboardInterrupt:
            self.signal = self.signal or signal.SIGINT
        finally:
            self.may_abandon = False

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal, self._time = signal.Signals(number), time.monotonic()
            if self.may_abandon:
                raise KeyboardInterrupt
        elif number == signal.SIGINT and time.monotonic() - self._time > _ECHO_SECONDS:
            raise KeyboardInterrupt
