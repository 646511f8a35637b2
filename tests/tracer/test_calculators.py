"""ASE calculators are traced as they stand, in a copy."""

import pickle

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.calculator import Calculator
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import SumCalculator

from mlpot.compiler.scalar.graph import record_graph
from mlpot.core.geometry import Structure
from mlpot.errors import TraceError
from mlpot.tracer.watch import Watch
from mlpot.wrapping.binding import Binding
from mlpot.wrapping.user_function import UserFunction
from tests.tracer.calculators import OF_ASE, OF_MATSCIPY, alloy
from tests.tracer.tracing import agrees


def traced_energy(source, atoms, positions=None, cell=None, watch=None):
    function = UserFunction(source)
    positions = torch.tensor(atoms.positions) if positions is None else positions
    cell = torch.tensor(atoms.cell.array) if cell is None else cell
    arguments = Binding(function, {"atoms": "atoms"}, 1.0).arguments(
        Structure.from_atoms(atoms), positions, cell
    )
    return function.trace(arguments, positions, lambda result: result, watch or Watch()).sum()


def case(name):
    if name in OF_MATSCIPY:
        pytest.importorskip("matscipy")
    make, structure = (OF_ASE | OF_MATSCIPY)[name]
    return make(), structure()


@pytest.mark.parametrize("name", OF_ASE | OF_MATSCIPY)
def test_derivatives_equal_the_calculators_own(name):
    calculator, atoms = case(name)
    # It has results, and perhaps a neighbor list, from another geometry.
    calculator.get_potential_energy(atoms)
    atoms.rattle(0.02, seed=1)
    positions = torch.tensor(atoms.positions, requires_grad=True)
    strain = torch.eye(3, dtype=torch.float64, requires_grad=True)
    energy = traced_energy(calculator, atoms, positions @ strain, torch.tensor(atoms.cell.array) @ strain)
    gradient, virial = torch.autograd.grad(energy, [positions, strain])
    atoms.calc = case(name)[0]
    assert energy.item() == pytest.approx(atoms.get_potential_energy(), abs=1e-10)
    assert -gradient.numpy() == pytest.approx(atoms.get_forces(), abs=1e-10)
    if "stress" in atoms.calc.implemented_properties:
        assert virial.numpy() / atoms.get_volume() == pytest.approx(atoms.get_stress(voigt=False), abs=1e-10)


@pytest.mark.parametrize(
    "name", ["LennardJones", "MorsePotential", "EMT", "EAM", "Tersoff", "matscipy's EAM"]
)
def test_recording_reads_no_real_numbers(name):
    calculator, atoms = case(name)
    atoms = atoms * (2, 1, 1)
    atoms.pbc = False
    inputs = [torch.tensor(atoms.positions), torch.tensor(atoms.cell.array)]
    graph = record_graph(lambda *given: traced_energy(calculator, atoms, *given), inputs)
    assert {graph.kind(node) for node, _ in graph.guards} == {"b"}


@pytest.mark.parametrize("name", ["LennardJones", "EAM", "TIP4P", "ForceField", "Tersoff"])
def test_the_users_calculator_is_left_as_it_was(name):
    calculator, atoms = case(name)
    calculator.get_potential_energy(atoms)
    before = pickle.dumps(calculator)
    atoms = atoms.copy()
    atoms.rattle(0.3, seed=1)
    traced_energy(calculator, atoms)
    assert pickle.dumps(calculator) == before


def test_a_changed_parameter_is_noticed_but_not_a_new_result():
    calculator, atoms, watch = LennardJones(sigma=2.3), alloy(), Watch()
    calculator.get_potential_energy(atoms)
    traced_energy(calculator, atoms, watch=watch)
    atoms.rattle(0.5)
    calculator.get_potential_energy(atoms)
    assert watch.changed() is None
    calculator.parameters.epsilon = 2.0
    assert watch.changed() is not None


class Spring(Calculator):
    implemented_properties = ("energy", "free_energy")
    log = None

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, properties, system_changes)
        print("calculating")
        if self.log:
            with open(self.log, "a") as file:
                file.write("called")
        self.results = dict.fromkeys(self.implemented_properties, np.sum(self.atoms[1:].positions ** 2))


def test_a_part_of_a_sum_is_calculated_once(capsys):
    atoms = alloy()
    energy = traced_energy(SumCalculator([Spring(), Spring()]), atoms)
    assert energy.item() == pytest.approx(2 * np.sum(atoms.positions[1] ** 2))
    assert capsys.readouterr().out.count("calculating") == 2


def test_a_copy_of_the_atoms_can_be_changed():
    def stretched(x):
        atoms = Atoms("H4", x, cell=x[:3])
        other = atoms.copy()
        other.cell *= 2
        other.translate(x[0])
        return atoms.cell.array, other.cell.array, atoms[1:3].positions, other.positions

    agrees(stretched, 0)


def test_a_calculator_that_writes_files_is_refused_before_it_does(tmp_path):
    calculator = Spring()
    calculator.log = tmp_path / "log"
    with pytest.raises(TraceError, match="writes to a file"):
        traced_energy(calculator, alloy())
    assert not calculator.log.exists()
