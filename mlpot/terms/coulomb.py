"""The electrostatic energy of fixed or learned charges."""

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, Literal

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols
from ase.units import Bohr, Hartree
from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.core.geometry import Structure, numbers_of
from mlpot.core.potential import Potential, device_of
from mlpot.errors import InputError
from mlpot.networks.charges import ChargeNetwork
from mlpot.terms.charges import charges_by_number, initial_charges, is_number, total_charge
from mlpot.terms.ewald import Split, fading, smooth_part
from mlpot.terms.long_range import LongRangeTerm, each_structure, import_extra

_COULOMB_CONSTANT = Hartree * Bohr  # eV·Å/e²
_BEST_ACCURACY, _WORST_ACCURACY = 1e-12, 1e-2
# In Å, and part of the model format. Closer than this, the energy of two learned charges levels off, and
# each has half of that level as its energy with itself. Moving charge along a bond then costs very little,
# so the charges are learned from distant atoms, and the network beside them has nothing steep to undo.
_LEVELING_RADIUS = 5.0
_LEVEL = 35 / (16 * _LEVELING_RADIUS)
_CHARGE_CUTOFF = 4.0
# All pairs of a molecule are in memory at once, which takes about 2 GB for so many atoms.
_LARGEST_MOLECULE = 5000
# In e. It allows for the rounding of the charges in a file.
_NEUTRAL_ENOUGH = 0.01


class Coulomb(LongRangeTerm):
    """Electrostatics between all atoms: summed directly in a molecule, and by Ewald's method in a crystal
    or slab, which needs `pip install 'mlpot[coulomb]'`. A charged crystal gets a neutralizing background.

    Args:
        charges: In e by element, as in {"Na": 1, "Cl": -1}. Or "initial", for each structure's own
            `get_initial_charges()`. Or "learned", for a small network that is trained with the rest. Its
            charges add up to `atoms.info["charge"]`, or else to the sum of the initial ones, or to zero.
        elements: For learned charges: the symbols or atomic numbers that they are learned for.
        charge_cutoff: For learned charges: the radius in Å of the surroundings that decide one. Default 4.
        accuracy: Of forces in a periodic cell, as a share of that between two unit charges 1 Å apart.
    """

    _kept_in_float64 = ("element_charges",)
    element_charges: Tensor

    def __init__(
        self,
        charges: Mapping[Any, float] | Literal["initial", "learned"] = "initial",
        *,
        elements: Iterable[str | int] | None = None,
        charge_cutoff: float | None = None,
        accuracy: float = 1e-6,
    ) -> None:
        if not (is_number(accuracy) and _BEST_ACCURACY <= accuracy <= _WORST_ACCURACY):
            raise InputError(
                f"accuracy must be a number from {_BEST_ACCURACY:g} to {_WORST_ACCURACY:g}, not {accuracy!r}"
            )
        source = "elements" if isinstance(charges, Mapping) else charges
        if not (
            isinstance(charges, Mapping) or isinstance(charges, str) and charges in ("initial", "learned")
        ):
            raise InputError(
                f'charges must be "initial", "learned" or a dictionary such as {{"Na": 1, "Cl": -1}}, not '
                f"{charges!r}. Charges for each atom go into atoms.set_initial_charges"
            )
        if source != "learned" and (elements is not None or charge_cutoff is not None):
            raise InputError('elements and charge_cutoff apply only to charges="learned"')
        table = charges_by_number(charges) if isinstance(charges, Mapping) else {}
        network = _network_for(elements, charge_cutoff) if source == "learned" else None
        split = Split(float(accuracy))
        super().__init__(
            cutoff=max(split.cutoff, network.cutoff if network else 0),
            elements=network.elements if network else table or None,
        )
        self._source, self._split, self.network = source, split, network
        self.reads_details = network is not None
        values = [table.get(number, np.nan) for number in range(len(chemical_symbols))]
        self.register_buffer("element_charges", torch.tensor(values, dtype=torch.float64), persistent=False)
        # Spelled out, since a model file must outlive a change of defaults.
        by_symbol = {chemical_symbols[number]: charge for number, charge in table.items()}
        settings: dict[str, Any] = {"charges": by_symbol or source, "accuracy": split.accuracy}
        if network is not None:
            symbols = [chemical_symbols[number] for number in network.elements]
            settings |= {"elements": symbols, "charge_cutoff": network.cutoff}
        self.constructor_call = (), settings
        self.to(torch.float64 if network is None else torch.float32)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.constructor_call[1].items())

    def charges_in(self, batch: Batch) -> Tensor:
        """(atoms,) e, in float64."""
        if self.network is not None:
            totals = [total_charge(structure) for structure in batch.structures]
            return self.network(batch, batch.positions.new_tensor(totals))
        if self._source == "elements":
            return self.element_charges[batch.numbers]
        for structure in batch.structures:
            initial_charges(structure)
        return batch.charges

    def _net_charge(self, structure: Structure) -> float:
        if self._source == "elements":
            return float(self.element_charges.cpu().numpy()[structure.numbers].sum())
        return float(initial_charges(structure).sum()) if self.network is None else total_charge(structure)

    def check_inputs(self, batch: Batch) -> None:
        super().check_inputs(batch)
        for structure in batch.structures:
            self._require_defined(structure, self._net_charge(structure))

    def _require_defined(self, structure: Structure, net_charge: float) -> None:
        axes, count = structure.pbc.sum(), len(structure.numbers)
        if axes == 0 and count > _LARGEST_MOLECULE:
            raise InputError(
                f"Coulomb sums all pairs of a structure without pbc, and the limit is {_LARGEST_MOLECULE:,} "
                f"atoms, not {count:,}: put it in a periodic cell with vacuum around it"
            )
        if axes == 1:
            raise InputError(
                f"Coulomb has no sum for a wire, with pbc={structure.pbc.tolist()}: make all three axes "
                "periodic, with vacuum around it"
            )
        if axes == 2 and abs(net_charge) > _NEUTRAL_ENOUGH:
            raise InputError(
                f"the slab has a net charge of {net_charge:.3g} e, so its Coulomb energy is infinite: add "
                "counterions, or make all three axes periodic for a neutralizing background"
            )
        if axes:
            _reciprocal_sums()

    def _energies(self, batch: Batch) -> Tensor:
        charges, parts = self.charges_in(batch), []
        for structure, rows, cell in each_structure(batch):
            if structure.pbc.any():
                geometry = charges[rows], batch.positions[rows], cell
                parts.append(_reciprocal_sums().smooth_potentials(self._split, structure, *geometry))
            else:
                parts.append(charges.new_zeros(len(structure.numbers)))
        potentials, periodic = torch.cat(parts), [bool(s.pbc.any()) for s in batch.structures]
        if any(periodic):
            chosen = torch.tensor(periodic, device=charges.device)[batch.structure_index]
            potentials = potentials + chosen * self._from_neighbors(batch, charges)
        if not all(periodic):
            potentials = potentials + self._within_molecules(batch, charges)
        if self.network is not None:
            potentials = potentials + _LEVEL * charges
        return _COULOMB_CONSTANT / 2 * charges * potentials

    def _kernel(self, distances: Tensor) -> Tensor:
        """1/r, or for learned charges a polynomial that joins it with three continuous derivatives."""
        if self.network is None:
            return 1 / distances
        squares = (distances / _LEVELING_RADIUS) ** 2
        leveled = _LEVEL * (1 - squares * (1 - squares * (3 / 5 - squares / 7)))
        return torch.where(distances < _LEVELING_RADIUS, leveled, 1 / distances)

    def _from_neighbors(self, batch: Batch, charges: Tensor) -> Tensor:
        """(atoms,) e/Å: what the smooth part lacks."""
        near = batch.neighborhood(self._split.cutoff)
        rest = self._kernel(near.distances) - smooth_part(near.distances)
        rest = torch.where(near.mask, rest * fading(near.distances / self._split.cutoff), 0)
        return (rest * charges[near.indices]).sum(1)

    def _within_molecules(self, batch: Batch, charges: Tensor) -> Tensor:
        """(atoms,) e/Å, and zero in periodic structures."""
        pairs = [
            torch.triu_indices(rows.stop - rows.start, rows.stop - rows.start, 1, device=charges.device)
            + rows.start
            for structure, rows, _ in each_structure(batch)
            if not structure.pbc.any()
        ]
        first, second = torch.cat(pairs, dim=1)
        kernel = self._kernel((batch.positions[first] - batch.positions[second]).square().sum(1).sqrt())
        potentials = torch.zeros_like(charges).index_add(0, first, kernel * charges[second])
        return potentials.index_add(0, second, kernel * charges[first])


