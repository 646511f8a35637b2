"""All that a release stored still opens, whole, and gives that release's numbers."""

import importlib.util
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ase.io
import numpy as np
import pytest
from ase.neighborlist import neighbor_list

import mlpot
from tests.release import usage

RECORDS = {
    path.parent: json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("v*/expected.json"))
}
LAMMPS = Path(named).resolve() if (named := os.environ.get("MLPOT_TEST_LAMMPS")) else None
EXTRAS = {"coulomb": "torchpme", "dgl": "dgl", "dispersion": "dftd3"}
# In eV and Å. Absolute, so that large offsets hide nothing, and wide enough for another processor's float32.
TOLERANCES = {
    "energy": 2e-5,
    "energies": 2e-5,
    "forces": 5e-5,
    "stress": 2e-6,
    "charges": 2e-6,
    "uncertainties": 2e-3,
    "positions": 1e-6,
    "cells": 1e-6,
    "momenta": 1e-5,
}


def each(section=None):
    """Runs a test in each release's files: once, or for each entry of a section of its record."""
    if section is None:
        return pytest.mark.parametrize("record", RECORDS, ids=lambda folder: folder.name, indirect=True)
    cases = [
        pytest.param(folder, name, id=f"{folder.name}-{name}")
        for folder, record in RECORDS.items()
        for name in record[section]
    ]
    return pytest.mark.parametrize(("record", "name"), cases, indirect=["record"])


