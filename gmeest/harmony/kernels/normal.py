"""Conditional normal distributions: the sweep operator, truncated moments and the E-step."""

import math

import numpy as np

from gmeest._jit import Array, inline_helper, kernel
from gmeest.harmony.kernels.moves import Generator

_SQRT_HALF = math.sqrt(0.5)
_SQRT_TWO_PI = math.sqrt(2.0 * math.pi)
_EP_PASSES = 3


@inline_helper
def load_block(
    model: tuple[Array, Array], values: Array, free_indices: Array, free_count: int, block: Array
) -> None:
    """Write Q on the free coordinates to ``block``, and the gradient of U to its column ``free_count``.

    ``values`` holds the clamped coordinates, and zero for the free ones.
    """
    linear, precision_matrix = model
    for j in range(free_count):
        gradient = linear[free_indices[j]]
        for i in range(values.size):
            gradient -= precision_matrix[free_indices[j], i] * values[i]
        block[j, free_count] = gradient
        for i in range(free_count):
            block[j, i] = precision_matrix[free_indices[j], free_indices[i]]


@inline_helper
def integrate_out(block: Array, swept_count: int, free_count: int) -> None:
    """Sweep ``block`` on its first ``swept_count`` coordinates E, which leaves the harmony of the rest, H.

    Given H, E is normal with covariance ``-block[E, E]`` and mean ``block[E, free_count] - block[E, H] r_H``.
    """
    for pivot in range(swept_count):
        inverse = 1.0 / block[pivot, pivot]
        for j in range(free_count):
            if j != pivot:
                factor = block[j, pivot] * inverse
                for i in range(free_count + 1):
                    block[j, i] -= factor * block[pivot, i]
                block[j, pivot] = factor
        for i in range(free_count + 1):
            block[pivot, i] *= inverse
        block[pivot, pivot] = -inverse


@inline_helper
def compute_normal_cdf(z: float) -> float:
    return 0.5 * math.erfc(-z * _SQRT_HALF)


@inline_helper
def compute_normal_quantile(probability: float) -> float:
    """Invert `compute_normal_cdf`, by Newton's method on the logarithm of the nearer tail."""
    tail = max(min(probability, 1.0 - probability), 1e-16)
    z = math.sqrt(-0.5 * math.pi * math.log(4.0 * tail * (1.0 - tail)))
    for _ in range(3):
        z += math.log(compute_normal_cdf(-z) / tail) / compute_hazard(z)
    return -z if probability < 0.5 else z


@inline_helper
def compute_hazard(z: float) -> float:
    """Return phi(z) / (1 - Phi(z))."""
    if z > 20.0:
        return z + 1.0 / (z + 2.0 / (z + 3.0 / (z + 4.0 / z)))
    return 2.0 * math.exp(-0.5 * z * z) / (_SQRT_TWO_PI * math.erfc(z * _SQRT_HALF))


@inline_helper
def compute_truncated_mean(low: float, high: float) -> float:
    """Return the mean of a standard normal truncated to [low, high]. Either limit may be infinite."""
    sign = 1.0
    if low < -high:
        sign = -1.0
        low, high = -high, -low
    if low < -8.0:
        return 0.0
    lower_hazard = compute_hazard(low)
    if high > 8.0 + max(low, 0.0):
        return sign * lower_hazard
    density_ratio = math.exp(0.5 * (low - high) * (low + high))
    return (
        sign
        * lower_hazard
        * (1.0 - density_ratio)
        / (1.0 - density_ratio * lower_hazard / compute_hazard(high))
    )


@inline_helper
def _apply_censoring(block: Array, free_count: int, low: Array, high: Array, workspace: Array) -> None:
    """Truncate coordinates to their half-lines by expectation propagation (Minka, 2001).

    ``block`` holds a covariance matrix with the mean in column ``free_count``, and is updated in place.
    """
    censored_count = 0
    for j in range(free_count):
        workspace[0, j] = 0.0
        workspace[1, j] = 0.0
        censored_count += low[j] > -math.inf or high[j] < math.inf
    for _ in range(_EP_PASSES if censored_count > 1 else censored_count):
        for j in range(free_count):
            if low[j] == -math.inf and high[j] == math.inf:
                continue
            variance = block[j, j]
            mean = block[j, free_count]
            cavity_variance = 1.0 / (1.0 / variance - workspace[0, j])
            if not 0.0 < cavity_variance < math.inf:
                continue
            cavity_mean = cavity_variance * (mean / variance - workspace[1, j])
            std = math.sqrt(cavity_variance)
            sign, limit = (1.0, low[j]) if low[j] > -math.inf else (-1.0, high[j])
            z = sign * (limit - cavity_mean) / std
            hazard_rate = compute_hazard(z)
            new_mean = cavity_mean + sign * std * hazard_rate
            new_variance = cavity_variance * max(1.0 - hazard_rate * (hazard_rate - z), 1e-6)
            workspace[0, j] = 1 / new_variance - 1 / cavity_variance
            workspace[1, j] = new_mean / new_variance - cavity_mean / cavity_variance
            for i in range(free_count):
                workspace[2, i] = block[i, j] / variance
            for i in range(free_count):
                block[i, free_count] += workspace[2, i] * (new_mean - mean)
                for k in range(free_count):
                    block[i, k] += workspace[2, i] * workspace[2, k] * (new_variance - variance)


@kernel
def impute_rows(
    model: tuple[Array, Array],
    lower: Array,
    upper: Array,
    counts: Array,
    should_draw: bool,
    filled: Array,
    variances: Array,
    rng: Generator,
) -> Array:
    """Write each row's conditional means and variances, and return the covariances summed with ``counts``.

    With ``should_draw``, the mean receives the noise of the row's observations, and the sum is the remainder.
    """
    variable_count = lower.shape[1]
    covariance_sum = np.zeros((variable_count, variable_count))
    block = np.zeros((variable_count, variable_count + 1))
    workspace = np.zeros((5, variable_count))
    free_indices = np.zeros(variable_count, np.int64)
    for row in range(len(lower)):
        free_count = row - row
        values = filled[row]  # numba would compile the helpers again for a literal 0
        for i in range(variable_count):
            values[i] = lower[row, i]
            variances[row, i] = 0.0
            if lower[row, i] < upper[row, i]:
                free_indices[free_count] = i
                values[i] = 0.0
                workspace[3, free_count] = lower[row, i]
                workspace[4, free_count] = upper[row, i]
                free_count += 1
        load_block(model, values, free_indices, free_count, block)
        integrate_out(block, free_count, free_count)
        for j in range(free_count):
            for i in range(free_count):
                block[j, i] = -block[j, i]
        _apply_censoring(block, free_count, workspace[3], workspace[4], workspace)
        noise_fraction = 1.0 / max(counts[row], 1.0) if should_draw else 0.0
        for j in range(free_count):
            values[free_indices[j]] = block[j, free_count]
            variances[row, free_indices[j]] = max(block[j, j], 0.0)
            for i in range(free_count):
                covariance_sum[free_indices[j], free_indices[i]] += (
                    counts[row] * (1.0 - noise_fraction) * block[j, i]
                )
        for j in range(free_count if should_draw else 0):  # a Cholesky factor, column by column
            if block[j, j] > 0.0:
                noise = math.sqrt(noise_fraction / block[j, j]) * rng.standard_normal()
                for i in range(j, free_count):
                    values[free_indices[i]] += noise * block[j, i]
                for i in range(j + 1, free_count):
                    for k in range(j + 1, free_count):
                        block[i, k] -= block[j, i] * block[j, k] / block[j, j]
    return covariance_sum
