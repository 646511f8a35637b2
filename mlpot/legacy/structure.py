"""A function of all the positions."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor

from mlpot.batch import Batch
from mlpot.errors import InputError
from mlpot.geometry import Structure
from mlpot.legacy.base import FunctionSource, WrappedFunction
from mlpot.legacy.verification import verify


def wrap(
    function: Callable[..., Any] | str,
    *,
    params: Mapping[str, Any] | None = None,
    trainable: Sequence[str] = (),
) -> "WrappedStructure":
    """A potential from a vectorized NumPy energy of a whole structure.

    It is compared with real NumPy on the first structure of each composition that it meets.

    Args:
        function: `function(positions, ...)` maps (atoms, 3) positions in Å to one energy in eV. It may
            also take `cell`, `pbc`, `numbers`, `symbols` and `charges`. Without `cell` it has no stress,
            and sees no periodic images. Or "file.py:name".
        params: Numbers or arrays for its keyword arguments, or for attributes of a method's object.
        trainable: The parameters that training may change. Their values are in the result's `params`.
    """
    return WrappedStructure(function, params=params, trainable=trainable)


class WrappedStructure(WrappedFunction):
    """Always runs in float64: the function subtracts positions itself, and float32 would lose the digits."""

    has_atom_energies = False
    _supplied_names = ("cell", "pbc", "numbers", "symbols", "charges")

    def __init__(
        self, source: FunctionSource, /, *, params: Mapping[str, Any] | None, trainable: Sequence[str]
    ) -> None:
        super().__init__(source, params, trainable)
        self.has_stress = "cell" in self._supplied

    def forward(self, batch: Batch) -> Tensor:
        self._admit(batch)
        params = self._traced_params(torch.float64)
        sizes = [len(structure.numbers) for structure in batch._structures]
        energies = []
        for structure, positions, cell in zip(
            batch._structures, batch.positions.split(sizes), batch.cells, strict=True
        ):
            energy = self._function.trace(positions, params | self._facts(structure, cell))
            energies.append((energy.reshape(()) / len(positions)).expand(len(positions)))
        return torch.cat(energies)

    def _facts(self, structure: Structure, cell: Tensor | np.ndarray) -> dict[str, Any]:
        """The arguments that come from the structure. One that it lacks keeps its default."""
        facts: dict[str, Any] = {
            "cell": cell,
            "pbc": structure.pbc,
            "numbers": structure.numbers,
            "charges": structure.charges,
        }
        if "symbols" in self._supplied:
            facts["symbols"] = [chemical_symbols[number] for number in structure.numbers]
        required = {
            name for name in self._supplied if self._later_arguments()[name].default is Parameter.empty
        }
        if "charges" in required and structure.charges is None:
            raise InputError(
                f"{self._label} takes charges, but the structure has none: call set_initial_charges"
            )
        if not structure.cell.any() and "cell" not in required:
            facts["cell"] = None
        return {name: facts[name] for name in self._supplied if facts[name] is not None}

    def _admit(self, batch: Batch) -> None:
        for structure in batch._structures:
            facts = self._facts(structure, structure.cell)
            key = np.bincount(structure.numbers).tobytes(), structure.pbc.tobytes(), tuple(facts)
            if key in self._verified:
                continue
            # Shaken, since a perfect lattice sits on the kinks of abs, max and the minimum image.
            noise = np.random.default_rng(0).normal(0, 0.005, structure.positions.shape)
            differentiable = self._trainable + ["cell"] * ("cell" in facts and structure.volume > 0)
            verify(self._function, structure.positions + noise, self.params | facts, differentiable, ())
            self._verified.add(key)

    def _graph_key(self, batch: Batch) -> Hashable:
        (structure,) = batch._structures
        facts = self._facts(structure, np.empty(0))
        return len(structure.numbers), *((name, np.asarray(value).tobytes()) for name, value in facts.items())
