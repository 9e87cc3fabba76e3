"""memory="auto": coefficients that follow random walks."""

from contextlib import nullcontext
from functools import partial

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import gmeest
from gmeest import GME, GMEError, GMEWarning
from gmeest.sequential import random_walk
from gmeest.sequential.history import MAX_SAMPLE_LOSSES
from tests.saved_files import SAVED_DIRECTORY
from tests.support import reloaded

FORMULA = "y ~ x1 + x2"
TIMES = np.array([0, 1, 2, 5, 6, 7, 12, 13])
learn = partial(gmeest.learn, memory="auto")


def simulate_waves(slopes, times=TIMES, size=60, seed=2):
    """``slopes`` are those of x1 in each wave."""
    rng = np.random.default_rng(seed)
    x1, x2, errors = rng.normal(size=(3, size * len(times)))
    outcome = 1 + np.repeat(slopes * np.ones(len(times)), size) * x1 - x2 / 2 + errors
    rows = np.arange(len(outcome))
    return pd.DataFrame({"y": outcome, "x1": x1, "x2": x2, "t": np.repeat(times, size), "unit": rows % size})


STABLE = simulate_waves(1.0)
TREND = simulate_waves(TIMES / 6)
PATH = learn(FORMULA, TREND, by="t")


def format_summary(path):
    return " ".join(str(path.summary()).split())


def test_intercept_only_path_matches_dense_model_averaging():
    data = simulate_waves(0.0).assign(y=lambda rows: rows["y"] + rows["t"] / 8)
    path = learn("y ~ 1", data, by="t")
    means = data.groupby("t")["y"].mean().to_numpy()
    variance = data.groupby("t")["y"].var().mean() / 60
    walk = np.minimum.outer(TIMES, TIMES) / np.diff(TIMES).mean()
    weights, components = random_walk._build_priors(len(TIMES))
    log_weights, estimates, variances = [], [], []
    for ratio, prior in zip(random_walk.RATIO_GRID, weights @ components, strict=True):
        signal = 1e4 + ratio * variance * walk
        total = signal + variance * np.eye(len(TIMES))
        log_weights.append(np.log(prior) + stats.multivariate_normal(cov=total).logpdf(means))
        estimates.append(signal @ np.linalg.solve(total, means))
        variances.append(variance * np.diag(np.linalg.solve(total, signal)))
    probabilities = np.exp(log_weights - np.max(log_weights))
    probabilities /= probabilities.sum()
    expected = probabilities @ estimates
    expected_sd = np.sqrt(probabilities @ (variances + (estimates - expected) ** 2))
    assert_allclose(path.params["Intercept"].iloc[-1], expected[-1], atol=1e-3)
    assert_allclose(path.bse["Intercept"].iloc[-1], expected_sd[-1], rtol=0.05)
    assert_allclose(path.drift["probability"], 1 - probabilities[0], atol=1e-4)
    assert_allclose(path.smooth().params["Intercept"], expected, atol=1e-3)
    assert_allclose(path.smooth().bse["Intercept"], expected_sd, rtol=0.1)


def test_smoother_matches_dense_solution_with_singular_samples():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(5, 2, 3))
    information = factors.mT @ factors
    scores = np.vecdot(factors.mT, rng.normal(size=(5, 1, 2)))
    intervals = np.array([0.5, 2.0, 1.0, 0.5])
    directions = rng.normal(size=(3, 3))
    ratios = np.array([0.3, 0.0, 2.0])
    model = random_walk.RandomWalkModel(
        information[None], scores[None], intervals, directions[None], np.ones((1, 3)), 5
    )
    states = random_walk.smooth_states(model, ratios[None])
    # The states as a linear function of the first one and of standard normal steps.
    loadings = np.hstack(
        [np.tile(np.eye(3), (5, 1)), np.kron(np.tri(5, 4, -1) * intervals**0.5, directions * ratios**0.5)]
    )
    precision = loadings.T @ linalg.block_diag(*information) @ loadings + np.diag(np.arange(15) >= 3)
    covariance = loadings @ np.linalg.solve(precision, loadings.T)
    assert_allclose(states.means.ravel(), covariance @ scores.ravel())
    assert_allclose(states.compute_cross_covariances(2).reshape(15, 3), covariance[:, 6:9])


