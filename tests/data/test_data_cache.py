"""Sources, and the cache on disk."""

import errno
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from mlpot.data import cache, loading
from mlpot.data.cache import CacheEntry, Findings
from mlpot.data.labelled import Frames
from mlpot.data.reading import ReadOptions
from mlpot.errors import InputError
from mlpot.serving import metrics
from mlpot.serving.samples import join_samples
from mlpot.training.data import StructureDataModule
from tests.helpers import files_up_to, morse_pair

pytestmark = pytest.mark.slow


def dimer(energy, symbols="H2", **info):
    atoms = Atoms(symbols, [[0, 0, 0], [0, 0, 2.5]], info=info)
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=[[0, 0, 1.0], [0, 0, -1.0]])
    return atoms


def write(path, energies, **info):
    ase.io.write(path, [dimer(float(energy), **info) for energy in energies])
    return path


def energies(source, folder, **options):
    frames, _ = loading.load_files(source, ReadOptions(**options), folder)
    return [frame.labels["energy"].item() for frame in frames]


def no_findings():
    return Findings("", [])


@pytest.fixture
def readings(monkeypatch):
    """One entry for each time that a source is parsed."""
    calls, iterate = [], loading.iterate

    def counted(*arguments):
        calls.append(arguments)
        yield from iterate(*arguments)

    monkeypatch.setattr(loading, "iterate", counted)
    return calls


def test_a_source_is_parsed_once_however_many_ask(tmp_path, readings):
    source = write(tmp_path / "a.xyz", range(900))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: energies(source, tmp_path / "cache"), range(3)))
    assert results == [list(range(900))] * 3
    assert len(readings) == 1


def test_an_edit_is_noticed_even_with_the_size_and_time_restored(tmp_path):
    source = write(tmp_path / "a.xyz", [1, 2])
    before = source.stat()
    assert energies(source, tmp_path / "cache") == [1, 2]
    os.utime(write(source, [3, 4]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert source.stat().st_size == before.st_size
    assert energies(source, tmp_path / "cache") == [3, 4]
    assert len(list((tmp_path / "cache").glob("*.h5"))) == 1


def test_changed_options_and_new_files_are_noticed(tmp_path):
    write(tmp_path / "a.xyz", [1], other=7.0)
    pattern = str(tmp_path / "*.xyz")
    assert energies(pattern, tmp_path / "cache") == [1]
    assert energies(pattern, tmp_path / "cache", energy_key="other") == [7]
    assert energies(pattern, tmp_path / "cache", units="kcal/mol") == pytest.approx([0.0433641], rel=1e-5)
    write(tmp_path / "b.xyz", [2], other=7.0)
    assert energies(pattern, tmp_path / "cache") == [1, 2]


def test_another_version_is_written_anew(tmp_path, readings, monkeypatch):
    source = write(tmp_path / "a.xyz", [1])
    energies(source, tmp_path)
    monkeypatch.setattr(cache, "CACHE_VERSION", cache.CACHE_VERSION + 1)
    assert energies(source, tmp_path) == [1]
    assert len(readings) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:600] + bytes(200) + content[800:],
        lambda content: content.replace(np.float64(2.5).tobytes(), np.float64(2.6).tobytes()),
    ],
)
def test_a_damaged_entry_is_written_anew(tmp_path, readings, damage):
    source = write(tmp_path / "a.xyz", [1, 2])
    energies(source, tmp_path)
    (entry,) = tmp_path.glob("*.h5")
    entry.write_bytes(damage(entry.read_bytes()))
    assert energies(source, tmp_path) == [1, 2]
    assert len(readings) == 2


def test_damage_during_a_run_is_an_error(tmp_path):
    frames, _ = loading.load_files(write(tmp_path / "a.xyz", [1]), ReadOptions(), tmp_path)
    (entry,) = tmp_path.glob("*.h5")
    entry.write_bytes(entry.read_bytes().replace(np.float64(2.5).tobytes(), np.float64(2.6).tobytes()))
    with pytest.raises(InputError, match="damaged"):
        frames[0]


