"""`mlpot lammps`, and the real LAMMPS against the ASE calculator."""

import io
import pickle
import pickletools
import re
import shutil
from contextlib import redirect_stdout
from types import SimpleNamespace

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.lj import LennardJones
from ase.neighborlist import neighbor_list

import mlpot
from mlpot.adapters.lammps import eager, pointer
from mlpot.adapters.lammps.atom_types import require_matching_masses
from mlpot.adapters.lammps.pair_style import PairStyle
from mlpot.calculators import lennard_jones
from mlpot.cli import main
from mlpot.terms import Coulomb
from mlpot.terms.offsets import Offsets
from mlpot.terms.subset import Subset
from mlpot.tracer.tables import elementwise
from tests.adapters.lammps_functions import (
    broken_when_close,
    charged_loop,
    converged,
    double_loop,
    embedded,
    in_own_box,
    opaque,
    with_charges,
)
from tests.adapters.lammps_runs import Case, lammps_programs, launch, run_input
from tests.helpers import ROOT, Gaussians, assert_same, evaluate, message_passing, morse_pair, network
from tests.helpers import silicon_carbide as crystal
from tests.lifting.functions import counts_other_bonds, dipoles
from tests.user_terms import Embedded, Halved, Yukawa

EVERYTHING = ("energy", "energies", "forces", "stress")
LENNARD_JONES = f"{ROOT}/calculators/lennard_jones.py:pair_energy"


class WithWall(Gaussians):
    def forward(self, batch):
        return super().forward(batch) + (batch.positions[:, 2] > 100)


class WithField(Gaussians):
    def forward(self, batch):
        return super().forward(batch) + 0.1 * batch.charges


class Gossip(Gaussians):
    """It passes messages, and does not say so."""

    def forward(self, batch):
        own, neighbors = super().forward(batch), batch.neighborhood(self.cutoff)
        return own + (own[neighbors.indices] * neighbors.mask).sum(1)


def command(*arguments):
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["lammps", *map(str, arguments)]) == 0
    return printed.getvalue()


def exported(potential, path, types, *options):
    mlpot.save(potential, model := path.with_suffix(".mlpot"))
    return command(model, "--output", path, "--trust-code", "--elements", *types, *options)


def all_kernels():
    offsets = Offsets([6, 14])
    offsets.offsets.data += torch.tensor([-3.0, 5.0])
    wrapped = morse_pair() + mlpot.wrap(double_loop, cutoff=3.0) + mlpot.wrap_site(embedded, 3.7)
    return network().double() + wrapped + offsets


def subclasses():
    return Yukawa().double() + Embedded().double()


def lifted():
    sites = mlpot.wrap(dipoles, cutoff="auto") + mlpot.wrap(counts_other_bonds, cutoff=3.9)
    return sites + mlpot.wrap(LennardJones(sigma=1.7, rc=4.0))


