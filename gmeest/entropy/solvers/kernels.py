"""Compiled loops of the dual solver: moments of exponential families, and a line search built on them.

With multipliers n_i lambda_i on the data rows and m on the side rows C beta = c, the dual minimizes

    sum_k a_k ln sum_j q_kj exp(t_k z_kj) + sum_i n_i ln sum_j u_ij exp(lambda_i v_ij) + ||m_G||^2 / 2
        - sum_i n_i lambda_i y_i - m'c,        where a t = X'(n lambda) + C'm.

The side rows are the G rows of the quadratic loss, with multipliers m_G, followed by the J restrictions. The
gradient is minus each row's weighted residual. In every kernel, b indexes the problems of a batch, and
``min(b, len(array) - 1)`` broadcasts an array that they share.
"""

import math
from typing import NamedTuple

from gmeest._jit import Array, helper, lean_kernel, summing_helper

# Floors on variances, which underflow near a bound, as fractions of the support's variance. They only damp
# the Newton step: the optimum is where the residuals vanish, whatever the Hessian.
_MIN_COEFFICIENT_VARIANCE = 1e-24
_MIN_ERROR_VARIANCE = 1e-11
_ROUNDING_TOLERANCE = 2e-15


class DualProblem(NamedTuple):
    """A batch of programs as contiguous arrays, with every variable measured from its support's center."""

    exog: Array  # X, (batch_size, N, K)
    endog: Array  # y, (batch_size, N)
    row_weight: Array  # n, (batch_size, N)
    coefficient_weight: Array  # a, (batch_size, K)
    coefficient_offsets: Array  # z, (batch_size, K, point_count)
    coefficient_prior: Array  # q, (batch_size, K, point_count)
    coefficient_sd: Array  # of z under q, (batch_size, K)
    prior_natural_params: Array  # t at zero multipliers, (batch_size, K)
    error_offsets: Array  # v, (batch_size, N or 1, point_count)
    error_prior: Array  # u, (batch_size, N or 1, point_count)
    error_sd: Array  # of v under u, (batch_size, N or 1)
    side_matrix: Array  # C, (batch_size, G + J, K)
    side_target: Array  # c, (batch_size, G + J)


class DualState(NamedTuple):
    """The current multipliers of each problem, and the moments and residuals that they imply."""

    natural_params: Array  # t, (batch_size, K)
    centered_params: Array  # z'p, (batch_size, K)
    variance: Array  # of z under p, (batch_size, K)
    row_multipliers: Array  # lambda, (batch_size, N)
    error_variance: Array  # of v under w, (batch_size, N)
    residual: Array  # y - X beta - e, (batch_size, N)
    side_multipliers: Array  # m, (batch_size, G + J)
    side_residual: Array  # c - C beta - (m_G, 0), (batch_size, G + J)
    side_scale: Array  # the unit of each side residual, (batch_size, G + J)
    min_residual_norm: Array  # the smallest scaled max-norm of the residuals so far, (batch_size,)
    relative_residual: Array  # the current one, relative to the largest scaled error, (batch_size,)


class DualStep(NamedTuple):
    """A search direction for t, lambda and m."""

    natural_params: Array
    row_multipliers: Array
    side_multipliers: Array


@helper
def _approximate_expm1(x: float) -> float:
    """Return exp(x) - 1 to rounding error for |x| < 0.32, several times faster than ``math.expm1``."""
    tail = 1 / 40320 + x * (1 / 362880 + x * (1 / 3628800 + x * (1 / 39916800 + x * (1 / 479001600))))
    tail = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * tail)))
    return x * (1 + x * (1 / 2 + x * (1 / 6 + x * tail)))


@helper
def compute_moments(
    natural_param: float, offsets: Array, weights: Array, b: int, i: int
) -> tuple[float, float]:
    """Return the mean and variance of variable i of problem b, under p_j proportional to q_j exp(t z_j)."""
    offset_batch = min(b, offsets.shape[0] - 1)
    offset_index = min(i, offsets.shape[1] - 1)
    weight_batch = min(b, weights.shape[0] - 1)
    weight_index = min(i, weights.shape[1] - 1)
    origin = 0.0
    max_exponent = 0.0
    for j in range(offsets.shape[2]):
        if weights[weight_batch, weight_index, j] > 0:
            offset = offsets[offset_batch, offset_index, j]
            max_exponent = max(max_exponent, abs(natural_param * offset))
            if natural_param * offset > natural_param * origin:
                origin = offset
    # Near t = 0, expm1 preserves the precision of a small mean. Otherwise, measuring from the point with the
    # largest exponent avoids overflow and preserves the precision of a small variance.
    is_near_zero = max_exponent < 1.25
    if is_near_zero:
        origin = 0.0
    normalizer = 0.0
    first_moment = 0.0
    second_moment = 0.0
    for j in range(offsets.shape[2]):
        weight = weights[weight_batch, weight_index, j]
        deviation = offsets[offset_batch, offset_index, j] - origin
        if weight > 0:
            if is_near_zero:
                excess_mass = _approximate_expm1(natural_param * deviation / 4)
                excess_mass *= 2.0 + excess_mass
                excess_mass *= weight * (2.0 + excess_mass)
                mass = weight + excess_mass
            else:
                mass = weight * math.exp(natural_param * deviation)
                excess_mass = mass
            normalizer += mass
            first_moment += excess_mass * deviation
            second_moment += mass * deviation * deviation
    first_moment /= normalizer
    return origin + first_moment, second_moment / normalizer - first_moment * first_moment


