"""When to compile, and what to do when that fails."""

import warnings
from dataclasses import dataclass
from typing import Literal

from mlpot.errors import CompileError, InputError, NotOneGraphError

CompileMode = bool | Literal["auto"]

# About what building takes: an Inductor graph of a term's forces, and a local term's kernels.
GRAPH_SECONDS, KERNEL_SECONDS = 30.0, 3.0
# And a plan of a scalar graph, with and without the interpreter that all plans share.
INTERPRETER_SECONDS, PLAN_SECONDS = 1.5, 0.1


@dataclass
class Cost:
    """Of one thing that could be built, and of the eager calls that have done its work so far."""

    build_seconds: float
    eager_seconds: float = 0.0

    def add(self, seconds: float) -> None:
        """No single call decides: the first also pays for imports, and one large structure is not a run."""
        self.eager_seconds += min(seconds, self.build_seconds / 4)


class CompilePolicy:
    """For one piece of code.

    Building once eager calls have cost as much keeps the total within a small factor of the best choice in
    hindsight, however long the run turns out to be.

    Args:
        mode: True builds at once, and raises if it cannot. False never builds.
        subject: What messages call the code.
        reported: The reasons that have been warned of. Shared, a missing compiler is mentioned once.

    Attributes:
        obstacle: Why it has given up, if it has.
        waits_for_inductor: If False, a graph that needs Inductor is only traced, and runs as it is.
        has_skipped_inductor: Whether that has happened.
    """

    def __init__(self, mode: CompileMode, subject: str, reported: set[str] | None = None) -> None:
        require_compile_mode(mode)
        self._mode, self._subject = mode, subject
        self._reported = set() if reported is None else reported
        self.obstacle: str | None = None
        self.waits_for_inductor, self.has_skipped_inductor = True, False

    @property
    def may_compile(self) -> bool:
        """Whether to use what has been built before, at least."""
        return self._mode is not False and self.obstacle is None

    def should_build(self, cost: Cost, seconds_ahead: float = 0.0) -> bool:
        """`seconds_ahead` is what building is known to save, where the rest of the work can be foreseen."""
        pays = max(cost.eager_seconds, seconds_ahead) >= cost.build_seconds
        return self.may_compile and (self._mode is True or pays)

    def failed(self, error: CompileError) -> None:
        """Give up, with a warning. Code that is not one graph is nobody's fault, and never raises."""
        if self._mode is True and not isinstance(error, NotOneGraphError):
            raise CompileError(f"cannot compile {self._subject}: {error}") from error
        self.obstacle = str(error)
        if self.obstacle not in self._reported:
            self._reported.add(self.obstacle)
            warnings.warn(f"{self._subject} stays in eager mode: {error}", stacklevel=2)


def require_compile_mode(mode: CompileMode) -> None:
    if not (isinstance(mode, bool) or mode == "auto"):
        raise InputError(f'compile must be "auto", True or False, not {mode!r}')