def no_kernels():
    torch.manual_seed(0)
    return (
        Gaussians(4.0).double()
        + mlpot.wrap_site(converged, 2.6)
        + mlpot.wrap_pair(opaque, 3.0, returns="energy,gradient")
    )


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    lammps_programs()
    folder, types = tmp_path_factory.mktemp("models"), ["Si", "C", "Si"]
    summed = exported(all_kernels(), folder / "sum.pkl", types)
    # All in the first half of the box, and one of them with no neighbors.
    island = Atoms(crystal().numbers, crystal().positions + 2, cell=[40, 20, 20], pbc=True)
    island += Atoms("C", [[14, 14, 14]])
    apart = Atoms("SiC", [[5, 5, 5], [30, 5, 5]], cell=island.cell, pbc=True)
    motion = "velocity all create 3000 1\nneighbor 0.6 bin\nfix 1 all nph tri 0 0 5\nrun 40\nunfix 1"
    function = ["--kind", "pair", "--cutoff", 4, "--shift", "--param", "sigma=1.7", "--elements", "C", "Si"]
    before, after = folder / "before", folder / "moved $here #1"
    pairs = command(LENNARD_JONES, *function, "--output", before / "pairs.pkl")
    before.rename(after)
    pairs = pairs.replace(str(before / "pairs.pkl"), f'"{after}/pairs.pkl"')
    argon = mlpot.wrap_pair(lennard_jones.pair_energy, 4.0, params={"sigma": 1.7}, shift=True)
    hybrid = f"""pair_style hybrid mliap unified {folder}/sum.pkl 0 zero 3.0
pair_coeff * * mliap Si NULL
pair_coeff * 2 zero"""
    return {
        "triclinic": Case(all_kernels(), crystal(2), types, summed),
        "small": Case(all_kernels(), crystal(), types, summed),
        "island": Case(all_kernels(), island, types, summed),
        "apart": Case(all_kernels(), apart, types, summed),
        "moving": Case(all_kernels(), crystal(2), types, summed, motion),
        "ghosts": Case(all_kernels(), crystal(2), types, summed.replace(".pkl 0", ".pkl 1")),
        "function": Case(argon, crystal(2), ["C", "Si"], pairs),
        "eager": Case(no_kernels(), crystal(2), types, exported(no_kernels(), folder / "eager.pkl", types)),
        "own": Case(subclasses(), crystal(2), types, exported(subclasses(), folder / "own.pkl", types)),
        "lifted": Case(lifted(), crystal(2), types, exported(lifted(), folder / "lifted.pkl", types)),
        "hybrid": Case(all_kernels(), crystal(2), ["Si", "C"], hybrid),
    }


@pytest.fixture(scope="module", params=[2, 1], ids=["two ranks", "one rank"])
def finished(request, cases, tmp_path_factory):
    """One run for all cases, since starting takes longer than any of them."""
    folder = tmp_path_factory.mktemp("run")
    process = run_input(request.param, "".join(case.input(name) for name, case in cases.items()), folder)
    assert process.returncode == 0, process.stdout[-500:] + process.stderr
    return folder, process


@pytest.fixture(scope="module")
def reference():
    return mlpot.MLPotCalculator(all_kernels(), compile=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["triclinic", "small", "island", "apart", "moving", "ghosts"])
def test_lammps_gives_what_the_calculator_does(cases, finished, reference, name):
    atoms, found = cases[name].outcome(name, finished[0])
    assert atoms.numbers.tolist() == cases[name].atoms.numbers.tolist()
    assert (abs(atoms.get_volume() - cases[name].atoms.get_volume()) > 1e-3) == (name == "moving")
    reference.get_stress(atoms)
    assert_same(found, reference.results, 1e-8, EVERYTHING)


@pytest.mark.slow
def test_calculators_and_many_body_functions_run_lifted(cases, finished):
    atoms, found = cases["lifted"].outcome("lifted", finished[0])
    reference = mlpot.MLPotCalculator(lifted(), compile=False)
    reference.get_stress(atoms)
    assert_same(found, reference.results, 1e-8, EVERYTHING)


@pytest.mark.slow
def test_a_function_in_a_moved_folder_gives_each_atom_its_stress(cases, finished):
    atoms, found = cases["function"].outcome("function", finished[0])
    peer = LennardJones(sigma=1.7, rc=4.0)
    peer.calculate(atoms)
    assert_same(found, peer.results, 1e-8, (*EVERYTHING, "stresses"))


@pytest.mark.slow
def test_users_subclasses_run_on_kernels(cases, finished):
    atoms, found = cases["own"].outcome("own", finished[0])
    assert_same(found, evaluate(subclasses(), atoms), 1e-8, EVERYTHING)
    assert not re.search("Yukawa|Embedded", finished[1].stderr)


