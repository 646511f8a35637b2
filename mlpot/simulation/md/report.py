"""What the user sees of a run: its progress, its averages and its plot."""

import io
import sys
import time
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from tqdm import tqdm

from mlpot.files import write_atomically
from mlpot.simulation.md.settings import Settings
from mlpot.simulation.md.start import constraint_names

Log = dict[str, np.ndarray]

_MOST_ROWS = 100_000
# In a log file, a line comes after every tenth of the run, and at least this often.
_LINE_SECONDS = 600.0
_PANELS = {
    "temperature_K": "temperature (K)",
    "pressure_GPa": "pressure (GPa)",
    "density_g_per_cm3": "density (g/cm³)",
    "uncertainty_eV_per_A": "uncertainty (eV/Å)",
    "extrapolation_grade": "extrapolation grade",
}


class Progress:
    """A bar on a terminal, and anywhere else now and then a line if it `logs`."""

    def __init__(self, step: int, settings: Settings, logs: bool) -> None:
        self._steps, self._timestep, self._logs = max(settings.steps, 1), settings.timestep, logs
        self._shown = step, time.monotonic()
        self._bar: tqdm[Any] | None = None
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}  {desc}"
            self._bar = tqdm(total=self._steps, initial=step, bar_format=layout, mininterval=0, miniters=0)

    def show(self, step: int, temperature: float) -> None:
        (earlier, then), now = self._shown, time.monotonic()
        new_tenth = 10 * step // self._steps > 10 * earlier // self._steps
        is_due = self._bar is not None or (self._logs and (new_tenth or now - then > _LINE_SECONDS))
        if step == earlier or not is_due:
            return
        self._shown = step, now
        speed = ns_per_day((step - earlier) * self._timestep, now - then)
        status = f"step {step:,}, {step * self._timestep / 1000:.6g} ps, {temperature:.0f} K, {speed}"
        if self._bar is None:
            print(f"{step / self._steps:4.0%}  {status}", file=sys.stderr, flush=True)
        else:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(step - earlier)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def heading(atoms: Atoms, settings: Settings, step: int) -> str:
    target = f"at {settings.temperature:g} K"
    if settings.final_temperature is not None:
        ends = f"from {settings.temperature:g} K to {settings.final_temperature:g} K"
        target = f"{ends} by step {settings.ramp_steps:,}"
    conditions = {
        "nve": f"from {atoms.get_temperature():.0f} K",
        "nvt": f"{target} ({settings.thermostat})",
        "npt": f"{target} {'and at' if settings.ramp_steps else 'and'} {settings.pressure:g} GPa "
        f"({settings.barostat})",
    }
    constraints = sorted(constraint_names(atoms))
    return (
        f"{settings.ensemble.upper()} {conditions[settings.ensemble]}: {len(atoms):,} atoms"
        + f" with {', '.join(constraints)}" * bool(constraints)
        + f", {atoms.get_number_of_degrees_of_freedom():,} degrees of freedom, "
        f"steps {step:,} to {settings.steps:,} of {settings.timestep:g} fs"
    )


def ns_per_day(femtoseconds: float, seconds: float) -> str:
    speed = femtoseconds * 1e-6 * 86_400 / max(seconds, 1e-9)
    return f"{speed:,.0f} ns/day" if speed >= 100 else f"{speed:.3g} ns/day"


def read_log(path: Path) -> Log:
    """Evenly thinned where it is long."""
    with path.open(encoding="ascii") as stream:
        stride = 1 + sum(1 for _ in stream) // _MOST_ROWS
        stream.seek(0)
        names = next(stream).strip().split(",")
        rows = [line.split(",") for line in islice(stream, 0, None, stride)]
    return dict(zip(names, np.array(rows, float).reshape(-1, len(names)).T, strict=True))


def summary(log: Log, settings: Settings, atom_count: int) -> list[str]:
    if len(log["step"]) < 2:
        return []
    # Half of a ramp is no one state, so its means tell where it has ended.
    part, tenths = ("second half", 5) if settings.final_temperature is None else ("last tenth", 9)
    means = {name: column[len(column) * tenths // 10 :].mean() for name, column in log.items()}
    averages = [f"{means['temperature_K']:.1f} K"]
    if "target_temperature_K" in log:
        averages[0] += f" for a target of {means['target_temperature_K']:.1f} K"
    if "pressure_GPa" in log:
        averages += [f"{means['pressure_GPa']:.4g} GPa", f"{means['density_g_per_cm3']:.4g} g/cm³"]
    lines = [f"Means over the {part}: {', '.join(averages)}"]
    if "conserved_energy_eV" in log:
        largest = abs(_change(log["conserved_energy_eV"], atom_count)).max()
        kind = "total" if settings.ensemble == "nve" else "conserved"
        lines.append(f"The {kind} energy stayed within {largest:.2g} meV/atom of its start")
    return lines


def write_plot(log: Log, settings: Settings, atom_count: int, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [name for name in _PANELS if name in log]
    panels = [name for name in panels if settings.ensemble == "npt" or not name.startswith("density")]
    figure = Figure(figsize=(7, 3 + 1.5 * len(panels)), layout="constrained")
    top, *others = figure.subplots(1 + len(panels), sharex=True, height_ratios=[2] + [1] * len(panels))
    times = log["time_fs"] / 1000
    last = "conserved" if settings.rescales_velocities else "total"
    for name, width in (("potential", 0.6), ("kinetic", 0.6), (last, 1.6)):
        top.plot(times, _change(log[f"{name}_energy_eV"], atom_count), label=name, linewidth=width)
    top.set_ylabel("change in energy (meV/atom)")
    figure.legend(ncols=3, loc="outside upper center")
    targets = {"temperature_K": settings.temperature} if settings.ensemble != "nve" else {}
    targets |= {"pressure_GPa": settings.pressure} if settings.ensemble == "npt" else {}
    for axes, name in zip(others, panels, strict=True):
        axes.plot(times, log[name], linewidth=0.6, color="0.2")
        axes.set_ylabel(_PANELS[name], fontsize="small")
        if f"target_{name}" in log:
            axes.plot(times, log[f"target_{name}"], color="C3", linewidth=1, linestyle="--")
        elif name in targets:
            axes.axhline(targets[name], color="C3", linewidth=1, linestyle="--")
    others[-1].set_xlabel("time (ps)")
    figure.align_ylabels()
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    write_atomically(path, image.getvalue())


def _change(energies: np.ndarray, atom_count: int) -> np.ndarray:
    """In meV/atom."""
    return 1000 * (energies - energies[:1]) / atom_count
