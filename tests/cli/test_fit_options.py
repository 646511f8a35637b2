"""How `mlpot fit` reads its options and configs, and which settings it speaks up about."""

import json
import warnings
from pathlib import Path

import pytest
import torch

from mlpot.cli.fit import FitCLI
from mlpot.cli.fit_config import parse
from mlpot.errors import InputError
from mlpot.training import PotentialModule, StructureDataModule
from tests.cli.helpers import fit, write_dimers
from tests.helpers import Gaussians, morse_pair, quiet_trainer
from tests.training.helpers import crystals

pytestmark = [
    pytest.mark.usefixtures("among_dimers"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.fixture(scope="module")
def parser():
    return FitCLI(["--data.train", "unread.xyz", "--trainer.logger", "false"]).parser


def parsed(parser, text, *arguments, encoding="utf-8"):
    Path("fit.yaml").write_text(text, encoding)
    return parse(parser, ["--config", "fit.yaml", *arguments])


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--data.train a --data.train b", ["a", "b"]),
        ("--data.train=a --data.train b c --data.train=[d,a]", ["a", "b", "c", "d"]),
        ("--data.train a --data.train+ [bc]*.xyz", ["a", "[bc]*.xyz"]),
        ("--data.train a", "a"),
        ("--data.validation 1 --data.test c --data.validation 2", ["1", "2"]),
        ("--data.test a --data.test b", ["a", "b"]),
        ("--data.test a --data.test null", None),
        ("--model.freeze *_weights --model.freeze readout", ["*_weights", "readout"]),
        ("--model.freeze []", []),
        ("--model.region_tags 1 --model.region_tags [2,3]", [1, 2, 3]),
    ],
)
def test_a_repeated_list_option_adds_to_the_command_and_replaces_the_config(parser, words, expected):
    config = parsed(parser, "data: {train: configured.xyz}", *words.split())
    assert config[words.split()[0].partition("=")[0].removeprefix("--")] == expected


def test_repeated_terms_and_callbacks_add_up(parser):
    terms = [json.dumps([{"function": name, "kind": "pair"}]) for name in ("a.py:f", "b.py:g")]
    words = ["--model.terms", terms[0], f"--model.terms={terms[1]}", "--trainer.callbacks", "ModelCheckpoint"]
    words += ["--trainer.callbacks.dirpath", "kept", "--trainer.callbacks", "LearningRateMonitor"]
    with pytest.warns(UserWarning, match="--model.region is given more than once"):
        config = parsed(parser, "data: {train: a}", *words, "--model.region", "0-3", "--model.region", "5")
    assert [term.function for term in config.model.terms] == ["a.py:f", "b.py:g"]
    first, second = config.trainer.callbacks
    assert first.init_args.dirpath == "kept" and second.class_path.endswith("LearningRateMonitor")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "model: {cutoff: 4}\ndata: {train: a}\nmodel: {compile: false}",
            "fit.yaml, line 3: `model`.*line 1",
        ),
        ("data:\n  train: a\n  'train': b", "line 3: `train`.*line 2"),
        ("model:\n  terms:\n  - params:\n      a: 1\n      a: 2", "line 5: `a`.*line 4"),
        ("model.cutoff: 4\nmodel: {compile: false}", "line 2: `model`.*line 1"),
        ("model: {cutoff: 4}\nmodel.cutoff: 5", "line 2: `model.cutoff`.*line 1"),
        ("model: section.yaml", "section.yaml, line 2: `cutoff`"),
    ],
)
def test_a_repeated_key_is_refused_with_its_lines(parser, text, message):
    Path("section.yaml").write_text("cutoff: 4\ncutoff: 5\n")
    with pytest.raises(InputError, match=message):
        parsed(parser, text)


