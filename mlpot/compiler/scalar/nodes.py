"""The nodes of a scalar graph, added many at a time."""

import numpy as np
from numpy.typing import ArrayLike

from mlpot.compiler.lanes.program import COMPARISONS, DIVISIONS, FLOAT_FUNCTIONS, ROUNDINGS
from mlpot.errors import NotOneGraphError

TABLE_READERS = ("lookup", "search_left", "search_right")
# As in `mlpot.compiler.lanes.program`.
NAMES = (
    *("input", "constant", "result", "add", "sub", "mul", "neg", "abs", "sign", "maximum", "minimum", "pow"),
    *("fixed_pow", "where", "and", "or", "xor", "not", "to_f", "to_i", "to_b", "offset"),
    *(*FLOAT_FUNCTIONS, *ROUNDINGS, *DIVISIONS, *COMPARISONS, *TABLE_READERS),
)
CODES = {name: code for code, name in enumerate(NAMES)}
KINDS = "fib"
NO_OPERAND = -1


class Nodes:
    def __init__(self, limit: int) -> None:
        self.tables: list[np.ndarray] = []
        self._limit = limit
        layouts = (0, np.uint8), (0, np.uint8), ((0, 3), np.int32), (0, float)
        self._columns: list[np.ndarray] = [np.empty(shape, dtype) for shape, dtype in layouts]
        # Where each call of `add` began, and the number of nodes. None depends on another of its call.
        self._starts = [0]
        self._literals: dict[tuple[str, str], np.ndarray] = {}
        self._table_places: dict[tuple[str, bytes, int], int] = {}

    def columns(self) -> list[np.ndarray]:
        """The codes, kinds, operands and details, as `ScalarGraph` has them."""
        return [column[: self._starts[-1]] for column in self._columns]

    def add(self, name: str, kind: str, *operands: np.ndarray, detail: ArrayLike = 0) -> np.ndarray:
        """A node for each entry of the operands and the detail, broadcast."""
        shape = np.broadcast(*operands, detail)
        start, stop = self._starts[-1], self._starts[-1] + shape.size
        if stop > self._limit:
            raise NotOneGraphError(f"it has more than the limit of {self._limit:,} operations on numbers")
        if stop > len(self._columns[0]):
            self._reserve(min(4 * stop + 1000, self._limit))
        codes, kinds, links, details = self._columns
        codes[start:stop], kinds[start:stop] = CODES[name], KINDS.index(kind)
        details[start:stop].reshape(shape.shape)[...] = detail
        links = links[start:stop].reshape((*shape.shape, 3))
        links[..., len(operands) :] = NO_OPERAND
        for place, operand in enumerate(operands):
            links[..., place] = operand
        self._starts.append(stop)
        return np.arange(start, stop, dtype=np.int32).reshape(shape.shape)

    def _reserve(self, size: int) -> None:
        used = self.columns()
        self._columns = [np.empty((size, *old.shape[1:]), old.dtype) for old in used]
        for new, old in zip(self._columns, used, strict=True):
            new[: len(old)] = old

    def literal(self, value: float, kind: str) -> np.ndarray:
        if (key := (float(value).hex(), kind)) not in self._literals:
            self._literals[key] = self.add("constant", kind, detail=value)
        return self._literals[key]

    def constants(self, values: np.ndarray, kind: str) -> np.ndarray:
        # By their bits, which tell the two zeros apart.
        distinct, places = np.unique(values.astype(float).view(np.int64), return_inverse=True)
        return self.add("constant", kind, detail=distinct.view(float))[places]

    def table(self, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The place in `tables` of `values[start:]`, for each start."""
        (distinct, inverse), contents, places = np.unique(starts, return_inverse=True), values.tobytes(), []
        for start in distinct.tolist():
            if (key := (values.dtype.str, contents, start)) not in self._table_places:
                self._table_places[key] = len(self.tables)
                self.tables.append(values[start:])
            places.append(self._table_places[key])
        return np.array(places)[inverse].reshape(starts.shape)

    def is_constant(self, nodes: np.ndarray, value: float | None = None) -> np.ndarray:
        codes, _, _, details = self._columns
        found = codes[nodes] == CODES["constant"]
        return found if value is None else found & (details[nodes] == value)

    def needed_for(self, roots: np.ndarray) -> np.ndarray:
        """A flag for each node."""
        needed, links = np.zeros(self._starts[-1] + 1, bool), self._columns[2]
        needed[roots] = True
        for start, stop in zip(self._starts[-2::-1], self._starts[:0:-1], strict=True):
            needed[links[start:stop][needed[start:stop]]] = True
        return needed[:-1]
