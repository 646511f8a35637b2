"""`mlpot export`, and its models in the real LAMMPS against the ASE calculator."""

import io
import json
import os
import platform
import re
import shutil
import subprocess
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.lj import LennardJones

import mlpot
from mlpot.adapters.kim import exporting
from mlpot.adapters.kim.library import LIBRARY, find_kim_api
from mlpot.cli import main
from mlpot.kernels.saved import SavedModel
from mlpot.networks.embedded import with_electrostatics
from mlpot.terms import Coulomb
from mlpot.terms.offsets import Offsets
from mlpot.terms.subset import Subset
from tests.adapters.lammps_functions import (
    broken_when_close,
    converged,
    double_loop,
    embedded,
    opaque,
    with_charges,
)
from tests.adapters.lammps_runs import BAR, Case, lammps_programs, launch, run_input
from tests.helpers import Gaussians, assert_same, evaluate, files_up_to, message_passing, morse_pair, network
from tests.helpers import silicon_carbide as crystal
from tests.lifting.functions import dipoles
from tests.user_terms import Embedded, Halved, Yukawa

EVERYTHING = ("energy", "energies", "forces", "stress", "stresses")
TYPES = ["Si", "C", "Si"]
LENNARD_JONES = ["mlpot.calculators.lennard_jones:pair_energy", "--kind", "pair", "--cutoff", "4", "--shift"]
LENNARD_JONES += ["--param", "sigma=1.7"]
NO_MLPOT = {"PYTHONPATH": ""}
FEATURES = Path("/proc/cpuinfo").read_text().split() if Path("/proc/cpuinfo").exists() else []
# One build in place of three.
ONE_SET = "avx2" if {"avx2", "fma"} <= set(FEATURES) else "baseline"
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")


def command(*arguments):
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["export", *map(str, arguments)]) == 0
    return printed.getvalue()


def lines_in(folder):
    return re.search(r"(?s)```text\n(.*?)```", (folder / "README.md").read_text("utf-8"))[1]


def wrapped_and_subclasses():
    offsets = Offsets([6, 14])
    offsets.offsets.data += torch.tensor([-3.0, 5.0])
    wrapped = morse_pair() + mlpot.wrap(double_loop, cutoff=3.0) + mlpot.wrap_site(embedded, 3.7)
    return wrapped + Yukawa().double() + Embedded().double() + offsets


def lifted():
    return mlpot.wrap(dipoles, cutoff="auto") + mlpot.wrap(LennardJones(sigma=1.7, rc=4.0))


def accurate():
    return message_passing().double() + morse_pair()


POTENTIALS = {"Local": wrapped_and_subclasses, "Lifted": lifted, "Fast": network, "Accurate": accurate}


def peer(atoms):
    calculator = LennardJones(sigma=1.7, rc=4.0)
    calculator.calculate(atoms)
    return calculator.results


@pytest.fixture(scope="module")
def prefix():
    return lammps_programs().parent


@pytest.fixture(scope="module")
def pairs(prefix, tmp_path_factory):
    """The default build, by the command. Gives its folder and what it printed."""
    folder = tmp_path_factory.mktemp("pairs") / "a $b #c" / "Pairs"
    return folder, command(*LENNARD_JONES, "--elements", *TYPES, "--output", folder, "--kim-prefix", prefix)


