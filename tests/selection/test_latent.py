"""The paper's program, against cvxpy on all five sets of probabilities."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmeest import GME, GMEError, InfeasibleError
from gmeest.sequential.replay import Replay
from tests.selection.designs import OUTCOME, build_model, simulate_frame, to_arrays

PAPER = {"estimator": "latent", "error_support": "range"}


def solve_with_cvxpy(fit, data, prior=None, restriction=lambda beta: []):
    """Eq. 3-5, or with a prior Eq. 8, on the fit's supports: coefficients, and the laws of z* and e2."""
    endog, exog, (indicator, z) = to_arrays(data)
    y = endog[indicator == 1]
    x1 = exog[indicator == 1]
    x2 = z[indicator == 0]
    points = fit.support.to_numpy()
    p, w1, w2, r = distributions = [
        cp.Variable(shape) for shape in (points.shape, (len(y), 3), (len(x2), 3), (len(x2), 5))
    ]
    beta = cp.sum(cp.multiply(p, points), axis=1)
    constraints = [cp.sum(probabilities, axis=1) == 1 for probabilities in distributions] + [
        x1 @ beta[:3] + w1 @ fit.error_support == y,
        x2 @ beta[3:] + w2 @ fit.selection_error_support <= r @ fit.latent_support,
    ]
    entropy = sum(cp.sum(cp.entr(probabilities)) for probabilities in distributions)
    entropy += 0 if prior is None else cp.sum(cp.multiply(np.log(prior), p))
    cp.Problem(cp.Maximize(entropy), constraints + restriction(beta)).solve(
        cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10
    )
    return beta.value, r.value, w2.value


@pytest.mark.parametrize("method", ["dual", "cvxpy"])
def test_it_solves_the_papers_program(method):
    data = simulate_frame(1, 40)
    fit = build_model(data, **PAPER, support=3, selection_support=(-1, 1)).fit(method)
    params, latent, errors = solve_with_cvxpy(fit, data)
    assert_allclose(fit.params, params, atol=1e-4)
    assert_allclose(fit.latent_posterior, latent, atol=1e-4)
    assert_allclose(fit.selection_error_posterior, errors, atol=1e-4)
    assert_allclose(fit.latent, latent @ fit.latent_support, atol=1e-3)
    assert np.ptp(latent) > 0.01 and fit.latent.index.equals(data.index[data["d"] == 0])


def test_a_restriction_across_equations_makes_them_one_program():
    data = simulate_frame(1, 40)
    options = PAPER | {"support": 3, "selection_support": (-1, 1)}
    fit = build_model(data, constraints="x1 = select_x1", **options).fit()
    params, latent, _ = solve_with_cvxpy(fit, data, restriction=lambda beta: [beta[1] == beta[4]])
    assert_allclose(fit.params, params, atol=1e-4)
    assert_allclose(fit.latent_posterior, latent, atol=1e-4)
    assert abs(fit.params["x1"] - build_model(data, **options).fit().params["x1"]) > 0.05


def test_earlier_results_as_prior_are_eq_8():
    first = simulate_frame(2, 40)
    second = simulate_frame(3, 30)
    previous_fit = build_model(first, **PAPER, support=3, selection_support=1).fit()
    fit = build_model(second, prior=previous_fit, error_support="range").fit()
    assert_allclose(
        fit.params, solve_with_cvxpy(fit, second, previous_fit.posterior.to_numpy())[0], atol=1e-4
    )


def test_the_range_rule_gives_the_papers_supports(frame):
    fit = build_model(frame, **PAPER).fit()
    y = frame["y"].dropna()
    span = y.max() - y.min()
    n1 = len(y)
    n0 = len(frame) - len(y)
    assert_allclose(fit.error_support, np.array([-3, 0, 3]) * span / np.sqrt(12))
    assert_allclose(fit.selection_error_support, fit.error_support * (n0 + n1) / n1)
    assert_allclose(fit.latent_support, np.linspace(y.min() - span * n0 / n1, y.min(), 5))
    assert_allclose(fit.support[0][1:], -fit.support[4][1:])
    assert_allclose(fit.params, solve_with_cvxpy(fit, frame)[0], atol=2e-3)
    assert_allclose(build_model(frame, estimator="latent").fit().selection_params, fit.selection_params)


