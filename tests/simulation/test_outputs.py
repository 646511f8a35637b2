"""No command loses an earlier result, an input or its work, even to a full disk or its other tasks."""

import errno
import fcntl
import os
import resource
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import ase.io
import pytest
from ase.calculators.singlepoint import SinglePointCalculator

import mlpot
from mlpot.cli import main
from mlpot.core.placement import placed_copy
from tests.helpers import network, silicon_carbide
from tests.simulation.md_helpers import frames, log

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*If so, (give|add)", "ignore:.*does not vanish"),
]

COMMANDS = {
    "predict": "predict a.mlpot in.xyz --no-compile --output out.xyz",
    "relax": "relax a.mlpot in.xyz --no-compile --fmax 1e3 --output out.xyz",
    "select": "select a.mlpot b.mlpot in.xyz --no-compile --count 3 --output out.traj",
    "lammps": "lammps a.mlpot --elements Si C --output out.pkl",
    "evaluate": "evaluate a.mlpot in.xyz --plot out.png",
    "md": "md spring.py:energy in.xyz --kind pair --cutoff 2.5 --no-compile --steps 3 --output out.xyz",
}
LAUNCHERS = [
    lambda rank: {"SLURM_PROCID": rank, "SLURM_NTASKS": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"},
    lambda rank: {"RANK": rank, "WORLD_SIZE": "2"},
]


@pytest.fixture(autouse=True)
def inputs(workspace):
    for name in ("a.mlpot", "b.mlpot"):
        mlpot.save(network(), name)
    structures = [silicon_carbide(seed=seed) for seed in range(6)]
    for atoms in structures:
        atoms.calc = SinglePointCalculator(atoms, energy=-40.0)
    ase.io.write("in.xyz", structures)
    Path("spring.py").write_text("def energy(r, k=1):\n    return k * (r - 2) ** 2\n")


@pytest.fixture
def no_locks(monkeypatch, request):
    def flock(*_):
        raise OSError(getattr(request, "param", errno.ENOLCK), "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)


@contextmanager
def room_for(size):
    """Writing past this many bytes of any file fails, as on a disk that has filled up."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "md"])
def test_an_earlier_result_is_kept_and_named(name, capsys):
    arguments = COMMANDS[name].split()
    output = Path(arguments[-1])
    output.write_text("earlier")
    assert main(arguments) == 0
    assert f"the earlier {output} is kept as {output}.bak1" in capsys.readouterr().err
    assert Path(f"{output}.bak1").read_text() == "earlier" and output.stat().st_size > 100
    # The same result again needs no backup.
    assert main(arguments) == 0 and not Path(f"{output}.bak2").exists()


def test_lammps_keeps_the_earlier_model_of_a_function():
    export = "lammps spring.py:energy --kind pair --cutoff 3 --elements Si --output out.pkl --param"
    assert main([*export.split(), "k=2"]) == main([*export.split(), "k=3"]) == 0
    models = (mlpot.load(f"out.pkl.mlpot{ending}", trust_code=True) for ending in (".bak1", ""))
    assert [model.params["k"] for model in models] == [2, 3]


@pytest.mark.parametrize(
    "command",
    [
        "lammps outer.mlpot --elements Si --output outer.py",
        "lammps outer.py:energy --kind pair --cutoff 3 --elements Si --output inner_part.py",
        "relax outer.mlpot argon.xyz --output inner_part.py",
        "predict outer.py:energy argon.xyz --kind pair --cutoff 3 --param table=in.xyz --output in.xyz",
    ],
)
def test_code_and_what_it_is_given_are_inputs(command, capsys):
    Path("inner_part.py").write_text("SLOPE = 2\n")
    Path("outer.py").write_text("from inner_part import SLOPE\ndef energy(r, table=0):\n return r * SLOPE\n")
    sys.modules.pop("inner_part", None)
    mlpot.save(mlpot.wrap_pair("outer.py:energy", 3.0), "outer.mlpot")
    before = (output := Path(command.split()[-1])).read_text()
    assert main([*command.split(), "--trust-code"]) == 1
    assert "also an input" in capsys.readouterr().err and output.read_text() == before


@pytest.mark.parametrize("output", ["out.xyz", "out.traj"])
@pytest.mark.parametrize("name", ["predict", "relax"])
def test_a_full_disk_is_named_and_the_frames_so_far_are_kept(name, output, capsys):
    arguments = [*COMMANDS[name].split()[:-1], output]
    assert main(arguments) == 0
    whole = Path(output).read_bytes()
    with room_for(len(whole) * 6 // 10):
        assert main(arguments) == 1
    (partial,), (note, error) = Path().glob("partial-*"), capsys.readouterr().err.splitlines()
    assert partial.name in note and f"'{output}'" in error and Path(output).read_bytes() == whole
    kept = [atoms.get_potential_energy() for atoms in ase.io.read(partial, ":")]
    assert kept == [atoms.get_potential_energy() for atoms in ase.io.read(output, ":3")]


@pytest.mark.parametrize(("full", "every"), [("out.traj", 1), ("out.xyz", 1), ("out.csv", 1000)])
def test_md_goes_on_after_a_full_disk(full, every, capsys):
    output = full.replace(".csv", ".xyz")
    options = f"{output} --steps 50 --log-every 1 --trajectory-every {every} --checkpoint-seconds 0"
    arguments = [*COMMANDS["md"].split()[:-1], *options.split(), "--restart"]
    with room_for(5000):
        assert main(arguments) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert f"'{full}'. --restart goes on from step " in error and not error.endswith("step 0")
    assert main(arguments) == 0 and log("out.csv")["step"].tolist() == list(range(51))
    assert [frame.info["step"] for frame in frames(output)] == list(range(0, 51, every))


@pytest.mark.parametrize("no_locks", [errno.ENOLCK, 524], indirect=True)
def test_md_goes_on_where_the_disk_has_no_locks(no_locks):
    assert main(COMMANDS["md"].split()) == 0 and frames("out.last.xyz")[0].info["step"] == 3


@pytest.mark.parametrize(("name", "launcher"), list(zip(COMMANDS, LAUNCHERS * 3, strict=True)))
def test_of_a_launchers_tasks_one_writes_each_output(name, launcher, no_locks, monkeypatch, capsys):
    # With a dtype, each command makes a copy of its potential, at which point the second task comes in.
    precision = " --dtype float32" * (name != "evaluate")
    arguments, statuses = COMMANDS[name].replace(" --output", f"{precision} --output").split(), []
    output, arrivals = Path(arguments[-1]), []

    def as_task(rank, arguments):
        with monkeypatch.context() as patch:
            for variable, value in launcher(rank).items():
                patch.setenv(variable, value)
            statuses.append(main(arguments))

    def while_the_first_works(*given, **options):
        if not arrivals:
            arrivals.append("the second task")
            as_task("0", arguments)
            assert not output.exists() and "another task writes" in capsys.readouterr().err
            as_task("0", [*arguments[:-1], f"own{output.suffix}"])
        return placed_copy(*given, **options)

    homes = {"predict": "serving.batching", "relax": "serving.batching", "evaluate": "uncertainty.evaluation"}
    monkeypatch.setattr(f"mlpot.{homes.get(name, 'core.placement')}.placed_copy", while_the_first_works)
    as_task("1", arguments)
    assert statuses == [0, 0, 0] and output.exists() and Path(f"own{output.suffix}").exists()
    assert not [name for name in os.listdir() if name.startswith(".") or ".bak" in name]
