import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import gmeest

DIE = np.arange(1, 7)


def test_jaynes_die():
    expected = [0.05435, 0.07877, 0.11416, 0.16545, 0.23977, 0.34749]
    assert_allclose(gmeest.maxent(DIE, 4.5).probabilities, expected, atol=5e-6)


def test_boundary_and_infeasible_means():
    assert_allclose(gmeest.maxent(DIE, 6).probabilities, [0, 0, 0, 0, 0, 1], atol=1e-9)
    assert_allclose(gmeest.maxent(DIE, [4, 4]).probabilities, gmeest.maxent(DIE, 4).probabilities)
    with pytest.raises(gmeest.InfeasibleError, match="outside"):
        gmeest.maxent(DIE, 6.5)
    with pytest.raises(gmeest.InfeasibleError, match=r"4\.1.*conflict"):
        gmeest.maxent(DIE, [4, 4.1])


def test_feasible_prior_is_unchanged():
    results = gmeest.maxent([-1, 0, 1], 0.5, prior=[0, 0.5, 0.5])
    assert_allclose(results.probabilities, [0, 0.5, 0.5], atol=1e-12)
    assert results.information_gain == pytest.approx(0, abs=1e-12)


def test_two_moments_give_normal_density():
    x = np.linspace(-60, 60, 2401)
    results = gmeest.maxent([x, x**2], [1, 1 + 2**2])
    assert_allclose(results.probabilities, 0.05 * stats.norm(1, 2).pdf(x), atol=1e-11)
    assert_allclose(results.multipliers, [1 / 4, -1 / 8], rtol=1e-8)


@pytest.mark.parametrize(("shift", "unit"), [(1e9, 1), (0, 1e-9), (0, 1e9)])
def test_invariant_to_units(shift, unit):
    results = gmeest.maxent(shift + unit * DIE, shift + unit * 4.5)
    assert_allclose(results.probabilities, gmeest.maxent(DIE, 4.5).probabilities, rtol=1e-9)


def test_tiny_prior_weight_can_grow():
    assert_allclose(gmeest.maxent([0, 1], 0.5, prior=[1, 1e-200]).probabilities, [0.5, 0.5])


def test_prior_is_aligned_by_label():
    expected = gmeest.maxent([1, 2, 3], 2.5, prior=[5, 3, 2]).probabilities
    named = pd.Series([1, 2, 3], index=list("abc"))
    for points, prior in [
        (named, pd.Series({"c": 2, "a": 5, "b": 3})),
        (named.to_frame(), {"c": 2, "a": 5, "b": 3}),
        ([1, 2, 3], pd.Series({3: 2, 1: 5, 2: 3})),
        (pd.Series([1, 2, 3]), {3: 2, 1: 5, 2: 3}),
        ([1, 2, 3], pd.Series([5, 3, 2])),
    ]:
        assert_allclose(gmeest.maxent(points, 2.5, prior).probabilities, expected)
    with pytest.raises(gmeest.GMEError, match="prior: Unknown label 'd'"):
        gmeest.maxent(named, 2.5, {"a": 1, "b": 1, "d": 1})
    with pytest.raises(gmeest.GMEError, match="prior lacks the label 'c'"):
        gmeest.maxent(named, 2.5, {"a": 1, "b": 1})


def test_labelled_moments_are_matched_and_named():
    points = pd.DataFrame({"x": DIE, "even": DIE % 2 == 0})
    results = gmeest.maxent(points, {"even": 0.3, "x": 4})
    assert_allclose(results.probabilities @ points.astype(float), [4, 0.3])
    with pytest.raises(gmeest.InfeasibleError, match=r"'even' \(1\) and moment 'x' \(1\.5\)"):
        gmeest.maxent(points, {"even": 1, "x": 1.5})
    with pytest.raises(gmeest.GMEError, match="Did you mean 'even'"):
        gmeest.maxent(points, {"evn": 0.3})
