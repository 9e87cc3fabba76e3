"""Functions of coefficients, tables, predictions, pooled imputations and the coefficient plot."""

from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.genmod.families import Poisson

import gmeest
from gmeest import GME, GMEError
from tests.saved_files import assert_saved_values, list_saved_files
from tests.support import reloaded
from tests.test_marginal_effects import DATA


def test_ratio_matches_closed_form():
    results = GME.from_formula("y ~ x + z", DATA).fit()
    ratio = reloaded(results.transform_params(lambda b: {"ratio": b["z"] / b["x"]}))
    _, x, z = results.params
    gradient = np.array([0, -z / x**2, 1 / x])
    error = np.sqrt(gradient @ results.cov_params() @ gradient)
    assert_allclose(ratio.tidy().loc["ratio"][:3], [z / x, error, z / x / error])
    with pytest.raises(GMEError, match="age"):
        results.transform_params(lambda b: b["age"])
    with pytest.raises(GMEError, match="age"):
        results.transform_params(lambda b: b.age)
    with pytest.raises(GMEError, match="finite"):
        results.transform_params(lambda b: np.log(-b["x"]))


def test_percentile_intervals_use_transformed_draws():
    results = GME.from_formula("y ~ x + z", DATA).fit(
        cov_type="bootstrap", cov_kwds={"reps": 49, "rng": 0}, bias_aware=False
    )
    intervals = results.transform_params(lambda b: b["x"] / b["z"]).conf_int(method="percentile")
    assert_allclose(intervals.iloc[0], np.quantile(results.draws.x / results.draws.z, [0.025, 0.975]), 1e-5)


@pytest.mark.parametrize(
    ("build_model", "inverse_link"),
    [
        (lambda: gmeest.ChoiceGME.from_formula("d ~ x", DATA), special.expit),
        (lambda: gmeest.GeneralizedLinearGME.from_formula("y ~ x", DATA, family=Poisson()), np.exp),
        (lambda: gmeest.IVGME.from_formula("y ~ [w ~ z]", DATA), np.asarray),
        (lambda: gmeest.SystemGME.from_formula({"a": "w ~ z", "b": "y ~ x"}, DATA), np.asarray),
    ],
)
def test_prediction_intervals_transform_those_of_the_index(build_model, inverse_link):
    results = build_model().fit()
    contrast = np.append(np.zeros(len(results.params) - 2), [1, 2])
    prediction = results.get_prediction({"x": 2.0, "w": 2.0, "z": 0.0}).summary_frame()
    assert_allclose(prediction.iloc[-1, 2:], inverse_link(results.t_test(contrast).conf_int()[0]))


def test_censored_prediction_stays_above_the_limit():
    results = gmeest.CensoredGME.from_formula("np.maximum(y, 8) ~ x", DATA, lower=8).fit()
    prediction = results.get_prediction({"x": [0.5, 5.0]}, which="observed")
    assert (prediction.conf_int() > 8).all(axis=None)
    assert_allclose(prediction.se_mean[1], results.t_test([1, 5]).sd.item(), 1e-6)


def test_pooling_follows_barnard_and_rubin():
    fits = [smf.ols("y ~ x", DATA.iloc[start : start + 30]).fit() for start in (0, 30, 60)]
    estimates = [fit.params["x"] for fit in fits]
    between = 4 / 3 * np.var(estimates, ddof=1)
    total = np.mean([fit.bse["x"] ** 2 for fit in fits]) + between
    old_df = 2 / (between / total) ** 2
    observed_df = 29 / 31 * 28 * (1 - between / total)
    expected = stats.t.interval(
        0.95, old_df * observed_df / (old_df + observed_df), np.mean(estimates), total**0.5
    )
    assert_allclose(gmeest.pool_imputations(fits).loc["x", ["conf_low", "conf_high"]], expected)
    with pytest.raises(GMEError, match="same coefficients"):
        gmeest.pool_imputations([fits[0], GME.from_formula("y ~ z", DATA).fit()])


def test_equation_of_a_singular_system_has_the_systems_covariance():
    data = DATA.assign(double=2 * DATA.x, triple=3 * DATA.z)
    formulas = {"a": "y ~ x + double", "b": "w ~ z + triple"}
    results = gmeest.SystemGME.from_formula(formulas, data, constraints="a_x = b_z").fit()
    expected = np.sqrt(results.cov_params().loc["a_x", "a_x"])
    assert_allclose(results.equations["a"].t_test([0, 1, 0]).sd.item(), expected)


