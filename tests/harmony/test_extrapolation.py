"""Default beliefs with nonlinear scales, conditioned on values outside the observed range."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from gmeest import GMEWarning, HarmonyAgent
from tests.support import reloaded


def predict_ols(formula, data, **regressors):
    return smf.ols(formula, data).fit().predict(pd.DataFrame(regressors))[0]


@pytest.fixture(scope="module")
def weak_relation():
    """On its scale y is exponential in x, which explains a fifth of it."""
    x, noise, other = np.random.default_rng(0).normal(size=(3, 300))
    return pd.DataFrame({"x": x, "y": np.exp(0.5 * x + noise), "proxy": x + 0.1 * other, "d": x + other > 0})


@pytest.fixture(scope="module")
def linear_relation():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 0.7, 200)
    return pd.DataFrame({"x": x, "y": 20 + 3 * x + rng.normal(0, 0.5, 200)})


def test_a_logged_variable_moves_along_the_least_squares_line(weak_relation):
    beliefs = HarmonyAgent(weak_relation[["x", "y"]], kinds={"y": "log"}).fit(rng=0)
    edge = weak_relation["x"].max()
    steps = np.array([0, 1e-6, 1, 30, 1e6])
    actual = beliefs.expect({"x": edge + steps}, rng=0)["y"]
    slope = smf.ols("y ~ x", weak_relation).fit().params["x"]
    np.testing.assert_allclose(actual - actual[0], slope * steps, rtol=0.1, atol=1e-5)


@pytest.mark.parametrize("power", [0, 1])
def test_scale_is_followed_towards_a_lower_bound(weak_relation, power):
    data = pd.DataFrame(
        {"x": weak_relation["x"], "y": weak_relation["y"] * np.exp(power * weak_relation["x"])}
    )
    actual = HarmonyAgent(data, kinds={"y": "log"}).fit(rng=0).complete({"x": [-3.5, -5.5]}, rng=0)["y"]
    slope = smf.ols("np.log(y) ~ x", data).fit().params["x"]
    assert np.log(actual[0] / actual[1]) == pytest.approx(2 * slope, rel=0.02)


def test_each_unknown_follows_its_own_relation(weak_relation):
    actual = HarmonyAgent(weak_relation).fit(rng=0).expect({"x": 40}, rng=0)
    assert actual["proxy"] == pytest.approx(
        predict_ols("proxy ~ x + d", weak_relation, x=[40], d=True), rel=0.002
    )
    assert actual["d"] > 0.999
    assert actual["y"] == pytest.approx(predict_ols("y ~ x", weak_relation, x=[40]), rel=0.3)


def test_all_queries_share_the_extrapolation_shift(weak_relation):
    beliefs = HarmonyAgent(weak_relation).fit(rng=0)
    known = pd.DataFrame({"x": [40.0, 0.0]})
    means = beliefs.expect(known, rng=0)["y"]
    draws = beliefs.sample(known, 40_000, rng=0)["y"]
    np.testing.assert_allclose(draws.groupby(level=0).mean(), means, rtol=0.03)
    np.testing.assert_allclose(draws.groupby(level=0).median(), beliefs.complete(known, rng=0)["y"], rtol=0.1)
    interval = beliefs.interval(known, alpha=0.5, rng=0)["y"]
    np.testing.assert_allclose(interval, draws.groupby(level=0).quantile([0.25, 0.75]).unstack(), rtol=0.15)
    imputed = [frame["y"][0] for frame in beliefs.impute(known, 200, rng=0)]
    assert np.median(imputed) == pytest.approx(draws[0].median(), rel=0.25)


@pytest.mark.parametrize("kinds", [("scores", "scores"), ("linear", "log"), ("scores", "linear")])
@pytest.mark.parametrize("unit", [1.0, 1e-20])
def test_high_r2_line_is_followed_on_any_scales(linear_relation, kinds, unit):
    beliefs = HarmonyAgent(linear_relation * unit, kinds=dict(zip("xy", kinds, strict=True))).fit(rng=0)
    prediction = smf.ols("y ~ x", linear_relation).fit().get_prediction(pd.DataFrame({"x": [100, 1e4]}))
    known = {"x": np.array([100, 1e4]) * unit}
    np.testing.assert_allclose(beliefs.expect(known, rng=0)["y"] / unit, prediction.predicted_mean, rtol=0.04)
    if kinds[1] != "log":  # far out, the slope's error outweighs the noise
        interval = beliefs.interval(known, rng=0)["y"].loc[1] / unit
        np.testing.assert_allclose(
            np.ptp(interval), np.ptp(prediction.conf_int(obs=True, alpha=0.1)[1]), rtol=0.35
        )


def test_line_is_followed_after_missing_values_save_and_update(linear_relation):
    incomplete = linear_relation.mask(np.random.default_rng(1).random(linear_relation.shape) < 0.1)
    beliefs = HarmonyAgent(incomplete[:150], kinds={"x": "scores", "y": "scores"}).fit(rng=0)
    beliefs.remove_data()
    beliefs = reloaded(reloaded(beliefs).update(incomplete[150:], rng=0))
    assert beliefs.kinds.tolist() == ["scores", "scores"]
    assert beliefs.expect({"x": 1000}, rng=0)["y"] == pytest.approx(3020, rel=0.05)


def test_high_r2_exponential_is_followed():
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    beliefs = HarmonyAgent({"x": x, "y": np.exp(0.5 * x + 0.02 * noise)}).fit(rng=0)
    assert beliefs.expect({"x": 10}, rng=0)["y"] == pytest.approx(np.exp(5), rel=0.05)


def test_binding_bound_does_not_inflate_a_logged_variable(weak_relation):
    data = weak_relation.assign(z=np.maximum(2 - weak_relation["x"] + 0.7 * np.log(weak_relation["y"]), 0.05))
    beliefs = HarmonyAgent(data[["x", "y", "z"]], kinds={"y": "log", "z": "linear"}).fit(rng=0)
    with pytest.warns(GMEWarning, match="'z' beyond the lower bound"):
        actual = beliefs.expect({"x": 200}, rng=0)
    assert actual["z"] < 0.5 * data["z"].std()
    assert actual["y"] < 10 * predict_ols("y ~ x", weak_relation, x=[200])


def test_lognormal_draws_have_the_shifted_mean(linear_relation):
    data = linear_relation.assign(z=linear_relation["x"] ** 2)
    beliefs = HarmonyAgent(data[["x", "z"]], kinds={"x": "scores", "z": "linear"}).fit(rng=0)
    draws = beliefs.sample({"x": 12}, 20_000, rng=0)["z"]
    assert draws.min() > 0
    assert draws.mean() == pytest.approx(beliefs.expect({"x": 12}, rng=0)["z"], rel=0.005)


def test_imputation_beside_an_outlier_is_bounded(weak_relation):
    data = pd.concat(
        [weak_relation[["x", "y"]], pd.DataFrame({"x": [25.0], "y": [np.nan]})], ignore_index=True
    )
    beliefs = HarmonyAgent(data, kinds={"x": "linear", "y": "log"}).fit(rng=0)
    assert beliefs.expect({"x": 25}, rng=0)["y"] < 3 * predict_ols("y ~ x", weak_relation, x=[25])
    assert beliefs.expect(rng=0)["y"] == pytest.approx(
        weak_relation["y"].mean(), abs=2 * weak_relation["y"].sem()
    )


@pytest.mark.parametrize("known", [{"a": 30, "b": 1, "total": 31}, {"a": 3, "total": 1}])
def test_extreme_identity_members_do_not_widen_other_intervals(known):
    a, b, y = np.random.default_rng(0).lognormal(0, 0.5, (3, 200))
    data = pd.DataFrame({"a": a, "b": b, "total": a + b, "y": y})
    beliefs = HarmonyAgent(data, kinds={"y": "log"}).fit(rng=0)
    regressors = pd.DataFrame({"a": [known["a"]], "b": known["total"] - known["a"]})
    prediction = smf.ols("y ~ a + b", data).fit().get_prediction(regressors).conf_int(obs=True, alpha=0.1)[0]
    with warnings.catch_warnings(action="ignore", category=GMEWarning):
        assert np.ptp(beliefs.interval(known, rng=0)["y"]) < 2 * np.ptp(prediction)


def test_a_variable_and_its_logarithm_move_together(weak_relation):
    data = pd.DataFrame(
        {"x": weak_relation["x"], "y": weak_relation["y"] ** 0.3, "log_y": 0.3 * np.log(weak_relation["y"])}
    )
    beliefs = HarmonyAgent(data, kinds={"y": "log", "log_y": "linear"}).fit(rng=0)
    actual = beliefs.complete({"x": [40, 80]}, rng=0)
    assert np.ptp(np.exp(actual["log_y"])) == pytest.approx(np.ptp(actual["y"]), rel=0.01)
    assert actual["y"][0] < 2 * predict_ols("y ~ x", data, x=[40])
    interval = beliefs.interval({"y": np.exp(-2), "log_y": -2}, rng=0)["x"]
    prediction = smf.ols("x ~ log_y", data).fit().get_prediction(pd.DataFrame({"log_y": [-2]}))
    assert np.ptp(interval) < 1.5 * np.ptp(prediction.conf_int(obs=True, alpha=0.1))
