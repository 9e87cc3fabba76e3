"""Beliefs saved in format 2 or later, against the values that they were saved with."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_less

from tests.saved_files import assert_saved_values, list_saved_files, select_update_sample
from tests.support import reloaded

FILES = list_saved_files(["beliefs"])


def assert_conditional_means(beliefs, known, expected, tolerance):
    """Compare the means given ``known``, with ``tolerance`` in conditional standard deviations."""
    means = beliefs.diagnose(known, rng=0, draws=10_000)["mean"].to_numpy()
    assert_array_less(np.abs(means - expected["mean"]), tolerance * np.array(expected["std"]) + 1e-9)


@pytest.mark.parametrize("saved", FILES, ids=str)
def test_file_has_saved_values_before_and_after_saving_again(saved):
    expected = saved.expected
    for beliefs in (saved.load(), reloaded(saved.load())):
        assert beliefs.variables == expected["variables"]
        assert list(beliefs.weights.index) == expected["terms"]
        assert_saved_values(beliefs, expected, saved.has_rows)
        assert beliefs.harmony(expected["point"]) == pytest.approx(expected["harmony"])
    assert_conditional_means(beliefs, expected["known"], expected, tolerance=0.06)
    assert "x1" in str(beliefs.summary())
    if "forecast" in expected and saved.has_rows:
        assert_allclose(beliefs.forecast(2, rng=0, draws=20_000), expected["forecast"], atol=0.06)


@pytest.mark.parametrize("saved", [saved for saved in FILES if saved.expected_update], ids=str)
def test_update_matches_saved_update(saved):
    expected = saved.expected
    sample = select_update_sample(saved.read_csv("rows.csv"), expected)[expected["columns"]]
    updated = reloaded(saved.load().update(sample, rng=0, **expected["update_options"]))
    assert updated.nobs == pytest.approx(saved.expected_update["nobs"])
    assert_conditional_means(updated, expected["known"], saved.expected_update, tolerance=0.1)
