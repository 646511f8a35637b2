"""The frames whose labels a model misses by far more than it misses the others'."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlpot.serving.metrics import Comparison, printable

# What is usual is the upper quartile of the errors: wrong labels cannot move it until they are that many,
# and unlike the median it is not set by the perfect crystals of a mixed file.
_QUANTILE, _FEWEST_FRAMES = 0.75, 5
# An error is suspect at this many times the usual.
_LIMIT = 8.0
# A label has the wrong sign if its negative fits this many times better, and it is that far from usual.
_SIGN_LIMIT = 3.0
# No error is taken to be usually below these, in eV over the root of the atom count, eV/Å and eV/Å³.
_FLOORS = {"energy": 2e-4, "forces": 1e-3, "stress": 1e-4}
_UNITS = {"forces": "meV/Å", "stress": "meV/Å³"}
_MOST_LINES = 20


class Suspect(NamedTuple):
    place: str  # "FILE, frame NUMBER"
    label: str  # energy, forces or stress
    score: float  # its error over the usual one
    reason: str
    has_wrong_sign: bool = False

    def to_json(self) -> dict[str, Any]:
        file, _, frame = self.place.rpartition(", frame ")
        return {
            "file": file,
            "frame": int(frame),
            "label": self.label,
            "score": self.score,
            "reason": self.reason,
        }


def find_suspects(comparisons: Sequence[Comparison]) -> list[Suspect]:
    """Each frame once, worst first: wrong signs, which leave no doubt, then the others by their score."""
    uncertainties = _rms(each.uncertainties for each in comparisons)
    sizes = _rms(each.predictions.forces for each in comparisons)
    # A frame that is hard for the model is allowed more. Only what the label cannot have touched may say so.
    for_forces = _allowances(sizes if np.isnan(uncertainties).all() else uncertainties)
    errors = _rms(each.force_errors for each in comparisons)
    for_others = np.where(np.isnan(errors), _allowances(uncertainties), _allowances(errors))
    found = [
        *_of_components(comparisons, "forces", for_forces),
        *_of_energies(comparisons, for_others),
        *_of_components(comparisons, "stress", for_others),
    ]
    worst: dict[str, Suspect] = {}
    for suspect in sorted(found, key=lambda each: (each.has_wrong_sign, each.score), reverse=True):
        worst.setdefault(suspect.place, suspect)
    return list(worst.values())


def format_suspects(suspects: Sequence[Suspect]) -> str:
    if not suspects:
        return "No frame's labels stand out."
    lines = [f"Frames whose labels look wrong, worst first ({len(suspects):,}):"]
    lines += [f"  {printable(suspect.place)}: {suspect.reason}" for suspect in suspects[:_MOST_LINES]]
    if len(suspects) > _MOST_LINES:
        lines.append(f"  and {len(suspects) - _MOST_LINES:,} more, which --json lists")
    return "\n".join(lines)


def _rms(arrays: Iterable[Any]) -> np.ndarray:
    """(frames,), with NaN for None."""
    return np.array([np.nan if x is None else np.sqrt(np.square(np.asarray(x)).mean()) for x in arrays])


def _allowances(difficulties: np.ndarray) -> np.ndarray:
    """(frames,) factors of at least one."""
    known = difficulties[~np.isnan(difficulties)]
    typical = max(np.median(known), _FLOORS["forces"]) if len(known) else np.nan
    return np.fmax(difficulties / typical, 1)


def _usual(errors: np.ndarray, allowances: np.ndarray, label: str) -> tuple[np.ndarray, bool]:
    """(frames,) errors to expect, and whether there were enough frames to tell."""
    known = (errors / allowances)[~np.isnan(errors)]
    level = np.quantile(known, _QUANTILE, method="lower") if len(known) else 0.0
    return allowances * max(level, _FLOORS[label]), len(known) >= _FEWEST_FRAMES


def _of_components(
    comparisons: Sequence[Comparison], label: str, allowances: np.ndarray
) -> Iterator[Suspect]:
    pairs = [(getattr(each.labels, label), getattr(each.predictions, label)) for each in comparisons]
    errors, if_negated = _rms(a - b for a, b in pairs), _rms(a + b for a, b in pairs)
    usual, is_telling = _usual(np.minimum(errors, if_negated), allowances, label)
    scores, unit = errors / usual, _UNITS[label]
    wrong_signs = (errors > _SIGN_LIMIT * if_negated) & (scores > _SIGN_LIMIT)
    for k in np.flatnonzero(wrong_signs | (is_telling & (scores > _LIMIT))).tolist():
        reason = f"{label} off by {1000 * errors[k]:,.1f} {unit} RMS, "
        if wrong_signs[k]:
            reason += f"but by {1000 * if_negated[k]:,.1f} with the sign flipped"
        else:
            reason += f"{scores[k]:,.0f} times the usual"
            if label == "forces":
                reason += f", most on atom {comparisons[k].force_errors.argmax()}"
        yield Suspect(comparisons[k].place, label, float(scores[k]), reason, bool(wrong_signs[k]))


def _of_energies(comparisons: Sequence[Comparison], allowances: np.ndarray) -> Iterator[Suspect]:
    excess = np.array([(each.labels.energy - each.predictions.energy).item() for each in comparisons])
    if np.isnan(excess).all():
        return
    # A shift that all frames share is another zero of energy, and no one frame's fault.
    counts = np.array([len(each.numbers) for each in comparisons])
    excess = (excess - np.nanmedian(excess)) * counts
    # The errors of many atoms partly cancel.
    errors = np.abs(excess) / np.sqrt(counts)
    usual, is_telling = _usual(errors, allowances, "energy")
    scores = errors / usual
    for k in np.flatnonzero(is_telling & (scores > _LIMIT)).tolist():
        side = "high" if excess[k] > 0 else "low"
        reason = f"energy too {side} by {abs(excess[k]):,.3f} eV, {scores[k]:,.0f} times the usual"
        yield Suspect(comparisons[k].place, "energy", float(scores[k]), reason)