@helper
def _fill_three_point_moments(
    natural_params: Array, steps: Array, step_size: float, half_width: float, means: Array, variances: Array
) -> None:
    """Fill in the moments of errors with equal prior weights on (-V, 0, V), the default support.

    With r = |lambda| V and u = exp(-r), u - 1 comes from its series at r / 128 and seven squarings. The loop
    has no call and no branch, so it is vectorized.
    """
    for i in range(len(natural_params)):
        natural_param = natural_params[i] + step_size * steps[i]
        u_minus_one = _approximate_expm1(min(abs(natural_param) * half_width, 40.0) / -128.0)
        for _ in range(7):
            u_minus_one *= 2.0 + u_minus_one
        u = 1.0 + u_minus_one
        scale = half_width / (1.0 + u + u * u)
        means[i] = math.copysign(u_minus_one * (1.0 + u) * scale, natural_param)
        variances[i] = u * (1.0 + 4.0 * u + u * u) * scale * scale


@summing_helper
def compute_row_product(
    matrix: Array, b: int, i: int, vectors: Array, vector_index: int, column_count: int
) -> tuple[float, float]:
    """Return ``matrix[b, i] @ vectors[vector_index]`` on ``column_count`` terms, and sum |term|."""
    total = 0.0
    magnitude = 0.0
    for j in range(column_count):
        term = matrix[b, i, j] * vectors[vector_index, j]
        total += term
        magnitude += abs(term)
    return total, magnitude


@helper
def _compute_violation(residual: float, magnitude: float, is_slack_allowed: bool) -> float:
    """Return a row's constraint violation, net of the rounding error in terms of this ``magnitude``."""
    return (-residual if is_slack_allowed else abs(residual)) - _ROUNDING_TOLERANCE * magnitude


