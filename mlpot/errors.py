"""The exceptions that mlpot raises on purpose."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class MLPotError(Exception):
    """Base of every error whose message is written for the user."""


class InputError(MLPotError, ValueError):
    """A structure, file or option cannot be used."""


class UnknownOptionError(InputError, TypeError):
    """Also what Python itself raises for a wrong keyword."""


class WrapError(InputError):
    """A NumPy function cannot be wrapped, or failed the comparison with itself."""


class LiftError(WrapError):
    """The code may be sound, but it could not be proved a sum over atoms, each with its own neighbors."""


class CompileError(MLPotError, RuntimeError):
    """A graph could not be built, or disagreed with eager execution."""


class NotOneGraphError(CompileError):
    """The code is sound, but its path depends on values, so it can only run eagerly."""


class TraceError(WrapError):
    """The code may be sound, but its derivatives cannot be followed through it."""


class GradientError(TraceError):
    """A traced gradient differs from finite differences, as it may by chance beside a kink."""


class TooManyOperationsError(TraceError):
    """The code is too long to follow, as Python loops over large arrays are."""


class ValuesNeededError(NotOneGraphError):
    """The code reads values that do not exist yet, because it is being compiled or vectorized."""


def require_known_options(names: Iterable[str], known: Collection[str], advice: str = "") -> None:
    for name in (name for name in names if name not in known):
        guess = "".join(f": did you mean {each}?" for each in get_close_matches(name, known, 1))
        raise UnknownOptionError(f"there is no option {name}{guess or '.'}{advice}")
