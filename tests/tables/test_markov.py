import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import gmeest
from gmeest import GMEError, GMEWarning, InfeasibleError, MarkovGCE
from tests.support import reloaded
from tests.tables.classical import compute_misplaced_share, fit_restricted_least_squares

STATES = ["work", "search", "retired"]
TRUTH = pd.DataFrame([[0.8, 0.15, 0.05], [0.4, 0.5, 0.1], [0, 0, 1]], STATES, STATES)


def simulate_panel(seed, transition=TRUTH, periods=12, start=(100, 800, 100)):
    rng = np.random.default_rng(seed)
    rows = [np.array(start)]
    for _ in range(periods - 1):
        rows.append(rng.multinomial(rows[-1], np.asarray(transition)).sum(axis=0))
    return pd.DataFrame(rows, pd.Index(range(2000, 2000 + periods), name="year"), STATES)


def simulate_districts(seed, count=40):
    rng = np.random.default_rng(seed)
    before = rng.multinomial(rng.integers(200, 900, count), rng.dirichlet([2, 2, 2], count))
    flows = rng.multinomial(before, [[0.9, 0.1], [0.3, 0.7], [0.5, 0.5]])
    names = [f"district {k}" for k in range(count)]
    return (
        pd.DataFrame(before, names, STATES),
        pd.DataFrame(flows.sum(axis=1), names, ["yes", "no"]),
        flows.sum(0),
    )


COUNTS = simulate_panel(0)


def fit_markov(shares=COUNTS, **options):
    return MarkovGCE(shares, **options).fit()


def test_noiseless_shares_recover_transition():
    shares = pd.DataFrame(
        [[0.1, 0.9, 0] @ np.linalg.matrix_power(TRUTH, t) for t in range(9)], columns=STATES
    )
    results = fit_markov(shares)
    assert_allclose(results.transition, TRUTH, atol=1e-5)
    assert_allclose(results.steady_state, [0, 0, 1], atol=1e-4)
    assert results.shrinkage.max() < 1e-4


def test_constant_shares_leave_the_prior_and_wide_intervals():
    results = fit_markov(np.tile([0.5, 0.3, 0.2], (10, 1)))
    assert_allclose(results.transition, results.prior, atol=0.01)
    assert (results.conf_int().diff(axis=1)[1] > 0.3).all()
    assert_allclose(results.steady_state, [0.5, 0.3, 0.2], atol=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"allowed": TRUTH > 0, "prior_weight": 1}, {"error_support": [-0.1, 0, 0.05, 0.1]}]
)
def test_equals_cvxpy(options):
    model = MarkovGCE(COUNTS, **options)
    assert_frame_equal(model.fit().transition, model.fit("cvxpy").transition, atol=1e-4)


def test_many_states_equal_cvxpy():
    counts = np.random.default_rng(0).multinomial(1000, np.full(18, 1 / 18), 20)
    model = MarkovGCE(counts)
    assert_frame_equal(model.fit().transition, model.fit("cvxpy").transition, atol=1e-4)


def test_error_support_is_the_textbook_program():
    import cvxpy as cp

    shares = (COUNTS / 1000).to_numpy()
    p = cp.Variable((3, 3))
    w = cp.Variable((33, 3))
    errors = cp.reshape(w @ np.array([-0.2, 0, 0.2]), (11, 3), order="C")
    constraints = [shares[1:] == shares[:-1] @ p + errors, cp.sum(p, axis=1) == 1, cp.sum(w, axis=1) == 1]
    cp.Problem(cp.Maximize(cp.sum(cp.entr(p)) + cp.sum(cp.entr(w))), constraints).solve(cp.CLARABEL)
    assert_allclose(fit_markov(error_support=0.2).transition, p.value, atol=1e-4)


def test_small_prior_weight_gives_weighted_least_squares():
    before, after, _ = simulate_districts(1)
    results = MarkovGCE.from_pairs(before, after, prior_weight=1e-4).fit()
    sizes = before.sum(axis=1).to_numpy()
    sqrt_sizes = np.sqrt(sizes)[:, None]
    expected = fit_restricted_least_squares(
        before.to_numpy() / sqrt_sizes, after.to_numpy() / sqrt_sizes * 1.0
    )
    assert_allclose(results.transition, expected, atol=1e-3)
    assert_allclose(results.flows.sum(axis=1), before.sum())


