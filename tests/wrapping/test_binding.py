"""Signatures as they are: names, forms, units and what is returned."""

import functools

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.lj import LennardJones

import mlpot
from mlpot.errors import WrapError
from tests.helpers import assert_same, evaluate

pytestmark = pytest.mark.slow

CUTOFF = 2.9


def argon(shape=(1, 1, 1)):
    atoms = bulk("Ar", "fcc", a=3.0, cubic=True).repeat(2)
    atoms.set_cell(atoms.cell.array * shape, scale_atoms=True)
    atoms.rattle(0.05, seed=1)
    return atoms


def reference(atoms, cutoff=CUTOFF):
    calculator = LennardJones(sigma=1.8, epsilon=0.1, rc=cutoff)
    calculator.calculate(atoms, ["energy", "forces"])
    return calculator.results


def pairs(r, cutoff=CUTOFF):
    def unshifted(r):
        return 0.4 * ((1.8 / r) ** 12 - (1.8 / r) ** 6)

    return np.where(r < cutoff, unshifted(r) - unshifted(cutoff), 0.0)


def with_matrix(pos, box):
    i, j = np.triu_indices(len(pos), 1)
    fractions = (pos[i] - pos[j]) @ np.linalg.inv(box)
    return pairs(np.linalg.norm((fractions - np.round(fractions)) @ box, axis=1)).sum()


def with_lengths(coords, cell):
    total = 0.0
    for i in range(len(coords)):
        for j in range(i):
            d = coords[i] - coords[j]
            r = np.linalg.norm(d - cell * np.round(d / cell))
            if r < CUTOFF:
                total += pairs(r)
    return total


def with_edge(x, y, z, L):
    if L < 2 * CUTOFF:
        raise ValueError("the box is too small")
    squares = sum(((c[:, None] - c + L / 2) % L - L / 2) ** 2 for c in (x, y, z))
    return pairs(np.sqrt(squares[np.triu_indices(len(x), 1)])).sum()


def with_atoms(atoms):
    return pairs(atoms.get_all_distances(mic=True)[np.triu_indices(len(atoms), 1)]).sum()


@pytest.mark.parametrize("function", [with_matrix, with_atoms, lambda a: with_matrix(a.positions, a.cell)])
def test_a_function_that_takes_the_cell_gets_stress(function):
    atoms = argon()
    atoms.set_cell(atoms.cell.array @ [[1, 0.02, 0], [0, 1.1, 0.03], [0, 0, 1]], scale_atoms=True)
    potential = mlpot.wrap(function)
    assert_same(evaluate(potential, atoms), reference(atoms))
    assert mlpot.check(potential, atoms, compile=False).route == "eager"


def test_box_lengths_give_the_diagonal_of_the_stress_and_say_so():
    atoms = argon((1, 1.05, 1.1))
    atoms.calc = mlpot.MLPotCalculator(mlpot.wrap(with_lengths), compile=False)
    assert atoms.get_forces() == pytest.approx(reference(atoms)["forces"])
    with pytest.warns(UserWarning, match="shear components are given as zero"):
        assert atoms.get_stress() == pytest.approx([*reference(atoms)["stress"][:3], 0, 0, 0])
    atoms.cell[0, 1] = 0.1
    with pytest.raises(mlpot.MLPotError, match="orthorhombic"):
        atoms.get_forces()


def test_one_box_length_gives_the_pressure():
    atoms = argon()
    atoms.calc = mlpot.MLPotCalculator(mlpot.wrap(with_edge), compile=False)
    with pytest.warns(UserWarning, match="only the pressure"):
        assert atoms.get_stress()[:3] == pytest.approx([reference(atoms)["stress"][:3].mean()] * 3)
    with pytest.raises(mlpot.MLPotError, match="cubic"):
        atoms.calc.get_forces(argon((1, 1, 1.1)))


def test_a_function_that_insists_on_its_cell_still_has_forces():
    def insisting(positions, cell):
        assert np.allclose(cell, np.diag(np.diag(cell)))
        return with_matrix(positions, cell)

    atoms = argon()
    atoms.calc = mlpot.MLPotCalculator(mlpot.wrap(insisting), compile=False)
    assert atoms.get_forces() == pytest.approx(reference(atoms)["forces"])
    with pytest.raises(PropertyNotImplementedError, match="cannot strain"):
        atoms.get_stress()


def loop_over_thirds(v):
    count = len(v) // 3
    blocks = [v[3 * k : 3 * k + 3] for k in range(count)]
    return sum(pairs(np.linalg.norm(blocks[i] - blocks[j])) for i in range(count) for j in range(i))


def three_by_atoms(r):
    return pairs(np.linalg.norm(r[:, :, None] - r[:, None], axis=0)[np.triu_indices(r.shape[1], 1)]).sum()


def per_atom(natoms, xyz):
    return pairs(np.linalg.norm(xyz[:, None] - xyz, axis=-1) + 9 * np.eye(natoms)).sum(axis=1) / 2


@pytest.mark.parametrize(
    ("function", "bind"),
    [
        (loop_over_thirds, None),
        (lambda v: three_by_atoms(np.array([v[0::3], v[1::3], v[2::3]])), None),
        (three_by_atoms, {"r": "transposed_positions"}),
        (per_atom, None),
        (lambda k, w: per_atom(k, w.reshape(-1, 3)), {"k": "atom_count", "w": "flat_positions"}),
    ],
)
def test_layouts_of_the_coordinates(function, bind):
    atoms = Atoms("Ar9", argon().positions[:9])
    assert_same(evaluate(mlpot.wrap(function, bind=bind), atoms), reference(atoms))


