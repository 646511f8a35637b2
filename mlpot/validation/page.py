"""A report as one HTML page that needs no other file."""

import base64
import io
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from mlpot.validation.report import Report
from mlpot.validation.subject import Check, Curve

# The title, and those of the axes.
_PLOTS = {
    "dimers": ("Dimers", "distance (Å)", "energy above free atoms (eV)"),
    "volume": ("Energy against volume", "volume over the relaxed one", "energy above free atoms (eV/atom)"),
    "phonons": ("Phonons", "", "frequency (THz)"),
    "frequencies": ("Vibrations", "mode", "frequency (1/cm)"),
    "hot": ("Hot MD", "time (ps)", "potential energy gained (eV/atom)"),
    "conservation": ("MD at constant energy", "time (ps)", "total energy gained (meV/atom)"),
    "rdf": ("Radial distribution", "distance (Å)", "g(r)"),
    "displacement": ("Mean square displacement", "time (ps)", "Å²"),
}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 66em;
       margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse }
th, td { padding: .25em .8em; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
.numbers :is(th, td):not(:first-child, :last-child) { text-align: right; font-variant-numeric: tabular-nums }
.checks td:nth-child(2) { white-space: nowrap }
.passed { color: #1a7f37 } .failed { color: #c62828; font-weight: bold } .skipped { color: #8a6d00 }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26em, 100%), 1fr)); gap: 1em }
img { width: 100% }
"""


def page_of(report: Report, figures: Sequence[Figure] = ()) -> str:
    """The other `figures` come before the report's own."""
    checks = "".join(map(_row, report.checks))
    properties = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>\n"
        for index, row in enumerate(report.rows())
        for tag in ["td" if index else "th"]
    )
    drawn = [name for name in _PLOTS if any(curve.plot == name for curve in report.curves)]
    images = "".join(map(_image, [*figures, *(_figure(report, name) for name in drawn)]))
    title = escape(f"Validation of {report.title}")
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>\n"
        f'<p class="{"passed" if report.ok else "failed"}">{escape(report.verdict)}.</p>\n'
        f'<h2>Checks</h2>\n<table class="checks">\n{checks}</table>\n'
        f'<h2>Properties</h2>\n<table class="numbers">\n{properties}</table>\n'
        + "".join(f"<p>Note: {escape(note)}.</p>\n" for note in report.notes)
        + f"<h2>Plots</h2>\n{'<p>The reference is dashed, or in rings.</p>' * bool(report.reference_curves)}"
        f'<div class="plots">\n{images}</div>\n</html>\n'
    )


def _row(check: Check) -> str:
    remedy = f".<br><i>To mend it, {escape(check.remedy)}.</i>" * bool(check.remedy)
    cells = f"<td>{escape(check.name)}</td><td>{escape(check.finding)}{remedy}</td>"
    return f'<tr><td class="{check.status}">{check.status}</td>{cells}</tr>\n'


def _image(figure: Figure) -> str:
    figure.savefig(stream := io.BytesIO(), format="png", dpi=150)
    source = f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"
    return f'<img alt="{escape(figure.axes[0].get_title())}" src="{source}">\n'


def _figure(report: Report, name: str) -> Figure:
    figure = Figure((5.2, 3.7), layout="constrained")
    axes, (title, across, up) = figure.subplots(), _PLOTS[name]
    own, others = (
        [c for c in curves if c.plot == name] for curves in (report.curves, report.reference_curves)
    )
    colors = {curve.label: f"C{index}" for index, curve in enumerate(own)}
    is_spectrum = name == "frequencies"
    style: dict[str, Any]
    for curve in own:
        style = {"ls": "", "marker": "."} if is_spectrum else {"lw": 1.5}
        axes.plot(*_broken(curve), color=colors[curve.label], **style)[0].set_label(curve.label)
    for curve in others:
        style = {"ls": "", "marker": "o", "mfc": "none"} if is_spectrum else {"ls": (0, (3, 3)), "lw": 1}
        axes.plot(*_broken(curve), color=colors.get(curve.label) if curve.label else "k", **style)
    axes.set(title=title, xlabel=across, ylabel=up)
    if any(colors):
        axes.legend(fontsize="small", ncols=1 + len(colors) // 5)
    if name in ("dimers", "volume"):
        _show_well(axes, own, is_dimer=name == "dimers")
    if name == "phonons":
        places, labels = zip(*_joined(report.ticks), strict=True)
        axes.set(xticks=places, xticklabels=labels, xlim=(places[0], places[-1]))
    if is_spectrum:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    return figure


def _broken(curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    """With no line across a jump of the phonons' path, where two points share a place."""
    jumps = np.flatnonzero(np.diff(curve.x) == 0) + 1
    return np.insert(curve.x, jumps, curve.x[jumps]), np.insert(curve.y, jumps, np.nan, axis=0)


def _joined(ticks: Sequence[tuple[float, str]]) -> list[tuple[float, str]]:
    """Where a path jumps, two points share a place."""
    labels: dict[float, list[str]] = {}
    for place, label in ticks:
        labels.setdefault(round(place, 6), []).append(label)
    return [(place, "|".join(names)) for place, names in labels.items()]


def _show_well(axes: Any, curves: Sequence[Curve], *, is_dimer: bool) -> None:
    """And not the wall or a hole, which are orders of magnitude larger."""
    depths, barriers = [], []
    for curve in curves:
        energies = curve.y[np.isfinite(curve.y)]
        # Past any hole, from which it rises, and down the wall.
        falls = np.flatnonzero(np.diff(energies) < 0)
        outside = energies[falls[0] if len(falls) else -1 :]
        bottom = np.flatnonzero(np.diff(outside, append=np.inf) >= 0)[0]
        depths.append(-outside.min())
        barriers.append(outside[bottom:].max())
    depth = max(depths) if max(depths) > 1e-4 else 1.0
    axes.set_ylim(-1.2 * depth, max(0.6 * depth, 1.2 * max(barriers)))
    if is_dimer:
        changing = (curve.x[1:][abs(np.diff(curve.y)) > 0.001 * depth] for curve in curves)
        axes.set_xlim(0, 1.25 * max(each.max(initial=1) for each in changing))
    else:
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter("{x:g}")
