"""The potential and the structures that a workflow is given. Torch is imported only once they are loaded."""

import hashlib
import inspect
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import mlpot
from mlpot.errors import InputError
from mlpot.files import files_named_in

if TYPE_CHECKING:
    from mlpot.data.structures import Frame


@dataclass
class Inputs:
    """`mlpot.predict` describes each. The first two become lists."""

    potential: Any
    structures: Any = ()
    trust_code: bool = False
    kind: Literal["structure", "pair", "site"] | None = None
    cutoff: float | Literal["auto"] | None = None
    shift: bool = False
    units: Sequence[str | float] | None = None
    returns: str | None = None
    param: Any = ()
    bind: Any = ()
    dtype: Any = None
    device: Any = None
    compile: Any = "auto"
    data_units: Any = None
    elements: Any = None
    format: str | None = None

    def __post_init__(self) -> None:
        from mlpot.data.options import ReadOptions
        from mlpot.data.sources import paths_or_atoms

        models = self.potential if isinstance(self.potential, list | tuple) else [self.potential]
        self.potential = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in models]
        self._reading = ReadOptions(units=self.data_units, elements=self.elements, format=self.format)
        self.structures = paths_or_atoms(self.structures, "frames", self._reading)

    def frames(self) -> Iterator["Frame"]:
        """Copies without their old results, read anew at each call."""
        from mlpot.data.structures import unlabelled_frames

        try:
            yield from unlabelled_frames(self.structures, self._reading)
        except InputError as error:
            # --units is a wrapped function's.
            message = str(error).replace("the units option", "--data-units").replace('units="', '"')
            raise InputError(message) from error

    def files(self) -> list[str | Path]:
        """The models, Python files, parameters' files and structures named, which no output may replace."""
        from mlpot.data.sources import source_files

        names = [name for name in self.potential if isinstance(name, str)]
        paths = [each for each in self.structures if isinstance(each, str | os.PathLike)]
        code = [name if is_model(name) else name.rpartition(":")[0] for name in names]
        return [*code, *files_named_in(dict(self.param)), *(source_files(paths) if paths else ())]

    def identity(self) -> list[str] | None:
        """The same for the same models, or functions and settings, wherever their files are."""
        if not all(isinstance(name, str) for name in self.potential):
            return None
        settings = json.dumps([self.kind or "structure", self._wrapping()], sort_keys=True, default=str)
        return [
            hashlib.sha256(Path(name).read_bytes()).hexdigest()
            if is_model(name)
            else f"{name.rpartition(':')[2]} {settings}"
            for name in self.potential
        ]

    def calculator(self) -> "mlpot.MLPotCalculator":
        """Of one potential, or of a committee. One that is given as a calculator keeps its kernels."""
        if len(self.potential) == 1 and isinstance(self.potential[0], mlpot.MLPotCalculator):
            if self.device or self.dtype or self.compile != "auto" or self.kind or self._wrapping():
                raise InputError(
                    "an MLPotCalculator holds its own settings: give them to it, or give its potential"
                )
            return self.potential[0]
        return mlpot.MLPotCalculator([self._placed(each) for each in self.potential], compile=self.compile)

    def only_potential(self) -> "mlpot.Potential":
        if len(self.potential) != 1:
            raise InputError(
                f"expected one potential, not {len(self.potential)}: a committee has no use here. "
                "Potentials add with +"
            )
        return self._placed(self.potential[0])

    def _placed(self, model: Any) -> "mlpot.Potential":
        from mlpot.core.placement import placed_copy

        potential = self._loaded(model)
        return placed_copy(potential, self.device, self.dtype) if self.device or self.dtype else potential

    def _loaded(self, model: Any) -> "mlpot.Potential":
        from mlpot.core.references import find_code
        from mlpot.core.store import potential_from
        from mlpot.wrapping.ase_calculators import is_calculator

        settings = self._wrapping()
        if isinstance(model, str) and Path(model).suffix == ".py":
            raise InputError(f"name the function too, as in {model}:energy")
        is_name = isinstance(model, str) and not is_model(model)
        code = find_code(model)[0] if is_name else model
        if isinstance(code, mlpot.Potential | mlpot.MLPotCalculator):
            model, is_name = code, False
        elif not (self.kind or self.bind or is_calculator(code)) and _needs_no_arguments(code):
            model, is_name = _made_by(code, settings.pop("params", {})), False
        if isinstance(model, mlpot.MLPotCalculator) and len(model.evaluator.members) == 1:
            model = model.evaluator.members[0]
        is_code = not isinstance(model, mlpot.Potential) and (callable(model) or is_calculator(model))
        if not (is_name or is_code):
            if isinstance(model, str | mlpot.Potential) and (settings or self.kind):
                raise InputError(
                    "a saved model holds its own settings, so it takes none of a function's options. "
                    "The units of the structures' file are --data-units"
                )
            return potential_from(model, self.trust_code)
        wrapper: Any = {"pair": mlpot.wrap_pair, "site": mlpot.wrap_site}.get(self.kind or "", mlpot.wrap)
        for setting in settings.keys() - inspect.signature(wrapper).parameters.keys():
            raise InputError(f"--{setting} does not apply to --kind {self.kind}")
        return wrapper(model, **settings | {"cutoff": self.cutoff})

    def _wrapping(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("units", "returns", "cutoff", "shift")}
        given |= {"params": dict(self.param), "bind": dict(self.bind)}
        return {setting: value for setting, value in given.items() if value}


def _needs_no_arguments(code: Any) -> bool:
    """Such a function or class is no energy, and is taken to make a calculator."""
    from mlpot.wrapping.binding import names_coordinates

    try:
        arguments = inspect.signature(code).parameters.values()
    except (TypeError, ValueError):
        return False
    optional = (each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in arguments)
    return all(optional) and not any(names_coordinates(each.name) for each in arguments)


def _made_by(maker: Any, params: dict[str, Any]) -> Any:
    name = getattr(maker, "__name__", repr(maker))
    try:
        made = maker(**params)
    except Exception as error:
        raise InputError(f"calling {name} raised {type(error).__name__}: {error}") from error
    if not (callable(made) or hasattr(made, "get_potential_energy")):
        advice = f". Name its method, as in {name}.energy" * hasattr(made, "energy")
        raise InputError(f"{name} returns {made!r:.80}, which is no ASE calculator or Potential{advice}")
    return made


def is_model(name: str) -> bool:
    return ":" not in name or Path(name).is_file()
