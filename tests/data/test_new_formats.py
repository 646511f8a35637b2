"""A format that mlpot lacks: read by a user's function, or added as one file and a line in the table."""

import os
from pathlib import Path

import pytest

import mlpot
from mlpot.data import formats
from mlpot.data.formats.table import FORMATS, TEXT, Format, imported
from mlpot.data.loading import load_files
from mlpot.data.options import ReadOptions
from mlpot.training import StructureDataModule

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KCAL = 0.0433641042  # eV
# It moves one object from frame to frame, as scripts often do.
READER = """
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

def read(path):
    atoms = Atoms("H2")
    for line in path.read_text().splitlines():
        distance, energy, force = map(float, line.split())
        atoms.positions[1, 2] = distance
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=[[0, 0, -force], [0, 0, force]])
        yield atoms

def one(path):
    return Atoms("H", info={"E": -13.6})

def nothing(path):
    pass
"""
BUILT_IN = """
from ase import Atoms
from mlpot.data.formats.common import atomic_number, read_blocks, reals

def read(path, options):
    return read_blocks(path, "frame", "done", _frame)

def _frame(block):
    (line, words), *rows = block
    numbers = [atomic_number(row[0]) for _, row in rows]
    info = {"energy": reals(words[1:], 1, line)[0], "energy_unit": "meV"}
    return Atoms(numbers, [reals(row[1:], 3, line) for line, row in rows], info=info)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Scans.py").write_text(READER)
    Path("a.scan").write_text("0.7 -100 3\n0.8 -90 -2\n")
    Path("b.scan").write_text("0.9 -80 -4\n")


def test_a_users_reader_gets_patterns_units_and_keys():
    frames = mlpot.read("*.scan", format="Scans.py:read", units="kcal/mol")
    assert [atoms.positions[1, 2] for atoms in frames] == [0.7, 0.8, 0.9]
    assert [atoms.get_potential_energy() / KCAL for atoms in frames] == pytest.approx([-100, -90, -80])
    assert [atoms.get_forces()[1, 2] / KCAL for atoms in frames] == pytest.approx([3, -2, -4])
    (atoms,) = mlpot.read("a.scan", format="Scans.py:one", energy_key="E")
    assert atoms.get_potential_energy() == -13.6


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        ("Scans.py:read", "0.7 -1 0\n0.8 x 0\n", "a.scan, frame 1: could not convert"),
        ("Scans.py:read", "0.7 nan 0\n", "a.scan, frame 0: energy holds NaN"),
        ("Scans.py:read", "", "a.scan: .*no frames"),
        ("Scans.py:nothing", "", "must yield ase.Atoms, not NoneType"),
        ("Scans.py:absent", "", "defines no 'absent'"),
    ],
)
def test_errors_of_a_users_reader_name_their_place(reader, text, message):
    Path("a.scan").write_text(text)
    with pytest.raises(mlpot.MLPotError, match=message):
        mlpot.read("a.scan", format=reader)


def test_the_cache_is_kept_until_the_users_reader_is_edited():
    def energies_and_entry():
        frames, _ = load_files(["*.scan"], ReadOptions(format="Scans.py:read"), Path("cache"))
        (entry,) = Path("cache").glob("*.h5")
        return [frame.labels["energy"] for frame in frames], os.stat(entry).st_ino

    StructureDataModule("*.scan", format="Scans.py:read", cache="cache").setup()
    (written,) = Path("cache").glob("*.h5")
    assert ([-100, -90, -80], os.stat(written).st_ino) == energies_and_entry()
    Path("Scans.py").write_text(READER.replace("energy=energy", "energy=energy / 10"))
    assert energies_and_entry()[0] == [-10, -9, -8]


def test_one_file_and_one_line_add_a_format(tmp_path, monkeypatch):
    Path("made_up.py").write_text(BUILT_IN)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    monkeypatch.setitem(FORMATS, "made-up", Format("made_up:read", TEXT + rb"frame\s"))
    Path("any name").write_text("# a note\nFRAME -500\nH 0 0 0\ndone\n")
    assert mlpot.read("any name")[0].get_potential_energy() == -0.5
    Path("any name").write_text("frame -500\nH 0 0\ndone\n")
    with pytest.raises(mlpot.MLPotError, match=r"any name, frame 0 \(line 1\): line 2 has 2 values"):
        mlpot.read("any name")


def test_all_that_the_table_names_exists():
    names = [name for each in FORMATS.values() for name in (each.reader, each.other_files) if name]
    assert all(map(imported, names))
