"""Covariates, regions, entry and exit, constraints and closed panels in `MarkovGCE`."""

import io

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.linalg import fractional_matrix_power
from scipy.special import softmax
from statsmodels.iolib.summary2 import summary_col

from gmeest import GMEError, InfeasibleError, MarkovGCE
from gmeest.entropy.tables.transition_maps import compute_marginal_effects, expand_logit, raise_to_power
from tests.support import reloaded

STATES = ["small", "large", "exit"]
TRUTH = np.array([[0.85, 0.07, 0.08], [0.05, 0.92, 0.03], [0, 0, 1]])
ALLOWED = pd.DataFrame(TRUTH > 0, STATES, STATES)


def simulate_counts(matrices, start=(20_000, 5000, 0), seed=0):
    """Return the counts, and the realised average transition."""
    rng = np.random.default_rng(seed)
    path = [np.array(start)]
    flows = 0
    for matrix in matrices:
        moves = rng.multinomial(path[-1], matrix)
        flows += moves
        path.append(moves.sum(axis=0))
    index = pd.Index(range(2000, 2000 + len(path)), name="year")
    return pd.DataFrame(path, index, STATES[: len(start)]), flows / flows.sum(axis=1, keepdims=True)


def build_matrix(price):
    """A higher price lowers the small farms' odds of exit."""
    return np.vstack([softmax(np.log(TRUTH[0]) - [0, 0, 0.4 * price]), TRUTH[1:]])


COUNTS = simulate_counts([TRUTH] * 12)[0]
PRICES = pd.DataFrame({"price": np.sin(np.arange(13.0))}, COUNTS.index)


@pytest.fixture(scope="module")
def regional_data():
    rng = np.random.default_rng(1)
    counts = {}
    exog = {}
    for seed, region in enumerate("abcdef"):
        exog[region] = pd.DataFrame(rng.normal(size=(9, 2)), COUNTS.index[:9], ["price", "noise"])
        start = (*rng.integers(5000, 50_000, 2), 0)
        counts[region] = simulate_counts(map(build_matrix, exog[region]["price"][1:]), start, seed)[0]
    return pd.concat(counts, names=["region"]), pd.concat(exog, names=["region"])


def test_covariate_effects_are_recovered(regional_data):
    counts, exog = regional_data
    results = MarkovGCE(counts.sample(frac=1, random_state=0), exog=exog.swaplevel(), allowed=ALLOWED).fit()
    assert_allclose(results.predict_transition({"noise": 0, "price": 1}), build_matrix(1), atol=0.01)
    assert_allclose(results.predict_transition([50, 0]).sum(axis=1), 1)
    assert (results.exog_tests["pvalue"] < 0.05).tolist() == [True, False]

    exposure = counts.groupby("region").shift()["small"].dropna()
    rows = exog.loc[exposure.index]

    def compute_average(shift):
        matrices = [
            results.predict_transition(row.add([shift, 0])).loc["small"] for _, row in rows.iterrows()
        ]
        return np.average(matrices, axis=0, weights=exposure)

    assert_allclose(results.transition.loc["small"], compute_average(0))
    effects = results.get_margeff()
    assert_allclose(effects.params[:3], (compute_average(1e-6) - compute_average(0)) / 1e-6, atol=1e-7)
    slopes = [(build_matrix(price + 1e-6) - build_matrix(price))[0, 2] / 1e-6 for price in rows["price"]]
    lower, upper = effects.conf_int().loc["price: small to exit"]
    assert lower < np.average(slopes, weights=exposure) < upper < 0
    forecast = results.predict(steps=2, exog={"price": [1, -1], "noise": [0, 0]})
    matrices = [results.predict_transition([price, 0]) for price in (1, -1)]
    assert_allclose(forecast.loc[("c", 2)], counts.loc[("c", 2008)] @ matrices[0] @ matrices[1])


def test_logit_jacobians_match_finite_differences():
    rng = np.random.default_rng(0)
    exog = rng.normal(size=(5, 2))
    weights = rng.dirichlet(np.ones(5), 2).T
    params = np.r_[rng.dirichlet(np.ones(3), 2).ravel(), rng.normal(size=12)]
    step = 1e-7 * np.r_[1, -1, 0, 1, 1, -2, rng.normal(size=12)]

    def evaluate(params):
        effects = params[6:].reshape(2, 3, 2)
        logit = expand_logit(params[:6].reshape(2, 3), effects, exog, weights)
        return logit[:2], compute_marginal_effects(logit, effects, weights)

    for (values, jacobian), (shifted, _) in zip(evaluate(params), evaluate(params + step), strict=True):
        assert_allclose(jacobian @ step, shifted - values, atol=1e-11)


