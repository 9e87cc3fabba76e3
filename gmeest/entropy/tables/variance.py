"""Maximum likelihood estimates of a prior's variance."""

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.tables.program import Targets

_UNIT_GRID = np.linspace(0.0, 1.0, 41)


def maximize_variance_likelihood(
    slope: Array, intercept: Array, squares: Array, counts: Array, lower: float, upper: float
) -> float:
    """Return the theta in [lower, upper] that maximises the likelihood of independent normal components.

    ``counts`` components of mean zero and variance ``theta * slope + intercept`` have these sums of
    ``squares``. The likelihood can be multimodal, so it is searched on successively finer grids.
    """
    log_lower = np.log(lower)
    log_upper = np.log(upper)
    for _ in range(5):
        log_grid = log_lower + (log_upper - log_lower) * _UNIT_GRID
        variance = np.exp(log_grid)[:, None] * slope + intercept
        best = int((np.log(variance) @ counts + (1 / variance) @ squares).argmin())
        log_lower = log_grid[max(best - 1, 0)]
        log_upper = log_grid[min(best + 1, len(log_grid) - 1)]
    return float(np.exp(log_grid[best]))


def decompose_covariance(covariance: Array) -> tuple[Array, Array]:
    """Return the positive eigenvalues of a covariance matrix, and their eigenvectors."""
    values, vectors = np.linalg.eigh(covariance)
    is_positive = values > 1e-12 * values.max(initial=0.0)
    return values[is_positive], vectors[:, is_positive]


def estimate_dispersion(
    targets: Targets, prior_totals: Array, covariance: Array, min_dispersion: float
) -> float:
    """Maximise over rho >= min_dispersion the likelihood of b - A q ~ N(0, rho A diag|q| A' + var e).

    ``covariance`` is A diag|q| A' over the known totals, or only its diagonal, to treat them as independent.

    Exact totals that the prior was built to meet, such as the balance of last year's accounts, would argue
    for a rho of zero, and the noisy totals would be ignored. So exact totals may raise rho above what the
    noisy ones suggest, but never lower it.
    """
    is_known = targets.is_known
    residuals = (targets.values - prior_totals)[is_known]
    variance = targets.variance[is_known]
    is_exact = variance == 0
    is_noisy = variance > 0
    error_sd = np.sqrt(variance[is_noisy])
    if covariance.ndim == 1:
        is_informative = is_exact & (covariance > 0)
        slopes = [covariance[is_noisy] / error_sd**2, covariance[is_informative]]
        scores = [residuals[is_noisy] / error_sd, residuals[is_informative]]
    else:
        exact_sd = np.sqrt(np.maximum(covariance.diagonal()[is_exact], 1e-300))
        exact_slopes, vectors = decompose_covariance(
            covariance[np.ix_(is_exact, is_exact)] / exact_sd / exact_sd[:, None]
        )
        vectors = vectors / exact_sd[:, None]
        exact_scores = residuals[is_exact] @ vectors
        cross = covariance[np.ix_(is_noisy, is_exact)] @ vectors
        # The noisy totals, given the exact ones.
        conditional_covariance = covariance[np.ix_(is_noisy, is_noisy)] - (cross / exact_slopes) @ cross.T
        noisy_slopes, vectors = np.linalg.eigh(conditional_covariance / error_sd / error_sd[:, None])
        noisy_slopes[noisy_slopes < 1e-11 * (covariance.diagonal()[is_noisy] / error_sd**2).max()] = 0.0
        noisy_scores = ((residuals[is_noisy] - cross @ (exact_scores / exact_slopes)) / error_sd) @ vectors
        slopes = [noisy_slopes, exact_slopes]
        scores = [noisy_scores, exact_scores]

    intercepts = [np.ones(len(slopes[0])), np.zeros(len(slopes[1]))]
    dispersion = min_dispersion
    for block_count in (1, 2):
        slope, intercept, score = (
            np.concatenate(part[:block_count]) for part in (slopes, intercepts, scores)
        )
        if (is_used := slope > 0).any():
            slope = slope[is_used]
            intercept = intercept[is_used]
            squares = score[is_used] ** 2
            upper = max((squares / slope).max(), dispersion)
            dispersion = maximize_variance_likelihood(
                slope, intercept, squares, np.ones(len(slope)), dispersion, upper
            )
    return dispersion
