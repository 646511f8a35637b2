"""How the error has fallen with the labels, as lines of text and as a plot."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from mlpot.files import write_atomically
from mlpot.learning.record import Round


def line_of(index: int, found: Round, seconds: float) -> str:
    errors = {"on the new frames before training": found.new_error, "held out": found.held_out_error}
    parts = [
        f"{float(f'{1000 * error:.3g}'):g} meV/Å {where}"
        for where, error in errors.items()
        if error is not None
    ]
    line = f"Round {index}, {seconds // 60:.0f}:{int(seconds % 60):02}: {found.labels:,} labels"
    line += f"; force RMSE {', '.join(parts)}" * bool(parts)
    return line + f"; stopped early: {', '.join(found.incomplete)}" * bool(found.incomplete)


def figure_of(rounds: Sequence[Round]) -> Figure:
    figure = Figure((5.2, 3.7), layout="constrained")
    axes = figure.subplots()
    # A round's new frames judge the model that had the labels before it.
    series = {
        "held-out frames": [(each.labels, each.held_out_error) for each in rounds],
        "the frames picked next": [(a.labels, b.new_error) for a, b in zip(rounds, rounds[1:], strict=False)],
    }
    for label, points in series.items():
        if known := [(count, 1000 * error) for count, error in points if error]:
            axes.semilogy(*zip(*known, strict=True), "o-", label=label)
            axes.legend()
    axes.set(title="Learning", xlabel="labels", ylabel="force RMSE (meV/Å)")
    for set_formatter in (axes.yaxis.set_major_formatter, axes.yaxis.set_minor_formatter):
        set_formatter(FormatStrFormatter("%g"))
    axes.grid(alpha=0.3, which="both")
    return figure


def write_plot(rounds: Sequence[Round], path: Path) -> None:
    figure_of(rounds).savefig(stream := io.BytesIO(), format="png", dpi=150)
    write_atomically(path, stream.getvalue())
