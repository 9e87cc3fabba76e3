"""Map normal draws of skewed linear variables to their supports, keeping their means and covariances.

A truncated normal cannot have a boundary mass, or a standard deviation above its mean's distance from the
bound. Such *linked* variables are therefore unbounded in the heat bath, and their draws are then mapped to
the distributions of `kernels.support` by a Gaussian copula. Its correlations are exact for lognormal
variables.
"""

import math

import numpy as np

from gmeest._jit import Array, inline_helper, kernel
from gmeest.harmony.kernels.normal import integrate_out, load_block
from gmeest.harmony.kernels.support import (
    LOWER,
    MAX_VARIATION,
    PARAM_COUNT,
    UPPER,
    apply_link,
    compute_probit_peak_score,
    fit_distribution,
    transform_score,
)

# Rows of the workspace, by free coordinate. The ratio is the signed coefficient of variation over the std.
_PREDICTOR, _MEAN, _RATIO, _NOISE, _CHANGE = range(5)
# A variable, such as a total, is a linear function of the earlier ones if they leave less than the first
# fraction of its variance, or less than the second and too little to carry it past its bound.
_DERIVED_FRACTION = 1e-3
_MAX_DERIVED_FRACTION = 0.05


@inline_helper
def _factor_covariance(
    block: Array, linked_count: int, unconstrained_count: int, negligible_stds: Array, factor: Array
) -> None:
    """Write the first ``linked_count`` columns of the Cholesky factor. A derived variable's is zero."""
    for j in range(linked_count):
        for i in range(j, unconstrained_count):
            factor[i, j] = -block[i, j]
            for k in range(j):
                factor[i, j] -= factor[i, k] * factor[j, k]
        variance = -block[j, j]
        min_variance = min(
            max(negligible_stds[j] ** 2, _DERIVED_FRACTION * variance), _MAX_DERIVED_FRACTION * variance
        )
        scale = 1.0 / math.sqrt(factor[j, j]) if factor[j, j] > min_variance else 0.0
        for i in range(j, unconstrained_count):
            factor[i, j] *= scale


@inline_helper
def _factor_log_covariance(
    block: Array, linked_count: int, factor: Array, ratios: Array, log_factor: Array
) -> None:
    """Write the Cholesky factor of the logarithms' covariance. Infeasible covariances are reduced."""
    for j in range(linked_count):
        residual = math.log1p(-block[j, j] * ratios[j] ** 2)
        for k in range(j):
            entry = math.log1p(max(-block[j, k] * ratios[j] * ratios[k], -0.9))
            for i in range(k):
                entry -= log_factor[j, i] * log_factor[k, i]
            entry = entry / log_factor[k, k] if factor[k, k] > 0.0 and log_factor[k, k] > 1e-12 else 0.0
            log_factor[j, k] = min(max(entry, -math.sqrt(residual)), math.sqrt(residual))
            residual = max(residual - log_factor[j, k] ** 2, 0.0)
        log_factor[j, j] = math.sqrt(residual)


@inline_helper
def _compute_log_std(log_factor: Array, j: int) -> float:
    variance = 1e-300
    for k in range(j + 1):
        variance += log_factor[j, k] ** 2
    return math.sqrt(variance)


