"""The classical estimators, written plainly, for tests and benchmarks to compare with."""

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import nnls


def sum_margin(table, axes):
    return table.sum(axis=tuple(axis for axis in range(table.ndim) if axis not in axes))


def fit_proportionally(prior, margins, sweeps=2000):
    """Deming and Stephan's method; on two axes it is RAS. ``margins`` maps axes to totals."""
    table = np.array(prior, dtype=float)
    for _ in range(sweeps):
        for axes, totals in margins.items():
            others = [axis for axis in range(table.ndim) if axis not in axes]
            table *= np.expand_dims(totals / sum_margin(table, axes), others)
    return table


def fit_gras(prior, rows, columns, sweeps=2000):
    """Generalised RAS, for a prior with a positive cell in every row and column."""
    positive = np.maximum(prior, 0)
    negative = np.maximum(-prior, 0)

    def compute_factor(target, positive_part, negative_part):
        return (target + np.sqrt(target**2 + 4 * positive_part * negative_part)) / (2 * positive_part)

    column_factors = np.ones(len(columns))
    for _ in range(sweeps):
        row_factors = compute_factor(rows, positive @ column_factors, negative @ (1 / column_factors))
        column_factors = compute_factor(columns, row_factors @ positive, (1 / row_factors) @ negative)
    return np.outer(row_factors, column_factors) * positive - negative / np.outer(row_factors, column_factors)


def fit_restricted_least_squares(before, after):
    """The transition matrix of least squared error, with rows that are probabilities."""
    origins = before.shape[1]
    destinations = after.shape[1]
    cell_count = origins * destinations
    matrix = np.vstack(
        [
            block_diag(*[before] * destinations),
            1e3 * np.hstack([np.eye(origins)] * destinations),
            1e-7 * np.eye(cell_count),
        ]
    )
    # The last rows break ties towards equal probabilities.
    response = np.r_[after.T.ravel(), np.full(origins, 1e3), np.full(cell_count, 1e-7 / destinations)]
    return nnls(matrix, response, maxiter=100 * cell_count)[0].reshape(destinations, origins).T


def compute_misplaced_share(flows, truth):
    """Return the fraction of units that must be reassigned to turn ``flows`` into ``truth``."""
    return np.abs(np.asarray(flows) - np.asarray(truth)).sum() / 2 / np.asarray(truth).sum()
