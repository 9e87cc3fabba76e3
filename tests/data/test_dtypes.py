"""Formulas are evaluated on the user's dtypes, and raise where labels stand in for numbers."""

import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gmeest import GME, GMEError, learn
from gmeest.data.formula.parsing import parse_formula
from gmeest.sklearn import GMERegressor

DATA = pd.DataFrame(
    {"y": np.random.default_rng(0).normal(size=40), "share": np.tile([0.5, 0.6, 0.7, 0.8], 10)}
).assign(year=1980 + np.arange(40))
FLOAT32_DATA = DATA.astype({"share": "float32", "year": "float32"})


@pytest.mark.parametrize(
    "term", ["I(share >= 0.7)", "I(share == 0.7)", "I(share > 0.6)", "share.between(0.6, 0.7)", "I(year**3)"]
)
@pytest.mark.parametrize("dtype", ["float32", "Float32"])
def test_float32_gives_the_design_of_float64(term, dtype):
    actual = GME.from_formula(f"y ~ {term}", DATA.astype({"share": dtype, "year": dtype})).exog
    assert_array_equal(actual, patsy.dmatrix(term, DATA))


@pytest.mark.parametrize(("first", "second"), [(DATA, FLOAT32_DATA), (FLOAT32_DATA, DATA)])
def test_float32_levels_match_float64_levels(first, second):
    results = GME.from_formula("y ~ C(share)", first).fit()
    assert_allclose(results.predict(second), results.fittedvalues)


def make_shares():
    rng = np.random.default_rng(0)
    shares = pd.DataFrame(rng.dirichlet([3, 3, 3], 120), columns=list("abc"))
    return shares.assign(x=rng.normal(size=120), y=3 * shares["a"] + rng.normal(size=120), one=1)


@pytest.mark.filterwarnings("ignore::gmeest.errors.GMEWarning")
@pytest.mark.parametrize(
    "fit",
    [
        lambda data: GME.from_formula("y ~ a + b + c + x", data).fit(),
        lambda data: GME.from_formula("y ~ x * (a + b + c)", data).fit(),
        lambda data: GME(data["y"], data[["a", "b", "c", "one"]]).fit(),
        lambda data: learn("y ~ a + b + c", [data[:60], data[60:]]).results[-1],
        lambda data: GMERegressor().fit(data[["a", "b", "c"]], data["y"]).results_,
    ],
)
def test_float32_shares_are_as_collinear_as_float64_shares(fit):
    actual = fit(make_shares().astype("float32"))
    expected = fit(make_shares())
    assert actual.df_resid == expected.df_resid
    assert_allclose(actual.params, expected.params, atol=1e-4)


def test_float32_columns_that_differ_beyond_rounding_are_unchanged():
    data = make_shares().eval("c = c + 2e-6 * x").assign(year=1990.1 + np.arange(120) / 12).astype("float32")
    assert_array_equal(GME.from_formula("y ~ a + b + c", data).exog[:, 1:], data[["a", "b", "c"]])
    cubic = GME.from_formula("y ~ year + I(year**2) + I(year**3)", data)
    assert_array_equal(cubic.exog[:, 1], data["year"])


@pytest.mark.parametrize("dtype", ["Int64", "UInt64", "object", "polars"])
def test_large_identifiers_stay_distinct_beside_a_missing_value(dtype):
    identifiers = [None, *(10**17 + index % 5 for index in range(1, 40))]
    if dtype == "polars":
        data = pl.DataFrame({"y": DATA["y"].to_numpy(), "person": identifiers})
    else:
        data = DATA.assign(person=pd.Series(identifiers, dtype=dtype))
    expected = np.eye(5)[np.arange(1, 40) % 5]
    assert_array_equal(GME.from_formula("y ~ 0 + C(person)", data).exog, expected)
    lags = GME.from_formula("y ~ 0 + y.groupby(person).shift(1)", data).exog
    assert_array_equal(lags[:, 0], DATA["y"][1:-5])
    assert (
        len(
            GME.from_formula("y ~ year", DATA, absorb=pd.Series(data["person"].to_list(), dtype="Int64"))
            .fit()
            .effects
        )
        == 5
    )


def test_partly_labelled_number_raises():
    data = DATA.assign(age=pd.Categorical([20, 30, 40, "90 or older"] * 10))
    with pytest.raises(GMEError, match=r"both numbers and labels.*C\(age\)"):
        GME.from_formula("y ~ age", data)
    assert len(GME.from_formula("y ~ C(age)", data).exog_names) == 4


@pytest.mark.parametrize(
    "term", ["I(sex == 1)", "I(0 != sex)", "sex.isin([1, 2])", "np.isin(sex, [1])", "I(year == '1990')"]
)
@pytest.mark.parametrize("dtype", ["category", "object"])
def test_comparison_of_text_with_number_raises(term, dtype):
    data = DATA.assign(sex=pd.Series(["male", "female"] * 20, dtype=dtype))
    with pytest.raises(GMEError, match="it compares"):
        GME.from_formula(f"y ~ {term}", data)


def test_formula_takes_2000_terms():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 2000))).add_prefix("v")
    model = GME.from_formula("v0 ~ " + " + ".join(data.columns[1:]), data)
    assert model.exog_names == ["Intercept", *data.columns[1:]]


@pytest.mark.parametrize(
    "terms", ["0 + a + b + c", "a + b + 0 + c + d", "a + b - 1 + c + 1 + d", "a + (b + c + a):d - a + b + -1"]
)
def test_balanced_sums_keep_the_terms_of_patsy(terms):
    expected = [
        tuple(f.code for f in term.factors) for term in patsy.ModelDesc.from_formula(terms).rhs_termlist
    ]
    assert list(parse_formula(terms).terms) == expected


def test_regressor_matches_series_prior_by_label():
    features = DATA[["share", "year"]]
    means = {"year": -0.5, "share": 2.0}
    actual = GMERegressor(support=(-3, 3), prior_mean=pd.Series(means)).fit(features, DATA["y"])
    expected = GMERegressor(support=(-3, 3), prior_mean=means).fit(features, DATA["y"])
    assert_allclose(actual.coef_, expected.coef_)
