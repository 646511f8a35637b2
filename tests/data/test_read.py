"""Extended XYZ, and the labels of any format."""

import warnings

import ase.io
import numpy as np
import pytest

import mlpot
from mlpot.data.labels import labels_of, weights_of
from mlpot.data.reading import ReadOptions, iterate
from mlpot.data.survey import Survey
from tests.helpers import ETHANOL_TEST

# The numbers here are easy to check, not plausible.
pytestmark = pytest.mark.filterwarnings("ignore:.*may be in")

# CODATA 2018
HARTREE, BOHR, KCAL, GPA = 27.211386246, 0.529177211, 0.0433641042, 1 / 160.2176634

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
        FRAME.replace("energy=", "energy_sigma=0.1 kinetic_energy=7 free_energy="),
        FRAME.replace("\n", "\n\n"),
        FRAME.replace("\n", "\r"),
        FRAME.replace("=", " = "),
        FRAME.replace("energy=", 'note="energy=3 \\" x" empty= TotEnergy='),
        FRAME.replace('"4 0 0 1 5 0 0 0 2"', "[[4, 0, 0], [1, 5, 0], [0, 0, 2]] pbc=[T, T, T]"),
        FRAME.replace(STRESS, 'stress="_JSON [[1, 6, 5], [6, 2, 4], [5, 4, 3]]"'),
        FRAME.replace(STRESS, 'virial="-40 -80 -120 -160 -200 -240"'),
        FRAME.replace("species:S", "Z:I").replace("Si ", "14 ").replace("C ", "6 "),
        FRAME.replace(STRESS, 'stress="1 2 3 4 5 6"'),
        FRAME.replace(STRESS, 'virial="-40 -240 -200 -240 -80 -160 -200 -160 -120"'),
        FRAME.replace("Lattice", "Cell"),
        FRAME.replace("Lattice", "#Lattice"),
        FRAME.replace(STRESS, "stress=1 2 3 4 5 6 pbc=T T T"),
        FRAME.replace("-1.5e0", "-1.5 eV energy=-1.50"),
        FRAME.replace("energy=", "calculate_stress=T do_virial=1 energy_method=PBE energy="),
        FRAME.replace(STRESS, 'calculate_stress=T virial="-40 -80 -120 -160 -200 -240"'),
        FRAME.replace(STRESS, f'{STRESS} virial="-40 -80 -120 -160 -200 -240"'),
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
        (FRAME.replace("1.5 0.0", "nan 0.0"), "positions or the cell hold NaN"),
        (FRAME.replace("1.5 0.0", "1,5 0.0"), "line 8: cannot read pos"),
        (FRAME.replace("Si", "Qq"), "'Qq' is not"),
        (FRAME.replace("0 0 2", "0 0"), "nine numbers"),
        (FRAME.replace("energy=", "energy=-7 energy="), "energy is given twice, as -7 and as -1.5"),
        (FRAME.replace("energy=", 'note="relaxed energy='), "quote is not closed"),
        (FRAME.replace(STRESS, STRESS[:-1]), "quote is not closed"),
        (FRAME.replace('0 0 2"', "0 0 2"), "quote is not closed"),
        (FRAME.replace("forces:R:3", "pos:R:3"), "names a column twice"),
        (FRAME.replace("Si ", "1 ").replace("C ", "2 "), "type numbers up to 2.*elements option"),
        ("two" + FRAME[1:], "expected the number of atoms"),
    ],
)
def test_errors_name_file_and_frame(tmp_path, second, message):
    with pytest.raises(mlpot.MLPotError, match=rf"frames.xyz, frame 1 \(line 5\): .*{message}"):
        read(tmp_path, FRAME + second)


def test_a_second_candidate_in_a_later_frame_is_noticed(tmp_path):
    with pytest.raises(mlpot.MLPotError, match="frame 1 .*energy_key"):
        read(tmp_path, FRAME + FRAME.replace("energy=", "dft_energy="))


def test_an_unusual_key_is_pointed_out(tmp_path):
    text = FRAME.replace("energy=", "pbe_d3_energy=")
    with pytest.warns(UserWarning, match="no energy.*pbe_d3_energy.*energy_key"):
        read(tmp_path, text)
    assert read(tmp_path, text, energy_key="pbe_d3_energy")[0].get_potential_energy() == -1.5


