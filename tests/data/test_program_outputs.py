"""Labels from the outputs of DFT programs: of converged steps of the real method, in the positions' axes."""

import gzip
import lzma
import os
import warnings
from dataclasses import asdict

import numpy as np
import pytest

import mlpot
from mlpot.data.cache import CacheEntry, Findings
from mlpot.data.labelled import labelled
from mlpot.data.loading import load_files
from mlpot.data.reading import ReadOptions, source_files
from mlpot.data.structures import read_structure
from tests.data import program_outputs as out

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PROGRAMS = {
    "outcar": (out.OUTCAR_START, out.outcar_step, out.OUTCAR_END),
    "vasprun": (out.XML_START, out.xml_step, out.XML_END),
    "espresso": (out.QE_START, out.qe_step, out.QE_END),
    "gaussian": (out.GAUSSIAN_START, out.gaussian_step, out.GAUSSIAN_END),
    "orca": (out.ORCA_START, out.orca_step, out.ORCA_END),
    "castep": (out.CASTEP_START, out.castep_step, out.CASTEP_END),
    "cp2k": (out.cp2k_start("MD"), out.cp2k_step, out.CP2K_END),
}
STEPS = [(1, -1.5), (1.25, -2.5), (1.5, -3.5)]
each_program = pytest.mark.parametrize("program", PROGRAMS)


@pytest.fixture(autouse=True)
def in_a_folder_with_cp2ks_trajectory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = (out.cp2k_frame(index, energy, out.positions(x)) for index, (x, energy) in enumerate(STEPS))
    (tmp_path / "w-pos-1.xyz").write_text("".join(frames))


def job(program, steps=STEPS, **options):
    start, step, end = PROGRAMS[program]
    return start + "".join(step(*each, **options) for each in steps) + end


def read(text, name="run", **options):
    with open(name, "wb") as stream:
        stream.write(text if isinstance(text, bytes) else text.encode())
    return mlpot.read(name, **options)


def assert_are(frames, steps, stress=True, cell=out.CELL):
    assert len(frames) == len(steps)
    for atoms, (x, energy) in zip(frames, steps, strict=True):
        assert str(atoms.symbols) == "SiC" and not atoms.constraints
        np.testing.assert_allclose(atoms.positions, out.positions(x), atol=1e-6)
        assert atoms.get_potential_energy() == pytest.approx(energy, abs=1e-6)
        np.testing.assert_allclose(atoms.get_forces(), out.FORCES, atol=1e-6)
        if atoms.pbc.any():
            np.testing.assert_allclose(atoms.cell, cell, atol=1e-6)
        if atoms.pbc.any() and stress:
            np.testing.assert_allclose(atoms.get_stress(voigt=False), out.STRESS, atol=1e-7)


@each_program
def test_every_step_of_every_job(program):
    frames = read(job(program) + job(program, STEPS[:1]))
    assert_are(frames, STEPS + STEPS[:1])
    assert all(atoms.pbc.all() == (program not in ("gaussian", "orca")) for atoms in frames)
    assert all(
        atoms.info.get("charge", 1) == 1 and atoms.info.get("multiplicity", 2) == 2 for atoms in frames
    )
    assert ("charge" in frames[-1].info) == (program in ("gaussian", "orca", "cp2k"))


@pytest.mark.parametrize("program", [*PROGRAMS, "ml_ab"])
def test_however_the_file_was_saved(program):
    text = out.ml_ab(*STEPS) if program == "ml_ab" else job(program)
    assert_are(read("\ufeff" + text.replace("\n", "\r\n"), "postgres@1 [é].txt"), STEPS)
    assert_are(read(gzip.compress(text.rstrip().encode()), "a.log.gz"), STEPS)
    assert_are(
        read(lzma.compress(text.replace("\n", " \n\n").replace("  ", "\t").encode()), "POSCAR.xz"), STEPS
    )
    assert_are(read("Job 7 on node é\n".encode("latin-1") + text.encode(), "slurm-7.out"), STEPS)


