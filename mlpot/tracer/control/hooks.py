"""All that rewritten code calls. Where values are known, each does what the syntax that it replaces does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mlpot.tracer.array import TracedArray
from mlpot.tracer.builtins import has_attribute, shows_text, type_of
from mlpot.tracer.control.effects import Effects
from mlpot.tracer.control.flow import Flow, Frame
from mlpot.tracer.control.merging import UNBOUND, Flag, as_flag, read

Thunk = Callable[[], Any]


class Hooks:
    unbound, read = UNBOUND, staticmethod(read)

    def __init__(self, flow: Flow, rebind: Callable[[Any], Any]) -> None:
        self._flow, effects = flow, Effects(flow)
        self.frame, self.refuse, self.settle = partial(Frame, flow), flow.refuse, flow.settle
        self.target, self.stored, self.updated = effects.target, effects.stored, effects.updated
        self.made, self.iterable, self.about_to_change = (
            effects.made,
            effects.iterable,
            effects.about_to_change,
        )
        self._callee = effects.callee
        # The builtins that would ask for a value.
        self._forms = {id(bool): self.truth, id(int): self._integer, id(any): self._any, id(all): self._all}
        self._forms |= {id(type): partial(type_of, rebind), id(hasattr): has_attribute}

    def callee(self, function: Any) -> Any:
        form = self._forms.get(id(function)) or self._callee(function)
        return self._showing(form) if shows_text(function) else form

    def _showing(self, function: Any) -> Any:
        """Its arguments are computed between now and its call."""
        tracer = self._flow.tracer
        tracer.shows_text = True

        def show(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            finally:
                tracer.shows_text = False

        return show

    def for_all_sides(self, function: Any, *args: Any) -> Any:
        """Call a function whose result is kept, and so must not have been computed under a mask."""
        self._flow.settle()
        return function(*args)

    def choose(self, test: Any, first: Thunk, second: Thunk) -> Any:
        """`first() if test else second()`"""
        if not isinstance(test, TracedArray):
            return first() if test else second()
        result = [UNBOUND]
        frame = Frame(self._flow, result.copy, partial(result.__setitem__, slice(None)))
        with frame.region() as end:
            with frame.region() as otherwise:
                if otherwise.enters(test):
                    result[0] = first()
                    end.arrive()
            if frame.alive:
                result[0] = second()
        return read(result[0])

    def both(self, first: Any, second: Thunk) -> Any:
        return self.choose(first, second, lambda: False if isinstance(first, Flag) else first)

    def one(self, first: Any, second: Thunk) -> Any:
        return self.choose(first, lambda: True if isinstance(first, Flag) else first, second)

    def truth(self, value: Any = False) -> Any:
        sides = self._flow.sides(value)
        return sides if isinstance(sides, bool) else as_flag(sides[0])

    def negation(self, value: Any) -> Any:
        sides = self._flow.sides(value)
        return not sides if isinstance(sides, bool) else as_flag(sides[1])

    def identity(self, value: Any) -> Any:
        """For `value is True`."""
        return bool(value) if isinstance(value, Flag) else value

    def is_unknown(self, test: Any) -> bool:
        return isinstance(test, TracedArray) and not isinstance(self._flow.sides(test), bool)

    def rounds(self, test: Any, excess: Any, step: Any, strict: bool) -> Any:
        """How often `while excess > 0: excess -= step` runs, or the same with `>=`. `test` is its first."""
        return np.where(
            test, np.maximum(np.ceil(excess / step) if strict else np.floor(excess / step) + 1, 1), 0
        )

    def _integer(self, *args: Any, **kwargs: Any) -> Any:
        value = args[0] if len(args) == 1 and not kwargs else None
        if self._flow.merges and isinstance(value, TracedArray) and not value.ndim:
            value = value.astype(int)
            return value if isinstance(value, TracedArray) else int(value)
        return int(*args, **kwargs)

    def _any(self, items: Any) -> Any:
        return self._finds(items, self.truth)

    def _all(self, items: Any) -> Any:
        return self.negation(self._finds(items, self.negation))

    def _finds(self, items: Any, test: Callable[[Any], Any]) -> Any:
        """The items after one that may end the search are computed under a mask."""
        if isinstance(items, TracedArray) and items.ndim == 1:
            return self.truth(np.any(items) if test == self.truth else np.logical_not(np.all(items)))
        found = [False]
        frame = Frame(self._flow, found.copy, partial(found.__setitem__, slice(None)))
        with frame.region() as end:
            for item in items:
                with frame.region() as otherwise:
                    if otherwise.enters(test(item)):
                        found[0] = True
                        end.arrive()
                if not frame.alive:
                    break
        return read(found[0])
