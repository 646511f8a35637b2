"""A program, config or command line that was written for a release keeps working. Additions are free."""

import importlib.util
import json
import pkgutil
from importlib import import_module
from pathlib import Path

import ase.io
import pytest

import mlpot
from tests.release import surface

HERE = Path(__file__).parent
RECORDS = {path.parent.name: json.loads(path.read_text()) for path in sorted(HERE.glob("v*/surface.json"))}
each_release = pytest.mark.parametrize("record", RECORDS.values(), ids=list(RECORDS))
needs_dgl = pytest.mark.skipif(importlib.util.find_spec("dgl") is None, reason="needs dgl")


@each_release
@pytest.mark.parametrize("dgl", [False, pytest.param(True, marks=needs_dgl)], ids=["core", "dgl"])
def test_names_and_signatures(record, dgl):
    breaks = []
    for module, names in record["all"].items():
        if ("dgl" in module) == dgl:
            breaks += [
                f"{module}.__all__ lacks {name}" for name in {*names} - {*import_module(module).__all__}
            ]
    for path, old in record["code"].items():
        if ("dgl" in path) == dgl:
            new = surface.describe(pkgutil.resolve_name(path), old.get("members", ()))
            breaks += [f"{path}: {text}" for text in surface.code_breaks(old, new)]
    assert not breaks


def test_subpackages_are_attributes_of_the_package():
    assert {"func", "terms", "testing", "training", "uncertainty", "__version__"} <= set(dir(mlpot))


@each_release
def test_commands_and_flags(record):
    breaks = [
        f"mlpot {name}: {text}"
        for name, old in record["commands"].items()
        for text in surface.command_breaks(old, surface.arguments_of(name))
    ]
    assert not breaks


@each_release
def test_config_keys_and_their_defaults(record):
    config = surface.fit_config()
    assert {key: config.get(key, "<gone>") for key in record["config"]} == record["config"]


@pytest.mark.parametrize(("preset", "compile"), [("fast", "auto"), ("accurate", True), ("none", False)])
def test_config_takes_the_documented_values(preset, compile):
    terms = [{"function": "file.py:name", "kind": kind} for kind in ("pair", "site", "structure")]
    terms += [
        {"function": path, "kind": "potential"}
        for path in ("mlpot.terms:Coulomb", "mlpot.terms:Dispersion", "mlpot.adapters.dgl:DGLPotential")
    ]
    line = (
        f"--preset {preset} --model.compile {str(compile).lower()} --trust-code --model.freeze *_weights b "
        "--data.units Hartree,Bohr --model.region 0-8,12 --model.region_tags [1,2]"
    )
    config = surface.printed_config(*line.split(), "--model.terms", json.dumps(terms))
    model, data = config["model"], config["data"]
    assert [{key: term[key] for key in ("function", "kind")} for term in model["terms"]] == terms
    assert (config["preset"], model["compile"], config["trust_code"]) == (preset, compile, True)
    assert (model["freeze"], model["region"], model["region_tags"]) == (["*_weights", "b"], "0-8,12", [1, 2])
    assert data["units"] == "Hartree,Bohr"


def test_documented_attributes_of_objects(monkeypatch):
    """These are set on instances, or belong to classes that have no public name."""
    monkeypatch.chdir(HERE / "v0.1.0")
    atoms = ase.io.read("start.xyz")
    pair = mlpot.wrap_pair("force_field.py:morse", 4.0, params={"depth": 0.4}, trainable=["depth"])
    assert (pair.cutoff, pair.elements, pair.params["depth"]) == (4.0, None, pytest.approx(0.4))
    assert mlpot.Subset(pair, tags=1).potential is pair
    assert mlpot.training.PotentialModule(pair).potential is pair
    assert (pair + pair).terms == (pair, pair)
    stop = mlpot.training.TrainingStopped("stopped", 3, Path("latest.ckpt"))
    assert (stop.model_step, stop.checkpoint) == (3, Path("latest.ckpt"))
    neighbors = mlpot.Batch.from_atoms(atoms, 4.0).neighborhood(4.0)
    assert neighbors.vectors.shape[:2] == neighbors.distances.shape == neighbors.mask.shape
    assert neighbors.indices.shape == neighbors.mask.shape
    report = mlpot.check(pair, atoms, compile=False)
    assert (report.ok, report.route, len(report.terms)) == (True, "eager", 1)
    others = "name reason force_error stress_error cutoff_jump seconds_per_call notes"
    assert [name for name in others.split() if not hasattr(report, name)] == []


@needs_dgl
def test_dgl_potential_shares_its_module():
    from mlpot.adapters.dgl import DGLPotential
    from tests.release.inputs.graph_model import Messages

    module = Messages(2)
    fields = {"ndata": {"kind": "types"}, "edata": {"d": "distances[:, None]"}, "elements": ["Cu", "Au"]}
    assert DGLPotential(module, 4.0, **fields).module is module


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, False),
        (lambda a=0, b=1, c=2: 0, False),
        (lambda a, *, c=2: 0, True),
        (lambda a, renamed=1, *, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, /, b=1, *, c=2: 0, True),
        (lambda a, b=5, *, c=2: 0, True),
        (lambda a, b=1, *, c: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_which_signatures_count_as_breaks(later, breaks):
    old = surface.describe(lambda a, b=1, *, c=2: 0)
    assert any(surface.code_breaks(old, surface.describe(later))) == breaks


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        ({"--kind": {"choices": ["a", "b", "c"], "nargs": "+"}, "--new": {}}, False),
        ({"--renamed": {}}, True),
        ({"--kind": {"choices": ["a"]}}, True),
        ({"--kind": {"default": "'b'"}}, True),
        ({"--kind": {"nargs": 2}}, True),
        ({"--kind": {}, "--new": {"required": True}}, True),
    ],
)
def test_which_flags_count_as_breaks(later, breaks):
    facts = {"nargs": None, "choices": ["a", "b"], "default": "'a'", "required": False}
    new = {"positional": [], "flags": {flag: facts | changes for flag, changes in later.items()}}
    assert any(surface.command_breaks({"positional": [], "flags": {"--kind": facts}}, new)) == breaks
