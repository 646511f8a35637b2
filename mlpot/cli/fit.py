"""`mlpot fit`, a LightningCLI."""

import inspect
import json
import logging
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import torch
from jsonargparse import Namespace
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from mlpot import evaluation
from mlpot.errors import InputError, MLPotError
from mlpot.files import require_output
from mlpot.legacy.base import WrappedFunction
from mlpot.legacy.pair import wrap_pair
from mlpot.legacy.site import wrap_site
from mlpot.legacy.wrap import wrap
from mlpot.networks.base import featured_term
from mlpot.potential import Potential, Sum
from mlpot.references import find_code
from mlpot.store import describe, load, save
from mlpot.training import PotentialModule, StructureDataModule, TrainingStopped
from mlpot.training.cadence import LatestCheckpoint, StepCadence
from mlpot.training.checkpoints import read_checkpoint
from mlpot.training.fine_tuning import last_network
from mlpot.training.presets import preset_named
from mlpot.training.progress import progress_callbacks
from mlpot.training.stopping import handling_signals
from mlpot.uncertainty.calibration import calibrate

_LIST_OPTIONS = ("--data.train", "--data.validation", "--data.test", "--model.freeze")


@dataclass
class Term:
    """A NumPy function, or a ready potential, as a term of the model.

    Args:
        function: "file.py:name", relative to the working directory, or "package.module:name". It may
            name an ASE calculator or its class.
        kind: "pair" for mlpot.wrap_pair, "site" for mlpot.wrap_site, or "structure" for mlpot.wrap.
            Or "potential", for a subclass of mlpot.Potential or a function that returns one, which is
            called with `params`.
        cutoff: In Å. A structure function takes one only if it is a sum over pairs.
        shift: Shift a pair energy to zero at the cutoff.
        params: Values for the function's keyword arguments.
        trainable: Which of them to fit. The others stay frozen.
        units: The function's units of energy and length.
        returns: "energy,forces" or "energy,gradient", where it returns such a pair.
        bind: What to fill a structure function's arguments with, where their names do not tell.
    """

    function: str
    kind: Literal["pair", "site", "structure", "potential"]
    cutoff: float | None = None
    shift: bool = False
    params: dict[str, Any] = field(default_factory=dict)
    trainable: list[str] = field(default_factory=list)
    units: list[str | float] = field(default_factory=lambda: ["eV", "Angstrom"])
    returns: str | None = None
    bind: dict[str, str] = field(default_factory=dict)

    def build(self) -> Potential:
        return self._constructed() if self.kind == "potential" else self._wrapped()

    def _constructed(self) -> Potential:
        plain = Term(self.function, self.kind, params=self.params)
        for name in (name for name, value in vars(self).items() if value != getattr(plain, name)):
            raise InputError(f"term {self.function}: {name} does not apply to `kind: potential`; use params")
        constructor = find_code(self.function)[0]
        try:
            inspect.signature(constructor).bind(**self.params)
        except TypeError as error:
            raise InputError(f"term {self.function} cannot be called with its params: {error}") from error
        potential = constructor(**self.params)
        if not isinstance(potential, Potential):
            raise InputError(f"term {self.function} gives a {type(potential).__name__}, not a Potential")
        return potential

    def _wrapped(self) -> Potential:
        wrapper: Any = {"pair": wrap_pair, "site": wrap_site, "structure": wrap}[self.kind]
        options = {
            name: value for name, value in vars(self).items() if value and name not in ("function", "kind")
        }
        for name in options.keys() - inspect.signature(wrapper).parameters.keys():
            raise InputError(f"term {self.function}: {name} does not apply to `kind: {self.kind}`")
        return wrapper(self.function, **options | {"cutoff": self.cutoff})


class ConfiguredModule(PotentialModule):
    """The model: wrapped functions, plus the preset's network to learn what they miss.

    Args:
        terms: NumPy functions to add to the network.
        start_from: A saved model to fine-tune. A preset adds a network only if it has none.
    """

    def __init__(
        self,
        terms: list[Term] | None = None,
        preset: str | None = None,
        start_from: str | None = None,
        trust_code: bool = False,
        **kwargs: Any,
    ) -> None:
        parts = [term.build() for term in terms or ()]
        if start_from is not None:
            parts.append(load(start_from, trust_code=trust_code))
            if (network := last_network(parts[-1])) is not None:
                if preset not in (None, "none") and not isinstance(network, preset_named(preset).network):
                    raise InputError(f"the network in {start_from} is not that of --preset {preset}")
                if kwargs.get("cutoff") not in (None, network.cutoff):
                    raise InputError(
                        f"the network in {start_from} must keep its cutoff of {network.cutoff:g} Å"
                    )
                preset = None
        elif preset is None:
            preset = "fast"
        if preset == "none" and not parts:
            raise InputError("with --preset none there is no network, so model.terms must name a function")
        baseline = Sum(parts) if len(parts) > 1 else next(iter(parts), None)
        super().__init__(baseline, None if preset == "none" else preset, **kwargs)


class FitCLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--output", type=str, default="model.mlpot", help="Where to save the trained model."
        )
        parser.add_argument(
            "--preset",
            type=Literal["fast", "accurate", "none"] | None,
            help="The network: fast, unless model.start_from is given. none fits model.terms alone.",
        )
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint to resume from, with the options that wrote it.",
        )
        parser.add_argument(
            "--trust-code",
            dest="trust_code",
            action="store_true",
            help="Allow model.start_from or the checkpoint to name Python code.",
        )
        parser.link_arguments("preset", "model.preset")
        parser.link_arguments("trust_code", "model.trust_code")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # Lightning's own warns whenever arguments are passed to it, as a subcommand's have to be.
        self.config: Namespace = parser.parse_args(args)

    def before_instantiate_classes(self) -> None:
        trainer = self.config.trainer
        callbacks = [] if trainer.enable_progress_bar is False else progress_callbacks(trainer.callbacks)
        if trainer.check_val_every_n_epoch is None and trainer.val_check_interval is None:
            callbacks.append(StepCadence())
        elif trainer.check_val_every_n_epoch is None and isinstance(trainer.val_check_interval, float):
            # Lightning takes a share of an epoch only along with a count of epochs.
            trainer.check_val_every_n_epoch = 1
        if trainer.enable_checkpointing is not False and not trainer.barebones:
            callbacks.append(LatestCheckpoint())
        self.trainer_defaults["callbacks"] = callbacks


def _with_lists(arguments: list[str]) -> list[str]:
    """The words after an option that takes several, as the one list that the parser wants."""
    joined, rest = [], arguments
    while rest:
        option, *rest = rest
        joined.append(option)
        values = (
            list(takewhile(lambda word: not word.startswith("-"), rest)) if option in _LIST_OPTIONS else []
        )
        if len(values) > 1 or (option == "--model.freeze" and values and not values[0].startswith("[")):
            joined.append(json.dumps(values, ensure_ascii=False))
            rest = rest[len(values) :]
    return joined


def run(arguments: list[str]) -> None:
    # Advice on loader workers and logging intervals does not apply to small batches held in memory.
    for noise in (
        ".*does not have many workers",
        ".*smaller than the logging interval",
        ".*LeafSpec",
        ".*tensorboardX",
    ):
        warnings.filterwarnings("ignore", noise)
    logging.getLogger("pytorch_lightning.utilities.rank_zero").addFilter(
        lambda record: "Tip:" not in record.getMessage()
    )
    try:
        cli = FitCLI(
            ConfiguredModule,
            StructureDataModule,
            args=_with_lists(arguments),
            run=False,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            save_config_kwargs={"overwrite": True},
            parser_kwargs={"prog": "mlpot fit", "description": "Train a potential on labelled structures."},
            trainer_defaults={
                # Not "auto", which picks Apple's MPS, where there is no float64 for the positions.
                "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
                "devices": 1,
                "check_val_every_n_epoch": None,
                "num_sanity_val_steps": 0,
                "enable_model_summary": False,
            },
        )
        with _printing_log(cli):
            _fit(cli)
    except MisconfigurationException as error:
        raise InputError(str(error)) from error


@contextmanager
def _printing_log(cli: FitCLI) -> Iterator[None]:
    logger, handler = logging.getLogger("mlpot.training"), logging.StreamHandler(sys.stdout)
    handler.addFilter(lambda _: cli.trainer.is_global_zero)
    level, propagates = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates


def _fit(cli: FitCLI) -> None:
    module, data, output = cli.model, cli.datamodule, Path(cli.config.output)
    checkpoint = cli.config.ckpt_path
    require_output(
        output, inputs=[*data._input_files(), *filter(None, [checkpoint, cli.config.model.start_from])]
    )
    if hasattr(module, "potential"):
        # What cannot be saved is refused now, not after the training.
        describe(module.potential, output.resolve().parent)
    if checkpoint is not None:
        read_checkpoint(checkpoint, trust_code=cli.config.trust_code)

    def interrupt(number: int, frame: Any) -> None:
        # The module takes the signals while it trains. After that, only the saving is left, and must go on.
        if not module._has_started:
            raise KeyboardInterrupt

    with handling_signals(interrupt):
        try:
            cli.trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        except TrainingStopped as stop:
            # Other ranks leave quietly: were one to fail, its launcher would kill the first as it saves.
            if cli.trainer.is_global_zero:
                raise MLPotError(_salvage(stop, module.potential, data, output)) from stop
        except SystemExit as error:
            # Lightning's answer to a KeyboardInterrupt.
            raise MLPotError(f"interrupted; {output} was not written") from error
        if not cli.trainer.is_global_zero:
            return
        _save(module.potential, data, output)
    sys.stderr.flush()
    splits = {name: data._samples_of(name, module.potential) for name in data._names()}
    rows = evaluation.error_rows(module.potential, splits)
    print(f"\n{evaluation.format_table(rows)}\n")
    for term in module.potential.terms:
        if isinstance(term, WrappedFunction) and term._trainable:
            print(f"Fitted {term.extra_repr()}")
    print(f"Saved the model to {output}")


def _save(potential: Potential, data: StructureDataModule, output: Path) -> None:
    """First without the uncertainty, so that a kill in the seconds which that takes loses no training."""
    save(potential, output)
    if featured_term(potential) is not None:
        try:
            calibrated = calibrate(potential, data)
        except MLPotError as error:
            warnings.warn(f"the model has no uncertainty: {error}", stacklevel=1)
        else:
            save(calibrated, output)


def _salvage(stop: TrainingStopped, potential: Potential, data: StructureDataModule, output: Path) -> str:
    """Save what is worth saving, and return the words that say where it is."""
    lines = [str(stop), f"There are no trained weights yet, so {output} was not written."]
    if stop.model_step:
        _save(potential, data, output)
        lines[1] = f"Saved the best model so far, of step {stop.model_step}, to {output}"
    if stop.checkpoint is not None:
        lines.append(f"To resume, repeat the command with --ckpt_path {shlex.quote(str(stop.checkpoint))}")
    return "\n".join(lines)