@pytest.mark.slow
def test_only_terms_without_kernels_run_eagerly(cases, finished):
    atoms, found = cases["eager"].outcome("eager", finished[0])
    assert_same(found, evaluate(no_kernels(), atoms), 1e-8, EVERYTHING)
    notes = [line for line in finished[1].stderr.splitlines() if "Warning: " in line]
    assert {line.partition("Warning: ")[2].split()[0] for line in notes} == {"converged", "opaque"}


@pytest.mark.slow
def test_types_that_are_left_to_another_style_are_not_seen(cases, finished, reference):
    atoms, found = cases["hybrid"].outcome("hybrid", finished[0])
    silicon = atoms.numbers == 14
    reference.get_stress(atoms[silicon])
    assert not found["forces"][~silicon].any() and not found["energies"][~silicon].any()
    found |= {name: found[name][silicon] for name in ("forces", "energies")}
    assert_same(found, reference.results, 1e-8, EVERYTHING)


@pytest.mark.slow
def test_from_python_where_wrong_units_or_swapped_elements_raise_and_leave_it_usable(
    cases, reference, tmp_path
):
    (tmp_path / "wrong").write_text(cases["small"].input("wrong", units="real"))
    (tmp_path / "swapped").write_text(cases["small"].input("wrong").replace("* * Si C Si", "* * C Si C"))
    (tmp_path / "right").write_text(cases["small"].input("right"))
    script = """
import lammps, lammps.mliap, pytest
engine = lammps.lammps(cmdargs=["-log", "none"])
lammps.mliap.activate_mliappy(engine)
for name in ("wrong", "swapped"):
    with pytest.raises(Exception, match="mliappy"):
        engine.file(name)
engine.file("right")
engine.close()
"""
    process = launch(1, "python", "-c", script, folder=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "the input has `units real`" in process.stderr and not (tmp_path / "wrong.totals").exists()
    assert "By the masses, the line should be: pair_coeff * * Si C Si" in process.stderr
    atoms, found = cases["small"].outcome("right", tmp_path)
    reference.get_stress(atoms)
    assert_same(found, reference.results, 1e-8, EVERYTHING)


@pytest.mark.slow
def test_a_nan_on_one_rank_stops_them_all(tmp_path):
    lines = exported(mlpot.wrap_pair(broken_when_close, 3.0), tmp_path / "broken.pkl", ["C"])
    atoms = Atoms("C4", [[5, 5, 5], [7, 5, 5], [30, 5, 5], [30.5, 5, 5]], cell=[40, 10, 10], pbc=True)
    process = run_input(2, Case(None, atoms, ["C"], lines).input("broken"), tmp_path)
    assert process.returncode == 1 and not (tmp_path / "broken.totals").exists()
    assert "rank 1: broken_when_close gives a NaN or infinite energy or force" in process.stderr
    assert "the atoms with IDs [3, 4]" in process.stderr


def stepped(style, atoms):
    """As LAMMPS calls a pair style, but with ASE's list and no ghosts."""
    first, second, vectors = neighbor_list("ijD", atoms, 2 * style.rcutfac)
    numbers, forces = atoms.numbers.astype(np.intc), np.zeros((len(atoms), 3))

    def update_pair_forces(gradients):
        np.add.at(forces, first, gradients[: len(first)])
        np.subtract.at(forces, second, gradients[: len(first)])

    data = SimpleNamespace(nlistatoms=len(atoms), natomneigh=len(atoms), iatoms=np.arange(len(atoms)))
    data.elems, data.ielems, data.jelems = numbers, numbers, numbers[second]
    data.npairs, data.pair_i, data.pair_j, data.rij = len(first), first, second, vectors
    data.numneighs = np.bincount(first, minlength=len(atoms)).astype(np.intc)
    data.update_pair_forces = update_pair_forces
    style.compute_forces(data)
    return {"energy": data.energy, "energies": data.eatoms, "forces": forces}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:this LAMMPS does not tell its units")
class TestWithoutLammps:
    def test_threads_and_elements_that_arrive_later(self, monkeypatch, reference):
        monkeypatch.setenv("OMP_NUM_THREADS", "3")
        style, before = PairStyle(all_kernels()), torch.get_num_threads()
        for atoms in (crystal()[::2], crystal(4)):
            reference.get_forces(atoms)
            assert_same(stepped(style, atoms), reference.results, 1e-8, EVERYTHING[:3])
        assert torch.get_num_threads() == before
        assert all(term._kernels and not term._kernels._failures for term in style._terms)
        with pytest.raises(mlpot.MLPotError, match="does not know the element Ge: it has C, Si"):
            stepped(style, Atoms("Ge"))
        with pytest.raises(mlpot.MLPotError, match="at the same point"):
            stepped(style, Atoms("C2"))

    def test_users_subclasses_never_run_eagerly(self, monkeypatch):
        monkeypatch.setattr(eager.EagerRunner, "__call__", None)
        found = stepped(PairStyle(subclasses()), crystal())
        assert_same(found, evaluate(subclasses(), crystal()), 1e-8, EVERYTHING[:3])

    @pytest.mark.parametrize("nest", [lambda term: term, Halved], ids=["alone", "nested"])
    def test_wrapped_code_is_checked_on_the_sites_that_it_meets(self, nest):
        ordered = mlpot.wrap_site(lambda vectors: np.sum(vectors[40:41] ** 2), 3.0)
        with pytest.raises(mlpot.MLPotError, match="depends on the order of the neighbors"):
            stepped(PairStyle(nest(ordered)), Atoms("C", cell=[1.2] * 3, pbc=True))

    def test_nested_terms_give_what_the_calculator_does(self):
        potential = Halved(all_kernels() + subclasses())
        found = stepped(PairStyle(potential), crystal())
        assert_same(found, evaluate(potential, crystal()), 1e-8, EVERYTHING[:3])

    def test_nested_wrapped_code_is_compared_with_itself(self, monkeypatch):
        inner = mlpot.wrap_pair(lambda r: np.fmax(3.0 - r, 0) ** 3, 3.0)
        expected, style = evaluate(Halved(inner), crystal()), PairStyle(Halved(inner))
        stepped(style, crystal())
        monkeypatch.setitem(elementwise.EXACT, "fmax", lambda x, y: 2 * x)
        style._terms[0].eager._rechecks[inner].seconds_left = -1.0
        assert_same(stepped(style, crystal()), expected, 1e-6, EVERYTHING[:3])
        assert "traced, it gives atom" in inner.verifier.table_reason

    def test_no_compiler(self, monkeypatch, tmp_path, reference):
        monkeypatch.setenv("CXX", "none")
        monkeypatch.setenv("MLPOT_CACHE", str(tmp_path))
        monkeypatch.setattr(eager, "_ATOMS_AT_ONCE", 7)
        atoms = crystal() + Atoms("C", [[1, 1, 9]])
        atoms.pbc = False
        with pytest.warns(UserWarning, match="stays in eager mode: no C.. compiler"):
            found = stepped(PairStyle(all_kernels()), atoms)
        reference.get_forces(atoms)
        assert_same(found, reference.results, 1e-8, EVERYTHING[:3])


@pytest.mark.parametrize(
    ("potential", "reason"),
    [
        (message_passing, "passes messages over 9 Å.*`mlpot export`"),
        (lambda: network() + mlpot.wrap(double_loop), "double_loop .* function of a whole structure"),
        (lambda: mlpot.wrap_pair(with_charges, 4.0), "reads charges"),
        (lambda: mlpot.wrap(charged_loop, cutoff=4.0), "reads charges"),
        (lambda: mlpot.wrap(in_own_box, cutoff=3.0), "has a box built into it.*take the box as an argument"),
        (lambda: Coulomb({"Si": 1, "C": -1}), "Coulomb.* not confined to a cutoff"),
        (lambda: network() + Coulomb("learned", elements=["Si", "C"]), "its charges are learned"),
        (lambda: network() + Coulomb() + Coulomb(), "two Coulomb"),
        (lambda: Subset(network(), [0, 1]), "applies to a subset"),
        (lambda: WithWall(3.0), "reads the positions"),
        (lambda: WithField(3.0), "fails without positions, charges and the cell"),
        (lambda: Gossip(3.0), "as with message passing"),
        (lambda: network([6, 8]), "does not know the element Si: it has C, O"),
        (lambda: Halved(network([6, 8])), "Si.* it has C, O"),
        (lambda: Halved(mlpot.wrap_pair(with_charges, 4.0)), "with_charges.* reads charges"),
        (lambda: Halved(mlpot.wrap(in_own_box, cutoff=3.0)), "has a box built into it.*take the box"),
        (lambda: Halved(Subset(network(), [0, 1])), "applies to a subset"),
        (lambda: Halved(message_passing()), "passes messages over 9 Å.*i-PI"),
    ],
)
def test_what_cannot_be_right_is_refused(potential, reason, tmp_path, capsys):
    mlpot.save(potential(), model := tmp_path / "model.mlpot")
    options = ["--trust-code", "--elements", "Si", "C", "--output", str(tmp_path / "out.pkl")]
    assert main(["lammps", str(model), *options]) == 1
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert re.search(reason, line) and not printed.out and list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["missing.mlpot"], "cannot find the model file"),
        (["damaged.mlpot"], "is damaged"),
        (["pair.mlpot", "--elements", "C"], "--trust-code"),
        (["pair.mlpot", "--trust-code"], "--elements"),
        (["net.mlpot", "--elements", "Si\nshell"], "chemical symbols"),
        (["net.mlpot", "--output", "net.mlpot"], "also an input"),
        (["net.mlpot", "--output", "net.pt"], "as a pickle"),
        (["net.mlpot", "--output", 'a"\nshell b'], "without quotes"),
    ],
)
def test_bad_arguments(arguments, reason, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mlpot.save(network(), "net.mlpot")
    mlpot.save(morse_pair(), "pair.mlpot")
    (tmp_path / "damaged.mlpot").write_bytes((tmp_path / "net.mlpot").read_bytes()[:200])
    assert main(["lammps", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line and len(list(tmp_path.iterdir())) == 3


def test_the_pickle_only_points_to_the_model(tmp_path, monkeypatch):
    def loaded(path):
        with open(path, "rb") as stream:
            return pickle.load(stream)

    (first := tmp_path / "first").mkdir()
    monkeypatch.chdir(first)
    mlpot.save(network(), "net.mlpot")
    lines = command("net.mlpot", "--dtype", "float64").splitlines()
    assert all(line.startswith("# ") for line in lines[:-2])
    assert lines[-2:] == ["pair_style mliap unified net.lammps.pkl 0", "pair_coeff * * C Si"]
    assert 'unified "a $b.pkl" 0' in command("net.mlpot", "--output", "a $b.pkl")
    content = (first / "net.lammps.pkl").read_bytes()
    # Pickles that users have written hold these names for ever.
    texts = [text for _, text, _ in pickletools.genops(content) if isinstance(text, str)]
    assert texts[:2] == ["mlpot.adapters.lammps", "_from_pickle"] and len(content) < 1000
    assert loaded(first / "net.lammps.pkl")._terms[0].term.dtype == torch.float64

    second = shutil.copytree(first, tmp_path / "second")
    mlpot.save(morse_pair(), second / "net.mlpot")
    with pytest.raises(mlpot.MLPotError, match="second.*trust_code"):
        loaded(second / "net.lammps.pkl")
    (second / "net.mlpot").unlink()
    assert loaded(second / "net.lammps.pkl").rcutfac == 4.5 / 2
    (first / "net.mlpot").unlink()
    with pytest.raises(mlpot.MLPotError, match="cannot find the model file .*second.* or .*first"):
        loaded(second / "net.lammps.pkl")
    monkeypatch.setattr(pointer, "FORMAT_VERSION", 0)
    with pytest.raises(mlpot.MLPotError, match="upgrade mlpot"):
        loaded(second / "net.lammps.pkl")


@pytest.fixture
def copper_gold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mlpot.save(network([29, 79]), "net.mlpot")
    return Atoms("CuAuCu", np.eye(3) * 2, cell=[6, 6, 6], pbc=True)


@pytest.mark.parametrize("order", [None, ["Cu", "Au"]])
@pytest.mark.parametrize("told_by", ["masses", "comments", "labels"])
def test_the_order_comes_from_a_data_file(copper_gold, tmp_path, told_by, order, capsys):
    if told_by == "comments":
        copper_gold.set_masses([5.0, 5.0, 5.0])
    sections = {"atom_type_labels": True} if told_by == "labels" else {"masses": True}
    ase.io.write(data := tmp_path / "alloy.data", copper_gold, "lammps-data", specorder=order, **sections)
    if told_by == "masses":
        data.write_bytes(re.sub("#.*", "", data.read_text()).replace("\n", "\r\n").encode())
    expected = order or ["Au", "Cu"]
    assert command("net.mlpot", "--data", data).endswith(f"pair_coeff * * {' '.join(expected)}\n")
    assert not capsys.readouterr().err
    assert main(["lammps", "net.mlpot", "--data", "alloy.data", "--elements", *expected[::-1]]) == 1
    assert f"alloy.data: atom type 1 is {expected[0]}" in capsys.readouterr().err


def test_an_order_that_nothing_tells_is_asked_for_or_called_a_guess(copper_gold, capsys):
    ase.io.write("bare.data", copper_gold, "lammps-data")
    assert command("net.mlpot", "--data", "bare.data", "--elements", "Au", "Cu").endswith("* * Au Cu\n")
    for options, message in (
        ("--data bare.data", "tells the element of atom type 1: give --elements"),
        ("--data bare.data --elements Au", "has 2 atom types"),
        ("--data net.mlpot", "no LAMMPS data file"),
        ("--data bare.data --output bare.data", "also an input"),
    ):
        assert main(["lammps", "net.mlpot", *options.split()]) == 1
        assert message in capsys.readouterr().err
    assert "must match the order of the data file's atom types: 1 = Cu, 2 = Au" in command("net.mlpot")
    assert re.search("Cu Au is a guess.*alphabetically: Au Cu", capsys.readouterr().err)


@pytest.mark.filterwarnings("error")
def test_masses_tell_a_swap_from_an_isotope():
    with pytest.raises(mlpot.MLPotError, match=r"type 1 Cu.* that of Au.*pair_coeff \* \* Au Cu"):
        require_matching_masses([197, 63.5], {1: 29}, [29, 79])
    with pytest.raises(mlpot.MLPotError, match="Ni Co"):
        require_matching_masses([58.69, 58.93], {1: 27, 2: 28}, [27, 28])
    require_matching_masses([2.014, 16.0, 1.0], {1: 1, 2: 8, 3: 1}, [1, 8])
    for masses, elements in (([12.011, 12.011], {1: 1, 2: 6}), ([1.0, 1.0], {1: 1, 2: 6}), ([1.0], {1: 6})):
        with pytest.warns(UserWarning, match="but its mass"):
            require_matching_masses(masses, elements, [1, 6])


def test_kokkos_is_refused_before_its_arrays_are_read():
    data = type("MLIAPDataPy", (), {"__module__": "mliap_unified_couple_kokkos"})()
    with pytest.raises(mlpot.MLPotError, match="KOKKOS.*without `-k on` and `-sf kk`"):
        PairStyle(network()).compute_forces(data)
