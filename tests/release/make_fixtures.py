"""Store one file of every kind with a release's own code, and record its results and its public surface.

    python tests/release/make_fixtures.py CHECKOUT

CHECKOUT holds the release's source. The files go to a new folder here, named after its version.
"""

import argparse
import contextlib
import json
import os
import pkgutil
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import ase.io
import numpy as np
import safetensors
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

HERE = Path(__file__).resolve().parent
COPPER, GOLD = 29, 79
# The one private name that is needed: no public call makes a network this small.
KINDS = "mlpot.store:_REGISTERED"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    checkout = parser.parse_args().checkout.resolve()
    sys.path[:0] = [str(checkout)]
    # The release has a package of this name too.
    import_module("tests").__path__ = [str(HERE.parent)]
    target = HERE / f"v{import_module('mlpot').__version__}"
    if target.exists():
        parser.error(f"{target} exists, and a release's files are never made again")
    # Stored files hold absolute paths, so they are made in a folder whose name says nothing.
    with tempfile.TemporaryDirectory(prefix="mlpot-") as scratch:
        os.environ["MLPOT_CACHE"] = f"{scratch}/kernels"
        folder = shutil.copytree(HERE / "inputs", f"{scratch}/project")
        with contextlib.chdir(folder):
            make_all()
        for name, module in sys.modules.items():
            if name.split(".")[0] in ("mlpot", "calculators"):
                assert Path(module.__file__).is_relative_to(checkout), f"{name} is from {module.__file__}"
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    print(f"Wrote {target}")


def make_all():
    from tests.release import surface, usage

    torch.manual_seed(0)
    write_structures()
    Path("models").mkdir()
    write_built_models()
    write_trained_models(usage)
    expected = {
        "models": model_results(usage),
        "lammps": write_pickles(usage),
        "cache": write_cache(usage),
        "md": write_md_runs(usage),
    }
    expected["training"] = usage.resumed_training("config.yaml")
    shutil.rmtree("lightning_logs")
    Path("resumed.mlpot").unlink()
    write_json("expected.json", expected)
    write_json("surface.json", surface.record())


def write_json(name, sections):
    """With a line for each entry of each section."""
    blocks = [
        f' "{section}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n }"
        for section, entries in sections.items()
    ]
    Path(name).write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def structure(seed, gold):
    """Eight atoms in a skewed cell, of which the first four are tagged."""
    random = np.random.default_rng(seed)
    atoms = bulk("Cu", cubic=True, a=3.6 + 0.05 * gold).repeat((2, 1, 1))
    atoms.numbers[[1, 6, 7][:gold]] = GOLD
    # Lower triangular, as LAMMPS has it.
    atoms.set_cell(atoms.cell @ (np.eye(3) + np.tril(random.normal(0, 0.02, (3, 3)))), scale_atoms=True)
    atoms.positions += random.normal(0, 0.08, (len(atoms), 3))
    atoms.set_tags([1] * 4 + [0] * 4)
    charges = random.normal(0, 0.3, len(atoms))
    atoms.set_initial_charges(charges - charges.mean())
    return atoms


def labelled(atoms):
    """By EMT, with zeros of energy as far from a model's as those of DFT are."""
    atoms.calc = EMT()
    energy = atoms.get_potential_energy() - 1.5 * atoms.numbers.sum()
    atoms.calc = SinglePointCalculator(
        atoms, energy=energy, forces=atoms.get_forces(), stress=atoms.get_stress()
    )
    return atoms


def write_structures():
    start = structure(100, gold=2)
    # One pair within the networks' repulsive core.
    start.positions[2] += 0.2 * (start.positions[0] - start.positions[2])
    ase.io.write("start.xyz", start)
    ase.io.write("copper.xyz", [labelled(structure(seed, gold=0)) for seed in range(10)])
    alloys = [structure(seed, gold=1 + seed % 3) for seed in range(12)]
    for index, atoms in enumerate(alloys):
        atoms.info |= {"field": 0.1 * index, "config_weight": 1 + index % 2, "config_type": "alloy"}
        atoms.arrays["coupling"] = np.linspace(-1, 1, len(atoms)) ** (1 + index % 2)
    ase.io.write("alloys.xyz", [labelled(atoms) for atoms in alloys])


