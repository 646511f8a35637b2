"""Small outputs in the layouts of electronic-structure programs. A step puts its second atom at `x` Å."""

import numpy as np

# CODATA 2018
HARTREE, BOHR, GPA = 27.211386246, 0.529177211, 1 / 160.2176634
RYDBERG = HARTREE / 2

CELL = np.array([[4.0, 0, 0], [1, 5, 0], [0, 0, 6]])
FORCES = np.array([[0.5, 0.25, -1], [-0.5, -0.25, 1]])
STRESS = np.array([[1.0, 6, 5], [6, 2, 4], [5, 4, 3]]) / 100


def positions(x):
    return np.array([[0.0, 0, 0], [x, 0.5, -2]])


def rows(table, *prefixes, end=""):
    prefixes = prefixes or [""] * len(table)
    return "".join(
        f" {prefix} {' '.join(f'{value:.10f}' for value in row)}{end}\n"
        for prefix, row in zip(prefixes, table, strict=True)
    )


OUTCAR_START = """ vasp.5.4.4.18Apr17 complex
 POTCAR:    PAW_PBE Si 05Jan2001
 POTCAR:    PAW_PBE C_h 08Apr2002
 POTCAR:    PAW_PBE Si 05Jan2001
 POTCAR:    PAW_PBE C_h 08Apr2002
   ions per type =               1   1
   ICHARG =      2    charge
   NELM   =      2;   NELMIN=  2; NELMDL= -5
   EDIFF  = 0.1E-05   stopping-criterion for ELM
"""
OUTCAR_END = " General timing and accounting informations for this job:\n"
_VASP_ORDER = [0, 1, 2, 0, 1, 2], [0, 1, 2, 1, 2, 0]


def outcar_step(x, energy, change=1e-7, ml=""):
    iteration = (
        f"----- Iteration    1(   1)  -----\n total energy-change (2. order) :{change:.7E}  (-0.1E-07)\n"
    )
    return f"""{"" if ml else iteration * 2}
{rows([-10 * STRESS[_VASP_ORDER] / GPA * (2 if ml else 1)], " in kB")}
      direct lattice vectors                 reciprocal lattice vectors
{rows(np.hstack([CELL, np.linalg.inv(CELL).T]))}
 POSITION                                       TOTAL-FORCE (eV/Angst) {ml and "(ML)"}
 -----------------------------------------------------------------------------------
{rows(np.hstack([positions(x), FORCES]))} ------------------------------
  {ml} FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)
  ---------------------------------------------------
  free  energy {ml} TOTEN  =  {energy:.8f} eV

  {ml} energy  without entropy=  -0.3  energy(sigma->0) =  -0.4
"""


XML_START = """<?xml version="1.0" encoding="ISO-8859-1"?>
<modeling>
 <parameters>
  <i type="string" name="SYSTEM">Si & C</i>
  <i type="int" name="NELM">2</i><i name="EDIFF">0.000001</i><i name="PSTRESS">10.0</i>
 </parameters>
 <atominfo><array name="atoms"><set><rc><c>Si</c></rc><rc><c>C </c></rc></set></array></atominfo>
"""
XML_END = "</modeling>\n"


def xml_step(x, energy, change=1e-7, ml=False):
    def array(name, table):
        return f'<varray name="{name}">\n{rows(table, *["<v>"] * len(table), end="</v>")}</varray>\n'

    def total(value):
        return f'<energy><i name="e_fr_energy">{value:.8f}</i></energy>\n'

    fractions = array("positions", positions(x) @ np.linalg.inv(CELL))
    body = f"<structure><crystal>{array('basis', CELL)}</crystal>{fractions}</structure>\n"
    body += array("forces", FORCES) + array("stress", -10 * STRESS / GPA) + total(energy + 120 * GPA)
    iterations = "".join(f"<scstep>{total(value)}</scstep>" for value in (energy + change, energy))
    return body if ml else f"<calculation>\n{iterations}{body}</calculation>\n"


QE_START = f"""     Program PWSCF v.7.5 starts on  1Jan2024
     scf convergence threshold =      1.0E-06
     celldm(1)=  10.000000  celldm(2)=   0.000000
     crystal axes: (cart. coord. in units of alat)
{rows(CELL / (10 * BOHR), "a(1) = (", "a(2) = (", "a(3) = (", end=" )")}
     site n.     atom                  positions (alat units)
{rows(positions(1) / (10 * BOHR), "1 Si1 tau(   1) = (", "2 C tau(   2) = (", end=" )")}
"""
QE_END = "   JOB DONE.\n"