def test_beats_least_squares_on_careers():
    jobs = gmeest.datasets.load("careers").pivot(index="year", columns="nr", values="occupation")
    counts = jobs.apply(pd.Series.value_counts, axis=1)
    truth = pd.crosstab(jobs.to_numpy()[:-1].ravel(), jobs.to_numpy()[1:].ravel())
    shares = counts.to_numpy() / 545
    classical = counts[:-1].sum().to_numpy()[:, None] * fit_restricted_least_squares(shares[:-1], shares[1:])
    assert (
        compute_misplaced_share(fit_markov(counts).flows, truth)
        < compute_misplaced_share(classical, truth) / 2
    )


def test_intervals_cover():
    covered = []
    for seed in range(40):
        truth = 0.6 * np.eye(3) + 0.4 * np.random.default_rng(seed).dirichlet(np.ones(3), 3)
        low, high = fit_markov(simulate_panel(seed, truth)).conf_int().to_numpy().T
        covered += list((low <= truth.ravel()) & (truth.ravel() <= high))
        assert low.min() >= 0 and high.max() <= 1
    assert np.mean(covered) > 0.9


def test_standard_errors_of_precise_data_are_those_of_least_squares():
    before, after, _ = simulate_districts(5, 400)
    results = MarkovGCE.from_pairs(before, after).fit(local=False, aggregation_bias=False)
    sizes = before.sum(axis=1)
    regression = sm.WLS(after["yes"] / sizes, before.div(sizes, axis=0), weights=sizes).fit()
    assert_allclose(results.bse.iloc[::2], regression.bse, rtol=0.02)
    actual = results.t_test("search to yes = retired to yes")
    expected = regression.t_test("search = retired")
    assert_allclose(actual.tvalue, expected.tvalue.item(), rtol=0.02)


def simulate_contextual_districts(count=300):
    """Return districts whose voters of both groups say yes more often where the first group is large."""
    rng = np.random.default_rng(0)
    share = rng.beta(3, 3, count)
    before = rng.multinomial(500, np.column_stack([share, 1 - share]))
    rates = np.array([0.6, 0.4]) + 0.2 * (share[:, None] - 0.5) + rng.normal(0, 0.07, (count, 1))
    yes = rng.binomial(before, rates)
    return before, np.column_stack([yes.sum(axis=1), 500 - yes.sum(axis=1)]), yes.sum(0) / before.sum(0)


@pytest.mark.parametrize(
    "options", [{}, {"prior_weight": 1}, {"exog": np.sin(np.arange(300))}, {"closed_panel": True}]
)
def test_district_intervals_cover_under_aggregation_bias(options):
    before, after, expected = simulate_contextual_districts()
    model = MarkovGCE.from_pairs(before, after, **options)
    for aggregation_bias in (True, False):
        results = model.fit(local=False, aggregation_bias=aggregation_bias)
        lower, upper = results.conf_int().to_numpy()[::2].T
        assert ((lower < expected) & (expected < upper)).tolist() == [aggregation_bias] * 2
        assert ("allow for aggregation bias" in str(results.summary())) == aggregation_bias


def test_aggregation_bias_leaves_the_overall_rate_precise():
    before, after, _ = simulate_contextual_districts()
    results = MarkovGCE.from_pairs(before, after).fit(local=False)
    regression = sm.OLS(after[:, 0] / 500, before / 500).fit()
    weights = before.mean(axis=0) / 500
    actual = results.cov_params(np.kron(weights, [1, 0])[None]).item()
    assert actual == pytest.approx(weights @ regression.cov_params() @ weights, rel=0.02)


def test_chain_of_districts_has_the_pooled_standard_errors():
    before, after, _ = simulate_contextual_districts()
    first = MarkovGCE.from_pairs(before[:100], after[:100]).fit(local=False)
    first.remove_data()
    chain = MarkovGCE.from_pairs(before[100:], after[100:], prior=first).fit()
    assert_allclose(chain.bse, MarkovGCE.from_pairs(before, after).fit(local=False).bse, rtol=1e-5)


