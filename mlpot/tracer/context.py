"""What the arrays of one traced call share."""

import sys
import sysconfig
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
from mlpot.tracer.tape import Entries, Tape

if TYPE_CHECKING:
    from mlpot.tracer.control.flow import Flow

# Each costs tens of microseconds and keeps memory until the gradient is taken.
MAXIMUM_OPERATIONS = 200_000
# What an operation counts for in a loop, where it is only noted, and what each node of the tape adds to that.
_COST_IN_A_LOOP, _COST_OF_A_NODE = 0.1, 0.02
# A call that is reached this often in the same way is in a loop over more than the three axes.
REPEATS_OF_A_LOOP = 5
_FRAMES_COMPARED = 20
# Up to here only indexing counts. A short loop over whole arrays gives a faster kernel if it is unrolled.
_UNROLLED_OPERATIONS = 200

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
        self.operations, self._thread = 0.0, threading.get_ident()
        self.dtypes = {"b": torch.bool, "i": torch.int64, "f": dtype, "c": dtype.to_complex()}
        self.tape = Tape(self.dtypes, device)
        # From the first loop on, small operations go on the tape.
        self.defers, self._has_looped = False, False
        self._visits: Counter[tuple[int, ...]] = Counter()
        # Kept, because the user's own try/except could otherwise hide one and take a path NumPy never would.
        self.failure: Exception | None = None
        # Set while each side of every `if` is being run in turn.
        self.choose_branch: Callable[[Tensor], bool] | None = None
        # Set while one side of an `if` runs whose outcome is not known.
        self.mask: Mask | None = None
        self._made_masks: dict[tuple[int, ...], tuple[Any, Any]] = {}
        # Once a value has become text, a number read from text may be that value without its gradient.
        self.wrote_text = False
        # While the arguments of `print` or of a log are computed. That text needs no guard.
        self.shows_text = False
        # Whether the real function runs some of the traced source as machine code.
        self.has_jitted_source = False
        # The cell of the `Atoms` that the code is given, and which of its three vectors are not zero.
        self.cell: tuple[Tensor, np.ndarray] | None = None
        self.positions: Tensor | None = None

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

    def entries(self, value: Any, kind: str | None = None) -> Entries:
        """`tensor`, but on the tape. Raises `NotImplementedError` for what cannot be there."""
        raise NotImplementedError

    def contents(self, value: Any) -> Tensor | Entries:
        """For a new array: `entries` in a loop, and otherwise `tensor`."""
        if self.defers:
            with suppress(NotImplementedError):
                return self.entries(value).copy()
        return self.tensor(value)

    def torch_dtype(self, dtype: Any) -> torch.dtype:
        wanted = np.dtype(dtype)
        if wanted.kind not in "biu" and wanted not in (np.float64, np.longdouble, np.complex128):
            raise TraceError(f"arrays of type {wanted} are not supported")
        return self.dtypes[wanted.kind.replace("u", "i")]

    def is_small(self, size: Any) -> bool:
        """Whether a node for each entry costs less than one operation in torch, which a recorder slows."""
        return type(size) is int and size > 0 and (size <= 64 or size <= 1024 and not self.tape.has_values)

    def select(self, array: Any, key: Any) -> Any:
        """`array[key]` if the key picks a number of entries that is not known, and otherwise None."""
        raise NotImplementedError

    def assign_selected(self, array: Any, key: Any, value: Any) -> bool:
        """`array[key] = value`, if it is such a key and that can be done without its values."""
        raise NotImplementedError

    def mask_of(self, parts: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        """The same result whenever it is made of the same objects, so that selections by it are alike."""
        if (key := tuple(map(id, parts))) not in self._made_masks:
            self._made_masks[key] = make(), parts
        return self._made_masks[key][0]

    def attempt(self, step: Callable[..., Any], *args: Any) -> Any:
        try:
            if not self._has_looped and self.operations > _UNROLLED_OPERATIONS:
                self.look_for_loop()
            self.operations += _COST_IN_A_LOOP if self.defers else 1
            # torch's transforms belong to one thread, and another would drop the gradient without a word.
            if threading.get_ident() != self._thread:
                raise TraceError("it works in several threads")
            if self.operations + _COST_OF_A_NODE * len(self.tape.nodes) + self.tape.cost > MAXIMUM_OPERATIONS:
                raise TooManyOperationsError(
                    f"its graph would have more than the limit of {MAXIMUM_OPERATIONS:,} array operations"
                )
            return step(*args)
        except Exception as error:
            self.failure = self.failure or error
            raise

    def look_for_loop(self) -> None:
        """Begin to defer if the code has often been where it is now."""
        if self._has_looped:
            return
        frame: FrameType | None = sys._getframe(1)
        way: list[int] = []
        while frame is not None and len(way) < 2 * _FRAMES_COMPARED:
            way += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        self._visits[key := tuple(way)] += 1
        self.defers = self._has_looped = self._visits[key] >= REPEATS_OF_A_LOOP

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For running what was deferred, to which the mask of the code that now needs it does not apply."""
        before, self.defers, self.mask = (self.defers, self.mask), False, None
        try:
            yield
        finally:
            self.defers, self.mask = before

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

    def before_reading(self, array: Any) -> None:
        """Real numbers make a guard that fails at every step, which a side that is not taken can spare."""
        if self.mask is not None and array.dtype.kind in "fc" and not has_values(array.tensor):
            self.flow.settle()

    def decide(self, condition: Tensor) -> bool:
        if self.choose_branch is not None and not has_values(condition):
            return self.choose_branch(condition.bool().reshape(()))
        return bool(values_of(condition))
