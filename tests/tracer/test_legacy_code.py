"""Whole energy functions in the styles of old code. `benchmarks/legacy_functions.py` builds them all."""

import warnings

import pytest

import mlpot
from benchmarks.legacy_functions import cluster, force_error
from mlpot.core.references import find_code
from tests.helpers import ROOT, shared

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(finite differences|eager mode)")]

# They use `array.array`, a cache of the last result, or rare corners of SciPy.
NUMERICAL = {
    "supercoiled_plasmid",
    "residual_dipolar_couplings",
    "backbone_correction_map",
    "many_body_dispersion",
    "split_charge_transfer",
    "finnis_sinclair_cubic_knots",
    "capillary_bridge_network",
    "smooth_overlap_regression",
    "invariant_polynomial_regression",
}
OWN = [
    pytest.param(name, function, id=f"{file.stem}-{name}")
    for file in sorted((ROOT / "tests/legacy").glob("*.py"))
    for name, function in find_code(f"{file}:ENERGIES")[0].items()
]


def idioms():
    return find_code(f"{shared('legacy/idioms.py')}:ENERGIES")[0]


def served(function, compile, cases):
    """The calculator, once it has been right for each size and seed."""
    calculator = mlpot.MLPotCalculator(mlpot.wrap(function), compile=compile)
    for count, seed in cases:
        atoms = cluster(count, seed)
        expected = function(atoms.get_positions())
        assert calculator.get_potential_energy(atoms) == pytest.approx(expected, rel=1e-10)
        assert force_error(function, atoms.get_positions(), calculator.get_forces(atoms)) < 1e-5
    return calculator


def test_every_idiom_is_exact_at_several_sizes_and_compiles(without_inductor):
    eager = set()
    for name, function in idioms().items():
        assert (
            served(function, False, [(5, 2), (13, 1)]).evaluator.members[0].verifier.opaque_reason is None
        ), name
        with warnings.catch_warnings(action="ignore"):
            if not served(function, True, [(8, 0), (8, 1)]).evaluator.runners[0].compilations:
                eager.add(name)
    assert not eager


@pytest.mark.parametrize("name", ["masked_assignment", "reciprocal_ewald", "charge_equilibration"])
def test_a_sample_of_the_idioms_builds(name):
    assert served(idioms()[name], True, [(8, 0), (8, 1)]).evaluator.runners[0].compilations == 1


@pytest.mark.parametrize(("name", "function"), OWN)
def test_other_styles(name, function):
    calculator = served(function, False, [(6, 0), (6, 1)])
    assert (calculator.evaluator.members[0].verifier.opaque_reason is not None) == (name in NUMERICAL)
