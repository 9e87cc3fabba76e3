"""Automatic supports and the calibrated weight, on the designs that break a single penalty."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

from gmeest import GCE, GME, GMEError
from tests.support import build_design, fit, get_supports, reloaded, simulate_regression, solve_primal_program


def compute_max_distance(actual, expected):
    return np.abs((np.asarray(actual.params) - expected.params) / expected.bse).max()


def simulate_collinear(n, correlation, controls=0, size=3.0, seed=0):
    rng = np.random.default_rng(seed)
    pair = correlation**0.5 * rng.normal(size=(n, 1)) + (1 - correlation) ** 0.5 * rng.normal(size=(n, 2))
    x = np.column_stack([np.ones(n), pair, rng.normal(size=(n, controls))])
    return size * (pair[:, 0] - pair[:, 1]) + rng.normal(size=n), x


@pytest.mark.parametrize(("size", "contradicted"), [(0, False), (6, True)])
def test_supports_follow_the_stated_rule(size, contradicted):
    y, x = simulate_collinear(50, 0.98, 2, size)
    scale = x[:, 1:].std(axis=0)
    centred = y - y.mean()
    z = (x[:, 1:] - x[:, 1:].mean(axis=0)) / scale
    s2 = sm.OLS(y, x).fit().scale
    d, axes = np.linalg.eigh(z.T @ z)
    needed = (s2 * ((axes.T @ z.T @ centred) ** 2 / (d * s2) - 2) / (2 * d)).max()
    tau2 = max(y.var() / 4, needed)
    b = np.linalg.solve(z.T @ z + s2 / tau2 * np.eye(4), z.T @ centred)
    bound = max(3 * s2**0.5, 2 * np.abs(centred - z @ b).max()) * 50**0.25

    results = GME(y, x).fit()
    assert (needed > y.var() / 4) == contradicted
    assert_allclose(results.support[4].iloc[1:], np.maximum(np.sqrt(2 * tau2), 2 * np.abs(b)) / scale)
    assert_allclose(results.error_support, [-bound, 0, bound])
    assert_allclose(results.noise_weight / (1 - results.noise_weight), 2 * bound**2 / 3 / s2)
    expected = solve_primal_program(y, x, results.support, results.error_support, alpha=results.noise_weight)[
        0
    ]
    assert_allclose(results.params, expected, atol=2e-4)


def test_empirical_bayes_takes_the_penalty_of_greatest_marginal_likelihood():
    y, x = simulate_collinear(30, 0.9, 4, 1.0)
    z = (x[:, 1:] - x[:, 1:].mean(axis=0)) / x[:, 1:].std(axis=0)
    centred = y - y.mean()

    def compute_deviance(log_penalty):
        covariance = np.eye(30) + z @ z.T / np.exp(log_penalty)
        return np.linalg.slogdet(covariance)[1] + 29 * np.log(centred @ np.linalg.solve(covariance, centred))

    penalty = np.exp(minimize_scalar(compute_deviance, bounds=(-20, np.log(3))).x)
    ridge = np.linalg.solve(z.T @ z + penalty * np.eye(6), z.T @ centred) / x[:, 1:].std(axis=0)
    results = GME(y, x, support="empirical_bayes").fit()
    assert_allclose((results.params.iloc[1:] - ridge) / results.bse.iloc[1:], 0, atol=0.15)
    assert "empirical Bayes" in str(results.summary())


def test_real_effect_in_a_weak_direction_survives_irrelevant_controls():
    y, x = simulate_collinear(2000, 0.995, 30)
    assert compute_max_distance(GME(y, x).fit(), sm.OLS(y, x).fit()) < 0.3


def test_fit_is_invariant_to_reference_level():
    data = simulate_regression(80).assign(year=1990 + np.arange(80) // 4)
    data["y"] += np.cos(data["g"]) + 0.05 * (data["g"] == 3) * (data["year"] - 2000)
    fits = [fit(data, formula=f"y ~ x1 + C(g, Treatment({level})) * year") for level in (0, 3)]
    assert_allclose(fits[0].fittedvalues, fits[1].fittedvalues, atol=2e-3)
    expected = smf.ols("y ~ x1 + C(g) * year", data).fit()
    assert (
        compute_max_distance(fits[0], expected) < 2 / expected.tvalues["x1"]
    )  # the most that the rule moves the one slope
    columns = pd.get_dummies(data[["x1", "g"]], columns=["g"]).assign(const=1)
    by_hand = [GME(data["y"], columns.drop(columns=f"g_{level}")).fit().fittedvalues for level in (0, 3)]
    assert_allclose(*by_hand, atol=2e-3)


def test_zero_one_outcome_is_fitted_consistently():
    rng = np.random.default_rng(0)
    x = sm.add_constant(1.0 * (rng.random(200_000) < 0.5))
    y = 1.0 * (rng.random(200_000) < 0.15 + 0.7 * x[:, 1])
    assert compute_max_distance(GME(y, x).fit(), sm.OLS(y, x).fit()) < 0.05


@pytest.mark.parametrize("n", [40, 40_000])
def test_normalized_entropy_distinguishes_nonzero_effect(n):
    data = simulate_regression(n)
    entropy = fit(data.assign(y=data["y"] + data["x1"] - 0.4 * data["x2"])).normalized_entropy
    assert entropy["x1"] < 0.85
    assert entropy["x2"] > 0.97


def test_year_polynomial_fits_or_raises():
    rng = np.random.default_rng(0)
    year = rng.integers(1975, 2020, 400) * 1.0
    y = np.polyval([3, -2, 1, 2, 0], (year - 1997) / 22) + rng.normal(size=400)
    actual = GME(y, np.vander(year, 5)).fit()
    centred = sm.OLS(y, np.vander((year - 1997) / 22, 5)).fit()
    assert abs(actual.params.iloc[0] * 22**4 - centred.params[0]) < 0.5 * centred.bse[0]
    with pytest.raises(GMEError, match="nearly dependent"):
        GME(y, np.vander(year, 7)).fit()


def test_chosen_error_support_carries_its_weight():
    data = simulate_regression(30)
    first = fit(data)
    for support in (reloaded(first).error_support, pickle.loads(pickle.dumps(first.error_support))):
        assert_allclose(
            fit(data, support=first.support, error_support=support).params, first.params, rtol=1e-9
        )
    assert fit(data, error_support=first.error_support.tolist()).noise_weight == 0.5
    assert_allclose(
        fit(data, support=first.support, error_support=3 * first.error_support).params,
        first.params,
        atol=0.01,
    )
    explicit = fit(data, noise_weight=0.3)
    assert_allclose(fit(data, **get_supports(explicit)).params, explicit.params, rtol=1e-9)


WEIGHTED = simulate_regression(60).assign(w=np.random.default_rng(1).uniform(0.2, 5, 60))


@pytest.mark.parametrize("form", ["data", "moment"])
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1", "HC3"])
def test_weights_are_those_of_weighted_least_squares(cov_type, form):
    errors = {"error_support": 1e4} if form == "data" else {}
    actual = fit(WEIGHTED, cov_type=cov_type, weights="w", support=1e13, form=form, **errors)
    expected = sm.WLS(WEIGHTED["y"], build_design(WEIGHTED), WEIGHTED["w"]).fit(cov_type=cov_type)
    for name in ("params", "bse", "rsquared", "scale", "ssr", "nobs", "fvalue"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"support": 2, "error_support": "three_sigma"}, {"form": "moment"}])
@pytest.mark.parametrize("memory", [None, 1, 0.5])
def test_fit_is_invariant_to_weight_scale(options, memory):
    fits = []
    for factor in (1e-7, 1e7):
        data = WEIGHTED.assign(w=factor * WEIGHTED["w"])
        first = fit(data[:40], weights="w", **options)
        fits.append(first if memory is None else first.update(data[40:], memory))
    assert_allclose(fits[0].params, fits[1].params, rtol=1e-7)
    assert_allclose(fits[0].bse, fits[1].bse, rtol=1e-7)


def test_zero_weight_rows_are_not_counted_and_frequencies_are_integers():
    actual = fit(WEIGHTED, weights=WEIGHTED["w"] * (np.arange(60) < 50))
    expected = fit(WEIGHTED[:50], weights="w")
    assert_allclose([*actual.params, *actual.bse, actual.nobs], [*expected.params, *expected.bse, 50])
    with pytest.raises(GMEError, match=r"whole numbers.*weights="):
        fit(WEIGHTED, freq_weights=WEIGHTED["w"] / WEIGHTED["w"].sum())


def test_restrictions_hold_beside_a_column_of_zeros():
    data = 1e6 * simulate_regression(60).assign(x3=0.0)
    data["y"] = 2.6 * data["x1"] - 0.3 * data["x2"] + 0.1 * data["y"]
    params = fit(data, constraints=["x1 + x2 + x3 = 1", "x3 >= 0", "x2 >= 0"]).params
    assert_allclose(params.iloc[1:], [1, 0, 0], atol=1e-8)


@pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")
@pytest.mark.parametrize("seed", range(40))
def test_more_coefficients_than_rows_under_tight_supports_and_inequalities(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(2, 7)
    k = rng.integers(8, 14)
    x = rng.normal(size=(n, k)) * 10.0 ** rng.integers(-2, 4, k)
    results = GME(
        x @ rng.normal(0, 3, k), x, 0.5, constraints=["x1 + x2 >= 0.6", "x2 <= x3", "x4 >= 0"]
    ).fit()
    first, second, third, fourth = results.params.iloc[:4]
    assert min(first + second - 0.6, third - second, fourth) > -1e-8
    assert np.isfinite(results.bse).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"constraints": ["x1 + x2 = 1", "x3 >= 0"]},
        {"support": 4, "error_support": 14},
        {"weights": "w"},
        {"noise_weight": 0.5},
    ],
)
@pytest.mark.parametrize("formula", ["y ~ x1 + x2 + x3", "y ~ x1 + x2 + x3 + I(2 * x1) + I(g + 1e6)"])
def test_large_sample_meets_optimality_conditions(formula, options, monkeypatch):
    data = simulate_regression(30_000).assign(w=1 + np.arange(30_000) % 3)
    data["y"] += np.random.default_rng(0).exponential(size=30_000)
    actual = fit(data, formula=formula, **options)
    assert_allclose(actual.error_posterior @ actual.error_support, actual.resid, atol=1e-7)
    monkeypatch.setattr("gmeest.estimation.linear.solve_many_rows", lambda *arguments: None)
    expected = fit(data, formula=formula, **options)
    assert_allclose((actual.params - expected.params) / expected.bse, 0, atol=1e-5)
    assert_allclose(actual.bse, expected.bse, rtol=1e-5)


@pytest.mark.parametrize("form", ["data", "moment"])
def test_skewed_error_prior_leaves_intercept_unchanged(form):
    y, x = simulate_collinear(3000, 0.0)
    results = GCE(y, x, error_prior=[3, 3, 4], form=form).fit()
    assert compute_max_distance(results, sm.OLS(y, x).fit()) < 0.2
    assert_allclose(np.asarray(results.error_support) @ [0.3, 0.3, 0.4], 0, atol=1e-9)


def test_row_wise_error_priors_with_a_mean_need_a_given_support():
    y, x = simulate_collinear(40, 0.0)
    with pytest.raises(GMEError, match="give error_support"):
        GCE(y, x, error_prior=np.tile([3, 3, 4], (40, 1)))
    even = GCE(y, x, error_prior=np.tile([1, 4, 1], (40, 1))).fit()
    assert compute_max_distance(even, sm.OLS(y, x).fit()) < 0.2
