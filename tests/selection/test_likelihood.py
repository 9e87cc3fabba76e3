"""Heckman's likelihood on supports, against Stata and against its definition in SciPy."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import gmeest
from gmeest import BoundWarning, GMEError
from gmeest.selection.heckman_summary import decompose_third_derivatives
from tests.selection.designs import BETA, build_model, get_gamma, simulate_frame, to_arrays
from tests.support import reloaded

NAMES = ["Intercept", "x1", "x2", "atanh_rho", "log_sigma"]
NAMES += ["select_Intercept", "select_x1", "select_x2", "select_z"]
WIDE = dict.fromkeys(NAMES, (-1e4, 1e4))


def fit_likelihood(data, *formulas, fit_options=None, **options):
    return build_model(data, *formulas, estimator="likelihood", **options).fit(**fit_options or {})


def compute_log_likelihoods(params, frame):
    endog, exog, (indicator, selection_exog) = to_arrays(frame)
    rho = np.tanh(params[3])
    sigma = np.exp(params[4])
    residuals = np.nan_to_num(endog) - exog @ params[:3]
    index = selection_exog @ params[5:]
    selected = stats.norm.logpdf(residuals, scale=sigma) + stats.norm.logcdf(
        (index + rho * residuals / sigma) / np.sqrt(1 - rho**2)
    )
    return np.where(indicator == 1, selected, stats.norm.logcdf(-index))


def test_wide_supports_reproduce_stata(mroz):
    expected = json.loads((Path(__file__).parents[1] / "reference" / "stata_heckman.json").read_text())
    formulas = expected["formula"], expected["selection"]
    table = pd.DataFrame(expected["params"]).T
    support = dict.fromkeys(table.index, (-1e4, 1e4))
    fit = fit_likelihood(mroz, *formulas, support=support, fit_options={"use_t": False})
    assert_allclose(np.column_stack([fit.params, fit.bse]), table, atol=1.5e-6)
    assert_allclose(fit.get_error_table(), pd.DataFrame(expected["errors"]).T, atol=2e-6)
    assert fit.llf == pytest.approx(expected["log_likelihood"], abs=1e-4)
    assert fit.aic == pytest.approx(2 * 14 - 2 * expected["log_likelihood"], abs=1e-3)
    assert fit.selection_test().pvalue == pytest.approx(expected["ratio_test_pvalue"], abs=1e-4)

    default = fit_likelihood(mroz, *formulas)
    assert_allclose((default.params - table[0]) / table[1], 0, atol=0.15)
    assert_allclose(default.bse.drop("atanh_rho"), table[1].drop("atanh_rho"), rtol=0.06)


def test_given_supports_minimize_the_stated_objective(frame):
    half_widths = np.array([4, 2, 2, 1.5, 1, 3, 2, 2, 2])

    def compute_objective(params):
        upper = (1 + params / half_widths) / 2  # the probability of the upper of two points
        divergence = stats.entropy([upper, 1 - upper], [[0.5], [0.5]]).sum()
        return divergence - compute_log_likelihoods(params, frame).sum()

    bounds = np.outer(half_widths, [-0.99, 0.99])
    expected = optimize.minimize(compute_objective, np.zeros(9), bounds=bounds, tol=1e-13).x
    fit = fit_likelihood(frame, support=dict(zip(NAMES, half_widths, strict=True)), n_points=2)
    assert_allclose(fit.params, expected, atol=2e-5)


def test_weighted_fit_has_the_sandwich_of_the_weighted_scores():
    frame = simulate_frame(3, 200, 0.8).assign(w=lambda data: 1 + data.index % 3)
    weights = frame["w"].to_numpy()
    fit = fit_likelihood(frame, support=WIDE, weights="w", fit_options={"cov_type": "HC0"})
    params = fit.params.to_numpy()
    scores = weights[:, None] * approx_fprime(params, compute_log_likelihoods, args=(frame,), centered=True)
    bread = np.linalg.inv(approx_hess(params, lambda point: weights @ compute_log_likelihoods(point, frame)))
    assert_allclose(bread @ scores.sum(axis=0), 0, atol=1e-5)
    assert_allclose(fit.cov_params(), bread @ scores.T @ scores @ bread, atol=1e-5)
    assert fit.selection_test().tvalue.item() == pytest.approx(fit.tvalues["atanh_rho"])


def test_null_log_likelihood_has_neither_regressors_nor_selection(frame):
    observed = frame["y"].dropna()
    expected = stats.norm.logpdf(observed, observed.mean(), observed.std(ddof=0)).sum()
    expected += stats.bernoulli.logpmf(frame["d"], frame["d"].mean()).sum()
    fit = fit_likelihood(frame)
    assert (fit.llnull, fit.df_model) == (pytest.approx(expected), 6)


def test_third_derivatives_match_finite_differences(frame):
    params, direction = np.random.default_rng(0).normal(size=(2, 9)) / 2
    rows, factors = decompose_third_derivatives(build_model(frame).sample, params[None])
    steps = 2e-3 * np.array([2, 1, -1, -2])
    values = [-compute_log_likelihoods(params + step * direction, frame).sum() for step in steps]
    expected = np.dot([1, -2, 2, -1], values) / (2 * 2e-3**3)
    assert factors[0] @ (rows[0] @ direction) ** 3 == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("which", ["selected", "unselected"])
def test_predictions_allow_for_rho_and_sigma(frame, which):
    fit = fit_likelihood(frame)
    _, exog, (_, selection_exog) = to_arrays(frame)
    sign = 1 if which == "selected" else -1

    def predict(params):
        index = sign * selection_exog @ params[5:]
        mills = sign * stats.norm.pdf(index) / stats.norm.cdf(index)
        return exog @ params[:3] + np.tanh(params[3]) * np.exp(params[4]) * mills

    jacobian = approx_fprime(fit.params.to_numpy(), predict, centered=True)
    prediction = fit.get_prediction(which=which)
    assert_allclose(prediction.predicted_mean, predict(fit.params.to_numpy()))
    assert_allclose(prediction.se_mean**2, np.vecdot(jacobian @ fit.cov_params().values, jacobian), rtol=1e-6)


def test_a_likelihood_without_an_interior_maximum_converges_and_warns():
    frame = simulate_frame(1, 40, 0.9)
    with pytest.warns(BoundWarning, match="rho is 1.000"):
        assert 0.9999 < fit_likelihood(frame, support=WIDE).rho < 1
    assert abs(fit_likelihood(frame).rho) < 0.95


@pytest.mark.filterwarnings("ignore::gmeest.BoundWarning", "ignore:.*contradicts the control function")
def test_intervals_allow_for_a_second_mode():
    """Without an excluded variable, the curvature at the estimate alone covers about 0.75."""
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(60):
        data = to_arrays(simulate_frame(rng, 100, 0.9, 0.0), excluded=False)
        bounds = gmeest.SampleSelectionGME(*data, estimator="likelihood").fit().conf_int().iloc[:4]
        truth = [*BETA, np.arctanh(0.9)]
        is_covered.append((bounds[0] <= truth) & (truth <= bounds[1]))
    assert np.mean(is_covered, axis=0).min() >= 0.88


def test_a_chain_without_rows_stays_near_the_pooled_fit():
    frame = simulate_frame(5, 1200, 0.9)
    fit = fit_likelihood(frame[:150])
    for start, stop in [(150, 151), (151, 300), (300, 600), (600, 1200)]:
        fit = reloaded(fit, remove_data=True).update(frame[start:stop])
    pooled = fit_likelihood(frame)
    assert_allclose((fit.params - pooled.params) / pooled.bse, 0, atol=0.15)
    assert_allclose(fit.bse, pooled.bse, rtol=0.03)
    assert_allclose((pooled.params - [*BETA, np.arctanh(0.9), 0, *get_gamma()]) / pooled.bse, 0, atol=3)
    assert np.isnan(fit.llf) and fit.nobs_selected == frame["d"].sum()


def test_jackknife_sensitivity_and_contributions_equal_refits(frame):
    support = dict.fromkeys(NAMES, 4.0)
    fit = fit_likelihood(frame, support=support, fit_options={"cov_type": "jackknife"})
    contributions = fit.contributions()
    for row in frame.groupby("d").head(1).index:
        expected = fit_likelihood(frame.drop(index=row), support=support)
        assert_allclose(fit.draws.loc[row], expected.params, atol=1e-6)
        assert contributions.loc[row, "entropy_without"] == pytest.approx(expected.signal_entropy)
    expected = fit_likelihood(frame, support=dict.fromkeys(NAMES, 2.0))
    assert_allclose(fit.sensitivity(widths=[0.5])["estimate"], expected.params, atol=1e-6)
    assert fit_likelihood(frame).sensitivity()["feasible"].all()


def test_supports_passed_back_give_the_same_fit(frame):
    expected = fit_likelihood(frame)
    for support in (expected.support, expected.regularization):
        actual = fit_likelihood(frame, support=support)
        assert_allclose((actual.params - expected.params) / expected.bse, 0, atol=1e-3)
    assert_allclose(actual.bse, expected.bse, rtol=1e-4)


def test_restrictions_on_rho_and_across_equations(frame):
    independent = fit_likelihood(frame, support=WIDE, constraints="atanh_rho = 0")
    selected = frame.dropna()
    assert_allclose(independent.outcome_params, np.linalg.lstsq(to_arrays(selected)[1], selected["y"])[0])
    assert "Errors" in str(independent.summary())
    with pytest.warns(BoundWarning, match="rho is"):
        linked = fit_likelihood(frame, constraints="x1 + select_x1 = 60")
    assert linked.params[["x1", "select_x1"]].sum() == pytest.approx(60)
    convex = fit_likelihood(frame, constraints=lambda params: [params[-2] ** 2 <= 0.01])
    assert convex.params["atanh_rho"] == pytest.approx(0.1, abs=1e-4)


def test_skewed_errors_warn_and_normal_errors_do_not():
    with pytest.warns(gmeest.GMEWarning) as record:
        fit = fit_likelihood(simulate_frame(0, 4000, skewed=True))
    assert any("contradicts the control function" in str(warning.message) for warning in record)
    assert "contradicts" in str(reloaded(fit, remove_data=True).summary())
    assert "contradicts" not in str(fit_likelihood(simulate_frame(0, 4000)).summary())


def test_error_supports_are_rejected(frame):
    with pytest.raises(GMEError, match="give 'log_sigma' a support"):
        fit_likelihood(frame, error_support=3)
    with pytest.raises(GMEError, match="no error support"):
        _ = fit_likelihood(frame).error_posterior
    with pytest.raises(GMEError, match="'likelihood'"):
        build_model(frame, estimator="ml")
