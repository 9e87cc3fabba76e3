"""Make exact the linear dependencies that hold up to a known rounding error.

Shares that sum to one do so only to 1e-7 in float32. In float64 that rounding error would identify a
direction of the coefficients, with estimates of the order of 1e6.
"""

import numpy as np

from gmeest._jit import Array

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
# A column is examined if its residual on the preceding columns is below this fraction of its norm,
_CANDIDATE_RESIDUAL = 1e-5
# or below this multiple of its rounding error.
_CANDIDATE_ERROR_RATIO = 100.0


def restore_dependencies(
    matrix: Array, rounding_errors: Array, is_float32: Array, weights: Array | None = None
) -> Array:
    """Replace each column whose residual on other columns is within rounding error by its fitted values.

    ``rounding_errors`` bounds the norm of each column's error, under ``weights``. Columns in ``is_float32``
    are replaced before the others, and columns without error never. If there is nothing to replace,
    ``matrix`` itself is returned.
    """
    if len(matrix) <= matrix.shape[1]:
        return matrix
    weighted = matrix if weights is None else matrix * np.sqrt(weights)[:, None]
    gram = weighted.T @ weighted
    norms = np.sqrt(np.diag(gram))
    norms = np.where(norms > 0, norms, 1.0)
    thresholds = np.maximum(_CANDIDATE_RESIDUAL * norms, _CANDIDATE_ERROR_RATIO * rounding_errors)
    if np.linalg.eigvalsh(gram / thresholds / thresholds[:, None])[0] > 1:
        return matrix

    order = np.argsort(is_float32, kind="stable")
    triangle = np.asarray(np.linalg.qr(weighted[:, order], mode="r"))
    is_candidate = np.abs(np.diag(triangle)) < thresholds[order]
    result = matrix
    for position in np.flatnonzero(is_candidate & (rounding_errors[order] > 0)):
        basis_positions = np.flatnonzero(~is_candidate[:position])
        basis = order[basis_positions]
        column = order[position]
        basis_triangle = triangle[:, basis_positions]
        estimates = np.linalg.lstsq(basis_triangle / norms[basis], triangle[:, position])[0] / norms[basis]
        tolerance = rounding_errors[column] + np.abs(estimates) @ rounding_errors[basis]
        # Integer coefficients are tried first, as they give the same dependency in every sample of a chain.
        for coefficients in (np.rint(estimates), estimates):
            if np.linalg.norm(triangle[:, position] - basis_triangle @ coefficients) <= tolerance:
                result = matrix.copy() if result is matrix else result
                result[:, column] = matrix[:, basis] @ coefficients
                break
    return result