def test_steady_state_matches_closed_form():
    careers = gmeest.datasets.load("careers")
    results = gmeest.MarkovGCE(pd.crosstab(careers["year"], careers["married"]), closed_panel=True).fit()
    entry_rate, exit_rate = results.params[["0 to 1", "1 to 0"]]
    gradient = np.array([0, exit_rate, -entry_rate, 0]) / (entry_rate + exit_rate) ** 2
    expected = [entry_rate / (entry_rate + exit_rate), results.t_test(gradient).sd.item()]
    by_function = results.transform_params(lambda b: b["0 to 1"] / (b["0 to 1"] + b["1 to 0"]))
    steady_state = reloaded(results.get_steady_state())
    assert_allclose(by_function.tidy().iloc[0, :2], expected, rtol=1e-6)
    assert_allclose(steady_state.tidy().iloc[1, :2], expected, rtol=1e-6)
    assert np.diagonal(steady_state.conf_int(1e-9)).tolist() == [0, 1]


def test_function_of_local_flows_has_no_standard_error():
    careers = gmeest.datasets.load("careers")
    tables = (pd.crosstab(careers["industry"], careers[name]) for name in ("married", "union"))
    results = gmeest.MarkovGCE.from_pairs(*tables).fit()
    odds = results.transform_params(lambda b: b["0 to 1"] / b["0 to 0"])
    assert_allclose(odds.tidy().iloc[0, :2], [results.params["0 to 1"] / results.params["0 to 0"], np.nan])


@pytest.mark.parametrize("saved_file", list_saved_files(["estimates", "effects"]), ids=str)
def test_saved_estimates_keep_their_values(saved_file):
    assert_saved_values(saved_file.load(), saved_file.expected, saved_file.has_rows)


def get_intervals(figure):
    """Return, for each fit, the position and both ends of each interval of a vertical plot."""
    plt.close(figure)
    return [np.reshape(lines.get_segments(), (-1, 4))[:, [0, 1, 3]] for lines in figure.axes[0].collections]


def test_plot_shows_each_interval():
    ols = smf.ols("y ~ x + z", DATA).fit()
    results = GME.from_formula("y ~ x + z", DATA).fit()
    fits = {"GME": results, "effects": results.get_margeff(), "table": results.tidy(0.1), "OLS": ols}
    fits["arrays"] = sm.OLS(DATA.y.to_numpy(), ols.model.exog).fit()
    fits["linearmodels"] = SimpleNamespace(params=ols.params, conf_int=lambda level: ols.conf_int(1 - level))
    figure = gmeest.plot_coefficients(fits, {"x": "slope", "x1": "slope"}, alpha=0.1, vertical=True)
    for intervals, fit in zip(get_intervals(figure), [results] * 3 + [ols] * 3, strict=True):
        assert_allclose(intervals[0, 1:], fit.conf_int(0.1).loc["x"], rtol=1e-6)


def test_event_study_is_drawn_to_scale_with_its_reference():
    data = DATA.assign(period=np.resize([-10, -2, -1, 0, 5], len(DATA)))
    results = GME.from_formula("y ~ x + C(period, Treatment(-1))", data).fit()
    figure = gmeest.plot_coefficients(results, "C(period, Treatment(-1))", vertical=True, reference=-1)
    (intervals,) = get_intervals(figure)
    assert_allclose(intervals, np.column_stack([[-10, -2, 0, 5], results.conf_int()[1:5]]))
    assert figure.axes[0].lines[-1].get_xydata().tolist() == [[-1, 0]]
    with pytest.raises(GMEError, match="omitted level"):
        gmeest.plot_coefficients(results, "C(period, Treatment(-1))", reference=0)
    with pytest.raises(GMEError, match="the label 'same'"):
        gmeest.plot_coefficients(results, {"x": "same", "Intercept": "same"})


def test_infinite_interval_extends_beyond_the_others():
    columns = {"estimate": [1.0, 2.0], "conf_low": [0.5, -np.inf], "conf_high": [3.0, np.inf]}
    figure = gmeest.plot_coefficients(pd.DataFrame(columns, ["a", "b"]), vertical=True)
    ((finite, infinite),) = get_intervals(figure)
    assert -np.inf < infinite[1] < 0 < finite[2] < infinite[2] < np.inf


def test_rate_ratios_match_statsmodels():
    model = gmeest.GeneralizedLinearGME.from_formula("y ~ x", DATA, family=Poisson(), support=(-1e5, 1e5))
    results = model.fit(cov_type="HC0", use_t=False)
    expected = smf.glm("y ~ x", DATA, family=Poisson()).fit(cov_type="HC0")
    ratios = np.exp(expected.params)
    columns = [ratios, ratios * expected.bse, expected.tvalues, expected.pvalues, np.exp(expected.conf_int())]
    assert_allclose(results.tidy(exponentiate=True), np.column_stack(columns), rtol=1e-5, atol=1e-12)
    assert_allclose(
        results.get_prediction(DATA[:2], which="linear").conf_int(),
        expected.get_prediction(DATA[:2], which="linear").conf_int(),
        rtol=1e-5,
    )
