"""What labels that are each plausible cannot teach together."""

from numbers import Real
from typing import Any

import numpy as np
from ase import Atoms

from mlpot.core.geometry import widest_vacuum

_CHARGE_KEYS = ("charge", "total_charge", "tot_charge", "net_charge")
_SPIN_KEYS = ("spin", "total_spin", "multiplicity", "spin_multiplicity", "mult", "uhf")
_KEPT = 7  # values of each kind
_SAME_VOLUME = 1.01
_VACUUM = 4.0  # Å; wider than the gap between the layers of graphite
NO_PRESSURE = (
    "The periodic frames have one volume and no stress, so they do not fix the pressure. For NPT or for "
    "relaxing a cell, the training data need stresses or other volumes."
)


class Coverage:
    """Takes frames one at a time, and keeps a few numbers in all."""

    def __init__(self) -> None:
        self._states: dict[str, set[float]] = {}  # the total charge, and the spin under each key
        self._energies: set[float] = set()
        self._with_forces = self._zeros = 0
        # The least and greatest of the cell's volume and of the volume per atom, among frames with no vacuum.
        self._low, self._high = np.full(2, np.inf), np.zeros(2)
        self._has_pressure = False

    def add(self, atoms: Atoms, labels: dict[str, Any], weights: tuple[float, float, float]) -> None:
        for key, value in atoms.info.items():
            # A free atom has the spin that it must, and the offsets take up its energy.
            is_spin = str(key).lower() in _SPIN_KEYS and len(atoms) > 1
            if (is_spin or str(key).lower() in _CHARGE_KEYS) and isinstance(value, Real):
                values = self._states.setdefault(key.lower() if is_spin else "total charge", set())
                values.update([round(float(value), 1) + 0.0] * (len(values) < _KEPT))
        if "energy" in labels and weights[0] and abs(labels.get("forces", np.zeros(1))).max() > 1e-3:
            self._with_forces += 1
            self._zeros += bool(labels["energy"] == 0)
            self._energies.update([float(labels["energy"])] * (len(self._energies) < 2))
        self._has_pressure |= "stress" in labels and weights[2] > 0
        if not self._has_pressure and labels and atoms.pbc.all() and _is_bulk(atoms):
            volumes = atoms.cell.volume / np.array([1, len(atoms)])
            self._low, self._high = np.minimum(self._low, volumes), np.maximum(self._high, volumes)
            self._has_pressure = bool((self._high > _SAME_VOLUME * self._low).all())

    def warnings(self) -> list[str]:
        messages = []
        mixed = [
            f"{name} ({', '.join(f'{value:g}' for value in sorted(values))})"
            for name, values in self._states.items()
            if len(values) > 1
        ]
        if mixed:
            messages.append(
                f"The frames differ in {' and '.join(mixed)}. A network ignores charge and spin, and fits "
                "one surface to all; only a Coulomb term with learned charges takes the total charge."
            )
        # A few displacements of one structure may be equal by symmetry.
        if self._zeros > 1 or (len(self._energies) == 1 and self._with_forces > _KEPT):
            count = self._zeros or self._with_forces
            messages.append(
                f"The energies look like placeholders: {count:,} frames with forces have exactly "
                f"{0 if self._zeros else min(self._energies):g} eV. To train on their forces alone, remove "
                "those energies, or give the frames energy_weight=0."
            )
        if self._high.any() and not self._has_pressure:
            messages.append(NO_PRESSURE)
        return messages


def _is_bulk(atoms: Atoms) -> bool:
    """Whether no layer of vacuum lies along a face of the cell, as around a molecule or a slab."""
    if not atoms.cell.volume > 0 or not np.isfinite(atoms.positions).all():
        return False
    return widest_vacuum(atoms) < _VACUUM
