"""Convergence diagnostics of Markov chains (Gelman and others, "Bayesian Data Analysis", chapter 11)."""

import numpy as np

from gmeest._jit import Array

STATISTIC_NAMES = ("mean", "std", "mcse", "ess", "rhat")
MAX_RHAT = 1.05


def summarize_chains(series: Array) -> Array:
    """Return the `STATISTIC_NAMES` of each cell of ``series``, which has shape (cells, chains, draws).

    R-hat is the split R-hat. The effective sample size sums pairs of autocorrelations while they are positive
    (Geyer's rule), and is at most the number of draws.
    """
    cell_count, chain_count, draw_count = series.shape
    half_length = draw_count // 2
    halves = series[..., : 2 * half_length].reshape(cell_count, 2 * chain_count, half_length)
    means = halves.mean(axis=2)
    deviations = halves - means[..., None]

    def compute_autocovariance(lag: int) -> Array:
        products = np.einsum("ijk,ijk->i", deviations[..., : half_length - lag], deviations[..., lag:])
        return products / (2 * chain_count * half_length)

    within_variance = compute_autocovariance(0)
    total_variance = within_variance + means.var(axis=1, ddof=1)
    is_varying = total_variance > (1e-14 * np.abs(means).max(axis=1)) ** 2
    autocorrelation_time = np.ones(cell_count)
    active = np.flatnonzero(is_varying)
    deviations = deviations[is_varying]
    autocorrelation_time[active] = -1.0
    last_pair = np.full(active.size, np.inf)
    for lag in range(0, min(half_length - 1, 1000), 2):
        pair = (
            2.0
            - (2.0 * within_variance[active] - compute_autocovariance(lag) - compute_autocovariance(lag + 1))
            / total_variance[active]
        )
        last_pair = np.clip(pair, 0.0, last_pair)
        autocorrelation_time[active] += 2.0 * last_pair
        if not (is_positive := last_pair > 0).all():
            active = active[is_positive]
            deviations = deviations[is_positive]
            last_pair = last_pair[is_positive]
        if active.size == 0:
            break
    # Autocorrelation that remains at lag 1,000 is assumed to persist.
    autocorrelation_time[active] += last_pair * max(half_length - 1000, 0)
    ess = chain_count * draw_count / np.maximum(autocorrelation_time, 1.0)
    with np.errstate(divide="ignore", invalid="ignore"):
        rhat = np.where(
            is_varying, np.sqrt(total_variance / within_variance * (half_length - 1) / half_length), 1.0
        )
    std = np.sqrt(total_variance * is_varying)
    return np.column_stack([series.mean(axis=(1, 2)), std, std / np.sqrt(ess), ess, rhat])


def is_unmixed(statistics: Array, min_ess: float) -> Array:
    """Return the mask of the cells with a high R-hat or an effective sample size below ``min_ess``."""
    return (statistics[:, 4] > MAX_RHAT) | (statistics[:, 3] < min_ess)
