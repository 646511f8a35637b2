"""With no teacher: outputs are found by their geometry, and a label never belongs to another one."""

import os
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.units import Bohr, Hartree

from mlpot.cli import main
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError, MLPotError
from mlpot.learning.by_hand import found_labels
from tests.data import program_outputs as outputs
from tests.learning.helpers import alloy, assert_true_labels, learn

pytestmark = pytest.mark.usefixtures("trainings")
TO_LABEL, OUTPUTS = Path("m.learning/to_label.xyz"), Path("m.learning/labelled")


def run(**options):
    return learn(None, output="m.mlpot", **options)


def write_output(atoms, path, energy_unit=1.0, length_unit=1.0):
    """As a program would: turned, shifted, wrapped, in another order, rounded, and with no info."""
    random = np.random.default_rng(atoms.info["label_id"])
    atoms = atoms[random.permutation(len(atoms))]
    atoms.info = {}
    atoms.rotate(50, random.normal(size=3), rotate_cell=True)
    atoms.translate(random.normal(size=3))
    atoms.wrap()
    atoms.positions = atoms.positions.round(5)
    atoms.calc = EMT()
    energy, forces, stress = atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress()
    atoms.set_cell(atoms.cell / length_unit, scale_atoms=True)
    atoms.calc = SinglePointCalculator(
        atoms,
        energy=(energy + 0.1) / energy_unit,
        free_energy=energy / energy_unit,
        forces=forces * length_unit / energy_unit,
        stress=stress * length_unit**3 / energy_unit,
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    ase.io.write(path, atoms)


def answer(frames, **units):
    for atoms in frames:
        write_output(atoms, OUTPUTS / f"job [{atoms.info['label_id']}]" / "out.xyz", **units)


def test_the_command_goes_on_with_the_outputs_of_predict(capsys):
    ase.io.write("start.xyz", alloy())
    command = ["learn", "start.xyz", "--max-labels", "14", "--output", "m.mlpot"]
    for number in range(2):
        assert main(command) == 0 and "--skip-missing" in capsys.readouterr().out
        assert not Path("m.mlpot").exists()
        assert (
            main(["predict", "ase.calculators.emt:EMT", str(TO_LABEL), "--output", f"{OUTPUTS}/{number}.xyz"])
            == 0
        )
    assert main(command) == 0 and "Stopped with 14 labels" in capsys.readouterr().out
    assert Path("m.mlpot").exists() and not TO_LABEL.exists()


def test_outputs_are_found_however_a_program_has_turned_them(recwarn):
    asked = []
    while (result := run(max_labels=40)).stopped == "waiting":
        assert len(asked) < 40 and not result.advice and "`skip_missing`" in repr(result)
        asked += (frames := ase.io.read(TO_LABEL, ":"))
        answer(frames[1:])
        write_output(frames[0], f"scratch{len(asked)}/out.traj")
        (OUTPUTS / f"linked{len(asked)}").symlink_to(Path(f"scratch{len(asked)}").resolve())
        junk = {
            "INCAR": b"ENCUT = 500\n",
            "WAVECAR": bytes(range(256)),
            "job.sh": b"#!/bin/sh\n",
            "empty": b"",
        }
        for name, content in junk.items():
            (OUTPUTS / name).write_bytes(content)
        ase.io.write(OUTPUTS / "POSCAR", frames[0])
    assert_true_labels(result.frames, tolerance=1e-5)
    assert len(result.frames) == 40 and not recwarn.list
    for request, label in zip(asked, result.frames, strict=True):
        assert label.info == request.info and (label.numbers == request.numbers).all()
        distances = (atoms.get_distances(0, range(len(atoms)), mic=True) for atoms in (label, request))
        np.testing.assert_allclose(*distances, atol=1e-4)


@pytest.mark.parametrize("program", ["OUTCAR", "XML", "QE"])
def test_a_programs_output_is_taken_in_the_order_of_the_request(program):
    start, end = (getattr(outputs, f"{program}_{part}") for part in ("START", "END"))
    step = getattr(outputs, f"{program.lower()}_step")
    Path("jobs").mkdir()
    Path("jobs/good").write_text(start + step(1.5, -7.0) + end)
    Path("jobs/unconverged").write_text(start + step(1.7, -7.0, change=1.0) + end)
    wanted = [Atoms("SiC", outputs.positions(x), cell=outputs.CELL, pbc=True)[::-1] for x in (1.7, 1.5)]
    found = found_labels(Path("jobs"), wanted, [], ReadOptions())
    ((request, label),) = found.labels
    assert request is wanted[1] and label.get_potential_energy() == pytest.approx(-7.0)
    np.testing.assert_allclose(label.get_forces(), outputs.FORCES[::-1], atol=1e-5)
    assert "jobs/unconverged" in found.advice[0]


def test_it_waits_for_missing_outputs_unless_told_to_skip_them():
    frames = run().to_label
    answer(frames[:3] + frames[7:])
    frames[4].positions[0] += 0.05
    frames[4].cell *= 1.01
    answer(frames[4:5])
    result = run()
    assert [atoms.info["label_id"] for atoms in ase.io.read(TO_LABEL, ":")] == [3, 4, 5, 6]
    assert len(result.frames) == 4 and "job [4]/out.xyz, frame 0 is none of the frames" in repr(result)
    with pytest.warns(UserWarning, match="none of the frames"):
        result = run(skip_missing=True)
    assert len(result.failures) == 4 and result.to_label[0].info["label_id"] == 8
    # Repeated too soon, it does not skip the new round. An output that comes late is taken.
    answer(frames[3:4])
    again = run(skip_missing=True)
    assert len(again.failures) == 3 and len(again.to_label) == len(result.to_label)


def test_an_output_may_be_replaced_until_its_round_is_complete():
    frames = run().to_label
    write_output(frames[0], OUTPUTS / "z.xyz", energy_unit=2.0)
    os.utime(OUTPUTS / "z.xyz", (0, 0))
    assert len(run().frames) == 1
    answer(frames)
    assert_true_labels(run().frames, tolerance=1e-5)


@pytest.mark.parametrize(
    ("units", "sizes"),
    [
        ("Hartree,Bohr", (Hartree, Bohr)),
        ("Hartree,Angstrom", (Hartree, 1)),
        ("kcal/mol", (0.04336410390059322, 1)),
    ],
)
def test_outputs_in_other_units_are_not_trained_on_until_those_are_named(units, sizes, trainings):
    answer(run(max_labels=60).to_label, energy_unit=sizes[0], length_unit=sizes[1])
    if "Bohr" in units:
        assert "is not in Å" in repr(run(max_labels=60))
    else:
        with pytest.raises(MLPotError, match="`data_units`"):
            run(max_labels=60)
    assert not trainings
    frames = run(max_labels=60, data_units=units).frames
    assert len(frames) == 21
    assert_true_labels(frames, tolerance=1e-4)


def test_other_structures_do_not_replace_frames_that_are_in_a_queue():
    run()
    before = TO_LABEL.read_bytes()
    with pytest.raises(InputError, match="other structures"):
        learn(None, bulk("Cu"), output="m.mlpot")
    assert TO_LABEL.read_bytes() == before