def test_an_ambiguous_form_is_an_error_that_shows_the_choice():
    with pytest.raises(mlpot.MLPotError, match="bind={'x': 'positions'} or bind={'x': 'flat_positions'}"):
        evaluate(mlpot.wrap(lambda x: np.sum(x[2::3] ** 2)), argon())
    with pytest.raises(mlpot.MLPotError, match="'box_lengths'} or bind={'box': 'cell'}"):
        evaluate(mlpot.wrap(lambda x, box: np.sum(x**2) + np.prod(box)), argon())
    with pytest.raises(mlpot.MLPotError, match="the sources are positions"):
        mlpot.wrap(lambda x, m: 0.0, bind={"m": "weights"})


def test_per_atom_energies_are_served_also_in_a_sum():
    atoms = Atoms("Ar9", argon().positions[:9])
    atoms.calc = mlpot.MLPotCalculator(mlpot.wrap(per_atom) + mlpot.wrap_pair(pairs, CUTOFF))
    assert atoms.get_potential_energies() == pytest.approx(2 * reference(atoms)["energies"])


def test_facts_about_the_atoms_are_passed_and_their_changes_seen(without_inductor):
    def energy(symbols, R, q, masses, Z, style="plain"):
        return np.sum(R[:, 2] * (q + masses + Z)) * symbols.count("H") * len(style)

    atoms = molecule("H2O")
    atoms.set_initial_charges([-0.8, 0.4, 0.4])
    calculator = mlpot.MLPotCalculator(mlpot.wrap(energy, params={"style": "odd"}), compile=True)
    for masses in (None, [16, 2, 2]):
        atoms.set_masses(masses)
        expected = -6 * (atoms.get_initial_charges() + atoms.get_masses() + atoms.numbers)
        assert calculator.get_forces(atoms)[:, 2] == pytest.approx(expected)


def test_a_whole_atoms_brings_its_tags_and_info(without_inductor):
    def energy(structure):
        return structure.info["field"] * structure.get_positions()[structure.get_tags() == 1, 0].sum()

    atoms, calculator = molecule("H2O"), mlpot.MLPotCalculator(mlpot.wrap(energy), compile=True)
    for field, tags in ((2.0, [1, 0, 0]), (3.0, [1, 0, 0]), (3.0, [0, 1, 1])):
        atoms.info["field"] = field
        atoms.set_tags(tags)
        assert calculator.get_forces(atoms)[:, 0] == pytest.approx(-field * np.array(tags))


@pytest.mark.parametrize(
    ("names", "energy", "length"),
    [
        (("kcal/mol", "Angstrom"), 0.0433641043, 1.0),
        (("Hartree", "Bohr"), 27.211386246, 0.52917721090),
        (("kJ/mol", "nm"), 0.0103642697, 10.0),
        ((2.0, "pm"), 2.0, 0.01),
    ],
)
def test_units(names, energy, length):
    atoms = argon()
    whole = mlpot.wrap(lambda x, cell: with_matrix(x * length, cell * length) / energy, units=names)
    pair = mlpot.wrap_pair(lambda r2: pairs(np.sqrt(r2) * length) / energy, CUTOFF, units=names)
    for potential in (whole, pair):
        assert_same(evaluate(potential, atoms), reference(atoms), 2e-6)


def springs(x, factor=1.0):
    return np.sum(x**2), factor * 2 * x


@pytest.mark.parametrize(
    ("returns", "factor"), [("energy,gradient", 1), ("energy, forces", -1), ("energy", 7)]
)
def test_pairs_of_energy_and_derivative(returns, factor):
    atoms = molecule("H2O")
    potential = mlpot.wrap(springs, params={"factor": factor}, returns=returns, units=("Hartree", "Bohr"))
    assert evaluate(potential, atoms)["forces"] == pytest.approx(
        -2 * atoms.positions * units.Ha / units.Bohr**2
    )


def test_a_lone_atom_does_not_settle_the_form():
    calculator, atoms = (
        mlpot.MLPotCalculator(mlpot.wrap(loop_over_thirds)),
        Atoms("Ar9", argon().positions[:9]),
    )
    assert calculator.get_potential_energy(atoms[:1]) == 0
    assert calculator.get_potential_energy(atoms) == pytest.approx(reference(atoms)["energy"])


def test_lists_of_indices_and_the_keywords_of_a_partial_keep_their_meaning():
    def energy(x, left_out, masses):
        return sum(masses[i] * x[i] @ x[j] for i in range(3) for j in range(i) if (j, i) not in left_out)

    atoms, left_out = molecule("H2O"), [(0, 1)]
    potential = mlpot.wrap(functools.partial(energy, masses=[1, 2, 3]), params={"left_out": left_out})
    assert evaluate(potential, atoms)["energy"] == pytest.approx(energy(atoms.positions, left_out, [1, 2, 3]))


def test_the_error_is_that_of_the_form_that_got_furthest():
    def energy(x, box):
        if float(box) < 100:
            raise ValueError("the box is too small")
        return np.sum(np.cos(x / box))

    with pytest.raises(WrapError, match=r"the box is too small$"):
        evaluate(mlpot.wrap(energy), bulk("Ar", a=5.3, cubic=True))
