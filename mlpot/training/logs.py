"""A run's folder of logs, written so that it replaces no earlier run's and a full disk stops no training."""

import itertools
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loggers import CSVLogger

from mlpot.files import write_atomically

_METRICS = "metrics.csv"


class MetricsLog(CSVLogger):
    """Lightning's default logger, but one that gives up with a warning where that would raise."""

    _has_failed = False

    @classmethod
    def in_new_folder(cls, root: str) -> "MetricsLog":
        """The folder is made at once, since the jobs of an array may all find the same number free."""
        first = cls(root)
        for version in itertools.count(int(first.version)):
            with suppress(FileExistsError):
                Path(first.root_dir, f"version_{version}").mkdir(parents=True)
                break
        return cls(root, version=version)

    def log_metrics(self, *arguments: Any, **keywords: Any) -> None:
        if not self._has_failed:
            super().log_metrics(*arguments, **keywords)

    def save(self) -> None:
        try:
            if not self._has_failed:
                super().save()
        except OSError as error:
            self._has_failed = True
            path = Path(self.log_dir, _METRICS)
            warnings.warn(f"cannot write {path}: {error.strerror}. Training goes on unlogged", stacklevel=1)


def begin_logs(trainer: pl.Trainer, folder: Path, config: str, inputs: Sequence[Path]) -> None:
    """Write the run's whole `config`, if any, into its `log_folder`. For the first rank, before `fit`.

    With no logger, or with one of a fixed version, the folder is also that of earlier runs.
    """
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger) and (earlier := Path(logger.log_dir, _METRICS)).is_file():
            # Lightning deletes what it finds under this name.
            write_atomically(earlier, b"", keep_earlier=True)
    path = folder / "config.yaml"
    if path.resolve() in {source.resolve() for source in inputs}:
        path = path.with_name("config.full.yaml")
    if config:
        write_atomically(path, config.encode(), keep_earlier=True)


def log_folder(trainer: pl.Trainer) -> Path:
    """Once the ranks have joined, all must call this."""
    return Path(trainer.log_dir or trainer.default_root_dir)
