"""A distribution on a variable's support with a given conditional mean and standard deviation.

A linear predictor m can cross a bound, so the mean is `apply_link` of m. The distribution has a point mass on
each bound at which the data have one. Between the bounds it is normal if there are none, lognormal from a
single bound, and probit-normal between two. `apply_link` is its mean exactly, so expectations, draws and
intervals agree.
"""

import math

import numpy as np
from scipy.special import ndtri

from gmeest._jit import Array, inline_helper
from gmeest.harmony.kernels.normal import compute_normal_cdf, compute_normal_quantile

# Entries of one variable's row in a support table.
LOWER, UPPER, _LOWER_MARGIN, _UPPER_MARGIN, _LOWER_CUTOFF, _UPPER_CUTOFF, MAX_VARIATION, STEP = range(8)
# Entries of a fitted distribution. An interior value is origin + scale * g(intercept + slope * score).
_LOWER_MASS, _UPPER_MASS, _ORIGIN, _SCALE, _INTERCEPT, _SLOPE = range(6)
PARAM_COUNT = 6
# The link is the identity beyond these fractions of the marginal mean's distance from a bound: without a
# boundary mass, and with one, where a mean close to the bound is plausible.
_MARGIN_FRACTION = 0.25
_MASS_MARGIN_FRACTION = 0.02


def build_support_table(bounds: Array, mean: Array, std: Array, masses: Array, step: Array) -> Array:
    """Return the (..., variables, 8) table of the supports, from the marginal ``mean`` and ``std``.

    ``bounds`` and ``masses`` have a first axis for the lower and the upper end. ``step`` is the spacing of a
    count's values, and zero for other variables.
    """
    distances = np.maximum([mean - bounds[0], bounds[1] - mean], 1e-9 * std)
    margins = distances * np.where(masses > 0, _MASS_MARGIN_FRACTION, _MARGIN_FRACTION)
    # A normal with these moments has the boundary masses beyond the cutoffs.
    offsets = std * ndtri(np.minimum(masses, 1.0 - 1e-9))
    max_variation = np.maximum(std / distances.min(axis=0), 1.0)
    entries = *bounds, *margins, mean + offsets[0], mean - offsets[1], max_variation, step
    return np.stack(np.broadcast_arrays(*entries), axis=-1)


@inline_helper
def apply_link(predictor: float, std: float, support: Array) -> float:
    """Return the mean for a linear ``predictor``, which is strictly inside the bounds.

    At a distance d below the margin t from a bound, the distance becomes t^2 / (2t - d), which joins the
    identity with slope 1. The margin is at most half the conditional ``std``.
    """
    margin = min(support[_LOWER_MARGIN], 0.5 * std)
    if predictor - support[LOWER] < margin:
        return support[LOWER] + margin**2 / (2.0 * margin - (predictor - support[LOWER]))
    margin = min(support[_UPPER_MARGIN], 0.5 * std)
    if support[UPPER] - predictor < margin:
        return support[UPPER] - margin**2 / (2.0 * margin - (support[UPPER] - predictor))
    return predictor


@inline_helper
def _compute_interior_moments(
    mean: float, std: float, lower_mass: float, upper_mass: float, support: Array
) -> tuple[float, float]:
    """Return the mean and variance between the bounds. The variance is negative if they are infeasible."""
    interior_mass = max(1.0 - lower_mass - upper_mass, 1e-12)
    below = mean - support[LOWER] if lower_mass > 0.0 else 0.0
    above = support[UPPER] - mean if upper_mass > 0.0 else 0.0
    shift = (lower_mass * below - upper_mass * above) / interior_mass
    variance = (std**2 - lower_mass * below**2 - upper_mass * above**2) / interior_mass - shift**2
    return mean + shift, variance if support[LOWER] <= mean + shift <= support[UPPER] else -1.0


@inline_helper
def _fit_probit(mean: float, variance: float) -> tuple[float, float]:
    """Return a and b for which Phi(a + b z) has this ``mean`` and ``variance``, for a standard normal z.

    With q = Phi^-1(mean) and b = sqrt(sin A / (1 - sin A)), the variance is the integral of
    exp(-q^2 / (1 + sin t)) / (2 pi) over 0 < t < A. Newton's method solves that, by Simpson's rule.
    """
    quantile = compute_normal_quantile(mean)
    angle = 0.5 * math.pi * min(variance / (mean * (1.0 - mean)), 0.95)
    for _ in range(4):
        middle = math.exp(-(quantile**2) / (1.0 + math.sin(0.5 * angle)))
        end = math.exp(-(quantile**2) / (1.0 + math.sin(angle)))
        integral = angle * (math.exp(-(quantile**2)) + 4.0 * middle + end) / 6.0
        angle = min(max(angle + (2.0 * math.pi * variance - integral) / end, 0.0), 0.475 * math.pi)
    correlation = math.sin(angle)
    return quantile / math.sqrt(1.0 - correlation), math.sqrt(correlation / (1.0 - correlation))


