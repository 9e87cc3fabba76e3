"""How clusters, and the fixed effects nested in them, are counted."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import gmeest
from gmeest import GME, IVGME, GMEError

WIDE = {"support": 1e13, "error_support": 1e4}


def make_panel(unit, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(len(unit), 5)), columns=["y", "x", "w", "z1", "z2"])
    return data.assign(unit=unit, market=rng.integers(12, size=len(unit)))


def fit_clustered(model, groups, cov_type="cluster", **options):
    return model.fit(cov_type=cov_type, cov_kwds={"groups": groups}, **options)


def build_within_model(data, effects):
    if effects == "absorb":
        return GME.from_formula("y ~ x + w", data, absorb="unit", **WIDE)
    return GME.from_formula(f"y ~ x + w + {effects}", data, **WIDE)


def fit_demeaned_least_squares(data, groups):
    """With an intercept in place of the effects, K is that of reghdfe and fixest."""
    columns = data[["y", "x", "w"]]
    demeaned = columns - columns.groupby(data.unit).transform("mean")
    return smf.ols("y ~ x + w", demeaned).fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True)


@pytest.mark.parametrize("effects", ["absorb", "C(unit)", "C(unit, Sum)"])
def test_singleton_clusters_are_not_counted(effects):
    data = make_panel(np.r_[np.arange(30), np.repeat(np.arange(30, 34), 10)])
    actual = fit_clustered(build_within_model(data, effects), "unit")
    expected = fit_demeaned_least_squares(data[30:], data.unit[30:])
    assert actual.df_resid_inference == 3
    assert_allclose(actual.conf_int().loc[["x", "w"]], expected.conf_int().loc[["x", "w"]], rtol=1e-5)


def test_singleton_clusters_are_not_resampled():
    data = make_panel(np.r_[np.arange(30), np.repeat(np.arange(30, 34), 10)])
    actual, expected = (
        fit_clustered(build_within_model(rows, "absorb"), "unit", "jackknife") for rows in (data, data[30:])
    )
    assert len(actual.draws) == 4
    assert_allclose(actual.conf_int(), expected.conf_int(), rtol=1e-5)


def test_one_cluster_beside_singletons_raises():
    model = build_within_model(make_panel(np.r_[np.arange(5), np.full(20, 5)]), "absorb")
    with pytest.raises(GMEError, match="fewer than two clusters"):
        fit_clustered(model, "unit")


@pytest.mark.parametrize("effects", ["absorb", "C(unit)"])
@pytest.mark.parametrize("groups", [["unit", "market"], ["market", "unit"], ["unit", "region"]])
def test_two_way_clusters_do_not_count_nested_effects(effects, groups):
    data = make_panel(np.repeat(np.arange(60), 2), seed=1).assign(region=lambda rows: rows.unit // 4)
    actual = fit_clustered(build_within_model(data, effects), groups).bse[["x", "w"]]
    expected = fit_demeaned_least_squares(data, data[groups].to_numpy()).cov_params()
    assert_allclose(actual**2, np.diag(expected)[1:], rtol=1e-5)


@pytest.mark.parametrize(
    ("formula", "absorb"),
    [
        ("y ~ x + w + C(unit) + C(year, Sum)", None),
        ("y ~ x + w + C(year)", "unit"),
        ("y ~ x + w", ["unit", "year"]),
    ],
)
def test_two_way_covariance_of_slopes_does_not_depend_on_the_coding_of_effects(formula, absorb):
    data = make_panel(np.repeat(np.arange(20), 6), seed=2).assign(year=np.tile(np.arange(6), 20))
    options = {"groups": ["unit", "year"], "use_correction": False}
    results = GME.from_formula(formula, data, absorb=absorb, **WIDE).fit(cov_type="cluster", cov_kwds=options)
    options["groups"] = data[options["groups"]].to_numpy()
    expected = smf.ols("y ~ x + w + C(unit) + C(year)", data).fit(cov_type="cluster", cov_kwds=options)
    slopes = ["x", "w"]
    assert_allclose(
        results.cov_params().loc[slopes, slopes], expected.cov_params().loc[slopes, slopes], rtol=1e-5
    )


def test_dummies_that_are_not_nested_are_counted():
    data = make_panel(np.repeat(np.arange(20), 6))
    actual = fit_clustered(build_within_model(data, "C(unit)"), "market")
    expected = smf.ols("y ~ x + w + C(unit)", data).fit(cov_type="cluster", cov_kwds={"groups": data.market})
    assert_allclose(actual.bse[["x", "w"]], expected.bse[["x", "w"]], rtol=1e-5)


def test_zero_weights_add_no_two_way_cluster():
    data = make_panel(np.repeat(np.arange(10), 6)).assign(weight=lambda rows: 1.0 * (rows.unit < 8))
    actual = fit_clustered(GME.from_formula("y ~ x", data, weights="weight"), ["unit", "market"])
    expected = fit_clustered(GME.from_formula("y ~ x", data[data.weight > 0]), ["unit", "market"])
    assert_allclose(actual.conf_int(), expected.conf_int(), rtol=1e-6)


@pytest.mark.parametrize("cov_type", ["cluster", "jackknife"])
@pytest.mark.parametrize(
    ("model_class", "formula"),
    [(GME, "hours ~ educ"), (gmeest.ChoiceGME, "inlf ~ educ"), (gmeest.CensoredGME, "hours ~ educ")],
)
def test_clusters_use_students_t_by_default(model_class, formula, cov_type):
    model = model_class.from_formula(formula, gmeest.datasets.load("mroz"))
    groups = np.arange(753) % 6
    results = fit_clustered(model, groups, cov_type)
    assert_allclose(results.pvalues, 2 * stats.t.sf(abs(results.tvalues), 5))
    results = fit_clustered(model, groups, cov_type, use_t=False)
    assert_allclose(results.pvalues, 2 * stats.norm.sf(abs(results.tvalues)))


def test_instruments_with_unit_dummies_match_first_differences():
    data = make_panel(np.repeat(np.arange(48), 2)).assign(period=np.tile([0, 1], 48))
    data["x"] += 2 * (data.z1 + data.z2) + 0.5 * data.y
    differences = data.groupby("unit")[["y", "x", "z1", "z2"]].diff().dropna()
    expected = IVGME.from_formula("y ~ [x ~ z1 + z2]", differences).fit(cov_type="HC1", use_t=True)
    actual = fit_clustered(IVGME.from_formula("y ~ C(unit) + period + [x ~ z1 + z2]", data), "unit")
    assert_allclose(actual.bse["x"], expected.bse["x"], rtol=0.01)
    assert_allclose(actual.first_stage["effective_F"], expected.first_stage["effective_F"], rtol=0.02)
    assert_allclose(actual.conf_set("x"), expected.conf_set("x"), atol=0.05 * expected.bse["x"])


def test_robust_confidence_set_is_bounded_under_strong_heavy_tailed_instruments():
    data = make_panel(np.arange(48))
    data["z1"] = data.z1**3
    data["x"] += 2 * data.z1 + 0.5 * data.y
    results = IVGME.from_formula("y ~ [x ~ z1]", data).fit(cov_type="HC1")

    def compute_anderson_rubin_pvalue(value):
        reduced_form = smf.ols("residual ~ z1", data.assign(residual=data.y - value * data.x))
        return reduced_form.fit(cov_type="HC3").pvalues["z1"]

    [(lower, upper)] = results.conf_set("x")
    assert lower < 0 < upper
    assert min(map(compute_anderson_rubin_pvalue, (lower, upper))) > 0.001
