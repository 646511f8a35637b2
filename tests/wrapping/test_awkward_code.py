"""Each example of awkward code is served as its docstring calls right."""

import numpy as np
import pytest

import mlpot
from mlpot.core.references import find_code
from tests.helpers import needs, shared

pytestmark = [pytest.mark.slow, needs("numba"), needs("matscipy")]

REFUSED = {"fails_for_its_own_reason": "the box is too small"}


def examples():
    return find_code(f"{shared('legacy/awkward.py')}:examples")[0]()


def test_every_example_is_right_and_compiled(without_inductor):
    for name, (wrapper, source, options, atoms) in examples().items():
        report = mlpot.check(getattr(mlpot, wrapper)(source, **options), atoms)
        if name in REFUSED:
            assert report.route == "refused" and report.reason.endswith(REFUSED[name]), name
            continue
        is_linear = "cutoff" in options or hasattr(source, "calculate")
        assert (report.ok, report.route, report.linear) == (True, "compiled", is_linear), (
            name,
            report.reason,
        )


def test_a_list_gives_its_first_item():
    _, function, options, atoms = examples()["parts_in_a_list"]
    energy = mlpot.MLPotCalculator(mlpot.wrap(function, **options)).get_potential_energy(atoms)
    assert energy == pytest.approx(function(atoms.positions)[0], rel=1e-12)


def test_a_graph_follows_the_number_of_wave_vectors():
    _, function, options, atoms = examples()["range_from_the_box"]
    calculator = mlpot.MLPotCalculator(mlpot.wrap(function, **options), compile=True)
    for edge in (5.3, 5.4, 7.6, 5.3):
        atoms.cell = np.eye(3) * edge
        assert calculator.get_potential_energy(atoms) == pytest.approx(
            function(atoms.positions, edge), rel=1e-12
        )


def test_a_pair_that_comes_too_close_is_an_error():
    _, function, options, atoms = examples()["gives_up_on_overlap"]
    calculator = mlpot.MLPotCalculator(mlpot.wrap(function, **options), compile=True)
    calculator.get_forces(atoms)
    atoms.positions[1] = atoms.positions[0] + [2.0, 0, 0]
    with pytest.raises(mlpot.MLPotError):
        calculator.get_forces(atoms)
