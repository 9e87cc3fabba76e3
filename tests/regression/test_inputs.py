"""Data as people keep it gives the fit of clean data, or an error that names the cause."""

import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
from numpy.testing import assert_allclose

from gmeest import GME, GMEError
from tests.support import fit

D = pd.DataFrame({"y": [1, 3, 2, 5, 4, 7], "x": [1, 2, 3, 4, 5, 6], "g": list("abcabc")})
GAP = D.index != 2


def assert_same(data, clean, formula="y ~ x + g"):
    actual = fit(data, formula=formula)
    expected = fit(clean, formula=formula)
    pd.testing.assert_series_equal(actual.params, expected.params)
    pd.testing.assert_series_equal(actual.bse, expected.bse)
    return actual


@pytest.mark.parametrize(
    "data",
    [
        D.convert_dtypes(),
        D.convert_dtypes(dtype_backend="pyarrow"),
        D.astype(object),
        pl.from_pandas(D),
        D.to_dict("list"),
        D.assign(g=pd.Categorical(D["g"], categories=list("abcz"))),
        D.assign(unused=np.nan),
        D.set_axis([0, 0, 1, 1, 2, 2]),
        D.sample(frac=1, random_state=0),
    ],
)
def test_same_data_in_other_containers(data):
    assert assert_same(data, D).n_dropped == 0


@pytest.mark.parametrize(
    "column",
    [
        {"x": pd.Series([1, 2, None, 4, 5, 6], dtype=object)},
        {"x": D["x"].astype("Int64").where(GAP)},
        {"g": D["g"].astype("string").where(GAP)},
        {"y": D["y"].astype("double[pyarrow]").where(GAP)},
    ],
)
def test_missing_value_drops_row(column):
    assert assert_same(D.assign(**column), D[GAP]).n_dropped == 1
    with pytest.raises(GMEError, match=repr(*column)):
        fit(D.assign(**column), formula="y ~ x + g", missing="raise")


def test_boolean_outcomes():
    assert_same(D.assign(y=D["y"] > 3), D.assign(y=1.0 * (D["y"] > 3)))
    assert_same(D.assign(y=(D["y"] > 3).astype("boolean").where(GAP)), D.assign(y=1.0 * (D["y"] > 3))[GAP])


@pytest.mark.parametrize("stray", ["1,5", "12%", "$3", "n/a"])
def test_numeric_strings_raise(stray):
    data = D.assign(x=["1", "2", stray, "4", "5", "6"])
    with pytest.raises(GMEError, match="'x'") as caught:
        fit(data, formula="y ~ x")
    assert stray in str(caught.value)
    assert len(fit(data, formula="y ~ C(x)").params) == 6


@pytest.mark.parametrize("by_name", [True, False])
def test_auxiliary_data_is_dropped_with_its_rows(by_name):
    data = D.assign(x=D["x"].where(GAP), w=[1, 2, 9, 1, 3, 1], v=[5.0, 6, 7, 8, 9, 10], c=[0, 0, 1, 1, 2, 2])

    def fit_rows(rows):
        w, v, c = (name if by_name else rows[name].to_numpy() for name in "wvc")
        return fit(
            rows, formula="y ~ x", freq_weights=w, error_support=v, cov_type="cluster", cov_kwds={"groups": c}
        )

    assert_allclose(fit_rows(data).bse, fit_rows(data[GAP]).bse)
    assert_allclose(fit_rows(data).error_support[:, -1], [5, 6, 8, 9, 10])


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x * g",
        "y ~ 0 + g + g:x",
        "np.log(y) ~ center(x) + C(g, Sum) + I(x**2)",
        "y ~ bs(x, df=4) + C(g, Treatment('b'))",
        "y ~ standardize(x):C(g, Poly) + I(x > 3)",
        "y ~ Q('âge du chef') + g",
    ],
)
def test_design_matches_patsy(formula):
    data = D.assign(**{"âge du chef": D["x"] ** 2, "g": D["g"].astype(object)})
    model = GME.from_formula(formula, data)
    y, x = patsy.dmatrices(formula, data)
    assert model.exog_names == x.design_info.column_names
    assert_allclose(model.exog, x, atol=1e-12)
    assert_allclose(model.endog, y[:, 0])


@pytest.mark.parametrize(
    ("formula", "data", "message"),
    [
        ("y ~ x", D.assign(x=[1, 2, np.inf, 4, 5, 6]), "'x' is not finite"),
        ("y ~ np.log(x - 1)", D, r"np.log\(x - 1\)"),
        ("y ~ x", D.assign(x=np.nan), "No rows are left"),
        ("y ~ xx", D, "Did you mean 'x'"),
        ("~ x", D, "needs an outcome"),
    ],
)
def test_invalid_data_raises(formula, data, message):
    with pytest.raises(GMEError, match=message):
        fit(data, formula=formula)


def test_predictions_match_columns_by_name():
    results = fit(D, formula="y ~ x + g")
    assert_allclose(results.predict(D[["g", "x"]]), results.fittedvalues)
    assert_allclose(results.predict(D.iloc[[4]].astype({"g": "category"})), results.fittedvalues[4])
    assert results.predict(D.assign(x=D["x"].where(GAP))).isna().tolist() == list(~GAP)
    with pytest.raises(GMEError, match="'z'"):
        results.predict(D.assign(g="z"))
    exog = D[["x"]].assign(const=1.0)
    results = GME(D["y"], exog).fit()
    assert_allclose(results.predict(exog[["const", "x"]]), results.fittedvalues)


def test_reused_arrays_are_safe_or_raise():
    y = D["y"].to_numpy(float).copy()
    x = np.column_stack([np.ones(6), D["x"]])
    results = GME(y, x).fit()
    expected = GME(y.copy(), x.copy()).fit()
    y[:] = y[::-1].copy()
    x[:, 1] = 2 * x[:, 1]
    assert_allclose(results.update((y, x)).params, expected.update((y, x)).params)
    x = np.random.default_rng(0).normal(size=(200_000, 6))
    results = GME(x.sum(axis=1), x).fit()
    x *= 2
    with pytest.raises(GMEError, match="exog has changed"):
        results.summary()


def test_labelled_auxiliary_data_is_aligned_by_index():
    data = D.assign(w=[1, 2, 9, 1, 3, 1]).set_axis(list("uvwxyz"))
    expected = fit(data, formula="y ~ x", freq_weights="w").params
    assert_allclose(fit(data, formula="y ~ x", freq_weights=data["w"].iloc[::-1]).params, expected)
    assert_allclose(
        GME(data["y"].iloc[::-1], data[["x"]]).fit().params, GME(data["y"], data[["x"]]).fit().params
    )
    with pytest.raises(GMEError, match="index of freq_weights does not match"):
        fit(data, formula="y ~ x", freq_weights=data["w"].set_axis(list("abcdef")))


def test_subsets_by_mask_and_by_label():
    for subset in (GAP, [0, 1, 3, 4, 5]):
        results = fit(D, formula="y ~ x", subset=subset)
        assert_allclose(results.params, fit(D[GAP], formula="y ~ x").params)
        assert results.n_dropped == 0