@pytest.fixture
def record(request, tmp_path, monkeypatch):
    """The release's results. The working directory becomes a copy of its files."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "project"))
    return RECORDS[request.param]


def assert_same(found, expected, slack=1):
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=slack * TOLERANCES[name], err_msg=name)


def test_the_first_release_is_among_the_records():
    assert "v0.1.0" in [folder.name for folder in RECORDS]


@each("models")
@pytest.mark.filterwarnings("error:.*has changed since")
def test_model_gives_the_same_numbers_also_once_saved_again(record, name):
    stored, path = record["models"][name], f"models/{name}.mlpot"
    for kind in stored["kinds"]:
        if kind in EXTRAS and importlib.util.find_spec(EXTRAS[kind]) is None:
            pytest.skip(f"needs {EXTRAS[kind]}")
    if stored["names_code"]:
        with pytest.raises(mlpot.MLPotError, match="trust"):
            mlpot.load(path)
    for _ in range(2):
        potential = mlpot.load(path, trust_code=stored["names_code"])
        assert usage.trainable_count(potential) == stored["trainable"]
        assert_same(usage.results(potential, stored["results"]), stored["results"])
        mlpot.save(potential, path := "again.mlpot")


@each()
@pytest.mark.parametrize("config", ["fit.yaml", "config.yaml"], ids=["as_typed", "as_logged"])
def test_checkpoint_resumes_to_the_same_model(record, config):
    assert_same(usage.resumed_training(config), record["training"], slack=20)


@each()
def test_checkpoint_resumes_from_a_logged_config_with_several_files(record):
    """Release 0.1.0 logs a list of files as one string."""
    lines = Path("copper.xyz").read_text().splitlines(keepends=True)
    Path("a.xyz").write_text("".join(lines[: len(lines) // 2]))
    Path("b.xyz").write_text("".join(lines[len(lines) // 2 :]))
    before, after = Path("config.yaml").read_text().split("train: copper.xyz")
    Path("config.yaml").write_text(f"{before}train: '[''a.xyz'', ''b.xyz'']'{after}")
    assert_same(usage.resumed_training("config.yaml"), record["training"], slack=20)


@each()
def test_data_cache_is_used_and_holds_the_same_frames(record):
    # With other frames in the source, the right ones can only come from the cache.
    shutil.copy("copper.xyz", "alloys.xyz")
    path, entry = usage.cache_path("alloys.xyz"), usage.stamped(Path("alloys.h5").read_bytes(), "alloys.xyz")
    path.parent.mkdir()
    path.write_bytes(entry)
    seen = usage.frames_as_seen("alloys.xyz")
    for name, values in record["cache"].items():
        np.testing.assert_allclose(seen[name], values, rtol=1e-6, atol=1e-9, err_msg=name)
    assert path.read_bytes() == entry


@each("md")
def test_md_restarts_to_the_same_trajectory(record, name):
    log = Path("md", name).with_suffix(".csv")
    earlier = log.read_text().splitlines()
    assert_same(usage.run_md(name, usage.MD_STEPS_IN_ALL, restart=True), record["md"][name])
    rows = log.read_text().splitlines()
    assert rows[: len(earlier) - 1] == earlier[:-1]
    assert [row.count(",") for row in rows] == [earlier[0].count(",")] * (len(earlier) + 2)


@each("md")
def test_md_command_line_means_the_same_run(record, name):
    """The defaults of `mlpot md` are not in its parser, so only a run shows them."""
    assert_same(usage.run_md(name, usage.MD_STEPS_IN_ALL, folder="."), record["md"][name])


def as_lammps_calls(style, atoms):
    """The energy and forces, through the members of the object that `pair_style mliap unified` passes."""
    first, second, vectors = neighbor_list("ijD", atoms, 2 * style.rcutfac)
    elements = np.array([style.element_types.index(symbol) for symbol in atoms.symbols], np.intc)
    forces = np.zeros((len(atoms), 3))

    def update_pair_forces(gradients):
        np.add.at(forces, first, gradients[: len(first)])
        np.subtract.at(forces, second, gradients[: len(first)])

    data = SimpleNamespace(
        **dict.fromkeys(["nlistatoms", "natomneigh", "nlocal", "ntotal"], len(atoms)),
        npairs=len(first),
        numneighs=np.bincount(first).astype(np.intc),
        iatoms=np.arange(len(atoms), dtype=np.intc),
        pair_i=first.astype(np.intc),
        pair_j=second.astype(np.intc),
        elems=elements,
        ielems=elements,
        jelems=elements[second],
        rij=vectors,
        update_pair_forces=update_pair_forces,
    )
    style.compute_forces(data)
    return {"energy": data.energy, "forces": forces}


@each("lammps")
@pytest.mark.filterwarnings("ignore:.*does not tell its units", "error:.*eager")
def test_lammps_pickle_loads_and_gives_the_same_forces(record, name):
    with open(name, "rb") as stream:
        style = pickle.load(stream)
    assert_same(as_lammps_calls(style, ase.io.read("start.xyz")), record["lammps"][name])


@each()
def test_lammps_pickle_runs_in_lammps(record):
    if LAMMPS is None:
        pytest.skip("needs LAMMPS: set MLPOT_TEST_LAMMPS to its conda environment, as docs/lammps.md says")
    atoms = ase.io.read("start.xyz")
    ase.io.write("start.data", atoms, format="lammps-data", specorder=["Cu", "Au"], masses=True)
    Path("input").write_text(
        """units metal
        read_data start.data
        pair_style mliap unified network.lammps.pkl 0
        pair_coeff * * Cu Au
        dump forces all custom 1 forces.dump fx fy fz
        dump_modify forces sort id format float %.17g
        run 0
        print "$(pe:%.17g)" file energy.txt
        """
    )
    # LAMMPS's Python borrows this one's packages.
    packages = [Path(mlpot.__file__).parents[1], *(entry for entry in sys.path if "site-packages" in entry)]
    programs = LAMMPS / "bin"
    variables = {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(map(str, packages)),
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm",
    }
    run = subprocess.run(
        [programs / "lmp", "-in", "input", "-log", "none"],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    found = {"energy": np.loadtxt("energy.txt"), "forces": np.loadtxt("forces.dump", skiprows=9)}
    assert_same(found, record["lammps"]["network.lammps.pkl"])
