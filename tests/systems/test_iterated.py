"""SystemGME(iterate=True), against the concentrated likelihood on the rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize

from gmeest import ConvergenceError, GMEError, SystemGME
from tests.support import reloaded
from tests.systems.classical import simulate_demand, simulate_frame

FORMULAS = {"a": "ya ~ x1", "b": "yb ~ x1 + x3", "c": "yc ~ x2 + x3"}
DATA = simulate_frame(40).assign(w=np.linspace(0.5, 3, 40))


def build_model(data=DATA, **options):
    return SystemGME.from_formula(FORMULAS, data, iterate=True, **options)


@pytest.mark.parametrize("weights", [None, "w"])
def test_wide_supports_give_maximum_likelihood(weights):
    results = build_model(support=1e5, weights=weights, constraints="a_x1 = b_x1").fit()
    scale = np.sqrt(DATA["w"].to_numpy() if weights else np.ones(40))[:, None]
    basis = linalg.null_space([[0, 1, 0, -1, 0, 0, 0, 0]])
    exog = linalg.block_diag(*np.split(results.model.exog * scale, [2, 5], axis=1)) @ basis

    def compute_products(params):
        residuals = (results.model.endog * scale).T - (exog @ params).reshape(3, -1)
        return residuals @ residuals.T

    params = optimize.minimize(
        lambda params: np.linalg.slogdet(compute_products(params))[1], np.zeros(7), jac="3-point", tol=1e-9
    ).x
    precision = np.kron(np.linalg.inv(compute_products(params) / (40 - 7 / 3)), np.eye(40))
    covariance = basis @ np.linalg.inv(exog.T @ precision @ exog) @ basis.T
    assert_allclose(results.params, basis @ params, atol=1e-6)
    assert_allclose(results.cov_params(), covariance, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("dropped", range(3))
def test_any_share_equation_may_be_left_out(dropped):
    data, formulas, restrictions, _ = simulate_demand(np.random.default_rng(0), goods=3)
    expected = SystemGME.from_formula(
        formulas, data, constraints=restrictions, support=1e3, iterate=True
    ).fit()
    del formulas[dropped]
    restrictions = [text for text in restrictions if f"w{dropped}_" not in text]
    actual = SystemGME.from_formula(formulas, data, constraints=restrictions, support=1e3, iterate=True).fit()
    assert_allclose(actual.params, expected.params[actual.params.index], atol=1e-7)
    assert_allclose(actual.bse, expected.bse[actual.params.index], rtol=1e-5)


def test_saved_chain_without_rows_ends_at_the_pooled_fit():
    first = reloaded(build_model(DATA[:20], constraints="a_x1 = b_x1").fit(), remove_data=True)
    actual = first.update(DATA[20:])
    expected = build_model(constraints="a_x1 = b_x1").fit()
    assert "iterated gls" in str(actual.summary())
    assert_allclose(actual.params, expected.params, rtol=1e-6)
    assert_allclose(actual.bse, expected.bse, rtol=1e-6)


def test_deletions_iterate_again_without_passing_over_the_rows(refitted_units):
    data = simulate_frame(300)
    results = build_model(data, constraints="a_x1 = b_x1").fit()
    dfbeta = results.get_influence().dfbeta
    assert not refitted_units
    row = np.linalg.norm(dfbeta / results.bse, axis=1).argmax()
    expected = build_model(data.drop(row), support=results.regularization).fit()
    assert_allclose(dfbeta.loc[row], results.params - expected.params, atol=1e-8)


def test_unbounded_likelihood_raises():
    with pytest.raises(ConvergenceError, match="likelihood has no maximum"):
        build_model(DATA[:4]).fit()


def test_conflicting_options_raise():
    with pytest.raises(GMEError, match="needs estimator='gls'"):
        build_model(estimator="stacked")
    with pytest.raises(GMEError, match="prior is a fit with iterate=False"):
        build_model(prior=SystemGME.from_formula(FORMULAS, DATA).fit())