def test_the_default_does_not_bias_a_binary_outcome():
    data = simulate_frame(1, 5000).eval("t = 1 * (x2 > 0)")
    uniform_draws = np.random.default_rng(0).random(len(data))
    data["y"] = (1.0 * (uniform_draws < 0.15 + 0.7 * data["t"])).where(data["d"] == 1)
    difference = data.groupby("t")["y"].mean().diff().iloc[1]
    assert abs(build_model(data, "y ~ t", estimator="latent").fit().params["t"] - difference) < 0.002
    assert build_model(data, "y ~ t", **PAPER).fit().params["t"] < difference - 0.1


@pytest.mark.parametrize("cov_type", ["asymptotic", "HC1", "jackknife"])
def test_inequalities_do_not_narrow_the_second_equation(frame, cov_type):
    fit = build_model(frame, estimator="latent").fit(cov_type=cov_type)
    assert_allclose(fit.selection_bse, fit.support[3:].std(axis=1, ddof=0), rtol=0.01)


def refit_without_each_row(fit):
    definition = fit.model.definition
    steps = [stored.step for stored in fit.get_chain_state().stored_samples]
    return Replay(definition.estimator, definition.spec, steps)(1 - np.eye(int(fit.nobs)), None)


def test_the_jackknife_is_that_of_a_loop():
    fit = build_model(simulate_frame(1, 400), estimator="latent").fit(cov_type="jackknife")
    deleted_estimates = refit_without_each_row(fit)
    assert (np.abs(fit.sampling_bse - deleted_estimates.std(axis=0) * 399**0.5) < 1e-3 * fit.bse).all()


@pytest.mark.parametrize("constraints", [None, "x1 + x2 = 0.5"])
def test_discounted_chain_jackknife_matches_refits(constraints):
    samples = [simulate_frame(seed, 150) for seed in range(2)]
    first = build_model(samples[0], estimator="latent", constraints=constraints).fit()
    fit = first.update(samples[1], 0.7, cov_type="jackknife")
    deleted_estimates = refit_without_each_row(fit)
    assert_allclose(fit.sampling_bse[:3], deleted_estimates.std(axis=0)[:3] * 299**0.5, rtol=0.005)


@pytest.mark.parametrize("memory", [0.0, 0.6, 1.0])
def test_the_outcome_equation_is_gme_on_the_selected_rows(frame, memory):
    fit = build_model(frame, estimator="latent").fit()
    regression = GME.from_formula(
        OUTCOME, frame, support=fit.support[:3], error_support=fit.error_support
    ).fit()
    assert_allclose(fit.outcome_params, regression.params, rtol=1e-9)
    regression = GME.from_formula(OUTCOME, frame).fit()
    assert_allclose([fit.outcome_params, fit.outcome_bse], [regression.params, regression.bse], rtol=1e-9)
    assert "corrects no selection bias" in str(fit.summary())
    options = {"support": 4, "error_support": 9}
    fit = build_model(frame, estimator="latent", **options).fit()
    regression = GME.from_formula(OUTCOME, frame, **options).fit()
    for seed in (2, 3):
        fit, regression = (
            previous.update(simulate_frame(seed, 50), memory) for previous in (fit, regression)
        )
    assert_allclose([fit.outcome_params, fit.outcome_bse], [regression.params, regression.bse], rtol=1e-9)


def test_the_default_errors_hold_data_that_the_papers_rule_cannot(frame):
    data = frame.assign(y=frame["y"] + 100)
    fit = build_model(data, "y ~ 0 + x1", estimator="latent").fit()
    assert fit.resid.abs().max() < fit.error_support.max()
    with pytest.raises(InfeasibleError):
        build_model(data, "y ~ 0 + x1", estimator="latent", error_support="range").fit()


def test_rows_that_all_have_slack_leave_the_prior(frame):
    fit = build_model(frame.assign(y=frame["y"] + 100), estimator="latent").fit()
    assert_allclose(fit.selection_params, 0, atol=1e-9)
    assert_allclose(fit.latent, fit.latent_support.mean())
    assert (fit.selection_bse > 0.5).all()


def test_unavailable_quantities_raise(frame):
    fit = build_model(frame, estimator="latent").fit()
    for query in (
        lambda: fit.rho,
        lambda: fit.predict(which="prob"),
        lambda: fit.get_margeff("unselected"),
        fit.selection_test,
    ):
        with pytest.raises(GMEError, match="shares nothing"):
            query()
    with pytest.raises(GMEError, match="Only estimator='latent'"):
        _ = build_model(frame).fit().latent
    with pytest.raises(GMEError, match="belongs to estimator='latent'"):
        build_model(frame, latent_support=(-5, 0))
    with pytest.raises(InfeasibleError, match="latent_support"):
        build_model(frame, estimator="latent", latent_support=(-100, -99), selection_support=1).fit()
