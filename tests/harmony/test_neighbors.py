"""Beliefs on a graph, against covariance selection, a Markov chain's closed form and enumeration."""

import itertools

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from gmeest import GMEError, HarmonyAgent, datasets
from tests.support import reloaded

CYCLE = [("a", "b"), ("b", "c"), ("c", "d"), ("d", "a")]


@pytest.fixture(scope="module")
def normal_frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(rng.normal(size=(300, 4)) + rng.normal(size=(300, 1)), columns=list("abcd"))


def select_covariance(data):
    """Return the covariance of greatest determinant that matches the data outside (a, c) and (b, d)."""
    covariance = cp.Variable((4, 4), symmetric=True)
    sample = data.cov(ddof=0).to_numpy()
    matches = [covariance[i, j] == sample[i, j] for i in range(4) for j in range(i, 4) if j - i != 2]
    cp.Problem(cp.Maximize(cp.log_det(covariance)), matches).solve(solver="CLARABEL")
    return pd.DataFrame(covariance.value, data.columns, data.columns)


@pytest.mark.parametrize("stores_rows", [None, True, False])
def test_cycle_matches_covariance_selection(normal_frame, stores_rows):
    if stores_rows is None:
        beliefs = HarmonyAgent(normal_frame, neighbors=CYCLE).fit(rng=0)
    else:
        beliefs = HarmonyAgent(normal_frame[:200], neighbors=CYCLE).fit(rng=0)
        beliefs = reloaded(beliefs, remove_data=not stores_rows).update(normal_frame[200:], rng=0)
    covariance = select_covariance(normal_frame)
    mean = normal_frame.mean()
    expected = mean + covariance["a"] / covariance.loc["a", "a"] * (2 - mean["a"])
    np.testing.assert_allclose(beliefs.expect({"a": 2}, rng=0), expected, atol=2e-4)
    assert "a:c" not in beliefs.weights and "a:d" in beliefs.weights
    np.testing.assert_allclose(beliefs.sample(draws=40_000, rng=0).cov(), covariance, atol=0.05)


def test_exact_fit_matches_covariance_selection(normal_frame):
    beliefs = HarmonyAgent(normal_frame, neighbors=CYCLE).fit(exact=True, rng=0)
    np.testing.assert_allclose(
        beliefs.sample(draws=40_000, rng=0).cov(), select_covariance(normal_frame), atol=0.07
    )


def test_missing_values_give_the_restricted_maximum_likelihood(normal_frame):
    data = normal_frame[["a", "b", "c"]].assign(c=normal_frame["c"].mask(normal_frame["a"] > 0.5))
    beliefs = HarmonyAgent(data, neighbors=CYCLE[:2]).fit(rng=0)
    complete_rows = data.dropna()
    expected = np.polyval(np.polyfit(complete_rows["b"], complete_rows["c"], 1), [-1, 2])
    np.testing.assert_allclose(beliefs.expect({"b": [-1, 2], "a": [3, 0]}, rng=0)["c"], expected, atol=0.01)
    frames = beliefs.impute(data, 2, rng=0)
    assert frames[0].notna().all().all() and not frames[0].equals(frames[1])


def test_dummies_on_a_cycle_match_iterative_proportional_fitting(normal_frame):
    data = (normal_frame > 0.5).astype(int)
    beliefs = HarmonyAgent(data, neighbors=CYCLE, freq_weights=np.full(300, 1000)).fit(rng=0)
    states = pd.DataFrame(itertools.product([0, 1], repeat=4), columns=list("abcd"))
    expected = pd.Series(np.full(16, 1 / 16))
    for first, second in CYCLE * 50:
        cells = 2 * states[first] + states[second]
        margin = np.bincount(2 * data[first] + data[second]) / 300
        expected *= margin[cells] / expected.groupby(cells).transform("sum")
    np.testing.assert_allclose(softmax(beliefs.harmony(states)), expected, atol=2e-4)


