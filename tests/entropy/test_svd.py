"""Each route of `compute_svd`, against LAPACK."""

import numpy as np
import pytest

from gmeest.entropy.svd import compute_svd

TRANSFORMS = {
    "plain": lambda matrix: matrix,
    "graded columns": lambda matrix: matrix * np.logspace(-12, 0, matrix.shape[2]),
    "duplicate columns": lambda matrix: matrix[:, :, np.arange(matrix.shape[2]) // 2],
    "two nonzero rows": lambda matrix: matrix * (np.arange(matrix.shape[1]) < 2)[:, None],
    "orthogonal columns": lambda matrix: np.eye(*matrix.shape[1:])[None] * np.arange(matrix.shape[2]),
    "tiny": lambda matrix: 1e-120 * matrix,
    "zero": lambda matrix: 0 * matrix,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("shape", [(1, 1), (6, 4), (4, 9), (14, 12), (20, 15), (200, 6), (6, 200)])
def test_decomposition_matches_lapack(shape, transform):
    matrix = TRANSFORMS[transform](np.random.default_rng(0).normal(size=(3, *shape)))
    expected = np.linalg.svd(matrix, compute_uv=False)
    tolerance = 1e-14 * expected.max()
    left, values, right = compute_svd(matrix)
    np.testing.assert_allclose(values, expected, rtol=0, atol=tolerance)
    np.testing.assert_allclose(left * values[:, None] @ right, matrix, rtol=0, atol=tolerance)
    is_identified = values[0] > 10 * tolerance
    for vectors in (left[0].T[is_identified], right[0, is_identified]):
        np.testing.assert_allclose(vectors @ vectors.T, np.eye(len(vectors)), atol=1e-13)
