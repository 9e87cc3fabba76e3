"""Intervals, standard errors and `at_bound` on given supports."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import gmeest
from gmeest import GME

pytestmark = pytest.mark.filterwarnings("ignore::gmeest.errors.GMEWarning")


def make_data(slopes, row_count=40):
    """Least squares gives exactly these slopes, with standard errors of about 0.17."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=["a", "b", "z", "noise"])
    data["y"] = data[["a", "b"]] @ slopes + smf.ols("noise ~ a + b", data).fit().resid
    return data


@pytest.mark.parametrize("bounds", [{"support": {"a": (0, 0.4)}}, {"constraints": ["a >= 0", "a <= 0.4"]}])
@pytest.mark.parametrize(
    ("model_class", "formula"),
    [
        (GME, "y ~ a + b"),
        (gmeest.IVGME, "y ~ b + [a ~ z]"),
        (gmeest.ChoiceGME, "I(1 * (y > 0)) ~ a + b"),
        (gmeest.CensoredGME, "np.maximum(y, 0) ~ a + b"),
    ],
)
def test_intervals_stay_within_given_bounds(model_class, formula, bounds):
    results = model_class.from_formula(formula, make_data([0.2, 0.5]), **bounds).fit()
    assert_allclose(results.conf_int(0.001).loc["a"], [0, 0.4])
    assert_allclose(results.summary2(alpha=0.001).tables[1].loc["a"].iloc[-2:], [0, 0.4])


@pytest.mark.parametrize("slope", [-0.4, 0.0, 0.3])
def test_wide_support_costs_no_precision(slope):
    data = make_data([slope, 1.0])
    results = GME.from_formula("y ~ a + b", data, support=dict.fromkeys("ab", (0, 100))).fit()
    least_squares = smf.ols("y ~ a + b", data).fit()
    expected = least_squares.bse * np.sqrt(results.scale / least_squares.scale)
    assert_allclose(results.bse, expected, rtol=0.01)


def test_at_bound_is_judged_in_standard_errors():
    model = GME.from_formula("y ~ a + b", make_data([-0.1, 1.0]), support=dict.fromkeys("ab", (0, 100)))
    assert model.fit().at_bound.to_dict() == {"Intercept": False, "a": True, "b": False}
