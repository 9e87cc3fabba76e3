"""The moment forms of a regression, which replace the N data rows by K moment conditions."""

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.program import QuadraticLoss


def compute_cross_moments(cross_products: CrossProducts) -> QuadraticLoss:
    """Return the rows of X'y / N = X'X beta / N + e."""
    least_squares = cross_products.quadratic_loss
    return QuadraticLoss.from_matrix(
        least_squares.factor.mT
        @ least_squares.matrix
        / np.maximum(cross_products.total_weight, 1e-300)[:, None, None]
    )


def compute_orthogonal_moments(cross_products: CrossProducts) -> QuadraticLoss:
    """Return the rows of Q'y = Q'X beta + e, with X = QR. These errors have the scale of the data's."""
    columns = cross_products.quadratic_loss.matrix.copy()
    return QuadraticLoss.from_matrix(_compute_echelon_factor(columns, min(columns.shape[1:]) - 1))


def _compute_echelon_factor(columns: Array, max_rank: int) -> Array:
    """Return Q'[X, y] by Gram-Schmidt, skipping dependent columns, which QR gives arbitrary directions."""
    batch_size, _, column_count = columns.shape
    min_norms = 1e-12 * np.linalg.norm(columns, axis=1)
    factor = np.zeros((batch_size, max_rank, column_count))
    ranks = np.zeros(batch_size, dtype=int)
    for j in range(column_count - 1):
        norms = np.linalg.norm(columns[:, :, j], axis=1)
        independent = np.flatnonzero((norms > min_norms[:, j]) & (ranks < max_rank))
        if len(independent):
            direction = columns[independent, :, j] / norms[independent, None]
            row = (direction[:, None] @ columns[independent])[:, 0]
            columns[independent] -= direction[:, :, None] * row[:, None]
            factor[independent, ranks[independent]] = row
            ranks[independent] += 1
    return factor
