"""cov_type="hac-panel" against the direct sum over pairs of rows, and against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import gmeest
from gmeest import GME, GMEError

WIDE = {"support": 1e13, "error_support": 1e4}
MONTH_NAMES = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()  # noqa: SIM905
KEYWORDS = {"groups": "unit", "time": "time", "maxlags": 3, "use_correction": False}
CALENDARS = {
    "integers": np.arange(12),
    "every fifth year": 1960 + 5 * np.arange(12),
    "decimal years": np.round(2020 + np.arange(12) / 12, 3),
    "ordered names": pd.Categorical(MONTH_NAMES, MONTH_NAMES, ordered=True),
    "unordered numbers": pd.Categorical(np.arange(12)),
    "month ends": pd.date_range("2020-01-31", periods=12, freq="ME"),
    "weeks with daylight saving": pd.date_range("2020-03-01", periods=12, freq="W", tz="Europe/Rome"),
    "date objects": pd.date_range("2020-01-01", periods=12, freq="YS").date,
    "quarters": pd.period_range("2020Q1", periods=12, freq="Q"),
}


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    series = rng.normal(size=(2, 15, 12)).cumsum(axis=2).reshape(2, -1)
    period = np.tile(np.arange(12), 15)
    return pd.DataFrame({"y": series[0], "x": series[1], "unit": np.arange(180) // 12, "period": period})


def compute_bartlett_errors(data):
    results = smf.ols("y ~ x", data).fit()
    scores = results.model.exog * results.resid.to_numpy()[:, None] @ results.normalized_cov_params.to_numpy()
    unit, period = data[["unit", "period"]].to_numpy().T
    kernel = np.equal.outer(unit, unit) * np.maximum(1 - abs(np.subtract.outer(period, period)) / 4, 0)
    return np.sqrt(np.diag(scores.T @ kernel @ scores))


def fit_panel(data, keywords=KEYWORDS, **options):
    return GME.from_formula("y ~ x", data, **WIDE, **options).fit(cov_type="hac-panel", cov_kwds=keywords)


@pytest.mark.parametrize("calendar", CALENDARS)
def test_lags_count_periods_including_missing_ones(panel, calendar):
    data = panel.assign(time=CALENDARS[calendar][panel.period.to_numpy()])
    data = data[data.period.isin([0, 1, 3, 5, 6, 11])].sample(frac=0.9, random_state=0)
    expected = compute_bartlett_errors(data)
    assert_allclose(fit_panel(data).bse, expected, rtol=1e-6)
    assert_allclose(fit_panel(data, KEYWORDS | {"time": data.time}).bse, expected, rtol=1e-6)


@pytest.mark.parametrize("groups", ["unit", None])
def test_frequencies_match_repeated_rows(panel, groups):
    data = panel.assign(time=panel.period, count=np.random.default_rng(0).integers(3, size=180))
    actual = fit_panel(data, KEYWORDS | {"groups": groups}, freq_weights="count")
    assert_allclose(
        actual.bse, compute_bartlett_errors(data.loc[data.index.repeat(data["count"])]), rtol=1e-6
    )


def test_ordered_time_keeps_its_order_in_saved_chain(panel, tmp_path):
    data = panel.assign(time=CALENDARS["ordered names"][panel.period.to_numpy()])
    fit_panel(data[data.period < 6]).save(tmp_path / "fit.gmeest")
    results = gmeest.load(tmp_path / "fit.gmeest")
    actual = results.update(data[data.period >= 6], cov_type="hac-panel", cov_kwds=KEYWORDS)
    assert_allclose(actual.bse, compute_bartlett_errors(data), rtol=1e-6)


@pytest.mark.parametrize(
    ("calendar", "message"),
    [
        (MONTH_NAMES, "'Jan', whose order is undefined"),
        ([0, 2, *range(5, 25, 2)], "from 2 to 5 is 1.5 times"),
    ],
)
def test_ambiguous_time_raises(panel, calendar, message):
    with pytest.raises(GMEError, match=message):
        fit_panel(panel.assign(time=np.array(calendar)[panel.period]))


@pytest.mark.parametrize("use_correction", ["hac", "cluster", False])
def test_corrections_match_statsmodels(panel, use_correction):
    keywords = {"groups": panel.unit.to_numpy(), "maxlags": 2, "use_correction": use_correction}
    expected = smf.ols("y ~ x", panel).fit(cov_type="hac-panel", cov_kwds=keywords)
    assert_allclose(fit_panel(panel, keywords).conf_int(), expected.conf_int(), rtol=1e-6)


def test_absorbed_effects_match_statsmodels_with_dummies(panel):
    keywords = {"groups": panel.unit.to_numpy(), "maxlags": 1}
    expected = smf.ols("y ~ x + C(unit)", panel).fit(cov_type="hac-panel", cov_kwds=keywords)
    assert_allclose(fit_panel(panel, keywords, absorb="unit").bse["x"], expected.bse["x"], rtol=1e-6)


def test_unknown_correction_raises(panel):
    with pytest.raises(GMEError, match=r"use_correction must be one of True, False, 'hac'.*got 'none'"):
        fit_panel(panel, {"groups": "unit", "use_correction": "none"})
