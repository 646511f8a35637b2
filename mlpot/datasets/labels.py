"""Finding energy, forces and stress among the keys that a file gives a frame."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress

from mlpot.errors import InputError

# A label's name may carry one word before or after it, as in REF_energy or forces_xtb.
_NAMES = {"energy": "(free_)?energy", "forces": "forces?", "stress": "stress|virials?"}
_OTHER_QUANTITIES = {
    "sigma",
    "weight",
    "kinetic",
    "fermi",
    "error",
    "std",
    "local",
    "atomic",
    "max",
    "has",
    "unit",
    "units",
}


def choose_keys(label: str, keys: Iterable[str], chosen: str | None) -> list[str]:
    """Which of a file's `keys` holds `label`, then any twin for frames that lack it. It never guesses."""
    keys = sorted(keys)
    if chosen is not None:
        if chosen not in keys:
            raise InputError(f"no frame has the {label} key {chosen!r}; the keys are {', '.join(keys)}")
        return [chosen]
    pattern = re.compile(rf"(?:(?P<before>[a-z0-9]+)_)??(?:{_NAMES[label]})(?:_(?P<after>[a-z0-9]+))?")
    matches = {key: match for key in keys if (match := pattern.fullmatch(key.lower()))}
    found = candidates = [
        key for key, match in matches.items() if not {match["before"], match["after"]} & _OTHER_QUANTITIES
    ]
    # With smearing, forces are derivatives of the free energy. Stress and virial say the same thing twice.
    for preferred, redundant in (("free_energy", "energy"), ("stress", "virial")):
        twins = {key.lower().replace(preferred, redundant) for key in found if preferred in key.lower()}
        found = [key for key in found if key.lower() not in twins]
    if len(found) > 1:
        raise InputError(
            f"several keys could be the {label}: {', '.join(found)}. Choose one with the {label}_key option."
        )
    return found + [key for key in candidates if key not in found]


def extract_labels(atoms: Atoms, keys: Mapping[str, list[str]]) -> dict[str, Any]:
    """The labels of one frame, in the form of an ASE calculator's results."""
    labels: dict[str, Any] = {}
    for label, candidates in keys.items():
        source = atoms.arrays if label == "forces" else atoms.info
        key = next((key for key in candidates if key in source), None)
        if key is None:
            continue
        values = _numbers(source[key], key)
        if label == "energy" and values.size == 1:
            labels["energy"] = labels["free_energy"] = values.item()
        elif label == "forces" and values.shape == (len(atoms), 3):
            labels["forces"] = values
        elif label == "stress" and values.size in (6, 9):
            # A molecule has no stress, whatever placeholder its writer put there.
            if atoms.cell.rank == 3:
                six = values.ravel() if values.size == 6 else full_3x3_to_voigt_6_stress(values.reshape(3, 3))
                labels["stress"] = -six / atoms.get_volume() if "virial" in key.lower() else six
        else:
            raise InputError(f"{key} has shape {values.shape}, which cannot be the {label}")
    return labels


def _numbers(value: Any, key: str) -> np.ndarray:
    try:
        if np.asarray(value).dtype == bool:
            raise ValueError("a flag")
        values = np.array(value, dtype=np.float64)
    except ValueError as error:
        raise InputError(f"{key} is not a number: {value!r}") from error
    if not np.isfinite(values).all():
        raise InputError(f"{key} holds NaN or infinity")
    return values


def labels_of(atoms: Atoms) -> dict[str, Any]:
    """The energy, forces and stress that a frame's calculator has stored, whichever it has."""
    results = getattr(atoms.calc, "results", {})
    labels: dict[str, Any] = {"energy": results.get("free_energy", results.get("energy"))}
    labels |= {"forces": results.get("forces"), "stress": results.get("stress")}
    if np.shape(labels["stress"]) == (3, 3):
        labels["stress"] = full_3x3_to_voigt_6_stress(labels["stress"])
    return {name: _numbers(value, name) for name, value in labels.items() if value is not None}


def weights_of(atoms: Atoms) -> tuple[float, float, float]:
    """How much a frame's energy, forces and stress count in the loss."""
    given = {key.lower(): key for key in atoms.info if "weight" in key.lower()}
    if not given:
        return 1.0, 1.0, 1.0

    def weight(*names: str) -> float:
        key = next((given[name] for name in names if name in given), None)
        if key is None:
            return 1.0
        values = _numbers(atoms.info[key], key)
        if values.size != 1 or values.item() < 0:
            raise InputError(f"{key} must be one number, zero or more, not {atoms.info[key]}")
        return float(values.item())

    whole = weight("config_weight", "weight")
    energy, forces, stress = (
        whole * weight(*(f"{prefix}{name}_weight" for name in names for prefix in ("config_", "")))
        for names in (["energy"], ["forces", "force"], ["stress", "virials", "virial"])
    )
    return energy, forces, stress