@each_program
def test_unconverged_steps_are_left_out_and_named(program):
    text = job(program, [STEPS[0], (*STEPS[1], 0.5), STEPS[2]])
    with pytest.warns(UserWarning, match=r"^run, frame 1 \(line \d+\): 1 step is left out, .*not converge"):
        assert_are(read(text), STEPS[::2])
    with pytest.raises(mlpot.MLPotError, match="frame 0 .*frame 2 .*3 steps are left out, .*not converge"):
        read(job(program, change=0.5))
    # As a place to start from, such a structure is as good as any.
    np.testing.assert_allclose(read_structure("run").positions, out.positions(1.5), atol=1e-6)


def test_a_failed_run_among_others_is_named_but_stops_nothing():
    read(job("outcar"), "OUTCAR_1")
    with pytest.raises(mlpot.MLPotError):
        read(job("outcar", STEPS[:1], change=0.5), "OUTCAR_2")
    with pytest.warns(UserWarning, match="^OUTCAR_2, frame 0 .*not converge"):
        assert_are(mlpot.read("OUTCAR_*"), STEPS)


@pytest.mark.parametrize("program", [*PROGRAMS, "ml_ab"])
def test_a_file_cut_off_anywhere_gives_whole_steps_and_says_so(program):
    options = {"espresso": {"hybrid": True}, "gaussian": {"later": "E2 = -0.1D-01 EUMP2 = {}"}}.get(
        program, {}
    )
    text = out.ml_ab(*STEPS[:2]) if program == "ml_ab" else job(program, STEPS[:2], **options)
    ends = [index + 1 for index, letter in enumerate(text) if letter == "\n"]
    counts = set()
    for end in sorted({*ends[4:-1], *(end - 9 for end in ends[5:-1])}):
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                frames = read(text[:end])
            except mlpot.MLPotError as error:
                assert "cut off" in str(error)
                continue
        assert any("cut off" in str(warning.message) for warning in caught)
        assert_are(frames, STEPS[: len(frames)], stress=len(frames) > 1)
        counts.add(len(frames))
    assert program == "ml_ab" or 1 in counts


def test_a_killed_job_is_not_joined_to_the_next():
    killed = job("castep", STEPS[:2]).rpartition(" ****** Symm")[0]
    with pytest.warns(UserWarning, match="frame 1 .*cut off"):
        assert_are(read(killed + job("castep", STEPS[2:])), STEPS[::2])


@pytest.mark.parametrize("program", ["outcar", "vasprun"])
def test_the_steps_of_vasps_force_field_are_skipped(program):
    start, step, end = PROGRAMS[program]
    guess = step(1, 7.0, ml="ML")
    assert_are(read(start + guess + step(*STEPS[0]) + guess * 2 + step(*STEPS[1]) + guess + end), STEPS[:2])
    with pytest.raises(mlpot.MLPotError, match="machine-learned force field"):
        read(start + guess + end)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("POSITION    ", "unprinted", "no positions.*vasprun.xml"),
        ("-0.5000000000", "*************", "too wide"),
        ("  in kB", " aborting loop EDIFF was not reached (unconverged)\n  in kB", "not converge"),
        ("0.5000000000 0.2500000000 -1.0000000000", "0.0 0.0 0.0", "fixed atoms"),
    ],
)
def test_other_steps_of_an_outcar_that_give_no_labels(old, new, message):
    steps = [out.outcar_step(*step) for step in STEPS]
    steps[1] = steps[1].replace(old, new)
    with pytest.warns(UserWarning, match=f"frame 1 .*{message}"):
        assert_are(read(out.OUTCAR_START + "".join(steps) + out.OUTCAR_END), STEPS[::2])


def test_a_band_structure_run_gives_no_labels():
    with pytest.raises(mlpot.MLPotError, match="not self-consistent"):
        read(job("outcar").replace("ICHARG =      2", "ICHARG =     11"))


