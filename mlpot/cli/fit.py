"""`mlpot fit`, a LightningCLI."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import pytorch_lightning as pl
import torch
from jsonargparse import Namespace
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins.environments import ClusterEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from mlpot.cli.fit_config import PARSER_MODE, config_files, parse
from mlpot.errors import InputError
from mlpot.files import files_named_in
from mlpot.serving import metrics
from mlpot.simulation.outputs import require_no_code
from mlpot.training import StructureDataModule
from mlpot.training.cadence import LatestCheckpoint, StepCadence
from mlpot.training.configured import ConfiguredModule
from mlpot.training.launching import (
    Job,
    cluster_environment,
    current_launch,
    require_counts,
    without_slurm_detection,
)
from mlpot.training.logs import MetricsLog
from mlpot.training.module import require_precision
from mlpot.training.progress import progress_callbacks
from mlpot.training.workflow import train_and_save
from mlpot.uncertainty.calibration import calibrate
from mlpot.wrapping.base import WrappedFunction

_NOISE = (
    # Advice on loader workers and logging intervals does not apply to small batches held in memory.
    ".*does not have many workers",
    ".*smaller than the logging interval",
    ".*LeafSpec",
    ".*tensorboardX",
    # mlpot sees to these itself.
    ".*sync_dist=True",
    ".*`srun` command is available",
    "Experiment logs directory",
)


class FitCLI(LightningCLI):
    def __init__(self, arguments: list[str]) -> None:
        self._launch = launch = current_launch()
        self._environment = cluster_environment(launch)
        with without_slurm_detection():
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
                trainer_defaults={
                    # Not "auto", which picks Apple's MPS, where there is no float64 for the positions.
                    "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
                    "devices": launch.per_node if launch else 1,
                    "num_nodes": launch.nodes if launch else 1,
                    "check_val_every_n_epoch": None,
                    "num_sanity_val_steps": 0,
                    "enable_model_summary": False,
                },
            )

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
        self.config: Namespace = parse(parser, args)
        # Before a random seed is drawn, which a requeued job would draw anew.
        self.job = Job(self.config_text(), Path(self.config.output))

    def config_text(self) -> str:
        return self.parser.dump(self.config, skip_none=False)

    def before_instantiate_classes(self) -> None:
        trainer = self.config.trainer
        require_precision(trainer.precision)
        if self._launch and str(trainer.devices) in ("auto", "-1"):
            trainer.devices = self._launch.per_node
        callbacks = [] if trainer.enable_progress_bar is False else progress_callbacks(trainer.callbacks)
        if trainer.check_val_every_n_epoch is None and trainer.val_check_interval is None:
            callbacks.append(StepCadence())
        elif trainer.check_val_every_n_epoch is None and isinstance(trainer.val_check_interval, float):
            # Lightning takes a share of an epoch only along with a count of epochs.
            trainer.check_val_every_n_epoch = 1
        if trainer.enable_checkpointing is not False and not trainer.barebones:
            callbacks.append(LatestCheckpoint())
        self.trainer_defaults["callbacks"] = callbacks

    def instantiate_trainer(self, **kwargs: Any) -> pl.Trainer:
        given = self.config_init.trainer.plugins or []
        plugins = given if isinstance(given, list) else [given]
        if self._environment and not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
            kwargs["plugins"] = [*plugins, self._environment]
        trainer = super().instantiate_trainer(**kwargs)
        require_counts(trainer, self._launch)
        is_default = self.config.trainer.logger in (None, True) and isinstance(trainer.logger, CSVLogger)
        if is_default and trainer.is_global_zero:
            trainer.logger = MetricsLog.in_new_folder(trainer.default_root_dir)
        return trainer


def run(arguments: list[str]) -> None:
    for noise in _NOISE:
        warnings.filterwarnings("ignore", noise)
    logging.getLogger("pytorch_lightning.utilities.rank_zero").addFilter(
        lambda record: "Tip:" not in record.getMessage()
    )
    try:
        cli = FitCLI(arguments)
        with without_slurm_detection(), _printing_log(cli.trainer):
            _fit(cli)
    except MisconfigurationException as error:
        raise InputError(str(error)) from error


@contextmanager
def _printing_log(trainer: pl.Trainer) -> Iterator[None]:
    logger, handler = logging.getLogger("mlpot.training"), logging.StreamHandler(sys.stdout)
    handler.addFilter(lambda _: trainer.is_global_zero)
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
    module, data, config = cli.model, cli.datamodule, cli.config
    require_no_code(config.output)
    named = [config.model.start_from, *(term.params for term in config.model.terms or ())]
    train_and_save(
        cli.trainer,
        module,
        data,
        Path(config.output),
        calibrate,
        job=cli.job,
        config=cli.config_text(),
        checkpoint=None if config.ckpt_path is None else Path(config.ckpt_path),
        trust_code=config.trust_code,
        inputs=[*config_files(config), *files_named_in(named)],
    )
    if not cli.trainer.is_global_zero:
        return
    sys.stderr.flush()
    splits = {name: data.samples_of(name, module.potential) for name in data.splits()}
    rows = metrics.error_rows(module.potential, splits)
    print(f"\n{metrics.format_table(rows)}\n")
    for term in module.potential.terms:
        if isinstance(term, WrappedFunction) and term.trainable:
            print(f"Fitted {term.extra_repr()}")
    print(f"Saved the model to {Path(config.output)}")
