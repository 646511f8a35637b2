"""Running both sides of an `if`, one after the other.

A thread is one way through a function: a mask, and the values of the local variables. One runs at a time.
The others wait at the end of a region, which is an `if`, a loop, one round of it, or the function. There
all that have arrived are joined into one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlpot.tracer.array import TracedArray
from mlpot.tracer.context import Context
from mlpot.tracer.control.mask import Mask, union
from mlpot.tracer.control.merging import UNBOUND, either, read

# A loop that threads leave by values runs this many rounds under masks, and then asks whether any is left.
MASKED_ROUNDS = 100
# The same where only the values can end the loop, so that most of such rounds would be idle.
OPEN_ENDED_ROUNDS = 2
# After this many rounds of loops within masks, a guard decides whether the next such loop runs.
_ROUNDS_TO_SPARE = 2000


class _NotTaken(BaseException):
    """Ends the running thread, whose mask is false wherever the result counts."""


class _Thread(NamedTuple):
    mask: Any
    values: Sequence[Any]


class OfUnknownLength:
    """A container, which is true if it has any item."""

    def length(self) -> Any:
        raise NotImplementedError


class Flow:
    """The threads of one traced call. `tracer.mask` is that of the running one.

    Attributes:
        merges: False leaves each condition to the tracer's `decide`.
        has_merged: Whether it has kept any condition from there.
        waiting: The regions at which threads wait.
        failure: The tracer's, when the last of them began to wait. Any later one is the running thread's own.
        rounds: How many there have been of loops that began under a mask.
        catching: How many of the functions that are running have a `try`.
    """

    def __init__(self, tracer: Context) -> None:
        self.tracer, self.merges, self.catching = tracer, True, 0
        self.waiting: set[Region] = set()
        self.failure: Exception | None = None
        self.rounds, self.has_merged = 0, False
        self._refusals: list[Any] | None = None

    @property
    def most_indexed(self) -> int:
        """Finding an item that may be absent by its place is work for each item. Guards soon cost less."""
        return 8 if self._refusals is None else 64

    def sides(self, test: Any) -> Any:
        """A traced flag and its negation, or else what `bool` gives."""
        test = test.length() if isinstance(test, OfUnknownLength) else test
        if not (self.merges and isinstance(test, TracedArray) and math.prod(test.shape) == 1):
            return bool(test)
        flag = test if test.dtype == bool else test != 0
        flag = flag.reshape(()) if flag.ndim else flag
        # Flags that have values come out of any operation as NumPy's own.
        opposite = np.logical_not(flag)
        if not isinstance(opposite, TracedArray):
            return not opposite
        self.has_merged = True
        return flag, opposite

    def settle(self) -> None:
        """Before what cannot be done under a mask: go on as the only thread, or end this one."""
        if self.tracer.mask is not None and not self.is_taken():
            raise _NotTaken

    def is_taken(self, condition: Any = None) -> bool:
        """Ask for the value of the mask, with that condition. If it is true, all other threads end."""
        flag, mask = condition, self.tracer.mask
        if mask is not None and self.waiting:
            flag = mask.flag if condition is None else mask.flag & condition
        if flag is not None and not flag:
            return False
        for region in self.waiting:
            region.threads.clear()
        self.waiting.clear()
        self.tracer.mask = None
        return True

    def refuse(self) -> None:
        """Before the user's `raise`, whose message may read values."""
        if self.waiting and self._refusals is not None and not self.catching:
            self._refusals.append(self.tracer.mask.flag)  # type: ignore[union-attr]
            raise _NotTaken
        self.settle()

    def require(self, condition: Any, error: Exception) -> None:
        """`if not condition: raise error`"""

        def fail() -> None:
            self.refuse()
            raise error

        self.choose(condition, lambda: None, fail)

    def choose(self, test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
        """`first() if test else second()`"""
        if not isinstance(test, TracedArray | OfUnknownLength):
            return first() if test else second()
        result = [UNBOUND]
        frame = Frame.of_list(self, result)
        with frame.region() as end:
            with frame.region() as otherwise:
                if otherwise.enters(test):
                    result[0] = first()
                    end.arrive()
            if frame.alive:
                result[0] = second()
        return None if result[0] is UNBOUND else read(result[0])

    def only_if(self, test: Any, step: Callable[[], Any]) -> Any:
        """What `step()` gives, which means nothing where the test fails. None holds."""
        result = self.choose(True if test is None else test, step, lambda: UNBOUND)
        return None if result is UNBOUND else result

    def spare_idle_loop(self) -> None:
        """Before a loop. Within cutoffs, loops in loops do far less work than they would under masks."""
        # A function of one row has no guards.
        if self.tracer.mask is not None and self._refusals is None and self.rounds > _ROUNDS_TO_SPARE:
            self.settle()

    @contextmanager
    def unmasked(self) -> Iterator[None]:
        mask, self.tracer.mask = self.tracer.mask, None
        try:
            yield
        finally:
            self.tracer.mask = mask

    @contextmanager
    def apart(self, merges: bool = True) -> Iterator[list[Any]]:
        """For a function of one row of many. Gives the flags under which that raises an error."""
        outer = self.tracer.mask, self.waiting, self.merges, self._refusals
        self.tracer.mask, self.waiting, self.merges, self._refusals = None, set(), merges and self.merges, []
        try:
            yield self._refusals
        finally:
            self.tracer.mask, self.waiting, self.merges, self._refusals = outer


class Frame:
    """One call of a function, whose variables `get` reads and `put` sets. `alive` is false after a jump."""

    __slots__ = ("alive", "flow", "get", "put")

    def __init__(
        self, flow: Flow, get: Callable[[], Sequence[Any]], put: Callable[[Sequence[Any]], Any]
    ) -> None:
        self.flow, self.get, self.put, self.alive = flow, get, put, True

    @classmethod
    def of_list(cls, flow: Flow, variables: list[Any]) -> "Frame":
        return cls(flow, variables.copy, partial(variables.__setitem__, slice(None)))

    def region(self, rounds: int = MASKED_ROUNDS, catches: bool = False) -> "Region":
        return Region(self, rounds, catches)


class Region:
    """A block, at the end of which the threads are joined. `rounds` is for a loop."""

    __slots__ = ("_catches", "_entry", "_frame", "_limit", "_rounds", "threads")

    def __init__(self, frame: Frame, rounds: int, catches: bool) -> None:
        self._frame, self._limit, self._rounds, self._catches = frame, rounds, 0, catches
        self._entry = frame.flow.tracer.mask
        self.threads: list[_Thread] = []

    def __enter__(self) -> "Region":
        self._frame.flow.catching += self._catches
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        frame, flow = self._frame, self._frame.flow
        flow.catching -= self._catches
        if not self.threads:
            return False
        if error is not None:
            # A side that is not taken may fail in any way, since its values are not those it was meant for.
            if not isinstance(error, _NotTaken) and (not isinstance(error, Exception) or flow.is_taken()):
                return False
            flow.tracer.failure, frame.alive = flow.failure, False
        self.arrive()
        mask, values = self.threads.pop()
        while self.threads:
            earlier = self.threads.pop()
            mask, flag = union(earlier.mask, mask)
            values = list(map(partial(either, flag), earlier.values, values))
        flow.waiting.discard(self)
        flow.tracer.mask, frame.alive = mask if flow.waiting else None, True
        frame.put(values)
        return True

    def arrive(self) -> None:
        """The running thread jumps to the end of this region."""
        if self._frame.alive:
            self._wait(self._frame.flow.tracer.mask)
            self._frame.alive = False

    def enters(self, test: Any) -> bool:
        """For an `if`. The thread for which the test fails jumps to the end of this region."""
        return self._split(self._frame.flow.sides(test))

    def repeats(self, test: Any) -> bool:
        """For a `while`."""
        sides = self._frame.flow.sides(test)
        if isinstance(sides, bool) or self._rounds < min(self._limit, OPEN_ENDED_ROUNDS):
            return self._split(sides)
        return self._frame.flow.is_taken(sides[0])

    def over(self, items: Any) -> Any:
        """For a `for` over what has a name. Idle rounds must not use up an iterator."""
        if isinstance(items, Iterator):
            self._limit = 0
        return items

    def stops(self) -> bool:
        """After each round of a loop."""
        self._rounds += 1
        if (
            self._frame.alive
            and self._rounds > self._limit
            and self._frame.flow.tracer.mask is not self._entry
        ):
            self._frame.flow.settle()
        return not self._frame.alive

    def _split(self, sides: Any) -> bool:
        if isinstance(sides, bool):
            return sides
        tracer = self._frame.flow.tracer
        self._wait(Mask(tracer.mask, *sides[::-1]))
        tracer.mask = Mask(tracer.mask, *sides)
        return True

    def _wait(self, mask: Mask | None) -> None:
        flow = self._frame.flow
        self.threads.append(_Thread(mask, self._frame.get()))
        flow.waiting.add(self)
        flow.failure = flow.tracer.failure
