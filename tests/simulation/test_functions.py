"""`mlpot.md`, `relax`, `predict` and `select` as a script calls them, and beside their commands."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.md.nose_hoover_chain import MTKNPT, IsotropicMTKNPT, MaskedMTKNPT
from ase.md.verlet import VelocityVerlet

import mlpot
from mlpot.calculators.lennard_jones import pair_energy
from mlpot.cli import main
from mlpot.simulation.md.settings import Settings
from tests.release.surface import arguments_of
from tests.simulation.md_helpers import LENNARD_JONES, argon, frames

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("workspace"),
    pytest.mark.filterwarnings("ignore:.*does not vanish"),
]


def pair(epsilon=0.0104):
    return mlpot.wrap_pair(pair_energy, 8.0, params={"epsilon": epsilon, "sigma": 3.4}, shift=True)


@pytest.fixture(scope="module")
def potential():
    return pair()


@pytest.fixture(scope="module")
def committee():
    return [pair(0.0094), pair(0.0114)]


def reference():
    return LennardJones(epsilon=0.0104, sigma=3.4, rc=8.0)


def shaken(seed=0):
    atoms = argon(1)
    atoms.rattle(0.05 + 0.03 * seed, seed=seed)
    atoms.set_momenta(np.random.default_rng(seed).normal(0, 0.4, (4, 3)))
    atoms.set_momenta(atoms.get_momenta() - atoms.get_momenta().mean(axis=0))
    atoms.info["REF_energy"] = 1.0
    return atoms


def test_they_run_in_a_thread_and_leave_no_trace(potential, committee, capfd):
    given = [shaken(seed) for seed in range(3)]
    with ThreadPoolExecutor(1) as pool:
        last = pool.submit(mlpot.md, potential, given[0], temperature=50, steps=2e1).result()
        relaxed = pool.submit(mlpot.relax, potential, iter(given), fmax=1e-4).result()
        (labelled,) = pool.submit(mlpot.predict, potential, given[1]).result()
        (picked,) = pool.submit(mlpot.select, committee, (atoms for atoms in given), count=1).result()
    assert os.listdir() == ["argon.xyz"] and capfd.readouterr() == ("", "")
    for seed, atoms in enumerate(given):
        assert atoms == shaken(seed) and atoms.calc is None and atoms.info == {"REF_energy": 1.0}
        np.testing.assert_array_equal(atoms.get_momenta(), shaken(seed).get_momenta())
    for atoms in (last, *relaxed, labelled):
        assert type(atoms) is Atoms and "REF_energy" not in atoms.info
        assert atoms.get_potential_energy() == pytest.approx(reference().get_potential_energy(atoms))
        np.testing.assert_allclose(atoms.get_forces(), reference().get_forces(atoms), atol=1e-12)
    assert last.info["step"] == 20 and max(abs(atoms.get_forces()).max() for atoms in relaxed) < 1e-4
    # The two members differ from their mean by 0.001 in 0.0104.
    spreads = [np.linalg.norm(reference().get_forces(atoms), axis=1) / 10.4 for atoms in given]
    assert (
        picked.info["source_frame"] == np.max(spreads, axis=1).argmax() and "source_file" not in picked.info
    )
    np.testing.assert_allclose(picked.arrays["uncertainties"], spreads[picked.info["source_frame"]])
    last.rattle()
    with pytest.raises(PropertyNotImplementedError):
        last.get_forces()


@pytest.mark.parametrize(
    ("name", "flags", "options"),
    [
        (
            "md",
            "--steps 9 --pressure 0.2 --trajectory-every 3",
            {"steps": 9, "pressure": 0.2, "trajectory_every": 3},
        ),
        ("relax", "--pressure 0.2 --fmax 0.02", {"pressure": 0.2, "fmax": 0.02}),
        ("predict", "--dtype float32", {"dtype": "float32"}),
        ("select", "--count 2", {"count": 2}),
    ],
)
def test_function_and_command_agree(name, flags, options, committee):
    ase.io.write("in.traj", [shaken(seed) for seed in range(3)])
    models = [Path("a.mlpot"), Path("b.mlpot")][: 1 + (name in ("md", "select"))]
    for model, member in zip(models, committee, strict=False):
        mlpot.save(member, model)
    flags += " --trust-code --no-compile --output command.xyz"
    assert main([name, *map(str, models), "in.traj", *flags.split()]) == 0
    options = options | {"trust_code": True, "compile": False, "output": Path("function.xyz")}
    found = getattr(mlpot, name)(models, Path("in.traj"), **options)
    assert Path("function.xyz").read_text() == Path("command.xyz").read_text()
    written = frames("command.xyz")
    for ours, theirs in [(found, written[-1])] if name == "md" else zip(found, written, strict=True):
        assert ours == theirs and ours.info == theirs.info


@pytest.mark.parametrize("name", ["md", "relax", "predict", "select"])
def test_every_flag_is_a_documented_keyword(name):
    flags = set(arguments_of(name)["flags"]) - {"-h", "--help", "--no-compile"}
    function, keywords = getattr(mlpot, name), {flag[2:].replace("-", "_") for flag in flags}
    assert keywords <= set(re.findall(r"(?m)^ +(\w+): ", function.__doc__ + mlpot.predict.__doc__))
    with pytest.raises(mlpot.MLPotError, match="cannot find the model"):
        function(
            "absent.mlpot", argon(), **dict.fromkeys(keywords - {"fmax", "steps", "count", "max_uncertainty"})
        )


def test_md_documents_the_defaults_that_it_has():
    stated = dict(re.findall(r"(\w+): .*; ([\d.]+) by default", mlpot.md.__doc__))
    defaults = {each.name: each.default for each in fields(Settings)} | {"max_uncertainty": 5}
    assert (
        len(stated) == 11 and {name: float(text) for name, text in stated.items()}.items() <= defaults.items()
    )


def test_md_goes_on_from_its_last_frame_as_ase_would():
    params = {"epsilon": 0.0104, "sigma": 3.4}
    options = {"kind": "pair", "cutoff": 8, "param": params, "ensemble": "NVE", "timestep": 5, "steps": 10}
    last = mlpot.md(LENNARD_JONES, mlpot.md(LENNARD_JONES, atoms := shaken(), **options), **options)
    atoms.calc = reference()
    VelocityVerlet(atoms, 5 * units.fs).run(20)
    np.testing.assert_allclose(last.positions, atoms.positions, atol=1e-10)


@pytest.mark.parametrize(
    ("barostat", "integrator", "options"),
    [("isotropic", IsotropicMTKNPT, {}), ("full", MTKNPT, {}), ("ac", MaskedMTKNPT, {"mask": (1, 0, 1)})],
)
def test_the_barostat_takes_ases_steps(potential, barostat, integrator, options):
    atoms = shaken()
    atoms.set_cell(atoms.cell + [[0, 0.2, 0], [0, 0, 0.1], [0.3, 0, 0]], scale_atoms=True)
    settings = {"timestep": 5, "temperature": 80, "pressure": 0.5, "barostat_time": 300, "steps": 30}
    last = mlpot.md(potential, atoms, barostat=barostat, output="md", **settings)
    # The drift is left out.
    atoms.calc, atoms.get_number_of_degrees_of_freedom = reference(), lambda: 9
    theirs = integrator(atoms, 5 * units.fs, 80, 0.5 * units.GPa, 100 * units.fs, 300 * units.fs, **options)
    theirs.run(30)
    assert abs(last.cell.volume / 5.27**3 - 1) > 0.02
    for name in ("get_positions", "get_momenta", "get_cell"):
        np.testing.assert_allclose(getattr(last, name)(), getattr(atoms, name)(), atol=1e-9)
    conserved = np.genfromtxt("md.csv", delimiter=",", names=True)["conserved_energy_eV"][-1]
    assert conserved == pytest.approx(theirs.get_conserved_energy(), abs=1e-9)


def test_observers_get_copies_and_may_end_a_run_that_then_goes_on(potential):
    seen, options = [], {"steps": 12, "output": "md.traj", "restart": True}
    observers = [(seen.append, 3), lambda atoms: atoms.rattle(1), lambda atoms: atoms.info["step"] == 7]
    assert mlpot.md(potential, shaken(), observers=observers, **options).info["step"] == 7
    assert [atoms.info["step"] for atoms in seen] == [0, 3, 6]
    np.testing.assert_allclose(seen[1].get_forces(), reference().get_forces(seen[1]), atol=1e-12)
    with pytest.raises(mlpot.MLPotError, match="the potential has changed"):
        mlpot.md(pair(0.02), shaken(), **options)
    last = mlpot.md(potential, shaken(), observers=(seen.append, 10), **options)
    np.testing.assert_allclose(last.positions, mlpot.md(potential, shaken(), steps=12).positions, atol=1e-12)
    assert seen[-1].info["step"] == 10


def test_ctrl_c_reaches_the_script(potential):
    with pytest.raises(KeyboardInterrupt):
        mlpot.md(potential, shaken(), output="md", observers=lambda _: signal.raise_signal(signal.SIGINT))
    assert frames("md.last.traj")[-1].info["step"] == 1


def test_failures_raise_and_keep_the_rest(potential):
    given = [shaken(0), Atoms("Ar2"), shaken(1)]
    for function in (mlpot.predict, mlpot.relax):
        with pytest.raises(mlpot.MLPotError, match="1 of 3 .*frame 1: .*same point") as caught:
            function(potential, given)
        assert [atoms.calc is None for atoms in caught.value.frames] == [False, True, False]
    with pytest.warns(UserWarning, match="allow more steps"):
        assert mlpot.relax(potential, shaken(), fmax=1e-6, steps=1)[0].info["relax_status"] == "unconverged"
    with pytest.raises(mlpot.MLPotError, match="ran away .* `max_temperature` of 40 K$") as caught:
        mlpot.md(potential, shaken(), temperature=3000, max_temperature=40, new_velocities=False)
    assert 0 < caught.value.frames[-1].get_temperature() < 40


def test_an_ase_calculator_needs_no_store():
    (found,) = mlpot.predict(mlpot.wrap(EMT), bulk("Cu"))
    assert found.get_potential_energy() == pytest.approx(EMT().get_potential_energy(bulk("Cu")))
    assert os.listdir() == ["argon.xyz"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("md", {"temprature": 5}, "no option temprature: did you mean temperature"),
        ("md", {"steps": 2.5}, "steps must be a whole number"),
        ("md", {"temperature": "hot"}, "temperature must be a number"),
        ("md", {"ensemble": "nph"}, "ensemble must be one of nve, nvt, npt"),
        ("md", {"thermostat_time": -1}, "`thermostat_time` must be above zero"),
        ("md", {"restart": True}, "`restart` needs an `output`"),
        ("md", {"observers": [(print, 0)]}, "an observer is"),
        ("md", {"atoms": []}, "no frames"),
        ("relax", {"fmax": 0}, "`fmax` must be positive"),
        ("relax", {"frames": [argon(), 3]}, "must be paths or Atoms, not Atoms and int"),
        ("predict", {"fmax": 1}, "no option fmax"),
        ("predict", {"frames": "argon.xyz", "output": "argon.xyz"}, "also an input"),
        ("predict", {"potential": pair_energy}, "pair_energy must return one energy"),
        ("predict", {"potential": 3}, "mlpot.wrap"),
        ("select", {}, "take a committee"),
    ],
)
def test_mistakes_are_named(potential, name, options, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        getattr(mlpot, name)(
            **{"potential": potential, "atoms" if name == "md" else "frames": argon()} | options
        )
