"""Bad input gets an error that names its cause."""

import re

import numpy as np
import pandas as pd
import pytest

from gmeest.data.dataset import Source, read_dataset
from gmeest.data.environment import get_caller_environment
from gmeest.data.formula.reading import build_first_table
from gmeest.data.restrictions import parse_restrictions
from gmeest.data.splitting import split_samples
from gmeest.errors import GMEError, validate_count
from gmeest.io.designs import decode_stored
from gmeest.report.summary import Table

DATA = pd.DataFrame({"y": [1, 3, 2, 5, 4, 7], "x": [6, 2, 3, 1, 5, 4], "g": list("abcabc"), "s": [0, 1] * 3})
ENDOG = DATA["y"].to_numpy()
EXOG = DATA[["x", "s"]].to_numpy()
SORTED = DATA.sort_values("x")
RAGGED = [[1], [2, 3]] * 3


def read_formula(text, data=DATA, subset=None, **options):
    return read_dataset(Source.from_formulas({"": text}, data, {}, subset), **options)


def read_arrays(endog=ENDOG, exog=EXOG, **options):
    return read_dataset(Source.from_arrays({"": (endog, exog)}), **options)


def read_selection(outcome, selection, data=DATA):
    return read_dataset(Source.from_formulas({"o": outcome, "s": selection}, data, {}), selection=("o", "s"))


def get_design(dataset):
    return dataset.blocks[""].design