def test_vasp_may_end_on_iterations_that_are_no_step_and_columns_may_touch():
    response = "----- Iteration    1(   1)  -----\n" + out.OUTCAR_END
    assert_are(read(job("outcar").replace(out.OUTCAR_END, response).replace("0 -", "0-")), STEPS)


def test_a_programs_units_are_neither_changed_nor_doubted():
    with pytest.warns(UserWarning, match="its own units"):
        assert_are(read(job("outcar"), units="kcal/mol"), STEPS)
    compressed = out.outcar_step(1, -1.5).replace("in kB -16.", "in kB 9016.")
    assert read(out.OUTCAR_START + compressed + out.OUTCAR_END)[0].get_stress()[0] < -5


def test_espresso_gives_a_hybrid_functionals_last_energy():
    assert_are(read(job("espresso", hybrid=True)), STEPS)
    stopped = job("espresso", STEPS[:1], hybrid=True).partition("EXX: now")[0] + "EXX: now go back\n"
    with pytest.raises(mlpot.MLPotError, match="not converge"):
        read(stopped + out.QE_END)


@pytest.mark.parametrize(
    "later",
    [
        "E2 =    -0.379D-01 EUMP2 =    {}",
        "E3=       -0.105D-01        EUMP3=      {}",
        "E4(SDTQ)= -0.326D-02        UMP4(SDTQ)= {}",
        "DE(Corr)= -0.533E-01 E(CORR)=     {}     Delta=-3.61D-08",
        "CCSD(T)= {}",
        "E2(B2PLYP) =    -0.1D+00 E(B2PLYP) =    {}",
        "Total Energy, E(TD-HF/TD-DFT) =  {}",
        "ONIOM: extrapolated energy =  {}",
        "Counterpoise corrected energy =  {}",
    ],
)
def test_gaussians_energy_is_the_one_that_goes_with_the_forces(later):
    assert_are(read(job("gaussian", later=later)), STEPS)


def test_gaussians_forces_are_in_the_axes_of_the_positions():
    text = job("gaussian", STEPS[:2], given=False)
    with pytest.raises(mlpot.MLPotError, match="2 steps are left out.*Geom=PrintInputOrient"):
        read(text)
    echo = f" Symbolic Z-matrix:\n Charge = 1 Multiplicity = 2\n{out.rows(out.positions(1), 'Si', 'C')}"
    with pytest.warns(UserWarning, match="frame 1 .*Geom=PrintInputOrient"):
        assert_are(read(text.replace(" Charge =  1 Multiplicity = 2\n", echo)), STEPS[:1])
    rotated = " Forces in standard orientation:\n" + out.gaussian_forces(out.FORCES[:, [1, 2, 0]])
    atoms = read(text.replace(" ***** Axes", rotated + " ***** Axes"))[1]
    np.testing.assert_allclose(atoms.positions[:, [2, 0, 1]], out.positions(1.25))
    np.testing.assert_allclose(atoms.get_forces()[:, [2, 0, 1]], out.FORCES, atol=1e-6)


def test_gaussian_jobs_of_several_methods_give_a_warning():
    with pytest.warns(UserWarning, match=r"mixes .* B3LYP, CCSD\(T\)"):
        read(job("gaussian") + job("gaussian", later="CCSD(T)= {}"))


def test_orcas_mp2_gradient():
    assert_are(read(job("orca", mp2=True)), STEPS)


def test_castep_gives_only_whole_forces():
    held = out.castep_forces("Constrained Forces", out.FORCES * [[0], [1]]).replace(
        " 0.0000000000", " 0.0(cons'd)"
    )
    text = job("castep", STEPS[:1]).replace(out.castep_forces("Symmetrised Forces", out.FORCES), held)
    with pytest.raises(mlpot.MLPotError, match="fixed atoms"):
        read(text)
    summary = out.castep_forces("Unconstrained Forces", out.FORCES) + held
    assert_are(read(text.replace(out.CASTEP_END, summary + out.CASTEP_END)), STEPS[:1])


