"""One frame in every format, files from other projects, and ways to name a source."""

import bz2
import gzip
import json
import lzma
import re
import runpy
import sqlite3
import tarfile
from contextlib import closing

import ase.cli.main
import ase.db
import ase.io
import ase.units
import h5py
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms

import mlpot
from mlpot.cli import main
from mlpot.data.reading import source_files
from tests.helpers import morse_pair, shared

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CELL = np.array([[4.0, 0, 0], [1, 5, 0], [0, 0, 2]])
POSITIONS = np.array([[0.0, 0, 0], [1, 1.5, 0]])
FORCES = np.array([[0.5, 0, -1], [-0.5, 0, 1]])
STRESS = np.array([0.01, 0.02, 0.03, 0.04, 0.05, 0.06])
VIRIAL = np.array([-0.4, -2.4, -2.0, -2.4, -0.8, -1.6, -2.0, -1.6, -1.2])
KCAL = 0.0433641042

MTP = """BEGIN_CFG
 Size
    2
 Supercell
    4 0 0
    1 5 0
    0 0 2
 AtomData: id type cartes_x cartes_y cartes_z fx fy fz
    1 1 0.0 0.0 0.0 0.5 0.0 -1.0
    2 0 1.0 1.5 0.0 -0.5 0.0 1.0e0
 Energy
    -1.5e0
 PlusStress: xx yy zz xy yz xz
    -0.4 -0.8 -1.2 -2.4 -1.6 -2.0
 Feature EFS_by VASP
END_CFG
"""
N2P2 = """begin set=train
comment by hand
lattice 4 0 0
lattice 1 5 0
lattice 0 0 2
atom 0.0 0.0 0.0 Si 0.1 0.0 0.5 0.0 -1.0
atom 1.0 1.5 0.0 C -0.1 0.0 -0.5 0.0 1.0e0
energy -1.5e0
charge 0.0
end
"""
TEXTS = {"mtp": (MTP, {"elements": "C,Si"}), "n2p2": (N2P2, {"units": "eV,Angstrom"})}


def assert_is_the_frame(atoms, stress=True, scale=1):
    assert atoms.get_chemical_symbols() == ["Si", "C"] and atoms.pbc.all() and not atoms.constraints
    assert atoms.cell.array == pytest.approx(CELL) and atoms.positions == pytest.approx(POSITIONS)
    assert atoms.get_potential_energy() == pytest.approx(-1.5 * scale)
    assert atoms.get_forces() == pytest.approx(FORCES * scale)
    if stress:
        assert atoms.get_stress() == pytest.approx(STRESS)


def frame(energy=-1.5):
    atoms = Atoms("SiC", POSITIONS, cell=CELL, pbc=True, constraint=FixAtoms([0]))
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=FORCES, stress=STRESS)
    return atoms


def written(path, text):
    path.write_bytes(text.encode())
    return path


def deepmd(folder, suffix, **changes):
    tables = {"coord": POSITIONS, "box": CELL, "energy": [-1.5], "force": FORCES, "virial": VIRIAL} | changes
    home = folder / "set.000" if suffix == "npy" else folder
    home.mkdir(parents=True)
    written(folder / "type.raw", "1\n0\n")
    written(folder / "type_map.raw", "C\nSi1\n")
    for name, values in tables.items():
        (np.save if suffix == "npy" else np.savetxt)(home / f"{name}.{suffix}", [np.ravel(values)] * 2)
    return folder


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    "change",
    [
        str,
        str.upper,
        str.lower,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n# a note\n" + text.replace("\n", " \n\n").rstrip(),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace("e0", "D+00"),
    ],
)
def test_text_formats_however_they_are_saved(tmp_path, name, change):
    text, options = TEXTS[name]
    _, atoms = mlpot.read(written(tmp_path / "any name", change(text * 2)), **options)
    assert_is_the_frame(atoms, stress=name == "mtp")


def test_mtp_in_fractional_coordinates(tmp_path):
    text = MTP.replace("cartes", "direct").replace("1.0 1.5 0.0", "0.175 0.3 0.0")
    assert_is_the_frame(mlpot.read(written(tmp_path / "a.cfg", text), elements=["C", "Si"])[0])