def qe_step(x, energy, change=1e-7, hybrid=False):
    def scf(value):
        return (
            "     Self-consistent Calculation\n     estimated scf accuracy    <   0.01 Ry\n"
            f"!    total energy   = {value / RYDBERG:.9f} Ry\n estimated scf accuracy <  {change:.1E} Ry\n"
        )

    fractions = rows(positions(x) @ np.linalg.inv(CELL), "Si1", "C")
    moved = f"CELL_PARAMETERS (alat= 2.00000000)\n{rows(CELL / (2 * BOHR))}\n"
    moved += f"ATOMIC_POSITIONS (crystal)\n{fractions}"
    refined = (
        f"EXX: now go back to refine\n{scf(energy + 0.1)}!!   total energy = {energy / RYDBERG:.9f} Ry\n"
    )
    atoms = "atom    1 type  1   force =", "atom    2 type  2   force ="
    return f"""{moved if x != 1 else ""}
{scf(energy + 9) + refined if hybrid else scf(energy)}
     Forces acting on atoms (cartesian axes, Ry/au):

{rows(FORCES * BOHR / RYDBERG, *atoms)}     The non-local contrib.  to forces
{rows(FORCES, *atoms)}
          total   stress  (Ry/bohr**3)                   (kbar)     P=    1.75
{rows(np.hstack([-STRESS * BOHR**3 / RYDBERG, -10 * STRESS / GPA]))}
     number of bfgs steps    =   1
"""


GAUSSIAN_START = " Entering Gaussian System, Link 0=g16\n Charge =  1 Multiplicity = 2\n"
GAUSSIAN_END = " 1\\1\\GINC-NODE\\Force\\@\n Normal termination of Gaussian 16\n"
_RULE = " " + "-" * 60 + "\n"


def orientation(name, table):
    heading = " Center Atomic Atomic Coordinates (Angstroms)\n Number Number Type X Y Z\n"
    return f"   {name} orientation:\n{_RULE}{heading}{_RULE}{rows(table, '1 14 0', '2 6 0')}{_RULE}"


def gaussian_forces(table):
    heading = " Center     Atomic       Forces (Hartrees/Bohr)\n Number Number X Y Z\n"
    return f"{_RULE}{heading}{_RULE}{rows(table * BOHR / HARTREE, '1 14', '2 6')}{_RULE}"


def gaussian_step(x, energy, change=1e-7, later="", given=True):
    """`later` is a line with a place for the energy, which then supersedes the SCF's."""
    return f"""{orientation("Input", positions(x)) if given else ""}
{orientation("Standard", positions(x)[:, [1, 2, 0]])}
{" >>>>>>>>>> Convergence criterion not met." if change > 1e-6 else ""}
 SCF Done:  E(UB3LYP) =  {energy / HARTREE + bool(later):.10f}     A.U. after   10 cycles
 {later.format(f"{energy / HARTREE:.12E}".replace("E", "D"))}
 ***** Axes restored to original set *****
{gaussian_forces(FORCES)}"""


ORCA_START = "                                 * O   R   C   A *\n"
ORCA_END = "                             ****ORCA TERMINATED NORMALLY****\n"


def orca_step(x, energy, change=1e-7, mp2=False):
    gradient = -FORCES * BOHR / HARTREE
    final = f"FINAL SINGLE POINT ENERGY {energy / HARTREE:.12f}\n"
    usual = f"ORCA SCF GRADIENT CALCULATION\nCARTESIAN GRADIENT\n-----\n\n{rows(gradient, '1 Si :', '2 C :')}"
    return f"""CARTESIAN COORDINATES (ANGSTROEM)
---------------------------------
{rows(positions(x), "Si", "C")}
----------------------------
 Total Charge           Charge          ....    1
 Multiplicity           Mult            ....    2
   *   SCF {"NOT " * (change > 1e-6)}CONVERGED AFTER  9 CYCLES   *
{f"The final MP2 gradient{chr(10)}{rows(gradient, '0:', '1:')}{final}" if mp2 else final + usual}
Norm of the cartesian gradient     ...    0.1
"""


CASTEP_START = f""" | Materials Studio CASTEP version 2017            |
 ************************************ Title ************************************
 CASTEP calculation from Materials Studio
        Real Lattice(A)                      Reciprocal Lattice(1/A)
{rows(np.hstack([CELL, CELL]))}
"""
CASTEP_END = "Finalisation time   =      1.00 s\n"


def castep_forces(title, table):
    return (
        f" ****** {title} ******\n *  x  y  z  *\n *  *\n{rows(table, '* Si 1', '* C:a 1', end=' *')} *****\n"
    )


