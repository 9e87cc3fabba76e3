"""Inference that is robust to weak instruments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import gmeest
from gmeest import IVGME, GMEError, GMEWarning
from gmeest.instruments.weak import compute_conditional_pvalues
from tests.instruments.classical import compute_residuals, simulate_frame

pytestmark = pytest.mark.filterwarnings("ignore:The instruments are weak")
WORKING = gmeest.datasets.load("mroz").dropna(subset="lwage")
TWO = "lwage ~ city + [educ + exper ~ motheduc + fatheduc + huseduc + age + kidslt6]"
FORMULA = "y ~ w + [x1 ~ z1 + z2 + z3 + z4]"


def test_diagnostics_match_linearmodels():
    """From version 7.1: IVLIML's first_stage and basmann_f, and IVGMMCUE's j_stat."""
    results = IVGME.from_formula(TWO, WORKING).fit()
    expected = [[0.416158, 0.398112, 60.017212], [0.241637, 0.231158, 26.828581]]
    assert_allclose(results.first_stage[["partial_rsquared", "shea_rsquared", "F"]], expected, atol=1e-6)
    assert_allclose([results.overid_test().fvalue, results.overid_test().pvalue], [0.4283, 0.7328], atol=1e-4)
    assert_allclose(results.get_robustcov_results("HC0").overid_test().statistic, 0.9787, atol=0.005)


def test_conditional_tests_match_ivmodels():
    """From version 0.10.0's conditional_likelihood_ratio_test and its inverse."""
    results = IVGME.from_formula(TWO, WORKING).fit(use_t=False)
    assert_allclose(results.clr_test("educ"), [8.8818656, 0.0032665754], rtol=1e-6)
    assert_allclose(results.pvalues["exper"], 0.20782952, rtol=1e-6)
    assert_allclose(results.conf_int()[2:], [[0.0251094, 0.1173814], [-0.0063896, 0.0279110]], atol=1e-6)
    weak = IVGME.from_formula("lwage ~ exper + [educ ~ motheduc + fatheduc + age]", WORKING[:60]).fit(
        use_t=False
    )
    assert_allclose(weak.conf_set("educ"), [(0.0150164, 0.2851794)], atol=1e-6)
    # An exogenous coefficient's noise has two degrees of freedom more here than there.
    assert_allclose(weak.conf_int().loc["exper"], [-0.0047457, 0.0238058], atol=2e-4)
    assert_allclose(weak.pvalues["exper"], 0.1922, atol=0.005)


@pytest.mark.parametrize(("overid_count", "strength"), [(1, 0.0), (3, 4.0), (29, 20.0), (5, 1e5)])
def test_conditional_pvalues_match_simulation(overid_count, strength):
    rng = np.random.default_rng(0)
    first_part = rng.chisquare(1, 200_000)
    other_part = rng.chisquare(overid_count, 200_000)
    draws = (
        first_part
        + other_part
        - strength
        + np.sqrt((first_part + other_part - strength) ** 2 + 4 * first_part * strength)
    ) / 2
    pvalues = compute_conditional_pvalues(
        np.quantile(draws, [0.5, 0.95]), np.full(2, strength), overid_count, np.inf
    )
    assert_allclose(pvalues, [0.5, 0.05], atol=0.003)