@pytest.mark.parametrize(
    ("name", "second", "message"),
    [
        ("mtp", MTP[:-30], "cut off"),
        ("mtp", MTP[:-30] + "\n" + MTP, "cut off"),
        ("mtp", MTP.replace("-1.5e0", "nan"), "energy holds NaN"),
        ("mtp", MTP.replace("    2\n", "    3\n"), "Size is 3"),
        ("mtp", MTP.replace("1.5 0.0", "1,5 0.0"), "line 26.*1,5"),
        ("mtp", MTP.replace("    2 0", "    2 2"), "up to 2.*elements option"),
        ("mtp", MTP.replace("PlusStress", "Stress"), "'Stress:' is none of"),
        ("n2p2", N2P2[:-30], "cut off"),
        ("n2p2", N2P2.replace("-0.5", "NaN"), "forces holds NaN"),
        ("n2p2", N2P2.replace("-0.1 ", ""), "line 17 has 8"),
    ],
)
def test_errors_name_file_and_frame(tmp_path, name, second, message):
    text, options = TEXTS[name]
    with pytest.raises(mlpot.MLPotError, match=rf"^\S*data, frame 1 \(line \d+\): .*{message}"):
        mlpot.read(written(tmp_path / "data", text + second), **options)


@pytest.mark.parametrize("suffix", ["raw", "npy"])
def test_deepmd(tmp_path, suffix):
    folder = deepmd(tmp_path / "system", suffix)
    assert_is_the_frame(mlpot.read(folder)[1])
    assert set(source_files(folder)) == {path for path in folder.rglob("*") if path.is_file()}
    (folder / "type_map.raw").unlink()
    with pytest.raises(mlpot.MLPotError, match="elements option"):
        mlpot.read(folder)
    (folder / "nopbc").touch()
    atoms = mlpot.read(folder, elements="C Si")[0]
    assert not atoms.pbc.any() and "stress" not in atoms.calc.results


def test_deepmd_tables_must_agree(tmp_path):
    with pytest.raises(mlpot.MLPotError, match="frame 0: .*force.npy has 3 values"):
        mlpot.read(deepmd(tmp_path / "a", "npy", force=FORCES[0]))
    written(deepmd(tmp_path / "b", "raw") / "energy.raw", "-1.5\n")
    with pytest.raises(mlpot.MLPotError, match="frame 1: .*energy.raw has fewer frames"):
        mlpot.read(tmp_path / "b")


def test_deepmd_mixed_types(tmp_path):
    (atoms, _) = mlpot.read(deepmd(tmp_path, "npy", real_atom_types=[-1, 1]))
    assert str(atoms.symbols) == "Si" and atoms.get_forces().tolist() == [[-0.5, 0, 1]]


def test_a_folder_of_systems_is_read_in_natural_order(tmp_path):
    for number in (10, 2):
        deepmd(tmp_path / "all" / f"run_{number}", "npy", energy=[-number])
    for source in (tmp_path / "all", tmp_path / "all/run_*"):
        assert [atoms.get_potential_energy() for atoms in mlpot.read(source)] == [-2, -2, -10, -10]


def test_npz_without_units_needs_the_option(tmp_path):
    path = tmp_path / "a.npz"
    labels = {"energies": [-1.5], "forces": [FORCES], "old_energies": [7], "old_forces": [2 * FORCES]}
    np.savez(path, nuclear_charges=[14, 6], coords=[POSITIONS], cell=CELL, **labels)
    with pytest.raises(mlpot.MLPotError, match="units option"):
        mlpot.read(path)
    assert_is_the_frame(mlpot.read(path, units="kcal/mol")[0], stress=False, scale=KCAL)
    assert mlpot.read(path, units="eV", energy_key="old_energies")[0].get_potential_energy() == 7


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("an entry was unpickled",)


def test_sgdml_states_its_units_and_nothing_is_unpickled(tmp_path):
    path, pickled = tmp_path / "a.npz", np.array([Tripwire()])
    arrays = {"z": [14, 6], "R": [POSITIONS], "F": [FORCES], "lattice": CELL.T}
    np.savez(path, E=[[-1.5]], e_unit="kcal/mol", r_unit=b"Ang", notes=pickled, **arrays)
    assert_is_the_frame(mlpot.read(path)[0], stress=False, scale=KCAL)
    np.savez(path, E=pickled, **arrays)
    with pytest.raises(mlpot.MLPotError, match="E is pickled"):
        mlpot.read(path, units="eV")


