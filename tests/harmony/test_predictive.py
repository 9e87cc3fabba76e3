"""Intervals, imputations and forecasts, against Student's t, least squares and a vector autoregression."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.tsa.api import VAR

from gmeest import GMEError, HarmonyAgent, datasets
from tests.support import reloaded


def draw_normal_frame(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        rng.normal(size=(row_count, 3)) + rng.normal(size=(row_count, 1)), columns=list("yxz")
    )


def test_intervals_on_ten_rows_are_students():
    data = draw_normal_frame(10)
    beliefs = HarmonyAgent(data).fit(rng=0)
    known = pd.DataFrame({"x": [1.5, np.nan], "z": [-1.0, np.nan]})
    interval = (
        pd.concat([beliefs.interval(known, rng=seed, draws=2000) for seed in range(4)])
        .groupby(level=0)
        .mean()
    )
    assert (
        list(interval)[:3] == [("y", "lower"), ("y", "upper"), ("x", "lower")]
        and (interval.loc[0, "x"] == 1.5).all()
    )
    for row, (x, regressors) in enumerate(
        [(sm.add_constant(data[["x", "z"]]), [1, 1.5, -1]), (np.ones(10), [1])]
    ):
        expected = sm.OLS(data["y"], x).fit().get_prediction(regressors).conf_int(obs=True, alpha=0.1)[0]
        np.testing.assert_allclose(interval.loc[row, "y"], expected, atol=0.07 * np.ptp(expected))


@pytest.mark.filterwarnings("ignore:.*outside the observed range")
def test_intervals_cover_skewed_data():
    coverages = []
    for seed in range(24):
        data = np.exp(draw_normal_frame(115, seed))
        interval = HarmonyAgent(data[:15]).fit(rng=0).interval(data[15:][["x", "z"]], rng=0, draws=400)["y"]
        coverages.append(data["y"][15:].between(interval["lower"], interval["upper"]).mean())
    assert 0.86 < np.mean(coverages) < 0.98


def test_stated_beliefs_have_no_uncertainty_of_fit():
    beliefs = HarmonyAgent.from_weights({}, {"x": (0, 1)})
    np.testing.assert_allclose(beliefs.interval(alpha=0.2, rng=0)["x"], [0.1, 0.9], atol=0.01)


@pytest.mark.parametrize("stores_rows", [True, False])
def test_other_fits_are_bootstrapped(stores_rows):
    data = draw_normal_frame(12)[["y"]]
    beliefs = HarmonyAgent(data, bounds=(-9, 9)).fit(exact=True, rng=0, draws=2000)
    if not stores_rows:
        beliefs.remove_data()
    means = [frame["y"].mean() for frame in beliefs.impute(pd.DataFrame({"y": [np.nan] * 60}), 12, rng=0)]
    assert np.std(means) == pytest.approx(data["y"].std(ddof=0) * np.sqrt(1 / 12 + 1 / 60), rel=0.45)


def test_imputations_vary_as_the_posterior_of_a_regression():
    data = draw_normal_frame(60)[["y", "x"]]
    data["y"] = data["y"].mask(data["x"] > 0.3)
    complete_rows = data.dropna()
    incomplete_rows = data[data["y"].isna()]
    means = [
        frame["y"][incomplete_rows.index].mean()
        for frame in HarmonyAgent(data).fit(rng=0).impute(data, 300, rng=0)
    ]
    fit = sm.OLS(complete_rows["y"], sm.add_constant(complete_rows["x"])).fit()
    prediction = fit.get_prediction([1, incomplete_rows["x"].mean()])
    std = np.sqrt(
        (prediction.var_pred_mean[0] + fit.scale / len(incomplete_rows)) * stats.t.var(fit.df_resid)
    )
    assert np.mean(means) == pytest.approx(prediction.predicted_mean[0], abs=0.25 * std)
    assert np.std(means) == pytest.approx(std, rel=0.15)


def test_imputations_keep_the_frame():
    data = pd.DataFrame(
        {
            "n": pd.array([1, 2, None, 4, 5, 3, 2, 8], "Int64"),
            "b": pd.array([True, None, False, True, False, True, False, False], "boolean"),
            "g": ["a", "b", None, "a", "b", "a", "b", "a"],
            "c": pd.Categorical(["u", "v", "v", None, "u", "u", "v", "u"], ["v", "u", "w"], ordered=True),
            "f": np.float32([1.5, 2, 3, np.nan, 2, 1, 7, 3]),
        },
        index=list("aabcdefg"),
    )
    beliefs = HarmonyAgent(data).fit(rng=0)
    passed = data.assign(note=None)
    frames = beliefs.impute(passed, 3, rng=0)
    assert len(frames) == 3 and frames[0]["f"].iloc[3] != frames[1]["f"].iloc[3] and data["n"].hasnans
    for frame in frames:
        assert frame[list(data)].notna().all().all()
        pd.testing.assert_frame_equal(frame.mask(passed.isna().to_numpy()).drop(columns="note"), data)
    assert beliefs.interval(data[:0]).shape == (0, 6)


@pytest.fixture(scope="module")
def series():
    return datasets.load("macrodata")[["infl", "realint"]]


@pytest.fixture(scope="module")
def autoregression(series):
    return HarmonyAgent(series, lags=2, kinds=dict.fromkeys(series, "linear")).fit(rng=0)


def test_forecasts_are_a_vector_autoregressions(series, autoregression):
    fit = VAR(series.to_numpy()).fit(2)
    assert autoregression.variables[2:4] == ["infl.L1", "realint.L1"] and autoregression.nobs == 201
    actual = reloaded(autoregression).forecast(4, rng=0, alpha=0.1)
    for statistic, expected in zip(
        ["mean", "lower", "upper"], fit.forecast_interval(series[-2:].to_numpy(), 4, 0.1), strict=True
    ):
        np.testing.assert_allclose(
            actual.xs(statistic, axis=1, level=1), expected, atol=0.06 if statistic == "mean" else 0.4
        )
    earlier = autoregression.forecast(2, series[:100], rng=0)
    np.testing.assert_allclose(earlier, fit.forecast(series[98:100].to_numpy(), 2), atol=0.06)


def test_an_update_continues_the_series(series, autoregression):
    updated = HarmonyAgent(series[:150], lags=2, kinds=dict.fromkeys(series, "linear")).fit(rng=0)
    updated = updated.update(series.iloc[150].to_dict(), rng=0).update(series[151:], rng=0)
    pd.testing.assert_series_equal(updated.weights, autoregression.weights)
    np.testing.assert_array_equal(updated.recent, series[-2:])


def test_missing_value_in_a_series_is_imputed_from_lags():
    walk = pd.DataFrame({"x": np.cumsum(np.random.default_rng(0).normal(size=300))})
    incomplete = walk.drop(index=[100]).reindex(walk.index)
    frames = HarmonyAgent(incomplete, lags=1).fit(rng=0).impute(incomplete, 10, rng=0)
    assert list(frames[0]) == ["x"]
    assert np.mean([frame["x"][100] for frame in frames]) == pytest.approx(walk["x"][99], abs=1)


def test_a_formulas_terms_and_categories_have_lags():
    data = datasets.load("macrodata")
    actual = (
        HarmonyAgent.from_formula("~ np.log(realgdp) + C(quarter)", data, lags=1)
        .fit(rng=0)
        .forecast(2, rng=0, draws=500)
    )
    assert data["quarter"].iloc[-1] == 3 and actual["C(quarter)[4]"].tolist() == [1, 0]
    assert actual["np.log(realgdp)"][1] == pytest.approx(np.log(data["realgdp"].iloc[-1]), abs=0.015)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, d: b.interval(alpha=90), "between 0 and 1"),
        (lambda b, d: b.interval(draws=10**12), "The limit is"),
        (lambda b, d: b.impute(d, m=10**10), "smaller m"),
        (lambda b, d: b.forecast(10**9), "limit is 10,000"),
        (lambda b, d: b.forecast(10, draws=10**12), "fewer steps"),
        (lambda b, d: b.forecast(2, d[:1]), "last 2 rows"),
        (lambda b, d: reloaded(b, remove_data=True).forecast(), "Pass them as history"),
        (lambda b, d: HarmonyAgent(d).fit(rng=0).forecast(), "no lags"),
        (lambda b, d: HarmonyAgent(d[:4], lags=2), "at least 5 rows"),
        (lambda b, d: HarmonyAgent(d, lags=10**6), "at least 1000003 rows"),
        (lambda b, d: HarmonyAgent(d.assign(**{"infl.L1": 1}), lags=1), "name of a lag"),
        (
            lambda b, d: HarmonyAgent(d.set_axis(pd.date_range("2000", periods=203)[::-1]), lags=1),
            "order of time",
        ),
    ],
)
def test_invalid_arguments_raise(autoregression, series, call, message):
    with pytest.raises(GMEError, match=message):
        call(autoregression, series)