def test_only_the_drifting_coefficient_is_forgotten():
    assert PATH.memory["x1"] < 0.5 and (PATH.memory[["Intercept", "x2"]] == 1).all()
    assert PATH.drift.loc["x1", "probability"] > 0.99
    assert 0.15 < PATH.drift.loc["x1", "step_sd"] < 0.5
    assert (abs(PATH.params.iloc[-1] - [1, 13 / 6, -0.5]) < 2 * PATH.bse.iloc[-1]).all()
    assert PATH.bse["x2"].iloc[-1] < 0.6 * PATH.bse["x1"].iloc[-1]
    assert "drift" in format_summary(PATH) and "sd of change per t memory" in format_summary(PATH)
    last = PATH.results[-1]
    rows = TREND.query("t == 13")
    assert_allclose(last.resid, rows["y"] - last.predict(rows), atol=1e-8)


@pytest.mark.parametrize("cov_type", ["asymptotic", "HC1"])
def test_stable_path_is_near_the_pooled_fit(cov_type):
    data = STABLE.assign(y=STABLE["y"] + 2 * STABLE["x1"] * np.random.default_rng(1).normal(size=len(STABLE)))
    data = STABLE if cov_type == "asymptotic" else data
    path = learn(FORMULA, data, by="t", cov_type=cov_type, keep_data=False)
    pooled = GME.from_formula(FORMULA, data).fit(cov_type=cov_type)
    assert (abs(path.params.iloc[-1] - pooled.params) < 0.7 * pooled.bse).all()
    assert (path.bse.iloc[-1] / pooled.bse).between(0.95, 1.6).all()
    assert (path.memory == 1).all() and "No coefficient is more likely to drift" in format_summary(path)


def test_units_and_origins_change_nothing():
    moved = TREND.assign(
        y=1e6 * TREND["y"] + 1e9, x1=TREND["x1"] + 2000, x2=TREND["x2"] / 1e7, t=10 * TREND["t"]
    )
    path = learn(FORMULA, moved, by="t")
    assert_allclose(path.params[["x1", "x2"]] / [1e6, 1e13], PATH.params[["x1", "x2"]], atol=1e-3)
    assert_allclose(path.drift["probability"], PATH.drift["probability"], atol=1e-3)
    assert_allclose(
        path.drift.loc["x1", "step_sd"] * 10**0.5 / 1e6, PATH.drift.loc["x1", "step_sd"], rtol=1e-3
    )


