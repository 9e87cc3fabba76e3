"""Missing values in terms, their evaluation on later rows, and syntax from other languages."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from gmeest.data.dataset import Source, read_dataset
from gmeest.errors import GMEError
from gmeest.io.designs import decode_design, encode_design

NAN = np.nan
zscore = stats.zscore
DATA = pd.DataFrame(
    {
        "y": [1.0, 3, 2, 5, 4, 7],
        "x": [1, 2, 4, 8, 16, 32],
        "s": [2, NAN, -1, NAN, 3, 0],
        "m": [True, False, True, True, False, True],
        "b": [True, None, False, True, True, False],
        "d": [1, NAN, 0, 1, 0, 0],
        "g": ["a", "b", None, "a", "b", "b"],
        "unit": [1, 1, 1, 2, 2, 2],
    }
)


def is_positive(values):
    return values > 0


def is_missing(values):
    return values.isna()


def floor_in_place(values):
    values[values < 4] = 4
    return values


def subtract_mean(values):
    return values - values.mean()


def impute_median(values):
    return values.fillna(values.median())


def clip_upper_tail(values):
    return values.clip(upper=values.quantile(0.95))


def require_non_negative(values):
    if (values < 0).any():
        raise ValueError("negative")
    return values


def read_formula(formula, data=DATA, subset=None, env=None, **options):
    return read_dataset(Source.from_formulas({"": formula}, data, env or globals(), subset), **options)


def read_block(*args, **options):
    return read_formula(*args, **options).blocks[""]


def read_later_block(design, data, subset=None):
    return read_dataset(Source.from_table(data, subset), {"": decode_design(encode_design(design))}).blocks[
        ""
    ]


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("np.where(m, s, 0)", [2, 0, -1, NAN, 0, 0]),
        ("np.fmax(s, 0)", [2, 0, 0, 0, 3, 0]),
        ("s.groupby(unit).transform('mean')", [0.5, 0.5, 0.5, 1.5, 1.5, 1.5]),
        ("x.groupby(unit).transform('shift')", [NAN, 1, 2, NAN, 8, 16]),
        ("center(x).shift(1)", np.array([NAN, 1, 2, 4, 8, 16]) - 12.4),
        ("standardize(x, rescale=False).diff()", [NAN, 1, 2, 4, 8, 16]),
        ("x.sort_values(ascending=False).shift(1)", [2, 4, 8, 16, 32, NAN]),
        ("np.log(s).where(s > 0)", np.log([2, NAN, NAN, NAN, 3, NAN])),
        ("center(x=s)", [1, NAN, -2, NAN, 2, -1]),
        ("np.sqrt(x * x, where=s > 0, out=np.zeros(len(x)))", [1, NAN, 0, NAN, 16, 0]),
        ("I(s > 0)", [1, NAN, 0, NAN, 1, 0]),
        ("I(~(s > 0))", [0, NAN, 1, NAN, 0, 1]),
        ("I((s > 0) * x.shift(1))", [NAN, NAN, 0, NAN, 8, 0]),
        ("I((s > 0) & m)", [1, 0, 0, NAN, 0, 0]),
        ("I((s > 0).astype(int))", [1, NAN, 0, NAN, 1, 0]),
        ("I((s > 0).shift(1))", [NAN, 1, NAN, 0, NAN, 1]),
        ("I((s > 0).fillna(False))", [1, 0, 0, 0, 1, 0]),
        ("I(s.values > 0)", [1, NAN, 0, NAN, 1, 0]),
        ("I(g == 'a')", [1, 0, NAN, 1, 0, 0]),
        ("np.exp(0 * (s > 0))", [1, NAN, 1, NAN, 1, 1]),
        ("np.where(s > 0, x, 0)", [1, NAN, 0, NAN, 16, 0]),
        ("np.where(m, s > 0, 5)", [1, 5, 0, NAN, 5, 0]),
        ("np.where(d, x, 0)", [1, NAN, 0, 8, 0, 0]),
        ("np.where(b, x, 0)", [1, NAN, 0, 8, 16, 0]),
        ("np.select([s > 2, s > 0], [7, 8], 7)", [8, NAN, 7, NAN, 7, 7]),
        ("x.where(s > 0, 0)", [1, NAN, 0, NAN, 16, 0]),
        ("np.digitize(s, [0, 2.5])", [1, NAN, 0, NAN, 2, 1]),
        ("is_positive(s)", [1, NAN, 0, NAN, 1, 0]),
        ("s.gt(-5)", [1, NAN, 1, NAN, 1, 1]),
        ("s.astype(bool)", [1, NAN, 1, NAN, 1, 0]),
        ("g.isin(['a'])", [1, 0, NAN, 1, 0, 0]),
        ("g.str.startswith('a')", [1, 0, NAN, 1, 0, 0]),
        ("is_missing(s)", [0, 1, 0, 1, 0, 0]),
        ("g.notna()", [1, 1, 0, 1, 1, 1]),
        ("np.isfinite(s)", [1, 0, 1, 0, 1, 1]),
        ("b.fillna(False)", [1, 0, 0, 1, 1, 0]),
        ("I(b * x)", [1, NAN, 0, 8, 16, 0]),
        ("center(s > 0)", [0.5, NAN, -0.5, NAN, 0.5, -0.5]),
        ("I(m ^ (x > 3))", [1, 0, 0, 0, 1, 0]),
        ("m | (x > 20)", [1, 0, 1, 1, 0, 1]),
        ("I((x * 2) & 4)", [0, 4, 0, 0, 0, 0]),
        ("I(x ** 20)", 2.0 ** (20 * np.arange(6))),
        ("I(x ** -1)", 0.5 ** np.arange(6)),
        ("floor_in_place(x) + I(x + 0)", [1, 2, 4, 8, 16, 32]),
    ],
)
def test_missing_values_propagate_through_term(term, expected):
    actual = read_formula(f"y ~ {term}")
    values = pd.Series(actual.blocks[""].exog[:, -1], actual.labels).reindex(DATA.index)
    assert_allclose(values, expected)
    assert_allclose(actual.blocks[""].design.exog(DATA)[0][:, -1], expected)


def test_missing_value_in_single_new_row():
    design = read_block("y ~ is_missing(s) + x").design
    assert design.exog({"s": NAN, "x": 3})[0].tolist() == [[1, 1, 3]]
    assert np.isnan(read_block("y ~ is_positive(s)").design.exog({"s": NAN})[0]).all()


def test_error_names_source_of_missing_value():
    with pytest.raises(GMEError, match=r"in 's' \(2\), 'I\(s \+ x.shift\(1\)\)' \(1\)"):
        read_formula("y ~ I(s + x.shift(1))", missing="raise")


@pytest.mark.parametrize("term", ["np.sqrt(s)", "I(1 - np.sqrt(s))", "I(s / s)", "center(np.log(x - 1))"])
def test_undefined_arithmetic_raises(term):
    with pytest.raises(GMEError, match="is not finite"):
        read_formula(f"y ~ {term}")


def test_lags_read_excluded_rows():
    first = read_block("y ~ 0 + x.shift(1)", subset=DATA["unit"] == 2)
    assert first.exog.ravel().tolist() == [4, 8, 16]
    assert read_later_block(first.design, DATA, [2, 5]).exog.ravel().tolist() == [2, 16]
    formulas = {"o": "np.log(w) ~ 0 + x.shift(1)", "s": "~ x"}
    source = Source.from_formulas(formulas, DATA.assign(w=[0, 1, 0, 2, 0, 3]), {})
    actual = read_dataset(source, selection=("o", "s"))
    assert actual.blocks["o"].exog[actual.selected].ravel().tolist() == [1, 4, 16]


def test_excluded_rows_may_be_invalid():
    data = DATA.assign(v=["n/a", 1, 2, 3, 4, 5], u=[-1, 1, 2, 3, 4, 5])
    actual = read_block("y ~ 0 + v + np.log(u) + require_non_negative(u)", data, subset=DATA.index > 0)
    assert_allclose(actual.exog[1], [2, np.log(2), 2])


@pytest.mark.parametrize(
    "term",
    [
        *["I(x / x.std())", "I(x - np.mean(x))", "I(x > x.median())", "s.fillna(s.mean())"],
        *["I(x - x[m].max())", "I(center(x) / center(x).max())", "I(x + np.zeros(len(x)))"],
    ],
)
def test_a_statistic_keeps_its_first_value(term):
    first = read_block(f"y ~ {term}")
    assert_allclose(read_later_block(first.design, DATA[3:]).exog, first.exog[3:])
    assert_allclose(first.design.exog(DATA.iloc[3])[0], first.exog[3:4])


@pytest.mark.parametrize(
    "term",
    [
        *["pd.qcut(x, 2)", "pd.qcut(x, 2, labels=False)", "pd.cut(x, 2, labels=False)", "x.rank()"],
        *[
            "subtract_mean(x)",
            "zscore(x)",
            "impute_median(s)",
            "clip_upper_tail(x)",
            "I(x.sum() / len(x) * x)",
        ],
        *["pd.factorize(g, sort=True)[0]", "x.cumsum()", "np.arange(len(x))", "x.groupby(unit).cumcount()"],
        *["x.groupby(unit).transform('mean')", "m.groupby(unit).transform('mean')", "x.cummax()"],
        "x.groupby(unit).transform(lambda v: v - v.mean())",
    ],
)
def test_sample_dependent_term_raises_on_new_rows(term):
    first = read_block(f"y ~ {term}")
    assert_allclose(read_later_block(first.design, DATA).exog, first.exog)
    assert_allclose(read_later_block(first.design, DATA, [1, 4]).exog, first.exog[[1, 4]])
    for operation in (lambda: read_later_block(first.design, DATA[1:]), lambda: first.design.exog(DATA[3:5])):
        with pytest.raises(GMEError, match=r"depends on all the rows.*standardize or fixed bins"):
            operation()


@pytest.mark.parametrize(
    "term",
    [
        *["x.shift(-1).fillna(0)", "s.bfill()", "x.rolling(3, center=True, min_periods=1).mean()"],
        *["x.groupby(g).shift(1)", "x.groupby(unit).transform(lambda v: v.diff())"],
        *["pd.cut(x, [0, 5, 50])", "g.map({'a': 1, 'b': 2})", "require_non_negative(x)"],
    ],
)
def test_lags_and_fixed_bins_take_new_rows(term):
    assert_allclose(
        read_later_block(read_block(f"y ~ {term}").design, DATA[1:]).exog,
        read_block(f"y ~ {term}", DATA[1:]).exog,
    )


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x^2", r"write I\(x\*\*2\)"),
        ("y ~ I(x^2)", r"write I\(x\*\*2\)"),
        ("y ~ x + x**2", r"as in I\(x\*\*2\)"),
        ("y ~ g * np.log(x) ** 3 + I(x**2)", r"as in I\(np.log\(x\)\*\*3\)"),
        ("y**2 ~ x", r"as in I\(y\*\*2\)"),
        ("y ~ x | unit", "absorb="),
        ("y ~ x + (1 | g)", "absorb="),
        ("y ~ factor(x)", "Did you mean 'C'"),
        ("y ~ log(x)", "Write np.log"),
        ("y ~ poly(x, 2)", "Write the powers"),
        ("y ~ a.b", r"as Q\('a.b'\)"),
        ("y ~ year", "reset_index"),
        ("y ~ Q(nothing)", "which column"),
        ("y ~ x +", "Cannot read the formula"),
        ("y ~ lambda", "not a Python expression"),
        ("y + x ~ s", "one outcome"),
        ("C(y) ~ x", "one numeric column"),
        ("y ~ 0", "gives no columns"),
        ("y ~ x.mean()", "a value for each of 6 rows"),
        ("y ~ C(np.outer(x, [1, 2]))", "several columns"),
        ("y ~ C(g, Treatment('z'))", "reference level 'z'"),
        ("y ~ C(g, [[1], [2], [3]])", "3 rows for 2 levels"),
        ("y ~ C(g, 'Sum')", "Cannot code"),
        ("y ~ C(g, levels=['a'])", "Unknown level"),
        ("y ~ bs(x, df=2)", "too small"),
        ("y ~ bs(np.outer(x, [1, 2]), df=4)", "one column"),
        ("y ~ I(1e200 * x):I(1e200 * y)", "is not finite"),
        ("y ~ I(x * any(s > 5))", "condition in it has missing values"),
        (["y", "x"], "must be a string"),
    ],
)
def test_invalid_formula_raises(formula, message):
    with pytest.raises(GMEError, match=message):
        read_formula(formula, DATA.assign(**{"a.b": 1}).rename_axis("year"))


def test_power_of_sum_crosses_terms():
    assert read_block("y ~ (x + unit)**2 + x:unit + I(x**2)").design.names[-2:] == ["x:unit", "I(x ** 2)"]


def test_a_quoted_variable_keeps_its_column():
    env = {"name": "x"}
    design = read_block("y ~ Q(name)", env=env).design
    env["name"] = "unit"
    assert read_later_block(design, DATA).exog[:, 1].tolist() == DATA["x"].tolist()


def test_column_keys_are_independent_of_spelling():
    first = read_block("y ~ x * unit * g").design
    second = read_block("y ~ C(g) * Q('unit') * x").design
    columns = [dict(zip(d.column_keys, d.exog(DATA[:2])[0].T.tolist(), strict=True)) for d in (first, second)]
    assert columns[0] == columns[1] and len(columns[0]) == 8


@pytest.mark.parametrize(
    ("first", "second"), [(["03", "A"], [3, 3]), ([3, 4], ["03", "A"]), (["A", "B"], [7, 7])]
)
def test_code_that_changes_type_between_chunks_raises(first, second):
    design = read_block("y ~ C(code)", DATA[:2].assign(code=first)).design
    with pytest.raises(GMEError, match="dtype="):
        read_later_block(design, DATA[:2].assign(code=second))


def test_code_of_two_types_in_one_column_raises():
    data = DATA.assign(code=["03", "A", "A", 3, 4, 4])
    for operation in (
        lambda: read_formula("y ~ C(code)", data),
        lambda: read_formula("y ~ x", data, factors={"absorb": "code"}),
        lambda: read_formula("y ~ x", data).align(["unit", "code"], "groups"),
    ):
        with pytest.raises(GMEError, match=r"'03'.*dtype="):
            operation()
