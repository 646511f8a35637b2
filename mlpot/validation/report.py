"""What `mlpot.validate` found, as a table and as JSON."""

import json
import math
import textwrap
from dataclasses import dataclass, field

from mlpot.validation.subject import Check, Curve, Subject

# By the beginnings of the properties' names. All others are elastic moduli.
_UNITS = {
    "volume": "Å³",
    "lattice": "Å",
    "cohesive": "eV/atom",
    "lowest_phonon": "THz",
    "highest_phonon": "THz",
    "vacancy": "eV",
    "surface": "J/m²",
    "bond": "Å",
    "radius": "Å",
    "lowest_frequency": "1/cm",
    "highest_frequency": "1/cm",
    "zero_point": "eV",
    "density": "g/cm³",
    "rdf": "Å",
    "diffusion": "cm²/s",
    "forces": "eV/Å",
}


def unit_of(name: str) -> str:
    return next((unit for beginning, unit in _UNITS.items() if name.startswith(beginning)), "GPa")


@dataclass(frozen=True, repr=False)
class Report:
    """What `mlpot.validate` found. It prints as a table.

    Attributes:
        system: The structure's formula.
        phase: What it was taken for: "crystal", "liquid", "slab" or "molecule".
        temperature: Of the MD, in K.
        pressure: Of the relaxed structure, its properties and the MD, in GPa.
        checks: Each has a `name`, a `status` of "passed", "failed" or "skipped", a `finding` and a `remedy`.
        properties: Numbers by name, such as `volume_per_atom`, `cohesive_energy`, `c11` and `vacancy_energy`.
        reference_properties: Those of the reference, if there is one.
        notes: What could not be found and why, and doubts that fail no check.
    """

    system: str
    phase: str
    temperature: float
    pressure: float
    checks: list[Check]
    properties: dict[str, float]
    reference_properties: dict[str, float]
    notes: list[str]
    curves: list[Curve] = field(default_factory=list)
    reference_curves: list[Curve] = field(default_factory=list)
    ticks: list[tuple[float, str]] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        system: str,
        phase: str,
        temperature: float,
        pressure: float,
        checks: list[Check],
        model: Subject,
        reference: Subject | None,
    ) -> "Report":
        own, other = (
            {name: float(x) for name, x in each.properties.items() if math.isfinite(x)} if each else {}
            for each in (model, reference)
        )
        notes = model.notes + [
            f"for the reference, {note}" for note in (reference.notes if reference else ())
        ]
        curves = model.curves, reference.curves if reference else []
        return cls(system, phase, temperature, pressure, checks, own, other, notes, *curves, model.ticks)

    @property
    def failures(self) -> list[str]:
        """For each failed check its name, the cause, and what would mend it."""
        return [str(check) for check in self.checks if check.status == "failed"]

    @property
    def ok(self) -> bool:
        """Whether no check has failed."""
        return not self.failures

    @property
    def title(self) -> str:
        """What was examined."""
        return f"{self.system}, taken for a {self.phase}" + f", at {self.pressure:g} GPa" * bool(
            self.pressure
        )

    @property
    def verdict(self) -> str:
        """One sentence."""
        failed, skipped = (
            ", ".join(dict.fromkeys(check.name for check in self.checks if check.status == status))
            for status in ("failed", "skipped")
        )
        if failed:
            return f"Not fit to simulate with. Failed: {failed}"
        return f"No check failed, but these could not be made: {skipped}" if skipped else "All checks passed"

    def rows(self) -> list[list[str]]:
        """The table of properties as text, with its titles first."""
        rows = [["property", "model", "reference", "difference", "unit"]]
        for name in self.properties | self.reference_properties:
            own, other = (each.get(name, math.nan) for each in (self.properties, self.reference_properties))
            # Beside a value that is zero but for noise, a share says nothing.
            has_share = abs(own - other) < abs(other) and not name.startswith("lowest_phonon")
            cells = ["" if math.isnan(value) else f"{value:.4g}" for value in (own, other)]
            rows.append([name, *cells, f"{own / other - 1:+z.1%}" if has_share else "", unit_of(name)])
        return rows if self.reference_properties else [[*row[:2], row[4]] for row in rows]

    def to_json(self) -> str:
        """All but the plots."""
        record = {"ok": self.ok, "failures": self.failures} | vars(self)
        record["checks"] = [check._asdict() for check in self.checks]
        record["units"] = {name: unit_of(name) for name in self.properties | self.reference_properties}
        plotted = ("curves", "reference_curves", "ticks")
        kept = {name: value for name, value in record.items() if name not in plotted}
        return json.dumps(kept, indent=2, ensure_ascii=False)

    def __repr__(self) -> str:
        lines = [self.title, ""]
        for check in self.checks:
            status = check.status.upper() if check.status == "failed" else check.status
            lines += textwrap.wrap(f"{status:<8}{check}", 110, subsequent_indent=" " * 8)
        rows = self.rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines.append("")
        for name, *numbers, unit in rows if len(rows) > 1 else ():
            cells = (cell.rjust(width) for cell, width in zip(numbers, widths[1:], strict=False))
            lines.append("  ".join([name.ljust(widths[0]), *cells, unit]))
        return "\n".join([*lines, "", *(f"Note: {note}" for note in self.notes), self.verdict])