def test_a_killed_writer_leaves_no_entry_and_no_litter(tmp_path):
    script = """
import os, pathlib, signal, sys
from mlpot.data import loading
loading._findings = lambda survey: os.kill(os.getpid(), signal.SIGKILL)
loading.load_files(sys.argv[1], loading.ReadOptions(), pathlib.Path(sys.argv[2]))
"""
    source = write(tmp_path / "a.xyz", [1, 2])
    assert subprocess.run([sys.executable, "-c", script, source, tmp_path]).returncode == -signal.SIGKILL
    assert list(tmp_path.glob("*.tmp")) and not list(tmp_path.glob("*.h5"))
    assert energies(source, tmp_path) == [1, 2]
    assert not list(tmp_path.glob("*.tmp"))


def test_a_source_that_changes_while_it_is_read_is_refused(tmp_path):
    source = write(tmp_path / "a.xyz", [1])
    entry = CacheEntry(tmp_path, "a", [source])
    write(source, [1, 2])
    with pytest.raises(InputError, match="a.xyz changed while"):
        entry.fill(Frames.numbered([dimer(1.0)], "a"), no_findings)


def test_a_folder_that_cannot_be_made_names_the_option(tmp_path):
    source = write(tmp_path / "a.xyz", [1])
    with pytest.raises(InputError, match="`cache` option"):
        energies(source, source / "cache")


@pytest.mark.parametrize("room", [0, 2000, 300_000, 530_000])
def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, room):
    frames, entry = Frames.numbered([dimer(1.0)] * 1500, "a"), CacheEntry(tmp_path, "a", [])
    with files_up_to(room), pytest.raises(InputError, match=f"{entry.path.name}.*too large.*`cache` option"):
        entry.fill(frames, no_findings)
    assert not list(tmp_path.iterdir())
    assert len(entry.fill(frames, no_findings)[0]) == 1500


@pytest.mark.parametrize("number", [errno.ENOLCK, 524])
def test_two_writers_on_a_disk_without_locks(tmp_path, monkeypatch, number):
    def refuse(*arguments):
        raise OSError(number, "no locks here")

    def fill(frames):
        return CacheEntry(tmp_path, "a", []).fill(frames, no_findings)[0]

    def overtaken():
        yield frames[0]
        assert len(fill(frames)) == 2
        yield frames[1]

    monkeypatch.setattr("fcntl.flock", refuse)
    frames = Frames.numbered([dimer(1.0), dimer(2.0)], "a")
    assert [frame.labels["energy"] for frame in fill(overtaken())] == [1, 2]
    assert [path.suffix for path in tmp_path.iterdir()] == [".h5"]


def test_all_that_wrapped_code_may_read_survives(tmp_path):
    info = {
        "config_type": "bulk Å",
        "charge": np.int64(-1),
        "flag": True,
        "nothing": None,
        "phase": 1j,
        "nested": {"k": (1, [2.5, "array"]), 3: ""},
        "field": np.arange(6.0).reshape(2, 3).T,
        "empty": np.zeros((0, 3)),
        "weight": 3.0,
    }
    atoms = dimer(1.0, **info, opaque=object())
    atoms.set_initial_charges([0.5, -0.5])
    arrays = {"tags": np.array([4, 5]), "names": np.array(["a", "bc"]), "kinds": np.array(["x", 2], object)}
    atoms.arrays.update(arrays)
    frames, findings = CacheEntry(tmp_path, "a", []).fill(Frames.numbered([atoms], "a"), no_findings)
    # Spawned workers and ranks get their copy this way.
    (frame,) = pickle.loads(pickle.dumps(frames))
    np.testing.assert_equal(frame.structure.info, info)
    np.testing.assert_equal(frame.structure.arrays, arrays)
    assert frame.structure.charges.tolist() == [0.5, -0.5]
    assert (frame.weights, frame.place) == ((3, 3, 3), "a, frame 0")
    assert len(findings.warnings) == 1 and "'opaque'" in findings.warnings[0]


