"""`mlpot.training.least_squares` against SciPy's `curve_fit` on formulas written out by hand."""

import ase.io
import numpy as np
import pytest
import scipy.optimize
import torch
from ase import units
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.neighborlist import neighbor_list

import mlpot
from mlpot.calculators import morse
from mlpot.training import least_squares
from tests.helpers import evaluate, network

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:.*(on a bound|do not determine|not converged)"),
]
TRUE = {"depth": 0.35, "stiffness": 1.4, "distance": 2.85}
START = {"depth": 0.5, "stiffness": 1.1, "distance": 3.0}
NOISES = {"energy": 0.002, "forces": 0.02, "stress": 0.001}
WEIGHTS = {f"{name}_weight": noise**-2 for name, noise in NOISES.items()}


def by_hand(atoms, depth, stiffness, distance):
    if "pairs" not in atoms.info:
        atoms.info["pairs"] = neighbor_list("idD", atoms, 5.0)
    first, r, vectors = atoms.info["pairs"]
    decay = np.exp(-stiffness * (r - distance))
    pulls = (2 * depth * stiffness * decay * (1 - decay) / r)[:, None] * vectors
    forces = np.zeros((len(atoms), 3))
    np.add.at(forces, first, pulls)
    stress = (vectors.T @ pulls / 2 / atoms.get_volume()).flat[[0, 4, 8, 5, 2, 1]]
    return {"energy": np.sum(depth * decay * (decay - 2)) / 2, "forces": forces, "stress": stress}


def crystals(noise=0.0, symbol="Cu"):
    frames, random = [], np.random.default_rng(0)
    for seed, edge in enumerate(np.linspace(3.5, 4.1, 6)):
        atoms = bulk(symbol, "fcc", a=edge, cubic=True).repeat((1, 1, 1 + seed % 2))
        atoms.rattle(0.12, seed=seed)
        labels = by_hand(atoms, **TRUE)
        for name, size in (NOISES | {"energy": NOISES["energy"] * len(atoms)}).items():
            labels[name] = labels[name] + noise * random.normal(0, size, np.shape(labels[name]))
        atoms.calc = SinglePointCalculator(atoms, **labels)
        frames.append(atoms)
    return frames


def reference(frames, model, start):
    """Values and covariance from `curve_fit`. `model(atoms, *values)` gives a frame's labels."""

    def flat(results):
        scaled = (
            np.ravel(each[name]) / noise / (len(atoms) if name == "energy" else 1)
            for atoms, each in zip(frames, results, strict=True)
            for name, noise in NOISES.items()
        )
        return np.concatenate(list(scaled))

    labels = flat([atoms.calc.results for atoms in frames])
    return scipy.optimize.curve_fit(
        lambda _, *values: flat([model(atoms, *values) for atoms in frames]),
        None,
        labels,
        start,
        xtol=1e-13,
        ftol=1e-13,
    )


def wrapped(function=morse.pair_energy, start=START, **options):
    return mlpot.wrap_pair(function, 5.0, params=start, trainable=list(start), **options)


def test_values_and_covariance_match_curve_fit_and_the_result_can_be_saved(tmp_path):
    potential, frames = wrapped(), crystals(noise=1)
    fit = least_squares(potential, frames, **WEIGHTS)
    values, covariance = reference(frames, by_hand, list(START.values()))
    np.testing.assert_allclose(list(fit.params.values()), values, rtol=1e-7)
    np.testing.assert_allclose(fit.covariance, covariance, rtol=1e-4)
    np.testing.assert_allclose(list(fit.standard_errors.values()), covariance.diagonal() ** 0.5, rtol=1e-4)
    assert fit.converged and potential.params == START and fit.rmse["forces"] == pytest.approx(0.02, rel=0.2)
    mlpot.save(fit.potential, tmp_path / "fit.mlpot")
    assert mlpot.load(tmp_path / "fit.mlpot", trust_code=True).params == fit.params
    assert "stiffness" in str(fit) and "±" in str(fit)


def test_values_are_in_the_functions_own_units():
    start = {"depth": 40.0, "stiffness": 12.0, "distance": 0.3}
    fit = least_squares(wrapped(start=start, units=("kJ/mol", "nm")), crystals())
    assert fit.params == pytest.approx(
        {"depth": 0.35 * units.mol / units.kJ, "stiffness": 14, "distance": 0.285}
    )