def test_the_free_energy_is_the_label(tmp_path):
    text = FRAME.replace("energy=", "energy=-1.4 free_energy=")
    (atoms,) = read(tmp_path, text)
    assert labels_of(atoms)["energy"] == atoms.get_potential_energy(force_consistent=True) == -1.5
    assert atoms.get_potential_energy() == -1.4
    assert labels_of(read(tmp_path, text, energy_key="energy")[0])["energy"] == -1.4


@pytest.mark.parametrize(
    ("options", "energy", "length", "force", "stress"),
    [
        ({"units": "kcal/mol"}, KCAL, 1, KCAL, KCAL),
        ({"units": ("Hartree", "Bohr")}, HARTREE, BOHR, HARTREE / BOHR, HARTREE / BOHR**3),
        ({"units": "hartree, bohr", "stress_unit": "GPa"}, HARTREE, BOHR, HARTREE / BOHR, GPA),
        ({"units": "Ha,Ang,-Ha/Bohr", "stress_unit": "eV/Å^3"}, HARTREE, 1, -HARTREE / BOHR, 1),
        ({"stress_unit": "-kbar"}, 1, 1, 1, -GPA / 10),
    ],
)
def test_units(tmp_path, options, energy, length, force, stress):
    (atoms,) = read(tmp_path, FRAME, **options)
    assert atoms.get_potential_energy() == pytest.approx(-1.5 * energy)
    assert (atoms.positions[1, 1], atoms.cell[0, 0]) == pytest.approx((1.5 * length, 4 * length))
    assert atoms.get_forces()[0, 0] == pytest.approx(0.5 * force)
    assert atoms.get_stress() == pytest.approx(np.arange(1, 7) * stress)


def test_a_virial_is_an_energy(tmp_path):
    (atoms,) = read(tmp_path, FRAME.replace(STRESS, 'virial="-40 0 0 0 0 0"'), units="Hartree,Bohr")
    assert atoms.get_stress()[0] == pytest.approx(HARTREE / BOHR**3)


def test_a_gradient_is_minus_the_forces(tmp_path):
    assert read(tmp_path, FRAME.replace("forces", "gradient"))[0].get_forces()[0].tolist() == [-0.5, 0, 1]


