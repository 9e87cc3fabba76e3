"""Covariances, tests and predictions.

On very wide supports GME is least squares, so statsmodels is the check.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from gmeest import GME, GMEError, GMEWarning
from tests.support import (
    FORMULA,
    GIVEN,
    build_design,
    fit,
    get_supports,
    simulate_regression,
    solve_primal_program,
)

DATA = simulate_regression(40)
X = build_design(DATA)
Y = DATA["y"].to_numpy()
WIDE = {"support": 1e13, "error_support": 1e4}


@pytest.mark.parametrize("form", ["data", "moment"])
@pytest.mark.parametrize(
    ("cov_type", "keywords"),
    [
        *[(name, None) for name in ("nonrobust", "HC0", "HC1", "HC2", "HC3")],
        ("cluster", {"groups": DATA["g"]}),
        ("cluster", {"groups": DATA["g"], "use_correction": False}),
        ("HAC", {"maxlags": 3}),
    ],
)
def test_wide_supports_give_least_squares_inference(cov_type, keywords, form):
    options = WIDE if form == "data" else {"support": 1e13, "form": form}
    actual = fit(DATA, cov_type=cov_type, cov_kwds=keywords, **options)
    expected = smf.ols(FORMULA, DATA).fit(
        cov_type=cov_type, cov_kwds=keywords, use_t=cov_type in ("nonrobust", "cluster")
    )
    for name in (
        "params",
        "bse",
        "tvalues",
        "pvalues",
        "rsquared",
        "rsquared_adj",
        "resid",
        "scale",
        "df_model",
    ):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-5, atol=1e-7)
    assert_allclose(actual.conf_int(0.1), expected.conf_int(0.1), rtol=1e-5)
    assert_allclose(actual.cov_params(), expected.cov_params(), rtol=1e-5)
    for test in ("t_test", "wald_test", "f_test"):
        for hypothesis in ("x1 = x2, x3 = -1", (np.eye(4)[1:3], [0.5, 0.5]), np.eye(4)[3]):
            assert_allclose(
                getattr(actual, test)(hypothesis).pvalue,
                getattr(expected, test)(hypothesis).pvalue,
                rtol=1e-4,
            )
    new = simulate_regression(3, seed=9)
    expected._results.df_resid = (
        actual.df_resid_inference
    )  # statsmodels predicts on N - K, even with clusters
    assert_allclose(
        actual.get_prediction(new).summary_frame(), expected.get_prediction(new).summary_frame(), rtol=1e-5
    )


def test_term_columns_are_tested_jointly():
    actual = fit(DATA, formula="y ~ x1 + C(g)", **WIDE)
    expected = smf.ols("y ~ x1 + C(g)", DATA).fit()
    pd.testing.assert_frame_equal(
        actual.wald_test_terms().table, expected.wald_test_terms().table, check_dtype=False
    )


def test_full_set_of_dummies_is_a_constant():
    for formula in ("y ~ 0 + C(g)", "y ~ 0 + x1"):
        assert_allclose(
            fit(DATA, formula=formula, **WIDE).rsquared, smf.ols(formula, DATA).fit().rsquared, rtol=1e-6
        )


def test_asymptotic_covariance_and_shrinkage_follow_their_formulas():
    results = fit(DATA, support=2, error_support=4, noise_weight=0.3, bias_aware=False)
    w = results.error_posterior.to_numpy()
    p = results.posterior
    v = results.error_support
    curvature = 1 / (w @ v**2 - (w @ v) ** 2)
    s2 = (results.multipliers**2).sum() / 36
    assert_allclose(results.cov_params(), s2 / curvature.mean() ** 2 * np.linalg.inv(X.T @ X))
    a = curvature.mean() * X.T @ X
    prior = np.diag(0.7 / 0.3 / ((p * results.support**2).sum(axis=1) - results.params**2))
    assert_allclose(results.shrinkage, 1 - np.diag(np.linalg.solve(a + prior, a)))


def test_covariances_respect_restrictions():
    actual = fit(DATA, constraints=["x1 + x2 = 1", "x3 >= 0", "x1 <= 5"], bias_aware=False, **WIDE)
    expected = smf.ols("I(y - x2) ~ I(x1 - x2)", DATA).fit()
    assert actual.binding.tolist() == [True, True, False]
    assert_allclose(actual.bse, [*expected.bse, expected.bse.iloc[1], 0], rtol=1e-6)
    assert actual.df_resid == expected.df_resid - 1  # an inequality is not known to bind
    assert np.isnan(actual.t_test("x1 + x2 = 1").pvalue)


@pytest.mark.parametrize("options", [{}, {"form": "moment"}, {"constraints": ["x1 + x2 = 1", "x3 >= -0.5"]}])
@pytest.mark.parametrize("groups", [None, "pair"])
def test_jackknife_equals_brute_force(options, groups):
    data = simulate_regression(600).assign(pair=np.arange(600) // 2)
    data.loc[7, "y"] += 6
    results = fit(data, cov_type="jackknife", cov_kwds={"groups": groups}, **options)
    x = pd.DataFrame(build_design(data), columns=results.params.index)
    y = data["y"]
    units = data[groups] if groups else data.index
    options = options | get_supports(results)
    refits = np.array([GME(y[units != u], x[units != u], **options).fit().params for u in np.unique(units)])
    assert_allclose(
        results.sampling_bse, np.sqrt((len(refits) - 1) * refits.var(axis=0)), rtol=1e-4, atol=1e-12
    )
    assert_allclose(results.draws, refits, atol=1e-6)


@pytest.mark.parametrize(
    ("keywords", "analytic"),
    [
        ({"scheme": "pairs"}, {"cov_type": "HC1"}),
        ({"scheme": "residual"}, {}),
        ({"scheme": "wild"}, {"cov_type": "HC1"}),
        ({"scheme": "cluster", "groups": "block"}, {"cov_type": "cluster"}),
        ({"scheme": "wild", "groups": "block"}, {"cov_type": "cluster"}),
    ],
)
def test_bootstrap_schemes_match_their_analytic_limits(keywords, analytic):
    data = simulate_regression(480).assign(block=np.arange(480) // 4)
    data["y"] += 2 * np.random.default_rng(1).normal(size=120).repeat(4) + data["x1"] * data["x2"]
    groups = {"groups": data["block"]} if "groups" in keywords else None
    actual = fit(data, cov_type="bootstrap", cov_kwds=keywords | {"reps": 2000, "rng": 0}, **WIDE)
    assert_allclose(actual.bse, smf.ols(FORMULA, data).fit(**analytic, cov_kwds=groups).bse, rtol=0.06)
    assert keywords["scheme"] in str(actual.summary())


def test_draws_percentiles_and_workers():
    options = {"cov_type": "bootstrap", "bias_aware": False, "constraints": ["x1 + x2 = 1", "x3 <= -0.4"]}
    one, two = (fit(DATA, cov_kwds={"reps": 600, "rng": 3, "n_jobs": n}, **options) for n in (1, 2))
    pd.testing.assert_frame_equal(one.draws, two.draws, check_exact=True)
    assert_allclose(one.draws["x1"] + one.draws["x2"], 1)
    assert one.draws["x3"].max() <= -0.4
    assert_allclose(one.bse, one.draws.std())
    assert_allclose(one.conf_int(0.1, method="percentile"), one.draws.quantile([0.05, 0.95]).T)
    assert list(one.entropy_conf_int().index) == [*one.params.index, "signal", "noise"]
    p = np.exp(np.outer(tilts := np.linspace(-5, 5, 200001), one.support.loc["x1"]))
    p /= p.sum(axis=1, keepdims=True)
    expected = np.interp(one.draws["x1"], p @ one.support.loc["x1"], -(p * np.log(p)).sum(axis=1) / np.log(5))
    assert_allclose(one.entropy_draws["x1"], expected, atol=1e-7, err_msg=f"tilts up to {tilts[-1]}")
    with pytest.raises(GMEError, match="bootstrap"):
        fit(DATA, cov_type="jackknife").conf_int(method="percentile")


def test_draws_that_fail_are_counted():
    data = pd.DataFrame({"y": [0] * 38 + [1, 1]})
    with pytest.warns(GMEWarning, match="could not be solved"):
        results = fit(
            data,
            GME,
            "y ~ 1",
            "bootstrap",
            {"scheme": "wild", "reps": 200, "rng": 0},
            error_support=0.55,
        )
    assert 0 < results.failed_draws == 200 - len(results.draws)
    assert f"{results.failed_draws} more that failed" in str(results.summary())


def test_resamples_that_lose_a_level_are_all_solved():
    data = pd.DataFrame({"y": [1, 3, 2, 5, 4, 7], "x": [1, 2, 3, 4, 5, 6], "g": list("abcabc")})
    assert (
        len(fit(data, formula="y ~ x + g", cov_type="bootstrap", cov_kwds={"reps": 200, "rng": 0}).draws)
        == 200
    )


def test_progress_is_shown_unless_disabled(monkeypatch, capsys):
    monkeypatch.setattr("gmeest._progress._DEFAULT_DELAY_SECONDS", 0)
    for progress in (True, False):
        fit(DATA, cov_type="bootstrap", cov_kwds={"progress": progress})
        assert ("Bootstrap" in capsys.readouterr().err) is progress


@pytest.mark.parametrize("alpha", [0.2, 0.5])
def test_entropy_ratio_is_the_scaled_rise_in_the_objective(alpha):
    z = np.linspace(-4, 4, 5)
    v = np.array([-6.0, 0, 6])
    rise = solve_primal_program(Y, X, z, v, alpha=alpha, constrain=lambda b: [b[2] == 0, b[1] == 0.5])[2]
    rise -= solve_primal_program(Y, X, z, v, alpha=alpha)[2]
    results = fit(DATA, noise_weight=alpha, bias_aware=False, **GIVEN)
    w = results.error_posterior.to_numpy()
    psi = np.mean(1 / (w @ v**2 - (w @ v) ** 2))
    s2 = (results.multipliers**2).sum() / 36
    test = results.entropy_ratio_test("x2 = 0, x1 = 0.5")
    assert_allclose(test.statistic, 2 * psi / s2 * rise, rtol=1e-5)
    assert_allclose(test.pvalue, np.exp(-test.statistic / 2))


def test_entropy_ratio_edge_cases():
    results = fit(DATA, constraints="x1 = x2", **WIDE)
    assert_allclose(
        results.entropy_ratio_test("x1 = 0, x2 = 0", use_f=True).pvalue, results.pvalues["x1"], rtol=1e-5
    )
    assert fit(DATA, **GIVEN).entropy_ratio_test("x1 = 50").pvalue == 0
    for hypothesis, message in (
        ("x1 = x2", "already"),
        ("x1 = x2 + 1", "contradict"),
        ("x3 > 0", "equality"),
    ):
        with pytest.raises(GMEError, match=message):
            results.entropy_ratio_test(hypothesis)


@pytest.mark.parametrize(
    ("cov_type", "keywords", "message"),
    [
        ("boostrap", None, "Did you mean 'bootstrap'"),
        ("bootstrap", {"rep": 9}, "Did you mean 'reps'"),
        ("cluster", None, "groups"),
        ("cluster", {"groups": np.zeros(40)}, "single cluster"),
        ("cluster", {"groups": "h"}, "'h'"),
    ],
)
def test_invalid_covariance_options_raise(cov_type, keywords, message):
    with pytest.raises(GMEError, match=message):
        fit(DATA, cov_type=cov_type, cov_kwds=keywords)


@pytest.mark.parametrize("scheme", ["residual", "wild"])
def test_each_repeat_of_a_row_gets_its_own_residual(scheme):
    data = DATA.assign(w=np.arange(40) % 3, v=6 + np.arange(40) / 9)
    options = {
        "cov_type": "bootstrap",
        "cov_kwds": {"scheme": scheme, "reps": 50, "rng": 0},
        "error_support": "v",
    }
    repeated = fit(data.loc[data.index.repeat(data["w"])], support=4, **options)
    assert_allclose(fit(data, support=4, freq_weights="w", **options).draws, repeated.draws)