ERROR_CASES = [
    (lambda: read_arrays(exog=None), "exog is needed"),
    (lambda: read_arrays(ENDOG[1:]), "exog has 6 rows, but endog has shape (5,)"),
    (lambda: read_arrays(EXOG), "endog must be one column"),
    (lambda: read_arrays(3), "endog must have one entry for each row"),
    (lambda: read_arrays(exog=EXOG[:, :0]), "at least one column"),
    (lambda: read_arrays(exog=RAGGED), "rows of exog differ in length"),
    (lambda: read_arrays(exog=DATA[["x", "x"]]), "several columns named 'x'"),
    (lambda: read_arrays(exog=DATA[["x", "g"]]), "'g' must be numeric, but holds 'a'"),
    (lambda: read_arrays(exog=np.where(EXOG == 0, np.inf, EXOG)), "Column 'x2' is not finite"),
    (lambda: read_arrays(ENDOG * np.inf), "The outcome 'y' is not finite"),
    (lambda: read_arrays(ENDOG * np.inf, categorical=[""]), "The outcome 'y' is infinite"),
    (lambda: read_arrays(extras={"weights": "w"}), "the model has no data frame"),
    (lambda: read_arrays(extras={"weights": [1, 2]}), "one entry for each of the data's 6 rows"),
    (lambda: read_arrays(extras={"weights": RAGGED}), "rows of weights differ in length"),
    (lambda: read_arrays(extras={"weights": ENDOG * np.inf}), "weights is not finite"),
    (lambda: read_arrays().align([1, None, 1, 2, 2, 2], "groups"), "groups is missing in 1 of"),
    (lambda: read_arrays(missing="omit"), "Unknown value of missing"),
    (lambda: get_design(read_arrays()).exog(np.ones((2, 3))), "the fit's 2 columns"),
    (lambda: get_design(read_arrays()).exog(RAGGED), "differ in length"),
    (lambda: read_arrays(SORTED["y"], pd.DataFrame(EXOG)), "matched in two ways"),
    (lambda: read_arrays(pd.Series(ENDOG), SORTED[["x"]]), "matched in two ways"),
    (lambda: read_formula("y ~ x", SORTED).align(pd.Series(ENDOG), "groups"), "Pass groups as an array"),
    (lambda: read_formula("y ~ x", SORTED, extras={"weights": pd.Series(ENDOG)}), "matched in two ways"),
    (lambda: read_formula("y ~ x", SORTED, DATA["x"] > 1), "matched in two ways"),
    (lambda: read_formula("y ~ x", EXOG), "must be a DataFrame or a dict"),
    (lambda: read_formula("y ~ x", {"y": [1], "x": [1, 2]}), "of one length"),
    (lambda: read_formula("y ~ x", DATA[["y", "x", "x"]]), "2 columns named 'x'"),
    (lambda: read_formula("y ~ x", DATA[:0]), "The data has no rows"),
    (lambda: read_formula("y ~ x", DATA, DATA["x"] > 9), "subset leaves no rows"),
    (lambda: read_formula("y ~ x", DATA, [0, 1, 1, 0, 1, 1]), "unique row labels; got 1 more than once"),
    (lambda: read_formula("y ~ x", DATA.assign(x=1j)), "complex numbers"),
    (lambda: read_formula("y ~ x", DATA.assign(x=pd.Timestamp("2020"))), "dates or times"),
    (lambda: read_formula("y ~ C(x)", DATA.assign(x=RAGGED)), "neither numbers nor categories"),
    (lambda: read_formula("y ~ C(y)", {"y": np.arange(1000)}), "1,000 levels in 1,000 rows"),
    (lambda: read_formula("y ~ C(a):C(b):C(c)", dict.fromkeys("yabc", np.arange(9000) // 2)), "The limit is"),
    (lambda: read_formula("y ~ 0 + g", DATA.assign(g=[("a",), "('a',)"] * 3)), "Two columns would be named"),
    (
        lambda: read_formula("y ~ s", designs={"": get_design(read_arrays(ENDOG, DATA[["x"]]))}),
        "this model differs",
    ),
    (lambda: get_design(read_formula("y ~ x + s")).exog(DATA[["x"]]), "Unknown column 's'"),
    (lambda: get_design(read_formula("y ~ np.vander(x)")).exog(DATA[:2]), "depends on all the rows"),
    (
        lambda: get_design(read_formula("y ~ np.stack(x)", DATA.assign(x=[[1, 2]] * 6))).exog(
            {"x": [[1, 2, 3]]}
        ),
        "gave 2",
    ),
    (lambda: get_design(read_formula("y ~ C(s)")).exog({"s": "1"}), "Did you mean 1, which is not text?"),
    (lambda: build_first_table("y ~ x", DATA, {}), "takes no left side"),
    (lambda: read_selection("~ x", "s ~ x"), "needs an outcome"),
    (lambda: read_selection("y ~ x", "~ x"), "Every row is selected"),
    (lambda: read_selection("y ~ x", "I(x > 9) ~ x"), "No row is selected"),
    (
        lambda: read_selection("y ~ x", "s ~ x", DATA.assign(y=np.nan)),
        "Every selected row has a missing value, in 'y'",
    ),
    (lambda: list(split_samples("data.csv", None)), "an iterable or dict of them"),
    (lambda: list(split_samples(DATA, [1, pd.Timestamp("2020")] * 3)), "cannot be put in order"),
    (lambda: list(split_samples([DATA.assign(t="03"), DATA.assign(t=3)], "t")), "dtype="),
    (lambda: get_caller_environment("here"), "eval_env must be"),
    (lambda: get_caller_environment(10_000), "beyond the outermost caller"),
    (lambda: parse_restrictions([3], ["x"]), "must be text"),
    (lambda: parse_restrictions("`z` = 1", ["x"]), "Unknown coefficient 'z'"),
    (lambda: parse_restrictions("(x", ["x"]), "ends early"),
    (lambda: decode_stored({"name": "f", "pickle": b"", "python": "2.7"}).get(), "by Python 2.7"),
    (lambda: validate_count("reps", 2.5, 1), "reps must be an integer"),
    (lambda: Table(["a"], {"b": []}), "0 entries for 1 rows"),
]


@pytest.mark.parametrize(("call", "message"), ERROR_CASES, ids=[message for _, message in ERROR_CASES])
def test_invalid_input_raises(call, message):
    with pytest.raises(GMEError, match=re.escape(message)), np.errstate(invalid="ignore"):
        call()


@pytest.mark.parametrize(
    "coded",
    [
        DATA["s"] + 1,
        DATA["s"] * DATA["x"],
        DATA["s"].map({0: "at home", 1: "at work"}).astype("category"),
        DATA["s"].astype(str),
    ],
)
def test_hint_for_indicator_gives_valid_formula(coded):
    data = DATA.assign(s=coded)
    with pytest.raises(GMEError, match="indicator 's' must be 0 or 1") as caught:
        read_selection("y ~ x", "s ~ x", data)
    hint = re.findall(r"I\(.*?\)", str(caught.value))[-1]
    assert read_selection("y ~ x", f"{hint} ~ x", data).selected.tolist() == [False, True] * 3


def test_unambiguous_indexes_are_aligned():
    assert read_formula("y ~ x", SORTED[:4]).align(DATA["y"], "groups").tolist() == SORTED["y"][:4].tolist()
    assert read_formula("y ~ x", DATA[2:]).align(pd.Series([1, 2, 3, 4]), "groups").tolist() == [1, 2, 3, 4]
    named = DATA.rename_axis("id")
    assert read_arrays(named.sort_values("x")["y"], named[["x"]]).blocks[""].endog.tolist() == ENDOG.tolist()