def test_boolean_states_are_labels():
    before, after, _ = simulate_contextual_districts(20)
    expected = MarkovGCE.from_pairs(before, after).fit(local=False).transition
    frames = pd.DataFrame(before, columns=[False, True]), pd.DataFrame(after[:, ::-1], columns=[True, False])
    assert_allclose(MarkovGCE.from_pairs(*frames).fit(local=False).transition, expected)


def test_forbidden_moves_and_priors_are_matched_by_label():
    results = fit_markov(allowed=(TRUTH > 0).iloc[::-1, [1, 2, 0]])
    assert results.transition.loc["retired"].tolist() == [0, 0, 1]
    assert "retired to work" not in results.params and results.bse["retired to retired"] == 0
    assert_allclose(
        fit_markov(prior=50 * TRUTH.iloc[::-1, ::-1], prior_weight=1e9).transition, TRUTH, atol=1e-4
    )
    assert_allclose(
        fit_markov(simulate_panel(1), prior=results, memory=0).prior, results.transition, atol=2e-4
    )


@pytest.mark.parametrize("options", [{}, {"allowed": TRUTH > 0, "prior_weight": 1}, {"prior": "uniform"}])
def test_chain_equals_pooled_fit(options):
    counts = COUNTS.mul(np.arange(1, 13), axis=0)
    options = options | {"entry_exit": False}
    chain = fit_markov(counts[:3], **options)
    pooled = fit_markov(counts, **options)
    for later in (counts[2:4].iloc[:, ::-1], counts[3:]):
        chain = fit_markov(later, prior=reloaded(chain, remove_data=True))
    assert_frame_equal(chain.transition, pooled.transition, atol=1e-6)
    assert_frame_equal(chain.conf_int(), pooled.conf_int(), atol=1e-6)
    assert_allclose(chain.information, [pooled.information[:3].sum(), *pooled.information[3:]], atol=1e-6)


def test_chain_raises_on_repeated_rows_only():
    first = fit_markov(COUNTS[:6])
    with pytest.raises(GMEError, match="Start shares at 2005"):
        fit_markov(COUNTS.iloc[:, ::-1], prior=first)
    assert fit_markov(COUNTS + 10, prior=first).nobs == 11


def test_chain_rescales_units_and_applies_memory():
    first = fit_markov(COUNTS[:6])
    pooled = fit_markov()
    assert_frame_equal(fit_markov(COUNTS[5:] / 10, prior=first).transition, pooled.transition, atol=1e-6)
    # Rows seen twice at half the weight are rows seen once.
    halved = fit_markov(
        COUNTS[5:], prior=fit_markov(COUNTS[:6].reset_index(drop=True), prior=first), memory=0.5
    )
    assert_frame_equal(halved.transition, pooled.transition, atol=1e-6)
    with pytest.raises(GMEError, match="memory=0"):
        fit_markov(prior=first, error_support=1)


def test_counts_shares_and_row_order_agree():
    expected = fit_markov().transition
    dates = pd.date_range("2000", periods=12, freq="MS")
    for shares in (
        COUNTS / 1000,
        COUNTS[::-1],
        COUNTS.convert_dtypes(),
        COUNTS.rename(index=str)[::-1],
        COUNTS.rename(index="{}-06-30".format)[::-1],
        COUNTS.set_axis(dates).sample(frac=1, random_state=0),
        COUNTS.set_axis([f"wave {k}" for k in range(1, 13)]),
        COUNTS.set_axis(["spring", "summer", "autumn", *"ihgfedcba"]),
        pl.from_pandas(COUNTS[::-1].reset_index()),
    ):
        assert_frame_equal(fit_markov(shares).transition, expected)


def test_missing_period_gives_a_two_step_pair():
    results = fit_markov(COUNTS.drop(2005))
    assert results.nobs == 10
    assert_allclose(
        results.fittedvalues.loc[2006], COUNTS.loc[2004] / 1000 @ results.transition @ results.transition
    )
    assert_frame_equal(fit_markov(COUNTS.drop(2005).reindex(COUNTS.index)).transition, results.transition)
    with pytest.warns(GMEWarning, match="row 2005.*fillna"):
        assert fit_markov(COUNTS.assign(work=COUNTS["work"].drop(2005))).n_dropped == 1
    assert fit_markov(COUNTS.drop(2005), error_support=1).nobs == 9


