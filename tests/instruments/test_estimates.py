"""IVGME's estimates and covariances, against published fits, cvxpy and formulas on the rows."""

import json
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gmeest import IVGME, InfeasibleError
from tests.instruments.classical import compute_residuals, fit_k_class, simulate_frame

REFERENCE = Path(__file__).parents[1] / "reference"
HOUSING = pd.read_csv(REFERENCE / "stata_iv.csv")
STATA = json.loads((REFERENCE / "stata_iv.json").read_text())
FORMULA = "y ~ w + [x1 + x2 ~ z1 + z2 + z3 + z4]"
DATA = simulate_frame(n=80, endogenous=2, strength=30)
WIDE = {"support": (-1e7, 1e7)}


def get_matrices(model):
    exogenous = ~np.isin(model.exog_names, model.endogenous_names)
    return model.endog, model.exog, np.hstack([model.exog[:, exogenous], model.sample.instruments[0]])


def fit_fuller(y, exog, instruments):
    """Return the estimate, its many-instrument covariance, and each row's influence."""
    n, k = exog.shape
    instrument_count = instruments.shape[1]
    params = fit_k_class(y, exog, instruments)[0]
    columns = np.column_stack([exog, y])
    net_columns = compute_residuals(columns, instruments)
    kappa = 1 / np.linalg.eigvals(
        np.linalg.solve(columns.T @ columns, net_columns.T @ net_columns)
    ).real.max() - 1 / (n - instrument_count)
    k_class_exog = exog - kappa * net_columns[:, :k]
    errors = y - exog @ params
    inverse = np.linalg.inv(k_class_exog.T @ exog)
    net_errors = compute_residuals(net_columns[:, :k], compute_residuals(errors, instruments)[:, None])
    bekker_term = (
        (instrument_count - k)
        * (n - k)
        / (n - instrument_count) ** 2
        * inverse
        @ net_errors.T
        @ net_errors
        @ inverse
    )
    return (
        params,
        errors @ errors / (n - k) * (inverse + bekker_term),
        k_class_exog * errors[:, None] @ inverse,
    )


def solve_convex(objective, constraints):
    cp.Problem(cp.Minimize(objective), constraints).solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11)


@pytest.mark.parametrize(("name", "constant"), [("tsls", None), ("liml", 0)])
def test_classical_reference_matches_stata(name, constant):
    params, errors = fit_k_class(*get_matrices(IVGME.from_formula(STATA["formula"], HOUSING)), constant)
    assert_allclose(params, list(STATA[name]["params"].values()), rtol=STATA["rtol_classical"])
    assert_allclose(errors, list(STATA[name]["bse"].values()), rtol=STATA["rtol_classical"])


def test_default_estimate_is_close_to_stata_liml():
    results = IVGME.from_formula(STATA["formula"], HOUSING).fit()
    liml = pd.DataFrame(STATA["liml"])
    assert (abs(results.params - liml["params"]) < STATA["default_within_se_of_liml"] * liml["bse"]).all()
    assert_allclose(results.kappa + 1 / 44, STATA["liml"]["kappa"], rtol=1e-7)


def test_moment_estimator_matches_reference_and_tends_to_2sls():
    reference = STATA["ours"]
    results = IVGME.from_formula(STATA["formula"], HOUSING, **reference["options"]).fit()
    assert_allclose(results.params, list(reference["params"].values()), rtol=reference["rtol"])
    wide = IVGME.from_formula(
        STATA["formula"], HOUSING, estimator="moment", support=1e10, error_support=1e5
    ).fit(bias_aware=False)
    assert_allclose(wide.params, list(STATA["tsls"]["params"].values()), rtol=1e-5)
    assert_allclose(wide.bse, list(STATA["tsls"]["bse"].values()), rtol=1e-5)


@pytest.mark.parametrize("method", ["dual", "cvxpy"])
def test_moment_estimator_matches_cvxpy(method):
    options = {"support": (-3, 3), "error_support": (-2, 2), "constraints": "x1 <= 0.7", "prior": [1, 2, 4]}
    results = IVGME.from_formula(FORMULA, DATA, estimator="moment", **options).fit(method)
    y, exog, z = get_matrices(results.model)
    p = cp.Variable((4, 3))
    w = cp.Variable((80, 3))
    beta = p @ np.array([-3, 0, 3])
    errors = w @ np.array([-2, 0, 2])
    restrictions = [
        z.T @ (y - exog @ beta - errors) == 0,
        cp.sum(p, 1) == 1,
        cp.sum(w, 1) == 1,
        beta[2] <= 0.7,
    ]
    solve_convex(cp.sum(cp.rel_entr(p, np.tile([1, 2, 4], (4, 1)) / 7)) - cp.sum(cp.entr(w)), restrictions)
    assert_allclose(results.posterior, p.value, atol=1e-4)
    assert_allclose(results.noise_entropy, -np.sum(w.value * np.log(w.value)) / 80 / np.log(3), atol=1e-4)


