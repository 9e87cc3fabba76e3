"""statsmodels' interface. On very wide supports GME is least squares, so OLS gives the expected values."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from gmeest import GME, GMEError
from tests.support import FORMULA, fit, reloaded, simulate_regression

DATA = simulate_regression(96).assign(unit=np.arange(96) // 12, time=np.arange(96) % 12)
WIDE = {"support": 1e13, "error_support": 1e4}
GME_RESULTS = fit(DATA, **WIDE)
OLS_RESULTS = smf.ols(FORMULA, DATA).fit()


@pytest.mark.parametrize(
    ("cov_type", "keywords"),
    [
        ("HC3", {}),
        ("cluster", {"groups": np.c_[np.arange(96) // 3, np.arange(96) % 24]}),
        ("hac-panel", {"groups": DATA["unit"].to_numpy(), "maxlags": 2}),
        ("hac-panel", {"time": DATA["time"].to_numpy(), "maxlags": 3}),
    ],
)
def test_robust_covariances_after_the_fit(cov_type, keywords):
    expected = OLS_RESULTS.get_robustcov_results(cov_type, use_t=True, **keywords)
    for results in (GME_RESULTS, reloaded(GME_RESULTS)):
        actual = results.get_robustcov_results(cov_type, use_t=True, **keywords)
        for name in ("bse", "pvalues", "fvalue", "f_pvalue"):
            assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-4)
    assert GME_RESULTS.cov_type == "asymptotic"


def test_columns_name_two_ways_of_clustering_and_a_panel_in_any_order():
    by_name = fit(DATA, cov_type="cluster", cov_kwds={"groups": ["unit", "time"]})
    assert_allclose(by_name.bse, by_name.get_robustcov_results("cluster", groups=DATA[["unit", "time"]]).bse)
    assert np.linalg.eigvalsh(by_name.cov_params()).min() > -1e-15  # statsmodels has a negative one here
    assert "8 and 12 clusters" in str(by_name.summary())
    keywords = {"groups": "unit", "time": "time", "maxlags": 2}
    shuffled = fit(DATA.sample(frac=1, random_state=0), cov_type="hac-panel", cov_kwds=keywords)
    assert_allclose(shuffled.bse, fit(DATA, cov_type="hac-panel", cov_kwds=keywords).bse)


def test_block_bootstrap_matches_newey_and_west():
    data = simulate_regression(600).rolling(5).mean().dropna()
    actual = fit(data, cov_type="bootstrap", cov_kwds={"block_length": 10, "reps": 1500, "rng": 0}, **WIDE)
    assert_allclose(
        actual.bse, smf.ols(FORMULA, data).fit(cov_type="HAC", cov_kwds={"maxlags": 9}).bse, rtol=0.08
    )
    assert "blocks of 13" in str(
        fit(data, cov_type="bootstrap", cov_kwds={"scheme": "block", "reps": 9}).summary()
    )


def test_influence():
    actual = GME_RESULTS.get_influence()
    expected = OLS_RESULTS.get_influence()
    table = actual.summary_frame()
    assert_allclose(table, expected.summary_frame()[table.columns], rtol=1e-4, atol=1e-7)
    assert_allclose(actual.dfbeta, expected.dfbeta, atol=1e-8)
    assert_allclose(actual.resid_studentized_internal, expected.resid_studentized_internal, rtol=1e-4)
    assert_allclose(actual.cooks_distance, expected.cooks_distance, rtol=1e-4)


@pytest.mark.parametrize("term", ["C(g)", "C(g, Sum)", "C(g, Treatment(3))"])
def test_pairwise_comparisons(term):
    actual = fit(DATA, formula=f"y ~ x1 + {term}", **WIDE)
    reference = smf.ols(f"y ~ x1 + {term}", DATA).fit()
    observed, expected = (results.t_test_pairwise(term).result_frame for results in (actual, reference))
    pd.testing.assert_frame_equal(observed, expected, atol=1e-6)
    with pytest.raises(GMEError, match="not a categorical term"):
        actual.t_test_pairwise("x1")


def test_summaries_and_tests_of_terms():
    pd.testing.assert_frame_equal(
        GME_RESULTS.summary2().tables[1], OLS_RESULTS.summary2().tables[1], rtol=1e-4
    )
    assert "Signal entropy" in str(GME_RESULTS.summary2())
    assert len(GME_RESULTS.summary(slim=True).tables) == 2
    options = {"combine_terms": ["x"], "extra_constraints": [("equal", "x1 = x2")]}
    actual = GME_RESULTS.wald_test_terms(scalar=True, **options).table
    assert_allclose(
        actual.loc[["x", "equal"], "statistic"],
        [OLS_RESULTS.fvalue, OLS_RESULTS.f_test("x1 = x2").fvalue],
        rtol=1e-5,
    )
    assert GME_RESULTS.wald_test_terms(scalar=False).table["statistic"].iloc[0].shape == (1, 1)


@pytest.mark.parametrize("cov_type", ["cluster", "jackknife"])
def test_joint_test_needs_more_clusters_than_restrictions(cov_type):
    results = fit(DATA, formula="y ~ C(time)", cov_type=cov_type, cov_kwds={"groups": "unit"})
    assert np.isnan(results.fvalue)
    for test in (results.wald_test, results.entropy_ratio_test):
        with pytest.raises(GMEError, match="at most 7"):
            test(np.eye(12)[1:])
    assert results.wald_test(np.eye(12)[1:8]).df_denom == 7


def test_model_predicts_by_the_labels_of_params():
    assert_allclose(GME_RESULTS.model.predict(GME_RESULTS.params.iloc[::-1]), GME_RESULTS.fittedvalues)
    with pytest.raises(GMEError, match="lacks 'x3'"):
        GME_RESULTS.model.predict(GME_RESULTS.params.iloc[:3])


def test_subclass_survives_update():
    class Mine(GME):
        pass

    assert type(Mine.from_formula(FORMULA, DATA).fit().update(DATA).model) is Mine


@pytest.mark.parametrize(
    ("cov_type", "keywords", "message"),
    [
        ("robust", None, "Did you mean 'HC1'"),
        ("jackknife", {"groups": ["unit", "time"]}, "Only cov_type='cluster' takes two"),
        ("hac-panel", {"maxlags": 1}, "groups"),
        ("HAC", {"maxlags": 10**9}, "far more than the rows"),
        ("bootstrap", {"scheme": "wild", "block_length": 3}, "belongs to scheme='block'"),
        ("bootstrap", {"scheme": "pairs", "groups": "unit"}, "ignores clusters"),
    ],
)
def test_invalid_covariance_options_raise(cov_type, keywords, message):
    with pytest.raises(GMEError, match=message):
        fit(DATA, cov_type=cov_type, cov_kwds=keywords)


@pytest.mark.parametrize("unit", [1.0, 1000.0])
def test_observations_interval_follows_its_weight_on_any_scale(unit):
    w = np.linspace(0.2, 5, 96)
    new = DATA.head(3)
    actual = fit(DATA, weights=unit * w, **WIDE)
    reference = smf.wls(FORMULA, DATA, weights=w).fit()
    pairs = [
        (actual.get_prediction(), reference.get_prediction()),
        (actual.get_prediction(new, weights=unit * w[:3]), reference.get_prediction(new, weights=w[:3])),
        (actual.get_prediction(new), typical := reference.get_prediction(new, weights=w.mean())),
        (reloaded(actual).get_prediction(new), typical),
    ]
    actual.remove_data()
    for observed, expected in [*pairs, (actual.get_prediction(new), typical)]:
        assert_allclose(observed.summary_frame(), expected.summary_frame(), rtol=1e-5)
    with pytest.raises(GMEError, match="positive"):
        actual.get_prediction(new, weights=0)
