"""A specification with two possible meanings raises, and no model imposes what the data do not show."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from gmeest import GME, IVGME, CensoredGME, ChoiceGME, GMEError, SystemGME, load


@pytest.fixture
def data():
    frame = pd.DataFrame(np.random.default_rng(3).normal(size=(300, 4)), columns=["w", "z", "u", "e"])
    frame["x"] = frame.z + frame.u
    frame["y"] = frame.x + frame.w + 0.5 * frame.u + frame.e
    return frame


def make_two_shares(data):
    """Return two shares that leave a small third share, which falls in w."""
    first = 0.5 + 0.02 * data.w + 0.08 * data.e
    return data.assign(first=first, second=0.97 - first + 0.002 * data.w + 0.005 * data.u)


@pytest.mark.parametrize("decimals", [3, 15])
def test_shares_that_nearly_add_up_are_not_restricted(data, decimals):
    shares = make_two_shares(data).round(decimals)
    results = SystemGME.from_formula(["first ~ w", "second ~ w"], shares).fit()
    expected = smf.ols("I(first + second) ~ w", shares).fit()
    assert results.binding.empty
    assert_allclose(results.params[["first_w", "second_w"]].sum(), expected.params["w"], rtol=0.02)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounded_shares_add_up(data, dtype):
    shares = data.assign(a=0.3 + 0.08 * data.e, b=0.3 + 0.08 * data.u).eval("c = 1 - a - b")
    results = SystemGME.from_formula(["a ~ w", "b ~ w", "c ~ w"], shares.round(2).astype(dtype)).fit()
    assert results.binding.index.tolist() == ["Intercept adds up to 1", "w adds up to 0"]


def test_shared_outcome_is_not_an_identity(data):
    results = SystemGME.from_formula({"a": "y ~ w + z", "b": "y ~ w + u"}, data).fit()
    designs = [np.column_stack([np.ones(300), data.w, data[name]]) for name in "zu"]
    residuals = [data.y - exog @ np.linalg.lstsq(exog, data.y)[0] for exog in designs]
    precision = np.linalg.inv(np.cov(residuals))
    gram = np.block([[precision[i, j] * designs[i].T @ designs[j] for j in (0, 1)] for i in (0, 1)])
    moments = np.concatenate([precision[i].sum() * designs[i].T @ data.y for i in (0, 1)])
    assert_allclose(results.params, np.linalg.solve(gram, moments), atol=0.02)


@pytest.mark.parametrize(
    "terms", ["w + x:w + [x ~ z]", "I(x**2) + [x ~ z]", "[x ~ z + x:z]", "x + [np.exp(x) ~ z]"]
)
def test_function_of_endogenous_regressor_is_not_an_instrument(data, terms):
    with pytest.raises(GMEError, match="is a function of the endogenous"):
        IVGME.from_formula(f"y ~ {terms}", data)


@pytest.mark.parametrize(
    ("terms", "expected"), [("w + [x + x:w ~ z + z:w]", ["x", "x:w"]), ("[x ~ z + x.shift(1)]", ["x"])]
)
def test_lags_and_exogenous_factors_are_instruments(data, terms, expected):
    assert IVGME.from_formula(f"y ~ {terms}", data).endogenous_names == expected


@pytest.mark.parametrize("estimator", ["fuller", "moment"])
def test_instruments_that_span_the_regressor_raise(data, estimator):
    with pytest.raises(GMEError, match="'x' is a linear combination of the instruments"):
        IVGME.from_formula("y ~ u + [x ~ z]", data, estimator=estimator).fit()


def test_limit_beyond_a_mass_point_raises(data):
    data["y"] = data.y.clip(np.log(2), 3.14159)
    with pytest.raises(GMEError, match=r"rows are at its minimum, 0\.693147"):
        CensoredGME.from_formula("y ~ x", data)
    with pytest.raises(GMEError, match=r"rows are at its maximum, 3\.14159"):
        CensoredGME.from_formula("y ~ x", data, lower=np.log(2), upper=3.142)


def test_upper_limit_alone_does_not_censor_zeros(data):
    data["y"] = data.y.round().clip(0, 3)
    actual = CensoredGME.from_formula("y ~ x", data, upper=3).fit()
    expected = CensoredGME.from_formula("y ~ x", data, lower=None, upper=3).fit()
    assert_allclose(actual.params, expected.params)


def test_row_wise_half_widths_are_not_read_as_points(data):
    half_widths = 8 + data.u.abs()
    with pytest.raises(GMEError, match="an entry for each of the 300 rows"):
        CensoredGME.from_formula("y.clip(0) ~ x", data, estimator="inequality", error_support=half_widths)
    with pytest.raises(GMEError, match="an entry for each of the 300 rows"):
        IVGME.from_formula("y ~ [x ~ z]", data, estimator="moment", error_support=half_widths)


def test_continuous_outcome_is_not_a_choice():
    outcome = np.random.default_rng(0).normal(size=100_000)
    with pytest.raises(GMEError, match="100,000 values"):
        ChoiceGME(outcome, np.ones((100_000, 1)))


@pytest.mark.parametrize("factors", [["worker", "firm"], ["year", "worker", "firm"]])
def test_prediction_across_disconnected_effects_is_nan(data, factors, tmp_path):
    rng = np.random.default_rng(0)
    data["worker"] = np.arange(300) // 10
    data["firm"] = rng.integers(0, 3, 300) + 3 * (data.worker >= 15)
    data["year"] = rng.integers(0, 4, 300)
    results = GME.from_formula("y ~ x", data, absorb=factors).fit()
    results.save(tmp_path / "fit.gme", remove_data=True)
    for fit in (results, load(tmp_path / "fit.gme")):
        predictions = fit.predict({"x": [0, 0], "worker": [0, 0], "firm": [2, 4], "year": [1, 1]})
        assert predictions.isna().tolist() == [False, True]
        assert fit.predict(data).notna().all()