@pytest.mark.parametrize("exponent", [0.5, 5 / 3, 3.0])
def test_matrix_power_matches_scipy(exponent):
    direction = np.random.default_rng(0).normal(size=(3, 3))
    power, derivative = raise_to_power(TRUTH, exponent)
    assert_allclose(power, fractional_matrix_power(TRUTH, exponent), atol=1e-12)
    expected = (fractional_matrix_power(TRUTH + 1e-7 * direction, exponent) - power) / 1e-7
    assert_allclose(np.tensordot(derivative, direction, 2), expected.real, atol=1e-5)


def test_regions_are_paired_separately(regional_data):
    counts = regional_data[0]
    before = counts.groupby("region").shift().dropna()
    expected = MarkovGCE.from_pairs(before, counts.loc[before.index], prior="persistent").fit()
    results = MarkovGCE(counts).fit()
    assert_frame_equal(results.transition, expected.transition)
    assert results.resid.index.equals(before.index)
    by_year = MarkovGCE(counts, exog=PRICES["price"], allowed=ALLOWED).fit()
    by_row = MarkovGCE(counts, exog=np.tile(PRICES["price"][:9], 6), allowed=ALLOWED).fit()
    assert_frame_equal(by_year.transition, by_row.transition)
    with pytest.raises(GMEError, match="swaplevel"):
        MarkovGCE(counts.swaplevel())


def test_entry_exit_recovers_falling_totals():
    active = COUNTS.drop(columns="exit")
    with pytest.raises(GMEError, match=r"ranges from .* to 25000.*entry_exit=True"):
        MarkovGCE(active)
    results = MarkovGCE(active, entry_exit=True, allowed=ALLOWED.iloc[:2, :2]).fit()
    lower, upper = results.conf_int().loc["small to outside"]
    assert lower < 0.08 < upper
    expected = COUNTS.iloc[-1] @ np.linalg.matrix_power(TRUTH, 5)
    assert_allclose(results.predict(steps=5).iloc[-1, :2], expected[:2], rtol=0.05)
    chain = MarkovGCE(active.loc[2006:], prior=reloaded(MarkovGCE(active.loc[:2006], entry_exit=True).fit()))
    assert_frame_equal(chain.fit().transition, results.transition, atol=1e-6)


def test_districts_with_unequal_totals_gain_an_exit():
    rng = np.random.default_rng(0)
    adults = pd.DataFrame(rng.integers(100, 2000, (80, 2)), columns=["young", "old"])
    truth = np.array([[0.32, 0.08, 0.6], [0.24, 0.56, 0.2]])
    votes = pd.DataFrame(adults.to_numpy() @ truth[:, :2], columns=["yes", "no"])
    with pytest.raises(GMEError, match="enter and exit"):
        MarkovGCE.from_pairs(adults, votes)
    transition = MarkovGCE.from_pairs(adults, votes, entry_exit=True).fit().transition
    assert transition.columns.tolist() == ["yes", "no", "exit"]
    assert_allclose(transition, truth, atol=1e-3)


def test_duncan_davis_bounds():
    results = MarkovGCE.from_pairs([[80, 20], [30, 70]], [[60, 40], [50, 50]]).fit()
    assert_allclose(results.bounds.loc["0 to 0"], [(40 + 0) / 110, (60 + 30) / 110])


def test_constraints_match_cvxpy():
    texts = ["small to large = 2 * large to small", "large to exit >= 0.06", "small to exit <= 0.9"]
    results = MarkovGCE(COUNTS, constraints=texts, error_support=0.2).fit()
    shares = (COUNTS / 25_000).to_numpy()
    p = cp.Variable((3, 3))
    w = cp.Variable((36, 3))
    errors = cp.reshape(w @ np.array([-0.2, 0, 0.2]), (12, 3), order="C")
    constraints = [shares[1:] == shares[:-1] @ p + errors, p.sum(axis=1) == 1, w.sum(axis=1) == 1]
    constraints += [p[0, 1] == 2 * p[1, 0], p[1, 2] >= 0.06]
    cp.Problem(cp.Maximize(cp.sum(cp.entr(p)) + cp.sum(cp.entr(w))), constraints).solve(cp.CLARABEL)
    assert_allclose(results.transition, p.value, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"exog": PRICES}, {"closed_panel": True}, {"exog": PRICES, "closed_panel": True}]
)
def test_constraints_hold_with_other_options(options):
    constraints = "small to large = 0.07, large to exit >= 0.035"
    results = MarkovGCE(COUNTS.drop(2004), allowed=ALLOWED, constraints=constraints, **options).fit()
    assert results.params["small to large"] == pytest.approx(0.07)
    assert results.bse["small to large"] == 0
    assert results.params["large to exit"] >= 0.035 - 1e-9
    assert_allclose(results.transition, TRUTH, atol=0.02)
    assert str(reloaded(results).summary()) == str(results.summary())