@pytest.mark.parametrize("name", ["a.traj", "a.db", "a.json", "a.xyz", "postgres@1[2].traj"])
@pytest.mark.parametrize("packing", [None, (".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_what_ase_writes_keeps_the_forces_on_fixed_atoms(tmp_path, name, packing):
    path = tmp_path / name
    ase.io.write(first := tmp_path / f"first{path.suffix}", [frame(), frame()])
    first.rename(path)
    if packing:
        packed = path.with_name(name + packing[0])
        packed.write_bytes(packing[1].compress(path.read_bytes()))
        path = packed
    _, atoms = mlpot.read(path)
    assert_is_the_frame(atoms)


def test_schnetpack_database(tmp_path):
    database = ase.db.connect(tmp_path / "a.db")
    database.write(frame().copy(), data={"energy": np.array([-1.5]), "forces": FORCES / KCAL})
    with pytest.raises(mlpot.MLPotError, match="units option"):
        mlpot.read(tmp_path / "a.db")
    units = {"energy": "eV", "forces": "kcal/mol/Ang"}
    database.metadata = {"_property_unit_dict": units, "_distance_unit": "Ang"}
    assert_is_the_frame(mlpot.read(tmp_path / "a.db")[0], stress=False)


def test_a_database_is_read_in_pages(tmp_path, monkeypatch):
    monkeypatch.setattr("mlpot.data.formats.database._PAGE", 2)
    ase.io.write(tmp_path / "a.db", [frame(-energy) for energy in range(5)])
    assert [atoms.get_potential_energy() for atoms in mlpot.read(tmp_path / "a.db")] == [0, -1, -2, -3, -4]


def test_another_sqlite_file_is_left_as_it_is(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "a.db")) as connection:
        connection.execute("CREATE TABLE other (x)")
    before = path.read_bytes()
    with pytest.raises(mlpot.MLPotError, match="not an ASE database"):
        mlpot.read(path)
    assert path.read_bytes() == before


def test_a_lammps_dump_needs_units_and_elements_and_has_no_energy(tmp_path):
    header = "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp pp\n0 4\n0 5\n0 2\n"
    atoms = "ITEM: ATOMS id type x y z fx fy fz\n1 2 0 0 0 0.5 0 -1\n2 1 1 1.5 0 -0.5 0 1\n"
    path = written(tmp_path / "a.dump", header + atoms)
    for options, needed in (({}, "units"), ({"units": "eV"}, "elements")):
        with pytest.raises(mlpot.MLPotError, match=f"{needed} option"):
            mlpot.read(path, **options)
    (atoms,) = mlpot.read(path, units="kcal/mol", elements="C,Si")
    assert str(atoms.symbols) == "SiC" and list(atoms.calc.results) == ["forces"]
    assert atoms.get_forces() == pytest.approx(FORCES * KCAL)


def hdf5(path, systems):
    with h5py.File(path, "w") as file:
        for home, changes in systems.items():
            tables = {
                "coord": POSITIONS,
                "box": CELL,
                "energy": -1.5,
                "force": FORCES,
                "virial": VIRIAL,
            } | changes
            file[f"{home}/type.raw"], file[f"{home}/type_map.raw"] = [1, 0], np.array([b"C", b"Si"])
            file[f"{home}/nopbc"] = tables.pop("nopbc", False)
            for part in ("set.000", "set.001"):
                for name, values in tables.items():
                    file[f"{home}/{part}/{name}.npy"] = [np.ravel(values)] * 2
    return path


def test_deepmd_hdf5_with_several_systems_and_sets(tmp_path):
    systems = {"a/run_10": {"nopbc": True}, "a/run_2": {}, "b": {"real_atom_types": [-1, 0], "energy": -7}}
    frames = mlpot.read(hdf5(tmp_path / "any name", systems))
    assert len(frames) == 12
    assert_is_the_frame(frames[3])
    assert not frames[4].pbc.any() and "stress" not in frames[4].calc.results
    assert (str(frames[8].symbols), frames[8].get_potential_energy()) == ("C", -7)
    assert frames[8].get_forces().tolist() == [[-0.5, 0, 1]]
    content = hdf5(tmp_path / "one.h5", {"": {}}).read_bytes()
    (tmp_path / "one.h5.gz").write_bytes(gzip.compress(content))
    assert_is_the_frame(mlpot.read(tmp_path / "one.h5.gz")[3])
    (tmp_path / "one.h5").write_bytes(content[:-100])
    with pytest.raises(mlpot.MLPotError, match="one.h5.*truncated"):
        mlpot.read(tmp_path / "one.h5")


def test_another_hdf5_file_is_unsupported(tmp_path):
    with h5py.File(tmp_path / "ani.h5", "w") as file:
        file["CH4/coordinates"] = POSITIONS
    with pytest.raises(mlpot.MLPotError, match="ani.h5: this HDF5 file is unsupported"):
        mlpot.read(tmp_path / "ani.h5")


def test_elements_replace_a_type_map_of_other_names(tmp_path):
    folder = deepmd(tmp_path / "a", "raw")
    written(folder / "type_map.raw", "CT\nSZ\n")
    with pytest.raises(mlpot.MLPotError, match="CT is no element.*elements option"):
        mlpot.read(folder)
    assert_is_the_frame(mlpot.read(folder, elements="C,Si")[0])


def test_fitsnap_json(tmp_path):
    bar = -STRESS[np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2]])] * 1602176.634
    entry = {
        "AtomTypes": ["Si", "C"],
        "Lattice": CELL,
        "Positions": POSITIONS,
        "Forces": FORCES,
        "Stress": bar,
    }
    dataset = {"EnergyStyle": "electronvolt", "StressStyle": "bar", "Data": [entry | {"Energy": -1.5}]}
    text = "# by hand\n" + json.dumps({"Dataset": dataset}, default=np.ndarray.tolist)
    assert_is_the_frame(mlpot.read(written(tmp_path / "a.json", text))[0])