def test_units_that_the_file_states_win(tmp_path):
    text = FRAME.replace("energy=", "energy_unit=kcal/mol energy=")
    with pytest.warns(UserWarning, match="its own units"):
        assert read(tmp_path, text, units="meV")[0].get_potential_energy() == pytest.approx(-1.5 * KCAL)
    with pytest.raises(mlpot.MLPotError, match="'au' is not .* units option"):
        read(tmp_path, text.replace("kcal/mol", "au"))
    assert read(tmp_path, text.replace("kcal/mol", "au"), units="eV")[0].get_potential_energy() == -1.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": "kcal"}, "not a unit of energy"),
        ({"units": "Hartree"}, "needs the length"),
        ({"units": ""}, "an energy and a length"),
        ({"stress_unit": "psi"}, "not a unit of stress"),
        ({"format": "xzy"}, "'xzy' is not a format"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        read(tmp_path, FRAME, **options)


def test_what_was_read_can_be_written_and_read_again(tmp_path):
    text = FRAME.replace("energy=", "energy_unit=meV REF_energy=").replace("forces", "REF_forces")
    ase.io.write(tmp_path / "again.xyz", read(tmp_path, text))
    assert mlpot.read(tmp_path / "again.xyz")[0].get_potential_energy() == pytest.approx(-1.5e-3)


def test_frames_may_lack_labels(tmp_path):
    alone = "1\nenergy=-0.8 config_type=IsolatedAtom\nSi 0 0 0\n"
    molecule = FRAME.replace("energy", 'pbc="F F F" energy')
    frames = read(tmp_path, alone + FRAME + FRAME.replace(STRESS, "") + molecule + "1\n\nC 0 0 0\n")
    assert [len(labels_of(atoms)) for atoms in frames] == [1, 3, 2, 2, 0]


@pytest.mark.parametrize(
    ("keys", "weights"),
    [
        ("", (1, 1, 1)),
        ("Weight=2", (2, 2, 2)),
        (
            "config_weight=2 config_energy_weight=3 config_forces_weight=0 config_virials_weight=.25",
            (6, 0, 0.5),
        ),
    ],
)
def test_weights(tmp_path, keys, weights):
    assert weights_of(read(tmp_path, FRAME.replace("energy=", f"{keys} energy="))[0]) == weights


@pytest.mark.parametrize("weight", ["-1", "nan", "heavy", '"1 2"'])
def test_bad_weights(tmp_path, weight):
    with pytest.raises(mlpot.MLPotError, match="frame 0 .*config_weight"):
        read(tmp_path, FRAME.replace("energy=", f"config_weight={weight} energy="))


def test_a_bare_energy_with_force_columns_needs_units(tmp_path):
    text = "2\n-10.0\nH 0 0 0 1 0 0\nH 0.7 0 0 -1 0 0\n"
    with pytest.raises(mlpot.MLPotError, match="units option"):
        read(tmp_path, text)
    (atoms,) = read(tmp_path, text, units="kcal/mol")
    assert (atoms.get_potential_energy(), atoms.get_forces()[0, 0]) == pytest.approx((-10 * KCAL, KCAL))


def test_flags_without_quotes_are_all_taken(tmp_path):
    assert read(tmp_path, FRAME.replace("energy=", "pbc=T T F energy="))[0].pbc.tolist() == [
        True,
        True,
        False,
    ]


def test_other_spellings_of_units(tmp_path):
    (atoms,) = read(
        tmp_path, FRAME.replace("energy=", "energy-unit=Ha force-units=meV/Ang pos_unit=bohr energy=")
    )
    found = atoms.get_potential_energy(), atoms.get_forces()[0, 0], atoms.positions[1, 0]
    assert found == pytest.approx((-1.5 * HARTREE, 5e-4, BOHR))
    with pytest.warns(UserWarning, match="frame 0 .*read in Hartree.*units option"):
        (atoms,) = read(tmp_path, FRAME.replace("-1.5e0", "-1.5 Hartree"))
    assert atoms.get_potential_energy() == pytest.approx(-1.5 * HARTREE)


@pytest.mark.parametrize(
    ("comment", "message"),
    [
        ('box="4 5 6" energy=-1', "read as a molecule"),
        ("# CELL(abcABC): 4.0 5.0 6.0 90 90 90", "read as a molecule"),
        ("units=hartree energy=-1", "read in eV and Å, though it has units=hartree"),
    ],
)
def test_a_cell_or_unit_that_is_not_taken_is_named(tmp_path, comment, message):
    with pytest.warns(UserWarning, match=message):
        read(tmp_path, f"1\n{comment}\nH 0 0 0\n")


@pytest.mark.parametrize(("factor", "sign", "message"), [(40, -1, "opposite sign"), (-20, 1, "differs from")])
def test_a_stress_and_a_virial_that_disagree(tmp_path, factor, sign, message):
    virial = " ".join(str(factor * value) for value in range(1, 7))
    text = FRAME.replace(STRESS, f'{STRESS} virial="{virial}"')
    with pytest.warns(UserWarning, match=f"{message}.*stress_key"):
        assert read(tmp_path, text)[0].get_stress() == pytest.approx(sign * np.arange(1, 7))
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", ".*may be in")
        assert read(tmp_path, text, stress_key="virial")[0].get_stress()[0] == pytest.approx(-factor / 40)


def test_type_numbers_take_the_elements_option(tmp_path):
    text = "3\nAtoms. Timestep: 0\n2 0 0 0\n1 1 0 0\n1 0 1 0\n"
    assert str(read(tmp_path, text, elements="H,O")[0].symbols) == "OH2"


def test_frames_come_before_the_rest_is_read(tmp_path):
    (tmp_path / "frames.xyz").write_text(FRAME + "damaged")
    _, place = next(iterate(tmp_path / "frames.xyz", ReadOptions(), Survey()))
    assert place.endswith("frames.xyz, frame 0")
