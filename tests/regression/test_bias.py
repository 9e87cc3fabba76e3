"""The covariance that allows for shrinkage, against its formula in plain NumPy."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import linalg, optimize, special, stats

from gmeest import GME
from tests.support import build_design, fit, simulate_regression

DATA = simulate_regression(30)
DATA["x2"] = DATA["x1"] + 0.15 * DATA["x2"]
X = build_design(DATA)
Y = DATA["y"].to_numpy()
MIXED = {"support": {"x1": (0, 1), "x3": (-1, 3)}}


def compute_covariance_terms(results):
    """A, the priors' pull, their curvature and their variances, in units of the calibrated log likelihood."""
    z = results.support.to_numpy()
    p = results.posterior.to_numpy()
    prior_gradient = np.log(p[:, -1] / p[:, 0]) / (z[:, -1] - z[:, 0])
    curvature = 1 / ((p * z**2).sum(axis=1) - results.params.to_numpy() ** 2)
    return X.T @ X / sm.OLS(Y, X).fit().scale, prior_gradient, curvature, z.var(axis=1)


def compute_secant(points, estimate, standard_error):
    """A uniform prior's gradient over the distance from its mean, a standard error inside the bounds."""
    offsets = points - points.mean()
    distance = max(min(abs(estimate - points.mean()), offsets[-1] - standard_error), 1e-6 * offsets[-1])
    limit = 100 / offsets[-1]
    tilt = optimize.brentq(lambda t: special.softmax(t * offsets) @ offsets - distance, -limit, limit)
    return tilt / distance


def compute_expected_covariance(results, is_user_specified, meat=None):
    a, prior_gradient, _, variances = compute_covariance_terms(results)
    meat = a * results.scale / sm.OLS(Y, X).fit().scale if meat is None else meat
    standard_errors = np.sqrt(results.scale * np.diag(np.linalg.inv(X.T @ X)))
    precision = is_user_specified * list(
        map(compute_secant, results.support.to_numpy(), results.params, standard_errors)
    )
    inverse = np.linalg.inv(a + np.diag(precision))
    d = inverse @ (prior_gradient * ~is_user_specified)
    e = inverse @ a @ inverse * precision
    margin = 3 * e * variances @ e.T
    return inverse @ (meat + np.diag(precision**2 * variances)) @ inverse + margin + np.outer(d, d)


@pytest.mark.parametrize("options", [{}, MIXED])
def test_asymptotic_covariance(options):
    results = fit(DATA, **options)
    assert_allclose(
        results.cov_params(),
        compute_expected_covariance(results, results.params.index.isin(options.get("support", []))),
        rtol=1e-6,
    )


def test_automatic_supports_widen_interval_by_shrinkage():
    actual = fit(DATA)
    expected = sm.OLS(Y, X).fit()
    assert actual.shrinkage.max() > 0.3
    assert_allclose(
        actual.bse**2,
        expected.bse**2 * actual.scale / expected.scale + (actual.params - expected.params) ** 2,
        rtol=0.02,
    )


def test_sandwich_covariance_includes_bias():
    results = fit(DATA, cov_type="HC0", **MIXED)
    scores = X * results.resid.to_numpy()[:, None] / sm.OLS(Y, X).fit().scale
    expected = compute_expected_covariance(results, np.array([False, True, False, True]), scores.T @ scores)
    assert_allclose(results.bse, np.sqrt(np.diag(expected)), rtol=0.02)


