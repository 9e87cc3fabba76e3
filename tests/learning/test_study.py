"""`LearningStudy` against a plain loop over `learn`, `GME` and statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression

from gmeest import CV, GCE, GMEError, LearningStudy, learn, load
from gmeest.learning.study import DEFAULT_LEARNERS
from tests.support import FORMULA, GIVEN, NAMES, TRUTH, fit, simulate_regression


def simulate_sample(rng, size):
    return simulate_regression(size, rng.integers(2**32))


@pytest.mark.parametrize("options", [{}, {"constraints": "x1 >= 0.6"}])
def test_study_equals_a_loop(options):
    drawn = []

    def record_sample(rng, size, sample):
        data = simulate_sample(rng, size + rng.integers(3))
        drawn.append(
            data.assign(x3=data["x3"] * (sample > 0 or len(drawn) % 2), x1=data["x1"].where(data.index > 0))
        )
        return drawn[-1]

    wrong = {"memory": 0.5, "support": 4, "prior_mean": {"x1": -1}}
    study = LearningStudy(
        FORMULA, None, record_sample, TRUTH, 3, 12, {"wrong": wrong, "auto": {"memory": "auto"}}, **options
    )
    drawn.clear()
    table = study.run(reps=6, rng=0).table.set_index(["learner", "sample"]).sort_index(kind="stable")
    loops = {
        "paper's chain": lambda waves: learn(FORMULA, waves, memory=0, **options).results[-1],
        "full memory": lambda waves: learn(FORMULA, waves, **options).results[-1],
        "wrong": lambda waves: learn(FORMULA, waves, **wrong, **options).results[-1],
        "auto": lambda waves: learn(FORMULA, waves, memory="auto", **options).results[-1],
        "stand-alone GME": lambda waves: fit(waves[-1], GCE, **options),
        "pooled OLS": lambda waves: smf.ols(FORMULA, pd.concat(waves)).fit(),
    }
    for name, loop in loops.items():
        for sample in (1, 3) if name != "pooled OLS" else (3,):
            fits = [loop(drawn[3 * r : 3 * r + sample]) for r in range(6)]
            actual = table.loc[name, sample]
            misses = np.array([one.params - TRUTH for one in fits])
            covered = [(one.conf_int()[0] <= TRUTH) & (one.conf_int()[1] >= TRUTH) for one in fits]
            assert_allclose(actual["bias"], misses.mean(axis=0), atol=1e-7)
            assert_allclose(actual["bias_se"], misses.std(axis=0, ddof=1) / 6**0.5, atol=1e-7)
            assert_allclose(actual["variance"], misses.var(axis=0, ddof=1), atol=1e-7)
            assert_allclose(actual["mse"], (misses**2).mean(axis=0), atol=1e-7)
            assert_allclose(actual["coverage"], np.mean(covered, axis=0))
            if name != "pooled OLS":
                assert_allclose(
                    actual["information"], np.mean([one.information_gain for one in fits], axis=0), atol=1e-7
                )


@pytest.mark.parametrize("given", [False, True])
def test_intervals_cover(given):
    """Given supports lie a standard deviation off the truth, which is the bias that intervals allow for."""
    support = dict(zip(NAMES, TRUTH[:, None] + 2**0.5 + [-2, 2], strict=True))
    options = {"support": support, "error_support": 6} if given else {}
    study = LearningStudy(
        FORMULA, simulate_regression(20000), samples=6, learners={"fading": {"memory": 0.7}}, **options
    )
    table = study.run(reps=600, rng=0).table.query("sample == 6 and learner != 'stand-alone GME'")
    # First priors that still stand have a margin for truths further off than these.
    margin = given & (table["learner"] == "full memory")
    assert table.loc[~margin, "coverage"].between(0.91, 0.99).all()
    assert (table.loc[margin, "coverage"] > 0.95).all()


def test_population_truth_is_its_fit_for_any_worker_count():
    population = simulate_regression(200).assign(w=1 + np.arange(200) % 5)
    study = LearningStudy(FORMULA, population, samples=2, size=[10, 20], freq_weights="w")
    assert_allclose(study.truth.loc[2], smf.wls(FORMULA, population, weights=population["w"]).fit().params)
    one, two = (study.run(reps=300, rng=5, n_jobs=n) for n in (1, 2))
    pd.testing.assert_frame_equal(one.table, two.table, check_exact=True)
    assert "pooled OLS" in str(one.summary())
    mine = LearningStudy(FORMULA, population, samples=2, learners={"_mine": {}}).run(reps=2).plot()
    assert mine.legends[0].get_texts()[-1].get_text() == "_mine"
    assert_allclose(
        one.plot("x2", "mse").axes[0].lines[0].get_ydata(), one.table.query("term == 'x2'")["mse"][:2]
    )


def test_discounting_reduces_error_under_drift():
    def simulate_drift(rng, size, sample):
        return simulate_sample(rng, size).eval(f"y = y + {0.05 * sample} * x1")

    learners = {"fading": {"memory": 0.6}, "stand-alone GME": None}
    study = LearningStudy(
        FORMULA, None, simulate_drift, lambda t: {"x1": 0.6 + 0.05 * t}, 12, learners=learners
    )
    assert (
        study.run(reps=40, rng=0).table.query("sample == 12").set_index("learner")["mse"].idxmin() == "fading"
    )


def test_lags_stay_within_their_sample():
    drawn = []
    study = LearningStudy(
        "y ~ x1.shift()", None, lambda rng: drawn.append(simulate_sample(rng, 9)) or drawn[-1], [1, 0], 2
    )
    actual = study.run(reps=3, rng=0).table.query("learner == 'stand-alone GME' and sample == 2")
    assert_allclose(
        actual["bias"],
        np.mean([fit(d, formula="y ~ x1.shift()").params for d in drawn[3::2]], axis=0) - [1, 0],
    )


def test_infeasible_replications_are_counted_and_slow_learners_run():
    learners = {"tight": GIVEN | {"error_support": 1.9}, "cv": {"memory": None, "support": CV(3, rng=0)}}
    results = LearningStudy(FORMULA, simulate_regression(300), samples=2, learners=learners).run(
        reps=12, rng=0
    )
    reps = results.table.query("sample == 2").groupby("learner")["reps"].min()
    assert 0 < reps["tight"] < reps["cv"] == 12
    assert f"lacks an estimate in {12 - reps['tight']}" in str(results.summary())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a population or a simulator"),
        ({"simulator": simulate_sample}, "truth"),
        ({"simulator": simulate_sample, "truth": {"x9": 1}}, "'x9'"),
        ({"simulator": simulate_sample, "truth": [1, 2]}, "4 finite numbers"),
        ({"population": simulate_regression(), "learners": {"a": {"memroy": 1}}}, "learner 'a'.*'memroy'"),
    ],
)
def test_invalid_study_raises(options, message):
    with pytest.raises(GMEError, match=message):
        LearningStudy(FORMULA, **options)


def fit_robust(rows):
    return smf.ols(FORMULA, rows).fit(cov_type="HC3")


@pytest.mark.parametrize("is_simulated", [False, True])
def test_user_estimators_equal_least_squares(is_simulated):
    def fit_arrays(rows):
        rows = rows.dropna()
        results = sm.OLS(rows["y"], sm.add_constant(rows[NAMES[1:]])).fit()
        return results.params[::-1], results.bse[::-1].to_numpy()

    def simulate_ragged(rng, size):
        data = simulate_sample(rng, size + rng.integers(3))
        return data.assign(x1=data["x1"].where(data.index > 0))

    learners = {
        "results": lambda rows: smf.ols(FORMULA, rows).fit(),
        "pair": fit_arrays,
        "array": lambda rows: fit_arrays(rows)[0].to_numpy()[::-1],
        "scikit": LinearRegression(),
        "alone": {"estimator": LinearRegression(fit_intercept=False), "memory": None},
        "OLS alone": {"estimator": "ols", "memory": None},
    }
    source = {"simulator": simulate_ragged} if is_simulated else {"population": simulate_regression(300)}
    study = LearningStudy(FORMULA, truth=TRUTH, samples=2, size=9, learners=learners, **source)
    table = study.run(reps=8, rng=0, alpha=0.5).table.set_index("learner")
    columns = ["bias", "mse", "reps"]
    for name in ("results", "pair", "array", "scikit"):
        assert_allclose(table.loc[name, columns], table.loc["pooled OLS", columns], atol=1e-9)
    assert_allclose(table.loc["alone", columns], table.loc["OLS alone", columns], atol=1e-9)
    assert_allclose(table.loc["results", "coverage"], table.loc["pooled OLS", "coverage"])
    coverage = table["coverage"].groupby("learner").mean()
    assert 0 <= coverage["results"] - coverage["pair"] < 0.1  # Student's intervals, and normal ones
    assert table.loc[["array", "scikit"], "coverage"].isna().all()


def test_failures_of_a_user_estimator_are_counted():
    outcomes = []

    def fit_or_fail(rows):
        outcomes.append(len(rows) > 10 or rows["x1"].iloc[0] > 0)
        return {"x1": 1 / int(outcomes[-1])}

    learners = dict.fromkeys(DEFAULT_LEARNERS) | {"mine": fit_or_fail}
    study = LearningStudy(FORMULA, simulate_regression(100), samples=1, size=10, learners=learners)
    results = study.run(reps=30, rng=0)
    failure_count = outcomes.count(False)
    assert failure_count > 0 and results.table["reps"].tolist() == [0, 30 - failure_count, 0, 0]
    assert f"mine lacks an estimate in {failure_count} replications" in str(results.summary())


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (lambda rows: rows["x9"], "trial fit raised KeyError: 'x9'"),
        (lambda rows: {"slope": 1.0}, r"estimates \['slope'\], and none of the terms"),
        (lambda rows: [1.0, 2.0], "array of 4 numbers"),
        (lambda rows: smf.ols(FORMULA, rows), "got OLS"),
        ({"estimator": fit_robust, "memory": 0.5}, "memory of 1 or None"),
        ({"estimator": fit_robust, "support": 3}, "'support'"),
        (DummyRegressor(), "no coef_"),
    ],
)
def test_invalid_user_estimator_raises(learner, message):
    with pytest.raises(GMEError, match=f"learner 'mine'.*{message}"):
        LearningStudy(FORMULA, simulate_regression(), learners={"mine": learner})


def test_results_are_saved(tmp_path):
    study = LearningStudy(FORMULA, simulate_regression(), samples=2, learners={"mine": fit_robust})
    results = study.run(reps=3, rng=0, alpha=0.1)
    results.save(tmp_path / "study.gmeest")
    for loaded in (load(tmp_path / "study.gmeest"), pickle.loads(pickle.dumps(results))):
        pd.testing.assert_frame_equal(loaded.table, results.table, check_exact=True)
        assert str(loaded.summary(1)) == str(results.summary(1))
