"""`mlpot.evaluate`: a potential's errors on labelled frames, and the labels that look wrong."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

from ase import Atoms

from mlpot.core.placement import placed_copy
from mlpot.core.store import Model, potential_from
from mlpot.data.labelled import Frames, labelled
from mlpot.data.options import ReadOptions
from mlpot.data.reading import iterate, source_files
from mlpot.data.sources import Source, paths_or_atoms
from mlpot.data.survey import Survey
from mlpot.errors import InputError
from mlpot.files import StrPath, files_named_in, require_output
from mlpot.networks.base import featured_term
from mlpot.serving import metrics
from mlpot.serving.samples import LazySamples
from mlpot.uncertainty.suspects import find_suspects, format_suspects


class Errors(dict[str, Any]):
    """What `mlpot.evaluate` found. It prints as a table, in meV.

    It is a dictionary of the overall errors, which are also its attributes: `frames`, the count, and
    `energy_mae` and `energy_rmse` in eV/atom, `forces_mae` and `forces_rmse` in eV/Å, and `stress_mae` and
    `stress_rmse` in eV/Å³. A quantity that has no labels is left out.

    Attributes:
        overall: Those same numbers.
        config_types: Such a dictionary for each `config_type` in the frames' `info`.
        suspects: The frames whose labels look wrong, worst first, each with `place`, `label` and `reason`.
    """

    def __init__(self, comparisons: Sequence[metrics.Comparison], as_json: bool) -> None:
        self.overall, self.suspects = metrics.errors(comparisons), find_suspects(comparisons)
        self.config_types, self._as_json = metrics.errors_by_group(comparisons), as_json
        super().__init__(self.overall)
        vars(self).update(self.overall)

    def __repr__(self) -> str:
        if self._as_json:
            report = {"units": metrics.UNITS, "overall": self.overall, "config_types": self.config_types}
            return json.dumps(report | {"suspects": [each.to_json() for each in self.suspects]}, indent=2)
        table = metrics.format_table([*self.config_types.items(), ("overall", self.overall)])
        return f"{table}\n\n{format_suspects(self.suspects)}"


def evaluate(
    potential: Model,
    frames: Source,
    *,
    plot: StrPath | None = None,
    json: bool = False,
    device: str | None = None,
    trust_code: bool = False,
    energy_key: str | None = None,
    forces_key: str | None = None,
    stress_key: str | None = None,
    units: str | Sequence[str | float] | None = None,
    stress_unit: str | None = None,
    elements: str | Sequence[str] | None = None,
    format: str | None = None,
) -> Errors:
    """Compare a potential with the labels of some frames, as `mlpot evaluate` does.

    The keywords from `energy_key` on are those of `mlpot.read`.

    Args:
        potential: A `Potential`, or the path of a saved one.
        frames: Labelled `Atoms`, one or many, or whatever paths `mlpot.read` takes.
        plot: A .png, .pdf or .svg file for a parity plot. An earlier one is kept beside it.
        json: Let the result print as JSON, in eV and Å.
        device: "cpu" or "cuda". By default where the potential is, and cpu for a file.
        trust_code: Allow a saved model to run the Python code that it names.

    Returns:
        The MAE and RMSE of the energy per atom, and of the components of the forces and the stress.
    """
    options = ReadOptions(energy_key, forces_key, stress_key, units, stress_unit, elements, format)
    if not (items := paths_or_atoms(frames, "frames", options)):
        raise InputError("there are no frames")
    files = [] if isinstance(items[0], Atoms) else items
    if plot:
        require_output(plot, [*files_named_in(potential), *(files and source_files(files))])
        metrics.plot_format(plot)
    model = placed_copy(potential_from(potential, trust_code), device)
    samples = LazySamples(_read(files, options) if files else Frames.numbered(items, "the list"), model)
    calibration = None if (network := featured_term(model)) is None else network.calibration()
    comparisons = list(metrics.compare_samples(model, samples, calibration))
    if plot:
        metrics.write_parity_plot(comparisons, plot)
    return Errors(comparisons, json)


def _read(files: list[StrPath], options: ReadOptions) -> Frames:
    """With a warning of whatever looks wrong in the files as a whole."""
    survey = Survey()
    frames = Frames.held(labelled(iterate(files, options, survey), ", ".join(map(str, files))))
    for message in survey.warnings():
        warnings.warn(message, stacklevel=3)
    return frames
