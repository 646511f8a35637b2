"""The lines with which LAMMPS's own styles add Coulomb and D3 to a model, against the ASE calculator."""

import pickle

import numpy as np
import pytest
from ase.build import molecule

import mlpot
from mlpot.adapters.lammps.overlay import D3_STYLES, overlay_lines
from mlpot.cli import main
from mlpot.terms import Coulomb, Dispersion
from tests.adapters.lammps_runs import Case, lammps_programs, run_input
from tests.adapters.test_lammps import exported
from tests.helpers import assert_same, evaluate, morse_pair, needs
from tests.helpers import silicon_carbide as crystal

TYPES = ["Si", "C", "Si"]
CHARGES = {"Si": 0.6, "C": -0.6}
BONDED = {
    "before_box": "atom_style full",
    "box_options": "bond/types 1 extra/bond/per/atom 8 extra/special/per/atom 100",
}
BOND = "bond_style zero\nbond_coeff *\ncreate_bonds single/bond 1 1 2\n"


@pytest.mark.slow
@needs("torchpme")
@needs("dftd3")
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_printed_lines_give_the_whole_sum(ranks, tmp_path):
    lammps_programs()
    given = crystal(2)
    given.set_initial_charges([0.5, -0.5, 0.2, -0.2] * 16)
    charging = "".join(f"set atom {k} charge {q}\n" for k, q in enumerate(given.get_initial_charges(), 1))
    sums = {
        "both": (morse_pair() + Coulomb(CHARGES) + Dispersion("PBE"), BOND),
        "initial": (morse_pair() + Coulomb("initial"), charging),
    }
    cases = {
        name: Case(model, given, TYPES, first + exported(model, tmp_path / f"{name}.pkl", TYPES), **BONDED)
        for name, (model, first) in sums.items()
    }
    process = run_input(ranks, "".join(case.input(name) for name, case in cases.items()), tmp_path)
    assert process.returncode == 0, process.stdout[-500:] + process.stderr
    for name, case in cases.items():
        atoms, found = case.outcome(name, tmp_path)
        atoms.set_initial_charges(given.get_initial_charges())
        expected = evaluate(case.potential, atoms)
        # Each Ewald sum has an accuracy of 1e-6 of 14.4 eV/Å.
        assert_same(found, expected, 1e-4, ["forces"])
        assert_same(found, expected, 1e-5, ["stress"])
        assert found["energy"] == pytest.approx(expected["energy"], abs=2e-5 * len(atoms))


@pytest.mark.slow
@needs("dftd3")
def test_every_functional_that_is_taken_has_the_same_parameters_in_lammps(tmp_path):
    atoms = molecule("CH3SiH3") + molecule("H2O")
    atoms.positions[-3:] += 2.6
    atoms.cell, atoms.pbc, types = [80, 80, 80], True, ["C", "Si", "H", "O"]
    atoms.center()
    cases = {}
    for damping, (_, names) in D3_STYLES.items():
        for name in names:
            term = Dispersion(name.replace("-", "").upper(), damping)
            lines = "\n".join(overlay_lines("zero 3.0", types, [term])).replace("zero C Si H O", "zero")
            cases[f"{damping}_{name}"] = Case(term, atoms, types, lines)
    process = run_input(1, "".join(case.input(name) for name, case in cases.items()), tmp_path)
    assert process.returncode == 0, process.stdout[-500:] + process.stderr
    errors = {}
    for name, case in cases.items():
        found, expected = case.outcome(name, tmp_path)[1], evaluate(case.potential, atoms)
        errors[name] = max(
            np.abs(found[part] - expected[part]).max() / np.abs(expected[part]).max()
            for part in ("energy", "forces")
        )
    assert not {name: error for name, error in errors.items() if not error < 1e-4}


@needs("dftd3")
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"functional": "PBE", "three_body": True}, "no three-body term"),
        ({"functional": "PBE", "damping": "d3op"}, "d3op parameters for PBE: it has d3bj"),
        ({"functional": "SCAN"}, "d3bj parameters for SCAN: those are b-lyp"),
    ],
)
def test_dispersion_that_lammps_lacks_is_refused(arguments, reason, tmp_path, capsys):
    mlpot.save(morse_pair() + Dispersion(**arguments), model := tmp_path / "model.mlpot")
    options = ["--trust-code", "--elements", "C", "--output", str(tmp_path / "out.pkl")]
    assert main(["lammps", str(model), *options]) == 1
    assert reason in capsys.readouterr().err and list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("before", [None, {"Si": 0.5, "C": -0.5}])
def test_a_model_whose_charges_have_changed_needs_new_lines(before, tmp_path):
    path = tmp_path / "model.pkl"
    exported(morse_pair() + Coulomb(before) if before else morse_pair(), path, TYPES)
    assert len(pickle.loads(path.read_bytes())._terms) == 1
    mlpot.save(morse_pair() + Coulomb(CHARGES), path.with_suffix(".mlpot"))
    with pytest.raises(mlpot.MLPotError, match="now .*0.6.* run `mlpot lammps` again"):
        pickle.loads(path.read_bytes())
