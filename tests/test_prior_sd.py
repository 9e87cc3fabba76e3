"""`prior_sd`: a published estimate and its standard error as a normal prior."""

import io

import numpy as np
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, stats

import gmeest
from gmeest import GCE, GMEError
from tests.families import FAMILIES, simulate_panel

DATA = simulate_panel(3)


def pool_estimates(estimate, standard_error, mean, standard_deviation):
    precision = standard_error**-2 + standard_deviation**-2
    return (estimate / standard_error**2 + mean / standard_deviation**2) / precision, precision**-0.5


@pytest.mark.parametrize("standard_deviation", [0.02, 0.07, 1.0])
def test_linear_fit_is_inverse_variance_average_with_ols(standard_deviation):
    ols = smf.ols("y ~ x1", DATA).fit()
    results = GCE.from_formula(
        "y ~ x1", DATA, prior_mean={"x1": 0.45}, prior_sd={"x1": standard_deviation}
    ).fit()
    estimate, standard_error = pool_estimates(ols.params["x1"], ols.bse["x1"], 0.45, standard_deviation)
    assert results.params["x1"] == pytest.approx(estimate, abs=0.02 * standard_error)
    assert results.bse["x1"] == pytest.approx(standard_error, rel=0.01)


@pytest.mark.parametrize(
    "name", ["one_effect", "iv_fuller", "system_gls", "binary", "generalized", "tobit", "control_function"]
)
def test_every_family_pools_the_prior_with_its_own_estimate(name):
    family = FAMILIES[name]
    model_class = GCE if family.model_class is gmeest.GME else family.model_class
    slope = family.slope_name.format("x1")

    def fit_with_prior(mean, standard_deviation):
        prior = {"prior_mean": {slope: mean}, "prior_sd": {slope: standard_deviation}}
        return model_class.from_formula(family.formula, DATA, **family.options, **prior).fit()

    diffuse = fit_with_prior(0.0, 100.0)
    standard_error = diffuse.bse[slope]
    mean = diffuse.params[slope] + standard_error
    results = fit_with_prior(mean, standard_error)
    assert results.params[slope] == pytest.approx(mean - standard_error / 2, abs=0.06 * standard_error)
    assert results.bse[slope] == pytest.approx(standard_error / 2**0.5, rel=0.06)


def test_chain_save_and_sensitivity_keep_the_prior():
    prior = {"prior_mean": {"x1": 0.4}, "prior_sd": {"x1": 0.05}}
    pooled = GCE.from_formula("y ~ x1 + x2", DATA, **prior).fit()
    file = io.BytesIO()
    GCE.from_formula("y ~ x1 + x2", DATA[:150], **prior).fit().save(file)
    file.seek(0)
    chained = gmeest.load(file).update(DATA[150:])
    np.testing.assert_allclose(chained.params, pooled.params, atol=0.02 * pooled.bse.min())
    np.testing.assert_allclose(chained.bse, pooled.bse, rtol=0.01)
    table = pooled.sensitivity().query("setting == 'n_points' and term == 'x1'")
    np.testing.assert_allclose(table["estimate"], pooled.params["x1"], atol=0.02 * pooled.bse["x1"])


def test_interval_truncates_the_prior():
    options = {"support": {"x1": (0, 0.45)}, "prior_mean": {"x1": 0.4}, "prior_sd": {"x1": 0.1}}
    results = GCE.from_formula("y ~ x1", DATA[:30], **options).fit()
    points = results.support.loc["x1"].to_numpy()
    density = stats.norm(0.4, 0.1).pdf(points)
    assert (points[0], points[-1]) == (0, 0.45)
    np.testing.assert_allclose(results.prior.loc["x1"], density / density.sum())


def test_selection_coefficient_takes_a_prior_under_either_name():
    build_model = FAMILIES["control_function"].build_model
    plain = build_model(DATA, selection_prior_mean={"z1": 0.8}, selection_prior_sd={"z1": 0.01}).fit()
    prefixed = build_model(DATA, prior_mean={"select_z1": 0.8}, prior_sd={"select_z1": 0.01}).fit()
    np.testing.assert_allclose(plain.params, prefixed.params)
    assert plain.params["select_z1"] == pytest.approx(0.8, abs=0.005)


def test_common_prior_is_ridge_regression_under_both_solvers():
    exog = DATA[["x1", "x2", "z1"]].to_numpy()[:20]
    endog = DATA["y"].to_numpy()[:20]
    noise_variance = np.linalg.lstsq(exog, endog)[1][0] / 17

    def compute_objective(params):
        return np.sum((endog - exog @ params) ** 2) / noise_variance + np.sum((params / 0.2) ** 2)

    expected = optimize.minimize(compute_objective, np.zeros(3)).x
    for method in ("dual", "cvxpy"):
        results = GCE(endog, exog, prior_mean=0, prior_sd=0.2).fit(method)
        np.testing.assert_allclose(results.params, expected, atol=0.005)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior_sd": {"x1": 1}}, "needs a prior_mean"),
        ({"prior_sd": {"x1": 0}, "prior_mean": {"x1": 1}}, "must be positive"),
        ({"prior_sd": {"x9": 1}, "prior_mean": {"x1": 1}}, "x9"),
        ({"prior_sd": 1, "prior_mean": 0, "support": [-2, 0, 1, 5]}, "as an interval"),
        ({"prior_sd": 1, "prior_mean": 0, "prior": [1, 2, 1]}, "Omit its prior"),
        ({"prior_sd": 1, "prior_mean": 9, "support": (0, 1)}, "strictly inside"),
    ],
)
def test_invalid_prior_raises(options, message):
    with pytest.raises(GMEError, match=message):
        GCE.from_formula("y ~ x1", DATA, **options)
