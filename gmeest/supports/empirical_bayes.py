"""The ridge penalty that maximizes the marginal likelihood, on standardized columns."""

import math

import numpy as np

from gmeest._jit import Array, helper, lean_kernel, to_kernel_array

_LOG_PENALTIES = np.linspace(np.log(1e-10), np.log(3.0), 56)
_PENALTIES = np.exp(_LOG_PENALTIES)
_UNIT_PENALTY_INDEX = int(np.argmax(_PENALTIES >= 1))
# With fewer than 3 residual degrees of freedom, a penalty below 1 must gain this much log likelihood.
_MIN_LOG_LIKELIHOOD_GAIN = 3.0


def maximize_marginal_likelihood(
    singular_values: Array, projections: Array, total_squares: Array, row_count: Array
) -> tuple[Array, Array]:
    """Return each problem's optimal penalty and the noise variance at it, both of shape (batch_size,).

    Parameters
    ----------
    singular_values, projections : ndarray
        (batch_size, direction_count). The columns' singular values in descending order, and the outcome's
        component in each principal direction.
    total_squares : ndarray
        (batch_size,). The outcome's sum of squares, net of the unpenalized columns.
    row_count : ndarray
        (batch_size,). The degrees of freedom of ``total_squares``.
    """
    eigenvalues = to_kernel_array(singular_values[:, ::-1] ** 2)
    cross_products = to_kernel_array((singular_values * projections)[:, ::-1])
    log_likelihoods = np.empty(len(_PENALTIES))
    output = np.empty((2, len(total_squares)))
    _search_grid(eigenvalues, cross_products, total_squares, row_count, log_likelihoods, output)
    return output[0], output[1] / np.maximum(row_count, 1)


@helper
def _compute_log_likelihood(
    eigenvalues: Array,
    cross_products: Array,
    problem: int,
    total_squares: float,
    row_count: float,
    penalty: float,
) -> tuple[float, float]:
    """Return the marginal log likelihood of ``problem`` at ``penalty``, and r'r + penalty b'b."""
    explained_squares = 0.0
    slope_squares = 0.0
    determinant = 1.0
    log_determinant = 0.0
    for direction in range(eigenvalues.shape[1]):
        slope = cross_products[problem, direction] / (eigenvalues[problem, direction] + penalty)
        explained_squares += cross_products[problem, direction] * slope
        slope_squares += slope * slope
        determinant *= 1 + eigenvalues[problem, direction] / penalty
        if determinant > 1e200:
            log_determinant += math.log(determinant)
            determinant = 1.0
    # Rounding error must not make r'r negative, or the sum zero.
    penalized_ssr = max(
        max(total_squares - explained_squares, penalty * slope_squares), 1e-15 * total_squares
    )
    return -(log_determinant + math.log(determinant) + row_count * math.log(penalized_ssr)) / 2, penalized_ssr


@lean_kernel
def _search_grid(
    eigenvalues: Array,
    cross_products: Array,
    total_squares: Array,
    row_count: Array,
    log_likelihoods: Array,
    output: Array,
) -> None:
    """Write each problem's optimal penalty to ``output[0]``, and r'r + penalty b'b to ``output[1]``.

    The maximum on the grid is refined by parabolic interpolation. ``log_likelihoods`` is a work array.
    """
    for problem in range(len(eigenvalues)):
        rank = 0
        best_index = 0
        best_index_above_one = _UNIT_PENALTY_INDEX
        for direction in range(eigenvalues.shape[1]):
            rank += eigenvalues[problem, direction] > 1e-12 * eigenvalues[problem, -1]
        for index in range(len(_PENALTIES)):
            log_likelihood = _compute_log_likelihood(
                eigenvalues,
                cross_products,
                problem,
                total_squares[problem],
                row_count[problem],
                _PENALTIES[index],
            )[0]
            # The second term breaks ties, as with a single row, in favor of the larger penalty.
            log_likelihoods[index] = log_likelihood + 1e-9 * _LOG_PENALTIES[index]
            if log_likelihoods[index] > log_likelihoods[best_index]:
                best_index = index
            if (
                index > best_index_above_one
                and log_likelihoods[index] > log_likelihoods[best_index_above_one]
            ):
                best_index_above_one = index
        min_log_penalty = _LOG_PENALTIES[0]
        required_log_likelihood = log_likelihoods[best_index_above_one] + _MIN_LOG_LIKELIHOOD_GAIN
        if row_count[problem] - rank < 3 and log_likelihoods[best_index] < required_log_likelihood:
            best_index = best_index_above_one
            min_log_penalty = 0.0
        center_index = min(max(best_index, 1), len(_PENALTIES) - 2)
        left_value = log_likelihoods[center_index - 1]
        right_value = log_likelihoods[center_index + 1]
        curvature = 2 * log_likelihoods[center_index] - left_value - right_value
        offset = (
            (right_value - left_value) / (2 * curvature)
            if curvature > 0
            else float(best_index - center_index)
        )
        log_penalty = _LOG_PENALTIES[center_index] + offset * (_LOG_PENALTIES[1] - _LOG_PENALTIES[0])
        penalty = math.exp(min(max(log_penalty, min_log_penalty), _LOG_PENALTIES[-1]))
        output[0, problem] = penalty
        output[1, problem] = _compute_log_likelihood(
            eigenvalues, cross_products, problem, total_squares[problem], row_count[problem], penalty
        )[1]