MONTHS, QUARTERS = (pd.period_range("2000-10", periods=12, freq=step) for step in "MQ")


@pytest.mark.parametrize(
    "periods",
    [
        *(MONTHS.strftime(form) for form in ("%b %Y", "%B-%Y", "%Y %b", "%Y-%B", "%Y-%m", "%Y-%m-15")),
        *(QUARTERS.strftime(form) for form in ("Q%q %Y", "%Y-Q%q")),
        *(MONTHS.strftime(form).astype(int) for form in ("%Y%m", "%Y%m01")),
        [f"{month.year}m{month.month}" for month in MONTHS],
        QUARTERS.strftime("%Y%q").astype(int),
        pd.CategoricalIndex(COUNTS.index),
    ],
)
def test_period_formats_give_order_and_spacing(periods):
    shares = COUNTS.set_axis(periods).drop(periods[5]).sort_index()
    assert_frame_equal(fit_markov(shares).transition, fit_markov(COUNTS.drop(2005)).transition)


@pytest.mark.parametrize("years", [[1990, 2000, 2006, 2012, 2018], [1990, 1996, 1999, 2005, 2017, 2023]])
def test_uneven_steps_are_powers_of_one_matrix(years):
    annual = np.array([[0.97, 0.03, 0], [0, 0.98, 0.02], [0.005, 0, 0.995]])
    areas = pd.DataFrame(
        [[6e5, 3e5, 1e5] @ np.linalg.matrix_power(annual, year - 1990) for year in years], years, STATES
    )
    results = fit_markov(areas)
    assert_allclose(results.transition, np.linalg.matrix_power(annual, 6), atol=2e-3)
    assert results.predict().index.tolist() == [years[-1] + 6]
    assert "Step length:" in str(results.summary())


def test_chain_keeps_its_step_length():
    counts = COUNTS.drop([2007, 2009, 2010])
    chain = fit_markov(counts.loc[2006:], prior=reloaded(fit_markov(counts.loc[:2006]), remove_data=True))
    assert_frame_equal(chain.conf_int(), fit_markov(counts).conf_int(), atol=1e-5)


def test_text_periods_keep_the_order_of_the_rows():
    seasons = [
        f"{year} {season}"
        for year in (2019, 2020, 2021)
        for season in ("winter", "spring", "summer", "autumn")
    ]
    for labels in (seasons, MONTHS.strftime("%b-%y")):
        assert_frame_equal(fit_markov(COUNTS.set_axis(labels)).transition, fit_markov().transition)


def test_moves_and_starts_in_other_forms_are_matched_by_label():
    prior = TRUTH + 0.1
    results = fit_markov(prior=prior)
    for form in (prior.to_dict("index"), pl.from_pandas(prior.iloc[::-1, ::-1].reset_index())):
        assert_allclose(fit_markov(prior=form).transition, results.transition)
    assert_allclose(results.predict(pl.from_pandas(COUNTS.iloc[:, ::-1])), COUNTS @ results.transition)


def test_forecasts_and_the_steady_state():
    results = fit_markov()
    forecast = results.predict(steps=3)
    transition = results.transition.to_numpy()
    assert forecast.index.tolist() == [2012, 2013, 2014]
    assert_allclose(forecast.loc[2014], COUNTS.loc[2011] @ np.linalg.matrix_power(transition, 3))
    assert_allclose(results.predict({"retired": 0, "search": 1, "work": 0}), transition[[1]])
    assert_allclose(results.predict(COUNTS.iloc[:, ::-1], steps=2), COUNTS @ transition @ transition)
    assert_allclose(results.steady_state @ transition, results.steady_state, atol=1e-12)
    assert_allclose(results.fittedvalues + results.resid, COUNTS[1:] / 1000)
    quarters = fit_markov(COUNTS.set_axis(pd.period_range("2000Q1", periods=12, freq="Q"))).predict()
    assert quarters.index[0] == pd.Period("2003Q1")


def test_entropy_and_information():
    results = fit_markov()
    assert_allclose(results.normalized_entropy, stats.entropy(results.transition, axis=1) / np.log(3))
    assert results.information.sum() == pytest.approx(
        stats.entropy(results.transition, results.prior, axis=1).mean()
    )
    assert results.information.index[0] == "2001"


