"""Finding energy, forces, stress and weights among the keys that a file gives a frame."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from ase import Atoms

from mlpot.errors import InputError

LABELS = ("energy", "forces", "stress")
_NAMES = {
    "energy": "(free_|tot)?energy|energies",
    "forces": "forces?|gradients?",
    "stress": "stress|virials?",
}
# A label's name may carry one word before or after it, as in REF_energy or forces_xtb.
_PATTERNS = {label: re.compile(rf"([a-z0-9]+_)?({names})(_[a-z0-9]+)?") for label, names in _NAMES.items()}
_OTHER_QUANTITY = re.compile(
    r"(^|_)(sigma|weights?|kinetic|fermi|error|std|var|mean|local|atom|atomic|min|max|has|units?|old|mag"
    r"|magnetic|dipole|mask|cutoff|tol|threshold)(_|$)"
)
# With smearing, forces are derivatives of the free energy. The other pairs say the same thing twice.
_PREFERRED = (("free_energy", "energy"), ("stress", "virials?"), ("forces?", "gradients?"))


def candidates_for(label: str, keys: Iterable[str]) -> list[str]:
    return [key for key in resembling(label, keys) if _PATTERNS[label].fullmatch(key.lower())]


def resembling(label: str, keys: Iterable[str]) -> list[str]:
    """The keys that have the label's name anywhere in them."""
    return sorted(
        key
        for key in keys
        if re.search(_NAMES[label], key.lower()) and not _OTHER_QUANTITY.search(key.lower())
    )


def is_setting(key: str, value: Any) -> bool:
    """Whether it cannot be a label, whatever its name: calculate_stress=T, or energy_method=PBE."""
    if key.lower() == "energy":  # a bad value is then an error
        return False
    if isinstance(value, bool | np.bool_):
        return True
    if key.lower() in ("stress", "virial", "virials", "free_energy"):
        return False
    if isinstance(value, str):
        return bool(re.match(r"(?!nan|inf)[a-z]", value.lower()))
    return np.isscalar(value) and bool(re.search(_NAMES["stress"], key.lower()))


def choose_keys(label: str, keys: Iterable[str], chosen: str | None) -> list[str]:
    """Which of a file's `keys` holds `label`, then any twin for frames that lack it. It never guesses."""
    keys = sorted(keys)
    if chosen is not None:
        return [chosen] if chosen in keys else [key for key in keys if key.lower() == chosen.lower()]
    found = candidates = candidates_for(label, keys)
    for preferred, redundant in _PREFERRED:
        twins = [
            re.sub(preferred, redundant, key.lower()) for key in found if re.search(preferred, key.lower())
        ]
        found = [key for key in found if not any(re.fullmatch(twin, key.lower()) for twin in twins)]
    if len({key.lower() for key in found}) > 1:
        raise InputError(
            f"several keys could be the {label}: {', '.join(found)}. Choose one with the {label}_key option."
        )
    return found + [key for key in candidates if key not in found]


def finite_numbers(value: Any, key: str) -> np.ndarray:
    try:
        if np.asarray(value).dtype == bool:
            raise ValueError("a flag")
        values = np.array(value, dtype=np.float64)
    except (ValueError, TypeError) as error:
        raise InputError(f"{key} is not a number: {value!r}") from error
    if not np.isfinite(values).all():
        raise InputError(f"{key} holds NaN or infinity")
    return values


def voigt(tensor: np.ndarray) -> np.ndarray:
    """Six or nine numbers as xx, yy, zz, yz, xz, xy."""
    flat = tensor.ravel()
    return flat if flat.size == 6 else (flat[[0, 4, 8, 5, 2, 1]] + flat[[0, 4, 8, 7, 6, 3]]) / 2


def are_zeroed(forces: np.ndarray) -> bool:
    """Whether some of the (atoms, 3) forces in eV/Å are exactly zero, and the rest do not balance."""
    return not forces.any(axis=1).all() and abs(forces.sum(axis=0)).max() > 0.05


def labels_of(atoms: Atoms) -> dict[str, Any]:
    """The energy, forces and stress that a frame's calculator has stored, whichever it has."""
    results = getattr(atoms.calc, "results", {})
    stored = {"energy": results.get("free_energy", results.get("energy"))}
    stored |= {"forces": results.get("forces"), "stress": results.get("stress")}
    labels = {name: finite_numbers(value, name) for name, value in stored.items() if value is not None}
    if "stress" in labels and labels["stress"].size == 9:
        labels["stress"] = voigt(labels["stress"])
    return labels


def weights_of(atoms: Atoms) -> tuple[float, float, float]:
    """How much a frame's energy, forces and stress count in the loss."""
    given = {key.lower(): key for key in atoms.info if "weight" in key.lower()}
    if not given:
        return 1.0, 1.0, 1.0

    def weight(*names: str) -> float:
        key = next((given[name] for name in names if name in given), None)
        if key is None:
            return 1.0
        values = finite_numbers(atoms.info[key], key)
        if values.size != 1 or values.item() < 0:
            raise InputError(f"{key} must be one number, zero or more, not {atoms.info[key]}")
        return float(values.item())

    whole = weight("config_weight", "weight")
    energy, forces, stress = (
        whole * weight(*(f"{prefix}{name}_weight" for name in names for prefix in ("config_", "")))
        for names in (["energy"], ["forces", "force"], ["stress", "virials", "virial"])
    )
    return energy, forces, stress
