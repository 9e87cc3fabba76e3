"""Fits and learning paths saved in format 1, against the values that they were saved with."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_less

import gmeest
from tests.saved_files import SAVED_DIRECTORY, clip_saved_intervals, get_last_results, get_update_options
from tests.support import reloaded

DIRECTORY = SAVED_DIRECTORY / "format1"
NAMES = sorted(path.name.removesuffix("_bare.gmeest") for path in DIRECTORY.glob("*_bare.gmeest"))
ROWS = pd.read_csv(DIRECTORY / "rows.csv").assign(const=1.0)
UPDATE_ROWS = ROWS.query("t == 2")

every_suffix = pytest.mark.parametrize("suffix", ["", "_bare"])
pytestmark = pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")


def load_file(name, suffix):
    return gmeest.load(DIRECTORY / f"{name}{suffix}.gmeest")


def read_expected(name):
    return json.loads((DIRECTORY / f"{name}.json").read_text())


def assert_values_equal(actual, expected, name):
    assert_allclose(np.asarray(actual, float), np.array(expected, float), rtol=1e-9, atol=1e-12, err_msg=name)


@every_suffix
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_file_has_saved_values(name, suffix, is_saved_again):
    loaded = load_file(name, suffix)
    if is_saved_again:
        loaded = reloaded(loaded)
    results = get_last_results(loaded).last_sample
    expected = read_expected(name)
    del expected["update"]
    expected_row_values = expected.pop("rows")
    assert list(results.params.index) == expected.pop("names")
    assert results.cov_type == expected.pop("cov_type")
    exog = UPDATE_ROWS if name == "arrays" else UPDATE_ROWS.query("g != 'c'")
    assert_values_equal(results.predict(exog.head(4)), expected.pop("predict"), "predict")
    for key, values in expected.pop("path", {}).items():
        assert_values_equal(getattr(loaded, key), values, key)
    for key, values in expected.items():
        actual = getattr(results, key)
        actual = actual() if callable(actual) else actual
        assert_values_equal(actual, clip_saved_intervals(results, key, values), key)
    if not suffix:
        for key, values in expected_row_values.items():
            assert_values_equal(np.asarray(getattr(results, key))[:4], values, key)
    assert results.params.index[1] in str(loaded.summary())


@every_suffix
@pytest.mark.parametrize("name", [name for name in NAMES if name != "convex"])
def test_update_matches_saved_update(name, suffix):
    loaded = load_file(name, suffix)
    updated = get_last_results(loaded.update(UPDATE_ROWS, **get_update_options(loaded)))
    expected = read_expected(name)["update"]
    if name.startswith("latent"):  # those chains kept the first sample's z*, and a fit to all rows does not
        expected["params"][updated.params.index.get_loc("select_Intercept")] = updated.latent_support.mean()
    assert_array_less(np.abs(updated.params - expected["params"]), 0.3 * np.array(expected["bse"]) + 1e-6)
    assert_allclose(reloaded(updated).bse, updated.bse)


@every_suffix
def test_update_under_convex_constraint_matches_pooled_fit(suffix):
    """The saved update is no reference, as it is 0.7 standard errors from the fit to all rows."""
    import cvxpy as cp

    loaded = load_file("convex", suffix)
    first_rows = ROWS.loc[load_file("convex", "").resid.index]
    formula = loaded.model.formula.replace("center(x1)", f"I(x1 - {first_rows['x1'].mean()})")
    pooled = gmeest.GME.from_formula(
        formula,
        pd.concat([first_rows, UPDATE_ROWS]),
        support=(-5, 5),
        error_support=loaded.error_support,
        constraints=lambda params: cp.norm1(params[1:]) <= 0.8,
    ).fit()
    # A new level's coefficient comes last in a chain.
    expected = pooled.params.iloc[[0, 1, 3, 4, 2]]
    assert_allclose(loaded.update(UPDATE_ROWS).params, expected, atol=0.01 if suffix else 1e-4)
