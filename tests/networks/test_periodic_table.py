"""The fixed facts about the elements."""

import numpy as np
import pytest
from ase.symbols import symbols2numbers

from mlpot.errors import InputError
from mlpot.networks.periodic_table import cohesive_energies, element_descriptors


def test_cohesive_energies_are_the_measured_ones_or_a_guess():
    found = cohesive_energies(symbols2numbers("CuSiHNOClAr"))
    assert found == pytest.approx([3.49, 4.63, 2.24, 4.92, 2.60, 1.40, 0.08], abs=0.005)
    assert cohesive_energies([0, 110, 200]).tolist() == [3.0, 3.0, 3.0]
    assert (cohesive_energies(np.arange(119)) > 0).all()


def test_descriptors_are_standardized_over_the_whole_table():
    table = element_descriptors(np.arange(119))
    assert table.shape == (119, 16) and table.dtype == np.float64 and not table[0].any()
    assert table[1:].mean(0) == pytest.approx(0, abs=1e-12) and table[1:].std(0) == pytest.approx(1)
    assert len(np.unique(table, axis=0)) == 119
    assert np.array_equal(element_descriptors((29, 8)), table[[29, 8]])


def test_valence_electrons_follow_the_madelung_rule():
    shells = element_descriptors(symbols2numbers("KCaOFeEuPbAr"))[:, 5:9]
    counts = np.array([[1, 0, 0, 0], [2, 0, 0, 0], [2, 4, 0, 0], [2, 0, 6, 0], [2, 0, 0, 7], [2, 2, 10, 14]])
    for column, expected in zip(shells.T, np.vstack([counts, [2, 6, 0, 0]]).T, strict=True):
        assert np.corrcoef(column, expected)[0, 1] == pytest.approx(1)


@pytest.mark.parametrize("symbols", ["NaKCl", "ClBrNa", "SiGeFe", "NbMoS", "HeNeLi", "NdPmAu", "PdAgBa"])
def test_like_elements_are_closer_than_unlike_ones(symbols):
    one, like, unlike = element_descriptors(symbols2numbers(symbols))
    assert np.linalg.norm(one - like) < 0.7 * np.linalg.norm(one - unlike)


@pytest.mark.parametrize("number", [-1, 119])
def test_a_number_that_is_no_element_has_no_descriptors(number):
    with pytest.raises(InputError, match=f"no element {number}"):
        element_descriptors([1, number])
