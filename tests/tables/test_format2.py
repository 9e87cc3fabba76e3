"""Tables, transitions and weights saved in format 2 or later, against their saved values."""

import pytest
from numpy.testing import assert_allclose

from gmeest import MarkovGCE
from tests.saved_files import assert_saved_update, assert_saved_values, list_saved_files
from tests.support import reloaded

FILES = list_saved_files(["table", "markov", "weights"])


@pytest.mark.parametrize("saved", FILES, ids=str)
def test_file_has_saved_values_before_and_after_saving_again(saved):
    loaded = saved.load()
    saved_again = reloaded(loaded)
    assert_saved_values(loaded, saved.expected, saved.has_rows)
    assert_saved_values(saved_again, saved.expected, saved.has_rows)
    assert str(saved_again.summary()) == str(loaded.summary()) != ""


@pytest.mark.parametrize("saved", [saved for saved in FILES if saved.expected_update], ids=str)
def test_markov_update_matches_saved_update(saved):
    counts = saved.read_csv("counts.csv", index_col="year")
    updated = MarkovGCE(counts.loc[2009:], prior=saved.load()).fit()
    assert_saved_update(updated, saved.expected_update)
    assert_allclose(reloaded(updated).bse, updated.bse)
