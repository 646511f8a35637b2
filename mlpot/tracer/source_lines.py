"""Naming the line of the user's code at which something happened."""

import linecache
import traceback

from mlpot.tracer.context import is_users_file


def describe_line(line: tuple[str, int] | None) -> str:
    """ " at file:line (`code`)", or nothing."""
    if line is None:
        return ""
    code = linecache.getline(*line).strip()
    return f" at {line[0]}:{line[1]}" + (f" (`{code}`)" if code else "")


def place_of(error: BaseException) -> str:
    """The deepest line of the user's own code in its traceback."""
    lines = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    own = [line for line in reversed(lines) if is_users_file(line[0])]
    # An installed package's line only if there is no other.
    return describe_line(min(own, key=lambda line: "-packages" in line[0], default=None))
