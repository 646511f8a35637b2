"""What `mlpot md` says of a run that leaves physics, and of its speed."""

import json
import re
import warnings
from types import SimpleNamespace

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.cluster import Icosahedron

import mlpot
from mlpot.networks.base import TrainingRange
from mlpot.simulation.md import speed, surroundings
from mlpot.simulation.md.surroundings import SurroundingsWatch
from tests.helpers import ETHANOL_TRAIN, network
from tests.simulation.md_helpers import argon, log, md, on

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("workspace"),
    pytest.mark.filterwarnings("ignore:.*does not vanish"),
]

# Copper's 12, 6 and 24 neighbors lie within 4.8 Å.
COPPER = TrainingRange(density=(0.084, 0.087), neighbors=(42, 42), cutoff=4.8, fixes_pressure=True)


@pytest.fixture(autouse=True)
def searching_at_every_step(monkeypatch):
    """In place of as often as the clock allows."""
    monkeypatch.setattr(surroundings, "_TIME_SHARE", np.inf)


def departures(start, *changes, ranges=(), cutoff=np.inf):
    atoms = start.copy()
    watch = SurroundingsWatch(atoms, cutoff, ranges, moves_cell=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step, change in enumerate([lambda _: None, *changes]):
            change(atoms)
            watch.look(step, 0.0, thoroughly=True)
    assert [str(each.message) for each in caught] == list(watch.found.values())
    return " ".join(watch.found.values())


def scaled(factor):
    return lambda atoms: atoms.set_cell(atoms.cell * factor ** (1 / 3), scale_atoms=True)


def moved(indices, shift):
    return lambda atoms: np.add.at(atoms.positions, indices, shift)


def copper():
    return bulk("Cu", cubic=True).repeat(3)


def slab():
    return fcc111("Cu", (3, 3, 4), vacuum=10, periodic=True)


def gas(formula, count=27):
    """At random, so that some of its molecules touch."""
    atoms, random = Atoms(cell=[25, 25, 25], pbc=True), np.random.default_rng(1)
    for place in 4 * np.indices((6, 6, 6)).reshape(3, -1).T[random.choice(216, count, replace=False)]:
        one = molecule(formula) if len(Atoms(formula)) > 1 else Atoms(formula)
        atoms += Atoms(one.numbers, one.positions + place)
    return atoms


def onto_a_grid(atoms):
    """Each of a gas's 27 molecules whole, and far from the others."""
    molecules = atoms.positions.reshape(27, -1, 3)
    molecules += 25 / 3 * np.indices((3, 3, 3)).reshape(3, -1).T[:, None] - molecules[:, :1]


def filling(atoms):
    heights = atoms.positions[:, 2]
    heights[:] = np.argsort(np.argsort(heights)) * atoms.cell[2, 2] / len(atoms)


def test_a_run_that_leaves_its_start_is_told_how():
    assert "density has gone from 8.97 to 2.99 g/cm³" in departures(copper(), scaled(3))
    assert "density has gone from 8.97 to 19.9 g/cm³" in departures(copper(), scaled(0.45))
    assert re.search("by step 2 .* 2 pieces .* atom 35 ", departures(slab(), *[moved(35, [0, 0, 3])] * 3))
    assert "2 pieces" in departures(Icosahedron("Ar", 2, latticeconstant=5.3), moved(5, [20, 0, 0]))
    assert "2 pieces" in departures(molecule("CH3CH2OH"), moved([2, 3], [-5, 0, 0]))
    assert "filled its vacuum of 20 Å" in departures(
        fcc111("Cu", (3, 3, 16), vacuum=10, periodic=True), filling
    )
    assert "28 pieces where there were 27" in departures(gas("N2"), onto_a_grid, moved(0, [4, 4, 4]))
    assert "atom 0 (O) and atom 1 (H) have collapsed" in departures(molecule("H2O"), moved(1, [0, -0.6, 0.5]))
    for start, change in ((copper(), "collapsed to 1.5 Å"), (argon(4), "the mean number of neighbors")):
        assert change in departures(start, lambda atoms: atoms.set_positions(0.6 * atoms.positions))


def test_and_one_that_leaves_the_training_data():
    assert "and the data had 0.084 to 0.087" in departures(copper(), scaled(1.3), ranges=[COPPER])
    assert "starts outside" in departures(bulk("Cu", a=3.2), ranges=[COPPER])
    lifted = departures(slab(), moved(35, [0, 0, 2]), ranges=[COPPER])
    assert re.fullmatch(
        r"by step 1 .* training data.*atom 35 \(Cu\) has \d+ neighbors within 4.8 Å.*", lifted
    )


def test_ordinary_changes_raise_no_alarm():
    assert not departures(copper(), lambda atoms: atoms.rattle(0.2), scaled(1.2), ranges=[COPPER])
    assert not departures(slab(), lambda atoms: atoms.rattle(0.1), ranges=[COPPER])
    for formula in ("Ar", "Cu", "N2", "H2O"):
        start = gas(formula)
        assert not departures(start, onto_a_grid, lambda atoms: atoms.set_cell(atoms.cell * 5)), formula
    reduced = Atoms("Ar8", 3 * np.indices((2, 2, 2)).reshape(3, -1).T, cell=[6, 6, 6], pbc=True)
    assert not departures(reduced, moved(0, [2.05, 0, 0]), cutoff=2.5)
    boxed = molecule("CH4", vacuum=5, pbc=True)
    assert not departures(boxed, lambda atoms: atoms.set_cell(atoms.cell * 2))
    hot = ase.io.read(ETHANOL_TRAIN, "::10")
    assert not departures(hot[0], *[lambda atoms, x=each: atoms.set_positions(x.positions) for each in hot])


def test_melting_is_no_news_but_boiling_is_at_once_and_after_a_restart(capsys):
    assert md("--pressure 0.02 --temperature 120 --timestep 20 --steps 300 --output melt") == 0
    assert "arning" not in "".join(capsys.readouterr()) and log("melt.csv")["density_g_per_cm3"][-1] < 1.45

    assert md("--pressure 0 --temperature 600 --timestep 10 --steps 5 --log-every 1") == 0
    # As the first version of the format had it.
    arrays = dict(np.load("md.restart"))
    description = json.loads(arrays["mlpot_md"].tobytes()) | {"format_version": 1}
    assert description.pop("departures") == {}
    with open("md.restart", "wb") as stream:
        np.savez(stream, **arrays | {"mlpot_md": np.frombuffer(json.dumps(description).encode(), np.uint8)})
    assert md("--restart --steps 200") == 0
    printed, densities = capsys.readouterr(), log()["density_g_per_cm3"]
    (warning,) = re.findall("warning: (by step ([0-9]+) .*)", printed.err)
    assert 0.39 < densities[int(warning[1])] / densities[0] < 0.65 and f"Warning: {warning[0]}" in printed.out
    assert md("--restart --steps 201") == 0 and f"Warning: {warning[0]}" in capsys.readouterr().out


def test_a_cluster_that_evaporates_at_fixed_volume(capsys):
    ase.io.write("cluster.xyz", Icosahedron("Ar", 2, latticeconstant=5.3))
    assert md("--temperature 20 --timestep 10 --steps 300", on("cluster.xyz")) == 0
    assert "arning" not in "".join(capsys.readouterr())
    assert (
        md("--ensemble nve --temperature 400 --timestep 10 --steps 300 --overwrite", on("cluster.xyz")) == 0
    )
    assert "the run has left the conditions of its start" in capsys.readouterr().out


def test_a_models_record_is_used(capsys):
    model = network([18])
    model.widen_range(TrainingRange((0.027, 0.027), (12, 12), 4.5, fixes_pressure=False))
    mlpot.save(model, "model.mlpot")
    ase.io.write("dense.xyz", bulk("Ar", a=4.6, cubic=True))
    for structure, options, expected in (
        ("argon.xyz", "", []),
        ("argon.xyz", "--pressure 0", ["its pressure may be off"]),
        ("dense.xyz", "", ["starts outside the conditions of its training data"]),
    ):
        assert md(f"{options} --steps 1 --no-compile --overwrite", ["model.mlpot", structure]) == 0
        for text in capsys.readouterr():
            found = re.findall("[Ww]arning: .*", text)
            assert len(found) == len(expected) and all(map(str.__contains__, found, expected))


def test_a_cell_that_runs_away_is_named(capsys):
    assert md("--pressure -0.5 --timestep 5 --steps 500") == 1
    printed = capsys.readouterr()
    assert "overflow" not in printed.err and "Warning: by step" in printed.out
    assert re.search(
        r"error: .*the cell ran away at a pressure of -0.5 GPa, from a volume of 1171", printed.err
    )


def test_the_last_line_has_the_steady_speed(capsys):
    assert md("--steps 20") == 0
    last = capsys.readouterr().out.splitlines()[-1]
    assert re.fullmatch(
        r"Steady speed: .* ns/day \(.* over 20 steps\), apart from .* s of compiling .*", last
    )
    assert md("--steps 2 --no-compile --overwrite") == 0
    assert "steps, not compiled), apart from 0.0 s of compiling" in capsys.readouterr().out


def test_builds_and_the_eager_steps_before_them_are_kept_apart(monkeypatch):
    clock, built = SimpleNamespace(now=100.0), []
    monkeypatch.setattr(speed, "time", SimpleNamespace(monotonic=lambda: clock.now))
    stopwatch = speed.Stopwatch(SimpleNamespace(builds=lambda: [tuple(built)]), began=96.0)

    def steps(count, seconds):
        for _ in range(count):
            clock.now += seconds
            stopwatch.lap(1)

    steps(6, 0.5)
    built.append("a library")
    steps(1, 10)
    steps(300, 0.001)
    # A kernel for a new count of neighbors, from a library that is there already.
    built.append("a kernel")
    steps(1, 2)
    steps(99, 0.001)
    # A slow step that builds nothing is a step.
    steps(1, 0.401)
    assert stopwatch.line(2.0) == (
        "Steady speed: 86.4 ns/day (500 steps/s over 400 steps), apart from 12.0 s of compiling and 7.0 s of "
        "other start-up"
    )