def test_one_instrument_gives_anderson_and_rubin():
    data = simulate_frame(n=60, instrument_count=1, strength=6, heteroskedastic=True)
    model = IVGME.from_formula("y ~ w + [x1 ~ z1]", data)
    exogenous = np.column_stack([np.ones(60), data["w"]])
    z, e = compute_residuals(np.column_stack([data["z1"], data["y"] - 0.3 * data["x1"]]), exogenous).T
    explained = (z @ e) ** 2 / (z @ z)
    assert_allclose(
        model.fit().clr_test("x1", 0.3)["pvalue"], stats.f.sf(57 * explained / (e @ e - explained), 1, 57)
    )
    assert_allclose(model.fit(cov_type="HC0").clr_test("x1", 0.3)["statistic"], (z @ e) ** 2 / (z**2 @ e**2))
    cluster_sums = np.bincount(data["g"], z * e)
    clustered = model.fit(cov_type="cluster", cov_kwds={"groups": "g", "use_correction": False})
    assert_allclose(
        clustered.clr_test("x1", 0.3)["statistic"], cluster_sums.sum() ** 2 / (cluster_sums @ cluster_sums)
    )
    x = compute_residuals(data["x1"].to_numpy(), exogenous)
    effective = (z @ x) ** 2 / (z**2 @ compute_residuals(x, z[:, None]) ** 2)
    assert_allclose(model.fit(cov_type="HC0").first_stage["effective_F"], effective)


@pytest.mark.parametrize("cov_type", ["asymptotic", "HC1"])
@pytest.mark.parametrize("seed", range(6))
def test_confidence_sets_invert_test(seed, cov_type):
    results = IVGME.from_formula(FORMULA, simulate_frame(seed, strength=1, rho=0.9)).fit(cov_type=cov_type)
    intervals = results.conf_set("x1", 0.1)
    for value in np.linspace(-6, 6, 13):
        assert any(lower < value < upper for lower, upper in intervals) == (
            results.clr_test("x1", value)["pvalue"] > 0.1
        )
    for bound in (bound for interval in intervals for bound in interval if np.isfinite(bound)):
        assert_allclose(results.clr_test("x1", bound)["pvalue"], 0.1, atol=1e-6)
    assert ((results.conf_int()[0] <= results.params) & (results.params <= results.conf_int()[1])).all()


def test_coverage_where_wald_fails():
    fits = [
        IVGME.from_formula(FORMULA, simulate_frame(seed, strength=0.2, rho=0.95)).fit() for seed in range(100)
    ]
    truth = np.array([1, -0.5, 1])
    clr, wald = (
        np.mean([(f.conf_int(method=m)[0] < truth) & (truth < f.conf_int(method=m)[1]) for f in fits], axis=0)
        for m in ("clr", "wald")
    )
    assert clr.min() >= 0.92
    assert wald.max() < 0.8


def test_irrelevant_instruments():
    data = simulate_frame(strength=0)
    with pytest.warns(GMEWarning, match="instruments are weak"):
        results = IVGME.from_formula(FORMULA, data).fit()
    assert results.conf_int().loc["x1"].tolist() == [-np.inf, np.inf]
    assert np.isfinite(results.conf_int(method="wald")).all(axis=None)
    assert "weak" in str(results.summary())
    bounded = IVGME.from_formula(FORMULA, data, support={"x1": (0, 2)}).fit().conf_int()
    assert bounded.loc["x1"].tolist() == [0, 2]
    assert np.isfinite(bounded).all(axis=None)


def test_strong_instruments_keep_robust_wald_intervals():
    results = IVGME.from_formula(FORMULA, simulate_frame(n=500, strength=300)).fit(cov_type="HC1")
    assert_allclose(results.conf_int(), results.conf_int(method="wald"))


def test_undefined_tests_raise():
    with pytest.raises(GMEError, match="exactly identified"):
        IVGME.from_formula("y ~ [x1 ~ z1]", simulate_frame()).fit().overid_test()
    few_cluster_fit = IVGME.from_formula(FORMULA, simulate_frame(strength=2)).fit(
        cov_type="cluster", cov_kwds={"groups": np.arange(100) % 4}
    )
    assert few_cluster_fit.conf_set("x1") == [(-np.inf, np.inf)]
    with pytest.raises(GMEError, match="more clusters"):
        few_cluster_fit.overid_test()
    with pytest.raises(GMEError, match="Unknown endogenous regressor 'w'"):
        few_cluster_fit.clr_test("w")