def test_merged_keys_times_and_home_folders(parser, monkeypatch):
    monkeypatch.setenv("HOME", "/somewhere")
    text = """# lengths in Å
output: ~/a.mlpot
ckpt_path: ~/a.ckpt
data: {train: [~/a.xyz, b~.xyz], cache: ~/cache, test: ~}
model:
  start_from: ~/b.mlpot
  terms:
    - &first {function: ~/a.py:f, kind: pair, cutoff: 3, params: {table: ~/t, small: 1e-3}}
    - {<<: *first, cutoff: 4}
model.cutoff: 5
trainer:
  max_time: 1:00:00:00
  default_root_dir: ~/runs
  logger: {class_path: CSVLogger, init_args: {save_dir: ~/logs}}
"""
    config = parsed(parser, text, encoding="utf-8-sig")
    assert config.trainer.max_time == "1:00:00:00" and config.data.test is None
    first, second = config.model.terms
    assert first.params == second.params == {"table": "/somewhere/t", "small": 0.001}
    assert (first.cutoff, second.cutoff, config.model.cutoff) == (3, 4, 5)
    paths = [config.output, config.ckpt_path, config.data.train[0], config.data.cache, first.function]
    paths += [
        config.model.start_from,
        config.trainer.default_root_dir,
        config.trainer.logger.init_args.save_dir,
    ]
    assert all(str(path).startswith("/somewhere/") for path in paths) and config.data.train[1] == "b~.xyz"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_config_in_another_encoding_is_named(parser, encoding):
    with pytest.raises(InputError, match="fit.yaml is not UTF-8 text"):
        parsed(parser, "# lengths in Å\ndata: {train: a}", encoding=encoding)
    Path("fit.yaml").rename("section.yaml")
    with pytest.raises(InputError, match="section.yaml is not UTF-8 text"):
        parsed(parser, "model: section.yaml")


def test_precisions_that_cannot_work_are_refused(capsys):
    assert fit("--trainer.precision", "transformer-engine") == 1
    assert "error: trainer.precision transformer-engine cannot work" in capsys.readouterr().err
    for precision in ("bf16-true", "16-true"):
        with pytest.raises(InputError, match=f"{precision} cannot work"):
            quiet_trainer(precision=precision).fit(PotentialModule(), StructureDataModule("train.xyz"))


def told(module, data, checkpoint=None, steps=1):
    """The warnings of a run, and its trainer."""
    trainer = quiet_trainer(max_steps=steps)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, StructureDataModule(data), ckpt_path=checkpoint)
    return "\n".join(str(each.message) for each in caught), trainer


@pytest.mark.parametrize(
    ("options", "finding"),
    [
        ({"cutoff": 0.1}, "0.1 Å is too short for LocalNetwork to learn from these data: no atom has a"),
        # Copper's neighbors are 2.55 Å away.
        ({"cutoff": 2.7}, "100% of the atoms have no neighbor within 2.16 Å"),
        ({"cutoff": 3.5}, None),
        ({"potential": Gaussians(2.0) + morse_pair()}, "2 Å is too short for Gaussians"),
    ],
)
def test_a_cutoff_that_reaches_no_neighbors(options, finding):
    text, _ = told(PotentialModule(compile=False, **options), crystals(3.6, 3.6, 3.6))
    assert finding in text if finding else "too short" not in text


def test_resuming_on_other_data_warns_and_forgets_the_best_weights_for_the_old():
    def resumed(data, checkpoint="first.ckpt"):
        module = PotentialModule(compile=False)
        return told(module, data, checkpoint, steps=4)[0], module.potential.readout

    told(PotentialModule(compile=False), "train.xyz", steps=2)[1].save_checkpoint("first.ckpt")
    Path("train.xyz").rename("moved.xyz")
    assert "other data" not in resumed("moved.xyz")[0]
    write_dimers("more.xyz", count=14)
    assert "other data (11 frames with 22 atoms; now 13 frames with 26 atoms)" in resumed("more.xyz")[0]
    write_dimers("longer.xyz", first=0.8)
    text, weights = resumed("longer.xyz")
    assert "as many, but not the same" in text

    stored = torch.load("first.ckpt", weights_only=True)
    stored["callbacks"]["WeightAveraging"]["losses"] = [1e-9, 1e-9]
    torch.save(stored, "fitted_well.ckpt")
    assert torch.equal(resumed("longer.xyz", "fitted_well.ckpt")[1], weights)
