"""The exceptions that mlpot raises on purpose."""


class MLPotError(Exception):
    """Base of every error whose message is written for the user."""


class InputError(MLPotError, ValueError):
    """A structure, file or option cannot be used."""


class WrapError(InputError):
    """A NumPy function cannot be wrapped, or failed the comparison with itself."""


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
