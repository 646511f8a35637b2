"""`mlpot fit` loses neither an earlier result, nor an input, nor its own training."""

import errno
import json
import re
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

import mlpot
from mlpot.training import workflow
from tests.cli.helpers import callback, fit
from tests.helpers import files_up_to

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("among_dimers"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

PAIR = """import numpy as np
from decay_helper import RATE

def energy(r, depth=1.0, table=None):
    return depth * np.exp(-RATE * r)
"""


class Failure(pl.Callback):
    def __init__(self, kind: str):
        self.kind = kind

    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == 2:
            raise MemoryError if self.kind == "memory" else OSError(errno.ENOSPC, "No space left on device")


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_second_run_in_the_same_folders_keeps_all_of_the_first(capsys):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": ".", "name": "logs", "version": "same"}}
    assert fit("--trainer.logger", json.dumps(logger)) == 0
    first = contents()
    assert "is kept as" not in capsys.readouterr().err
    assert fit("--trainer.logger", json.dumps(logger), steps=4) == 0
    second, printed = contents(), capsys.readouterr().err
    logs = [f"logs/same/{name}" for name in ("checkpoints/latest.ckpt", "config.yaml", "metrics.csv")]
    assert sorted(name for name in second if ".bak" in name) == [f"{n}.bak1" for n in (*logs, "model.mlpot")]
    for name in (*logs, "model.mlpot"):
        assert second[f"{name}.bak1"] == first[name] != second[name]
        assert f"{name}.bak1" in printed
    assert mlpot.load("model.mlpot").calibration() is not None


def test_a_stopped_run_keeps_the_earlier_model_and_its_own_config(capsys):
    Path("model.mlpot").write_text("earlier")
    Path("config.yaml").write_text(config := "trainer: {logger: false}  # so logs go right here\n")
    assert fit("-c", "config.yaml", *callback("tests.training.helpers.Mishap", step=2, kind="SIGTERM")) == 1
    assert "kept as model.mlpot.bak1" in capsys.readouterr().err
    assert [path.read_text() for path in Path().glob("*.bak*")] == ["earlier"]
    assert mlpot.load("model.mlpot").elements == (1,)
    assert (
        Path("config.yaml").read_text() == config and "max_steps: 3" in Path("config.full.yaml").read_text()
    )


@pytest.mark.parametrize(
    ("source", "outputs"),
    [
        ("--config fit.yaml", ["fit.yaml", "model.yaml", "pair.py", "decay_helper.py", "table.txt"]),
        ("--model.start_from start.mlpot --trust-code", ["pair.py", "table.txt"]),
    ],
)
def test_no_input_is_taken_for_the_output(tmp_path, monkeypatch, capsys, source, outputs):
    monkeypatch.setitem(sys.modules, "decay_helper", None)
    monkeypatch.delitem(sys.modules, "decay_helper")
    term = {"function": "pair.py:energy", "kind": "pair", "cutoff": 3.0, "params": {"table": "table.txt"}}
    files = {"pair.py": PAIR, "decay_helper.py": "RATE = 2.0\n", "table.txt": "1 2\n"}
    files |= {"fit.yaml": "model: model.yaml\n", "model.yaml": json.dumps({"terms": [term]})}
    for name, text in files.items():
        Path(name).write_text(text)
    mlpot.save(mlpot.wrap_pair("pair.py:energy", 3.0, params=term["params"]), "start.mlpot")
    for name in outputs:
        assert fit(*source.split(), "--output", str(tmp_path / name)) == 1
        assert f"{name}: it is also an input" in capsys.readouterr().err
        assert Path(name).read_text() == files[name]


def test_training_goes_on_without_checkpoints_and_logs(monkeypatch, capsys):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert fit("--output", "expected.mlpot") == 0
    monkeypatch.setattr("csv.DictWriter.writerows", full)
    with files_up_to(Path("expected.mlpot").stat().st_size):
        assert fit() == 0
    printed = capsys.readouterr().err
    assert len(re.findall(r"cannot write the checkpoint .*version_1/checkpoints/latest\.ckpt", printed)) == 1
    assert len(re.findall(r"cannot write .*version_1/metrics\.csv: No space left", printed)) == 1
    assert Path("model.mlpot").read_bytes() == Path("expected.mlpot").read_bytes()
    assert not list(Path("lightning_logs/version_1/checkpoints").iterdir())


def test_a_failure_in_a_callback_leaves_the_best_model_so_far(capsys):
    with files_up_to(400_000):
        assert fit(*callback("ModelCheckpoint", dirpath="kept", every_n_train_steps=2, filename="best")) == 1
    assert re.search(r"kept/best\.ckpt'\nSaved the best model so far, of step 2", capsys.readouterr().err)
    assert fit(*callback("tests.cli.test_fit_outputs.Failure", kind="disk"), "--output", "disk.mlpot") == 1
    assert re.search(r"No space left.*version_1\n.*to disk.mlpot\nTo resume", capsys.readouterr().err)
    with pytest.raises(MemoryError) as caught:
        fit(*callback("tests.cli.test_fit_outputs.Failure", kind="memory"), "--output", "memory.mlpot")
    assert "to memory.mlpot" in caught.value.__notes__[0]
    assert torch.equal(mlpot.load("disk.mlpot").readout, mlpot.load("memory.mlpot").readout)


def test_a_model_that_does_not_fit_on_its_disk_goes_to_another(monkeypatch, capsys):
    write = workflow.write_atomically

    def only_in_the_cache(path, content, **options):
        if "cache" not in Path(path).parts:
            raise OSError(errno.EDQUOT, "Disk quota exceeded", str(path))
        write(path, content, **options)

    Path("model.mlpot").write_text("earlier")
    monkeypatch.setattr(workflow, "write_atomically", only_in_the_cache)
    assert fit() == 1
    told = re.search(r"write model.mlpot: Disk quota.*\nSaved the model to (\S+)", capsys.readouterr().err)
    assert mlpot.load(told[1]).calibration() is not None
    assert Path("model.mlpot").read_text() == "earlier"
