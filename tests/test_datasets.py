import numpy as np
import pandas as pd
import pytest
import statsmodels.datasets
from statsmodels.formula.api import ols

from gmeest import GMEError, datasets

SHAPES = {
    "careers": (4360, 6),
    "cement": (13, 5),
    "expendshares": (1519, 10),
    "fertil1": (1129, 27),
    "jtrain3": (2675, 11),
    "longley": (16, 7),
    "macrodata": (203, 14),
    "mroz": (753, 22),
}


def test_names():
    assert datasets.names() == list(SHAPES)


@pytest.mark.parametrize("name", SHAPES)
def test_each_is_numeric_and_described(name):
    frame = datasets.load(name)
    page = datasets.describe(name)
    assert frame.shape == SHAPES[name]
    assert all(dtype.kind in "if" for dtype in frame.dtypes.drop(["occupation", "industry"], errors="ignore"))
    assert "**Source.**" in page and "**Terms.**" in page
    assert [column for column in frame if f"`{column}`" not in page] == []


@pytest.mark.parametrize("name", ["longley", "macrodata"])
def test_same_as_statsmodels(name):
    expected = getattr(statsmodels.datasets, name).load_pandas().data
    pd.testing.assert_frame_equal(datasets.load(name).astype(float), expected)


@pytest.mark.parametrize(
    ("name", "formula", "term", "published"),
    [
        ("cement", "y ~ x1 + x2 + x3 + x4", "x1", 1.551),
        ("mroz", "lwage ~ educ + exper + expersq", "educ", 0.1075),
        (
            "fertil1",
            "kids ~ educ + age + agesq + black + east + northcen + west + farm + othrural + town + smcity"
            " + C(year)",
            "educ",
            -0.128,
        ),
    ],
)
def test_textbook_least_squares(name, formula, term, published):
    np.testing.assert_allclose(ols(formula, datasets.load(name)).fit().params[term], published, atol=5e-4)


def test_unknown_name():
    with pytest.raises(GMEError, match="Did you mean 'longley'"):
        datasets.load("longly")