def shaken(potential):
    """So that no stored number is what its constructor gives, and one that is not read back shows."""
    with torch.no_grad():
        for tensor in potential.state_dict().values():
            if tensor.is_floating_point():
                size = tensor.square().mean().sqrt()
                tensor += 0.1 * (size if size else 1) * torch.randn_like(tensor)
    return potential


def write_built_models():
    import mlpot
    from mlpot.adapters.dgl import DGLPotential
    from mlpot.terms import Coulomb, Dispersion

    classes = {kind: pkgutil.resolve_name(path) for kind, path in pkgutil.resolve_name(KINDS).items()}
    # Code is stored by its module if it was imported, and otherwise by its file.
    sys.path.append(os.getcwd())
    code = import_module("force_field")
    both = [COPPER, GOLD]
    local = {"cutoff": 4.0, "radial": 3, "degree": 4, "channels": 3, "hidden": 6}
    passing = {"cutoff": 3.5, "radial": 3, "width": 4, "channels": 3, "hidden": 5, "layers": 2}

    def network(kind, elements=both, **settings):
        model = classes[kind](elements, **(passing if "passing" in kind else local) | settings)
        # An untrained network's readout is all but zero.
        model.readout.data *= 10
        return shaken(model)

    def pair(**options):
        return shaken(mlpot.wrap_pair("force_field.py:morse", 4.5, params={"depth": 0.4}, **options))

    def region(kind):
        return mlpot.Subset(network(kind, electrostatic_cutoff=6.0), tags=1)

    tables = {"strengths": np.linspace(0, 3, GOLD + 1), "powers": [0.5, -1.0, 2.0]}
    graph = {"ndata": {"kind": "types"}, "edata": {"d": "distances[:, None]"}, "elements": ["Au", "Cu"]}
    models = {
        "coulomb": Coulomb({"Cu": -0.2, "Au": 0.6}),
        "coulomb_initial": Coulomb(accuracy=1e-5),
        "coulomb_learned": shaken(Coulomb("learned", elements=["Cu", "Au"], charge_cutoff=3.5)),
        "custom": shaken(code.Density(4.0, widths=(0.7, 1.5, 3.0))),
        "dgl": shaken(DGLPotential("graph_model.py:Messages", 4.0, params={"width": 4}, **graph)),
        "dispersion": Dispersion("PBE", "d3zero"),
        "embedded_local_network": region("embedded_local_network"),
        "embedded_message_passing_network": region("embedded_message_passing_network"),
        "local_network": network("local_network"),
        "local_network_five_elements": network("local_network", [13, 28, 47, *both], degree=3).double(),
        "message_passing_network": network("message_passing_network"),
        "nested_subset": mlpot.Subset(
            mlpot.Subset(network("local_network") + pair(), "4,0-2", weight=-0.5), [3], invert=True
        ),
        "offsets": shaken(classes["offsets"](both)),
        "subset": mlpot.Subset(pair(trainable=["depth"]), [5, 0, 1, 2], weight=2.0),
        "sum": network("local_network")
        + pair()
        + shaken(code.Density(3.0))
        + shaken(classes["offsets"](both)),
        "wrapped_calculator": mlpot.wrap(code.Calculator, params={"sigma": 2.3, "epsilon": 0.2, "rc": 5.0}),
        "wrapped_own_forces": mlpot.wrap(code.spring, returns="energy,forces", units=("Hartree", "nm")),
        "wrapped_pair": pair(trainable=["depth"], shift=True),
        "wrapped_pair_tables": shaken(
            mlpot.wrap_pair(code.by_element, 4.0, params=tables, trainable=["powers"])
        ),
        "wrapped_pair_sum": shaken(
            mlpot.wrap("force_field.py:all_pairs", cutoff=4.0, params={"height": 3.0}, trainable=["height"])
        ),
        "wrapped_site": shaken(
            mlpot.wrap_site("force_field.py:embedding", 4.0, params={"strength": 2.0}, trainable=["strength"])
        ),
        "wrapped_structure": shaken(
            mlpot.wrap(
                "force_field.py:waves",
                params={"amplitude": 4.0},
                trainable=["amplitude"],
                units=("kcal/mol", "Bohr"),
                bind={"where": "positions"},
            )
        ),
    }
    for name, potential in models.items():
        mlpot.save(potential, f"models/{name}.mlpot")