def _network_for(elements: Iterable[str | int] | None, cutoff: float | None) -> ChargeNetwork:
    numbers = [] if elements is None else sorted(set(numbers_of(elements)))
    if not numbers:
        raise InputError('learned charges need the elements to learn them for, as in elements=["H", "O"]')
    if cutoff is not None and not (is_number(cutoff) and cutoff > 0):
        raise InputError(f"charge_cutoff must be a positive number of Å, not {cutoff!r}")
    return ChargeNetwork(numbers, _CHARGE_CUTOFF if cutoff is None else float(cutoff))


def _reciprocal_sums() -> ModuleType:
    return import_extra("mlpot.terms.reciprocal", "Coulomb in a periodic cell", "coulomb")


def only_coulomb(potential: Potential) -> Coulomb | None:
    """Its Coulomb term, if it has just one and that covers all atoms. Otherwise no charges are its own."""
    found = [part for term in potential.terms for part in term.modules() if isinstance(part, Coulomb)]
    return found[0] if len(found) == 1 and found[0] in potential.terms else None


def charges_and_dipole(term: Coulomb, atoms: Atoms) -> dict[str, np.ndarray]:
    """ASE's "charges", (atoms,) e, and "dipole", (3,) e·Å: about the origin, and without wrapping."""
    with torch.no_grad():
        batch = Batch.from_atoms(atoms, term.cutoff).to(device_of(term))
        term.check_inputs(batch)
        charges = term.charges_in(batch).cpu().numpy().copy()
    return {"charges": charges, "dipole": charges @ atoms.positions}