@helper
def search_line(
    dual: DualProblem,
    state: DualState,
    step: DualStep,
    quadratic_count: int,
    inequality_count: int,
    is_inequality: Array,
    start: int,
    stop: int,
) -> float:
    """Move problems ``start`` to ``stop`` along ``step`` by a line search, and update ``state`` in place.

    The descent rate, minus the objective's slope along the step, is the weighted sum of step times residual.
    The objective is convex, so the search needs no function values. A full step is also accepted if it halves
    ``state.min_residual_norm``. Returns the minimum of ``state.relative_residual`` over these problems.
    """
    exog = dual.exog
    endog = dual.endog
    row_weight = dual.row_weight
    side_matrix = dual.side_matrix
    offsets = dual.error_offsets
    error_prior = dual.error_prior
    error_sd = dual.error_sd
    centered_params = state.centered_params
    row_multipliers = state.row_multipliers
    row_step = step.row_multipliers
    residual = state.residual
    error_variance = state.error_variance
    row_count = exog.shape[1]
    param_count = exog.shape[2]
    side_count = side_matrix.shape[1]
    min_relative_residual = math.inf
    for b in range(start, stop):
        exog_batch = min(b, len(exog) - 1)
        endog_batch = min(b, len(endog) - 1)
        weight_batch = min(b, len(row_weight) - 1)
        sd_batch = min(b, len(error_sd) - 1)
        offset_batch = min(b, len(offsets) - 1)
        prior_batch = min(b, len(error_prior) - 1)
        side_batch = min(b, len(side_matrix) - 1)
        target_batch = min(b, len(dual.side_target) - 1)
        coefficient_batch = min(b, len(dual.coefficient_sd) - 1)
        is_support_shared = offsets.shape[1] == 1
        half_width = abs(offsets[offset_batch, 0, 0])
        is_three_point = is_support_shared and offsets.shape[2] == 3
        if is_three_point:
            is_uniform = error_prior[prior_batch, 0, 0] == error_prior[prior_batch, 0, 1]
            is_uniform &= error_prior[prior_batch, 0, 1] == error_prior[prior_batch, 0, 2]
            is_three_point = (
                is_uniform and abs(offsets[offset_batch, 0, 1]) <= _ROUNDING_TOLERANCE * half_width
            )

        initial_descent = 0.0
        for i in range(row_count):
            initial_descent += row_weight[weight_batch, i] * row_step[b, i] * residual[b, i]
        for g in range(side_count):
            initial_descent += step.side_multipliers[b, g] * state.side_residual[b, g]

        min_step_size = 0.0
        max_step_size = 1.0
        step_size = 1.0
        residual_norm = 0.0
        error_norm = 0.0
        for trial in range(100):
            nonzero_count = 0  # one past the last nonzero centered coefficient
            for j in range(param_count):
                natural_param = state.natural_params[b, j] + step_size * step.natural_params[b, j]
                mean, variance = compute_moments(
                    natural_param, dual.coefficient_offsets, dual.coefficient_prior, b, j
                )
                centered_params[b, j] = mean
                state.variance[b, j] = max(
                    variance, _MIN_COEFFICIENT_VARIANCE * dual.coefficient_sd[coefficient_batch, j] ** 2
                )
                if mean != 0:
                    nonzero_count = j + 1
            # ``residual`` temporarily stores each error's mean.
            if is_three_point:
                _fill_three_point_moments(
                    row_multipliers[b], row_step[b], step_size, half_width, residual[b], error_variance[b]
                )
            else:
                for i in range(row_count):
                    natural_param = row_multipliers[b, i] + step_size * row_step[b, i]
                    if natural_param == 0 or row_weight[weight_batch, i] == 0:
                        residual[b, i] = 0.0
                        error_variance[b, i] = error_sd[sd_batch, 0 if is_support_shared else i] ** 2
                    else:
                        residual[b, i], error_variance[b, i] = compute_moments(
                            natural_param, offsets, error_prior, b, i
                        )
            trial_descent = 0.0
            residual_norm = 0.0
            error_norm = 0.0
            for i in range(row_count):
                sd = error_sd[sd_batch, 0 if is_support_shared else i]
                mean = residual[b, i]
                has_weight = row_weight[weight_batch, i] > 0
                fitted, magnitude = compute_row_product(
                    exog, exog_batch, i, centered_params, b, nonzero_count
                )
                row_residual = (endog[endog_batch, i] - mean - fitted) * has_weight
                inverse_sd = has_weight / sd
                variance = max(error_variance[b, i], _MIN_ERROR_VARIANCE * sd * sd)
                residual[b, i] = row_residual
                error_variance[b, i] = variance if has_weight else sd * sd
                trial_descent += row_weight[weight_batch, i] * row_step[b, i] * row_residual
                is_slack_allowed = (
                    i >= row_count - inequality_count
                    and row_multipliers[b, i] + step_size * row_step[b, i] == 0
                )
                magnitude += abs(endog[endog_batch, i] - mean)
                violation = _compute_violation(row_residual, magnitude, is_slack_allowed)
                residual_norm = max(residual_norm, violation * inverse_sd)
                error_norm = max(error_norm, abs(mean) * inverse_sd)
            for g in range(side_count):
                multiplier = state.side_multipliers[b, g] + step_size * step.side_multipliers[b, g]
                row_residual = dual.side_target[target_batch, g]
                if g < quadratic_count:
                    row_residual -= multiplier
                fitted, magnitude = compute_row_product(
                    side_matrix, side_batch, g, centered_params, b, nonzero_count
                )
                magnitude += abs(row_residual)
                row_residual -= fitted
                state.side_residual[b, g] = row_residual
                trial_descent += step.side_multipliers[b, g] * row_residual
                violation = _compute_violation(row_residual, magnitude, is_inequality[g] and multiplier == 0)
                residual_norm = max(residual_norm, violation / state.side_scale[b, g])
                error_norm = max(error_norm, abs(multiplier) * state.side_scale[b, g])

            if math.isnan(trial_descent):
                residual_norm = math.inf
            if (
                initial_descent <= 0
                or trial == 99
                or (trial == 0 and (trial_descent >= 0 or residual_norm <= state.min_residual_norm[b] / 2))
            ):
                break
            if (
                0 <= trial_descent <= initial_descent / 2
                or max_step_size - min_step_size <= _ROUNDING_TOLERANCE * max_step_size
            ):
                break
            if trial_descent > 0:
                min_step_size = step_size
            else:
                max_step_size = step_size
            if min_step_size > 0:
                step_size = (
                    (min_step_size + max_step_size) / 2
                    if max_step_size < 4 * min_step_size
                    else math.sqrt(min_step_size * max_step_size)
                )
            elif trial == 0 and trial_descent > -initial_descent:
                step_size = 0.98 * initial_descent / (initial_descent - trial_descent)
            else:
                step_size = max_step_size / (2.0 if trial < 3 else 16.0)

        for j in range(param_count):
            state.natural_params[b, j] += step_size * step.natural_params[b, j]
        for i in range(row_count):
            row_multipliers[b, i] += step_size * row_step[b, i] if row_weight[weight_batch, i] > 0 else 0.0
        for g in range(side_count):
            state.side_multipliers[b, g] += step_size * step.side_multipliers[b, g]
        state.min_residual_norm[b] = min(state.min_residual_norm[b], residual_norm)
        state.relative_residual[b] = residual_norm / min(max(error_norm, 1e-300), 1.0)
        min_relative_residual = min(min_relative_residual, state.relative_residual[b])
    return min_relative_residual