@pytest.mark.parametrize("new", [False, True])
def test_a_cp2k_single_point_needs_no_other_file(new):
    os.remove("w-pos-1.xyz")
    text = out.cp2k_start() + out.cp2k_step(*STEPS[0], new=new) + out.CP2K_END
    assert_are(read(text), STEPS[:1])
    assert_are(read(text.partition("\n")[2].removesuffix(out.CP2K_END).rstrip()), STEPS[:1])
    assert not read(text.replace(" DFT|", " POISSON| Periodicity NONE\n DFT|"))[0].pbc.any()


def test_a_cp2k_heading_that_is_cut_off_before_another_job():
    text = job("cp2k")
    with pytest.raises(mlpot.MLPotError, match="line .*cut off before its unit"):
        read(text[: text.index(" energy", text.index("ENERGY|")) + 8] + "\n" + text)


def test_cp2k_takes_positions_cells_and_forces_from_its_other_files(tmp_path):
    text = job("cp2k").replace(" DFT|", " MD_PAR| Ensemble type NPT_F\n DFT|").replace("ATOMIC FORCES in", "")
    with pytest.warns(UserWarning, match="2 steps are left out, since the cell is not printed"):
        assert list(read(text)[0].calc.results) == ["energy", "free_energy", "stress"]
    cells = out.rows([[*(2 * out.CELL).ravel(), 960]] * 3, "0 0.000", "1 0.500", "2 1.000")
    (tmp_path / "w-1.cell").write_text(f"# Step Time\n{cells}")
    forces = out.FORCES * out.BOHR / out.HARTREE
    content = "".join(out.cp2k_frame(index, energy, forces) for index, (_, energy) in enumerate(STEPS))
    (tmp_path / "w-frc-1.xyz.gz").write_bytes(gzip.compress(content.encode()))
    assert_are(read(text), STEPS, cell=2 * out.CELL)
    assert {path.name for path in source_files("run")} == {"run", "w-pos-1.xyz", "w-frc-1.xyz.gz", "w-1.cell"}
    (tmp_path / "w-pos-1.xyz").write_text(out.cp2k_frame(2, -3.5, out.positions(1.5)))
    with pytest.warns(UserWarning, match="frame 1 .*neither printed nor in w-pos-1.xyz"):
        assert_are(read(text)[1:], STEPS[2:], cell=2 * out.CELL)


@pytest.mark.parametrize(
    ("text", "is_served"),
    [
        (job("espresso", STEPS[:1], hybrid=True), False),
        ("1\nProperties=species:S:1:pos:R:3 energy=-1500 energy-unit=meV\nH 0 0 0\n", False),
        ('1\nLattice="2 0 0 0 2 0 0 0 2" energy=-1.5 pbc="T T T"\nH 0 0 0\n', True),
    ],
)
def test_a_cache_entry_of_labels_that_were_misread_is_passed_over(tmp_path, text, is_served):
    (atoms,) = read(text)
    atoms.calc.results["free_energy"] = 7.5
    # The name that the first release gave to an entry.
    entry = CacheEntry(tmp_path, ([os.path.abspath("run")], asdict(ReadOptions())), source_files("run"))
    entry.fill(labelled([(atoms, "run, frame 0")], "run"), lambda: Findings("", []))
    frames, _ = load_files("run", ReadOptions(), tmp_path)
    assert frames[0].labels["energy"] == pytest.approx(7.5 if is_served else -1.5)


def test_a_cache_repeats_what_was_left_out(tmp_path):
    with pytest.warns(UserWarning):
        read(job("outcar", [STEPS[0], (*STEPS[1], 0.5)]))
    for _ in range(2):
        assert "not converge" in load_files("run", ReadOptions(), tmp_path)[1].warnings[0]
