"""Each option against the textbook program, which tests.support states and solves on its own."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gmeest import GCE, GME, BoundWarning, GMEError, InfeasibleError, maxent
from tests.support import (
    FORMULA,
    GIVEN,
    NAMES,
    build_design,
    fit,
    get_supports,
    simulate_regression,
    solve_primal_program,
)

DATA = simulate_regression(25)
X = build_design(DATA)
Y = DATA["y"].to_numpy()
Z = np.linspace(-4, 4, 5)
V = np.array([-6.0, 0, 6])
Q = np.array([1, 2, 3, 2, 4]) / 12
WIDTHS = 5 + np.arange(25) / 5
ROW_PRIORS = np.column_stack([np.full(25, 0.3), 0.5 - np.arange(25) / 100, 0.2 + np.arange(25) / 100])
TABLE = np.outer([4, 3, 2, 1.5], [-1, -0.2, 0.5, 1])
both_solvers = pytest.mark.parametrize("method", ["dual", "cvxpy"])

CASES = {
    "interval": ({}, {}),
    "number": ({"support": 4, "error_support": 6}, {}),
    "points": (
        {"support": [-3, 0.5, 4], "error_support": [-7, -1, 2, 6]},
        {"z": [-3, 0.5, 4], "v": [-7, -1, 2, 6]},
    ),
    "counts": ({"n_points": 2, "n_error_points": 5}, {"z": [-4, 4], "v": np.linspace(-6, 6, 5)}),
    "array": ({"support": TABLE}, {"z": TABLE}),
    "array of intervals": ({"support": TABLE[:, [0, 3]]}, {"z": np.outer(TABLE[:, 3], Z / 4)}),
    "shuffled table": ({"support": pd.DataFrame(TABLE, index=NAMES).iloc[::-1]}, {"z": TABLE}),
    "table of two points": (
        {"support": pd.DataFrame(TABLE[:, [0, 3]], index=NAMES)},
        {"z": TABLE[:, [0, 3]]},
    ),
    "dict": ({"support": dict(zip(NAMES, TABLE, strict=True))}, {"z": TABLE}),
    "prior": ({"prior": 12 * Q}, {"q": Q}),
    "prior sets the count": ({"prior": [1, 2, 1]}, {"z": [-4, 0, 4], "q": [0.25, 0.5, 0.25]}),
    "prior by name": ({"prior": {"x3": Q}}, {"q": np.vstack([np.full((3, 5), 0.2), Q])}),
    "prior mean": ({"prior_mean": 1.2}, {"q": maxent(Z, 1.2).probabilities}),
    "error prior": ({"error_prior": [1, 6, 3]}, {"u": [0.1, 0.6, 0.3]}),
    "error prior by row": ({"error_prior": ROW_PRIORS}, {"u": ROW_PRIORS}),
    "half-width by row": ({"error_support": WIDTHS}, {"v": np.outer(WIDTHS, [-1, 0, 1])}),
    "points by row": (
        {"error_support": np.outer(WIDTHS, [-1, 0.2, 1])},
        {"v": np.outer(WIDTHS, [-1, 0.2, 1])},
    ),
    "range rule": ({"error_support": "range"}, {"v": V / 2 * np.ptp(Y) / np.sqrt(12)}),
    "three sigma": ({"error_support": "three_sigma"}, {"v": V / 2 * Y.std(ddof=1)}),
    "noise weight": ({"noise_weight": 0.15}, {"alpha": 0.15}),
    "restrictions": (
        {"constraints": ["x1 + x2 = 1", "x3 >= 0", "2*x2 <= x1"]},
        {"constrain": lambda b: [b[1] + b[2] == 1, b[3] >= 0, 2 * b[2] <= b[1]]},
    ),
}


@both_solvers
@pytest.mark.parametrize("name", CASES)
def test_option_matches_primal_program(name, method):
    options, stated = CASES[name]
    beta, p, _ = solve_primal_program(Y, X, **{"z": Z, "v": V} | stated)
    results = fit(DATA, GCE, method=method, **GIVEN | options)
    assert_allclose(results.params, beta, atol=5e-5)
    assert_allclose(results.posterior, p, atol=5e-5)
    assert_allclose(results.normalized_entropy, -(p * np.log(p)).sum(axis=1) / np.log(p.shape[1]), atol=5e-5)
    assert_allclose(results.information_gain, (p * np.log(p / results.prior)).sum(axis=1), atol=5e-5)


@both_solvers
def test_more_coefficients_than_rows(method):
    x = np.random.default_rng(1).normal(size=(6, 15))
    assert_allclose(
        GME(Y[:6], x, **GIVEN).fit(method).params, solve_primal_program(Y[:6], x, Z, V)[0], atol=5e-5
    )


@both_solvers
def test_moment_forms(method):
    cross = fit(DATA, method=method, form="moment", support=4, error_support=0.5)
    assert_allclose(cross.params, solve_primal_program(X.T @ Y / 25, X.T @ X / 25, Z, V / 12)[0], atol=5e-5)
    default = fit(DATA, method=method, form="moment", bias_aware=False)
    q, _ = np.linalg.qr(X)
    expected = solve_primal_program(
        q.T @ Y, q.T @ X, default.support, default.error_support, alpha=default.noise_weight
    )[0]
    assert_allclose(default.params, expected, atol=2e-4)
    assert_allclose(default.cov_params(), default.ssr / 21 * np.linalg.inv(X.T @ X))


def test_convex_constraint():
    def constrain_norm(beta):
        return [cp.norm(beta[1:]) <= 0.4]

    results = fit(DATA, constraints=["x2 = 0.1", constrain_norm], **GIVEN)
    assert_allclose(
        results.params,
        solve_primal_program(Y, X, Z, V, constrain=lambda b: [*constrain_norm(b), b[2] == 0.1])[0],
        atol=5e-5,
    )
    assert_allclose(
        fit(DATA, constraints=lambda b: [b[1] >= 50]).params,
        fit(DATA, constraints="x1 >= 50").params,
        rtol=0.01,
    )
    with pytest.raises(GMEError, match="needs method='cvxpy'"):
        fit(DATA, method="dual", constraints=constrain_norm)


@pytest.mark.parametrize("options", [{}, GIVEN, {"form": "moment"}, {"error_support": "three_sigma"}])
def test_frequencies_repeat_rows(options):
    counts = np.arange(25) % 4
    weighted = fit(DATA, freq_weights=counts, **options)
    repeated = fit(DATA.loc[DATA.index.repeat(counts)], **options)
    for name in ("params", "bse", "nobs", "rsquared", "noise_entropy", "shrinkage"):
        assert_allclose(getattr(weighted, name), getattr(repeated, name), rtol=1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"form": "moment"},
        {"support": {"x1": [-1, 0, 2]}},
        {"constraints": "x1 = 50"},
        {"n_error_points": 5},
    ],
)
def test_reported_supports_give_the_same_fit(options):
    first = fit(DATA, **options)
    assert_allclose(fit(DATA, **options | get_supports(first)).params, first.params, rtol=1e-9)


def test_zero_prior_weight_gives_zero_posterior_weight():
    results = fit(DATA, GCE, support={"x1": [-1, 0, 1]}, prior={"x1": [0, 0.5, 0.5]})
    assert results.posterior.loc["x1", 0] == 0
    assert np.isfinite([*results.bse, *results.normalized_entropy, *results.information_gain]).all()
    assert_allclose(results.posterior.sum(axis=1), 1)


def test_prior_mean_on_an_automatic_support():
    results = fit(DATA, GCE, prior_mean={"x1": 40.0})
    assert_allclose((results.prior * results.support).sum(axis=1)[["x1", "x2"]], [40, 0], atol=1e-9)


@pytest.mark.parametrize("width", [70, 1e3, 1e6])
def test_estimate_at_bound_warns_and_is_marked(width):
    data = pd.DataFrame({"x": np.arange(1.0, 7), "y": 10 * np.arange(1.0, 7)})
    with pytest.warns(BoundWarning, match="'x'"):
        results = fit(data, formula="y ~ x", support={"x": (-1, 1)}, error_support=width)
    assert results.at_bound.tolist() == [False, True]
    assert "is at a bound" in str(results.summary())


def test_infeasibility_beside_a_timestamp_names_the_same_width():
    with pytest.raises(InfeasibleError) as baseline:
        fit(DATA, error_support=1)
    with pytest.raises(InfeasibleError) as far:
        fit(DATA.assign(x1=DATA["x1"] + 1e9), error_support=1)
    assert str(far.value) == str(baseline.value)


def test_outlier_fits_by_default_and_not_in_three_sigma():
    data = pd.DataFrame({"y": [0] * 49 + [1]})
    assert 0 < fit(data, formula="y ~ 1").params.iloc[0] < 0.05
    with pytest.raises(InfeasibleError, match="49"):
        fit(data, formula="y ~ 1", error_support="three_sigma")


@both_solvers
def test_contradictory_restrictions_are_named(method):
    with pytest.raises(InfeasibleError, match="x1 >= 1; x1 \\+ x2 <= 0; x2 >= 0") as caught:
        fit(DATA, method=method, constraints=["x1 >= 1", "x3 = 0", "x1 + x2 <= 0", "x2 >= 0"])
    assert "x3" not in str(caught.value)
    with pytest.raises(InfeasibleError, match="within the supports: x1 = 9"):
        fit(DATA, method=method, constraints="x1 = 9", **GIVEN)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suport": 1}, "Did you mean 'support'"),
        ({"prior": Q}, "Use GCE"),
        ({"support": {"x11": 1}}, "Did you mean 'x1'"),
        ({"support": (2, 1)}, "lower to higher"),
        ({"support": (0, 1, np.inf)}, "finite"),
        ({"support": np.ones((3, 2))}, "3 rows for 4 coefficients"),
        ({"support": {"x1": [1, 1, 1]}}, "no width"),
        ({"error_support": "rang"}, "rang"),
        ({"n_points": 1}, "at least 2"),
        ({"noise_weight": 1}, "strictly between"),
        ({"freq_weights": -np.ones(25)}, "negative"),
        ({"form": "moments"}, "Did you mean 'moment'"),
        ({"constraints": "x1 * x2 = 1"}, "not linear"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(GMEError, match=message):
        GME.from_formula(FORMULA, DATA, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"support": [-1, 0, 1], "prior": [1, 1]}, "3 points, but its prior has 2"),
        ({"prior": [1, -1, 1]}, "negative"),
        ({"support": (0, 1), "prior_mean": {"x1": 1}}, "strictly inside"),
        ({"error_prior": [0, 1, 0]}, "two different points"),
    ],
)
def test_invalid_prior_raises(options, message):
    with pytest.raises(GMEError, match=message):
        GCE.from_formula(FORMULA, DATA, **options)


def test_default_moments_of_a_singular_design():
    x = np.column_stack([X, X[:, 1] + X[:, 2], np.zeros(25)])
    results = GME(Y, x, form="moment").fit()
    q = np.linalg.qr(X)[0]
    expected = solve_primal_program(
        q.T @ Y, q.T @ x, results.support, results.error_support.iloc[0], alpha=results.noise_weight
    )[0]
    assert_allclose(results.params, expected, atol=2e-4)
