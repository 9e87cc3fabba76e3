"""IVGME with absorbed fixed effects, against the same model with dummies and against linearmodels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gmeest
from gmeest import IVGME, GMEError
from tests.families import COVARIANCES, simulate_panel
from tests.instruments.classical import fit_k_class
from tests.support import reloaded

DATA = simulate_panel(3, firm_count=16, period_count=8)
DATA["z3"] = DATA["z1"] / 4 + np.random.default_rng(0).normal(size=len(DATA))
FORMULA = "y ~ x1 + x2 + [endogenous ~ z1 + z2]"
FACTORS = ["firm", "period"]
DUMMIES = " + C(firm) + C(period)"
SLOPES = ["x1", "x2", "endogenous"]
FITS = COVARIANCES | {"bootstrap": {"cov_type": "bootstrap", "cov_kwds": {"reps": 20, "rng": 0}}}
del FITS["two_way"]  # it drops negative eigenvalues, of which dummies add more


def build_model(data=DATA, formula=FORMULA, absorb=FACTORS, **options):
    return IVGME.from_formula(formula, data, absorb=absorb, **options)


@pytest.mark.parametrize("weights", [{}, {"weights": "weight", "freq_weights": "frequency"}], ids=len)
@pytest.mark.parametrize("covariance", FITS)
def test_inference_equals_that_with_dummies(covariance, weights):
    actual = build_model(**weights).fit(**FITS[covariance])
    expected = build_model(formula=FORMULA + DUMMIES, absorb=None, **weights).fit(**FITS[covariance])
    for name in ("params", "bse", "pvalues"):
        assert_allclose(getattr(actual, name), getattr(expected, name)[SLOPES], rtol=5e-3, atol=1e-5)
    assert_allclose(actual.conf_int(), expected.conf_int().loc[SLOPES], atol=1e-3)
    for name in ("df_resid", "nobs", "kappa", "rsquared", "first_stage"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-4)
    assert_allclose(actual.conf_set("endogenous"), expected.conf_set("endogenous"), rtol=1e-5)
    assert_allclose(actual.overid_test().pvalue, expected.overid_test().pvalue, rtol=1e-6)


def test_weak_instruments_give_the_intervals_with_dummies():
    formula = "y ~ x1 + x2 + [endogenous ~ z3]"
    with pytest.warns(gmeest.GMEWarning, match="weak"):
        actual = build_model(formula=formula).fit()
    with pytest.warns(gmeest.GMEWarning, match="weak"):
        expected = build_model(formula=formula + DUMMIES, absorb=None).fit()
    assert_allclose(actual.params, expected.params[SLOPES], rtol=1e-3)
    assert_allclose(actual.conf_int(0.3), expected.conf_int(0.3).loc[SLOPES], rtol=1e-3)


def test_wide_supports_give_the_k_class_estimates():
    dummies = pd.get_dummies(DATA[FACTORS].astype(str), dtype=float).iloc[:, 1:].to_numpy()
    exog = np.hstack([DATA[SLOPES], dummies])
    instruments = np.hstack([DATA[["x1", "x2", "z1", "z2"]], dummies])
    actual = build_model(support=1e6).fit()
    assert_allclose(actual.params, fit_k_class(DATA["y"], exog, instruments)[0][:3], rtol=1e-7)
    assert_allclose(actual.fittedvalues, exog @ fit_k_class(DATA["y"], exog, instruments)[0], atol=1e-6)
    moment = build_model(estimator="moment", support=1e9, error_support=1e3).fit()
    params, standard_errors = fit_k_class(DATA["y"], exog, instruments, fuller=None)
    assert_allclose(moment.params, params[:3], rtol=1e-5)
    assert_allclose(moment.bse, standard_errors[:3], rtol=1e-5)


def test_predictions_need_no_instruments_and_survive_saving():
    results = build_model(absorb=["firm", "region:period"]).fit()
    dummies = " + C(firm) + C(cell)"
    data = DATA.assign(cell=DATA["region"] + DATA["period"].astype(str))
    expected = build_model(data, FORMULA + dummies, None).fit()
    restored = reloaded(results, remove_data=True)
    assert isinstance(restored, gmeest.IVPanelResults)
    assert_allclose(restored.predict(DATA.drop(columns=["z1", "z2"])), expected.fittedvalues, atol=1e-3)
    assert_allclose(results.predict(DATA, effects=False), DATA[SLOPES] @ results.params)
    assert_allclose(results.get_margeff().margeff, results.params)
    assert "Absorbed region:period:" in str(restored.summary())


def test_arrays_and_singletons():
    data = DATA.assign(firm=DATA["firm"].mask(DATA.index < 3, 100 + DATA.index.to_numpy()))
    exog = data[SLOPES].assign(const=1.0)
    actual = IVGME(data["y"], exog, data[["z1", "z2"]], endogenous="endogenous", absorb=data[FACTORS]).fit()
    expected = build_model(data[3:]).fit()
    assert (actual.n_singletons, actual.nobs) == (3, len(data) - 3)
    for name in ("params", "bse", "rsquared", "rsquared_within", "first_stage"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-7)


def test_new_levels_pool_without_rows_and_recurring_ones_need_them():
    is_first = DATA["firm"] < 8
    first = reloaded(build_model(DATA[is_first], absorb="firm").fit(), remove_data=True)
    actual = first.update(DATA[~is_first])
    expected = build_model(absorb="firm").fit()
    for name in ("params", "bse", "df_resid", "rsquared", "rsquared_within", "first_stage"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-7)
    with pytest.raises(GMEError, match="needs the rows"):
        first.update(DATA)


def test_discounted_chain_gives_each_sample_its_own_effects():
    data = DATA.assign(cell=DATA["firm"] + 100 * (DATA.index // 64))
    actual = build_model(data[:64], absorb="firm").fit().update(data[64:], memory=0.8)
    expected = build_model(data[:64], FORMULA + " + C(cell)", None).fit().update(data[64:], memory=0.8)
    assert actual.df_resid == expected.df_resid
    # Dummies count as columns in the minimum number of recent rows, so the first stages differ slightly.
    assert_allclose((actual.params - expected.params[SLOPES]) / actual.bse, 0, atol=0.05)
    assert_allclose(actual.bse, expected.bse[SLOPES], rtol=0.02)
    assert_allclose(actual.rsquared, expected.rsquared, rtol=0.01)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_columns_that_the_effects_span(dtype):
    data = DATA.assign(age=(1990.1 + 0.37 * DATA["period"] - 0.71 * DATA["firm"]).astype(dtype))
    for formula in ("y ~ age + [endogenous ~ z1]", "y ~ x1 + [age ~ z1]"):
        with pytest.raises(GMEError, match="'age' does not vary"):
            build_model(data, formula).fit()
    with pytest.raises(GMEError, match=r"0 excluded instruments .* absorbed effects"):
        build_model(data, "y ~ x1 + [endogenous ~ age]").fit()
    redundant = build_model(data, "y ~ x1 + x2 + [endogenous ~ z1 + z2 + age]").fit()
    assert_allclose(redundant.conf_int(), build_model().fit().conf_int(), rtol=1e-7)


def test_too_few_rows_raise():
    with pytest.raises(GMEError, match="level to itself"):
        build_model(DATA[:16]).fit()
    with pytest.raises(GMEError, match="3 rows, net of the absorbed effects, are too few"):
        build_model(DATA[:19], absorb="firm").fit()


@pytest.mark.parametrize(
    ("absorb", "constraints"),
    [(None, "endogenous >= 0.5"), (None, "x2 >= 0"), (FACTORS, "endogenous >= 0.5")],
)
def test_jackknife_under_an_inequality_passes_over_the_rows_once(absorb, constraints, refitted_units):
    data = simulate_panel(4, firm_count=100, period_count=8)
    results = build_model(data, absorb=absorb, constraints=constraints, weights="weight").fit()
    assert results.binding.all()
    actual = results.get_influence().dfbeta[::100]
    assert not refitted_units
    options = {"absorb": absorb, "weights": "weight", "support": results.regularization}
    expected = [results.params - build_model(data.drop(row), **options).fit().params for row in actual.index]
    assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.filterwarnings("ignore:The instruments are weak")
@pytest.mark.parametrize("absorb", [None, FACTORS])
def test_deletions_under_weak_instruments_are_exact_without_passing_over_the_rows(absorb, refitted_units):
    data = simulate_panel(5, firm_count=50, period_count=6)
    data = data.assign(z1=data["z1"] + 9 * np.cos(data.index), z2=np.sin(data.index), rare=data.index == 0)
    data.loc[1:3, "firm"] = [-1, -2, -2]
    options = {"formula": f"{FORMULA} + rare", "absorb": absorb, "weights": "weight"}
    results = build_model(data, **options).fit()
    actual = results.get_influence().dfbeta
    assert 0 in refitted_units and len(refitted_units) < 5
    for row in (1, 2, 100):
        expected = build_model(data.drop(row), support=results.regularization, **options).fit()
        assert_allclose(actual.loc[row], results.params - expected.params, atol=1e-9)
