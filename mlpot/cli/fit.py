"""`mlpot fit`, a LightningCLI."""

import inspect
import logging
import pickle
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from jsonargparse import Namespace
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from mlpot import evaluation
from mlpot.errors import InputError
from mlpot.files import require_output
from mlpot.legacy.base import WrappedFunction
from mlpot.legacy.pair import wrap_pair
from mlpot.legacy.site import wrap_site
from mlpot.legacy.wrap import wrap
from mlpot.potential import Potential, Sum
from mlpot.store import describe, save
from mlpot.training import PotentialModule, StructureDataModule
from mlpot.training.progress import progress_callbacks


@dataclass
class Term:
    """A NumPy function as a term of the model.

    Args:
        function: "file.py:name", relative to the working directory, or "package.module:name". It may
            name an ASE calculator or its class.
        kind: "pair" for mlpot.wrap_pair, "site" for mlpot.wrap_site, or "structure" for mlpot.wrap.
        cutoff: In Å. A structure function takes one only if it is a sum over pairs.
        shift: Shift a pair energy to zero at the cutoff.
        params: Values for the function's keyword arguments.
        trainable: Which of them to fit. The others stay frozen.
        units: The function's units of energy and length.
        returns: "energy,forces" or "energy,gradient", where it returns such a pair.
        bind: What to fill a structure function's arguments with, where their names do not tell.
    """

    function: str
    kind: Literal["pair", "site", "structure"]
    cutoff: float | None = None
    shift: bool = False
    params: dict[str, Any] = field(default_factory=dict)
    trainable: list[str] = field(default_factory=list)
    units: list[str | float] = field(default_factory=lambda: ["eV", "Angstrom"])
    returns: str | None = None
    bind: dict[str, str] = field(default_factory=dict)

    def build(self) -> Potential:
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
    """

    def __init__(self, terms: list[Term] | None = None, preset: str = "fast", **kwargs: Any) -> None:
        if preset == "none" and not terms:
            raise InputError("with --preset none there is no network, so model.terms must name a function")
        baseline = Sum([term.build() for term in terms]) if terms else None
        super().__init__(baseline, None if preset == "none" else preset, **kwargs)


class FitCLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--output", type=str, default="model.mlpot", help="Where to save the trained model."
        )
        parser.add_argument(
            "--preset",
            type=Literal["fast", "accurate", "none"],
            default="fast",
            help="The network; none fits model.terms alone.",
        )
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint to resume from, with the options that wrote it.",
        )
        parser.link_arguments("preset", "model.preset")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # Lightning's own warns whenever arguments are passed to it, as a subcommand's have to be.
        self.config: Namespace = parser.parse_args(args)

    def before_instantiate_classes(self) -> None:
        trainer = self.config.trainer
        if trainer.enable_progress_bar is not False:
            self.trainer_defaults["callbacks"] = progress_callbacks(trainer.callbacks)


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
            args=arguments,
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
                "num_sanity_val_steps": 0,
                "enable_model_summary": False,
            },
        )
        _fit(cli)
    except MisconfigurationException as error:
        raise InputError(str(error)) from error


def _fit(cli: FitCLI) -> None:
    module, data, output = cli.model, cli.datamodule, Path(cli.config.output)
    checkpoint = cli.config.ckpt_path
    require_output(output, inputs=[*data._input_files(), *filter(None, [checkpoint])])
    if hasattr(module, "potential"):
        # What cannot be saved is refused now, not after the training.
        describe(module.potential, output.resolve().parent)
    if checkpoint is not None:
        _require_checkpoint(checkpoint)
    cli.trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    if not cli.trainer.is_global_zero:
        return
    save(module.potential, output)
    sys.stderr.flush()
    splits = {name: data._samples_of(name, module.potential) for name in data._names()}
    rows = evaluation.error_rows(module.potential, splits)
    print(f"\n{evaluation.format_table(rows)}\n")
    for term in module.potential.terms:
        if isinstance(term, WrappedFunction) and term._trainable:
            print(f"Fitted {term.extra_repr()}")
    print(f"Saved the model to {output}")


def _require_checkpoint(path: str) -> None:
    if not Path(path).is_file():
        raise InputError(f"cannot find the checkpoint {path}")
    try:
        torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise InputError(
            f"{path} is not a checkpoint, is damaged, or holds pickled objects, which are never loaded"
        ) from error
