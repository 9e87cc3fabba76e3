"""Fitted beliefs, against closed forms, quadrature and the data's statistics."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from statsmodels.datasets import grunfeld

from gmeest import Atoms, ConvergenceError, GMEError, GMEWarning, HarmonyAgent, InfeasibleError, datasets
from tests.harmony import quadrature


@pytest.mark.parametrize("method", ["newton", "trace"])
def test_a_mean_alone_gives_a_truncated_exponential(method):
    beliefs = HarmonyAgent.from_moments({"x": 0.3}, bounds=(0, 1)).fit(method, rng=0)
    slope = brentq(lambda b: 1 / -np.expm1(-b) - 1 / b - 0.3, -50, -0.1)
    assert beliefs.converged
    assert beliefs.weights.to_dict() == {"x": pytest.approx(slope, abs=0.05)}


def test_two_moments_give_the_normal_regression():
    beliefs = HarmonyAgent.from_moments({"a": 1, "b": 20}, [[1, 2.85], [2.85, 9]]).fit(rng=0)
    table = beliefs.diagnose({"a": 2}, rng=0)
    np.testing.assert_allclose(table.loc["b", ["mean", "std"]], [22.85, np.sqrt(9 - 2.85**2)], atol=0.02)


def test_an_unstated_covariance_leaves_variables_conditionally_independent():
    cov = {"a": 1, "b": 1, "c": 1, ("a", "b"): 0.8, ("c", "b"): 0.5}
    draws = HarmonyAgent.from_moments(dict.fromkeys("abc", 0), cov).fit(rng=0).sample(draws=40_000, rng=0)
    assert draws.corr().loc["a", "c"] == pytest.approx(0.4, abs=0.015)


def test_one_bound_and_a_mean_give_an_exponential():
    beliefs = HarmonyAgent.from_moments({"x": 2}, bounds=(0, None)).fit(rng=0)
    assert beliefs.expect(f=lambda draws: draws["x"] > 4, rng=0) == pytest.approx(np.exp(-2), abs=0.006)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mean": {"a": 1.2}, "bounds": (0, 1)}, "mean of 'a'"),
        ({"mean": {"a": 0.5}, "cov": {"a": 0.3}, "bounds": (0, 1)}, "variance of 'a'"),
        ({"mean": [0, 0], "cov": [[1, 2], [2, 1]]}, "correlation"),
        ({"mean": [0, 0, 0], "cov": [[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]}, "negative variance"),
        ({"mean": [0.1, 0.9], "cov": [[0.05, 0.04], [0.04, 0.05]], "bounds": (0, 1)}, "x1:x2.*conflict"),
    ],
)
def test_infeasible_moments_raise(arguments, message):
    with pytest.raises(InfeasibleError, match=message):
        HarmonyAgent.from_moments(**arguments).fit(rng=0)


@pytest.mark.parametrize("kind", ["pairwise", "atoms", "function"])
def test_exact_fit_recovers_the_reference_density(kind):
    case = quadrature.build_reference_density(kind, 2)
    points = quadrature.build_grid(2)
    truth = quadrature.normalize_harmony(case.harmony(points))
    table = pd.DataFrame(case.low + case.width * points, columns=["a", "b"])
    data = table.sample(20_000, replace=True, weights=truth, random_state=0)
    bounds = {name: quadrature.BOUNDS[name] for name in "ab"}
    beliefs = HarmonyAgent(data, case.gains, bounds).fit(exact=True, rng=0)
    actual = quadrature.normalize_harmony(beliefs.harmony(table).to_numpy())
    assert truth @ np.log(truth / actual) < 1e-3


@pytest.mark.parametrize("options", [{"exact": True}, {"method": "trace"}])
def test_exact_fit_matches_the_datas_moments(macro, options):
    beliefs = HarmonyAgent(macro).fit(rng=0, **options)
    draws = (beliefs.sample(draws=100_000, rng=0) - macro.mean()) / macro.std(ddof=0)
    np.testing.assert_allclose(draws.mean(), 0, atol=0.025)
    np.testing.assert_allclose(draws.cov(), macro.corr(), atol=0.04)
    unit = (macro - beliefs.bounds["lower"]) / (beliefs.bounds["upper"] - beliefs.bounds["lower"])
    assert beliefs.moments.loc["infl:unemp", "target"] == pytest.approx((unit["infl"] * unit["unemp"]).mean())


def test_nonconvergence_raises_or_warns(macro):
    with pytest.raises(ConvergenceError, match="After 1 steps"):
        HarmonyAgent(macro).fit(exact=True, maxiter=1, rng=0)
    with pytest.warns(GMEWarning, match="has not converged"):
        assert not HarmonyAgent(macro).fit("trace", maxiter=5, rng=0).converged


def test_example_gain_ignores_what_is_known(macro):
    beliefs = HarmonyAgent(macro, "example").fit(rng=0)
    expected = beliefs.expect({"tbilrate": [1.0, 14.0]}, rng=0)["infl"]
    np.testing.assert_allclose(expected, macro["infl"].mean(), atol=0.08)


def test_tents_recover_a_parabola():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 1000)
    beliefs = HarmonyAgent({"x": x, "y": x**2 + rng.normal(0, 0.05, x.size)}, "tent").fit(rng=0)
    queries = pd.DataFrame({"x": np.linspace(-0.9, 0.9, 7)})
    np.testing.assert_allclose(beliefs.expect(queries, rng=0)["y"], queries["x"] ** 2, atol=0.04)
    assert abs(beliefs.complete({"y": 0.64}, rng=0)["x"]) == pytest.approx(0.8, abs=0.08)


@pytest.mark.parametrize("gains", ["tent", Atoms([{"a": 1, "b": 1}, {"a": -1, "b": -1}], 0.97)])
def test_separate_clusters_keep_their_shares(gains):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        rng.normal(0, 0.1, (400, 2)) + np.repeat([1, -1], [120, 280])[:, None], columns=["a", "b"]
    )
    beliefs = HarmonyAgent(data, gains).fit(rng=0)
    low, high = beliefs.bounds.to_numpy().T
    points = low + (high - low) * quadrature.build_grid(2)
    assert quadrature.normalize_harmony(beliefs.harmony(points).to_numpy()) @ (
        points[:, 0] > 0
    ) == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize("name", ["grunfeld", "mroz"])
def test_skewed_real_data_keeps_its_shape(name):
    if name == "grunfeld":
        data = grunfeld.load_pandas().data[["invest", "value", "capital"]]
    else:
        data = datasets.load("mroz")[["inlf", "hours", "kidslt6", "educ", "huswage", "faminc"]]
    beliefs = HarmonyAgent(data).fit(rng=0)
    draws = beliefs.sample(draws=20_000, rng=0)
    assert beliefs.converged and (draws >= 0).all().all()
    np.testing.assert_allclose((draws.mean() - data.mean()) / data.std(), 0, atol=0.15)
    peaks = beliefs.complete(data.mask(np.random.default_rng(0).random(data.shape) < 0.5), rng=0)
    assert ((peaks >= data.min()) & (peaks <= data.max())).all().all()
    if name == "mroz":
        assert set(draws["inlf"]) == set(peaks["inlf"]) == {0, 1}
        assert (draws["hours"] == 0).mean() == pytest.approx((data["hours"] == 0).mean(), abs=0.03)


def test_tied_dummies_stay_tied():
    rng = np.random.default_rng(0)
    is_active = np.arange(500) < 100
    data = pd.DataFrame(
        {"a": is_active, "b": is_active, "c": ~is_active, "x": is_active + rng.normal(size=500)}
    )
    draws = HarmonyAgent(data).fit(rng=0).sample(draws=20_000, rng=0)
    assert ((draws["a"] == draws["b"]) & (draws["a"] != draws["c"])).all()
    assert draws["a"].mean() == pytest.approx(0.2, abs=0.025)


def test_values_missing_at_random_do_not_bias_the_fit():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    y = x + rng.normal(0, 0.5, x.size)
    is_observed = x > 0.5
    beliefs = HarmonyAgent({"x": x, "y": np.where(is_observed, y, np.nan)}, bounds=(-6, 6)).fit(rng=0)
    line = np.polyval(np.polyfit(x[is_observed], y[is_observed], 1), [-1, 2])
    np.testing.assert_allclose(beliefs.expect({"x": [-1, 2]}, rng=0)["y"], line, atol=0.08)


def test_freq_weights_repeat_rows(macro):
    counts = np.where(macro["infl"] > 5, 4, 1)
    beliefs = HarmonyAgent(macro.assign(n=counts), freq_weights="n").fit(rng=0)
    assert beliefs.nobs == counts.sum()
    np.testing.assert_allclose(beliefs.expect(rng=0), np.average(macro, axis=0, weights=counts), atol=0.15)


def test_update_is_the_pooled_fit(macro, beliefs):
    updated = HarmonyAgent(macro[:100]).fit(rng=1).update(macro[100:], rng=0)
    pd.testing.assert_series_equal(updated.weights, beliefs.weights)


@pytest.mark.parametrize("stores_rows", [True, False])
@pytest.mark.parametrize("memory", [0.0, 0.25, 1.0])
def test_update_weighs_earlier_rows_by_memory(memory, stores_rows):
    first = np.linspace(-1, 1, 200)
    second = np.linspace(0, 4, 100)
    beliefs = HarmonyAgent({"x": first}).fit(rng=0)
    if not stores_rows:
        beliefs.remove_data()
    updated = beliefs.update({"x": second}, memory, rng=0)
    assert updated.nobs == pytest.approx(100 + 200 * memory)
    assert updated.expect(rng=0)["x"] == pytest.approx(200 / updated.nobs, abs=0.03)


@pytest.mark.parametrize("first", [[0.0, 1.0, 1.0], [0.0, 1.0, 3.0]])
def test_low_memory_converges_to_a_repeated_value(first):
    beliefs = HarmonyAgent({"x": first}).fit(rng=0, draws=2000)
    for seed in range(8):
        beliefs = beliefs.update({"x": 1.0}, memory=0.01, rng=seed)
    assert beliefs.expect(rng=0)["x"] == pytest.approx(1, abs=1e-3)


def test_stored_rows_stop_growing_with_memory_below_one():
    values = np.random.default_rng(0).normal(size=110)
    beliefs = HarmonyAgent({"x": values[:10]}).fit(rng=0)
    for value in values[10:]:
        beliefs = beliefs.update({"x": value}, memory=0.5, rng=0)
    assert len(beliefs.to_state()["rows"]["counts"]) <= 22
    expected = np.average(values, weights=0.5 ** np.minimum(np.arange(110)[::-1], 100))
    assert beliefs.expect(rng=0)["x"] == pytest.approx(expected, abs=1e-4)


def test_update_of_stated_moments_requires_nobs():
    beliefs = HarmonyAgent.from_moments({"x": 0.3}, bounds=(0, 1)).fit(rng=0)
    with pytest.raises(GMEError, match="nobs must be"):
        beliefs.update({"x": 0.9})
    assert beliefs.update({"x": 0.9}, nobs=2, rng=0).expect(rng=0)["x"] == pytest.approx(0.5, abs=0.01)


def test_update_takes_a_new_level(small):
    updated = HarmonyAgent(small).fit(rng=0).update(small.assign(g="d"), rng=0)
    assert updated.expect(rng=0)["g[d]"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("skewed", [False, True])
def test_updates_without_rows_accumulate_no_noise(skewed):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(2100, 2)) @ [[0.6, 0.3], [0, 0.5]], columns=["a", "b"])
    data = np.exp(data) if skewed else data
    beliefs = HarmonyAgent(data[:2000]).fit(rng=0)
    beliefs.remove_data()
    for row in data[2000:].to_dict("records"):
        beliefs = beliefs.update(row, rng=0)
    table = beliefs.diagnose(rng=0)
    np.testing.assert_allclose((table["mean"] - data.mean()) / data.std(), 0, atol=0.005)
    std = data.mean() * np.sqrt(np.expm1(np.log(data).var())) if skewed else data.std()
    np.testing.assert_allclose(table["std"] / std, 1, atol=0.03)


def test_updates_without_rows_keep_the_exact_means_of_other_gains(macro):
    atoms = Atoms([{"infl": 2, "unemp": 5}, {"infl": 9}], 0.9)
    agent = HarmonyAgent(macro, atoms, bounds=(-15, 20))
    rows = macro[:3]
    beliefs = agent.fit(rng=0, draws=2000)
    pooled = beliefs.update(rows, rng=0)
    beliefs.remove_data()
    for row in rows.to_dict("records"):
        beliefs = beliefs.update(row, rng=0)
    np.testing.assert_allclose(beliefs.moments["target"], pooled.moments["target"], rtol=1e-6)


def test_update_without_rows_makes_an_out_of_range_scale_linear():
    rng = np.random.default_rng(0)
    x = np.append(rng.lognormal(0, 0.7, 300), rng.normal(-5, 1, 100))
    data = pd.DataFrame(
        {"x": x, "y": x + rng.normal(size=400), "c": np.append(np.zeros(300), rng.normal(size=100))}
    )
    beliefs = HarmonyAgent(data[:300], kinds={"x": "log"}).fit(rng=0)
    beliefs.remove_data()
    draws = beliefs.update(data[300:], rng=0).sample(draws=40_000, rng=0)
    np.testing.assert_allclose((draws.mean() - data.mean()) / data.std(), 0, atol=0.02)
    np.testing.assert_allclose(draws.std() / data.std(), 1, atol=0.02)
    np.testing.assert_allclose(draws.corr(), data.corr(), atol=0.04)