@inline_helper
def fit_distribution(predictor: float, std: float, support: Array, params: Array) -> None:
    """Write to ``params`` the distribution with the mean `apply_link` and at most the given ``std``."""
    mean = apply_link(predictor, std, support)
    lower_mass = compute_normal_cdf((support[_LOWER_CUTOFF] - predictor) / std)
    upper_mass = compute_normal_cdf((predictor - support[_UPPER_CUTOFF]) / std)
    interior_mean, variance = _compute_interior_moments(mean, std, lower_mass, upper_mass, support)
    if variance < 0.0:
        # Bisect for the largest fraction of the masses that the mean and the variance allow.
        fraction = 0.0
        for k in range(1, 13):
            trial = fraction + 0.5**k
            if _compute_interior_moments(mean, std, trial * lower_mass, trial * upper_mass, support)[1] >= 0:
                fraction = trial
        lower_mass *= fraction
        upper_mass *= fraction
        interior_mean, variance = _compute_interior_moments(mean, std, lower_mass, upper_mass, support)
    params[_LOWER_MASS] = lower_mass
    params[_UPPER_MASS] = upper_mass

    # A count's interior excludes a bound that has its own mass, and random rounding adds to its variance.
    step = support[STEP]
    low = min(support[LOWER] + (step if support[_LOWER_CUTOFF] > -math.inf else 0.0), interior_mean)
    high = max(support[UPPER] - (step if support[_UPPER_CUTOFF] < math.inf else 0.0), interior_mean)
    distance = min(interior_mean - low, high - interior_mean)
    variance = min(max(variance - step**2 / 6.0, 0.0), (support[MAX_VARIATION] * distance) ** 2)
    params[_ORIGIN] = interior_mean
    params[_SCALE] = 0.0
    params[_INTERCEPT] = 0.0
    params[_SLOPE] = 0.0
    if distance == math.inf:
        params[_SCALE] = 1.0
        params[_SLOPE] = math.sqrt(variance)
    elif distance > 1e-12 and high - low < math.inf:
        params[_ORIGIN] = low
        params[_SCALE] = high - low
        params[_INTERCEPT], params[_SLOPE] = _fit_probit(
            (interior_mean - low) / (high - low), variance / (high - low) ** 2
        )
    elif distance > 1e-12:
        sign = 1.0 if high == math.inf else -1.0
        log_variance = math.log1p(variance / distance**2)
        params[_ORIGIN] = interior_mean - sign * distance
        params[_SCALE] = sign * distance
        params[_INTERCEPT] = -0.5 * log_variance
        params[_SLOPE] = sign * math.sqrt(log_variance)


@inline_helper
def transform_score(score: float, support: Array, params: Array) -> float:
    """Return the quantile of a fitted distribution at the standard normal ``score``. It is not rounded."""
    boundary_mass = params[_LOWER_MASS] + params[_UPPER_MASS]
    if boundary_mass > 1e-12:
        probability = (compute_normal_cdf(score) - params[_LOWER_MASS]) / (1.0 - boundary_mass)
        if probability <= 0.0 < params[_LOWER_MASS]:
            return support[LOWER]
        if probability >= 1.0 and params[_UPPER_MASS] > 0.0:
            return support[UPPER]
        score = compute_normal_quantile(probability)
    index = params[_INTERCEPT] + params[_SLOPE] * score
    if support[UPPER] - support[LOWER] < math.inf:
        index = compute_normal_cdf(index)
    elif support[LOWER] > -math.inf or support[UPPER] < math.inf:
        index = math.exp(index)
    return params[_ORIGIN] + params[_SCALE] * index


@inline_helper
def compute_probit_peak_score(params: Array) -> float:
    """Return the score, within 2 of zero, at which a probit-normal density is highest."""
    curvature = max(1.0 - params[_SLOPE] ** 2, 1e-9)
    return min(max(params[_INTERCEPT] * params[_SLOPE] / curvature, -2.0), 2.0)
