"""Hot MD: whether the structure holds together and the energy is conserved, and what it is like there."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ase import Atoms, units

from mlpot.core.neighbors import pairs_within
from mlpot.errors import InputError
from mlpot.serving.calculator import MLPotCalculator
from mlpot.simulation.md.surroundings import GRAMS_PER_CM3
from mlpot.simulation.md.trial import Trial, safe_timestep, trial_run
from mlpot.validation.structures import Phase, phase_of
from mlpot.validation.subject import Check, Curve, Subject, is_nan

FEWEST_STEPS, _FRAMES, _FEWEST_FRAMES = 100, 100, 20
# In fs. In a shorter run the barostat has not settled, and the atoms have not left their cages.
_SHORTEST_RUN = 2000.0
# In Å². A solid's mean square displacement swings by as much.
_LEAST_TRAVEL = 0.1
# In K. Cohesive energies from free ions would give many thousands.
_HOTTEST = 2000.0
# Of the kinetic energy, what the total may drift or swing by at half the usual step.
_LEAK = 0.01
_RDF_RADIUS, _RDF_BINS = 7.0, 140
_CM2_PER_S = 0.1  # in one Å²/fs


def hot_run(
    calculator: MLPotCalculator, start: Atoms, steps: int, seconds: float = np.inf, **conditions: Any
) -> Trial:
    """`conditions` are the temperature, the seed, and other settings of `mlpot.md`."""
    end, timestep = time.monotonic() + seconds, safe_timestep(start)
    every = max(1, steps // _FRAMES)
    return trial_run(
        calculator, start, every, lambda: time.monotonic() > end, steps=steps, timestep=timestep, **conditions
    )


def ending_of(trial: Trial) -> str:
    """Why it did not last, with no flags, which are those of another command."""
    findings = "; ".join(filter(None, (trial.departure, trial.failure)))
    return findings.replace(" the conditions of its", " its").replace("--", "")


def _failed(name: str, trial: Trial) -> Check:
    if is_nan(ending := ending_of(trial)) and not trial.departure:
        return Check.of_nan(name, ending)
    remedy = (
        "train on MD at this temperature and above, on expanded and compressed cells, and on free atoms, all "
        "of which mlpot learn does. If the true matter would not last either, give a lower temperature"
    )
    return Check(name, "failed", ending, remedy)


def check_hot_run(subject: Subject, trial: Trial, temperature: float) -> Iterator[Check]:
    name = f"MD at {temperature:.0f} K"
    if trial.failure or trial.departure:
        yield _failed(name, trial)
        return
    last = trial.frames[-1]
    yield Check(name, "passed", f"{len(last)} atoms hold together for {last.info['time_fs'] / 1000:.3g} ps")
    subject.notes += [trial.doubt] if trial.doubt else []


def check_conservation(subject: Subject, hot: Atoms, steps: int) -> Iterator[Check]:
    """From the frame `hot`, with its velocities."""
    every, timestep = max(1, steps // _FRAMES), safe_timestep(hot) / 2
    trial = trial_run(subject.calculator, hot, every, ensemble="nve", steps=steps, timestep=timestep)
    if trial.failure or trial.departure:
        yield _failed("conserved energy", trial)
        return
    times = np.array([frame.info["time_fs"] for frame in trial.frames]) / 1000
    kinetic = np.array([frame.get_kinetic_energy() for frame in trial.frames])
    totals = kinetic + [frame.get_potential_energy() for frame in trial.frames]
    totals, allowed = 1000 * (totals - totals[0]) / len(hot), 1000 * _LEAK * kinetic.mean() / len(hot)
    subject.curves.append(Curve("conservation", "", times, totals))
    change = max(abs(np.polyfit(times, totals, 1)[0]) * times[-1], totals.std())
    finding = f"it changes by {change:.2g} meV/atom in {times[-1]:.2g} ps"
    if change <= allowed:
        yield Check("conserved energy", "passed", finding)
    else:
        finding = f"{finding}, where {allowed:.2g} is allowed"
        remedy = "make the energy continuous, also at its cutoff, and the forces its exact gradient"
        yield Check("conserved energy", "failed", finding, remedy)


def draw_energy(subject: Subject, frames: Sequence[Atoms]) -> None:
    if len(frames) > 1:
        times = np.array([frame.info["time_fs"] for frame in frames])
        energies = np.array([frame.get_potential_energy() / len(frame) for frame in frames])
        subject.curves.append(Curve("hot", "", times / 1000, energies - energies[0]))


def measure(subject: Subject, frames: Sequence[Atoms], phase: Phase) -> None:
    """From the second half of a run in a periodic cell, whose frames are evenly spaced and not wrapped."""
    duration = frames[-1].info["time_fs"]
    if len(frames) < _FEWEST_FRAMES or duration < _SHORTEST_RUN:
        raise InputError(f"the MD is too short, at {duration / 1000:.2g} ps in {len(frames)} frames")
    frames = frames[len(frames) // 2 :]
    first, volumes = frames[0], np.array([frame.cell.volume for frame in frames])
    # That of a fixed cell is the user's, and not the potential's.
    if np.ptp(volumes) > 0:
        subject.properties["density"] = first.get_masses().sum() / volumes.mean() * GRAMS_PER_CM3
        if phase == "liquid":
            subject.properties["volume_per_atom"] = volumes.mean() / len(first)
    _radial_distribution(subject, frames)
    _diffusion(subject, frames)
    # A solid electrolyte looks as disordered, but its frame stays in place.
    all_move = all(value > 0 for name, value in subject.properties.items() if name.startswith("diffusion"))
    if phase == "crystal" and all_move and phase_of(frames[-1]) == "liquid":
        subject.notes.append("the crystal has melted in the MD")


def _radial_distribution(subject: Subject, frames: Sequence[Atoms]) -> None:
    edges = np.linspace(0, _RDF_RADIUS, _RDF_BINS + 1)
    # Of an ideal gas, with each pair once.
    pairs = 2 * np.pi / 3 * np.diff(edges**3) * len(frames[0]) ** 2
    counts = [np.histogram(pairs_within(x, _RDF_RADIUS)[2], edges)[0] * x.cell.volume for x in frames]
    rdf, radii = np.mean(counts, axis=0) / pairs, edges[1:] - edges[1] / 2
    subject.curves.append(Curve("rdf", "", radii, rdf))
    # The middle of the peak's top, which is finer than a bin.
    top = np.where(abs(radii - radii[rdf.argmax()]) < 0.3, rdf - 0.7 * rdf.max(), 0).clip(min=0)
    subject.properties["rdf_peak"] = top @ radii / top.sum()


def _diffusion(subject: Subject, frames: Sequence[Atoms]) -> None:
    first, times = frames[0], np.array([frame.info["time_fs"] for frame in frames])
    # In the mean cell, since a barostat moves distant atoms further.
    cell = np.mean([frame.cell.array for frame in frames], axis=0)
    paths = np.array([frame.get_scaled_positions(wrap=False) for frame in frames]) @ cell
    paths -= np.average(paths, axis=1, weights=first.get_masses())[:, None]
    lags = np.arange(1, len(frames) // 2)
    squares = np.array([((paths[lag:] - paths[:-lag]) ** 2).sum(2).mean(0) for lag in lags])
    delays, late = times[lags] - times[0], lags > len(lags) // 4
    symbols = sorted(set(first.symbols))
    groups = {"": np.ones(len(first), bool)} | {each: first.symbols == each for each in symbols}
    for symbol in list(groups)[: None if len(symbols) > 1 else 1]:
        mean = squares[:, groups[symbol]].mean(1)
        slope = np.polyfit(delays[late], mean[late], 1)[0]
        travels = slope * np.ptp(delays[late]) > _LEAST_TRAVEL
        subject.properties[f"diffusion_{symbol}".rstrip("_")] = slope / 6 * _CM2_PER_S if travels else 0.0
        if symbol or len(symbols) == 1:
            subject.curves.append(Curve("displacement", symbol, delays / 1000, mean))


def hot_temperature(cohesive_energy: float, phase: Phase) -> float:
    """In K, from eV/atom. Metals melt at about a thirtieth of their cohesive energy."""
    share = 1 / 25 if phase == "liquid" else 1 / 40
    return min(float(f"{max(cohesive_energy, 0.01) * share / units.kB:.2g}"), _HOTTEST)
