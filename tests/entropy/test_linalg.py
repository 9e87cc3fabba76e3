"""Triangular factors."""

import numpy as np
import pytest

from gmeest.entropy import linalg


@pytest.mark.parametrize("added_row_count", [0, 7, 150])
def test_compress_rows_updates_a_large_triangle(added_row_count):
    rng = np.random.default_rng(0)
    triangle = np.triu(rng.normal(size=(160, 160)))
    triangle[[0, 40]] = 0.0
    rows = np.vstack([rng.normal(size=(added_row_count, 160)), triangle])
    factor = linalg.compress_rows(rows[None])[0]
    assert np.array_equal(factor, np.triu(factor))
    np.testing.assert_allclose(factor.T @ factor, rows.T @ rows, atol=1e-10)
