"""What a data set holds, and what in it looks wrong."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from mlpot.data.coverage import Coverage
from mlpot.data.labels import are_zeroed, labels_of, weights_of
from mlpot.data.plausibility import Probe, doubts, median, probe
from mlpot.errors import InputError

_PROBES = 128
_SHOWN = 3
_NAMED = 10


class LeftOut:
    """The steps of programs' outputs that give no labels, by cause."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {}

    def add(self, fault: str, place: str) -> None:
        self._counts[fault] += 1
        if self._counts[fault] <= _NAMED:
            self._places.setdefault(fault, []).append(place)

    def messages(self) -> list[str]:
        return [
            f"{'; '.join(self._places[fault])}{f'; and {count - _NAMED:,} more' * (count > _NAMED)}: "
            f"{'1 step is' if count == 1 else f'{count:,} steps are'} left out, since {fault}."
            for fault, count in self._counts.items()
        ]


class Survey:
    """Takes frames one at a time, and keeps about 50 bytes of each."""

    def __init__(self) -> None:
        self._sizes, self._fingerprints = array("I"), array("q")
        # NaN where the label is missing: eV per atom; RMS and largest component, eV/Å; largest, eV/Å³.
        self._energies, self._forces, self._peaks, self._stresses = (array("f") for _ in range(4))
        # The compositions, as the rows of a sparse matrix.
        self._elements, self._fractions, self._row_ends = array("B"), array("f"), array("I", [0])
        self._runs: list[tuple[int, str, int | None]] = []  # first frame, and its place's text and number
        self._flagged: dict[str, array] = {}
        self._probes: list[Probe] = []
        self._stride, self._weighted = 1, 0
        self._formats: Counter[str] = Counter()
        self._origins: dict[tuple[str, str, str], None] = {}
        self._warnings: list[str] = []
        self._summaries: list[str] = []
        self._in_doubt = array("B")  # whether each frame could be in other units
        self._coverage = Coverage()

    def add(self, atoms: Atoms, place: str, check_units: bool = True) -> None:
        try:
            labels, weights = labels_of(atoms), weights_of(atoms)
            if not len(atoms):
                raise InputError("the frame has no atoms")
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        index, size = len(self._sizes), len(atoms)
        energy, forces = float(labels.get("energy", np.nan)), labels.get("forces")
        self._remember_place(index, place)
        self._sizes.append(size)
        self._in_doubt.append(check_units)
        self._coverage.add(atoms, labels, weights)
        self._weighted += weights != (1, 1, 1)
        self._energies.append(energy / size)
        self._forces.append(np.nan if forces is None else (np.vdot(forces, forces) / forces.size) ** 0.5)
        self._peaks.append(np.nan if forces is None else abs(forces).max())
        self._stresses.append(abs(labels["stress"]).max() if "stress" in labels else np.nan)
        self._fingerprints.append(
            hash((atoms.numbers.tobytes(), atoms.positions.tobytes(), atoms.cell.array.tobytes()))
        )
        for number, count in Counter(atoms.numbers.tolist()).items():
            self._elements.append(number)
            self._fractions.append(count / size)
        self._row_ends.append(len(self._elements))
        if fault := _fault(atoms, energy, forces):
            self._flagged.setdefault(fault, array("I")).append(index)
        is_due = check_units and (index % self._stride == 0 or not self._probes)
        if is_due and np.isfinite(atoms.positions.sum() + atoms.cell.array.sum()):
            self._probes.append(probe(atoms, energy, forces))
            # Thinning keeps the probes spread over all the frames so far.
            if len(self._probes) == _PROBES:
                self._probes, self._stride = self._probes[::2], 2 * self._stride

    def add_file(self, format: str, origins: Iterable[tuple[str, str, str]]) -> None:
        """Record a file's format, and the quantity, key and unit of all that was taken from it."""
        self._formats[format] += 1
        self._origins |= dict.fromkeys(origins)

    def add_warning(self, message: str) -> None:
        # A pattern may match thousands of files with the same fault.
        if len(self._warnings) < _SHOWN:
            self._warnings.append(message)

    def add_summary(self, message: str) -> None:
        """A warning about all the files together."""
        self._summaries.append(message)

    def warnings(self, for_training: bool = False) -> list[str]:
        """What was left out, what suggests wrong units, signs or keys, and what could mislead training."""
        if not self._sizes:
            return self._warnings + self._summaries
        in_doubt = np.asarray(self._in_doubt, bool)
        # The forces of perfect crystals vanish in any unit, and those of a dimer scan have no bound.
        forces = np.asarray(self._forces)[in_doubt & (np.asarray(self._sizes) > 2)]
        messages = doubts(
            self._probes, median(forces[forces > 1e-4]), median(np.asarray(self._stresses)[in_doubt])
        )
        messages += self._coverage.warnings() if for_training else []
        name = self._runs[0][1].removesuffix(", frame ") + (
            " and others" if self._formats.total() > 1 else ""
        )
        return self._warnings + self._summaries + [f"{name}: {message}" for message in messages]

    def report(self) -> str:
        """A few lines for the terminal, without the warnings."""
        if not self._sizes:
            return "no frames"
        sizes = np.asarray(self._sizes)
        span = f"{sizes.min()}" if sizes.min() == sizes.max() else f"{sizes.min()} to {sizes.max()}"
        files = ", ".join(f"{count} {name}" for name, count in self._formats.items())
        rows = [
            ("frames", f"{len(sizes):,} of {span} atoms" + (f"; sources: {files}" if files else "")),
            ("elements", " ".join(chemical_symbols[number] for number in sorted(set(self._elements)))),
            ("lengths", self._origin("length")),
            ("energy", self._summary("energy", self._energies, "{low:.6g} to {high:.6g} eV/atom")),
            ("forces", self._summary("forces", self._peaks, "up to {high:.3g} eV/Å, RMS {rms:.3g}")),
            ("stress", self._summary("stress", self._stresses, "up to {high:.3g} eV/Å³")),
            ("weights", f"not 1 in {self._weighted:,} of the frames" if self._weighted else ""),
        ]
        for fault, indices in self._suspects().items():
            if len(indices):
                places = "; ".join(self._place(int(index)) for index in indices[:_SHOWN])
                more = f"; and {len(indices) - _SHOWN:,} more" if len(indices) > _SHOWN else ""
                rows.append(("suspicious", f"{fault}: {places}{more}"))
        return "\n".join(f"{title:<11}{text}" for title, text in rows if text)

    def _origin(self, quantity: str) -> str:
        found = [f"{key} in {unit}".lstrip() for name, key, unit in self._origins if name == quantity]
        return f"read {'' if quantity == 'length' else 'from '}{' or '.join(found)}" if found else ""

    def _summary(self, label: str, column: array, template: str) -> str:
        values = np.asarray(column)
        known = ~np.isnan(values)
        if not known.any():
            return "none"
        squares = np.nan_to_num(np.asarray(self._forces)[known].astype(float)) ** 2
        rms = np.average(squares, weights=np.asarray(self._sizes)[known]) ** 0.5
        parts = [
            template.format(low=values[known].min(), high=values[known].max(), rms=rms),
            "" if known.all() else f"in {known.sum():,} of the frames",
            self._origin(label),
        ]
        return "; ".join(filter(None, parts))

    def _suspects(self) -> dict[str, np.ndarray]:
        peaks, fingerprints = np.asarray(self._peaks), np.asarray(self._fingerprints)
        limit = max(50.0, 10 * np.nan_to_num(median(peaks)))
        repeats = np.ones(len(peaks), dtype=bool)
        repeats[np.unique(fingerprints, return_index=True)[1]] = False
        return {
            "energy far from that of like compositions": self._energy_outliers(),
            f"forces above {limit:.0f} eV/Å": np.flatnonzero(peaks > limit),
            "same structure as an earlier frame": np.flatnonzero(repeats),
        } | {fault: np.asarray(indices) for fault, indices in self._flagged.items()}

    def _energy_outliers(self) -> np.ndarray:
        """The frames that per-element energies do not explain, as after a failed or different calculation."""
        from scipy.sparse import csr_array  # slow to import, and `read` has no use for it

        energies = np.asarray(self._energies)
        # Isolated atoms and dimers are meant to lie far from the rest.
        judged = ~np.isnan(energies) & (np.asarray(self._sizes) > 2)
        if judged.sum() < 5:
            return np.array([], dtype=int)
        fractions = csr_array((np.array(self._fractions, float), self._elements, self._row_ends))
        energies, weights = np.nan_to_num(energies), judged.astype(float)
        # Reweighting approaches the least absolute errors, which outliers do not drag along.
        for _ in range(15):
            normal = (fractions.T @ fractions.multiply(weights[:, None])).toarray()
            offsets = np.linalg.lstsq(normal, fractions.T @ (weights * energies), rcond=None)[0]
            misses = abs(energies - fractions @ offsets)
            weights = judged / np.maximum(misses, 0.1)
        return np.flatnonzero(judged & (misses > max(2.0, 15 * median(misses[judged]))))

    def _remember_place(self, index: int, place: str) -> None:
        if not self._runs or place != self._place(index):
            text = place.rstrip("0123456789")
            self._runs.append((index, text, int(place[len(text) :]) if text != place else None))

    def _place(self, index: int) -> str:
        first, text, number = self._runs[bisect_right(self._runs, index, key=lambda run: run[0]) - 1]
        return text if number is None else f"{text}{number + index - first}"


def _fault(atoms: Atoms, energy: float, forces: np.ndarray | None) -> str | None:
    """What can be seen to be wrong from one frame alone."""
    if energy == 0 and len(atoms) > 2 and (forces is None or not forces.any()):
        return "labels are all zero"
    if abs(getattr(atoms.calc, "results", {}).get("energy", energy) - energy) > 0.1 * len(atoms):
        return "energy and free energy differ by over 0.1 eV/atom"
    if forces is not None and are_zeroed(forces):
        return "forces seem to have been set to zero on fixed atoms"
    if forces is not None and not atoms.pbc.any() and _has_torque(atoms.positions, forces):
        return "forces exert a torque, as in other axes than the positions, or in a field"
    return None


def _has_torque(positions: np.ndarray, forces: np.ndarray) -> bool:
    """Beyond the 0.1 eV or so that an integration grid leaves."""
    moments = (positions - positions.mean(axis=0)).T @ forces
    return bool(abs(moments - moments.T).max() > 0.5)
