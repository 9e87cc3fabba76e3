"""Random formulas give patsy's rows, names and numbers: in the fit, and for new rows after saving."""

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose

from gmeest import GME
from gmeest.data.formula.internals import get_categorical_spec, get_transform_class
from tests.support import reloaded

pytestmark = pytest.mark.filterwarnings("ignore::gmeest.errors.GMEWarning")

KNOTS = [2.5, 3.5]
CUSTOM = [[1, 0], [0, 2], [-1, -1]]
column = "w 2"


def fill_zero(values):
    return values.fillna(0)


def shift_values(values, steps):
    return values.shift(steps)


class MaxScaler:
    def __init__(self):
        self.maximum = -np.inf

    def memorize_chunk(self, values):
        self.maximum = max(self.maximum, values.max())

    def memorize_finish(self):
        pass

    def transform(self, values):
        return values / self.maximum


scale_by_max = patsy.stateful_transform(MaxScaler)

OUTCOMES = ["y", "np.log(y)", "I(y - x)", "Q('y')"]
NUMERIC = [
    *["x", "z", "t", "Q('w 2')", "Q(column)", "np.log(x)", "I(x**2)", "I(x * z - 1)", "I((t * 2) & 3)"],
    *["I(t // 2 % 3)", "I(-z)", "np.maximum(z, 0)", "abs(z)", "x.clip(2, 4)", "np.column_stack([x, z])"],
    *["np.fmax(z, 0)", "fill_zero(z)", "np.where(b, z, 0)", "z.fillna(1)", "x.clip(upper=2)"],
    *["I(z.isna() * 1.0)", "x.apply(np.sqrt)", "I(x + KNOTS[0])", "I(1.5 * b)"],
]
LAGS = [
    "shift_values(x, 1)",
    "z.diff()",
    "x.groupby(unit).transform('shift')",
    "x.rolling(2).mean()",
    "x.shift(-1)",
]
CATEGORICAL = [
    *["g", "h", "b", "k", "C(t)", "C(g)", "C(g, Sum)", "C(g, Helmert)", "C(k, Poly)", "C(g, Diff)"],
    *["C(g, Treatment('q'))", "C(h, Treatment(1))", "C(g, levels=['r', 'p', 'q'])", "C(g, CUSTOM)"],
    *["C(g, Sum(omit='p'))", "I(t > 1)", "I((t > 0) & b)", "C(pd.cut(t, [-1, 1, 3]))", "h.str.upper()"],
]
# patsy fits these to rows that it then drops, and compares NaN as if it were a number.
COMPLETE_ONLY = [
    *["center(x)", "standardize(z)", "scale(x, ddof=1)", "bs(x, df=4)", "bs(x, knots=KNOTS, degree=2)"],
    *["cr(x, df=3)", "cc(x, df=3, constraints='center')", "cr(x, knots=KNOTS, constraints='center')"],
    *[
        "te(cr(x, df=3), cc(z, df=3), constraints='center')",
        "scale_by_max(x)",
        "center(np.log(x))",
        "I(z > 0)",
    ],
    *["bs(center(x), 4, include_intercept=True)", "np.where(z > 0, x, 0)", "I(center(x) ** 2)"],
]
SHAPES = ["{} + {}", "{} * {}", "{}:{}", "{0} / {1}", "({} + {} + {})**2", "{0} + {0}:{1} + {2}", "{}:{}:{}"]


def make_sample(rng, has_missing, row_count=90):
    data = pd.DataFrame(
        {
            "y": rng.uniform(1, 9, row_count),
            "x": rng.uniform(1, 5, row_count),
            "z": rng.normal(size=row_count),
            "w 2": rng.normal(size=row_count),
            "t": rng.integers(4, size=row_count),
            "b": rng.random(row_count) < 0.5,
            "g": pd.Series(rng.choice(list("pqr"), row_count), dtype=object),
            "h": pd.Series(rng.choice(["no", "yes"], row_count), dtype=object),
            "k": pd.Categorical(rng.choice(["low", "mid", "high"], row_count), ["low", "mid", "high"]),
            "unit": np.arange(row_count) // 9,
        }
    )
    for name in ["y", "x", "z", "g", "h", "k"] if has_missing else []:
        data[name] = data[name].mask(rng.random(row_count) < 0.04)
    return data.set_axis(rng.permutation(row_count) + 100)


def make_formula(rng, has_missing):
    pool = [*NUMERIC, *CATEGORICAL, *(LAGS if has_missing else COMPLETE_ONLY)]
    parts = [rng.choice(SHAPES).format(*rng.choice(pool, 3, replace=False)), rng.choice(pool)]
    return f"{rng.choice(OUTCOMES)} ~ {' + '.join(parts)}{rng.choice(['', '', ' - 1', ' + 0'])}"


@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("seed", range(70))
def test_random_formulas(seed, has_missing):
    rng = np.random.default_rng([seed, has_missing])
    text = make_formula(rng, has_missing)
    data = make_sample(rng, has_missing)
    endog, exog = patsy.dmatrices(text, data, return_type="dataframe")
    results = GME.from_formula(text, data, support=50, error_support=50).fit()
    assert list(results.params.index) == list(exog.columns), text
    assert list(results.resid.index) == list(exog.index), text
    assert_allclose(results.model.exog, exog, atol=1e-10, err_msg=text)
    assert_allclose(results.model.endog, endog.iloc[:, 0], err_msg=text)

    new_data = make_sample(rng, has_missing, 30)
    new_data["x"] = new_data["x"].clip(
        data["x"].min() + 1e-9, data["x"].max() - 1e-9
    )  # patsy's bs goes no further
    (exog,) = patsy.build_design_matrices([exog.design_info], new_data, return_type="dataframe")
    expected = (exog @ results.params).reindex(new_data.index)
    assert_allclose(reloaded(results, remove_data=True).predict(new_data), expected, atol=1e-9, err_msg=text)


def test_patsy_internals():
    assert get_categorical_spec(patsy.builtins.C([1], patsy.Sum, [2, 1])) == ([1], patsy.Sum, [2, 1])
    assert get_categorical_spec([1]) is None
    assert get_transform_class(scale_by_max) is MaxScaler and get_transform_class(np.log) is None
