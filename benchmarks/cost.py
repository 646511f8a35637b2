"""Force error on mlearn's silicon test set against the cost of an MD step on one core: a table and a plot.

Run it from the top of the repository, as `python -m benchmarks.cost`, with nothing else running. Only the
potentials whose files are given are run. With `--redraw`, the plot comes from the results of the last run.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
import numpy as np
import torch
from ase import Atoms
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.cases import Case, standard_case
from benchmarks.peers import (
    PRESETS,
    Run,
    exported,
    fastest_variant,
    other_calculator,
    parser_for_exports,
    run_lammps,
)

OURS, SAME_DATA, OTHER_DATA, QUOTED = "mlpot", "fitted to this set", "fitted to other data", "error quoted"
STYLES = {
    OURS: {"marker": "o", "color": "C3", "markersize": 8},
    SAME_DATA: {"marker": "o", "color": "C0"},
    OTHER_DATA: {"marker": "s", "color": "C0", "fillstyle": "none"},
    QUOTED: {"marker": "D", "color": "C0", "fillstyle": "none"},
}
# Quoted, in meV/Å: from docs/benchmarks.md, where `benchmarks.accuracy --mace` trained it for four minutes.
MACE_ERROR = 86


class Entry(NamedTuple):
    name: str
    kind: str
    run: Callable[[Atoms, int], Run]
    atoms: Atoms  # the state that it is timed from


def entries(options: argparse.Namespace, processes: ExitStack) -> Iterator[Entry]:
    files = options.potentials.resolve()
    tersoff = standard_case("tersoff", files)
    # The slow peers get 512 atoms and the rest 4,096. MACE would take more memory than many machines have.
    few, many = (tersoff.warmed(2 if options.small else repeat) for repeat in (4, 8))

    def in_lammps(case: Case) -> Callable[[Atoms, int], Run]:
        return partial(run_lammps, options.lammps, case)

    for name in filter(vars(options).get, PRESETS):
        case = exported(standard_case("fast", files, getattr(options, name)), name, options)
        yield Entry(name, OURS, in_lammps(case), many)
    yield Entry("Tersoff", OTHER_DATA, in_lammps(fastest_variant(options.lammps, tersoff, many, 100)), many)
    for name, part in (("SNAP", ""), ("qSNAP", ".quadratic")) if options.snap else ():
        stem = options.snap.resolve() / f"Si_Zuo_JPCA2020{part}"
        lines = f'pair_style snap\npair_coeff * * "{stem}.snapcoeff" "{stem}.snapparam" Si'
        yield Entry(name, SAME_DATA, in_lammps(replace(tersoff, lammps=lines)), few)
    if options.mtp:
        lines = f"pair_style mlip load_from={options.mtp.resolve()}\npair_coeff * *"
        yield Entry("MTP", SAME_DATA, in_lammps(replace(tersoff, lammps=lines)), few)
    if options.nep:
        python, file = options.nep
        run = processes.enter_context(other_calculator(python, "calorine.calculators:CPUNEP", file))
        yield Entry("NEP", OTHER_DATA, run, few)
    if options.mace:
        run = processes.enter_context(other_calculator(options.mace, "small_mace:calculator"))
        yield Entry("small MACE,\n4 min of training", QUOTED, run, few)


def force_error(entry: Entry, frames: list[Atoms]) -> float:
    """The MAE of the components, in meV/Å."""
    errors = [entry.run(frame, 0).forces - frame.get_forces() for frame in frames]
    return 1000 * float(np.abs(np.concatenate(errors)).mean())


def measure(options: argparse.Namespace) -> list[dict[str, Any]]:
    frames = ase.io.read(options.test, ":")
    earlier = json.loads(options.results.read_text()) if options.keep_errors else []
    known = {row["name"]: row["error"] for row in earlier}
    with ExitStack() as processes:
        timed = list(entries(options, processes))
        known |= {entry.name: MACE_ERROR for entry in timed if entry.kind == QUOTED}
        errors = [known.get(entry.name) or force_error(entry, frames) for entry in timed]
        # About a second for each run. The first also warms up.
        steps = [min(max(2, round(1 / entry.run(entry.atoms, 3).seconds)), 200) for entry in timed]
        costs = [
            [
                1e6 * e.run(e.atoms, count).seconds / len(e.atoms)
                for e, count in zip(timed, steps, strict=True)
            ]
            for _ in range(options.rounds)
        ]
    return [
        {"name": entry.name, "kind": entry.kind, "atoms": len(entry.atoms), "error": error, "costs": times}
        for entry, error, *times in zip(timed, errors, *costs, strict=True)
    ]


def draw(rows: list[dict[str, Any]], file: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for kind, style in STYLES.items():
        points = {row["name"]: (np.median(row["costs"]), row["error"]) for row in rows if row["kind"] == kind}
        if points:
            axes.loglog(*zip(*points.values(), strict=True), linestyle="", label=kind, **style)
        for name, point in points.items():
            axes.annotate(name, point, (7, 0), textcoords="offset points", va="center", color=style["color"])
    axes.margins(0.08, 0.1)
    # Room for the last name.
    axes.set_xlim(right=axes.get_xlim()[1] * (7 if rows[-1]["kind"] == QUOTED else 1.3))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="µs per atom and MD step, one core", ylabel="force MAE on mlearn's Si test set, meV/Å")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small", loc="upper right")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = parser_for_exports(__doc__)
    parser.add_argument("test", type=Path, help="Si_test.xyz of the mlearn set")
    parser.add_argument("--snap", type=Path, help="a folder with LAMMPS's Si_Zuo_JPCA2020.* files")
    parser.add_argument("--mtp", type=Path, help="an MTP that was fitted to mlearn's silicon")
    parser.add_argument(
        "--nep", nargs=2, metavar=("PYTHON", "FILE"), help="with calorine; a NEP fitted to other silicon data"
    )
    parser.add_argument("--mace", help="the Python of an environment that has mace-torch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="only build and check: time few atoms")
    parser.add_argument("--plot", type=Path, default=Path("docs/cost.png"))
    parser.add_argument("--results", type=Path, default=Path("output/cost.json"))
    parser.add_argument("--keep-errors", action="store_true", help="those in the results: only time again")
    parser.add_argument("--redraw", action="store_true", help="run nothing, and read the results")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if not options.redraw:
        options.results.parent.mkdir(parents=True, exist_ok=True)
        options.results.write_text(json.dumps(measure(options), indent=1))
    rows = json.loads(options.results.read_text())
    print(f"{'':<32}{'meV/Å':>8}{'atoms':>8}  µs per atom (range)")
    for row in rows:
        name, costs = row["name"].replace("\n", " "), row["costs"]
        spread = f"{np.median(costs):.4g} ({min(costs):.4g} to {max(costs):.4g})"
        print(f"{name:<32}{row['error']:>8.1f}{row['atoms']:>8}  {spread:<28}{row['kind']}")
    draw(rows, options.plot)


if __name__ == "__main__":
    main()
