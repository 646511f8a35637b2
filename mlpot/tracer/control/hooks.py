"""All that rewritten code calls. Where values are known, each does what the syntax that it replaces does."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import repeat
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from mlpot.tracer.array import TracedArray, holds_traced
from mlpot.tracer.builtins import has_attribute, shows_text, type_of
from mlpot.tracer.context import is_users_file
from mlpot.tracer.control.effects import Effects
from mlpot.tracer.control.flow import Flow, Frame
from mlpot.tracer.control.forms import Forms, is_picked
from mlpot.tracer.control.merging import UNBOUND, Flag, Returned, read
from mlpot.tracer.control.picked import Picked
from mlpot.tracer.control.syntax import HOOKS

Thunk = Callable[[], Any]


class Hooks:
    """`builtins` are those that the user's code sees."""

    returned = Returned.of
    unbound, read, is_picked = UNBOUND, staticmethod(read), staticmethod(is_picked)

    def __init__(self, flow: Flow, builtins: Mapping[str, Any], rebind: Callable[[Any], Any]) -> None:
        self._flow, effects = flow, Effects(flow)
        self.frame, self.refuse, self.settle = partial(Frame, flow), flow.refuse, flow.settle
        self.choose, self.only_if, self.new_list = flow.choose, flow.only_if, partial(Picked, flow)
        self.target, self.stored, self.updated = effects.target, effects.stored, effects.updated
        self.made, self.begun, self.about_to_change = effects.made, effects.begun, effects.about_to_change
        self._effects, self._forms = effects, Forms(flow, builtins, effects.callee)
        self.truth, self.negation = self._forms.truth, self._forms.negation
        self._rebind = rebind
        self._about_types = {id(type): partial(type_of, rebind), id(hasattr): has_attribute}

    def callee(self, function: Any) -> Any:
        form = self._forms.by_id.get(id(function))
        if form is not None and self._flow.merges:
            return partial(self._by_form, form, function)
        form = self._about_types.get(id(function)) or self._effects.callee(self._followed(function))
        return self._showing(form) if shows_text(function) else form

    def _followed(self, function: Any) -> Any:
        """The user's code may come out of an object that has no copy, as a method of an `Enum` does."""
        plain = function.__func__ if type(function) is MethodType else function
        if type(plain) is not FunctionType or HOOKS in plain.__globals__:
            return function
        file = plain.__code__.co_filename
        if not is_users_file(file) or "-packages" in file:
            return function
        return (
            self._rebind(plain) if plain is function else MethodType(self._rebind(plain), function.__self__)
        )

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

    def _by_form(self, form: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = form(*args, **kwargs)
        if result is NotImplemented:
            return self._effects.callee(function)(*args, **kwargs)
        self._flow.has_merged |= holds_traced(result)
        return self.made(result) if function in (list, sorted) else result

    def for_all_sides(self, function: Any, *args: Any) -> Any:
        """Call a function whose result is kept, and so must not have been computed under a mask."""
        self._flow.settle()
        return function(*args)

    def both(self, first: Any, second: Thunk) -> Any:
        return self.choose(first, second, lambda: False if isinstance(first, Flag) else first)

    def one(self, first: Any, second: Thunk) -> Any:
        return self.choose(first, lambda: True if isinstance(first, Flag) else first, second)

    def result(self, value: Any) -> Any:
        """At the end of a function."""
        value = read(value)
        return self.made(value.made()) if type(value) is Returned else value

    def item(self, owner: Any, key: Any) -> Any:
        """`owner[key]`"""
        if type(owner) not in (list, tuple) or not (isinstance(key, TracedArray) and self._flow.merges):
            return owner[key]
        found = None if key.ndim or key.dtype != int else self._forms.entry(owner, key)
        return owner[key] if found is None else found

    def identity(self, value: Any) -> Any:
        """For `value is True`."""
        return bool(value) if isinstance(value, Flag) else value

    def is_unknown(self, test: Any) -> bool:
        return isinstance(test, TracedArray) and not isinstance(self._flow.sides(test), bool)

    def repeats(self, test: Any, excess: Any, step: Any, strict: bool) -> Any:
        """How often `while excess > 0: excess -= step` runs, or the same with `>=`. `test` is its first."""
        count = np.ceil(excess / step) if strict else np.floor(excess / step) + 1
        return np.where(test, np.maximum(count, 1), 0).astype(excess.dtype)

    def loop(self, items: Any) -> Any:
        """What a `for` is about to go over."""
        self._flow.spare_idle_loop()
        items = self._effects.iterable(items)
        return items if self._flow.tracer.mask is None else self._counted(items)

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._flow.rounds += 1
            yield item

    def rounds(self, items: Any) -> Iterable[tuple[Any, Any]]:
        """`loop`, with each item's flag, or True."""
        if not (is_picked(items) and self._flow.merges):
            return zip(repeat(True), self.loop(items))
        return (
            (True if flag is None else flag, value) for flag, value in self.loop(self._forms.items(items))
        )

    def for_each(self, items: Any, step: Callable[[Any], Any]) -> None:
        """One `for` of a comprehension."""
        for flag, item in self.rounds(items):
            self.only_if(flag, partial(step, item))

    def finished(self, items: Any) -> Any:
        """A `new_list`, once nothing more is added to it."""
        simplest = items.simplest() if isinstance(items, Picked) else items
        return simplest if simplest is items else self.made(simplest)

    def gathered(self, fill: Callable[[Picked], Any]) -> Any:
        """A comprehension."""
        fill(items := self.new_list())
        return self.finished(items)

    def sort(self, items: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`items.sort(...)`"""
        if type(items) not in (list, Picked) or not self._flow.merges:
            return self.callee(items.sort)(*args, **kwargs)
        ordered = self._forms.sorted(items, *args, **kwargs)
        if isinstance(items, Picked):
            return items.become(ordered)
        self.about_to_change(items)[:] = ordered
        return None