@pytest.mark.parametrize(
    ("name", "text", "option"),
    [
        ("a.xyz", "1\nenergy=-1\nH 0 0 0\n", {"elements": "O,H"}),
        ("a.xyz", "1\nenergy=-1\nH 0 0 0\n", {"stress_unit": "GPa"}),
        ("a.cfg", MTP, {"stress_unit": "GPa"}),
        ("a.cfg", MTP, {"forces_key": "REF_forces"}),
    ],
)
def test_an_option_with_no_effect_is_named(tmp_path, name, text, option):
    needed = {"elements": "C,Si"} if name == "a.cfg" else {}
    with pytest.warns(UserWarning, match=f"the {min(option)} option has no effect on .*{name}"):
        mlpot.read(written(tmp_path / name, text), **needed, **option)


@pytest.mark.filterwarnings("ignore:.*may be in")
def test_an_option_that_one_file_of_several_needs_gives_no_warning(tmp_path):
    paths = [written(tmp_path / "a.xyz", "1\nE=-13\nH 0 0 0\n"), written(tmp_path / "b.cfg", MTP)]
    assert_is_the_frame(mlpot.read(paths, elements="C,Si", energy_key="E")[1])


def test_the_masses_of_a_lammps_dump_are_kept(tmp_path):
    header = "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp pp\n0 4\n0 5\n0 6\n"
    rows = "ITEM: ATOMS id element mass x y z vx vy vz\n2 H 2.014 0 0 0 1 0 0\n1 O 16 1 0 0 0 0 0\n"
    _, atoms = mlpot.read(written(tmp_path / "a.dump", (header + rows) * 2), units="eV")
    assert atoms.get_masses().tolist() == [16, 2.014]
    assert atoms.get_velocities()[1, 0] * 1000 * ase.units.fs == pytest.approx(1)  # Å/ps


def test_lists_and_patterns_of_several_formats(tmp_path):
    ase.io.write(first := tmp_path / "a.traj", frame(-7))
    second = written(tmp_path / "b.data", N2P2)
    for source in ([first, str(second)], tmp_path / "*"):
        assert [atoms.get_potential_energy() for atoms in mlpot.read(source, units="eV")] == [-7, -1.5]
        assert source_files(source) == [first, second]


def test_one_file_of_several_may_lack_a_key_but_not_rename_it(tmp_path):
    text = "1\nProperties=species:S:1:pos:R:3:dft_force:R:3 energy=-1\nH 0 0 0 0 0 0\n"
    paths = [written(tmp_path / "a.xyz", "1\nenergy=-1\nH 0 0 0\n"), written(tmp_path / "b.xyz", text)]
    assert len(mlpot.read(paths, forces_key="dft_force")) == 2
    written(paths[0], text.replace("dft_force", "forces"))
    with pytest.raises(mlpot.MLPotError, match="a.xyz: no frame has the forces key"):
        mlpot.read(paths, forces_key="dft_force")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xyz", b"", "no frames"),
        ("a.xyz", "1\n\nH 0 0 0\n".encode("utf-16"), "UTF-16"),
        ("a.xyz.gz", gzip.compress(b"1\n\nH 0 0 0\n" * 2000, mtime=0)[:-20], "ended before"),
        ("a.xyz.xz", b"not packed", "not supported|ended before"),
        ("a.npz", b"PK\x03\x04 cut", "damaged"),
        ("a.traj", b"PickleTrajectory\x80\x02}.", "cannot be read as traj"),
        ("a.json", b'{"energy": 1}', "JSON is unsupported"),
        ("a.json", b'[{"@module": "pymatgen.core.structure"}]', "pymatgen's JSON is not supported"),
        ("a.tar.gz", gzip.compress(tarfile.TarInfo("a.xyz").tobuf(), mtime=0), "Unpack it"),
        ("a.zip", b"PK\x03\x04", "Unpack it"),
        ("notes", b"some words", "format option"),
        ("a.out", b"some words", "format option"),
    ],
)
def test_unreadable_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(mlpot.MLPotError, match=f"{name}.*({message})"):
        mlpot.read(tmp_path / name)