def test_moment_estimator_needs_no_feasible_start():
    """The error support is too narrow to satisfy the moments at the 2SLS, LIML or Fuller estimate."""
    y, exog, instruments = get_matrices(IVGME.from_formula(FORMULA, DATA))

    def compute_min_half_width(params):
        errors = cp.Variable(len(y))
        constraints = [instruments.T @ (y - exog @ params - errors) == 0]
        return cp.Problem(cp.Minimize(cp.norm_inf(errors)), constraints).solve(cp.CLARABEL)

    starts = [fit_k_class(y, exog, instruments, constant)[0] for constant in (None, 0, 1)]
    start_width = min(map(compute_min_half_width, starts))
    min_width = compute_min_half_width(cp.Variable(4))
    half_width = (min_width + start_width) / 2
    assert min_width < half_width - 1e-4
    results = IVGME.from_formula(FORMULA, DATA, estimator="moment", support=5, error_support=half_width).fit()
    assert compute_min_half_width(results.params.to_numpy()) < half_width


def test_infeasible_moments_raise():
    with pytest.raises(InfeasibleError, match="Widen error_support"):
        IVGME.from_formula(FORMULA, DATA, estimator="moment", error_support=1e-3).fit()


@pytest.mark.parametrize("constraints", [None, ["x1 + x2 = 1.8", "w >= 0"]])
def test_default_estimator_matches_cvxpy(constraints):
    results = IVGME.from_formula(FORMULA, DATA, constraints=constraints).fit()
    params, covariance, _ = fit_fuller(*get_matrices(results.model))
    p = cp.Variable((4, 5))
    beta = cp.Variable(4)
    restrictions = [beta == cp.sum(cp.multiply(p, results.support.to_numpy()), 1), cp.sum(p, 1) == 1]
    restrictions += [beta[2] + beta[3] == 1.8, beta[1] >= 0] if constraints else []
    solve_convex(
        cp.quad_form(beta - params, np.linalg.inv(covariance), True) / 2 - cp.sum(cp.entr(p)), restrictions
    )
    assert_allclose(results.params, beta.value, atol=1e-4)


def test_supports_are_centred_on_least_squares_and_reproduce_fit():
    results = IVGME.from_formula(FORMULA, DATA).fit()
    least_squares = np.linalg.lstsq(results.model.exog, results.model.endog)[0]
    assert_allclose(results.support.mean(axis=1)[2:], least_squares[2:])
    assert_allclose(IVGME.from_formula(FORMULA, DATA, support=results.support).fit().params, results.params)
    assert (results.shrinkage[:2] < 1e-3).all()


def test_wide_supports_give_fuller_estimate_and_covariances():
    model = IVGME.from_formula(FORMULA, DATA, **WIDE)
    params, covariance, influence = fit_fuller(*get_matrices(model))
    assert_allclose(model.fit().params, params, rtol=1e-6)
    assert_allclose(model.fit().cov_params(), covariance, rtol=1e-6)
    assert_allclose(model.fit(cov_type="HC1").cov_params(), influence.T @ influence * 80 / 76, rtol=1e-6)
    cluster_sums = pd.DataFrame(influence).groupby(DATA["g"]).sum().to_numpy()
    clustered = model.fit(cov_type="cluster", cov_kwds={"groups": "g"})
    assert_allclose(clustered.cov_params(), cluster_sums.T @ cluster_sums * 20 / 19 * 79 / 76, rtol=1e-6)


def test_jackknife_refits_first_stage():
    results = IVGME.from_formula(FORMULA, DATA, **WIDE).fit(cov_type="jackknife")
    arrays = get_matrices(results.model)
    assert_allclose(
        results.draws, [fit_k_class(*(np.delete(a, i, 0) for a in arrays))[0] for i in range(80)], rtol=1e-6
    )


@pytest.mark.parametrize("estimator", ["fuller", "moment"])
def test_large_sample_matches_classical_estimator(estimator):
    model = IVGME.from_formula(
        FORMULA, simulate_frame(n=2000, endogenous=2, strength=500), estimator=estimator
    )
    params, errors = fit_k_class(*get_matrices(model))
    assert (abs(model.fit().params - params) < 0.1 * errors).all()
    for cov_type, keywords in (
        ("HC0", None),
        ("HAC", None),
        ("jackknife", None),
        ("bootstrap", {"reps": 150, "rng": 0}),
    ):
        assert_allclose(model.fit(cov_type=cov_type, cov_kwds=keywords).bse, errors, rtol=0.2)


@pytest.mark.parametrize("estimator", ["fuller", "moment"])
@pytest.mark.parametrize("cov_type", ["asymptotic", "HC1"])
def test_frequencies_repeat_rows(estimator, cov_type):
    counts = np.arange(80) % 3
    weighted, repeated = (
        IVGME.from_formula(FORMULA, data, estimator=estimator, **options).fit(cov_type=cov_type)
        for data, options in ((DATA, {"freq_weights": counts}), (DATA.loc[DATA.index.repeat(counts)], {}))
    )
    assert_allclose(weighted.summary2().tables[1], repeated.summary2().tables[1], rtol=1e-6)


def test_weights_scale_rows():
    weights = 1e3 * (1 + DATA["g"].to_numpy() % 3)
    results = IVGME.from_formula(FORMULA, DATA, weights=weights, **WIDE).fit()
    y, exog, z = (np.sqrt(weights) * a.T for a in get_matrices(results.model))
    params, covariance, _ = fit_fuller(y, exog.T, z.T)
    assert_allclose(results.params, params, rtol=1e-6)
    assert_allclose(results.cov_params(), covariance, rtol=1e-6)