def test_resampling_adds_positive_part_of_omitted_covariance():
    keywords = {"scheme": "residual", "reps": 200, "rng": 0}
    results = fit(DATA, cov_type="bootstrap", cov_kwds=keywords)
    asymptotic_covariance = fit(DATA).cov_params().to_numpy()
    a, _, curvature, _ = compute_covariance_terms(results)
    inverse = np.linalg.inv(a + np.diag(curvature))
    shares, axes = linalg.eigh(
        asymptotic_covariance - inverse @ a @ inverse * results.scale / sm.OLS(Y, X).fit().scale,
        asymptotic_covariance,
    )
    allowance = asymptotic_covariance @ axes @ np.diag(np.maximum(shares, 0)) @ axes.T @ asymptotic_covariance
    assert_allclose(results.cov_params(), results.draws.cov() + allowance, rtol=1e-6)
    assert_allclose(results.sampling_bse, results.draws.std())
    assert results.sampling_bse["x1"] < 0.5 * results.bse["x1"]
    assert "bootstrap se" in str(results.summary())
    assert fit(DATA).sampling_bse is None

    draw_offsets = (results.draws.quantile([0.025, 0.975]) - results.params).T.to_numpy()
    expected = np.sqrt(draw_offsets**2 + stats.t.ppf(0.975, 26) ** 2 * np.diag(allowance)[:, None]) * [-1, 1]
    assert_allclose(
        results.conf_int(method="percentile"), results.params.to_numpy()[:, None] + expected, rtol=1e-6
    )


@pytest.mark.parametrize("cov_type", ["asymptotic", "HC1", "jackknife"])
def test_inequality_that_binds_does_not_narrow_an_interval(cov_type):
    data = simulate_regression(200)
    bound = fit(data, cov_type=cov_type, constraints="x3 >= -0.3")
    free = fit(data, cov_type=cov_type)
    assert bound.binding.all()
    assert_allclose(bound.bse, free.bse, rtol=0.1)
    assert fit(data, cov_type=cov_type, constraints="x3 >= -0.3", bias_aware=False).bse["x3"] == 0
    assert fit(data, cov_type=cov_type, constraints="x3 = -0.3").bse["x3"] == 0


@pytest.mark.parametrize("cov_type", ["asymptotic", "HC1", "jackknife"])
@pytest.mark.parametrize("redundant", ["I(2 * x3)", "I(0 * x3)", "I(0 * x3 + 5)"])
def test_redundant_column_leaves_other_standard_errors_unchanged(redundant, cov_type):
    actual = fit(DATA, formula=f"y ~ x1 + x2 + x3 + {redundant}", cov_type=cov_type)
    expected = fit(DATA, cov_type=cov_type)
    assert_allclose(actual.bse[["x1", "x2"]], expected.bse[["x1", "x2"]], rtol=0.02)


def test_entropy_ratio_follows_the_covariance_past_an_automatic_bound():
    results = fit(DATA, cov_type="HC1")
    beyond = results.support.loc["x2"].max() + 0.2
    for hypothesis in ("x3 = 0", f"x2 = {beyond}"):
        assert_allclose(
            results.entropy_ratio_test(hypothesis).statistic,
            results.wald_test(hypothesis).statistic,
            rtol=0.1,
        )


def test_far_more_coefficients_than_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10, 400))
    results = GME(rng.normal(size=10), x, support=0.3, error_support=3).fit()
    posterior = np.linalg.inv(x.T @ x / 6 + np.eye(400) / 0.045)
    e = posterior @ x.T @ x / 6 @ posterior / 0.045
    expected = posterior + 3 * 0.045 * e @ e.T
    assert_allclose(results.bse, np.sqrt(np.diag(expected)), rtol=0.01)
    assert_allclose(results.cov_params(), expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")
def test_percentile_intervals_respect_given_bounds():
    model = GME.from_formula("y ~ x1 + x2 + x3", DATA, support={"x1": (0, 1)}, constraints="2 * x2 >= 1")
    results = model.fit(cov_type="bootstrap", cov_kwds={"reps": 99, "rng": 0})
    wald = results.conf_int()
    percentile = results.conf_int(method="percentile")
    assert wald.loc["x2", 0] == 0.5 == percentile.loc["x2", 0]
    assert 0 <= percentile.loc["x1", 0] < percentile.loc["x1", 1] <= 1
