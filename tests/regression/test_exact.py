"""`error_support=0`: pure inverse problems."""

import io

import cvxpy as cp
import numpy as np
import pytest

import gmeest
from gmeest import GCE, GME, GMEError, InfeasibleError

RNG = np.random.default_rng(5)
EXOG = RNG.normal(size=(4, 6))
TRUTH = RNG.uniform(-1, 1, 6)
ENDOG = EXOG @ TRUTH
POINTS = np.linspace(-2, 2, 5)


def maximize_entropy(exog, endog):
    probabilities = cp.Variable((exog.shape[1], len(POINTS)))
    constraints = [cp.sum(probabilities, axis=1) == 1, exog @ probabilities @ POINTS == endog]
    cp.Problem(cp.Maximize(cp.sum(cp.entr(probabilities))), constraints).solve()
    return probabilities.value @ POINTS


@pytest.mark.parametrize("method", ["dual", "cvxpy"])
def test_fit_solves_the_pure_inverse_problem(method):
    results = GME(ENDOG, EXOG, (-2, 2), 0).fit(method)
    np.testing.assert_allclose(results.params, maximize_entropy(EXOG, ENDOG), atol=1e-4)
    np.testing.assert_allclose(results.resid, 0, atol=1e-7)
    assert (results.df_resid, results.scale, results.error_support) == (0, 0, 0)
    assert "0, exact" in str(results.summary())


def test_normal_priors_give_the_conditional_normal():
    results = GCE(ENDOG, EXOG, error_support=0, prior_mean=0, prior_sd=2).fit()
    inverse = np.linalg.pinv(EXOG)
    np.testing.assert_allclose(results.params, inverse @ ENDOG, atol=1e-6)
    np.testing.assert_allclose(results.cov_params(), 4 * (np.eye(6) - inverse @ EXOG), atol=1e-5)


@pytest.mark.parametrize("row_count", [1, 4, 6, 40])
def test_automatic_supports_hold_any_consistent_rows(row_count):
    exog = np.column_stack([np.ones(row_count), np.random.default_rng(1).normal(size=(row_count, 5))])
    results = GME(exog @ (1000 * TRUTH), exog, error_support=0).fit()
    np.testing.assert_allclose(results.resid, 0, atol=1e-6)
    if row_count >= 6:
        np.testing.assert_allclose(results.params, 1000 * TRUTH)
        np.testing.assert_allclose(results.bse, 0, atol=1e-6)


def test_saved_fit_updates_to_the_pooled_fit():
    file = io.BytesIO()
    GME(ENDOG[:2], EXOG[:2], (-2, 2), 0, constraints="x1 >= -2").fit().save(file)
    file.seek(0)
    results = gmeest.load(file).update((ENDOG[2:], EXOG[2:]))
    np.testing.assert_allclose(results.params, maximize_entropy(EXOG, ENDOG), atol=1e-4)


def test_regularization_fits_other_rows_exactly():
    regularization = GME(ENDOG[:2], EXOG[:2], (-2, 2), 0).fit().regularization
    results = GME(ENDOG[1:], EXOG[1:], regularization).fit()
    np.testing.assert_allclose(results.params, maximize_entropy(EXOG[1:], ENDOG[1:]), atol=1e-4)


def test_contributions_remove_each_row():
    table = GME(ENDOG, EXOG, (-2, 2), 0).fit().contributions()
    expected = GME(ENDOG[1:], EXOG[1:], (-2, 2), 0).fit().signal_entropy
    assert len(table) == 4
    assert table.loc["row 0", "entropy_without"] == pytest.approx(expected)


@pytest.mark.parametrize("support", [None, (-2, 2)])
def test_inconsistent_rows_are_named(support):
    with pytest.raises(InfeasibleError, match=r"row 0.*row 4"):
        GME(np.append(ENDOG, ENDOG[0] + 1), np.vstack([EXOG, EXOG[0]]), support, 0).fit()


def test_options_for_errors_raise():
    with pytest.raises(GMEError, match="noise_weight"):
        GME(ENDOG, EXOG, error_support=0, noise_weight=0.3)
    with pytest.raises(GMEError, match="HC1"):
        GME(ENDOG, EXOG, error_support=0).fit(cov_type="HC1")


@pytest.mark.parametrize("memory", [0.0, 0.7])
def test_chain_has_the_covariance_of_successive_projections(memory):
    """Under normal priors each sample projects its prior mean, which is an average of earlier estimates."""
    results = None
    prior_mean = np.zeros(6)
    prior_error = 2 * np.eye(6)
    for exog in np.random.default_rng(0).normal(size=(6, 2, 6)):
        if results is None:
            results = GCE(exog @ TRUTH, exog, error_support=0, prior_mean=0, prior_sd=2).fit()
        else:
            results = results.update((exog @ TRUTH, exog), memory)
        projection = np.eye(6) - np.linalg.pinv(exog) @ exog
        params = TRUTH + projection @ (prior_mean - TRUTH)
        error = projection @ prior_error
        np.testing.assert_allclose(results.params, params, atol=1e-4)
        np.testing.assert_allclose(results.cov_params(), error @ error.T, atol=1e-4)
        prior_mean = memory * prior_mean + (1 - memory) * params
        prior_error = memory * prior_error + (1 - memory) * error


def test_automatic_memory_raises():
    results = GME(ENDOG[:2], EXOG[:2], (-2, 2), 0).fit()
    with pytest.raises(GMEError, match="error_support=0"):
        results.update((ENDOG[2:], EXOG[2:]), "auto")