def test_a_value_on_a_bound_is_named_and_held_fixed_for_the_errors():
    frames = crystals(noise=1)
    with pytest.warns(UserWarning, match="on a bound.*stiffness"):
        fit = least_squares(
            wrapped(), frames, bounds={"stiffness": (None, 1.3), "depth": (0, None)}, **WEIGHTS
        )
    values, covariance = reference(frames, lambda atoms, a, b: by_hand(atoms, a, 1.3, b), [0.5, 3.0])
    np.testing.assert_allclose(list(fit.params.values()), np.insert(values, 1, 1.3), rtol=1e-6)
    np.testing.assert_allclose(fit.covariance[::2, ::2], covariance, rtol=1e-3)
    assert fit.on_bound == ("stiffness",) and np.isnan(fit.standard_errors["stiffness"])


def test_parameters_that_the_data_do_not_determine_are_named():
    def energy(r, factors, stiffness, distance, unused):
        return morse.pair_energy(r, factors[0] * factors[1], stiffness, distance)

    frames, start = (
        crystals(noise=1),
        {"factors": [1.0, 0.5], "stiffness": 1.1, "distance": 3.0, "unused": 1.0},
    )
    with pytest.warns(UserWarning, match="do not determine"):
        fit = least_squares(wrapped(energy, start), frames, **WEIGHTS)
    values, covariance = reference(frames, by_hand, list(START.values()))
    assert (
        fit.undetermined == ("factors[0]", "factors[1]", "unused")
        and np.isinf(fit.standard_errors["factors"]).all()
    )
    assert fit.params["factors"].prod() == pytest.approx(values[0])
    np.testing.assert_allclose(fit.covariance[2:4, 2:4], covariance[1:, 1:], rtol=1e-4)


def test_free_offsets_take_up_another_zero_of_energy():
    frames = crystals(noise=1)
    for atoms in frames:
        atoms.calc.results["energy"] -= 100 * len(atoms)

    def shifted(atoms, *values):
        labels = by_hand(atoms, *values[:3])
        return labels | {"energy": labels["energy"] + values[3] * len(atoms)}

    fit = least_squares(wrapped(), frames, free_offsets=True, **WEIGHTS)
    values, covariance = reference(frames, shifted, [*TRUE.values(), -100])
    np.testing.assert_allclose([*fit.params.values(), fit.offsets["Cu"]], values, rtol=1e-7)
    np.testing.assert_allclose(fit.covariance, covariance[:3, :3], rtol=1e-3)


def test_the_saved_model_has_the_offsets_and_gives_the_error_of_the_fit(tmp_path):
    frames = crystals(noise=1)
    for atoms in frames:
        atoms.symbols[0] = "Au"
        atoms.calc.atoms = atoms.copy()
        atoms.calc.results["energy"] -= 3 * (len(atoms) - 1) + 7
    first = least_squares(wrapped(), frames, free_offsets=True, **WEIGHTS)
    assert first.potential.params == pytest.approx(first.params)
    for fit in (first, least_squares(first.potential, frames, free_offsets=True)):
        mlpot.save(fit.potential, tmp_path / "model.mlpot")
        saved = mlpot.load(tmp_path / "model.mlpot", trust_code=True)
        errors = [(evaluate(saved, a)["energy"] - a.get_potential_energy()) / len(a) for a in frames]
        assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(fit.rmse["energy"], rel=1e-6)
        assert fit.rmse["energy"] < 2 * NOISES["energy"] and len(saved.terms) == 2


def test_a_sum_with_a_fixed_network_a_site_function_and_missing_labels():
    def site(vectors, depth):
        return -depth * np.sqrt(np.sum(np.exp(-np.linalg.norm(vectors, axis=1))))

    def total(first, second):
        pair = mlpot.wrap_pair(morse.pair_energy, 5.0, params={"depth": first}, trainable=["depth"])
        return pair + fixed + mlpot.wrap_site(site, 3.2, params={"depth": second}, trainable=["depth"])

    fixed, frames = network().double(), crystals(symbol="Si")[:3]
    for atoms, name in zip(frames, ("energy", "forces", "stress"), strict=True):
        atoms.calc = SinglePointCalculator(atoms, **{name: evaluate(total(0.3, 2.0), atoms)[name]})
    fit = least_squares(total(1.0, 1.0), frames)
    assert fit.params == pytest.approx({"0.depth": 0.3, "2.depth": 2.0})
    assert all(x.requires_grad for x in (*fixed.parameters(), *fit.potential.parameters()))


def test_code_that_cannot_be_traced():
    def opaque(r, depth, stiffness):
        return morse.pair_energy(r, float(repr(float(depth))), stiffness, TRUE["distance"])

    with pytest.warns(UserWarning, match="finite differences"):
        fit = least_squares(wrapped(opaque, {"depth": 0.5, "stiffness": 1.2}), crystals()[:2])
    assert fit.params == pytest.approx({"depth": 0.35, "stiffness": 1.4})