@pytest.fixture(scope="module")
def models(prefix, pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    options = {"elements": TYPES, "kim_prefix": prefix, "max_neighbors": 48, "instructions": ONE_SET}
    for name, potential in POTENTIALS.items():
        assert mlpot.export(potential(), folder / name, **options) == folder / name
    (folder / "Pairs").mkdir()
    shutil.copy(pairs[0] / LIBRARY, folder / "Pairs")
    return folder


@pytest.fixture(scope="module")
def cases(models, pairs):
    # All in the first half of the box, and one of them with no neighbors.
    island = Atoms(crystal().numbers, crystal().positions + 12, cell=[80, 40, 40], pbc=True)
    island += Atoms("C", [[26, 26, 26]])
    motion = "velocity all create 1500 1\nneighbor 0.6 bin\nneigh_modify delay 0\n"
    motion += "fix 1 all nph tri 0 0 5\nrun 30\nunfix 1"
    found = {
        name: Case(make, crystal(2), TYPES, lines_in(models / name)) for name, make in POTENTIALS.items()
    }
    for name in ("Local", "Accurate"):
        case = found[name]
        found |= {
            f"{name}_small": replace(case, atoms=crystal()),
            f"{name}_island": replace(case, atoms=island),
            f"{name}_moving": replace(case, run=motion),
            f"{name}_newton_off": replace(case, before_box="newton off"),
            f"{name}_bonded": replace(
                case,
                before_box="atom_style bond",
                box_options="bond/types 1 extra/bond/per/atom 2 extra/special/per/atom 10",
                lines=f"bond_style zero\nbond_coeff *\ncreate_bonds single/bond 1 1 2\n{case.lines}",
            ),
        }
    return found | {"Pairs": Case(None, crystal(2), TYPES, pairs[1])}


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def finished(request, cases, models, tmp_path_factory):
    """One run for all cases, in another folder than the models'."""
    folder = tmp_path_factory.mktemp("run")
    text = "".join(case.input(name) for name, case in cases.items())
    text += "clear\nnewton on\n" + cases["Local"].input("real", units="real")
    process = run_input(request.param, text, folder, KIM_API_PORTABLE_MODELS_DIR=str(models), **NO_MLPOT)
    assert process.returncode == 0, process.stdout[-500:] + process.stderr
    return folder


@pytest.fixture(scope="module")
def expected():
    """ASE's results for one of the potentials. Wrapped code is verified once."""
    calculators = {make: mlpot.MLPotCalculator(make(), compile=False) for make in POTENTIALS.values()}

    def results(make, atoms):
        return {name: calculators[make].get_property(name, atoms) for name in EVERYTHING}

    return results


@pytest.mark.slow
@pytest.mark.parametrize("model", ["Local", "Accurate"])
@pytest.mark.parametrize("variant", ["", "_small", "_island", "_moving", "_newton_off", "_bonded"])
def test_lammps_gives_what_the_calculator_does(cases, finished, expected, model, variant):
    case = cases[model + variant]
    atoms, found = case.outcome(model + variant, finished)
    assert atoms.numbers.tolist() == case.atoms.numbers.tolist()
    assert (abs(atoms.get_volume() - case.atoms.get_volume()) > 1e-3) == (variant == "_moving")
    assert_same(found, expected(case.potential, atoms), 1e-8, EVERYTHING)


@pytest.mark.slow
def test_the_fast_network_in_float32(cases, finished):
    atoms, found = cases["Fast"].outcome("Fast", finished)
    exact = mlpot.MLPotCalculator(network().double(), compile=False)
    results = {name: exact.get_property(name, atoms) for name in EVERYTHING}
    assert np.abs(results["forces"]).max() > 0.3
    assert_same(found, results, 1e-4, EVERYTHING[1:3])
    assert_same(found, results, 1e-6, EVERYTHING[3:])
    assert_same(found, results, 1e-3, ["energy"])


@pytest.mark.slow
def test_lifted_code_and_calculators(cases, finished):
    atoms, found = cases["Lifted"].outcome("Lifted", finished)
    parts = evaluate(mlpot.wrap(dipoles, cutoff="auto"), atoms), peer(atoms)
    assert_same(
        found, {name: parts[0][name] + parts[1][name] for name in EVERYTHING[:4]}, 1e-8, EVERYTHING[:4]
    )


@pytest.mark.slow
def test_a_function_gives_what_ases_own_calculator_does_from_the_library_alone(cases, finished):
    atoms, found = cases["Pairs"].outcome("Pairs", finished)
    assert_same(found, peer(atoms), 1e-8, EVERYTHING)


@pytest.mark.slow
def test_real_units(cases, finished, expected):
    atoms, found = cases["Local"].outcome("real", finished)
    # From LAMMPS's source: its kcal/mol in 1 eV, and its atm in 1 kcal/mol/Å³.
    kcal, atm = 23.060549, 68568.415
    found = {name: value / kcal * (BAR / atm if "stress" in name else 1) for name, value in found.items()}
    assert_same(found, expected(wrapped_and_subclasses, atoms), 1e-8, EVERYTHING)


def run_beside(model, case, ranks=1, units="metal"):
    """LAMMPS must fail, and give no result."""
    process = run_input(ranks, case.input("failed", units), model.parent, **NO_MLPOT)
    assert process.returncode == 1 and not (model.parent / "failed.totals").exists(), process.stderr
    return process.stdout + process.stderr


@pytest.mark.slow
def test_an_unknown_element_and_other_units_stop_lammps(pairs):
    case = Case(None, crystal(), TYPES, pairs[1])
    unknown = replace(case, lines=pairs[1].replace("* * Si C Si", "* * Si Ge Si"))
    assert "symbol not found: Ge" in run_beside(pairs[0], unknown)
    output = run_beside(pairs[0], case, units="electron")
    assert "LAMMPS's units metal and real, and not in Bohr with Hartree" in output


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_too_many_neighbors_on_one_rank_stop_them_all(models, ranks):
    atoms = Atoms(
        "C50", 0.5 * np.indices([5, 5, 2]).reshape(3, -1).T + [30, 5, 5], cell=[40, 20, 20], pbc=True
    )
    atoms += Atoms("Si", [[8, 5, 5]])
    output = run_beside(models / "Fast", Case(None, atoms, TYPES, lines_in(models / "Fast")), ranks)
    assert re.search(r"Fast: error: the C atom at \(3\d.* has 49 neighbors, and the limit is 48", output)
    assert ranks > 1 or "has 49 neighbors" in (models / "kim.log").read_text()


@pytest.mark.slow
def test_a_nan_on_one_rank_stops_them_all(prefix, tmp_path):
    options = {"elements": "C", "kim_prefix": prefix, "instructions": "baseline"}
    model = mlpot.export(mlpot.wrap_pair(broken_when_close, 3.0), tmp_path / "Broken", **options)
    atoms = Atoms("C4", [[5, 5, 5], [7, 5, 5], [30, 5, 5], [30.5, 5, 5]], cell=[40, 10, 10], pbc=True)
    output = run_beside(model, Case(None, atoms, ["C"], lines_in(model)), 2)
    assert re.search(r"Broken: error: the C atom at \(30(.5)?, 5, 5\).* not finite", output)


@pytest.mark.slow
def test_ases_kim_calculator_loads_the_same_folder(models, expected, prefix):
    if not list(prefix.glob("lib/python*/site-packages/kimpy")):
        pytest.skip("needs kimpy in the environment that MLPOT_TEST_LAMMPS names")
    ase.io.write(models / "crystal.traj", crystal())
    script = """
import json, sys, ase.io
from ase.calculators.kim import KIM
atoms, found = ase.io.read("crystal.traj"), {}
for name in sys.argv[1:]:
    atoms.calc = KIM(name)
    found[name] = [atoms.get_potential_energy(), atoms.get_forces().tolist(), atoms.get_stress().tolist()]
assert "mlpot" not in sys.modules
print(json.dumps(found))
"""
    process = launch(1, "python", "-c", script, "Local", "Accurate", folder=models)
    assert process.returncode == 0, process.stderr
    for name, values in json.loads(process.stdout).items():
        found = dict(zip(["energy", "forces", "stress"], values, strict=True))
        assert_same(found, expected(POTENTIALS[name], crystal()), 1e-8)


def assert_runs_pairs(folder, lines, *program, **variables):
    """In `folder`, LAMMPS finds a model named Pairs that gives ASE's Lennard-Jones results."""
    case = Case(None, crystal(), TYPES, lines)
    (folder / "input").write_text(case.input("pairs"))
    process = launch(1, *(program or ["lmp"]), "-in", "input", "-log", "none", folder=folder, **variables)
    assert process.returncode == 0, process.stdout[-500:] + process.stderr
    atoms, found = case.outcome("pairs", folder)
    assert_same(found, peer(atoms), 1e-8, EVERYTHING)


@pytest.mark.slow
def test_the_printed_variable_finds_a_folder_that_is_elsewhere(pairs, tmp_path):
    setting = re.search(r"(?m)^# +(export .*)", pairs[1])[1]
    assert_runs_pairs(tmp_path, pairs[1], "bash", "-c", f'{setting}; lmp "$@"', "lmp")


@pytest.mark.slow
@needs_x86
@pytest.mark.skipif(
    not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64, to stand for an old processor"
)
def test_the_default_build_runs_without_avx_and_a_wide_one_says_that_it_cannot(pairs, models, prefix):
    old = ["qemu-x86_64", "-cpu", "Nehalem", str(prefix / "bin/lmp")]
    assert_runs_pairs(models, pairs[1], *old)
    if ONE_SET == "avx2":
        (models / "input").write_text(Case(None, crystal(), TYPES, lines_in(models / "Fast")).input("old"))
        process = launch(1, *old, "-in", "input", "-log", "none", folder=models)
        assert process.returncode == 1 and "which this processor lacks" in process.stderr


def assert_wide_code_is_kept_apart(library):
    """By the calls in its machine code, since few test machines can run AVX-512."""
    listing = subprocess.run(["objdump", "-dC", library], capture_output=True, text=True, check=True).stdout
    functions = re.findall(r"(?ms)^0*([0-9a-f]+) <([^\n]*)>:\n(.*?)\n\n", listing)
    names, bodies = ({address: rest[k] for address, *rest in functions} for k in (0, 1))

    def reached_from(pattern):
        found = [address for address, name in names.items() if re.search(pattern, name)]
        for address in found:
            called = set(re.findall(r"\t(?:call|jmp)q? +([0-9a-f]+) <", bodies[address])) & set(names)
            found += [each for each in called - set(found) if not re.match(r"avx\d+::create", names[each])]
        return set(found)

    plain = reached_from("baseline::|create_portable_model|^Crystal::|_GLOBAL__sub_I|^.anonymous namespace")
    avx2, avx512 = reached_from("avx2::"), reached_from("avx512::")
    code = ["".join(bodies[address] for address in each) for each in (plain, avx2, avx512)]
    assert "\tmulpd" in code[0] and not re.search(r"\tv[a-z]", code[0])
    assert "vfmadd" in code[1] and "%zmm" not in code[1] and "%zmm" in code[2]
    # A container of vectors aligns them as its own instruction set does.
    assert not [names[address] for address in plain & (avx2 | avx512) if "__vector" in names[address]]


@pytest.mark.slow
@needs_x86
def test_the_library_keeps_its_code_and_symbols_to_itself(pairs):
    assert_wide_code_is_kept_apart(pairs[0] / LIBRARY)
    symbols = subprocess.run(["nm", "-D", pairs[0] / LIBRARY], capture_output=True, text=True).stdout
    defined = set(re.findall(r"(?m)^[0-9a-f]+ \w (.*)", symbols))
    assert defined == {"kim_shared_library_schema", "kim_shared_library_schema_version"}
    assert "GLIBCXX" not in symbols and "Py" not in symbols


@pytest.fixture
def without_kim_api(monkeypatch):
    monkeypatch.setattr(exporting, "find_kim_api", lambda prefix: None)


@pytest.mark.slow
def test_sources_alone_build_with_cmake_and_install_into_a_collection(
    without_kim_api, prefix, tmp_path, capsys
):
    lines = command(*LENNARD_JONES, "--elements", *TYPES, "--output", model := tmp_path / "Pairs")
    assert "has the sources but no library" in capsys.readouterr().err and not (model / LIBRARY).exists()
    steps = re.search(r"(?s)```sh\n(.*?)```", (model / "README.md").read_text("utf-8"))[1]
    process = launch(1, "bash", "-ec", steps.replace("=PREFIX", f"={prefix}"), folder=model, **NO_MLPOT)
    assert process.returncode == 0, process.stdout + process.stderr
    assert_runs_pairs(tmp_path, lines)
    if platform.machine() == "x86_64":
        assert_wide_code_is_kept_apart(model / LIBRARY)

    (home := tmp_path / "home").mkdir()
    cmake_file = model / "CMakeLists.txt"
    cmake_file.write_text(
        cmake_file.read_text().replace('INSTRUCTIONS "all" CACHE', 'INSTRUCTIONS "baseline" CACHE')
    )
    shutil.rmtree(model / "build")
    process = launch(
        1, "kim-api-collections-management", "install", "user", str(model), folder=home, HOME=str(home)
    )
    assert process.returncode == 0, process.stdout + process.stderr
    (installed,) = home.glob(f".kim-api/**/Pairs/{LIBRARY}")
    assert b"avx2" not in installed.read_bytes()
    assert_runs_pairs(home, lines, HOME=str(home))


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("MLPOT_TEST_OLD_CXX"), reason="MLPOT_TEST_OLD_CXX names no g++ 8")
def test_the_oldest_compiler_and_the_lmp_on_the_path(prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", os.environ["MLPOT_TEST_OLD_CXX"])
    (tmp_path / "lmp").symlink_to(prefix / "bin/lmp")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert_runs_pairs(tmp_path, command(*LENNARD_JONES, "--elements", *TYPES, "--output", tmp_path / "Pairs"))


def test_pkg_config_finds_kim_api(prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_kim_api(None) is None
    (tmp_path / "pkg-config").symlink_to(prefix / "bin/pkg-config.bin")
    assert find_kim_api(None) == (prefix / "include/kim-api", prefix / "lib/libkim-api.so")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("particles.forces[3 * (particles.count - 1)] += 0.1;", "a force is"),
        ("if (!particles.energy) particles.forces[0] = 0;", "a force is"),
        ("if (particles.energies) particles.energies[particles.count - 1] = 1;", "an atom's energy is"),
        ("if (particles.virial) particles.virial[4] *= -1;", "the virial is"),
        ("throw 1;", "an unknown failure"),
    ],
)
def test_a_library_that_differs_from_the_potential_is_not_kept(fault, reason, prefix, tmp_path, monkeypatch):
    # A correct model by another hand, with one fault.
    source = f"""#include "particles.h"
namespace MLPOT_TARGET {{
struct Springs : Model {{
    std::string compute(const Particles &particles) override {{
        double ignored[7];
        double *energy = particles.energy ? particles.energy : ignored;
        double *virial = particles.virial ? particles.virial : ignored + 1;
        const int first[] = {{0, 1, 2, 1, 0, 0}}, second[] = {{0, 1, 2, 2, 2, 1}};
        *energy = 0;
        for (int k = 0; k < 6; k++) virial[k] = 0;
        for (int k = 0; k < 6 * particles.count; k++) {{
            particles.forces[k / 2] = 0;
            if (particles.energy) particles.energies[k / 6] = particles.virials[k] = 0;
        }}
        for (int i = 0, count; i < particles.count && particles.contributing[i]; i++) {{
            const int *list;
            particles.neighbors(particles.context, i, &count, &list);
            for (const int *j = list; j < list + count; j++) {{
                double d[3], gap = 9;
                const double *x = particles.positions;
                for (int k = 0; k < 3; k++) d[k] = x[3 * *j + k] - x[3 * i + k], gap -= d[k] * d[k];
                if (gap <= 0) continue;
                *energy += gap * gap / 2;
                if (particles.energy) particles.energies[i] += gap * gap / 2;
                for (int k = 0; k < 3; k++) {{
                    particles.forces[3 * *j + k] += 2 * gap * d[k];
                    particles.forces[3 * i + k] -= 2 * gap * d[k];
                }}
                for (int k = 0; k < 6 && particles.energy; k++) {{
                    virial[k] -= 2 * gap * d[first[k]] * d[second[k]];
                    particles.virials[6 * i + k] -= 2 * gap * d[first[k]] * d[second[k]];
                }}
            }}
        }}
        {fault}
        return "";
    }}
}};
Model *create(const char *) {{ return new Springs; }}
}}"""
    monkeypatch.setattr(exporting, "saved_model", lambda *_: SavedModel(source, b"", 3.0, 3.0, None))
    potential = mlpot.wrap_pair(lambda r: (9 - r * r) ** 2, 3.0)
    with pytest.raises(mlpot.MLPotError, match=f"cannot export Springs: .*{reason}"):
        mlpot.export(
            potential, tmp_path / "Springs", elements="C", kim_prefix=prefix, instructions="baseline"
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("potential", "reason"),
    [
        (lambda: network() + mlpot.wrap(double_loop), "double_loop .* function of a whole structure"),
        (lambda: mlpot.wrap_pair(with_charges, 4.0), "reads charges"),
        (lambda: network() + Coulomb({"Si": 1, "C": -1}), "Coulomb .* hybrid/overlay.* `mlpot lammps` runs"),
        (lambda: message_passing() + Coulomb({"Si": 1, "C": -1}), "Coulomb .* only in `mlpot md`"),
        (lambda: network() + Coulomb("learned", elements=["Si", "C"]), "its charges are learned"),
        (lambda: Subset(message_passing(), [0, 1]), "applies to a subset"),
        (lambda: with_electrostatics(message_passing(), 5.0), "cannot run in LAMMPS"),
        (lambda: Gaussians(3.0), "Gaussians .* has no kernels.* `mlpot lammps`"),
        (lambda: Halved(morse_pair()), "Halved .* has no kernels"),
        (lambda: mlpot.wrap_site(converged, 2.6), "no kernels: .*while abs.*`mlpot lammps`"),
        (lambda: mlpot.wrap_pair(opaque, 3.0, returns="energy,gradient"), "no kernels: .*tobytes"),
        (lambda: network([6, 8]), "does not know the element Si: it has C, O"),
        (lambda: Offsets([6, 14]), "nothing to export"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_right_is_refused(potential, reason, tmp_path):
    with pytest.raises(mlpot.MLPotError, match=reason):
        mlpot.export(potential(), tmp_path / "Model", elements=["Si", "C"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--output", "Si-model"], "'Si-model' is no KIM name"),
        (["--output", 'a")\nfile(WRITE b c)'], "is no KIM name"),
        (["--output", "2d"], "is no KIM name"),
        (["--output", "."], "is no KIM name"),
        (["--output", "test"], "CMake cannot build a model that is named test"),
        (["--output", "results", "--overwrite"], "it holds notes.txt, which no export wrote"),
        (["--output", "file", "--overwrite"], "it is a file"),
        (["--output", "Model", "--kim-prefix", "results"], "there is no kim-api under results"),
        (["--output", "Model", "--max-neighbors", "0"], "must be 1 or more"),
        (["--output", "Model", "--elements", "Xx"], "'Xx' is neither"),
        (["--output", "Model", "--data", "file"], "it is no LAMMPS data file"),
    ],
)
def test_bad_arguments(arguments, reason, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mlpot.save(network(), "net.mlpot")
    Path("results").mkdir()
    for name in ("results/notes.txt", "file"):
        Path(name).write_text("kept")
    before = sorted(tmp_path.rglob("*"))
    assert main(["export", "net.mlpot", *arguments]) == 1
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert reason in line and not printed.out and sorted(tmp_path.rglob("*")) == before


def test_bad_keywords(tmp_path):
    for options, reason in [
        ({"instructions": "sse"}, "one of all, baseline"),
        ({"device": "cpu"}, "no option"),
    ]:
        with pytest.raises(mlpot.MLPotError, match=reason):
            mlpot.export(network(), tmp_path / "Model", **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:no kim-api was found")
def test_an_earlier_export_is_replaced_only_if_asked_and_all_goes_well(
    without_kim_api, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    ase.io.write("alloy.data", crystal(), "lammps-data", masses=True, specorder=["Si", "C"])
    mlpot.save(morse_pair(), "morse.mlpot")
    model = mlpot.export("morse.mlpot", "Model", data="alloy.data", trust_code=True)
    assert lines_in(model).endswith("pair_style kim Model\npair_coeff * * Si C\n")
    assert not capsys.readouterr().out

    with pytest.raises(mlpot.MLPotError, match="Model exists already: give `overwrite`"):
        mlpot.export(morse_pair(), "Model", elements="Ar")
    with pytest.raises(mlpot.MLPotError, match="File too large"), files_up_to(20_000):
        mlpot.export(morse_pair(), "Model", elements="Ar", overwrite=True)
    assert lines_in(model).endswith("* * Si C\n")
    mlpot.export(morse_pair(), "Model", elements="Ar", overwrite=True)
    assert lines_in(model).endswith("* * Ar\n")
    assert sorted(os.listdir()) == ["Model", "alloy.data", "morse.mlpot"]