def test_local_flows_meet_every_district():
    before, after, truth = simulate_districts(2)
    results = MarkovGCE.from_pairs(before, after[::-1]).fit()
    assert_allclose(results.local_flows.sum(axis=1).unstack().loc[before.index, STATES], before, atol=1e-6)
    assert_allclose(results.local_flows.groupby(level=0).sum().loc[after.index], after, atol=1e-6)
    assert compute_misplaced_share(results.flows, truth) < 0.03
    assert "no standard errors" in " ".join(str(results.summary()).split())
    probabilities = (truth / truth.sum(axis=1, keepdims=True)).ravel()
    assert (results.bounds["lower"] <= probabilities).all() and (
        probabilities <= results.bounds["upper"]
    ).all()
    assert results.conf_int().isna().all(axis=None)
    with pytest.raises(GMEError, match="no standard errors"):
        results.t_test("work to yes = 0.9")


def test_infeasible_shares_are_reported():
    with pytest.raises(InfeasibleError, match=r"shares of '\w+' in 20\d\d.* error_support"):
        fit_markov(error_support=1e-4)
    with pytest.raises(InfeasibleError, match="No move from 'retired'"):
        fit_markov(allowed=TRUTH.mask(TRUTH == 1, 0) > 0)
    falling = COUNTS.mask(COUNTS.loc[2006, "retired"] == COUNTS, 10)
    with pytest.raises(InfeasibleError, match="In row 2006"):
        MarkovGCE(falling, allowed=TRUTH > 0, entry_exit=False).fit(local=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shares": COUNTS.assign(Total=1000)}, "includes 'Total'"),
        ({"shares": COUNTS.reset_index()}, "column 'year'.*index"),
        ({"shares": COUNTS.reset_index(drop=True)[::-1]}, "sort_index"),
        ({"shares": COUNTS.iloc[[0, 1, 1]]}, "2001 more than once"),
        ({"shares": COUNTS.assign(N=1000)}, "'N', which is the sum"),
        ({"shares": COUNTS.rename_axis("Jahr").reset_index()}, "column 'Jahr'.*index"),
        ({"shares": (COUNTS / 10).assign(n=1000)}, "other than 'n' sum to 100"),
        ({"shares": COUNTS.T}, "pass shares.T"),
        ({"shares": COUNTS.set_axis(MONTHS.strftime("01/%m/%Y")).sort_index()}, "order of time"),
        ({"shares": COUNTS.set_axis(MONTHS.strftime("%b-%y")).sort_index()}, "order of time"),
        ({"shares": COUNTS.set_axis([f"wave {k}" for k in range(1, 13)]).sort_index()}, "order of time"),
        ({"shares": COUNTS[["work", "search"]] / 1000}, "entry_exit=True, or add a column"),
        ({"shares": COUNTS[:4].set_axis(["Q3", "Q4", "Q1", "Q2"])}, "order of time"),
        ({"prior": pl.from_pandas(TRUTH)}, "column that names the origins"),
        ({"memory": 2}, "from 0 to 1"),
        ({"shares": COUNTS[:1]}, "at least two periods"),
        ({"shares": COUNTS - 100}, "not negative"),
        ({"shares": np.ones((5, 55))}, "limited to 3,000 moves"),
        ({"prior": TRUTH.rename(columns={"work": "wrok"})}, "Did you mean 'work'"),
        ({"prior": np.eye(2)}, r"\(3, 3\), not \(2, 2\)"),
        ({"prior_weight": 0}, "positive"),
        ({"error_support": (0.1, 0.2)}, "both sides of zero"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(GMEError, match=message):
        fit_markov(**options)


def test_misaligned_districts_raise():
    before, after, _ = simulate_districts(3)
    with pytest.raises(GMEError, match="lacks the label 'district 0'"):
        MarkovGCE.from_pairs(before, after[1:])
    with pytest.raises(GMEError, match="unclear which rows"):
        MarkovGCE.from_pairs(before.reset_index(drop=True).sort_values("work"), after.reset_index(drop=True))


def test_plot():
    results = fit_markov(allowed=TRUTH > 0)
    assert_allclose(results.plot().axes[0].images[0].get_array().filled(0), results.transition)
