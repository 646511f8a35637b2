"""The readers of LAMMPS's potential files, on files as people save them and on broken ones."""

import re

import numpy as np
import pytest
from ase.build import bulk

from mlpot.calculators.eam import EAM
from mlpot.calculators.tersoff import Tersoff
from tests.calculators.shelf_cases import MODELS, REFERENCES

FUNCFL = """Made-up values
29 63.55 3.615 fcc
6 0.5 6 1.0 3.9
0.0 -1.0 -1.5 -1.8 -2.0 -2.1
3.0 1.5 0.4 0.1 0.0 0.0
0.9 0.5 0.2 0.1 0.0 0.0
"""
SETFL = """Made-up values

The atomic number is wrong, as in some published files.
1 Cu
5 0.5 5 1.0 3.9
1 63.55 3.615 fcc
0.0 -1.0 -1.5 -1.8 -2.0
0.9 0.5 0.2 0.1 0.0
9.0 3.0 -0.4 -0.1 0.0
"""
SAMPLES = {"eam": FUNCFL, "eam.alloy": SETFL} | {
    ending: (REFERENCES / f"made_up.{ending}").read_text() for ending in ("eam.fs", "sw", "tersoff")
}
CHANGES = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "comments": lambda text: (text.replace("\n", " # 1 Å\n") + "\n# The end").encode("latin-1"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "fortran": lambda text: re.sub(r"(\.\d+)(?:e(\S+))?", lambda m: f"{m[1]}D{m[2] or '+00'}", text).encode(),
}


def read(folder, ending, content, **options):
    path = folder / f"sample.{ending}"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return MODELS[path.suffix](path, **options)


def energy(model, elements=None):
    atoms = bulk("Si", a=5.2, cubic=True)
    atoms.rattle(0.2, seed=0)
    numbers = np.resize(elements or model.elements, len(atoms))
    return model.energy(atoms.positions, atoms.cell.array, True, numbers)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("ending", SAMPLES)
def test_the_way_a_file_is_saved_changes_nothing(tmp_path, ending, change):
    text = SAMPLES[ending]
    assert CHANGES[change](text) != text.encode()
    assert energy(read(tmp_path, ending, CHANGES[change](text))) == energy(read(tmp_path, ending, text))


@pytest.mark.parametrize("ending", SAMPLES)
def test_a_truncated_file_is_refused(tmp_path, ending):
    lines = SAMPLES[ending].splitlines()
    # The first entry of a .sw or .tersoff file is a whole potential for silicon.
    whole = {"sw": 3, "tersoff": 5}.get(ending)
    for count in set(range(len(lines))) - {whole}:
        with pytest.raises(ValueError, match=rf"sample\.{ending}, line \d+: the file ends"):
            read(tmp_path, ending, "\n".join(lines[:count]))


@pytest.mark.parametrize(
    ("ending", "old", "new", "message"),
    [
        ("eam", "29 ", "0 ", "line 2: the atomic number must be a whole number of at least 1"),
        ("eam", "29 ", "290 ", "line 2: no element has the atomic number 290"),
        ("eam", "Made-up", "UNITS: real", "line 1: the units are 'real'"),
        ("eam", " 3.9", "", "line 3: expected the five values"),
        ("eam", "6 0.5", "6.5 0.5", "line 3: Nrho must be a whole number"),
        ("eam", "6 1.0", "6 0.0", "line 3: dr must be positive"),
        ("eam", "-1.5", "-1,5", "line 4: expected a number for the embedding energy, found '-1,5'"),
        ("eam", "0.4", "nan", "line 5: expected a number for the effective charge, found 'nan'"),
        ("eam", "0.4", "1e999", "line 5: expected a number"),
        ("eam", "-1.5 ", "", "line 5: the embedding energy should have 6 values"),
        ("eam.alloy", "1 Cu", "2 Cu", "line 4: expected 2 element names, found 1"),
        ("eam.alloy", "1 Cu", "1 Cx", "line 4: 'Cx' is not a chemical symbol"),
        ("eam.alloy", "1 Cu", "2 Cu Cu", "line 4: Cu is listed twice"),
        ("eam.alloy", "-0.1 0.0\n", "-0.1 0.0\n\n1.0", "line 11: there is more data"),
        ("sw", "21.0", "2l.0", "line 3: expected a number for lambda of Si Si Si, found '2l.0'"),
        ("sw", "21.0 ", "", "line 4: expected a number for tol of Si Si Si, found 'Ge'"),
        ("sw", "21.0", "21.0 1", "line 3: the entry Si Si Si has more than 11 numbers"),
        ("sw", "21.0", "-21.0", "line 3: in the entry Si Si Si, lambda must not be negative"),
        ("sw", "Ge Ge Ge", "Si Si Si", "line 4: in the entry Si Si Si, it is listed twice"),
        ("sw", "Ge Ge Ge", "Ge Ge", "line 4: expected an element, found '1.9'"),
        ("sw", "Ge Ge Ge", "# Ge Ge Ge", "line 10: the file ends without an entry for Ge Ge Ge"),
        ("tersoff", "Si Si Si 3", "Si Si Si 2", "line 5: in the entry Si Si Si, m must be 1 or 3"),
        ("tersoff", " 0.8 0.30", " 0 0.30", "line 5: in the entry Si Si Si, n must be positive"),
        ("tersoff", "2.7 0.3", "2.7 3", "line 5: in the entry Si Si Si, D must not exceed R"),
        ("tersoff", "Ge", "Ge(a)", "line 7: in the entry Si Si Ge(a), 'Ge(a)' is not a chemical symbol"),
    ],
)
def test_a_malformed_file_is_refused_at_its_line(tmp_path, ending, old, new, message):
    with pytest.raises(ValueError, match=re.escape(f"sample.{ending}, {message}")):
        read(tmp_path, ending, SAMPLES[ending].replace(old, new))


def test_utf_16_is_refused(tmp_path):
    with pytest.raises(ValueError, match="save it as plain UTF-8"):
        read(tmp_path, "sw", SAMPLES["sw"].encode("utf-16"))


def test_the_style_of_an_eam_file(tmp_path):
    path = tmp_path / "copper.txt"
    path.write_text(SETFL)
    assert EAM(path, style="eam/alloy").elements == (29,)
    with pytest.raises(ValueError, match="copper.txt: set style"):
        EAM(path)
    with pytest.raises(ValueError, match="line 12: the atomic number in the header of Al"):
        EAM(REFERENCES / "made_up.eam.fs", style="eam/alloy")


def test_labels_pick_entries(tmp_path):
    text = SAMPLES["tersoff"].replace("Ge", "Si(b)")
    model = read(tmp_path, "tersoff", text, labels={"Si": "Si(b)"})
    assert model.elements == (14,)
    assert energy(model) == pytest.approx(energy(Tersoff(REFERENCES / "made_up.tersoff"), [32]), rel=1e-13)
    with pytest.raises(ValueError, match="without an entry for C C C"):
        read(tmp_path, "tersoff", text, labels={"C": "C"})
    with pytest.raises(ValueError, match="keys of labels must be chemical symbols"):
        read(tmp_path, "tersoff", text, labels={"Si(b)": "Si"})
