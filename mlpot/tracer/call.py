"""One traced call of a user's function, with errors that name its source line."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from mlpot.errors import NotOneGraphError, TooManyOperationsError, TraceError, ValuesNeededError
from mlpot.tracer.array import TracedArray
from mlpot.tracer.dispatch import Tracer
from mlpot.tracer.namespace import Rebinder
from mlpot.tracer.source_lines import place_of


@contextmanager
def tracing(
    function: Callable[..., Any], dtype: torch.dtype, device: torch.device, isolated: bool = False
) -> Iterator[tuple[Tracer, Rebinder]]:
    """Within it, call `rebind(function)` on `tracer.wrap(tensor)`, and take `tracer.tensor(result)`.

    `isolated` is as for `Rebinder`.

    Raises:
        ValuesNeededError: The code can be traced only on tensors that have values.
        TraceError: It cannot be traced.
    """
    tracer = Tracer(dtype, device)
    try:
        with np.errstate(all="ignore"):
            yield tracer, Rebinder(tracer, getattr(function, "__module__", None), isolated)
            tracer.tape.finish()
        if tracer.failure is not None:
            raise tracer.failure
    except Exception as error:
        cause = tracer.failure or error
        place, reason = place_of(error) or place_of(cause), str(cause).partition("\n")[0]
        if isinstance(cause, TooManyOperationsError) and tracer.has_jitted_source:
            # Long source does not make such a function slow, so it is not refused.
            raise TraceError(reason + place) from cause
        if isinstance(cause, TraceError | NotOneGraphError):
            raise type(cause)(reason + place) from cause
        if isinstance(cause, AttributeError) and isinstance(cause.obj, TracedArray):
            raise TraceError(f"the array attribute .{cause.name} is not supported{place}") from cause
        if _is_about_values(cause):
            raise ValuesNeededError(f"its path or an array's size depends on the values{place}") from cause
        raise TraceError(f"tracing fails with {type(cause).__name__}: {reason}{place}") from cause


def _is_about_values(error: Exception) -> bool:
    text = f"{type(error).__name__} {error}"
    return any(word in text for word in ("DataDependent", "DynamicOutputShape", "vmap: "))
