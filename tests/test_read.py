import json

import ase.io
import numpy as np
import pytest

import mlpot
from tests.helpers import ETHANOL_TEST, shared

FRAME = """2
Lattice="4 0 0 1 5 0 0 0 2" Properties=species:S:1:pos:R:3:forces:R:3 energy=-1.5e0 stress="1 6 5 6 2 4 5 4 3"
Si 0.0 0.0 0.0 0.5 0.0 -1.0
C 1.0 1.5 0.0 -0.5 0.0 1.0e0
"""
STRESS = 'stress="1 6 5 6 2 4 5 4 3"'


def read(tmp_path, text, **options):
    (tmp_path / "frames.xyz").write_bytes(text.encode())
    return mlpot.read(tmp_path / "frames.xyz", **options)


def test_equals_ase_on_a_clean_file():
    for ours, theirs in zip(mlpot.read(ETHANOL_TEST), ase.io.read(ETHANOL_TEST, ":"), strict=True):
        assert ours == theirs and ours.info == theirs.info
        assert ours.get_potential_energy() == theirs.get_potential_energy()
        assert np.array_equal(ours.get_forces(), theirs.get_forces())


@pytest.mark.parametrize(
    "text",
    [
        FRAME,
        "\ufeff" + FRAME.replace("\n", "\r\n"),
        "\n" + FRAME + "\n\n" + FRAME.rstrip(),
        FRAME.replace(" ", "\t"),
        FRAME.lower(),
        FRAME.upper(),
        FRAME.replace("e0", "D+00"),
        FRAME.replace("energy", "REF_energy").replace("forces", "dft_force"),
        FRAME.replace("energy=", "energy=7 energy_sigma=0.1 free_energy="),
        FRAME.replace(STRESS, 'stress="1 2 3 4 5 6"'),
        FRAME.replace(STRESS, 'virial="-40 -240 -200 -240 -80 -160 -200 -160 -120"'),
        FRAME.replace("S:1", "S:1:move_mask:L:1").replace("Si ", "Si F ").replace("C ", "C T "),
    ],
)
def test_spellings_of_one_frame(tmp_path, text):
    for atoms in read(tmp_path, text):
        assert atoms.get_chemical_symbols() == ["Si", "C"] and atoms.pbc.all()
        assert atoms.cell.tolist() == [[4, 0, 0], [1, 5, 0], [0, 0, 2]]
        assert atoms.get_potential_energy() == -1.5
        assert atoms.get_forces().tolist() == [[0.5, 0, -1], [-0.5, 0, 1]]
        assert atoms.get_stress() == pytest.approx([1, 2, 3, 4, 5, 6])


def test_several_candidates_need_the_option(tmp_path):
    text = FRAME.replace("energy=", "dft_energy=3 energy=")
    with pytest.raises(mlpot.MLPotError, match="dft_energy, energy.*energy_key"):
        read(tmp_path, text)
    assert read(tmp_path, text, energy_key="dft_energy")[0].get_potential_energy() == 3
    with pytest.raises(mlpot.MLPotError, match="no frame has .*'E'"):
        read(tmp_path, text, energy_key="E")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (FRAME[: FRAME.index("C 1.0")], "ends after 1 of 2 atoms"),
        (FRAME[:-12], "line 8 has"),
        (FRAME.replace("-1.5e0", "nan"), "energy holds NaN"),
        (FRAME.replace("-1.5e0", "-1,5"), "energy"),
        (FRAME.replace("-0.5", "nan"), "forces holds NaN"),
        (FRAME.replace("1.5 0.0", "1,5 0.0"), "line 8: cannot read pos"),
        (FRAME.replace("Si", "Qq"), "'Qq' is not"),
        (FRAME.replace("0 0 2", "0 0"), "nine numbers"),
        ("two" + FRAME[1:], "expected the number of atoms"),
    ],
)
def test_errors_name_file_and_frame(tmp_path, second, message):
    with pytest.raises(mlpot.MLPotError, match=rf"frames.xyz, frame 1 \(line 5\): .*{message}"):
        read(tmp_path, FRAME + second)


@pytest.mark.parametrize(
    "name",
    [
        "ase_stress_3x3.extxyz",
        "ref_stress_voigt.xyz",
        "ref_virial_isolated_dimer.extxyz",
        "xtb_suffix_isolated_atoms.xyz",
        "nep_lowercase_force_before_pos.xyz",
    ],
)
def test_files_from_other_projects(name):
    folder = shared("data/dialects")
    expected = json.loads((folder / "expected.json").read_text())["files"][name]
    frames = mlpot.read(folder / name)
    assert len(frames) == expected["n_frames"]
    assert frames[0].get_potential_energy() == pytest.approx(expected["frame0"]["energy_eV"])
    assert frames[0].get_forces()[0] == pytest.approx(expected["frame0"]["force_atom0_eV_per_A"])
    if stress := expected["frame0"].get("stress_voigt_eV_per_A3"):
        assert frames[0].get_stress() == pytest.approx(stress)