def test_labels_give_the_intervals_and_the_axis():
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(TREND["t"], "D")
    for labels in (dates, dates.dt.to_period("D")):
        assert_allclose(learn(FORMULA, TREND, by=labels).params, PATH.params)
    named = learn(FORMULA, TREND, by=TREND["t"].map("wave {:02d}".format))
    assert_allclose(named.params, learn(FORMULA, TREND, by=np.arange(len(TREND)) // 60).params)
    assert abs(named.params - PATH.params.to_numpy()).max().max() > 0.01
    for figure in (PATH.plot("x1"), PATH.smooth().plot("x1")):
        assert_allclose(figure.axes[0].lines[0].get_xdata(), TIMES)
    assert_allclose(named.plot("x1").axes[0].lines[0].get_xdata(), np.arange(8))


@pytest.mark.parametrize(
    ("options", "is_satisfied"),
    [
        ({"constraints": "x1 + x2 = 0.5"}, lambda params: abs(params["x1"] + params["x2"] - 0.5) < 1e-8),
        ({"constraints": "x1 <= 1.5"}, lambda params: params["x1"] <= 1.5 + 1e-8),
        ({"constraints": lambda params: [params["x1"] <= 1.5]}, lambda params: params["x1"] <= 1.5 + 1e-5),
        ({"support": {"x1": (-1, 1.5)}}, lambda params: params["x1"] < 1.5),
    ],
)
@pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")
def test_supports_and_restrictions_hold(options, is_satisfied):
    path = learn(FORMULA, TREND.query("t > 5"), by="t", **options)
    assert is_satisfied(path.params).all() and is_satisfied(path.smooth().params).all()
    assert path.params["x1"].iloc[-1] > 1.3
    assert path.at_bound["x1"].iloc[-1] == ("support" in options)


def test_convex_constraint_of_a_selection_model_holds_without_rows():
    data = TREND.query("t > 6").assign(s=lambda rows: rows["x2"] + np.sin(rows["unit"]) > 0)
    path = learn(
        "y ~ x1",
        data,
        by="t",
        selection="s ~ x2",
        constraints=lambda params: [cp.norm(params) <= 1.5],
        keep_data=False,
    )
    for params in (path.params, path.smooth().params):
        assert_allclose(np.linalg.norm(params.iloc[-1, :3]), 1.5, atol=1e-4)


def test_nonlinear_model_follows_its_linear_equivalent():
    start = {"a": 0, "b": 1, "c": 0}
    path = learn("y ~ a + b * x1 + c * x2", TREND, by="t", model=gmeest.NonlinearGME, start=start)
    # The intercepts differ, as only a linear model's slopes drift about the regressors' means.
    assert_allclose(path.params.iloc[-1, 1:], PATH.params.iloc[-1, 1:], atol=0.02)
    assert_allclose(path.params["a"].iloc[-1], np.mean(TREND.eval("y - t / 6 * x1 + x2 / 2")), atol=0.02)
    assert_allclose(path.bse.iloc[-1], PATH.bse.iloc[-1], rtol=0.1)


def test_fixed_coefficient_has_no_drift_and_no_variance():
    path = learn(FORMULA, TREND, by="t", constraints="x2 = -0.5")
    expected = learn("I(y + x2 / 2) ~ x1", TREND, by="t")
    assert path.drift.loc["x2"].tolist() == [0, 0, 1] and path.smooth().bse["x2"].max() < 1e-10
    assert_allclose(path.params[["Intercept", "x1"]].iloc[-1], expected.params.iloc[-1], atol=0.01)


def test_normal_prior_counts_once():
    path = learn(FORMULA, TREND, by="t", prior_mean={"x1": 2}, prior_sd={"x1": 0.1})
    estimate, variance = PATH.params["x1"].iloc[-1], PATH.bse["x1"].iloc[-1] ** 2
    assert_allclose(path.params["x1"].iloc[-1], (estimate / variance + 200) / (1 / variance + 100), atol=0.01)


def test_clusters_within_samples_are_not_taken_for_drift():
    data = STABLE.assign(group=np.arange(len(STABLE)) // 10)
    data["y"] += 2 * np.random.default_rng(1).normal(size=48)[data["group"]]
    assert learn(FORMULA, data, by="t").memory["Intercept"] < 0.5
    keywords = {"groups": "group", "independent_samples": True}
    path = learn(FORMULA, data, by="t", cov_type="cluster", cov_kwds=keywords, keep_data=False)
    pooled = GME.from_formula(FORMULA, data).fit(cov_type="cluster", cov_kwds={"groups": "group"})
    assert path.memory["Intercept"] == 1
    assert 0.95 < path.bse["Intercept"].iloc[-1] / pooled.bse["Intercept"] < 1.6


def test_clusters_that_span_samples_widen_the_errors():
    data = STABLE.assign(y=STABLE["y"] + 2 * np.random.default_rng(1).normal(size=60)[STABLE["unit"]])
    options = {"cov_type": "cluster", "cov_kwds": {"groups": "unit"}}
    path = learn(FORMULA, data, by="t", **options)
    expected = GME.from_formula(FORMULA, data).fit(**options).bse["Intercept"]
    assert_allclose(path.bse["Intercept"].iloc[-1], expected, rtol=0.1)
    assert_allclose(path.smooth().bse["Intercept"], expected, rtol=0.1)
    later = learn(FORMULA, data, by="t").results[-1].get_robustcov_results("cluster", groups="unit")
    assert_allclose(later.bse["Intercept"], expected, rtol=0.1)
    with pytest.raises(GMEError, match="independent_samples"):
        reloaded(path, remove_data=True).update(data.query("t == 0").assign(t=14))


def test_resampling_and_refits_are_replaced_or_raise():
    with pytest.warns(GMEWarning, match="matching cov_type='HC1'"):
        assert learn(FORMULA, TREND[:180], by="t", cov_type="jackknife").results[-1].cov_type == "HC1"
    last = PATH.results[-1]
    for method in (last.get_influence, last.sensitivity, partial(last.get_robustcov_results, "bootstrap")):
        with pytest.raises(GMEError, match="memory='auto'"):
            method()
    with pytest.raises(GMEError, match="memory='auto'"):
        learn(FORMULA, TREND[:120], by="t", memory=1).smooth()
    with pytest.raises(GMEError, match="interval must be a positive number"):
        last.update(TREND[:60], interval=0)
    with pytest.raises(GMEError, match="limited to 300 coefficients"):
        learn("y ~ C(row)", TREND.assign(row=np.arange(len(TREND))))


@pytest.mark.parametrize("remove_data", [False, True])
def test_saved_path_and_saved_results_continue_exactly(remove_data):
    before = learn(FORMULA, TREND.query("t < 12"), by="t")
    path = reloaded(before, remove_data=remove_data).update(TREND.query("t >= 12"))
    pd.testing.assert_frame_equal(path.bse, PATH.bse)
    pd.testing.assert_frame_equal(reloaded(path).smooth().params, PATH.smooth().params)
    results = reloaded(before.results[-1], remove_data=remove_data).update(TREND.query("t == 12"), interval=5)
    assert_allclose(results.params, PATH.params.loc[12])
    if not remove_data:
        assert_allclose(reloaded(PATH).results[3].resid, PATH.results[3].resid, atol=1e-8)


@pytest.mark.parametrize("memory", [1, 0.6])
def test_path_at_fixed_memory_switches_with_its_whole_history(memory):
    before = learn(FORMULA, TREND.query("t < 13"), by="t", memory=memory, keep_data=False)
    path = before.update(TREND.query("t == 13"), memory="auto")
    assert_allclose(path.smooth().params, PATH.smooth().params, atol=0.01)


def test_number_as_memory_discounts_what_automatic_memory_kept():
    rows = TREND.query("t == 13")
    previous = PATH.results[-2]
    own = GME.from_formula(FORMULA, rows).fit()
    exog = own.model.exog
    own_precision = exog.T @ exog
    precision = 0.5 * np.linalg.inv(previous.cov_params())
    expected = np.linalg.solve(precision + own_precision, precision @ previous.params + exog.T @ rows["y"])
    assert_allclose(previous.update(rows, 0.5).params, expected, atol=0.01)


@pytest.mark.parametrize("name", ["format2/path_auto", "format2/path_choice_bare", "format3/path_auto_bare"])
def test_path_saved_with_eight_chains_continues_like_a_new_one(name):
    saved = gmeest.load(SAVED_DIRECTORY / f"{name}.gmeest")
    assert (saved.memory == (1 if "choice" in name else 0)).all()
    rows = pd.read_csv((SAVED_DIRECTORY / name).with_name("rows.csv")).query("t <= 2")
    path = saved.update(rows.query("t == 2"))
    model = saved.results[-1].model
    expected = learn(model.formula, rows, by="t", model=type(model))
    assert (abs(path.params.iloc[-1] - expected.params.iloc[-1]) < 0.3 * expected.bse.iloc[-1]).all()
    assert_allclose(path.bse.iloc[-1], expected.bse.iloc[-1], rtol=0.1)
    pd.testing.assert_frame_equal(path.params.iloc[:2], saved.params)


def test_long_path_has_bounded_state_and_a_short_summary():
    times = np.arange(52)
    slopes = np.sin(times / 8)
    path = learn(FORMULA, simulate_waves(slopes, times, size=30), by="t", keep_data=False)
    assert len(path.results[-1].get_chain_state().summary.drift.losses) == MAX_SAMPLE_LOSSES
    smoothed = path.smooth()
    intervals = smoothed.conf_int()
    assert ((intervals["lower"]["x1"] < slopes) & (slopes < intervals["upper"]["x1"])).mean() > 0.9
    assert np.std(smoothed.params["x1"] - slopes) < 0.75 * np.std(path.params["x1"] - slopes)
    assert len(str(path.summary()).splitlines()) < 55


def test_samples_of_one_row_give_intervals_that_cover():
    """Single rows cannot rule out drift, so the pooled fit's standard errors are only a lower bound."""
    data = STABLE[:40].assign(t=np.arange(40))
    with pytest.warns(GMEWarning, match="In samples 0, 1, 2: The standard errors are NaN"):
        path = learn(FORMULA, data, by="t", cov_type="HC1")
    pooled = GME.from_formula(FORMULA, data).fit(cov_type="HC1")
    assert (abs(path.params.iloc[-1] - pooled.params) < 1.5 * pooled.bse).all()
    assert (path.bse.iloc[-1] > 0.9 * pooled.bse).all()
    assert (path.bse.iloc[-1] < path.bse.iloc[10]).all()
    assert (abs(path.params.iloc[-1] - [1, 1, -0.5]) < 1.96 * path.bse.iloc[-1]).all()


@pytest.mark.parametrize("memory", [1, 0.9, "auto"])
def test_sample_of_one_cluster_has_nan_errors_and_does_not_end_the_path(memory):
    data = STABLE.assign(
        group=np.where(STABLE["t"].isin([0, 5]), -STABLE["t"] - 1, np.arange(len(STABLE)) // 3)
    )
    keywords = {"groups": "group", "independent_samples": True}
    path = None
    for time, rows in data.groupby("t"):
        with pytest.warns(GMEWarning, match="too small") if time in (0, 5) else nullcontext():
            first = partial(learn, FORMULA, memory=memory, cov_type="cluster", cov_kwds=keywords)
            path = first({time: rows}) if path is None else path.update({time: rows})
        path = reloaded(path)
    assert path.bse.isna().all(axis=1).tolist() == [time in (0, 5) for time in TIMES]
    assert path.params.notna().all().all() and "nan" in str(path.results[3].summary())
    pooled = GME.from_formula(FORMULA, data).fit(cov_type="cluster", cov_kwds={"groups": "group"})
    assert (path.bse.iloc[-1] / pooled.bse).between(0.8, 1.6).all()