def castep_step(x, energy, change=1e-7):
    failure = "*Warning* max. SCF cycles performed but system has not reached the groundstate."
    return f""" x  Element    Atom        Fractional coordinates of atoms  x
 x            Number           u          v          w      x
 x----------------------------------------------------------x
{rows(positions(x) @ np.linalg.inv(CELL), "x Si 1", "x C:a 1", end=" x")} xxxxxxxxxxxx
Calculating total energy with cut-off of  110.000 eV.
Final energy, E             =  {energy + 5:.9f}     eV
Calculating total energy with cut-off of  120.000 eV.
{failure if change > 1e-6 else ""}
Final energy, E             =  {energy + 0.75:.9f}     eV
Final free energy (E-TS)    =  {energy + 0.5:.9f}     eV
Dispersion corrected final energy*, Ecor          =  {energy + 0.25:.9f}     eV
{castep_forces("Symmetrised Forces", FORCES)}
 *********** Stress Tensor ***********
 *          Cartesian components (GPa)           *
 *             x             y             z     *
{rows(STRESS / GPA, "* x", "* y", "* z", end=" *")} *  Pressure:    1.0  *
"""


def cp2k_start(task="ENERGY_FORCE"):
    table = np.hstack([CELL, np.linalg.norm(CELL, axis=1)[:, None]])
    return f"""  **** **** ******  **  PROGRAM STARTED AT               2024-01-01
 CP2K| version string:                                          CP2K version 9.1
 GLOBAL| Project name                                                          w
 GLOBAL| Run type                                                        {task}
{rows(table, *(f"CELL| Vector {axis} [angstrom]:" for axis in "abc"))} DFT| Charge   1
 MODULE QUICKSTEP:  ATOMIC COORDINATES IN angstrom

  Atom  Kind  Element       X           Y           Z          Z(eff)       Mass

{rows(positions(1), "1 1 Si 14", "2 2 C 6", end=" 4.00 28.0855")}
"""


CP2K_END = "  **** **** ******  **  PROGRAM ENDED AT                 2024-01-01\n"


def cp2k_step(x, energy, change=1e-7, new=False):
    start = " SCF WAVEFUNCTION OPTIMIZATION\n  Leaving inner SCF loop after reaching    50 steps.\n"
    start += "  *** SCF run converged in     9 steps ***\n" * (change < 1e-6)
    if new:
        return f"""{start} ENERGY| Total FORCE_EVAL ( QS ) energy [hartree]   {energy / HARTREE:.15f}
 FORCES| Atomic forces [hartree/bohr]
 FORCES|   Atom     x               y               z               |f|
{rows(FORCES * BOHR / HARTREE, "FORCES| 1", "FORCES| 2", end=" 0.1")} FORCES| Sum 0.0 0.0 0.0
 STRESS| Analytical stress tensor [bar]
 STRESS|                        x                   y                   z
{rows(-1e4 * STRESS / GPA, *(f"STRESS| {axis}" for axis in "xyz"))} STRESS| 1/3 Trace 1.0
"""
    return f"""{start} ENERGY| Total FORCE_EVAL ( QS ) energy (a.u.):   {energy / HARTREE:.15f}
 ATOMIC FORCES in [a.u.]

 # Atom   Kind   Element          X              Y              Z
{rows(FORCES * BOHR / HARTREE, "1 1 Si", "2 2 C")} SUM OF ATOMIC FORCES 0.0 0.0 0.0 0.0
 STRESS TENSOR [GPa]

            X               Y               Z
{rows(-STRESS / GPA, *"XYZ")}
  1/3 Trace(stress tensor):  1.0
"""


def cp2k_frame(number, energy, table):
    return (
        f"  2\n i = {number}, time = {number / 2:.3f}, E = {energy / HARTREE:.10f}\n{rows(table, 'Si', 'C')}"
    )


def ml_ab(*steps):
    def section(title, text, rule="="):
        return f"{rule * 50}\n     {title}\n{'-' * 50}\n{text}"

    kilobars = -10 * STRESS[_VASP_ORDER].reshape(2, 1, 3) / GPA
    text = " 1.0 Version\n" + section("The number of configurations", f"{len(steps)}\n", "*")
    text += section("Basis set for Si", "1 1\n", "*")
    for number, (x, energy) in enumerate(steps, 1):
        text += f"{'*' * 50}\n     Configuration num.  {number}\n" + section("System name", "SiC\n")
        text += section("The number of atoms", "2\n") + section("Atom types and atom numbers", "Si 1\nC1 1\n")
        text += section("CTIFOR", "2.0E-003\n") + section("Primitive lattice vectors (ang.)", rows(CELL))
        text += section("Atomic positions (ang.)", rows(positions(x)))
        text += section("Total energy (eV)", f"{energy}\n") + section("Forces (eV ang.^-1)", rows(FORCES))
        text += section("Stress (kbar)", section("XX YY ZZ", rows(kilobars[0]), "-"))
        text += section("XY YZ ZX", rows(kilobars[1]), "-")
    return text
