"""The Buckingham potential, A exp(-r / rho) - C / r^6: Buckingham, Proc. R. Soc. A 168, 264 (1938).

A is the `repulsion` in eV, rho the `decay_length` in Å, and C the `dispersion` in eV Å^6. The form turns over
and falls without bound at short range, inside about 0.8 Å for argon.
"""

from collections.abc import Mapping

import numpy as np

from mlpot.calculators.elements import ATOMIC_NUMBERS, table_rows


def pair_energy(
    r: np.ndarray,
    repulsion: float | np.ndarray = 10549.0,
    decay_length: float | np.ndarray = 0.273,
    dispersion: float | np.ndarray = 63.67,
) -> np.ndarray:
    """The energy of each pair at distances `r`, for `mlpot.wrap_pair`. The defaults are for argon."""
    return repulsion * np.exp(-r / decay_length) - dispersion / r**6


class Buckingham:
    """Several elements, from a table such as {("Si", "O"): (repulsion, decay_length, dispersion), ...}.

    Pairs of the table's elements that it leaves out do not interact, as is usual for cations in oxides.
    Any other element raises an IndexError.
    """

    def __init__(self, table: Mapping[tuple[str, str], tuple[float, float, float]]) -> None:
        symbols = list(dict.fromkeys(symbol for pair in table for symbol in pair))
        for symbol in symbols:
            if symbol not in ATOMIC_NUMBERS:
                raise ValueError(f"{symbol!r} is not a chemical symbol")
        self.elements = tuple(ATOMIC_NUMBERS[symbol] for symbol in symbols)
        self.rows = table_rows(self.elements)
        self.parameters = np.tile([0.0, 1.0, 0.0], (len(symbols), len(symbols), 1))
        for (first, second), values in table.items():
            if len(values) != 3 or not values[1] > 0:
                raise ValueError(
                    f"{first}-{second} needs a repulsion, a positive decay length and a dispersion"
                )
            if tuple(table.get((second, first), values)) != tuple(values):
                raise ValueError(f"{first}-{second} and {second}-{first} have different parameters")
            row, column = symbols.index(first), symbols.index(second)
            self.parameters[row, column] = self.parameters[column, row] = values

    def pair_energy(self, r: np.ndarray, numbers_i: np.ndarray, numbers_j: np.ndarray) -> np.ndarray:
        """The energy of each pair, from its distance and its two atomic numbers, for `mlpot.wrap_pair`."""
        parameters = self.parameters[self.rows[numbers_i], self.rows[numbers_j]]
        return pair_energy(r, parameters[..., 0], parameters[..., 1], parameters[..., 2])
