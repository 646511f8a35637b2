"""The finite-difference checker, on functions whose derivatives are known."""

import numpy as np

from mlpot.func.comparison import EXACT, Checker


def test_a_right_derivative_takes_two_calls_and_a_wrong_one_agrees_at_no_step():
    calls = []

    def along(distance):
        calls.append(distance)
        return np.exp(np.array([1, 2]) * distance)

    assert EXACT.compare(along, [1, 2]).agrees and len(calls) == 2
    for wrong in ([1, 2.0001], [1, np.nan], [np.inf, 2]):
        assert not EXACT.compare(along, wrong).agrees


def test_a_jump_within_a_step_neither_refutes_nor_hides():
    def along(distance):
        return distance + (distance > 5e-5)

    assert EXACT.compare(along, 1.0).agrees and not EXACT.compare(along, 1.1).agrees
    two_steps = Checker((1e-4, 3e-4), 1e-4)
    assert not two_steps.compare(along, 1.0).contradicts
    assert two_steps.compare(np.sin, 1.1).contradicts
