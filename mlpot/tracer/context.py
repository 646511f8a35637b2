"""What the arrays of one traced call share."""

import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy
import torch
from torch import Tensor

from mlpot.compiler.values import has_values, values_of
from mlpot.errors import TooManyOperationsError, TraceError
from mlpot.tracer.control.mask import Mask

if TYPE_CHECKING:
    from mlpot.tracer.control.flow import Flow

# Each costs tens of microseconds and keeps memory until the gradient is taken.
MAXIMUM_OPERATIONS = 200_000

_LIBRARY_FOLDERS = tuple(
    str(Path(file).parent / "_")[:-1]
    for file in (np.__file__, scipy.__file__, torch.__file__, Path(__file__).parent)
)
_STANDARD_FOLDER = sysconfig.get_path("stdlib")
# The one part of mlpot that counts as the user's code, wherever it is installed.
CALCULATORS = "mlpot.calculators"
CALCULATORS_FOLDER = str(Path(__file__).parents[1] / "calculators" / "_")[:-1]


def package_of(module_name: object) -> str:
    """The top-level package of a module, except that `CALCULATORS` is one of its own."""
    name = module_name if isinstance(module_name, str) else ""
    return CALCULATORS if f"{name}.".startswith(f"{CALCULATORS}.") else name.partition(".")[0]


def is_users_file(file: str) -> bool:
    standard = file.startswith(_STANDARD_FOLDER) and "-packages" not in file
    in_library = standard or file.startswith((*_LIBRARY_FOLDERS, "<frozen"))
    return not in_library or file.startswith(CALCULATORS_FOLDER)


def current_line() -> tuple[str, int] | None:
    """The file and line at which the user's code is now."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)


class Context:
    """The part of a tracer that arrays use. `mlpot.tracer.dispatch` fills in NumPy's functions."""

    flow: "Flow"

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.operations, self._thread = 0, threading.get_ident()
        # Kept, because the user's own try/except could otherwise hide one and take a path NumPy never would.
        self.failure: Exception | None = None
        # Set while each side of every `if` is being run in turn.
        self.choose_branch: Callable[[Tensor], bool] | None = None
        # Set while one side of an `if` runs whose outcome is not known.
        self.mask: Mask | None = None
        # Once a value has become text, a number read from text may be that value without its gradient.
        self.wrote_text = False
        # The cell of the `Atoms` that the code is given, and which of its three vectors are not zero.
        self.cell: tuple[Tensor, np.ndarray] | None = None

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def call_ufunc(
        self, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        raise NotImplementedError

    def tensor(self, value: Any) -> Tensor:
        """Anything that NumPy would take as an array."""
        raise NotImplementedError

    @staticmethod
    def array_inside(value: Any) -> Any:
        """The array in an object of a copied class that stands for one, as ASE's `Cell` does."""
        stands_for_one = getattr(type(value), "__array_ufunc__", True) is None and hasattr(
            type(value), "__array__"
        )
        return value.__array__() if stands_for_one else value

    def wrap(self, result: Any) -> Any:
        """Tensors as the arrays that the user's code gets."""
        raise NotImplementedError

    def select(self, values: Tensor, mask: Tensor) -> Any:
        """`values[mask]`, for a mask whose values are not known."""
        raise NotImplementedError

    def attempt(self, step: Callable[..., Any], *args: Any) -> Any:
        try:
            self.operations += 1
            # torch's transforms belong to one thread, and another would drop the gradient without a word.
            if threading.get_ident() != self._thread:
                raise TraceError("it works in several threads")
            if self.operations > MAXIMUM_OPERATIONS:
                raise TooManyOperationsError(
                    f"its graph would have more than the limit of {MAXIMUM_OPERATIONS:,} array operations"
                )
            return step(*args)
        except Exception as error:
            self.failure = self.failure or error
            raise

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Run a block that has an alternative, and forget it from the point where it fails."""
        earlier = self.failure
        try:
            yield
        except TooManyOperationsError:
            raise
        except Exception:
            self.failure = earlier

    def decide(self, condition: Tensor) -> bool:
        if self.choose_branch is not None and not has_values(condition):
            return self.choose_branch(condition.bool().reshape(()))
        return bool(values_of(condition))