def test_chain_inherits_constraints():
    first = MarkovGCE(COUNTS.loc[:2006], constraints="small to large = 0.1").fit()
    assert MarkovGCE(COUNTS.loc[2006:], prior=reloaded(first)).fit().params[
        "small to large"
    ] == pytest.approx(0.1)


@pytest.mark.parametrize("mobility", [0.005, 0.2])
def test_closed_panel_recovers_mobility_from_stationary_counts(mobility):
    matrix = (1 - 2 * mobility) * np.eye(2) + mobility
    counts = simulate_counts([matrix] * 60, (500, 500))[0]
    results = MarkovGCE(counts, closed_panel=True).fit()
    assert results.params["small to large"] == pytest.approx(mobility, rel=0.4)
    lower, upper = results.conf_int().loc["small to large"]
    assert lower < mobility < upper < 3 * mobility


def test_shrinkage_is_the_sensitivity_to_the_prior():
    counts = np.array([[174, 174, 170, 173, 172, 172, 174], [421, 421, 425, 422, 423, 423, 421]]).T
    sticky, uniform = (
        MarkovGCE(counts, prior=prior).fit().params for prior in (0.99 * np.eye(2) + 0.005, "uniform")
    )
    shrinkage = MarkovGCE(counts).fit().shrinkage
    assert_allclose(shrinkage, np.minimum((sticky - uniform).abs() / 0.495, 1))
    assert shrinkage.min() > 0.5


def test_trend_is_detected_and_intervals_cover_the_average():
    rejection_rates = []
    for slope in (0, 1.5):
        is_covered = []
        is_rejected = []
        for seed in range(15):
            counts, truth = simulate_counts(map(build_matrix, np.linspace(slope, -slope, 25)), seed=seed)
            results = MarkovGCE(counts, allowed=ALLOWED).fit()
            lower, upper = results.conf_int().to_numpy()[:6].T
            is_covered.append((lower <= truth[:2].ravel()) & (truth[:2].ravel() <= upper))
            is_rejected.append(results.constancy_test["pvalue"] < 0.05)
        assert np.mean(is_covered) >= 0.85
        rejection_rates.append(np.mean(is_rejected))
    assert rejection_rates[0] < 0.1 < rejection_rates[1]


def test_summary_col_and_fit_plot(regional_data):
    results = MarkovGCE(COUNTS).fit()
    assert f"{results.params['small to exit']:.4f}" in str(summary_col([results, results]))
    fitted_line, observed_points = results.plot_fit().axes[0].lines[:2]
    assert_allclose(fitted_line.get_ydata(), results.fittedvalues["small"])
    assert_allclose(observed_points.get_ydata(), COUNTS["small"][1:] / 25_000)
    MarkovGCE(regional_data[0]).fit().plot_fit().savefig(io.BytesIO(), format="png", dpi=30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exog": PRICES.drop(2003)}, "lacks the row 2003"),
        ({"exog": PRICES.shift(2)}, "'price' is nan in row 2001"),
        ({"exog": PRICES.assign(const=1)}, "'const' is constant"),
        ({"exog": np.ones(5)}, "one row for each of the data's 13"),
        ({"exog": PRICES, "error_support": 1}, "need normal errors"),
        ({"shares": COUNTS / 25_000, "closed_panel": True}, "needs counts"),
        ({"shares": COUNTS + np.eye(13, 3), "closed_panel": True}, "changes from 25001 to 25000"),
        ({"pool_size": 1e6}, "needs entry_exit=True"),
        ({"entry_exit": True, "pool_size": 10}, "at least the largest total, 25000"),
        ({"constraints": "small to big = 0"}, "Unknown"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(GMEError, match=message):
        MarkovGCE(**{"shares": COUNTS} | options)


def test_incompatible_requests_raise():
    with pytest.raises(InfeasibleError, match=r"small to large >= 0\.7.*small to exit >= 0\.4"):
        MarkovGCE(
            COUNTS, constraints="small to large >= 0.7, small to exit >= 0.4, large to exit = 0.1"
        ).fit()
    with pytest.raises(GMEError, match="under closed_panel"):
        MarkovGCE(COUNTS.loc[2003:], prior=MarkovGCE(COUNTS.loc[:2003], closed_panel=True).fit())
    with pytest.raises(GMEError, match="local=False"):
        MarkovGCE(COUNTS, exog=PRICES).fit(local=True)