def test_mixed_variables_match_the_moments_of_neighbors(normal_frame):
    data = normal_frame.assign(a=1.0 * (normal_frame["a"] > 0.5), c=1.0 * (normal_frame["c"] > -0.5))
    draws = HarmonyAgent(data, neighbors=CYCLE).fit(rng=0).sample(draws=200_000, rng=0)
    np.testing.assert_allclose((draws.mean() - data.mean()) / data.std(), 0, atol=0.015)
    for first, second in CYCLE:
        assert draws[first].corr(draws[second]) == pytest.approx(data[first].corr(data[second]), abs=0.012)


def test_dummies_that_nearly_determine_a_shared_neighbor_keep_its_moments():
    rng = np.random.default_rng(0)
    a, b = rng.random((2, 400)) < 0.5
    data = pd.DataFrame({"a": 1.0 * a, "b": 1.0 * b, "y": 3 * a + 2 * b + rng.normal(0, 0.4, 400)})
    beliefs = HarmonyAgent(data, neighbors=[("a", "y"), ("b", "y")]).fit(rng=0)
    means = beliefs.expect({"a": [0, 1]}, rng=0)["y"]
    np.testing.assert_allclose(means, data.groupby("a")["y"].mean(), atol=0.005)


def test_real_data_keep_their_supports_and_new_levels():
    data = datasets.load("mroz")[["hours", "educ", "huswage", "city"]].assign(g=np.tile(list("abc"), 251))
    neighbors = [("hours", "educ"), ("educ", "huswage"), ("huswage", "city"), ("g", "educ")]
    beliefs = HarmonyAgent(data, neighbors=neighbors).fit(rng=0).update(data[:9].assign(g="d"), rng=0)
    assert "educ:g[d]" in beliefs.weights and "hours:g[d]" not in beliefs.weights
    draws = beliefs.sample(draws=20_000, rng=0)
    assert (draws["hours"] == 0).mean() == pytest.approx((data["hours"] == 0).mean(), abs=0.02)
    means = beliefs.expect({"educ": [12, 12], "huswage": [3, 20]}, rng=0)["hours"]
    assert means[0] == pytest.approx(means[1])


def test_long_chain_with_few_rows_matches_its_closed_form():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(100, 600))
    for j in range(1, 600):
        values[:, j] = 0.7 * values[:, j - 1] + 0.7 * values[:, j]
    data = pd.DataFrame(values)
    data[599] = np.exp(data[599])
    beliefs = HarmonyAgent(data, neighbors=itertools.pairwise(data)).fit(rng=0)
    expected = [2.0]
    for j in range(1, 4):
        expected.append(np.polyval(np.polyfit(values[:, j - 1], values[:, j], 1), expected[-1]))
    np.testing.assert_allclose(beliefs.complete({0: 2.0}, rng=0)[:4], expected, atol=1e-4)
    table = beliefs.diagnose({0: 2.0}, rng=0)
    assert (np.abs(table["mean"][:4] - expected) <= 4 * table["mcse"][:4]).all()
    np.testing.assert_allclose(table["std"][20:599], data.std(ddof=0)[20:599], rtol=0.1)
    assert beliefs.sample(draws=400, rng=0)[599].min() >= 0
    assert beliefs.expect(data[:1].drop(columns=0), rng=0)[0][0] == pytest.approx(
        np.polyval(np.polyfit(values[:, 1], values[:, 0], 1), values[0, 1]), abs=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neighbors": [("a", "e")]}, "variable in neighbors 'e'"),
        ({"neighbors": ["a", "b"]}, "must be a pair"),
        ({"neighbors": {"a": ["b"]}}, "list of pairs"),
        ({"neighbors": CYCLE, "gains": "tent"}, "requires gains='pairwise'"),
        ({"neighbors": [], "data": np.eye(3, 2001)}, "limit is 2,000"),
        ({"neighbors": [], "data": np.tile([[0], [1], [1]], 201)}, "at most 200"),
    ],
)
def test_invalid_arguments_raise(normal_frame, options, message):
    with pytest.raises(GMEError, match=message):
        HarmonyAgent(**{"data": normal_frame} | options).fit(rng=0)
