"""`mlpot fit`, a LightningCLI."""

import logging
import sys
from pathlib import Path
from typing import Any, Literal

import pytorch_lightning as pl
from jsonargparse import Namespace
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from mlpot.cli.fit_config import PARSER_MODE, config_files, parse
from mlpot.cli.options import printing_log
from mlpot.serving import metrics
from mlpot.training import StructureDataModule
from mlpot.training.configured import ConfiguredModule
from mlpot.training.launching import Job, new_trainer, trainer_defaults
from mlpot.training.reference_energies import offsets_in
from mlpot.training.workflow import train, without_noise
from mlpot.wrapping.base import WrappedFunction


class FitCLI(LightningCLI):
    def __init__(self, arguments: list[str]) -> None:
        super().__init__(
            ConfiguredModule,
            StructureDataModule,
            args=arguments,
            run=False,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            save_config_callback=None,
            parser_kwargs={
                "prog": "mlpot fit",
                "description": "Train a potential on labelled structures.",
                "parser_mode": PARSER_MODE,
            },
            trainer_defaults=trainer_defaults(),
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--output", type=str, default="model.mlpot", help="Where to save the trained model."
        )
        parser.add_argument(
            "--preset",
            type=Literal["tiny", "fast", "accurate", "none"] | None,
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
        self.config: Namespace = parse(parser, args)
        # Before a random seed is drawn, which a requeued job would draw anew.
        self.job = Job(self.config_text(), Path(self.config.output))

    def config_text(self) -> str:
        return self.parser.dump(self.config, skip_none=False)

    def instantiate_trainer(self, **kwargs: Any) -> pl.Trainer:
        return new_trainer(**self.config_init.trainer)


def run(arguments: list[str]) -> None:
    logging.getLogger("pytorch_lightning.utilities.rank_zero").addFilter(_is_no_tip)
    with without_noise():
        cli = FitCLI(arguments)
        module, data, config = cli.model, cli.datamodule, cli.config
        settings = config.ckpt_path, config.trust_code, cli.config_text(), list(config_files(config))
        with printing_log("mlpot.training", lambda: cli.trainer.is_global_zero):
            train(cli.trainer, module, data, config.output, cli.job, *settings)
    if not cli.trainer.is_global_zero:
        return
    sys.stderr.flush()
    splits = {
        title: data.samples_of(name, module.potential)[part]
        for name in data.splits()
        for title, part in data.parts_of(name).items()
    }
    print(f"\n{metrics.format_table(metrics.error_rows(module.potential, splits))}\n")
    for term in module.potential.terms:
        if isinstance(term, WrappedFunction) and term.trainable:
            print(f"Fitted {term.extra_repr()}")
    if (offsets := offsets_in(module.potential)) is not None:
        print(f"Fitted the offsets {offsets.extra_repr()}")
    print(f"Saved the model to {Path(config.output)}")


def _is_no_tip(record: logging.LogRecord) -> bool:
    return "Tip:" not in record.getMessage()