@lean_kernel
def apply_line_search(
    dual: DualProblem,
    state: DualState,
    step: DualStep,
    quadratic_count: int,
    inequality_count: int,
    is_inequality: Array,
) -> float:
    """Run `search_line` on the whole batch, for a caller in Python."""
    stop = len(state.relative_residual)
    start = stop - stop  # numba would compile the callee again for the literal 0
    return search_line(dual, state, step, quadratic_count, inequality_count, is_inequality, start, stop)


@lean_kernel
def fill_mean_entropy(
    offsets: Array, log_weights: Array, natural_params: Array, row_weight: Array, mean_entropies: Array
) -> None:
    """Fill ``mean_entropies`` with the weighted average of H(w_i), without storing the probabilities."""
    for b in range(len(natural_params)):
        offset_batch = min(b, len(offsets) - 1)
        weight_batch = min(b, len(log_weights) - 1)
        row_weight_batch = min(b, len(row_weight) - 1)
        total_weight = 0.0
        total_entropy = 0.0
        for i in range(natural_params.shape[1]):
            if row_weight[row_weight_batch, i] == 0:
                continue
            offset_index = min(i, offsets.shape[1] - 1)
            weight_index = min(i, log_weights.shape[1] - 1)
            max_exponent = -math.inf
            for j in range(offsets.shape[2]):
                max_exponent = max(
                    max_exponent,
                    log_weights[weight_batch, weight_index, j]
                    + natural_params[b, i] * offsets[offset_batch, offset_index, j],
                )
            normalizer = 0.0
            weighted_exponents = 0.0
            for j in range(offsets.shape[2]):
                exponent = (
                    log_weights[weight_batch, weight_index, j]
                    + natural_params[b, i] * offsets[offset_batch, offset_index, j]
                    - max_exponent
                )
                if exponent > -700:
                    mass = math.exp(exponent) if exponent else 1.0
                    normalizer += mass
                    weighted_exponents += mass * exponent
            total_weight += row_weight[row_weight_batch, i]
            total_entropy += row_weight[row_weight_batch, i] * (
                math.log(normalizer) - weighted_exponents / normalizer
            )
        mean_entropies[b] = total_entropy / total_weight if total_weight else math.log(offsets.shape[2])


@lean_kernel
def invert_means(
    offsets: Array,
    weights: Array,
    standard_deviations: Array,
    means: Array,
    natural_params: Array,
    variances: Array,
) -> None:
    """Fill in the results of `invert_mean` for each of the centered ``means``."""
    for b in range(means.shape[0]):
        for i in range(means.shape[1]):
            sd = standard_deviations[
                min(b, standard_deviations.shape[0] - 1), min(i, standard_deviations.shape[1] - 1)
            ]
            natural_params[b, i], variances[b, i] = invert_mean(means[b, i], offsets, weights, sd, b, i)


@helper
def invert_mean(
    target: float, offsets: Array, weights: Array, sd: float, b: int, i: int
) -> tuple[float, float]:
    """Return the natural parameter and variance at which variable i has the centered mean ``target``.

    Newton's method is safeguarded by bisection. A mean at a bound gets a large finite natural parameter.
    """
    lower = -math.inf
    upper = math.inf
    natural_param = 0.0
    variance = 0.0
    for _ in range(200):
        mean, variance = compute_moments(natural_param, offsets, weights, b, i)
        residual = target - mean
        is_at_bound = variance <= _MIN_COEFFICIENT_VARIANCE * sd * sd and residual * natural_param >= 0
        if is_at_bound or abs(residual) <= _ROUNDING_TOLERANCE * abs(target):
            break
        if residual > 0:
            lower = natural_param
        else:
            upper = natural_param
        max_step = abs(natural_param) + 1.0 / sd
        trial = natural_param + max(-max_step, min(max_step, residual / max(variance, 1e-300)))
        if trial == natural_param:
            break
        natural_param = trial if lower < trial < upper else (lower + upper) / 2
    return natural_param, max(variance, _MIN_COEFFICIENT_VARIANCE * sd * sd)