def test_running_out_of_evaluations_is_reported():
    with pytest.warns(UserWarning, match="not converged"):
        assert not least_squares(wrapped(), crystals(), max_evaluations=2).converged


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("nothing to fit", {"potential": mlpot.wrap_pair(morse.pair_energy, 5.0)}),
        ("use mlpot.wrap", {"potential": morse.pair_energy}),
        ("no frames", {"frames": []}),
        ("no energy, forces or stress", {"frames": [bulk("Cu")]}),
        ("'width' has bounds", {"bounds": {"width": (0, 1)}}),
        ("depth starts at 0.5", {"bounds": {"depth": (1, 2)}}),
        ("bounds of depth", {"bounds": {"depth": 1}}),
        ("weights", {"forces_weight": -1}),
    ],
)
def test_bad_input_is_explained(message, options):
    with pytest.raises(mlpot.MLPotError, match=message):
        least_squares(**({"potential": wrapped(), "frames": crystals()[:1]} | options))


def test_a_functions_own_bounds_hold_and_new_ones_are_saved(tmp_path):
    with pytest.warns(UserWarning, match="on a bound.*depth, stiffness"):
        potential = wrapped(bounds={"stiffness": (None, 1.3), "depth": (0.49, None)})
        fit = least_squares(potential, crystals()[:2], bounds={"depth": (0.45, None)})
    mlpot.save(fit.potential, tmp_path / "model")
    saved = mlpot.load(tmp_path / "model", trust_code=True)
    assert (saved.params["depth"], saved.params["stiffness"]) == pytest.approx((0.45, 1.3))
    assert (saved.bounds["depth"][0], saved.bounds["stiffness"][1]) == (0.45, 1.3)
    assert potential.bounds["depth"][0] == 0.49


def test_a_large_table_is_fitted_where_the_frames_read_it_and_a_network_is_not():
    class Table(mlpot.PairPotential):
        def __init__(self):
            super().__init__(cutoff=5.0)
            self.depths = torch.nn.Parameter(torch.full((119,), 0.5))

        def pair_energy(self, r, numbers_i, numbers_j):
            decay = torch.exp(-TRUE["stiffness"] * (r - TRUE["distance"]))
            return (self.depths[numbers_i] + self.depths[numbers_j]) / 2 * decay * (decay - 2)

    with pytest.warns(UserWarning, match=r"do not determine depths\[0\], .* and 106 more"):
        fit = least_squares(Table(), crystals()[:2])
    np.testing.assert_allclose(fit.params["depths"], np.where(np.arange(119) == 29, 0.35, 0.5))
    network = Table()
    network.layer = torch.nn.Linear(10, 10)
    with pytest.raises(mlpot.MLPotError, match="nothing to fit"):
        least_squares(network, crystals()[:2])


def test_a_file_is_read_with_the_options_of_read(tmp_path):
    ase.io.write(tmp_path / "frames.data", crystals()[:2], format="extxyz")
    fit = least_squares(wrapped(), tmp_path / "frames.data", format="extxyz", units="Rydberg,Angstrom")
    assert fit.params == pytest.approx(TRUE | {"depth": 0.35 * units.Rydberg}, rel=1e-5)
    with pytest.raises(mlpot.MLPotError, match="no option fromat: did you mean format"):
        least_squares(wrapped(), tmp_path / "frames.data", fromat="extxyz")


def test_a_table_by_two_elements_stays_symmetric_and_has_errors():
    def energy(r, numbers_i, numbers_j, depths):
        return morse.pair_energy(r, depths[numbers_i // 79, numbers_j // 79], 1.4, 2.85)

    def by_pairs(r, numbers_i, numbers_j, copper, mixed):
        return morse.pair_energy(r, np.where(numbers_i == numbers_j, copper, mixed), 1.4, 2.85)

    frames = crystals(noise=1)[::2]
    for atoms in frames:
        atoms.symbols[0] = atoms.calc.atoms.symbols[0] = "Au"
    expected = least_squares(wrapped(by_pairs, {"copper": 0.5, "mixed": 0.5}), frames, **WEIGHTS)
    free = least_squares(wrapped(energy, {"depths": np.full((2, 2), 0.5)}), frames, **WEIGHTS)
    depths, errors = free.params["depths"], free.standard_errors["depths"]
    assert depths[0, 1] == depths[1, 0] == pytest.approx(expected.params["mixed"], rel=0.02)
    assert errors[0, 1] == errors[1, 0] == pytest.approx(expected.standard_errors["mixed"], rel=0.5)


def test_another_zero_of_energy_is_pointed_out():
    frames = crystals()[:3]
    for atoms in frames:
        atoms.calc.results["energy"] -= 100 * len(atoms)
    with pytest.warns(UserWarning, match="pass free_offsets=True"):
        least_squares(wrapped(start={"depth": 0.5}), frames)