@kernel
def transform_series(
    model: tuple[Array, Array],
    lower: Array,
    upper: Array,
    shifts: Array,
    order: Array,
    negligible_stds: Array,
    supports: Array,
    is_linear: Array,
    is_peak: bool,
    series: Array,
) -> None:
    """Map ``series``, of shape (free cells, draws), in place. Other linear variables follow by regression.

    ``order`` lists the linked coordinates, with their ``negligible_stds``. The caller then adds ``shifts``.
    With ``is_peak``, the input is the peak of the harmony, and the output that of the mapped density.
    """
    variable_count = lower.shape[1]
    block = np.zeros((variable_count, variable_count + 1))
    factor = np.zeros((variable_count, order.size))
    log_factor = np.zeros((order.size, order.size))
    params = np.zeros((order.size, PARAM_COUNT))
    workspace = np.zeros((5, order.size))
    free_negligible_stds = np.zeros(order.size)
    values = np.zeros(variable_count)
    free_indices = np.zeros(variable_count, np.int64)
    cells = np.zeros(variable_count, np.int64)
    is_linked = np.zeros(variable_count, np.bool_)
    cell_count = 0
    for row in range(len(lower)):
        free_count = row - row  # numba would compile the helpers again for a literal 0
        for i in range(variable_count):
            cells[i] = cell_count
            values[i] = 0.0 if lower[row, i] < upper[row, i] else lower[row, i]
            cell_count += lower[row, i] < upper[row, i]
        for k in range(order.size):
            is_linked[order[k]] = True
            if lower[row, order[k]] < upper[row, order[k]]:
                free_indices[free_count] = order[k]
                free_negligible_stds[free_count] = negligible_stds[k]
                free_count += 1
        linked_count = free_count
        if linked_count == 0:
            continue
        unconstrained_count = free_count
        for rank in range(2):  # unconstrained, then constrained
            unconstrained_count = free_count
            for i in range(variable_count):
                is_unconstrained = lower[row, i] == -math.inf and upper[row, i] == math.inf
                if lower[row, i] < upper[row, i] and not is_linked[i] and is_unconstrained == (rank == 0):
                    free_indices[free_count] = i
                    free_count += 1
        load_block(model, values, free_indices, free_count, block)
        integrate_out(block, unconstrained_count, free_count)
        _factor_covariance(block, linked_count, unconstrained_count, free_negligible_stds, factor)

        for draw in range(series.shape[1]):
            if draw == 0 or unconstrained_count < free_count:
                for j in range(linked_count):
                    support = supports[free_indices[j]]
                    std = math.sqrt(-block[j, j])
                    predictor = block[j, free_count] + shifts[row, free_indices[j]]
                    for k in range(unconstrained_count, free_count):
                        predictor -= block[j, k] * series[cells[free_indices[k]], draw]
                    fit_distribution(predictor, std, support, params[j])
                    mean = apply_link(predictor, std, support)
                    distance = min(mean - support[LOWER], support[UPPER] - mean)
                    ratio = min(1.0 / distance, support[MAX_VARIATION] / std)
                    workspace[_PREDICTOR, j] = predictor
                    workspace[_MEAN, j] = mean
                    workspace[_RATIO, j] = ratio if distance == mean - support[LOWER] else -ratio
                _factor_log_covariance(block, linked_count, factor, workspace[_RATIO], log_factor)

            for j in range(linked_count if is_peak else 0):
                # The Jacobian moves the peak: by -L'1 in the noise of lognormals with the log factor L.
                support = supports[free_indices[j]]
                step = -1.0
                if support[UPPER] - support[LOWER] < math.inf:
                    step = compute_probit_peak_score(params[j]) / _compute_log_std(log_factor, j)
                    step *= math.copysign(1.0, workspace[_RATIO, j])
                for k in range(j + 1 if factor[j, j] > 0.0 else 0):
                    noise = step * log_factor[j, k] * math.copysign(1.0, workspace[_RATIO, k])
                    for i in range(k, unconstrained_count):
                        series[cells[free_indices[i]], draw] += factor[i, k] * noise

            for j in range(unconstrained_count):
                i = free_indices[j]
                change = 0.0
                for k in range(min(j, linked_count)):
                    change += factor[j, k] * workspace[_CHANGE, k]
                if j >= linked_count:
                    series[cells[i], draw] += change if is_linear[i] else 0.0
                    continue
                deviation = series[cells[i], draw] + shifts[row, i] - workspace[_PREDICTOR, j]
                value = workspace[_MEAN, j] + deviation + change
                workspace[_NOISE, j] = 0.0
                workspace[_CHANGE, j] = 0.0
                if factor[j, j] > 0.0:
                    for k in range(j):
                        deviation -= factor[j, k] * workspace[_NOISE, k]
                    workspace[_NOISE, j] = deviation / factor[j, j]
                    score = 0.0
                    for k in range(j + 1):  # the distance from an upper bound has the opposite sign
                        score += (
                            log_factor[j, k] * workspace[_NOISE, k] * math.copysign(1.0, workspace[_RATIO, k])
                        )
                    score *= math.copysign(1.0, workspace[_RATIO, j]) / _compute_log_std(log_factor, j)
                    mapped = transform_score(score, supports[i], params[j])
                    workspace[_CHANGE, j] = (mapped - value) / factor[j, j]
                    value = mapped
                series[cells[i], draw] = value - shifts[row, i]
