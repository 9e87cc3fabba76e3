"""The means and centered cross products of a regression's columns, which are sufficient for least squares."""

import math
from dataclasses import dataclass

import numpy as np

from gmeest._jit import Array, Input1D, Input2D, Input3D, Output3D, lean_kernel, typed_kernel
from gmeest._lazy import cached_property
from gmeest.entropy.linalg import (
    compress_rows,
    compute_cholesky_factors,
    compute_gram,
    iterate_row_blocks,
    matvec,
)
from gmeest.entropy.program import QuadraticLoss, stack_rows
from gmeest.entropy.support import take_batch

# A column is constant if its standard deviation is below this fraction of its mean.
_CONSTANT_TOLERANCE = 1e-14


@dataclass(frozen=True, eq=False)
class CrossProducts:
    """The weighted moments of Z = [X, y], for a batch of problems.

    The centered cross products (Z - mean)'W(Z - mean) are stored as a factor R, with R'R equal to them.
    """

    row_count: Array  # (batch_size,), the number of observations
    total_weight: Array  # (batch_size,), the sum of their weights
    mean: Array  # (batch_size, K + 1)
    factor: Array  # R, (batch_size, rank, K + 1); triangular, so it reveals no row of the data

    @classmethod
    def from_rows(
        cls, exog: Array, endog: Array, weights: Array, row_count: Array | None = None
    ) -> "CrossProducts":
        """Compute the moments of ``exog`` (batch_size, N, K) and ``endog`` (batch_size, N).

        ``row_count`` defaults to the sum of the ``weights``, which is correct if they are frequencies.
        """
        _, stored_row_count, param_count = exog.shape
        batch_size = max(len(exog), len(endog), len(weights))
        # Subtracting the first row makes a constant column exactly zero, and avoids cancellation.
        origin = stack_rows(exog[:, 0], endog[:, :1])
        mean = np.empty((batch_size, param_count + 1))
        total_weight = np.empty(batch_size)
        if stored_row_count <= param_count + 1:
            columns = _join_columns(exog, endog) - origin[:, None]
            total_weight[:] = weights.sum(axis=1)
            mean[:] = matvec(columns.mT, weights) / np.maximum(total_weight, 1e-300)[:, None]
            factor = compress_rows((columns - mean[:, None]) * np.sqrt(weights)[:, :, None])
        else:
            gram_matrix = compute_gram(exog, weights, endog, origin)
            is_varying = np.empty((batch_size, 1, param_count + 1))
            _center_gram(gram_matrix, mean, total_weight, is_varying)
            factor, is_well_conditioned = compute_cholesky_factors(
                gram_matrix, np.zeros((1, param_count + 1))
            )
            factor *= is_varying
            if np.count_nonzero(is_well_conditioned) < batch_size:
                ill_conditioned = np.flatnonzero(~is_well_conditioned)
                parts = (take_batch(array, ill_conditioned) for array in (exog, endog, weights, origin, mean))
                factor[ill_conditioned] = _compute_factor_by_qr(*parts)
        mean += origin
        if row_count is None:
            row_count = total_weight
        elif len(row_count) < batch_size:
            row_count = row_count.repeat(batch_size)
        return cls(row_count, total_weight, mean, factor)

    def __add__(self, other: "CrossProducts | None") -> "CrossProducts":
        if other is None:
            return self
        total_weight = self.total_weight + other.total_weight
        mean_difference = self.mean - other.mean
        weight_fraction = (self.total_weight / np.maximum(total_weight, 1e-300))[:, None]
        between_row = (np.sqrt(weight_fraction * other.total_weight[:, None]) * mean_difference)[:, None]
        factor = compress_rows(stack_rows(stack_rows(other.factor, self.factor), between_row))
        return CrossProducts(
            self.row_count + other.row_count,
            total_weight,
            other.mean + weight_fraction * mean_difference,
            factor,
        )

    def scale_by(self, multiplier: float) -> "CrossProducts":
        """Return the moments with every row's frequency multiplied by ``multiplier``."""
        return CrossProducts(
            multiplier * self.row_count,
            multiplier * self.total_weight,
            self.mean,
            multiplier**0.5 * self.factor,
        )

    def select(self, columns: Array) -> "CrossProducts":
        """Return the moments of ``columns``, the last of which is the outcome."""
        return CrossProducts(
            self.row_count, self.total_weight, self.mean[:, columns], self.factor[:, :, columns]
        )

    @cached_property
    def _derived(self) -> tuple[Array, Array]:
        batch_size, rank, column_count = self.factor.shape
        column_moments = np.empty((3, batch_size, column_count))
        rows = np.empty((batch_size, rank + 1, column_count))
        _fill_derived_moments(self.factor, self.mean, self.total_weight, column_moments, rows)
        return column_moments, rows

    @property
    def variance(self) -> Array:
        """The weighted variance of each column, (batch_size, K + 1); zero if it is rounding error."""
        return self._derived[0][0]

    @property
    def root_mean_square(self) -> Array:
        """The weighted root mean square of each column, of shape (batch_size, K + 1)."""
        return self._derived[0][1]

    @property
    def norm(self) -> Array:
        """The weighted Euclidean norm of each column, of shape (batch_size, K + 1)."""
        return self._derived[0][2]

    @cached_property
    def quadratic_loss(self) -> QuadraticLoss:
        """Half the weighted sum of squared residuals. Its first row is that of the means."""
        return QuadraticLoss.from_matrix(self._derived[1])

    @property
    def centered_loss(self) -> QuadraticLoss:
        """`quadratic_loss` without the row of the means."""
        return QuadraticLoss.from_matrix(self._derived[1][:, 1:])