def test_sources_with_nothing_in_them(tmp_path):
    for source, message in (([], "empty"), (tmp_path / "*.xyz", "No such file"), (tmp_path, "is a folder")):
        with pytest.raises(mlpot.MLPotError, match=message):
            mlpot.read(source)


def test_evaluate_takes_the_options(tmp_path, capsys):
    mlpot.save(mlpot.wrap_pair("mlpot.calculators.morse:smooth_pair_energy", 5.0), tmp_path / "model.mlpot")
    data = str(written(tmp_path / "a.cfg", MTP))
    command = ["evaluate", str(tmp_path / "model.mlpot"), data, data, "--trust-code", "--json"]
    assert main(command) == 1 and "elements option" in capsys.readouterr().err
    assert main([*command, "--elements", "C,Si", "--units", "kcal/mol"]) == 0
    atoms = Atoms("SiC", POSITIONS, cell=CELL, pbc=True)
    atoms.calc = mlpot.MLPotCalculator(morse_pair(), compile=False)
    overall = json.loads(capsys.readouterr().out)["overall"]
    assert overall["frames"] == 2
    assert overall["energy_mae"] == pytest.approx(abs(atoms.get_potential_energy() + 1.5 * KCAL) / 2)


NEEDED = {
    "gap_dft_keys_with_decoys.xyz": {
        "energy_key": "dft_energy",
        "forces_key": "dft_force",
        "stress_key": "dft_virial",
    },
    "no_lattice_kcal.xyz": {"units": "kcal/mol"},
    "schnetpack_qm9.db": {"energy_key": "energy_U0"},
    "mtp_plusstress.cfg": {"elements": ["Au", "Ag", "Cu"]},
    "mtp_no_cell.cfg": {"elements": ["H"]},
    "n2p2_water_atomic_units/input.data": {"units": ("Hartree", "Bohr")},
    "n2p2_cu2s_ev/input.data": {"units": ("eV", "Angstrom")},
    "deepmd_raw_h2o": {"elements": ["O", "H"]},
    "rmd17_ethanol.npz": {"units": "kcal/mol"},
}


def test_files_from_other_projects():
    folder = shared("data/dialects")
    for name, entry in json.loads((folder / "expected.json").read_text())["files"].items():
        if options := NEEDED.get(name, {}):
            with pytest.raises((mlpot.MLPotError, UserWarning)) as refusal:
                mlpot.read(folder / name)
            assert all(re.search(f"{option} option", str(refusal.value)) for option in options), name
        frames, expected = mlpot.read(folder / name, **options), entry["frame0"]
        atoms, results = frames[0], frames[0].calc.results
        assert (len(frames), len(atoms)) == (entry["n_frames"], expected["n_atoms"]), name
        forces = atoms.get_forces() if "forces" in results else [None] * 3
        for found, wanted in (
            (atoms.get_potential_energy(), expected["energy_eV"]),
            (forces[0], expected["force_atom0_eV_per_A"]),
            (results.get("stress"), expected["stress_voigt_eV_per_A3"]),
        ):
            assert found is None if wanted is None else found == pytest.approx(wanted, rel=1e-6), name
        if "force_atom2_eV_per_A" in entry:
            assert forces[2] == pytest.approx(entry["force_atom2_eV_per_A"]), name
        if "position_atom0_A" in entry:
            assert atoms.positions[0] == pytest.approx(entry["position_atom0_A"]), name


def test_the_shared_inputs_that_were_misread(capsys):
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(shared("faults/files/check.py")))
    assert not ending.value.code, capsys.readouterr().out
