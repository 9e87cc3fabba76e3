"""Fits and learning paths saved in format 2 or later, against the values that they were saved with."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gmeest
from tests.saved_files import (
    FORMAT2_DIRECTORY,
    assert_saved_update,
    assert_saved_values,
    get_last_results,
    get_last_sample,
    get_update_options,
    list_saved_files,
    select_update_sample,
)
from tests.support import reloaded

KINDS = [
    "regression",
    "panel",
    "exact",
    "selection",
    "instruments",
    "system",
    "choice",
    "choice_gjp",
    "censored",
    "generalized",
    "nonlinear",
    "path",
]
FILES = list_saved_files(KINDS)

pytestmark = pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")


@pytest.mark.parametrize("saved", FILES, ids=str)
def test_file_has_saved_values_before_and_after_saving_again(saved):
    expected = saved.expected
    sample = select_update_sample(saved.read_csv("rows.csv"), expected)
    exog = sample[1][:4] if "arrays" in expected else sample.head(4)
    for loaded in (saved.load(), reloaded(saved.load())):
        results = get_last_results(loaded)
        assert list(results.params.index) == expected["names"]
        assert results.cov_type == expected["cov_type"]
        assert_saved_values(get_last_sample(loaded), expected, saved.has_rows)
        assert_allclose(results.predict(exog), expected["predict"], rtol=1e-9, atol=1e-12)
        if "path" in expected:
            assert_saved_values(loaded, expected["path"], saved.has_rows)
        assert expected["names"][1] in str(loaded.summary())


@pytest.mark.parametrize("saved", [saved for saved in FILES if saved.expected_update], ids=str)
def test_update_matches_saved_update(saved):
    loaded = saved.load()
    sample = select_update_sample(saved.read_csv("rows.csv"), saved.expected)
    updated = get_last_results(loaded.update(sample, **get_update_options(loaded)))
    if updated.fit_options.memory != "auto":  # which has a new method: see tests/learning/test_drift.py
        assert_saved_update(updated.last_sample, saved.expected_update)
    assert_allclose(reloaded(updated).bse, updated.bse)


@pytest.mark.parametrize("saved", [saved for saved in FILES if saved.has_rows], ids=str)
def test_rows_give_robust_covariance_and_can_be_removed(saved):
    loaded = saved.load()
    results = get_last_results(loaded)
    robust = results.get_robustcov_results("asymptotic" if results.saved_kind == "exact" else "HC1")
    assert_allclose(robust.params, results.params, rtol=1e-5, atol=1e-6)
    assert np.isfinite(robust.bse).all()
    assert str(reloaded(loaded, remove_data=True).summary()) == str(loaded.summary())


@pytest.mark.parametrize("saved", list_saved_files(["study"]), ids=str)
def test_study_has_saved_values_before_and_after_saving_again(saved):
    for loaded in (saved.load(), reloaded(saved.load())):
        assert_saved_values(loaded, saved.expected, saved.has_rows)
        assert list(loaded.table["learner"].unique()) == saved.expected["learners"]
        assert "pooled OLS" in str(loaded.summary())


@pytest.mark.parametrize("name", ["gme_range", "gme_three_sigma", "gce_priors", "choice_binary_updated"])
def test_inexact_format_2_summary_is_replaced_by_stored_rows(name):
    loaded = gmeest.load(FORMAT2_DIRECTORY / f"{name}.gmeest")
    updated = loaded.update(pd.read_csv(FORMAT2_DIRECTORY / "rows.csv").query("t == 2"))
    assert updated.get_solved_sample().has_pooled_rows


@pytest.mark.parametrize(
    ("name", "expected"), [("gme_hac", "maxlags=2"), ("gme_bootstrap", "pairs, 99 draws")]
)
def test_update_keeps_format_2_covariance_keywords(name, expected):
    loaded = gmeest.load(FORMAT2_DIRECTORY / f"{name}.gmeest")
    updated = loaded.update(pd.read_csv(FORMAT2_DIRECTORY / "rows.csv").query("t == 2"))
    assert updated.uncertainty.detail == expected