def write_trained_models(usage):
    """The run on copper alone leaves the checkpoint, since the optimizer's state grows with the elements."""
    usage.command("fit", "--config", "fit.yaml", "--output", "copper.mlpot")
    shutil.move("lightning_logs/version_0/checkpoints/latest.ckpt", ".")
    shutil.move("lightning_logs/version_0/config.yaml", ".")
    Path("copper.mlpot").unlink()

    alloys = ["fit", "--config", "fit.yaml", "--data.train", "alloys.xyz", "--trainer.max_steps", 30]
    usage.command(*alloys, "--output", "models/fitted.mlpot")
    tuning = [*alloys, "--model.start_from", "models/local_network.mlpot"]
    usage.command(*tuning, "--model.terms", "[]", "--output", "models/calibrated.mlpot")
    in_region = ["--model.region_tags", 1, "--model.electrostatic_cutoff", 6]
    usage.command(*tuning, *in_region, "--output", "models/fitted_region.mlpot")


def model_results(usage):
    import mlpot

    found = {}
    for path in sorted(Path("models").iterdir()):
        with safetensors.safe_open(path, "np") as stored:
            description = stored.metadata()["mlpot"]
        kinds = [
            kind for kind in [*pkgutil.resolve_name(KINDS), "custom"] if f'"kind": "{kind}"' in description
        ]
        names_code = '"code": {' in description
        potential = mlpot.load(path, trust_code=names_code)
        found[path.stem] = {
            "kinds": kinds,
            "names_code": names_code,
            "trainable": usage.trainable_count(potential),
            "results": usage.results(potential),
        }
    missing = set(pkgutil.resolve_name(KINDS)).difference(*(model["kinds"] for model in found.values()))
    assert not missing, f"add a model for each of {missing}"
    assert "uncertainties" in found["calibrated"]["results"].keys() & found["fitted"]["results"].keys()
    assert {"offsets", "wrapped_pair"} <= set(found["fitted_region"]["kinds"])
    return found


def write_pickles(usage):
    """The energy and forces are those of ASE's calculator for the same model."""
    import mlpot

    network = ["models/calibrated.mlpot", "--dtype", "float64"]
    usage.command("lammps", *network, "--output", "network.lammps.pkl")
    function = ["force_field.py:morse", "--kind", "pair", "--cutoff", 4.5, "--param", "depth=0.5"]
    usage.command("lammps", *function, "--elements", "Cu", "Au", "--output", "morse.lammps.pkl")
    models = {"network.lammps.pkl": network[0], "morse.lammps.pkl": "morse.lammps.pkl.mlpot"}
    return {
        name: usage.results(mlpot.load(model, trust_code=True).double(), ["energy", "forces"])
        for name, model in models.items()
    }


def write_cache(usage):
    seen, path = usage.frames_as_seen("alloys.xyz"), usage.cache_path("alloys.xyz")
    entry = path.read_bytes()
    assert usage.stamped(entry, "alloys.xyz") == entry, "this release stamps its entries in another way"
    path.rename("alloys.h5")
    shutil.rmtree("cache")
    return seen


def write_md_runs(usage):
    """What is expected is the release's own continuation of a copy."""
    for name in usage.MD_RUNS:
        usage.run_md(name, usage.MD_STEPS_STORED)
    for plot in Path("md").glob("*.png"):
        plot.unlink()
    shutil.copytree("md", "continued")
    found = {
        name: usage.run_md(name, usage.MD_STEPS_IN_ALL, "continued", restart=True) for name in usage.MD_RUNS
    }
    shutil.rmtree("continued")
    return found


if __name__ == "__main__":
    main()