@typed_kernel
def _fill_derived_moments(
    factor: Input3D, mean: Input2D, total_weight: Input1D, column_moments: Output3D, rows: Output3D
) -> None:
    """Fill in each column's variance, root mean square and norm, and the ``rows`` of the quadratic loss."""
    batch_size, rank, column_count = factor.shape
    for b in range(batch_size):
        weight = total_weight[b % len(total_weight)]
        for j in range(column_count):
            column_moments[0, b, j] = 0.0
        for i in range(rank):
            for j in range(column_count):
                rows[b, i + 1, j] = factor[b, i, j]
                column_moments[0, b, j] += factor[b, i, j] * factor[b, i, j]
        for j in range(column_count):
            column_mean = mean[b % len(mean), j]
            variance = column_moments[0, b, j] / max(weight, 1e-300)
            if variance <= _CONSTANT_TOLERANCE**2 * column_mean * column_mean:
                variance = 0.0
                for i in range(rank):
                    rows[b, i + 1, j] = 0.0
            rows[b, 0, j] = math.sqrt(weight) * column_mean
            column_moments[0, b, j] = variance
            column_moments[1, b, j] = math.sqrt(variance + column_mean * column_mean)
            column_moments[2, b, j] = math.sqrt(weight) * column_moments[1, b, j]


@lean_kernel
def _center_gram(gram_matrix: Array, mean: Array, total_weight: Array, is_varying: Array) -> None:
    """Center in place Gram matrices whose last variable is the constant 1.

    An all-zero column gets a zero in ``is_varying``, and a unit diagonal so that it can be factorized.
    """
    column_count = mean.shape[1]
    for b in range(len(gram_matrix)):
        total_weight[b] = gram_matrix[b, column_count, column_count]
        for i in range(column_count):
            mean[b, i] = gram_matrix[b, i, column_count] / max(total_weight[b], 1e-300)
        for i in range(column_count):
            uncentered_square = gram_matrix[b, i, i]
            is_varying[b, 0, i] = uncentered_square != 0
            for j in range(column_count):
                gram_matrix[b, i, j] -= total_weight[b] * mean[b, i] * mean[b, j]
            if uncentered_square == 0:
                gram_matrix[b, i, i] = 1.0
            elif gram_matrix[b, i, i] < 1e-5 * uncentered_square:  # cancellation: force the QR fallback
                gram_matrix[b, i, i] = -1.0


def _join_columns(exog: Array, endog: Array) -> Array:
    return stack_rows(exog.mT, endog[:, None]).mT


def _compute_factor_by_qr(exog: Array, endog: Array, weights: Array, origin: Array, mean: Array) -> Array:
    factor = np.zeros((len(mean), 0, mean.shape[1]))
    for row_slice, sqrt_weights in iterate_row_blocks(exog, weights):
        block = _join_columns(exog[:, row_slice], endog[:, row_slice]) - origin[:, None]
        factor = compress_rows(stack_rows(factor, (block - mean[:, None]) * sqrt_weights))
    return factor
