"""The one check of whether a loss summary still stands for its rows.

A summary expands the loss of sample t about the estimate b_t of that time, so its error grows with

    D(beta) = sum_t |M_t (beta - b_t)|^2,

the squared change in the earlier rows' indices (see `Estimator.compute_index_factor`). In those units a row's
third and fourth derivatives are at most about its curvature w. With N rows whose indices have moved by delta
in root mean square, the remainder of the gradient displaces the mean index by delta^2 / 2 after a summary of
second order, and its standard error is 1 / sqrt(N w). Their ratio is the error bound.

The bound ignores cancellation, which is nearly complete if the estimates moved by sampling noise alone.
So a chain without rows stops only if D is also far beyond that noise, as when the rows are sorted by their
outcome. `tests.benchmarks.chains_without_rows` calibrates the thresholds.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import QuadraticLoss
from gmeest.entropy.rank import find_nonzero_singular_values
from gmeest.estimation.estimate import Estimate
from gmeest.estimation.likelihood import IndexStatistics
from gmeest.estimation.summaries import add_loss_columns

# The error is typically a third of its bound or less, so this is about one standard error.
_MAX_ERROR_BOUND = 3.0
# The remainder of a third-order summary over that of a second-order one, per unit of delta. Equal changes
# would give 1 / 3, but the earliest rows' indices have moved about twice as far as the root mean square.
_CUBIC_REMAINDER_RATIO = 2 / 3
# The limit of D over its expectation under the covariances of the earlier estimates.
_MAX_NOISE_RATIO = 4.0
# Separation inflates those. So the bound times the same ratio under the present covariance has a limit too.
_MAX_WEIGHTED_BOUND = 100.0
# The most that one row adds to the expectation of D. Under separation its variance would excuse any change.
_MAX_INDEX_VARIANCE = 4.0


@dataclass(frozen=True, eq=False)
class ExpansionPoints:
    """The points about which the earlier samples' losses were expanded.

    Attributes
    ----------
    displacement : QuadraticLoss
        D / 2 as a function of `Estimator.compute_index_params`.
    expected_displacement : ndarray, (batch_size,)
        sum_t trace(M_t V_t M_t') for the covariances V_t of the estimates b_t.
    row_count : int
    harmonic_sum : ndarray or float
        sum_t n_t / N_t, for the n_t observations of sample t and the N_t up to it. If all samples come from
        one population, the expectation is also this times trace(M V M') N / N_T for the present covariance V.
    """

    displacement: QuadraticLoss
    expected_displacement: Array
    row_count: int
    harmonic_sum: Array | float = np.inf

    @classmethod
    def from_estimate(cls, estimate: Estimate, previous: Self | None) -> Self | None:
        """Return ``previous`` with the rows of ``estimate``, or None if all their summaries are exact."""
        index_factor = estimate.problem.estimator.compute_index_factor(estimate.optimum)
        if index_factor is None:
            return previous
        index_params = estimate.problem.estimator.compute_index_params(estimate.optimum)[0]
        displacement = QuadraticLoss(index_factor, matvec(index_factor, index_params))
        expected = np.sum(_compute_index_error_factor(index_factor, estimate) ** 2, axis=(1, 2))
        expected = np.minimum(expected, _MAX_INDEX_VARIANCE * estimate.problem.raw_sample.nobs)
        row_count = len(estimate.problem.raw_sample)
        harmonic_sum = estimate.problem.raw_sample.nobs / estimate.sandwich.nobs
        if previous is not None:
            row_count += previous.row_count
            displacement += previous.displacement
            expected = expected + previous.expected_displacement
            harmonic_sum = harmonic_sum + previous.harmonic_sum
        return cls(displacement.compress_rows(), expected, row_count, harmonic_sum)

    def add_columns(self, indices: Array, param_count: int) -> Self:
        """Return the points on ``param_count`` coefficients, with their own at ``indices``."""
        column_count = param_count + self.displacement.factor.shape[2] - len(indices)
        columns = np.append(indices, np.arange(param_count, column_count))
        return replace(self, displacement=add_loss_columns(self.displacement, columns, column_count))

    def _compute_displacement(self, estimate: Estimate) -> Array:
        index_params = estimate.problem.estimator.compute_index_params(estimate.optimum)[0]
        return 2 * self.displacement.compute_value(index_params)

    def compute_error_bound(self, estimate: Estimate) -> Array:
        """Return the bound on each problem's distance from the fit to all rows, in standard errors."""
        problem = estimate.problem
        statistics = problem.statistics
        index_count = statistics.row_index_count if isinstance(statistics, IndexStatistics) else 1
        nobs = estimate.sandwich.nobs
        mean_square = self._compute_displacement(estimate) / (nobs * index_count)
        remainder = mean_square / 2
        if problem.estimator.get_summary_order(problem) == 3:
            remainder = remainder * np.minimum(_CUBIC_REMAINDER_RATIO * np.sqrt(mean_square), 1.0)
        # The singular values are 1 / sqrt(w) by direction. Their median is robust to a separated level.
        error_factor = _compute_index_error_factor(self.displacement.factor, estimate)
        deviations = np.linalg.svd(error_factor, compute_uv=False)
        nonzero_counts = find_nonzero_singular_values(deviations).sum(axis=1, keepdims=True)
        median = np.take_along_axis(deviations, np.maximum(nonzero_counts - 1, 0) // 2, axis=1)[:, 0]
        return remainder * np.sqrt(nobs) * estimate.solution.converged / np.where(median > 0, median, np.inf)

    def is_unreliable(self, estimate: Estimate) -> Array:
        """Return True for each problem that may be a standard error or more from the fit to all rows."""
        displacement = self._compute_displacement(estimate)
        error_factor = _compute_index_error_factor(self.displacement.factor, estimate)
        nobs = estimate.sandwich.nobs
        previous_fraction = np.maximum(1 - estimate.problem.raw_sample.nobs / nobs, 1e-12)
        present_trace = np.maximum(np.sum(error_factor**2, axis=(1, 2)), 1e-300)
        present_expectation = self.harmonic_sum * present_trace / previous_fraction
        bound = self.compute_error_bound(estimate)
        is_beyond_noise = displacement > _MAX_NOISE_RATIO * self.expected_displacement
        is_beyond_noise |= bound * displacement > _MAX_WEIGHTED_BOUND * present_expectation
        return is_beyond_noise & (bound > _MAX_ERROR_BOUND)


def _compute_index_error_factor(index_factor: Array, estimate: Estimate) -> Array:
    """Return G such that G G' is the covariance of ``index_factor`` times the estimated index parameters."""
    sandwich = estimate.sandwich
    jacobian = estimate.problem.estimator.compute_index_params(estimate.optimum)[1]
    scale = np.sqrt(sandwich.dispersion)[:, None, None]
    return scale * index_factor @ jacobian @ sandwich.hessian_inverse.factor