@pytest.mark.parametrize(("limit", "value"), [("FRAMES_IN_MEMORY", 4), ("ATOMS_IN_MEMORY", 8)])
def test_only_large_sources_are_cached_unasked(tmp_path, monkeypatch, limit, value):
    monkeypatch.setenv("MLPOT_CACHE", str(tmp_path))
    monkeypatch.setattr(loading, limit, value)
    assert energies(write(tmp_path / "small.xyz", range(4)), None) == list(range(4))
    assert not (tmp_path / "data").exists()
    assert energies(write(tmp_path / "large.xyz", range(9)), None) == list(range(9))
    assert len(list(tmp_path.glob("data/*.h5"))) == 1


@pytest.mark.parametrize("cached", [False, True])
def test_samples_carry_labels_weights_and_fixed_terms(tmp_path, cached):
    files = [write(tmp_path / "a.xyz", [2], energy_weight=5.0), write(tmp_path / "b.xyz", [6])]
    data = StructureDataModule(files, validation_fraction=0, cache=tmp_path if cached else None)
    potential = morse_pair()
    sample = join_samples(list(data.samples_of("train", potential)))
    assert sample.labels.energy.tolist() == [1, 3]
    assert sample.weights.tolist() == [[5, 1, 1], [1, 1, 1]]
    assert list(sample.known) == [potential]
    assert (list(data.splits()), data.elements(), data.input_files()) == (["train"], [1], files)


@pytest.mark.parametrize("cached", [False, True])
def test_training_keeps_rare_elements_and_isolated_atoms(tmp_path, cached):
    alone = Atoms("H")
    alone.calc = SinglePointCalculator(alone, energy=-1.0)
    ase.io.write(tmp_path / "a.xyz", [*(dimer(1.0) for _ in range(18)), dimer(2.0, "HF"), alone])
    data = StructureDataModule(
        tmp_path / "a.xyz", validation_fraction=0.95, cache=tmp_path if cached else None
    )
    kept = [frame.structure.numbers.tolist() for frame in data.splits()["train"]]
    assert kept[-2:] == [[1, 9], [1]] and len(kept) <= 3
    assert len(kept) - 1 in data.representatives()
    assert len(data.splits()["validation"].sizes) == 20 - len(kept)


def test_the_survey_is_given_once_also_from_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loading.Survey, "report", lambda self: "what was found")
    monkeypatch.setattr(loading.Survey, "warnings", lambda self, **_: ["something odd"])
    source = write(tmp_path / "a.xyz", [1, 2])
    for _ in range(2):
        data = StructureDataModule(source, cache=tmp_path)
        with pytest.warns(UserWarning, match="something odd") as caught:
            data.setup("fit")
            data.setup("fit")
        assert len(caught) == capsys.readouterr().out.count("what was found") == 1


@pytest.mark.parametrize(
    ("train", "words"), [([], "empty"), (3, "not int"), (["a.xyz", Atoms("H")], "and str")]
)
def test_what_is_no_source_is_refused(train, words):
    with pytest.raises(InputError, match=words):
        StructureDataModule(train)


def test_the_error_table_says_when_it_takes_a_sample(monkeypatch):
    monkeypatch.setattr(metrics, "_MOST_FRAMES", 3)
    # The atoms are out of each other's reach, so the model gives zero.
    frames = [dimer(2.0 * index) for index in range(9)]
    for atoms in frames:
        atoms.positions[1, 2] = 9.0
    data, potential = StructureDataModule(frames, frames[:2]), morse_pair()
    rows = metrics.error_rows(potential, {name: data.samples_of(name, potential) for name in data.splits()})
    assert [(title, row["frames"], row["energy_mae"]) for title, row in rows] == [
        ("train (a sample of 9)", 3, 4.0),
        ("validation", 2, 0.5),
    ]
