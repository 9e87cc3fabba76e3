"""The rank policy of the regression models: when a singular value or an eigenvalue counts as zero.

Tolerances are relative, and apply to a matrix whose rows or columns have been scaled to unit norm, so that no
rank depends on units.
"""

import numpy as np

from gmeest._jit import Array

# Decides which combinations of coefficients a design identifies. It is the smallest of the three, as a
# polynomial in calendar years has genuine singular values near 1e-11.
DESIGN_TOLERANCE = 1e-13
# For restrictions, hypotheses, and factors that are computed from a design.
SINGULAR_VALUE_TOLERANCE = 1e-12
# For a covariance or a Gram matrix, whose eigenvalues have rounding errors of about 1e-16 times its order.
EIGENVALUE_TOLERANCE = 1e-13


def find_nonzero_singular_values(singular_values: Array) -> Array:
    """Return a mask of the values that are not negligible beside the largest along the last axis."""
    return singular_values > SINGULAR_VALUE_TOLERANCE * singular_values.max(
        axis=-1, keepdims=True, initial=0.0
    )


def compute_row_rank(matrix: Array) -> int:
    """Return the number of linearly independent rows, whatever their scales."""
    norms = np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-300)
    return int(find_nonzero_singular_values(np.linalg.svd(matrix / norms, compute_uv=False)).sum())


def compute_whitening(covariance: Array) -> Array:
    """Return W, of shape (order, rank), such that W' covariance W = I. W W' is a generalized inverse."""
    standard_deviations = np.sqrt(np.maximum(np.diagonal(covariance), 0.0))
    scale = 1 / np.where(standard_deviations > 0, standard_deviations, np.inf)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance * scale * scale[:, None])
    is_nonzero = eigenvalues > EIGENVALUE_TOLERANCE * eigenvalues.max(initial=0.0)
    return scale[:, None] * eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
